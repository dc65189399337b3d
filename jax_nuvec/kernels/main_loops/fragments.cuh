// A stage of an f32 A operand in registers, which is the one way for TF32 wgmma to take it M-major.
#pragma once
#include "main_loops/interface.cuh"

// Four values for each slice: rows (r, r + 8) at k, then at k + 4.
using Fragments = f32[4 * SLICES];

// In an M-major stage, half the lanes fetch k + 4 before k, so that a load touches each bank once.
inline u32 fetches_out_of_order() { return A_K_MAJOR ? 0 : lane_index() / 16; }

inline void fetch_fragments(Fragments& fetched, const Job& job) {
  const u32 lane = lane_index(), top = job.warp * WARP_ROWS;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    if constexpr (A_K_MAJOR) {
      const u32 offset = StagedA::offset(top + lane % 16, slice * MMA_K + lane / 16 * 4);
      shared::load_matrices(job.ring.a() + offset, fetched + 4 * slice);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 row = top + lane / 4 + i % 2 * 8;
        const u32 k = lane % 4 + (i / 2 ^ fetches_out_of_order()) * 4;
        const u32 offset = StagedA::offset(row, k) + StagedA::unswizzled_offset(0, slice * MMA_K);
        fetched[4 * slice + i] = shared::at<f32>(job.ring.a() + offset);
      }
    }
  }
}

inline f32 fragment(const Fragments& fetched, int index) {
  return fetches_out_of_order() ? fetched[index ^ 2] : fetched[index];
}
