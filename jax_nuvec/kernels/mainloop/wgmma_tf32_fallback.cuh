// Redoes a tile that 3xf16's guard has rejected, by three TF32 products, which have f32's range.
//
// The consumers do all of it, once the pipeline is idle. They load the original operands, whatever
// their layout and alignment, and decompose them into two buffers in the stages' memory. Segments
// of K in which either operand holds only zeros are skipped.
#pragma once
#include "mainloop/parts.cuh"
#include "mainloop/running_sums.cuh"
#include "mainloop/tf32.cuh"

// Under this, a halved value's low part would fall off the end of TF32's range.
constexpr f32 TINY_BELOW = 0x1p-113f;

// The values of an operand that a sweep over K takes. Tiny ones must be scaled up to keep their
// bits. The others alone are halved, so that none rounds to infinity.
enum class Values { ALL, NOT_TINY, TINY };

inline f32 scale_of(Values taken) { return taken == Values::NOT_TINY ? 0.5f : PART_SCALE; }

// A thread's share of a step. With QUADS, the operand is K-major and loads take 16 bytes.
template <int ROWS, bool K_MAJOR, bool QUADS, class Embedding>
class FallbackOperand {
  // A warp's lanes lie along the contiguous axis, and each takes RUN neighbours along K.
  static constexpr int RUN = K_MAJOR && !QUADS ? 1 : 4;
  static constexpr int RUNS = ROWS * PART_RUN / CONSUMER_THREADS / RUN;
  static constexpr int ROWS_AT_ONCE = K_MAJOR ? CONSUMER_WARPS * RUN : WARP;
  static constexpr int DOWN = ROWS / ROWS_AT_ONCE;

 public:
  static constexpr int PART_BYTES = ROWS * PART_RUN * sizeof(f32);

  FallbackOperand(const Matrix<const f32>& matrix, const Batch& batch, const Span& rows, u32 warp)
      : matrix_(matrix),
        row_(K_MAJOR ? warp * RUN + lane_index() * RUN / PART_RUN : lane_index()),
        k_(K_MAJOR ? lane_index() * RUN % PART_RUN : warp * RUN),
        rows_left_(int(rows.inside) - int(row_)),
        first_(matrix.address(batch, rows.first + row_, k_)) {}

  // With zeros past the edges.
  void fetch(Index k, Index end) {
    const int k_left = int(end) - int(k + k_);
    const auto is_inside = [&](int run, int i) {
      return more_rows(run) < rows_left_ & more_k(run) + i < k_left;
    };
    if (__all_sync(ALL_LANES, is_inside(RUNS - 1, RUN - 1))) {
      load(k, [](int, int) { return true; });
    } else {
      load(k, is_inside);
    }
  }

  // A step of the tile's first row, one value in each lane. Every warp gets the same.
  f32 sample(Index k, Index end) const {
    const i64 along = i64(k + lane_index()) - k_;
    const f32* const strided = first_ - row_ * matrix_.row_stride + along * matrix_.column_stride;
    return load_if(k + lane_index() < end, Embedding::locate(strided, matrix_, 0, lane_index()));
  }

  // Scales the step's columns up or down, by their bits in these masks. A value that cannot be
  // scaled exactly becomes NaN, which leaves its results to fix_up.cu.
  void balance(u32 up, u32 down) {
#pragma unroll
    for (int i = 0; i < RUNS * RUN; ++i) {
      const u32 k = k_ + more_k(i / RUN) + i % RUN;
      const int shift = (int(up >> k & 1) - int(down >> k & 1)) * (40 << 23);
      f32& value = runs_[i / RUN].at[i % RUN];
      const f32 scaled = value * __int_as_float((127 << 23) + shift);
      value = scaled * __int_as_float((127 << 23) - shift) == value ? scaled : __int_as_float(~0);
    }
  }

  // Zeroes the values that are not taken, and says if any is tiny.
  bool keep(Values taken) {
    if (taken == Values::ALL) return false;
    // Without its sign and less one, zero is the largest.
    const auto order = [](f32 x) { return 2 * __float_as_uint(x) - 1; };
    u32 smallest = ~0u;
#pragma unroll
    for (int i = 0; i < RUNS * RUN; ++i)
      smallest = min(smallest, order(runs_[i / RUN].at[i % RUN]));
    const bool has_tiny = smallest < order(TINY_BELOW);
    if (__any_sync(ALL_LANES, has_tiny || taken == Values::TINY)) {
#pragma unroll
      for (int i = 0; i < RUNS * RUN; ++i)
        if (f32& value = runs_[i / RUN].at[i % RUN];
            fabsf(value) < TINY_BELOW != (taken == Values::TINY))
          value = 0;
    }
    return has_tiny;
  }

  // Writes the high parts and then the low parts, K-major.
  void publish(u32 address, f32 scale) const {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      Run high, low;
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        // A quad holds whole values, so a complex value's second row has its parts exchanged.
        const bool is_exchanged = QUADS && row_ % Embedding::ROWS;
        const f32 value = is_exchanged ? runs_[run].at[i ^ QUADS] : runs_[run].at[i];
        const f32 scaled = value * Embedding::with_sign(scale, row_, k_ + i);
        high.at[i] = nearest_tf32(scaled);
        low.at[i] = scaled - high.at[i];
      }
      // The swizzle repeats every eight rows, so most addresses differ by constants.
      const u32 offset = ((row_ + more_rows(run) % 8) * PART_RUN + k_ + more_k(run)) * sizeof(f32);
      const u32 to = address + shared::swizzle<CACHE_LINE_BYTES>(offset) +
                     more_rows(run) / 8 * 8 * CACHE_LINE_BYTES;
      shared::at<Run>(to) = high;
      shared::at<Run>(to + PART_BYTES) = low;
    }
  }

 private:
  using Run = Vector<f32, RUN>;

  static constexpr int more_rows(int run) { return run % DOWN * ROWS_AT_ONCE; }
  static constexpr int more_k(int run) { return run / DOWN * CONSUMER_WARPS * RUN; }

  template <class IsInside>
  void load(Index k, IsInside is_inside) {
    // A stride that the compiler knows saves most of the work on addresses.
    const i64 down = K_MAJOR ? matrix_.row_stride : Embedding::IS_COMPLEX ? 2 / Embedding::ROWS : 1;
    const f32* from = first_ + k * matrix_.column_stride;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      // Otherwise the compiler multiplies for each address, or keeps them all in registers.
      if (K_MAJOR || run == 0) asm volatile("" : "+l"(from));
      if constexpr (QUADS) {
        runs_[run] = {};
        if (is_inside(run, 0))
          runs_[run] = *reinterpret_cast<const Run*>(from - row_ % Embedding::ROWS * down);
      } else {
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          const f32* const strided = from + (more_k(run) + i) * matrix_.column_stride;
          runs_[run].at[i] =
              load_if(is_inside(run, i), Embedding::locate(strided, matrix_, row_, k_ + i));
        }
      }
      from += (more_rows(run + 1) - more_rows(run)) * down;
    }
  }

  const Matrix<const f32>& matrix_;
  const u32 row_, k_;
  const int rows_left_;
  const f32* const first_;
  Run runs_[RUNS];
};

// What decompose.cu saw of a tile's rows in one operand.
struct TileRange {
  u32 largest_root = 0, occupied = 0;

  TileRange(const RowScale* scales, const Span& rows, u32 most, u32 rows_per_scale) {
    const Index first = rows.first / rows_per_scale;
    const u32 count = min(rows.inside, most) / rows_per_scale;
#pragma unroll 1
    for (u32 row = lane_index(); row < count; row += WARP) {
      largest_root = max(largest_root, __float_as_uint(scales[first + row].root));
      occupied |= scales[first + row].occupied;
    }
    largest_root = __reduce_max_sync(ALL_LANES, largest_root);
    occupied = __reduce_or_sync(ALL_LANES, occupied);
  }

  bool is_finite() const { return ::is_finite(__uint_as_float(largest_root)); }
  // Every value is under 2 to this power.
  int exponent() const { return 2 * (int(largest_root >> 23) - 127) + SCALED_BITS; }
};

class Tf32Fallback {
  using A = FallbackOperand<TILE_M, SOURCE_A_K_MAJOR, SOURCE_A_QUADS, EmbeddingOfSourceA>;
  using B = FallbackOperand<TILE_N, SOURCE_B_K_MAJOR, SOURCE_B_QUADS, EmbeddingOfSourceB>;
  static constexpr int BUFFER_BYTES = 2 * (A::PART_BYTES + B::PART_BYTES);
  static_assert(2 * BUFFER_BYTES <= STAGES * STAGE_BYTES);

 public:
  Tf32Fallback(const Matrix<const f32>& a, const Matrix<const f32>& b, const Job& job,
               const Window& tile, int segment_shift)
      : job_(job),
        segment_shift_(segment_shift),
        k_(job.shape.k_range(tile.batch)),
        a_(a, tile.batch, tile.rows, job.warp),
        b_(b, tile.batch, tile.columns, job.warp) {}

  // One sweep takes all of an operand if scaling it up can overflow nothing. If not, its tiny
  // values get a sweep of their own. The product of two tiny values underflows.
  void multiply(Accumulators& acc, const TileRange& of_a, const TileRange& of_b) {
    constexpr int LIFT = 23, TOP = 127;
    const int largest_sum = of_a.exponent() + of_b.exponent() + 32 - __clz(k_.count);
    const auto taken_first = [&](const TileRange& range) {
      const bool has_room = max(range.exponent(), largest_sum + LIFT) + LIFT <= TOP;
      return has_room ? Values::ALL : Values::NOT_TINY;
    };
    const Values a = taken_first(of_a), b = taken_first(of_b);
    // Two values this large cannot meet, so each most likely meets tiny ones, as in (A D) (B / D).
    balances_ = min(of_a.exponent(), of_b.exponent()) > 90;
#pragma unroll
    for (f32& sum : acc) sum = 0;
    u32 segments = of_a.occupied & of_b.occupied, additions = 0;
#pragma unroll 1
    for (int turn = 0; turn < 3 && segments; ++turn) {
      if (turn > 0 && (turn == 1 ? a : b) == Values::ALL) continue;
      const u32 with_tiny = sweep(acc, additions, segments, turn == 1 ? Values::TINY : a,
                                  turn == 2 ? Values::TINY : b);
      if (turn == 0)
        segments = a == Values::ALL && b == Values::ALL ? 0 : in_any_consumer(with_tiny);
    }
    add_carried(acc, job_.store, additions);
  }

 private:
  static u32 in_any_consumer(u32 bits) {
    u32 found = 0;
#pragma unroll 1
    for (u32 bit = 1; bit; bit <<= 1) found |= any_consumer(bits & bit) ? bit : 0;
    return found;
  }

  // Where one operand's column is huge, scales it down and the other's up, so that neither is tiny.
  void balance(f32 of_a, f32 of_b) {
    const auto huge_columns = [](f32 sample) {
      const u32 found = __ballot_sync(ALL_LANES, fabsf(sample) > 0x1p60f);
      // A complex value's parts are scaled alike.
      const u32 partners = (found & 0x55555555) << 1 | found >> 1 & 0x55555555;
      return EmbeddingOfSourceA::COLUMNS == 2 ? found | partners : found;
    };
    const u32 in_a = huge_columns(of_a), in_b = huge_columns(of_b);
    a_.balance(in_b, in_a), b_.balance(in_a, in_b);
  }

  // The first step from `step` on that lies in one of these segments, or else the end.
  Index next_step(Index step, u32 segments) const {
    const u32 segment = step >> segment_shift_, ahead = segment < 32 ? segments >> segment : 0;
    const Index found = ahead & 1 ? step : (segment + __ffs(ahead) - 1) << segment_shift_;
    return ahead ? min(found, end_step()) : end_step();
  }
  Index end_step() const { return ceil_div(k_.first + k_.count, PART_RUN); }

  // Tensor cores truncate as they add, so the small terms go first, while the sum is small too.
  void start_products(Accumulators& partial, u32 buffer) const {
    // The shuffles tell the compiler that the descriptors are the same in every lane.
    const auto describe = [](u32 address) {
      return wgmma::descriptor<CACHE_LINE_BYTES>(__shfl_sync(ALL_LANES, address, 0), 16);
    };
    const u64 a_high = describe(buffer + job_.warp / 4 * 64 * CACHE_LINE_BYTES);
    const u64 b_high = describe(buffer + 2 * A::PART_BYTES);
    const u64 a_low = a_high + A::PART_BYTES / 16, b_low = b_high + B::PART_BYTES / 16;
    wgmma::begin();
#pragma unroll
    for (int slice = 0; slice < PART_RUN / 8; ++slice) {
      mma_tf32(partial, a_low + 2 * slice, b_high + 2 * slice, slice > 0);
      mma_tf32(partial, a_high + 2 * slice, b_low + 2 * slice, true);
    }
#pragma unroll
    for (int slice = 0; slice < PART_RUN / 8; ++slice)
      mma_tf32(partial, a_high + 2 * slice, b_high + 2 * slice, true);
    wgmma::commit();
  }

  // A round multiplies one step, decomposes the next and loads the one after that. Gives the
  // segments in which this thread met a tiny value, unless it takes all.
  u32 sweep(Accumulators& acc, u32& additions, u32 segments, Values of_a, Values of_b) {
    const f32 unscale = __frcp_rn(scale_of(of_a) * scale_of(of_b));
    const Index end = end_step(), in_segment = (1 << segment_shift_) - 1;
    Index step = next_step(k_.first / PART_RUN, segments);
    if (step == end) return 0;
    u32 with_tiny = 0, written = 0;
    f32 a_sample = 0, b_sample = 0;
    const auto fetch = [&] {
      const Index k = step * PART_RUN, k_end = k_.first + k_.count;
      a_.fetch(k, k_end), b_.fetch(k, k_end);
      if (balances_) a_sample = a_.sample(k, k_end), b_sample = b_.sample(k, k_end);
    };
    const auto prepare = [&] {
      if (balances_) balance(a_sample, b_sample);
      if (a_.keep(of_a) | b_.keep(of_b)) with_tiny |= 1u << (step >> segment_shift_);
      a_.publish(job_.pipeline.stages + written, scale_of(of_a));
      b_.publish(job_.pipeline.stages + written + 2 * A::PART_BYTES, scale_of(of_b));
      shared::publish_to_async_units();
      if ((++step & in_segment) == 0) step = next_step(step, segments);
      if (step < end) fetch();
    };
    fetch(), prepare();
#pragma unroll 1
    for (bool has_next = true; has_next;) {
      const u32 ready = job_.pipeline.stages + written;
      written ^= BUFFER_BYTES, has_next = step < end;
      carry_if_due(acc, job_.store, additions++);
      sync_consumers();
      // Issuing blocks while the other warpgroup's products run, so the second one prepares first.
      const bool is_second = CONSUMER_WARPS > 4 && job_.warp >= 4;
      if (has_next && is_second) prepare();
      Accumulators partial;
      start_products(partial, ready);
      if (has_next && !is_second) prepare();
      wgmma::wait<0>();
      wgmma::pin(partial);
#pragma unroll
      for (int i = 0; i < ACCUMULATORS; ++i) acc[i] = fmaf(partial[i], unscale, acc[i]);
    }
    // The next sweep writes these buffers.
    sync_consumers();
    return with_tiny;
  }

  const Job& job_;
  const int segment_shift_;
  const Range k_;
  A a_;
  B b_;
  bool balances_;
};
