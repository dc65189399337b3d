// The element-wise function between a finished sum and its rounding, and the operands it reads.
#pragma once
#include "ptx.cuh"
#include "scheduler.cuh"

enum Columns { SHARED, STRIDED, CONTIGUOUS, ALIGNED_PAIRS };

// Knowing which strides are zero, the compiler loads a scalar, row or column once and reuses it.
template <class T, bool BY_ROW, Columns COLUMNS>
struct EpilogueInput {
  Matrix<const T> matrix;

  // A tile of odd width may start in the middle of a pair.
  static constexpr u32 RUN = COLUMNS == ALIGNED_PAIRS && TILE_N % 2 == 0 ? 2 : 1;

  const Vector<T, RUN>* address(const Window& window, u32 row, u32 column) const {
    const T* found = matrix.origin(window.batch);
    if constexpr (BY_ROW) found += (window.rows.first + window.rows.clamp(row)) * matrix.row_stride;
    const i64 stride = COLUMNS == STRIDED ? matrix.column_stride : COLUMNS != SHARED;
    const auto* runs =
        reinterpret_cast<const Vector<T, RUN>*>(found) + window.columns.first / RUN * stride;
    return runs + min(column / RUN, window.columns.last / RUN) * stride;
  }

  f32 read(const Window& window, u32 row, u32 column) const {
    const auto run = *reinterpret_cast<const Bits<RUN * sizeof(T)>*>(address(window, row, column));
    return column % RUN ? unpack<T>(run, RUN - 1) : unpack<T>(run, 0);
  }

  // Called by a whole warp, long before it reads these rows.
  template <int ROWS>
  void prefetch(const Window& window) const {
    constexpr int PER_LINE = 128 / sizeof(T), DOWN = BY_ROW ? ROWS : 1;
    constexpr int ACROSS = COLUMNS == SHARED ? 1 : ceil_div(TILE_N, PER_LINE);
    for (u32 line = lane_index(); line < DOWN * ACROSS; line += WARP)
      prefetch_to_l2(address(window, line % DOWN, line / DOWN * PER_LINE));
  }
};

// Defines `struct Epilogue`: its inputs, operator()(sum, window, row, column, gate) and prefetch().
#include "generated/epilogue.cuh"
