// True f32 from three TF32 products, in any layout and with no pass over global memory.
//
// x = high + low, both TF32. The consumers split A in registers; the assistants split B in shared
// memory, turning it K-major as they go. All three products are scaled by LOW_SCALE, which keeps the
// low parts of the smallest f32 values exact. Whatever overflows goes to the guard.
#pragma once
#include "main_loops/fragments.cuh"
#include "main_loops/guard.cuh"

constexpr f32 LOW_SCALE = 0x1p13f;

using SplitB = StagedOperand<TILE_N, true, 128, TILE_N, 1>;

inline f32 round_to_tf32(f32 x) { return __uint_as_float(__float_as_uint(x) + 0x1000 & ~0x1fff); }

struct MainLoop {
  Doubts doubts;

  // A block of 32 lines fills the same bytes in either layout, so one warp can turn it in place.
  static void split_block(u32 b, u32 line) {
    f32 values[TILE_K];
    constexpr int RUN = B_K_MAJOR ? 4 : 1;
#pragma unroll
    for (int k = 0; k < TILE_K; k += RUN) {
      const auto run = shared::at<Vector<f32, RUN>>(b + StagedB::offset(line, k));
#pragma unroll
      for (int i = 0; i < RUN; ++i) values[k + i] = run.at[i];
    }
    __syncwarp();
#pragma unroll
    for (int k = 0; k < TILE_K; k += 4) {
      Vector<f32, 4> high, low;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        high.at[i] = round_to_tf32(values[k + i]);
        low.at[i] = (values[k + i] - high.at[i]) * LOW_SCALE;
      }
      shared::at<Vector<f32, 4>>(b + SplitB::offset(line, k)) = high;
      shared::at<Vector<f32, 4>>(b + SplitB::BYTES + SplitB::offset(line, k)) = low;
    }
  }

  static void assist(Ring& ring, u32 assistant, u32 steps) {
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring.advance()) {
      ring.full().wait(ring.phase);
#pragma unroll 1
      for (u32 block = assistant; block < TILE_N / WARP; block += ASSISTANT_WARPS)
        split_block(ring.b() + SplitB::offset(block * WARP, 0), lane_index());
      shared::publish_to_async_units();
      __syncwarp();
      if (lane_index() == 0) ring.ready().arrive();
    }
  }

  void multiply(Accumulators& sums, Job job) const {
    Accumulators partial;
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; ++i) sums[i] = partial[i] = 0;
#pragma unroll 1
    for (u32 step = 0; step < job.steps; ++step) {
      job.ring.full().wait(job.ring.phase);
      Fragments fetched, high, scaled_high, low;
      fetch_fragments(fetched, job);
#pragma unroll
      for (int i = 0; i < 4 * SLICES; ++i) {
        const f32 value = fragment(fetched, i);
        high[i] = round_to_tf32(value);
        scaled_high[i] = high[i] * LOW_SCALE;
        low[i] = fmaf(value, LOW_SCALE, -scaled_high[i]);
      }
      wgmma::pin(high), wgmma::pin(scaled_high), wgmma::pin(low), wgmma::pin(partial);
      job.ring.ready().wait(job.ring.phase);
      const u32 b_high = job.ring.b(), b_low = b_high + SplitB::BYTES;
      // Tensor cores truncate as they add, so the small terms go first, while the sum is small too.
      wgmma::begin();
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        mma(partial, low + 4 * slice, SplitB::descriptor(b_high, 0, slice), true);
        mma(partial, high + 4 * slice, SplitB::descriptor(b_low, 0, slice), true);
      }
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
        mma(partial, scaled_high + 4 * slice, SplitB::descriptor(b_high, 0, slice), true);
      wgmma::commit();
      wgmma::wait<0>();
      wgmma::pin(partial);
      job.ring.leave().release();
#pragma unroll
      for (int i = 0; i < ACCUMULATORS; ++i) add_compensated(sums[i], partial[i]);
    }
    finish_guarded(doubts, job, [&](int i) {
      sums[i] = (sums[i] + partial[i]) * (1 / LOW_SCALE);
      return is_finite(sums[i]);
    });
  }
};
