// Batches of Gaussians in lanes, for the kernels that run once per Gaussian.
#pragma once

#include <type_traits>
#include <vector>

#include "math/row_gradient.h"
#include "threads.h"

// Calls `run` with the degree as a compile-time constant.
template <class Run>
void with_sh_degree(int degree, Run run) {
  if (degree == 0) run(std::integral_constant<int, 0>());
  if (degree == 1) run(std::integral_constant<int, 1>());
  if (degree == 2) run(std::integral_constant<int, 2>());
  if (degree == 3) run(std::integral_constant<int, 3>());
}

MATH GaussianRow<Lanes> load_geometry(const GaussianColumns& columns, RowBatch batch) {
  GaussianRow<Lanes> row;
  batch.load<3>(columns.means, row.mean);
  batch.load<3>(columns.scales, row.scale);
  batch.load<4>(columns.quaternions, row.quaternion);
  batch.load<1>(columns.opacities, &row.opacity);
  return row;
}

// Adds FLOATS values at `from` to those at `to`.
template <int FLOATS>
MATH void add_floats(const float* from, float* to) {
  constexpr int WHOLE = FLOATS / LANES * LANES;
  for (int i = 0; i < WHOLE; i += LANES)
    (Lanes::load(to + i) + Lanes::load(from + i)).store(to + i);
  for (int i = WHOLE; i < FLOATS; ++i) to[i] += from[i];
}

template <int WIDTH>
MATH void add_rows(RowBatch batch, const Lanes* columns, float* table) {
  float rows[LANES * WIDTH], *to = table + batch.first * WIDTH;
  store_rows<WIDTH>(columns, rows);
  if (batch.size == LANES) return add_floats<LANES * WIDTH>(rows, to);
  for (int i = 0; i < batch.size * WIDTH; ++i) to[i] += rows[i];
}

MATH void add_geometry(const GaussianColumns& columns, RowBatch batch,
                       const GaussianRow<Lanes>& row) {
  add_rows<3>(batch, row.mean, columns.means);
  add_rows<3>(batch, row.scale, columns.scales);
  add_rows<4>(batch, row.quaternion, columns.quaternions);
  add_rows<1>(batch, &row.opacity, columns.opacities);
}

// Adds those of LANES rows of FLOATS that `lanes` picks to a column of higher harmonics.
template <int FLOATS>
MATH void add_rest(const ProjectArguments& args, RowBatch batch, LaneMask lanes, const float* rows,
                   float* column) {
  for_each_bit(lane_bits(lanes), [&](int lane) {
    add_floats<FLOATS>(rows + lane * FLOATS, column + (batch.first + lane) * args.rest_floats);
  });
}

// Higher harmonics are most of a row's bytes, so lanes that do not need theirs read zeros instead.
template <int DEGREE>
struct RestHarmonics {
  static constexpr int FLOATS = 3 * Harmonics<DEGREE, Lanes>::COUNT;
  Lanes values[FLOATS + 1];

  MATH RestHarmonics(const ProjectArguments& args, RowBatch batch, LaneMask needed) {
    if constexpr (DEGREE > 0) {
      static constexpr float ZEROS[FLOATS] = {};
      const float* rows[LANES];
      for (int lane = 0; lane < LANES; ++lane) rows[lane] = ZEROS;
      for_each_bit(lane_bits(needed), [&](int lane) {
        rows[lane] = args.gaussians.sh_rest + (batch.first + lane) * args.rest_floats;
      });
      gather_rows<FLOATS>([&](int lane) { return rows[lane]; }, values);
    }
  }
};

// What the rows of a backward pass add up to: per task, and then the tasks in order.
class BackwardSums {
  struct alignas(64) Task {
    double camera[REAL_CAMERA_GRADIENTS];
    GradientTally tally;
  };
  std::vector<Task> tasks_;
  double* camera_;
  int camera_count_;
  GradientTally* tally_;

 public:
  BackwardSums(const ProjectArguments& args, double* camera_gradients)
      : tasks_(row_task_count(args.count)),
        camera_(camera_gradients),
        camera_count_(args.optics ? REAL_CAMERA_GRADIENTS : CAMERA_GRADIENTS),
        tally_(args.tally) {}

  bool wants_camera() const { return camera_ != nullptr; }

  template <int COUNT = CAMERA_GRADIENTS>
  MATH void add_camera(RowBatch batch, const Lanes* gradients) {
    if (!wants_camera()) return;
    double* sums = tasks_[batch.first / ROWS_PER_TASK].camera;
    for (int i = 0; i < COUNT; ++i) sums[i] += sum_lanes(gradients[i]);
  }

  MATH void tally(RowBatch batch, unsigned touched, unsigned sound) {
    GradientTally& own = tasks_[batch.first / ROWS_PER_TASK].tally;
    own.rows += __builtin_popcount(touched), own.dropped += __builtin_popcount(touched & ~sound);
  }

  template <int DEGREE, class Camera>
  MATH void add(RowBatch batch, LaneMask touched,
                const RowGradient<DEGREE, Lanes, Camera>& gradient) {
    add_camera<CameraTraits<Camera>::GRADIENTS>(batch, gradient.camera);
    tally(batch, lane_bits(touched), lane_bits(gradient.sound));
  }

  void finish() const {
    for (const Task& task : tasks_) {
      for (int i = 0; camera_ && i < camera_count_; ++i) camera_[i] += task.camera[i];
      if (tally_) tally_->rows += task.tally.rows, tally_->dropped += task.tally.dropped;
    }
  }
};

// The backward pass of one batch. Most batches are hidden or off screen and skip it.
template <int DEGREE, class Camera = CameraState>
struct BatchGradient {
  static constexpr int REST_FLOATS = RestHarmonics<DEGREE>::FLOATS;
  Splat<Lanes> d_splat;
  LaneMask visible;
  bool is_zero;
  RowGradient<DEGREE, Lanes, Camera> row;  // unset where is_zero

  MATH BatchGradient(const ProjectArguments& args, const float* splat_gradients,
                     const float* color_gradients, RowBatch batch, BackwardSums& sums) {
    Lanes opacity, d[SPLAT_FLOATS], color[3] = {0.f, 0.f, 0.f}, d_color[3] = {0.f, 0.f, 0.f};
    batch.load<1>(args.splats + SPLAT_OPACITY, &opacity, SPLAT_FLOATS);
    visible = (opacity > 0.f) & batch.present();
    is_zero = true;
    if (!any_lane(visible)) return;

    batch.load<SPLAT_FLOATS>(splat_gradients, d);
    d_splat = splat_at(d);
    if (args.colors) batch.load<3>(color_gradients, d_color);
    const LaneMask touched = visible & has_gradient(d_splat, d_color);
    if (!any_lane(touched)) return;

    is_zero = false;
    if (args.colors) batch.load<3>(args.colors, color);
    const RestHarmonics<DEGREE> rest(args, batch, touched);
    row_backward(args, CameraTraits<Camera>::of(args), load_geometry(args.gaussians, batch),
                 rest.values, color, d_splat, d_color, touched, sums.wants_camera(), row);
    sums.add(batch, touched, row);
  }

  MATH void expand_sh0(Lanes* sh0) const {
    for (int c = 0; c < 3; ++c) sh0[c] = row.color[c] * SH_0;
  }

  // Writes LANES rows of REST_FLOATS.
  MATH void expand_rest(float* rows) const {
    Lanes rest[REST_FLOATS];
    UNROLL
    for (int k = 0; k < REST_FLOATS / 3; ++k) {
      put_vector(rest + 3 * k, vector_at<Lanes>(row.color) * row.basis[k]);
    }
    store_rows<REST_FLOATS>(rest, rows);
  }
};
