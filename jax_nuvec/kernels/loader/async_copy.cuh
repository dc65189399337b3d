// Copies an operand from global memory into stages, by all the threads of a block.
#pragma once
#include "loader/staged_operand.cuh"
#include "scheduler/scheduler.cuh"

// Stored rows are made of whole, aligned pieces. Pieces of two bytes are too short for
// cp.async and pass through registers, between start() and finish().
template <class Staged, int PIECE_BYTES, bool ROUNDS_TO_TF32 = false>
class StageLoader {
  using Element = typename Staged::Element;
  static constexpr bool K_MAJOR = Staged::K_MAJOR, ASYNCHRONOUS = PIECE_BYTES >= 4;
  static constexpr int PIECE = PIECE_BYTES / sizeof(Element), PIECES_ACROSS = Staged::WIDTH / PIECE;
  static constexpr int THREADS_ACROSS = PIECES_ACROSS < THREADS ? PIECES_ACROSS : THREADS;
  static constexpr int THREADS_DOWN = THREADS / THREADS_ACROSS;
  static constexpr int TURNS_ACROSS = PIECES_ACROSS / THREADS_ACROSS;
  static constexpr int TURNS = ceil_div(Staged::STORED_ROWS, THREADS_DOWN) * TURNS_ACROSS;

 public:
  StageLoader(const Matrix<const Element>& matrix, const Batch& batch, const Span& rows, Index k)
      : matrix_(matrix),
        next_(matrix.address(batch, rows.first + row(), k + this->k())),
        rows_left_(int(rows.inside) - int(row())) {}

  // Issues the `part`-th of PARTS shares of a stage whose first `depth` values of K exist.
  template <int PARTS>
  void start(u32 stage, int depth, int part) {
    const i64 row_stride = K_MAJOR ? matrix_.row_stride : matrix_.column_stride;
    const int height_left = K_MAJOR ? rows_left_ : depth - int(k());
    const int width_left = K_MAJOR ? depth - int(k()) : rows_left_;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      if (turn * PARTS / TURNS != part || !has_stored_row()) continue;
      const Element* const from = next_ + height_of(turn) * row_stride + width_of(turn);
      const bool present = height_of(turn) < height_left && width_of(turn) < width_left;
      if constexpr (ASYNCHRONOUS) {
        async_copy::start<PIECE_BYTES>(stage + offset(turn), from, present);
      } else {
        fetched_[turn] = present ? *from : Element{};
      }
    }
  }

  void finish(u32 stage) {
    if constexpr (!ASYNCHRONOUS) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn)
        if (has_stored_row()) shared::at<Element>(stage + offset(turn)) = fetched_[turn];
    }
    next_ += K_MAJOR ? TILE_K : TILE_K * matrix_.column_stride;
  }

  // Once the thread's own pieces have landed.
  void settle(u32 stage) const {
    if constexpr (ROUNDS_TO_TF32) {
      if (!has_stored_row()) return;
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        auto piece = shared::at<Vector<f32, PIECE>>(stage + offset(turn));
#pragma unroll
        for (f32& value : piece.at) value = round_to_tf32(value);
        shared::at<Vector<f32, PIECE>>(stage + offset(turn)) = piece;
      }
    }
  }

 private:
  static u32 stored_row() { return threadIdx.x / THREADS_ACROSS; }
  static u32 along() { return threadIdx.x % THREADS_ACROSS * PIECE; }
  static u32 row() { return K_MAJOR ? stored_row() : along(); }
  static u32 k() { return K_MAJOR ? along() : stored_row(); }
  static bool has_stored_row() {
    return THREADS_DOWN <= Staged::STORED_ROWS || stored_row() < Staged::STORED_ROWS;
  }
  static constexpr int height_of(int turn) { return turn / TURNS_ACROSS * THREADS_DOWN; }
  static constexpr int width_of(int turn) { return turn % TURNS_ACROSS * THREADS_ACROSS * PIECE; }

  static u32 offset(int turn) {
    return K_MAJOR ? Staged::offset(row(), k(), height_of(turn), width_of(turn))
                   : Staged::offset(row(), k(), width_of(turn), height_of(turn));
  }

  const Matrix<const Element>& matrix_;
  const Element* next_;
  const int rows_left_;
  Element fetched_[ASYNCHRONOUS ? 1 : TURNS];
};
