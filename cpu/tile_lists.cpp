#include "tile_lists.h"

#include <new>
#include <numeric>

namespace {

constexpr int CHUNKS_PER_THREAD = 4;

// A box this small wastes less than its exact outline would cost; blocks are culled exactly later.
constexpr int LARGEST_BOXED_SPLAT = 6;

struct TileBox {
  IntVector left, right, top, bottom;
};

template <class Emit>
void emit_exactly(const BlendArguments& args, const float* row, int top, int bottom, Emit emit) {
  Lanes values[SPLAT_FLOATS];
  for (int i = 0; i < SPLAT_FLOATS; ++i) values[i] = row[i];
  const Outline<Lanes> outline(footprint_of(splat_at(values)));
  for (int first = top; first < bottom; first += LANES) {
    const Lanes y = (lane_indices() + float(first)) * TILE_HEIGHT;
    const Interval<Lanes> tiles =
        cells_within<TILE_WIDTH>(outline.span(y + 0.5f, y + (TILE_HEIGHT - 0.5f)), args.width);
    for (int lane = 0; lane < std::min(LANES, bottom - first); ++lane) {
      emit(first + lane, int(tiles.low[lane]), int(tiles.high[lane]));
    }
  }
}

__attribute__((flatten)) void list_pairs(const BlendArguments& args, int columns, int rows,
                                         Chunk& chunk) {
  size_t count = 0, view_end = 0;
  int first_tile = -columns * rows;  // of the view whose splats end there
  for_each_batch(chunk.begin, chunk.end, [&](RowBatch batch) {
    Lanes values[SPLAT_FLOATS];
    batch.load<SPLAT_FLOATS>(args.splats, values);
    const Splat<Lanes> splat = splat_at(values);
    const unsigned drawable = lane_bits(is_drawable(splat) & batch.present());
    if (!drawable) return;
    const Outline<Lanes> outline(footprint_of(splat));
    const Interval<Lanes> x = cells_within<TILE_WIDTH>(outline.x_range(), args.width);
    const Interval<Lanes> y = cells_within<TILE_HEIGHT>(outline.y_range(), args.height);
    const TileBox box = {to_integers(x.low), to_integers(x.high), to_integers(y.low),
                         to_integers(y.high)};
    Lanes order = splat.depth;
    if (args.order) batch.load<1>(args.order, &order);
    for_each_bit(drawable, [&](int lane) {
      const size_t index = batch.first + lane;
      while (index >= view_end) view_end += args.count / args.views, first_tile += columns * rows;
      const Pair pair = {uint32_t(index), sortable_depth(BitVector(order.v)[lane])};
      const int left = box.left[lane], width = box.right[lane] - left;
      const int top = box.top[lane], height = box.bottom[lane] - top;
      const size_t most = count + size_t(width) * height + 1;
      if (most > chunk.emitted.size()) chunk.emitted.resize(most + most / 4);
      Chunk::Emitted* const out = chunk.emitted.data();
      // Most splats are this small, and loops over their tiles would be mispredicted.
      if (std::max(width, height) <= 2) {
        UNROLL
        for (int i = 0; i < 4; ++i) {
          out[count] = {pair, uint32_t(first_tile + (top + i / 2) * columns + left + i % 2)};
          count += (i / 2 < height) & (i % 2 < width);
        }
        return;
      }
      const auto emit = [&](int row, int from, int to) {
        for (int column = from; column < to; ++column)
          out[count++] = {pair, uint32_t(first_tile + row * columns + column)};
      };
      if (width * height > LARGEST_BOXED_SPLAT) {
        emit_exactly(args, args.splats + index * SPLAT_FLOATS, top, top + height,
                     [&](int row, int from, int to) {
                       emit(row, std::max(from, left), std::min(to, left + width));
                     });
      } else {
        for (int row = top; row < top + height; ++row) emit(row, left, left + width);
      }
    });
  });
  chunk.count = count;
  for (size_t i = 0; i < count; ++i) ++chunk.per_tile[chunk.emitted[i].place];
}

// Sorts keys that are nearly in order. Gives up, with equal depths still in order, if they are not.
bool finish_by_insertion(uint64_t* keys, uint32_t count) {
  size_t moves = 0;
  for (uint32_t i = 1; i < count && moves <= count; ++i) {
    const uint64_t key = keys[i];
    if (key > keys[i - 1]) continue;
    uint32_t place = i;
    for (; place > 0 && keys[place - 1] > key; --place) keys[place] = keys[place - 1];
    keys[place] = key, moves += i - place;
  }
  return moves <= count;
}

}  // namespace

void TileLists::build(const BlendArguments& args) {
  columns = (args.width + TILE_WIDTH - 1) / TILE_WIDTH;
  rows = (args.height + TILE_HEIGHT - 1) / TILE_HEIGHT;
  views = args.views;
  const size_t batches = (size_t(args.count) + LANES - 1) / LANES;
  chunks.resize(std::min(CHUNKS_PER_THREAD * thread_count(), row_task_count(args.count)));
  parallel_for(int(chunks.size()), [&](int index) {
    Chunk chunk = std::move(chunks[index]);  // off the cache line that it shares with the next
    chunk.begin = batches * index / chunks.size() * LANES;
    chunk.end = std::min<size_t>(batches * (index + 1) / chunks.size() * LANES, args.count);
    chunk.per_tile.assign(tile_count(), 0);
    list_pairs(args, columns, rows, chunk);
    chunks[index] = std::move(chunk);
  });

  starts.resize(tile_count() + 1);
  size_t total = 0;
  for (int tile = 0; tile < tile_count(); ++tile) {
    starts[tile] = uint32_t(total);
    for (Chunk& chunk : chunks) total += std::exchange(chunk.per_tile[tile], uint32_t(total));
  }
  if (total > UINT32_MAX) throw std::bad_alloc();
  starts.back() = uint32_t(total);
  grow_to(pairs, total), grow_to(visits, total);
  visit_counts.resize(tile_count());

  parallel_for(int(chunks.size()), [&](int index) {
    uint32_t* next = chunks[index].per_tile.data();
    Chunk::Emitted* const emitted = chunks[index].emitted.data();
    Pair* const placed = pairs.data();
    for (size_t i = 0, count = chunks[index].count; i < count; ++i) {
      const uint32_t place = emitted[i].place = next[emitted[i].place]++;
      placed[place] = emitted[i].pair;
      // Hundreds of lists grow at once, which is more than the hardware follows.
      __builtin_prefetch(placed + std::min<size_t>(place + 16, total));
    }
  });

  heaviest_first.resize(tile_count());
  std::iota(heaviest_first.begin(), heaviest_first.end(), 0);
  // Only tiles far above the mean can leave threads idle at the end. The rest keep their order, in
  // which neighbours share splats.
  const size_t heavy = total / (16 * thread_count());
  const auto size = [&](int tile) { return starts[tile + 1] - starts[tile]; };
  const auto light = std::stable_partition(heaviest_first.begin(), heaviest_first.end(),
                                           [&](int tile) { return size(tile) > heavy / 4; });
  std::sort(heaviest_first.begin(), light, [&](int a, int b) { return size(a) > size(b); });
}

const uint64_t* TileLists::sort_by_depth(int tile) const {
  constexpr int MAX_DIGIT_BITS = 11;
  constexpr uint32_t FEW = 32;
  thread_local std::vector<uint64_t> buffers;
  const uint32_t start = starts[tile], count = starts[tile + 1] - start;
  grow_to(buffers, 2 * size_t(count));
  uint64_t *from = buffers.data(), *to = from + count;

  uint32_t nearest = UINT32_MAX, farthest = 0;
  for (uint32_t i = start; i < start + count; ++i) {
    nearest = std::min(nearest, pairs[i].depth), farthest = std::max(farthest, pairs[i].depth);
  }
  for (uint32_t i = 0; i < count; ++i) {
    from[i] = uint64_t(pairs[start + i].depth - nearest) << 32 | (start + i);
  }
  if (count <= FEW || nearest == farthest) {
    std::sort(from, from + count);
    return from;
  }

  // Two passes over the highest bits leave few keys out of place, unless depths are bunched.
  const int key_bits = 32 - __builtin_clz(farthest - nearest);
  const int bits = std::min(MAX_DIGIT_BITS, 32 - __builtin_clz(count));
  const auto sort_from = [&](int lowest) {
    const uint32_t digit_mask = (1u << bits) - 1;
    uint32_t offsets[1 << MAX_DIGIT_BITS];
    for (int shift = 32 + lowest; shift < 32 + key_bits; shift += bits) {
      std::fill_n(offsets, digit_mask + 1, 0);
      for (uint32_t i = 0; i < count; ++i) ++offsets[from[i] >> shift & digit_mask];
      for (uint32_t digit = 0, sum = 0; digit <= digit_mask; ++digit) {
        sum += std::exchange(offsets[digit], sum);
      }
      for (uint32_t i = 0; i < count; ++i) to[offsets[from[i] >> shift & digit_mask]++] = from[i];
      std::swap(from, to);
    }
  };
  sort_from(std::max(0, key_bits - 2 * bits));
  if (!finish_by_insertion(from, count)) sort_from(0);
  return from;
}
