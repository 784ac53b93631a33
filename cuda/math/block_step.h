// One Gaussian's step of Levenberg-Marquardt on one view: (H + D) step = -gradient.
//
// H is the Gaussian's own block of J^T W J, as a running mean over views. The damping D is Adam's
// denominator, sqrt(second moment) / rate. So where H is small or not yet measured the step is that
// of Adam without momentum, and H only ever shortens it in D's norm.
#pragma once

#include "arguments/block_step.h"
#include "math/curvature.h"
#include "math/update.h"

// No value moves by more than this many times its rate.
constexpr float TRUST_RADIUS = 10.f;
// How much of the basis's mean is taken out. With all of it, one view alone would teach nothing.
constexpr float CENTERING = 0.9f;

MATH constexpr int in_triangle(int row, int column) { return row * (row + 1) / 2 + column; }

// The i-th of GEOMETRY_FLOATS.
template <class Row>
MATH auto& entry_of(Row& row, int i) {
  return i < 3    ? row.mean[i]
         : i < 6  ? row.scale[i - 3]
         : i < 10 ? row.quaternion[i - 6]
                  : row.opacity;
}

// Calls `add(index, value)` for one view's part of a block. It leaves out that a mean turns the
// view direction, which matters only to a Gaussian that nearly touches the camera.
template <class Real, class Add>
MATH void measure_block(const ProjectArguments& args, const CameraState& camera,
                        const GaussianRow<Real>& row, const Splat<Real>& splat, const Real* sums,
                        Add add) {
  GaussianRow<Real> terms[SHAPE_TERMS];
  shape_gradients(args, camera, row, splat, terms);
  UNROLL
  for (int i = 0; i < GEOMETRY_FLOATS; ++i) {
    Real weighted[SHAPE_TERMS];
    UNROLL
    for (int a = 0; a < SHAPE_TERMS; ++a) {
      weighted[a] = 0.f;
      UNROLL
      for (int b = 0; b < SHAPE_TERMS; ++b)
        weighted[a] = weighted[a] + sums[index_of_product(a, b)] * entry_of(terms[b], i);
    }
    UNROLL
    for (int j = 0; j <= i; ++j) {
      Real total = 0.f;
      UNROLL
      for (int a = 0; a < SHAPE_TERMS; ++a) total = total + weighted[a] * entry_of(terms[a], j);
      add(in_triangle(i, j), total);
    }
  }
  UNROLL
  for (int c = 0; c < 3; ++c) add(BLOCK_COLOR + c, sums[COLOR_SUMS + c] * (SH_0 * SH_0));
}

// Takes the gradient into the second moment, and returns the damping.
template <class Real>
MATH Real damping_of(const StepState& step, Real inverse_rate, Real gradient, Real& second) {
  second = step.adam.beta2 * second + (1.f - step.adam.beta2) * gradient * gradient;
  return (square_root(second) + step.adam.epsilon) * inverse_rate;
}

// Turns the gradient `x` into the step, by an L D L^T factorisation that overwrites `block`.
template <class Real>
MATH void solve_geometry(const StepState& step, Real* block, GaussianRow<Real>& second,
                         GaussianRow<Real>& x) {
  const Real mean_rate = step.rates[0] * exponential(block[BLOCK_REACH]);
  const auto rate = [&](int i) {
    return i < 3 ? mean_rate : Real(step.rates[i < 6 ? 1 : i < 10 ? 2 : 3]);
  };
  Real inverse_pivots[GEOMETRY_FLOATS];
  UNROLL
  for (int i = 0; i < GEOMETRY_FLOATS; ++i) {
    const Real damping = damping_of(step, reciprocal(rate(i)), entry_of(x, i), entry_of(second, i));
    Real scaled[GEOMETRY_FLOATS], pivot = step.curvature_weight * block[in_triangle(i, i)];
    UNROLL
    for (int j = 0; j < i; ++j) {
      scaled[j] = step.curvature_weight * block[in_triangle(i, j)];
      UNROLL
      for (int k = 0; k < j; ++k) scaled[j] = scaled[j] - scaled[k] * block[in_triangle(j, k)];
      const Real factor = block[in_triangle(i, j)] = scaled[j] * inverse_pivots[j];
      pivot = pivot - factor * scaled[j];
      entry_of(x, i) = entry_of(x, i) - factor * entry_of(x, j);
    }
    // Only rounding could take a pivot below the damping.
    inverse_pivots[i] = reciprocal(maximum(pivot, 0.f) + damping);
  }
  UNROLL
  for (int i = GEOMETRY_FLOATS - 1; i >= 0; --i) {
    entry_of(x, i) = entry_of(x, i) * inverse_pivots[i];
    UNROLL
    for (int j = i + 1; j < GEOMETRY_FLOATS; ++j)
      entry_of(x, i) = entry_of(x, i) - block[in_triangle(j, i)] * entry_of(x, j);
  }
  UNROLL
  for (int i = 0; i < GEOMETRY_FLOATS; ++i) {
    const Real most = TRUST_RADIUS * rate(i);
    entry_of(x, i) = keep_if(is_finite(entry_of(x, i)), clamped(-entry_of(x, i), -most, most));
  }
}

// The step of the harmonics, which is `color[c] * basis[k]` for the higher ones. Both come as the
// factors of the gradient.
//
// A Gaussian is seen from a narrow cone, in which every harmonic is nearly a constant, and so
// fights the base colour. Eliminating the base colour from their block leaves the basis less its
// mean over the views. So the higher harmonics step along that, and the base colour makes up for
// their mean. The narrower the cone, the less they learn, which also keeps them from overfitting.
template <int COUNT, class Real>
MATH void solve_colors(const StepState& step, const Real* curvature, Real* second, Real* means,
                       Real* color, Real* basis, Real* base_step) {
  Real fresh = 0.f, seconds = 0.f, damped = 0.f;
  UNROLL
  for (int c = 0; c < 3; ++c) {
    const Real gradient = SH_0 * color[c];
    const Real damping = damping_of(step, Real(1.f), gradient, second[c]);
    const Real total = damping + step.rates[4] * step.curvature_weight * curvature[c];
    const Real most = TRUST_RADIUS * step.rates[4];
    base_step[c] = clamped(quotient(-step.rates[4] * gradient, total), -most, most);
    fresh = fresh + (1.f - step.adam.beta2) * gradient * gradient, seconds = seconds + second[c];
    damped = damped + total;
  }
  if constexpr (COUNT > 0) {
    // A view counts in the means as its gradient does in the second moments.
    const Real share = quotient(fresh, maximum(seconds, 1e-36f));
    Real along_means = 0.f;
    UNROLL
    for (int k = 0; k < COUNT; ++k) {
      means[k] = means[k] + share * (basis[k] - means[k]);
      basis[k] = basis[k] - CENTERING * means[k];
      along_means = along_means + basis[k] * means[k];
    }
    // All harmonics have the same mean square over the sphere, so the base colour's damping serves.
    const Real length = quotient(3.f * step.rates[5], damped);
    UNROLL
    for (int c = 0; c < 3; ++c) {
      color[c] = -length * color[c];
      base_step[c] = base_step[c] - color[c] * along_means * (CENTERING / SH_0);
    }
  }
}
