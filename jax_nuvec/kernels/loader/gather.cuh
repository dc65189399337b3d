// Loads A's rows by their indices, along the ragged axis. Hopper's TMA cannot gather, so the whole
// producer warpgroup copies them by cp.async, while one of its lanes loads B as usual.
#pragma once
#include "loader/pipeline.cuh"

struct RowGather {
  MEMBERS_OF(RowGather);
};

class GatheringProducer {
  static constexpr int PIECE = 16 / sizeof(ElementA), LANES_ACROSS = StagedA::WIDTH / PIECE;
  static constexpr int LANES_DOWN = WARP / LANES_ACROSS, THREADS_DOWN = WARPGROUP / LANES_ACROSS;
  static constexpr int TURNS = StagedA::STORED_ROWS / THREADS_DOWN;
  static constexpr u32 NO_ROW = ~0u;
  static_assert(TURNS * THREADS_DOWN == StagedA::STORED_ROWS && TURNS * LANES_DOWN <= WARP);
  static_assert(StagedA::K_MAJOR == RAGGED_M);

 public:
  GatheringProducer(const Producer& of_b, const int* indices) : of_b_(of_b), indices_(indices) {}

  // Called by whole warps.
  void load(const Shape& shape, const Tile& tile, const Range& steps) {
    PipelineState& pipeline = of_b_.pipeline;
    const Window window(shape, tile);
    BoxesOfB boxes = of_b_.boxes_of_b(window, tile);
    u32 k = Producer::first_k(tile, steps), index = index_for(tile, window, k);
#pragma unroll 1
    for (u32 left = steps.count; left > 0; --left, k += TILE_K, pipeline.advance()) {
      const u32 own = index;
      if constexpr (RAGGED_K) index = index_for(tile, window, k + TILE_K);
      pipeline.empty().wait(pipeline.phase ^ 1);
      if (is_first_warp() && elect_one_lane()) {
        pipeline.full().arrive_expecting(WEIGHTS * boxes.bytes());
        of_b_.load_b(boxes, k);
      }
      copy_rows(own, RAGGED_K ? tile.row : k, RAGGED_K ? shape.m : shape.k);
      pipeline.full().arrive_after_copies();
    }
  }

  void finish() {
    async_copy::commit();
    async_copy::wait<0>();
    if (is_first_warp() && elect_one_lane()) of_b_.finish();
  }

 private:
  static u32 thread() { return threadIdx.x % WARPGROUP; }
  static bool is_first_warp() { return warp_index() == CONSUMER_WARPS; }

  // The lanes hold the indices of all the stored rows that their warp copies, in turn.
  u32 index_for(const Tile& tile, const Window& window, u32 k) const {
    const u32 row = thread() / WARP * LANES_DOWN + lane_index() / LANES_DOWN * THREADS_DOWN +
                    lane_index() % LANES_DOWN;
    if constexpr (RAGGED_M) return window.rows.has(row) ? indices_[tile.row + row] : NO_ROW;
    // Before the group, `k` is negative and wraps.
    const Range& group = tile.batch.rows;
    return k + row < group.count ? indices_[group.first + k + row] : NO_ROW;
  }

  // Of the columns from `first` on. What lies past `end`, or in no row, is zero.
  void copy_rows(u32 own_index, u32 first, u32 end) const {
    const Matrix<const ElementA>& a = of_b_.a;
    const u32 pitch = RAGGED_M ? a.row_stride : a.column_stride;
    const u32 row = thread() / LANES_ACROSS, along = thread() % LANES_ACROSS * PIECE;
    const bool is_inside = first + along < end;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const u32 index =
          __shfl_sync(ALL_LANES, own_index, turn * LANES_DOWN + lane_index() / LANES_ACROSS);
      const u32 offset = RAGGED_M ? StagedA::offset(row, along, turn * THREADS_DOWN, 0)
                                  : StagedA::offset(along, row, 0, turn * THREADS_DOWN);
      async_copy::start<16, 2 * CACHE_LINE_BYTES>(of_b_.pipeline.a() + offset,
                                                  a.data + (first + along) + u64(index) * pitch,
                                                  is_inside && index != NO_ROW);
    }
  }

  Producer of_b_;
  const int* const indices_;
};

inline GatheringProducer gathering(const RowGather& gather, const Producer& of_b) {
  return {of_b, gather.indices};
}
