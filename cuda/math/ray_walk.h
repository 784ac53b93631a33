// Walking along one ray from sample to sample.
#pragma once

#include "arguments/volumes.h"
#include "math/real.h"

namespace fields {

// These return `b` where `a` is NaN, and need no call into the C library.
MATH float lesser(float a, float b) { return a < b ? a : b; }
MATH float greater(float a, float b) { return a > b ? a : b; }

// Marks run from 0 to 1: evenly in distance up to 1, and evenly in its inverse beyond.
MATH float mark_of(float distance) {
  return distance < 1.f ? 0.5f * distance : 1.f - 0.5f / distance;
}
MATH float distance_of(float mark) { return mark < 0.5f ? 2.f * mark : 0.5f / (1.f - mark); }

struct RaySample {
  float point[3], start, end;
};

struct RayWalk {
  float origin[3], direction[3], shift;
  int ray, next, last;

  MATH void begin(const RaySampling& sampling, int index) {
    const float* values = sampling.rays + (long long)index * FIELD_RAY_FLOATS;
    float near = values[6], far = values[7];
    UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      origin[axis] = values[axis], direction[axis] = values[3 + axis];
      const float inverse = 1.f / direction[axis];
      const float low = (-1.f - origin[axis]) * inverse, high = (1.f - origin[axis]) * inverse;
      near = greater(lesser(low, high), near), far = lesser(greater(low, high), far);
    }
    ray = index, next = 0, last = sampling.intervals;
    if (sampling.edges) return;
    shift = sampling.shifts[index];
    // No ray is longer in the cube than its diagonal, whatever numbers it was given.
    next = step_at(sampling, near), last = step_at(sampling, lesser(far, near + 3.5f));
  }

  // False once there is no further sample.
  MATH bool advance(const RaySampling& sampling, RaySample& sample) {
    if (sampling.edges) return next < last && (between_edges(sampling, sample), true);
    while (next < last) {
      const float distance = (next + shift) * sampling.step, cells = sampling.resolution;
      float within[3];
      int cell = 0;
      UNROLL
      for (int axis = 2; axis >= 0; --axis) {
        const float unit = 0.5f + 0.5f * (origin[axis] + distance * direction[axis]);
        sample.point[axis] = lesser(greater(unit, 0.f), 1.f);
        const int index = int(lesser(sample.point[axis] * cells, cells - 1.f));
        within[axis] = sample.point[axis] * cells - index;
        cell = cell * sampling.resolution + index;
      }
      const int clearance = sampling.clearance[cell];
      if (clearance == 0) {
        sample.start = distance - 0.5f * sampling.step, sample.end = sample.start + sampling.step;
        ++next;
        return true;
      }
      float free = cells;
      UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const float ahead = clearance - (direction[axis] > 0.f ? within[axis] : 1.f - within[axis]);
        free = lesser(ahead / fabsf(direction[axis]), free);
      }
      // A little short, so that rounding never skips a sample of the next cell.
      next += 1 + int(greater(free * (2.f / (cells * sampling.step)) - 0.01f, 0.f));
    }
    return false;
  }

 private:
  MATH int step_at(const RaySampling& sampling, float distance) const {
    return int(ceilf(lesser(greater(distance / sampling.step - shift, -1e9f), 1e9f)));
  }

  // Space beyond the cube from -1 to 1 is drawn into a shell as thick as half that cube.
  MATH void between_edges(const RaySampling& sampling, RaySample& sample) {
    const float* edges = sampling.edges + (long long)ray * (sampling.intervals + 1) + next++;
    sample.start = distance_of(edges[0]), sample.end = distance_of(edges[1]);
    float reach = 1.f;
    UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      sample.point[axis] = origin[axis] + 0.5f * (sample.start + sample.end) * direction[axis];
      reach = greater(fabsf(sample.point[axis]), reach);
    }
    const float inverse = 1.f / reach, scale = 0.25f * (2.f - inverse) * inverse;
    UNROLL
    for (int axis = 0; axis < 3; ++axis) sample.point[axis] = 0.5f + scale * sample.point[axis];
  }
};

MATH void list_ray(const ListSamplesArguments& args, int ray) {
  if (args.firsts[ray] == args.firsts[ray + 1]) return;
  RayWalk walk;
  walk.begin(args.sampling, ray);
  RaySample sample = {};
  for (long long n = args.firsts[ray]; n < args.firsts[ray + 1]; ++n) {
    // The kernel that counted may have rounded otherwise. A sample of no length is harmless.
    if (!walk.advance(args.sampling, sample)) sample.start = sample.end;
    UNROLL
    for (int axis = 0; axis < 3; ++axis) args.points[3 * n + axis] = sample.point[axis];
    args.starts[n] = sample.start, args.ends[n] = sample.end, args.rays[n] = ray;
  }
}

MATH void resample_ray(const ResampleArguments& args, long long ray) {
  const float* edges = args.edges + ray * (args.intervals + 1);
  const float* weights = args.weights + ray * args.intervals;
  const float even = args.even_share / args.intervals;
  float total = 0.f, before = 0.f;
  for (int i = 0; i < args.intervals; ++i) total += weights[i] + even;
  for (int k = 0, i = 0; k <= args.new_intervals; ++k) {
    const float wanted = total * (k + args.shifts[ray]) / (args.new_intervals + 1);
    while (i < args.intervals - 1 && before + weights[i] + even <= wanted) {
      before += weights[i++] + even;
    }
    const float share = lesser((wanted - before) / (weights[i] + even), 1.f);
    args.new_edges[ray * (args.new_intervals + 1) + k] =
        edges[i] + share * (edges[i + 1] - edges[i]);
  }
}

}  // namespace fields
