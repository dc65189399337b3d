// The steps of quantising to FP8: measuring, fitting a scale, and rounding.
// Magnitudes are compared by their bits, in which NaN is largest.
#pragma once
#include "ptx/numbers.cuh"

// The element-wise larger magnitudes of two words, with arbitrary signs.
template <class T>
u32 larger_magnitudes(u32 x, u32 y) {
  if constexpr (IS_SAME<T, f16>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else if constexpr (IS_SAME<T, bf16>) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else {
    x = __float_as_uint(max_or_nan(fabsf(__uint_as_float(x)), fabsf(__uint_as_float(y))));
  }
  return x;
}

template <class T>
u32 magnitude(u32 word, u32 index) {
  return __float_as_uint(unpack<T>(Bits<4>{word}, index)) & 0x7fffffff;
}

// Its reciprocal is finite.
template <class Format>
f32 fitted_scale(u32 largest) {
  constexpr f32 LARGEST = IS_SAME<Format, e5m2> ? 57344.0f : 448.0f, SMALLEST_SCALE = 0x1p-126f;
  const f32 fitted = __uint_as_float(largest) * (1 / LARGEST);
  return fitted < SMALLEST_SCALE ? SMALLEST_SCALE : fitted;
}

// Rounds and saturates; `first` takes the lower address.
template <class Format>
u16 to_fp8(f32 first, f32 second) {
  u16 pair;
  if constexpr (IS_SAME<Format, e5m2>) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <class Format, class Value>
u32 four_to_fp8(Value value) {
  u32 word;
  asm("mov.b32 %0, {%1, %2};"
      : "=r"(word)
      : "h"(to_fp8<Format>(value(0), value(1))), "h"(to_fp8<Format>(value(2), value(3))));
  return word;
}
