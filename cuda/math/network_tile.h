// A tile of rows on its way through a network, a layer at a time: forward, backward, and the second
// derivative. The Team does the work, and is one SIMD thread or a block of CUDA threads. It has
//   for_each, load, store        to go through a run of floats
//   copy                         some columns of rows, given functions from a row to its address
//   forward, backward            products with a layer's matrix and with its transpose
//   add_weight_gradients         deltasᵀ inputs; only the first `used` columns of deltas are not
//   zero
#pragma once

#include "math/network.h"

namespace fields {

template <class Team>
class NetworkTile {
  using Real = typename Team::Real;
  static constexpr int GRADIENT_BUFFERS = 2;
  const FieldNetwork& network_;
  float* const memory_;

 public:
  MATH NetworkTile(const FieldNetwork& network, float* memory)
      : network_(network), memory_(memory) {}

  // The memory that it needs. A second derivative has a second half, for the tangents.
  static MATH int floats(const FieldNetwork& network, bool is_second) {
    const bool keeps =
        keeps_argument(network.activation) || keeps_argument(network.output_activation);
    const int layers = network.hidden_layers + 1;
    const int buffers = GRADIENT_BUFFERS + 1 + (keeps ? 2 * layers : layers);
    return (is_second ? 2 : 1) * buffers * buffer_floats(network);
  }

  // What goes into a layer. Rows are as long as their layer is wide.
  MATH float* inputs(int layer = 0) const { return buffer(GRADIENT_BUFFERS + layer); }
  MATH float* outputs() const { return inputs(last() + 1); }

  // From `inputs` to `outputs`.
  MATH void run(int count) const {
    for (int index = 0; index <= last(); ++index) run_layer(index, padded(count));
  }

  // Writes rows of outputs, or of their tangents, from the row `first` of `to` on.
  MATH void store(const float* from, int count, int columns, float* to, long long first) const {
    Team::copy(count, columns, rows_of(from, network_.outputs), rows_of(to, columns, first));
  }

  MATH void forward(const NetworkArguments& args, long long first, int count) const {
    load_inputs(args, first, count);
    run(count);
    store(outputs(), count, args.output_columns, args.outputs, first);
  }

  MATH void backward(const NetworkBackwardArguments& args, long long first, int count) const {
    const int rows = padded(count), columns = args.forward.output_columns;
    const int own = args.forward.input_columns, all = network_.inputs;
    load_inputs(args.forward, first, count);
    if (args.directions) load(args.directions, first, count, own, tangent_of(inputs()), all);
    const bool needs_outputs = args.tangents || network_.output_activation != ACTIVATION_NONE;
    for (int index = 0; index < last() + needs_outputs; ++index) {
      run_layer(index, rows);
      if (args.directions) run_tangents(index, rows);
    }
    if (args.tangents) store(tangent_of(outputs()), count, columns, args.tangents, first);

    load(args.output_gradients, first, count, columns, buffer(0), network_.outputs);
    const float* found = args.directions ? propagate_second(args, rows) : propagate(args, rows);
    if (args.input_gradients) {
      Team::copy(count, own, rows_of(found, all), rows_of(args.input_gradients, own, first));
    }
    if (args.ray_input_gradients) {
      Team::copy(count, all - own, rows_of(found + own, all),
                 rows_of(args.ray_input_gradients, all - own, first));
    }
  }

 private:
  static MATH int buffer_floats(const FieldNetwork& network) {
    const int end = network.inputs > network.outputs ? network.inputs : network.outputs;
    return NETWORK_TILE_ROWS * (network.width > end ? network.width : end);
  }

  static MATH int padded(int rows) {
    return (rows + Team::ROW_STEP - 1) / Team::ROW_STEP * Team::ROW_STEP;
  }

  template <class Float>
  static MATH auto rows_of(Float* matrix, int columns, long long first = 0) {
    return [=](int n) { return matrix + (first + n) * columns; };
  }

  MATH int last() const { return network_.hidden_layers; }
  MATH float* buffer(int number) const { return memory_ + number * buffer_floats(network_); }
  MATH float* tangent_of(float* values) const { return values + floats(network_, false); }

  MATH int activation_of(int index) const {
    return index == last() ? network_.output_activation : network_.activation;
  }

  // A layer's sums. Most activations replace them with their results.
  MATH float* kept(int index) const {
    return keeps_argument(activation_of(index)) ? inputs(last() + 2 + index) : inputs(index + 1);
  }

  // Calls `visit(activation, i)` over a layer's outputs. The commonest activation gets a loop of
  // its own, without the switch.
  template <class Visit>
  MATH void for_each_output(int index, int rows, Visit visit) const {
    const int activation = activation_of(index), count = rows * layer_of(network_, index).outputs;
    if (activation == ACTIVATION_RELU) {
      Team::for_each(count, [=](int i) { visit(ACTIVATION_RELU, i); });
    } else if (activation != ACTIVATION_NONE) {
      Team::for_each(count, [=](int i) { visit(activation, i); });
    }
  }

  static MATH void clear(float* values, int count) {
    Team::for_each(count, [=](int i) { Team::store(Real(0.f), values + i); });
  }

  // Rows of `columns` into rows of `wide`. The padding is zero, so it adds to no gradient.
  static MATH void load(const float* from, long long first, int count, int columns, float* to,
                        int wide) {
    if (columns < wide || count < padded(count)) clear(to, padded(count) * wide);
    Team::copy(count, columns, rows_of(from, columns, first), rows_of(to, wide));
  }

  MATH void load_inputs(const NetworkArguments& args, long long first, int count) const {
    const int own = args.input_columns, shared = network_.inputs - own;
    load(args.inputs, first, count, own, inputs(), network_.inputs);
    const auto of_ray = [&](int n) {
      return rows_of(args.ray_inputs, shared)(args.rays[first + n]);
    };
    if (shared) Team::copy(count, shared, of_ray, rows_of(inputs() + own, network_.inputs));
  }

  MATH void run_layer(int index, int rows) const {
    float *sums = kept(index), *results = inputs(index + 1);
    Team::forward(network_, layer_of(network_, index), rows, inputs(index), false, sums);
    for_each_output(index, rows, [=](int activation, int i) {
      Team::store(activated(activation, Team::load(sums + i)), results + i);
    });
  }

  MATH void run_tangents(int index, int rows) const {
    float* sums = tangent_of(kept(index));
    Team::forward(network_, layer_of(network_, index), rows, tangent_of(inputs(index)), true, sums);
    times_slopes(index, rows, sums, tangent_of(inputs(index + 1)));
  }

  MATH void times_slopes(int index, int rows, const float* from, float* to) const {
    const float* y = kept(index);
    for_each_output(index, rows, [=](int activation, int i) {
      Team::store(deactivated(activation, Team::load(from + i), Team::load(y + i)), to + i);
    });
  }

  // Takes `deltas`, the gradients of a layer's sums, to its weights, and to `earlier` if given.
  MATH void pass_back(const NetworkBackwardArguments& args, int index, int rows,
                      const float* deltas, const float* layer_inputs, float* earlier) const {
    const Layer layer = layer_of(network_, index);
    const int used = index == last() ? args.forward.output_columns : layer.outputs;
    if (args.weight_gradients) {
      Team::add_weight_gradients(layer, rows, used, deltas, layer_inputs, args.weight_gradients);
    }
    if (earlier) Team::backward(network_, layer, rows, used, deltas, earlier);
  }

  // The gradients of a layer's outputs. Layers take turns in the two buffers, the last in the
  // first.
  MATH float* gradients(int index) const { return buffer((last() - index) % GRADIENT_BUFFERS); }

  MATH float* earlier_gradients(const NetworkBackwardArguments& args, int index) const {
    return index || args.input_gradients || args.ray_input_gradients ? gradients(index - 1)
                                                                     : nullptr;
  }

  // Returns the inputs' gradients.
  MATH const float* propagate(const NetworkBackwardArguments& args, int rows) const {
    for (int index = last(); index >= 0; --index) {
      times_slopes(index, rows, gradients(index), gradients(index));
      pass_back(args, index, rows, gradients(index), inputs(index), earlier_gradients(args, index));
    }
    return gradients(-1);
  }

  // The given gradients are those of the tangents, and go back as above. Where an activation is
  // curved its slope depends on the values, so from there on the values have gradients as well.
  MATH const float* propagate_second(const NetworkBackwardArguments& args, int rows) const {
    bool values_matter = false;
    for (int index = last(); index >= 0; --index) {
      float *of_tangents = gradients(index), *of_values = tangent_of(of_tangents);
      if (is_curved(activation_of(index))) {
        const float *kept_values = kept(index), *kept_tangents = tangent_of(kept(index));
        for_each_output(index, rows, [=](int activation, int i) {
          const Real y = Team::load(kept_values + i), gradient = Team::load(of_tangents + i);
          const Real slope = deactivated(activation, Real(1.f), y);
          const Real bend = slope_change(activation, y) * Team::load(kept_tangents + i) * gradient;
          Team::store(values_matter ? bend + slope * Team::load(of_values + i) : bend,
                      of_values + i);
          Team::store(slope * gradient, of_tangents + i);
        });
        values_matter = true;
      } else {
        times_slopes(index, rows, of_tangents, of_tangents);
        if (values_matter) times_slopes(index, rows, of_values, of_values);
      }
      pass_back(args, index, rows, of_tangents, tangent_of(inputs(index)),
                index ? gradients(index - 1) : nullptr);
      if (!values_matter) continue;
      float* earlier = earlier_gradients(args, index);
      pass_back(args, index, rows, of_values, inputs(index),
                earlier ? tangent_of(earlier) : nullptr);
    }
    if (!values_matter) clear(tangent_of(gradients(-1)), rows * network_.inputs);
    return tangent_of(gradients(-1));
  }
};

}  // namespace fields
