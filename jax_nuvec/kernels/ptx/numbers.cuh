// Element types and conversions. Kernels include no CUDA header, which keeps NVRTC fast.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

struct e4m3 {
  char bits;
};
struct e5m2 {
  char bits;
};

struct e8m0 {
  u8 bits;
};
// A quantised weight's other codes.
struct e2m1;
struct int4_code;
struct int8_code;

template <class T, int SIZE>
struct alignas(sizeof(T) * SIZE) Vector {
  T at[SIZE];
};

template <class A, class B>
constexpr bool IS_SAME = false;
template <class T>
constexpr bool IS_SAME<T, T> = true;

template <bool CONDITION, class IfTrue, class IfFalse>
struct Conditional {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Conditional<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

// Elements as whole words. The compiler would move 16-bit elements one at a time.
template <int BYTES>
struct Bits : Vector<u32, BYTES / 4> {};
template <>
struct Bits<2> : Vector<u16, 1> {};

inline f32 widen(f32 x) { return x; }
inline f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
// The least is 2^-127, a subnormal, and the greatest is NaN.
inline f32 widen(e8m0 x) {
  const f32 power = __uint_as_float(u32(x.bits) << 23);
  return fmaf(power, 0, fmaxf(power, 0x1p-127f));
}
inline f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T, class Words>
f32 unpack(const Words& words, u32 index) {
  if constexpr (sizeof(T) == 4) {
    return __uint_as_float(words.at[index]);
  } else {
    return widen(T{u16(words.at[index / 2] >> index % 2 * 16)});
  }
}

// Rounds two values to a 16-bit type; `first` takes the lower address.
template <class T>
u32 pack(f32 first, f32 second) {
  u32 pair;
  if constexpr (IS_SAME<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class T>
T narrow(f32 x) {
  if constexpr (sizeof(T) == 4) {
    return x;
  } else {
    return {u16(pack<T>(x, 0))};
  }
}

// Rounds value(0), value(1) and so on to T.
template <class T, int COUNT, class Value>
auto round_all(Value value) {
  Bits<COUNT * sizeof(T)> run;
#pragma unroll
  for (int word = 0; word < sizeof run / sizeof run.at[0]; ++word) {
    if constexpr (sizeof(T) == 4) {
      run.at[word] = __float_as_uint(value(word));
    } else {
      run.at[word] = pack<T>(value(2 * word), value(COUNT > 1 ? 2 * word + 1 : 0));
    }
  }
  return run;
}

// x * y + z for the two values in each word.
template <class T>
u32 fma_pair(u32 x, u32 y, u32 z) {
  if constexpr (IS_SAME<T, f16>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  }
  return x;
}

// x & mask | more. With two constants, the compiler would take two instructions.
inline u32 and_or(u32 x, u32 mask, u32 more) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(more));
  return x;
}

inline f32 max_or_nan(f32 x, f32 y) {
  f32 larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(x), "f"(y));
  return larger;
}

// Within two ulps, besides the rounding of its exponent. Subnormal results are zero.
inline f32 fast_exp(f32 x) {
  f32 power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}

// Unlike `?:`, it evaluates both, and so leaves their common steps outside any branch.
inline f32 select(bool condition, f32 x, f32 y) { return condition ? x : y; }

inline bool is_finite(f32 x) { return fabsf(x) <= 0x1.fffffep127f; }

// Moves `partial` into `total` and leaves the rounding error behind to seed the next partial sum,
// so the error of a long sum does not grow with its length.
inline void add_compensated(f32& total, f32& partial) {
  const f32 sum = total + partial;
  partial -= sum - total;
  total = sum;
}

template <class T>
constexpr T ceil_div(T x, int divisor) {
  return (x + divisor - 1) / divisor;
}

// Adds half of TF32's last place. cvt.rna takes two instructions as well, but both of one pipe.
inline f32 round_to_tf32(f32 x) {
  return fmaf(__uint_as_float(__float_as_uint(x) & 0xff800000), 0x1p-11f, x);
}
