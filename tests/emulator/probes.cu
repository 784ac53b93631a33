// Small kernels that try the built-ins. With -DFAULT=1 most of them make one classic mistake.

#include "arguments/tiles.h"
#include "device.cuh"

// Any struct would do: they use `ranges` and `keys` as arrays of integers.
#define PROBE(name) \
  extern "C" __global__ void __launch_bounds__(4 * (WARP_SIZE)) name(SortedPairs args)

PROBE(reverse_in_block) {
  __shared__ int staged[128];
  staged[threadIdx.x] = threadIdx.x;
  if (!FAULT) __syncthreads();
  args.ranges[threadIdx.x] = staged[127 - threadIdx.x];
}

PROBE(reverse_in_warp) {
  __shared__ int staged[128];
  staged[threadIdx.x] = threadIdx.x;
  if (!FAULT) __syncwarp();
  args.ranges[threadIdx.x] = staged[threadIdx.x ^ 31];
}

template <typename T>
__device__ T count_threads() {
  __shared__ T count;
  if (threadIdx.x == 0 && !(FAULT && blockIdx.x == 1)) count = 0;
  __syncthreads();
  atomicAdd(&count, T(1));
  __syncthreads();
  return count;
}

PROBE(count_in_shared) { args.ranges[blockIdx.x] = __float_as_int(count_threads<float>()); }

PROBE(fill) { args.ranges[threadIdx.x + FAULT] = 1; }

PROBE(index_shared) {
  __shared__ int staged[128];
  staged[threadIdx.x + FAULT] = 1;
}

PROBE(load_vector) {
  const float4 vector = *reinterpret_cast<const float4*>(args.ranges + 4 + FAULT);
  args.keys[0] = vector.x + vector.w;
}

PROBE(copy_vector) {
  *reinterpret_cast<int2*>(args.ranges + FAULT) = *reinterpret_cast<int2*>(args.ranges + 8);
}

PROBE(follow_null) { *(FAULT ? args.stops : args.ranges) = 1; }

PROBE(shift_mask) { args.ranges[threadIdx.x] = 1u << (lane_index() + FAULT); }

PROBE(skip_barrier) {
  if (!FAULT || threadIdx.x < 64) __syncthreads();
}

PROBE(split_barrier) {
  if (FAULT && threadIdx.x < 64) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

PROBE(vote_in_branch) {
  if (lane_index() < 16) args.ranges[threadIdx.x] = __ballot_sync(FAULT ? FULL_WARP : 0xffff, 1);
  __syncthreads();
}

PROBE(leave_own_mask) { __syncwarp(FAULT ? 0xffff : FULL_WARP); }

PROBE(read_exited_lane) {
  if (lane_index() >= 16) return;
  args.ranges[threadIdx.x] = __shfl_sync(FULL_WARP, 1, 15 + FAULT);
}

PROBE(take_tickets) {
  const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const int ticket = atomicAdd(args.keys, 1ull);
  args.ranges[ticket] = block * blockDim.x * blockDim.y * blockDim.z + thread;
}

// One row of 64 results for each built-in.
PROBE(cooperate) {
  const int thread = threadIdx.x;
  const int results[] = {
      __shfl_sync(FULL_WARP, thread, 35),
      __shfl_sync(FULL_WARP, thread, 1, 8),
      __shfl_xor_sync(FULL_WARP, thread, 5),
      __shfl_up_sync(FULL_WARP, thread, 3, 16),
      __shfl_down_sync(FULL_WARP, thread, 3, 16),
      int(__shfl_down_sync(FULL_WARP, (1ll << 40) * thread, 1) >> 40),
      int(__ballot_sync(FULL_WARP, thread % 32 < 3 + thread / 32)),
      __any_sync(FULL_WARP, thread == 40),
      __all_sync(FULL_WARP, thread != 40),
      __popc(__match_any_sync(FULL_WARP, thread / 5) & lanes_below()),
      __syncthreads_count(thread % 4 == 0),
      __syncthreads_or(thread == 63) != 0,
      __syncthreads_and(thread != 63) != 0,
      int(warp_sum(float(thread))),
      warp_inclusive_scan(thread),
      __float2int_rn(fast_log2(fast_exp2(float(thread)))),
      __float2int_rn(fast_reciprocal(1.0f / (thread + 1))),
      __uint_as_float(0x00800000u + thread) * 0.5f == 0.0f,
  };
  int* row = args.ranges + thread;
  for (int result : results) *row = result, row += 64;
}
