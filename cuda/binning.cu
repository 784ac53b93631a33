// From splats to an unsorted list for each tile, with every count kept on the device: count each
// tile's splats, give each list its room, and fill the lists. sorting.cu goes on from there.
//
// Specialised by BIN_WIDTH and BIN_HEIGHT, the size of a tile, and by BATCHED.
#include "lists.cuh"
#include "math/footprint.h"
#include "row_access.cuh"

namespace {

// The tiles around a splat's outline.
struct Box {
  Outline<float> outline;
  int left, top, columns;
  unsigned depth;
};

// Replaces `own` by its sum over the block's earlier threads, and returns the sum over all.
MATH int block_scan(int& own) {
  constexpr int WARPS = BIN_THREADS / WARP_SIZE;
  __shared__ int warp_totals[WARPS];
  const int warp = threadIdx.x / WARP_SIZE, inclusive = warp_inclusive_scan(own);
  if (lane_index() == WARP_SIZE - 1) warp_totals[warp] = inclusive;
  __syncthreads();
  int total = 0;
  own = inclusive - own;
  UNROLL
  for (int other = 0; other < WARPS; ++other) {
    if (other < warp) own += warp_totals[other];
    total += warp_totals[other];
  }
  return total;
}

// Large splats often lie side by side, so neighbouring groups of rows go to different blocks.
constexpr int GROUP_ROWS = 4;

MATH unsigned splat_of(unsigned thread) {
  return (thread / GROUP_ROWS * gridDim.x + blockIdx.x) * GROUP_ROWS + thread % GROUP_ROWS;
}

// A lane's pair. Neighbouring rows tend to reach the same tiles, and atomics on one counter queue
// up, so the first of the `peers` with the same tile counts for all.
struct Pair {
  int* counter;  // null where the lane has no pair
  unsigned peers;
  unsigned long long key;

  MATH int rank() const { return __popc(peers & lanes_below()); }
  MATH int count_peers() const {
    return counter && rank() == 0 ? atomicAdd(counter, __popc(peers)) : 0;
  }
};

// Calls `visit(pair)`, in whole warps, for each tile that one of the block's splats reaches. The
// tiles of all their boxes are dealt out evenly, over the threads and over the grid's y.
template <class Visit>
MATH void for_each_pair(const BinArguments& args, Visit visit) {
  __shared__ Box boxes[BIN_THREADS];
  __shared__ int starts[BIN_THREADS];
  const BlendArguments& frame = args.frame;
  const unsigned index = splat_of(threadIdx.x);
  const Splat<float> splat =
      index < unsigned(frame.count) ? load_splat(frame.splats, index) : Splat<float>{};
  int tiles = 0;
  if (is_drawable(splat)) {
    const Outline<float> outline(footprint_of(splat));
    const Interval<float> columns = cells_within<BIN_WIDTH>(outline.x_range(), frame.width);
    const Interval<float> rows = cells_within<BIN_HEIGHT>(outline.y_range(), frame.height);
    tiles = int((columns.high - columns.low) * (rows.high - rows.low));
    const float order = BATCHED && frame.order ? frame.order[index] : splat.depth;
    boxes[threadIdx.x] = {outline, int(columns.low), int(rows.low), int(columns.high - columns.low),
                          sortable_depth(__float_as_uint(order))};
  }
  const int total = block_scan(tiles);
  starts[threadIdx.x] = tiles;
  __syncthreads();

  const int start = blockIdx.y * BIN_THREADS + warp_index() * WARP_SIZE;
  for (int first = start; first < total; first += gridDim.y * BIN_THREADS) {
    const int i = min(first + lane_index(), total - 1);
    int owner = 0;
    UNROLL
    for (int step = BIN_THREADS / 2; step > 0; step /= 2)
      owner += starts[owner + step] <= i ? step : 0;
    const Box box = boxes[owner];
    const unsigned in_box = i - starts[owner];
    const int row = box.top + in_box / box.columns, column = box.left + in_box % box.columns;
    const int top = row * BIN_HEIGHT, left = column * BIN_WIDTH;
    const Interval<float> span = box.outline.span(top + 0.5f, top + (BIN_HEIGHT - 0.5f));
    const bool reaches = first + lane_index() < total && span.low <= left + (BIN_WIDTH - 0.5f) &&
                         span.high >= left + 0.5f;
    const int view = BATCHED ? splat_of(owner) / (frame.count / frame.views) : 0;
    const int tile = (view * args.pairs.rows + row) * args.pairs.columns + column;
    visit(Pair{reaches ? args.pairs.counters + tile * COUNTER_STRIDE : nullptr,
               __match_any_sync(FULL_WARP, reaches ? tile : -1),
               (unsigned long long)box.depth << 32 | splat_of(owner)});
  }
}

// Appends the tile of each lane that has one to its class, with one atomic for each class.
MATH void schedule_tile(const SortedPairs& pairs, int tile, int length) {
  const int length_class =
      tile < pairs.tile_count ? min(32 - __clz(length), LENGTH_CLASSES - 1) : -1;
  const unsigned peers = __match_any_sync(FULL_WARP, length_class);
  const int earlier = __popc(peers & lanes_below());
  int first = 0;
  if (length_class >= 0 && earlier == 0)
    first = atomicAdd(pairs.totals->tiles + length_class, __popc(peers));
  first = __shfl_sync(FULL_WARP, first, __ffs(peers) - 1);
  if (length_class >= 0) pairs.schedule[length_class * pairs.tile_count + first + earlier] = tile;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(BIN_THREADS) count_pairs(BinArguments args) {
  for_each_pair(args, [](const Pair& pair) { pair.count_peers(); });
}

// One thread per tile. Lists need not lie in any order, so a warp takes its room with one atomic.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) allocate_lists(BinArguments args) {
  const SortedPairs& pairs = args.pairs;
  const int tile = int(thread_row());
  const int length = tile < pairs.tile_count ? pairs.counters[tile * COUNTER_STRIDE] : 0;
  schedule_tile(pairs, tile, length);

  long long end = warp_inclusive_scan((long long)length), base = 0;
  if (lane_index() == WARP_SIZE - 1) {
    base = atomicAdd(&pairs.totals->pairs, (unsigned long long)end);
    atomicMax(&args.status->most_pairs, base + end);
    if (base + end > pairs.capacity) args.status->overflowed = 1;
  }
  end += __shfl_sync(FULL_WARP, base, WARP_SIZE - 1);
  if (tile >= pairs.tile_count || end > pairs.capacity) return;

  const int begin = int(end) - length;
  pairs.counters[tile * COUNTER_STRIDE] = pairs.ranges[2 * tile] = begin;
  pairs.ranges[2 * tile + 1] = int(end);
  for (int cut = (begin + PIECE_PAIRS - 1) / PIECE_PAIRS; cut * PIECE_PAIRS < end; ++cut)
    pairs.cut_tiles[cut] = tile;
}

// It meets the very pairs that were counted, since a footprint's maths rounds alike everywhere.
extern "C" __global__ void __launch_bounds__(BIN_THREADS) emit_pairs(BinArguments args) {
  if (pair_count(args.pairs) == 0) return;
  for_each_pair(args, [&](const Pair& pair) {
    const int first = __shfl_sync(FULL_WARP, pair.count_peers(), __ffs(pair.peers) - 1);
    if (pair.counter) args.pairs.keys[first + pair.rank()] = pair.key;
  });
}
