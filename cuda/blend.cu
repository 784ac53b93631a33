// Blending, front to back. MEDIAN says whether to find each pixel's median splat.
#include "patch.cuh"

namespace {

struct Pixel : Light {
  int median_splat;
};

MATH void blend_splat(const BlendArguments& args, const StagedSplat& splat, float x, float y,
                      Pixel& pixel) {
  const float before = pixel.transmittance;
  const float weight = cover(splat.footprint, x, y, pixel.transmittance).weight;
  UNROLL
  for (int c = 0; c < CHANNELS; ++c) pixel.sums[c] += weight * splat.channel(args, c);
  if (MEDIAN && before > 0.5f && before - weight <= 0.5f) pixel.median_splat = splat.index;
}

MATH void write_pixel(const BlendArguments& args, long long at, const Pixel& pixel) {
  const float left = fabsf(pixel.transmittance);
  args.alpha[at] = 1.f - left;
  UNROLL
  for (int c = 0; c < CHANNELS; ++c) {
    args.image[at * CHANNELS + c] =
        pixel.sums[c] + (args.background ? left * args.background[c] : 0.f);
  }
  if (MEDIAN) args.median_splats[at] = pixel.median_splat;
}

template <int PIXELS>
MATH void blend_patch(const BlendArguments& args, const SortedPairs& pairs, const Patch& patch) {
  // Only transmittance ties a splat to the one before, so a warp can have several under way.
  constexpr int UNROLLED = CHANNELS <= STAGED_CHANNELS ? 8 / PIXELS : 1;
  Pixel pixels[PIXELS];
  UNROLL
  for (int p = 0; p < PIXELS; ++p) pixels[p] = {patch.no_light(args, p), -1};

  walk_and_record<StagedSplat>(
      args, pairs, patch, pixels, [&](const StagedSplat* stage, int count) {
#pragma unroll 1
        for (int first = 0; first < count; first += UNROLLED) {
          UNROLL
          for (int i = 0; i < UNROLLED; ++i) {
            const StagedSplat splat = stage[first + i];
            UNROLL
            for (int p = 0; p < PIXELS; ++p)
              blend_splat(args, splat, patch.column() + 0.5f, patch.row(p) + 0.5f, pixels[p]);
          }
        }
      });

  UNROLL
  for (int p = 0; p < PIXELS; ++p) {
    if (patch.pixel(args, p) >= 0) write_pixel(args, patch.pixel(args, p), pixels[p]);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(TILE_THREADS) blend(TileBlendArguments args) {
  const Patch patch = Patch::of_forward_pass(args.pairs);
  if (patch.pixel_count == PIXELS_PER_LANE) {
    blend_patch<PIXELS_PER_LANE>(args.blend, args.pairs, patch);
  } else if (patch.pixel_count == 1) {
    blend_patch<1>(args.blend, args.pairs, patch);
  }
}
