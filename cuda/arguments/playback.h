// Arguments of playback: drawing colours alone, of a model that does not change.
#pragma once

#include "arguments/projection.h"

// On a GPU, splats are sorted into regions of 8 x 4 cells, so one word says which they reach.
constexpr int REGION_WIDTH = 64;
constexpr int REGION_HEIGHT = 32;
constexpr int PLAY_CELL_SIZE = 8;
constexpr int PLAY_THREADS = 128;  // a warp for each of four cells

// A row of packed harmonics is padded to a multiple of this many words.
constexpr int PACKED_ALIGNMENT = 4;

struct ProjectPackedArguments {
  ProjectArguments project;   // its own harmonics are not read
  const unsigned* harmonics;  // per row: sh0 and then sh_rest, as pairs of finite halves
};
