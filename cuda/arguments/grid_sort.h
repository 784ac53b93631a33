// Arguments of the grid sort's kernels. N cells fill a grid row by row, and each holds one row of
// keys. Only the grid's last row may be incomplete.
#pragma once

// Floats in a row of keys, which fill a cache line. Spare ones are zero.
constexpr int GRID_KEYS = 16;

// Patch p of 2^level holds the items from p N / 2^level on, rounded up.
struct PatchArguments {
  const float* keys;       // [N, width], of the items
  const long long* order;  // [N]: the items, patch after patch
  int* widest;             // [2^level]: the key that varies most in each patch
  long long* codes;        // [N]: these sort `order` by that key within each patch
  int count;
  int width;
  int level;
};

struct NeighbourhoodArguments {
  const float* keys;  // [N, GRID_KEYS]
  const int* order;   // [N]: each cell's row of keys
  float* sums;        // [N, GRID_KEYS]: scratch, for the sums along the grid's rows
  float* means;       // [N, GRID_KEYS]: of the other cells within `radius` on both axes
  int count;
  int width;
  int radius;
};

// Blocks of side x side cells tile the grid, from a corner that lies `left` and `top` outside it.
struct RearrangeArguments {
  const float* keys;     // [N, GRID_KEYS]
  const float* targets;  // [N, GRID_KEYS]: what each cell would like to hold
  const int* quartets;   // [side^2 / 4, 4, 2]: x and y of a block's cells, in fours
  int* order;            // [N]: each cell's row of keys
  int count;
  int width;
  int side;
  int left;
  int top;
  int blocks_across;
  int block_count;
};
