// The grid sort. A thread takes a patch, an item, one key of a cell, or a quartet of cells.
#include "arguments/tiles.h"
#include "math/grid_sort.h"
#include "row_access.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS) find_widest(PatchArguments args) {
  const long long patch = thread_row();
  if (patch < 1ll << args.level) args.widest[patch] = widest_key(args, patch);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) code_patches(PatchArguments args) {
  const long long index = thread_row();
  if (index >= args.count) return;
  const long long patch = patch_of(args, index);
  const float value = args.keys[args.order[index] * args.width + args.widest[patch]];
  args.codes[index] = patch_code(patch, __float_as_uint(value));
}

struct LoadKey {
  int key;
  MATH float operator()(const float* table, long long row) const {
    return table[row * GRID_KEYS + key];
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS) sum_rows(NeighbourhoodArguments args) {
  const long long index = thread_row();
  const int cell = index / GRID_KEYS;
  if (cell >= args.count) return;
  const LoadKey load = {int(index % GRID_KEYS)};
  args.sums[index] = sum_along_row<float>(args, cell % args.width, cell / args.width, load);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    mean_neighbourhoods(NeighbourhoodArguments args) {
  const long long index = thread_row();
  const int cell = index / GRID_KEYS;
  if (cell >= args.count) return;
  const LoadKey load = {int(index % GRID_KEYS)};
  args.means[index] = neighbourhood_mean<float>(args, cell % args.width, cell / args.width, load);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    rearrange_quartets(RearrangeArguments args) {
  const int per_block = args.side * args.side / 4;
  const int block = thread_row() / per_block, quartet = thread_row() % per_block;
  if (block >= args.block_count) return;
  int cells[4];
  if (!find_quartet(args, block_x(args, block), block_y(args, block), quartet, cells)) return;
  float products[4][4] = {};
  UNROLL
  for (int key = 0; key < GRID_KEYS; ++key) {
    const LoadKey load = {key};
    UNROLL
    for (int pair = 0; pair < 16; ++pair) {
      const int i = pair / 4, j = pair % 4;
      products[i][j] += load(args.targets, cells[i]) * load(args.keys, args.order[cells[j]]);
    }
  }
  arrange(args.order, cells, int(best_arrangement(products)));
}
