// Projection and its backward pass, with one Gaussian per lane.
#include "export.h"
#include "gaussian_rows.h"
#include "kernels.h"
#include "math/playback.h"

namespace {

// sh0 and then sh_rest, from their own columns.
template <int DEGREE>
struct StoredColors {
  Lanes sh0[3];
  RestHarmonics<DEGREE> rest;

  MATH StoredColors(const ProjectArguments& args, RowBatch batch, LaneMask needed)
      : rest(args, batch, needed) {
    batch.load<3>(args.gaussians.sh0, sh0);
  }
  MATH Vector3<Lanes> seen(const Harmonics<DEGREE, Lanes>& from) const {
    return from.color(sh0, rest.values);
  }
};

template <int DEGREE>
struct PackedColors {
  static constexpr int WORDS = PackedLayout<DEGREE>::WORDS;
  Lanes values[2 * WORDS];

  MATH PackedColors(const unsigned* harmonics, RowBatch batch, LaneMask needed) {
    static constexpr float ZEROS[WORDS] = {};
    const float* rows[LANES];
    std::fill_n(rows, LANES, ZEROS);
    for_each_bit(lane_bits(needed), [&](int lane) {
      rows[lane] = reinterpret_cast<const float*>(harmonics + (batch.first + lane) * WORDS);
    });
    Lanes words[WORDS];
    gather_rows<WORDS>([&](int lane) { return rows[lane]; }, words);
    for (int i = 0; i < WORDS; ++i) {
      const BitVector bits = BitVector(words[i].v);
      values[2 * i] = high_half(bits << 16), values[2 * i + 1] = high_half(bits);
    }
  }
  MATH Vector3<Lanes> seen(const Harmonics<DEGREE, Lanes>& from) const {
    return from.color(values, values + 3);
  }

  // A half's bits, moved to where a float has them, lack only the difference of the two biases.
  static MATH Lanes high_half(BitVector bits) {
    return Lanes(FloatVector(BitVector(IntVector(bits) >> 3) & 0x8FFFE000u)) * 0x1p112f;
  }
};

template <int DEGREE, class LoadColors>
MATH void project_batch(const ProjectArguments& args, const CameraState& camera, RowBatch batch,
                        LoadColors load_colors) {
  const auto cull_all = [&] {
    batch.clear(args.splats, SPLAT_FLOATS);
    if (args.colors) batch.clear(args.colors, 3);
  };
  Lanes mean[3];
  batch.load<3>(args.gaussians.means, mean);
  if (!any_lane(within_range(camera, to_camera(camera, vector_at<Lanes>(mean)).z)))
    return cull_all();

  const Gaussian<Lanes> gaussian = activate(load_geometry(args.gaussians, batch), args.activated);
  Splat<Lanes> s;
  LaneMask visible = project_gaussian(args, camera, gaussian, s) & batch.present();
  if (!any_lane(visible)) return cull_all();

  if (args.colors) {
    Lanes color[3];
    put_vector(color, load_colors(visible).seen(Harmonics<DEGREE, Lanes>(camera, gaussian.mean)));
    visible = visible & is_finite(color[0] + color[1] + color[2]);
    for (Lanes& channel : color) channel = keep_if(visible, maximum(channel, 0.f));
    batch.store<3>(color, args.colors);
  }
  Lanes row[] = {s.x, s.y, s.conic_xx, s.conic_xy, s.conic_yy, s.opacity, s.depth, s.radius};
  for (Lanes& value : row) value = keep_if(visible, value);
  batch.store<SPLAT_FLOATS>(row, args.splats);
}

MATH void clear_gradients(const ProjectBackwardArguments& args, RowBatch batch) {
  const GaussianColumns& out = args.gradients;
  batch.clear(out.means, 3), batch.clear(out.scales, 3);
  batch.clear(out.quaternions, 4), batch.clear(out.opacities, 1);
  if (out.sh0) batch.clear(out.sh0, 3), batch.clear(out.sh_rest, args.forward.rest_floats);
}

template <int DEGREE>
MATH void add_gradients(const ProjectBackwardArguments& args, RowBatch batch,
                        const BatchGradient<DEGREE>& gradient) {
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

}  // namespace

void project(const ProjectArguments& args) {
  with_sh_degree(args.sh_degree, [&](auto degree) {
    parallel_batches(args.count, [&args, camera = *args.camera](RowBatch batch) {
      constexpr int DEGREE = decltype(degree)::value;
      project_batch<DEGREE>(args, camera, batch, [&](LaneMask visible) {
        return StoredColors<DEGREE>(args, batch, visible);
      });
    });
  });
}

void project_packed(const ProjectPackedArguments& args) {
  with_sh_degree(args.project.sh_degree, [&](auto degree) {
    parallel_batches(args.project.count, [&args, camera = *args.project.camera](RowBatch batch) {
      constexpr int DEGREE = decltype(degree)::value;
      project_batch<DEGREE>(args.project, camera, batch, [&](LaneMask visible) {
        return PackedColors<DEGREE>(args.harmonics, batch, visible);
      });
    });
  });
}
EXPORT_KERNEL(project_packed);

void project_backward(const ProjectBackwardArguments& args) {
  BackwardSums sums(args.forward, args.camera_gradients);
  with_sh_degree(args.forward.sh_degree, [&](auto degree) {
    parallel_batches(args.forward.count, [&](RowBatch batch) {
      const BatchGradient<decltype(degree)::value> gradient(args.forward, args.splat_gradients,
                                                            args.color_gradients, batch, sums);
      if (!args.accumulate) clear_gradients(args, batch);
      if (!gradient.is_zero) add_gradients(args, batch, gradient);
    });
  });
  sums.finish();
}
