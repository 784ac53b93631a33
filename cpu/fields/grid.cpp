// Feature grids, with points in lanes. A corner's rows are read whole and then transposed, which is
// faster than a gather for each feature.
#include "math/grid.h"

#include "export.h"
#include "fields/tiles.h"

namespace fields {
namespace {

// COUNT floats in one vector, or in as few as this build allows.
template <int COUNT>
struct Floats {
  typedef float Vector __attribute__((vector_size(4 * COUNT), aligned(4), may_alias));
  static MATH const Vector& at(const float* from) { return *reinterpret_cast<const Vector*>(from); }
  static MATH Vector& at(float* from) { return *reinterpret_cast<Vector*>(from); }
};

// As `gather_rows`, but a row of two floats takes one load.
template <int WIDTH, class RowAt>
MATH void gather(RowAt row, Lanes* columns) {
  if constexpr (WIDTH == 2) {
    typedef double Row __attribute__((aligned(4), may_alias));
    typedef double TwoRows __attribute__((vector_size(16)));
    const auto at = [&](int lane) { return *reinterpret_cast<const Row*>(row(lane)); };
    const auto half = [&](int first) {
      return join_quads(
          [&](int i) { return Quad(TwoRows{at(first + 2 * i), at(first + 2 * i + 1)}); });
    };
    const Lanes packed[2] = {half(0), half(LANES / 2)};
    transpose_narrow<2, true>(packed, columns);
  } else {
    gather_rows<WIDTH>(row, columns);
  }
}

// Writes the first `count` lanes, if there are so many, to rows that are `stride` apart.
template <int WIDTH>
MATH void store_apart(const Lanes* columns, int count, float* to, int stride) {
  alignas(64) float rows[LANES * WIDTH];
  store_rows<WIDTH>(columns, rows);
  for (int n = 0; n < std::min(count, LANES); ++n) {
    Floats<WIDTH>::at(to + n * stride) = Floats<WIDTH>::at(rows + n * WIDTH);
  }
}

// Calls `visit(weights)` with those of the points' cells or, given directions, with their changes.
template <int DIMENSIONS, class Visit>
MATH void with_weights(const FieldGrid& grid, const GridLevel& level,
                       const Cell<DIMENSIONS, Lanes>& cell, const PointTile* directions, int first,
                       Visit visit) {
  if (!directions) return visit(cell);
  const auto direction = directions->lanes<DIMENSIONS>(first);
  visit(WeightChanges<DIMENSIONS, Lanes>(level, grid.is_smooth, cell, direction.data()));
}

template <int DIMENSIONS>
MATH Cell<DIMENSIONS, Lanes> cells_at(const FieldGrid& grid, const GridLevel& level,
                                      const PointTile& points, int first) {
  return {level, bool(grid.is_smooth), points.lanes<DIMENSIONS>(first).data()};
}

// Of a tile's points in one level. The rows are those that any probes have chosen.
template <int DIMENSIONS>
struct Corners {
  static constexpr int COUNT = 1 << DIMENSIONS;
  alignas(64) uint32_t rows[COUNT][TILE], slots[COUNT][TILE];
  alignas(64) float weights[COUNT][TILE];
  bool are_paired;  // each odd corner's row follows the even one's

  __attribute__((noinline, flatten)) Corners(const FieldGrid& grid, const GridLevel level,
                                             const PointTile& points,
                                             const PointTile* directions = nullptr) {
    BitVector found[COUNT], gaps = {};
    for (int first = 0; first < TILE; first += LANES) {
      const auto cell = cells_at<DIMENSIONS>(grid, level, points, first);
      with_weights(grid, level, cell, directions, first, [&](const auto& given) {
        UNROLL
        for (int corner = 0; corner < COUNT; ++corner)
          given.weight(corner).store(weights[corner] + first);
      });
      cell.rows(level, grid.probes, found);
      put(found, rows, first);
      if (level.slots) {
        cell.slots(level, found);
        put(found, slots, first);
      } else if (!level.hashes_rows) {
        UNROLL
        for (int corner = 0; corner < COUNT; corner += 2)
          gaps |= (found[corner] + 1) ^ found[corner + 1];
      }
    }
    are_paired = !level.hashes_rows && !sign_bits(BitVector(gaps != 0));
    if (level.slots) follow_probes(grid.offsets);
  }

  // WIDTH floats from a corner's row on, for the points from `first` on.
  template <int FEATURES, int WIDTH = FEATURES>
  MATH void read(const float* table, int corner, int first, Lanes* columns) const {
    const uint32_t* own = rows[corner] + first;
    gather<WIDTH>([&](int lane) { return table + size_t(own[lane]) * FEATURES; }, columns);
  }

 private:
  static MATH void put(const BitVector* found, uint32_t (*to)[TILE], int first) {
    UNROLL
    for (int corner = 0; corner < COUNT; ++corner) {
      std::memcpy(to[corner] + first, found + corner, sizeof(BitVector));
    }
  }

  // Single loads are faster than the processor's gather. A word takes a byte from each quarter of
  // the tile, so that there are few stores, and a shift puts a quarter's bytes into lanes.
  __attribute__((noinline)) void follow_probes(const unsigned char* offsets) {
    constexpr int QUARTER = TILE / 4;
    alignas(64) uint32_t chosen[COUNT][QUARTER];
    for (int corner = 0; corner < COUNT; ++corner) {
      UNROLL
      for (int n = 0; n < QUARTER; ++n) {
        uint32_t word = 0;
        UNROLL
        for (int i = 0; i < 4; ++i) word |= offsets[slots[corner][i * QUARTER + n]] << 8 * i;
        asm("" : "+r"(word));  // or the compiler builds vectors byte by byte
        chosen[corner][n] = word;
      }
    }
    for (int corner = 0; corner < COUNT; ++corner) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        for (int n = 0; n < QUARTER; ++n)
          rows[corner][i * QUARTER + n] += chosen[corner][n] >> 8 * i & 255;
      }
    }
  }
};

// Reads AT_ONCE corners with each load. The sums are the same either way.
template <int FEATURES, int AT_ONCE, int DIMENSIONS>
__attribute__((flatten)) void interpolate(const float* table, const Corners<DIMENSIONS>& corners,
                                          int count, float* out, int stride) {
  for (int n = 0; n < count; n += LANES) {
    Lanes sums[FEATURES] = {}, found[AT_ONCE * FEATURES];
    for (int corner = 0; corner < corners.COUNT; corner += AT_ONCE) {
      corners.template read<FEATURES, AT_ONCE * FEATURES>(table, corner, n, found);
      UNROLL
      for (int i = 0; i < AT_ONCE * FEATURES; ++i) {
        const Lanes weight = Lanes::load(corners.weights[corner + i / FEATURES] + n);
        sums[i % FEATURES] = multiply_add(weight, found[i], sums[i % FEATURES]);
      }
    }
    store_apart<FEATURES>(sums, count - n, out + n * stride, stride);
  }
}

// Rows of eight are vectors as they are, and transposing them would cost more than it saves.
template <int DIMENSIONS>
void interpolate_eights(const float* table, const Corners<DIMENSIONS>& corners, int count,
                        float* out, int stride) {
  for (int n = 0; n < count; ++n, out += stride) {
    Floats<8>::Vector sum = {};
    UNROLL
    for (int corner = 0; corner < corners.COUNT; ++corner) {
      sum +=
          corners.weights[corner][n] * Floats<8>::at(table + size_t(corners.rows[corner][n]) * 8);
    }
    Floats<8>::at(out) = sum;
  }
}

template <int FEATURES, int PROBES, int DIMENSIONS>
void scatter(const EncodeBackwardArguments args, const Corners<DIMENSIONS>& corners, int count,
             const float* gradients) {
  using Row = Floats<FEATURES>;
  const FieldGrid& grid = args.forward.grid;
  for (int n = 0; n < count; ++n, gradients += args.forward.columns) {
    const typename Row::Vector gradient = Row::at(gradients);
    for (int corner = 0; corner < corners.COUNT; ++corner) {
      const typename Row::Vector pull = corners.weights[corner][n] * gradient;
      const size_t row = corners.rows[corner][n];
      Row::at(args.table_gradients + row * FEATURES) += pull;
      if (PROBES == 1) continue;
      const size_t slot = corners.slots[corner][n];
      const float* candidates = grid.table + (row - grid.offsets[slot]) * FEATURES;
      typename Floats<PROBES>::Vector d_shares = {};
      UNROLL
      for (int f = 0; f < FEATURES; ++f) {
        typename Floats<PROBES>::Vector column;
        UNROLL
        for (int k = 0; k < PROBES; ++k) column[k] = candidates[k * FEATURES + f];
        d_shares += pull[f] * column;
      }
      Floats<PROBES>::at(args.share_gradients + slot * PROBES) += d_shares;
    }
  }
}

// Calls `visit(dimensions, features)` with both as types.
template <class Visit>
void specialise_grid(const FieldGrid& grid, Visit visit) {
  specialise<2, 3, 4>(grid.dimensions, [&](auto dimensions) {
    specialise<1, 2, 4, 8>(grid.features, [&](auto features) { visit(dimensions, features); });
  });
}

// A tile's points in a backward pass, and their directions if it is a second derivative.
struct BackwardTile {
  PointTile points, directions;

  // Returns the directions, or null.
  const PointTile* load(const EncodeBackwardArguments& args, size_t first, int count) {
    const int dimensions = args.forward.grid.dimensions;
    points.load(args.forward.points + first * dimensions, dimensions, count);
    if (!args.directions) return nullptr;
    directions.load(args.directions + first * dimensions, dimensions, count);
    return &directions;
  }
};

// One task has all of a level, so sums need no atomics and always come in the same order.
void scatter_level(const EncodeBackwardArguments& args, int index) {
  const EncodeArguments& forward = args.forward;
  const FieldGrid& grid = forward.grid;
  const GridLevel& level = grid.levels[index];
  const int learned_probes = level.slots && args.share_gradients ? grid.probes : 1;
  BackwardTile tile;
  for_each_tile(0, forward.count, [&](size_t first, int count) {
    const PointTile* directions = tile.load(args, first, count);
    const float* gradients =
        args.encoded_gradients + first * forward.columns + index * grid.features;
    specialise_grid(grid, [&](auto dimensions, auto features) {
      const Corners<dimensions> corners(grid, level, tile.points, directions);
      specialise<1, 2, 4, 8, 16>(learned_probes, [&](auto probes) {
        scatter<decltype(features)::value, probes>(args, corners, count, gradients);
      });
    });
  });
}

// Replaces each corner's weight with its pull, as `add_slopes` takes it.
// The features that the weights interpolated go to `tangents`, if that is given.
template <int FEATURES, int DIMENSIONS>
__attribute__((flatten)) void find_pulls(const float* table, Corners<DIMENSIONS>& corners,
                                         int count, const float* gradients, float* tangents,
                                         int stride) {
  for (int n = 0; n < count; n += LANES) {
    Lanes gradient[FEATURES], sums[FEATURES] = {}, found[FEATURES];
    gather<FEATURES>([&](int lane) { return gradients + std::min(n + lane, count - 1) * stride; },
                     gradient);
    for (int corner = 0; corner < corners.COUNT; ++corner) {
      corners.template read<FEATURES>(table, corner, n, found);
      Lanes pull = 0.f;
      UNROLL
      for (int f = 0; f < FEATURES; ++f) {
        sums[f] = multiply_add(Lanes::load(corners.weights[corner] + n), found[f], sums[f]);
        pull = multiply_add(gradient[f], found[f], pull);
      }
      pull.store(corners.weights[corner] + n);
    }
    if (tangents) store_apart<FEATURES>(sums, count - n, tangents + n * stride, stride);
  }
}

template <int DIMENSIONS>
__attribute__((flatten)) void add_level_slopes(const FieldGrid& grid, const GridLevel& level,
                                               const PointTile& points, const PointTile* directions,
                                               const float (*pulls)[TILE], int count,
                                               PointTile& slopes) {
  for (int n = 0; n < count; n += LANES) {
    const auto cell = cells_at<DIMENSIONS>(grid, level, points, n);
    Lanes own[cell.CORNERS];
    for (int corner = 0; corner < cell.CORNERS; ++corner)
      own[corner] = Lanes::load(pulls[corner] + n);
    auto sums = slopes.lanes<DIMENSIONS>(n);
    with_weights(grid, level, cell, directions, n,
                 [&](const auto& weights) { add_slopes<DIMENSIONS>(weights, own, sums.data()); });
    for (int axis = 0; axis < DIMENSIONS; ++axis) sums[axis].store(slopes.axes[axis] + n);
  }
}

template <int DIMENSIONS>
void differentiate_points(const EncodeBackwardArguments& args, size_t first, int count) {
  const FieldGrid& grid = args.forward.grid;
  const int columns = args.forward.columns;
  BackwardTile tile;
  PointTile slopes;
  const PointTile* directions = tile.load(args, first, count);
  for (int index = 0; index < grid.level_count; ++index) {
    const GridLevel& level = grid.levels[index];
    const size_t place = first * columns + index * grid.features;
    Corners<DIMENSIONS> corners(grid, level, tile.points, directions);
    specialise<1, 2, 4, 8>(grid.features, [&](auto features) {
      float* tangents = args.tangents ? args.tangents + place : nullptr;
      find_pulls<features>(grid.table, corners, count, args.encoded_gradients + place, tangents,
                           columns);
    });
    if (!args.point_gradients) continue;
    add_level_slopes<DIMENSIONS>(grid, level, tile.points, directions, corners.weights, count,
                                 slopes);
  }
  for (int i = 0; args.point_gradients && i < count * DIMENSIONS; ++i) {
    args.point_gradients[first * DIMENSIONS + i] += slopes.axes[i % DIMENSIONS][i / DIMENSIONS];
  }
}

// Those hold only inside the unit cube. And they are large, so points that are scattered all over,
// a third of the cube apart on average, are served sooner by the probes.
bool suit_resolved_levels(const PointTile& points, int dimensions) {
  constexpr float WIDEST_MEAN_GAP = 0.2f;
  constexpr int GAPS = TILE - 16;
  Lanes gaps = 0.f;
  for (int axis = 0; axis < dimensions; ++axis) {
    for (int n = 0; n < TILE; n += LANES) {
      const Lanes values = Lanes::load(points.axes[axis] + n);
      if (any_lane(values != clamped<Lanes>(values, 0.f, 1.f))) return false;
      if (n < GAPS) gaps = gaps + absolute(values - Lanes::load(points.axes[axis] + n + 1));
    }
  }
  return sum_lanes(gaps) < WIDEST_MEAN_GAP * GAPS * dimensions;
}

}  // namespace

void encode_tile(const FieldGrid& grid, const PointTile& points, int count, float* out,
                 int stride) {
  const bool is_resolved = grid.resolved_table && suit_resolved_levels(points, grid.dimensions);
  const GridLevel* levels = is_resolved ? grid.resolved_levels : grid.levels;
  const float* table = is_resolved ? grid.resolved_table : grid.table;
  specialise_grid(grid, [&](auto dimensions, auto features) {
    constexpr int PAIR = features <= 2 ? 2 : 1;  // longer rows fill a load by themselves
    for (int index = 0; index < grid.level_count; ++index, out += features) {
      const Corners<dimensions> corners(grid, levels[index], points);
      if constexpr (decltype(features)::value == 8) {
        interpolate_eights(table, corners, count, out, stride);
      } else if (corners.are_paired) {
        interpolate<features, PAIR>(table, corners, count, out, stride);
      } else {
        interpolate<features, 1>(table, corners, count, out, stride);
      }
    }
  });
}

void encode(const EncodeArguments& args) {
  parallel_runs(args.count, ROWS_PER_TASK, [&](size_t begin, size_t end) {
    PointTile points;
    for_each_tile(begin, end, [&](size_t first, int count) {
      points.load(args.points + first * args.grid.dimensions, args.grid.dimensions, count);
      encode_tile(args.grid, points, count, args.encoded + first * args.columns, args.columns);
    });
  });
}

void encode_backward(const EncodeBackwardArguments& args) {
  const FieldGrid& grid = args.forward.grid;
  if (args.table_gradients) {
    // The finest levels take longest, so they start first.
    parallel_for(grid.level_count,
                 [&](int task) { scatter_level(args, grid.level_count - 1 - task); });
  }
  if (!args.point_gradients && !args.tangents) return;
  parallel_runs(args.forward.count, TILE, [&](size_t begin, size_t end) {
    specialise<2, 3, 4>(grid.dimensions, [&](auto dimensions) {
      differentiate_points<dimensions>(args, begin, int(end - begin));
    });
  });
}

EXPORT_KERNEL(encode);
EXPORT_KERNEL(encode_backward);

}  // namespace fields
