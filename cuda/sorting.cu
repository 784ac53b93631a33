// Sorts each tile's list by depth, and splats of equal depth by row. No two keys of a list are
// equal, so a key's place in a merge is the number of keys below it, which each thread finds alone.
//
// A block sorts a run in shared memory, and then each key is ranked among its list's other runs.
// That is quadratic in their number, so a very long list first has them merged into long runs.
//
// Specialised by BIN_WIDTH and BIN_HEIGHT, the size of a tile, and by BATCHED.
#include "arguments/playback.h"
#include "lists.cuh"
#include "math/footprint.h"
#include "row_access.cuh"

namespace {

using Key = unsigned long long;
constexpr Key LAST_KEY = ~0ull;
static_assert(sizeof(Key) == sizeof(ListEntry), "a long list's keys wait where its entries go");

MATH bool is_long(const Stretch& stretch) {
  return stretch.list_end - stretch.list_begin > LONG_RUN_PAIRS;
}

MATH Key* spare_keys(const SortedPairs& pairs) { return reinterpret_cast<Key*>(pairs.entries); }

constexpr int KEYS_PER_THREAD = RUN_PAIRS / SORT_THREADS;
using OwnKeys = Key[KEYS_PER_THREAD];

MATH void sort_in_registers(OwnKeys& own) {
  UNROLL
  for (int pass = 0; pass < KEYS_PER_THREAD; ++pass) {
    UNROLL
    for (int i = pass % 2; i + 1 < KEYS_PER_THREAD; i += 2) {
      const Key a = own[i], b = own[i + 1];
      own[i] = a < b ? a : b, own[i + 1] = a < b ? b : a;
    }
  }
}

// The keys from `first` on, once runs of `length` are merged in pairs. A search along the merge
// path finds how many keys of each run come before those.
MATH void merge_from(const Key* keys, int count, int length, int first, OwnKeys& own) {
  const int begin = first & -2 * length;
  const int middle = min(begin + length, count), end = min(middle + length, count);
  int a = max(begin, first - (end - middle));
  for (int last = min(first, middle); a < last;) {
    const int probe = (a + last) / 2;
    if (keys[probe] < keys[middle + first - 1 - probe]) {
      a = probe + 1;
    } else {
      last = probe;
    }
  }
  int b = middle + first - a;
  Key of_a = a < middle ? keys[a] : LAST_KEY, of_b = b < end ? keys[b] : LAST_KEY;
  UNROLL
  for (int i = 0; i < KEYS_PER_THREAD; ++i) {
    const bool takes_a = of_a < of_b;
    own[i] = takes_a ? of_a : of_b;
    a += takes_a, b += !takes_a;
    const int at = takes_a ? a : b;
    const Key next = at < (takes_a ? middle : end) ? keys[at] : LAST_KEY;
    of_a = takes_a ? next : of_a, of_b = takes_a ? of_b : next;
  }
}

MATH int count_below(const Key* keys, int count, Key key) {
  int below = 0;
  for (int step = 1 << (31 - __clz(count)); step > 0; step >>= 1) {
    if (below + step <= count && keys[below + step - 1] < key) below += step;
  }
  return below;
}

// Where the key at `position` belongs among the runs of `length` that lie from `begin` to `end`.
MATH int merged_position(const Key* keys, int position, int begin, int end, int length) {
  const Key key = keys[position];
  int merged = begin;
  for (int run = begin, next; run < end; run = next) {
    next = min(end, (run & -length) + length);
    merged += run <= position && position < next ? position - run
                                                 : count_below(keys + run, next - run, key);
  }
  return merged;
}

MATH unsigned cells_reached(const BinArguments& args, int splat, int tile) {
  constexpr int HEIGHT = BIN_WIDTH == TILE_SIZE ? CELL_HEIGHT : PLAY_CELL_SIZE;
  constexpr int COLUMNS = BIN_WIDTH / CELL_WIDTH, ROWS = BIN_HEIGHT / HEIGHT;
  static_assert(COLUMNS * ROWS <= 32, "a tile's cells must fit one word");
  Footprint<float> footprint = footprint_of(load_splat(args.frame.splats, splat));
  const TilePlace place(args.pairs, tile);
  footprint.x -= place.column * BIN_WIDTH, footprint.y -= place.row * BIN_HEIGHT;
  const Outline<float> outline(footprint);
  unsigned reached = 0;
  UNROLL
  for (int row = 0; row < ROWS; ++row) {
    const Interval<float> cells = cells_within<CELL_WIDTH>(
        outline.span(row * HEIGHT + 0.5f, (row + 1) * HEIGHT - 0.5f), BIN_WIDTH);
    reached |= ((1u << int(cells.high)) - (1u << int(cells.low))) << row * COLUMNS;
  }
  return reached;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(SORT_THREADS) sort_runs(BinArguments args) {
  __shared__ Key buffers[2][RUN_PAIRS];  // in turns, so that a round needs one barrier
  const SortedPairs& pairs = args.pairs;
  const Stretch run = Stretch::between_cuts<RUN_PAIRS>(pairs);
  const int count = run.end - run.begin, first = threadIdx.x * KEYS_PER_THREAD;
  if (count == 0) return;
  OwnKeys own;
  UNROLL
  for (int i = 0; i < KEYS_PER_THREAD; ++i)
    own[i] = first + i < count ? pairs.keys[run.begin + first + i] : LAST_KEY;
  if (first < count) sort_in_registers(own);

  Key* keys = buffers[0];
  for (int length = KEYS_PER_THREAD, turn = 1;; length *= 2, keys = buffers[turn++ % 2]) {
    UNROLL
    for (int i = 0; i < KEYS_PER_THREAD; ++i) {
      if (first < count) keys[first + i] = own[i];
    }
    __syncthreads();
    if (length >= count) break;
    if (first < count) merge_from(keys, count, length, first, own);
  }
  Key* to = (is_long(run) ? spare_keys(pairs) : pairs.keys) + run.begin;
  for (int i = threadIdx.x; i < count; i += SORT_THREADS) to[i] = keys[i];
}

// It seldom has work, and empty blocks take time, so a small grid goes through all pieces.
extern "C" __global__ void __launch_bounds__(PIECE_PAIRS) merge_long_lists(BinArguments args) {
  const SortedPairs& pairs = args.pairs;
  static_assert(LONG_RUN_PAIRS >= 1 << (LENGTH_CLASSES - 2), "long lists are in the last class");
  if (pairs.totals->tiles[LENGTH_CLASSES - 1] == 0) return;
  const int pieces = (pairs.capacity + PIECE_PAIRS - 1) / PIECE_PAIRS + pairs.tile_count;
  for (int block = blockIdx.x; block < pieces; block += gridDim.x) {
    const Stretch piece = Stretch::between_cuts<PIECE_PAIRS>(pairs, block);
    const int position = piece.begin + threadIdx.x;
    if (position >= piece.end || !is_long(piece)) continue;
    const int begin = max(piece.list_begin, position & -LONG_RUN_PAIRS);
    const int end = next_cut<LONG_RUN_PAIRS>(position, piece.list_end);
    const Key* keys = spare_keys(pairs);
    pairs.keys[merged_position(keys, position, begin, end, RUN_PAIRS)] = keys[position];
  }
}

// A thread per pair.
extern "C" __global__ void __launch_bounds__(PIECE_PAIRS) merge_runs(BinArguments args) {
  const SortedPairs& pairs = args.pairs;
  const Stretch piece = Stretch::between_cuts<PIECE_PAIRS>(pairs);
  const int position = piece.begin + threadIdx.x;
  if (position >= piece.end) return;
  const int splat = int(unsigned(pairs.keys[position]));
  const unsigned cells = cells_reached(args, splat, piece.tile);
  const int merged = merged_position(pairs.keys, position, piece.list_begin, piece.list_end,
                                     is_long(piece) ? LONG_RUN_PAIRS : RUN_PAIRS);
  reinterpret_cast<uint2*>(pairs.entries)[merged] = make_uint2(splat, cells);
}
