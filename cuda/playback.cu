// Blending for playback, with the two-level tiles and half precision of HiGS.
//
// Splats are sorted into large regions, which makes few pairs. A warp takes one patch of a region,
// picks its own splats from the region's list by their masks, and blends two pixels per register.
// Each batch of 32 is blended in halves from nothing and then joins totals that are floats, so
// rounding does not grow with the length of the list.
#include "arguments/tiles.h"
#include "half.cuh"
#include "math/blend.h"
#include "math/playback.h"
#include "row_access.cuh"

namespace {

constexpr int PATCH_COLUMNS = REGION_WIDTH / PLAY_PATCH_SIZE;
constexpr int PATCH_ROWS = REGION_HEIGHT / PLAY_PATCH_SIZE;
constexpr int WARPS = PLAY_THREADS / WARP_SIZE;
constexpr int UNROLLED = 4;
// Leaves room for the rounding of a batch's sum.
constexpr float BRIGHTEST = 60000.f;
static_assert(PATCH_COLUMNS * PATCH_ROWS == 32 && PLAY_PATCH_SIZE * PLAY_PATCH_SIZE == 64, "");

MATH int region_columns(const BlendArguments& args) {
  return (args.width + REGION_WIDTH - 1) / REGION_WIDTH;
}

// A warp's splats, as halves. Footprints are relative to the patch's centre, to keep them small.
struct Batch {
  uint4 shapes[WARP_SIZE];     // s_per_x, s_per_y | s_at_origin, t_per_y | t_at_origin, log_opacity
  unsigned colors[WARP_SIZE];  // red and green; blue is in the last word of the shape
  int waiting[2 * WARP_SIZE];

  MATH void set(const BlendArguments& args, long long splat, float centre_x, float centre_y) {
    const LocalFootprint<float> f =
        relative_to(footprint_of(load_splat(args.splats, splat)), centre_x, centre_y);
    const float* rgb = args.features + 3 * splat;
    shapes[lane_index()] = {to_halves(f.s_per_x, f.s_per_y), to_halves(f.s_at_origin, f.t_per_y),
                            to_halves(f.t_at_origin, f.log_opacity),
                            to_halves(minimum(rgb[2], BRIGHTEST), 0.f)};
    colors[lane_index()] = to_halves(minimum(rgb[0], BRIGHTEST), minimum(rgb[1], BRIGHTEST));
  }

  MATH void set_empty() {
    shapes[lane_index()] = {0u, 0u, to_halves(0.f, 2.f * LOG2_MIN_ALPHA), 0u};
    colors[lane_index()] = 0u;
  }
};

// A lane's two pixels, over one batch. Cover counts up from 0, where halves are finest.
struct Layer {
  unsigned cover = 0u, sums[3] = {};

  MATH void add(uint4 shape, unsigned colors, unsigned x, unsigned y, unsigned least_exponent) {
    const unsigned s = multiply_add_halves(
        high_twice(shape.x), y, multiply_add_halves(low_twice(shape.x), x, low_twice(shape.y)));
    const unsigned t = multiply_add_halves(high_twice(shape.y), y, low_twice(shape.z));
    const unsigned exponent = multiply_add_halves(
        negate_halves(s), s, multiply_add_halves(negate_halves(t), t, high_twice(shape.z)));
    const unsigned alpha = powers_of_two_from(exponent, least_exponent);
    const unsigned weight = multiply_add_halves(negate_halves(alpha), cover, alpha);
    cover = add_halves(cover, weight);
    sums[0] = multiply_add_halves(weight, low_twice(colors), sums[0]);
    sums[1] = multiply_add_halves(weight, high_twice(colors), sums[1]);
    sums[2] = multiply_add_halves(weight, low_twice(shape.w), sums[2]);
  }
};

struct Totals {
  float transmittance[2], sums[2][3];

  MATH void add(const Layer& layer) {
    UNROLL
    for (int c = 0; c < 3; ++c) {
      const float2 sum = from_halves(layer.sums[c]);
      sums[0][c] += transmittance[0] * sum.x, sums[1][c] += transmittance[1] * sum.y;
    }
    const float2 cover = from_halves(layer.cover);
    transmittance[0] *= 1.f - cover.x, transmittance[1] *= 1.f - cover.y;
  }

  MATH void write(const BlendArguments& args, int p, long long pixel) const {
    args.alpha[pixel] = 1.f - transmittance[p];
    UNROLL
    for (int c = 0; c < 3; ++c) {
      args.image[3 * pixel + c] =
          sums[p][c] + (args.background ? transmittance[p] * args.background[c] : 0.f);
    }
  }
};

}  // namespace

extern "C" __global__ void __launch_bounds__(ROW_THREADS) mark_patches(PlayArguments args) {
  const RegionLists& lists = args.lists;
  const long long count = *lists.pair_count, stride = (long long)gridDim.x * ROW_THREADS;
  const unsigned columns = region_columns(args.blend);
  for (long long pair = thread_row(); pair < count; pair += stride) {
    const unsigned region = lists.patches[pair];
    Footprint<float> footprint = footprint_of(load_splat(args.blend.splats, lists.splats[pair]));
    footprint.x -= region % columns * REGION_WIDTH, footprint.y -= region / columns * REGION_HEIGHT;
    const Outline<float> outline(footprint);
    unsigned reached = 0;
    UNROLL
    for (int row = 0; row < PATCH_ROWS; ++row) {
      const Interval<float> cells = cells_within<PLAY_PATCH_SIZE>(
          outline.span(row * PLAY_PATCH_SIZE + 0.5f, (row + 1) * PLAY_PATCH_SIZE - 0.5f),
          REGION_WIDTH);
      reached |= ((1u << int(cells.high)) - (1u << int(cells.low))) << row * PATCH_COLUMNS;
    }
    lists.patches[pair] = reached;
  }
}

extern "C" __global__ void __launch_bounds__(PLAY_THREADS) play(PlayArguments arguments) {
  __shared__ Batch batches[WARPS];
  const BlendArguments& args = arguments.blend;
  const RegionLists& lists = arguments.lists;
  Batch& batch = batches[threadIdx.x / WARP_SIZE];
  const int lane = lane_index(), column = blockIdx.x * WARPS + threadIdx.x / WARP_SIZE;
  const int row = blockIdx.y, left = column * PLAY_PATCH_SIZE, top = row * PLAY_PATCH_SIZE;
  if (left >= args.width) return;

  const int region = row / PATCH_ROWS * region_columns(args) + column / PATCH_COLUMNS;
  const unsigned own_bit = 1u << (row % PATCH_ROWS * PATCH_COLUMNS + column % PATCH_COLUMNS);
  const int end = lists.ranges[2 * region + 1];
  int next = lists.ranges[2 * region], waiting = 0;

  // A lane's two pixels share a column, half a patch apart.
  constexpr int MIDDLE = PLAY_PATCH_SIZE / 2;
  const int own_x = lane % PLAY_PATCH_SIZE, own_y = lane / PLAY_PATCH_SIZE;
  const unsigned x = to_halves(own_x + 0.5f - MIDDLE, own_x + 0.5f - MIDDLE);
  const unsigned y = to_halves(own_y + 0.5f - MIDDLE, own_y + 0.5f);
  const unsigned least_exponent = to_halves(LOG2_MIN_ALPHA, LOG2_MIN_ALPHA);
  const bool inside[2] = {left + own_x < args.width && top + own_y < args.height,
                          left + own_x < args.width && top + own_y + MIDDLE < args.height};
  Totals totals = {{float(inside[0]), float(inside[1])}, {}};

  while (next < end || waiting > 0) {
    for (; next < end && waiting < WARP_SIZE; next += WARP_SIZE) {
      const bool is_own = next + lane < end && lists.patches[next + lane] & own_bit;
      const unsigned own = __ballot_sync(FULL_WARP, is_own);
      if (is_own) batch.waiting[waiting + __popc(own & lanes_below())] = lists.splats[next + lane];
      waiting += __popc(own);
    }
    __syncwarp();
    const int count = min(waiting, WARP_SIZE);
    if (lane < count) {
      batch.set(args, batch.waiting[lane], float(left + MIDDLE), float(top + MIDDLE));
    } else {
      batch.set_empty();
    }
    waiting -= count;
    if (lane < waiting) batch.waiting[lane] = batch.waiting[WARP_SIZE + lane];
    __syncwarp();

    Layer layer;
    for (int first = 0; first < count; first += UNROLLED) {
      UNROLL
      for (int i = first; i < first + UNROLLED; ++i)
        layer.add(batch.shapes[i], batch.colors[i], x, y, least_exponent);
    }
    totals.add(layer);
    const float brightest = maximum(totals.transmittance[0], totals.transmittance[1]);
    if (!__any_sync(FULL_WARP, brightest > PLAY_MIN_TRANSMITTANCE)) break;
  }

  UNROLL
  for (int p = 0; p < 2; ++p) {
    const long long pixel = (long long)(top + own_y + p * MIDDLE) * args.width + left + own_x;
    if (inside[p]) totals.write(args, p, pixel);
  }
}
