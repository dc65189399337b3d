// What NVRTC gives a kernel without any header, with C's maths library in place of CUDA's.
#pragma once
#include "instructions.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

#pragma GCC visibility push(default)
extern "C" {
using Unary = f32(f32) noexcept;
using Binary = f32(f32, f32) noexcept;
Unary fabsf, sqrtf, cbrtf, expf, exp2f, expm1f, logf, log2f, log1pf, erff, erfcf;
Unary floorf, ceilf, truncf, rintf, roundf;
Unary sinf, cosf, tanf, asinf, acosf, atanf, sinhf, coshf, tanhf, asinhf, acoshf, atanhf;
Binary fminf, fmaxf, fmodf, powf, atan2f, copysignf;
f32 fmaf(f32, f32, f32) noexcept;
}
#pragma GCC visibility pop

inline f32 __frcp_rn(f32 x) { return 1 / x; }
inline f32 rsqrtf(f32 x) { return 1 / sqrtf(x); }
inline f32 erfinvf(f32 x) { return emulator::inverse_erf(x); }
inline f32 min(f32 x, f32 y) { return fminf(x, y); }
inline f32 max(f32 x, f32 y) { return fmaxf(x, y); }
inline auto min(auto x, auto y) { return x < y ? x : y; }
inline auto max(auto x, auto y) { return x > y ? x : y; }

inline u32 __float_as_uint(f32 x) { return __builtin_bit_cast(u32, x); }
inline int __float_as_int(f32 x) { return __builtin_bit_cast(int, x); }
inline f32 __uint_as_float(u32 x) { return __builtin_bit_cast(f32, x); }
inline f32 __int_as_float(int x) { return __builtin_bit_cast(f32, x); }
inline int __float2int_rz(f32 x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(fmaxf(x, -0x1p31f));
}
inline int __popc(u32 x) { return x ? 1 + __popc(x & (x - 1)) : 0; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline u32 __byte_perm(u32 x, u32 y, u32 selectors) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= ((u64(y) << 32 | x) >> (selectors >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}
inline u32 __umulhi(u32 x, u32 y) { return u64(x) * y >> 32; }
inline auto __ldg(const auto* pointer) { return *pointer; }
inline void __trap() { emulator::fail("the kernel traps"); }
inline void __threadfence() {}

inline u64 __cvta_generic_to_shared(const void* x) { return emulator::shared_address_of(x); }
inline void* __cvta_shared_to_generic(u32 x) { return emulator::shared_pointer_to(x); }

inline void __syncthreads() { emulator::barrier_sync(0); }
inline int __syncthreads_count(int vote) { return emulator::barrier_sync(0, 0, vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncwarp(u32 mask = ~0u) { emulator::sync_warp(mask); }

template <class T>
T __shfl_sync(u32 mask, T value, u32 lane, u32 width = 32) {
  union {
    u64 bits;
    T value;
  } both = {};
  both.value = value;
  both.bits = emulator::shuffle(mask, both.bits, threadIdx.x % 32 / width * width + lane % width);
  return both.value;
}
inline auto __shfl_xor_sync(u32 mask, auto value, u32 distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}
inline auto __shfl_up_sync(u32 mask, auto value, u32 distance, u32 width = 32) {
  const u32 lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance, width);
}
inline auto __shfl_down_sync(u32 mask, auto value, u32 distance, u32 width = 32) {
  const u32 lane = threadIdx.x % width;
  return __shfl_sync(mask, value, lane + distance < width ? lane + distance : lane, width);
}

#define REDUCTION(name, how)                                        \
  template <class T>                                                \
  T name(u32 mask, T value) {                                       \
    return emulator::reduce(mask, value, emulator::Reduction::how); \
  }
REDUCTION(__reduce_add_sync, add)
REDUCTION(__reduce_min_sync, min)
REDUCTION(__reduce_max_sync, max)
REDUCTION(__reduce_and_sync, all_bits)
REDUCTION(__reduce_or_sync, any_bits)
REDUCTION(__reduce_xor_sync, odd_bits)
#undef REDUCTION

inline u32 __ballot_sync(u32 mask, bool vote) {
  return __reduce_or_sync(mask, u32(vote) << threadIdx.x % 32);
}
inline int __any_sync(u32 mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(u32 mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

// One thread runs at a time.
#define ATOMIC(name, updated)                                        \
  template <class T>                                                 \
  [[gnu::no_sanitize_address]] T name(T* pointer, decltype(T()) x) { \
    emulator::check_atomic(pointer, sizeof(T));                      \
    const T old = *pointer;                                          \
    *pointer = updated;                                              \
    return old;                                                      \
  }
ATOMIC(atomicAdd, old + x)
ATOMIC(atomicMin, min(old, x))
ATOMIC(atomicMax, max(old, x))
ATOMIC(atomicOr, old | x)
ATOMIC(atomicExch, x)
#undef ATOMIC
