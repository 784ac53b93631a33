// Projection with its activations and colours, and the backward pass that stores gradients.
//
// Specialised by SH_DEGREE, BATCHED and WITH_OPTICS.
#include "half.cuh"
#include "math/playback.h"
#include "rows.cuh"

template <class ColorOf>
MATH void project_row(const ProjectArguments& all, ColorOf color_of) {
  const ProjectArguments args = BATCHED ? view_of(all, blockIdx.y) : all;
  const long long index = thread_row();
  if (index >= args.count) return;
  const Camera camera = CameraTraits<Camera>::of(args);
  float mean[3], color[3] = {};
  load_row<3>(args.gaussians.means, index, mean);
  Splat<float> splat;
  const float range = range_of(camera, to_camera(camera, vector_at<float>(mean)));
  if (BATCHED && args.order) args.order[index] = range;
  bool visible = within_range(camera, range);
  if (visible) {
    const Gaussian<float> gaussian = activate(load_geometry(args.gaussians, index), args.activated);
    visible = project_gaussian(args, camera, gaussian, splat);
  }
  if (visible && args.colors) {
    const Harmonics<SH_DEGREE, float> harmonics(camera, vector_at<float>(mean));
    put_vector(color, color_of(index, harmonics));
    visible = is_finite(color[0] + color[1] + color[2]);
  }
  store_splat(args.splats, index, visible ? splat : Splat<float>{});
  UNROLL
  for (int c = 0; c < 3; ++c) color[c] = keep_if(visible, maximum(color[c], 0.f));
  if (args.colors) store_row<3>(args.colors, index, color);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) project(ProjectArguments args) {
  project_row(args, [&](long long index, const Harmonics<SH_DEGREE, float>& harmonics) {
    const float* rest = args.gaussians.sh_rest + index * args.rest_floats;
    return harmonics.color(args.gaussians.sh0 + 3 * index, rest);
  });
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    project_packed(ProjectPackedArguments args) {
  project_row(args.project, [&](long long index, const Harmonics<SH_DEGREE, float>& harmonics) {
    constexpr int WORDS = PackedLayout<SH_DEGREE>::WORDS;
    const uint4* row = reinterpret_cast<const uint4*>(args.harmonics + index * WORDS);
    float values[2 * WORDS];
    UNROLL
    for (int first = 0; first < WORDS; first += 4) {
      const uint4 loaded = row[first / 4];
      const unsigned words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float2 pair = from_halves(words[i]);
        values[2 * (first + i)] = pair.x, values[2 * (first + i) + 1] = pair.y;
      }
    }
    return harmonics.color(values, values + 3);
  });
}

MATH void view_backward(const ProjectBackwardArguments& args) {
  __shared__ RestFactors factors[ROW_THREADS];
  const ProjectArguments& forward = args.forward;
  const long long index = thread_row();
  const ThreadGradient gradient(forward, args.splat_gradients, args.color_gradients,
                                args.camera_gradients, index);
  const bool adds = args.accumulate && gradient.visible;
  const bool stores = !args.accumulate && index < forward.count;
  if (adds) add_geometry(args.gradients, index, gradient.row.geometry);
  if (stores) store_geometry(args.gradients, index, gradient.row.geometry);
  if (!args.gradients.sh0) return;
  UNROLL
  for (int c = 0; c < 3; ++c) {
    if (adds) args.gradients.sh0[3 * index + c] += SH_0 * gradient.row.color[c];
    if (stores) args.gradients.sh0[3 * index + c] = SH_0 * gradient.row.color[c];
  }
  factors[threadIdx.x].set(gradient.row);
  write_rest(forward, factors, args.gradients.sh_rest, args.accumulate);
}

// A row's views come one after another, so their gradients add up without atomics.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    project_backward(ProjectBackwardArguments args) {
  if constexpr (BATCHED) {
    for (int view = 0; view < args.forward.views; ++view) {
      view_backward(view_of<Camera>(args, view));
      __syncthreads();
    }
  } else {
    view_backward(args);
  }
}
