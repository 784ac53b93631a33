// Real cameras: fisheyes and panoramas, OpenCV's distortion, and a rolling shutter.
//
// A splat is its Gaussian through the whole camera's Jacobian, which is what an unscented transform
// with close sigma points estimates. The backward pass runs the same maths on dual numbers.
// splatkit/raster/reference.py states the same model.
#pragma once

#include "math/dual.h"
#include "math/projection.h"

// Large, and the same for every degree of harmonics, so the CPU has one copy.
#ifdef LANE_COUNT
#define SHARED_MATH __attribute__((noinline, flatten))
#define NO_UNROLL _Pragma("GCC unroll 1")
#else
#define SHARED_MATH MATH
#define NO_UNROLL _Pragma("unroll 1")
#endif

constexpr float HALF_TURN = 3.14159265358979f;
// A panorama stretches splats sideways by 1 / cos(latitude), and by no more than this.
constexpr float MOST_STRETCH = 2.f;
// What a point leaves of the shutter's speed, at least, by moving along with it.
constexpr float LEAST_SHUTTER_PACE = 0.1f;
constexpr int SHUTTER_STEPS = 3;
// The deviation of a Gaussian window that stands for the picture, as a share of its size.
constexpr float WINDOW = 0.3f;

// The numbers that an image depends on: a point, the six of its covariance, and the camera's.
constexpr int COVARIANCE_NUMBERS = 3, GAUSSIAN_NUMBERS = 9;
static_assert(GAUSSIAN_NUMBERS <= FOCAL_GRADIENTS, "the camera's keep their gradients' indices");

struct RealCamera : CameraState {
  const Optics* optics;

  MATH explicit RealCamera(const ProjectArguments& args)
      : CameraState(*args.camera), optics(args.optics) {}
};

template <>
struct CameraTraits<RealCamera> {
  static constexpr int GRADIENTS = REAL_CAMERA_GRADIENTS;
  static MATH RealCamera of(const ProjectArguments& args) { return RealCamera(args); }
};

// The number that a camera's gradient has at `index`, from the focal lengths on.
MATH float parameter_of(const RealCamera& camera, int index) {
  if (index < PRINCIPAL_GRADIENTS) return camera.focal[index - FOCAL_GRADIENTS];
  if (index < CAMERA_GRADIENTS) return camera.principal[index - PRINCIPAL_GRADIENTS];
  return camera.optics->terms[index - CAMERA_GRADIENTS];
}

template <class Real>
MATH Real signed_angle(Real y, Real x) {
  const Real acute = polar_angle(select(y < 0.f, -y, y), select(x < 0.f, -x, x));
  const Real unsigned_angle = select(x < 0.f, HALF_TURN - acute, acute);
  return select(y < 0.f, -unsigned_angle, unsigned_angle);
}

// The equidistant fisheye maps (x, y) to (x, y) * s, with s = angle / r and ds/dx = x * slope.
template <class Real>
MATH LensImage<Real> fisheye_image(Vector3<Real> p) {
  const Real r2 = p.x * p.x + p.y * p.y, r = square_root(r2);
  const Real inverse_distance2 = reciprocal(r2 + p.z * p.z);
  Real s = quotient(signed_angle(r, p.z), r);
  Real slope = quotient(p.z * inverse_distance2 - s, r2);

  // That difference cancels near the axis, where its series in t = tan^2(angle) is exact.
  const Real inverse_z = reciprocal(p.z), inverse_z2 = inverse_z * inverse_z, t = r2 * inverse_z2;
  Real series[2] = {0.f, 0.f};
  UNROLL
  for (int k = 7; k >= 0; --k) {
    series[0] = 1.f / (2 * k + 1) - t * series[0];
    series[1] = 2.f * (k + 1) / (2 * k + 3) - t * series[1];
  }
  const auto near_axis = (t < 0.1f) & (p.z > 0.f);
  s = select(near_axis, series[0] * inverse_z, s);
  slope = select(near_axis, -series[1] * inverse_z * inverse_z2, slope);
  const Real mixed = p.x * p.y * slope;
  return {p.x * s,
          p.y * s,
          {s + p.x * p.x * slope, mixed, -p.x * inverse_distance2},
          {mixed, s + p.y * p.y * slope, -p.y * inverse_distance2},
          p.z};
}

// Longitude and latitude. A splat on the seam is drawn twice, the second time a turn away.
template <class Real>
MATH LensImage<Real> panorama_image(Vector3<Real> p, bool across_seam) {
  const Real ring2 = p.x * p.x + p.z * p.z, ring = square_root(ring2);
  const Real distance2 = ring2 + p.y * p.y, inverse_distance2 = reciprocal(distance2);
  Real longitude = signed_angle(p.x, p.z);
  if (across_seam)
    longitude = longitude + select(p.x < 0.f, Real(2.f * HALF_TURN), Real(-2.f * HALF_TURN));
  const Real east = reciprocal(ring * maximum(ring, square_root(distance2) * (1.f / MOST_STRETCH)));
  const Real south = -quotient(p.y, ring) * inverse_distance2;
  return {longitude,
          signed_angle(p.y, ring),
          {p.z * east, 0.f, -p.x * east},
          {p.x * south, ring * inverse_distance2, p.z * south},
          p.z};
}

template <class Real>
struct Slopes {
  Real xx, xy, yx, yy;
};

// Through the linear map that takes (x, y) to (to_x, to_y).
template <class Real>
MATH LensImage<Real> bent(const LensImage<Real>& image, Real x, Real y, Real to_x, Real to_y,
                          const Slopes<Real>& s) {
  const Real dx = image.x - x, dy = image.y - y;
  return {to_x + s.xx * dx + s.xy * dy, to_y + s.yx * dx + s.yy * dy,
          image.row_x * s.xx + image.row_y * s.xy, image.row_x * s.yx + image.row_y * s.yy,
          image.depth};
}

// `parameter(index)` gives the camera's numbers as Reals, so that any of them can carry a slope.
template <class Real, class Parameter>
struct RealLens {
  const ProjectArguments& args;
  const Optics& optics;
  Parameter parameter;
  Matrix3<Real> covariance;

  MATH Real term(int index) const { return parameter(CAMERA_GRADIENTS + index); }
  MATH Vector3<Real> terms(int first) const {
    return {term(first), term(first + 1), term(first + 2)};
  }

  // Beyond the field, the polynomial may turn back. There it goes straight on instead.
  MATH void distort(LensImage<Real>& image) const {
    const Real k1 = term(0), k2 = term(1), p1 = term(2), p2 = term(3), k3 = term(4);
    const Real k4 = term(5), k5 = term(6), k6 = term(7), eighth = term(12);
    const Real s1 = term(8), s2 = term(9), s3 = term(10), s4 = term(11);
    const Real radius2 = image.x * image.x + image.y * image.y;
    const Real within = select(radius2 > optics.field * optics.field,
                               quotient(Real(optics.field), square_root(radius2)), Real(1.f));
    const Real x = image.x * within, y = image.y * within, r2 = x * x + y * y;

    const Real inverse = reciprocal(1.f + r2 * (k4 + r2 * (k5 + r2 * k6)));
    const Real radial = (1.f + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * eighth)))) * inverse;
    const Real radial_slope = (k1 + r2 * (2.f * k2 + r2 * (3.f * k3 + r2 * (4.f * eighth))) -
                               radial * (k4 + r2 * (2.f * k5 + r2 * (3.f * k6)))) *
                              inverse;
    // Both tangential terms are (x, y) * 2 (p1 y + p2 x) + (p2, p1) * r2.
    const Real gain = radial + 2.f * (p1 * y + p2 * x);
    const Real gain_x = 2.f * (x * radial_slope + p2), gain_y = 2.f * (y * radial_slope + p1);
    const Real push_x = p2 + s1 + s2 * r2, push_y = p1 + s3 + s4 * r2;
    const Real slope_x = 2.f * (push_x + s2 * r2), slope_y = 2.f * (push_y + s4 * r2);
    const Real xx = gain + x * gain_x + slope_x * x, xy = x * gain_y + slope_x * y;
    const Real yx = y * gain_x + slope_y * x, yy = gain + y * gain_y + slope_y * y;

    image = bent(image, x, y, x * gain + push_x * r2, y * gain + push_y * r2, {xx, xy, yx, yy});
  }

  // No lens is linear over a large splat, so it matters where it is taken to be. That is in the
  // middle of what shows of the splat: the peak of its product with a window over the picture.
  MATH Vector3<Real> anchor_of(const LensImage<Real>& splat, Real fx, Real fy, Real cx,
                               Real cy) const {
    const Real width = quotient(Real(float(args.width)), fx), left = -quotient(cx, fx);
    const Real height = quotient(Real(float(args.height)), fy), top = -quotient(cy, fy);
    const Real window_x = width * width * (WINDOW * WINDOW);
    const Real window_y = height * height * (WINDOW * WINDOW);
    const Vector3<Real> along_x = covariance.times(splat.row_x);
    const Real xx = dot(splat.row_x, along_x) + window_x, xy = dot(splat.row_y, along_x);
    const Real yy = dot(splat.row_y, covariance.times(splat.row_y)) + window_y;
    const Real inverse = reciprocal(maximum(xx * yy - xy * xy, window_x * window_y));
    const Real middle_x = left + 0.5f * width, middle_y = top + 0.5f * height;
    const Real dx = splat.x - middle_x, dy = splat.y - middle_y;
    return {clamped(middle_x + window_x * (yy * dx - xy * dy) * inverse, left, left + width),
            clamped(middle_y + window_y * (xx * dy - xy * dx) * inverse, top, top + height), 1.f};
  }

  // Through a camera that stands still.
  MATH LensImage<Real> still_image(Vector3<Real> p) const {
    const Real fx = parameter(FOCAL_GRADIENTS), fy = parameter(FOCAL_GRADIENTS + 1);
    const Real cx = parameter(PRINCIPAL_GRADIENTS), cy = parameter(PRINCIPAL_GRADIENTS + 1);
    const Real pinhole_fx = fx * optics.corner_gain, pinhole_fy = fy * optics.corner_gain;
    LensImage<Real> flat = orthographic_image(p);
    if (args.lens == LENS_PINHOLE || optics.bends_pinhole)
      flat = PinholeTerms<Real>(pinhole_fx, pinhole_fy, cx, cy, args, p).image(p.z);
    const Vector3<Real> at =
        optics.bends_pinhole ? anchor_of(flat, pinhole_fx, pinhole_fy, cx, cy) : p;

    LensImage<Real> image = optics.bends_pinhole ? orthographic_image(at) : flat;
    if (args.lens == LENS_FISHEYE) image = fisheye_image(at);
    if (args.lens == LENS_EQUIRECTANGULAR) image = panorama_image(p, optics.across_seam);
    if (optics.is_distorted) distort(image);
    if (optics.bends_pinhole)
      image = bent(flat, at.x, at.y, image.x, image.y,
                   {image.row_x.x, image.row_x.y, image.row_y.x, image.row_y.y});
    if (optics.depth_is_distance) image.depth = square_root(dot(p, p));
    return in_pixels(image, fx, fy, cx, cy);
  }

  // Rodrigues' formula. The series is exact for the turn that a camera may make.
  static MATH Vector3<Real> turned(Vector3<Real> turn, Vector3<Real> v) {
    const Real angle2 = dot(turn, turn);
    const Real sine = 1.f - angle2 * (1.f / 6 - angle2 * (1.f / 120 - angle2 * (1.f / 5040)));
    const Real versine = 0.5f - angle2 * (1.f / 24 - angle2 * (1.f / 720));
    const Vector3<Real> sideways = cross(turn, v);
    return v + sideways * sine + cross(turn, sideways) * versine;
  }

  // Newton's method finds the time at which the shutter meets the point. Outside the picture, the
  // point goes straight on from where it was as the shutter began or ended.
  MATH LensImage<Real> image(Vector3<Real> p) const {
    const Vector3<Real> turn = terms(TURN_TERMS), shift = terms(SHIFT_TERMS);
    const float* readout = optics.readout;
    Real time = 0.f, wait = 0.f, speed_x, speed_y, inverse_pace;
    LensImage<Real> seen;
    NO_UNROLL
    for (int step = 0; step < SHUTTER_STEPS; ++step) {
      time = clamped(time + wait, Real(-0.5f), Real(0.5f));
      const Vector3<Real> now = step ? turned(turn * time, p - shift * time) : p;
      seen = still_image(now);
      if (!optics.is_rolling) return seen;

      const Vector3<Real> velocity = cross(turn, now) - turned(turn * time, shift);
      speed_x = dot(seen.row_x, velocity), speed_y = dot(seen.row_y, velocity);
      inverse_pace = reciprocal(
          maximum(1.f - speed_x * readout[0] - speed_y * readout[1], Real(LEAST_SHUTTER_PACE)));
      wait = (seen.x * readout[0] + seen.y * readout[1] + readout[2] - time) * inverse_pace;
    }
    const Vector3<Real> wait_row =
        (seen.row_x * Real(readout[0]) + seen.row_y * Real(readout[1])) * inverse_pace;
    return {seen.x + speed_x * wait, seen.y + speed_y * wait,
            turned(turn * -time, seen.row_x + wait_row * speed_x),
            turned(turn * -time, seen.row_y + wait_row * speed_y), seen.depth};
  }
};

// The Gaussian's scaled axes in the camera's, as columns.
template <class Real>
MATH Matrix3<Real> axes_of(const RealCamera& camera, const Gaussian<Real>& g) {
  const Matrix3<Real> view = camera_rotation<Real>(camera);
  Matrix3<Real> axes;
  UNROLL
  for (int i = 0; i < 3; ++i) axes.rows[i] = g.rotation.transposed_times(view.rows[i]) * g.scale;
  return axes;
}

template <class Real>
MATH Matrix3<Real> symmetric(Real xx, Real yy, Real zz, Real xy, Real xz, Real yz) {
  return {{{xx, xy, xz}, {xy, yy, yz}, {xz, yz, zz}}};
}

// `lifted(value, index)` makes a Number of each thing that the image depends on.
template <class Number, class Real, class Lifted>
MATH LensImage<Number> real_image(const ProjectArguments& args, const RealCamera& camera,
                                  const Gaussian<Real>& g, Vector3<Real> p, Lifted lifted) {
  const Matrix3<Real> axes = axes_of(camera, g);
  const auto entry = [&](int index, int i, int j) {
    return lifted(dot(axes.rows[i], axes.rows[j]), COVARIANCE_NUMBERS + index);
  };
  const auto parameter = [&](int index) {
    return lifted(Real(parameter_of(camera, index)), index);
  };
  const RealLens<Number, decltype(parameter)> lens = {
      args, *camera.optics, parameter,
      symmetric(entry(0, 0, 0), entry(1, 1, 1), entry(2, 2, 2), entry(3, 0, 1), entry(4, 0, 2),
                entry(5, 1, 2))};
  return lens.image({lifted(p.x, 0), lifted(p.y, 1), lifted(p.z, 2)});
}

template <class Real>
SHARED_MATH LensImage<Real> through_lens(const ProjectArguments& args, const RealCamera& camera,
                                         const Gaussian<Real>& g, Vector3<Real> p) {
  LensImage<Real> image =
      real_image<Real>(args, camera, g, p, [](Real value, int) { return value; });
  // A moving camera may have passed the point by the time that it is read out.
  if (!camera.optics->sorts_by_distance)
    image.x = select(image.depth >= camera.near_plane, image.x, Real(LARGEST_FLOAT));
  return image;
}

template <class Real>
MATH Real range_of(const RealCamera& camera, Vector3<Real> p) {
  return camera.optics->sorts_by_distance ? square_root(dot(p, p)) : p.z;
}

template <class Real>
SHARED_MATH Real gradient_to(int number, const ProjectArguments& args, const RealCamera& camera,
                             const Gaussian<Real>& g, Vector3<Real> p, const LensImage<Real>& d) {
  const auto image = real_image<Dual<Real>>(args, camera, g, p, [&](Real value, int index) {
    return Dual<Real>(value, Real(index == number ? 1.f : 0.f));
  });
  const auto slopes = [](Vector3<Dual<Real>> v) {
    return Vector3<Real>{v.x.slope, v.y.slope, v.z.slope};
  };
  return d.x * image.x.slope + d.y * image.y.slope + d.depth * image.depth.slope +
         dot(d.row_x, slopes(image.row_x)) + dot(d.row_y, slopes(image.row_y));
}

// Given the gradient to its image, those to a point, to the Gaussian's axes and to the camera.
template <class Real>
struct LensGradient<RealCamera, Real> {
  Real numbers[REAL_CAMERA_GRADIENTS];

  MATH LensGradient(const ProjectArguments& args, const RealCamera& camera, const Gaussian<Real>& g,
                    Vector3<Real> p, const LensImage<Real>& d_image) {
    const int own = camera.optics->bends_pinhole ? GAUSSIAN_NUMBERS : COVARIANCE_NUMBERS;
    const unsigned long long wanted =
        (unsigned long long)camera.optics->learned << FOCAL_GRADIENTS | ((1u << own) - 1);
    UNROLL
    for (int i = 0; i < REAL_CAMERA_GRADIENTS; ++i) numbers[i] = 0.f;
    NO_UNROLL
    for (int number = 0; wanted >> number; ++number) {
      if (wanted >> number & 1) set(number, gradient_to(number, args, camera, g, p, d_image));
    }
  }

  MATH Vector3<Real> point() const { return vector_at<Real>(numbers); }

  // Adds what came through the anchor.
  MATH void add_shape(const ProjectArguments& args, const RealCamera& camera,
                      const Gaussian<Real>& g, GaussianRow<Real>& d_row) const {
    if (!camera.optics->bends_pinhole) return;
    const Matrix3<Real> d_axes = axes_gradient(camera, g);
    Matrix3<Real> d_rotation;
    Vector3<Real> d_scale = {0.f, 0.f, 0.f};
    UNROLL
    for (int i = 0; i < 3; ++i) {
      const Vector3<Real> column = {camera.pose[i], camera.pose[4 + i], camera.pose[8 + i]};
      const Vector3<Real> d_world = d_axes.transposed_times(column);
      d_rotation.rows[i] = d_world * g.scale, d_scale = d_scale + d_world * g.rotation.rows[i];
    }
    if (!args.activated) d_scale = d_scale * g.scale;
    put_vector(d_row.scale, vector_at<Real>(d_row.scale) + d_scale);
    Real d_quaternion[4];
    quaternion_backward(g, d_rotation, d_quaternion);
    UNROLL
    for (int i = 0; i < 4; ++i) d_row.quaternion[i] = d_row.quaternion[i] + d_quaternion[i];
  }

  MATH void add_camera(const ProjectArguments&, const RealCamera& camera, const Gaussian<Real>& g,
                       const Projection<Real>&, const LensImage<Real>&, Real* d_camera) const {
    const Matrix3<Real> d_axes = axes_gradient(camera, g);
    UNROLL
    for (int i = 0; i < 3; ++i) {
      Real* row = d_camera + 4 * i;
      put_vector(row, vector_at<Real>(row) + g.rotation.times(d_axes.rows[i] * g.scale));
    }
    UNROLL
    for (int i = FOCAL_GRADIENTS; i < REAL_CAMERA_GRADIENTS; ++i) d_camera[i] = numbers[i];
  }

 private:
  MATH void set(int number, Real gradient) {
#ifdef LANE_COUNT
    numbers[number] = gradient;
#else
    // An index that is known only at run time would keep them out of a GPU's registers.
    UNROLL
    for (int i = 0; i < REAL_CAMERA_GRADIENTS; ++i)
      numbers[i] = i == number ? gradient : numbers[i];
#endif
  }

  MATH Matrix3<Real> axes_gradient(const RealCamera& camera, const Gaussian<Real>& g) const {
    const Real* d = numbers + COVARIANCE_NUMBERS;
    const Matrix3<Real> twice = symmetric(2.f * d[0], 2.f * d[1], 2.f * d[2], d[3], d[4], d[5]);
    const Matrix3<Real> axes = axes_of(camera, g);
    return {{axes.transposed_times(twice.rows[0]), axes.transposed_times(twice.rows[1]),
             axes.transposed_times(twice.rows[2])}};
  }
};
