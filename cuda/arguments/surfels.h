// Arguments of the rasterizer's two stages for 2D Gaussians, or surfels.
#pragma once

#include "arguments/projection.h"
#include "arguments/tiles.h"

// Beside its splat row, a surfel has a plane. A pixel's nearness is the depth of the surfel's
// centre over that at which the pixel's ray meets the plane. It is 1 at the centre and linear on
// screen. A plane is its slope in x and in y, and the least and the most nearness that the surfel
// reaches.
constexpr int PLANE_FLOATS = 4;

// After the features, the image has weighted sums of depth, of its inverse and of that squared.
constexpr int DEPTH_CHANNELS = 3;

struct ProjectSurfelsArguments {
  ProjectArguments flat;  // for a pinhole so wide that it clamps no Jacobian
  float* planes;          // [N, PLANE_FLOATS]
  float* normals;         // [N, 3] in the camera's axes, facing it
  float* outlines;        // [N, SPLAT_FLOATS]: splats that enclose the surfels, for binning
  int width;
  int height;
};

// What `project_backward` leaves out, since it knows of no planes.
struct OrientBackwardArguments {
  ProjectSurfelsArguments forward;
  const float* plane_gradients;
  const float* normal_gradients;
  GaussianColumns gradients;  // added to
  double* camera_gradients;   // added to; may be null
};

struct BlendSurfelsArguments {
  BlendArguments frame;  // its splats are the outlines, and its image is [channels, H, W]
  const float* splats;
  const float* planes;
};

struct BlendSurfelsBackwardArguments {
  BlendSurfelsArguments forward;
  const float* image_gradients;
  const float* alpha_gradients;
  float* sums;  // [N, SURFEL_SUMS + feature_count], overwritten
};

// A row of `sums` holds the gradients of a splat's first six values, the two absolute gradients,
// those of the depth and of the plane, one spare, and those of the features.
constexpr int SURFEL_SUMS = 14;

struct TileBlendSurfelsArguments {
  BlendSurfelsArguments blend;
  SortedPairs pairs;
};

struct TileBlendSurfelsBackwardArguments {
  BlendSurfelsBackwardArguments blend;
  SortedPairs pairs;
};
