// mma.sync and wgmma. Each warp works out its own 16 rows of a product over 32 bytes of K.
#include "machine.h"

namespace emulator {
namespace {

constexpr int kRows = 16, kMostColumns = 256, kMostDepth = 32;

// An operand's values, K slowest.
template <int LINES>
using Values = f32[kMostDepth][LINES];
using Fragment = u32[4];

bool is_fp8(Format format) { return format == Format::e4m3 || format == Format::e5m2; }
int depth_of(Format format) { return is_fp8(format) ? 32 : format == Format::tf32 ? 8 : 16; }

// e5m2 is the upper half of an f16. So is e4m3, with one exponent bit fewer and one NaN.
inline f32 from_fp8(Format format, unsigned char bits) {
  if (format == Format::e5m2) return from_f16(bits << 8);
  return (bits & 0x7f) == 0x7f ? from_f16(0x7fff)
                               : 256 * from_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

// Element `index` of those packed at `words`.
inline f32 decode(Format format, const void* words, int index) {
  if (is_fp8(format)) return from_fp8(format, static_cast<const unsigned char*>(words)[index]);
  if (format == Format::tf32)
    return __builtin_bit_cast(f32, static_cast<const u32*>(words)[index] & ~0x1fff);
  const u16 bits = static_cast<const u16*>(words)[index];
  return format == Format::f16 ? from_f16(bits) : __builtin_bit_cast(f32, u32(bits) << 16);
}

u32 word_of(Registers registers, int index) { return *static_cast<u32*>(registers.begin()[index]); }

// A lane's register holds neighbours along K, in one half of K.
template <int LINES>
void spread(Format format, u32 word, int lane, int line, int k_half, Values<LINES>& values) {
  const int run = depth_of(format) / 8;
  for (int i = 0; i < run; ++i)
    values[(k_half * 4 + lane % 4) * run + i][line + lane / 4] = decode(format, &word, i);
}

void spread_a(Format format, const Fragment& words, int lane, Values<kRows>& a) {
  for (int i = 0; i < 4; ++i) spread(format, words[i], lane, i % 2 * 8, i / 2, a);
}

// Calls store(lane, accumulator, sum) for each result.
template <int LINES>
void multiply(const Values<kRows>& a, const Values<LINES>& b, int columns, int depth, auto store) {
  using Quad [[gnu::vector_size(16), gnu::aligned(4)]] = f32;
  for (int column = 0; column < columns; column += 8) {
    for (int row = 0; row < 8; ++row) {
      Quad upper[2] = {}, lower[2] = {};
      for (int k = 0; k < depth; ++k) {
        const Quad* const y = reinterpret_cast<const Quad*>(b[k] + column);
        upper[0] += a[k][row] * y[0], upper[1] += a[k][row] * y[1];
        lower[0] += a[k][row + 8] * y[0], lower[1] += a[k][row + 8] * y[1];
      }
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        store(row * 4 + i / 2, column / 2 + i % 2, upper[i / 4][i % 4]);
        store(row * 4 + i / 2, column / 2 + i % 2 + 2, lower[i / 4][i % 4]);
      }
    }
  }
}

struct MmaShare {
  Format format;
  Registers d, a, b, c;
};

void run_mma(void* const* shares, u32) {
  const auto of = [&](int lane) -> MmaShare& { return *static_cast<MmaShare*>(shares[lane]); };
  const Format format = of(0).format;
  Values<kRows> a;
  Values<8> b;
  for (u32 lane = 0; lane < kWarp; ++lane) {
    const Registers own = of(lane).a;
    spread_a(format, {word_of(own, 0), word_of(own, 1), word_of(own, 2), word_of(own, 3)}, lane, a);
    for (int half = 0; half < 2; ++half)
      spread(format, word_of(of(lane).b, half), lane, 0, half, b);
  }
  multiply(a, b, 8, depth_of(format), [&](int lane, int i, f32 sum) {
    *static_cast<f32*>(of(lane).d.begin()[i]) = *static_cast<f32*>(of(lane).c.begin()[i]) + sum;
  });
}

// What the lanes of a wgmma must agree on.
struct WgmmaForm {
  Format format;
  int columns;
  u64 a, b;
  int sign;
  bool accumulates, a_in_registers, a_transposed, b_transposed;
  Format a_format = format;

  bool operator==(const WgmmaForm&) const = default;
};

struct WgmmaShare {
  WgmmaForm form;
  Registers d, a;
};

// Sixteen bytes of an operand, and what they held when the wgmma started.
struct Piece {
  const char* place;
  char at_start[16];
};

struct Wgmma {
  WgmmaForm form;
  f32* sums[kWarp];
  Fragment a_registers[kWarp];
  Piece a[2 * kRows], b[2 * kMostColumns];
};

InFlight<Wgmma> wgmmas[kMostBlocks * kMostThreads / kWarp];

// A line's two halves of K follow each other; if transposed, all of K for eight lines do.
void locate(u64 descriptor, bool transposed, u32 first_line, u32 lines, Piece* pieces) {
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) << 4; };
  const u32 start = field(0), panel_bytes = field(16), eight_rows = field(32);
  if (descriptor >> 62 == 0 || descriptor >> 49 & 7)
    fail("a descriptor with a base offset, or without a swizzle, is not emulated");
  const u32 row_bytes = 256 >> (descriptor >> 62);
  for (u32 i = 0; i < 2 * lines; ++i) {
    const u32 row = transposed ? i % 16 : first_line + i / 2;
    const u32 along = transposed ? first_line * 2 + i / 16 * 16 : i % 2 * 16;
    const u32 address = start + along / row_bytes * panel_bytes + row / 8 * eight_rows +
                        row % 8 * row_bytes + along % row_bytes;
    pieces[i].place = in_own_block(self->rank << kRankShift | swizzled(address, row_bytes), 16, 16);
    memcpy(pieces[i].at_start, pieces[i].place, 16);
  }
}

// A GPU reads at any time until the wait, so whatever has changed meanwhile is NaN.
template <int LINES>
void read_pieces(Format format, const Piece* pieces, bool transposed, int lines,
                 Values<LINES>& values) {
  static constexpr u32 kSpoiled[] = {~0u, ~0u, ~0u, ~0u};
  const int run = depth_of(format) / 2, spacing = transposed ? 1 : LINES;
  for (int i = 0; i < 2 * lines; ++i) {
    const bool has_changed = memcmp(pieces[i].place, pieces[i].at_start, 16) != 0;
    const void* const words = has_changed ? static_cast<const void*>(kSpoiled) : pieces[i].place;
    f32* const first = transposed ? &values[i % 16][i / 16 * 8] : &values[i % 2 * run][i / 2];
    for (int j = 0; j < run; ++j) first[j * spacing] = decode(format, words, j);
  }
}

void finish_wgmma(const Wgmma& wgmma) {
  const WgmmaForm& form = wgmma.form;
  static Values<kRows> a;
  // The padding keeps the rows from competing for cache lines.
  static Values<kMostColumns + 16> b;
  if (form.a_in_registers) {
    for (u32 lane = 0; lane < kWarp; ++lane)
      spread_a(form.format, wgmma.a_registers[lane], lane, a);
  } else {
    read_pieces(form.a_format, wgmma.a, form.a_transposed, kRows, a);
  }
  read_pieces(form.format, wgmma.b, form.b_transposed, form.columns, b);
  multiply(a, b, form.columns, depth_of(form.format), [&](int lane, int i, f32 sum) {
    f32& total = wgmma.sums[lane][i];
    total = (form.accumulates ? total : 0) + form.sign * sum;
  });
}

void queue_wgmma(void* const* shares, u32) {
  Wgmma& wgmma = wgmmas[self->warp].start();
  wgmma.form = static_cast<WgmmaShare*>(shares[0])->form;
  for (u32 lane = 0; lane < kWarp; ++lane) {
    const WgmmaShare& share = *static_cast<WgmmaShare*>(shares[lane]);
    if (share.form != wgmma.form) fail("the lanes of a wgmma disagree on its operands");
    wgmma.sums[lane] = static_cast<f32*>(*share.d.begin());
    for (u32 i = 0; i < share.a.size(); ++i) wgmma.a_registers[lane][i] = word_of(share.a, i);
  }
  const WgmmaForm& form = wgmma.form;
  if (!form.a_in_registers)
    locate(form.a, form.a_transposed, self->index / kWarp % 4 * kRows, kRows, wgmma.a);
  locate(form.b, form.b_transposed, 0, form.columns, wgmma.b);
}

void issue_wgmma(int k, WgmmaShare own) {
  const int n = own.form.columns;
  if (k != depth_of(own.form.format) || n % 8 || n > kMostColumns || int(own.d.size()) != n / 2 ||
      own.a.size() != (own.form.a_in_registers ? 4 : 0))
    fail("no wgmma has n = %d, k = %d and these registers", n, k);
  if (own.form.format == Format::tf32 && (own.form.a_transposed || own.form.b_transposed))
    fail("wgmma cannot transpose TF32");
  if (self->index / 128 >= launch.threads / 128) fail("wgmma needs a whole warpgroup");
  for (int i = 0; self->lane == 0 && i < n / 2; ++i)
    if (own.d.begin()[i] != static_cast<f32*>(*own.d.begin()) + i)
      fail("accumulators that are not one array, in order, are not emulated");
  meet_whole_warp("wgmma.mma_async", &own, queue_wgmma);
}

}  // namespace

void reset_tensor_cores() {
  for (u32 warp = 0; warp < launch.cluster * warps_in_block(); ++warp) wgmmas[warp].clear();
}

void require_no_wgmma_in_flight() {
  if (!wgmmas[self->warp].empty()) fail("ends with a wgmma in flight");
}

void mma_sync(Format format, int k, Registers d, Registers a, Registers b, Registers c) {
  if (k != depth_of(format)) fail("mma.sync with k = %d is not emulated for this type", k);
  MmaShare own = {format, d, a, b, c};
  meet_whole_warp("mma.sync", &own, run_mma);
}

void wgmma_start(Format format, int n, int k, Registers d, u64 a, u64 b, bool accumulate,
                 int a_sign, int b_sign, bool a_transposed, bool b_transposed) {
  issue_wgmma(
      k, {{format, n, a, b, a_sign * b_sign, accumulate, false, a_transposed, b_transposed}, d});
}

void wgmma_start(Format format, int n, int k, Registers d, Registers a, u64 b, bool accumulate,
                 int a_sign, int b_sign, bool b_transposed) {
  issue_wgmma(k, {{format, n, 0, b, a_sign * b_sign, accumulate, true, false, b_transposed}, d, a});
}

void wgmma_start_fp8(Format a_format, Format b_format, int n, int k, Registers d, u64 a, u64 b,
                     bool accumulate, int a_sign, int b_sign) {
  issue_wgmma(k,
              {{b_format, n, a, b, a_sign * b_sign, accumulate, false, false, false, a_format}, d});
}

void wgmma_commit() {
  meet_whole_warp("wgmma.commit_group", nullptr,
                  [](void* const*, u32) { wgmmas[self->warp].commit(); });
}

void wgmma_wait(u32 still_running) {
  meet_whole_warp("wgmma.wait_group", &still_running, [](void* const* shares, u32) {
    // If the warp has already released a stage, the producer gets to spoil it.
    linger();
    wgmmas[self->warp].finish_all_but(*static_cast<u32*>(shares[0]), finish_wgmma);
  });
}

}  // namespace emulator
