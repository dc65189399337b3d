// Hands out the tiles of a product whose M or K is cut into groups. Only the device knows their
// sizes.
//
// The first batch axis counts the groups, and a second may repeat the whole product. A negative
// size counts as zero, and groups are cut off at the end of the ragged axis. If it VISITS_REST, the
// rows after the last group make one more, with an empty K.
#pragma once
#include "ptx/ptx.cuh"
#include "scheduler/scheduler.cuh"

// The inclusive prefix sum over the lanes, saturating at `most`.
inline u32 running_total(u32 value, u32 most) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const u32 before = __shfl_sync(ALL_LANES, value, (lane_index() - distance) % WARP);
    if (lane_index() >= distance) value = min(value + before, most);
  }
  return value;
}

// `dense` is the schedule of the whole result, as if it were not ragged.
struct RaggedSchedule {
  MEMBERS_OF(RaggedSchedule);

  // These two are called by whole warps.
  template <int ROWS, int COLUMNS, int CLUSTER = 1, class Visit>
  void for_each_tile(const Shape& shape, Visit visit) const {
    u32 ordinal = blockIdx.x / CLUSTER;
#pragma unroll 1
    for (u32 repeat = 0; repeat < u32(shape.batch[1]); ++repeat)
      walk_groups<ROWS, COLUMNS, CLUSTER>(shape, repeat, ordinal, visit);
  }

  template <int ROWS, int COLUMNS>
  bool find_own_tile(const Shape& shape, Tile& own) const {
    const u32 per_repeat = gridDim.x / u32(shape.batch[1]);
    u32 ordinal = blockIdx.x % per_repeat;
    bool is_found = false;
    walk_groups<ROWS, COLUMNS, 1>(shape, blockIdx.x / per_repeat, ordinal,
                                  [&](const Tile& tile) { own = tile, is_found = true; });
    return is_found;
  }

  // A lane scans one group at a time. On return, `ordinal` counts from the next repeat's start.
  template <int ROWS, int COLUMNS, int CLUSTER, class Visit>
  void walk_groups(const Shape& shape, u32 repeat, u32& ordinal, Visit visit) const {
    const u32 groups = shape.batch[0], length = RAGGED_M ? shape.m : shape.k;
    const auto in_lane = [](u32 lane, u32 value) { return __shfl_sync(ALL_LANES, value, lane); };
    const auto tiles_down = [&](u32 rows) -> u32 {
      return RAGGED_M ? ceil_div(rows, ROWS * CLUSTER) : dense.down;
    };
    const u32 visited = VISITS_REST ? groups + 1 : groups;
    u32 end = 0;
#pragma unroll 1
    for (u32 base = 0; base < visited; base += WARP) {
      const u32 own = base + lane_index(), start = in_lane(WARP - 1, end);
      const int size = own < groups ? sizes[repeat * sizes_stride + own] : length;
      end = min(start + running_total(size > 0 ? min(u32(size), length) : 0, length), length);
      const u32 before = in_lane((lane_index() - 1) % WARP, end);
      const u32 first = lane_index() ? before : start;
      const u32 tiles = own < visited ? tiles_down(end - first) * u32(dense.across) : 0;
      const u32 tiles_end = running_total(tiles, ~0u);
      for (; ordinal < in_lane(WARP - 1, tiles_end); ordinal += gridDim.x / CLUSTER) {
        const u32 lane = __popc(__ballot_sync(ALL_LANES, tiles_end <= ordinal));
        // NVRTC 12 spills if `first` stays in a register through 3xf16's main loop.
        const u32 previous = in_lane((lane - 1) % WARP, end), from = lane ? previous : start;
        const Range rows = {from, in_lane(lane, end) - from};
        const Schedule group = {
            .down = tiles_down(rows.count), .across = dense.across, .group_rows = dense.group_rows};
        const u32 from_end = in_lane(lane, tiles_end) - ordinal;
        Tile tile = group.tile_in_matrix<ROWS * CLUSTER, COLUMNS>(
            u32(group.down) * u32(group.across) - from_end);
        tile.row += (RAGGED_M ? rows.first : 0) + blockIdx.x % CLUSTER * ROWS;
        tile.batch = shape.group_at(repeat, base + lane, rows);
        visit(tile);
      }
      ordinal -= in_lane(WARP - 1, tiles_end);
    }
  }
};
