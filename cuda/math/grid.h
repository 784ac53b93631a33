// The corners of a point's cell in one level of a feature grid: their rows, slots and weights.
#pragma once

#include "arguments/fields.h"
#include "math/dual.h"

namespace fields {

#ifdef LANE_COUNT
MATH BitVector to_index(Lanes whole) { return BitVector(to_integers(whole)); }
// No instruction divides vectors of integers, but doubles hold them exactly.
MATH BitVector wrapped(BitVector index, unsigned size) {
  typedef double Doubles __attribute__((vector_size(8 * LANES)));
  if (__builtin_expect(!sign_bits(BitVector(index >= size)), 1)) return index;
  const Doubles turns = __builtin_convertvector(index, Doubles) / double(size);
  return index - __builtin_convertvector(turns, BitVector) * size;
}
#else
MATH unsigned to_index(float whole) { return unsigned(__float2int_rz(whole)); }
MATH unsigned wrapped(unsigned index, unsigned size) { return index < size ? index : index % size; }
#endif

template <int DIMENSIONS, class Real>
struct CornerWeights {
  Real upper[DIMENSIONS], upper_slope[DIMENSIONS];

  // `f` is how far across its cell the point lies.
  MATH void place(int axis, Real f, float scale, bool is_smooth) {
    upper[axis] = is_smooth ? f * f * (3.f - 2.f * f) : f;
    upper_slope[axis] = is_smooth ? 6.f * scale * f * (1.f - f) : Real(scale);
  }

  // With an axis, the weight's derivative along it.
  MATH Real weight(int corner, int along = -1) const {
    Real product = factor(corner, 0, along);
    UNROLL
    for (int axis = 1; axis < DIMENSIONS; ++axis) product = product * factor(corner, axis, along);
    return product;
  }

 private:
  MATH Real factor(int corner, int axis, int along) const {
    const bool is_upper = corner >> axis & 1;
    if (axis == along) return is_upper ? upper_slope[axis] : -upper_slope[axis];
    return is_upper ? upper[axis] : 1.f - upper[axis];
  }
};

template <int DIMENSIONS, class Real>
struct Cell : CornerWeights<DIMENSIONS, Real> {
  static constexpr int CORNERS = 1 << DIMENSIONS;
  using Index = decltype(to_index(Real()));
  Index low[DIMENSIONS];
  Real fraction[DIMENSIONS];

  MATH Cell(const GridLevel& level, bool is_smooth, const Real* point) {
    UNROLL
    for (int axis = 0; axis < DIMENSIONS; ++axis) {
      const Real position = multiply_add(point[axis], level.scale, 0.5f);
      const Real whole = round_down(position);
      low[axis] = to_index(whole), fraction[axis] = position - whole;
      this->place(axis, fraction[axis], level.scale, is_smooth);
    }
  }

  // Where the level has probes, a corner's row is the first of its candidates.
  MATH void rows(const GridLevel& level, unsigned probes, Index* out) const {
    const unsigned primes[4] = {1u, 2654435761u, 805459861u, 3674653429u};
    const unsigned group = level.slots ? probes : 1u;
    if (level.hashes_rows) {
      hash(primes, group, level.rows, level.first_row, out);
    } else {
      enumerate(level.side, level.rows, level.first_row, out);
    }
  }

  MATH void slots(const GridLevel& level, Index* out) const {
    const unsigned primes[4] = {1u, 3674653429u, 2097192037u, 1434869437u};
    if (level.hashes_slots) {
      hash(primes, 1u, level.slots, level.first_slot, out);
    } else {
      enumerate(level.side, level.slots, level.first_slot, out);
    }
  }

 private:
  // `group` is a power of two, so multiplying by it commutes with the exclusive or.
  MATH void hash(const unsigned* primes, unsigned group, unsigned size, unsigned first,
                 Index* out) const {
    UNROLL
    for (int corner = 0; corner < CORNERS; ++corner) {
      Index mixed = {};
      UNROLL
      for (int axis = 0; axis < DIMENSIONS; ++axis) {
        const unsigned factor = primes[axis] * group;
        mixed ^= low[axis] * factor + (corner >> axis & 1) * factor;
      }
      out[corner] = (mixed & (size - 1)) + first;
    }
  }

  // A side of 0 gives every vertex the first row.
  MATH void enumerate(unsigned side, unsigned size, unsigned first, Index* out) const {
    const unsigned strides[4] = {side != 0, side, side * side, side * side * side};
    Index lowest = {};
    UNROLL
    for (int axis = 0; axis < DIMENSIONS; ++axis) lowest += low[axis] * strides[axis];
    UNROLL
    for (int corner = 0; corner < CORNERS; ++corner) {
      unsigned beyond = 0;
      UNROLL
      for (int axis = 0; axis < DIMENSIONS; ++axis) beyond += (corner >> axis & 1) * strides[axis];
      out[corner] = wrapped(lowest + beyond, size) + first;
    }
  }
};

// How a cell's weights change as its point moves in a direction. A backward pass that takes these
// for the weights is the second derivative.
template <int DIMENSIONS, class Real>
struct WeightChanges {
  CornerWeights<DIMENSIONS, Dual<Real>> moving;

  MATH WeightChanges(const GridLevel& level, bool is_smooth, const Cell<DIMENSIONS, Real>& cell,
                     const Real* direction) {
    UNROLL
    for (int axis = 0; axis < DIMENSIONS; ++axis) {
      moving.place(axis, {cell.fraction[axis], level.scale * direction[axis]}, level.scale,
                   is_smooth);
    }
  }

  MATH Real weight(int corner, int along = -1) const { return moving.weight(corner, along).slope; }
};

// Adds to a point's gradient. A corner's pull is the product of its features and their gradients.
template <int DIMENSIONS, class Weights, class Real>
MATH void add_slopes(const Weights& weights, const Real* pulls, Real* slopes) {
  UNROLL
  for (int axis = 0; axis < DIMENSIONS; ++axis) {
    UNROLL
    for (int corner = 0; corner < 1 << DIMENSIONS; ++corner) {
      // The two ends of an edge have opposite derivatives along it.
      if (!(corner >> axis & 1)) continue;
      const Real rise = pulls[corner] - pulls[corner ^ 1 << axis];
      slopes[axis] = multiply_add(rise, weights.weight(corner, axis), slopes[axis]);
    }
  }
}

}  // namespace fields
