// The epilogue's reducing sink: sums and maxima of each row over every SPAN columns.
//
// A lane takes its columns from left to right, and then the four lanes of a row join by halves. So
// the order follows from SPAN alone, whichever kernel and tile hold the accumulators.
#pragma once
#include "epilogue/epilogue.cuh"
#include "mainloop/accumulators.cuh"

// Wraps a warp tile's epilogue. The LEADING_REDUCTIONS go through a span first, since the other
// outputs read their results. The others go side by side with the stored outputs.
// Only a tile that IS_CUT by the last column tests each of its own.
template <class Finish, bool IS_CUT>
class ReducingEpilogue {
  static constexpr int PER_SPAN = WARP_TILE_M * SPAN / WARP;
  static_assert(WARP_TILE_N % SPAN == 0 && SPAN % SUBTILE_N == 0);

 public:
  ReducingEpilogue(Finish& epilogue, const Accumulators& acc, const Matrix<f32>* results,
                   const Window& window)
      : epilogue_(epilogue), acc_(acc), results_(results), window_(window) {}

  template <class Output>
  f32 operator()(Output output, f32 sum, const Window& window, u32 row, u32 column,
                 f32 other) const {
    return epilogue_(output, sum, window, row, column, other, totals_[row / 8]);
  }

  void begin_subtile(const Window& window, int index) {
    epilogue_.begin_subtile(window, index);
    const int first = index * SUBTILE_N / 2;
    if (first % PER_SPAN != 0) return;
    for_each_reduction<0, REDUCTIONS>([&](auto, int place) {
      totals_[0][place] = totals_[1][place] = is_maximum(place) ? __uint_as_float(0xff800000) : 0;
    });
#pragma unroll
    for (int i = 0; i < PER_SPAN; ++i) add<0, LEADING_REDUCTIONS>(first + i);
    finish<0, LEADING_REDUCTIONS>(first / PER_SPAN);
  }

  // Called for each accumulator in turn.
  void reduce(int index) {
    add<LEADING_REDUCTIONS, REDUCTIONS>(index);
    if ((index + 1) % PER_SPAN == 0) finish<LEADING_REDUCTIONS, REDUCTIONS>(index / PER_SPAN);
  }

 private:
  static constexpr bool is_maximum(int place) { return MAXIMA >> place & 1; }
  static f32 join(int place, f32 x, f32 y) { return is_maximum(place) ? max_or_nan(x, y) : x + y; }

  template <int FIRST, int END, class Visit>
  static void for_each_reduction(Visit visit) {
    for_each_output<OUTPUTS + FIRST, OUTPUTS + END>(
        [&](auto output) { visit(output, output.VALUE - OUTPUTS); });
  }

  template <int FIRST, int END>
  void add(int index) {
    const u32 column = accumulator_column(index);
    f32(&totals)[REDUCTIONS] = totals_[index / 2 % 2];
    for_each_reduction<FIRST, END>([&](auto output, int place) {
      const f32 value = epilogue_(output, acc_[index], window_, accumulator_row(index), column,
                                  acc_[(WEIGHTS - 1) * ACCUMULATORS + index], totals);
      const f32 joined = join(place, totals[place], value);
      totals[place] = !IS_CUT || window_.columns.has(column) ? joined : totals[place];
    });
  }

  // Two of a row's lanes store, so that one instruction covers all 16 rows.
  template <int FIRST, int END>
  void finish(int span) {
    const u32 half = lane_index() % 4, row = lane_index() / 4 + half * 8;
    const bool stores = half < 2 && window_.rows.has(row) && window_.columns.has(span * SPAN);
    for_each_reduction<FIRST, END>([&](auto, int place) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        f32& total = totals_[i % 2][place];
        total = join(place, total, __shfl_xor_sync(ALL_LANES, total, 1 + i / 2));
      }
      f32* const to = results_[place].address(window_.batch, window_.rows.first + row,
                                              window_.columns.first / SPAN + span);
      store_if<false>(stores, to,
                      Bits<4>{__float_as_uint(half ? totals_[1][place] : totals_[0][place])});
    });
  }

  Finish& epilogue_;
  const Accumulators& acc_;
  const Matrix<f32>* const results_;
  const Window window_;
  f32 totals_[2][REDUCTIONS];  // for the lane's two rows
};
