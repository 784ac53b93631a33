// Arguments of the blending stage: splats to an image, and back.
#pragma once

// In a batch, images have a first axis of `views`, and each view has an equal run of the N splats.
struct BlendArguments {
  const float* splats;      // [N, SPLAT_FLOATS]
  const float* features;    // [N, feature_count]
  const float* order;       // [N]: what splats are sorted by; null for their depth
  const float* background;  // [channels], or null for zeros
  float* image;             // [H, W, channels], where channels = feature_count + with_depth
  float* alpha;             // [H, W]
  int* median_splats;       // [H, W]: the splat that takes alpha past one half, or -1; may be null
  int count;
  int views;
  int width;
  int height;
  int feature_count;
  int with_depth;  // blend the splats' depth as a last channel
};

struct BlendBackwardArguments {
  BlendArguments forward;
  const float* image_gradients;
  const float* alpha_gradients;  // may be null
  float* splat_gradients;        // the three outputs are overwritten
  float* feature_gradients;
  float* absolute_gradients;  // [N, 2]: sums of each pixel's |gradient| to x and y; may be null
};
