// A network's weights as halves, in the order in which warps read them: every matrix, and then
// every transpose.
#include "fields/tensor_core.cuh"
#include "math/network.h"

using namespace fields;

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) pack_network(FieldNetwork network) {
  const int index = blockIdx.x * FIELD_THREADS + threadIdx.x, count = weight_count(network) / 4;
  if (index >= count) return;
  int number = network.hidden_layers;
  while (layer_of(network, number).start > 4 * index) --number;
  const Layer layer = layer_of(network, number);
  const bool transposes = blockIdx.y;
  const int steps = (transposes ? layer.outputs : layer.inputs) / 16;
  const int tile = (index - layer.start / 4) / WARP_SIZE, lane = index % WARP_SIZE;
  const int row = tile / steps * 8 + lane / 4, first = tile % steps * 16 + lane % 4 * 2;
  const auto at = [&](int column) {
    const int place = transposes ? column * layer.inputs + row : row * layer.inputs + column;
    return network.weights[layer.start + place];
  };
  reinterpret_cast<uint2*>(network.packed)[transposes * count + index] = {
      to_halves(at(first), at(first + 1)), to_halves(at(first + 8), at(first + 9))};
}
