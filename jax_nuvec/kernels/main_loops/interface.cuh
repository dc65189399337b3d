// What a main loop of the Hopper GEMM works with.
//
// A `MainLoop` is a kernel argument with two functions. multiply(sums, job) runs in every consumer
// warp and takes `job.steps` stages off the ring. assist(ring, assistant, steps) runs in the
// producer warpgroup's spare warps.
#pragma once
#include "store.cuh"

struct Job {
  Ring& ring;
  TileStore& store;
  const Shape& shape;
  const Tile& tile;  // its row is this warp's first
  u32 warp, steps;

  u64 a_slice(int slice) const { return StagedA::descriptor(ring.a(), warp / 4 * 64, slice); }
  u64 b_slice(int slice) const { return StagedB::descriptor(ring.b(), 0, slice); }
};

struct Unassisted {
  static void assist(Ring&, u32, u32) {}
};

constexpr int SLICES = TILE_K / MMA_K;
