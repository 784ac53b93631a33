// Projection of Spacetime Gaussians at a time, and its backward pass, with one Gaussian per lane.
#include "math/spacetime.h"

#include "export.h"
#include "gaussian_rows.h"

namespace {

// The rows that a batch of splats is made from. Lanes past its end repeat the last one.
struct PickedRows {
  RowBatch batch;
  const int* picked;

  // Masks leave long runs of rows, which load faster as they lie.
  MATH PickedRows(RowBatch splats, const int* rows) : batch(splats), picked(rows) {
    if (!rows) return;
    const int* own = rows + splats.first;
    int gaps = 0;
    for (int lane = 1; lane < splats.size; ++lane) gaps |= own[lane] - own[0] - lane;
    if (!gaps) batch.first = own[0], picked = nullptr;
  }

  MATH size_t row(int lane) const {
    const size_t index = batch.first + std::min(lane, batch.size - 1);
    return picked ? picked[index] : index;
  }

  template <int WIDTH>
  MATH void load(const float* table, Lanes* columns) const {
    if (!picked) return batch.load<WIDTH>(table, columns);
    gather_rows<WIDTH>([&](int lane) { return table + row(lane) * WIDTH; }, columns);
  }

  template <int WIDTH>
  MATH void store(LaneMask wanted, const Lanes* columns, float* table) const {
    float rows[LANES * WIDTH];
    store_rows<WIDTH>(columns, rows);
    for_each_bit(lane_bits(wanted), [&](int lane) {
      std::copy_n(rows + lane * WIDTH, WIDTH, table + row(lane) * WIDTH);
    });
  }
};

}  // namespace

void project_clip(const ProjectClipArguments& args) {
  const ProjectArguments& project = args.project;
  parallel_batches(project.count, [&](RowBatch batch) {
    Splat<Lanes> s;
    Lanes color[3];
    const LaneMask visible = project_spacetime<Lanes>(args, PickedRows{batch, args.rows}, s, color);
    if (!any_lane(visible)) {
      batch.clear(project.splats, SPLAT_FLOATS), batch.clear(project.colors, 3);
      return;
    }
    Lanes row[] = {s.x, s.y, s.conic_xx, s.conic_xy, s.conic_yy, s.opacity, s.depth, s.radius};
    for (Lanes& value : row) value = keep_if(visible, value);
    for (Lanes& channel : color) channel = keep_if(visible, channel);
    batch.store<SPLAT_FLOATS>(row, project.splats);
    batch.store<3>(color, project.colors);
  });
}

void project_clip_backward(const ProjectClipBackwardArguments& args) {
  const ProjectArguments& project = args.forward.project;
  BackwardSums sums(project, args.camera_gradients);
  parallel_batches(project.count, [&](RowBatch batch) {
    Lanes opacity, d_splat[SPLAT_FLOATS], color[3], d_color[3];
    batch.load<1>(project.splats + SPLAT_OPACITY, &opacity, SPLAT_FLOATS);
    const LaneMask visible = (opacity > 0.f) & batch.present();
    if (!any_lane(visible)) return;
    batch.load<SPLAT_FLOATS>(args.splat_gradients, d_splat);
    batch.load<3>(project.colors, color);
    batch.load<3>(args.color_gradients, d_color);
    RowGradient<0, Lanes> gradient;
    project_spacetime_backward<Lanes>(args, PickedRows{batch, args.forward.rows}, visible,
                                      splat_at(d_splat), color, d_color, gradient);
    sums.add(batch, visible & has_gradient(splat_at(d_splat), d_color), gradient);
  });
  sums.finish();
}

EXPORT_KERNEL(project_clip);
EXPORT_KERNEL(project_clip_backward);
