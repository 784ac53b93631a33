// Neural fields go through their points a tile at a time, so that everything between a point and
// its result stays in the first-level cache.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <type_traits>

#include "math/network_tile.h"
#include "threads.h"

namespace fields {

constexpr int TILE = NETWORK_TILE_ROWS;

// Calls `visit(first, count)` for the tiles from `begin` up to `end`.
template <class Visit>
void for_each_tile(size_t begin, size_t end, Visit visit) {
  for (size_t first = begin; first < end; first += TILE) {
    visit(first, int(std::min<size_t>(TILE, end - first)));
  }
}

// Calls `visit(begin, end)` in parallel, on runs of `length` items.
template <class Visit>
void parallel_runs(size_t count, size_t length, Visit visit) {
  parallel_for(int((count + length - 1) / length),
               [&](int task) { visit(task * length, std::min(count, (task + 1) * length)); });
}

// Calls `visit` with the one of CHOICES that equals `value`, as a type.
template <int... CHOICES, class Visit>
void specialise(int value, Visit visit) {
  ((value == CHOICES ? visit(std::integral_constant<int, CHOICES>()) : void()), ...);
}

struct PointTile {
  alignas(64) float axes[4][TILE] = {};

  void load(const float* points, int dimensions, int count) {
    specialise<2, 3, 4>(dimensions, [&](auto size) {
      for (int n = 0; n < count; ++n) {
        for (int axis = 0; axis < size; ++axis) axes[axis][n] = points[n * size + axis];
      }
    });
  }

  template <int DIMENSIONS>
  MATH std::array<Lanes, DIMENSIONS> lanes(int first) const {
    std::array<Lanes, DIMENSIONS> point;
    for (int axis = 0; axis < DIMENSIONS; ++axis) point[axis] = Lanes::load(axes[axis] + first);
    return point;
  }
};

// Writes the features of every level, in rows that are `stride` apart.
void encode_tile(const FieldGrid& grid, const PointTile& points, int count, float* out, int stride);

// Transposes each matrix into `network.packed`, which `SimdTeam::forward` reads.
void pack_network(const FieldNetwork& network);

// One thread as the team of a NetworkTile, with a layer's columns in lanes.
struct SimdTeam {
  using Real = Lanes;
  static constexpr int ROW_STEP = 8;

  static MATH Lanes load(const float* from) { return Lanes::load(from); }
  static MATH void store(Lanes values, float* to) { values.store(to); }

  template <class Visit>
  static MATH void for_each(int count, Visit visit) {
    for (int i = 0; i < count; i += LANES) visit(i);
  }

  template <class From, class To>
  static MATH void copy(int rows, int columns, From from, To to) {
    const int whole = columns / LANES * LANES;
    for (int n = 0; n < rows && whole; ++n) {
      for_each(whole, [&](int i) { load(from(n) + i).store(to(n) + i); });
    }
    for (int i = whole; i < columns; ++i) {
      for (int n = 0; n < rows; ++n) to(n)[i] = from(n)[i];
    }
  }

  static void forward(const FieldNetwork& network, Layer layer, int rows, const float* inputs,
                      bool are_tangents, float* outputs);
  static void backward(const FieldNetwork& network, Layer layer, int rows, int used,
                       const float* deltas, float* earlier);
  static void add_weight_gradients(Layer layer, int rows, int used, const float* deltas,
                                   const float* inputs, float* gradients);
};

// A tile with memory of its own. Columns of its inputs that are never written are zero.
class SimdNetworkTile : public NetworkTile<SimdTeam> {
  std::unique_ptr<Lanes[]> memory_;

  SimdNetworkTile(const FieldNetwork& network, Lanes* memory)
      : NetworkTile(network, reinterpret_cast<float*>(memory)), memory_(memory) {
    std::fill_n(inputs(), TILE * network.inputs, 0.f);
  }

 public:
  explicit SimdNetworkTile(const FieldNetwork& network, bool is_second = false)
      : SimdNetworkTile(network, new Lanes[floats(network, is_second) / LANES]) {}
};

}  // namespace fields
