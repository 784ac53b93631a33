// Arguments of playback: drawing colours alone, of a model that does not change.
#pragma once

#include "arguments/blend.h"
#include "arguments/projection.h"

// On a GPU, splats are sorted into regions of 8 x 4 patches, so one word says which they reach.
constexpr int REGION_WIDTH = 64;
constexpr int REGION_HEIGHT = 32;
constexpr int PLAY_PATCH_SIZE = 8;
constexpr int PLAY_THREADS = 128;  // a row of patches, one for each warp

// A row of packed harmonics is padded to a multiple of this many words.
constexpr int PACKED_ALIGNMENT = 4;

struct ProjectPackedArguments {
  ProjectArguments project;   // its own harmonics are not read
  const unsigned* harmonics;  // per row: sh0 and then sh_rest, as pairs of finite halves
};

struct RegionLists {
  const int* ranges;  // [regions, 2]
  const int* splats;
  unsigned* patches;  // per pair: its region when sorted, and then the patches that it reaches
  const int* pair_count;
};

struct PlayArguments {
  BlendArguments blend;  // RGB, without depth
  RegionLists lists;
};
