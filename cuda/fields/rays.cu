// Sampling and compositing, a thread for each ray.
#include "math/composite.h"

using namespace fields;

MATH int own_ray() { return blockIdx.x * FIELD_THREADS + threadIdx.x; }

extern "C" __global__ void __launch_bounds__(FIELD_THREADS)
    list_samples(ListSamplesArguments args) {
  if (own_ray() < args.sampling.count) list_ray(args, own_ray());
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) resample(ResampleArguments args) {
  if (own_ray() < args.count) resample_ray(args, own_ray());
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS) composite(CompositeArguments args) {
  if (own_ray() < args.count) composite_ray(args, own_ray());
}

extern "C" __global__ void __launch_bounds__(FIELD_THREADS)
    composite_backward(CompositeBackwardArguments args) {
  if (own_ray() < args.forward.count) composite_ray_backward(args, own_ray());
}
