// Kernels that change parameters: Adam on its own, Adam inside the projection's backward pass, and
// the noise of MCMC training.
#include "kernels.h"
#include "math/perturb.h"
#include "update_rows.h"

namespace {

// A run of parameters with their moments.
struct Span {
  float *values, *first, *second;

  MATH Span operator+(size_t by) const { return {values + by, first + by, second + by}; }
};

struct SpanLanes {
  Lanes value, first, second;

  MATH explicit SpanLanes(Span span)
      : value(Lanes::load(span.values)),
        first(Lanes::load(span.first)),
        second(Lanes::load(span.second)) {}
  MATH void store(Span span) const {
    value.store(span.values), first.store(span.first), second.store(span.second);
  }
};

// Applies `change(gradient, lanes)` to `count` parameters.
template <class Change>
MATH void change_span(Span span, const float* gradients, size_t count, Change change) {
  if (count < LANES) {
    float padded[4][LANES] = {};
    const float* from[4] = {span.values, span.first, span.second, gradients};
    for (int i = 0; i < 4; ++i) std::copy_n(from[i], count, padded[i]);
    const Span copy = {padded[0], padded[1], padded[2]};
    SpanLanes lanes(copy);
    change(Lanes::load(padded[3]), lanes);
    lanes.store(copy);
    float* to[3] = {span.values, span.first, span.second};
    for (int i = 0; i < 3; ++i) std::copy_n(padded[i], count, to[i]);
    return;
  }
  // The last vector may overlap the one before, so it is read first and written last.
  const size_t last = count - LANES;
  SpanLanes tail(span + last);
  for (size_t i = 0; i < last; i += LANES) {
    SpanLanes lanes(span + i);
    change(Lanes::load(gradients + i), lanes);
    lanes.store(span + i);
  }
  change(Lanes::load(gradients + last), tail);
  tail.store(span + last);
}

MATH void adam_span(Span span, const float* gradients, size_t count, AdamSettings settings,
                    float rate) {
  change_span(span, gradients, count, [&](Lanes gradient, SpanLanes& p) {
    adam_step(settings, rate, gradient, p.value, p.first, p.second);
  });
}

using Column = float* GaussianColumns::*;

MATH Span span_of(const UpdateArguments& args, Column column) {
  return {args.forward.gaussians.*column, args.first_moments.*column, args.second_moments.*column};
}

template <int WIDTH>
MATH void update_column(const UpdateArguments& args, RowBatch batch, Column column, float rate,
                        const Lanes* gradients) {
  static constexpr float ZEROS[LANES * WIDTH] = {};
  float rows[LANES * WIDTH];
  if (gradients) store_rows<WIDTH>(gradients, rows);
  const Span span = span_of(args, column) + batch.first * WIDTH;
  if (batch.size == LANES) {
    adam_span(span, gradients ? rows : ZEROS, LANES * WIDTH, args.step->adam, rate);
  } else {
    const size_t count = std::min<size_t>(batch.size, LANES - 1) * WIDTH;
    adam_span(span, gradients ? rows : ZEROS, count, args.step->adam, rate);
  }
}

template <int DEGREE>
MATH void update_dense_columns(const UpdateArguments& args, RowBatch batch,
                               const BatchGradient<DEGREE>& gradient) {
  const StepState& step = *args.step;
  const bool penalised = (step.opacity_penalty != 0.f || step.scale_penalty != 0.f) &&
                         (step.penalize_unseen || any_lane(gradient.visible));
  const bool dense = penalised || !gradient.is_zero;
  GaussianRow<Lanes> d = {{0.f, 0.f, 0.f}, {0.f, 0.f, 0.f}, {0.f, 0.f, 0.f, 0.f}, 0.f};
  Lanes d_sh0[3] = {0.f, 0.f, 0.f};
  if (!gradient.is_zero) d = gradient.row.geometry, gradient.expand_sh0(d_sh0);
  if (penalised)
    add_penalties(step, load_geometry(args.forward.gaussians, batch), gradient.visible, d);

  using C = GaussianColumns;
  update_column<3>(args, batch, &C::means, step.rates[0], dense ? d.mean : nullptr);
  update_column<3>(args, batch, &C::scales, step.rates[1], dense ? d.scale : nullptr);
  update_column<4>(args, batch, &C::quaternions, step.rates[2], dense ? d.quaternion : nullptr);
  update_column<1>(args, batch, &C::opacities, step.rates[3], dense ? &d.opacity : nullptr);
  update_column<3>(args, batch, &C::sh0, step.rates[4], dense ? d_sh0 : nullptr);
}

// Rows without a colour gradient are left alone, and catch up when they next get one.
template <int DEGREE>
MATH void update_rest_harmonics(const UpdateArguments& args, RowBatch batch,
                                const BatchGradient<DEGREE>& gradient, const MissedSteps* missed) {
  constexpr int FLOATS = BatchGradient<DEGREE>::REST_FLOATS;
  static constexpr float ZEROS[FLOATS] = {};
  int* missed_steps = args.missed_steps + batch.first;
  float rows[LANES * FLOATS];
  unsigned due = 0;
  if (!gradient.is_zero) {
    const Lanes* d = gradient.row.color;
    due = lane_bits((d[0] != 0.f) | (d[1] != 0.f) | (d[2] != 0.f));
    gradient.expand_rest(rows);
  }
  for (int lane = 0; lane < batch.size; ++lane) {
    due |= unsigned(++missed_steps[lane] >= MAX_MISSED_STEPS) << lane;
  }
  const AdamSettings settings = args.step->adam;
  const float rate = args.step->rates[5];
  const Span column = span_of(args, &GaussianColumns::sh_rest);
  for_each_bit(due, [&](int lane) {
    const MissedSteps owed = missed[missed_steps[lane] - 1];
    missed_steps[lane] = 0;
    change_span(column + (batch.first + lane) * args.forward.rest_floats,
                gradient.is_zero ? ZEROS : rows + lane * FLOATS, FLOATS,
                [&](Lanes d, SpanLanes& p) {
                  catch_up(settings, owed, p.value, p.first, p.second);
                  adam_step(settings, rate, d, p.value, p.first, p.second);
                });
  });
}

template <int COUNT>
MATH void prefetch_span(Span span) {
  prefetch_floats<COUNT>(span.values);
  prefetch_floats<COUNT>(span.first), prefetch_floats<COUNT>(span.second);
}

// The update waits mostly for memory, so it asks for a later batch while it works on this one.
template <int DEGREE>
MATH void prefetch_batch(const UpdateArguments& args, size_t first) {
  if (first + 4 * LANES > size_t(args.forward.count)) return;
  using C = GaussianColumns;
  for (const Column column : {&C::means, &C::scales, &C::sh0})
    prefetch_span<3 * LANES>(span_of(args, column) + 3 * first);
  prefetch_span<4 * LANES>(span_of(args, &C::quaternions) + 4 * first);
  prefetch_span<LANES>(span_of(args, &C::opacities) + first);
  prefetch_floats<SPLAT_FLOATS * LANES>(args.forward.splats + SPLAT_FLOATS * first);
  prefetch_floats<3 * LANES>(args.color_gradients + 3 * (first + 3 * LANES));
  const unsigned colored = colored_lanes(args.color_gradients, first);
  if (!colored) return;
  prefetch_floats<SPLAT_FLOATS * LANES>(args.splat_gradients + SPLAT_FLOATS * first);
  prefetch_floats<3 * LANES>(args.forward.colors + 3 * first);
  for_each_bit(colored, [&](int lane) {
    prefetch_span<BatchGradient<DEGREE>::REST_FLOATS>(span_of(args, &C::sh_rest) +
                                                      (first + lane) * args.forward.rest_floats);
  });
}

}  // namespace

void adam(const AdamArguments& args) {
  constexpr size_t PER_TASK = 16384;
  const Span all = {args.values, args.first_moments, args.second_moments};
  parallel_for(int((args.count + PER_TASK - 1) / PER_TASK), [&](int task) {
    const size_t begin = task * PER_TASK, count = std::min<size_t>(PER_TASK, args.count - begin);
    adam_span(all + begin, args.gradients + begin, count, args.settings, args.rate);
  });
}

void update(const UpdateArguments& args) {
  MissedSteps missed[MAX_MISSED_STEPS];
  double first_decay = 1, second_decay = 1;
  for (int k = 0; k < MAX_MISSED_STEPS; ++k) {
    missed[k] = {args.step->drift[k], float(first_decay), float(second_decay)};
    first_decay *= args.step->adam.beta1, second_decay *= args.step->adam.beta2;
  }
  BackwardSums sums(args.forward, args.camera_gradients);
  with_sh_degree(args.forward.sh_degree, [&](auto degree) {
    parallel_batches(args.forward.count, [&](RowBatch batch) {
      constexpr int DEGREE = decltype(degree)::value;
      prefetch_batch<DEGREE>(args, batch.first + LANES);
      const BatchGradient<DEGREE> gradient(args.forward, args.splat_gradients, args.color_gradients,
                                           batch, sums);
      record_statistics(args, batch, gradient);
      update_dense_columns(args, batch, gradient);
      if constexpr (DEGREE > 0) update_rest_harmonics(args, batch, gradient, missed);
    });
  });
  sums.finish();
  ++args.status->completed_steps;
}

void perturb(const PerturbArguments& args) {
  parallel_batches(args.count, [&](RowBatch batch) {
    Lanes logit, mean[3];
    batch.load<1>(args.gaussians.opacities, &logit);
    const unsigned moving = lane_bits(noise_gate(sigmoid(logit)) >= MIN_NOISE_GATE);
    if (!moving) return;
    float noise[3][LANES] = {};
    for_each_bit(moving, [&](int lane) {
      for (int axis = 0; axis < 3; ++axis) {
        noise[axis][lane] = random_normal(args.seed, 3 * (batch.first + lane) + axis);
      }
    });
    const Vector3<Lanes> step = {Lanes::load(noise[0]), Lanes::load(noise[1]),
                                 Lanes::load(noise[2])};
    const Gaussian<Lanes> gaussian = activate(load_geometry(args.gaussians, batch), false);
    put_vector(mean, perturbed_mean(gaussian, step, args.strength));
    batch.store<3>(mean, args.gaussians.means);
  });
}
