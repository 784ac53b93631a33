// The rays of a plain camera's pixels, in a field's own coordinates.
#pragma once

#include "arguments/projection.h"
#include "math/ray_walk.h"
#include "math/vector.h"

namespace fields {

constexpr float FARTHEST_END = 1e9f;

MATH void pixel_ray(const PixelRaysArguments& args, long long index) {
  const long long pixel = args.pixels[index];
  const float x = (pixel % args.width + (0.5f - args.centre[0])) / args.focal[0];
  const float y = (pixel / args.width + (0.5f - args.centre[1])) / args.focal[1];
  const Matrix3<float> turn = {{vector_at<float>(args.turn), vector_at<float>(args.turn + 3),
                                vector_at<float>(args.turn + 6)}};
  Vector3<float> origin = vector_at<float>(args.position), local = {x, y, 1.f};
  if (args.lens == LENS_ORTHOGRAPHIC) {
    origin = origin + turn.times({x, y, 0.f}) * (1.f / args.radius), local = {0.f, 0.f, 1.f};
  }
  Vector3<float> direction = turn.times(local);
  const float inverse_length = 1.f / sqrtf(dot(direction, direction));
  direction = direction * inverse_length;
  const float gain = args.gains[index] = local.z * args.radius * inverse_length;
  const float ahead = greater(gain, 1e-12f * args.radius);
  float near = lesser(greater(args.near_depth / ahead, args.nearest), FARTHEST_END);
  float far = lesser(args.far_depth / ahead, FARTHEST_END);
  if (args.has_slab) {
    const Vector3<float> normal = vector_at<float>(args.slab);
    const float height = dot(origin, normal), slope = dot(direction, normal);
    const float rise = fabsf(slope) < 1e-9f ? 1e-9f : slope;
    const float low = (args.slab[3] - height) / rise, high = (args.slab[4] - height) / rise;
    near = lesser(greater(lesser(low, high), near), FARTHEST_END);
    far = greater(lesser(greater(low, high), far), near);
  }
  float* ray = args.rays + index * FIELD_RAY_FLOATS;
  put_vector(ray, origin), put_vector(ray + 3, direction);
  ray[6] = near, ray[7] = far;
}

}  // namespace fields
