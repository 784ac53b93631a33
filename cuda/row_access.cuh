// Reading and writing one thread's row of a table.
#pragma once

#include "math/projection.h"
#include "reduce_scatter.cuh"

// A kernel takes several views only if it is compiled to, so that one view pays nothing for that.
#ifndef BATCHED
#define BATCHED 0
#endif

MATH long long thread_row() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

template <int WIDTH>
MATH void load_row(const float* table, long long row, float* values) {
  UNROLL
  for (int i = 0; i < WIDTH; ++i) values[i] = table[row * WIDTH + i];
}

template <int WIDTH>
MATH void store_row(float* table, long long row, const float* values) {
  UNROLL
  for (int i = 0; i < WIDTH; ++i) table[row * WIDTH + i] = values[i];
}

MATH GaussianRow<float> load_geometry(const GaussianColumns& columns, long long index) {
  GaussianRow<float> row;
  load_row<3>(columns.means, index, row.mean);
  load_row<3>(columns.scales, index, row.scale);
  load_row<4>(columns.quaternions, index, row.quaternion);
  row.opacity = columns.opacities[index];
  return row;
}

MATH void store_geometry(const GaussianColumns& columns, long long index,
                         const GaussianRow<float>& row) {
  store_row<3>(columns.means, index, row.mean);
  store_row<3>(columns.scales, index, row.scale);
  store_row<4>(columns.quaternions, index, row.quaternion);
  columns.opacities[index] = row.opacity;
}

MATH void add_geometry(const GaussianColumns& columns, long long index,
                       const GaussianRow<float>& row) {
  GaussianRow<float> sum = load_geometry(columns, index);
  UNROLL
  for (int i = 0; i < 3; ++i) sum.mean[i] += row.mean[i], sum.scale[i] += row.scale[i];
  UNROLL
  for (int i = 0; i < 4; ++i) sum.quaternion[i] += row.quaternion[i];
  sum.opacity += row.opacity;
  store_geometry(columns, index, sum);
}

// These two add up the rows of a backward pass. Every lane of a warp must call them.
template <int COUNT = CAMERA_GRADIENTS>
MATH void add_camera_gradients(double* totals, bool contributes, const float* gradients) {
  if (totals == nullptr || !__any_sync(FULL_WARP, contributes)) return;
  reduce_scatter<COUNT>(gradients, 0, COUNT,
                        [&](int i, float sum) { atomicAdd(totals + i, double(sum)); });
}

MATH void tally_gradients(GradientTally* tally, bool touched, bool sound) {
  const unsigned long long rows = __popc(__ballot_sync(FULL_WARP, touched));
  const unsigned long long dropped = __popc(__ballot_sync(FULL_WARP, touched && !sound));
  if (tally == nullptr || lane_index() != 0) return;
  if (rows) atomicAdd(&tally->rows, rows);
  if (dropped) atomicAdd(&tally->dropped, dropped);
}

MATH Splat<float> load_splat(const float* splats, long long index) {
  const float4* row = reinterpret_cast<const float4*>(splats) + 2 * index;
  const float4 a = row[0], b = row[1];
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}

MATH void store_splat(float* splats, long long index, const Splat<float>& s) {
  float4* row = reinterpret_cast<float4*>(splats) + 2 * index;
  row[0] = make_float4(s.x, s.y, s.conic_xx, s.conic_xy);
  row[1] = make_float4(s.conic_yy, s.opacity, s.depth, s.radius);
}
