// Stages all of K for some rows of a 16-bit operand, in K-major panels with zeros past K's end.
#pragma once
#include "ptx/ptx.cuh"
#include "scheduler/matrix.cuh"

constexpr int PIECE = 8, PANEL = 4 * PIECE, PANELS = TILE_K / PANEL;

// A K-major operand's rows are whole, aligned runs of RUN elements. Runs of two or more go by
// cp.async, and anything else passes through registers, between the constructor and finish().
template <int ROWS, bool K_MAJOR, int RUN>
class WholeK {
  static constexpr bool ASYNCHRONOUS = K_MAJOR && RUN > 1;
  static constexpr int ACROSS = PANEL / RUN, DOWN = THREADS / ACROSS;
  static constexpr int SLOTS = K_MAJOR ? ROWS * ACROSS : ROWS * TILE_K / PIECE;
  static constexpr int TURNS = ceil_div(SLOTS, THREADS);
  static constexpr int AT_A_TURN = K_MAJOR ? PANELS : PIECE;

 public:
  static constexpr int BYTES = ROWS * TILE_K * 2;

  // Two neighbouring rows fill the banks.
  static u32 offset(u32 row, u32 k) { return ((k / PANEL * ROWS + row) * PANEL + k % PANEL) * 2; }

  // From row `first`, which may be negative. Those outside the `count` are zeros or repeat the
  // last.
  template <class T>
  WholeK(const Matrix<T>& operand, const Batch& batch, Index first, Index count, u32 depth,
         u32 stage)
      : stage_(stage) {
    const auto origin = reinterpret_cast<const u16*>(operand.origin(batch));
    // Only the last panel can reach past K.
    const auto exists = [&](bool is_early, u32 k) { return is_early || k < depth; };
#pragma unroll(ASYNCHRONOUS ? 1 : TURNS)
    for (int turn = 0; turn < TURNS; ++turn) {
      const u32 k = own_k(turn);
      const Index row = min(first + own_row(turn), count - 1);
      // A branch around other loads would wait for the earlier ones.
      if (ASYNCHRONOUS && !has_turn(turn)) continue;
      const u16* const from =
          origin + (K_MAJOR ? row * operand.row_stride + k : row + k * operand.column_stride);
#pragma unroll
      for (int i = 0; i < AT_A_TURN; ++i) {
        if constexpr (ASYNCHRONOUS) {
          async_copy::start<2 * RUN>(
              stage + offset(own_row(turn), k) + offset(0, i * PANEL), from + i * PANEL,
              exists(i < PANELS - 1, k + i * PANEL) & row == first + own_row(turn));
        } else if constexpr (K_MAJOR) {
          fetched_[turn][i] = exists(i < PANELS - 1, k + i * PANEL) ? from[i * PANEL] : 0;
        } else {
          const bool is_early = (turn + 1) * THREADS <= ROWS * (TILE_K - PANEL) / PIECE;
          fetched_[turn][i] = exists(is_early, k + i) ? from[i * operand.column_stride] : 0;
        }
      }
    }
  }

  void finish() const {
    if constexpr (!ASYNCHRONOUS) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        if (!has_turn(turn)) continue;
        const u32 to = stage_ + offset(own_row(turn), own_k(turn));
        const auto& own = fetched_[turn];
        if constexpr (K_MAJOR) {
#pragma unroll
          for (int i = 0; i < PANELS; ++i) shared::at<u16>(to + offset(0, i * PANEL)) = own[i];
        } else {
          Bits<16> piece;
#pragma unroll
          for (int i = 0; i < 4; ++i) piece.at[i] = __byte_perm(own[2 * i], own[2 * i + 1], 0x5410);
          shared::at<Bits<16>>(to) = piece;
        }
      }
    }
  }

 private:
  // Neighbouring lanes read neighbouring elements.
  static u32 own_row(int turn) {
    return K_MAJOR ? threadIdx.x / ACROSS + turn * DOWN : (turn * THREADS + threadIdx.x) % ROWS;
  }
  static u32 own_k(int turn) {
    return K_MAJOR ? threadIdx.x % ACROSS * RUN : (turn * THREADS + threadIdx.x) / ROWS * PIECE;
  }
  static bool has_turn(int turn) {
    return (turn + 1) * THREADS <= SLOTS || turn * THREADS + threadIdx.x < SLOTS;
  }

  const u32 stage_;
  u32 fetched_[ASYNCHRONOUS ? 1 : TURNS][AT_A_TURN];
};
