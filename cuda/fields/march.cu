// Rendering a radiance field in one kernel. Each lane walks a ray, the warp runs the networks on
// its 32 samples together, and a lane whose ray has ended takes the warp's next one.
#include "fields/grid.cuh"
#include "fields/network.cuh"
#include "math/composite.h"

using namespace fields;

constexpr int RAY_COLUMNS = COLOR_INPUTS - GEOMETRY_COLUMNS;
using ColorNetwork = Network<COLOR_INPUTS, COLOR_WIDTH, COLOR_HIDDEN_LAYERS, NETWORK_COLUMN_STEP,
                             ACTIVATION_RELU, ACTIVATION_NONE>;

// One of the first eight columns, of the row that belongs to this lane.
MATH float own_value(const Sums<16, 2>& sums, int column) {
  const int lane = lane_index();
  float own = 0.f;
  UNROLL
  for (int eighth = 0; eighth < 4; ++eighth) {
    const float held = sums.tiles[eighth / 2][0][eighth % 2 * 2 + column % 2];
    const float value = __shfl_sync(FULL_WARP, held, lane % 8 * 4 + column / 2);
    if (lane / 8 == eighth) own = value;
  }
  return own;
}

MATH void stage_ray(const MarchArguments& args, const float* direction, Staging<RAY_COLUMNS>& to) {
  float columns[DIRECTION_COLUMNS];
  direction_columns(direction, columns);
  UNROLL
  for (int i = 0; i < DIRECTION_COLUMNS; i += 2) to.put(i, columns[i], columns[i + 1]);
  for (int i = 0; i < RAY_COLUMNS - DIRECTION_COLUMNS; i += 2) {
    to.put(DIRECTION_COLUMNS + i, args.code[i], args.code[i + 1]);
  }
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) march_field(MarchArguments args) {
  constexpr int WARPS = FIELD_THREADS / WARP_SIZE;
  __shared__ Staging<INPUTS> encodings[WARPS];
  __shared__ Staging<RAY_COLUMNS> ray_inputs[WARPS];
  const int warp = threadIdx.x / WARP_SIZE;
  const long long warps = gridDim.x * WARPS, number = blockIdx.x * WARPS + warp;
  int next = args.sampling.count * number / warps;
  const int last = args.sampling.count * (number + 1) / warps;
  const bool shades = args.color.weights;
  MarchedRay ray = {};

  for (bool has_sample = false;; has_sample = has_sample && ray.advance(args)) {
    unsigned idle = __ballot_sync(FULL_WARP, !has_sample);
    for (; idle && next < last; idle = __ballot_sync(FULL_WARP, !has_sample)) {
      const int own = next + __popc(idle & lanes_below());
      next += __popc(idle);
      if (has_sample || own >= last) continue;
      ray.begin(args, own);
      has_sample = ray.advance(args);
      if (has_sample && shades) stage_ray(args, ray.walk.direction, ray_inputs[warp]);
    }
    if (idle == FULL_WARP) return;

    Halves<INPUTS, 2> encoded;
    stage_encoding<INPUTS>(args.grid, ray.sample.point, has_sample, encodings[warp]);
    encodings[warp].take(encoded);
    const Sums<GEOMETRY_COLUMNS, 2> geometry = SpecialisedNetwork(args.density).run(encoded);
    const float log_density = own_value(geometry, 0);
    const float weight = has_sample ? ray.absorb(args, log_density) : 0.f;
    const bool is_shaded = shades && weight > LEAST_SHADED_WEIGHT;
    if (!__any_sync(FULL_WARP, is_shaded)) continue;

    // The row of a lane that has never had a ray is garbage, but no row reaches another.
    Halves<COLOR_INPUTS, 2> inputs;
    const Halves<GEOMETRY_COLUMNS, 2> rounded = geometry.halves();
    UNROLL
    for (int i = 0; i < 4; ++i) inputs.tiles[i / 2][i % 2] = rounded.tiles[i / 2][i % 2];
    ray_inputs[warp].take<GEOMETRY_COLUMNS>(inputs);
    const Sums<16, 2> logits = ColorNetwork(args.color).run(inputs);
    UNROLL
    for (int c = 0; c < 3; ++c) {
      const float logit = own_value(logits, c);
      if (is_shaded) ray.color[c] += weight * sigmoid(logit);
    }
  }
}
