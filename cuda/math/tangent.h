// J v: how a splat, and then a pixel, changes as the stored values move along a direction.
#pragma once

#include "arguments/jacobian.h"
#include "math/blend.h"
#include "math/dual.h"
#include "math/harmonics.h"

// A tangent begins with the coefficients of 1, s, t, ss, st and tt, in the order of Moment.
constexpr int SHAPE_TERMS = W_TT + 1;

template <class Real>
MATH GaussianRow<Dual<Real>> moving(const GaussianRow<Real>& row, const GaussianRow<Real>& by) {
  GaussianRow<Dual<Real>> dual;
  UNROLL
  for (int i = 0; i < 4; ++i) dual.quaternion[i] = {row.quaternion[i], by.quaternion[i]};
  UNROLL
  for (int i = 0; i < 3; ++i) {
    dual.mean[i] = {row.mean[i], by.mean[i]}, dual.scale[i] = {row.scale[i], by.scale[i]};
  }
  dual.opacity = {row.opacity, by.opacity};
  return dual;
}

// Writes SHAPE_TERMS coefficients. The last step is the transpose of `moments_to_gradients`.
template <class Real>
MATH void shape_tangent(const ProjectArguments& args, const CameraState& camera,
                        const GaussianRow<Dual<Real>>& row, const Splat<Real>& splat, Real* terms) {
  Splat<Dual<Real>> d;
  project_gaussian(args, camera, activate(row, args.activated), d);
  const Footprint<Real> f = footprint_of(splat);
  const Real x_per_s = reciprocal(f.s_per_x), y_per_t = reciprocal(f.t_per_y);
  const Real shear = f.s_per_y * y_per_t;
  const Real xx = -0.5f * d.conic_xx.slope * x_per_s * x_per_s;
  const Real xy = -d.conic_xy.slope * x_per_s * y_per_t;
  const Real yy = -0.5f * d.conic_yy.slope * y_per_t * y_per_t;
  terms[W] = quotient(d.opacity.slope, splat.opacity);
  terms[W_S] = 2.f * LN_2 * (f.s_per_x * d.x.slope + f.s_per_y * d.y.slope);
  terms[W_T] = 2.f * LN_2 * f.t_per_y * d.y.slope;
  terms[W_SS] = xx;
  terms[W_ST] = xy - 2.f * shear * xx;
  terms[W_TT] = yy - shear * (xy - shear * xx);
}

// The change of the colour before it is clamped. It moves with the mean too, by the view direction.
template <int DEGREE, class Real>
MATH Vector3<Real> color_tangent(const CameraState& camera, const Dual<Real>* mean,
                                 const Real* rest, const Real* d_sh0, const Real* d_rest) {
  const Harmonics<DEGREE, Dual<Real>> harmonics(camera, vector_at<Dual<Real>>(mean));
  Vector3<Real> sum = vector_at<Real>(d_sh0) * SH_0;
  UNROLL
  for (int k = 0; k < harmonics.COUNT; ++k) {
    sum = sum + vector_at<Real>(d_rest + 3 * k) * harmonics.basis[k].value +
          vector_at<Real>(rest + 3 * k) * harmonics.basis[k].slope;
  }
  return sum;
}

// Zeroes what the backward pass zeroes: clamped channels, and rows that are not finite.
template <class Real>
MATH void finish_tangent(const Real* color, MaskOf<Real> visible, Real* tangent) {
  Real total = 0.f;
  UNROLL
  for (int c = 0; c < 3; ++c)
    tangent[SHAPE_TERMS + c] = keep_if(color[c] > 0.f, tangent[SHAPE_TERMS + c]);
  UNROLL
  for (int i = 0; i < TANGENT_FLOATS; ++i) total = total + tangent[i];
  UNROLL
  for (int i = 0; i < TANGENT_FLOATS; ++i)
    tangent[i] = keep_if(visible & is_finite(total), tangent[i]);
}

// Where alpha follows the splat's shape: it is blended, and below the cap.
template <class Real>
MATH MaskOf<Real> responds(const Coverage<Real>& c) {
  return (c.weight > 0.f) & (c.alpha < MAX_ALPHA);
}

// Adds one splat to a pixel's three `sums`. `brightening` is the change of log(transmittance).
template <class Real>
MATH void add_tangent(const Coverage<Real>& c, const Real* color, const Real* tangent,
                      Real& brightening, Real* sums) {
  const Real along_s =
      multiply_add(tangent[W_ST], c.t, multiply_add(tangent[W_SS], c.s, tangent[W_S]));
  const Real along_t = multiply_add(tangent[W_TT], c.t, tangent[W_T]);
  const Real d_log_alpha =
      keep_if(responds(c), multiply_add(along_s, c.s, multiply_add(along_t, c.t, tangent[W])));
  const Real d_log_weight = d_log_alpha + brightening;
  UNROLL
  for (int i = 0; i < 3; ++i) {
    const Real change = multiply_add(color[i], d_log_weight, tangent[SHAPE_TERMS + i]);
    sums[i] = multiply_add(c.weight, change, sums[i]);
  }
  brightening = multiply_add(-d_log_alpha, quotient(c.alpha, 1.f - c.alpha), brightening);
}

// Writes one value of J v, given its sum over splats and the change of the final transmittance.
MATH void write_tangent(const BlendTangentArguments& args, long long pixel, int channel, float sum,
                        float d_transmittance) {
  if (args.forward.background) sum += d_transmittance * args.forward.background[channel];
  const long long at = 3 * pixel + channel;
  args.image_tangents[at] = args.weights ? args.weights[at] * sum : sum;
}
