// One Gaussian to one splat, and the gradient back.
#pragma once

#include "math/constants.h"
#include "math/gaussian.h"
#include "math/lens.h"

template <class Real>
struct Splat {
  Real x, y, conic_xx, conic_xy, conic_yy, opacity, depth, radius;
};

template <class Real>
MATH Splat<Real> splat_at(const Real* v) {
  return {v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]};
}

template <class Real>
MATH Matrix3<Real> camera_rotation(const CameraState& camera) {
  return {{vector_at<Real>(camera.pose), vector_at<Real>(camera.pose + 4),
           vector_at<Real>(camera.pose + 8)}};
}

template <class Real>
MATH Vector3<Real> to_camera(const CameraState& camera, Vector3<Real> point) {
  const Vector3<Real> translation = {camera.pose[3], camera.pose[7], camera.pose[11]};
  return camera_rotation<Real>(camera).times(point) + translation;
}

template <class Real>
MATH MaskOf<Real> within_range(const CameraState& camera, Real depth) {
  return (depth >= camera.near_plane) & (depth <= camera.far_plane);
}

// The screen covariance is M M^T, where M = J W R S has the rows `m_x` and `m_y`. Its determinant
// comes from their cross product, which stays accurate for needles where xx * yy - xy^2 cancels.
template <class Real>
struct Projection {
  Vector3<Real> point;
  LensImage<Real> image;
  Vector3<Real> world_x, world_y;  // rows of J W
  Vector3<Real> local_x, local_y;  // rows of J W R
  Vector3<Real> m_x, m_y, normal;
  Real xx, xy, yy;  // after dilation
  Real area2;       // the determinant before dilation
  Real inverse_determinant;
  Real compensation;

  template <class Camera>
  MATH Projection(const ProjectArguments& args, const Camera& camera, const Gaussian<Real>& g) {
    const Matrix3<Real> view = camera_rotation<Real>(camera);
    point = to_camera(camera, g.mean);
    image = through_lens(args, camera, g, point);
    world_x = view.transposed_times(image.row_x), world_y = view.transposed_times(image.row_y);
    local_x = g.rotation.transposed_times(world_x), local_y = g.rotation.transposed_times(world_y);
    m_x = local_x * g.scale, m_y = local_y * g.scale;
    normal = cross(m_x, m_y);
    area2 = dot(normal, normal);
    xx = dot(m_x, m_x) + args.dilation, xy = dot(m_x, m_y), yy = dot(m_y, m_y) + args.dilation;
    inverse_determinant = reciprocal(area2 + args.dilation * (xx + yy - args.dilation));
    compensation = args.antialiased ? square_root(area2 * inverse_determinant) : Real(1.f);
  }
};

// Fills `splat` and says whether it can touch a pixel. NaN anywhere makes it invisible.
template <class Real, class Camera>
MATH MaskOf<Real> project_gaussian(const ProjectArguments& args, const Camera& camera,
                                   const Gaussian<Real>& g, Splat<Real>& splat) {
  const Projection<Real> p(args, camera, g);
  const Real opacity = g.opacity * p.compensation;
  const Real reach2 = 2.f * LN_2 * (logarithm2(opacity) - LOG2_MIN_ALPHA);
  const Real half_width = square_root(reach2 * p.xx), half_height = square_root(reach2 * p.yy);
  splat = {p.image.x,
           p.image.y,
           p.yy * p.inverse_determinant,
           -p.xy * p.inverse_determinant,
           p.xx * p.inverse_determinant,
           opacity,
           p.image.depth,
           maximum(half_width, half_height)};
  const auto on_screen = (splat.x + half_width > 0.f) & (splat.x - half_width < float(args.width)) &
                         (splat.y + half_height > 0.f) &
                         (splat.y - half_height < float(args.height));
  const auto sound = is_finite(splat.radius + splat.conic_xx + splat.conic_yy + opacity) &
                     (p.inverse_determinant > 0.f);
  return within_range(camera, range_of(camera, p.point)) & (opacity >= MIN_ALPHA) & on_screen &
         sound & (splat.radius > args.min_radius);
}

// The gradients that pass through a plain lens, whose image does not depend on a Gaussian's shape.
template <class Camera, class Real>
struct LensGradient {
  Vector3<Real> d_point;

  MATH LensGradient(const ProjectArguments& args, const Camera& camera, const Gaussian<Real>&,
                    Vector3<Real> p, const LensImage<Real>& d_image)
      : d_point(lens_backward(args, camera, p, d_image)) {}

  MATH Vector3<Real> point() const { return d_point; }
  MATH void add_shape(const ProjectArguments&, const Camera&, const Gaussian<Real>&,
                      GaussianRow<Real>&) const {}
  MATH void add_camera(const ProjectArguments& args, const Camera& camera, const Gaussian<Real>&,
                       const Projection<Real>& p, const LensImage<Real>& d_image,
                       Real* d_camera) const {
    intrinsics_backward(args, camera, p.point, p.image, d_image, d_camera);
  }
};

// Writes the gradient of the stored values, and of the pose and intrinsics if they are wanted.
// A pointer that might be null would keep those out of a GPU's registers.
template <class Real, class Camera>
MATH void project_gaussian_backward(const ProjectArguments& args, const Camera& camera,
                                    const Gaussian<Real>& g, const Splat<Real>& d_splat,
                                    GaussianRow<Real>& d_row, bool wants_camera, Real* d_camera) {
  const Projection<Real> p(args, camera, g);
  const Real inverse = p.inverse_determinant;

  // conic = (yy, -xy, xx) / determinant, and compensation = sqrt(area2 / determinant).
  Real d_determinant =
      -(d_splat.conic_xx * p.yy - d_splat.conic_xy * p.xy + d_splat.conic_yy * p.xx) * inverse;
  Real d_area2 = 0.f;
  if (args.antialiased) {
    const Real half_d_log = 0.5f * d_splat.opacity * g.opacity * p.compensation;
    d_determinant = d_determinant - half_d_log;
    d_area2 = quotient(half_d_log, p.area2);
  }
  d_determinant = d_determinant * inverse;
  const Real d_xx = d_splat.conic_yy * inverse + d_determinant * args.dilation;
  const Real d_yy = d_splat.conic_xx * inverse + d_determinant * args.dilation;
  const Real d_xy = -d_splat.conic_xy * inverse;
  const Vector3<Real> d_normal = p.normal * (2.f * (d_area2 + d_determinant));
  const Vector3<Real> d_m_x = p.m_x * (2.f * d_xx) + p.m_y * d_xy + cross(p.m_y, d_normal);
  const Vector3<Real> d_m_y = p.m_y * (2.f * d_yy) + p.m_x * d_xy + cross(d_normal, p.m_x);

  const Vector3<Real> d_scale = d_m_x * p.local_x + d_m_y * p.local_y;
  const Real d_opacity = d_splat.opacity * p.compensation;
  put_vector(d_row.scale, args.activated ? d_scale : d_scale * g.scale);
  d_row.opacity = args.activated ? d_opacity : d_opacity * g.opacity * (1.f - g.opacity);

  const Vector3<Real> d_local_x = d_m_x * g.scale, d_local_y = d_m_y * g.scale;
  const Matrix3<Real> d_rotation = {{d_local_x * p.world_x.x + d_local_y * p.world_y.x,
                                     d_local_x * p.world_x.y + d_local_y * p.world_y.y,
                                     d_local_x * p.world_x.z + d_local_y * p.world_y.z}};
  quaternion_backward(g, d_rotation, d_row.quaternion);

  const Matrix3<Real> view = camera_rotation<Real>(camera);
  const Vector3<Real> d_world_x = g.rotation.times(d_local_x);
  const Vector3<Real> d_world_y = g.rotation.times(d_local_y);
  const LensImage<Real> d_image = {d_splat.x, d_splat.y, view.times(d_world_x),
                                   view.times(d_world_y), d_splat.depth};
  const LensGradient<Camera, Real> d_lens(args, camera, g, p.point, d_image);
  const Vector3<Real> d_point = d_lens.point();
  d_lens.add_shape(args, camera, g, d_row);
  put_vector(d_row.mean, view.transposed_times(d_point));

  if (!wants_camera) return;
  const Vector3<Real> row_x = p.image.row_x, row_y = p.image.row_y;
  put_vector(d_camera, g.mean * d_point.x + d_world_x * row_x.x + d_world_y * row_y.x);
  put_vector(d_camera + 4, g.mean * d_point.y + d_world_x * row_x.y + d_world_y * row_y.y);
  put_vector(d_camera + 8, g.mean * d_point.z + d_world_x * row_x.z + d_world_y * row_y.z);
  d_camera[3] = d_point.x, d_camera[7] = d_point.y, d_camera[11] = d_point.z;
  d_lens.add_camera(args, camera, g, p, d_image, d_camera);
}

// The arguments of one view of a batch.
MATH ProjectArguments view_of(ProjectArguments args, int view) {
  const long long first = (long long)view * args.view_rows;
  args.camera += view, args.splats += first * SPLAT_FLOATS;
  if (args.optics) args.optics += view;
  if (args.colors) args.colors += first * 3;
  if (args.order) args.order += first;
  return args;
}

template <class Camera>
MATH ProjectBackwardArguments view_of(ProjectBackwardArguments args, int view) {
  const long long first = (long long)view * args.forward.view_rows;
  args.forward = view_of(args.forward, view), args.splat_gradients += first * SPLAT_FLOATS;
  if (args.forward.colors) args.color_gradients += first * 3;
  if (args.camera_gradients) args.camera_gradients += view * CameraTraits<Camera>::GRADIENTS;
  args.accumulate |= view > 0;
  return args;
}
