// cp.async and TMA. A load spoils its target at once, and every copy ends as late as it may.
#include <list>

#include "machine.h"

namespace emulator {
namespace {

constexpr u32 kMostAxes = 5, kMapMark = 0x70616d74;

struct Copy {
  char* to;
  const char* from;
  u32 bytes, present_bytes;
};

// launching.py packs this.
struct TensorMap {
  char* start;
  u64 extents[kMostAxes], strides[kMostAxes];
  u32 box[kMostAxes], rank, item_bytes, row_bytes;
  u16 is_swizzled, rounds_to_tf32;
  u32 mark;

  u32 rows() const { return box[1] * box[2] * box[3] * box[4]; }
  u32 box_bytes() const { return rows() * row_bytes; }
};
static_assert(sizeof(TensorMap) == 128);

struct Box {
  TensorMap map;
  int corner[kMostAxes];
  u32 address, barrier;
};

InFlight<Copy> copies[kMostBlocks * kMostThreads];
InFlight<Box> stores[kMostBlocks * kMostThreads];
std::vector<Box> loads;

// A thread's copies, and the mbarrier at which it arrives once they have landed.
struct Arrival {
  std::vector<Copy> copies;
  u32 barrier;
};
std::list<Arrival> arrivals;

void finish_copy(const Copy& copy) {
  memset(copy.to, 0, copy.bytes);
  if (copy.present_bytes) memcpy(copy.to, copy.from, copy.present_bytes);
}

Box describe_box(u64 map, Coordinates corner, u32 address) {
  Box box = {*reinterpret_cast<const TensorMap*>(map), {}, address};
  if (map % 64 || box.map.mark != kMapMark) fail("TMA is given no tensor map");
  if (corner.size() != box.map.rank)
    fail("TMA is given %zu coordinates for %u axes", corner.size(), box.map.rank);
  memcpy(box.corner, corner.begin(), corner.size() * sizeof(int));
  if (address % 128) fail("shared address %#x is misaligned for TMA", address);
  if (box.corner[0] * box.map.item_bytes % 16) fail("a box starts at a misaligned column");
  return box;
}

// Null for a row that lies outside the tensor.
char* global_row(const Box& box, u32 row) {
  char* found = box.map.start;
  for (u32 axis = 1; axis < box.map.rank; row /= box.map.box[axis++]) {
    const u64 at = i64(box.corner[axis]) + row % box.map.box[axis];
    if (at >= box.map.extents[axis]) return nullptr;
    found += at * box.map.strides[axis];
  }
  return found;
}

// Calls visit(shared, global, bytes) for each 16 bytes of a box, of which `bytes` are in the
// tensor.
void for_each_piece(const Box& box, Access access, auto visit) {
  const TensorMap& map = box.map;
  char* const shared = in_cluster(box.address, map.box_bytes());
  const i64 left = i64(box.corner[0]) * map.item_bytes, width = map.extents[0] * map.item_bytes;
  for (u32 row = 0; row < map.rows(); ++row) {
    char* const global = global_row(box, row);
    for (u32 along = 0; along < map.row_bytes; along += 16) {
      const i64 at = left + along;
      const u32 bytes = !global || at < 0 || at >= width ? 0 : width - at < 16 ? width - at : 16;
      if (bytes) check_global(global + at, bytes, 16, access);
      const u32 plain = box.address + row * map.row_bytes + along;
      const u32 address = map.is_swizzled ? swizzled(plain, map.row_bytes) : plain;
      visit(shared + int(address - box.address), global + at, bytes);
    }
  }
}

u32 to_tf32_ties_even(u32 bits) {
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return (is_nan ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff;
}

void finish_load(const Box& box) {
  for_each_piece(box, Access::read, [&](char* shared, const char* global, u32 bytes) {
    u32 words[4] = {};
    if (bytes) memcpy(words, global, bytes);
    if (box.map.rounds_to_tf32)
      for (u32& word : words) word = to_tf32_ties_even(word);
    memcpy(shared, words, sizeof words);
  });
  mbarrier_complete(box.barrier, box.map.box_bytes());
}

void finish_store(const Box& box) {
  for_each_piece(box, Access::write, [](const char* shared, char* global, u32 bytes) {
    if (bytes) memcpy(global, shared, bytes);
  });
}

}  // namespace

void reset_copies() {
  for (u32 i = 0; i < launch.cluster * warps_in_block() * kWarp; ++i)
    copies[i].clear(), stores[i].clear();
  loads.clear(), arrivals.clear();
}

void require_no_copies_in_flight() {
  if (!stores[thread_in_cluster()].empty()) fail("ends with a TMA store in flight");
  for (const Box& load : loads)
    if (!live_threads[load.address >> kRankShift]) fail("ends with a TMA load in flight");
}

void copy_start(u32 to, u64 from, u32 bytes, u32 present_bytes) {
  const Copy copy = {in_own_block(to, bytes, bytes), reinterpret_cast<char*>(from), bytes,
                     present_bytes};
  if (present_bytes > bytes) fail("cp.async reads %u bytes for %u", present_bytes, bytes);
  // As compute-sanitizer does, though the GPU reads only what is present.
  if (present_bytes) check_global(copy.from, bytes, bytes, Access::read);
  memset(copy.to, kPoison, bytes);
  copies[thread_in_cluster()].start() = copy;
}

void copy_commit() { copies[thread_in_cluster()].commit(); }

void copy_wait(u32 still_running) {
  copies[thread_in_cluster()].finish_all_but(still_running, finish_copy);
}

void copy_arrive(u32 barrier) {
  in_own_block(barrier, 8, 8);
  arrivals.push_back({copies[thread_in_cluster()].take_all(), barrier});
}

void tma_load(u32 to, u64 map, Coordinates corner, u32 barrier) {
  Box box = describe_box(map, corner, to);
  if (to >> kRankShift != barrier >> kRankShift) fail("a box and its mbarrier are in two blocks");
  check_global(box.map.start, 1, 1, Access::read);
  memset(in_cluster(to, box.map.box_bytes()), kPoison, box.map.box_bytes());
  box.barrier = barrier;
  loads.push_back(box);
}

void tma_multicast(u32 to, u64 map, Coordinates corner, u32 barrier, u16 blocks) {
  for (u32 rank = 0; blocks >> rank; ++rank)
    if (blocks >> rank & 1)
      tma_load(address_in_block(to, rank), map, corner, address_in_block(barrier, rank));
}

// One at a time, so that a barrier that expects too few bytes lets its readers start too soon.
bool deliver_awaited_load() {
  for (auto load = loads.begin(); load != loads.end(); ++load) {
    if (!is_awaited(load->barrier)) continue;
    finish_load(*load);
    loads.erase(load);
    return true;
  }
  for (auto arrival = arrivals.begin(); arrival != arrivals.end(); ++arrival) {
    if (!is_awaited(arrival->barrier)) continue;
    for (const Copy& copy : arrival->copies) finish_copy(copy);
    mbarrier_complete(arrival->barrier, 0, 1);
    arrivals.erase(arrival);
    return true;
  }
  return false;
}

void tma_store(u64 map, Coordinates corner, u32 from) {
  const Box box = describe_box(map, corner, from);
  in_own_block(from, box.map.box_bytes(), 1);
  for (int at : box.corner)
    if (at < 0) fail("a TMA store starts at a negative coordinate");
  stores[thread_in_cluster()].start() = box;
}

void tma_commit() { stores[thread_in_cluster()].commit(); }

void tma_wait(u32 still_running) {
  stores[thread_in_cluster()].finish_all_but(still_running, finish_store);
}

}  // namespace emulator
