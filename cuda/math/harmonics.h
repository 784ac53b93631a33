// View-dependent colour from spherical harmonics, and its gradient to the view direction.
#pragma once

#include "arguments/projection.h"
#include "math/vector.h"

constexpr float SH_0 = 0.28209479177387814f;
constexpr float SH_1 = 0.4886025119029199f;
constexpr float SH_2_XY = 1.0925484305920792f;
constexpr float SH_2_ZZ = 0.31539156525252005f;
constexpr float SH_2_XX = 0.5462742152960396f;
constexpr float SH_3_XXX = 0.5900435899266435f;
constexpr float SH_3_XYZ = 2.890611442640554f;
constexpr float SH_3_XZZ = 0.4570457994644658f;
constexpr float SH_3_ZZZ = 0.3731763325901154f;
constexpr float SH_3_XXZ = 1.445305721320277f;

// The basis functions above degree 0, seen from a camera.
template <int DEGREE, class Real>
struct Harmonics {
  static constexpr int COUNT = (DEGREE + 1) * (DEGREE + 1) - 1;
  Vector3<Real> direction;
  Real inverse_distance;
  Real basis[COUNT + 1];  // one spare, since degree 0 has none

  MATH Harmonics(const CameraState& camera, Vector3<Real> mean) {
    const Vector3<Real> offset = mean - vector_at<Real>(camera.position);
    inverse_distance = reciprocal(maximum(square_root(dot(offset, offset)), 1e-12f));
    direction = offset * inverse_distance;
    const Real x = direction.x, y = direction.y, z = direction.z;
    const Real xx = x * x, yy = y * y, zz = z * z;
    if constexpr (DEGREE >= 1) {
      basis[0] = -SH_1 * y;
      basis[1] = SH_1 * z;
      basis[2] = -SH_1 * x;
    }
    if constexpr (DEGREE >= 2) {
      basis[3] = SH_2_XY * x * y;
      basis[4] = -SH_2_XY * y * z;
      basis[5] = SH_2_ZZ * (3.f * zz - 1.f);
      basis[6] = -SH_2_XY * x * z;
      basis[7] = SH_2_XX * (xx - yy);
    }
    if constexpr (DEGREE >= 3) {
      basis[8] = -SH_3_XXX * y * (3.f * xx - yy);
      basis[9] = SH_3_XYZ * x * y * z;
      basis[10] = -SH_3_XZZ * y * (5.f * zz - 1.f);
      basis[11] = SH_3_ZZZ * z * (5.f * zz - 3.f);
      basis[12] = -SH_3_XZZ * x * (5.f * zz - 1.f);
      basis[13] = SH_3_XXZ * z * (xx - yy);
      basis[14] = -SH_3_XXX * x * (xx - 3.f * yy);
    }
  }

  // The colour before it is clamped at zero. `rest` holds COUNT coefficients of three channels.
  MATH Vector3<Real> color(const Real* sh0, const Real* rest) const {
    Vector3<Real> sum = vector_at<Real>(sh0) * SH_0 + Vector3<Real>{0.5f, 0.5f, 0.5f};
    UNROLL
    for (int k = 0; k < COUNT; ++k) sum = sum + vector_at<Real>(rest + 3 * k) * basis[k];
    return sum;
  }

  // The gradient to the mean, which is also minus that to the camera's position.
  MATH Vector3<Real> mean_gradient(const Real* rest, Vector3<Real> d_color) const {
    const Real x = direction.x, y = direction.y, z = direction.z;
    const Real xx = x * x, yy = y * y, zz = z * z;
    Real d[COUNT + 1];
    UNROLL
    for (int k = 0; k < COUNT; ++k) d[k] = dot(vector_at<Real>(rest + 3 * k), d_color);
    Vector3<Real> sum = {0.f, 0.f, 0.f};
    if constexpr (DEGREE >= 1) sum = Vector3<Real>{-d[2], -d[0], d[1]} * SH_1;
    if constexpr (DEGREE >= 2) {
      sum.x = sum.x + SH_2_XY * (d[3] * y - d[6] * z) + 2.f * SH_2_XX * d[7] * x;
      sum.y = sum.y + SH_2_XY * (d[3] * x - d[4] * z) - 2.f * SH_2_XX * d[7] * y;
      sum.z = sum.z - SH_2_XY * (d[4] * y + d[6] * x) + 6.f * SH_2_ZZ * d[5] * z;
    }
    if constexpr (DEGREE >= 3) {
      const Real cubic = 3.f * SH_3_XXX * (xx - yy), mixed = 6.f * SH_3_XXX * x * y;
      const Real polar = SH_3_XZZ * (5.f * zz - 1.f), tilted = 2.f * SH_3_XXZ * d[13] * z;
      const Real twist = SH_3_XYZ * d[9];
      sum.x = sum.x - d[8] * mixed + twist * y * z - d[12] * polar + tilted * x - d[14] * cubic;
      sum.y = sum.y - d[8] * cubic + twist * x * z - d[10] * polar - tilted * y + d[14] * mixed;
      sum.z = sum.z + twist * x * y - 10.f * SH_3_XZZ * z * (d[10] * y + d[12] * x) +
              SH_3_ZZZ * d[11] * (15.f * zz - 3.f) + SH_3_XXZ * d[13] * (xx - yy);
    }
    return (sum - direction * dot(sum, direction)) * inverse_distance;
  }
};
