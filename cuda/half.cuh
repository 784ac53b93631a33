// Pairs of half-precision numbers in one register. The PTX has a portable twin for the emulator.
#pragma once

#include "math/real.h"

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

inline unsigned low_twice(unsigned pair) { return (pair & 0xFFFFu) * 0x10001u; }
inline unsigned high_twice(unsigned pair) { return (pair >> 16) * 0x10001u; }
inline unsigned negate_halves(unsigned pair) { return pair ^ 0x80008000u; }

__attribute__((noinline)) inline unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c) {
  const float2 x = from_halves(a), y = from_halves(b), z = from_halves(c);
  return to_halves(x.x * y.x + z.x, x.y * y.y + z.y);
}

inline unsigned add_halves(unsigned a, unsigned b) {
  return multiply_add_halves(a, to_halves(1.f, 1.f), b);
}

__attribute__((noinline)) inline unsigned powers_of_two_from(unsigned exponents, unsigned least) {
  const float2 x = from_halves(exponents), y = from_halves(least);
  return to_halves(exp2f(x.x) * (x.x >= y.x), exp2f(x.y) * (x.y >= y.y));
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

// The assembler folds these three into the instruction that uses their result.
MATH unsigned low_twice(unsigned pair) {
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair));
  return pair;
}

MATH unsigned high_twice(unsigned pair) {
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair));
  return pair;
}

MATH unsigned negate_halves(unsigned pair) {
  asm("neg.f16x2 %0, %0;" : "+r"(pair));
  return pair;
}

MATH unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

MATH unsigned add_halves(unsigned a, unsigned b) {
  unsigned result;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// 2 to each exponent, or 0 where the exponent is below `least`.
MATH unsigned powers_of_two_from(unsigned exponents, unsigned least) {
  unsigned result;
  asm("{.reg .b32 power, kept; ex2.approx.f16x2 power, %1; set.ge.f16x2.f16x2 kept, %1, %2;"
      " mul.rn.f16x2 %0, power, kept;}"
      : "=r"(result)
      : "r"(exponents), "r"(least));
  return result;
}

#endif
