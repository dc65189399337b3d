// The state of the cluster that is running, which the parts of the runtime share.
#pragma once
#include <cstring>
#include <vector>

#include "instructions.h"

namespace emulator {

constexpr u32 kWarp = 32, kMostThreads = 1024, kMostBlocks = 8;
constexpr int kPoison = 0xff;
// As on a GPU, a shared address holds its block's rank above its offset.
constexpr u32 kRankShift = 24, kOffsetMask = (1 << kRankShift) - 1;

struct Buffer {
  const char* start;
  u64 bytes;

  bool holds(const void* address, u64 size) const {
    const u64 offset = u64(address) - u64(start);
    return offset < bytes && size <= bytes - offset;
  }
};

// A value of `dependent_launch`: the kernel before may still be writing the operands too.
constexpr u32 kAfterXla = 2;

// launching.py packs this.
struct Launch {
  const Kernel* kernel;
  const void* argument;
  const Buffer* buffers;
  u32 buffer_count, operand_count;
  u32 blocks, threads, cluster, shared_bytes, most_shared_bytes, dependent_launch;
};

// Asynchronous work, in the groups that are committed and waited for together.
template <class Work>
class InFlight {
 public:
  Work& start() { return items_.emplace_back(Item{{}, commits_}).work; }
  void commit() { ++commits_; }
  bool empty() const { return items_.empty(); }
  void clear() { items_.clear(); }
  // Hands over the work, in order, for something else to finish.
  std::vector<Work> take_all() {
    std::vector<Work> all;
    for (const Item& item : items_) all.push_back(item.work);
    items_.clear();
    return all;
  }

  void finish_all_but(u32 groups, void (*finish)(const Work&)) {
    auto item = items_.begin();
    for (; item != items_.end() && item->group + groups < commits_; ++item) finish(item->work);
    items_.erase(items_.begin(), item);
  }

 private:
  struct Item {
    Work work;
    u64 group;
  };
  std::vector<Item> items_;
  u64 commits_ = 0;
};

// The block in the cluster, and the warp among all of the cluster's.
struct Thread {
  u32 index, rank, warp, lane;
  const char* waits_in;
  const void* waits_on;

  u32 bit() const { return 1u << lane; }
};

inline Launch launch;
inline Thread* self;
inline u32 live_threads[kMostBlocks], live_lanes[kMostBlocks * kMostThreads / kWarp];

inline u32 thread_in_cluster() { return self->warp * kWarp + self->lane; }
inline u32 warps_in_block() { return (launch.threads + kWarp - 1) / kWarp; }

// Where TMA and wgmma keep the byte at `address` of rows that are `row_bytes` long.
inline u32 swizzled(u32 address, u32 row_bytes) {
  return address ^ (address >> 3 & (row_bytes - 16));
}

// threads.cc
Buffer stacks();
void run_cluster(u32 first_block);
// Until wake(); `what` names the wait in a deadlock's report.
void suspend(const char* what, const void* on);
void wake(const void* on);
void wake_lanes(u32 warp, u32 lanes);
// Lets every other thread get as far as it can first.
void linger();

// launch.cc
void check_deadline();

// memory.cc
enum class Access { read, write, atomic };
void forget_shared_variables();
void reset_memory();
void check_global(const void* address, u64 bytes, u32 alignment, Access access);
char* in_own_block(u32 address, u32 bytes, u32 alignment);

// warps.cc. When all lanes have come, one of them calls `act` with everyone's `share`.
using Act = void (*)(void* const* shares, u32 lanes);
void meet_whole_warp(const char* instruction, void* share, Act act);
void reset_warps();
void leave_warp();

// barriers.cc
void reset_barriers();
void leave_barriers();
bool is_awaited(u32 mbarrier);
void mbarrier_complete(u32 address, u32 bytes, u32 arrivals = 0);

// copies.cc
void reset_copies();
bool deliver_awaited_load();
void require_no_copies_in_flight();

// tensor_cores.cc
void reset_tensor_cores();
void require_no_wgmma_in_flight();

}  // namespace emulator
