// Blending for playback, with the two-level tiles and half precision of HiGS.
//
// Splats are sorted into large regions, which makes few pairs. A warp takes one cell of a region,
// picks its own splats from the region's list by their masks, and blends two pixels per register.
// Each batch of 32 is blended in halves from nothing and then joins totals that are floats, so
// rounding does not grow with the length of the list.
#include "half.cuh"
#include "lists.cuh"
#include "math/blend.h"
#include "math/playback.h"
#include "row_access.cuh"

namespace {

constexpr int CELL_COLUMNS = REGION_WIDTH / PLAY_CELL_SIZE;
constexpr int WARPS = PLAY_THREADS / WARP_SIZE;
constexpr int BLOCKS_PER_REGION = CELL_COLUMNS * (REGION_HEIGHT / PLAY_CELL_SIZE) / WARPS;
constexpr int UNROLLED = 4;
// Leaves room for the rounding of a batch's sum.
constexpr float BRIGHTEST = 60000.f;
static_assert(PLAY_CELL_SIZE * PLAY_CELL_SIZE == 2 * WARP_SIZE && PLAY_CELL_SIZE == CELL_WIDTH,
              "a lane has two pixels");

// A warp's splats, as halves. Footprints are relative to the cell's centre, to keep them small.
struct Batch {
  uint4 shapes[WARP_SIZE];     // s_per_x, s_per_y | s_at_origin, t_per_y | t_at_origin, log_opacity
  unsigned colors[WARP_SIZE];  // red and green; blue is in the last word of the shape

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

extern "C" __global__ void __launch_bounds__(PLAY_THREADS) play(TileBlendArguments arguments) {
  __shared__ Batch batches[WARPS];
  __shared__ int queues[WARPS][WARP_SIZE + PIECE_PAIRS];
  const BlendArguments& args = arguments.blend;
  const SortedPairs& pairs = arguments.pairs;
  const int lane = lane_index(), warp = warp_index();
  const Stretch region = Stretch::by_length(pairs, blockIdx.x / BLOCKS_PER_REGION);
  const int cell = blockIdx.x % BLOCKS_PER_REGION * WARPS + warp;
  const TilePlace place(pairs, region.tile);
  const int left = place.column * REGION_WIDTH + cell % CELL_COLUMNS * PLAY_CELL_SIZE;
  const int top = place.row * REGION_HEIGHT + cell / CELL_COLUMNS * PLAY_CELL_SIZE;
  if (left >= args.width || top >= args.height) return;
  Batch& batch = batches[warp];
  int* queue = queues[warp];

  // A lane's two pixels share a column, half a cell apart.
  constexpr int MIDDLE = PLAY_CELL_SIZE / 2;
  const int own_x = lane % PLAY_CELL_SIZE, own_y = lane / PLAY_CELL_SIZE;
  const unsigned x = to_halves(own_x + 0.5f - MIDDLE, own_x + 0.5f - MIDDLE);
  const unsigned y = to_halves(own_y + 0.5f - MIDDLE, own_y + 0.5f);
  const unsigned least_exponent = to_halves(LOG2_MIN_ALPHA, LOG2_MIN_ALPHA);
  const bool inside[2] = {left + own_x < args.width && top + own_y < args.height,
                          left + own_x < args.width && top + own_y + MIDDLE < args.height};
  Totals totals = {{float(inside[0]), float(inside[1])}, {}};

  // The queue's splats from `taken` to `queued` are still to be blended.
  for (int next = region.begin, taken = 0, queued = 0; next < region.end || taken < queued;) {
    if (queued - taken < WARP_SIZE && next < region.end) {
      const int kept = taken + lane < queued ? queue[taken + lane] : 0;
      __syncwarp();
      queue[lane] = kept;
      __syncwarp();
      for (queued -= taken, taken = 0; next < region.end && queued < WARP_SIZE; next += PIECE_PAIRS)
        queued += gather_splats(pairs, next, region.end, 1u << cell, queue + queued);
    }
    const int count = min(queued - taken, WARP_SIZE);
    if (lane < count) {
      batch.set(args, queue[taken + lane], float(left + MIDDLE), float(top + MIDDLE));
    } else {
      batch.set_empty();
    }
    taken += count;
    __syncwarp();

    Layer layer;
    for (int first = 0; first < count; first += UNROLLED) {
      UNROLL
      for (int i = first; i < first + UNROLLED; ++i)
        layer.add(batch.shapes[i], batch.colors[i], x, y, least_exponent);
    }
    __syncwarp();
    totals.add(layer);
    const float brightest = maximum(totals.transmittance[0], totals.transmittance[1]);
    if (!__any_sync(FULL_WARP, brightest > PLAY_MIN_TRANSMITTANCE)) break;
  }

  UNROLL
  for (int p = 0; p < 2; ++p) {
    const long long row = place.view * args.height + top + own_y + p * MIDDLE;
    const long long pixel = row * args.width + left + own_x;
    if (inside[p]) totals.write(args, p, pixel);
  }
}
