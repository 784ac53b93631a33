// Arguments of the kernels that change parameters.
#pragma once

#include "arguments/projection.h"
#include "arguments/status.h"

// A row's higher harmonics wait at most this many steps for their deferred updates.
constexpr int MAX_MISSED_STEPS = 128;

// Bias correction is folded into epsilon and into the rates that go with it.
struct AdamSettings {
  float beta1;
  float beta2;
  float epsilon;
};

struct AdamArguments {
  float* values;
  const float* gradients;
  float* first_moments;
  float* second_moments;
  long long count;
  AdamSettings settings;
  float rate;
};

// Everything but the camera that changes from step to step. Lives in device memory.
struct StepState {
  AdamSettings adam;
  float rates[6];          // in the order of GaussianColumns
  float curvature_weight;  // of the blocks in `block_step`
  float opacity_penalty;   // gradient added to every opacity
  float scale_penalty;     // gradient added to every scale
  int penalize_unseen;     // whether rows that are out of view get those too
  float dropout;           // the share of the splats that `drop_splats` leaves out
  unsigned seed;           // and which
  // What k steps without a gradient take from a higher harmonic, in units of its first moment
  // over the root of its second.
  float drift[MAX_MISSED_STEPS];
};

// The projection's backward pass and Adam in one, so that gradients never reach memory.
struct UpdateArguments {
  ProjectArguments forward;
  const float* splat_gradients;
  const float* color_gradients;
  const float* absolute_gradients;  // when not null, `statistics` uses these instead
  double* camera_gradients;         // [CAMERA_GRADIENTS], added to; may be null
  GaussianColumns first_moments;
  GaussianColumns second_moments;
  int* missed_steps;  // [N]: steps since the row's higher harmonics were updated
  float* statistics;  // [N, 2]: summed screen-space gradient, and views seen in; may be null
  const StepState* step;
  Status* status;
};

struct DropArguments {
  float* splats;  // [N, SPLAT_FLOATS]
  const StepState* step;
  int count;
};

// The random walk of MCMC training, which moves nearly transparent Gaussians.
struct PerturbArguments {
  GaussianColumns gaussians;
  const Status* status;
  unsigned long long seed;
  int count;
  float strength;
};
