// Hands the tiles of a batch of matrices to a persistent grid.
#pragma once
#include "scheduler/matrix.cuh"

struct Tile {
  Index row, column;
  Batch batch;
};

// A tile's rows or columns, cut to the matrix. Reading at clamp() needs no branch, and is in bounds
// even for a tile that lies wholly outside.
struct Span {
  Index first;
  u32 last, inside;

  Span(Index start, Index size)
      : first(min(start, size - 1)),
        last(min(size - 1 - first, Index(1024))),
        inside(start < size ? last + 1 : 0) {}

  bool has(u32 offset) const { return offset < inside; }
  u32 clamp(u32 offset) const { return min(offset, last); }
};

struct Window {
  Batch batch;
  Span rows, columns;

  Window(const Shape& shape, const Tile& tile)
      : batch(tile.batch),
        rows(tile.row, shape.row_end(tile.batch)),
        columns(tile.column, shape.n) {}
};

// Gives a grid the count() tiles that an Order's tile_at() numbers.
template <class Order>
struct TileOrder {
  template <int ROWS, int COLUMNS>
  bool find_own_tile(const Shape& shape, Tile& own) const {
    own = order().template tile_at<ROWS, COLUMNS>(shape, blockIdx.x);
    return true;
  }

  // The blocks of a cluster take tiles one below the other, which may lie past the matrix's edge.
  template <int ROWS, int COLUMNS, int CLUSTER = 1, class Visit>
  void for_each_tile(const Shape& shape, Visit visit) const {
    for (Index ordinal = blockIdx.x / CLUSTER; ordinal < order().count();
         ordinal += gridDim.x / CLUSTER) {
      Tile tile = order().template tile_at<ROWS * CLUSTER, COLUMNS>(shape, ordinal);
      tile.row += blockIdx.x % CLUSTER * ROWS;
      visit(tile);
    }
  }

  const Order& order() const { return static_cast<const Order&>(*this); }
};

// Tiles go down a rasterisation group, then across, so those in flight share operands in L2.
struct Schedule : TileOrder<Schedule> {
  MEMBERS_OF(Schedule);

  Index count() const { return total; }

  template <int ROWS, int COLUMNS>
  Tile tile_in_matrix(Index ordinal) const {
    const Index per_group = Index(group_rows) * Index(across), in_group = ordinal % per_group;
    const Index top = ordinal / per_group * Index(group_rows);
    const Index height = min(Index(group_rows), Index(down) - top);
    return {(top + in_group % height) * ROWS, in_group / height * COLUMNS};
  }

  template <int ROWS, int COLUMNS>
  Tile tile_at(const Shape& shape, Index ordinal) const {
    const Index per_matrix = Index(down) * Index(across);
    const Tile tile = tile_in_matrix<ROWS, COLUMNS>(ordinal % per_matrix);
    return {tile.row, tile.column, shape.batch_at(ordinal / per_matrix)};
  }

  // The same with groups of one row, in fewer divisions.
  template <int ROWS, int COLUMNS>
  Tile tile_by_rows(const Shape& shape, Index ordinal) const {
    const Index row = ordinal / Index(across);
    return {row % Index(down) * ROWS, ordinal % Index(across) * COLUMNS,
            shape.batch_at(row / Index(down))};
  }
};
