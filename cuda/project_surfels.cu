// Projecting surfels, one per thread. Specialised by SH_DEGREE.
#include "math/harmonics.h"
#include "math/surfel.h"
#include "row_access.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    project_surfels(ProjectSurfelsArguments args) {
  const ProjectArguments& flat = args.flat;
  const long long index = thread_row();
  if (index >= flat.count) return;
  const CameraState camera = *flat.camera;
  const Gaussian<float> gaussian = activate(load_geometry(flat.gaussians, index), false);
  ProjectedSurfel<float> surfel(args, camera, gaussian);
  float color[3] = {};
  if (surfel.visible) {
    const Harmonics<SH_DEGREE, float> harmonics(camera, gaussian.mean);
    const float* rest = flat.gaussians.sh_rest + index * flat.rest_floats;
    put_vector(color, harmonics.color(flat.gaussians.sh0 + 3 * index, rest));
  }
  surfel.finish(color);
  store_splat(flat.splats, index, splat_at(surfel.splat));
  store_splat(args.outlines, index, splat_at(surfel.outline));
  store_row<PLANE_FLOATS>(args.planes, index, surfel.plane);
  store_row<3>(args.normals, index, surfel.normal);
  store_row<3>(flat.colors, index, color);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    orient_surfels_backward(OrientBackwardArguments args) {
  const ProjectArguments& flat = args.forward.flat;
  const long long index = thread_row();
  const bool visible =
      index < flat.count && flat.splats[index * SPLAT_FLOATS + SPLAT_OPACITY] > 0.f;
  float d_camera[CAMERA_GRADIENTS] = {};
  bool sound = true;
  if (visible) {
    GaussianRow<float> d_row;
    sound =
        orient_backward(*flat.camera, activate(load_geometry(flat.gaussians, index), false),
                        args.plane_gradients + index * PLANE_FLOATS,
                        vector_at<float>(args.normal_gradients + index * 3), true, d_row, d_camera);
    add_geometry(args.gradients, index, d_row);
  }
  tally_gradients(flat.tally, !sound, false);  // project_backward has counted the others
  add_camera_gradients(args.camera_gradients, visible, d_camera);
}
