// Ends a factorisation: writes zeros above the diagonal, and NaN on and below it if it failed.
// A warp takes one row.
#include "impls/diagonal_block.cuh"

#include "generated/arguments.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  const Tile tile = args.schedule.tile_by_rows<THREADS / WARP, 1>(args.shape, blockIdx.x);
  const Index row = tile.row + threadIdx.x / WARP, order = args.shape.m;
  const GridDependency dependency;
  if (row >= order) return;
  // The last row's warp may already have put NaN there, which reads as a failure too.
  const bool failed = has_failed(*args.result.address(tile.batch, order - 1, order - 1));
  const f32 nan = __uint_as_float(0x7fc00000);
  const Element spoilt = whole_value<sizeof(Element) / sizeof(f32)>(nan, nan, 0);
  Element* const values = args.result.address(tile.batch, row, 0);
#pragma unroll 4
  for (Index column = (failed ? 0 : row / WARP * WARP) + lane_index(); column < order;
       column += WARP)
    if (failed || column > row) values[column] = column > row ? Element{} : spoilt;
}
