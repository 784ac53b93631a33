// The grid sort's work on one patch, one cell or one quartet of cells.
#pragma once

#include "arguments/grid_sort.h"
#include "math/real.h"

constexpr int PATCH_SAMPLES = 4096;

MATH long long patch_start(const PatchArguments& args, long long patch) {
  return (patch * args.count + (1ll << args.level) - 1) >> args.level;
}

// Judged by at most PATCH_SAMPLES of the patch's items, evenly spaced.
MATH int widest_key(const PatchArguments& args, long long patch) {
  const long long begin = patch_start(args, patch), end = patch_start(args, patch + 1);
  if (begin == end) return 0;
  const long long stride = (end - begin + PATCH_SAMPLES - 1) / PATCH_SAMPLES;
  const float* origin = args.keys + args.order[begin] * args.width;
  float sums[GRID_KEYS] = {}, squares[GRID_KEYS] = {}, samples = 0.f;
  for (long long i = begin; i < end; i += stride, samples += 1.f) {
    const float* keys = args.keys + args.order[i] * args.width;
    UNROLL
    for (int k = 0; k < GRID_KEYS; ++k) {
      const float value = k < args.width ? keys[k] - origin[k] : 0.f;
      sums[k] += value, squares[k] += value * value;
    }
  }
  int widest = 0;
  float most = 0.f;
  UNROLL
  for (int k = 0; k < GRID_KEYS; ++k) {
    const float spread = samples * squares[k] - sums[k] * sums[k];
    if (spread > most) most = spread, widest = k;
  }
  return widest;
}

MATH long long patch_of(const PatchArguments& args, long long index) {
  return (index << args.level) / args.count;
}

// The patch, and below it the bits of a float, changed so that they rise with its value.
MATH long long patch_code(long long patch, unsigned bits) {
  return patch << 32 | (bits >> 31 ? ~bits : bits | 1u << 31);
}

// The filled cells within the radius of one cell lie in these columns and rows, ends excluded.
struct Window {
  int left, right, top, bottom;
};

MATH int lesser(int a, int b) { return a < b ? a : b; }

MATH Window window_at(const NeighbourhoodArguments& args, int x, int y) {
  const int height = (args.count + args.width - 1) / args.width;
  return {x - lesser(x, args.radius), lesser(x + args.radius + 1, args.width),
          y - lesser(y, args.radius), lesser(y + args.radius + 1, height)};
}

// `load(table, row)` gives a Real of that row's keys: one on a GPU, several on the CPU.
template <class Real, class Load>
MATH Real sum_along_row(const NeighbourhoodArguments& args, int x, int y, Load load) {
  const Window window = window_at(args, x, y);
  const int start = y * args.width, end = lesser(start + window.right, args.count);
  Real sum = 0.f;
  for (int cell = start + window.left; cell < end; ++cell)
    sum = sum + load(args.keys, args.order[cell]);
  return sum;
}

template <class Real, class Load>
MATH Real neighbourhood_mean(const NeighbourhoodArguments& args, int x, int y, Load load) {
  const Window window = window_at(args, x, y);
  Real sum = -load(args.keys, args.order[y * args.width + x]);
  int others = -1;
  for (int row = window.top; row < window.bottom; ++row) {
    const int start = row * args.width;
    // An empty cell has no sum stored, though it may have filled neighbours.
    const bool is_filled = start + x < args.count;
    sum = sum + (is_filled ? load(args.sums, start + x) : sum_along_row<Real>(args, x, row, load));
    const int filled = lesser(window.right, args.count - start) - window.left;
    others += filled > 0 ? filled : 0;
  }
  return sum * (1.f / float(others > 0 ? others : 1));
}

// Whether all four cells of a block's quartet are filled. The block's corner is at `x` and `y`.
MATH bool find_quartet(const RearrangeArguments& args, int x, int y, int quartet, int* cells) {
  bool is_whole = true;
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const int* offset = args.quartets + 8 * quartet + 2 * i;
    const int column = x + offset[0];
    cells[i] = (y + offset[1]) * args.width + column;
    is_whole &=
        unsigned(column) < unsigned(args.width) && unsigned(cells[i]) < unsigned(args.count);
  }
  return is_whole;
}

MATH int block_x(const RearrangeArguments& args, int block) {
  return block % args.blocks_across * args.side - args.left;
}

MATH int block_y(const RearrangeArguments& args, int block) {
  return block / args.blocks_across * args.side - args.top;
}

// Which of a quartet's rows each cell takes, as base-4 digits, given the dot products of cell i's
// target with row j's keys. Lengths are the same in every arrangement, so the one nearest to the
// targets has the largest sum of products.
template <class Real>
MATH Real best_arrangement(const Real (&products)[4][4]) {
  Real most = -LARGEST_FLOAT, best = float(0 + 4 * 1 + 16 * 2 + 64 * 3);
  UNROLL
  for (int a = 0; a < 4; ++a) {
    UNROLL
    for (int bc = 0; bc < 16; ++bc) {
      const int b = bc / 4, c = bc % 4, d = 6 - a - b - c;
      if (a == b || a == c || b == c) continue;
      const Real sum = (products[0][a] + products[1][b]) + (products[2][c] + products[3][d]);
      best = select(sum > most, Real(float(a + 4 * b + 16 * c + 64 * d)), best);
      most = maximum(sum, most);
    }
  }
  return best;
}

MATH void arrange(int* order, const int* cells, int arrangement) {
  int rows[4];
  UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = order[cells[i]];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    // An index that varies would move `rows` out of a GPU's registers.
    const bool is_odd = arrangement >> 2 * i & 1, is_high = arrangement >> 2 * i & 2;
    const int low = is_odd ? rows[1] : rows[0], high = is_odd ? rows[3] : rows[2];
    order[cells[i]] = is_high ? high : low;
  }
}
