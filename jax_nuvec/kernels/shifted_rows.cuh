// Stores staged chunks to rows that may start anywhere, in aligned pieces of 16 bytes.
//
// Eight lanes write one cache line of a row, which takes the end of one chunk and the start of the
// next. Only the two ends of a slab's row go element by element.
#pragma once
#include "accumulators.cuh"
#include "scheduler.cuh"

struct ShiftedRows {
  static constexpr int PIECE = 16 / sizeof(Result), LANES_ACROSS = 8, LINE = LANES_ACROSS * PIECE;

  // The buffers of the chunk that starts at `column` of the slab, and of the one before it.
  u32 buffer, previous;
  int column;
  // How much of the slab is inside the result.
  int rows, columns;

  // `corner` is the slab's.
  void store(Result* corner, i64 stride) const {
    if (column >= columns) return;
    const int lane = lane_index() % LANES_ACROSS, top = lane_index() / LANES_ACROSS;
    const auto for_each_row = [&](auto visit) {
#pragma unroll
      for (int down = 0; down < SLAB_ROWS; down += WARP / LANES_ACROSS) {
        Result* const to = corner + (top + down) * stride;
        if (top + down < rows) visit(top + down, to, int(u64(to) / sizeof(Result) % LINE));
      }
    };
    const bool is_last = column + LINE >= columns;
#pragma unroll 1
    for (int line = column; line <= column + is_last * LINE; line += LINE)
      for_each_row([&](int row, Result* to, int shift) {
        const int at = line + lane * PIECE - shift;
        if (at >= 0 && at + PIECE <= columns)
          *reinterpret_cast<Bits<16>*>(to + at) = piece_at(row, at);
      });
    if (column == 0)
      for_each_row([&](int row, Result* to, int shift) {
        if (lane < min(-shift & (PIECE - 1), columns)) to[lane] = element_at(row, lane);
      });
    if (is_last)
      for_each_row([&](int row, Result* to, int shift) {
        const int at = columns - 1 - lane;
        if (lane < min((shift + columns) & (PIECE - 1), columns)) to[at] = element_at(row, at);
      });
  }

 private:
  u32 address(int row, int at) const {
    const u32 offset = (row * LINE + (at & (LINE - 1))) * sizeof(Result);
    return (at < column ? previous : buffer) + shared::swizzle<128>(offset);
  }

  Result element_at(int row, int at) const { return shared::at<Result>(address(row, at)); }

  // The two staged pieces that hold it are shifted by halves, quarters and eighths.
  Bits<16> piece_at(int row, int at) const {
    const Bits<16> low = shared::at<Bits<16>>(address(row, at & -PIECE));
    const Bits<16> high = shared::at<Bits<16>>(address(row, (at + PIECE - 1) & -PIECE));
    const u32 bytes = at * sizeof(Result);
    u32 words[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = low.at[i], words[4 + i] = high.at[i];
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5 && RESULT_RUN * sizeof(Result) < 8; ++i)
      words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < 4 && RESULT_RUN * sizeof(Result) < 4; ++i)
      words[i] = __funnelshift_r(words[i], words[i + 1], bytes * 8);
    return {words[0], words[1], words[2], words[3]};
  }
};
