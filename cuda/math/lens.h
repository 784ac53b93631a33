// Camera models: where a point in camera space lands on screen, and the Jacobian there.
#pragma once

#include "arguments/projection.h"
#include "math/vector.h"

// How far outside the image, as a share of its size, a pinhole's Jacobian still follows the point.
constexpr float JACOBIAN_MARGIN = 0.15f;

// A pixel position with its two Jacobian rows, or a gradient to them.
template <class Real>
struct LensImage {
  Real x, y;
  Vector3<Real> row_x, row_y;
};

template <class Real>
struct PinholeTerms {
  Real inverse_z, u, v, clamped_u, clamped_v;

  MATH PinholeTerms(const CameraState& camera, int width, int height, Vector3<Real> p) {
    inverse_z = reciprocal(p.z);
    u = p.x * inverse_z, v = p.y * inverse_z;
    clamped_u = within_margin(u, camera.focal[0], camera.principal[0], width);
    clamped_v = within_margin(v, camera.focal[1], camera.principal[1], height);
  }

  static MATH Real within_margin(Real slope, float focal, float principal, int size) {
    const Real per_pixel = reciprocal(Real(focal));
    return clamped(slope, -(principal + JACOBIAN_MARGIN * size) * per_pixel,
                   ((1.f + JACOBIAN_MARGIN) * size - principal) * per_pixel);
  }
};

// The equidistant fisheye maps (x, y) to (x, y) * s, with s = angle / r. Here ds/dx = x * first
// and d(first)/dx = x * second, and the same in y.
template <class Real>
struct FisheyeTerms {
  Real s, first, second, inverse_distance2;

  MATH explicit FisheyeTerms(Vector3<Real> p) {
    const Real r2 = p.x * p.x + p.y * p.y, r = square_root(r2);
    inverse_distance2 = reciprocal(r2 + p.z * p.z);
    s = quotient(polar_angle(r, p.z), r);
    first = quotient(p.z * inverse_distance2 - s, r2);
    second = quotient(-2.f * p.z * inverse_distance2 * inverse_distance2 - 3.f * first, r2);

    // Those differences cancel near the axis, where their series in t = tan^2(angle) is exact.
    const Real inverse_z = reciprocal(p.z), inverse_z2 = inverse_z * inverse_z, t = r2 * inverse_z2;
    Real series[3] = {0.f, 0.f, 0.f};
    UNROLL
    for (int k = 7; k >= 0; --k) {
      series[0] = 1.f / (2 * k + 1) - t * series[0];
      series[1] = 2.f * (k + 1) / (2 * k + 3) - t * series[1];
      series[2] = 4.f * (k + 1) * (k + 2) / (2 * k + 5) - t * series[2];
    }
    const auto near_axis = t < 0.1f;
    s = select(near_axis, series[0] * inverse_z, s);
    first = select(near_axis, -series[1] * inverse_z * inverse_z2, first);
    second = select(near_axis, series[2] * inverse_z * inverse_z2 * inverse_z2, second);
  }
};

template <class Real>
MATH LensImage<Real> through_lens(const ProjectArguments& args, const CameraState& camera,
                                  Vector3<Real> p) {
  LensImage<Real> unit;  // for focal length 1 and a principal point at the origin
  if (args.lens == LENS_PINHOLE) {
    const PinholeTerms<Real> t(camera, args.width, args.height, p);
    unit = {t.u,
            t.v,
            {t.inverse_z, 0.f, -t.clamped_u * t.inverse_z},
            {0.f, t.inverse_z, -t.clamped_v * t.inverse_z}};
  } else if (args.lens == LENS_ORTHOGRAPHIC) {
    unit = {p.x, p.y, {1.f, 0.f, 0.f}, {0.f, 1.f, 0.f}};
  } else {
    const FisheyeTerms<Real> t(p);
    const Real mixed = p.x * p.y * t.first;
    unit = {p.x * t.s,
            p.y * t.s,
            {t.s + p.x * p.x * t.first, mixed, -p.x * t.inverse_distance2},
            {mixed, t.s + p.y * p.y * t.first, -p.y * t.inverse_distance2}};
  }
  const Real fx = camera.focal[0], fy = camera.focal[1];
  return {unit.x * fx + camera.principal[0], unit.y * fy + camera.principal[1], unit.row_x * fx,
          unit.row_y * fy};
}

// The gradient to the point, given that to its image.
template <class Real>
MATH Vector3<Real> lens_backward(const ProjectArguments& args, const CameraState& camera,
                                 Vector3<Real> p, const LensImage<Real>& d_image) {
  const Real fx = camera.focal[0], fy = camera.focal[1];
  const Real du = d_image.x * fx, dv = d_image.y * fy;
  const Vector3<Real> a = d_image.row_x * fx, b = d_image.row_y * fy;
  if (args.lens == LENS_ORTHOGRAPHIC) return {du, dv, 0.f};
  if (args.lens == LENS_PINHOLE) {
    const PinholeTerms<Real> t(camera, args.width, args.height, p);
    const Real d_u = du - keep_if(t.u == t.clamped_u, a.z * t.inverse_z);
    const Real d_v = dv - keep_if(t.v == t.clamped_v, b.z * t.inverse_z);
    const Real d_inverse_z = a.x + b.y - a.z * t.clamped_u - b.z * t.clamped_v;
    const Real d_z = -(d_u * t.u + d_v * t.v + d_inverse_z * t.inverse_z);
    return Vector3<Real>{d_u, d_v, d_z} * t.inverse_z;
  }
  const FisheyeTerms<Real> t(p);
  const Real mixed = a.y + b.x, inverse_distance4 = t.inverse_distance2 * t.inverse_distance2;
  const Real d_s = du * p.x + dv * p.y + a.x + b.y;
  const Real d_first = a.x * p.x * p.x + mixed * p.x * p.y + b.y * p.y * p.y;
  const Real d_distance = 2.f * inverse_distance4 * (a.z * p.x + b.z * p.y);
  const Real radial = d_s * t.first + d_first * t.second + d_distance;
  return {
      du * t.s + (2.f * a.x * p.x + mixed * p.y) * t.first - a.z * t.inverse_distance2 +
          p.x * radial,
      dv * t.s + (2.f * b.y * p.y + mixed * p.x) * t.first - b.z * t.inverse_distance2 +
          p.y * radial,
      -d_s * t.inverse_distance2 + 2.f * d_first * inverse_distance4 + p.z * d_distance,
  };
}

// The gradients to the focal lengths and the principal point.
template <class Real>
MATH void intrinsics_backward(const ProjectArguments& args, const CameraState& camera,
                              Vector3<Real> p, const LensImage<Real>& image, LensImage<Real> d,
                              Real* d_focal, Real* d_principal) {
  d_principal[0] = d.x, d_principal[1] = d.y;
  if (args.lens == LENS_PINHOLE) {
    // Beyond the margin, a row's z is the margin's distance from the principal point, over depth.
    const PinholeTerms<Real> t(camera, args.width, args.height, p);
    const Real within_x = keep_if(t.u == t.clamped_u, d.row_x.z);
    const Real within_y = keep_if(t.v == t.clamped_v, d.row_y.z);
    d_principal[0] = d.x + (d.row_x.z - within_x) * t.inverse_z;
    d_principal[1] = d.y + (d.row_y.z - within_y) * t.inverse_z;
    d.row_x.z = within_x, d.row_y.z = within_y;
  }
  d_focal[0] =
      quotient(d.x * (image.x - camera.principal[0]) + dot(d.row_x, image.row_x), camera.focal[0]);
  d_focal[1] =
      quotient(d.y * (image.y - camera.principal[1]) + dot(d.row_y, image.row_y), camera.focal[1]);
}
