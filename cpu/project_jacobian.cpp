// The per-Gaussian halves of J v and of the diagonal of J^T W J, with one Gaussian per lane.
// Geometry does not depend on the SH degree, so it is compiled once rather than four times.
#include "gaussian_rows.h"
#include "kernels.h"
#include "math/curvature.h"

namespace {

#define COMPILED_ONCE __attribute__((noinline, flatten))

// What `project` wrote for a batch.
struct Projected {
  Splat<Lanes> splat;
  Lanes color[3];
  LaneMask visible;

  // Returns whether any splat is visible. The rest is set only then.
  MATH bool load(const ProjectArguments& args, RowBatch batch) {
    Lanes values[SPLAT_FLOATS];
    batch.load<SPLAT_FLOATS>(args.splats, values);
    splat = splat_at(values);
    visible = (splat.opacity > 0.f) & batch.present();
    if (any_lane(visible)) batch.load<3>(args.colors, color);
    return any_lane(visible);
  }
};

template <int DEGREE>
COMPILED_ONCE void batch_color_tangent(const ProjectTangentArguments& args, RowBatch batch,
                                       LaneMask visible, const Dual<Lanes>* mean, Lanes* out) {
  ProjectArguments moved = args.forward;
  moved.gaussians = args.direction;
  const RestHarmonics<DEGREE> rest(args.forward, batch, visible), d_rest(moved, batch, visible);
  Lanes d_sh0[3];
  batch.load<3>(args.direction.sh0, d_sh0);
  put_vector(out, color_tangent<DEGREE>(*moved.camera, mean, rest.values, d_sh0, d_rest.values));
}

// Writes the gradients of the colour to the mean, and adds the diagonal of the harmonics.
template <int DEGREE>
COMPILED_ONCE void add_color_curvature(const ProjectCurvatureArguments& args, RowBatch batch,
                                       LaneMask blended, const Lanes* mean, const Lanes* color,
                                       Vector3<Lanes>* color_by_mean) {
  const Harmonics<DEGREE, Lanes> harmonics(*args.forward.camera, vector_at<Lanes>(mean));
  color_gradients_by_mean(harmonics, RestHarmonics<DEGREE>(args.forward, batch, blended).values,
                          color_by_mean);
  Lanes sh0[3];
  put_vector(sh0, vector_at<Lanes>(color) * (SH_0 * SH_0));
  add_rows<3>(batch, sh0, args.diagonal.sh0);
  if constexpr (DEGREE > 0) {
    constexpr int FLOATS = RestHarmonics<DEGREE>::FLOATS;
    Lanes rest[FLOATS];
    for (int k = 0; k < harmonics.COUNT; ++k)
      put_vector(rest + 3 * k, vector_at<Lanes>(color) * (harmonics.basis[k] * harmonics.basis[k]));
    float rows[LANES * FLOATS];
    store_rows<FLOATS>(rest, rows);
    add_rest<FLOATS>(args.forward, batch, blended, rows, args.diagonal.sh_rest);
  }
}

}  // namespace

void project_tangent(const ProjectTangentArguments& args) {
  const ProjectArguments& forward = args.forward;
  decltype(&batch_color_tangent<0>) colors = nullptr;
  with_sh_degree(forward.sh_degree,
                 [&](auto degree) { colors = batch_color_tangent<decltype(degree)::value>; });
  parallel_batches(forward.count, [&, camera = *forward.camera](RowBatch batch) {
    Projected seen;
    if (!seen.load(forward, batch)) return;
    const GaussianRow<Dual<Lanes>> row =
        moving(load_geometry(forward.gaussians, batch), load_geometry(args.direction, batch));
    Lanes tangent[TANGENT_FLOATS];
    shape_tangent(forward, camera, row, seen.splat, tangent);
    colors(args, batch, seen.visible, row.mean, tangent + SHAPE_TERMS);
    finish_tangent(seen.color, seen.visible, tangent);
    batch.store<TANGENT_FLOATS>(tangent, args.tangents);
  });
}

void project_curvature(const ProjectCurvatureArguments& args) {
  const ProjectArguments& forward = args.forward;
  decltype(&add_color_curvature<0>) colors = nullptr;
  with_sh_degree(forward.sh_degree,
                 [&](auto degree) { colors = add_color_curvature<decltype(degree)::value>; });
  parallel_batches(forward.count, [&, camera = *forward.camera](RowBatch batch) {
    Projected seen;
    if (!seen.load(forward, batch)) return;
    Lanes sums[CURVATURE_FLOATS];
    batch.load<CURVATURE_FLOATS>(args.curvatures, sums);
    const LaneMask blended = seen.visible & was_blended(sums);
    if (!any_lane(blended)) return;
    const GaussianRow<Lanes> row = load_geometry(forward.gaussians, batch);
    Vector3<Lanes> color_by_mean[3];
    unclamped_only(seen.color, blended, sums);
    colors(args, batch, blended, row.mean, sums + COLOR_SUMS, color_by_mean);
    add_geometry(
        args.diagonal, batch,
        geometry_curvature(forward, camera, row, seen.splat, color_by_mean, sums, blended));
  });
}
