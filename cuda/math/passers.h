// Telling passers-by from a scene that is not learned yet. raster/passers.py gives the reasons.
#pragma once

#include "arguments/passers.h"
#include "math/ssim.h"

// Where each sum lies. The products are means over the channels.
enum { WEIGHT, RENDER, PHOTO = RENDER + 3, RENDER2 = PHOTO + 3, PHOTO2, PRODUCT, DEPTH, ALPHA };

// The first pixel of a patch, along a side of so many pixels and patches.
MATH int patch_edge(int patch, int pixels, int patches) { return patch * pixels / patches; }

// The pixels of a patch that lie in the rows from `from` to `to`.
struct PatchBox {
  int left, right, top, bottom;

  MATH PatchBox(const PatchGrid& grid, int patch, int width, int height, int from, int to) {
    const int x = patch % grid.across, y = patch / grid.across;
    left = patch_edge(x, width, grid.across), right = patch_edge(x + 1, width, grid.across);
    top = patch_edge(y, height, grid.down), bottom = patch_edge(y + 1, height, grid.down);
    top = top > from ? top : from, bottom = bottom < to ? bottom : to;
  }
};

MATH Patch* patches_of(const Patches& patches, int view) {
  return patches.all + (long long)view * patches.stride;
}

// `render` ends with the blended depth.
template <class Real>
MATH void add_pixel(const Real* render, const Real* photo, Real alpha, Real weight, Real* sums) {
  sums[WEIGHT] = sums[WEIGHT] + weight;
  UNROLL
  for (int c = 0; c < 3; ++c) {
    const Real x = weight * render[c], y = weight * photo[c];
    sums[RENDER + c] = sums[RENDER + c] + x, sums[PHOTO + c] = sums[PHOTO + c] + y;
    sums[RENDER2] = sums[RENDER2] + x * render[c] * (1.f / 3);
    sums[PHOTO2] = sums[PHOTO2] + y * photo[c] * (1.f / 3);
    sums[PRODUCT] = sums[PRODUCT] + x * photo[c] * (1.f / 3);
  }
  sums[DEPTH] = sums[DEPTH] + weight * render[3], sums[ALPHA] = sums[ALPHA] + weight * alpha;
}

// A patch with less alpha has no depth to speak of.
constexpr float LEAST_ALPHA = 0.1f;
// The typical error is a median, in bins of this width. Errors below LEAST_ERROR are all noise.
constexpr float ERROR_BIN = 1.f / 2048, LEAST_ERROR = 0.003f;
constexpr int ERROR_BINS = 256;
// Plain patches count as alike where their covariance is well below this.
constexpr float PLAIN_VARIANCE = 2e-4f;
// A witness whose own depth is less than this share of a point's does not see that point.
constexpr float HIDDEN_BELOW = 0.85f;

// A patch's score is its unlikeness, times its surroundings' error in units of the typical one.
constexpr float SUSPECT_SCORE = 1.f, GLARING_SCORE = 4.f;
constexpr float GLARING_UNLIKENESS = 0.6f;
// By how many votes the render must lead.
constexpr int LEAD = 3;
// A photo is in a crowd where this share of its witnesses, and at least LEAD, have so much of
// blatant passers-by. That must show early, since one that the model has learned has no error.
constexpr float CROWD_WITNESSES = 0.1f, CROWD_PATCHES = 0.003f;
// A photo's rim, as a share of each side, and the share of the drawn depth at which something
// there is taken to stand.
constexpr float RIM = 0.2f, IN_FRONT = 0.3f;
// How many patches a passer-by reaches beyond its glaring ones.
constexpr int REACH = 3, REACH_IN_CROWD = 6;

// The bits of `marks`.
constexpr int SUSPECT = 1, GLARING = 2, BLATANT = 4;
// The bits of `regions`.
constexpr int INSIDE = 1, OPEN = 2;

// What the threads that judge one view share.
struct Findings {
  float errors[MOST_PATCHES];  // of the mean colour; negative where there is no depth
  unsigned char marks[MOST_PATCHES];
  unsigned char regions[2][MOST_PATCHES];
  int histogram[ERROR_BINS];
  float typical_error;
  int witnesses, crowded_witnesses, blatant_patches;
};

// Calls `visit` with the patch and each of the up to eight around it.
template <class Visit>
MATH void for_neighbours(const PatchGrid& grid, int patch, Visit visit) {
  const int x = patch % grid.across, y = patch / grid.across;
  for (int row = y > 0 ? y - 1 : 0; row <= y + 1 && row < grid.down; ++row) {
    for (int column = x > 0 ? x - 1 : 0; column <= x + 1 && column < grid.across; ++column)
      visit(row * grid.across + column);
  }
}

MATH float share_with(const PatchGrid& grid, int patch, const unsigned char* bits, int bit) {
  int all = 0, found = 0;
  for_neighbours(grid, patch, [&](int other) { ++all, found += (bits[other] & bit) != 0; });
  return float(found) / all;
}

// 1 less the correlation of render and photo, around a patch. Glare and shade leave it low.
MATH float unlikeness(const PatchGrid& grid, int patch, const float* all_sums) {
  float sums[DEPTH] = {};
  for_neighbours(grid, patch, [&](int other) {
    UNROLL
    for (int i = 0; i < DEPTH; ++i) sums[i] += all_sums[other * PATCH_SUMS + i];
  });
  const float per_pixel = 1.f / sums[WEIGHT];
  const auto covariance = [&](int product, int a, int b) {
    const float means = sums[a] * sums[b] + sums[a + 1] * sums[b + 1] + sums[a + 2] * sums[b + 2];
    return (sums[product] - means * per_pixel / 3) * per_pixel;
  };
  const float spreads = sqrtf(fmaxf(covariance(RENDER2, RENDER, RENDER), 0.f) *
                              fmaxf(covariance(PHOTO2, PHOTO, PHOTO), 0.f));
  return 1.f - (covariance(PRODUCT, RENDER, PHOTO) + PLAIN_VARIANCE) / (spreads + PLAIN_VARIANCE);
}

MATH void transform(const float* matrix, const float* point, float* result) {
  UNROLL
  for (int i = 0; i < 3; ++i) {
    const float* row = matrix + 4 * i;
    result[i] = row[0] * point[0] + row[1] * point[1] + row[2] * point[2] + row[3];
  }
}

// By how many the witnesses that are nearer the render's colour outnumber the others.
struct Votes {
  int any = 0;
  int firm = 0;  // counts only those that are twice as near
};

// The point in the middle of a patch, at this depth.
MATH void point_of(const PatchGrid& grid, int patch, float depth, float* point) {
  const float x = patch % grid.across + 0.5f, y = patch / grid.across + 0.5f;
  const float seen[3] = {x * depth, y * depth, depth};
  transform(grid.to_world, seen, point);
}

// The patch that a point falls on, or -1, and its depth there.
MATH int patch_at(const PatchGrid& grid, const float* point, float& depth) {
  float there[3];
  transform(grid.from_world, point, there);
  const float column = there[0] / there[2], row = there[1] / there[2];
  depth = there[2];
  const bool is_inside =
      depth > 0 && column >= 0 && column < grid.across && row >= 0 && row < grid.down;
  return is_inside ? int(row) * grid.across + int(column) : -1;
}

// Whether something near, at the photo's rim, would lie outside most photos that show what is
// behind it. They cannot say that it has gone: it may be a branch beside the camera.
MATH bool is_out_of_sight(const Patches& patches, int patch, const float* sums) {
  const PatchGrid& grid = patches.grids[*patches.view];
  const float x = (patch % grid.across + 0.5f) / grid.across;
  const float y = (patch / grid.across + 0.5f) / grid.down;
  if (fmaxf(fabsf(x - 0.5f), fabsf(y - 0.5f)) < 0.5f - RIM) return false;
  float behind[3], in_front[3], depth = sums[DEPTH] / sums[ALPHA];
  point_of(grid, patch, depth, behind);
  point_of(grid, patch, IN_FRONT * depth, in_front);
  int lead = 0;
  for (int i = 0; i < MOST_WITNESSES && grid.witnesses[i] >= 0; ++i) {
    const PatchGrid& other = patches.grids[grid.witnesses[i]];
    lead += (patch_at(other, behind, depth) >= 0) - 2 * (patch_at(other, in_front, depth) >= 0);
  }
  return lead > 0;
}

// Of the other photos that see the point which the render shows in a patch.
MATH Votes votes_for_render(const Patches& patches, int patch, const float* sums) {
  const PatchGrid& grid = patches.grids[*patches.view];
  const float to_bytes = 255.f / sums[WEIGHT];
  float point[3], depth;
  point_of(grid, patch, sums[DEPTH] / sums[ALPHA], point);
  Votes votes;
  for (int i = 0; i < MOST_WITNESSES && grid.witnesses[i] >= 0; ++i) {
    const int there = patch_at(patches.grids[grid.witnesses[i]], point, depth);
    if (there < 0) continue;
    const Patch witness = patches_of(patches, grid.witnesses[i])[there];
    if (!(witness.depth > HIDDEN_BELOW * depth)) continue;
    float from_photo = 0.f, from_render = 0.f;
    UNROLL
    for (int c = 0; c < 3; ++c) {
      from_photo += fabsf(witness.color[c] - to_bytes * sums[PHOTO + c]);
      from_render += fabsf(witness.color[c] - to_bytes * sums[RENDER + c]);
    }
    votes.any += from_render < from_photo ? 1 : -1;
    votes.firm += 2 * from_render < from_photo ? 1 : -1;
  }
  return votes;
}

// Keeps a patch's colour and depth, to bear witness with. Returns its entry of `Findings::errors`.
MATH float record(const float* sums, Patch& patch) {
  float error = 0.f;
  UNROLL
  for (int c = 0; c < 3; ++c) {
    error += fabsf(sums[RENDER + c] - sums[PHOTO + c]) / (3 * sums[WEIGHT]);
    const float color = fminf(fmaxf(sums[PHOTO + c] / sums[WEIGHT], 0.f), 1.f);
    patch.color[c] = (unsigned char)(255 * color + 0.5f);
  }
  const bool is_known = sums[ALPHA] > LEAST_ALPHA * sums[WEIGHT] && error < LARGEST_FLOAT;
  patch.depth = is_known ? sums[DEPTH] / sums[ALPHA] : 0.f;
  return is_known ? error : -1.f;
}

MATH float median_error(const int* histogram) {
  int known = 0, bin = 0;
  for (int i = 0; i < ERROR_BINS; ++i) known += histogram[i];
  for (int below = histogram[0]; 2 * below < known;) below += histogram[++bin];
  return fmaxf((bin + 0.5f) * ERROR_BIN, LEAST_ERROR);
}

MATH int marks_of(const JudgePatchesArguments& args, const Findings& found, int patch) {
  const PatchGrid& grid = args.patches.grids[*args.patches.view];
  float errors = 0.f, count = 0.f;
  for_neighbours(grid, patch,
                 [&](int other) { errors += fmaxf(found.errors[other], 0.f), ++count; });
  const float excess = errors / (count * found.typical_error);
  if (found.errors[patch] < 0 || excess <= SUSPECT_SCORE) return 0;
  const float unlike = unlikeness(grid, patch, args.sums), score = unlike * excess;
  if (!(score > SUSPECT_SCORE)) return 0;
  const Votes votes = votes_for_render(args.patches, patch, args.sums + patch * PATCH_SUMS);
  const int marks = (votes.any >= 0) * SUSPECT;
  if (votes.any < LEAD || unlike <= GLARING_UNLIKENESS) return marks;
  const bool glares = score > GLARING_SCORE;
  return marks | glares * GLARING | (glares && votes.firm >= LEAD) * BLATANT;
}

// The team's threads take turns at the patches, and wait for each other between passes.
template <class Team>
MATH void judge_view(const JudgePatchesArguments& args, Findings& found, const Team& team) {
  const int view = *args.patches.view;
  const PatchGrid& grid = args.patches.grids[view];
  Patch* patches = patches_of(args.patches, view);
  const auto for_each = [&](int count, auto visit) {
    for (int i = team.rank; i < count; i += team.size) visit(i);
    team.wait();
  };
  const int count = grid.across * grid.down;

  if (team.rank == 0) found.witnesses = found.crowded_witnesses = found.blatant_patches = 0;
  for_each(ERROR_BINS, [&](int bin) { found.histogram[bin] = 0; });
  for_each(MOST_WITNESSES, [&](int i) {
    if (grid.witnesses[i] < 0) return;
    team.count(found.witnesses);
    if (args.patches.crowding[grid.witnesses[i]] > CROWD_PATCHES)
      team.count(found.crowded_witnesses);
  });
  const bool is_in_crowd =
      found.crowded_witnesses > fmaxf(LEAD - 1.f, CROWD_WITNESSES * found.witnesses);

  for_each(count, [&](int patch) {
    const float error = found.errors[patch] =
        record(args.sums + patch * PATCH_SUMS, patches[patch]);
    if (error >= 0) team.count(found.histogram[int(fminf(error / ERROR_BIN, ERROR_BINS - 1))]);
  });
  for_each(1, [&](int) { found.typical_error = median_error(found.histogram); });
  for_each(count, [&](int patch) { found.marks[patch] = marks_of(args, found, patch); });

  // A passer-by starts where most patches are blatant. In a crowd it is enough that they glare, or
  // that it was there before and they still differ.
  for_each(count, [&](int patch) {
    const auto share = [&](int bit) { return share_with(grid, patch, found.marks, bit); };
    const bool is_blatant = share(BLATANT) > 0.5f;
    const bool stays = patches[patch].verdict == ON_PASSER && share(SUSPECT) > 0.5f;
    const bool starts =
        is_in_crowd
            ? stays || share(GLARING) > 0.5f
            : is_blatant && !is_out_of_sight(args.patches, patch, args.sums + patch * PATCH_SUMS);
    found.regions[0][patch] = starts * INSIDE | (share(SUSPECT) > 0.3f) * OPEN;
    if (is_blatant) team.count(found.blatant_patches);
  });
  if (team.rank == 0) args.patches.crowding[view] = float(found.blatant_patches) / count;

  // It spreads among suspects, and closes over gaps, where the model has learned a part of it.
  const int reach = is_in_crowd ? REACH_IN_CROWD : REACH;
  for (int pass = 0; pass < reach; ++pass) {
    const unsigned char* region = found.regions[pass % 2];
    for_each(count, [&](int patch) {
      const float needed = region[patch] & OPEN ? 0.f : 0.4f;
      const bool joins = share_with(grid, patch, region, INSIDE) > needed;
      found.regions[1 - pass % 2][patch] = region[patch] | joins * INSIDE;
    });
  }
  for_each(count, [&](int patch) {
    const unsigned char* region = found.regions[reach % 2];
    // SSIM carries a passer-by's gradient a few pixels beyond it.
    const int without = share_with(grid, patch, region, INSIDE) > 0 ? BESIDE_PASSER : STATIC_PATCH;
    patches[patch].verdict = region[patch] & INSIDE ? ON_PASSER : without;
  });
}
