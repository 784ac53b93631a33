// The exact diagonal of J^T W J.
//
// Squaring each pixel's derivative after chaining it to 3D would cost a projection per pixel.
// Instead the pixels sum the splat's whole 9x9 block in the coordinates of its tangent, and that is
// chained once. The shape terms are monomials, so their 21 products are only 15 distinct sums.
#pragma once

#include "math/tangent.h"

// A GPU keeps only unrolled arrays in registers. On the CPU, unrolling would just slow the build.
#ifdef LANE_COUNT
#define UNROLL_ON_GPU _Pragma("GCC unroll 1")
#else
#define UNROLL_ON_GPU UNROLL
#endif

// A splat's sums: s^i t^j up to degree 4, then each channel with each shape term, then each channel
// with itself.
constexpr int SHAPE_SUMS = 15, MIXED_SUMS = SHAPE_SUMS, COLOR_SUMS = MIXED_SUMS + 3 * SHAPE_TERMS;
static_assert(COLOR_SUMS + 3 == CURVATURE_FLOATS);

// Monomials are in order of degree, and then of the power of t.
MATH constexpr int first_of_degree(int degree) { return degree * (degree + 1) / 2; }
MATH constexpr int degree_of(int index) {
  return (index > 0) + (index > 2) + (index > 5) + (index > 9);
}
MATH constexpr int index_of_product(int a, int b) { return a + b + degree_of(a) * degree_of(b); }

// `light_behind` is the colour of everything not yet blended, and loses this splat's share here.
template <class Real>
MATH void add_curvature(const Coverage<Real>& c, const Real* color, const Real* weights,
                        Real* light_behind, Real* sums) {
  const Real odds = quotient(c.alpha, 1.f - c.alpha);
  // A pixel that the splat misses may have any s and t, and their powers must not overflow.
  const Real s = keep_if(responds(c), c.s), t = keep_if(responds(c), c.t);
  Real monomials[SHAPE_SUMS] = {1.f};
  UNROLL
  for (int i = 1; i < SHAPE_SUMS; ++i) {
    const int degree = degree_of(i);
    const bool is_pure_t = i + 1 == first_of_degree(degree + 1);
    monomials[i] = is_pure_t ? monomials[i - degree - 1] * t : monomials[i - degree] * s;
  }
  Real shape = 0.f;
  UNROLL
  for (int channel = 0; channel < 3; ++channel) {
    const Real own_light = c.weight * color[channel];
    light_behind[channel] = light_behind[channel] - own_light;
    const Real by_log_alpha =
        keep_if(responds(c), multiply_add(-light_behind[channel], odds, own_light));
    const Real weighted = weights[channel] * by_log_alpha, mixed = weighted * c.weight;
    shape = multiply_add(weighted, by_log_alpha, shape);
    Real* to = sums + MIXED_SUMS + channel * SHAPE_TERMS;
    UNROLL
    for (int k = 0; k < SHAPE_TERMS; ++k) to[k] = multiply_add(mixed, monomials[k], to[k]);
    sums[COLOR_SUMS + channel] =
        multiply_add(weights[channel], c.weight * c.weight, sums[COLOR_SUMS + channel]);
  }
  UNROLL
  for (int i = 0; i < SHAPE_SUMS; ++i) sums[i] = multiply_add(shape, monomials[i], sums[i]);
}

template <class Real>
MATH MaskOf<Real> was_blended(const Real* sums) {
  return sums[COLOR_SUMS] + sums[COLOR_SUMS + 1] + sums[COLOR_SUMS + 2] > 0.f;
}

// Drops the sums of channels that are clamped at zero. The diagonal of harmonic k of channel c is
// then sums[COLOR_SUMS + c] * basis[k]^2.
template <class Real>
MATH void unclamped_only(const Real* color, MaskOf<Real> blended, Real* sums) {
  UNROLL
  for (int c = 0; c < 3; ++c) {
    const auto kept = blended & (color[c] > 0.f);
    sums[COLOR_SUMS + c] = keep_if(kept, sums[COLOR_SUMS + c]);
    Real* mixed = sums + MIXED_SUMS + c * SHAPE_TERMS;
    UNROLL
    for (int k = 0; k < SHAPE_TERMS; ++k) mixed[k] = keep_if(kept, mixed[k]);
  }
}

// Writes the gradient of each shape term's coefficient to the stored geometry.
template <class Real>
MATH void shape_gradients(const ProjectArguments& args, const CameraState& camera,
                          const GaussianRow<Real>& row, const Splat<Real>& splat,
                          GaussianRow<Real>* terms) {
  const Gaussian<Real> gaussian = activate(row, args.activated);
  const LocalFootprint<Real> footprint = relative_to(footprint_of(splat), 0.f, 0.f);
  UNROLL_ON_GPU
  for (int k = 0; k < SHAPE_TERMS; ++k) {
    Real d[MOMENT_COUNT];
    UNROLL
    for (int i = 0; i < MOMENT_COUNT; ++i) d[i] = float(i == k);
    moments_to_gradients(footprint, splat.opacity, d);
    const Splat<Real> d_splat = {d[0], d[1], d[2], d[3], d[4], d[5], 0.f, 0.f};
    project_gaussian_backward<Real>(args, camera, gaussian, d_splat, terms[k], false, nullptr);
  }
}

// `color_by_mean` is the gradient of each channel to the mean.
template <class Real>
MATH GaussianRow<Real> geometry_curvature(const ProjectArguments& args, const CameraState& camera,
                                          const GaussianRow<Real>& row, const Splat<Real>& splat,
                                          const Vector3<Real>* color_by_mean, const Real* sums,
                                          MaskOf<Real> blended) {
  GaussianRow<Real> terms[SHAPE_TERMS];
  shape_gradients(args, camera, row, splat, terms);

  // Rounding can take a sum of squares below zero.
  const auto sound = [&](Real value) {
    return keep_if(blended & is_finite(value), maximum(value, 0.f));
  };
  const auto squared = [&](auto entry) {
    Real total = 0.f;
    UNROLL
    for (int a = 0; a < SHAPE_TERMS; ++a) {
      Real inner = 0.5f * sums[index_of_product(a, a)] * entry(terms[a]);
      UNROLL
      for (int b = 0; b < a; ++b)
        inner = multiply_add(sums[index_of_product(a, b)], entry(terms[b]), inner);
      total = multiply_add(inner, entry(terms[a]), total);
    }
    return 2.f * total;
  };

  Vector3<Real> through_color = {0.f, 0.f, 0.f};
  UNROLL
  for (int c = 0; c < 3; ++c) {
    Vector3<Real> mixed = {0.f, 0.f, 0.f};
    UNROLL
    for (int k = 0; k < SHAPE_TERMS; ++k)
      mixed = mixed + vector_at<Real>(terms[k].mean) * sums[MIXED_SUMS + c * SHAPE_TERMS + k];
    through_color =
        through_color + color_by_mean[c] * (mixed * 2.f + color_by_mean[c] * sums[COLOR_SUMS + c]);
  }
  GaussianRow<Real> d;
  put_vector(d.mean, through_color);
  UNROLL_ON_GPU
  for (int i = 0; i < 4; ++i) {
    d.quaternion[i] = sound(squared([&](const GaussianRow<Real>& g) { return g.quaternion[i]; }));
    if (i == 3) break;
    d.mean[i] = sound(d.mean[i] + squared([&](const GaussianRow<Real>& g) { return g.mean[i]; }));
    d.scale[i] = sound(squared([&](const GaussianRow<Real>& g) { return g.scale[i]; }));
  }
  d.opacity = sound(sums[W] * terms[W].opacity * terms[W].opacity);
  return d;
}

// Writes the three gradients that `geometry_curvature` takes.
template <int DEGREE, class Real>
MATH void color_gradients_by_mean(const Harmonics<DEGREE, Real>& harmonics, const Real* rest,
                                  Vector3<Real>* gradients) {
  UNROLL_ON_GPU
  for (int c = 0; c < 3; ++c) {
    gradients[c] = harmonics.mean_gradient(rest, {float(c == 0), float(c == 1), float(c == 2)});
  }
}
