// One 2D Gaussian to its splat, plane and normal, and the gradient back from the last two.
//
// Its splat is that of a 3D Gaussian without thickness. Perspective then only moves each pixel
// towards or away from the splat's centre, which the plane describes exactly.
#pragma once

#include "arguments/surfels.h"
#include "math/projection.h"

// In standard deviations: just beyond where an opaque Gaussian falls below MIN_ALPHA.
constexpr float SURFEL_REACH = 3.4f;
// A surfel can pass the camera. Whatever is nearer than this is drawn as if it were not.
constexpr float MOST_NEARNESS = 10.f;
// The least cosine between a normal and the line of sight, roughly.
constexpr float LEAST_FACING = 1e-4f;

template <class Real>
struct Plane {
  Real per_x, per_y, least, most;
};

template <class Real>
struct Orientation {
  Vector3<Real> point, axis, normal;
  Vector3<Real> local_z, rise;  // the camera's z in the surfel's axes; times scale, over depth
  Real inverse_z, side, facing, rise_length;
  Plane<Real> plane;

  MATH Orientation(const CameraState& camera, const Gaussian<Real>& g) {
    const Matrix3<Real> view = camera_rotation<Real>(camera);
    point = to_camera(camera, g.mean), inverse_z = reciprocal(point.z);
    axis = {g.rotation.rows[0].z, g.rotation.rows[1].z, g.rotation.rows[2].z};
    normal = view.times(axis);
    side = select(dot(normal, point) > 0.f, -1.f, 1.f);
    normal = normal * side;
    facing = minimum(dot(normal, point) * inverse_z, -LEAST_FACING);
    local_z = g.rotation.transposed_times(view.rows[2]);
    rise = local_z * g.scale * inverse_z;
    rise_length = square_root(dot(rise, rise) + 1e-14f);
    const Real range = SURFEL_REACH * rise_length;
    plane = {quotient(normal.x, facing * camera.focal[0]),
             quotient(normal.y, facing * camera.focal[1]), reciprocal(1.f + range),
             reciprocal(maximum(1.f - range, 1.f / MOST_NEARNESS))};
  }
};

template <class Real>
struct ProjectedSurfel {
  Real splat[SPLAT_FLOATS], outline[SPLAT_FLOATS], plane[PLANE_FLOATS], normal[3];
  MaskOf<Real> visible;

  MATH ProjectedSurfel(const ProjectSurfelsArguments& args, const CameraState& camera,
                       const Gaussian<Real>& g) {
    const Projection<Real> p(args.flat, camera, g);
    const Orientation<Real> o(camera, g);
    const Real opacity = g.opacity * p.compensation, most = o.plane.most;
    const Real reach = square_root(2.f * LN_2 * (logarithm2(opacity) - LOG2_MIN_ALPHA));
    // Whether the disc reaches past one side of the view, which lies `gap` pixels behind its
    // centre.
    const auto passes = [&](Real gap, Vector3<Real> inwards) {
      gap = gap + reach * most * square_root(Real(args.flat.dilation));
      const Vector3<Real> extent = inwards + o.rise * gap;
      return gap + reach * square_root(dot(extent, extent)) > 0.f;
    };
    const Real x = p.image.x, y = p.image.y, inverse = p.inverse_determinant;
    const Real radius = reach * most * square_root(maximum(p.xx, p.yy));
    const Real row[] = {x,       y,         p.yy * inverse, -p.xy * inverse, p.xx * inverse,
                        opacity, p.point.z, radius};
    visible = within_range(camera, p.point.z) & (opacity >= MIN_ALPHA) & (inverse > 0.f) &
              is_finite(radius + row[2] + row[4] + o.plane.per_x + o.plane.per_y) &
              passes(x, p.m_x) & passes(float(args.width) - x, p.m_x * -1.f) & passes(y, p.m_y) &
              passes(float(args.height) - y, p.m_y * -1.f);
    const Real shrink = reciprocal(most * most);
    UNROLL
    for (int i = 0; i < SPLAT_FLOATS; ++i)
      splat[i] = row[i], outline[i] = i >= 2 && i < SPLAT_OPACITY ? row[i] * shrink : row[i];
    plane[0] = o.plane.per_x, plane[1] = o.plane.per_y, plane[2] = o.plane.least, plane[3] = most;
    put_vector(normal, o.normal);
  }

  // Zeroes the surfel if it is not visible, or if its colour is not finite.
  MATH void finish(Real* color) {
    visible = visible & is_finite(color[0] + color[1] + color[2]);
    UNROLL
    for (int i = 0; i < SPLAT_FLOATS; ++i) {
      splat[i] = keep_if(visible, splat[i]), outline[i] = keep_if(visible, outline[i]);
      if (i < PLANE_FLOATS) plane[i] = keep_if(visible, plane[i]);
      if (i < 3) normal[i] = keep_if(visible, normal[i]);
      if (i < 3) color[i] = keep_if(visible, maximum(color[i], 0.f));
    }
  }
};

// Writes `d_row` and `d_camera`: zeros where `visible` is not set or they would not be finite.
// Returns where they are kept.
template <class Real>
MATH MaskOf<Real> orient_backward(const CameraState& camera, const Gaussian<Real>& g,
                                  const Real* d_plane, Vector3<Real> d_normal, MaskOf<Real> visible,
                                  GaussianRow<Real>& d_row, Real* d_camera) {
  const Orientation<Real> o(camera, g);
  const Plane<Real>& plane = o.plane;
  const Real d_facing =
      keep_if(o.facing < -LEAST_FACING,
              -quotient(d_plane[0] * plane.per_x + d_plane[1] * plane.per_y, o.facing));
  d_normal = d_normal + o.point * (d_facing * o.inverse_z);
  d_normal.x = d_normal.x + quotient(d_plane[0], o.facing * camera.focal[0]);
  d_normal.y = d_normal.y + quotient(d_plane[1], o.facing * camera.focal[1]);
  d_normal = d_normal * o.side;

  const Real range = SURFEL_REACH * o.rise_length;
  const Real d_range =
      keep_if(range < 1.f - 1.f / MOST_NEARNESS, d_plane[3] * plane.most * plane.most) -
      d_plane[2] * plane.least * plane.least;
  const Vector3<Real> d_rise = o.rise * quotient(d_range * SURFEL_REACH, o.rise_length);
  const Vector3<Real> d_local_z = d_rise * g.scale * o.inverse_z;
  Vector3<Real> d_point = o.normal * (d_facing * o.inverse_z);
  d_point.z = d_point.z - (d_facing * o.facing + dot(d_rise, o.rise)) * o.inverse_z;

  const Matrix3<Real> view = camera_rotation<Real>(camera);
  const Vector3<Real> d_axis = view.transposed_times(d_normal), forward = view.rows[2];
  Matrix3<Real> d_rotation = {
      {d_local_z * forward.x, d_local_z * forward.y, d_local_z * forward.z}};
  d_rotation.rows[0].z = d_axis.x, d_rotation.rows[1].z = d_axis.y, d_rotation.rows[2].z = d_axis.z;
  quaternion_backward(g, d_rotation, d_row.quaternion);
  put_vector(d_row.mean, view.transposed_times(d_point));
  put_vector(d_row.scale, d_rise * o.rise);
  d_row.opacity = 0.f;

  put_vector(d_camera, g.mean * d_point.x + o.axis * d_normal.x);
  put_vector(d_camera + 4, g.mean * d_point.y + o.axis * d_normal.y);
  put_vector(d_camera + 8, g.mean * d_point.z + o.axis * d_normal.z + g.rotation.times(d_local_z));
  d_camera[3] = d_point.x, d_camera[7] = d_point.y, d_camera[11] = d_point.z;
  put_vector(d_camera + POSITION_GRADIENTS, Vector3<Real>{0.f, 0.f, 0.f});
  d_camera[FOCAL_GRADIENTS] = -quotient(d_plane[0] * plane.per_x, camera.focal[0]);
  d_camera[FOCAL_GRADIENTS + 1] = -quotient(d_plane[1] * plane.per_y, camera.focal[1]);
  d_camera[PRINCIPAL_GRADIENTS] = d_camera[PRINCIPAL_GRADIENTS + 1] = 0.f;

  const auto sound = visible & is_finite(d_row.quaternion[0] + d_point.z + d_range);
  UNROLL
  for (int i = 0; i < CAMERA_GRADIENTS; ++i) {
    d_camera[i] = keep_if(sound, d_camera[i]);
    if (i < 3) d_row.mean[i] = keep_if(sound, d_row.mean[i]);
    if (i < 3) d_row.scale[i] = keep_if(sound, d_row.scale[i]);
    if (i < 4) d_row.quaternion[i] = keep_if(sound, d_row.quaternion[i]);
  }
  return sound;
}
