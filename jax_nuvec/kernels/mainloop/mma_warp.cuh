// What a main loop of the mma kernel works with.
//
// A `MainLoop` holds a warp's accumulators, and takes a stage in PHASES. fetch(stage, phase) reads
// what a phase needs while the one before is multiplied, across stages too. add(phase) multiplies,
// and end_step() follows a stage's last phase. finish(index, args, warp_tile) gives the
// accumulators of one of the WARP_TILES.
#pragma once
#include "loader/staged_words.cuh"
#include "mainloop/accumulators.cuh"

using OperandA = Conditional<StagedA::BY_WORDS, StagedWords<StagedA>, StagedA>::Type;
using OperandB = Conditional<StagedB::BY_WORDS, StagedWords<StagedB>, StagedB>::Type;

constexpr int WARPS_N = TILE_N / WARP_TILE_N, WARPS_M = THREADS / WARP / WARPS_N;
constexpr int WARP_TILES = TILE_M / WARPS_M / WARP_TILE_M, B_FRAGMENTS = WARP_TILE_N / 16;

// Where the warp's results start in the tile.
inline u32 warp_top() { return threadIdx.x / WARP / WARPS_N * WARP_TILES * WARP_TILE_M; }
inline u32 warp_left() { return threadIdx.x / WARP % WARPS_N * WARP_TILE_N; }

// A warp's operands for one slice of K.
struct Fragments {
  Fragment a[WARP_TILES], b[B_FRAGMENTS];

  void fetch(u32 stage, int slice) {
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i)
      OperandA::fetch<false>(a[i], stage, warp_top(), i * WARP_TILE_M, slice);
#pragma unroll
    for (int j = 0; j < B_FRAGMENTS; ++j)
      OperandB::fetch<true>(b[j], stage + OperandA::BYTES, warp_left(), j * 16, slice);
  }

  template <class Convert>
  Fragments converted(Convert convert) const {
    Fragments made;
#pragma unroll
    for (int i = 0; i < 4 * WARP_TILES; ++i)
      made.a[i / 4][i % 4] = convert(OperandA::quarter<false>(a[i / 4], i % 4));
#pragma unroll
    for (int j = 0; j < 4 * B_FRAGMENTS; ++j)
      made.b[j / 4][j % 4] = convert(OperandB::quarter<true>(b[j / 4], j % 4));
    return made;
  }
};

// In serpentine order, so that each instruction reuses an operand of the one before.
inline void multiply(Accumulators (&acc)[WARP_TILES], const Fragments& with_a,
                     const Fragments& with_b) {
#pragma unroll
  for (int j = 0; j < 2 * B_FRAGMENTS; ++j)
#pragma unroll
    for (int turn = 0; turn < WARP_TILES; ++turn) {
      const int i = j % 2 ? WARP_TILES - 1 - turn : turn;
      mma_sync<Factor>(acc[i] + 4 * j, with_a.a[i], with_b.b[j / 2] + j % 2 * 2);
    }
}

// For a main loop whose phases are the slices of K.
struct BySlices {
  static constexpr int PHASES = SLICES, LOAD_PHASES = PHASES;
  static constexpr bool LOADER_ROUNDS_A = false;
  Fragments fragments[2];

  void fetch(u32 stage, int slice) { fragments[slice % 2].fetch(stage, slice); }
};
