// Compositing one ray's hits, and the gradients to the ray and to what it hit.
#pragma once

#include "math/harmonics.h"
#include "math/tracing/walk.h"

MATH Vector3<float> load_planar(const float* planes, long long count, long long index) {
  return {planes[index], planes[count + index], planes[2 * count + index]};
}

MATH void store_planar(float* planes, long long count, long long index, Vector3<float> v) {
  planes[index] = v.x, planes[count + index] = v.y, planes[2 * count + index] = v.z;
}

MATH Ray load_ray(const TraceArguments& args, long long index) {
  return {load_planar(args.origins, args.count, index),
          load_planar(args.directions, args.count, index)};
}

// Colour is seen along the ray, so all hits share one basis.
template <int DEGREE>
struct RayColors {
  static constexpr int COUNT = Harmonics<DEGREE, Wide>::COUNT;
  float basis[COUNT + 1];

  static MATH Harmonics<DEGREE, Wide> along(Vector3<float> d) {
    return {CameraState{}, {d.x, d.y, d.z}};
  }

  MATH explicit RayColors(const Ray& ray) {
    const Harmonics<DEGREE, Wide> harmonics = along(ray.direction);
    UNROLL
    for (int k = 0; k < COUNT; ++k) basis[k] = lane_of(harmonics.basis[k], 0);
  }

  // Not below zero, and zero for NaN.
  MATH Vector3<float> of(const Tree& tree, long long row) const {
    const float* rest = tree.gaussians.sh_rest + row * tree.rest_floats;
    Vector3<float> sum = vector_at<float>(tree.gaussians.sh0 + 3 * row) * SH_0;
    sum = sum + Vector3<float>{0.5f, 0.5f, 0.5f};
    UNROLL
    for (int k = 0; k < COUNT; ++k) sum = sum + vector_at<float>(rest + 3 * k) * basis[k];
    return {sum.x > 0.f ? sum.x : 0.f, sum.y > 0.f ? sum.y : 0.f, sum.z > 0.f ? sum.z : 0.f};
  }
};

template <int DEGREE>
MATH void trace_ray(const TraceArguments& args, long long index) {
  const Ray ray = load_ray(args, index);
  const RayColors<DEGREE> colors(ray);
  const long long count = args.count;
  Vector3<float> color = {0.f, 0.f, 0.f};
  float transmittance = 1.f, accumulated = 0.f, median = 0.f;
  int hits = 0;
  const auto blend = [&](int row, float distance, float alpha) {
    const float weight = alpha * transmittance, behind = transmittance - weight;
    if (!(behind > MIN_TRANSMITTANCE)) return false;
    color = color + colors.of(args.tree, row) * weight;
    accumulated += weight * distance;
    if (transmittance > 0.5f && behind <= 0.5f) median = distance;
    if (hits < args.remembered) args.hit_rows[hits * count + index] = row;
    transmittance = behind, ++hits;
    return behind >= args.least_light;
  };
  walk(args.tree, ray, args.near_distance, args.far_distance, blend);
  store_planar(args.results, count, index, color);
  store_planar(args.results + RAY_ALPHA * count, count, index,
               {1.f - transmittance, accumulated, median});
  if (args.hit_counts) args.hit_counts[index] = hits;
}

// What one hit adds to its Gaussian. Higher harmonic k gets the ray's basis[k] times `color`.
struct HitGradient {
  float frame[FRAME_FLOATS];
  float color[3];
  int row;
};

// Goes front to back again, and hands each hit's gradient to `add`.
template <int DEGREE, class Add>
MATH void trace_ray_backward(const TraceBackwardArguments& args, long long index, const Ray& ray,
                             const RayColors<DEGREE>& colors, Add add) {
  constexpr int REST_FLOATS = 3 * RayColors<DEGREE>::COUNT;
  const TraceArguments& forward = args.forward;
  const Tree& tree = forward.tree;
  const long long count = forward.count;
  const auto result = [&](int i) { return forward.results[i * count + index]; };
  const auto gradient = [&](int i) { return args.result_gradients[i * count + index]; };
  const Vector3<float> d_color = load_planar(args.result_gradients, count, index);
  const float d_accumulated = gradient(RAY_DISTANCE), d_median = gradient(RAY_MEDIAN);
  float light_behind = dot(d_color, load_planar(forward.results, count, index)) +
                       d_accumulated * result(RAY_DISTANCE) +
                       gradient(RAY_ALPHA) * (result(RAY_ALPHA) - 1.f);
  float transmittance = 1.f, d_basis[REST_FLOATS / 3 + 1] = {};
  Vector3<float> d_origin = {0.f, 0.f, 0.f}, d_direction = d_origin;

  const auto differentiate = [&](long long row) {
    const float* frame = tree.frames + row * FRAME_FLOATS;
    const Meeting<float> m = meet<float>(ray, tree.surfels, [&](int i) { return frame[i]; });
    const float unclamped = lane_of(power_of_two(Wide(m.log_alpha)), 0);
    const float alpha = unclamped < MAX_ALPHA ? unclamped : MAX_ALPHA;
    const float weight = alpha * transmittance, behind = transmittance - weight;
    const Vector3<float> color = colors.of(tree, row);
    const float own_light = weight * (dot(d_color, color) + d_accumulated * m.distance);
    light_behind -= own_light;
    const float d_log_alpha =
        alpha < MAX_ALPHA ? own_light - light_behind * alpha / (1.f - alpha) : 0.f;
    const float d_distance =
        weight * d_accumulated + (transmittance > 0.5f && behind <= 0.5f ? d_median : 0.f);
    transmittance = behind;

    // `push` is the gradient to the ray's origin in the frame, and that to its direction is
    // distance * push + turn. Sliding along the ray does not change a peak's alpha.
    Vector3<float> push = m.point * -d_log_alpha, turn = {0.f, 0.f, 0.f};
    if (tree.surfels) {
      push.z = -(dot(push, m.direction) + d_distance) / m.direction.z;
    } else {
      const float share = -d_distance / dot(m.direction, m.direction);
      push = push + m.direction * share, turn = m.point * share;
    }
    const Matrix3<float> map = {
        {vector_at<float>(frame), vector_at<float>(frame + 3), vector_at<float>(frame + 6)}};
    const Vector3<float> d_point = map.transposed_times(push);
    const float pull = sqrtf(dot(d_point, d_point));
    if (!(pull < LARGEST_FLOAT)) return;
    d_origin = d_origin + d_point;
    d_direction = d_direction + d_point * m.distance + map.transposed_times(turn);

    HitGradient hit;
    const Vector3<float> arm =
        ray.origin - vector_at<float>(frame + FRAME_MEAN) + ray.direction * m.distance;
    put_vector(hit.frame, arm * push.x + ray.direction * turn.x);
    put_vector(hit.frame + 3, arm * push.y + ray.direction * turn.y);
    put_vector(hit.frame + 6, arm * push.z + ray.direction * turn.z);
    put_vector(hit.frame + FRAME_MEAN, d_point * -1.f);
    hit.frame[FRAME_OPACITY] = d_log_alpha, hit.frame[FRAME_PULL] = pull * m.distance;
    hit.frame[FRAME_WEIGHT] = weight, hit.frame[FRAME_WEIGHT + 1] = 0.f;
    const Vector3<float> lit = {float(color.x > 0.f), float(color.y > 0.f), float(color.z > 0.f)};
    put_vector(hit.color, d_color * lit * weight);
    hit.row = int(row);
    const float* rest = tree.gaussians.sh_rest + row * tree.rest_floats;
    UNROLL
    for (int k = 0; k < REST_FLOATS / 3; ++k)
      d_basis[k] += dot(vector_at<float>(rest + 3 * k), vector_at<float>(hit.color));
    add(hit);
  };

  const int hits = forward.hit_counts[index];
  if (hits <= forward.remembered) {
    for (int i = 0; i < hits; ++i) differentiate(forward.hit_rows[i * count + index]);
  } else {
    int left = hits;
    walk(tree, ray, forward.near_distance, forward.far_distance, [&](int row, float, float) {
      differentiate(row);
      return --left > 0;
    });
  }

  if constexpr (DEGREE > 0) {
    // The basis's gradient goes in as the red coefficients of a Gaussian along the ray.
    Wide red[REST_FLOATS];
    UNROLL
    for (int k = 0; k < REST_FLOATS / 3; ++k) put_vector<Wide>(red + 3 * k, {d_basis[k], 0.f, 0.f});
    const Vector3<Wide> d = colors.along(ray.direction).mean_gradient(red, {1.f, 0.f, 0.f});
    const Vector3<float> turned = {lane_of(d.x, 0), lane_of(d.y, 0), lane_of(d.z, 0)};
    if (dot(turned, turned) < LARGEST_FLOAT) d_direction = d_direction + turned;
  }
  store_planar(args.origin_gradients, count, index, d_origin);
  store_planar(args.direction_gradients, count, index, d_direction);
}

// `add(address, amount)` is atomic where threads share rows.
template <int DEGREE, class Add>
MATH void add_hit(const TraceBackwardArguments& args, const HitGradient& hit,
                  const RayColors<DEGREE>& colors, Add add) {
  const long long row = hit.row;
  UNROLL
  for (int i = 0; i < FRAME_FLOATS; ++i)
    add(args.frame_gradients + row * FRAME_FLOATS + i, hit.frame[i]);
  float* rest = args.sh_rest_gradients + row * args.forward.tree.rest_floats;
  UNROLL
  for (int c = 0; c < 3; ++c) add(args.sh0_gradients + 3 * row + c, SH_0 * hit.color[c]);
  UNROLL
  for (int k = 0; k < colors.COUNT; ++k) {
    UNROLL
    for (int c = 0; c < 3; ++c) add(rest + 3 * k + c, colors.basis[k] * hit.color[c]);
  }
}
