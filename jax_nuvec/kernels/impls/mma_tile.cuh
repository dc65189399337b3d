// A tile of a product by cp.async and mma.sync, from its first load to its stores.
#pragma once
#include "epilogue/store.cuh"
#include "loader/async_copy.cuh"
#include "loader/peeled_k.cuh"
#include "loader/realigning_copy.cuh"
#include "mainloop/mma_warp.cuh"

#include "generated/arguments.cuh"

// Defines `struct MainLoop`, from mainloop/.
#include "generated/main_loop.cuh"

constexpr int STAGE_BYTES = OperandA::BYTES + OperandB::BYTES + A_SPARE_BYTES + B_SPARE_BYTES;
constexpr int PHASES = MainLoop::PHASES;

class Loader {
 public:
  Loader(const Arguments& args, const Window& window, const Range& k, u32 memory)
      : a_(args.a, window.batch, window.rows, k.first),
        b_(args.b, window.batch, window.columns, k.first),
        memory_(memory),
        unloaded_(k.count) {}

  template <int PARTS>
  void start(int part) {
    const int depth = min(unloaded_, Index(TILE_K));
    a_.start<PARTS>(memory_ + offset_, depth, part);
    b_.start<PARTS>(memory_ + offset_ + OperandA::BYTES, depth, part);
  }

  void finish() {
    a_.finish(memory_ + offset_), b_.finish(memory_ + offset_ + OperandA::BYTES);
    async_copy::commit();
    unloaded_ -= min(unloaded_, Index(TILE_K));
    offset_ = after(offset_);
  }

  void settle(u32 stage) const { a_.settle(stage), b_.settle(stage + OperandA::BYTES); }

  static u32 after(u32 offset) {
    return offset + STAGE_BYTES == STAGES * STAGE_BYTES ? 0 : offset + STAGE_BYTES;
  }

 private:
  Conditional<(A_SPARE_BYTES > 0), RealigningLoader<OperandA, OperandA::BYTES + OperandB::BYTES>,
              StageLoader<OperandA, A_PIECE_BYTES, MainLoop::LOADER_ROUNDS_A>>::Type a_;
  Conditional<(B_SPARE_BYTES > 0), RealigningLoader<OperandB, OperandB::BYTES + A_SPARE_BYTES>,
              StageLoader<OperandB, B_PIECE_BYTES>>::Type b_;
  const u32 memory_;
  u32 offset_ = 0;
  Index unloaded_;
};

// A tile's K in staged elements. A decomposed operand has several for each value, in whole steps.
inline Range staged_range(const Range& k) {
  if constexpr (TILE_K == STEP_DEPTH) return k;
  return {k.first / STEP_DEPTH * TILE_K, ceil_div(k.count, STEP_DEPTH) * TILE_K};
}

inline void accumulate(MainLoop& loop, const Arguments& args, const Tile& tile, u32 memory) {
  const Window window(args.shape, tile);
  Range k = staged_range(args.shape.k_range(tile.batch));
  const PeeledK<PEELED_DEPTH> peeled(args, window, k);
  Loader loader(args, window, k, memory);
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) loader.start<1>(0), loader.finish();
  // A stage's loads are spread over the phases, unless they must all start at once to arrive in
  // time.
  constexpr int LOAD_PARTS = STAGES > 2 ? MainLoop::LOAD_PHASES : 1;
  loader.start<LOAD_PARTS>(0);
  peeled.add_to(loop);
  async_copy::wait<STAGES - 2>();
  loader.settle(memory);
  __syncthreads();
  u32 offset = 0;
  loop.fetch(memory, 0);
#pragma unroll 1
  for (Index steps = ceil_div(k.count, TILE_K); steps > 0; --steps) {
#pragma unroll
    for (int phase = 0; phase < PHASES; ++phase) {
      if (phase == PHASES - 1) {
        loader.finish();
        async_copy::wait<STAGES - 2>();
        if (steps > 1) loader.settle(memory + Loader::after(offset));
        __syncthreads();
        offset = Loader::after(offset);
      }
      loop.fetch(memory + offset, (phase + 1) % PHASES);
      if (const int part = (phase + 1) % PHASES; part < LOAD_PARTS) loader.start<LOAD_PARTS>(part);
      loop.add(phase);
    }
    loop.end_step();
  }
  async_copy::commit();
  async_copy::wait<0>();
  __syncthreads();
}

inline void multiply_tile(const Arguments& args, const Tile& tile, u32 memory) {
  MainLoop loop = {};
  accumulate(loop, args, tile, memory);

  // The stages are idle now, and serve as the staging buffers.
  WarpTileStore store(nullptr, args.results, args.shape,
                      memory + threadIdx.x / WARP * STAGING_BYTES);
#pragma unroll
  for (int i = 0; i < WARP_TILES; ++i) {
    const Tile warp_tile = {tile.row + warp_top() + i * WARP_TILE_M, tile.column + warp_left(),
                            tile.batch};
    store.accept(loop.finish(i, args, warp_tile), args.epilogue, args.epilogue, warp_tile);
  }
}
