// Projection of Spacetime Gaussians at a time, and its backward pass.
#include "arguments/tiles.h"
#include "math/spacetime.h"
#include "row_access.cuh"

struct ThreadRow {
  long long row;

  MATH ThreadRow(const ProjectClipArguments& args, long long index)
      : row(args.rows ? args.rows[index] : index) {}

  template <int WIDTH>
  MATH void load(const float* table, float* values) const {
    load_row<WIDTH>(table, row, values);
  }

  template <int WIDTH>
  MATH void store(bool wanted, const float* values, float* table) const {
    if (wanted) store_row<WIDTH>(table, row, values);
  }
};

extern "C" __global__ void __launch_bounds__(ROW_THREADS) project_clip(ProjectClipArguments args) {
  const long long index = thread_row();
  if (index >= args.project.count) return;
  Splat<float> splat = {};
  float color[3] = {};
  const bool visible = project_spacetime<float>(args, ThreadRow(args, index), splat, color);
  store_splat(args.project.splats, index, visible ? splat : Splat<float>{});
  UNROLL
  for (int c = 0; c < 3; ++c) color[c] = keep_if(visible, color[c]);
  store_row<3>(args.project.colors, index, color);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    project_clip_backward(ProjectClipBackwardArguments args) {
  const ProjectArguments& project = args.forward.project;
  const long long index = thread_row();
  const bool visible =
      index < project.count && project.splats[index * SPLAT_FLOATS + SPLAT_OPACITY] > 0.f;
  RowGradient<0, float> gradient = {};
  bool touched = false;
  if (visible) {
    const Splat<float> d_splat = load_splat(args.splat_gradients, index);
    float color[3], d_color[3];
    load_row<3>(project.colors, index, color);
    load_row<3>(args.color_gradients, index, d_color);
    touched = has_gradient(d_splat, d_color);
    project_spacetime_backward<float>(args, ThreadRow(args.forward, index), true, d_splat, color,
                                      d_color, gradient);
  }
  tally_gradients(project.tally, touched, gradient.sound);
  add_camera_gradients(args.camera_gradients, touched, gradient.camera);
}
