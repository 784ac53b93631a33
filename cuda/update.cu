// The projection's backward pass with Adam inside it. Gradients never reach memory, and the higher
// harmonics of rows without a colour gradient are not even read: they catch up later.
#include "update_rows.cuh"

namespace {

// Floats in a row of each dense column, in the order of GaussianColumns.
constexpr int DENSE_COLUMNS = 5, DENSE_FLOATS = 14;
MATH constexpr int width_of(int column) { return column == 2 ? 4 : column == 3 ? 1 : 3; }

MATH float* column_of(const GaussianColumns& c, int column) {
  return column == 0   ? c.means
         : column == 1 ? c.scales
         : column == 2 ? c.quaternions
         : column == 3 ? c.opacities
                       : c.sh0;
}

// Calls `visit(k, column, element)` for the k-th of a lane's floats. A warp's rows of a column are
// one stretch of memory, which its lanes take in turns.
template <class Visit>
MATH void for_each_dense(Visit visit) {
  int k = 0;
  UNROLL
  for (int column = 0; column < DENSE_COLUMNS; ++column) {
    UNROLL
    for (int i = 0; i < width_of(column); ++i, ++k) visit(k, column, i * WARP_SIZE + lane_index());
  }
}

struct Parameter {
  float value, first, second;
};

MATH void update_dense_columns(const UpdateArguments& args, long long index,
                               const Gradient& gradient, bool visible) {
  __shared__ float all_gradients[ROW_THREADS * DENSE_FLOATS];
  const int lane = lane_index();
  float* gradients = all_gradients + (threadIdx.x - lane) * DENSE_FLOATS;
  const StepState& step = *args.step;
  const GaussianColumns &p = args.forward.gaussians, &m = args.first_moments,
                        &v = args.second_moments;
  GaussianRow<float> d = gradient.geometry;
  const bool penalised = (step.opacity_penalty != 0.f || step.scale_penalty != 0.f) &&
                         (visible || step.penalize_unseen);
  if (penalised && index < args.forward.count)
    add_penalties(step, load_geometry(p, index), visible, d);
  store_row<3>(gradients, lane, d.mean);
  store_row<3>(gradients + 3 * WARP_SIZE, lane, d.scale);
  store_row<4>(gradients + 6 * WARP_SIZE, lane, d.quaternion);
  store_row<1>(gradients + 10 * WARP_SIZE, lane, &d.opacity);
  put_vector(gradients + 11 * WARP_SIZE + 3 * lane, vector_at<float>(gradient.color) * SH_0);
  __syncwarp();

  // Every load comes before any store, so that they are all in flight together.
  const long long first_row = index - lane;
  const int rows = int(min((long long)WARP_SIZE, args.forward.count - first_row));
  Parameter parameters[DENSE_FLOATS];
  for_each_dense([&](int k, int column, int element) {
    if (element >= rows * width_of(column)) return;
    const long long at = first_row * width_of(column) + element;
    parameters[k] = {column_of(p, column)[at], column_of(m, column)[at], column_of(v, column)[at]};
  });
  const AdamSettings settings = step.adam;
  float rates[DENSE_COLUMNS];
  load_row<DENSE_COLUMNS>(step.rates, 0, rates);
  for_each_dense([&](int k, int column, int element) {
    if (element >= rows * width_of(column)) return;
    const long long at = first_row * width_of(column) + element;
    Parameter& own = parameters[k];
    adam_step(settings, rates[column], gradients[k * WARP_SIZE + lane], own.value, own.first,
              own.second);
    column_of(p, column)[at] = own.value;
    column_of(m, column)[at] = own.first, column_of(v, column)[at] = own.second;
  });
}

struct DueRow {
  RestFactors factors;
  MissedSteps missed;
  int lane;
};

MATH void update_rest_harmonics(const UpdateArguments& args, long long index,
                                const Gradient& gradient) {
  __shared__ DueRow due_rows[ROW_THREADS];
  DueRow* rows = due_rows + (threadIdx.x - lane_index());
  const AdamSettings settings = args.step->adam;
  int missed = 0;
  bool due = false;
  if (index < args.forward.count) {
    missed = args.missed_steps[index];
    const float* d = gradient.color;
    due = d[0] != 0.f || d[1] != 0.f || d[2] != 0.f || missed == MAX_MISSED_STEPS - 1;
    args.missed_steps[index] = due ? 0 : missed + 1;
  }
  const unsigned due_lanes = __ballot_sync(FULL_WARP, due);
  if (due) {
    DueRow& row = rows[__popc(due_lanes & lanes_below())];
    row.factors.set(gradient);
    row.missed = {args.step->drift[missed], power_of_two(missed * log2f(settings.beta1)),
                  power_of_two(missed * log2f(settings.beta2))};
    row.lane = lane_index();
  }
  __syncwarp();

  constexpr int FLOATS = REST_FLOATS > 0 ? REST_FLOATS : 1, IN_FLIGHT = 4;
  const int stride = args.forward.rest_floats;
  const long long first_float = (index - lane_index()) * stride;
  float* values = args.forward.gaussians.sh_rest + first_float;
  float* first_moments = args.first_moments.sh_rest + first_float;
  float* second_moments = args.second_moments.sh_rest + first_float;
  const float rate = args.step->rates[5];
  const unsigned total = __popc(due_lanes) * FLOATS;
#pragma unroll 1
  for (unsigned first = lane_index(); first < total; first += IN_FLIGHT * WARP_SIZE) {
    Parameter parameters[IN_FLIGHT];
    unsigned at[IN_FLIGHT];
    UNROLL
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const unsigned i = first + k * WARP_SIZE;
      if (i >= total) break;
      at[k] = rows[i / FLOATS].lane * stride + i % FLOATS;
      parameters[k] = {values[at[k]], first_moments[at[k]], second_moments[at[k]]};
    }
    UNROLL
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const unsigned i = first + k * WARP_SIZE;
      if (i >= total) break;
      const DueRow& row = rows[i / FLOATS];
      Parameter& own = parameters[k];
      catch_up(settings, row.missed, own.value, own.first, own.second);
      adam_step(settings, rate, row.factors.gradient(i % FLOATS), own.value, own.first, own.second);
      values[at[k]] = own.value, first_moments[at[k]] = own.first,
      second_moments[at[k]] = own.second;
    }
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(ROW_THREADS) update(UpdateArguments args) {
  if (args.status->overflowed) return;
  const long long index = thread_row();
  if (index == 0) ++args.status->completed_steps;
  const ThreadGradient gradient(args.forward, args.splat_gradients, args.color_gradients,
                                args.camera_gradients, index);
  if (gradient.visible && args.statistics) record_statistics(args, index, gradient.d_splat);
  update_dense_columns(args, index, gradient.row, gradient.visible);
  if (SH_DEGREE > 0) update_rest_harmonics(args, index, gradient.row);
}
