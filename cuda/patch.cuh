// What the blending passes share. A block takes a tile, and each of its warps takes one patch of
// the tile through the list on its own, so there is no block barrier to wait at.
//
// The forward pass leaves a checkpoint of its pixels at each cut of a list. Later passes give each
// piece a block, which starts from there. They meet every splat that reaches a pixel, blended or
// not, so they stop alike. That rests on outlines being padded: a splat's cells miss none of its
// pixels.
//
// Specialised by FEATURES, WITH_DEPTH, PIXELS_PER_LANE and BATCHED.
#pragma once

#include "lists.cuh"
#include "math/blend.h"
#include "row_access.cuh"

constexpr int CHANNELS = FEATURES + WITH_DEPTH;
constexpr int CELL_COLUMNS = TILE_SIZE / CELL_WIDTH, CELLS = TILE_SIZE * TILE_SIZE / WARP_SIZE;
constexpr int PATCHES = CELLS / PIXELS_PER_LANE;
constexpr int TILE_THREADS = PATCHES * WARP_SIZE;
constexpr bool HAS_CHECKPOINTS = CHANNELS <= MOST_CHECKPOINT_CHANNELS;

// Up to this many channels travel with the splat in shared memory; more are read where they lie.
constexpr int STAGED_CHANNELS = 4;

// What a pixel has gathered so far.
struct Light {
  float transmittance;
  float sums[CHANNELS];
};

// The cells that a warp takes, one above the other, and its stretch of their tile's list.
struct Patch {
  Stretch stretch;
  int index;
  int left, top, view;
  int pixel_count = PIXELS_PER_LANE, first_pixel = 0;  // which of a lane's pixels it takes

  MATH Patch(const SortedPairs& pairs, const Stretch& own) : stretch(own), index(warp_index()) {
    const TilePlace place(pairs, own.tile);
    left = place.column * TILE_SIZE + index % CELL_COLUMNS * CELL_WIDTH;
    top = place.row * TILE_SIZE + index / CELL_COLUMNS * PIXELS_PER_LANE * CELL_HEIGHT;
    view = place.view;
  }

  // With a whole list, on a grid of one block per tile.
  static MATH Patch of_list(const SortedPairs& pairs) {
    return Patch(pairs, Stretch::by_length(pairs, blockIdx.x));
  }

  // The forward pass cannot begin in the middle of a list. So a crowded tile gets a block for each
  // of a lane's pixels instead, which also meets fewer splats. Spare blocks get no pixels.
  static MATH Patch of_forward_pass(const SortedPairs& pairs) {
    int crowded = 0;
    UNROLL
    for (int bits = CROWDED_FROM_POWER + 1; bits < LENGTH_CLASSES; ++bits)
      crowded += pairs.totals->tiles[bits];
    if (pair_count(pairs) == 0) crowded = 0;
    const int block = blockIdx.x;
    const bool is_crowded = block < crowded * PIXELS_PER_LANE;
    const int rank = is_crowded ? block / PIXELS_PER_LANE : block - crowded * (PIXELS_PER_LANE - 1);
    Patch patch(pairs, Stretch::by_length(pairs, min(rank, pairs.tile_count - 1)));
    if (is_crowded) patch.pixel_count = 1, patch.first_pixel = block % PIXELS_PER_LANE;
    if (rank >= pairs.tile_count) patch.pixel_count = 0;
    return patch;
  }

  // With a piece of a list. It has no pairs if the forward pass ended before it.
  static MATH Patch of_piece(const SortedPairs& pairs) {
    if constexpr (!HAS_CHECKPOINTS) return of_list(pairs);
    Patch patch(pairs, Stretch::between_cuts<PIECE_PAIRS>(pairs));
    const int stop = max(patch.stop(pairs, 0), patch.stop(pairs, PIXELS_PER_LANE - 1));
    patch.stretch.end = min(patch.stretch.end, stop);
    return patch;
  }

  MATH bool is_idle() const { return stretch.begin >= stretch.end; }

  // A lane's pixels share a column, and its p-th lies in the patch's p-th cell.
  MATH int column() const { return lane_index() % CELL_WIDTH; }
  MATH int row(int p) const { return lane_index() / CELL_WIDTH + (first_pixel + p) * CELL_HEIGHT; }
  MATH int cell(int p) const {
    return (index / CELL_COLUMNS * PIXELS_PER_LANE + first_pixel + p) * CELL_COLUMNS +
           index % CELL_COLUMNS;
  }

  // The index of the lane's p-th pixel, or -1 beyond the image's edge.
  MATH long long pixel(const BlendArguments& args, int p) const {
    const int x = left + column(), y = top + row(p);
    return x < args.width && y < args.height ? (long long)(view * args.height + y) * args.width + x
                                             : -1;
  }

  MATH Light no_light(const BlendArguments& args, int p) const {
    return {pixel(args, p) < 0 ? -1.f : 1.f, {}};
  }

  MATH int& stop(const SortedPairs& pairs, int p) const {
    return pairs.stops[stretch.tile * CELLS + cell(p)];
  }

  MATH void save(const SortedPairs& pairs, int position, int p, const Light& light) const {
    float* to = checkpoint(pairs, position, p);
    to[0] = light.transmittance;
    UNROLL
    for (int c = 0; c < CHANNELS; ++c) to[(1 + c) * CELLS * WARP_SIZE] = light.sums[c];
  }

  // What the forward pass had where this patch's stretch begins.
  MATH Light light_in_front(const BlendArguments& args, const SortedPairs& pairs, int p) const {
    if (!HAS_CHECKPOINTS || stretch.begin == stretch.list_begin) return no_light(args, p);
    if (stretch.begin >= stop(pairs, p)) return {-1.f, {}};
    const float* from = checkpoint(pairs, stretch.begin, p);
    Light light = {from[0], {}};
    UNROLL
    for (int c = 0; c < CHANNELS; ++c) light.sums[c] = from[(1 + c) * CELLS * WARP_SIZE];
    return light;
  }

 private:
  MATH float* checkpoint(const SortedPairs& pairs, int position, int p) const {
    const long long cut = position / PIECE_PAIRS;
    return pairs.checkpoints + (cut * (1 + CHANNELS) * CELLS + cell(p)) * WARP_SIZE + lane_index();
  }
};

MATH float channel_of(const BlendArguments& args, long long splat, int c) {
  return c < FEATURES ? args.features[splat * FEATURES + c]
                      : args.splats[splat * SPLAT_FLOATS + SPLAT_DEPTH];
}

// A splat as a warp holds it in shared memory. `Fetched` is what is loaded to make one.
struct alignas(16) StagedSplat {
  LocalFootprint<float> footprint;
  float opacity;
  int index;
  float channels[STAGED_CHANNELS];

  struct Fetched {
    Splat<float> splat;
    int index;
    float channels[STAGED_CHANNELS];
  };

  static MATH Fetched fetch(const BlendArguments& args, int index) {
    Fetched row = {load_splat(args.splats, index), index, {}};
    UNROLL
    for (int c = 0; c < STAGED_CHANNELS && c < CHANNELS; ++c)
      row.channels[c] = c < FEATURES ? channel_of(args, index, c) : row.splat.depth;
    return row;
  }

  static MATH StagedSplat of(const Fetched& row, const Patch& patch) {
    const float* c = row.channels;
    return {relative_to(footprint_of(row.splat), float(patch.left), float(patch.top)),
            row.splat.opacity,
            row.index,
            {c[0], c[1], c[2], c[3]}};
  }

  MATH void hide() { footprint.log_opacity = -LARGEST_FLOAT; }

  MATH float channel(const BlendArguments& args, int c) const {
    return c < STAGED_CHANNELS ? channels[c % STAGED_CHANNELS] : channel_of(args, index, c);
  }
};

template <class Pixel, int PIXELS>
MATH bool any_open(const Pixel (&pixels)[PIXELS]) {
  bool open = false;
  UNROLL
  for (int p = 0; p < PIXELS; ++p) open |= pixels[p].transmittance > 0.f;
  return __any_sync(FULL_WARP, open);
}

// A warp's shared memory: the splats of one piece that reach its patch, and a batch of those.
template <class Staged>
struct Batches {
  int queue[PIECE_PAIRS];
  Staged stage[WARP_SIZE];

  static MATH Batches& of(const Patch& patch) {
    __shared__ Batches batches[PATCHES];
    return batches[patch.index];
  }
};

// Calls `blend(stage, count)` for each batch of up to 32 splats that reach the patch, until every
// pixel has stopped. The stage's other slots hold hidden splats, so that a loop over it can be
// unrolled. It calls `at_cut(position)` between pieces, and returns the end of the last one.
template <class Staged, class Arguments, class Pixel, int PIXELS, class Blend, class AtCut>
MATH int walk(const Arguments& args, const SortedPairs& pairs, const Patch& patch,
              const Pixel (&pixels)[PIXELS], Blend blend, AtCut at_cut) {
  Batches<Staged>& shared = Batches<Staged>::of(patch);
  const unsigned cells = 1u << patch.cell(0) | 1u << patch.cell(PIXELS - 1);
  const int lane = lane_index();
  int position = patch.stretch.begin;
  while (position < patch.stretch.end && any_open(pixels)) {
    if (position > patch.stretch.begin) at_cut(position);
    const int end = next_cut<PIECE_PAIRS>(position, patch.stretch.end);
    const int count = gather_splats(pairs, position, end, cells, shared.queue);
    position = end;
    if (count == 0) continue;

    // The next batch is on its way from memory while this one is blended.
    auto fetched = Staged::fetch(args, shared.queue[min(lane, count - 1)]);
    for (int first = 0; first < count && any_open(pixels); first += WARP_SIZE) {
      Staged own = Staged::of(fetched, patch);
      if (first + lane >= count) own.hide();
      shared.stage[lane] = own;
      const int next = first + WARP_SIZE;
      if (next < count) fetched = Staged::fetch(args, shared.queue[min(next + lane, count - 1)]);
      __syncwarp();
      blend(shared.stage, min(count - first, WARP_SIZE));
      __syncwarp();
    }
  }
  return position;
}

// The forward pass. A `Pixel` is a `Light`.
template <class Staged, class Arguments, class Pixel, int PIXELS, class Blend>
MATH void walk_and_record(const Arguments& args, const SortedPairs& pairs, const Patch& patch,
                          const Pixel (&pixels)[PIXELS], Blend blend) {
  const int stop = walk<Staged>(args, pairs, patch, pixels, blend, [&](int position) {
    UNROLL
    for (int p = 0; HAS_CHECKPOINTS && p < PIXELS; ++p) patch.save(pairs, position, p, pixels[p]);
  });
  if (lane_index() < PIXELS) patch.stop(pairs, lane_index()) = stop;
}

// Any later pass.
template <class Staged, class Arguments, class Pixel, class Blend>
MATH void replay(const Arguments& args, const SortedPairs& pairs, const Patch& patch,
                 const Pixel (&pixels)[PIXELS_PER_LANE], Blend blend) {
  walk<Staged>(args, pairs, patch, pixels, blend, [](int) {});
}
