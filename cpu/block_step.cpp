// Levenberg-Marquardt with one block of J^T W J for each Gaussian, and one Gaussian per lane.
#include "math/block_step.h"

#include "export.h"
#include "update_rows.h"

namespace {

template <int WIDTH>
MATH void scale_rows(RowBatch batch, float* table, float factor) {
  float* rows = table + batch.first * WIDTH;
  if (batch.size < LANES) {
    for (int i = 0; i < batch.size * WIDTH; ++i) rows[i] *= factor;
  } else {
    for (int i = 0; i < WIDTH; ++i)
      (Lanes::load(rows + i * LANES) * factor).store(rows + i * LANES);
  }
}

// All that a step does to rows without a gradient.
MATH void decay_moments(const BlockStepArguments& args, RowBatch batch) {
  const GaussianColumns& second = args.second_moments;
  const float beta = args.step->adam.beta2;
  for (float* column : {second.means, second.scales, second.sh0})
    scale_rows<3>(batch, column, beta);
  scale_rows<4>(batch, second.quaternions, beta), scale_rows<1>(batch, second.opacities, beta);
}

// It does not depend on the SH degree, so it is compiled once rather than four times.
__attribute__((noinline, flatten)) void step_geometry(const BlockStepArguments& args,
                                                      RowBatch batch, LaneMask visible,
                                                      GaussianRow<Lanes>& x, Lanes* block) {
  const StepState step = *args.step;
  const GaussianColumns& moments = args.second_moments;
  if (step.opacity_penalty != 0.f || step.scale_penalty != 0.f)
    add_penalties(step, load_geometry(args.forward.gaussians, batch), visible, x);
  batch.load<BLOCK_FLOATS>(args.blocks, block);
  GaussianRow<Lanes> second = load_geometry(moments, batch);
  solve_geometry(step, block, second, x);
  batch.store<3>(second.mean, moments.means), batch.store<3>(second.scale, moments.scales);
  batch.store<4>(second.quaternion, moments.quaternions);
  batch.store<1>(&second.opacity, moments.opacities);
  add_geometry(args.forward.gaussians, batch, x);
}

template <int DEGREE>
MATH void step_colors(const BlockStepArguments& args, RowBatch batch, const Lanes* curvature,
                      BatchGradient<DEGREE>& gradient) {
  constexpr int FLOATS = BatchGradient<DEGREE>::REST_FLOATS, COUNT = FLOATS / 3;
  const ProjectArguments& forward = args.forward;
  const size_t stride = forward.rest_floats / 3;
  Lanes second[3], means[COUNT + 1], base_step[3], *color = gradient.row.color;
  const LaneMask colored = (color[0] != 0.f) | (color[1] != 0.f) | (color[2] != 0.f);
  batch.load<3>(args.second_moments.sh0, second);
  if constexpr (DEGREE > 0) batch.load<COUNT>(args.mean_bases, means, stride);
  solve_colors<COUNT>(*args.step, curvature, second, means, color, gradient.row.basis, base_step);
  batch.store<3>(second, args.second_moments.sh0);
  add_rows<3>(batch, base_step, forward.gaussians.sh0);
  if constexpr (DEGREE > 0) {
    float rows[LANES * FLOATS];
    gradient.expand_rest(rows);
    add_rest<FLOATS>(forward, batch, colored, rows, forward.gaussians.sh_rest);
    store_rows<COUNT>(means, rows);
    for_each_bit(lane_bits(colored), [&](int lane) {
      std::memcpy(args.mean_bases + (batch.first + lane) * stride, rows + lane * COUNT,
                  COUNT * sizeof(float));
    });
  }
}

// The step waits mostly for memory, so it asks for a later batch while it works on this one.
template <int DEGREE>
MATH void prefetch_batch(const BlockStepArguments& args, size_t first) {
  const ProjectArguments& forward = args.forward;
  if (first + 4 * LANES > size_t(forward.count)) return;
  prefetch_floats<SPLAT_FLOATS * LANES>(forward.splats + SPLAT_FLOATS * first);
  prefetch_floats<3 * LANES>(args.color_gradients + 3 * (first + 3 * LANES));
  const unsigned colored = colored_lanes(args.color_gradients, first);
  if (!colored) return;
  prefetch_floats<SPLAT_FLOATS * LANES>(args.splat_gradients + SPLAT_FLOATS * first);
  prefetch_floats<BLOCK_FLOATS * LANES>(args.blocks + BLOCK_FLOATS * first);
  for_each_bit(colored, [&](int lane) {
    prefetch_floats<BatchGradient<DEGREE>::REST_FLOATS>(forward.gaussians.sh_rest +
                                                        (first + lane) * forward.rest_floats);
  });
}

}  // namespace

void block_step(const BlockStepArguments& args) {
  const StepState& step = *args.step;
  const bool has_penalties = step.opacity_penalty != 0.f || step.scale_penalty != 0.f;
  BackwardSums sums(args.forward, args.camera_gradients);
  with_sh_degree(args.forward.sh_degree, [&](auto degree) {
    parallel_batches(args.forward.count, [&](RowBatch batch) {
      constexpr int DEGREE = decltype(degree)::value;
      prefetch_batch<DEGREE>(args, batch.first + LANES);
      BatchGradient<DEGREE> gradient(args.forward, args.splat_gradients, args.color_gradients,
                                     batch, sums);
      record_statistics(args, batch, gradient);
      const bool penalised = has_penalties && (step.penalize_unseen || any_lane(gradient.visible));
      if (gradient.is_zero && !penalised) return decay_moments(args, batch);
      GaussianRow<Lanes> x = {{0.f, 0.f, 0.f}, {0.f, 0.f, 0.f}, {0.f, 0.f, 0.f, 0.f}, 0.f};
      if (!gradient.is_zero) x = gradient.row.geometry;
      Lanes block[BLOCK_FLOATS];
      step_geometry(args, batch, gradient.visible, x, block);
      if (gradient.is_zero) return scale_rows<3>(batch, args.second_moments.sh0, step.adam.beta2);
      step_colors(args, batch, block + BLOCK_COLOR, gradient);
    });
  });
  sums.finish();
  ++args.status->completed_steps;
}

void add_blocks(const AddBlocksArguments& args) {
  const ProjectArguments& forward = args.forward;
  parallel_batches(forward.count, [&, camera = *forward.camera](RowBatch batch) {
    scale_rows<BLOCK_FLOATS>(batch, args.blocks, 1.f - args.share);
    Lanes values[SPLAT_FLOATS], sums[CURVATURE_FLOATS], color[3], block[BLOCK_FLOATS];
    batch.load<SPLAT_FLOATS>(forward.splats, values);
    const Splat<Lanes> splat = splat_at(values);
    if (!any_lane(splat.opacity > 0.f)) return;
    batch.load<CURVATURE_FLOATS>(args.curvatures, sums);
    const LaneMask blended = (splat.opacity > 0.f) & was_blended(sums);
    if (!any_lane(blended)) return;
    batch.load<3>(forward.colors, color);
    unclamped_only(color, blended, sums);
    std::fill(block + BLOCK_REACH, block + BLOCK_FLOATS, Lanes(0.f));
    measure_block(forward, camera, load_geometry(forward.gaussians, batch), splat, sums,
                  [&](int index, Lanes value) {
                    block[index] = keep_if(blended & is_finite(value), args.share * value);
                  });
    add_rows<BLOCK_FLOATS>(batch, block, args.blocks);
  });
}

EXPORT_KERNEL(block_step);
EXPORT_KERNEL(add_blocks);
