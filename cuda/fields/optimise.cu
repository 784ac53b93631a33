// The optimiser of neural fields: a thread for each value, or for each slot of learned probes.
#include "math/sparse_adam.h"

using namespace fields;

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) sparse_adam(SparseAdamArguments args) {
  const long long i = (long long)blockIdx.x * FIELD_THREADS + threadIdx.x;
  if (i >= args.count || args.gradients[i] == 0.f) return;
  float value = args.values[i], first = args.first_moments[i], second = args.second_moments[i];
  sparse_adam_step(args, args.gradients[i], value, first, second);
  args.values[i] = value, args.first_moments[i] = first, args.second_moments[i] = second;
  args.gradients[i] = 0.f;
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) choose_probes(ProbeArguments args) {
  const SparseAdamArguments& adam = args.logits;
  const long long slot = (long long)blockIdx.x * FIELD_THREADS + threadIdx.x;
  if (slot >= adam.count) return;
  struct __align__(GRID_PROBES < 4 ? 4 * GRID_PROBES : 16) Row {
    float of[GRID_PROBES];
  };
  const auto row = [=](float* table) -> Row& { return reinterpret_cast<Row*>(table)[slot]; };
  const Row gradients = row(adam.gradients);
  bool is_touched = false;
  UNROLL
  for (int k = 0; k < GRID_PROBES; ++k) is_touched |= gradients.of[k] != 0.f;
  if (!is_touched) return;
  Row shares = row(args.shares), logits = row(adam.values);
  Row first = row(adam.first_moments), second = row(adam.second_moments);
  args.offsets[slot] =
      int(probe_step<GRID_PROBES>(adam, gradients.of, shares.of, logits.of, first.of, second.of));
  row(args.shares) = shares, row(adam.values) = logits, row(adam.gradients) = Row{};
  row(adam.first_moments) = first, row(adam.second_moments) = second;
}
