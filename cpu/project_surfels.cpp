// Projecting surfels, one per lane.
#include "export.h"
#include "gaussian_rows.h"
#include "math/surfel.h"

namespace {

template <int DEGREE>
MATH void project_batch(const ProjectSurfelsArguments& args, RowBatch batch) {
  const ProjectArguments& flat = args.flat;
  const Gaussian<Lanes> gaussian = activate(load_geometry(flat.gaussians, batch), false);
  ProjectedSurfel<Lanes> surfel(args, *flat.camera, gaussian);
  Lanes color[3] = {0.f, 0.f, 0.f}, sh0[3];
  if (const LaneMask needed = surfel.visible & batch.present(); any_lane(needed)) {
    batch.load<3>(flat.gaussians.sh0, sh0);
    const RestHarmonics<DEGREE> rest(flat, batch, needed);
    put_vector(color,
               Harmonics<DEGREE, Lanes>(*flat.camera, gaussian.mean).color(sh0, rest.values));
  }
  surfel.finish(color);
  batch.store<SPLAT_FLOATS>(surfel.splat, flat.splats);
  batch.store<SPLAT_FLOATS>(surfel.outline, args.outlines);
  batch.store<PLANE_FLOATS>(surfel.plane, args.planes);
  batch.store<3>(surfel.normal, args.normals), batch.store<3>(color, flat.colors);
}

}  // namespace

void project_surfels(const ProjectSurfelsArguments& args) {
  with_sh_degree(args.flat.sh_degree, [&](auto degree) {
    parallel_batches(args.flat.count,
                     [&](RowBatch batch) { project_batch<decltype(degree)::value>(args, batch); });
  });
}

void orient_surfels_backward(const OrientBackwardArguments& args) {
  const ProjectArguments& flat = args.forward.flat;
  BackwardSums sums(flat, args.camera_gradients);
  parallel_batches(flat.count, [&](RowBatch batch) {
    Lanes opacity, d_plane[PLANE_FLOATS], d_normal[3], d_camera[CAMERA_GRADIENTS];
    batch.load<1>(flat.splats + SPLAT_OPACITY, &opacity, SPLAT_FLOATS);
    const LaneMask visible = (opacity > 0.f) & batch.present();
    if (!any_lane(visible)) return;
    batch.load<PLANE_FLOATS>(args.plane_gradients, d_plane);
    batch.load<3>(args.normal_gradients, d_normal);
    GaussianRow<Lanes> d_row;
    const LaneMask sound =
        orient_backward(*flat.camera, activate(load_geometry(flat.gaussians, batch), false),
                        d_plane, vector_at<Lanes>(d_normal), visible, d_row, d_camera);
    add_geometry(args.gradients, batch, d_row);
    sums.add_camera(batch, d_camera);
    // project_backward has counted the others.
    sums.tally(batch, lane_bits(visible) & ~lane_bits(sound), 0);
  });
  sums.finish();
}

EXPORT_KERNEL(project_surfels);
EXPORT_KERNEL(orient_surfels_backward);
