// The layers and activations of a small network.
#pragma once

#include "arguments/fields.h"
#include "math/real.h"

namespace fields {

// `start` is where the layer's weights begin; one past the last layer, it is their count.
struct Layer {
  int inputs, outputs, start;
};

MATH Layer layer_of(const FieldNetwork& network, int index) {
  const int width = network.width, last = network.hidden_layers;
  if (index == 0) return {network.inputs, width, 0};
  const int start = width * (network.inputs + width * ((index < last ? index : last) - 1));
  return {width, index < last ? width : network.outputs,
          start + (index > last ? width * network.outputs : 0)};
}

MATH int weight_count(const FieldNetwork& network) {
  return layer_of(network, network.hidden_layers + 1).start;
}

// As in tiny-cuda-nn, whose smooth rectifiers are ten times as sharp as the textbook's.
constexpr float LEAK = 0.01f, SHARPNESS = 10.f;

// Good to 2e-7 plus the rounding of x. CUDA's own needs a stack for angles that never occur here.
template <class Real>
MATH Real sine(Real x) {
  const Real halves = round_down(multiply_add(x, 0.318309886f, 0.5f));
  const Real rest = multiply_add(halves, -9.67653590e-4f, multiply_add(halves, -3.140625f, x));
  Real series = 1.f;
  UNROLL
  for (int k = 10; k > 0; k -= 2)
    series = multiply_add(rest * rest * (-1.f / (k * k + k)), series, 1.f);
  return select(halves > 2.f * round_down(0.5f * halves), -rest, rest) * series;
}

template <class Real>
MATH Real activated(int activation, Real x) {
  const Real sharp = SHARPNESS * x;
  switch (activation) {
    case ACTIVATION_RELU:
      return maximum(x, 0.f);
    case ACTIVATION_LEAKYRELU:
      return maximum(LEAK * x, x);
    case ACTIVATION_EXPONENTIAL:
      return exponential(x);
    case ACTIVATION_SIGMOID:
      return sigmoid(x);
    case ACTIVATION_TANH:
      return 2.f * sigmoid(2.f * x) - 1.f;
    case ACTIVATION_SOFTPLUS:
      return maximum(x, 0.f) +
             LN_2 / SHARPNESS * logarithm2(1.f + exponential(negative_absolute(sharp)));
    case ACTIVATION_SQUAREPLUS:
      return 0.5f / SHARPNESS * (sharp + square_root(sharp * sharp + 4.f));
    case ACTIVATION_SINE:
      return sine(x);
  }
  return x;
}

// A sine's result does not tell its slope, so the functions below take its argument for `y`.
MATH bool keeps_argument(int activation) { return activation == ACTIVATION_SINE; }

// The gradient before an activation, from the gradient after it and its result `y`.
template <class Real>
MATH Real deactivated(int activation, Real gradient, Real y) {
  const Real sharp = SHARPNESS * y;
  switch (activation) {
    case ACTIVATION_RELU:
      return keep_if(y > 0.f, gradient);
    case ACTIVATION_LEAKYRELU:
      return select(y > 0.f, gradient, LEAK * gradient);
    case ACTIVATION_EXPONENTIAL:
      return gradient * y;
    case ACTIVATION_SIGMOID:
      return gradient * y * (1.f - y);
    case ACTIVATION_TANH:
      return gradient * (1.f - y * y);
    case ACTIVATION_SOFTPLUS:
      return gradient * (1.f - exponential(-sharp));
    case ACTIVATION_SQUAREPLUS:
      return gradient * sharp * sharp / (sharp * sharp + 1.f);
    case ACTIVATION_SINE:
      return gradient * sine(y + 1.57079633f);
  }
  return gradient;
}

MATH bool is_curved(int activation) { return activation > ACTIVATION_LEAKYRELU; }

// The derivative of a curved activation's slope with respect to `y`.
template <class Real>
MATH Real slope_change(int activation, Real y) {
  const Real sharp = SHARPNESS * y, spread = sharp * sharp + 1.f;
  switch (activation) {
    case ACTIVATION_SIGMOID:
      return 1.f - 2.f * y;
    case ACTIVATION_TANH:
      return -2.f * y;
    case ACTIVATION_SOFTPLUS:
      return SHARPNESS * exponential(-sharp);
    case ACTIVATION_SQUAREPLUS:
      return quotient(2.f * SHARPNESS * sharp, spread * spread);
    case ACTIVATION_SINE:
      return -sine(y);
  }
  return 1.f;  // of the exponential
}

}  // namespace fields
