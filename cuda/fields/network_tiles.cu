// The passes of a network that do not fit in registers: layers of 256, a sine's backward pass, and
// second derivatives. A block takes a tile of rows through them, in scratch memory of its own.
#include "fields/tensor_core.cuh"
#include "math/network_tile.h"

using namespace fields;

// Every function ends at a barrier, so the next may read what any thread wrote.
struct BlockTeam {
  using Real = float;
  static constexpr int ROW_STEP = 16, THREADS = NETWORK_TILE_THREADS, WARPS = THREADS / WARP_SIZE;
  static constexpr int PIECE_TILES = 4;  // a warp sums 16 rows of this many times 8 columns

  static MATH float load(const float* from) { return *from; }
  static MATH void store(float value, float* to) { *to = value; }

  template <class Visit>
  static MATH void for_each(int count, Visit visit) {
    for (int first = 0; first < count; first += THREADS) {
      if (first + int(threadIdx.x) < count) visit(first + threadIdx.x);
    }
    __syncthreads();
  }

  template <class From, class To>
  static MATH void copy(int rows, int columns, From from, To to) {
    for_each(rows * columns,
             [&](int i) { to(i / columns)[i % columns] = from(i / columns)[i % columns]; });
  }

  static MATH void forward(const FieldNetwork& network, Layer layer, int rows, const float* inputs,
                           bool are_tangents, float* outputs) {
    const float scale = are_tangents ? scale_for(inputs, rows * layer.inputs) : 1.f;
    times(network.packed + layer.start / 2, layer.outputs, {inputs, layer.inputs, scale}, rows,
          outputs);
  }

  static MATH void backward(const FieldNetwork& network, Layer layer, int rows, int,
                            const float* deltas, float* earlier) {
    const Factor factor = {deltas, layer.outputs, scale_for(deltas, rows * layer.outputs)};
    times(network.packed + (weight_count(network) + layer.start) / 2, layer.inputs, factor, rows,
          earlier);
  }

  static MATH void add_weight_gradients(Layer layer, int rows, int, const float* deltas,
                                        const float* inputs, float* gradients) {
    const Factor a = {deltas, layer.outputs, scale_for(deltas, rows * layer.outputs)};
    const Factor b = {inputs, layer.inputs, scale_for(inputs, rows * layer.inputs)};
    const float undo_a = 1.f / a.scale, undo_b = 1.f / b.scale;
    multiply(
        layer.outputs, layer.inputs, rows,
        [&](int row, int k) { return transposed(a.tile(k, row)); },
        [&](int column, int k) {
          return uint2{transposed(b.tile(k, column)), transposed(b.tile(k + 8, column))};
        },
        [&](int place, const float* pair) {
          const float sums[2] = {pair[0] * undo_a * undo_b, pair[1] * undo_a * undo_b};
          add_atomically<2>(gradients + layer.start + place, sums);
        });
  }

 private:
  // A matrix of floats, which is scaled as it is rounded to halves.
  struct Factor {
    const float* values;
    int columns;
    float scale;

    MATH unsigned tile(int row, int column) const {
      const float* own =
          values + (row + lane_index() / 4) * columns + column + lane_index() % 4 * 2;
      const float2 pair = *reinterpret_cast<const float2*>(own);
      return to_halves(scale * pair.x, scale * pair.y);
    }
  };

  // Derivatives may have any size. This power of two takes the largest to between 2^14 and 2^15.
  static MATH float scale_for(const float* values, int count) {
    float largest = 1e-30f;
    for_each(count, [&](int i) {
      largest = fmaxf(largest, keep_if(is_finite(values[i]), fabsf(values[i])));
    });
    constexpr unsigned BIAS = 127;
    const unsigned exponent = __float_as_uint(block_maximum<WARPS>(largest)) >> 23;
    return __uint_as_float((2 * BIAS + 14 - exponent) << 23);
  }

  // A Bᵀ, from functions that give the tiles of `multiply_tiles`. `keep` gets each pair of sums.
  template <class A, class B, class Keep>
  static MATH void multiply(int rows, int columns, int depth, A a, B b, Keep keep) {
    const int across = (columns / 8 + PIECE_TILES - 1) / PIECE_TILES, lane = lane_index();
    for (int piece = warp_index(); piece < rows / 16 * across; piece += WARPS) {
      const int top = piece / across * 16, left = piece % across * PIECE_TILES * 8;
      float sums[PIECE_TILES][4] = {};
      for (int k = 0; k < depth; k += 16) {
        const uint2 near = {a(top, k), a(top + 8, k)}, far = {a(top, k + 8), a(top + 8, k + 8)};
        UNROLL
        for (int i = 0; i < PIECE_TILES; ++i) {
          if (left + 8 * i < columns) multiply_tiles(sums[i], near, far, b(left + 8 * i, k));
        }
      }
      UNROLL
      for (int i = 0; i < PIECE_TILES; ++i) {
        if (left + 8 * i >= columns) break;
        const int place = (top + lane / 4) * columns + left + 8 * i + lane % 4 * 2;
        keep(place, sums[i]), keep(place + 8 * columns, sums[i] + 2);
      }
    }
    __syncthreads();
  }

  // `packed` is a matrix of [columns, factor.columns] halves, in the order of `pack_network`.
  static MATH void times(const float* packed, int columns, Factor factor, int rows, float* to) {
    const uint2* matrix = reinterpret_cast<const uint2*>(packed) + lane_index();
    const float undo = 1.f / factor.scale;
    multiply(
        rows, columns, factor.columns, [&](int row, int k) { return factor.tile(row, k); },
        [&](int column, int k) {
          return matrix[(column / 8 * factor.columns + k) / 16 * WARP_SIZE];
        },
        [&](int place, const float* pair) {
          *reinterpret_cast<float2*>(to + place) = {undo * pair[0], undo * pair[1]};
        });
  }
};

extern "C" __global__ void __launch_bounds__(NETWORK_TILE_THREADS)
    run_network_tiles(NetworkTilesArguments args) {
  using Tile = NetworkTile<BlockTeam>;
  const NetworkArguments& forward = args.work.forward;
  const long long floats = Tile::floats(forward.network, args.work.directions);
  const Tile tile(forward.network, args.scratch + blockIdx.x * floats);
  const long long step = gridDim.x * NETWORK_TILE_ROWS;
  for (long long first = blockIdx.x * NETWORK_TILE_ROWS; first < forward.count; first += step) {
    const int count = min(forward.count - first, (long long)NETWORK_TILE_ROWS);
    if (args.work.output_gradients) {
      tile.backward(args.work, first, count);
    } else {
      tile.forward(forward, first, count);
    }
  }
}
