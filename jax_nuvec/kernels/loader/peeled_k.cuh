// The end of a tile's K, which a warp loads by elements into its fragments, and not through stages.
#pragma once
#include "mainloop/mma_warp.cuh"
#include "scheduler/scheduler.cuh"

// The last DEPTH values, which are half of an mma.sync's for 16-bit operands.
template <int DEPTH>
class PeeledK {
  static_assert(DEPTH == 8);
  using Pair = Vector<u32, 2>;

 public:
  // Takes them off `k`, and starts their loads.
  template <class Operands>
  PeeledK(const Operands& args, const Window& window, Range& k) {
    const u32 count = min(k.count, Index(DEPTH));
    k.count -= count;
    const Range peeled = {k.first + k.count, count};
    load<A_K_MAJOR>(of_a_, args.a, window.batch, window.rows, warp_top(), peeled);
    load<B_K_MAJOR>(of_b_, args.b, window.batch, window.columns, warp_left(), peeled);
  }

  template <class Loop>
  void add_to(Loop& loop) const {
    // The compiler would move a shift up to its load, and wait there before the stages start.
    const auto word = [](const Pair& x) {
      return __uint_as_float(__byte_perm(x.at[0], x.at[1], 0x5410));
    };
    Fragments fragments = {};
#pragma unroll
    for (int i = 0; i < 2 * WARP_TILES; ++i) fragments.a[i / 2][i % 2] = word(of_a_[i]);
#pragma unroll
    for (int j = 0; j < 2 * B_FRAGMENTS; ++j) fragments.b[j / 2][j % 2 * 2] = word(of_b_[j]);
    multiply(loop.acc, fragments, fragments);
  }

 private:
  // A lane has two neighbouring values of every eighth row.
  template <bool K_MAJOR, int COUNT, class T>
  static void load(Pair (&pairs)[COUNT], const Matrix<T>& operand, const Batch& batch,
                   const Span& rows, u32 top, const Range& k) {
    const u32 own = lane_index() % 4 * 2;
    const i64 down = K_MAJOR ? operand.row_stride : 1, along = K_MAJOR ? 1 : operand.column_stride;
    const auto corner =
        reinterpret_cast<const u16*>(operand.address(batch, rows.first, k.first + own));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u16* const from = corner + rows.clamp(top + 8 * i + lane_index() / 4) * down;
#pragma unroll
      for (int j = 0; j < 2; ++j) pairs[i].at[j] = own + j < k.count ? from[j * along] : 0;
    }
  }

  Pair of_a_[2 * WARP_TILES], of_b_[2 * B_FRAGMENTS];
};

template <>
struct PeeledK<0> {
  template <class Operands>
  PeeledK(const Operands&, const Window&, Range&) {}
  template <class Loop>
  void add_to(Loop&) const {}
};
