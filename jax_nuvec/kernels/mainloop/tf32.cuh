// An f32 value, times PART_SCALE, as the sum of two TF32 parts. The scale makes subnormal values
// normal, so they decompose as exactly as any. An infinity, or whatever the scale takes out of
// range, makes the sum infinite or NaN for the guard to find.
#pragma once
#include "ptx/numbers.cuh"

constexpr f32 PART_SCALE = 0x1p23f, UNDO_PART_SCALES = 1 / (PART_SCALE * PART_SCALE);

inline f32 nearest_tf32(f32 x) { return __uint_as_float(__float_as_uint(x) + 0x1000 & ~0x1fff); }

inline f32 high_part(f32 x) { return nearest_tf32(x * PART_SCALE); }
inline f32 low_part(f32 x) { return x * PART_SCALE - high_part(x); }
