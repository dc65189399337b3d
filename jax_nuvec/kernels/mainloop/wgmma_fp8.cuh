// FP8 operands with f32 scales. FP8 tensor cores keep about 14 bits of a sum, so each step's sum is
// promoted to f32, which is also where a block's scales apply. Scales that span K wait for the end.
//
// A wide or gated tile takes two wgmmas a step, which share the partial sums' registers. While one
// warpgroup promotes, the other keeps the tensor cores busy.
#pragma once
#include "mainloop/wgmma_job.cuh"

static_assert(TILE_K == 128, "a step is one block of K");

// Two factors of a scale, each of about its square root's size.
struct Roots {
  f32 power, rest;

  explicit Roots(f32 scale) {
    const u32 exponent = (__float_as_uint(scale) >> 24 & 0x7f) + 63;
    power = __uint_as_float(exponent << 23), rest = scale * __uint_as_float(254 - exponent << 23);
  }
};

struct MainLoop : Unassisted {
  MEMBERS_OF(MainLoop);

  static constexpr int HALVES = WEIGHTS * TILE_N / WGMMA_N, PER_HALF = WGMMA_N / 2;
  // The lanes share a half's column scales between them, and pass them around.
  static constexpr int HELD = B_SCALE_IS_UNIFORM ? 1 : ceil_div(WGMMA_N, WARP);

  // Where a lane's scales are for one block of K. The offsets keep a step's address arithmetic
  // short.
  struct Cursor {
    const f32 *a, *b[WEIGHTS];
    u32 rows[2], columns[HALVES * HELD];

    Cursor(const MainLoop& loop, const Window& window, Index block) {
      const Index top = window.rows.first / A_ROWS_PER_SCALE;
      const Index left = window.columns.first / B_ROWS_PER_SCALE;
      a = loop.a_scales.address(window.batch, top, block);
#pragma unroll
      for (int i = 0; i < WEIGHTS; ++i) b[i] = loop.b_scales[i].address(window.batch, left, block);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Index row = window.rows.first + window.rows.clamp(accumulator_row(2 * i));
        rows[i] = (row / A_ROWS_PER_SCALE - top) * loop.a_scales.row_stride;
      }
#pragma unroll
      for (int i = 0; i < HALVES * HELD; ++i) {
        const int half = i / HELD, weight = half % WEIGHTS;
        const u32 offset =
            (half - weight) * WGMMA_N + (B_SCALE_IS_UNIFORM ? 0 : i % HELD * WARP + lane_index());
        const Index column = window.columns.first + window.columns.clamp(offset);
        columns[i] = (column / B_ROWS_PER_SCALE - left) * loop.b_scales[weight].row_stride;
      }
    }

    void advance(const MainLoop& loop) {
      a += loop.a_scales.column_stride;
#pragma unroll
      for (int i = 0; i < WEIGHTS; ++i) b[i] += loop.b_scales[i].column_stride;
    }
  };

  // With BY_K, those that change along K, and otherwise the others. The rest count as 1.
  template <bool BY_K>
  struct Scales {
    static constexpr bool OF_A = A_SCALES_BY_K == BY_K, OF_B = B_SCALES_BY_K == BY_K;
    f32 rows[2], columns[HALVES][HELD];

    explicit Scales(const Cursor& at) {
#pragma unroll
      for (int i = 0; i < 2; ++i) rows[i] = OF_A ? at.a[at.rows[i]] : 1;
#pragma unroll
      for (int i = 0; i < HALVES * HELD; ++i)
        columns[i / HELD][i % HELD] = OF_B ? at.b[i / HELD % WEIGHTS][at.columns[i]] : 1;
    }

    // Whether no product of two of the warp's can leave f32's range.
    bool are_moderate() const {
      if constexpr (!OF_A || !OF_B) return true;
      const auto is_moderate = [](f32 x) { return fabsf(x) >= 0x1p-63f && fabsf(x) <= 0x1p63f; };
      bool all = is_moderate(rows[0]) && is_moderate(rows[1]);
#pragma unroll
      for (int i = 0; i < HALVES * HELD; ++i) all &= is_moderate(columns[i / HELD][i % HELD]);
      return __all_sync(ALL_LANES, all);
    }

    // Calls visit(index, sum, factor) for a half's sums, where sum * factor is the scaled one.
    template <bool ARE_MODERATE, class Visit>
    void for_each(int half, const f32* sums, Visit visit) const {
      f32 pair[2];
#pragma unroll
      for (int i = 0; i < PER_HALF; ++i) {
        if (i % 4 < 2) {
          const f32 held = columns[half][B_SCALE_IS_UNIFORM ? 0 : i / 4 * 8 / WARP];
          pair[i % 2] = B_SCALE_IS_UNIFORM || !OF_B
                            ? held
                            : __shfl_sync(ALL_LANES, held, accumulator_column(i) % WARP);
        }
        const f32 row = rows[i / 2 % 2], column = pair[i % 2];
        if constexpr (ARE_MODERATE) {
          visit(i, sums[i], row * column);
        } else {
          const Roots of_row(row), of_column(column);
          visit(i, sums[i] * (of_row.power * of_column.power), of_row.rest * of_column.rest);
        }
      }
    }
  };

  void multiply(Accumulators (&tiles)[1], Job job) const {
    Accumulators& acc = tiles[0];
#pragma unroll
    for (f32& sum : acc) sum = 0;
    const Window window(job.shape, job.warp_tile);
    Cursor cursor(*this, window, job.shape.k_range(window.batch).first / TILE_K);
    const Scales<false> spanning(cursor);
    Scales<true> next(cursor);
#pragma unroll 1
    for (u32 step = 0; step < job.steps; ++step) {
      const Scales<true> scales = next;
      bool are_moderate;
      job.pipeline.full().wait(job.pipeline.phase);
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        f32 partial[PER_HALF];
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice)
          mma(partial, job.a_slice(slice), job.b_slice(slice, half * WGMMA_N), slice > 0);
        wgmma::commit();
        // Before the wgmmas, this would leave the tensor cores idle.
        if (half == 0) {
          cursor.advance(*this);
          if (step + 1 < job.steps) next = Scales<true>(cursor);
          are_moderate = scales.are_moderate();
          job.store.advance();
        }
        wgmma::wait<0>();
        wgmma::pin(partial);
        if (half == HALVES - 1) job.pipeline.leave().release();
        f32* const own = acc + half * PER_HALF;
        const auto add = [&](int i, f32 sum, f32 factor) { own[i] = fmaf(sum, factor, own[i]); };
        if (are_moderate) {
          scales.template for_each<true>(half, partial, add);
        } else {
          scales.template for_each<false>(half, partial, add);
        }
      }
    }
    constexpr bool HAS_TWO = !A_SCALES_BY_K && !B_SCALES_BY_K;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      f32* const own = acc + half * PER_HALF;
      spanning.template for_each<!HAS_TWO>(
          half, own, [&](int i, f32 sum, f32 factor) { own[i] = sum * factor; });
    }
  }
};
