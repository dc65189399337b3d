// A symmetric or Hermitian result takes only the accumulators of its lower triangle. With MIRRORS,
// each also goes to its mirror image, where the epilogue is evaluated again.
#pragma once
#include "scheduler/scheduler.cuh"

// Both count the result's own rows and columns, of which a complex value takes PARTS.
template <bool MIRROR>
bool is_kept(Index row, Index column) {
  return !MIRRORS || column / PARTS + MIRROR <= row;
}

// An accumulator, as its own place or its mirror image takes it.
template <bool MIRROR>
f32 with_symmetry(f32 sum, Index row, Index column) {
  if (!HERMITIAN || column % 2 == 0) return sum;
  return MIRROR ? -sum : column / 2 == row ? 0 : sum;
}

// The epilogue's value for the accumulator at `row` and `column` of a tile.
template <bool MIRROR, class Finish, class Output>
f32 finish_at(const Finish& epilogue, Output output, const Shape& shape, const Tile& tile, u32 row,
              u32 column, f32 sum, f32 other) {
  const Index pair = tile.column + (column & ~1u);
  sum = with_symmetry<MIRROR>(sum, tile.row + row, pair | column % 2);
  other = with_symmetry<MIRROR>(other, tile.row + row, pair | 1 - column % 2);
  if constexpr (!MIRROR) return epilogue(output, sum, {shape, tile}, row, column, other);
  const Tile image = {tile.column / PARTS, tile.row * PARTS, tile.batch};
  return epilogue(output, sum, {shape, image}, column / PARTS, row * PARTS + column % PARTS, other);
}
