// Adam for tables of which a batch touches a part, and the choice of learned probes.
#pragma once

#include "arguments/fields.h"
#include "math/update.h"

namespace fields {

template <class Real>
MATH void sparse_adam_step(const SparseAdamArguments& args, Real gradient, Real& value, Real& first,
                           Real& second) {
  Real new_value = value, new_first = first, new_second = second;
  adam_step(args.settings, args.rate, gradient, new_value, new_first, new_second);
  const auto moves = (gradient != 0.f) & is_finite(gradient * gradient);
  value = select(moves, new_value, value);
  first = select(moves, new_first, first);
  second = select(moves, new_second, second);
}

// One slot's update, from the gradients of its shares. Returns the probe that it now chooses.
template <int COUNT, class Real>
MATH Real probe_step(const SparseAdamArguments& args, const Real* gradients, Real* shares,
                     Real* logits, Real* first, Real* second) {
  Real mean = 0.f, best = -LARGEST_FLOAT, chosen = 0.f, total = 0.f;
  UNROLL
  for (int k = 0; k < COUNT; ++k) mean = mean + shares[k] * gradients[k];
  UNROLL
  for (int k = 0; k < COUNT; ++k) {
    sparse_adam_step(args, shares[k] * (gradients[k] - mean), logits[k], first[k], second[k]);
    chosen = select(logits[k] > best, float(k), chosen);
    best = maximum(logits[k], best);
  }
  UNROLL
  for (int k = 0; k < COUNT; ++k) shares[k] = exponential(logits[k] - best);
  UNROLL
  for (int k = 0; k < COUNT; ++k) total = total + shares[k];
  const Real scale = 1.f / total;
  UNROLL
  for (int k = 0; k < COUNT; ++k) shares[k] = shares[k] * scale;
  return chosen;
}

}  // namespace fields
