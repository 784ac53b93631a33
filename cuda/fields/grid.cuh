// One thread's look-up in the grid that the macros describe.
#pragma once

#include "math/grid.h"

namespace fields {

constexpr int CORNERS = 1 << GRID_DIMENSIONS;

// Aligned, so that it is read in one or two instructions.
template <int COUNT>
struct __align__(COUNT < 4 ? 4 * COUNT : 16) Floats {
  float values[COUNT];

  static MATH Floats at(const float* from) { return *reinterpret_cast<const Floats*>(from); }
  MATH void store(float* to) const { *reinterpret_cast<Floats*>(to) = *this; }
};

using Features = Floats<GRID_FEATURES>;

struct Corners {
  Cell<GRID_DIMENSIONS, float> cell;
  unsigned rows[CORNERS], slots[CORNERS];
  bool has_probes;

  MATH Corners(const GridLevel level, const float* point)
      : cell(level, GRID_IS_SMOOTH, point), has_probes(GRID_PROBES > 1 && level.slots) {
    cell.rows(level, GRID_PROBES, rows);
    if (has_probes) cell.slots(level, slots);
  }

  MATH long long chosen_row(const FieldGrid& grid, int corner) const {
    return rows[corner] + (has_probes ? grid.offsets[slots[corner]] : 0);
  }

  MATH Features features(const FieldGrid& grid, int corner) const {
    return Features::at(grid.table + chosen_row(grid, corner) * GRID_FEATURES);
  }

  MATH Features interpolated(const FieldGrid& grid) const {
    Features sum = {};
    UNROLL
    for (int corner = 0; corner < CORNERS; ++corner) {
      const Features found = features(grid, corner);
      UNROLL
      for (int f = 0; f < GRID_FEATURES; ++f)
        sum.values[f] += cell.weight(corner) * found.values[f];
    }
    return sum;
  }
};

// Puts all levels at `point` into this lane's row of `staging`, and zeros after them.
template <int COLUMNS, class Stage>
MATH void stage_encoding(const FieldGrid& grid, const float* point, bool is_wanted,
                         Stage& staging) {
  constexpr int LEVELS_AT_ONCE = GRID_FEATURES == 1 ? 2 : 1, STEP = LEVELS_AT_ONCE * GRID_FEATURES;
  for (int column = 0; column < COLUMNS; column += STEP) {
    float values[STEP] = {};
    UNROLL
    for (int i = 0; i < LEVELS_AT_ONCE; ++i) {
      const int level = column / GRID_FEATURES + i;
      if (!is_wanted || level >= grid.level_count) continue;
      const Features found = Corners(grid.levels[level], point).interpolated(grid);
      UNROLL
      for (int f = 0; f < GRID_FEATURES; ++f) values[i + f] = found.values[f];
    }
    UNROLL
    for (int i = 0; i < STEP; i += 2) staging.put(column + i, values[i], values[i + 1]);
  }
}

}  // namespace fields
