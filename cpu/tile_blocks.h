// Which of a tile's blocks a forward pass must visit.
#pragma once

#include "tile.h"

// For each lane's splat, the blocks of the tile that hold a pixel it may reach.
MATH void covered_blocks(const Tile& tile, Footprint<Lanes> footprint, uint64_t* blocks) {
  footprint.x = footprint.x - tile.left, footprint.y = footprint.y - tile.top;
  const Outline<Lanes> outline(footprint);
  BitVector halves[2] = {};
  UNROLL
  for (int row = 0; row < 8; ++row) {
    const Interval<Lanes> span =
        outline.span(row * BLOCK_HEIGHT + 0.5f, (row + 1) * BLOCK_HEIGHT - 0.5f);
    const Interval<Lanes> cells = cells_within<BLOCK_WIDTH>(span, TILE_WIDTH);
    const BitVector one = BitVector{} + 1;
    const BitVector bits =
        (one << BitVector(to_integers(cells.high))) - (one << BitVector(to_integers(cells.low)));
    halves[row / 4] |= bits << (row % 4 * 8);
  }
  for (int lane = 0; lane < LANES; ++lane)
    blocks[lane] = uint64_t(halves[1][lane]) << 32 | halves[0][lane];
}

template <int CHANNELS>
MATH uint64_t open_blocks(const Blocks<CHANNELS>& blocks) {
  uint64_t open = 0;
  UNROLL
  for (int index = 0; index < TILE_BLOCKS; ++index) {
    open |= uint64_t(any(blocks[index][TRANSMITTANCE] > 0.f)) << index;
  }
  return open;
}
