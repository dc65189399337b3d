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

// What an operand's tiny values, and its others, are multiplied by. Zero leaves them out.
struct Scaling {
  f32 tiny, other;
};

template <int ROWS, bool K_MAJOR, class Embedding>
class FallbackOperand {
  // A warp's lanes lie along the contiguous axis. If that is not K, each takes a run of K.
  static constexpr int RUN = K_MAJOR ? 1 : 4, ACROSS = K_MAJOR ? 1 : ROWS / WARP;
  static constexpr int VALUES = ROWS * PART_RUN / CONSUMER_THREADS;

 public:
  static constexpr int PART_BYTES = ROWS * PART_RUN * sizeof(f32);

  FallbackOperand(const Matrix<const f32>& matrix, const Batch& batch, const Span& rows, u32 warp)
      : matrix_(matrix),
        row_(K_MAJOR ? warp : lane_index()),
        k_(K_MAJOR ? lane_index() : warp * RUN),
        rows_left_(int(rows.inside) - int(row_)),
        first_(matrix.address(batch, rows.first + row_, k_)) {}

  // With zeros past the edges.
  void fetch(Index k, Index end) {
    // A stride that the compiler knows saves most of the work on addresses.
    const i64 down = K_MAJOR || Embedding::IS_COMPLEX ? matrix_.row_stride : 1;
    const f32* const first = first_ + k * matrix_.column_stride;
    const int k_left = int(end) - int(k + k_);
#pragma unroll
    for (int i = 0; i < VALUES; ++i) {
      const f32* const from = first + more_rows(i) * down + more_k(i) * matrix_.column_stride;
      values_[i] = load_if(more_rows(i) < rows_left_ & more_k(i) < k_left,
                           Embedding::locate(from, matrix_, row_, k_ + more_k(i)));
    }
  }

  // Writes the high parts and then the low parts, K-major. Says if it left out a tiny value.
  bool publish(u32 address, Scaling scaling) const {
    u32 tiny_bits = 0;
#pragma unroll
    for (int i = 0; i < VALUES; i += RUN) {
      Vector<f32, RUN> high, low;
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        const f32 value = Embedding::with_sign(values_[i + j], row_, k_ + j);
        const bool is_tiny = fabsf(value) < TINY_BELOW;
        const f32 scaled = value * (is_tiny ? scaling.tiny : scaling.other);
        if (is_tiny) tiny_bits |= __float_as_uint(value);
        high.at[j] = nearest_tf32(scaled);
        low.at[j] = scaled - high.at[j];
      }
      // The swizzle repeats every eight rows, so most addresses differ by constants.
      const u32 offset = ((row_ + more_rows(i) % 8) * PART_RUN + k_ + more_k(i)) * sizeof(f32);
      const u32 to = address + shared::swizzle<CACHE_LINE_BYTES>(offset) +
                     more_rows(i) / 8 * 8 * CACHE_LINE_BYTES;
      shared::at<Vector<f32, RUN>>(to) = high;
      shared::at<Vector<f32, RUN>>(to + PART_BYTES) = low;
    }
    return tiny_bits << 1 != 0 & scaling.tiny == 0;
  }

  // Otherwise the compiler keeps every load's condition, in more registers than exist.
  void pin() {
    wgmma::pin(values_);
    asm volatile("" : "+r"(rows_left_));
  }

 private:
  static constexpr int more_rows(int i) {
    return K_MAJOR ? i * CONSUMER_WARPS : i / RUN % ACROSS * WARP;
  }
  static constexpr int more_k(int i) {
    return K_MAJOR ? 0 : i / RUN / ACROSS * CONSUMER_WARPS * RUN + i % RUN;
  }

  const Matrix<const f32>& matrix_;
  const u32 row_, k_;
  int rows_left_;
  const f32* const first_;
  f32 values_[VALUES];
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
  using A = FallbackOperand<TILE_M, SOURCE_A_K_MAJOR, EmbeddingOfSourceA>;
  using B = FallbackOperand<TILE_N, SOURCE_B_K_MAJOR, EmbeddingOfSourceB>;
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

  // An operand is scaled up, so that its tiny values keep their bits, if nothing can overflow. If
  // not, those get a sweep of their own, and the others are halved so that none rounds to infinity.
  void multiply(Accumulators& acc, const TileRange& of_a, const TileRange& of_b) {
    constexpr int LIFT = 23, TOP = 127;
    const int largest_sum = of_a.exponent() + of_b.exponent() + 32 - __clz(k_.count);
    const auto scaling_for = [&](const TileRange& range) -> Scaling {
      const bool has_room = max(range.exponent(), largest_sum + LIFT) + LIFT <= TOP;
      return has_room ? Scaling{PART_SCALE, PART_SCALE} : Scaling{0, 0.5f};
    };
    const Scaling a = scaling_for(of_a), b = scaling_for(of_b), only_tiny = {PART_SCALE, 0};
#pragma unroll
    for (f32& sum : acc) sum = 0;
    u32 segments = of_a.occupied & of_b.occupied, additions = 0;
#pragma unroll 1
    for (int turn = 0; turn < 3 && segments; ++turn) {
      if (turn > 0 && (turn == 1 ? a : b).tiny != 0) continue;
      const u32 left_out =
          sweep(acc, additions, segments, turn == 1 ? only_tiny : a, turn == 2 ? only_tiny : b);
      if (turn == 0) segments = left_out;
    }
    add_carried(acc, job_.store, additions);
  }

 private:
  // The first step from `step` on that lies in one of these segments, or else the end.
  Index next_step(Index step, u32 segments) const {
    const u32 segment = step >> segment_shift_, ahead = segment < 32 ? segments >> segment : 0;
    const Index found = ahead & 1 ? step : (segment + __ffs(ahead) - 1) << segment_shift_;
    return ahead ? min(found, end_step()) : end_step();
  }
  Index end_step() const { return ceil_div(k_.first + k_.count, PART_RUN); }

  void fetch(Index step) {
    a_.fetch(step * PART_RUN, k_.first + k_.count), b_.fetch(step * PART_RUN, k_.first + k_.count);
  }

  // Tensor cores truncate as they add, so the small terms go first, while the sum is small too.
  void start_products(Accumulators& partial, u32 buffer) const {
    const auto part = [](u32 address, int slice) {
      return wgmma::descriptor<CACHE_LINE_BYTES>(address, 16) + 2 * slice;
    };
    const u32 a_high = buffer + job_.warp / 4 * 64 * CACHE_LINE_BYTES;
    const u32 b_high = buffer + 2 * A::PART_BYTES;
    wgmma::begin();
#pragma unroll
    for (int slice = 0; slice < PART_RUN / 8; ++slice) {
      mma_tf32(partial, part(a_high + A::PART_BYTES, slice), part(b_high, slice), slice > 0);
      mma_tf32(partial, part(a_high, slice), part(b_high + B::PART_BYTES, slice), true);
    }
#pragma unroll
    for (int slice = 0; slice < PART_RUN / 8; ++slice)
      mma_tf32(partial, part(a_high, slice), part(b_high, slice), true);
    wgmma::commit();
  }

  // One step is multiplied while the next is decomposed and the one after that is loaded. Gives the
  // segments in which a tiny value was left out.
  u32 sweep(Accumulators& acc, u32& additions, u32 segments, Scaling of_a, Scaling of_b) {
    const f32 unscale = __frcp_rn(fmaxf(of_a.tiny, of_a.other) * fmaxf(of_b.tiny, of_b.other));
    const auto buffer = [&](u32 turn) { return job_.pipeline.stages + turn % 2 * BUFFER_BYTES; };
    u32 left_out = 0;
    Index fetched = next_step(k_.first / PART_RUN, segments), published;
    const auto prepare = [&](u32 to) {
      const bool has_left_out = a_.publish(to, of_a) | b_.publish(to + 2 * A::PART_BYTES, of_b);
      shared::publish_to_async_units();
      published = fetched;
      fetched = next_step(fetched + 1, segments);
      if (fetched < end_step()) fetch(fetched);
      return has_left_out & published < end_step();
    };
    const auto meet = [&](bool has_left_out) {
      if (any_consumer(has_left_out)) left_out |= 1u << (published >> segment_shift_);
    };
    fetch(fetched);
    meet(prepare(buffer(additions)));
#pragma unroll 1
    for (; published < end_step(); ++additions) {
      Accumulators partial;
      start_products(partial, buffer(additions));
      // Its branch also keeps the compiler from decomposing before the products have started.
      carry_if_due(acc, job_.store, additions);
      a_.pin(), b_.pin();
      const bool has_left_out = prepare(buffer(additions + 1));
      wgmma::wait<0>();
      wgmma::pin(partial);
#pragma unroll
      for (int i = 0; i < ACCUMULATORS; ++i) acc[i] = fmaf(partial[i], unscale, acc[i]);
      meet(has_left_out);
    }
    return left_out;
  }

  const Job& job_;
  const int segment_shift_;
  const Range k_;
  A a_;
  B b_;
};
