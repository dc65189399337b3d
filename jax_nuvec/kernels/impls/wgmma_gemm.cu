// The Hopper GEMM: a persistent, warp-specialised kernel. One thread loads stages by TMA, and each
// consumer warpgroup multiplies 64 rows of a tile, applies the epilogue and stores them.
#include "epilogue/store.cuh"
#include "loader/pipeline.cuh"

// Also defines `struct MainLoop`, from mainloop/.
#include "generated/arguments.cuh"

static_assert(sizeof(Arguments::a_maps) == BoxesOfA::MAPS * sizeof(tma::Map));
static_assert(sizeof(Arguments::b_maps) == WEIGHTS * BoxesOfB::MAPS * sizeof(tma::Map));

template <class Visit>
void for_each_tile(const Arguments& args, Visit visit) {
  args.schedule.for_each_tile<TILE_M, TILE_N, CLUSTER>(args.shape, visit);
}

// A tile's K in stages, of which the main loop takes STEP_GROUP at a time.
inline Range steps_of(const Arguments& args, const Tile& tile) {
  const Range k = args.shape.k_range(tile.batch);
  return {k.first / STEP_DEPTH, ceil_div(k.count, STEP_GROUP * STEP_DEPTH) * STEP_GROUP};
}

// One lane loads, but a ragged schedule takes the whole warp.
inline void produce(const Arguments& args, PipelineState pipeline) {
  if (!RAGGED && !elect_one_lane()) return;
  Producer producer = {args.a_maps, args.b_maps, args.a, args.b, pipeline};
  for_each_tile(args, [&](const Tile& tile) {
    if (!RAGGED || elect_one_lane()) producer.load(args.shape, tile, steps_of(args, tile));
  });
  if (!RAGGED || elect_one_lane()) producer.finish();
}

template <class Loop>
void fall_back(const Arguments& args, const Loop& loop, PipelineState& pipeline, u32 warp,
               u32 staging, GuardState& guard) {
  if constexpr (requires { &Loop::redo; }) {
    if (!any_consumer(guard.has_rejected)) return;
    for_each_tile(args, [&](Tile warp_tile) {
      warp_tile.row += warp * WARP_TILE_M;
      Accumulators acc;
      WarpTileStore idle(args.result_maps, args.results, args.shape, staging);
      if (!loop.redo(acc, {pipeline, idle, args.a, args.b, args.shape, warp_tile, warp, 0, guard}))
        return;
      // Otherwise the store's addresses are worked out before the loop, and spill.
      asm volatile("" : "+r"(staging));
      WarpTileStore store(args.result_maps, args.results, args.shape, staging);
      store.accept(acc, args.epilogue, args.epilogue, warp_tile);
      store.finish();
    });
  }
}

inline void consume(const Arguments& args, PipelineState pipeline, u32 warp, u32 staging) {
  WarpTileStore store(args.result_maps, args.results, args.shape, staging);
  GuardState guard;
  for_each_tile(args, [&](Tile warp_tile) {
    const u32 steps = steps_of(args, warp_tile).count;
    if (SKIPS_IDLE_WARPGROUPS &&
        warp_tile.row + warp / 4 * 64 >= args.shape.row_end(warp_tile.batch))
      return pipeline.skip(steps);
    warp_tile.row += warp * WARP_TILE_M;
    const auto epilogue = args.epilogue.prefetch({args.shape, warp_tile});
    Accumulators acc;
    if (RAGGED && steps == 0) {
#pragma unroll
      for (f32& sum : acc) sum = 0;
    } else {
      args.main_loop.multiply(
          acc, {pipeline, store, args.a, args.b, args.shape, warp_tile, warp, steps, guard});
    }
    store.accept(acc, epilogue, args.epilogue, warp_tile);
  });
  store.finish();
  fall_back(args, args.main_loop, pipeline, warp, staging, guard);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char memory[];
  const u32 stages = shared_address(memory), staging = stages + STAGES * STAGE_BYTES;
  PipelineState pipeline = {stages, staging + CONSUMER_WARPS * STAGING_BYTES};
  const u32 warp = warp_index();
  if (threadIdx.x == CONSUMER_THREADS) {
    for (const tma::Map& map : args.a_maps) tma::prefetch(map);
    for (const tma::Map& map : args.b_maps) tma::prefetch(map);
    if constexpr (STORE_BY_TMA)
      for (const tma::Map& map : args.result_maps) tma::prefetch(map);
  }
  pipeline.init();
  const GridDependency dependency;

  constexpr bool REBALANCE = CONSUMER_REGISTERS > PRODUCER_REGISTERS;
  if (warp < CONSUMER_WARPS) {
    if constexpr (REBALANCE) grow_registers<CONSUMER_REGISTERS>();
    consume(args, pipeline, warp, staging + warp * STAGING_BYTES);
  } else {
    if constexpr (REBALANCE) shrink_registers<PRODUCER_REGISTERS>();
    if (warp > CONSUMER_WARPS) {
      for_each_tile(args, [&](const Tile& tile) {
        MainLoop::assist(pipeline, warp - CONSUMER_WARPS - 1, steps_of(args, tile).count);
      });
    } else {
      produce(args, pipeline);
    }
  }
}
