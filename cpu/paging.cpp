// Moving blocks of rows between a table and their records, one block per task. The steps that a row
// has missed are applied on the way, so they cost no pass of their own.
#include "math/paging.h"

#include <vector>

#include "export.h"
#include "gaussian_rows.h"

namespace {

typedef uint16_t HalfVector __attribute__((vector_size(2 * LANES)));

// One run of numbers in a record.
struct Run {
  unsigned char* bytes;
  bool is_half;

  MATH BitVector load(size_t i) const {
    if (!is_half) return BitVector(Lanes::load(reinterpret_cast<float*>(bytes) + i).v);
    HalfVector halves;
    std::memcpy(&halves, bytes + 2 * i, sizeof halves);
    return __builtin_convertvector(halves, BitVector);
  }
  MATH void store(size_t i, BitVector bits) const {
    if (!is_half) return Lanes(FloatVector(bits)).store(reinterpret_cast<float*>(bytes) + i);
    const HalfVector halves = __builtin_convertvector(bits, HalfVector);
    std::memcpy(bytes + 2 * i, &halves, sizeof halves);
  }
  MATH Lanes value(size_t i) const {
    return FloatVector(is_half ? from_float16(load(i)) : load(i));
  }
  MATH Lanes moment(size_t i) const { return FloatVector(is_half ? load(i) << 16 : load(i)); }
  MATH void put_value(size_t i, Lanes a, BitVector random) const {
    store(i, is_half ? to_float16(BitVector(a.v), random) : BitVector(a.v));
  }
  MATH void put_moment(size_t i, Lanes a, BitVector random) const {
    store(i, is_half ? to_bfloat16(BitVector(a.v), random) : BitVector(a.v));
  }
};

struct Block {
  Run values, first, second;
  size_t start, stored;  // in numbers: where it is in the table, and how many the record has
  bool with_moments;

  Block(const MoveArguments& args, const BlockMove& move) {
    const auto run = [&](int offset, int is_half) {
      return Run{args.records + move.record + size_t(move.rows) * offset, is_half != 0};
    };
    values = run(args.value_offset, args.half_values);
    first = run(args.first_offset, args.half_moments);
    second = run(args.second_offset, args.half_moments);
    start = size_t(move.slot) * args.block_rows * args.width;
    stored = move.with_state || !args.is_state ? size_t(move.rows) * args.width : 0;
    with_moments = move.with_state && args.first_moments;
  }
};

void unpack_block(const MoveArguments args, int index) {
  const Block block(args, args.moves[index]);
  const size_t all = size_t(args.block_rows) * args.width;
  float* values = args.values + block.start;
  std::fill(values + block.stored, values + all, args.blank);
  for (float* moments : {args.first_moments, args.second_moments}) {
    const size_t kept = block.with_moments ? block.stored : 0;
    if (moments) std::fill_n(moments + block.start + kept, all - kept, 0.f);
  }
  if (!block.with_moments) {
    for (size_t i = 0; i < block.stored; i += LANES) block.values.value(i).store(values + i);
    return;
  }
  const MissedSteps gap = {args.gaps[3 * index], args.gaps[3 * index + 1],
                           args.gaps[3 * index + 2]};
  for (size_t i = 0; i < block.stored; i += LANES) {
    Lanes value = block.values.value(i);
    Lanes first = block.first.moment(i), second = block.second.moment(i);
    if (gap.first_decay != 1.f) catch_up({0.f, 0.f, args.epsilon}, gap, value, first, second);
    value.store(values + i);
    first.store(args.first_moments + block.start + i);
    second.store(args.second_moments + block.start + i);
  }
}

// Applies each row's own gap to a copy of RECORD_ROW_STEP rows: values, first and second moments.
void catch_up_rows(const MoveArguments& args, size_t start, float* const* copy) {
  const size_t count = size_t(RECORD_ROW_STEP) * args.width;
  const float* from[3] = {args.values, args.first_moments, args.second_moments};
  for (int k = 0; k < 3; ++k) std::copy_n(from[k] + start, count, copy[k]);
  const int* missed = args.missed_steps + start / args.width;
  const Lanes places = lane_indices();
  for (int row = 0; row < RECORD_ROW_STEP; ++row) {
    if (!missed[row]) continue;
    const float* g = args.gaps + 3 * missed[row];
    for (int done = 0; done < args.width; done += LANES) {
      const size_t i = size_t(row) * args.width + done;
      Lanes before[3], after[3];
      for (int k = 0; k < 3; ++k) before[k] = after[k] = Lanes::load(copy[k] + i);
      catch_up({0.f, 0.f, args.epsilon}, {g[0], g[1], g[2]}, after[0], after[1], after[2]);
      const LaneMask in_row = places < float(args.width - done);
      for (int k = 0; k < 3; ++k) select(in_row, after[k], before[k]).store(copy[k] + i);
    }
  }
}

void pack_block(const MoveArguments args, int index) {
  const Block block(args, args.moves[index]);
  const BitVector seeds = BitVector(to_integers(lane_indices())) +
                          (args.moves[index].seed + args.value_offset * 0x9E3779B9u);
  const size_t step = size_t(RECORD_ROW_STEP) * args.width;
  std::vector<float> scratch(3 * (step + LANES));
  float* const copy[3] = {&scratch[0], &scratch[step + LANES], &scratch[2 * (step + LANES)]};
  const bool rounds = args.half_values || args.half_moments;

  for (size_t done = 0; done < block.stored; done += step) {
    const size_t start = block.start + done;
    const float *values = args.values + start, *first = nullptr, *second = nullptr;
    if (block.with_moments && args.missed_steps) {
      catch_up_rows(args, start, copy);
      values = copy[0], first = copy[1], second = copy[2];
    } else if (block.with_moments) {
      first = args.first_moments + start, second = args.second_moments + start;
    }
    for (size_t i = 0; i < step; i += LANES) {
      const BitVector random = rounds ? scrambled(seeds + unsigned(done + i)) : seeds;
      block.values.put_value(done + i, Lanes::load(values + i), random);
      if (!first) continue;
      block.first.put_moment(done + i, Lanes::load(first + i), random);
      block.second.put_moment(done + i, Lanes::load(second + i), random);
    }
  }
}

MATH void load_slack(RowBatch batch, const float* first, const float* second, float drift,
                     Lanes* slack) {
  Lanes m[3], v[3];
  if (first) batch.load<3>(first, m), batch.load<3>(second, v);
  for (int i = 0; i < 3; ++i) slack[i] = first ? drift * momentum(m[i], v[i]) : Lanes(0.f);
}

void bound_block(const BoundArguments& args, int index) {
  const GaussianColumns &m = args.first_moments, &v = args.second_moments;
  Lanes bounds[BOUND_FLOATS], mean_slack[3], scale_slack[3];
  for (Lanes& bound : bounds) bound = -LARGEST_FLOAT;
  for (int place = 0; place < args.block_rows; place += LANES) {
    const RowBatch batch = {size_t(args.slots[index]) * args.block_rows + place, LANES};
    load_slack(batch, m.means, v.means, args.mean_drift, mean_slack);
    load_slack(batch, m.scales, v.scales, args.scale_drift, scale_slack);
    widen_bounds(load_geometry(args.gaussians, batch), mean_slack, scale_slack, bounds);
  }
  for (int i = 0; i < BOUND_FLOATS; ++i) {
    float lanes[LANES];
    bounds[i].store(lanes);
    args.bounds[index * BOUND_FLOATS + i] = *std::max_element(lanes, lanes + LANES);
  }
}

}  // namespace

void unpack_blocks(const MoveArguments& args) {
  parallel_for(args.count, [&](int index) { unpack_block(args, index); });
}

void pack_blocks(const MoveArguments& args) {
  parallel_for(args.count, [&](int index) { pack_block(args, index); });
}

void bound_blocks(const BoundArguments& args) {
  parallel_for(args.count, [&](int index) { bound_block(args, index); });
}

EXPORT_KERNEL(unpack_blocks);
EXPORT_KERNEL(pack_blocks);
EXPORT_KERNEL(bound_blocks);
