// Small networks, with a layer's columns in lanes. One matrix product serves all three passes.
#include <vector>

#include "export.h"
#include "fields/tiles.h"

namespace fields {
namespace {

constexpr int ROW_STEP = SimdTeam::ROW_STEP;
// The weights' gradients are summed in at most this many parts, whatever the number of threads.
constexpr size_t MOST_PARTS = 64;

int padded(int rows) { return (rows + ROW_STEP - 1) / ROW_STEP * ROW_STEP; }

// C = A B, or C += A B. B and C have whole rows of `columns`; A may be transposed by its strides.
struct Product {
  const float* a;
  int row_stride, depth_stride;
  const float* b;
  float* c;
  int rows, columns, depth;
  bool adds;
};

template <int ROWS, int VECTORS>
void multiply_blocks(const Product p) {
  for (int column = 0; column < p.columns; column += VECTORS * LANES) {
    for (int row = 0; row < p.rows; row += ROWS) {
      Lanes sums[ROWS * VECTORS];
      float* c = p.c + row * p.columns + column;
      UNROLL
      for (int i = 0; i < ROWS * VECTORS; ++i) {
        sums[i] = p.adds ? Lanes::load(c + i / VECTORS * p.columns + i % VECTORS * LANES) : 0.f;
      }
      const float *a = p.a + row * p.row_stride, *b = p.b + column;
      for (int k = 0; k < p.depth; ++k, a += p.depth_stride, b += p.columns) {
        UNROLL
        for (int i = 0; i < ROWS * VECTORS; ++i) {
          const Lanes factor = a[ptrdiff_t(i / VECTORS) * p.row_stride];
          sums[i] = multiply_add(factor, Lanes::load(b + i % VECTORS * LANES), sums[i]);
        }
      }
      UNROLL
      for (int i = 0; i < ROWS * VECTORS; ++i) {
        sums[i].store(c + i / VECTORS * p.columns + i % VECTORS * LANES);
      }
    }
  }
}

void multiply(const Product& product) {
  if (LANES == 16 && product.columns % 64 == 0) return multiply_blocks<4, 4>(product);
  if (product.columns % (2 * LANES) == 0) return multiply_blocks<4, 2>(product);
  multiply_blocks<ROW_STEP, 1>(product);
}

}  // namespace

void pack_network(const FieldNetwork& network) {
  for (int index = 0; index <= network.hidden_layers; ++index) {
    const Layer layer = layer_of(network, index);
    const float* from = network.weights + layer.start;
    float* to = network.packed + layer.start;
    for (int in = 0; in < layer.inputs; ++in) {
      for (int out = 0; out < layer.outputs; ++out) *to++ = from[out * layer.inputs + in];
    }
  }
}

void SimdTeam::forward(const FieldNetwork& network, Layer layer, int rows, const float* inputs,
                       bool, float* outputs) {
  multiply({inputs, layer.inputs, 1, network.packed + layer.start, outputs, rows, layer.outputs,
            layer.inputs, false});
}

void SimdTeam::backward(const FieldNetwork& network, Layer layer, int rows, int used,
                        const float* deltas, float* earlier) {
  multiply({deltas, layer.outputs, 1, network.weights + layer.start, earlier, rows, layer.inputs,
            used, false});
}

void SimdTeam::add_weight_gradients(Layer layer, int rows, int used, const float* deltas,
                                    const float* inputs, float* gradients) {
  multiply({deltas, 1, layer.outputs, inputs, gradients + layer.start, padded(used), layer.inputs,
            rows, true});
}

void run_network(const NetworkArguments& args) {
  pack_network(args.network);
  parallel_runs(args.count, ROWS_PER_TASK, [&](size_t begin, size_t end) {
    SimdNetworkTile tile(args.network);
    for_each_tile(begin, end, [&](size_t first, int count) { tile.forward(args, first, count); });
  });
}

void run_network_backward(const NetworkBackwardArguments& args) {
  const FieldNetwork& network = args.forward.network;
  const size_t rows = args.forward.count;
  const size_t vectors = args.weight_gradients ? weight_count(network) / LANES : 0;
  const size_t length = ROWS_PER_TASK * (1 + rows / (MOST_PARTS * ROWS_PER_TASK));
  std::vector<std::vector<Lanes>> parts((rows + length - 1) / length);
  parallel_runs(rows, length, [&](size_t begin, size_t end) {
    SimdNetworkTile tile(network, args.directions);
    std::vector<Lanes>& sums = parts[begin / length];
    sums.assign(vectors, 0.f);
    NetworkBackwardArguments own = args;
    if (vectors) own.weight_gradients = reinterpret_cast<float*>(sums.data());
    for_each_tile(begin, end, [&](size_t first, int count) { tile.backward(own, first, count); });
  });
  for (const std::vector<Lanes>& sums : parts) {
    float* to = args.weight_gradients;
    for (size_t i = 0; i < vectors; ++i, to += LANES) (Lanes::load(to) + sums[i]).store(to);
  }
}

void query_field(const QueryArguments& args) {
  pack_network(args.network);
  parallel_runs(args.count, ROWS_PER_TASK, [&](size_t begin, size_t end) {
    SimdNetworkTile tile(args.network);
    PointTile points;
    for_each_tile(begin, end, [&](size_t first, int count) {
      points.load(args.points + first * args.grid.dimensions, args.grid.dimensions, count);
      encode_tile(args.grid, points, count, tile.inputs(), args.network.inputs);
      tile.run(count);
      tile.store(tile.outputs(), count, args.output_columns, args.outputs, first);
    });
  });
}

EXPORT_KERNEL(run_network);
EXPORT_KERNEL(run_network_backward);
EXPORT_KERNEL(query_field);

}  // namespace fields
