// What the two kernels that update Gaussians inside the backward pass have in common.
#pragma once

#include "gaussian_rows.h"
#include "math/update.h"

// Of the LANES rows from `first` on, those whose colour has a gradient.
MATH unsigned colored_lanes(const float* color_gradients, size_t first) {
  Lanes d[3];
  load_rows<3>(color_gradients + 3 * first, d);
  return lane_bits((d[0] != 0.f) | (d[1] != 0.f) | (d[2] != 0.f));
}

template <int DEGREE, class Arguments>
MATH void record_statistics(const Arguments& args, RowBatch batch,
                            const BatchGradient<DEGREE>& gradient) {
  if (!args.statistics || !any_lane(gradient.visible)) return;
  Lanes d[2] = {gradient.d_splat.x, gradient.d_splat.y}, totals[2];
  if (args.absolute_gradients) batch.load<2>(args.absolute_gradients, d);
  batch.load<2>(args.statistics, totals);
  totals[0] = totals[0] + keep_if(gradient.visible, screen_gradient(args.forward, d[0], d[1]));
  totals[1] = totals[1] + keep_if(gradient.visible, 1.f);
  batch.store<2>(totals, args.statistics);
}
