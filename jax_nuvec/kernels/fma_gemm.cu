// The GEMM for products too small or too awkward for the tensor cores.
#include "fma.cuh"

using Arguments = FmaProduct;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  wait_for_previous_kernel();
  args.schedule.for_each_tile<TILE_M, TILE_N>(args.shape,
                                              [&](const Tile& tile) { multiply_tile(args, tile); });
}
