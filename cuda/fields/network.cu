// A network on rows in memory, forward and backward. No activation leaves the chip.
#include "fields/network.cuh"

using namespace fields;

constexpr int WIDEST_END = INPUTS > OUTPUTS ? INPUTS : OUTPUTS;
constexpr int WIDEST = WIDTH > WIDEST_END ? WIDTH : WIDEST_END;
constexpr int WARPS = BACKWARD_THREADS / WARP_SIZE;
// A block sums the weights' gradients over all of its rows in registers, where they fit.
constexpr bool KEEPS_SUMS = WANTS_WEIGHTS && SpecialisedNetwork::WEIGHTS <= 64 * BACKWARD_THREADS;
// A block's largest gradient is scaled to this, well inside the range of halves on either side.
constexpr float SCALED_GRADIENT = 32.f;

template <int BANDS>
MATH Halves<INPUTS, BANDS> load_inputs(const NetworkArguments& args, long long first) {
  Sums<INPUTS, BANDS> inputs;
  const int own = args.input_columns;
  inputs.for_each_pair([&](int row, int column, float* pair) {
    const long long n = min(first + row, args.count - 1ll);
    const float* from = column < own
                            ? args.inputs + n * own + column
                            : args.ray_inputs + args.rays[n] * (0ll + INPUTS - own) + column - own;
    const float2 values = *reinterpret_cast<const float2*>(from);
    pair[0] = values.x, pair[1] = values.y;
  });
  return inputs.halves();
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) run_network(NetworkArguments args) {
  const long long first = (long long)blockIdx.x * FIELD_THREADS + threadIdx.x - lane_index();
  if (first >= args.count) return;
  const auto outputs = SpecialisedNetwork(args.network).run(load_inputs<2>(args, first));
  store_outputs(outputs, first, args.count, args.output_columns, args.outputs);
}

// Every warp's band of one layer, transposed, so that products run over the block's rows.
struct Exchange {
  uint2 deltas[WARPS][WIDEST / 8][WARP_SIZE], inputs[WARPS][WIDEST / 8][WARP_SIZE];
};

// This warp's share of the gradient of one matrix, in pieces of 16 x 8.
template <int OUT, int IN>
struct MatrixGradient {
  static constexpr unsigned ACROSS = IN / 8, PIECES = OUT / 16 * ACROSS;
  static constexpr unsigned OWN = (PIECES + WARPS - 1) / WARPS;
  float sums[OWN][4];

  MATH void add(Exchange& shared, const Halves<OUT, 1>& deltas, const Halves<IN, 1>& inputs,
                float unscale, float* gradients) {
    __syncthreads();
    if (WANTS_WEIGHTS) add_products(shared, deltas, inputs, unscale, gradients);
  }

  MATH void add_products(Exchange& shared, const Halves<OUT, 1>& deltas,
                         const Halves<IN, 1>& inputs, float unscale, float* gradients) {
    const unsigned warp = threadIdx.x / WARP_SIZE, lane = lane_index();
    const auto turned = [](uint2 two) { return uint2{transposed(two.x), transposed(two.y)}; };
    UNROLL
    for (int i = 0; i < OUT / 8; ++i) shared.deltas[warp][i][lane] = turned(deltas.tiles[0][i]);
    UNROLL
    for (int i = 0; i < IN / 8; ++i) shared.inputs[warp][i][lane] = turned(inputs.tiles[0][i]);
    __syncthreads();
    UNROLL
    for (unsigned j = 0; j < OWN; ++j) {
      const unsigned piece = warp * OWN + j, down = piece / ACROSS, across = piece % ACROSS;
      if (PIECES % WARPS && piece >= PIECES) break;
      float sum[4] = {};
      UNROLL
      for (int band = 0; band < WARPS; ++band) {
        const uint2 upper = shared.deltas[band][2 * down][lane];
        const uint2 lower = shared.deltas[band][2 * down + 1][lane];
        multiply_tiles(sum, {upper.x, lower.x}, {upper.y, lower.y},
                       shared.inputs[band][across][lane]);
      }
      UNROLL
      for (int i = 0; i < 4; ++i) sums[j][i] = (KEEPS_SUMS ? sums[j][i] : 0.f) + unscale * sum[i];
      if (!KEEPS_SUMS) flush(j, gradients);
    }
  }

  MATH void flush(unsigned j, float* gradients) const {
    const unsigned piece = threadIdx.x / WARP_SIZE * OWN + j, lane = lane_index();
    if (piece >= PIECES) return;
    float* to =
        gradients + (piece / ACROSS * 16 + lane / 4) * IN + piece % ACROSS * 8 + lane % 4 * 2;
    add_atomically<2>(to, sums[j]), add_atomically<2>(to + 8 * IN, sums[j] + 2);
  }

  MATH void finish(float* gradients) const {
    UNROLL
    for (unsigned j = 0; j != OWN * KEEPS_SUMS; ++j) flush(j, gradients);
  }
};

MATH Halves<WIDTH, 1> before_activation(Sums<WIDTH, 1> deltas, const Halves<WIDTH, 1>& results) {
  UNROLL
  for (int i = 0; i < WIDTH / 4; ++i) {
    const float2 y = from_halves(i % 2 ? results.tiles[0][i / 2].y : results.tiles[0][i / 2].x);
    float* pair = deltas.tiles[0][i / 2] + i % 2 * 2;
    pair[0] = deactivated(ACTIVATION, pair[0], y.x),
    pair[1] = deactivated(ACTIVATION, pair[1], y.y);
  }
  return deltas.halves();
}

// Turns the outputs into their gradients before the activation. Returns what undoes their scaling.
MATH float output_deltas(const NetworkBackwardArguments& args, long long first,
                         Sums<OUTPUTS, 1>& outputs) {
  const int columns = args.forward.output_columns;
  float largest = 1e-30f;
  outputs.for_each_pair([&](int row, int column, float* pair) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const bool exists = first + row < args.forward.count && column + i < columns;
      const float* gradient = args.output_gradients + (first + row) * columns + column + i;
      pair[i] = exists ? deactivated(OUTPUT_ACTIVATION, *gradient, pair[i]) : 0.f;
      largest = fmaxf(largest, fabsf(pair[i]));
    }
  });
  const float scale = SCALED_GRADIENT / block_maximum<WARPS>(largest);
  outputs.for_each_pair([=](int, int, float* pair) { pair[0] *= scale, pair[1] *= scale; });
  return 1.f / scale;
}

MATH void store_input_gradients(const NetworkBackwardArguments& args, long long first,
                                Sums<INPUTS, 1> gradients, float unscale) {
  const int own = args.forward.input_columns;
  gradients.for_each_pair([&](int row, int column, const float* pair) {
    float* to = column < own ? args.input_gradients : args.ray_input_gradients;
    if (!to || first + row >= args.forward.count) return;
    to +=
        column < own ? (first + row) * own + column : (first + row) * (INPUTS - own) + column - own;
    *reinterpret_cast<float2*>(to) = {unscale * pair[0], unscale * pair[1]};
  });
}

extern "C" __global__ void __launch_bounds__(BACKWARD_THREADS)
    run_network_backward(NetworkBackwardArguments args) {
  __shared__ Exchange shared;
  constexpr int LAST = HIDDEN_LAYERS, ROWS = 16 * WARPS;
  const SpecialisedNetwork network(args.forward.network);
  const auto gradients = [&](int layer) { return args.weight_gradients + network.start(layer); };
  MatrixGradient<WIDTH, INPUTS> of_first = {};
  MatrixGradient<WIDTH, WIDTH> of_inner[HIDDEN_LAYERS] = {};  // from 1 on
  MatrixGradient<OUTPUTS, WIDTH> of_last = {};

  for (long long top = blockIdx.x * ROWS; top < args.forward.count; top += gridDim.x * ROWS) {
    const long long first = top + threadIdx.x / WARP_SIZE * 16;
    const Halves<INPUTS, 1> inputs = load_inputs<1>(args.forward, first);
    Halves<WIDTH, 1> hidden[HIDDEN_LAYERS];
    Sums<OUTPUTS, 1> outputs = network.run(inputs, hidden);
    const float unscale = output_deltas(args, first, outputs);
    const Halves<OUTPUTS, 1> last = outputs.halves();
    of_last.add(shared, last, hidden[LAST - 1], unscale, gradients(LAST));
    auto deltas =
        before_activation(times<WIDTH>(last, network.transposed_matrix(LAST)), hidden[LAST - 1]);
    UNROLL
    for (int i = LAST - 1; i > 0; --i) {
      of_inner[i].add(shared, deltas, hidden[i - 1], unscale, gradients(i));
      deltas = before_activation(times<WIDTH>(deltas, network.transposed_matrix(i)), hidden[i - 1]);
    }
    of_first.add(shared, deltas, inputs, unscale, gradients(0));
    if (args.input_gradients || args.ray_input_gradients) {
      store_input_gradients(args, first, times<INPUTS>(deltas, network.transposed_matrix(0)),
                            unscale);
    }
  }
  of_first.finish(gradients(0)), of_last.finish(gradients(LAST));
  UNROLL
  for (int i = 1; i < LAST; ++i) of_inner[i].finish(gradients(i));
}
