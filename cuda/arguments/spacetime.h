// Arguments of the projection of Spacetime Gaussians, which move, turn and fade.
#pragma once

#include "arguments/projection.h"

// The same shape serves for values and for gradients.
struct ClipColumns {
  float* times;          // [N]: when each is most opaque
  float* log_durations;  // [N]
  float* motions;        // [N, 3, 3]: the vectors that the time since, its square and cube multiply
  float* spins;          // [N, 4]: the quaternion's rate of change
};

struct ProjectClipArguments {
  ProjectArguments project;  // `activated`, of degree 0; `count` is that of the splats
  ClipColumns clip;
  const int* rows;    // [count]: each splat's row, none twice; null where splat i is of row i
  const float* time;  // in device memory, so that a captured frame can change it
};

// Gradients must be zero beforehand, since only the rows that show are written.
struct ProjectClipBackwardArguments {
  ProjectClipArguments forward;
  const float* splat_gradients;
  const float* color_gradients;
  GaussianColumns gradients;
  ClipColumns clip_gradients;
  double* camera_gradients;  // [CAMERA_GRADIENTS], added to; may be null
};
