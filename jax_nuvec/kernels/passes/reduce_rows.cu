// Ends a product with row reductions whose kernel could not take them itself: adds the f32 partial
// sums in a fixed order, and passes them to the epilogue as the tensor cores would hold them.
#include "epilogue/store.cuh"

#include "generated/arguments.cuh"

inline void add_part(Accumulators& acc, const Matrix<const f32>& part, const Window& window,
                     i64 offset) {
  const auto address = [&](int i, u32 column) {
    const Index row = window.rows.first + window.rows.clamp(accumulator_row(i));
    return part.address(window.batch, row, window.columns.first) + offset + column;
  };
  // Not every kernel writes the padding of a part's rows.
  if (window.columns.has(TILE_N - 1)) {
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i += 2) {
      const auto pair = *reinterpret_cast<const Vector<f32, 2>*>(address(i, accumulator_column(i)));
      acc[i] += pair.at[0], acc[i + 1] += pair.at[1];
    }
  } else {
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; ++i)
      acc[i] += *address(i, window.columns.clamp(accumulator_column(i)));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char memory[];
  const GridDependency dependency;
  const u32 warp = warp_index();
  Tile tile = args.schedule.tile_by_rows<TILE_M, TILE_N>(args.shape, blockIdx.x);
  tile.row += warp * WARP_TILE_M;
  Accumulators acc = {};
#pragma unroll 1
  for (u32 part = 0; part < u32(args.parts); ++part)
    add_part(acc, args.first_part, {args.shape, tile}, part * args.part_stride);
  WarpTileStore store(nullptr, args.results, args.shape,
                      shared_address(memory) + warp * STAGING_BYTES);
  store.accept(acc, args.epilogue, args.epilogue, tile);
}
