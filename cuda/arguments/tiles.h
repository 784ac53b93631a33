// Arguments of the CUDA kernels that sort splats into tiles and blend them.
#pragma once

#include "arguments/blend.h"
#include "arguments/status.h"

constexpr int TILE_SIZE = 16;
// A list says which cells of its tile each splat reaches. A cell has a pixel for each lane of a
// warp.
constexpr int CELL_WIDTH = 8;
constexpr int CELL_HEIGHT = 4;
constexpr int ROW_THREADS = 128;  // block size of the kernels that take one row per thread
constexpr int BIN_THREADS = 512;
constexpr int SORT_THREADS = 256;

// All lists lie in one array of (tile, splat) pairs. Work on a long one is shared out by cutting it
// at that array's multiples of these powers of two.
constexpr int PIECE_PAIRS = 256;  // what a block merges, or takes through a backward pass
constexpr int RUN_PAIRS = 1024;   // what a block sorts
constexpr int LONG_RUN_PAIRS = 65536;

// With more channels than this, checkpoints would outweigh the lists, which then stay whole.
constexpr int MOST_CHECKPOINT_CHANNELS = 12;
constexpr int LENGTH_CLASSES = 16;
constexpr int COUNTER_STRIDE = 32;  // a cache line each, since atomics on one line queue up

// The forward pass gives twice the warps to lists of 2 to this power.
constexpr int CROWDED_FROM_POWER = 10;

struct ListTotals {
  unsigned long long pairs;
  int tiles[LENGTH_CLASSES];  // by the number of bits in their list's length
};

struct ListEntry {
  int splat;
  unsigned cells;  // a bit for each cell that it reaches, row by row
};

struct SortedPairs {
  ListTotals* totals;        // zeroed beforehand
  int* counters;             // [tiles, COUNTER_STRIDE], zeroed beforehand
  int* ranges;               // [tiles, 2]
  int* schedule;             // [LENGTH_CLASSES, tiles]: the tiles of each class
  int* cut_tiles;            // [capacity / PIECE_PAIRS]: whose list each such multiple lies in
  unsigned long long* keys;  // [capacity]: depth, then splat
  ListEntry* entries;        // [capacity]: each list nearest first
  int* stops;                // [tiles, cells]: where in its list each cell's forward pass ended
  float* checkpoints;  // [capacity / PIECE_PAIRS, 1 + channels, pixels]: the light at each cut
  int capacity;
  int columns;
  int rows;  // of one view
  int tile_count;
};

struct BinArguments {
  BlendArguments frame;
  SortedPairs pairs;
  Status* status;
};

struct TileBlendArguments {
  BlendArguments blend;
  SortedPairs pairs;
};

struct TileBlendBackwardArguments {
  BlendBackwardArguments blend;
  SortedPairs pairs;
};
