// Feature grids, a thread for each point and level. Blocks run level by level, so that the level
// at work stays in the cache.
#include "fields/grid.cuh"
#include "fields/tensor_core.cuh"

using namespace fields;

MATH long long own_point() { return (long long)blockIdx.x * FIELD_THREADS + threadIdx.x; }

MATH float dot(const Features& a, const Features& b) {
  float sum = 0.f;
  UNROLL
  for (int f = 0; f < GRID_FEATURES; ++f) sum += a.values[f] * b.values[f];
  return sum;
}

MATH void add_scaled(Features& sum, const Features& added, float scale) {
  UNROLL
  for (int f = 0; f < GRID_FEATURES; ++f) sum.values[f] += scale * added.values[f];
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) encode(EncodeArguments args) {
  const long long n = own_point();
  if (n >= args.count) return;
  const Corners corners(args.grid.levels[blockIdx.y], args.points + n * GRID_DIMENSIONS);
  corners.interpolated(args.grid).store(args.encoded + n * args.columns +
                                        blockIdx.y * GRID_FEATURES);
}

using GridCell = Cell<GRID_DIMENSIONS, float>;

MATH bool is_same(const GridCell& a, const GridCell& b) {
  bool same = true;
  UNROLL
  for (int axis = 0; axis < GRID_DIMENSIONS; ++axis) same &= a.low[axis] == b.low[axis];
  return same;
}

MATH void scatter(const EncodeBackwardArguments& args, const Corners& corners, int corner,
                  const Features& gradient) {
  const FieldGrid& grid = args.forward.grid;
  add_atomically<GRID_FEATURES>(
      args.table_gradients + corners.chosen_row(grid, corner) * GRID_FEATURES, gradient.values);
  if (!corners.has_probes || !args.share_gradients) return;
  const float* candidates = grid.table + (long long)corners.rows[corner] * GRID_FEATURES;
  float d_shares[GRID_PROBES];
  UNROLL
  for (int k = 0; k < GRID_PROBES; ++k) {
    d_shares[k] = dot(gradient, Features::at(candidates + k * GRID_FEATURES));
  }
  add_atomically<GRID_PROBES>(args.share_gradients + (long long)corners.slots[corner] * GRID_PROBES,
                              d_shares);
}

// Adds to the point's gradient, and stores the features that these weights interpolate.
template <class Weights>
MATH void differentiate_point(const FieldGrid& grid, const Corners& corners, const Weights& weights,
                              const Features& gradient, float* point_gradient, float* tangent) {
  float pulls[CORNERS], slopes[GRID_DIMENSIONS] = {};
  Features sum = {};
  UNROLL
  for (int corner = 0; corner < CORNERS; ++corner) {
    const Features found = corners.features(grid, corner);
    pulls[corner] = dot(gradient, found);
    add_scaled(sum, found, weights.weight(corner));
  }
  if (tangent) sum.store(tangent);
  if (!point_gradient) return;
  add_slopes<GRID_DIMENSIONS>(weights, pulls, slopes);
  add_atomically<GRID_DIMENSIONS>(point_gradient, slopes);
}

// The atomics set the pace. Samples along a ray stay in a coarse cell for a while, so a thread
// takes several points in a row, and adds to a cell's corners only as it leaves the cell.
template <bool IS_SECOND>
MATH void backward(const EncodeBackwardArguments& args) {
  const EncodeArguments& forward = args.forward;
  const GridLevel level = forward.grid.levels[blockIdx.y];
  const long long first = own_point() * POINTS_IN_A_ROW;
  const long long end = min(first + POINTS_IN_A_ROW, (long long)forward.count);
  constexpr bool SUMS_FIT = CORNERS * GRID_FEATURES <= 64;  // in registers
  Features sums[CORNERS] = {};
  for (long long n = first; n < end; ++n) {
    const float* point = forward.points + n * GRID_DIMENSIONS;
    const Corners corners(level, point);
    const GridCell next(level, GRID_IS_SMOOTH, point + (n + 1 < end) * GRID_DIMENSIONS);
    const auto weights = [&] {
      if constexpr (IS_SECOND) {
        const float* direction = args.directions + n * GRID_DIMENSIONS;
        return WeightChanges<GRID_DIMENSIONS, float>(level, GRID_IS_SMOOTH, corners.cell,
                                                     direction);
      } else {
        return corners.cell;
      }
    }();
    const long long place = n * forward.columns + blockIdx.y * GRID_FEATURES;
    const Features gradient = Features::at(args.encoded_gradients + place);
    float* tangent = IS_SECOND && args.tangents ? args.tangents + place : nullptr;
    if (args.point_gradients || tangent) {
      float* slopes = args.point_gradients ? args.point_gradients + n * GRID_DIMENSIONS : nullptr;
      differentiate_point(forward.grid, corners, weights, gradient, slopes, tangent);
    }
    if (!args.table_gradients) continue;
    UNROLL
    for (int corner = 0; corner < CORNERS; ++corner) {
      add_scaled(sums[corner], gradient, weights.weight(corner));
    }
    if (SUMS_FIT && n + 1 < end && is_same(corners.cell, next)) continue;
    UNROLL
    for (int corner = 0; corner < CORNERS; ++corner) {
      scatter(args, corners, corner, sums[corner]);
      sums[corner] = {};
    }
  }
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS)
    encode_backward(EncodeBackwardArguments args) {
  backward<false>(args);
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS)
    encode_double_backward(EncodeBackwardArguments args) {
  backward<true>(args);
}
