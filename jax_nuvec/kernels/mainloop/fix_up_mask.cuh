// The guard marks here the results that 3xf16 may have got wrong; fix_up.cu recomputes them.
//
// One word covers a patch of the result: a bit for each row, and above those a bit for each strip
// of columns. The crossings of the marked rows and strips include every such result.
#pragma once
#include "epilogue/mirror.cuh"

constexpr int PATCH_ROWS = 16, PATCH_COLUMNS = 64, STRIP_COLUMNS = 8;

// Past this many strips in 128 rows, recomputing a whole tile costs less.
constexpr int MOST_STRIPS = 24;

struct FixUpMask {
  MEMBERS_OF(FixUpMask);

  static constexpr u32 FULL = (1 << (PATCH_ROWS + PATCH_COLUMNS / STRIP_COLUMNS)) - 1;

  static constexpr u32 mark(u32 row, u32 strip) { return 1 << row | 1 << (PATCH_ROWS + strip); }
  static constexpr u32 rows(u32 word) { return word & ((1 << PATCH_ROWS) - 1); }
  static constexpr u32 strips(u32 word) { return word >> PATCH_ROWS; }
  static int count_strips(u32 word) { return __popc(rows(word)) * __popc(strips(word)); }

  // Null for a patch that lies outside the result, or outside the triangle that is computed.
  u32* word_at(const Shape& shape, const Batch& batch, Index row, Index column) const {
    if (row >= shape.row_end(batch) || column >= Index(shape.n)) return nullptr;
    if (!is_kept<false>(row + PATCH_ROWS - 1, column)) return nullptr;
    i64 down = ceil_div(Index(shape.m), PATCH_ROWS);
    // A group's patches start at its first row, so each may take one more.
    if constexpr (RAGGED_M) down += shape.batch[0];
    const Index patch = row / PATCH_ROWS + (RAGGED_M ? batch.group : 0);
    const i64 across = ceil_div(Index(shape.n), PATCH_COLUMNS);
    return words + (batch.flat * across + column / PATCH_COLUMNS) * down + patch;
  }
};
