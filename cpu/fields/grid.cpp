// Feature grids. Corners are found with points in lanes, and their rows then read whole, which is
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

template <int DIMENSIONS>
MATH Cell<DIMENSIONS, Lanes> cells_at(const FieldGrid& grid, const GridLevel& level,
                                      const PointTile& points, int first) {
  Lanes point[DIMENSIONS];
  for (int axis = 0; axis < DIMENSIONS; ++axis)
    point[axis] = Lanes::load(points.axes[axis] + first);
  return {level, bool(grid.is_smooth), point};
}

template <int DIMENSIONS>
struct Corners {
  static constexpr int COUNT = 1 << DIMENSIONS;
  alignas(64) uint32_t rows[COUNT][TILE], slots[COUNT][TILE];
  alignas(64) float weights[COUNT][TILE];

  __attribute__((noinline)) Corners(const FieldGrid& grid, const GridLevel level,
                                    const PointTile& points, int count) {
    for (int first = 0; first < count; first += LANES) {
      const auto cell = cells_at<DIMENSIONS>(grid, level, points, first);
      BitVector found[COUNT];
      cell.rows(level, grid.probes, found);
      UNROLL
      for (int corner = 0; corner < COUNT; ++corner) {
        std::memcpy(rows[corner] + first, found + corner, sizeof(BitVector));
        cell.weight(corner).store(weights[corner] + first);
      }
      if (!level.slots) continue;
      cell.slots(level, found);
      UNROLL
      for (int corner = 0; corner < COUNT; ++corner) {
        std::memcpy(slots[corner] + first, found + corner, sizeof(BitVector));
      }
    }
  }

  template <bool HAS_PROBES>
  MATH size_t chosen_row(const unsigned char* offsets, int corner, int n) const {
    return rows[corner][n] + (HAS_PROBES ? offsets[slots[corner][n]] : 0);
  }
};

template <int FEATURES, bool HAS_PROBES, int DIMENSIONS>
void interpolate(const FieldGrid grid, const Corners<DIMENSIONS>& corners, int count, float* out,
                 int stride) {
  for (int n = 0; n < count; ++n, out += stride) {
    typename Floats<FEATURES>::Vector sum = {};
    UNROLL
    for (int corner = 0; corner < corners.COUNT; ++corner) {
      const size_t row = corners.template chosen_row<HAS_PROBES>(grid.offsets, corner, n);
      sum += corners.weights[corner][n] * Floats<FEATURES>::at(grid.table + row * FEATURES);
    }
    Floats<FEATURES>::at(out) = sum;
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
      const size_t row = corners.template chosen_row<(PROBES > 1)>(grid.offsets, corner, n);
      Row::at(args.table_gradients + row * FEATURES) += pull;
      if (PROBES == 1 || !args.share_gradients) continue;
      const float* candidates = grid.table + size_t(corners.rows[corner][n]) * FEATURES;
      typename Floats<PROBES>::Vector d_shares = {};
      UNROLL
      for (int f = 0; f < FEATURES; ++f) {
        typename Floats<PROBES>::Vector column;
        UNROLL
        for (int k = 0; k < PROBES; ++k) column[k] = candidates[k * FEATURES + f];
        d_shares += pull[f] * column;
      }
      Floats<PROBES>::at(args.share_gradients + size_t(corners.slots[corner][n]) * PROBES) +=
          d_shares;
    }
  }
}

// Calls `visit(dimensions, features)` with both as types.
template <class Visit>
void specialise_grid(const FieldGrid& grid, Visit visit) {
  specialise<2, 3>(grid.dimensions, [&](auto dimensions) {
    specialise<1, 2, 4, 8>(grid.features, [&](auto features) { visit(dimensions, features); });
  });
}

// One task has all of a level, so sums need no atomics and always come in the same order.
void scatter_level(const EncodeBackwardArguments& args, int index) {
  const EncodeArguments& forward = args.forward;
  const FieldGrid& grid = forward.grid;
  const GridLevel& level = grid.levels[index];
  PointTile points;
  for_each_tile(0, forward.count, [&](size_t first, int count) {
    points.load(forward.points + first * grid.dimensions, grid.dimensions, count);
    const float* gradients =
        args.encoded_gradients + first * forward.columns + index * grid.features;
    specialise_grid(grid, [&](auto dimensions, auto features) {
      const Corners<dimensions> corners(grid, level, points, count);
      specialise<1, 2, 4, 8, 16>(level.slots ? grid.probes : 1, [&](auto probes) {
        scatter<decltype(features)::value, probes>(args, corners, count, gradients);
      });
    });
  });
}

template <int DIMENSIONS>
void add_point_gradients(const EncodeBackwardArguments& args, size_t first, int count) {
  const FieldGrid& grid = args.forward.grid;
  PointTile points, slopes;
  points.load(args.forward.points + first * DIMENSIONS, DIMENSIONS, count);
  for (int index = 0; index < grid.level_count; ++index) {
    const GridLevel& level = grid.levels[index];
    Corners<DIMENSIONS> corners(grid, level, points, count);
    for (int n = 0; n < count; ++n) {
      const float* gradient =
          args.encoded_gradients + (first + n) * args.forward.columns + index * grid.features;
      for (int corner = 0; corner < corners.COUNT; ++corner) {
        const size_t row = level.slots ? corners.template chosen_row<true>(grid.offsets, corner, n)
                                       : corners.rows[corner][n];
        float pull = 0.f;
        for (int f = 0; f < grid.features; ++f)
          pull += gradient[f] * grid.table[row * grid.features + f];
        corners.weights[corner][n] = pull;
      }
    }
    for (int n = 0; n < count; n += LANES) {
      const auto cell = cells_at<DIMENSIONS>(grid, level, points, n);
      for (int axis = 0; axis < DIMENSIONS; ++axis) {
        Lanes sum = Lanes::load(slopes.axes[axis] + n);
        for (int corner = 0; corner < corners.COUNT; ++corner) {
          sum = sum + Lanes::load(corners.weights[corner] + n) * cell.weight(corner, axis);
        }
        sum.store(slopes.axes[axis] + n);
      }
    }
  }
  for (int i = 0; i < count * DIMENSIONS; ++i) {
    args.point_gradients[first * DIMENSIONS + i] += slopes.axes[i % DIMENSIONS][i / DIMENSIONS];
  }
}

}  // namespace

void encode_tile(const FieldGrid& grid, const PointTile& points, int count, float* out,
                 int stride) {
  specialise_grid(grid, [&](auto dimensions, auto features) {
    for (int index = 0; index < grid.level_count; ++index, out += features) {
      const Corners<dimensions> corners(grid, grid.levels[index], points, count);
      if (grid.levels[index].slots) {
        interpolate<features, true>(grid, corners, count, out, stride);
      } else {
        interpolate<features, false>(grid, corners, count, out, stride);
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
  if (!args.point_gradients) return;
  parallel_runs(args.forward.count, TILE, [&](size_t begin, size_t end) {
    specialise<2, 3>(grid.dimensions, [&](auto dimensions) {
      add_point_gradients<dimensions>(args, begin, int(end - begin));
    });
  });
}

EXPORT_KERNEL(encode);
EXPORT_KERNEL(encode_backward);

}  // namespace fields
