// True f32 from three f16 mma.sync products of operands that decompose.cu has prepared (parts.cuh).
//
// A phase takes 16 columns of results through a whole stage, so the tensor cores' sums need only a
// few registers. That leaves room for 32 x 64 results a warp, and their running sums.
#pragma once
#include "mainloop/f16x3_guard.cuh"
#include "mainloop/mma_warp.cuh"

struct MainLoop {
  static constexpr int PHASES = B_FRAGMENTS, LOAD_PHASES = 2, PER_PHASE = ACCUMULATORS / PHASES,
                       STEPS_PER_CARRY = 16;
  static constexpr bool LOADER_ROUNDS_A = false;

  Accumulators total[WARP_TILES], recent[WARP_TILES];
  // A stage holds two slices of high parts, then two of low parts.
  Fragment a[WARP_TILES][SLICES], b[2][SLICES];
  u32 steps, fetched_stage;
  bool has_a;

  void fetch_a(int slice) {
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i)
      OperandA::fetch<false>(a[i][slice], fetched_stage, warp_top(), i * WARP_TILE_M, slice);
  }

  void fetch(u32 stage, int phase) {
    fetched_stage = stage;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
      OperandB::fetch<true>(b[phase % 2][slice], stage + OperandA::BYTES, warp_left(), phase * 16,
                            slice);
    if (!has_a) fetch_a(2), fetch_a(3), fetch_a(0), fetch_a(1);
    has_a = true;
  }

  // Tensor cores truncate as they add. So a stage's sums start from zero, with the small terms, and
  // are then added by plain f32.
  void add(int phase) {
    carry_if_due((phase + PHASES - 1) % PHASES);
    f32 sums[WARP_TILES][PER_PHASE] = {};
    const auto add_product = [&](int of_a, int of_b) {
      for_each_sum([&](int i, int x) {
        if (x % 4 == 0) mma_sync<f16>(sums[i] + x, a[i][of_a], b[phase % 2][of_b] + x / 2);
      });
    };
    // Every phase needs all of A, so the last one replaces each slice as it is done with it.
    const auto add_last_product = [&](int of_a, int of_b) {
      add_product(of_a, of_b);
      if (phase == PHASES - 1) fetch_a(of_a);
    };
    add_last_product(2, 0), add_last_product(3, 1), add_product(0, 2), add_product(1, 3);
    for_each_sum([&](int i, int x) { sums[i][x] *= 1 / LOW_SCALE; });
    add_last_product(0, 0), add_last_product(1, 1);
    for_each_sum([&](int i, int x) { recent[i][phase * PER_PHASE + x] += sums[i][x]; });
  }

  // A branch for each phase also keeps the compiler from overlapping them until registers spill.
  void carry_if_due(int phase) {
    if (steps % STEPS_PER_CARRY != STEPS_PER_CARRY - 1) return;
    for_each_sum([&](int i, int x) {
      add_compensated(total[i][phase * PER_PHASE + x], recent[i][phase * PER_PHASE + x]);
    });
  }

  void end_step() { ++steps; }

  template <class Visit>
  static void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < WARP_TILES * PER_PHASE; ++i) visit(i / PER_PHASE, i % PER_PHASE);
  }

  const Accumulators& finish(int index, const Arguments& args, const Tile& warp_tile) {
    Accumulators& acc = total[index];
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; ++i) acc[i] += recent[index][i];
    // An empty K must give zero even where a scale is NaN, and fix_up.cu skips its words.
    if (RAGGED && steps == 0) return acc;
    bool has_rejected = false;
    args.guard.unscale(acc, args.shape, warp_tile, has_rejected);
    return acc;
  }
};
