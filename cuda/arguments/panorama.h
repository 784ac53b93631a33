// Arguments of joining a panorama: its middle rows as they were drawn, and its poles from caps.
#pragma once

struct JoinPanoramaArguments {
  const float* middle;  // [pictures, middle_height, width, channels]
  const float* caps;    // [pictures, caps_height, caps_width, channels]: one cap above the other
  const float* places;  // [height, width, 2]: x and y in the caps, from -1 to 1, off their border
  const float* shares;  // [height]: the caps' share in each row
  float* whole;         // [pictures, height, width, channels]
  int pictures;
  int width;
  int height;
  int channels;
  int middle_top;
  int middle_height;
  int caps_width;
  int caps_height;
};
