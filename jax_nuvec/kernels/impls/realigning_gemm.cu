// The mma kernel for operands that it realigns. Its products are small or shallow, so addresses are
// much of its work, and its sizes are constants.
#include "impls/mma_tile.cuh"

#include "generated/sizes.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Arguments given) {
  extern __shared__ __align__(1024) char memory[];
  const Arguments args = with_constant_sizes(given);
  const GridDependency dependency;
  if (Tile tile; args.schedule.find_own_tile<TILE_M, TILE_N>(args.shape, tile))
    multiply_tile(args, tile, shared_address(memory));
}
