// One surfel over one pixel, forward and backward.
//
// Dividing a pixel's offset from the centre by its nearness undoes perspective. After that the
// surfel covers the pixel as its splat would.
#pragma once

#include "math/blend.h"
#include "math/surfel.h"

template <class Real>
struct LocalSurfel {
  Real x, y;  // in the coordinates of one tile
  Real s_per_x, s_per_y, t_per_y, log_opacity;
  Plane<Real> plane;
  Real depth, inverse_depth;

  static MATH LocalSurfel of(const Splat<Real>& splat, const Real* plane, int left, int top) {
    const Footprint<Real> f = footprint_of(splat);
    return {f.x - float(left),
            f.y - float(top),
            f.s_per_x,
            f.s_per_y,
            f.t_per_y,
            f.log_opacity,
            {plane[0], plane[1], plane[2], plane[3]},
            splat.depth,
            reciprocal(splat.depth)};
  }

  MATH LocalFootprint<Real> centred() const {
    return {s_per_x, s_per_y, 0.f, t_per_y, 0.f, log_opacity};
  }
};

template <class Real>
struct SurfelCoverage {
  Real dx, dy, nearness, farness;  // `nearness` is not yet held to the plane's range
  Coverage<Real> coverage;
  Real depths[DEPTH_CHANNELS];

  MATH SurfelCoverage(const LocalSurfel<Real>& s, Real x, Real y, Real& transmittance)
      : dx(x - s.x), dy(y - s.y) {
    nearness = multiply_add(s.plane.per_x, dx, multiply_add(s.plane.per_y, dy, Real(1.f)));
    const Real held = clamped(nearness, s.plane.least, s.plane.most);
    farness = reciprocal(held);
    coverage = cover(s.centred(), product(dx, farness), product(dy, farness), transmittance);
    depths[0] = s.depth * farness, depths[1] = s.inverse_depth * held;
    depths[2] = depths[1] * depths[1];
  }
};

// Sums over pixels that follow the moments. `SUM_CENTRE` is the gradient to nearness at the centre.
enum SurfelSum { SUM_DEPTH = MOMENT_COUNT, SUM_PER_X, SUM_PER_Y, SUM_LEAST, SUM_MOST, SUM_CENTRE };
static_assert(SUM_CENTRE + 1 == SURFEL_SUMS, "the argument header states this layout");

// `shade` covers the features alone, and `d_depths` is the pixel's gradient to its depth channels.
template <class Real>
MATH void add_surfel_sums(const LocalSurfel<Real>& s, const SurfelCoverage<Real>& c, Real shade,
                          const Real* d_depths, Real& light_behind, Real* sums) {
  Real m[MOMENT_COUNT];
  UNROLL
  for (int i = 0; i < MOMENT_COUNT; ++i) m[i] = -0.f;  // adding to it compiles to nothing
  UNROLL
  for (int i = 0; i < DEPTH_CHANNELS; ++i) shade = multiply_add(d_depths[i], c.depths[i], shade);
  add_moments<true>(s.centred(), c.coverage, shade, light_behind, m);
  UNROLL
  for (int i = 0; i < MOMENT_COUNT; ++i) {
    const bool moves_centre = i == W_S || i == W_T || i >= W_ABSOLUTE_X;
    sums[i] = moves_centre ? multiply_add(m[i], c.farness, sums[i]) : sums[i] + m[i];
  }

  const Real d_inverse = multiply_add(d_depths[2] + d_depths[2], c.depths[1], d_depths[1]);
  const Real d_depth = c.coverage.weight * multiply_add(-d_inverse, c.depths[2], d_depths[0]);
  const Real d_nearness =
      c.farness * multiply_add(m[W_SS] + m[W_TT], Real(2.f * LN_2), -d_depth * c.depths[0]);
  const Real d_least = keep_if(c.nearness < s.plane.least, d_nearness);
  const Real d_most = keep_if(c.nearness > s.plane.most, d_nearness);
  const Real d_free = d_nearness - d_least - d_most;
  sums[SUM_DEPTH] = multiply_add(d_depth, c.farness, sums[SUM_DEPTH]);
  sums[SUM_PER_X] = multiply_add(d_free, c.dx, sums[SUM_PER_X]);
  sums[SUM_PER_Y] = multiply_add(d_free, c.dy, sums[SUM_PER_Y]);
  sums[SUM_LEAST] = sums[SUM_LEAST] + d_least, sums[SUM_MOST] = sums[SUM_MOST] + d_most;
  sums[SUM_CENTRE] = sums[SUM_CENTRE] + d_free;
}

// Turns sums into gradients, in place. The map is linear, so it may come before or after summing.
template <class Real>
MATH void surfel_sums_to_gradients(const LocalSurfel<Real>& s, Real opacity, Real* sums) {
  moments_to_gradients(s.centred(), opacity, sums);
  sums[0] = sums[0] - s.plane.per_x * sums[SUM_CENTRE];
  sums[1] = sums[1] - s.plane.per_y * sums[SUM_CENTRE];
}
