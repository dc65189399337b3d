// Copies a 16-bit operand whose rows may start anywhere into stages, in aligned pieces of 16 bytes.
//
// A row lands as far into its first piece as it starts in global memory, and ends in a spare piece.
// The warp that copied it then moves it into place, before the block's barrier.
#pragma once
#include "loader/staged_operand.cuh"
#include "scheduler/scheduler.cuh"

// The stored rows' spare pieces lie SPARES bytes after the start of the operand's part of a stage.
template <class Staged, int SPARES>
class RealigningLoader {
  using Element = typename Staged::Element;
  static constexpr bool K_MAJOR = Staged::K_MAJOR;
  static constexpr int PIECE = 8, ACROSS = Staged::WIDTH / PIECE, DOWN = THREADS / ACROSS;
  static constexpr int TURNS = Staged::STORED_ROWS / DOWN;
  // A warp has whole rows, and all of a thread's start equally far into a piece.
  static_assert(WARP % ACROSS == 0 && DOWN % PIECE == 0 && Staged::STORED_ROWS % DOWN == 0);

 public:
  RealigningLoader(const Matrix<const Element>& matrix, const Batch& batch, const Span& rows,
                   Index k)
      : stride_(K_MAJOR ? matrix.row_stride : matrix.column_stride), rows_(rows.inside) {
    const Element* const row = matrix.address(batch, rows.first, k) + stored_row() * stride_;
    shift_ = u64(row) / sizeof(Element) % PIECE;
    next_ = row - shift_ + along();
    following_ = is_last() ? spare(0) : offset(along() + PIECE, 0);
  }

  // Issues the `part`-th of PARTS shares of a stage whose first `depth` values of K exist.
  template <int PARTS>
  void start(u32 stage, int depth, int part) {
    const int height = (K_MAJOR ? rows_ : depth) - int(stored_row());
    const int width = K_MAJOR ? depth : min(rows_, Staged::WIDTH);
    // Nothing is read past a row's end, which may be its buffer's.
    const int left = width > 0 ? width + int(shift_) - int(along()) : 0;
    const auto bytes = [](int elements) { return min(max(elements, 0), PIECE) * sizeof(Element); };
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (turn * PARTS / TURNS != part) continue;
      const Element* const from = next_ + turn * DOWN * stride_;
      const bool exists = turn * DOWN < height;
      async_copy::start_prefix(stage + offset(along(), turn), from, exists ? bytes(left) : 0);
      if (is_last())
        async_copy::start_prefix(stage + spare(turn), from + PIECE,
                                 exists ? bytes(left - PIECE) : 0);
    }
  }

  void finish(u32) { next_ += K_MAJOR ? TILE_K : TILE_K * stride_; }

  // Once this thread's copies to the stage have landed.
  void settle(u32 stage) const {
    constexpr int AT_ONCE = TURNS < 2 ? TURNS : 2;
    const u32 down = DOWN * (is_last() ? 16 : Staged::ROW_BYTES);
    __syncwarp();
#pragma unroll
    for (int first = 0; first < TURNS; first += AT_ONCE) {
      Bits<16> pieces[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int turn = first + i;
        pieces[i] = shifted(shared::at<Bits<16>>(stage + offset(along(), turn)),
                            shared::at<Bits<16>>(stage + following_ + turn * down));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        shared::at<Bits<16>>(stage + offset(along(), first + i)) = pieces[i];
    }
  }

 private:
  static u32 stored_row() { return threadIdx.x / ACROSS; }
  static u32 along() { return threadIdx.x % ACROSS * PIECE; }
  static bool is_last() { return threadIdx.x % ACROSS == ACROSS - 1; }
  static u32 spare(int turn) { return SPARES + (stored_row() + turn * DOWN) * 16; }

  // The swizzle repeats every eight rows.
  static u32 offset(u32 along, int turn) {
    const u32 first =
        K_MAJOR ? Staged::offset(stored_row(), along) : Staged::offset(along, stored_row());
    return first + turn * DOWN * Staged::ROW_BYTES;
  }

  // By selections, since an index into registers must be a constant.
  Bits<16> shifted(const Bits<16> low, const Bits<16> high) const {
    u32 words[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = low.at[i], words[4 + i] = high.at[i];
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = shift_ & 4 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = shift_ & 2 ? words[i + 1] : words[i];
    Bits<16> piece;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      piece.at[i] = __byte_perm(words[i], words[i + 1], shift_ & 1 ? 0x5432 : 0x3210);
    return piece;
  }

  const i64 stride_;
  const int rows_;
  u32 shift_;
  u32 following_;  // where the piece after this thread's first is staged
  const Element* next_;
};
