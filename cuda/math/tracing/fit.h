// Fitting the tree's frames and boxes to the Gaussians as they now are, and the gradient back.
#pragma once

#include "arguments/tracing.h"
#include "math/constants.h"
#include "math/gaussian.h"
#include "math/tracing/wide.h"

// Thinner than this, the squares of a frame's entries would leave the range of a float.
constexpr float SMALLEST_SCALE = 1e-12f;

// WIDE Gaussians and their maps, given `row_of(lane)`.
struct Framed {
  Gaussian<Wide> g;
  Vector3<Wide> inverse_scale;
  Matrix3<Wide> map;

  template <class RowOf>
  MATH Framed(const Tree& tree, RowOf row_of) {
    const auto read = [&](const float* column, int width, int i) {
      return gather_wide([&](int lane) { return column[(long long)row_of(lane) * width + i]; });
    };
    GaussianRow<Wide> row;
    UNROLL
    for (int i = 0; i < 3; ++i) {
      row.mean[i] = read(tree.gaussians.means, 3, i);
      row.scale[i] = read(tree.gaussians.scales, 3, i);
    }
    UNROLL
    for (int i = 0; i < 4; ++i) row.quaternion[i] = read(tree.gaussians.quaternions, 4, i);
    row.opacity = read(tree.gaussians.opacities, 1, 0);
    g = activate(row, false);
    if (tree.surfels) g.scale.z = 0.f;
    inverse_scale = {1.f / maximum(g.scale.x, SMALLEST_SCALE),
                     1.f / maximum(g.scale.y, SMALLEST_SCALE),
                     tree.surfels ? Wide(1.f) : 1.f / maximum(g.scale.z, SMALLEST_SCALE)};
    const Vector3<Wide>* r = g.rotation.rows;
    map = {{Vector3<Wide>{r[0].x, r[1].x, r[2].x} * inverse_scale.x,
            Vector3<Wide>{r[0].y, r[1].y, r[2].y} * inverse_scale.y,
            Vector3<Wide>{r[0].z, r[1].z, r[2].z} * inverse_scale.z}};
  }
};

// WIDE slots from `slot` on. A box holds all that is opaque enough to count, padded against
// rounding. Gaussians that are fainter or not finite get an empty one.
MATH void fit_slots(const Tree& tree, long long slot) {
  const int* rows = tree.rows + slot;
  const Framed framed(tree, [&](int lane) { return rows[lane] < 0 ? 0 : rows[lane]; });
  const Gaussian<Wide>& g = framed.g;
  const Wide log_opacity = logarithm2(g.opacity);
  const Wide reach = square_root(2.f * LN_2 * (log_opacity + (1e-2f - tree.log_min_alpha)));
  Wide frame[FRAME_FIELDS], half[3];
  put_vector(frame + FRAME_MEAN, g.mean);
  UNROLL
  for (int i = 0; i < 3; ++i) {
    put_vector(frame + 3 * i, framed.map.rows[i]);
    const Vector3<Wide> axes = g.rotation.rows[i] * g.scale;
    half[i] = reach * square_root(dot(axes, axes)) + 3e-7f * absolute(frame[FRAME_MEAN + i]);
  }
  const auto drawn = (gather_wide([&](int lane) { return float(rows[lane]); }) >= 0.f) &
                     is_finite(g.opacity) & is_finite(half[0] + half[1] + half[2]);
  frame[FRAME_OPACITY] = select(drawn, log_opacity, -LARGEST_FLOAT);

  const long long leaf = slot / BRANCHES;
  float* fields = tree.leaves + leaf * FRAME_FIELDS * BRANCHES + slot % BRANCHES;
  float* box = tree.boxes + (tree.first_leaf + leaf) * BOX_FIELDS * BRANCHES + slot % BRANCHES;
  UNROLL
  for (int i = 0; i < FRAME_FIELDS; ++i) store_wide(fields + i * BRANCHES, frame[i]);
  UNROLL
  for (int i = 0; i < 3; ++i) {
    const Wide mean = frame[FRAME_MEAN + i];
    store_wide(box + i * BRANCHES, select(drawn, mean - half[i], LARGEST_FLOAT));
    store_wide(box + (3 + i) * BRANCHES, select(drawn, mean + half[i], -LARGEST_FLOAT));
  }
  for (int lane = 0; tree.frames && lane < WIDE && rows[lane] >= 0; ++lane) {
    UNROLL
    for (int i = 0; i < FRAME_FIELDS; ++i)
      tree.frames[(long long)rows[lane] * FRAME_FLOATS + i] = lane_of(frame[i], lane);
  }
}

// Gives a node's parent the box around all that the node holds. Past the last child, it is empty.
MATH void merge_node(const MergeArguments& args, int child) {
  const long long node = args.first_child + child;
  const float* own = args.boxes + node * BOX_FIELDS * BRANCHES;
  float* merged = args.boxes + (node - 1) / BRANCHES * BOX_FIELDS * BRANCHES + child % BRANCHES;
  for (int i = 0; i < 3; ++i) {
    float low = LARGEST_FLOAT, high = -LARGEST_FLOAT;
    for (int entry = 0; child < args.children && entry < BRANCHES; ++entry) {
      const float from = own[i * BRANCHES + entry], to = own[(3 + i) * BRANCHES + entry];
      low = from < low ? from : low, high = to > high ? to : high;
    }
    merged[i * BRANCHES] = low, merged[(3 + i) * BRANCHES] = high;
  }
}

// Up to WIDE rows from `first` on. Gradients that would not be finite are zero.
MATH void fit_rows_backward(const FitBackwardArguments& args, long long first) {
  const int size = args.tree.count - first < WIDE ? int(args.tree.count - first) : WIDE;
  const auto row_of = [&](int lane) { return first + (lane < size ? lane : 0); };
  const Framed framed(args.tree, row_of);
  Wide d[FRAME_FIELDS], total = 0.f;
  UNROLL
  for (int i = 0; i < FRAME_FIELDS; ++i) {
    d[i] = gather_wide([&](int l) { return args.frame_gradients[row_of(l) * FRAME_FLOATS + i]; });
    total = total + d[i];
  }
  GaussianRow<Wide> out;
  Matrix3<Wide> d_rotation;
  UNROLL
  for (int i = 0; i < 3; ++i) {
    out.mean[i] = d[FRAME_MEAN + i];
    out.scale[i] = -dot(framed.map.rows[i], vector_at<Wide>(d + 3 * i));
    d_rotation.rows[i] = Vector3<Wide>{d[i], d[3 + i], d[6 + i]} * framed.inverse_scale;
  }
  if (args.tree.surfels) out.scale[2] = 0.f;
  quaternion_backward(framed.g, d_rotation, out.quaternion);
  out.opacity = d[FRAME_OPACITY] * (1.f - framed.g.opacity);

  const auto sound = is_finite(total + out.quaternion[0] + out.opacity + out.scale[0]);
  const auto write = [&](float* column, int width, const Wide* values) {
    for (int i = 0; i < width; ++i) {
      const Wide kept = keep_if(sound, values[i]);
      for (int lane = 0; lane < size; ++lane)
        column[(first + lane) * width + i] = lane_of(kept, lane);
    }
  };
  write(args.gradients.means, 3, out.mean), write(args.gradients.scales, 3, out.scale);
  write(args.gradients.quaternions, 4, out.quaternion);
  write(args.gradients.opacities, 1, &out.opacity);
}
