// Blending surfels and its backward pass, on the patches and records of the 3D Gaussians' kernels.
//
// WITH_DEPTH is DEPTH_CHANNELS here.
#include "math/surfel_blend.h"
#include "patch.cuh"
#include "reduce_scatter.cuh"

namespace {

constexpr int SUMS = SURFEL_SUMS + FEATURES;

struct StagedSurfel {
  LocalSurfel<float> local;
  float opacity;
  int index;

  static MATH StagedSurfel of(const BlendSurfelsArguments& args, const Patch& patch, int index) {
    const Splat<float> splat = load_splat(args.splats, index);
    const float* plane = args.planes + (long long)index * PLANE_FLOATS;
    return {LocalSurfel<float>::of(splat, plane, patch.left, patch.top), splat.opacity, index};
  }

  MATH float feature(const BlendArguments& frame, int c) const {
    return frame.features[(long long)index * FEATURES + c];
  }
};

// `channels` are sums in the forward pass, and their gradients in the backward one.
struct Pixel {
  long long at;
  float transmittance, light_behind;
  float channels[CHANNELS];
  int median;
};

MATH void start_pixels(const BlendArguments& frame, const Patch& patch, Pixel* pixels) {
  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) {
    const long long at = patch.pixel(frame, p);
    pixels[p] = {at, at < 0 ? -1.f : 1.f, 0.f, {}, -1};
  }
}

MATH long long plane_size(const BlendArguments& frame) {
  return (long long)frame.width * frame.height;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    blend_surfels(TileBlendSurfelsArguments arguments) {
  __shared__ StagedSurfel stages[PATCHES][WARP_SIZE];
  const BlendArguments& frame = arguments.blend.frame;
  const Patch patch(arguments.pairs);
  StagedSurfel* stage = stages[patch.index];
  Pixel pixels[PIXELS_PER_LANE];
  start_pixels(frame, patch, pixels);

  const auto prepare = [&](int index) {
    if (!patch.is_reached_by(footprint_of(load_splat(frame.splats, index)))) return false;
    stage[lane_index()] = StagedSurfel::of(arguments.blend, patch, index);
    return true;
  };
  blend_patch(arguments.pairs, patch, pixels, prepare, [&](int slot) {
    const StagedSurfel surfel = stage[slot];
    bool blended = false;
    UNROLL
    for (int p = 0; p < PIXELS_PER_LANE; ++p) {
      Pixel& pixel = pixels[p];
      const float before = pixel.transmittance;
      const SurfelCoverage<float> hit(surfel.local, patch.column() + 0.5f, patch.row(p) + 0.5f,
                                      pixel.transmittance);
      const float weight = hit.coverage.weight;
      UNROLL
      for (int c = 0; c < FEATURES; ++c) pixel.channels[c] += weight * surfel.feature(frame, c);
      UNROLL
      for (int c = 0; c < DEPTH_CHANNELS; ++c)
        pixel.channels[FEATURES + c] += weight * hit.depths[c];
      if (before > 0.5f && before - weight <= 0.5f) pixel.median = surfel.index;
      blended |= weight > 0.f;
    }
    return blended;
  });

  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) {
    const Pixel& pixel = pixels[p];
    if (pixel.at < 0) continue;
    frame.alpha[pixel.at] = 1.f - fabsf(pixel.transmittance);
    UNROLL
    for (int c = 0; c < CHANNELS; ++c)
      frame.image[c * plane_size(frame) + pixel.at] = pixel.channels[c];
    if (frame.median_splats) frame.median_splats[pixel.at] = pixel.median;
  }
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    blend_surfels_backward(TileBlendSurfelsBackwardArguments arguments) {
  __shared__ StagedSurfel stages[PATCHES][WARP_SIZE];
  __shared__ float all_sums[PATCHES][WARP_SIZE][SURFEL_SUMS + 1];  // odd, against bank conflicts
  const BlendSurfelsBackwardArguments& args = arguments.blend;
  const BlendArguments& frame = args.forward.frame;
  const Patch patch(arguments.pairs);
  StagedSurfel* stage = stages[patch.index];
  auto* summed = all_sums[patch.index];
  const int lane = lane_index(), batches = patch.batch_count(arguments.pairs);

  Pixel pixels[PIXELS_PER_LANE];
  start_pixels(frame, patch, pixels);
  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) {
    Pixel& pixel = pixels[p];
    if (pixel.at < 0) continue;
    pixel.light_behind = args.alpha_gradients[pixel.at] * (frame.alpha[pixel.at] - 1.f);
    UNROLL
    for (int c = 0; c < CHANNELS; ++c) {
      pixel.channels[c] = args.image_gradients[c * plane_size(frame) + pixel.at];
      pixel.light_behind += pixel.channels[c] * frame.image[c * plane_size(frame) + pixel.at];
    }
  }

  for (int batch = 0; batch < batches; ++batch) {
    const int count = stage_batch(arguments.pairs, patch, batch, [&](int slot, int index) {
      stage[slot] = StagedSurfel::of(args.forward, patch, index);
    });
    if (count == 0) continue;
    for (int slot = 0; slot < count; ++slot) {
      const StagedSurfel surfel = stage[slot];
      float sums[SUMS] = {};
      UNROLL
      for (int p = 0; p < PIXELS_PER_LANE; ++p) {
        Pixel& pixel = pixels[p];
        const SurfelCoverage<float> hit(surfel.local, patch.column() + 0.5f, patch.row(p) + 0.5f,
                                        pixel.transmittance);
        float shade = 0.f;
        UNROLL
        for (int c = 0; c < FEATURES; ++c) {
          shade += pixel.channels[c] * surfel.feature(frame, c);
          sums[SURFEL_SUMS + c] += pixel.channels[c] * hit.coverage.weight;
        }
        add_surfel_sums(surfel.local, hit, shade, pixel.channels + FEATURES, pixel.light_behind,
                        sums);
      }
      reduce_scatter<SUMS>(sums, 0, SUMS, [&](int i, float sum) {
        if (i < SURFEL_SUMS) {
          summed[slot][i] = sum;
        } else {
          atomicAdd(args.sums + (long long)surfel.index * SUMS + i, sum);
        }
      });
    }
    __syncwarp();
    if (lane < count)
      surfel_sums_to_gradients(stage[lane].local, stage[lane].opacity, summed[lane]);
    __syncwarp();
    for (int i = lane; i < count * SURFEL_SUMS; i += WARP_SIZE) {
      const int slot = i / SURFEL_SUMS, sum = i % SURFEL_SUMS;
      atomicAdd(args.sums + (long long)stage[slot].index * SUMS + sum, summed[slot][sum]);
    }
    __syncwarp();
  }
}
