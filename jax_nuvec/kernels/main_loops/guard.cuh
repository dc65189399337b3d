// Records a consumer warp's doubts. Every word is written, so the record needs no clearing.
#pragma once
#include "doubts.cuh"
#include "main_loops/interface.cuh"

// `finish(i)` finalises accumulator i and says whether it can be trusted.
template <class Finish>
void finish_guarded(const Doubts& doubts, const Job& job, Finish finish) {
  constexpr int PATCHES = TILE_N / PATCH_COLUMNS, PER_PATCH = ACCUMULATORS / PATCHES;
#pragma unroll
  for (int patch = 0; patch < PATCHES; ++patch) {
    u32 marks = 0;
#pragma unroll
    for (int i = 0; i < PER_PATCH; ++i)
      if (!finish(patch * PER_PATCH + i)) marks |= Doubts::mark(accumulator_row(i), i / 4);
    marks = __reduce_or_sync(ALL_LANES, marks);
    u32* const word = doubts.word_at(job.shape, job.tile.batch, job.tile.row,
                                     job.tile.column + patch * PATCH_COLUMNS);
    if (word && lane_index() == 0) *word = marks;
  }
}
