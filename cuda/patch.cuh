// What the blending passes share. A block takes a tile, and each of its warps takes one patch
// of the tile through the whole list on its own, so there is no block barrier to wait at.
//
// Specialised by FEATURES, WITH_DEPTH and PIXELS_PER_LANE.
#pragma once

#include "arguments/tiles.h"
#include "math/blend.h"
#include "row_access.cuh"

constexpr int CHANNELS = FEATURES + WITH_DEPTH;
constexpr int PATCH_WIDTH = 8, PATCH_HEIGHT = WARP_SIZE / PATCH_WIDTH * PIXELS_PER_LANE;
constexpr int PATCHES = TILE_SIZE * TILE_SIZE / (PATCH_WIDTH * PATCH_HEIGHT);
constexpr int TILE_THREADS = PATCHES * WARP_SIZE;

// Up to this many channels travel with the splat in shared memory; more are read where they lie.
constexpr int STAGED_CHANNELS = 4;

struct Patch {
  int tile, index;
  int left, top;
  int begin, end;  // the tile's pairs

  MATH explicit Patch(const SortedPairs& pairs)
      : tile(blockIdx.y * gridDim.x + blockIdx.x),
        index(threadIdx.x / WARP_SIZE),
        left(blockIdx.x * TILE_SIZE + index % (TILE_SIZE / PATCH_WIDTH) * PATCH_WIDTH),
        top(blockIdx.y * TILE_SIZE + index / (TILE_SIZE / PATCH_WIDTH) * PATCH_HEIGHT),
        begin(pairs.ranges[2 * tile]),
        end(pairs.ranges[2 * tile + 1]) {}

  // A lane's pixels share a column.
  MATH int column() const { return lane_index() % PATCH_WIDTH; }
  MATH int row(int p) const { return lane_index() / PATCH_WIDTH + p * (WARP_SIZE / PATCH_WIDTH); }

  // The index of the lane's p-th pixel, or -1 beyond the image's edge.
  MATH long long pixel(const BlendArguments& args, int p) const {
    const int x = left + column(), y = top + row(p);
    return x < args.width && y < args.height ? (long long)y * args.width + x : -1;
  }

  // Adding the tile's index leaves room for every tile's last, short batch.
  MATH unsigned& blended(const SortedPairs& pairs, int batch) const {
    return pairs.blended[((long long)begin / WARP_SIZE + tile + batch) * PATCHES + index];
  }
  MATH int& batch_count(const SortedPairs& pairs) const {
    return pairs.batch_counts[tile * PATCHES + index];
  }

  MATH bool is_reached_by(const Footprint<float>& footprint) const {
    const Interval<float> span =
        Outline<float>(footprint).span(top + 0.5f, top + (PATCH_HEIGHT - 0.5f));
    return span.low <= left + (PATCH_WIDTH - 0.5f) && span.high >= left + 0.5f;
  }
};

MATH float channel_of(const BlendArguments& args, long long splat, int c) {
  return c < FEATURES ? args.features[splat * FEATURES + c]
                      : args.splats[splat * SPLAT_FLOATS + SPLAT_DEPTH];
}

struct alignas(16) StagedSplat {
  LocalFootprint<float> footprint;
  float opacity;
  int index;
  float channels[STAGED_CHANNELS];

  MATH void set(const BlendArguments& args, const Patch& patch, int splat, float splat_opacity,
                const Footprint<float>& splat_footprint) {
    footprint = relative_to(splat_footprint, float(patch.left), float(patch.top));
    opacity = splat_opacity, index = splat;
    UNROLL
    for (int c = 0; c < STAGED_CHANNELS; ++c)
      channels[c] = c < CHANNELS ? channel_of(args, splat, c) : 0.f;
  }

  MATH float channel(const BlendArguments& args, int c) const {
    return c < STAGED_CHANNELS ? channels[c % STAGED_CHANNELS] : channel_of(args, index, c);
  }
};

MATH unsigned warp_or(unsigned bits) {
  UNROLL
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    bits |= __shfl_xor_sync(FULL_WARP, bits, distance);
  }
  return bits;
}

// Takes a patch through its list, 32 splats at a time, and records which were blended.
// `prepare(splat)` says whether the lane's splat reaches the patch, and if so stages it in the
// lane's slot. `blend(slot)` says whether that splat touched any of the lane's pixels.
template <class Pixel, class Prepare, class Blend>
MATH void blend_patch(const SortedPairs& pairs, const Patch& patch, const Pixel* pixels,
                      Prepare prepare, Blend blend) {
  int batch = 0;
  for (int remaining = patch.end - patch.begin; remaining > 0; remaining -= WARP_SIZE, ++batch) {
    bool open = false;
    UNROLL
    for (int p = 0; p < PIXELS_PER_LANE; ++p) open |= pixels[p].transmittance > 0.f;
    if (!__any_sync(FULL_WARP, open)) break;

    const bool reaches =
        lane_index() < remaining && prepare(pairs.splats[patch.end - remaining + lane_index()]);
    __syncwarp();

    unsigned blended = 0;
    for (unsigned slots = __ballot_sync(FULL_WARP, reaches); slots; slots &= slots - 1) {
      const int slot = __ffs(slots) - 1;
      if (blend(slot)) blended |= 1u << slot;
    }
    blended = warp_or(blended);
    if (lane_index() == 0) patch.blended(pairs, batch) = blended;
    __syncwarp();
  }
  if (lane_index() == 0) patch.batch_count(pairs) = batch;
}

// Calls `stage(slot, splat)` for what the forward pass blended of one batch, and returns the count.
template <class Stage>
MATH int stage_batch(const SortedPairs& pairs, const Patch& patch, int batch, Stage stage) {
  const unsigned blended = patch.blended(pairs, batch);
  if (blended == 0) return 0;
  if (blended >> lane_index() & 1) {
    stage(__popc(blended & lanes_below()),
          pairs.splats[patch.begin + batch * WARP_SIZE + lane_index()]);
  }
  __syncwarp();
  return __popc(blended);
}

MATH int stage_blended(const BlendArguments& args, const SortedPairs& pairs, const Patch& patch,
                       int batch, StagedSplat* stage) {
  return stage_batch(pairs, patch, batch, [&](int slot, int index) {
    const Splat<float> splat = load_splat(args.splats, index);
    stage[slot].set(args, patch, index, splat.opacity, footprint_of(splat));
  });
}
