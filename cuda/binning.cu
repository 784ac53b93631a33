// From splats to a list per tile, nearest first, with every count kept on the device.
//
// The visible splats are sorted by depth, their (tile, splat) pairs are written in that order, and
// a stable sort by tile alone finishes the job: two radix passes over the pairs instead of six.
//
// Specialised by BIN_WIDTH and BIN_HEIGHT, the size of a tile.
#include "arguments/tiles.h"
#include "math/footprint.h"
#include "row_access.cuh"

namespace {

// A splat with more tiles than this is written by its whole warp.
constexpr int MOST_TILES_PER_THREAD = 24;

// Calls `visit(first tile, tile count)` for each row of tiles that the splat's ellipse crosses.
template <class Visit>
MATH void for_each_tile_run(const BinArguments& args, const Splat<float>& splat, Visit visit) {
  const Outline<float> outline(footprint_of(splat));
  const Interval<float> rows = cells_within<BIN_HEIGHT>(outline.y_range(), args.height);
  const int columns = (args.width + BIN_WIDTH - 1) / BIN_WIDTH;
  for (int row = int(rows.low); row < int(rows.high); ++row) {
    const float top = float(row * BIN_HEIGHT);
    const Interval<float> run =
        cells_within<BIN_WIDTH>(outline.span(top + 0.5f, top + (BIN_HEIGHT - 0.5f)), args.width);
    visit(row * columns + int(run.low), int(run.high - run.low));
  }
}

// Writes every `stride`-th pair of each run, from the `lane`-th on.
MATH void write_pairs(const BinArguments& args, int splat, int offset, int lane, int stride) {
  for_each_tile_run(args, load_splat(args.splats, splat), [&](int first_tile, int length) {
    for (int i = lane; i < length; i += stride) {
      args.pair_tiles[offset + i] = first_tile + i;
      args.pair_splats[offset + i] = splat;
    }
    offset += length;
  });
}

}  // namespace

extern "C" __global__ void __launch_bounds__(ROW_THREADS) count_tiles(BinArguments args) {
  const long long index = thread_row();
  if (index >= args.count) return;
  const Splat<float> splat = load_splat(args.splats, index);
  int tiles = 0;
  if (is_drawable(splat)) for_each_tile_run(args, splat, [&](int, int length) { tiles += length; });
  args.tile_counts[index] = tiles;
  args.offsets[index] = tiles > 0;
}

// Compacting by a prefix sum, not by atomics, keeps splats of equal depth in the order of the rows.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) list_visible(BinArguments args) {
  const long long index = thread_row();
  if (index >= args.count || args.tile_counts[index] == 0) return;
  const float depth = args.splats[index * SPLAT_FLOATS + SPLAT_DEPTH];
  args.depth_keys[args.offsets[index]] = sortable_depth(__float_as_uint(depth));
  args.order[args.offsets[index]] = int(index);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) order_tile_counts(BinArguments args) {
  const long long rank = thread_row();
  if (rank < *args.visible_count) args.offsets[rank] = args.tile_counts[args.order[rank]];
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) emit_pairs(BinArguments args) {
  const long long rank = thread_row(), needed = *args.needed_pairs;
  const bool overflows = needed > args.capacity;
  if (rank == 0) {
    *args.pair_count = overflows ? 0 : int(needed);
    args.status->most_pairs = max(args.status->most_pairs, needed);
    if (overflows) args.status->overflowed = 1;
  }
  if (overflows) return;

  const bool present = rank < *args.visible_count;
  const int splat = present ? args.order[rank] : 0, offset = present ? args.offsets[rank] : 0;
  const bool large = present && args.tile_counts[splat] > MOST_TILES_PER_THREAD;
  if (present && !large) write_pairs(args, splat, offset, 0, 1);
  for (unsigned lanes = __ballot_sync(FULL_WARP, large); lanes; lanes &= lanes - 1) {
    const int owner = __ffs(lanes) - 1;
    const int shared_splat = __shfl_sync(FULL_WARP, splat, owner);
    write_pairs(args, shared_splat, __shfl_sync(FULL_WARP, offset, owner), lane_index(), WARP_SIZE);
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    find_tile_ranges(TileRangeArguments args) {
  const long long count = *args.pair_count, stride = (long long)gridDim.x * ROW_THREADS;
  for (long long pair = thread_row(); pair < count; pair += stride) {
    const unsigned tile = args.sorted_tiles[pair];
    if (pair == 0 || args.sorted_tiles[pair - 1] != tile) args.ranges[2 * tile] = int(pair);
    if (pair == count - 1 || args.sorted_tiles[pair + 1] != tile)
      args.ranges[2 * tile + 1] = int(pair + 1);
  }
}
