// Runs a launch a block at a time, and each warp's lanes in lockstep. Of the lanes that can go on,
// those with the lowest program counter go first, so they join again where their paths meet.
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "warp.h"

namespace {

// These four mirror ptx.py and driver.py.
enum Control { NONE, BRANCH, MEET, BARRIER, EXIT };
enum Special { TID = 0, CTAID = 3, NTID = 6, NCTAID = 9, LANEID = 12, CONSTANTS };

struct Instruction {
  void (*operation)(const Operands&);
  int control, guard, negated, operands[11];
  f64 cost;  // in machine instructions, of the basic block that begins here
  u64 runs;
};

struct Counts {
  f64 instructions, longest_warp, divergent, wavefronts;
  f64 read, written, requested, atomics, busiest_atomic;  // in sectors
};

struct Sector {
  u32 access : 3, atomics : 29;
};

constexpr u64 SECTOR = 32, PAGE = 4096;  // bytes of a sector, sectors of a page
std::unordered_map<u64, std::vector<Sector>> pages;
std::vector<u8> on_chip;  // a block's shared memory, then its threads' stacks
Counts counts;

// Each of 32 banks gives one word at a time, to any number of lanes; a lane takes two at a time.
u32 bank_wavefronts(const u64* addresses, u32 bytes, Mask active, Access kind) {
  const int shift = top_bit(most(bytes, 4u));
  u32 asked[LANES][LANES], depths[LANES] = {}, deepest = bytes / 8;
  EACH_OF(active, l) {
    const u32 unit = addresses[l] >> shift, bank = unit & ((128 >> shift) - 1);
    u32 *units = asked[bank], &depth = depths[bank];
    if (kind == ATOMIC || std::find(units, units + depth, unit) == units + depth)
      units[depth++] = unit, deepest = most(deepest, depth);
  }
  return deepest;
}

// Counts one instruction's sectors, and returns its wavefronts.
u32 touch(const u64* addresses, u32 bytes, Mask active, Access kind) {
  if (addresses[__builtin_ctz(active)] - u64(on_chip.data()) < on_chip.size())
    return bank_wavefronts(addresses, bytes, active, kind);
  u64 seen[LANES], page = -1;
  Sector* sectors = nullptr;
  int distinct = 0;
  EACH_OF(active, l) {
    const u64 index = addresses[l] / SECTOR;
    bool again = distinct && seen[distinct - 1] == index;
    again = again || std::count(seen, seen + distinct, index);
    if (!again) seen[distinct++] = index;
    // Atomics on one sector go together, but those on one address take turns.
    if (again && kind == ATOMIC)
      EACH_OF(active & low_bits(l), j) again &= addresses[j] != addresses[l];
    if (again) continue;
    if (page != index / PAGE)
      sectors = pages.try_emplace(page = index / PAGE, PAGE).first->second.data();
    Sector& sector = sectors[index % PAGE];
    counts.read += kind & READ && !sector.access;  // what this launch wrote is still in the cache
    counts.written += kind & WRITE && !(sector.access & WRITE);
    sector.access |= kind;
    if (kind == ATOMIC) {
      counts.atomics += 1;
      counts.busiest_atomic = most<f64>(counts.busiest_atomic, ++sector.atomics);
    }
  }
  counts.requested += distinct;
  return (distinct + 3) / 4;
}

Mask true_lanes(const Register& predicate) {
  Mask mask = 0;
  EACH_LANE(l) mask |= (predicate.low[l] & 1) << l;
  return mask;
}

struct RunningWarp : Warp {
  u32 next[LANES];
  Register brought;
  Mask meeting, wanted, at_barrier, votes;
  f64 instructions;

  // Until every lane has ended or waits at a barrier.
  void run(Instruction* program, f64 divergence_cost) {
    while (const Mask ready = alive & ~meeting & ~at_barrier) {
      u32 at = -1;
      Mask active = 0;
      EACH_LANE(l) at = std::min(at, next[l] | ((ready >> l & 1) - 1));
      EACH_LANE(l) active |= Mask(next[l] == at) << l;
      active &= ready;
      instructions += program[at].cost;
      program[at].runs += 1;
      for (; !program[at].control; ++at) {
        const Mask guarded = passing(program[at], active);
        if (guarded) program[at].operation({*this, program[at].operands, guarded});
      }
      const Instruction& last = program[at];
      const Operands o = {*this, last.operands, passing(last, active)};
      const bool branches = last.control == BRANCH;
      const u32 taken = branches ? last.operands[0] : at + 1,
                other = branches ? last.operands[1] : at + 1;
      EACH_LANE(l) next[l] = o.active >> l & 1 ? taken : active >> l & 1 ? other : next[l];
      if (last.control == EXIT) alive &= ~o.active;
      if (last.control == BARRIER) at_barrier |= o.active, votes |= true_lanes(o[0]) & o.active;
      if (last.control == MEET) {
        EACH_OF(o.active, l) brought.set(l, o[0].get<u64>(l)), wanted |= o[1].low[l];
        meeting |= o.active;
        if (wanted & alive & ~o.active) counts.divergent += 1, instructions += divergence_cost;
      }
      if (meeting && !(wanted & alive & ~meeting)) met = brought, meeting = wanted = 0;
    }
  }

  Mask passing(const Instruction& instruction, Mask active) const {
    if (instruction.guard < 0) return active;
    return active & (true_lanes(registers[instruction.guard]) ^ -Mask(instruction.negated));
  }
};

void set_axes(Register* axes, int l, u32 index, const u32* size) {
  for (int axis = 0; axis < 3; index /= size[axis++]) axes[axis].set(l, index % size[axis]);
}

}  // namespace

// Returns whether the launch ended. If not, lanes wait for others that never come.
extern "C" bool launch(Instruction* program, const u64* initial, int registers, int shared_bytes,
                       int local_bytes, const u32* grid, const u32* block, f64 divergence_cost,
                       Counts* result) {
  const u32 threads = block[0] * block[1] * block[2];
  std::vector<RunningWarp> warps((threads + LANES - 1) / LANES);
  std::vector<Register> files(warps.size() * registers);
  on_chip.assign(shared_bytes + warps.size() * LANES * local_bytes, 0xff);
  pages.clear();
  counts = {};
  for (u32 w = 0; w < warps.size(); ++w) {
    Warp& warp = warps[w];
    warp.registers = &files[w * registers], warp.touch = touch, warp.local_bytes = local_bytes;
    warp.shared = u64(on_chip.data());
    warp.local = warp.shared + shared_bytes + w * LANES * local_bytes;
    EACH_LANE(l) {
      for (int r = CONSTANTS; r < registers; ++r) warp.registers[r].set(l, initial[r]);
      for (int axis = 0; axis < 3; ++axis) {
        warp.registers[NTID + axis].set(l, block[axis]);
        warp.registers[NCTAID + axis].set(l, grid[axis]);
      }
      set_axes(warp.registers + TID, l, w * LANES + l, block);
      warp.registers[LANEID].set(l, l);
    }
  }
  for (u32 index = 0; index < grid[0] * grid[1] * grid[2]; ++index) {
    for (u32 w = 0; w < warps.size(); ++w) {
      EACH_LANE(l) set_axes(warps[w].registers + CTAID, l, index, grid), warps[w].next[l] = 0;
      warps[w].alive = low_bits(threads - w * LANES), warps[w].instructions = 0;
    }
    for (u32 waiting = 1; waiting;) {
      u32 ayes = waiting = 0;
      for (RunningWarp& warp : warps) {
        warp.run(program, divergence_cost);
        if (warp.meeting) return false;
        waiting += __builtin_popcount(warp.at_barrier), ayes += __builtin_popcount(warp.votes);
        warp.at_barrier = warp.votes = 0;
      }
      for (Warp& warp : warps) warp.ayes = ayes, warp.noes = waiting - ayes;
    }
    for (const RunningWarp& warp : warps) {
      counts.instructions += warp.instructions;
      counts.longest_warp = most(counts.longest_warp, warp.instructions);
    }
  }
  for (const Warp& warp : warps) counts.wavefronts += warp.wavefronts;
  *result = counts;
  return true;
}
