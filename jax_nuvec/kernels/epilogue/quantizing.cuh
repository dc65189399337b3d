// The epilogue's quantising sink: FP8 copies of results, straight or transposed, with a scale for
// each 128 of a copy's row. If the Format is f32, it writes only those blocks' largest magnitudes.
//
// Results are rounded first, so the bits are those that impls/quantize.cu makes of a stored one.
// The consumer warps transpose a square of them together, through their staging.
#pragma once
#include "loader/pipeline.cuh"
#include "ptx/fp8.cuh"

class QuantizingSink {
  static constexpr int BLOCK = 128, WORDS = BLOCK / 8, ROW_BYTES = BLOCK * sizeof(Result);
  static constexpr bool MEASURES = IS_SAME<Format, f32>;
  static_assert(TILE_M == BLOCK && TILE_N % BLOCK == 0 && !PING_PONG && sizeof(Result) == 2);

  // A lane's quarter of two rows, of a warp's 16.
  using Rows = u32[2][WORDS];

 public:
  // Words count along the warp tile, in the accumulators' order.
  void take(int array, int index, u32 word) { taken_[array][index % 2][index / 2 % WORDS] = word; }

  static constexpr bool ends_a_block(int column) { return column % BLOCK == 0; }

  // `own` is the warp's part of the square that it has taken. `idle_staging` waits for its staging.
  template <class Destinations, class Staging>
  void write(const Destinations& to, const Shape& shape, Tile own, Staging idle_staging) {
    own.column -= own.column % BLOCK;
    const Window window(shape, own);
    u32 thread = threadIdx.x;
    // Otherwise the addresses wait in registers through the main loop.
    asm volatile("" : "+r"(thread));
    lane_ = thread % WARP;
    const u32 warp = thread / WARP;
    const Index top = own.row - warp * WARP_TILE_M;
    // All are measured first. Otherwise the compiler puts off a later array's last steps, and holds
    // their operands meanwhile.
    Vector<u32, 2> largest[QUANTIZED];
#pragma unroll
    for (int array = 0; array < QUANTIZED; ++array) {
      if (!window.rows.has(WARP_TILE_M - 1) || !window.columns.has(BLOCK - 1))
        clear_outside(taken_[array], window);
      largest[array] = largest_of(taken_[array]);
    }
#pragma unroll
    for (int array = 0; array < QUANTIZED; ++array) {
      const bool is_straight = STRAIGHT_COPIES >> array & 1;
      const bool is_transposed = TRANSPOSED_COPIES >> array & 1;
      Rows& rows = taken_[array];
      u32 staging = 0;
      if (is_transposed || !MEASURES) stage(rows, staging = idle_staging(), warp);
      if (is_straight) {
        if constexpr (!MEASURES) fetch_straight(rows, staging, warp);
        store(rows, largest[array], to.values[2 * array], to.scales[2 * array], own.batch,
              window.rows, window.columns);
      }
      if (is_transposed) {
        sync_consumers();
        fetch_transposed(rows, staging - warp * WARP_BYTES, warp);
        sync_consumers();
        store(rows, largest_of(rows), to.values[2 * array + 1], to.scales[2 * array + 1], own.batch,
              Span(own.column + warp * WARP_TILE_M, shape.n), Span(top, shape.row_end(own.batch)));
      }
    }
  }

 private:
  // N is a multiple of 16.
  void clear_outside(Rows& rows, const Window& window) const {
#pragma unroll
    for (int i = 0; i < 2 * WORDS; ++i)
      if (!window.rows.has(lane_ / 4 + i % 2 * 8) || !window.columns.has(i / 4 * 16))
        rows[i % 2][i / 2] = 0;
  }

  // Of 16 bytes in a warp's staging. Each way of reading them touches every bank once.
  static u32 offset(u32 warp, u32 row, u32 piece) {
    return row * ROW_BYTES + (piece ^ row % 8 ^ warp % 4 * 2) * 16;
  }

  void stage(const Rows& rows, u32 staging, u32 warp) const {
#pragma unroll
    for (int i = 0; i < WORDS; i += 2) {
      const u32 words[] = {rows[0][i], rows[1][i], rows[0][i + 1], rows[1][i + 1]};
      shared::store_matrices<false>(staging + offset(warp, lane_ % 16, i + lane_ / 16), words);
    }
    __syncwarp();
  }

  // These two give a lane runs of 16 values: its quarter of each half of the row.
  void fetch_straight(Rows& rows, u32 staging, u32 warp) const {
#pragma unroll
    for (int i = 0; i < 2 * WORDS; i += 4) {
      const u32 row = lane_ / 4 + i / WORDS * 8;
      const u32 piece = i % WORDS / 8 * 8 + lane_ % 4 * 2 + i / 4 % 2;
      const auto words = shared::at<Bits<16>>(staging + offset(warp, row, piece));
#pragma unroll
      for (int j = 0; j < 4; ++j) rows[i / WORDS][i % WORDS + j] = words.at[j];
    }
  }

  void fetch_transposed(Rows& rows, u32 first_staging, u32 warp) const {
#pragma unroll
    for (int i = 0; i < 2 * WORDS; i += 4) {
      const u32 source = i % WORDS / 8 * 4 + lane_ % 8 / 2;
      const u32 row = 2 * (i % 8 + lane_ / 8) + lane_ % 2;
      f32 words[4];
      shared::load_matrices<true>(
          first_staging + source * WARP_BYTES + offset(source, row, 2 * warp + i / WORDS), words);
#pragma unroll
      for (int j = 0; j < 4; ++j) rows[i / WORDS][i % WORDS + j] = __float_as_uint(words[j]);
    }
  }

  static u32 largest_of(const u32 (&row)[WORDS]) {
    u32 larger = row[0];
#pragma unroll
    for (int i = 1; i < WORDS; ++i) larger = larger_magnitudes<Result>(larger, row[i]);
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2)
      larger = larger_magnitudes<Result>(larger, __shfl_xor_sync(ALL_LANES, larger, distance));
    return max(magnitude<Result>(larger, 0), magnitude<Result>(larger, 1));
  }

  static Vector<u32, 2> largest_of(const Rows& rows) {
    return {largest_of(rows[0]), largest_of(rows[1])};
  }

  // `down` and `along` are the copy's own rows and K.
  void store(const Rows& rows, Vector<u32, 2> of_rows, const Matrix<char>& values,
             const Matrix<f32>& scales, const Batch& batch, const Span& down,
             const Span& along) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 row = lane_ / 4 + half * 8, largest = of_rows.at[half];
      const f32 scale = MEASURES ? __uint_as_float(largest) : fitted_scale<Format>(largest);
      store_if<false>(down.has(row) && along.has(0) && lane_ % 4 == 0,
                      scales.address(batch, down.first + row, along.first / BLOCK),
                      Bits<4>{__float_as_uint(scale)});
      if constexpr (MEASURES) continue;
      const f32 factor = 1 / scale;
      char* const to = values.address(batch, down.first + row, 0) + along.first;
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        Bits<16> bytes;
#pragma unroll
        for (int word = 0; word < 4; ++word)
          bytes.at[word] = four_to_fp8<Format>([&](int i) {
            return unpack<Result>(Bits<4>{rows[half][8 * run + 2 * word + i / 2]}, i % 2) * factor;
          });
        const u32 first = run * BLOCK / 2 + lane_ % 4 * 16;
        store_if<false>(down.has(row) && along.has(first), to + first, bytes);
      }
    }
  }

  Rows taken_[QUANTIZED];
  u32 lane_;
};
