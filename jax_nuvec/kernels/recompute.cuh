// The guard of 3xTF32, which doubts only sums that are not finite: the warp that holds one
// recomputes it by plain multiply-adds. Every other sum keeps its bits.
#pragma once
#include "accumulators.cuh"
#include "blocked_sum.cuh"
#include "scheduler.cuh"

class Recomputer {
  static constexpr int PATCH_COLUMNS = 64, PATCH_SUMS = SLAB_ROWS * PATCH_COLUMNS / WARP;
  static constexpr int DOWN = SLAB_ROWS / 8, ACROSS = PATCH_COLUMNS / 8, RUNS = 2;

 public:
  Recomputer(const Matrix<const f32>& a, const Matrix<const f32>& b, const Shape& shape,
             const Tile& slab)
      : a_(a), b_(b), shape_(shape), slab_(slab) {}

  void mend(Accumulators& sums) const {
    bool is_doubted = false;
#pragma unroll
    for (const f32 sum : sums) is_doubted |= !is_finite(sum);
    if (!__any_sync(ALL_LANES, is_doubted)) return;
#pragma unroll 1
    for (int patch = 0; patch < SLAB_COLUMNS / PATCH_COLUMNS; ++patch) {
      BlockedSum fresh[PATCH_SUMS];
      sum_patch(fresh, patch * PATCH_COLUMNS);
#pragma unroll
      for (int i = 0; i < ACCUMULATORS; ++i)
        if (i / PATCH_SUMS == patch && !is_finite(sums[i])) sums[i] = fresh[i % PATCH_SUMS].value();
    }
  }

 private:
  // A load by the warp takes four values of K from each of eight lines.
  template <int GROUPS>
  static void load(f32 (&values)[GROUPS], const Matrix<const f32>& matrix, const Batch& batch,
                   const Span& lines, u32 first_line, Index k, Index end) {
    k += lane_index() % 4;
    const f32* const corner = matrix.address(batch, lines.first, k);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const u32 line = lines.clamp(first_line + group * 8 + lane_index() / 4);
      values[group] = k < end ? corner[line * matrix.row_stride] : 0;
    }
  }

  void sum_patch(BlockedSum (&sums)[PATCH_SUMS], u32 left) const {
    const Window window(shape_, slab_);
    const Range range = shape_.k_range(slab_.batch);
    const Index end = range.first + range.count;
#pragma unroll 1
    for (Index done = 0; done < range.count; done += 4 * RUNS) {
      f32 x[RUNS][DOWN], y[RUNS][ACROSS];
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const Index k = range.first + done + 4 * run;
        load(x[run], a_, window.batch, window.rows, 0, k, end);
        load(y[run], b_, window.batch, window.columns, left, k, end);
      }
#pragma unroll 1
      for (int k = 0; k < 4; ++k)
#pragma unroll
        for (int run = 0; run < RUNS; ++run) add_products(sums, x[run], y[run], k);
      if ((done + 4 * RUNS) % SUM_BLOCK == 0 && end_block(sums)) break;
    }
  }

  static void add_products(BlockedSum (&sums)[PATCH_SUMS], const f32 (&x)[DOWN],
                           const f32 (&y)[ACROSS], int k) {
    f32 of_rows[DOWN];
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
      of_rows[i] = __shfl_sync(ALL_LANES, x[i], accumulator_row(0) * 4 + k);
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; ++j) {
      const f32 of_column = __shfl_sync(ALL_LANES, y[j / 2], accumulator_column(j % 2) * 4 + k);
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
        sums[j / 2 * 4 + i * 2 + j % 2].add_product(of_rows[i], of_column);
    }
  }

  // True once every sum is NaN for good, as in a training run that has diverged.
  static bool end_block(BlockedSum (&sums)[PATCH_SUMS]) {
    bool are_nan = true;
#pragma unroll
    for (BlockedSum& sum : sums) sum.end_block(), are_nan &= sum.total != sum.total;
    return __all_sync(ALL_LANES, are_nan);
  }

  const Matrix<const f32>&a_, &b_;
  const Shape& shape_;
  const Tile& slab_;
};
