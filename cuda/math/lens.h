// Plain cameras, pinhole and orthographic: where a point in camera space lands on screen, and the
// Jacobian there. optics.h has the same for all others.
#pragma once

#include "arguments/projection.h"
#include "math/gaussian.h"

// How far outside the image, as a share of its size, a pinhole's Jacobian still follows the point.
constexpr float JACOBIAN_MARGIN = 0.15f;

template <class Camera>
struct CameraTraits {
  static constexpr int GRADIENTS = CAMERA_GRADIENTS;
  static MATH const CameraState& of(const ProjectArguments& args) { return *args.camera; }
};

// A pixel position with its two Jacobian rows and its depth, or a gradient to them.
template <class Real>
struct LensImage {
  Real x, y;
  Vector3<Real> row_x, row_y;
  Real depth;
};

template <class Real>
struct PinholeTerms {
  Real inverse_z, u, v, clamped_u, clamped_v;

  template <class Number>
  MATH PinholeTerms(Number fx, Number fy, Number cx, Number cy, const ProjectArguments& args,
                    Vector3<Real> p) {
    inverse_z = reciprocal(p.z);
    u = p.x * inverse_z, v = p.y * inverse_z;
    clamped_u = within_margin(u, fx, cx, args.width);
    clamped_v = within_margin(v, fy, cy, args.height);
  }

  MATH PinholeTerms(const CameraState& camera, const ProjectArguments& args, Vector3<Real> p)
      : PinholeTerms(camera.focal[0], camera.focal[1], camera.principal[0], camera.principal[1],
                     args, p) {}

  template <class Number>
  static MATH Real within_margin(Real slope, Number focal, Number principal, int size) {
    const Real per_pixel = reciprocal(Real(focal));
    return clamped(slope, -(principal + JACOBIAN_MARGIN * size) * per_pixel,
                   ((1.f + JACOBIAN_MARGIN) * size - principal) * per_pixel);
  }

  MATH LensImage<Real> image(Real depth) const {
    return {u,
            v,
            {inverse_z, 0.f, -clamped_u * inverse_z},
            {0.f, inverse_z, -clamped_v * inverse_z},
            depth};
  }
};

template <class Real>
MATH LensImage<Real> orthographic_image(Vector3<Real> p) {
  return {p.x, p.y, {1.f, 0.f, 0.f}, {0.f, 1.f, 0.f}, p.z};
}

// `unit` is for focal length 1 and a principal point at the origin.
template <class Real>
MATH LensImage<Real> in_pixels(const LensImage<Real>& unit, Real fx, Real fy, Real cx, Real cy) {
  return {unit.x * fx + cx, unit.y * fy + cy, unit.row_x * fx, unit.row_y * fy, unit.depth};
}

template <class Real>
MATH LensImage<Real> through_lens(const ProjectArguments& args, const CameraState& camera,
                                  const Gaussian<Real>&, Vector3<Real> p) {
  const LensImage<Real> unit = args.lens == LENS_PINHOLE
                                   ? PinholeTerms<Real>(camera, args, p).image(p.z)
                                   : orthographic_image(p);
  return in_pixels<Real>(unit, camera.focal[0], camera.focal[1], camera.principal[0],
                         camera.principal[1]);
}

// What the camera's near and far planes bound.
template <class Real>
MATH Real range_of(const CameraState&, Vector3<Real> p) {
  return p.z;
}

// The gradient to the point, given that to its image.
template <class Real>
MATH Vector3<Real> lens_backward(const ProjectArguments& args, const CameraState& camera,
                                 Vector3<Real> p, const LensImage<Real>& d_image) {
  const Real fx = camera.focal[0], fy = camera.focal[1];
  const Real du = d_image.x * fx, dv = d_image.y * fy;
  const Vector3<Real> a = d_image.row_x * fx, b = d_image.row_y * fy;
  if (args.lens == LENS_ORTHOGRAPHIC) return {du, dv, d_image.depth};
  const PinholeTerms<Real> t(camera, args, p);
  const Real d_u = du - keep_if(t.u == t.clamped_u, a.z * t.inverse_z);
  const Real d_v = dv - keep_if(t.v == t.clamped_v, b.z * t.inverse_z);
  const Real d_inverse_z = a.x + b.y - a.z * t.clamped_u - b.z * t.clamped_v;
  const Real d_z = -(d_u * t.u + d_v * t.v + d_inverse_z * t.inverse_z);
  return {d_u * t.inverse_z, d_v * t.inverse_z, d_z * t.inverse_z + d_image.depth};
}

// The gradients to the focal lengths and the principal point.
template <class Real>
MATH void intrinsics_backward(const ProjectArguments& args, const CameraState& camera,
                              Vector3<Real> p, const LensImage<Real>& image, LensImage<Real> d,
                              Real* d_camera) {
  Real *d_focal = d_camera + FOCAL_GRADIENTS, *d_principal = d_camera + PRINCIPAL_GRADIENTS;
  d_principal[0] = d.x, d_principal[1] = d.y;
  if (args.lens == LENS_PINHOLE) {
    // Beyond the margin, a row's z is the margin's distance from the principal point, over depth.
    const PinholeTerms<Real> t(camera, args, p);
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
