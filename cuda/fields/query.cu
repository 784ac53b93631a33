// A grid and its network in one kernel: the encoding never reaches memory.
#include "fields/grid.cuh"
#include "fields/network.cuh"

using namespace fields;

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) query_field(QueryArguments args) {
  __shared__ Staging<INPUTS> stagings[FIELD_THREADS / WARP_SIZE];
  const long long n = (long long)blockIdx.x * FIELD_THREADS + threadIdx.x, first = n - lane_index();
  if (first >= args.count) return;
  Staging<INPUTS>& staging = stagings[threadIdx.x / WARP_SIZE];
  stage_encoding<INPUTS>(args.grid, args.points + n * GRID_DIMENSIONS, n < args.count, staging);
  Halves<INPUTS, 2> encoded;
  staging.take(encoded);
  const auto outputs = SpecialisedNetwork(args.network).run(encoded);
  store_outputs(outputs, first, args.count, args.output_columns, args.outputs);
}
