// A network on tensor cores. A warp carries bands of 16 rows through every layer in registers: the
// sums of one layer lie in the lanes just as the next layer's inputs must.
#pragma once

#include "fields/tensor_core.cuh"
#include "math/network.h"

namespace fields {

// An upper and a lower tile for every 8 columns of a band.
template <int COLUMNS, int BANDS>
struct Halves {
  uint2 tiles[BANDS][COLUMNS / 8];
};

template <int COLUMNS, int BANDS>
struct Sums {
  float tiles[BANDS][COLUMNS / 8][4];

  // Calls `visit(row, column, pair)` for the pairs of neighbouring values that this lane holds.
  template <class Visit>
  MATH void for_each_pair(Visit visit) {
    const int lane = lane_index();
    UNROLL
    for (int band = 0; band < BANDS; ++band) {
      UNROLL
      for (int i = 0; i < COLUMNS / 4; ++i) {
        const int row = 16 * band + i % 2 * 8 + lane / 4, column = i / 2 * 8 + lane % 4 * 2;
        visit(row, column, tiles[band][i / 2] + i % 2 * 2);
      }
    }
  }

  MATH Sums& activate(int activation) {
    for_each_pair([=](int, int, float* pair) {
      pair[0] = activated(activation, pair[0]), pair[1] = activated(activation, pair[1]);
    });
    return *this;
  }

  MATH Halves<COLUMNS, BANDS> halves() const {
    Halves<COLUMNS, BANDS> rounded;
    UNROLL
    for (int band = 0; band < BANDS; ++band) {
      UNROLL
      for (int i = 0; i < COLUMNS / 8; ++i) {
        const float* four = tiles[band][i];
        rounded.tiles[band][i] = {to_halves(four[0], four[1]), to_halves(four[2], four[3])};
      }
    }
    return rounded;
  }
};

// `matrix` is [OUT, IN] in the order of `pack_network`, so a warp reads it in whole lines.
template <int OUT, int IN, int BANDS>
MATH Sums<OUT, BANDS> times(const Halves<IN, BANDS>& rows, const uint2* matrix) {
  Sums<OUT, BANDS> sums = {};
  matrix += lane_index();
  UNROLL
  for (int k = 0; k < IN / 16; ++k) {
    UNROLL
    for (int out = 0; out < OUT / 8; ++out) {
      const uint2 weights = matrix[(out * (IN / 16) + k) * WARP_SIZE];
      UNROLL
      for (int band = 0; band < BANDS; ++band) {
        const uint2* tiles = rows.tiles[band] + 2 * k;
        multiply_tiles(sums.tiles[band][out], tiles[0], tiles[1], weights);
      }
    }
  }
  return sums;
}

template <int IN, int WIDE, int HIDDEN, int OUT, int INNER_ACTIVATION, int LAST_ACTIVATION>
struct Network {
  static constexpr int WEIGHTS = WIDE * (IN + (HIDDEN - 1) * WIDE + OUT);
  const uint2* packed;

  MATH explicit Network(const FieldNetwork& network)
      : packed(reinterpret_cast<const uint2*>(network.packed)) {}

  static MATH int start(int layer) { return layer ? WIDE * (IN + (layer - 1) * WIDE) : 0; }
  MATH const uint2* matrix(int layer) const { return packed + start(layer) / 4; }
  MATH const uint2* transposed_matrix(int layer) const { return matrix(layer) + WEIGHTS / 4; }

  // Leaves each hidden layer's activations in `hidden`. Those that nobody reads cost nothing.
  template <int BANDS>
  MATH Sums<OUT, BANDS> run(const Halves<IN, BANDS>& inputs, Halves<WIDE, BANDS>* hidden) const {
    hidden[0] = times<WIDE>(inputs, matrix(0)).activate(INNER_ACTIVATION).halves();
    UNROLL
    for (int i = 1; i < HIDDEN; ++i) {
      hidden[i] = times<WIDE>(hidden[i - 1], matrix(i)).activate(INNER_ACTIVATION).halves();
    }
    return times<OUT>(hidden[HIDDEN - 1], matrix(HIDDEN)).activate(LAST_ACTIVATION);
  }

  template <int BANDS>
  MATH Sums<OUT, BANDS> run(const Halves<IN, BANDS>& inputs) const {
    Halves<WIDE, BANDS> hidden[HIDDEN];
    return run(inputs, hidden);
  }
};

// The network that the macros describe.
using SpecialisedNetwork =
    Network<INPUTS, WIDTH, HIDDEN_LAYERS, OUTPUTS, ACTIVATION, OUTPUT_ACTIVATION>;

template <int BANDS>
MATH void store_outputs(Sums<OUTPUTS, BANDS> sums, long long first, int count, int columns,
                        float* outputs) {
  sums.for_each_pair([=](int row, int column, const float* pair) {
    if (first + row >= count) return;
    if (column < columns) outputs[(first + row) * columns + column] = pair[0];
    if (column + 1 < columns) outputs[(first + row) * columns + column + 1] = pair[1];
  });
}

// Shared memory through which the 32 rows that a warp's lanes make, one each, become two bands.
template <int COLUMNS>
struct Staging {
  unsigned pairs[WARP_SIZE][COLUMNS / 2 + 4];  // padded, so that a tile's lanes meet no bank twice

  MATH void put(int column, float low, float high) {
    pairs[lane_index()][column / 2] = to_halves(low, high);
  }

  // Fills the tiles of `rows` from the column FIRST on.
  template <int FIRST = 0, int ALL>
  MATH void take(Halves<ALL, 2>& rows) const {
    const int row = lane_index() / 4, pair = lane_index() % 4;
    __syncwarp();
    UNROLL
    for (int band = 0; band < 2; ++band) {
      UNROLL
      for (int i = 0; i < COLUMNS / 8; ++i) {
        rows.tiles[band][FIRST / 8 + i] = {pairs[16 * band + row][4 * i + pair],
                                           pairs[16 * band + row + 8][4 * i + pair]};
      }
    }
    __syncwarp();
  }
};

}  // namespace fields
