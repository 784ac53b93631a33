// Levenberg-Marquardt with one block of J^T W J for each Gaussian. A thread solves its own in
// registers, and the harmonics of rows without a gradient are not even read.
#include "math/block_step.h"
#include "update_rows.cuh"

namespace {

MATH void load_block(const float* blocks, long long index, float* block) {
  const float4* row = reinterpret_cast<const float4*>(blocks + index * BLOCK_FLOATS);
  UNROLL
  for (int i = 0; i < BLOCK_FLOATS; i += 4) {
    const float4 four = row[i / 4];
    block[i] = four.x, block[i + 1] = four.y, block[i + 2] = four.z, block[i + 3] = four.w;
  }
}

// `rest` comes as the factors of the higher harmonics' gradient, and leaves as those of their step.
MATH void step_colors(const BlockStepArguments& args, long long index, RestFactors& rest) {
  float curvature[3], second[3], means[REST_COUNT + 1], base_step[3];
  float* stored_means = args.mean_bases + index * (args.forward.rest_floats / 3);
  load_row<3>(args.blocks + index * BLOCK_FLOATS + BLOCK_COLOR, 0, curvature);
  load_row<3>(args.second_moments.sh0, index, second);
  load_row<REST_COUNT>(stored_means, 0, means);
  solve_colors<REST_COUNT, float>(*args.step, curvature, second, means, rest.color, rest.basis,
                                  base_step);
  store_row<3>(args.second_moments.sh0, index, second);
  store_row<REST_COUNT>(stored_means, 0, means);
  UNROLL
  for (int c = 0; c < 3; ++c) args.forward.gaussians.sh0[3 * index + c] += base_step[c];
}

MATH void step_geometry(const BlockStepArguments& args, long long index, GaussianRow<float> x,
                        bool visible) {
  const StepState& step = *args.step;
  GaussianRow<float> second = load_geometry(args.second_moments, index);
  if (visible || step.penalize_unseen) {
    add_penalties(step, load_geometry(args.forward.gaussians, index), visible, x);
    float block[BLOCK_FLOATS];
    load_block(args.blocks, index, block);
    solve_geometry(step, block, second, x);
    add_geometry(args.forward.gaussians, index, x);
  } else {
    UNROLL
    for (int i = 0; i < GEOMETRY_FLOATS; ++i) entry_of(second, i) *= step.adam.beta2;
  }
  store_geometry(args.second_moments, index, second);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(ROW_THREADS) block_step(BlockStepArguments args) {
  __shared__ RestFactors factors[ROW_THREADS];
  if (args.status->overflowed) return;
  const long long index = thread_row();
  if (index == 0) ++args.status->completed_steps;
  const ThreadGradient gradient(args.forward, args.splat_gradients, args.color_gradients,
                                args.camera_gradients, index);
  if (gradient.visible && args.statistics) record_statistics(args, index, gradient.d_splat);
  RestFactors rest = {};
  if (gradient.row.sound) {
    rest.set(gradient.row);
    step_colors(args, index, rest);
  } else if (index < args.forward.count) {
    UNROLL
    for (int c = 0; c < 3; ++c) args.second_moments.sh0[3 * index + c] *= args.step->adam.beta2;
  }
  factors[threadIdx.x] = rest;
  if (index < args.forward.count)
    step_geometry(args, index, gradient.row.geometry, gradient.visible);
  if (SH_DEGREE > 0) write_rest(args.forward, factors, args.forward.gaussians.sh_rest, true);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) add_blocks(AddBlocksArguments args) {
  const ProjectArguments& forward = args.forward;
  const long long first = (long long)blockIdx.x * ROW_THREADS, index = thread_row();
  const int floats = BLOCK_FLOATS * int(min((long long)ROW_THREADS, forward.count - first));
  for (int i = threadIdx.x; i < floats; i += ROW_THREADS)
    args.blocks[first * BLOCK_FLOATS + i] *= 1.f - args.share;
  __syncthreads();
  if (index >= forward.count) return;
  const Splat<float> splat = load_splat(forward.splats, index);
  if (!(splat.opacity > 0.f)) return;
  float sums[CURVATURE_FLOATS];
  load_row<CURVATURE_FLOATS>(args.curvatures, index, sums);
  if (!was_blended(sums)) return;
  unclamped_only<float>(forward.colors + 3 * index, true, sums);
  float* block = args.blocks + index * BLOCK_FLOATS;
  measure_block(
      forward, *forward.camera, load_geometry(forward.gaussians, index), splat, sums,
      [&](int at, float value) { block[at] += keep_if(is_finite(value), args.share * value); });
}
