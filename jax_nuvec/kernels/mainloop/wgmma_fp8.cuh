// FP8 operands with f32 scales. FP8 tensor cores keep about 14 bits of a sum, so each step's sum is
// promoted to f32, which is also where a block's scales apply. Scales that span K wait for the end.
//
// A step takes a wide or gated tile in pieces of WGMMA_N columns. While one warpgroup promotes, the
// other keeps the tensor cores busy. Narrower pieces that overlap within a warpgroup are slower.
#pragma once
#include "loader/staged_scales.cuh"
#include "mainloop/wgmma_job.cuh"

static_assert(TILE_K == 128, "a step is one block of K");

constexpr int PIECES = WEIGHTS * TILE_N / WGMMA_N, PER_PIECE = WGMMA_N / 2;

// Two factors of a scale, each of about its square root's size.
struct Roots {
  f32 power, rest;

  explicit Roots(f32 scale) {
    const u32 exponent = (__float_as_uint(scale) >> 24 & 0x7f) + 63;
    power = __uint_as_float(exponent << 23), rest = scale * __uint_as_float(254 - exponent << 23);
  }
};

// No product of two moderate scales leaves f32's range.
inline bool is_moderate(f32 scale) { return fabsf(scale) >= 0x1p-63f && fabsf(scale) <= 0x1p63f; }

template <bool ARE_MODERATE>
f32 add_scaled(f32 total, f32 sum, f32 row, f32 column) {
  if constexpr (ARE_MODERATE) return fmaf(sum, row * column, total);
  const Roots of_row(row), of_column(column);
  return fmaf(sum * (of_row.power * of_column.power), of_row.rest * of_column.rest, total);
}

// A warp's view of the staged scales, which are those that change along K. The rest count as 1.
struct BlockScales {
  using OfA = StagedScales<TILE_M, 1>;
  using OfB = StagedScales<TILE_N, B_SCALE_IS_UNIFORM ? WGMMA_N : 1>;
  static constexpr int B_OFFSET = A_SCALES_BY_K ? OfA::COUNT : 0;
  static_assert(4 * (B_OFFSET + B_SCALES_BY_K * WEIGHTS * OfB::COUNT) <= SCALE_BYTES);

  // Too many for registers, so they are read as they are needed.
  static constexpr bool BY_COLUMNS = B_SCALES_BY_K && !B_SCALE_IS_UNIFORM;

  Vector<f32, 2> rows = {1, 1};
  f32 pieces[PIECES];
  u32 columns;
  bool are_moderate = true;

  void fetch(u32 staged, u32 warp) {
    columns = staged + 4 * B_OFFSET;
    if constexpr (A_SCALES_BY_K)
      rows = shared::at<Vector<f32, 2>>(staged + 4 * (warp * WARP_TILE_M + lane_index() / 4 * 2));
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      pieces[i] = B_SCALES_BY_K && !BY_COLUMNS ? shared::at<f32>(columns + 4 * i) : 1;
    if constexpr (A_SCALES_BY_K && B_SCALES_BY_K) {
      constexpr u32 COUNT = WEIGHTS * OfB::COUNT;
      bool all = is_moderate(rows.at[0]) & is_moderate(rows.at[1]);
#pragma unroll
      for (u32 first = 0; first < COUNT; first += WARP)
        all &= is_moderate(shared::at<f32>(columns + 4 * min(first + lane_index(), COUNT - 1)));
      are_moderate = __all_sync(ALL_LANES, all);
    }
    // No lane releases the stage before all have read it.
    if constexpr (SCALE_BYTES > 0) __syncwarp();
  }

  template <bool ARE_MODERATE>
  void promote(f32* totals, const f32 (&sums)[PER_PIECE], int piece) const {
    Vector<f32, 4> own;
#pragma unroll
    for (int i = 0; i < PER_PIECE; ++i) {
      if (BY_COLUMNS && i % 8 == 0)
        own = shared::at<Vector<f32, 4>>(columns +
                                         4 * (piece * WGMMA_N + 2 * i + lane_index() % 4 * 4));
      const f32 row = rows.at[i / 2 % 2];
      const f32 column = BY_COLUMNS ? own.at[i % 2 * 2 + i / 4 % 2] : pieces[piece];
      // The first form reads fewer registers, whose ports the tensor cores need too.
      totals[i] = BY_COLUMNS && ARE_MODERATE && A_SCALES_BY_K
                      ? fmaf(sums[i] * row, column, totals[i])
                      : add_scaled<ARE_MODERATE>(totals[i], sums[i], row, column);
    }
  }
};

// The others. The lanes share a piece's column scales between them, and pass them around.
struct SpanningScales {
  static constexpr int HELD = B_SCALE_IS_UNIFORM ? 1 : ceil_div(WGMMA_N, WARP);
  f32 rows[2], columns[PIECES][HELD];

  SpanningScales(const Matrix<const f32>& of_a, const Matrix<const f32>* of_b,
                 const Window& window) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Index row = window.rows.first + window.rows.clamp(accumulator_row(2 * i));
      rows[i] = A_SCALES_BY_K ? 1 : *of_a.address(window.batch, row / A_ROWS_PER_SCALE, 0);
    }
#pragma unroll
    for (int i = 0; i < PIECES * HELD; ++i) {
      const int first = i / HELD * WGMMA_N;
      const u32 offset = first % TILE_N + (B_SCALE_IS_UNIFORM ? 0 : i % HELD * WARP + lane_index());
      const Index column = window.columns.first + window.columns.clamp(offset);
      columns[i / HELD][i % HELD] =
          B_SCALES_BY_K ? 1
                        : *of_b[first / TILE_N].address(window.batch, column / B_ROWS_PER_SCALE, 0);
    }
  }

  bool are_moderate() const {
    if constexpr (A_SCALES_BY_K || B_SCALES_BY_K) return true;
    bool all = is_moderate(rows[0]) & is_moderate(rows[1]);
#pragma unroll
    for (int i = 0; i < PIECES * HELD; ++i) all &= is_moderate(columns[i / HELD][i % HELD]);
    return __all_sync(ALL_LANES, all);
  }

  template <bool ARE_MODERATE>
  void apply(Accumulators& acc) const {
    f32 pair[2];
#pragma unroll
    for (int index = 0; index < PIECES * PER_PIECE; ++index) {
      const int i = index % PER_PIECE;
      if (i % 4 < 2) {
        const f32 held = columns[index / PER_PIECE][B_SCALE_IS_UNIFORM ? 0 : i / 4 * 8 / WARP];
        pair[i % 2] = B_SCALE_IS_UNIFORM || B_SCALES_BY_K
                          ? held
                          : __shfl_sync(ALL_LANES, held, accumulator_column(i) % WARP);
      }
      acc[index] = add_scaled<ARE_MODERATE>(-0.0f, acc[index], rows[i / 2 % 2], pair[i % 2]);
    }
  }
};

struct MainLoop {
  MEMBERS_OF(MainLoop);

  // One assistant for each operand's scales.
  void assist(PipelineState& pipeline, u32 assistant, const Window& window,
              const Range& steps) const {
    if (A_SCALES_BY_K && assistant == 0)
      BlockScales::OfA::load<A_ROWS_PER_SCALE>(a_scales, window.batch, window.rows, steps, pipeline,
                                               0);
#pragma unroll
    for (int i = 0; i < WEIGHTS; ++i)
      if (B_SCALES_BY_K && assistant == 1 + i)
        BlockScales::OfB::load<B_ROWS_PER_SCALE>(
            b_scales[i], window.batch, window.columns, steps, pipeline,
            BlockScales::B_OFFSET + i * BlockScales::OfB::COUNT);
  }

  void multiply(Accumulators (&tiles)[1], Job job) const {
    Accumulators& acc = tiles[0];
#pragma unroll
    for (f32& sum : acc) sum = 0;
    const SpanningScales spanning(a_scales, b_scales, {job.shape, job.warp_tile});
#pragma unroll 1
    for (u32 step = 0; step < job.steps; ++step) {
      job.pipeline.full().wait(job.pipeline.phase);
      BlockScales scales;
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        f32 sums[PER_PIECE];
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice)
          mma(sums, job.a_slice(slice), job.b_slice(slice, piece * WGMMA_N), slice > 0);
        wgmma::commit();
        // Before the wgmmas, this would leave the tensor cores idle.
        if (piece == 0) scales.fetch(job.pipeline.scales(), job.warp), job.store.advance();
        wgmma::wait<0>();
        wgmma::pin(sums);
        if (piece == PIECES - 1 && !BlockScales::BY_COLUMNS) job.pipeline.leave().release();
        if (scales.are_moderate) {
          scales.promote<true>(acc + piece * PER_PIECE, sums, piece);
        } else {
          scales.promote<false>(acc + piece * PER_PIECE, sums, piece);
        }
      }
      if constexpr (BlockScales::BY_COLUMNS) __syncwarp(), job.pipeline.leave().release();
    }
    if (spanning.are_moderate()) {
      spanning.apply<true>(acc);
    } else {
      spanning.apply<false>(acc);
    }
  }
};
