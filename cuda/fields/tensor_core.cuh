// The inline PTX of neural fields. Each piece has a portable twin for the emulator.
//
// A tile is 8 x 8 halves, spread over a warp: lane l holds row l / 4, columns 2 (l % 4) and the
// next, in one register. All 32 lanes must call the functions that take tiles.
#pragma once

#include "math/real.h"

namespace fields {

#ifdef SPLATKIT_EMULATED

inline unsigned half_bits(float value) {
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000u;
  const float size = fabsf(value);
  if (!(size < 65520.f)) return sign | (size == size ? 0x7C00u : 0x7FFFu);
  if (size < 0x1p-14f) return sign | unsigned(rintf(size * 0x1p24f));
  const unsigned bits = __float_as_uint(size) - (112u << 23);
  return sign | (bits + 0xFFFu + (bits >> 13 & 1)) >> 13;
}

inline float half_value(unsigned bits) {
  const unsigned size = bits & 0x7FFFu;
  const float value = size >= 0x7C00u ? (size == 0x7C00u ? INFINITY : NAN)
                      : size < 0x400u ? size * 0x1p-24f
                                      : __uint_as_float((size << 13) + (112u << 23));
  return bits & 0x8000u ? -value : value;
}

__attribute__((noinline)) inline unsigned to_halves(float low, float high) {
  return half_bits(low) | half_bits(high) << 16;
}

__attribute__((noinline)) inline float2 from_halves(unsigned pair) {
  return {half_value(pair & 0xFFFFu), half_value(pair >> 16)};
}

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

MATH unsigned to_halves(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

MATH float2 from_halves(unsigned pair) {
  float2 values;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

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
