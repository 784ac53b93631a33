// One pixel of a panorama, from its middle and its caps.
#pragma once

#include "arguments/panorama.h"
#include "math/real.h"

MATH void join_pixel(const JoinPanoramaArguments& args, int channels, long long picture, int row,
                     int column) {
  const long long pixel = (long long)row * args.width + column;
  float* __restrict__ out = args.whole + (picture * args.height * args.width + pixel) * channels;
  const float share = args.shares[row];
  const long long middle_row = picture * args.middle_height + row - args.middle_top;
  const long long in_middle = (middle_row * args.width + column) * channels;
  if (share == 0.f) {
    for (int c = 0; c < channels; ++c) out[c] = args.middle[in_middle + c];
    return;
  }
  const float x = (args.places[2 * pixel] + 1.f) * (0.5f * args.caps_width) - 0.5f;
  const float y = (args.places[2 * pixel + 1] + 1.f) * (0.5f * args.caps_height) - 0.5f;
  const int left = int(x), top = int(y);
  const float* upper =
      args.caps + ((picture * args.caps_height + top) * args.caps_width + left) * channels;
  const float* lower = upper + (long long)args.caps_width * channels;
  const float right = x - left, below = (y - top) * share, above = share - below;
  for (int c = 0; c < channels; ++c) {
    out[c] = (upper[c] + (upper[channels + c] - upper[c]) * right) * above +
             (lower[c] + (lower[channels + c] - lower[c]) * right) * below;
  }
  for (int c = 0; share < 1.f && c < channels; ++c)
    out[c] += args.middle[in_middle + c] * (1.f - share);
}
