// The pipeline of shared-memory stages through which a producer thread feeds the consumer warps.
#pragma once
#include "loader/narrow_operand.cuh"
#include "loader/staged_operand.cuh"
#include "ptx/tma.cuh"
#include "scheduler/consumer_schedule.cuh"
#include "scheduler/scheduler.cuh"

constexpr int CONSUMER_THREADS = CONSUMER_WARPS * WARP, ASSISTANT_WARPS = 3;
// A consumer warp's staging: for its results, and then for its inputs.
constexpr int WARP_BYTES = STAGING_BYTES + INPUT_STAGING_BYTES;

// Barrier 0 is __syncthreads(), and warpgroups take turns on 1 and 2.
inline void sync_consumers() { sync_threads<CONSUMER_THREADS>(3); }
inline bool any_consumer(bool vote) { return sync_and_any<CONSUMER_THREADS>(3, vote); }
inline bool any_in_warpgroup(u32 warp, bool vote) {
  return sync_and_any<WARPGROUP>(4 + warp / 4, vote);
}

// One operand of a tile. The SHARERS blocks that need it each load a share for all of them: whole
// panels where those divide evenly, or else slices of each.
//
// TMA is several times slower at filling in zeros than at loading. So with TRIMS, rows past the
// matrix's edge keep what the stage held before, which reaches only results that are not stored.
//
// A PACKED operand's map has all the rows of one step, and then those of the next. Where a stage
// holds several matrices, a box spans them all.
template <class Staged, int SHARERS, bool EVICT_FIRST, bool TRIMS, bool PACKED>
struct Boxes {
  static constexpr int PANELS = Staged::MATRIX_WIDTH / Staged::PANEL_WIDTH;
  static constexpr int DOWN = PANELS % SHARERS == 0 ? 1 : SHARERS, COUNT = PANELS * DOWN;
  static constexpr int BOX_ROWS =
      Staged::K_MAJOR ? Staged::STORED_ROWS / DOWN : Staged::PANEL_WIDTH;
  // A trimmed K-major operand has a second map, whose box ends at the edge.
  static constexpr int MAPS = TRIMS && Staged::K_MAJOR ? 2 : 1;

  tma::Corner corner;
  u32 first_row, inside, packed_rows;

  u32 bytes() const {
    if constexpr (!TRIMS) return Staged::BYTES;
    const u32 rows = min(inside, u32(Staged::ROWS));
    return (Staged::K_MAJOR ? rows : ceil_div(rows, BOX_ROWS) * BOX_ROWS) * TILE_K *
           sizeof(typename Staged::Element);
  }

  void load(const tma::Map* maps, u32 k, u32 address, Barrier full) {
#pragma unroll
    for (int turn = 0; turn < COUNT / SHARERS; ++turn) {
      const u32 box = turn * SHARERS + blockIdx.x % SHARERS;
      const u32 across = box / DOWN * Staged::PANEL_WIDTH,
                down = box % DOWN * (Staged::STORED_ROWS / DOWN);
      const u32 row = Staged::K_MAJOR ? down : across;
      if (TRIMS && row >= inside) continue;
      corner.at[0] = (Staged::K_MAJOR ? k : first_row) + across;
      corner.at[1] = (Staged::K_MAJOR ? first_row : k) + down;
      if constexpr (PACKED) corner.at[0] = 0, corner.at[1] += k / TILE_K * packed_rows;
      tma::load<(SHARERS > 1), EVICT_FIRST>(maps[MAPS > 1 && row + BOX_ROWS > inside ? 1 : 0],
                                            corner, address + box * (Staged::BYTES / COUNT), full,
                                            (1 << SHARERS) - 1);
    }
  }
};

using BoxesOfA = Conditional<(NARROW_ROWS > 0), NarrowBoxes<NARROW_ROWS, EVICT_A_FIRST>,
                             Boxes<StagedA, 1, EVICT_A_FIRST, TRIMS_A, A_IS_PACKED>>::Type;
using BoxesOfB = Boxes<StagedB, CLUSTER, EVICT_B_FIRST, TRIMS_B, B_IS_PACKED>;

// A stage's `empty` barrier, as seen by a consumer warp that is still reading the stage.
struct ConsumerRelease {
  Barrier empty;

  // Every block of the cluster writes into this stage, so every block hears that it is free.
  void release() const {
    if constexpr (CLUSTER == 1) {
      if (lane_index() == 0) empty.arrive();
    } else {
      if (lane_index() < CLUSTER) empty.arrive_in(lane_index());
    }
  }
};

// One thread's position in the pipeline. A stage goes empty -> full (loaded) -> empty, or through
// `ready` as well where the assistant warps rework it first.
struct PipelineState {
  u32 stages, barriers;
  u32 stage = 0, phase = 0;

  u32 a() const { return stages + stage * STAGE_BYTES; }
  u32 b() const { return a() + StagedA::BYTES; }
  u32 scales() const { return barriers - (STAGES - stage) * SCALE_BYTES; }
  Barrier full() const { return {barriers + stage * 8}; }
  Barrier empty() const { return {barriers + (STAGES + stage) * 8}; }
  Barrier ready() const { return {barriers + (2 * STAGES + stage) * 8}; }

  void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  // Past stages that another warpgroup takes.
  void advance(u32 steps) {
    stage += steps;
    phase ^= stage / STAGES % 2;
    stage %= STAGES;
  }

  // Moves on while the tensor cores may still be reading the current stage.
  ConsumerRelease leave() {
    const ConsumerRelease pending = {empty()};
    advance();
    return pending;
  }

  // For a consumer warp that has no use for these stages.
  void skip(u32 steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      full().wait(phase);
      __syncwarp();
      leave().release();
    }
  }

  // Every thread of the cluster calls this once, at stage 0. It takes three warps of each block.
  void init() const {
    // With a lane for each stage, ptxas would loop over the lanes and fence every mbarrier.init.
    const auto init_in_warp = [&](u32 warp, Barrier first, u32 arrivals) {
      if (warp_index() != warp || !elect_one_lane()) return;
#pragma unroll
      for (u32 i = 0; i < STAGES; ++i) Barrier{first.address + i * 8}.init(arrivals);
      Barrier::publish_inits();
    };
    init_in_warp(0, full(), 1 + GATHERS_A * WARPGROUP + SCALE_LOADERS * WARP);
    init_in_warp(1, empty(), ConsumerSchedule::WARPS_PER_TILE * CLUSTER);
    init_in_warp(2, ready(), ASSISTANT_WARPS);
    cluster::sync<CLUSTER, /*SHARED_ONLY=*/true>();
  }
};

struct Producer {
  const tma::Map *a_maps, *b_maps;
  const Matrix<const ElementA>& a;
  const Matrix<const ElementB>& b;
  PipelineState pipeline;

  // With a ragged K, the maps count from the first row of a group, and give zeros before it. So the
  // steps end with the group, and the first one is the short one. K-major operands cannot be cut
  // so, and their groups are whole steps.
  static constexpr bool COUNTS_FROM_GROUP = RAGGED_K && !A_K_MAJOR;

  static u32 first_k(const Tile& tile, const Range& steps) {
    return COUNTS_FROM_GROUP ? tile.batch.rows.count - steps.count * TILE_K : steps.first * TILE_K;
  }

  template <class T>
  static tma::Corner corner_of(const Matrix<T>& matrix, const Tile& tile) {
    tma::Corner corner = tma::corner_of(matrix, tile.batch);
    if constexpr (COUNTS_FROM_GROUP) corner.at[2] = tile.batch.rows.first;
    return corner;
  }

  BoxesOfB boxes_of_b(const Window& window, const Tile& tile) const {
    return {corner_of(b, tile), u32(tile.column), window.columns.inside, u32(b.column_stride)};
  }

  // Side by side, the two weights of a gated product look like one of twice the width.
  void load_b(BoxesOfB& boxes, u32 k, int pair = 0) const {
#pragma unroll
    for (int weight = 0; weight < WEIGHTS; ++weight)
      boxes.load(b_maps + (pair + weight) * BoxesOfB::MAPS, k,
                 pipeline.b() + weight * StagedB::BYTES, pipeline.full());
  }

  // Takes these steps of each of the PAIRS of operands whose products are summed.
  void load(const Shape& shape, const Tile& tile, const Range& steps) {
    const Window window(shape, tile);
    BoxesOfA of_a = {corner_of(a, tile), u32(tile.row), window.rows.inside, u32(a.column_stride)};
    BoxesOfB of_b = boxes_of_b(window, tile);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      u32 k = first_k(tile, steps);
#pragma unroll 1
      for (u32 left = steps.count; left > 0; --left, k += TILE_K, pipeline.advance()) {
        pipeline.empty().wait(pipeline.phase ^ 1);
        pipeline.full().arrive_expecting(of_a.bytes() + WEIGHTS * of_b.bytes());
        of_a.load(a_maps + pair * BoxesOfA::MAPS, k, pipeline.a(), pipeline.full());
        load_b(of_b, k, pair);
      }
    }
  }

  // A block must outlive the arrivals that its neighbours send it.
  void finish() {
    if constexpr (CLUSTER > 1) {
#pragma unroll 1
      for (int left = STAGES; left > 0; --left, pipeline.advance())
        pipeline.empty().wait(pipeline.phase ^ 1);
    }
  }
};
