// The inline PTX of neural fields. Each piece has a portable twin for the emulator.
//
// A tile is 8 x 8 halves, spread over a warp: lane l holds row l / 4, columns 2 (l % 4) and the
// next, in one register. All 32 lanes must call the functions that take tiles.
#pragma once

#include "half.cuh"

namespace fields {

#ifdef SPLATKIT_EMULATED

__attribute__((noinline)) inline unsigned transposed(unsigned tile) {
  const int row = lane_index() / 4, source = lane_index() % 4 * 8 + row / 2, shift = row % 2 * 16;
  const unsigned low = __shfl_sync(FULL_WARP, tile, source) >> shift & 0xFFFFu;
  return low | __shfl_sync(FULL_WARP, tile, source + 4) >> shift << 16;
}

__attribute__((noinline)) static void multiply_tiles(float* sums, uint2 left, uint2 right,
                                                     uint2 b) {
  __shared__ float2 exchanged[8][6][WARP_SIZE];
  const auto tiles = exchanged[threadIdx.x / WARP_SIZE];
  const unsigned own[6] = {left.x, left.y, right.x, right.y, b.x, b.y};
  const int lane = lane_index();
  for (int i = 0; i < 6; ++i) tiles[i][lane] = from_halves(own[i]);
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      const float2 x = tiles[k / 4 * 2 + i / 2][lane / 4 * 4 + k % 4];
      const float2 y = tiles[4 + k / 4][(lane % 4 * 2 + i % 2) * 4 + k % 4];
      sums[i] += x.x * y.x + x.y * y.y;
    }
  }
  __syncwarp();
}

#else

MATH unsigned transposed(unsigned tile) {
  unsigned result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(tile));
  return result;
}

// Adds A Bᵀ to `sums`, which are two tiles of floats, one above the other. A is 16 x 16: `left` and
// `right` are each an upper and a lower tile. B is 8 x 16: two tiles side by side.
MATH void multiply_tiles(float* sums, uint2 left, uint2 right, uint2 b) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.x), "r"(left.y), "r"(right.x), "r"(right.y), "r"(b.x), "r"(b.y));
}

#endif

// A barrier must come between two calls.
template <int WARPS>
MATH float block_maximum(float value) {
  __shared__ float of_warps[WARPS];
  UNROLL
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(FULL_WARP, value, distance));
  }
  if (lane_index() == 0) of_warps[threadIdx.x / WARP_SIZE] = value;
  __syncthreads();
  UNROLL
  for (int warp = 0; warp < WARPS; ++warp) value = fmaxf(value, of_warps[warp]);
  return value;
}

// Atomic additions to COUNT floats that are aligned as a vector of them. Hopper does four at once.
template <int COUNT>
MATH void add_atomically(float* to, const float* values) {
#if !defined(SPLATKIT_EMULATED) && __CUDA_ARCH__ >= 900
  if constexpr (COUNT == 2) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)),
                 "f"(values[0]), "f"(values[1]));
    return;
  } else if constexpr (COUNT % 4 == 0) {
    UNROLL
    for (int i = 0; i < COUNT; i += 4) {
      asm volatile(
          "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to + i)),
          "f"(values[i]), "f"(values[i + 1]), "f"(values[i + 2]), "f"(values[i + 3]));
    }
    return;
  } else
#endif
  {
    UNROLL
    for (int i = 0; i < COUNT; ++i) atomicAdd(to + i, values[i]);
  }
}

}  // namespace fields
