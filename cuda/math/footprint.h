// Where a splat reaches on screen.
//
// The conic is factored so that alpha = 2^(log_opacity - s^2 - t^2), with s and t linear in the
// pixel. That form cannot go negative by rounding, and culling and blending share it.
#pragma once

#include "math/projection.h"

template <class Real>
struct Footprint {
  Real x, y;
  Real s_per_x, s_per_y, t_per_y;
  Real log_opacity;
};

template <class Real>
MATH Footprint<Real> footprint_of(const Splat<Real>& splat) {
  constexpr float TO_BASE_2 = 0.5f / LN_2;
  const Real xx = product(splat.conic_xx, TO_BASE_2), yy = product(splat.conic_yy, TO_BASE_2);
  const Real s_per_x = square_root(xx);
  const Real s_per_y = quotient(product(splat.conic_xy, TO_BASE_2), s_per_x);
  const Real t_per_y2 = maximum(multiply_add(-s_per_y, s_per_y, yy), product(yy, 1e-8f));
  return {splat.x, splat.y, s_per_x, s_per_y, square_root(t_per_y2), logarithm2(splat.opacity)};
}

// Whether a row can be drawn at all. Rows may come from the caller, so nothing is assumed.
template <class Real>
MATH MaskOf<Real> is_drawable(const Splat<Real>& s) {
  return (s.opacity >= MIN_ALPHA) & (s.conic_xx > 1e-30f) & (s.conic_yy > 1e-30f) &
         is_finite(s.x + s.y + s.conic_xx + s.conic_xy + s.conic_yy + s.opacity + s.depth);
}

template <class Real>
struct Interval {
  Real low, high;
};

// The ellipse inside which alpha is at least MIN_ALPHA, padded against rounding.
template <class Real>
struct Outline {
  Footprint<Real> f;
  Real reach2, x_per_s, half_width, half_height;
  Real rightmost_dy;

  Outline() = default;
  MATH explicit Outline(const Footprint<Real>& footprint) : f(footprint) {
    reach2 = f.log_opacity + (2e-3f - LOG2_MIN_ALPHA);
    x_per_s = reciprocal(f.s_per_x);
    half_height = quotient(square_root(reach2), f.t_per_y);
    const Real slope =
        square_root(multiply_add(f.s_per_y, f.s_per_y, product(f.t_per_y, f.t_per_y)));
    half_width = product(product(half_height, slope), x_per_s);
    rightmost_dy = quotient(product(half_height, -f.s_per_y), slope);
  }

  MATH Interval<Real> x_range() const { return {f.x - half_width, f.x + half_width}; }
  MATH Interval<Real> y_range() const { return {f.y - half_height, f.y + half_height}; }

  // The ellipse's extent in x between two heights; low > high where it misses that band.
  MATH Interval<Real> span(Real top, Real bottom) const {
    const Real from = maximum(top - f.y, -half_height), to = minimum(bottom - f.y, half_height);
    const Real left = edge(clamped(-rightmost_dy, from, to), -1.f);
    const Real right = edge(clamped(rightmost_dy, from, to), 1.f);
    return {left, select(from <= to, right, Real(-LARGEST_FLOAT))};
  }

  MATH Real edge(Real dy, float side) const {
    const Real t = product(f.t_per_y, dy);
    const Real s = product(square_root(maximum(multiply_add(-t, t, reach2), 0.f)), side);
    return multiply_add(multiply_add(-f.s_per_y, dy, s), x_per_s, f.x);
  }
};

// The cells of CELL pixels that hold a pixel centre within `range`, from `low` up to but not
// including `high`, in a row of `pixels` pixels. Both are whole numbers; they are equal if none do.
template <int CELL, class Real>
MATH Interval<Real> cells_within(Interval<Real> range, int pixels) {
  static_assert((CELL & (CELL - 1)) == 0, "dividing by the cell size must be exact");
  const Real first = round_up(clamped<Real>(range.low - 0.5f, 0.f, float(pixels)));
  const Real last = round_down(clamped<Real>(range.high - 0.5f, -1.f, float(pixels - 1)));
  const Real low = round_down(first * (1.f / CELL));
  return {low, select(first <= last, round_down(last * (1.f / CELL)) + 1.f, low)};
}

// Bits that sort as unsigned integers in the order of the floats they came from.
MATH unsigned sortable_depth(unsigned float_bits) {
  return float_bits ^ (float_bits >> 31 ? 0xFFFFFFFFu : 0x80000000u);
}
