// A symmetric or Hermitian result takes only the accumulators of its lower triangle. With MIRRORS,
// each also goes to its mirror image, where the epilogue is evaluated again.
#pragma once
#include "scheduler/scheduler.cuh"

// Both count the result's own rows and columns, of which a complex value takes PARTS.
template <bool MIRROR>
bool is_kept(Index row, Index column) {
  return !MIRRORS || column / PARTS + MIRROR <= row;
}

// The epilogue's value for the accumulator at `row` and `column` of a tile.
template <bool MIRROR, class Finish, class Output>
f32 finish_at(const Finish& epilogue, Output output, const Shape& shape, const Tile& tile, u32 row,
              u32 column, f32 sum, f32 other) {
  if constexpr (HERMITIAN) {
    const bool is_diagonal = tile.row + row - tile.column / 2 == column / 2;
    const auto imaginary = [&](f32 x) { return MIRROR ? -x : is_diagonal ? 0 : x; };
    sum = column % 2 ? imaginary(sum) : sum;
    other = column % 2 ? other : imaginary(other);
  }
  if constexpr (!MIRROR) return epilogue(output, sum, {shape, tile}, row, column, other);
  const Tile image = {tile.column / PARTS, tile.row * PARTS, tile.batch};
  return epilogue(output, sum, {shape, image}, column / PARTS, row * PARTS + column % PARTS, other);
}
