// An input as large as the result, which a warp copies to its own staging a subtile ahead.
//
// Read from global memory in the accumulators' order, each load would touch eight cache lines, and
// take that many turns on the port that wgmma reads its operands through.
#pragma once
#include "epilogue/input.cuh"
#include "mainloop/accumulators.cuh"

template <class T, int STAGING_OFFSET>
class StagedInput {
  using Input = EpilogueInput<T, true, ALIGNED_PAIRS>;
  static constexpr int ROW_BYTES = SUBTILE_N * sizeof(T), PIECE = 16 / sizeof(T);
  static constexpr int LANES_ACROSS = ROW_BYTES / 16, LANES_DOWN = WARP / LANES_ACROSS;
  static constexpr int WORDS = WARP_TILE_M * ROW_BYTES / 4 / WARP;

 public:
  StagedInput(const Input& input, const Window& window, const InputStaging& staging)
      : input_(input), buffer_(staging.address + STAGING_OFFSET), next_tile_(staging.next_tile) {
    if (staging.is_first) request(window, 0, 0);
  }

  // Moves the subtile that has arrived to registers.
  void take() {
    const u32 lane = lane_index();
#pragma unroll
    for (int word = 0; word < WORDS; word += 4) {
      if constexpr (sizeof(T) == 2) {
        shared::load_matrices<false>(address(lane % 16, lane / 16 * 8 + word * 4), words_ + word);
      } else {
#pragma unroll
        for (int i = word; i < word + 4; i += 2) {
          const auto pair =
              shared::at<Vector<f32, 2>>(address(accumulator_row(i), accumulator_column(i)));
          words_[i] = pair.at[0], words_[i + 1] = pair.at[1];
        }
      }
    }
  }

  void request_after(const Window& window, int index) const {
    if ((index + 1) * SUBTILE_N < WARP_TILE_N) {
      request(window, 0, (index + 1) * SUBTILE_N);
    } else if (next_tile_) {
      request(window, next_tile_, 0);
    }
  }

  f32 read(const Window&, u32 row, u32 column) const {
    const u32 pair = column % SUBTILE_N / 8 * 2 + row / 8;
    if constexpr (sizeof(T) == 4) return words_[2 * pair + column % 2];
    return unpack<T>(Bits<4>{__float_as_uint(words_[pair])}, column % 2);
  }

 private:
  u32 address(u32 row, u32 column) const {
    return buffer_ + shared::swizzle<ROW_BYTES>(row * ROW_BYTES + column * sizeof(T));
  }

  // Past the matrix's edge it copies the last row or piece again.
  void request(const Window& window, u32 top, u32 left) const {
    u32 lane = lane_index();
    // Otherwise the addresses wait in registers through the main loop.
    asm volatile("" : "+r"(lane));
    const u32 column = lane % LANES_ACROSS * PIECE;
    const u32 inside = min(left + column, window.columns.last / PIECE * PIECE);
#pragma unroll
    for (int down = 0; down < WARP_TILE_M; down += LANES_DOWN) {
      const u32 row = down + lane / LANES_ACROSS;
      if (LANES_DOWN <= WARP_TILE_M || row < WARP_TILE_M)
        async_copy::start<16>(address(row, column), input_.address(window, top + row, inside),
                              true);
    }
    async_copy::commit();
  }

  const Input& input_;
  const u32 buffer_, next_tile_;
  f32 words_[WORDS];
};

template <class... Inputs>
void take_subtile(const Window& window, int index, Inputs&... inputs) {
  async_copy::wait<0>();
  __syncwarp();
  (inputs.take(), ...);
  __syncwarp();
  (inputs.request_after(window, index), ...);
}
