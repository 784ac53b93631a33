// A Real that carries its derivative along one direction. The forward maths, run on it, is its own
// Jacobian-vector product.
#pragma once

#include "math/real.h"

template <class Real>
struct Dual {
  using Mask = MaskOf<Real>;
  Real value, slope;

  Dual() = default;
  MATH Dual(float constant) : value(constant), slope(0.f) {}
  MATH Dual(Real at, Real change) : value(at), slope(change) {}

  friend MATH Dual operator-(Dual a) { return {-a.value, -a.slope}; }
  friend MATH Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend MATH Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend MATH Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.slope * b.value + a.value * b.slope};
  }
  friend MATH Dual reciprocal(Dual a) {
    const Real inverse = reciprocal(a.value);
    return {inverse, -(inverse * a.slope) * inverse};
  }
  friend MATH Dual quotient(Dual a, Dual b) {
    const Real inverse = reciprocal(b.value), ratio = a.value * inverse;
    return {ratio, (a.slope - ratio * b.slope) * inverse};
  }

  // A compiler may not drop a product with zero, so constant factors have their own overloads.
  friend MATH Dual operator*(Dual a, float b) { return {a.value * b, a.slope * b}; }
  friend MATH Dual operator*(float a, Dual b) { return b * a; }

  friend MATH Mask operator<(Dual a, Dual b) { return a.value < b.value; }
  friend MATH Mask operator>(Dual a, Dual b) { return a.value > b.value; }
  friend MATH Mask operator<=(Dual a, Dual b) { return a.value <= b.value; }
  friend MATH Mask operator>=(Dual a, Dual b) { return a.value >= b.value; }

  friend MATH Dual select(Mask mask, Dual a, Dual b) {
    return {select(mask, a.value, b.value), select(mask, a.slope, b.slope)};
  }
  friend MATH Dual minimum(Dual a, Dual b) { return select(a < b, a, b); }
  friend MATH Dual maximum(Dual a, Dual b) { return select(a > b, a, b); }
  friend MATH Dual absolute(Dual a) { return maximum(a, -a); }

  friend MATH Dual square_root(Dual a) {
    const Real root = square_root(a.value);
    return {root, quotient(0.5f * a.slope, root)};
  }
  friend MATH Dual exponential(Dual a) {
    const Real power = exponential(a.value);
    return {power, power * a.slope};
  }
  friend MATH Dual logarithm2(Dual a) {
    return {logarithm2(a.value), quotient(a.slope, LN_2 * a.value)};
  }
  friend MATH Dual polar_angle(Dual y, Dual x) {
    return {polar_angle(y.value, x.value),
            quotient(x.value * y.slope - y.value * x.slope, x.value * x.value + y.value * y.value)};
  }
};
