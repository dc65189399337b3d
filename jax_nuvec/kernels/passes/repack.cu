// Copies an operand that TMA or wgmma cannot read into rows that are real, contiguous and 16-byte
// aligned.
#include "ptx/ptx.cuh"
#include "scheduler/scheduler.cuh"

#include "generated/arguments.cuh"

constexpr int RUN = 16 / sizeof(Element), RUNS_ACROSS = TILE_N / RUN;
constexpr int RUNS = TILE_M * RUNS_ACROSS / THREADS;

// A warp that transposes takes 8 rows by 4 runs, so both its reads and its writes fill sectors.
constexpr int LANES_ACROSS = TRANSPOSES ? 4 : RUNS_ACROSS;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  const GridDependency<INDEPENDENT> dependency;
  args.schedule.for_each_tile<TILE_M, TILE_N>(args.shape, [&](const Tile& tile) {
    const auto for_each_run = [&](auto visit) {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const u32 slot = run * THREADS + threadIdx.x, stack = slot / LANES_ACROSS;
        const Index row = tile.row + stack % TILE_M;
        const Index column =
            tile.column + (stack / TILE_M * LANES_ACROSS + slot % LANES_ACROSS) * RUN;
        if (row < Index(args.shape.m) && column < Index(args.shape.n)) visit(run, row, column);
      }
    };
    const i64 stride = TRANSPOSES || EmbeddingOfSource::IS_COMPLEX ? args.source.column_stride : 1;
    Vector<Element, RUN> runs[RUNS] = {};
    for_each_run([&](int run, Index row, Index column) {
      const Element* const from = args.source.address(tile.batch, row, column);
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if (column + i < Index(args.shape.n))
          runs[run].at[i] = EmbeddingOfSource::read(from + i * stride, args.source, row, i);
    });
    for_each_run([&](int run, Index row, Index column) {
      *reinterpret_cast<Vector<Element, RUN>*>(args.packed.address(tile.batch, row, column)) =
          runs[run];
    });
  });
}
