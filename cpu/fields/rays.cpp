// Sampling and compositing along rays, and the fused kernel that renders a radiance field.
#include <vector>

#include "export.h"
#include "fields/tiles.h"
#include "math/composite.h"
#include "math/pixel_rays.h"

namespace fields {
namespace {

constexpr size_t RAYS_PER_TASK = 256;

template <class Visit>
void parallel_rays(int count, Visit visit) {
  parallel_runs(count, RAYS_PER_TASK, [&](size_t begin, size_t end) {
    for (size_t ray = begin; ray < end; ++ray) visit(int(ray));
  });
}

// Writes those of the rays from `begin` up to `end` to the first rows of `out`.
void encode_directions_of(const float* rays, size_t begin, size_t end, float* out) {
  for_each_batch(begin, end, [&](RowBatch batch) {
    Lanes direction[3], columns[DIRECTION_COLUMNS];
    batch.load<3>(rays + 3, direction, FIELD_RAY_FLOATS);
    direction_columns(direction, columns);
    batch.first -= begin;
    batch.store<DIRECTION_COLUMNS>(columns, out);
  });
}

// A tile of rays advances a sample at a time. A ray that ends gives its place to the next.
class Marcher {
  const MarchArguments& args_;
  const size_t begin_, end_;
  SimdNetworkTile density_, color_;
  std::vector<float> directions_;
  MarchedRay rays_[TILE];
  int count_ = 0;

  void describe_directions() {
    directions_.resize((end_ - begin_) * DIRECTION_COLUMNS);
    encode_directions_of(args_.sampling.rays, begin_, end_, directions_.data());
    constexpr int CODE_START = GEOMETRY_COLUMNS + DIRECTION_COLUMNS;
    for (int n = 0; n < TILE; ++n) {
      float* row = color_.inputs() + n * args_.color.inputs;
      std::copy_n(args_.code, args_.color.inputs - CODE_START, row + CODE_START);
    }
  }

  void absorb_samples() {
    PointTile points;
    for (int n = 0; n < count_; ++n) {
      for (int axis = 0; axis < 3; ++axis) points.axes[axis][n] = rays_[n].sample.point[axis];
    }
    encode_tile(args_.grid, points, count_, density_.inputs(), args_.density.inputs);
    density_.run(count_);
    float weights[TILE];
    int shaded[TILE], shaded_count = 0;
    for (int n = 0; n < count_; ++n) {
      const float* geometry = density_.outputs() + n * GEOMETRY_COLUMNS;
      weights[n] = rays_[n].absorb(args_, geometry[0]);
      if (!args_.color.weights || !(weights[n] > LEAST_SHADED_WEIGHT)) continue;
      float* row = color_.inputs() + shaded_count * args_.color.inputs;
      const float* direction = &directions_[(rays_[n].walk.ray - begin_) * DIRECTION_COLUMNS];
      std::copy_n(direction, DIRECTION_COLUMNS, std::copy_n(geometry, GEOMETRY_COLUMNS, row));
      shaded[shaded_count++] = n;
    }
    color_.run(shaded_count);
    for (int i = 0; i < shaded_count; ++i) {
      const float* color = color_.outputs() + i * args_.color.outputs;
      for (int c = 0; c < 3; ++c) rays_[shaded[i]].color[c] += weights[shaded[i]] * color[c];
    }
  }

 public:
  Marcher(const MarchArguments& args, size_t begin, size_t end)
      : args_(args), begin_(begin), end_(end), density_(args.density), color_(args.color) {}

  void run() {
    if (args_.color.weights) describe_directions();
    for (size_t next = begin_;;) {
      while (count_ < TILE && next < end_) {
        rays_[count_].begin(args_, int(next++));
        count_ += rays_[count_].advance(args_);
      }
      if (count_ == 0) return;
      absorb_samples();
      for (int n = count_ - 1; n >= 0; --n) {
        if (!rays_[n].advance(args_)) rays_[n] = rays_[--count_];
      }
    }
  }
};

}  // namespace

void pixel_rays(const PixelRaysArguments& args) {
  parallel_rays(args.count, [&](int ray) { pixel_ray(args, ray); });
}

void encode_directions(const DirectionArguments& args) {
  parallel_runs(args.count, RAYS_PER_TASK, [&](size_t begin, size_t end) {
    encode_directions_of(args.rays, begin, end, args.columns + begin * DIRECTION_COLUMNS);
  });
}

void list_samples(const ListSamplesArguments& args) {
  parallel_rays(args.sampling.count, [&](int ray) { list_ray(args, ray); });
}

void resample(const ResampleArguments& args) {
  parallel_rays(args.count, [&](int ray) { resample_ray(args, ray); });
}

void composite(const CompositeArguments& args) {
  parallel_rays(args.count, [&](int ray) { composite_ray(args, ray); });
}

void composite_backward(const CompositeBackwardArguments& args) {
  parallel_rays(args.forward.count, [&](int ray) { composite_ray_backward(args, ray); });
}

void march_field(const MarchArguments& args) {
  pack_network(args.density);
  if (args.color.weights) pack_network(args.color);
  // Long runs keep the tiles full. A ray's result does not depend on its neighbours.
  const size_t even = args.sampling.count / (4 * thread_count()) + 1;
  parallel_runs(args.sampling.count, std::clamp<size_t>(even, TILE, 2048),
                [&](size_t begin, size_t end) { Marcher(args, begin, end).run(); });
}

EXPORT_KERNEL(pixel_rays);
EXPORT_KERNEL(encode_directions);
EXPORT_KERNEL(list_samples);
EXPORT_KERNEL(resample);
EXPORT_KERNEL(composite);
EXPORT_KERNEL(composite_backward);
EXPORT_KERNEL(march_field);

}  // namespace fields
