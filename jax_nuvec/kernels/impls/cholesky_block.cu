// Factors one diagonal block of each matrix, of `shape.n` rows, at most ORDER. It reads and writes
// only the lower triangle.
//
// The threads form a square, and hold the block's rows and columns in turn. Each step publishes one
// column of the factor, and subtracts its outer product from the rest.
#include "impls/diagonal_block.cuh"

#include "generated/arguments.cuh"

constexpr int SLOTS = ORDER / SIDE;
static_assert(THREADS == SIDE * SIDE);

// The steps of sqrtf, without its branch. A pivot that is not positive gives a root that is not.
inline Divisor root_of(f32 pivot) {
  const f32 reciprocal = rsqrtf(pivot), guess = pivot * reciprocal;
  const f32 root = fmaf(fmaf(-guess, guess, pivot), reciprocal / 2, guess);
  return {is_finite(root) ? root : pivot, reciprocal};
}

// What lies above the diagonal is garbage throughout, and reaches nothing on or below it.
inline void factor(SharedTile<ORDER>& columns, int order) {
  const int down = threadIdx.x % SIDE, across = threadIdx.x / SIDE, warp = warp_index();
  Element rest[SLOTS][SLOTS];
#pragma unroll
  for (int row = 0; row < SLOTS; ++row)
#pragma unroll
    for (int column = 0; column <= row; ++column)
      rest[row][column] = columns.at[column * SIDE + across][row * SIDE + down];
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
#pragma unroll 1
    for (int owner = 0; owner < min(SIDE, order - slot * SIDE); ++owner) {
      Element* const published = columns.at[slot * SIDE + owner];
      if (warp == owner * SIDE / WARP) {
        const f32 pivot = shuffle<WARP>(real_part(rest[slot][slot]), (owner * SIDE + owner) % WARP);
        const Divisor root = root_of(pivot);
        if (across == owner) {
          if (down == owner) published[slot * SIDE + down] = Element{root.value};
#pragma unroll
          for (int row = slot; row < SLOTS; ++row)
            if (row > slot || down > owner)
              published[row * SIDE + down] = root.divide(rest[row][slot]);
        }
      }
      __syncthreads();
      Element of_rows[SLOTS];
#pragma unroll
      for (int row = slot; row < SLOTS; ++row) of_rows[row] = published[row * SIDE + down];
#pragma unroll
      for (int column = slot; column < SLOTS; ++column) {
        const Element of_column = conjugate(published[column * SIDE + across]);
#pragma unroll
        for (int row = column; row < SLOTS; ++row)
          rest[row][column] = minus_product(rest[row][column], of_rows[row], of_column);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) char memory[];
  static_assert(sizeof(SharedTile<ORDER>) <= SHARED_BYTES);
  auto& columns = *reinterpret_cast<SharedTile<ORDER>*>(memory);
  const Batch batch = args.shape.batch_at(blockIdx.x);
  const int order = args.shape.n;
  const auto is_lower = [&](int column, int row) { return column <= row && row < order; };
  const GridDependency dependency;

  columns.load<!GIVEN_ROW_MAJOR>(args.given.origin(batch), args.given.column_stride,
                                 args.given.row_stride, is_lower);
  const bool failed_before = !args.is_first && has_failed(*args.result.address(batch, -1, -1));
  finish_loads();
  factor(columns, order);
  const bool failed = __syncthreads_or(
      failed_before || (threadIdx.x < order && has_failed(columns.at[threadIdx.x][threadIdx.x])));
  columns.for_each_element<false>([&](int column, int row) {
    if (is_lower(column, row))
      *args.result.address(batch, row, column) =
          failed ? Element{column == row ? FAILED : 0} : columns.at[column][row];
  });
}
