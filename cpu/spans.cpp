// Which rows of an image each splat reaches, so that the image can be cut into even bands.
#include <vector>

#include "kernels.h"
#include "math/span.h"
#include "threads.h"

namespace {

__attribute__((flatten)) void find_run(const SpanArguments& args, size_t begin, size_t end) {
  for_each_batch(begin, end, [&](RowBatch batch) {
    Lanes values[SPLAT_FLOATS];
    batch.load<SPLAT_FLOATS>(args.splats, values);
    const Splat<Lanes> splat = splat_at(values);
    RowSpan<Lanes> span = {float(args.height), 0.f, 0.f};
    if (any_lane(splat.opacity > 0.f)) span = row_span(args, splat);
    batch.store<1>(&span.top, args.tops), batch.store<1>(&span.bottom, args.bottoms);
    for_each_bit(lane_bits((span.bottom > 0.f) & batch.present()), [&](int lane) {
      tally_span(args, {span.top[lane], span.bottom[lane], span.load_per_row[lane]},
                 [](double* tally, double amount) { *tally += amount; });
    });
  });
}

}  // namespace

void find_spans(const SpanArguments& args) {
  const int tasks = std::min(thread_count(), row_task_count(args.count));
  const size_t length = size_t(args.height + 1) * SPAN_TALLIES;
  std::vector<double> tallies(tasks * length);
  parallel_for(tasks, [&](int task) {
    SpanArguments own = args;
    own.tallies = tallies.data() + task * length;
    find_run(own, size_t(args.count) * task / tasks, size_t(args.count) * (task + 1) / tasks);
  });
  for (int task = 0; task < tasks; ++task) {
    for (size_t i = 0; i < length; ++i) args.tallies[i] += tallies[task * length + i];
  }
}
