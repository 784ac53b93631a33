// Neural fields go through their points a tile at a time, so that everything between a point and
// its result stays in the first-level cache.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>

#include "arguments/fields.h"
#include "threads.h"

namespace fields {

constexpr int TILE = 64;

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
  alignas(64) float axes[3][TILE] = {};

  void load(const float* points, int dimensions, int count) {
    specialise<2, 3>(dimensions, [&](auto size) {
      for (int n = 0; n < count; ++n) {
        for (int axis = 0; axis < size; ++axis) axes[axis][n] = points[n * size + axis];
      }
    });
  }
};

// Writes the features of every level, in rows that are `stride` apart.
void encode_tile(const FieldGrid& grid, const PointTile& points, int count, float* out, int stride);

// Transposes each matrix into `network.packed`, which a NetworkTile reads.
void pack_network(const FieldNetwork& network);

// A tile of rows on its way through a network. Rows are as long as their layer is wide.
class NetworkTile {
 public:
  explicit NetworkTile(const FieldNetwork& network);

  // What goes into a layer. Columns that are never written are zero.
  float* inputs(int layer = 0) const {
    return reinterpret_cast<float*>(&rows_[layer * LAYER_VECTORS]);
  }
  float* outputs() const { return inputs(network_.hidden_layers + 1); }
  void run(int count);
  void store_outputs(int count, int columns, float* to) const;

  // After `run`. Adds to the weights' gradients, and returns the inputs' if they are wanted.
  const float* run_backward(int count, const float* output_gradients, int columns,
                            float* weight_gradients, bool wants_inputs);

 private:
  static constexpr int LAYER_VECTORS = TILE * NETWORK_MOST_COLUMNS / LANES;
  const FieldNetwork& network_;
  std::unique_ptr<Lanes[]> rows_;
};

}  // namespace fields
