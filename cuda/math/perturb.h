// The noise of MCMC training. It is a pure function of the seed and the row, so that it is the same
// on any number of threads and after a resume.
#pragma once

#include "math/gaussian.h"

constexpr float DEAD_OPACITY = 0.005f;

// 1 for dead Gaussians, falling steeply to 0 as they become opaque.
template <class Real>
MATH Real noise_gate(Real opacity) {
  return sigmoid(100.f * (DEAD_OPACITY - opacity));
}

// Gaussians whose gate is below this would not move by a representable amount.
constexpr float MIN_NOISE_GATE = 1e-12f;

// Element `index` of the SplitMix64 sequence that starts at `seed`.
MATH unsigned long long random_bits(unsigned long long seed, unsigned long long index) {
  unsigned long long z = seed + (index + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return z ^ (z >> 31);
}

// The sum of eight uniform bytes, centred and scaled: close to a standard normal, and cheap.
MATH float random_normal(unsigned long long seed, unsigned long long index) {
  const unsigned long long bits = random_bits(seed, index), low_bytes = 0x00FF00FF00FF00FFull;
  const unsigned long long pairs = (bits & low_bytes) + ((bits >> 8) & low_bytes);
  const int sum = int((pairs * 0x0001000100010001ull) >> 48);
  return (sum - 1020) * (1.f / 209.02153f);
}

// The mean after a step of `strength` times the covariance applied to `noise`.
template <class Real>
MATH Vector3<Real> perturbed_mean(const Gaussian<Real>& g, Vector3<Real> noise, float strength) {
  const Vector3<Real> local = g.rotation.transposed_times(noise) * g.scale * g.scale;
  const Real gate = noise_gate(g.opacity);
  return g.mean + g.rotation.times(local) * keep_if(gate >= MIN_NOISE_GATE, gate * strength);
}
