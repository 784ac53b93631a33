// A warp's registers, and the parts of PTX's operations that take more than an expression.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using s128 = __int128;
using u128 = unsigned __int128;
using f16 = _Float16;
using f32 = float;
using f64 = double;
using Mask = u32;

constexpr int LANES = 32;
#define EACH_LANE(l) for (int l = 0; l < LANES; ++l)
#define EACH_OF(mask, l) \
  for (Mask rest = mask, l; rest && (l = __builtin_ctz(rest), 1); rest &= rest - 1)

template <class To, class From>
To bits(From from) {
  To to = {};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// Two planes, so that the usual 32-bit operations become whole SIMD vectors.
struct alignas(64) Register {
  u32 low[LANES], high[LANES];

  template <class T>
  T get(int l) const {
    if constexpr (sizeof(T) == 8)
      return bits<T>(low[l] | u64(high[l]) << 32);
    else if constexpr (T(0.5) == 0)
      return T(low[l]);
    else
      return bits<T>(low[l]);
  }
  // A signed integer is extended, as a load into a wider register does.
  template <class T>
  void set(int l, T value) {
    const u64 wide = T(0.5) == 0 ? u64(value) : bits<u64>(value);
    low[l] = wide, high[l] = wide >> 32;
  }
};

enum Space { GLOBAL, SHARED, LOCAL, CONSTANT, GENERIC };
enum Access { READ = 1, WRITE = 2, ATOMIC = 7 };

struct Warp {
  Register* registers;
  Register met;  // what each lane brought to the latest shuffle or vote
  Mask alive;
  u32 ayes, noes;     // how the block's threads voted at the latest barrier
  u64 shared, local;  // where these spaces begin
  u64 local_bytes;    // of one thread
  u64 wavefronts;     // turns of the pipe that serves memory and shuffles
  u32 (*touch)(const u64* addresses, u32 bytes, Mask, Access);
};

struct Operands {
  Warp& warp;
  const int* indices;
  Mask active;

  Register& operator[](int k) const { return warp.registers[indices[k]]; }
};

template <class D, class F>
void assign(const Operands& o, int k, F value) {
  D values[LANES];
  EACH_LANE(l) values[l] = value(l);
  Register& to = o[k];
  const Mask active = o.active;
  EACH_LANE(l) {
    const bool on = active >> l & 1;
    if constexpr (sizeof(D) == 8) to.high[l] = on ? u32(bits<u64>(values[l]) >> 32) : to.high[l];
    to.low[l] = on ? (D(0.5) == 0 ? u32(values[l]) : bits<u32>(values[l])) : to.low[l];
  }
}

inline u64 base_of(Space space, const Warp& warp, int l) {
  return space == SHARED ? warp.shared : space == LOCAL ? warp.local + l * warp.local_bytes : 0;
}

// Calls `use(lane, element, pointer)` for N elements at the address in operands k and k + 1.
template <class T, int N, Space SPACE, class F>
void access(const Operands& o, int k, Access kind, F use) {
  u64 at[LANES];
  EACH_LANE(l) {
    const u64 address = o[k].get<u64>(l) + o[k + 1].get<u64>(l);
    at[l] = SPACE == SHARED || SPACE == LOCAL ? base_of(SPACE, o.warp, l) + u32(address) : address;
  }
  if (SPACE != LOCAL && SPACE != CONSTANT)
    o.warp.wavefronts += o.warp.touch(at, N * sizeof(T), o.active, kind);
  EACH_OF(o.active, l) for (int e = 0; e < N; ++e) use(l, e, reinterpret_cast<T*>(at[l]) + e);
}

// `source(lane, b, first, last)` is the lane to read, or -1 if that lies outside the segment.
template <class F>
void shuffle(const Operands& o, F source) {
  int from[LANES];
  o.warp.wavefronts += 1;
  EACH_LANE(l) {
    const int c = o[4].low[l], segment = c >> 8 & 31, first = l & segment;
    from[l] = source(l, int(o[3].low[l] & 31), segment, first | (c & 31 & ~segment));
  }
  assign<u32>(o, 0, [&](int l) { return o.warp.met.low[from[l] < 0 ? l : from[l]]; });
  assign<u32>(o, 1, [&](int l) { return from[l] >= 0; });
}

// Folds what the lanes named in operand k brought: `fold(sum, value, its lane, own value)`.
template <class T, class F>
void gather(const Operands& o, int k, u32 start, F fold) {
  u32 results[LANES] = {};
  int last = -1;
  EACH_OF(o.active, l) {
    const T own = o.warp.met.get<T>(l);
    if (last >= 0 && o[k].low[l] == o[k].low[last] && own == o.warp.met.get<T>(last)) {
      results[l] = results[last];
      continue;
    }
    results[last = l] = start;
    EACH_OF(o[k].low[l] & o.warp.alive, j) {
      results[l] = fold(results[l], o.warp.met.get<T>(j), j, own);
    }
  }
  assign<u32>(o, 0, [&](int l) { return results[l]; });
}

template <class F>
u32 both_halves(u32 a, u32 b, u32 c, F value) {
  const auto half = [&](int by) {
    const auto part = [&](u32 pair) { return f32(bits<f16>(u16(pair >> by))); };
    return u32(bits<u16>(f16(f32(value(part(a), part(b), part(c)))))) << by;
  };
  return half(0) | half(16);
}

// These ignore a NaN, as PTX's do.
template <class T>
T least(T a, T b) {
  return a < b || b != b ? a : b;
}
template <class T>
T most(T a, T b) {
  return a > b || b != b ? a : b;
}

template <class D>
D saturate(f64 x) {
  constexpr D top = u64(-1) >> (64 - 8 * sizeof(D) + (D(-1) < 0)), bottom = ~top;
  return x != x ? 0 : x >= f64(top) ? top : x <= f64(bottom) ? bottom : D(x);
}

inline f32 round_toward(f64 exact, f32 goal) {
  const f32 near = exact;
  return near != exact && (near < exact) == (exact < goal) && near != goal ? nextafterf(near, goal)
                                                                           : near;
}

inline u64 low_bits(u32 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }
inline int top_bit(u64 x) { return x ? 63 - __builtin_clzll(x) : -1; }

template <class T>
T bit_field(T a, u32 from, u32 count) {
  constexpr u32 BITS = 8 * sizeof(T);
  const u32 end = least(from + count, BITS);
  return from < end ? T(a << (BITS - end)) >> (BITS - end + from) : 0;
}

inline u32 reversed(u32 x) {
  u32 result = 0;
  EACH_LANE(i) result |= (x >> i & 1) << (31 - i);
  return result;
}

inline u32 permuted(u64 bytes, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const s8 byte = bytes >> 8 * (selector & 7);
    result |= u32(u8(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}
