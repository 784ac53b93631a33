// The optimiser of neural fields. It passes over the runs of a table that a batch did not touch.
#include "export.h"
#include "fields/tiles.h"
#include "math/sparse_adam.h"

namespace fields {
namespace {

constexpr size_t VALUES_PER_TASK = 1 << 15;

template <int PROBES>
MATH void choose_batch(const ProbeArguments& args, RowBatch batch) {
  const SparseAdamArguments& adam = args.logits;
  Lanes gradients[PROBES], shares[PROBES], logits[PROBES], first[PROBES], second[PROBES];
  batch.load<PROBES>(adam.gradients, gradients);
  LaneMask is_touched = {};
  for (int k = 0; k < PROBES; ++k) is_touched = is_touched | (gradients[k] != 0.f);
  if (!any_lane(is_touched)) return;
  batch.load<PROBES>(args.shares, shares), batch.load<PROBES>(adam.values, logits);
  batch.load<PROBES>(adam.first_moments, first), batch.load<PROBES>(adam.second_moments, second);
  const Lanes chosen = probe_step<PROBES>(adam, gradients, shares, logits, first, second);
  batch.store<PROBES>(shares, args.shares), batch.store<PROBES>(logits, adam.values);
  batch.store<PROBES>(first, adam.first_moments), batch.store<PROBES>(second, adam.second_moments);
  batch.clear(adam.gradients, PROBES);
  for (int lane = 0; lane < batch.size; ++lane)
    args.offsets[batch.first + lane] = int(chosen[lane]);
}

}  // namespace

void sparse_adam(const SparseAdamArguments& given) {
  parallel_runs(given.count, VALUES_PER_TASK, [&](size_t begin, size_t end) {
    const SparseAdamArguments args = given;
    for_each_batch(begin, end, [&](RowBatch batch) __attribute__((always_inline)) {
      Lanes gradient, value, first, second;
      batch.load<1>(args.gradients, &gradient);
      if (!any_lane(gradient != 0.f)) return;
      batch.load<1>(args.values, &value);
      batch.load<1>(args.first_moments, &first), batch.load<1>(args.second_moments, &second);
      sparse_adam_step(args, gradient, value, first, second);
      batch.store<1>(&value, args.values), batch.clear(args.gradients, 1);
      batch.store<1>(&first, args.first_moments), batch.store<1>(&second, args.second_moments);
    });
  });
}

void choose_probes(const ProbeArguments& args) {
  specialise<2, 4, 8, 16>(args.probes, [&](auto probes) {
    constexpr int PROBES = probes;
    parallel_batches(args.logits.count, [&](RowBatch batch) { choose_batch<PROBES>(args, batch); });
  });
}

EXPORT_KERNEL(sparse_adam);
EXPORT_KERNEL(choose_probes);

}  // namespace fields
