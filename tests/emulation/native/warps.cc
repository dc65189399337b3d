// The instructions that the lanes of a warp carry out together.
#include "machine.h"

namespace emulator {
namespace {

struct Meetings {
  u32 waiting;
  u32 masks[kWarp];
  const char* instructions[kWarp];
  void* shares[kWarp];
};

Meetings meetings[kMostBlocks * kMostThreads / kWarp];

bool have_all_come(const Meetings& warp, u32 lanes) {
  if (lanes & ~warp.waiting) return false;
  const char* const own = warp.instructions[self->lane];
  for (u32 lane = 0; lane < kWarp; ++lane) {
    if (!(lanes >> lane & 1)) continue;
    if (warp.masks[lane] != warp.masks[self->lane]) return false;
    if (warp.instructions[lane] != own)
      fail("is in %s while lane %u is in %s", own, lane, warp.instructions[lane]);
  }
  return true;
}

struct Exchange {
  i64 given, taken;
  u32 source_lane;
  Reduction how;
};

Exchange& exchange_of(void* share) { return *static_cast<Exchange*>(share); }

i64 combine(i64 x, i64 y, Reduction how) {
  switch (how) {
    case Reduction::add:
      return x + y;
    case Reduction::min:
      return x < y ? x : y;
    case Reduction::max:
      return x > y ? x : y;
    case Reduction::all_bits:
      return x & y;
    case Reduction::any_bits:
      return x | y;
    default:
      return x ^ y;
  }
}

struct MatrixShare {
  Registers words;
  u32 address;
  bool transpose, stores;
};

// Lane i gives the address of row i % 8 of matrix i / 8, and holds a pair of each matrix.
void move_matrices(void* const* shares, u32) {
  const auto of = [&](u32 lane) -> MatrixShare& {
    return *static_cast<MatrixShare*>(shares[lane]);
  };
  for (u32 matrix = 0; matrix < of(0).words.size(); ++matrix) {
    for (u32 row = 0; row < 8; ++row) {
      auto* const stored =
          reinterpret_cast<u16*>(in_own_block(of(matrix * 8 + row).address, 16, 16));
      for (u32 column = 0; column < 8; ++column) {
        const u32 element = of(0).transpose ? column * 8 + row : row * 8 + column;
        u16& held = static_cast<u16*>(of(element / 2).words.begin()[matrix])[element % 2];
        of(0).stores ? stored[column] = held : held = stored[column];
      }
    }
  }
}

}  // namespace

void reset_warps() {
  for (u32 warp = 0; warp < launch.cluster * warps_in_block(); ++warp) meetings[warp].waiting = 0;
}

// Lanes that have ended are not waited for.
void leave_warp() { wake_lanes(self->warp, meetings[self->warp].waiting); }

static void meet(const char* instruction, u32 mask, void* share, Act act, bool needs_all = false) {
  if (!(mask & self->bit())) fail("is not in the mask of its own %s", instruction);
  Meetings& warp = meetings[self->warp];
  warp.masks[self->lane] = mask, warp.instructions[self->lane] = instruction;
  warp.shares[self->lane] = share, warp.waiting |= self->bit();
  while (warp.waiting & self->bit()) {
    if (const u32 lanes = mask & live_lanes[self->warp]; have_all_come(warp, lanes)) {
      if (needs_all && lanes != mask) fail("%s needs a whole warp", instruction);
      if (act) act(warp.shares, lanes);
      warp.waiting &= ~lanes;
      wake_lanes(self->warp, lanes);
    } else {
      suspend(instruction, nullptr);
    }
  }
}

void meet_whole_warp(const char* instruction, void* share, Act act) {
  meet(instruction, ~0u, share, act, true);
}

void sync_warp(u32 mask) { meet("__syncwarp", mask, nullptr, nullptr); }

bool elect(u32 mask) {
  meet("elect.sync", mask, nullptr, nullptr);
  return self->lane == u32(__builtin_ctz(mask));
}

u64 shuffle(u32 mask, u64 value, u32 source_lane) {
  Exchange own = {i64(value), 0, source_lane};
  meet("a shuffle", mask, &own, [](void* const* shares, u32 lanes) {
    for (u32 left = lanes; left; left &= left - 1) {
      Exchange& lane = exchange_of(shares[__builtin_ctz(left)]);
      const bool is_defined = lanes >> lane.source_lane & 1;
      lane.taken = is_defined ? exchange_of(shares[lane.source_lane]).given : -1;
    }
  });
  return own.taken;
}

i64 reduce(u32 mask, i64 value, Reduction how) {
  Exchange own = {value, 0, 0, how};
  meet("a vote or a reduction", mask, &own, [](void* const* shares, u32 lanes) {
    const Exchange& first = exchange_of(shares[__builtin_ctz(lanes)]);
    i64 total = first.given;
    for (u32 left = lanes & (lanes - 1); left; left &= left - 1)
      total = combine(total, exchange_of(shares[__builtin_ctz(left)]).given, first.how);
    for (u32 left = lanes; left; left &= left - 1)
      exchange_of(shares[__builtin_ctz(left)]).taken = total;
  });
  return own.taken;
}

void load_matrices(Registers words, u32 address, bool transpose) {
  MatrixShare own = {words, address, transpose, false};
  meet_whole_warp("ldmatrix", &own, move_matrices);
}

void store_matrices(u32 address, Registers words, bool transpose) {
  MatrixShare own = {words, address, transpose, true};
  meet_whole_warp("stmatrix", &own, move_matrices);
}

}  // namespace emulator
