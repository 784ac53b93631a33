// Arguments of the projection stage: 3D Gaussians to 2D splats, and back.
#pragma once

constexpr int LENS_PINHOLE = 0;
constexpr int LENS_ORTHOGRAPHIC = 1;
constexpr int LENS_FISHEYE = 2;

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

struct ProjectArguments {
  GaussianColumns gaussians;
  const CameraState* camera;
  float* splats;         // [N, SPLAT_FLOATS]
  float* colors;         // [N, 3], or null along with sh0
  GradientTally* tally;  // the backward pass adds to it; may be null
  int count;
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
  double* camera_gradients;  // [CAMERA_GRADIENTS], added to; may be null
  int accumulate;  // add to `gradients`, and leave unseen rows alone, instead of overwriting
};
