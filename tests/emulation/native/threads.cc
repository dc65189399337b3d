// Runs a cluster's threads as fibers. A warp keeps the processor for as long as it can use it.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>

#include "machine.h"

namespace emulator {
namespace {

// Not a power of two, or the tops of all stacks would compete for the same cache lines.
constexpr u64 kStackBytes = (128 << 10) + 4096 + 192;
constexpr u32 kFibers = kMostBlocks * kMostThreads;

// swapcontext makes a system call, so it only sets fibers up, and jumps switch between them.
using Place = void* [5];
struct Fiber : Thread {
  Place beginning, paused;
  bool exists, has_begun;
};

Fiber fibers[kFibers];
Place scheduler;
u32 runnable[kFibers / kWarp], warp_count;
std::vector<Thread*> lingering;

[[noreturn, gnu::noipa]] void jump(Place place) { __builtin_longjmp(place, 1); }

[[gnu::noipa]] void switch_to(Place to, Place from) {
  if (!__builtin_setjmp(from)) jump(to);
}

[[noreturn, gnu::noipa]] void run_thread() {
  launch.kernel->run(launch.argument);
  --live_threads[self->rank], live_lanes[self->warp] &= ~self->bit();
  runnable[self->warp] &= ~self->bit();
  require_no_copies_in_flight(), require_no_wgmma_in_flight();
  leave_warp(), leave_barriers();
  jump(scheduler);
}

void mark_beginning(u32 index) {
  if (__builtin_setjmp(fibers[index].beginning)) run_thread();
  jump(scheduler);
}

[[gnu::noipa]] void create_fiber(u32 index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {const_cast<char*>(stacks().start) + index * kStackBytes, 0, kStackBytes};
  makecontext(&context, reinterpret_cast<void (*)()>(mark_beginning), 1, index);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
  fibers[index].exists = true;
}

bool run_warp(u32 warp, u32 first_block) {
  if (!runnable[warp]) return false;
  while (runnable[warp]) {
    Fiber& fiber = fibers[warp * kWarp + __builtin_ctz(runnable[warp])];
    self = &fiber, threadIdx.x = fiber.index, blockIdx.x = first_block + fiber.rank;
    void** const place = fiber.has_begun ? fiber.paused : fiber.beginning;
    fiber.has_begun = true;
    switch_to(place, scheduler);
  }
  self = nullptr;
  return true;
}

bool resume_lingering() {
  if (lingering.empty()) return false;
  wake_lanes(lingering.front()->warp, lingering.front()->bit());
  lingering.erase(lingering.begin());
  return true;
}

void require_all_ended(u32 first_block) {
  char waits[4096];
  u32 used = 0;
  for (u32 warp = 0; warp < warp_count && used < sizeof waits - 128; ++warp) {
    if (!live_lanes[warp]) continue;
    const Thread& thread = fibers[warp * kWarp + __builtin_ctz(live_lanes[warp])];
    used += snprintf(waits + used, 128, "\n  block %u, thread %u waits in %s",
                     first_block + thread.rank, thread.index, thread.waits_in);
  }
  if (used) fail("deadlock%s", waits);
}

}  // namespace

Buffer stacks() {
  static void* const start = mmap(nullptr, kFibers * kStackBytes, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (start == MAP_FAILED) fail("there is no room for the threads' stacks");
  return {static_cast<char*>(start), kFibers * kStackBytes};
}

void suspend(const char* what, const void* on) {
  self->waits_in = what, self->waits_on = on;
  runnable[self->warp] &= ~self->bit();
  check_deadline();
  switch_to(scheduler, static_cast<Fiber*>(self)->paused);
  self->waits_on = nullptr;
}

void wake_lanes(u32 warp, u32 lanes) { runnable[warp] |= lanes; }

void wake(const void* on) {
  for (u32 i = 0; i < warp_count * kWarp; ++i)
    if (fibers[i].waits_on == on) wake_lanes(i / kWarp, 1u << i % kWarp);
}

void linger() {
  lingering.push_back(self);
  suspend("its turn", nullptr);
}

void run_cluster(u32 first_block) {
  warp_count = launch.cluster * warps_in_block();
  lingering.clear();
  for (u32 warp = 0; warp < warp_count; ++warp) {
    const u32 rank = warp / warps_in_block(), first = warp % warps_in_block() * kWarp;
    live_threads[rank] = launch.threads, runnable[warp] = 0;
    for (u32 lane = 0; lane < kWarp; ++lane) {
      Fiber& fiber = fibers[warp * kWarp + lane];
      if (!fiber.exists) create_fiber(warp * kWarp + lane);
      static_cast<Thread&>(fiber) = {first + lane, rank, warp, lane};
      fiber.has_begun = false;
      if (fiber.index < launch.threads) runnable[warp] |= fiber.bit();
    }
    live_lanes[warp] = runnable[warp];
  }
  for (bool moved = true; moved || resume_lingering() || deliver_awaited_load();) {
    moved = false;
    for (u32 warp = 0; warp < warp_count; ++warp) moved |= run_warp(warp, first_block);
  }
  require_all_ended(first_block);
}

}  // namespace emulator
