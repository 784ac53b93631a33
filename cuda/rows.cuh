// One Gaussian per thread, for the kernels that project and update. Specialised by SH_DEGREE.
#pragma once

#include "arguments/tiles.h"
#include "math/row_gradient.h"
#include "row_access.cuh"

constexpr int REST_COUNT = Harmonics<SH_DEGREE, float>::COUNT;
constexpr int REST_FLOATS = 3 * REST_COUNT;

#ifdef WITH_OPTICS
#include "math/optics.h"
using Camera = RealCamera;
#else
using Camera = CameraState;
#endif

using Gradient = RowGradient<SH_DEGREE, float, Camera>;

// The backward pass of this thread's row. Every lane of a warp must construct one.
struct ThreadGradient {
  bool visible = false;
  Splat<float> d_splat = {};
  Gradient row = {};

  MATH ThreadGradient(const ProjectArguments& args, const float* splat_gradients,
                      const float* color_gradients, double* camera_gradients, long long index) {
    bool touched = false;
    float color[3] = {}, d_color[3] = {};
    visible = index < args.count && args.splats[index * SPLAT_FLOATS + SPLAT_OPACITY] > 0.f;
    if (visible) {
      d_splat = load_splat(splat_gradients, index);
      if (args.colors) load_row<3>(color_gradients, index, d_color);
      touched = has_gradient(d_splat, d_color);
    }
    if (touched) {
      if (args.colors) load_row<3>(args.colors, index, color);
      const float* rest = args.gaussians.sh_rest + index * args.rest_floats;
      row_backward<SH_DEGREE, float>(args, CameraTraits<Camera>::of(args),
                                     load_geometry(args.gaussians, index), rest, color, d_splat,
                                     d_color, true, camera_gradients != nullptr, row);
    }
    tally_gradients(args.tally, touched, row.sound);
    add_camera_gradients<CameraTraits<Camera>::GRADIENTS>(camera_gradients, touched, row.camera);
  }
};

// A thread's higher harmonics lie 180 bytes from its neighbour's. So each thread leaves the two
// factors of their gradient in shared memory, and the warp goes through them side by side.
struct RestFactors {
  float color[3];
  float basis[REST_COUNT + 1];

  MATH void set(const Gradient& gradient) {
    UNROLL
    for (int c = 0; c < 3; ++c) color[c] = gradient.color[c];
    UNROLL
    for (int k = 0; k < REST_COUNT; ++k) basis[k] = gradient.basis[k];
  }
  MATH float gradient(int element) const { return basis[element / 3] * color[element % 3]; }
};

// Writes the block's rows of `column` from its threads' factors, or adds to them. Every thread of
// the block must call it.
MATH void write_rest(const ProjectArguments& args, const RestFactors* factors, float* column,
                     bool accumulate) {
  __syncthreads();
  const long long first = (long long)blockIdx.x * ROW_THREADS;
  const int rows = int(min((long long)ROW_THREADS, args.count - first));
  float* out = column + first * args.rest_floats;
  for (int i = threadIdx.x; i < rows * args.rest_floats; i += ROW_THREADS) {
    const int row = i / args.rest_floats, element = i - row * args.rest_floats;
    const float value = element < REST_FLOATS ? factors[row].gradient(element) : 0.f;
    if (!accumulate) {
      out[i] = value;
    } else if (value != 0.f) {
      out[i] += value;
    }
  }
}
