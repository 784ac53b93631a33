// One Spacetime Gaussian (Li et al., 2024) at one time, to a splat and back. `Rows` loads and
// stores the row of a thread, or those of a batch of lanes.
#pragma once

#include "arguments/spacetime.h"
#include "math/row_gradient.h"

// Where a Gaussian stands in its life.
template <class Real>
struct Age {
  Real since;         // the time since its centre
  Real pace;          // 1 / duration
  Real peak_opacity;  // at its centre
  Real opacity;

  template <class Rows>
  MATH Age(const ProjectClipArguments& args, const Rows& rows) {
    Real centre, log_duration, logit;
    rows.template load<1>(args.clip.times, &centre);
    rows.template load<1>(args.clip.log_durations, &log_duration);
    rows.template load<1>(args.project.gaussians.opacities, &logit);
    since = *args.time - centre, pace = exponential(-log_duration);
    peak_opacity = sigmoid(logit);
    opacity = peak_opacity * exponential(-(since * pace) * (since * pace));
  }
};

// The activated Gaussian at that age, and the derivatives of its pose by time.
template <class Real>
struct Instant {
  GaussianRow<Real> row;
  Vector3<Real> velocity;
  Real spin[4];

  template <class Rows>
  MATH Instant(const ProjectClipArguments& args, const Rows& rows, const Age<Real>& age) {
    const GaussianColumns& still = args.project.gaussians;
    Real motion[9];
    rows.template load<3>(still.means, row.mean);
    rows.template load<3>(still.scales, row.scale);
    rows.template load<4>(still.quaternions, row.quaternion);
    rows.template load<9>(args.clip.motions, motion);
    rows.template load<4>(args.clip.spins, spin);
    const Real t = age.since;
    const Vector3<Real> b1 = vector_at<Real>(motion), b2 = vector_at<Real>(motion + 3);
    const Vector3<Real> b3 = vector_at<Real>(motion + 6);
    put_vector(row.mean, vector_at<Real>(row.mean) + (b1 + (b2 + b3 * t) * t) * t);
    velocity = b1 + (b2 * 2.f + b3 * (3.f * t)) * t;
    UNROLL
    for (int i = 0; i < 3; ++i) row.scale[i] = exponential(row.scale[i]);
    UNROLL
    for (int i = 0; i < 4; ++i) row.quaternion[i] = row.quaternion[i] + spin[i] * t;
    row.opacity = age.opacity;
  }
};

// Fills `splat` and `color` where it returns true. Rows that are not alive cost three loads.
template <class Real, class Rows>
MATH MaskOf<Real> project_spacetime(const ProjectClipArguments& args, const Rows& rows,
                                    Splat<Real>& splat, Real* color) {
  const Age<Real> age(args, rows);
  const MaskOf<Real> alive = age.opacity >= MIN_ALPHA;
  if (!any_lane(alive)) return alive;
  const Gaussian<Real> gaussian = activate(Instant<Real>(args, rows, age).row, true);
  const MaskOf<Real> visible =
      project_gaussian(args.project, *args.project.camera, gaussian, splat);
  if (!any_lane(visible)) return visible;
  rows.template load<3>(args.project.gaussians.sh0, color);
  const MaskOf<Real> sound = is_finite(color[0] + color[1] + color[2]);
  UNROLL
  for (int c = 0; c < 3; ++c) color[c] = maximum(color[c] * SH_0 + 0.5f, 0.f);
  return visible & sound;
}

// Stores the gradients of the rows that are `visible`, and leaves the camera's in `gradient`.
template <class Real, class Rows>
MATH void project_spacetime_backward(const ProjectClipBackwardArguments& args, const Rows& rows,
                                     MaskOf<Real> visible, const Splat<Real>& d_splat,
                                     const Real* color, const Real* d_color,
                                     RowGradient<0, Real>& gradient) {
  const ProjectArguments& project = args.forward.project;
  const Age<Real> age(args.forward, rows);
  const Instant<Real> now(args.forward, rows, age);
  row_backward<0, Real>(project, *project.camera, now.row, nullptr, color, d_splat, d_color,
                        visible, args.camera_gradients != nullptr, gradient);
  GaussianRow<Real>& d = gradient.geometry;
  const Real t = age.since, lived = t * age.pace, d_log_opacity = d.opacity * age.opacity;
  const Vector3<Real> d_mean = vector_at<Real>(d.mean);
  Real d_since = dot(d_mean, now.velocity) - 2.f * d_log_opacity * lived * age.pace;
  Real d_motion[9], d_spin[4], d_sh0[3];
  put_vector(d_motion, d_mean * t);
  put_vector(d_motion + 3, d_mean * (t * t));
  put_vector(d_motion + 6, d_mean * (t * t * t));
  UNROLL
  for (int i = 0; i < 4; ++i) {
    d_spin[i] = d.quaternion[i] * t;
    d_since = d_since + d.quaternion[i] * now.spin[i];
  }
  UNROLL
  for (int i = 0; i < 3; ++i) {
    d.scale[i] = d.scale[i] * now.row.scale[i];
    d_sh0[i] = gradient.color[i] * SH_0;
  }
  const Real d_logit = d_log_opacity * (1.f - age.peak_opacity);
  const Real d_centre = -d_since, d_log_duration = 2.f * d_log_opacity * lived * lived;

  rows.template store<3>(visible, d.mean, args.gradients.means);
  rows.template store<3>(visible, d.scale, args.gradients.scales);
  rows.template store<4>(visible, d.quaternion, args.gradients.quaternions);
  rows.template store<1>(visible, &d_logit, args.gradients.opacities);
  rows.template store<3>(visible, d_sh0, args.gradients.sh0);
  rows.template store<1>(visible, &d_centre, args.clip_gradients.times);
  rows.template store<1>(visible, &d_log_duration, args.clip_gradients.log_durations);
  rows.template store<9>(visible, d_motion, args.clip_gradients.motions);
  rows.template store<4>(visible, d_spin, args.clip_gradients.spins);
}
