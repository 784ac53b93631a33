// What the two kernels that update Gaussians inside the backward pass have in common.
#pragma once

#include "math/update.h"
#include "rows.cuh"

template <class Arguments>
MATH void record_statistics(const Arguments& args, long long index, const Splat<float>& d_splat) {
  float d[2] = {d_splat.x, d_splat.y};
  if (args.absolute_gradients) load_row<2>(args.absolute_gradients, index, d);
  args.statistics[2 * index] += screen_gradient(args.forward, d[0], d[1]);
  args.statistics[2 * index + 1] += 1.f;
}
