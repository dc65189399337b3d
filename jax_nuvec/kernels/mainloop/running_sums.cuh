// Bounds the chain of f32 additions behind a true-f32 sum, without another set of accumulators: at
// intervals, the accumulators are added to running sums in the warp's staging, and keep only that
// addition's rounding error.
#pragma once
#include "mainloop/wgmma_job.cuh"

constexpr u32 ADDITIONS_PER_CARRY = 16;

class RunningSums {
 public:
  explicit RunningSums(const WarpTileStore& store)
      : first_(store.idle_staging() + lane_index() * sizeof(Quad)) {
    // Otherwise the compiler keeps each quad's offset in a register.
    asm volatile("" : "+r"(first_));
  }

  using Quad = Vector<f32, 4>;
  Quad& from(int index) const { return shared::at<Quad>(first_ + index * WARP * sizeof(f32)); }

 private:
  u32 first_;
};

// `additions` counts those that `acc` has had.
inline void carry_if_due(Accumulators& acc, const WarpTileStore& store, u32 additions) {
  if (additions == 0 || additions % ADDITIONS_PER_CARRY != 0) return;
  const RunningSums sums(store);
#pragma unroll
  for (int i = 0; i < ACCUMULATORS; i += 4) {
    Vector<f32, 4> totals = {};
    if (additions > ADDITIONS_PER_CARRY) totals = sums.from(i);
#pragma unroll
    for (int j = 0; j < 4; ++j) add_compensated(totals.at[j], acc[i + j]);
    sums.from(i) = totals;
  }
}

inline void add_carried(Accumulators& acc, const WarpTileStore& store, u32 additions) {
  if (additions <= ADDITIONS_PER_CARRY) return;
  const RunningSums sums(store);
#pragma unroll
  for (int i = 0; i < ACCUMULATORS; i += 4) {
    const Vector<f32, 4> earlier = sums.from(i);
#pragma unroll
    for (int j = 0; j < 4; ++j) acc[i + j] += earlier.at[j];
  }
}
