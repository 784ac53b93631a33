// Kernels of 64 threads a block, whose counts can be worked out by hand.
#include "arguments/update.h"

template <int N>
__device__ float chain(float x) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("fma.rn.f32 %0, %0, %0, %0;" : "+f"(x));
  return x;
}

// Each thread makes as many turns as its gradient says. Odd and even ones part inside a turn.
extern "C" __global__ void turns(AdamArguments args) {
  const int thread = blockIdx.x * 64 + threadIdx.x, count = args.gradients[thread];
  float x = args.rate;
#pragma unroll 1
  for (int turn = 0; turn < count; ++turn) {
    if (thread % 2) x = chain<200>(x);
    x = chain<100>(x);
  }
  args.values[thread] = chain<1000>(x);
}

extern "C" __global__ void traffic(AdamArguments args) {
  const int thread = blockIdx.x * 64 + threadIdx.x;
  args.values[thread] = args.gradients[thread * 16] + args.gradients[threadIdx.x / 32 * 16 + 1];
  atomicAdd(args.first_moments + thread % 16, 1.f);
}

extern "C" __global__ void banks(AdamArguments args) {
  __shared__ volatile float words[64 * 32];
  words[threadIdx.x * 32] = threadIdx.x;
  __syncthreads();
  args.first_moments[threadIdx.x] = words[63 * 32] + words[threadIdx.x % 4 * 32];
}

extern "C" __global__ void parted(AdamArguments args) {
  float x = threadIdx.x;
  if (threadIdx.x >> BIT & 1) {
    x = chain<20>(__shfl_xor_sync(0xffffffffu, x, 1) * args.rate);
  } else {
    args.first_moments[threadIdx.x] = __shfl_xor_sync(0xffffffffu, x + 100.f, 1);
  }
  args.values[threadIdx.x] = x;
}
