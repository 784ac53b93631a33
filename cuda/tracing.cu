// The ray tracer, with a thread for each slot, node, ray or row. Specialised by SH_DEGREE.
#include "arguments/tiles.h"
#include "math/tracing/fit.h"
#include "math/tracing/ray.h"
#include "row_access.cuh"

// Left to itself, the compiler spills registers to fit more blocks than this on a multiprocessor.
constexpr int RAY_BLOCKS = 3;

extern "C" __global__ void __launch_bounds__(ROW_THREADS) fit_leaves(Tree tree) {
  if (thread_row() < (long long)tree.leaf_count * BRANCHES) fit_slots(tree, thread_row());
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) merge_boxes(MergeArguments args) {
  if (thread_row() / BRANCHES * BRANCHES < args.children) merge_node(args, int(thread_row()));
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) fit_backward(FitBackwardArguments args) {
  if (thread_row() < args.tree.count) fit_rows_backward(args, thread_row());
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS, RAY_BLOCKS) trace(TraceArguments args) {
  if (thread_row() < args.count) trace_ray<SH_DEGREE>(args, thread_row());
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS, RAY_BLOCKS)
    trace_backward(TraceBackwardArguments args) {
  if (thread_row() >= args.forward.count) return;
  const Ray ray = load_ray(args.forward, thread_row());
  const RayColors<SH_DEGREE> colors(ray);
  trace_ray_backward(args, thread_row(), ray, colors, [&](const HitGradient& hit) {
    add_hit(args, hit, colors, [](float* sum, float amount) {
      if (amount != 0.f) atomicAdd(sum, amount);
    });
  });
}
