// Which splats touch which tile, and in what order.
//
// A tile is 8x8 blocks and a block is one vector of pixels, so one 64-bit word says which blocks a
// splat covers. Sorting has two stages: a stable counting sort by tile, then a radix sort by depth
// inside each tile, in cache, by the thread that is about to blend it.
#pragma once

#include <vector>

#include "arguments/blend.h"
#include "math/footprint.h"
#include "threads.h"

constexpr int BLOCK_WIDTH = LANES == 4 ? 2 : 4, BLOCK_HEIGHT = LANES / BLOCK_WIDTH;
constexpr int TILE_BLOCKS = 64;
constexpr int TILE_WIDTH = 8 * BLOCK_WIDTH, TILE_HEIGHT = 8 * BLOCK_HEIGHT;

// One splat in one tile.
struct Pair {
  uint32_t splat;
  uint32_t depth;
};

// The pairs of a range of splats, in the order of the splats.
struct Chunk {
  struct Emitted {
    Pair pair;
    uint32_t place;  // the pair's tile; once all are counted, its index in TileLists::pairs
  };
  size_t begin, end;
  std::vector<Emitted> emitted;
  size_t count;  // of those, which are followed by room
  std::vector<uint32_t> per_tile;
};

// A pair that the forward pass blended, and the blocks where it did.
struct Visit {
  uint64_t blocks;
  uint32_t pair, splat;
};

// Kept from frame to frame: the vectors only grow, so a steady state allocates nothing.
struct TileLists {
  int columns = 0, rows = 0, views = 0;  // tiles are numbered row by row, and view by view
  std::vector<Chunk> chunks;
  std::vector<uint32_t> starts;  // tile t owns starts[t] up to starts[t + 1] of the vectors below
  std::vector<Pair> pairs;
  std::vector<Visit> visits;
  std::vector<uint32_t> visit_counts;  // per tile
  std::vector<int> heaviest_first;
  std::vector<float> pair_gradients;
  std::vector<uint8_t> pair_has_gradient;

  void build(const BlendArguments& args);

  // The tile's pairs, nearest first, as indices in the low 32 bits. Equal depths keep the order of
  // the splats. Valid until this thread sorts another tile.
  const uint64_t* sort_by_depth(int tile) const;

  int tile_count() const { return columns * rows * views; }
  size_t pair_count() const { return starts.empty() ? 0 : starts.back(); }

  size_t bytes() const {
    const auto held = [](const auto& buffer) { return buffer.capacity() * sizeof buffer[0]; };
    size_t total = held(pairs) + held(visits) + held(pair_gradients) + held(pair_has_gradient);
    for (const Chunk& chunk : chunks) total += held(chunk.emitted) + held(chunk.per_tile);
    return total;
  }
};

template <class Element>
void grow_to(std::vector<Element>& buffer, size_t size) {
  if (buffer.size() >= size) return;
  buffer = std::vector<Element>();  // the old contents are not needed, so do not hold two copies
  buffer.resize(size + size / 4);
}
