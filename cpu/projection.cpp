// Projection and its backward pass, with one Gaussian per lane.
#include "export.h"
#include "gaussian_rows.h"
#include "kernels.h"
#include "math/optics.h"
#include "math/playback.h"

namespace {

// sh0 and then sh_rest, from their own columns.
template <int DEGREE>
struct StoredColors {
  const ProjectArguments& args;

  MATH void prefetch(size_t row) const {
    prefetch_floats<RestHarmonics<DEGREE>::FLOATS>(args.gaussians.sh_rest + row * args.rest_floats);
  }
  MATH Vector3<Lanes> seen(RowBatch batch, LaneMask needed,
                           const Harmonics<DEGREE, Lanes>& from) const {
    Lanes sh0[3];
    batch.load<3>(args.gaussians.sh0, sh0);
    return from.color(sh0, RestHarmonics<DEGREE>(args, batch, needed).values);
  }
};

template <int DEGREE>
struct PackedColors {
  static constexpr int WORDS = PackedLayout<DEGREE>::WORDS;
  const float* harmonics;

  MATH void prefetch(size_t row) const { prefetch_floats<WORDS>(harmonics + row * WORDS); }
  MATH Vector3<Lanes> seen(RowBatch batch, LaneMask needed,
                           const Harmonics<DEGREE, Lanes>& from) const {
    static constexpr float ZEROS[WORDS] = {};
    const float* rows[LANES];
    std::fill_n(rows, LANES, ZEROS);
    for_each_bit(lane_bits(needed),
                 [&](int lane) { rows[lane] = harmonics + (batch.first + lane) * WORDS; });
    Lanes words[WORDS], values[2 * WORDS];
    gather_rows<WORDS>([&](int lane) { return rows[lane]; }, words);
    for (int i = 0; i < WORDS; ++i) {
      const BitVector bits = BitVector(words[i].v);
      values[2 * i] = high_half(bits << 16), values[2 * i + 1] = high_half(bits);
    }
    return from.color(values, values + 3);
  }

  // A half's bits, moved to where a float has them, lack only the difference of the two biases.
  static MATH Lanes high_half(BitVector bits) {
    return Lanes(FloatVector(BitVector(IntVector(bits) >> 3) & 0x8FFFE000u)) * 0x1p112f;
  }
};

// Writes the batch's splats, and returns those that are visible.
template <class Camera>
__attribute__((noinline, flatten)) LaneMask project_batch(const ProjectArguments& args,
                                                          const Camera& camera, RowBatch batch) {
  Lanes mean[3];
  batch.load<3>(args.gaussians.means, mean);
  Splat<Lanes> s;
  const Lanes range = range_of(camera, to_camera(camera, vector_at<Lanes>(mean)));
  if (args.order) batch.store<1>(&range, args.order);
  LaneMask visible = within_range(camera, range);
  if (any_lane(visible)) {
    const Gaussian<Lanes> gaussian = activate(load_geometry(args.gaussians, batch), args.activated);
    visible = project_gaussian(args, camera, gaussian, s) & batch.present();
  }
  if (!any_lane(visible)) return batch.clear(args.splats, SPLAT_FLOATS), visible;
  Lanes row[] = {s.x, s.y, s.conic_xx, s.conic_xy, s.conic_yy, s.opacity, s.depth, s.radius};
  for (Lanes& value : row) value = keep_if(visible, value);
  batch.store<SPLAT_FLOATS>(row, args.splats);
  return visible;
}

// A splat whose colour is not finite is culled after all.
template <int DEGREE, class Colors>
MATH void color_batch(const ProjectArguments& args, const CameraState& camera, RowBatch batch,
                      LaneMask visible, const Colors& colors) {
  if (!any_lane(visible)) return batch.clear(args.colors, 3);
  Lanes mean[3], color[3];
  batch.load<3>(args.gaussians.means, mean);
  put_vector(color, colors.seen(batch, visible, {camera, vector_at<Lanes>(mean)}));
  const LaneMask sound = visible & is_finite(color[0] + color[1] + color[2]);
  for (Lanes& channel : color) channel = keep_if(sound, maximum(channel, 0.f));
  batch.store<3>(color, args.colors);
  for_each_bit(lane_bits(visible) & ~lane_bits(sound), [&](int lane) {
    std::fill_n(args.splats + (batch.first + lane) * SPLAT_FLOATS, SPLAT_FLOATS, 0.f);
  });
}

// Colours come a few batches after splats, while their harmonics are on the way from memory.
template <int DEGREE, class Colors>
void project_rows(const ProjectArguments& all, const Colors& colors) {
  constexpr size_t LAG = 2 * 16;
  // The views of the same rows follow each other, and find them in the cache.
  parallel_for(row_task_count(all.count) * all.views, [&](int task) __attribute__((flatten)) {
    const ProjectArguments args = view_of(all, task % all.views);
    const RealCamera real_camera(args);
    const CameraState& camera = real_camera;
    const size_t begin = task / all.views * ROWS_PER_TASK,
                 end = std::min<size_t>(args.count, begin + ROWS_PER_TASK);
    LaneMask visible[ROWS_PER_TASK / LANES];
    for (size_t first = begin; first < end + LAG; first += LANES) {
      if (first < end) {
        const RowBatch batch = RowBatch::at(first, end);
        const LaneMask own = args.optics ? project_batch(args, real_camera, batch)
                                         : project_batch(args, camera, batch);
        visible[(first - begin) / LANES] = own;
        if (args.colors)
          for_each_bit(lane_bits(own), [&](int lane) { colors.prefetch(first + lane); });
      }
      if (args.colors && first >= begin + LAG) {
        color_batch<DEGREE>(args, camera, RowBatch::at(first - LAG, end),
                            visible[(first - LAG - begin) / LANES], colors);
      }
    }
  });
}

MATH void clear_gradients(const ProjectBackwardArguments& args, RowBatch batch) {
  const GaussianColumns& out = args.gradients;
  batch.clear(out.means, 3), batch.clear(out.scales, 3);
  batch.clear(out.quaternions, 4), batch.clear(out.opacities, 1);
  if (out.sh0) batch.clear(out.sh0, 3), batch.clear(out.sh_rest, args.forward.rest_floats);
}

template <int DEGREE, class Camera>
MATH void add_gradients(const ProjectBackwardArguments& args, RowBatch batch,
                        const BatchGradient<DEGREE, Camera>& gradient) {
  const GaussianColumns& out = args.gradients;
  add_geometry(out, batch, gradient.row.geometry);
  if (!out.sh0) return;
  Lanes sh0[3];
  gradient.expand_sh0(sh0);
  add_rows<3>(batch, sh0, out.sh0);
  if constexpr (DEGREE > 0) {
    constexpr int FLOATS = BatchGradient<DEGREE>::REST_FLOATS;
    float rows[LANES * FLOATS];
    gradient.expand_rest(rows);
    const LaneMask colored = (sh0[0] != 0.f) | (sh0[1] != 0.f) | (sh0[2] != 0.f);
    add_rest<FLOATS>(args.forward, batch, colored, rows, out.sh_rest);
  }
}

template <class Camera>
void backward_rows(const ProjectBackwardArguments& all) {
  std::vector<ProjectBackwardArguments> views;
  std::vector<BackwardSums> sums;
  for (int view = 0; view < all.forward.views; ++view) {
    views.push_back(view_of<Camera>(all, view));
    sums.emplace_back(views[view].forward, views[view].camera_gradients);
  }
  with_sh_degree(all.forward.sh_degree, [&](auto degree) {
    parallel_batches(all.forward.count, [&](RowBatch batch) {
      for (size_t view = 0; view < views.size(); ++view) {
        const ProjectBackwardArguments& args = views[view];
        const BatchGradient<decltype(degree)::value, Camera> gradient(
            args.forward, args.splat_gradients, args.color_gradients, batch, sums[view]);
        if (!args.accumulate) clear_gradients(args, batch);
        if (!gradient.is_zero) add_gradients(args, batch, gradient);
      }
    });
  });
  for (const BackwardSums& each : sums) each.finish();
}

}  // namespace

void project(const ProjectArguments& args) {
  with_sh_degree(args.sh_degree, [&](auto degree) {
    project_rows<degree.value>(args, StoredColors<degree.value>{args});
  });
}

void project_packed(const ProjectPackedArguments& args) {
  const float* harmonics = reinterpret_cast<const float*>(args.harmonics);
  with_sh_degree(args.project.sh_degree, [&](auto degree) {
    project_rows<degree.value>(args.project, PackedColors<degree.value>{harmonics});
  });
}
EXPORT_KERNEL(project_packed);

void project_backward(const ProjectBackwardArguments& args) {
  args.forward.optics ? backward_rows<RealCamera>(args) : backward_rows<CameraState>(args);
}
