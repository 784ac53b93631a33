// What playback does alike on both back ends.
#pragma once

#include "arguments/playback.h"
#include "math/harmonics.h"

// What lies behind this much light cannot change a pixel by half a step of 8 bits.
constexpr float PLAY_MIN_TRANSMITTANCE = 1.f / 512;

template <int DEGREE>
struct PackedLayout {
  static constexpr int WORDS_USED = (3 * (DEGREE + 1) * (DEGREE + 1) + 1) / 2;
  static constexpr int WORDS =
      (WORDS_USED + PACKED_ALIGNMENT - 1) / PACKED_ALIGNMENT * PACKED_ALIGNMENT;
};
