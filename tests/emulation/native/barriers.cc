// The barriers of a block and of a cluster, and mbarriers.
#include "machine.h"

namespace emulator {
namespace {

constexpr u32 kNamedBarriers = 16, kMostCount = (1 << 20) - 1;
constexpr u32 kMbarrierMark = 0xffffbaaa, kMostMbarriers = 4096;

struct CountingBarrier {
  u32 expected, arrived, votes, last_votes;
  u64 phase;

  void release_if_full(u32 live) {
    if (!arrived || arrived < (expected ? expected : live)) return;
    last_votes = votes, arrived = votes = 0, ++phase;
    wake(this);
  }
};

struct Mbarrier {
  u32 expected, pending, parity;
  int bytes;
  bool is_awaited;
};

// What an mbarrier leaves in shared memory, so that overwriting it shows.
struct MbarrierHandle {
  u32 mark, index;
};

CountingBarrier named_barriers[kMostBlocks][kNamedBarriers], cluster_barrier;
// The phase that each thread has arrived for, counting from 1, until it has waited.
u64 cluster_arrivals[kMostBlocks * kMostThreads];
Mbarrier mbarriers[kMostMbarriers];
u32 mbarrier_count;

u32 live_in_cluster() {
  u32 live = 0;
  for (u32 rank = 0; rank < launch.cluster; ++rank) live += live_threads[rank];
  return live;
}

CountingBarrier& count_arrival(u32 index, u32 threads) {
  if (index >= kNamedBarriers || threads % kWarp)
    fail("there is no barrier %u for %u threads", index, threads);
  CountingBarrier& barrier = named_barriers[self->rank][index];
  if (barrier.arrived && barrier.expected != threads)
    fail("threads disagree on how many barrier %u waits for", index);
  barrier.expected = threads, ++barrier.arrived;
  return barrier;
}

Mbarrier& mbarrier_at(u32 address) {
  const auto& handle = *reinterpret_cast<MbarrierHandle*>(in_cluster(address, 8));
  if (handle.mark != kMbarrierMark || handle.index >= mbarrier_count)
    fail("the mbarrier at %#x is not initialised, or is overwritten", address);
  return mbarriers[handle.index];
}

// True if that wakes a thread.
bool advance_if_complete(Mbarrier& barrier) {
  if (barrier.pending || barrier.bytes) return false;
  barrier.pending = barrier.expected, barrier.parity ^= 1;
  if (!barrier.is_awaited) return false;
  barrier.is_awaited = false;
  wake(&barrier);
  return true;
}

}  // namespace

void reset_barriers() {
  memset(named_barriers, 0, sizeof named_barriers);
  memset(cluster_arrivals, 0, launch.cluster * warps_in_block() * kWarp * sizeof(u64));
  cluster_barrier = {}, mbarrier_count = 0;
}

// Threads that have ended are not waited for.
void leave_barriers() {
  for (CountingBarrier& barrier : named_barriers[self->rank])
    barrier.release_if_full(live_threads[self->rank]);
  if (cluster_arrivals[thread_in_cluster()] > cluster_barrier.phase) --cluster_barrier.arrived;
  cluster_barrier.release_if_full(live_in_cluster());
}

// A GPU counts whole warps, so no lane may run ahead to the barrier's next phase.
u32 barrier_sync(u32 index, u32 threads, bool vote) {
  if (threads) sync_warp(~0u);
  CountingBarrier& barrier = count_arrival(index, threads);
  const u64 phase = barrier.phase;
  barrier.votes += vote;
  barrier.release_if_full(live_threads[self->rank]);
  while (barrier.phase == phase) suspend(index ? "bar.sync" : "__syncthreads", &barrier);
  return barrier.last_votes;
}

void barrier_arrive(u32 index, u32 threads) {
  sync_warp(~0u);
  count_arrival(index, threads).release_if_full(live_threads[self->rank]);
}

void cluster_arrive() {
  if (cluster_arrivals[thread_in_cluster()]) fail("arrives at the cluster's barrier twice");
  cluster_arrivals[thread_in_cluster()] = cluster_barrier.phase + 1;
  ++cluster_barrier.arrived;
  cluster_barrier.release_if_full(live_in_cluster());
}

void cluster_wait() {
  u64& arrival = cluster_arrivals[thread_in_cluster()];
  if (!arrival) fail("waits at the cluster's barrier without arriving");
  while (cluster_barrier.phase < arrival) suspend("barrier.cluster.wait", &cluster_barrier);
  arrival = 0;
}

void mbarrier_init(u32 address, u32 arrivals) {
  if (arrivals == 0 || arrivals > kMostCount) fail("an mbarrier cannot count to %u", arrivals);
  if (mbarrier_count == kMostMbarriers) fail("the emulator has run out of mbarriers");
  *reinterpret_cast<MbarrierHandle*>(in_own_block(address, 8, 8)) = {kMbarrierMark, mbarrier_count};
  mbarriers[mbarrier_count++] = {arrivals, arrivals};
}

void mbarrier_arrive(u32 address, u32 arrivals) {
  Mbarrier& barrier = mbarrier_at(address);
  if (arrivals > barrier.pending) fail("the mbarrier at %#x has too many arrivals", address);
  barrier.pending -= arrivals;
  // Whoever was waiting may now overwrite what this thread has not finished with.
  if (advance_if_complete(barrier)) linger();
}

void mbarrier_expect(u32 address, u32 bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  barrier.bytes += bytes;
  if (barrier.bytes > int(kMostCount)) fail("the mbarrier at %#x expects too many bytes", address);
}

void mbarrier_complete(u32 address, u32 bytes, u32 arrivals) {
  Mbarrier& barrier = mbarrier_at(address);
  if (arrivals > barrier.pending) fail("the mbarrier at %#x has too many arrivals", address);
  barrier.bytes -= bytes, barrier.pending -= arrivals;
  advance_if_complete(barrier);
}

void mbarrier_wait(u32 address, u32 parity) {
  in_own_block(address, 8, 8);
  Mbarrier& barrier = mbarrier_at(address);
  while (barrier.parity == (parity & 1)) {
    barrier.is_awaited = true;
    suspend("mbarrier.try_wait", &barrier);
  }
}

bool is_awaited(u32 mbarrier) { return mbarrier_at(mbarrier).is_awaited; }

}  // namespace emulator
