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

MATH void add_scaled(float* to, Features gradient, float scale) {
  UNROLL
  for (int f = 0; f < GRID_FEATURES; ++f) gradient.values[f] *= scale;
  add_atomically<GRID_FEATURES>(to, gradient.values);
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) encode(EncodeArguments args) {
  const long long n = own_point();
  if (n >= args.count) return;
  const Corners corners(args.grid.levels[blockIdx.y], args.points + n * GRID_DIMENSIONS);
  corners.interpolated(args.grid).store(args.encoded + n * args.columns +
                                        blockIdx.y * GRID_FEATURES);
}

MATH void scatter(const EncodeBackwardArguments& args, const Corners& corners, int corner,
                  const Features& gradient) {
  const FieldGrid& grid = args.forward.grid;
  const float weight = corners.cell.weight(corner);
  add_scaled(args.table_gradients + corners.chosen_row(grid, corner) * GRID_FEATURES, gradient,
             weight);
  if (!corners.has_probes || !args.share_gradients) return;
  const float* candidates = grid.table + (long long)corners.rows[corner] * GRID_FEATURES;
  float d_shares[GRID_PROBES];
  UNROLL
  for (int k = 0; k < GRID_PROBES; ++k) {
    d_shares[k] = weight * dot(gradient, Features::at(candidates + k * GRID_FEATURES));
  }
  add_atomically<GRID_PROBES>(args.share_gradients + (long long)corners.slots[corner] * GRID_PROBES,
                              d_shares);
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS)
    encode_backward(EncodeBackwardArguments args) {
  const EncodeArguments& forward = args.forward;
  const long long n = own_point();
  if (n >= forward.count) return;
  const Corners corners(forward.grid.levels[blockIdx.y], forward.points + n * GRID_DIMENSIONS);
  const Features gradient =
      Features::at(args.encoded_gradients + n * forward.columns + blockIdx.y * GRID_FEATURES);
  if (args.table_gradients) {
    UNROLL
    for (int corner = 0; corner < CORNERS; ++corner) scatter(args, corners, corner, gradient);
  }
  if (!args.point_gradients) return;
  float slopes[GRID_DIMENSIONS] = {};
  UNROLL
  for (int corner = 0; corner < CORNERS; ++corner) {
    const float pull = dot(gradient, corners.features(forward.grid, corner));
    UNROLL
    for (int i = 0; i < GRID_DIMENSIONS; ++i) slopes[i] += pull * corners.cell.weight(corner, i);
  }
  add_atomically<GRID_DIMENSIONS>(args.point_gradients + n * GRID_DIMENSIONS, slopes);
}
