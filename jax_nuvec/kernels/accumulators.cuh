// A consumer warp's share of a tile, WARP_ROWS x TILE_N, as wgmma spreads it over the lanes.
#pragma once
#include "pipeline.cuh"

using Accumulators = f32[ACCUMULATORS];

inline u32 accumulator_row(int index) { return lane_index() / 4 + index / 2 % 2 * 8; }
inline u32 accumulator_column(int index) { return lane_index() % 4 * 2 + index / 4 * 8 + index % 2; }

#include "generated/mma.cuh"
