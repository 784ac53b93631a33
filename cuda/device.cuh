// Warp helpers, and the only inline PTX. Each piece of PTX has a portable twin for the emulator.
#pragma once

constexpr int WARP_SIZE = 32;
constexpr unsigned FULL_WARP = 0xffffffffu;

#ifdef SPLATKIT_EMULATED

__device__ __forceinline__ int lane_index() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % WARP_SIZE;
}
__device__ __forceinline__ unsigned lanes_below() { return (1u << lane_index()) - 1u; }
__device__ __forceinline__ float select_without_branch(bool condition, float a, float b) {
  return condition ? a : b;
}

// Spoils the last two bits, as the hardware may, so that the tests see what approximation costs.
inline float approximately(float exact) {
  const unsigned bits = __float_as_uint(exact);
  const bool is_round = (bits & 0x7FFFFFu) == 0;
  return is_round ? exact : __uint_as_float(bits ^ (bits * 0x9E3779B1u) >> 30);
}
inline float fast_exp2(float x) { return approximately(exp2f(x)); }
inline float fast_log2(float x) { return approximately(log2f(x)); }
inline float fast_reciprocal(float x) { return approximately(1.0f / x); }
inline float fast_square_root(float x) { return approximately(sqrtf(x)); }

#else

__device__ __forceinline__ int lane_index() {
  int lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// The mask of the lanes that come before this one.
__device__ __forceinline__ unsigned lanes_below() {
  unsigned mask;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(mask));
  return mask;
}

// The compiler may turn `?:` into a branch, and then repeats any shuffle after it on both sides.
__device__ __forceinline__ float select_without_branch(bool condition, float a, float b) {
  float result;
  asm("{.reg .pred p; setp.ne.s32 p, %3, 0; selp.f32 %0, %1, %2, p;}"
      : "=f"(result)
      : "f"(a), "f"(b), "r"(int(condition)));
  return result;
}

// These four are one instruction each, good to about 22 bits, and take subnormals for zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_square_root(float x) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

#endif

// Going through a shuffle tells the compiler that whatever depends on it leaves the warp whole.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(FULL_WARP, int(threadIdx.x) / WARP_SIZE, 0);
}

// The sum over the warp, the same in every lane. All 32 lanes must call it.
template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(FULL_WARP, value, distance);
  }
  return value;
}

// The sum over this lane and those before it. All 32 lanes must call it.
template <typename T>
__device__ __forceinline__ T warp_inclusive_scan(T value) {
  const int lane = lane_index();
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const T earlier = __shfl_up_sync(FULL_WARP, value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}
