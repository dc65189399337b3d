// An f32 value as high + low / LOW_SCALE, both TF32. The scale keeps the low parts of the smallest
// values exact. An infinity, or a high part that overflows, makes the sum NaN for the guard to find.
#pragma once
#include "numbers.cuh"

constexpr f32 LOW_SCALE = 0x1p13f;

inline f32 high_part(f32 x) { return __uint_as_float(__float_as_uint(x) + 0x1000 & ~0x1fff); }
inline f32 low_part(f32 x) { return (x - high_part(x)) * LOW_SCALE; }
