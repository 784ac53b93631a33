// A vector of floats as wide as this build's instruction set, with the operations that
// cuda/math/ asks of a Real. Built on the vector extensions of GCC and Clang.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "splatkit's CPU kernels need an x86-64 or 64-bit Arm processor"
#endif

#define MATH inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
#define LANE_COUNT 16
#define NATIVE(operation) _mm512_##operation
#elif defined(__AVX2__)
#define LANE_COUNT 8
#define NATIVE(operation) _mm256_##operation
#else
#define LANE_COUNT 4
#define NATIVE(operation) _mm_##operation
#endif

constexpr int LANES = LANE_COUNT;
typedef float FloatVector __attribute__((vector_size(4 * LANES)));
typedef int32_t IntVector __attribute__((vector_size(4 * LANES)));
typedef uint32_t BitVector __attribute__((vector_size(4 * LANES)));

struct LaneMask {
  IntVector bits;

  friend MATH LaneMask operator&(LaneMask a, LaneMask b) { return {a.bits & b.bits}; }
  friend MATH LaneMask operator|(LaneMask a, LaneMask b) { return {a.bits | b.bits}; }
};

struct Lanes {
  FloatVector v;

  Lanes() = default;
  MATH Lanes(FloatVector vector) : v(vector) {}
  MATH Lanes(float value) : v(value - FloatVector{}) {}
  MATH float operator[](int lane) const { return v[lane]; }

  static MATH Lanes load(const float* from) {
    Lanes lanes;
    std::memcpy(&lanes.v, from, sizeof lanes.v);
    return lanes;
  }
  MATH void store(float* to) const { std::memcpy(to, &v, sizeof v); }

  friend MATH Lanes operator-(Lanes a) { return -a.v; }
  friend MATH Lanes operator+(Lanes a, Lanes b) { return a.v + b.v; }
  friend MATH Lanes operator-(Lanes a, Lanes b) { return a.v - b.v; }
  friend MATH Lanes operator*(Lanes a, Lanes b) { return a.v * b.v; }
  friend MATH Lanes operator/(Lanes a, Lanes b) { return a.v / b.v; }
  friend MATH LaneMask operator<(Lanes a, Lanes b) { return {a.v < b.v}; }
  friend MATH LaneMask operator>(Lanes a, Lanes b) { return {a.v > b.v}; }
  friend MATH LaneMask operator<=(Lanes a, Lanes b) { return {a.v <= b.v}; }
  friend MATH LaneMask operator>=(Lanes a, Lanes b) { return {a.v >= b.v}; }
  friend MATH LaneMask operator==(Lanes a, Lanes b) { return {a.v == b.v}; }
  friend MATH LaneMask operator!=(Lanes a, Lanes b) { return {a.v != b.v}; }
};

MATH Lanes lane_indices() {
  static constexpr float INDICES[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Lanes::load(INDICES);
}

MATH IntVector to_integers(Lanes a) { return __builtin_convertvector(a.v, IntVector); }
MATH Lanes from_integers(IntVector a) { return __builtin_convertvector(a, FloatVector); }

MATH Lanes product(Lanes a, Lanes b) { return a * b; }
MATH Lanes reciprocal(Lanes a) { return 1.f / a; }
MATH Lanes quotient(Lanes a, Lanes b) { return a / b; }
MATH Lanes select(LaneMask mask, Lanes a, Lanes b) { return mask.bits ? a.v : b.v; }
MATH Lanes keep_if(LaneMask mask, Lanes a) { return FloatVector(mask.bits & IntVector(a.v)); }
MATH Lanes absolute(Lanes a) { return FloatVector(BitVector(a.v) & 0x7FFFFFFFu); }
MATH Lanes negative_absolute(Lanes a) { return FloatVector(BitVector(a.v) | 0x80000000u); }

// `minimum` and `maximum` return `b` where `a` is NaN, as CUDA's do.
#if defined(__SSE2__)
MATH Lanes minimum(Lanes a, Lanes b) { return FloatVector(NATIVE(min_ps)(a.v, b.v)); }
MATH Lanes maximum(Lanes a, Lanes b) { return FloatVector(NATIVE(max_ps)(a.v, b.v)); }
MATH Lanes square_root(Lanes a) { return FloatVector(NATIVE(sqrt_ps)(a.v)); }
#else
MATH Lanes minimum(Lanes a, Lanes b) { return FloatVector(vminnmq_f32(a.v, b.v)); }
MATH Lanes maximum(Lanes a, Lanes b) { return FloatVector(vmaxnmq_f32(a.v, b.v)); }
MATH Lanes square_root(Lanes a) { return FloatVector(vsqrtq_f32(a.v)); }
#endif

MATH Lanes multiply_add(Lanes a, Lanes b, Lanes c) {
#if defined(__FMA__)
  return FloatVector(NATIVE(fmadd_ps)(a.v, b.v, c.v));
#elif defined(__aarch64__)
  return FloatVector(vfmaq_f32(c.v, a.v, b.v));
#else
  return a * b + c;
#endif
}

// For values that fit an int.
MATH Lanes round_down(Lanes a) {
#if LANE_COUNT > 4
  return FloatVector(NATIVE(floor_ps)(a.v));
#elif defined(__aarch64__)
  return FloatVector(vrndmq_f32(a.v));
#else
  const Lanes truncated = from_integers(to_integers(a));
  return truncated - keep_if(truncated > a, 1.f);
#endif
}

// Bit i is set where lane i is.
MATH unsigned lane_bits(LaneMask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask.bits));
#elif defined(__SSE2__)
  return NATIVE(movemask_ps)(FloatVector(mask.bits));
#else
  return vaddvq_s32(mask.bits & IntVector{1, 2, 4, 8});
#endif
}

MATH bool any_lane(LaneMask mask) { return lane_bits(mask) != 0; }

// Relative error 2e-7 for |a| < 126. Beyond that the result is arbitrary.
MATH Lanes power_of_two(Lanes a) {
  constexpr float ROUNDER = 12582912.f;  // adding it leaves the nearest integer in the low bits
  const Lanes shifted = a + ROUNDER, f = a - (shifted - ROUNDER);
  Lanes p = multiply_add(f, 1.3264722e-3f, 9.6715129e-3f);
  p = multiply_add(p, f, 5.5507336e-2f);
  p = multiply_add(p, f, 2.4022242e-1f);
  p = multiply_add(p, f, 6.9314698e-1f);
  p = multiply_add(p, f, 1.f);
  return FloatVector(BitVector(p.v) + (BitVector(shifted.v) << 23));
}

MATH Lanes exponential(Lanes a) {
  const Lanes power = power_of_two(minimum(maximum(a * 1.4426950409f, -125.f), 125.f));
  return select(a == a, power, a);
}

// For positive, finite values.
MATH Lanes logarithm2(Lanes a) {
  constexpr int32_t ROOT_HALF_BITS = 0x3F3504F3;
  const IntVector exponent = IntVector(BitVector(a.v) - ROOT_HALF_BITS) >> 23;
  const Lanes mantissa = FloatVector(BitVector(a.v) - (BitVector(exponent) << 23));
  // ln(m) = 2 atanh(z), where |z| < 0.172.
  const Lanes z = (mantissa - 1.f) / (mantissa + 1.f), z2 = z * z;
  Lanes series = multiply_add(z2, 1.f / 9, 1.f / 7);
  series = multiply_add(series, z2, 1.f / 5);
  series = multiply_add(series, z2, 1.f / 3);
  series = multiply_add(series, z2, 1.f);
  return multiply_add(series * z, 2.8853900818f, from_integers(exponent));
}

// atan2 for y and x that are not negative.
MATH Lanes polar_angle(Lanes y, Lanes x) {
  // Halving the angle twice brings its tangent below tan(pi / 8), where the series is short.
  const Lanes half = y / (x + square_root(x * x + y * y));
  const Lanes t = half / (1.f + square_root(1.f + half * half));
  Lanes series = 0.f;
  UNROLL
  for (int k = 8; k >= 0; --k) series = multiply_add(-t * t, series, 1.f / (2 * k + 1));
  return 4.f * t * series;
}
