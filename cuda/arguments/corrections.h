// Arguments of the kernels that apply and learn photo corrections. See raster/corrections.py.
#pragma once

#include "arguments/projection.h"
#include "arguments/status.h"

// A photo is compared with its render in cells: at most so many along a side, and none smaller.
constexpr int MOST_CELLS = 32;
constexpr int LEAST_CELL_SIDE = 12;
constexpr int CELL_SUMS = 19;
constexpr int CORRECTION_THREADS = 256;

// Nodes along a side of a photo's local grid. Each has a log gain, and its slope over the luma.
constexpr int TONE_NODES = 5;
constexpr int TONE_FLOATS = 50;
constexpr int COLOR_TASKS = 7;  // a row of those nodes each, the vignette and the exposure

constexpr int NEARNESS_SIDE = 8;
constexpr int NEARNESS_FLOATS = 64;

// What is fixed of one training view.
struct ViewFacts {
  int photo;                        // the faces of a panorama share one
  int lens;                         // -1 for such a face
  float stray_gains[3];             // its exposure, unless the render clearly shows another
  float gain_slack;                 // the spread of the log gains that the scene is to keep
  float subject_depth;              // the unit of a pose's shifts
  float face[9];                    // the rotation from the photo's camera to this view's
  float intrinsics[4];              // fx, fy, cx and cy, in units of the width and height
  float nearness[NEARNESS_FLOATS];  // a coarse map of subject_depth / depth
};

// Those that are off are null.
struct Corrections {
  const ViewFacts* views;
  float* exposures;  // [photos, 6]: a log gain for each channel, then an offset
  float* poses;      // [photos, 6]: three turns, two swings about the subject, and an approach
  float* tones;      // [photos, TONE_FLOATS]
  float* vignettes;  // [lenses, 2]
  int photos;
  int random_background;  // if not, the background is part of what the photos show
};

// The share of each fitted change that is made. Lives in device memory.
struct CorrectionRates {
  float exposure;
  float vignette;
  float tone;
  float pose;
  float caution;  // scales the evidence that a correction needs
};

struct CorrectCameraArguments {
  Corrections corrections;
  const int* view;
  const CameraState* given;
  CameraState* corrected;
};

// Planes hold the rows from `first` to `last` of the whole photo.
struct CompareArguments {
  Corrections corrections;
  const int* view;
  const float* image;                // [rows, W, channels]
  const float* alpha;                // [rows, W]
  const unsigned char* photo;        // [rows, W, 3], premultiplied
  const unsigned char* photo_alpha;  // [rows, W], or null
  const unsigned char* mask;         // [rows, W], or null
  const float* background;           // [3]
  float* targets;  // [rows, W, 3] or null: the photo less its look, in front of the background
  float* gains;    // [rows, W, 3] or null: what the photo was divided by
  float* sums;     // [cells, CELL_SUMS] or null, over the rows from `top` to `bottom`
  const Status* status;
  int width;
  int height;  // of the whole photo
  int channels;
  int first;
  int last;
  int top;
  int bottom;
};

struct FitArguments {
  Corrections corrections;
  const int* view;
  const float* sums;
  const CorrectionRates* rates;
  const Status* status;
  int width;
  int height;
};
