// One mma.sync product: f16, bf16 or TF32.
#pragma once
#include "mainloop/mma_warp.cuh"

struct MainLoop : BySlices {
  // A stage of TF32 is half as deep, so its loads must start sooner.
  static constexpr int LOAD_PHASES = IS_SAME<Factor, f32> && PHASES > 2 ? 2 : PHASES;

  // Four warps fetch each value of a wide tile's A, so the loader rounds it once for them all.
  static constexpr bool LOADER_ROUNDS_A =
      IS_SAME<OperandA::Element, f32> && TILE_N == 256 && A_PIECE_BYTES == 16;

  Accumulators acc[WARP_TILES];

  void add(int slice) {
    // The tensor cores would truncate to TF32, with more than twice the error of rounding.
    const auto round = [](f32 x) { return IS_SAME<Factor, f32> ? round_to_tf32(x) : x; };
    const Fragments& fetched = fragments[slice % 2];
    multiply(acc, fetched.converted([&](f32 x) { return LOADER_ROUNDS_A ? x : round(x); }),
             fetched.converted(round));
  }
  void end_step() {}

  const Accumulators& finish(int index, const Arguments&, const Tile&) { return acc[index]; }
};
