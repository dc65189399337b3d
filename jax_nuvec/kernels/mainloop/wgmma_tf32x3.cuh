// True f32 from three TF32 products, in any layout and with no pass over global memory.
//
// The consumers decompose A in registers. The assistants decompose B in shared memory, and
// transpose it to K-major as they go.
#pragma once
#include "mainloop/recompute.cuh"
#include "mainloop/running_sums.cuh"
#include "mainloop/tf32.cuh"

using PartOfB = StagedOperand<f32, TILE_N, true>;

// Left alone, two warpgroups multiply together and then both leave the tensor cores idle.
constexpr bool TAKE_TURNS = CONSUMER_WARPS == 8;

struct MainLoop {
  // A block of 32 rows fills the same bytes in either layout, so a warp can transpose it in place.
  static void decompose_block(u32 b, u32 row) {
    f32 values[TILE_K];
    constexpr int RUN = B_K_MAJOR ? 4 : 1;
#pragma unroll
    for (int k = 0; k < TILE_K; k += RUN) {
      const auto run = shared::at<Vector<f32, RUN>>(b + StagedB::offset(row, k));
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[k + i] = run.at[i];
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < TILE_K; k += 4) {
      Vector<f32, 4> high, low;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        high.at[i] = high_part(values[k + i]);
        low.at[i] = low_part(values[k + i]);
      }
      shared::at<Vector<f32, 4>>(b + PartOfB::offset(row, k)) = high;
      shared::at<Vector<f32, 4>>(b + PartOfB::BYTES + PartOfB::offset(row, k)) = low;
    }
  }

  static void assist(PipelineState& pipeline, u32 assistant, const Window&, const Range& steps) {
#pragma unroll 1
    for (u32 step = 0; step < u32(steps.count); ++step, pipeline.advance()) {
      pipeline.full().wait(pipeline.phase);
#pragma unroll 1
      for (u32 block = assistant; block < TILE_N / WARP; block += ASSISTANT_WARPS)
        decompose_block(pipeline.b() + PartOfB::offset(block * WARP, 0), lane_index());
      shared::publish_to_async_units();
      __syncwarp();
      if (lane_index() == 0) pipeline.ready().arrive();
    }
  }

  void multiply(Accumulators (&tiles)[1], Job job) const {
    Accumulators& acc = tiles[0];
    const u32 warpgroup = job.warp / 4;
    Accumulators partial;
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; ++i) acc[i] = 0;
#pragma unroll 1
    for (u32 step = 0; step < job.steps; ++step) {
      carry_if_due(acc, job.store, step);
      job.pipeline.full().wait(job.pipeline.phase);
      Fragment fetched[SLICES], high[SLICES], low[SLICES];
      job.fetch_a(fetched);
#pragma unroll
      for (int i = 0; i < 4 * SLICES; ++i) {
        const f32 value = StagedA::quarter<false>(fetched[i / 4], i % 4);
        high[i / 4][i % 4] = high_part(value);
        low[i / 4][i % 4] = low_part(value);
      }
      wgmma::pin(high), wgmma::pin(low), wgmma::pin(acc);
      job.pipeline.ready().wait(job.pipeline.phase);
      const u32 b_high = job.pipeline.b(), b_low = b_high + PartOfB::BYTES;
      if (TAKE_TURNS && (warpgroup == 1 || step > 0)) wait_for_turn(warpgroup);
      // Tensor cores truncate as they add, so the small terms go first, while the sum is small too.
      wgmma::begin();
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        mma(partial, low[slice], PartOfB::descriptor(b_high, 0, slice), slice > 0);
        mma(partial, high[slice], PartOfB::descriptor(b_low, 0, slice), true);
      }
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
        mma(partial, high[slice], PartOfB::descriptor(b_high, 0, slice), true);
      wgmma::commit();
      if (TAKE_TURNS) give_turn_to(warpgroup ^ 1);
      wgmma::wait<0>();
      wgmma::pin(partial);
      job.pipeline.leave().release();
#pragma unroll
      for (int i = 0; i < ACCUMULATORS; ++i) acc[i] += partial[i];
    }
    add_carried(acc, job.store, job.steps);
    // The first warpgroup starts a tile without waiting, so it takes the last turn here.
    if (TAKE_TURNS && warpgroup == 0) wait_for_turn(warpgroup);
#pragma unroll
    for (f32& sum : acc) sum *= UNDO_PART_SCALES;
    Recomputer(job.a, job.b, job.shape, job.warp_tile).fix_up(acc);
  }
};
