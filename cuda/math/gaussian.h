// One Gaussian's shape: stored values to a rotation, scales and an opacity, and back.
#pragma once

#include "math/vector.h"

// The stored geometry of a Gaussian, or a gradient to it.
template <class Real>
struct GaussianRow {
  Real mean[3];
  Real scale[3];
  Real quaternion[4];
  Real opacity;
};

template <class Real>
struct Gaussian {
  Vector3<Real> mean, scale;
  Real w, x, y, z;  // unit quaternion
  Real inverse_length;
  Matrix3<Real> rotation;
  Real opacity;
};

template <class Real>
MATH Gaussian<Real> activate(const GaussianRow<Real>& row, bool already_activated) {
  Gaussian<Real> g;
  g.mean = vector_at<Real>(row.mean);
  g.scale = vector_at<Real>(row.scale);
  g.opacity = row.opacity;
  if (!already_activated) {
    g.scale = {exponential(g.scale.x), exponential(g.scale.y), exponential(g.scale.z)};
    g.opacity = sigmoid(g.opacity);
  }
  const Real* q = row.quaternion;
  const Real length = square_root(q[0] * q[0] + q[1] * q[1] + q[2] * q[2] + q[3] * q[3]);
  g.inverse_length = reciprocal(maximum(length, 1e-12f));
  const Real w = q[0] * g.inverse_length, x = q[1] * g.inverse_length;
  const Real y = q[2] * g.inverse_length, z = q[3] * g.inverse_length;
  g.w = w, g.x = x, g.y = y, g.z = z;
  g.rotation = {{{1.f - 2.f * (y * y + z * z), 2.f * (x * y - w * z), 2.f * (x * z + w * y)},
                 {2.f * (x * y + w * z), 1.f - 2.f * (x * x + z * z), 2.f * (y * z - w * x)},
                 {2.f * (x * z - w * y), 2.f * (y * z + w * x), 1.f - 2.f * (x * x + y * y)}}};
  return g;
}

// Writes the gradient of the stored quaternion, given that of the rotation matrix.
template <class Real>
MATH void quaternion_backward(const Gaussian<Real>& g, const Matrix3<Real>& d_rotation,
                              Real* d_quaternion) {
  const Vector3<Real>*d = d_rotation.rows, axis = {g.x, g.y, g.z};
  const Vector3<Real> skew = {d[2].y - d[1].z, d[0].z - d[2].x, d[1].x - d[0].y};
  const Real trace = d[0].x + d[1].y + d[2].z;
  const Real d_w = dot(axis, skew);
  const Vector3<Real> d_axis = skew * g.w + d_rotation.times(axis) +
                               d_rotation.transposed_times(axis) - axis * (2.f * trace);
  const Real along = g.w * d_w + dot(axis, d_axis), factor = 2.f * g.inverse_length;
  d_quaternion[0] = (d_w - g.w * along) * factor;
  put_vector(d_quaternion + 1, (d_axis - axis * along) * factor);
}
