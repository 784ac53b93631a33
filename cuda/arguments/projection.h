// Arguments of the projection stage: 3D Gaussians to 2D splats, and back.
#pragma once

constexpr int LENS_PINHOLE = 0;
constexpr int LENS_ORTHOGRAPHIC = 1;
constexpr int LENS_FISHEYE = 2;
constexpr int LENS_EQUIRECTANGULAR = 3;

// A splat is one 32-byte row: x, y, conic (xx, xy, yy), opacity, depth, radius in pixels.
// A culled Gaussian's row is all zeros. Gradients use the same layout.
constexpr int SPLAT_FLOATS = 8;
constexpr int SPLAT_OPACITY = 5;
constexpr int SPLAT_DEPTH = 6;

// The gradient to a camera: the first members of a CameraState, up to the principal point.
constexpr int POSITION_GRADIENTS = 12;
constexpr int FOCAL_GRADIENTS = 15;
constexpr int PRINCIPAL_GRADIENTS = 17;
constexpr int CAMERA_GRADIENTS = 19;

// Lives in device memory, so that a captured step can change its view.
struct CameraState {
  float pose[12];  // the top three rows of world-to-camera
  float position[3];
  float focal[2];
  float principal[2];
  float near_plane;
  float far_plane;
};

// A real camera's terms: OpenCV's twelve of distortion, and a fisheye's factor on r^8. Then, over
// the whole readout, the rotation vector by which points turn and the way that the camera moves.
constexpr int TURN_TERMS = 13;
constexpr int SHIFT_TERMS = 16;
constexpr int OPTICS_TERMS = 19;
// The gradient to them follows that to the CameraState.
constexpr int REAL_CAMERA_GRADIENTS = 38;

// What a real camera has beside its CameraState, whose pose is that halfway through the readout.
struct Optics {
  float terms[OPTICS_TERMS];
  float field;        // the undistorted radius up to which the distortion holds
  float corner_gain;  // its radius in the picture over that on a pinhole's plane, up to 1
  float readout[3];   // a pixel's time, from -1/2 to 1/2, is this times (x, y, 1)
  unsigned learned;   // a bit for each number whose gradient is wanted, from the focal lengths on
  int bends_pinhole;  // the lens is narrow enough to be drawn as a warp of a pinhole's splats
  int is_distorted;
  int is_rolling;
  int across_seam;
  int sorts_by_distance;  // and not by z; the camera's range is then of distances too
  int depth_is_distance;
};

// The same shape serves for values, gradients and Adam's moments.
struct GaussianColumns {
  float* means;        // [N, 3]
  float* scales;       // [N, 3]
  float* quaternions;  // [N, 4]
  float* opacities;    // [N]
  float* sh0;          // [N, 3], or null when the caller brings its own features
  float* sh_rest;      // [N, rest_floats]
};

// A gradient that is not finite is dropped. These counts tell a stray one from a broken run.
struct GradientTally {
  unsigned long long rows;  // that got a gradient
  unsigned long long dropped;
};

// Only `project`, `project_packed` and `project_backward` take optics, or more than one view.
struct ProjectArguments {
  GaussianColumns gaussians;
  const CameraState* camera;  // [views]
  const Optics* optics;       // [views], or null for plain pinholes and orthographic cameras
  float* splats;              // [views, N, SPLAT_FLOATS]
  float* colors;              // [views, N, 3], or null along with sh0
  float* order;          // [views, N]: each splat's range, where that is not its depth; or null
  GradientTally* tally;  // the backward pass adds to it; may be null
  int count;
  int views;
  int view_rows;  // from a view's first splat to the next's: N, unless other models lie between
  int width;
  int height;
  int lens;
  int sh_degree;    // the degree in use, which may be below the degree stored
  int rest_floats;  // row length of sh_rest
  int activated;    // scales and opacities are given as they are, not as logarithms and logits
  int antialiased;
  float dilation;    // variance added on screen, in square pixels
  float min_radius;  // splats no larger than this are culled
};

struct ProjectBackwardArguments {
  ProjectArguments forward;
  const float* splat_gradients;
  const float* color_gradients;
  GaussianColumns gradients;
  double* camera_gradients;  // each view's CAMERA_ or REAL_CAMERA_GRADIENTS, added to; or null
  int accumulate;  // add to `gradients`, and leave unseen rows alone, instead of overwriting
};
