// The ring of shared-memory stages through which a producer thread feeds the consumer warps.
#pragma once
#include "scheduler.cuh"
#include "tma.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int WARP_ROWS = 16, CONSUMER_WARPS = TILE_M / WARP_ROWS, ASSISTANT_WARPS = 3;
constexpr int ACCUMULATORS = WARP_ROWS * TILE_N / WARP;
constexpr int MMA_K = 32 / sizeof(Element);

// One operand's part of a stage: LINES x TILE_K elements in the order of global memory, cut along
// the contiguous axis into swizzled panels whose rows are ROW_BYTES long.
template <int LINES, bool K_MAJOR, int ROW_BYTES, int BOX_ROWS, int SHARERS>
struct StagedOperand {
  static constexpr int ROWS = K_MAJOR ? LINES : TILE_K, PANEL_WIDTH = ROW_BYTES / sizeof(Element);
  static constexpr int PANEL_BYTES = ROWS * ROW_BYTES, BOX_BYTES = BOX_ROWS * ROW_BYTES;
  static constexpr int BYTES = LINES * TILE_K * sizeof(Element);

  static constexpr u32 unswizzled_offset(u32 line, u32 k) {
    const u32 along = K_MAJOR ? k : line, row = K_MAJOR ? line : k;
    return along / PANEL_WIDTH * PANEL_BYTES + row * ROW_BYTES +
           along % PANEL_WIDTH * sizeof(Element);
  }
  static constexpr u32 offset(u32 line, u32 k) {
    return shared::swizzle<ROW_BYTES>(unswizzled_offset(line, k));
  }

  // What wgmma reads as the `slice`-th MMA_K columns of the lines from `first_line` on.
  static u64 descriptor(u32 address, u32 first_line, int slice) {
    return wgmma::descriptor<ROW_BYTES>(address + unswizzled_offset(first_line, 0),
                                        K_MAJOR ? 16 : PANEL_BYTES) +
           unswizzled_offset(0, slice * MMA_K) / 16;
  }

  // Each of the SHARERS blocks that need this operand loads its share of the boxes for all of them.
  static void load(const tma::Map& map, tma::Corner corner, u32 line, u32 k, u32 address,
                   Barrier full, u32 share, u16 sharers) {
    constexpr int BOXES_DOWN = ROWS / BOX_ROWS;
#pragma unroll
    for (int turn = 0; turn < BYTES / BOX_BYTES / SHARERS; ++turn) {
      const u32 box = turn * SHARERS + share;
      corner.at[0] = (K_MAJOR ? k : line) + box / BOXES_DOWN * PANEL_WIDTH;
      corner.at[1] = (K_MAJOR ? line : k) + box % BOXES_DOWN * BOX_ROWS;
      tma::load<(SHARERS > 1)>(map, corner, address + box * BOX_BYTES, full, sharers);
    }
  }
};

using StagedA = StagedOperand<TILE_M, A_K_MAJOR, A_ROW_BYTES, A_BOX_ROWS, CLUSTER_N>;
using StagedB = StagedOperand<TILE_N, B_K_MAJOR, B_ROW_BYTES, B_BOX_ROWS, CLUSTER_M>;

// A stage's `empty` barrier, as seen by a consumer warp that is still reading the stage.
struct Lease {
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

// One thread's position in the ring. A stage goes empty -> full (loaded) -> empty, or through
// `ready` as well where the assistant warps rework it first.
struct Ring {
  u32 stages, barriers;
  u32 stage = 0, phase = 0;

  u32 a() const { return stages + stage * STAGE_BYTES; }
  u32 b() const { return a() + StagedA::BYTES; }
  Barrier full() const { return {barriers + stage * 8}; }
  Barrier empty() const { return {barriers + (STAGES + stage) * 8}; }
  Barrier ready() const { return {barriers + (2 * STAGES + stage) * 8}; }

  void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  // Moves on while the tensor cores may still be reading the current stage.
  Lease leave() {
    const Lease lease = {empty()};
    advance();
    return lease;
  }

  // Every thread of the cluster calls this once.
  void init() const {
    if (threadIdx.x < STAGES) {
      const Ring own = {stages, barriers, threadIdx.x};
      own.full().init(1);
      own.empty().init(CONSUMER_WARPS * CLUSTER);
      own.ready().init(ASSISTANT_WARPS);
      Barrier::publish_inits();
    }
    cluster::sync_shared<CLUSTER>();
  }
};

struct Producer {
  const tma::Map &a_map, &b_map;
  const Matrix<const Element>&a, &b;
  Ring ring;

  void load(const Tile& tile, u32 steps) {
    const u32 down = blockIdx.x % CLUSTER_M, across = blockIdx.x % CLUSTER / CLUSTER_M;
    constexpr u16 FIRST_COLUMN = (1 << CLUSTER_M) - 1;
    constexpr u16 FIRST_ROW = ((1 << CLUSTER) - 1) / FIRST_COLUMN;
    const tma::Corner a_corner = tma::corner_of(a, tile.batch);
    const tma::Corner b_corner = tma::corner_of(b, tile.batch);
#pragma unroll 1
    for (u32 k = 0; k < steps * TILE_K; k += TILE_K, ring.advance()) {
      ring.empty().wait(ring.phase ^ 1);
      ring.full().arrive_expecting(StagedA::BYTES + StagedB::BYTES);
      StagedA::load(a_map, a_corner, tile.row, k, ring.a(), ring.full(), across, FIRST_ROW << down);
      StagedB::load(b_map, b_corner, tile.column, k, ring.b(), ring.full(), down,
                    FIRST_COLUMN << across * CLUSTER_M);
    }
  }

  // A block must outlive the arrivals that its neighbours send it.
  void finish() {
    if constexpr (CLUSTER > 1) {
#pragma unroll 1
      for (int left = STAGES; left > 0; --left, ring.advance()) ring.empty().wait(ring.phase ^ 1);
    }
  }
};
