// Blending surfels and its backward pass, on the patches and lists of the 3D Gaussians' kernels.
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

  struct Fetched {
    Splat<float> splat;
    int index;
    float plane[PLANE_FLOATS];
  };

  static MATH Fetched fetch(const BlendSurfelsArguments& args, int index) {
    Fetched row = {load_splat(args.splats, index), index, {}};
    load_row<PLANE_FLOATS>(args.planes, index, row.plane);
    return row;
  }

  static MATH StagedSurfel of(const Fetched& row, const Patch& patch) {
    return {LocalSurfel<float>::of(row.splat, row.plane, patch.left, patch.top), row.splat.opacity,
            row.index};
  }

  MATH void hide() { local.log_opacity = -LARGEST_FLOAT; }

  MATH float feature(const BlendArguments& frame, int c) const {
    return frame.features[(long long)index * FEATURES + c];
  }
};

MATH long long plane_size(const BlendArguments& frame) {
  return (long long)frame.width * frame.height;
}

template <int PIXELS>
MATH void blend_patch(const BlendSurfelsArguments& args, const SortedPairs& pairs,
                      const Patch& patch) {
  const BlendArguments& frame = args.frame;
  struct Pixel : Light {
    int median;
  } pixels[PIXELS];
  UNROLL
  for (int p = 0; p < PIXELS; ++p) pixels[p] = {patch.no_light(frame, p), -1};

  const auto blend = [&](const StagedSurfel* stage, int count) {
    for (int slot = 0; slot < count; ++slot) {
      const StagedSurfel surfel = stage[slot];
      UNROLL
      for (int p = 0; p < PIXELS; ++p) {
        Pixel& pixel = pixels[p];
        const float before = pixel.transmittance;
        const SurfelCoverage<float> hit(surfel.local, patch.column() + 0.5f, patch.row(p) + 0.5f,
                                        pixel.transmittance);
        const float weight = hit.coverage.weight;
        UNROLL
        for (int c = 0; c < FEATURES; ++c) pixel.sums[c] += weight * surfel.feature(frame, c);
        UNROLL
        for (int c = 0; c < DEPTH_CHANNELS; ++c) pixel.sums[FEATURES + c] += weight * hit.depths[c];
        if (before > 0.5f && before - weight <= 0.5f) pixel.median = surfel.index;
      }
    }
  };
  walk_and_record<StagedSurfel>(args, pairs, patch, pixels, blend);

  UNROLL
  for (int p = 0; p < PIXELS; ++p) {
    const long long at = patch.pixel(frame, p);
    if (at < 0) continue;
    frame.alpha[at] = 1.f - fabsf(pixels[p].transmittance);
    UNROLL
    for (int c = 0; c < CHANNELS; ++c) frame.image[c * plane_size(frame) + at] = pixels[p].sums[c];
    if (frame.median_splats) frame.median_splats[at] = pixels[p].median;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    blend_surfels(TileBlendSurfelsArguments args) {
  const Patch patch = Patch::of_forward_pass(args.pairs);
  if (patch.pixel_count == PIXELS_PER_LANE) {
    blend_patch<PIXELS_PER_LANE>(args.blend, args.pairs, patch);
  } else if (patch.pixel_count == 1) {
    blend_patch<1>(args.blend, args.pairs, patch);
  }
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    blend_surfels_backward(TileBlendSurfelsBackwardArguments arguments) {
  __shared__ float all_sums[PATCHES][WARP_SIZE][SURFEL_SUMS + 1];  // odd, against bank conflicts
  const BlendSurfelsBackwardArguments& args = arguments.blend;
  const BlendArguments& frame = args.forward.frame;
  const Patch patch = Patch::of_piece(arguments.pairs);
  if (patch.is_idle()) return;
  auto* summed = all_sums[patch.index];
  const int lane = lane_index();

  struct Pixel {
    float transmittance, light_behind;
    float gradients[CHANNELS];
  } pixels[PIXELS_PER_LANE];
  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) {
    const long long at = patch.pixel(frame, p);
    const Light in_front = patch.light_in_front(frame, arguments.pairs, p);
    Pixel& pixel = pixels[p] = {in_front.transmittance, 0.f, {}};
    if (at < 0) continue;
    pixel.light_behind = args.alpha_gradients[at] * (frame.alpha[at] - 1.f);
    UNROLL
    for (int c = 0; c < CHANNELS; ++c) {
      pixel.gradients[c] = args.image_gradients[c * plane_size(frame) + at];
      pixel.light_behind +=
          pixel.gradients[c] * (frame.image[c * plane_size(frame) + at] - in_front.sums[c]);
    }
  }

  const auto blend = [&](const StagedSurfel* stage, int count) {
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
          shade += pixel.gradients[c] * surfel.feature(frame, c);
          sums[SURFEL_SUMS + c] += pixel.gradients[c] * hit.coverage.weight;
        }
        add_surfel_sums(surfel.local, hit, shade, pixel.gradients + FEATURES, pixel.light_behind,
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
  };
  replay<StagedSurfel>(args.forward, arguments.pairs, patch, pixels, blend);
}
