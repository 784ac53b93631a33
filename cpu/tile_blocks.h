// Which of a tile's blocks a forward pass must visit.
#pragma once

#include "tile.h"

// For each lane's splat, a bit for each column of blocks that it may reach in these rows of pixels.
MATH BitVector reached_blocks(const Outline<Lanes>& outline, int top, int rows) {
  const Interval<Lanes> cells =
      cells_within<BLOCK_WIDTH>(outline.span(top + 0.5f, top + rows - 0.5f), TILE_WIDTH);
  const BitVector one = BitVector{} + 1;
  return (one << BitVector(to_integers(cells.high))) - (one << BitVector(to_integers(cells.low)));
}

// For each lane's splat, the blocks of the tile that hold a pixel it may reach.
MATH void covered_blocks(const Tile& tile, Footprint<Lanes> footprint, uint64_t* blocks) {
  footprint.x = footprint.x - tile.left, footprint.y = footprint.y - tile.top;
  const Outline<Lanes> outline(footprint);
  BitVector halves[2] = {};
  UNROLL
  for (int row = 0; row < 8; ++row) {
    halves[row / 4] |= reached_blocks(outline, row * BLOCK_HEIGHT, BLOCK_HEIGHT) << (row % 4 * 8);
  }
  for (int lane = 0; lane < LANES; ++lane)
    blocks[lane] = uint64_t(halves[1][lane]) << 32 | halves[0][lane];
}

template <int CHANNELS>
MATH uint64_t open_blocks(const Blocks<CHANNELS>& blocks) {
  uint64_t open = 0;
  UNROLL
  for (int index = 0; index < TILE_BLOCKS; ++index) {
    open |= uint64_t(any_lane(blocks[index][TRANSMITTANCE] > 0.f)) << index;
  }
  return open;
}
