// The whole backward pass of one Gaussian, shared by the kernel that stores gradients and the
// kernel that applies them at once.
#pragma once

#include "math/harmonics.h"
#include "math/projection.h"

// The gradient to higher harmonic k of channel c is basis[k] * color[c], so it stays factored.
template <int DEGREE, class Real, class Camera = CameraState>
struct RowGradient {
  static constexpr int REST_COUNT = Harmonics<DEGREE, Real>::COUNT;
  GaussianRow<Real> geometry;
  Real color[3];
  Real basis[REST_COUNT + 1];
  Real camera[CameraTraits<Camera>::GRADIENTS];
  MaskOf<Real> sound;  // whether it was visible and its gradient finite
};

// Whether blending gave a splat any gradient. NaN counts, so that it is noticed.
template <class Real>
MATH MaskOf<Real> has_gradient(const Splat<Real>& d, const Real* d_color) {
  return absolute(d.x) + absolute(d.y) + absolute(d.conic_xx) + absolute(d.conic_xy) +
             absolute(d.conic_yy) + absolute(d.opacity) + absolute(d.depth) + absolute(d_color[0]) +
             absolute(d_color[1]) + absolute(d_color[2]) !=
         0.f;
}

// Gradients are zero where `visible` is not set, and where they would not be finite, so that one
// bad row harms neither the camera nor the optimiser's moments.
template <int DEGREE, class Real, class Camera>
MATH void row_backward(const ProjectArguments& args, const Camera& camera,
                       const GaussianRow<Real>& row, const Real* sh_rest, const Real* color,
                       const Splat<Real>& d_splat, const Real* d_color, MaskOf<Real> visible,
                       bool wants_camera, RowGradient<DEGREE, Real, Camera>& out) {
  const Gaussian<Real> gaussian = activate(row, args.activated);
  GaussianRow<Real>& d = out.geometry;
  project_gaussian_backward(args, camera, gaussian, d_splat, d, wants_camera, out.camera);

  UNROLL
  for (int c = 0; c < 3; ++c) out.color[c] = keep_if(color[c] > 0.f, d_color[c]);
  const Harmonics<DEGREE, Real> harmonics(camera, gaussian.mean);
  const Vector3<Real> d_direction = harmonics.mean_gradient(sh_rest, vector_at<Real>(out.color));
  put_vector(d.mean, vector_at<Real>(d.mean) + d_direction);
  put_vector(out.camera + POSITION_GRADIENTS, d_direction * -1.f);

  Real total = d.opacity + d.quaternion[3];
  UNROLL
  for (int i = 0; i < 3; ++i) total = total + d.mean[i] + d.scale[i] + d.quaternion[i] + d_color[i];
  const MaskOf<Real> sound = out.sound = visible & is_finite(total);
  d.opacity = keep_if(sound, d.opacity);
  d.quaternion[3] = keep_if(sound, d.quaternion[3]);
  UNROLL
  for (int i = 0; i < 3; ++i) {
    d.mean[i] = keep_if(sound, d.mean[i]);
    d.scale[i] = keep_if(sound, d.scale[i]);
    d.quaternion[i] = keep_if(sound, d.quaternion[i]);
    out.color[i] = keep_if(sound, out.color[i]);
  }
  UNROLL
  for (int k = 0; k < harmonics.COUNT; ++k) out.basis[k] = keep_if(sound, harmonics.basis[k]);
  UNROLL
  for (int i = 0; i < CameraTraits<Camera>::GRADIENTS; ++i) {
    out.camera[i] = wants_camera ? keep_if(sound, out.camera[i]) : Real(0.f);
  }
}
