// Split-K without a second kernel: the two blocks of a cluster each sum half of one tile's K, and
// meet in shared memory. Neither has another tile, so its stages are free for that.
#pragma once
#include "accumulators.cuh"

// Every consumer warp of both blocks calls this. Each slab's total ends in one of the two blocks,
// where the result is true.
inline bool add_across_pair(Accumulators& sums, u32 stages, u32 warp) {
  const u32 owner = warp % 2;
  const bool owns = owner == blockIdx.x % 2;
  const u32 meeting = stages + (warp / 2 * ACCUMULATORS * WARP + lane_index() * 4) * sizeof(f32);
  cluster::sync_shared<2>();
  if (!owns) {
    const u32 remote = cluster::address_in(owner, meeting);
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i += 4) cluster::store_four(remote + i * WARP * sizeof(f32), sums + i);
  }
  cluster::sync<2>();
  if (owns) {
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i += 4) {
      const auto other = shared::at<Vector<f32, 4>>(meeting + i * WARP * sizeof(f32));
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] += other.at[j];
    }
  }
  return owns;
}
