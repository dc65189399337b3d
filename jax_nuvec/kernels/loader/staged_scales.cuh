// The scales of an FP8 step's block of K, which reach its stage with the operands. Loaded by the
// consumers, they would wait behind TMA's traffic for longer than a step takes.
#pragma once
#include "loader/pipeline.cuh"

// Those of ROWS rows of an operand, of which each SHARED neighbours have one.
template <int ROWS, int SHARED>
struct StagedScales {
  static constexpr int COUNT = ROWS / SHARED;

  // Of 16 rows, a lane's accumulators meet 2i, 2i + 1, 2i + 8 and 2i + 9 as columns, or i and i + 8
  // as rows. Either way they lie side by side.
  static u32 place(u32 index) {
    return SHARED > 1 ? index : index / 16 * 16 + index % 8 * 2 + index / 8 % 2;
  }

  // Called by a whole warp, which arrives at each stage's `full` barrier.
  template <int ROWS_PER_SCALE>
  static void load(const Matrix<const f32>& scales, const Batch& batch, const Span& rows,
                   const Range& steps, PipelineState& pipeline, u32 offset) {
#pragma unroll 1
    for (u32 step = 0; step < steps.count; ++step) {
      pipeline.empty().wait(pipeline.phase ^ 1);
#pragma unroll 1
      for (u32 index = lane_index(); index < COUNT; index += WARP) {
        const Index row = rows.first + rows.clamp(index * SHARED);
        async_copy::start<4>(pipeline.scales() + 4 * (offset + place(index)),
                             scales.address(batch, row / ROWS_PER_SCALE, steps.first + step), true);
      }
      pipeline.full().arrive_after_copies();
      pipeline.advance();
    }
  }
};
