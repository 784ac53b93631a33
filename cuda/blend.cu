// Blending. A warp tests 32 splats against its patch at once and visits only those that reach it.
// It records which it blended, so that the backward pass visits no others.
//
// MEDIAN says whether to find each pixel's median splat.
#include "patch.cuh"

namespace {

struct Pixel {
  float transmittance;
  float sums[CHANNELS];
  int median_splat;
};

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

}  // namespace

extern "C" __global__ void __launch_bounds__(TILE_THREADS) blend(TileBlendArguments arguments) {
  __shared__ StagedSplat stages[PATCHES][WARP_SIZE];
  const BlendArguments& args = arguments.blend;
  const SortedPairs& pairs = arguments.pairs;
  const Patch patch(pairs);
  StagedSplat* stage = stages[patch.index];
  const float x = patch.column() + 0.5f;

  Pixel pixels[PIXELS_PER_LANE];
  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p)
    pixels[p] = {patch.pixel(args, p) < 0 ? -1.f : 1.f, {}, -1};

  const auto prepare = [&](int index) {
    const Splat<float> splat = load_splat(args.splats, index);
    const Footprint<float> footprint = footprint_of(splat);
    const bool reaches = patch.is_reached_by(footprint);
    if (reaches) stage[lane_index()].set(args, patch, index, splat.opacity, footprint);
    return reaches;
  };
  blend_patch(pairs, patch, pixels, prepare, [&](int slot) {
    const StagedSplat splat = stage[slot];
    bool blended = false;
    UNROLL
    for (int p = 0; p < PIXELS_PER_LANE; ++p) {
      Pixel& pixel = pixels[p];
      const float before = pixel.transmittance;
      const float weight =
          cover(splat.footprint, x, patch.row(p) + 0.5f, pixel.transmittance).weight;
      UNROLL
      for (int c = 0; c < CHANNELS; ++c) pixel.sums[c] += weight * splat.channel(args, c);
      blended |= weight > 0.f;
      if (MEDIAN && before > 0.5f && before - weight <= 0.5f) pixel.median_splat = splat.index;
    }
    return blended;
  });

  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) {
    if (patch.pixel(args, p) >= 0) write_pixel(args, patch.pixel(args, p), pixels[p]);
  }
}
