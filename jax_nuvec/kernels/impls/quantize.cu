// Quantises a stack of matrices to FP8, into a STRAIGHT copy, a TRANSPOSED one, or both.
//
// A block takes one tile, and a thread holds a square patch of it in registers. Each thread also
// finds the scale of one row of a copy, which is a row or a column of the tile.
//
// A scale that SPANS_K covers more than a tile, so a first launch only MEASURES: it gathers the
// largest magnitudes in `maxima`.
#include "ptx/fp8.cuh"
#include "ptx/ptx.cuh"

struct Copy {
  MEMBERS_OF(Copy);
};

// A copy's rows are whole 16-byte pieces, so the transposed one's are padded to `pitch` with zeros.
// If it GATHERS, `indices` has each row's place in x, or -1 for a row of zeros.
#include "generated/arguments.cuh"

constexpr int TILE = 128, PATCH = 8, PATCHES = TILE / PATCH;
constexpr int PER_WORD = 4 / sizeof(Element), PIECES = PATCH * sizeof(Element) / 16;
static_assert(THREADS == PATCHES * PATCHES && THREADS == 2 * TILE);

// Neighbouring blocks go down a rasterisation group, then across, so both copies get long runs.
struct Tile {
  u32 matrix, row, column;

  explicit Tile(const Arguments& args) {
    const u32 down = ceil_div(args.rows, TILE), across = ceil_div(args.columns, TILE);
    // Measuring goes backwards, and so leaves in L2 what the second launch reads first.
    const u32 index = MEASURES ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    matrix = index / (down * across);
    const u32 in_matrix = index - matrix * down * across;
    const u32 top = in_matrix / (RASTER_GROUP_ROWS * across) * RASTER_GROUP_ROWS;
    const u32 in_group = in_matrix - top * across;
    const u32 height = min(down - top, u32(RASTER_GROUP_ROWS));
    row = top + in_group % height, column = in_group / height;
  }
};

inline u32 patch_row() { return threadIdx.x / PATCHES * PATCH; }
inline u32 patch_column() { return threadIdx.x % PATCHES * PATCH; }

struct Patch {
  Bits<16> pieces[PATCH][PIECES] = {};
  // Of the first element in the straight copy, and how many rows are inside the matrix.
  i64 offset;
  int rows;

  Patch(const Arguments& args, const Tile& tile) {
    const i64 row = i64(tile.row) * TILE + patch_row();
    const i64 column = i64(tile.column) * TILE + patch_column();
    offset = (tile.matrix * args.rows + row) * args.columns + column;
    rows = column < args.columns ? min(args.rows - row, i64(PATCH)) : 0;
#pragma unroll
    for (int i = 0; i < PATCH; ++i) {
      const i64 index = GATHERS && i < rows ? args.indices[row + i] : 0;
      const Element* const from =
          args.x + (GATHERS ? index * args.columns + column : offset + i * args.columns);
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece)
        if (i < rows && index >= 0)
          pieces[i][piece] = reinterpret_cast<const Bits<16>*>(from)[piece];
    }
  }

  u32 word(int row, int index) const { return pieces[row][index / 4].at[index % 4]; }
  f32 at(int row, int column) const {
    return unpack<Element>(Bits<4>{word(row, column / PER_WORD)}, column % PER_WORD);
  }

  u32 row_maximum(int row) const {
    u32 larger = word(row, 0);
#pragma unroll
    for (int i = 1; i < PATCH / PER_WORD; ++i)
      larger = larger_magnitudes<Element>(larger, word(row, i));
    return max(magnitude<Element>(larger, 0), magnitude<Element>(larger, PER_WORD - 1));
  }
  u32 column_maximum(int column) const {
    u32 larger = word(0, column / PER_WORD);
#pragma unroll
    for (int i = 1; i < PATCH; ++i)
      larger = larger_magnitudes<Element>(larger, word(i, column / PER_WORD));
    return magnitude<Element>(larger, column % PER_WORD);
  }
};

// The first half of the threads have the straight copy's rows.
struct CopyRow {
  f32* scale;
  u32* maximum;
  bool exists, writes_scale;  // of the rows that share a scale, one writes it

  CopyRow(const Arguments& args, const Tile& tile) {
    const bool is_transposed = threadIdx.x >= TILE;
    const Copy& copy = is_transposed ? args.transposed : args.straight;
    const i64 rows = is_transposed ? args.columns : args.rows;
    const i64 k_blocks = ceil_div(is_transposed ? args.rows : args.columns, TILE);
    const u32 row_block = is_transposed ? tile.column : tile.row;
    const u32 k_block = is_transposed ? tile.row : tile.column;
    const i64 row = i64(row_block) * TILE + threadIdx.x % TILE;
    exists = (is_transposed ? TRANSPOSED : STRAIGHT) && row < rows;
    writes_scale = exists && (!SPANS_ROWS || threadIdx.x % TILE == 0) && (!SPANS_K || k_block == 0);
    i64 index;
    if constexpr (SPANS_K && SPANS_ROWS) {
      index = tile.matrix / u32(args.matrices_per_scale);
      writes_scale &= row_block == 0 && tile.matrix == index * args.matrices_per_scale;
    } else if constexpr (SPANS_K) {
      index = tile.matrix * rows + row;
    } else if constexpr (SPANS_ROWS) {
      index = (tile.matrix * ceil_div(rows, TILE) + row_block) * k_blocks + k_block;
    } else {
      index = (tile.matrix * k_blocks + k_block) * rows + row;
    }
    scale = copy.scales + index, maximum = copy.maxima + index;
  }
};

inline u32 tile_maximum(const Patch& patch) {
  __shared__ u32 shares[THREADS / WARP];
  u32 largest = 0;
#pragma unroll
  for (int column = 0; column < PATCH; ++column)
    largest = max(largest, patch.column_maximum(column));
  largest = __reduce_max_sync(ALL_LANES, largest);
  if (lane_index() == 0) shares[threadIdx.x / WARP] = largest;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, shares[threadIdx.x % (THREADS / WARP)]);
}

inline u32 copy_row_maximum(const Patch& patch) {
  // The spare piece keeps patches that lie side by side in different banks.
  __shared__ Bits<16> shares[PATCHES][THREADS / 4 + 1];
#pragma unroll
  for (int first = 0; first < PATCH; first += 4) {
    Bits<16> of_rows, of_columns;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      of_rows.at[i] = patch.row_maximum(first + i);
      of_columns.at[i] = patch.column_maximum(first + i);
    }
    if (STRAIGHT) shares[threadIdx.x % PATCHES][(patch_row() + first) / 4] = of_rows;
    if (TRANSPOSED) shares[threadIdx.x / PATCHES][(TILE + patch_column() + first) / 4] = of_columns;
  }
  __syncthreads();
  u32 largest = 0;
  if (threadIdx.x < TILE ? STRAIGHT : TRANSPOSED) {
#pragma unroll
    for (const auto& share : shares)
      largest = max(largest, share[threadIdx.x / 4].at[threadIdx.x % 4]);
  }
  return largest;
}

constexpr int ROW_PIECES = TILE / 16;
using Staged = Bits<16>[TILE][ROW_PIECES];

// Rows that are written at the same time keep a piece in different banks.
inline auto& staged_piece(Staged& staged, u32 row, u32 piece) {
  return staged[row][piece ^ row / PATCH % ROW_PIECES];
}

inline void store_transposed(const Arguments& args, const Tile& tile, Staged& staged) {
  const u32 piece = threadIdx.x % ROW_PIECES;
  const i64 row = i64(tile.row) * TILE + piece * 16;
#pragma unroll
  for (int first = 0; first < TILE; first += THREADS / ROW_PIECES) {
    const u32 staged_row = first + threadIdx.x / ROW_PIECES;
    const i64 column = i64(tile.column) * TILE + staged_row;
    char* const to =
        args.transposed.values + (tile.matrix * args.columns + column) * args.pitch + row;
    if (row < args.rows && column < args.columns)
      *reinterpret_cast<Bits<16>*>(to) = staged_piece(staged, staged_row, piece);
  }
}

inline void cast(const Arguments& args, const Tile& tile, const Patch& patch, f32 own_factor) {
  __shared__ Vector<f32, 4> factors[THREADS / 4];
  __shared__ Staged staged;
  if constexpr (!SPANS_ROWS) {
    factors[threadIdx.x / 4].at[threadIdx.x % 4] = own_factor;
    __syncthreads();
  }
  const auto factor = [&](u32 first_row, int i) {
    return SPANS_ROWS ? own_factor : factors[first_row / 4 + i / 4].at[i % 4];
  };
  // Four rows at a time, so that few widened values are live.
#pragma unroll
  for (int first = 0; first < PATCH; first += 4) {
#pragma unroll
    for (int row = first; row < first + 4; ++row) {
      Vector<u32, 2> bytes;
#pragma unroll
      for (int word = 0; word < 2; ++word)
        bytes.at[word] = four_to_fp8<Format>(
            [&](int i) { return patch.at(row, 4 * word + i) * factor(patch_row(), row); });
      char* const to = args.straight.values + patch.offset + row * args.columns;
      if (STRAIGHT && row < patch.rows) *reinterpret_cast<Vector<u32, 2>*>(to) = bytes;
    }
#pragma unroll
    for (int column = 0; TRANSPOSED && column < PATCH; ++column)
      staged_piece(staged, patch_column() + column, patch_row() / 16)
          .at[(patch_row() + first) % 16 / 4] = four_to_fp8<Format>([&](int i) {
        return patch.at(first + i, column) * factor(TILE + patch_column(), column);
      });
  }
  if constexpr (TRANSPOSED) {
    __syncthreads();
    store_transposed(args, tile, staged);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  const Tile tile(args);
  // No launch of the call writes x, so it can be read while the one before ends.
  const Patch patch(args, tile);
  const GridDependency dependency;
  const CopyRow own(args, tile);

  u32 largest;
  if constexpr (SPANS_K && !MEASURES) {
    largest = SPANS_ROWS || own.exists ? *own.maximum : 0;
  } else {
    largest = SPANS_ROWS ? tile_maximum(patch) : copy_row_maximum(patch);
  }
  if constexpr (MEASURES) {
    // The two copies share a whole tensor's maximum.
    if (SPANS_ROWS ? threadIdx.x == 0 : own.exists) atomicMax(own.maximum, largest);
  } else {
    const f32 scale = fitted_scale<Format>(largest);
    if (own.writes_scale) *own.scale = scale;
    cast(args, tile, patch, 1 / scale);
  }
}
