// The maths in this folder is written once over a type `Real`: float in a CUDA thread, and a
// vector of SIMD lanes on the CPU (cpu/lanes.h). So it picks with `select` and never branches on a
// value. This file gives float the operations that both types share.
#pragma once

#if defined(__CUDACC_RTC__) || defined(__CUDACC__) || defined(SPLATKIT_EMULATED)
#include "device.cuh"
#define MATH __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// `product`, `quotient` and `multiply_add` are never fused with their neighbours, so code written
// with them rounds alike in every kernel. Passes that must agree on a cut-off rely on that.
MATH float product(float a, float b) { return __fmul_rn(a, b); }
MATH float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
MATH float select(bool condition, float a, float b) { return condition ? a : b; }
MATH float keep_if(bool condition, float a) { return condition ? a : 0.f; }
MATH bool any_lane(bool condition) { return condition; }
MATH float minimum(float a, float b) { return fminf(a, b); }
MATH float maximum(float a, float b) { return fmaxf(a, b); }
MATH float absolute(float a) { return fabsf(a); }
MATH float negative_absolute(float a) { return __uint_as_float(__float_as_uint(a) | 1u << 31); }
MATH float round_down(float a) { return floorf(a); }

// Good to about 22 bits. An exact `/` or root is ten instructions and a call, and these are one or
// two.
MATH float square_root(float a) { return fast_square_root(a); }
MATH float reciprocal(float a) { return fast_reciprocal(a); }
MATH float quotient(float a, float b) { return product(a, fast_reciprocal(b)); }
MATH float power_of_two(float a) { return fast_exp2(a); }
MATH float exponential(float a) { return fast_exp2(a * 1.4426950409f); }
MATH float logarithm2(float a) { return fast_log2(a); }
MATH float polar_angle(float y, float x) { return atan2f(y, x); }
#else
#include "lanes.h"
#endif

constexpr float LN_2 = 0.6931471805599453f;
constexpr float LARGEST_FLOAT = 3.4e38f;

template <class Real>
using MaskOf = decltype(Real() < Real());

template <class Real>
MATH MaskOf<Real> is_finite(Real a) {
  return absolute(a) < LARGEST_FLOAT;
}

template <class Real>
MATH Real clamped(Real a, Real low, Real high) {
  return minimum(maximum(a, low), high);
}

template <class Real>
MATH Real round_up(Real a) {
  return -round_down(-a);
}

template <class Real>
MATH Real sigmoid(Real a) {
  return reciprocal(1.f + exponential(-a));
}
