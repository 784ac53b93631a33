// Arguments of the kernels of neural fields: feature grids, small networks, and their optimiser.
#pragma once

#include "arguments/update.h"

constexpr int FIELD_THREADS = 128;
constexpr int POINTS_IN_A_ROW = 8;       // for each thread of a grid's backward pass
constexpr int NETWORK_COLUMN_STEP = 16;  // a layer's columns are a multiple of it
constexpr int NETWORK_TILE_ROWS = 64;
constexpr int NETWORK_TILE_THREADS = 256;

constexpr int ACTIVATION_NONE = 0;
constexpr int ACTIVATION_RELU = 1;
constexpr int ACTIVATION_LEAKYRELU = 2;
constexpr int ACTIVATION_EXPONENTIAL = 3;
constexpr int ACTIVATION_SIGMOID = 4;
constexpr int ACTIVATION_TANH = 5;
constexpr int ACTIVATION_SOFTPLUS = 6;
constexpr int ACTIVATION_SQUAREPLUS = 7;
constexpr int ACTIVATION_SINE = 8;

// A count that is hashed into is a power of two.
struct GridLevel {
  float scale;
  unsigned side;  // vertices along an axis, where they are numbered in order and not hashed
  unsigned first_row;
  unsigned rows;
  int hashes_rows;
  unsigned first_slot;
  unsigned slots;  // of learned probes; 0 where the level has none
  int hashes_slots;
};

struct FieldGrid {
  const GridLevel* levels;
  const float* table;            // [rows, features]
  const unsigned char* offsets;  // [slots]: the probe that each slot has chosen
  // The same grid inside the unit cube, with some levels' probes looked up beforehand. May be null.
  const GridLevel* resolved_levels;
  const float* resolved_table;
  int dimensions;
  int level_count;
  int features;
  int probes;
  int is_smooth;
};

struct EncodeArguments {
  FieldGrid grid;
  const float* points;  // [N, dimensions], in the unit cube
  float* encoded;       // [N, columns]; columns beyond the levels' are left as they are
  int count;
  int columns;
};

// Gradients are added to, and may be null. Only the probe that was read gets one, but the shares,
// which are the softmax of the probes' logits, get theirs as if their mixture had been read.
//
// With `directions` it is the second derivative: the backward pass, not of the encoding, but of its
// `tangents`, which are how it changes as the points move in those directions.
struct EncodeBackwardArguments {
  EncodeArguments forward;
  const float* encoded_gradients;
  float* table_gradients;
  float* share_gradients;  // [slots, probes]; only with the table's
  float* point_gradients;
  const float* directions;  // [N, dimensions]; may be null
  float* tangents;          // [N, columns], as `encoded`; may be null
};

struct FieldNetwork {
  const float* weights;  // each layer's [outputs, inputs] in turn; there are no biases
  float* packed;         // as many floats of scratch, for the weights in the back end's own order
  int inputs;
  int width;
  int hidden_layers;
  int outputs;
  int activation;
  int output_activation;
};

// Row n's inputs are `inputs[n]` followed by `ray_inputs[rays[n]]`.
struct NetworkArguments {
  FieldNetwork network;
  const float* inputs;      // [N, input_columns]
  const float* ray_inputs;  // [R, network.inputs - input_columns]
  const int* rays;          // [N]
  float* outputs;           // [N, output_columns]
  int count;
  int input_columns;
  int output_columns;
};

// The forward pass is repeated, so no activation is ever stored. Its weights are packed already.
// Any result may be null. `directions` make it the second derivative, as for a grid.
struct NetworkBackwardArguments {
  NetworkArguments forward;
  const float* output_gradients;
  float* weight_gradients;  // added to
  float* input_gradients;
  float* ray_input_gradients;  // one row for each of N, not of R
  const float* directions;     // [N, input_columns]; may be null
  float* tangents;             // [N, output_columns]
};

// The same on a GPU, for what does not fit in registers. Without output gradients it runs forward.
struct NetworkTilesArguments {
  NetworkBackwardArguments work;
  float* scratch;  // `NetworkTile::floats` for each block
};

// A grid and its network in one, for inference.
struct QueryArguments {
  FieldGrid grid;
  FieldNetwork network;
  const float* points;
  float* outputs;
  int count;
  int output_columns;
};

// Adam on the values whose gradient is finite and not zero. It clears the gradients.
struct SparseAdamArguments {
  float* values;
  float* gradients;
  float* first_moments;
  float* second_moments;
  long long count;
  AdamSettings settings;
  float rate;
};

// The same for the logits of learned probes, from the gradients of their shares.
struct ProbeArguments {
  SparseAdamArguments logits;  // its count is of slots
  float* shares;
  unsigned char* offsets;
  int probes;
};
