// What the kernels for a triangle's diagonal block share: arithmetic on real or complex values,
// and tiles in shared memory.
#pragma once
#include "ptx/ptx.cuh"
#include "scheduler/scheduler.cuh"

inline f32 real_part(f32 x) { return x; }
inline f32 real_part(c64 x) { return x.re; }
inline f32 conjugate(f32 x) { return x; }
inline c64 conjugate(c64 x) { return {x.re, -x.im}; }

inline f32 minus_product(f32 from, f32 x, f32 y) { return fmaf(-x, y, from); }
inline c64 minus_product(c64 from, c64 x, c64 y) {
  return {fmaf(x.im, y.im, fmaf(-x.re, y.re, from.re)),
          fmaf(-x.im, y.re, fmaf(-x.re, y.im, from.im))};
}

template <int WIDTH>
f32 shuffle(f32 x, u32 lane) {
  return __shfl_sync(ALL_LANES, x, lane, WIDTH);
}
template <int WIDTH>
c64 shuffle(c64 x, u32 lane) {
  return {shuffle<WIDTH>(x.re, lane), shuffle<WIDTH>(x.im, lane)};
}

// Divides by a reciprocal and one correction. Each `/` would put a branch in the chain from one
// unknown to the next. The reciprocal may be a few ulps off, but must not have overflowed.
struct alignas(8) Divisor {
  f32 value, reciprocal;

  f32 divide(f32 x) const {
    const f32 guess = x * reciprocal, quotient = fmaf(fmaf(-guess, value, x), reciprocal, guess);
    return is_finite(quotient) ? quotient : guess;
  }
  c64 divide(c64 x) const { return {divide(x.re), divide(x.im)}; }
};

// ROWS x ORDER values. The odd pitch lets a warp walk either axis without bank conflicts.
template <int ROWS>
struct SharedTile {
  Element at[ROWS][ORDER + 1];

  // Starts the copies, with zeros where an element is not `wanted`, which is then not read.
  template <bool ROW_MAJOR, class Wanted>
  void load(const Element* first, i64 row_stride, i64 column_stride, Wanted wanted) {
    for_each_element<ROW_MAJOR>([&](int row, int column) {
      const bool is_wanted = wanted(row, column);
      const Element* const from =
          first + (is_wanted ? row * row_stride + column * column_stride : 0);
      async_copy::start<sizeof(Element)>(shared_address(&at[row][column]), from, is_wanted);
    });
  }

  // Neighbouring threads follow the axis that is contiguous in global memory.
  template <bool ROW_MAJOR, class Visit>
  static void for_each_element(Visit visit) {
    constexpr int WIDTH = ROW_MAJOR ? ORDER : ROWS;
    static_assert(THREADS % WIDTH == 0 && ROWS * ORDER % THREADS == 0);
    const int along = threadIdx.x % WIDTH;
#pragma unroll 8
    for (int turn = 0; turn < ROWS * ORDER / THREADS; ++turn) {
      const int across = turn * (THREADS / WIDTH) + threadIdx.x / WIDTH;
      visit(ROW_MAJOR ? across : along, ROW_MAJOR ? along : across);
    }
  }
};

inline void finish_loads() {
  async_copy::commit();
  async_copy::wait<0>();
  __syncthreads();
}

// A factorisation that fails leaves this on the diagonal from that block on, and zeros below it, so
// that the remaining products meet no NaN and keep their speed.
[[maybe_unused]] constexpr f32 FAILED = -1;
inline bool has_failed(Element on_diagonal) { return !(real_part(on_diagonal) > 0); }
