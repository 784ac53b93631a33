// A ray's hits, nearest first.
//
// Nodes and hits wait in one sorted queue, so a hit comes out only when no box can hold a nearer
// one, and a ray that turns opaque opens no box behind that point. If the queue fills, its far end
// is dropped and a further pass resumes there: by distance and row, so that no tie is lost.
#pragma once

#include "arguments/tracing.h"
#include "math/constants.h"
#include "math/tracing/wide.h"
#include "math/vector.h"

struct Ray {
  Vector3<float> origin, direction;
};

// Where a ray meets a Gaussian. `point` and `direction` are in the Gaussian's frame.
template <class Real>
struct Meeting {
  Vector3<Real> point, direction;
  Real distance, log_alpha;
};

// `field(i)` reads the frame.
template <class Real, class Field>
MATH Meeting<Real> meet(const Ray& ray, bool surfel, Field field) {
  const auto vector = [&](int i) { return Vector3<Real>{field(i), field(i + 1), field(i + 2)}; };
  const Matrix3<Real> map = {{vector(0), vector(3), vector(6)}};
  const Vector3<Real> origin = {ray.origin.x, ray.origin.y, ray.origin.z};
  const Vector3<Real> o = map.times(origin - vector(FRAME_MEAN));
  const Vector3<Real> d = map.times({ray.direction.x, ray.direction.y, ray.direction.z});
  Meeting<Real> m;
  m.direction = d;
  if (surfel) {
    m.distance = -o.z / d.z;
    m.point = {o.x + m.distance * d.x, o.y + m.distance * d.y, 0.f};
  } else {
    // For a thin Gaussian, o + distance * d would cancel to noise. The cross products do not.
    const Vector3<Real> step = d * (1.f / dot(d, d));
    m.distance = -dot(o, step);
    m.point = cross(step, cross(o, d));
  }
  m.log_alpha = field(FRAME_OPACITY) - (0.5f / LN_2) * dot(m.point, m.point);
  return m;
}

// A distance's bits, then what lies there: nodes, deepest first, and after them hits, by row.
using Key = unsigned long long;
constexpr unsigned FIRST_HIT = 1u << 31;

MATH Key key_of(float distance, unsigned what) {
  return Key(bits_of(distance) & ~FIRST_HIT) << 32 | what;
}
MATH float distance_of(Key key) { return float_from(unsigned(key >> 32)); }

// At most 15 nodes a level wait at one distance. The queue keeps more, so every pass gets further.
constexpr int QUEUE_SIZE = 160;

struct Queue {
  struct Entry {
    Key key;
    float alpha;
  };
  Entry* entries;  // the nearest is last
  int size;
  Key horizon;  // nothing from here on belongs to this pass

  MATH void push(Key key, float alpha) {
    if (key >= horizon) return;
    int place = size++;
    for (; place > 0 && entries[place - 1].key < key; --place) entries[place] = entries[place - 1];
    entries[place] = {key, alpha};
  }

  MATH void make_room() {
    if (size <= QUEUE_SIZE - BRANCHES) return;
    horizon = entries[BRANCHES - 1].key;
    size -= BRANCHES;
    for (int i = 0; i < size; ++i) entries[i] = entries[i + BRANCHES];
  }
};

// What the test of a ray against boxes keeps per axis.
struct Slabs {
  float origin[3], inverse[3];
  int entry_field[3];

  MATH explicit Slabs(const Ray& ray) {
    put_vector(origin, ray.origin), put_vector(inverse, ray.direction);
    UNROLL
    for (int i = 0; i < 3; ++i) {
      inverse[i] = 1.f / (fabsf(inverse[i]) < 1e-20f ? 1e-20f : inverse[i]);
      entry_field[i] = inverse[i] < 0.f ? 3 + i : i;
    }
  }
};

MATH void open_node(const Tree& tree, const Slabs& slabs, unsigned node, float from, Queue& queue) {
  constexpr float ROUNDING = 4e-6f;
  const float* boxes = tree.boxes + (long long)node * BOX_FIELDS * BRANCHES;
  for (int first = 0; first < BRANCHES; first += WIDE) {
    Wide enter = 0.f, leave = distance_of(queue.horizon);
    UNROLL
    for (int i = 0; i < 3; ++i) {
      const auto reach = [&](int field) {
        return (load_wide(boxes + field * BRANCHES + first) - slabs.origin[i]) * slabs.inverse[i];
      };
      enter = maximum(reach(slabs.entry_field[i]), enter);
      leave = minimum(reach(2 * i + 3 - slabs.entry_field[i]), leave);
    }
    enter = maximum(enter * (1.f - ROUNDING), from);
    for (unsigned bits = lane_bits(enter <= leave * (1.f + ROUNDING)); bits; bits &= bits - 1) {
      const int lane = lowest_lane(bits);
      const unsigned child = BRANCHES * node + 1 + first + lane;
      queue.push(key_of(lane_of(enter, lane), FIRST_HIT - 1 - child), 0.f);
    }
  }
}

MATH void open_leaf(const Tree& tree, const Ray& ray, long long leaf, Key start, Queue& queue) {
  const float* fields = tree.leaves + leaf * FRAME_FIELDS * BRANCHES;
  for (int first = 0; first < BRANCHES; first += WIDE) {
    const Meeting<Wide> m = meet<Wide>(
        ray, tree.surfels, [&](int i) { return load_wide(fields + i * BRANCHES + first); });
    unsigned bits = lane_bits((m.log_alpha >= tree.log_min_alpha) & (m.distance >= 0.f));
    if (!bits) continue;
    const Wide alpha = minimum(power_of_two(m.log_alpha), MAX_ALPHA);
    for (; bits; bits &= bits - 1) {
      const int lane = lowest_lane(bits);
      const long long row = tree.rows[leaf * BRANCHES + first + lane];
      const Key key = key_of(lane_of(m.distance, lane), FIRST_HIT + unsigned(row));
      if (key >= start) queue.push(key, lane_of(alpha, lane));
      prefetch(tree.gaussians.sh0 + 3 * row);
      for (int i = 0; i < tree.rest_floats; i += 16)
        prefetch(tree.gaussians.sh_rest + row * tree.rest_floats + i);
    }
  }
}

// Calls `visit(row, distance, alpha)` for each hit in turn, until it returns false.
template <class Visit>
MATH void walk(const Tree& tree, const Ray& ray, float near, float far, Visit visit) {
  if (!tree.count || !(dot(ray.origin, ray.direction) * 0.f == 0.f)) return;
  const Slabs slabs(ray);
  const Key end = key_of(far, 0);
  Queue::Entry entries[QUEUE_SIZE];
  for (Key start = key_of(near, 0); start < end;) {
    Queue queue = {entries, 0, end};
    queue.push(key_of(distance_of(start), FIRST_HIT - 1), 0.f);
    while (queue.size) {
      const Queue::Entry next = entries[--queue.size];
      const unsigned what = unsigned(next.key), node = FIRST_HIT - 1 - what;
      if (what >= FIRST_HIT) {
        if (!visit(int(what - FIRST_HIT), distance_of(next.key), next.alpha)) return;
        continue;
      }
      queue.make_room();
      if (node < unsigned(tree.first_leaf)) {
        open_node(tree, slabs, node, distance_of(next.key), queue);
      } else {
        open_leaf(tree, ray, node - tree.first_leaf, start, queue);
      }
    }
    start = queue.horizon;
  }
}
