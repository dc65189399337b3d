// A quantised weight as A. TMA stages its codes and an assistant its scales, and the consumers
// decode half a step into registers while the tensor cores take the half before.
#pragma once
#include "loader/staged_weight.cuh"
#include "mainloop/wgmma_job.cuh"

static_assert(TILE_K == BLOCK_DEPTH && StagedGroups<TILE_M>::BYTES <= SCALE_BYTES);

struct MainLoop {
  MEMBERS_OF(MainLoop);

  void assist(PipelineState& pipeline, u32 assistant, const Window& window,
              const Range& steps) const {
    if (assistant > 0) return;
    i64 first = weights[0].first_column_in(window.batch, steps.first);
#pragma unroll 1
    for (u32 left = steps.count; left > 0; --left, first += weights[0].columns) {
      pipeline.empty().wait(pipeline.phase ^ 1);
      StagedGroups<TILE_M>::load(weights[0], first, window.rows, pipeline.scales());
      pipeline.full().arrive_after_copies();
      pipeline.advance();
    }
  }

  void multiply(Accumulators (&tiles)[1], Job job) const {
    constexpr int HALF = SLICES / 2;
    Accumulators& acc = tiles[0];
    ConsumerRelease previous;
    Fragment a[2][HALF];
#pragma unroll 1
    for (u32 step = 0; step < job.steps; ++step) {
      job.pipeline.full().wait(job.pipeline.phase);
      const WeightFragments<TILE_M> fragments(job.pipeline.a(), job.pipeline.scales(),
                                              job.warp * WARP_TILE_M);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < HALF; ++i) {
          const int slice = half * HALF + i;
          fragments.decode(a[half][i], slice);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const Scale scale = fragments.scale(16 * slice / GROUP_SIZE, j % 2);
            a[half][i][j] = __uint_as_float(decode::scaled(__float_as_uint(a[half][i][j]), scale));
          }
        }
        wgmma::pin(a[half]);
        wgmma::begin();
#pragma unroll
        for (int i = 0; i < HALF; ++i)
          mma(acc, a[half][i], job.b_slice(half * HALF + i), step > 0 || half > 0 || i > 0);
        wgmma::commit();
        // The other half's registers are then free.
        wgmma::wait<1>();
        if (half == 0 && step > 0) previous.release();
      }
      job.store.advance();
      previous = job.pipeline.leave();
    }
    wgmma::wait<0>();
    wgmma::pin(acc);
    previous.release();
  }
};
