// Arguments of Levenberg-Marquardt with one block of J^T W J for each Gaussian.
#pragma once

#include "arguments/update.h"

// A Gaussian's mean, scales, quaternion and opacity.
constexpr int GEOMETRY_FLOATS = 11;

// A row of `blocks`: the lower triangle for its geometry, row by row; the diagonal for its base
// colour; the logarithm of a factor on its mean's rate; and two zeros, for aligned loads.
constexpr int BLOCK_COLOR = 66;
constexpr int BLOCK_REACH = 69;
constexpr int BLOCK_FLOATS = 72;

// Mixes one view into the running means of the blocks.
struct AddBlocksArguments {
  ProjectArguments forward;
  const float* curvatures;  // [N, CURVATURE_FLOATS]
  float* blocks;            // [N, BLOCK_FLOATS]
  float share;              // of this view
};

// The projection's backward pass and a damped Gauss-Newton step in one.
struct BlockStepArguments {
  ProjectArguments forward;
  const float* splat_gradients;
  const float* color_gradients;
  const float* absolute_gradients;  // when not null, `statistics` uses these instead
  double* camera_gradients;         // [CAMERA_GRADIENTS], added to; may be null
  GaussianColumns second_moments;   // Adam's; none for the higher harmonics
  const float* blocks;              // [N, BLOCK_FLOATS]
  float* mean_bases;  // [N, rest_floats / 3]: each higher harmonic's mean over the views
  float* statistics;  // [N, 2]: summed screen-space gradient, and views seen in; may be null
  const StepState* step;
  Status* status;
};
