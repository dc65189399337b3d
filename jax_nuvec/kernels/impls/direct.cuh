// What the kernels share that work straight from global memory, without tensor cores.
//
// A tile is a few results in one thread's registers. K_LANES threads share a tile's sum, and add up
// their shares in a fixed order.
#pragma once
#include "epilogue/epilogue.cuh"
#include "generated/arguments.cuh"
#include "generated/sizes.cuh"

constexpr int TILE_SIZE = TILE_M * TILE_N, TILES_PER_BLOCK = THREADS / K_LANES;

using TileAccumulators = f32[TILE_M][TILE_N];

inline u32 k_lane() { return K_FASTEST ? threadIdx.x % K_LANES : threadIdx.x / TILES_PER_BLOCK; }
inline u32 tile_in_block() {
  return K_FASTEST ? threadIdx.x / K_LANES : threadIdx.x % TILES_PER_BLOCK;
}
inline Index tile_in_grid() { return Index(blockIdx.x) * TILES_PER_BLOCK + tile_in_block(); }

// Leaves the tile's totals in its first K lane.
inline void add_across_k_lanes(TileAccumulators& acc) {
  constexpr int NEAREST = K_FASTEST ? 1 : TILES_PER_BLOCK;
  constexpr int FITTING = NEAREST < WARP ? WARP / NEAREST : 1;
  constexpr int IN_WARP = K_LANES < FITTING ? K_LANES : FITTING, WARPS = K_LANES / IN_WARP;
  const auto for_each_sum = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < TILE_SIZE; ++i) visit(acc[i / TILE_N][i % TILE_N], i);
  };
#pragma unroll
  for (int distance = NEAREST; distance < NEAREST * IN_WARP; distance *= 2)
    for_each_sum([&](f32& sum, int) { sum += __shfl_xor_sync(ALL_LANES, sum, distance); });
  if constexpr (WARPS > 1) {
    __shared__ f32 shares[WARPS][TILE_SIZE][TILES_PER_BLOCK];
    if (k_lane() % IN_WARP == 0)
      for_each_sum([&](f32 sum, int i) { shares[k_lane() / IN_WARP][i][tile_in_block()] = sum; });
    __syncthreads();
    if (k_lane() == 0) {
#pragma unroll 2
      for (int warp = 1; warp < WARPS; ++warp)
        for_each_sum([&](f32& sum, int i) { sum += shares[warp][i][tile_in_block()]; });
    }
  }
}

template <class Output>
void store_tile(const Arguments& args, Output output, const Window& window,
                const TileAccumulators& acc) {
  const Matrix<Result>& result = args.results[Output::VALUE];
  Result* const corner = result.address(window.batch, window.rows.first, window.columns.first);
#pragma unroll
  for (int row = 0; row < TILE_M; ++row)
#pragma unroll
    for (int column = 0; column < TILE_N; column += RESULT_RUN) {
      Vector<Result, RESULT_RUN> run;
#pragma unroll
      for (int i = 0; i < RESULT_RUN; ++i)
        run.at[i] = narrow<Result>(args.epilogue(output, acc[row][column + i], window, row,
                                                 column + i, acc[row][column + i ^ PARTS - 1]));
      if (window.rows.has(row) && window.columns.has(column))
        *reinterpret_cast<Bits<sizeof run>*>(corner + row * result.row_stride +
                                             column * (PARTS == 1 ? 1 : result.column_stride)) =
            __builtin_bit_cast(Bits<sizeof run>, run);
    }
}

// `sum_share(acc, window)` sets `acc` to this K lane's share.
template <class SumShare>
void run_direct(const Arguments& args, SumShare sum_share) {
  const Index ordinal = tile_in_grid();
  // Threads past the end repeat the last tile, so that every thread reaches the barrier.
  const Index last = args.schedule.total - 1;
  const Window window(args.shape,
                      args.schedule.tile_by_rows<TILE_M, TILE_N>(args.shape, min(ordinal, last)));
  const GridDependency dependency;
  TileAccumulators acc;
  sum_share(acc, window);
  add_across_k_lanes(acc);
  if (k_lane() == 0 && ordinal <= last)
    for_each_output([&](auto output) { store_tile(args, output, window, acc); });
}
