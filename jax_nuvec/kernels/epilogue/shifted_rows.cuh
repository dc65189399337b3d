// Stores a warp tile to rows that may start anywhere, in whole sectors and aligned 16-byte pieces.
//
// Each row of a subtile is staged as far into a sector as it starts in global memory. Its overhang
// is carried over to the next subtile, so only a warp tile's two ends go element by element.
#pragma once
#include "mainloop/accumulators.cuh"
#include "scheduler/scheduler.cuh"

class ShiftedRows {
  static constexpr int PIECE = 16 / sizeof(Result), SECTOR = 2 * PIECE;
  static constexpr int PITCH = (SUBTILE_N + SECTOR) * sizeof(Result);

 public:
  // `subtile` is where the subtile starts in the result.
  ShiftedRows(u32 staging, const Matrix<Result>& result, const Tile& subtile)
      : staging_(staging),
        result_(result),
        subtile_(subtile),
        // A slab may start inside a piece. The outputs agree on that, but not on the sector.
        first_shift_(result.address(subtile.batch, subtile.row, 0) - result.data +
                     u64(result.data) / sizeof(Result) % PIECE) {}

  // `runs` are a lane's results in the order of its accumulators, RUN to a run.
  template <int RUN, class Runs>
  void stage(const Runs& runs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = accumulator_row(2 * half);
      const u32 first = address(row, shift(row) + accumulator_column(0));
#pragma unroll
      for (int column = 0; column < SUBTILE_N; column += 8)
#pragma unroll
        for (int i = 0; i < 2; i += RUN)
          shared::at<Bits<RUN * sizeof(Result)>>(first + (column + i) * sizeof(Result)) =
              runs.at[(column / 2 + 2 * half + i) / RUN];
    }
  }

  void send(const Shape& shape) const {
    const int column = subtile_.column % WARP_TILE_N;
    const int rows = Span(subtile_.row, shape.row_end(subtile_.batch)).inside;
    const int columns = min(int(Span(subtile_.column - column, shape.n).inside), WARP_TILE_N);
    Result* const corner = result_.origin(subtile_.batch) + subtile_.row * result_.row_stride +
                           (subtile_.column - column);
    // Gives each row this many lanes.
    const auto for_each_row = [&](int lanes, auto visit) {
      const int top = lane_index() / lanes;
      Result* to = corner + top * result_.row_stride;
#pragma unroll
      for (int down = 0; down < WARP_TILE_M; down += WARP / lanes) {
        visit(top + down, int(lane_index() % lanes), to);
        to += WARP / lanes * result_.row_stride;
      }
    };
    const auto send_element = [&](int row, int at, int end, Result* to) {
      const auto element = shared::at<Bits<sizeof(Result)>>(address(row, shift(row) + at - column));
      store_if<false>(row < rows & u32(at) < u32(end), to + at, element);
    };
    if (column >= columns) return;
    for_each_row(SUBTILE_N / PIECE, [&](int row, int lane, Result* to) {
      const int at = column + lane * PIECE - shift(row);
      store_if<EVICT_RESULT_FIRST>(row < rows & at >= 0 & at + PIECE <= columns, to + at,
                                   shared::at<Bits<16>>(address(row, lane * PIECE)));
    });
    if (column == 0)
      for_each_row(PIECE, [&](int row, int lane, Result* to) {
        send_element(row, lane, min(-shift(row) & (PIECE - 1), columns), to);
      });
    if (column + SUBTILE_N < columns) return carry_over();
    for_each_row(SECTOR, [&](int row, int lane, Result* to) {
      const int sent = min(column + SUBTILE_N, (columns + shift(row)) & -PIECE) - shift(row);
      send_element(row, min(sent + lane, columns), columns, to);
    });
  }

 private:
  int shift(int row) const { return (first_shift_ + row * u32(result_.row_stride)) % SECTOR; }
  u32 address(int row, int place) const { return staging_ + row * PITCH + place * sizeof(Result); }

  void carry_over() const {
    const u32 start = address(lane_index() / 2, lane_index() % 2 * PIECE);
    const auto overhang = shared::at<Bits<16>>(start + SUBTILE_N * sizeof(Result));
    __syncwarp();
    shared::at<Bits<16>>(start) = overhang;
  }

  const u32 staging_;
  const Matrix<Result>& result_;
  const Tile& subtile_;
  const u32 first_shift_;
};
