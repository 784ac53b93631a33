// Each row's cheapest entry. A warp takes a row, and each lane one place of every tile, so prices
// are read in whole lines and no cost outlives its comparison.
#include "arguments/kmeans.h"
#include "arguments/tiles.h"
#include "row_access.cuh"

static_assert(PRICE_TILE == WARP_SIZE, "a lane for each place");

struct Offer {
  float cost;
  int index;

  MATH void take(Offer other) {
    if (other.cost < cost || (other.cost == cost && other.index < index)) *this = other;
  }
};

MATH void offer_tiles(const float* prices, int begin, int end, const float* features, int width,
                      Offer& best) {
  const int place = lane_index();
  for (int tile = begin; tile < end; ++tile) {
    const float* price = prices + (long long)tile * (1 + width) * PRICE_TILE + place;
    float cost = price[0];
#pragma unroll 5
    for (int d = 0; d < width; ++d)
      cost = multiply_add(features[d], price[(1 + d) * PRICE_TILE], cost);
    best.take({cost, tile * PRICE_TILE + place});
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) find_cheapest(CheapestArguments args) {
  const long long row = (long long)blockIdx.x * (ROW_THREADS / WARP_SIZE) + warp_index();
  if (row >= args.count) return;
  const float* features = args.features + row * args.width;
  const Offer none = {__uint_as_float(0x7F800000u), 0};
  Offer nominee = none, best = none;
  const auto search = [&](int group) {
    const int* starts = args.group_starts + group;
    offer_tiles(args.tiles, starts[0], starts[1], features, args.width, best);
  };

  const int group_tiles = (args.group_count + PRICE_TILE - 1) / PRICE_TILE;
  offer_tiles(args.group_tiles, 0, group_tiles, features, args.width, nominee);
  int cheaper = 0;
  for (int other = 0; other < WARP_SIZE; ++other)
    cheaper += __shfl_sync(FULL_WARP, nominee.cost, other) < nominee.cost;

  const int hint = args.hints ? args.hints[row] : -1;
  if (hint >= 0) search(hint);
  const bool is_probed = cheaper < args.probes && nominee.cost < none.cost && nominee.index != hint;
  for (unsigned lanes = __ballot_sync(FULL_WARP, is_probed); lanes; lanes &= lanes - 1)
    search(__shfl_sync(FULL_WARP, nominee.index, __ffs(lanes) - 1));

  UNROLL
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    best.take({__shfl_xor_sync(FULL_WARP, best.cost, distance),
               __shfl_xor_sync(FULL_WARP, best.index, distance)});
  }
  if (lane_index() == 0) args.places[row] = best.index, args.costs[row] = best.cost;
}
