// One product, both operands read from shared memory: f16 and bf16 in any layout, K-major TF32.
#pragma once
#include "mainloop/wgmma_job.cuh"

struct MainLoop : Unassisted {
  // Any earlier, the operands of a deep K would push the inputs out of L2 again.
  static constexpr bool PREFETCHES_INPUTS = true;
  static constexpr u32 PREFETCH_STEPS = 4;

  void multiply(Accumulators (&tiles)[WARP_TILES], Job job) const {
    ConsumerRelease previous;
    // The warps take turns, so that no burst of prefetches holds up the operands.
    const u32 prefetch_step = job.steps - min(job.steps, PREFETCH_STEPS + job.warp * WARP_TILES);
#pragma unroll 1
    for (u32 step = 0; step < job.steps; ++step) {
      job.pipeline.full().wait(job.pipeline.phase);
      // cp.async writes through the generic proxy, and wgmma reads through the async one.
      if constexpr (GATHERS_A) shared::publish_to_async_units();
      wgmma::begin();
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
#pragma unroll
        for (int i = 0; i < WARP_TILES; ++i)
          mma(tiles[i], job.a_slice(slice, i), job.b_slice(slice), step > 0 || slice > 0);
      wgmma::commit();
      wgmma::wait<1>();
      if (step > 0) previous.release();
      previous = job.pipeline.leave();
      job.store.advance();
      if (step == prefetch_step) job.prefetch_inputs();
    }
    job.consumers.end_main_loop();
    wgmma::wait<0>();
    wgmma::pin(tiles);
    previous.release();
  }
};
