// Volume rendering of one ray's samples, front to back, with Mip-NeRF 360's distortion.
#pragma once

#include "math/harmonics.h"
#include "math/ray_walk.h"

namespace fields {

constexpr float MOST_LOG_DENSITY = 15.f;
// While marching, a sample that weighs less is not worth the colour network.
constexpr float LEAST_SHADED_WEIGHT = 1e-5f;

struct MarkedSpan {
  float middle, length;

  MATH MarkedSpan(bool is_contracted, float start, float end) {
    if (is_contracted) start = mark_of(start), end = mark_of(end);
    middle = 0.5f * (start + end), length = end - start;
  }
};

MATH void composite_ray(const CompositeArguments& args, long long ray) {
  float sums[SEGMENT_FLOATS] = {}, transmittance = 1.f;
  for (long long n = args.firsts[ray]; n < args.firsts[ray + 1]; ++n) {
    const float start = args.starts[n], end = args.ends[n];
    const float clear = expf(-args.densities[n] * (end - start));
    const float weight = args.weights[n] = transmittance * (1.f - clear);
    const MarkedSpan span(args.is_contracted, start, end);
    transmittance *= clear;
    sums[6] += weight * (2.f * (span.middle * sums[3] - sums[5]) + weight * span.length / 3.f);
    if (args.colors) {
      UNROLL
      for (int c = 0; c < 3; ++c) sums[c] += weight * args.colors[3 * n + c];
    }
    sums[3] += weight, sums[4] += weight * 0.5f * (start + end), sums[5] += weight * span.middle;
  }
  UNROLL
  for (int i = 0; i < SEGMENT_FLOATS; ++i) args.segments[ray * SEGMENT_FLOATS + i] = sums[i];
}

MATH void composite_ray_backward(const CompositeBackwardArguments& args, long long ray) {
  const CompositeArguments& forward = args.forward;
  const float* sums = forward.segments + ray * SEGMENT_FLOATS;
  const float* d_sums = args.segment_gradients + ray * SEGMENT_FLOATS;
  const long long first = forward.firsts[ray], last = forward.firsts[ray + 1];
  // Transmittances wait where the gradients will go. One less the opacity would lose small ones.
  float transmittance = 1.f;
  for (long long n = first; n < last; ++n) {
    transmittance *= expf(-forward.densities[n] * (forward.ends[n] - forward.starts[n]));
    args.density_gradients[n] = transmittance;
  }
  float weight_behind = 0.f, marks_behind = 0.f, loss_behind = 0.f;
  for (long long n = last - 1; n >= first; --n) {
    const float start = forward.starts[n], end = forward.ends[n], weight = forward.weights[n];
    const MarkedSpan span(forward.is_contracted, start, end);
    const float spread =
        span.middle * (sums[3] - 2.f * weight_behind) - sums[5] + 2.f * marks_behind;
    float d_weight = d_sums[3] + d_sums[4] * 0.5f * (start + end) + d_sums[5] * span.middle +
                     d_sums[6] * 2.f * (spread + weight * span.length / 3.f);
    if (args.weight_gradients) d_weight += args.weight_gradients[n];
    if (forward.colors) {
      UNROLL
      for (int c = 0; c < 3; ++c) {
        d_weight += d_sums[c] * forward.colors[3 * n + c];
        args.color_gradients[3 * n + c] = d_sums[c] * weight;
      }
    }
    args.density_gradients[n] =
        (args.density_gradients[n] * d_weight - loss_behind) * (end - start);
    weight_behind += weight, marks_behind += weight * span.middle, loss_behind += weight * d_weight;
  }
}

// A ray in the fused kernel.
struct MarchedRay {
  RayWalk walk;
  RaySample sample;
  float transmittance, color[3], depth, median;
  int count;

  MATH void begin(const MarchArguments& args, int ray) {
    walk.begin(args.sampling, ray);
    transmittance = 1.f, color[0] = color[1] = color[2] = depth = median = 0.f, count = 0;
  }

  // Goes to the next sample, or else writes the ray's results and returns false.
  MATH bool advance(const MarchArguments& args) {
    if (transmittance >= args.least_transmittance && walk.advance(args.sampling, sample))
      return true;
    float* out = args.marched + (long long)walk.ray * MARCHED_FLOATS;
    out[0] = color[0], out[1] = color[1], out[2] = color[2];
    out[3] = 1.f - transmittance, out[4] = depth, out[5] = median;
    args.counts[walk.ray] = count;
    return false;
  }

  // Returns the sample's weight.
  MATH float absorb(const MarchArguments& args, float network_output) {
    const float density = expf(lesser(network_output - 1.f, MOST_LOG_DENSITY));
    const float left = transmittance * expf(-density * (sample.end - sample.start));
    const float weight = transmittance - left, middle = 0.5f * (sample.start + sample.end);
    if (transmittance > args.median_transmittance && left <= args.median_transmittance) {
      median = middle;
    }
    transmittance = left, depth += weight * middle, ++count;
    return weight;
  }
};

template <class Real>
MATH void direction_columns(const Real* direction, Real* columns) {
  const Harmonics<3, Real> harmonics(CameraState{}, {direction[0], direction[1], direction[2]});
  columns[0] = SH_0;
  UNROLL
  for (int i = 1; i < DIRECTION_COLUMNS; ++i) columns[i] = harmonics.basis[i - 1];
}

}  // namespace fields
