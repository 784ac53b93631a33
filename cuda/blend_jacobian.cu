// The per-pixel halves of J v and of the diagonal of J^T W J, for RGB. Both walk the forward pass's
// lists again, front to back, and store nothing per pixel and splat.
#include "math/curvature.h"
#include "patch.cuh"
#include "reduce_scatter.cuh"

// A tangent depends on those of all splats in front, which no checkpoint holds. So lists stay
// whole.
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    blend_tangent(TileBlendTangentArguments arguments) {
  const BlendTangentArguments& args = arguments.blend;
  const Patch patch = Patch::of_list(arguments.pairs);
  const float x = patch.column() + 0.5f;
  struct Pixel : Light {
    float brightening;
  } pixels[PIXELS_PER_LANE];
  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) pixels[p] = {patch.no_light(args.forward, p), 0.f};

  replay<StagedSplat>(
      args.forward, arguments.pairs, patch, pixels, [&](const StagedSplat* stage, int count) {
        for (int slot = 0; slot < count; ++slot) {
          const StagedSplat splat = stage[slot];
          float tangent[TANGENT_FLOATS];
          load_row<TANGENT_FLOATS>(args.tangents, splat.index, tangent);
          UNROLL
          for (int p = 0; p < PIXELS_PER_LANE; ++p) {
            add_tangent(cover(splat.footprint, x, patch.row(p) + 0.5f, pixels[p].transmittance),
                        splat.channels, tangent, pixels[p].brightening, pixels[p].sums);
          }
        }
      });

  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) {
    const long long at = patch.pixel(args.forward, p);
    if (at < 0) continue;
    const float d_transmittance = fabsf(pixels[p].transmittance) * pixels[p].brightening;
    UNROLL
    for (int c = 0; c < 3; ++c) write_tangent(args, at, c, pixels[p].sums[c], d_transmittance);
  }
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    blend_curvature(TileBlendCurvatureArguments arguments) {
  const BlendCurvatureArguments& args = arguments.blend;
  const Patch patch = Patch::of_piece(arguments.pairs);
  if (patch.is_idle()) return;
  const float x = patch.column() + 0.5f;
  struct Pixel {
    float transmittance, weights[3], light_behind[3];
  } pixels[PIXELS_PER_LANE];
  UNROLL
  for (int p = 0; p < PIXELS_PER_LANE; ++p) {
    const long long at = patch.pixel(args.forward, p);
    const Light in_front = patch.light_in_front(args.forward, arguments.pairs, p);
    pixels[p] = {in_front.transmittance, {}, {}};
    if (at < 0) continue;
    load_row<3>(args.weights, at, pixels[p].weights);
    UNROLL
    for (int c = 0; c < 3; ++c)
      pixels[p].light_behind[c] = args.forward.image[3 * at + c] - in_front.sums[c];
  }

  replay<StagedSplat>(
      args.forward, arguments.pairs, patch, pixels, [&](const StagedSplat* stage, int count) {
        for (int slot = 0; slot < count; ++slot) {
          const StagedSplat splat = stage[slot];
          float sums[CURVATURE_FLOATS] = {};
          UNROLL
          for (int p = 0; p < PIXELS_PER_LANE; ++p) {
            add_curvature(cover(splat.footprint, x, patch.row(p) + 0.5f, pixels[p].transmittance),
                          splat.channels, pixels[p].weights, pixels[p].light_behind, sums);
          }
          float* to = args.curvatures + (long long)splat.index * CURVATURE_FLOATS;
          reduce_scatter<CURVATURE_FLOATS>(sums, 0, CURVATURE_FLOATS,
                                           [&](int i, float sum) { atomicAdd(to + i, sum); });
        }
      });
}
