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
  }
  return x;
}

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
  }
  return gradient;
}

}  // namespace fields
