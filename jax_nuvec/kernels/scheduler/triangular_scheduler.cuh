// Hands out the tiles that cover the lower triangle of each matrix (gemm/triangle.py).
//
// A rasterisation group goes down and then across the columns that all of its rows have, and then
// takes the rest row by row.
#pragma once
#include "scheduler/scheduler.cuh"

struct TriangularSchedule : TileOrder<TriangularSchedule> {
  MEMBERS_OF(TriangularSchedule);

  Index count() const { return tiles.total; }

  template <int ROWS, int COLUMNS>
  Tile tile_at(const Shape& shape, Index ordinal) const {
    const Batch batch = shape.batch_at(ordinal / Index(per_matrix));
    ordinal %= Index(per_matrix);
    const Index down = tiles.down, across = tiles.across, group_rows = tiles.group_rows;
    Index row = 0;
#pragma unroll 1
    for (Index size = first_group; ordinal >= size && row + group_rows < down; size += growth)
      ordinal -= size, row += group_rows;
    const auto tiles_in_row = [&] {
      return min(across, ceil_div((row + 1) * ROWS * PARTS, COLUMNS));
    };
    const Index height = min(group_rows, down - row), common = tiles_in_row();
    if (ordinal < common * height)
      return {(row + ordinal % height) * ROWS, ordinal / height * COLUMNS, batch};
    ordinal -= common * height;
#pragma unroll 1
    for (; ordinal >= tiles_in_row() - common; ++row) ordinal -= tiles_in_row() - common;
    return {row * ROWS, (common + ordinal) * COLUMNS, batch};
  }
};
