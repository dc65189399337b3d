// The GEMM for a short K and unaligned rows, which mostly writes. It shifts an operand in place of
// the result, so the accumulators go straight to memory as whole sectors.
//
// Rows that are PERIOD apart start equally far into a sector. A warp keeps such rows of A in
// registers, and goes along the staged B from as far to the left of the tile. It loads A's rows
// itself if they are K-major, in whole pieces of 16 bytes. Otherwise the block STAGES_A too.
#include "epilogue/epilogue.cuh"
#include "generated/arguments.cuh"
#include "generated/sizes.cuh"
#include "loader/whole_k.cuh"

// A lane stores RUN neighbouring results at a time, and the four lanes of a row a CHUNK.
constexpr int RUN = 16 / sizeof(Result), CHUNK = 4 * RUN, SECTOR = 2 * RUN;
constexpr int WARP_TILES = TILE_M / PERIOD / 16, COLUMNS = SECTOR + TILE_N;

// The order of K is free, so a lane takes one piece of each panel, for two mma.sync.
using Piece = Vector<f32, 4>;
using StagedB = WholeK<COLUMNS, B_K_MAJOR, B_RUN>;
using StagedA = WholeK<STAGES_A ? TILE_M : 1, A_K_MAJOR, A_RUN>;

// B from SECTOR columns to the left of the tile, and then any A. All their loads overlap.
inline void stage_operands(const Arguments& args, const Tile& tile, u32 stage) {
  const Shape& shape = args.shape;
  const StagedB b(args.b, tile.batch, tile.column - SECTOR, shape.n, shape.k, stage);
  if constexpr (STAGES_A)
    StagedA(args.a, tile.batch, tile.row, shape.m, shape.k, stage + StagedB::BYTES).finish();
  b.finish();
  async_copy::commit();
}

inline void wait_for_stage() {
  async_copy::wait<0>();
  __syncthreads();
}

// Stores the elements from FIRST on that lie within the `columns`, in the fewest aligned parts.
template <int FIRST = 0, int COUNT = RUN>
void store_inside(const Span& columns, u32 left, Result* to, const Bits<16>& run) {
  struct Parts {
    Bits<COUNT * sizeof(Result)> at[RUN / COUNT];
  };
  if (columns.has(left + FIRST) & columns.has(left + FIRST + COUNT - 1)) {
    store_if<false>(true, to + FIRST, __builtin_bit_cast(Parts, run).at[FIRST / COUNT]);
  } else if constexpr (COUNT > 1) {
    store_inside<FIRST, COUNT / 2>(columns, left, to, run);
    store_inside<FIRST + COUNT / 2, COUNT / 2>(columns, left, to, run);
  }
}

// Every PERIOD-th row of a tile, from row `top`.
class Stripe {
  static constexpr int OWN_ROWS = 2 * WARP_TILES;

 public:
  Stripe(const Arguments& args, const Window& window, u32 top, u32 stage)
      : args_(args), window_(window), top_(top) {
    const ElementA* const corner = args.a.address(window.batch, window.rows.first, 0);
#pragma unroll
    for (int i = 0; i < OWN_ROWS * PANELS; ++i) {
      const u32 row = window.rows.clamp(own_row(i / PANELS));
      const u32 k = i % PANELS * PANEL + lane_index() % 4 * PIECE;
      // A plain copy would leave the words where they were loaded, to be moved for each mma.sync.
      const u32 mask = k < u32(args.shape.k) ? ~0u : 0;
      const auto piece =
          STAGES_A
              ? shared::at<Bits<16>>(stage + StagedB::BYTES + StagedA::offset(row, k))
              : *reinterpret_cast<const Bits<16>*>(corner + row * args.a.row_stride + (k & mask));
#pragma unroll
      for (int word = 0; word < 4; ++word)
        of_a_[i / PANELS / 2][i % PANELS * 2 + word / 2][word % 2 * 2 + i / PANELS % 2] =
            __uint_as_float(and_or(piece.at[word], mask, 0));
    }
  }

  void write(Index column, u32 stage) const {
    const Matrix<Result>& result = args_.results[0];
    const Result* const start = result.address(window_.batch, window_.rows.first + top_, column);
    const u32 shift = u64(start) / sizeof(Result) % SECTOR, lane = lane_index();
    i64 next = start - result.data + lane / 4 * PERIOD * result.row_stride + lane % 4 * RUN - shift;
    // This order of B's columns leaves a lane with neighbouring results.
    u32 from =
        stage + StagedB::offset(SECTOR - shift + lane / 8 * RUN + lane / 4 % 2, lane % 4 * PIECE);
    // In the window. It is negative if the chunk starts before the row.
    int left = int(column - window_.columns.first) - int(shift);
    const int end = min(left + TILE_N, int(window_.columns.inside));
#pragma unroll 1
    for (; left < end; left += CHUNK, next += CHUNK, from += StagedB::offset(CHUNK, 0))
      write_chunk(left, next, from);
  }

 private:
  u32 own_row(int index) const { return top_ + (index * 8 + lane_index() / 4) * PERIOD; }

  void write_chunk(int chunk, i64 offset, u32 from) const {
    const u32 left = chunk + lane_index() % 4 * RUN;
    Bits<16> runs[OUTPUTS][OWN_ROWS];
#pragma unroll
    for (int pair = 0; pair < RUN / 2; ++pair) {
      f32 acc[WARP_TILES][4] = {};
      multiply(acc, from + StagedB::offset(2 * pair, 0));
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i)
        for_each_output([&](auto output) {
          const auto words = round_all<Result, 2>([&](int j) {
            return args_.epilogue(output, acc[i / 2][i % 2 * 2 + j], window_, own_row(i),
                                  left + 2 * pair + j);
          });
#pragma unroll
          for (int j = 0; j < 8 / RUN; ++j)
            runs[output.VALUE][i].at[pair * 8 / RUN + j] = words.at[j];
        });
    }
    const bool is_whole = chunk >= 0 && chunk + CHUNK <= int(window_.columns.inside);
    const auto for_each_run = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < OUTPUTS * OWN_ROWS; ++i) {
        const int output = i / OWN_ROWS, row = i % OWN_ROWS;
        const i64 down = row * 8 * PERIOD * args_.results[0].row_stride;
        visit(window_.rows.has(own_row(row)), args_.results[output].data + offset + down,
              runs[output][row]);
      }
    };
    if (is_whole) {
      for_each_run([](bool exists, Result* to, const Bits<16>& run) {
        store_if<EVICT_RESULT_FIRST>(exists, to, run);
      });
    } else {
      for_each_run([&](bool exists, Result* to, const Bits<16>& run) {
        if (exists) store_inside(window_.columns, left, to, run);
      });
      __syncwarp();
    }
  }

  void multiply(f32 (&acc)[WARP_TILES][4], u32 from) const {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const Piece of_b = shared::at<Piece>(from + StagedB::offset(0, panel * PANEL));
#pragma unroll
      for (int i = 0; i < 2 * WARP_TILES; ++i) {
        const int tile = i % WARP_TILES, half = i / WARP_TILES;
        mma_sync<ElementA>(acc[tile], of_a_[tile][2 * panel + half], of_b.at + 2 * half);
      }
    }
  }

  const Arguments& args_;
  const Window& window_;
  const u32 top_;
  Fragment of_a_[WARP_TILES][2 * PANELS];
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Arguments given) {
  extern __shared__ __align__(128) char memory[];
  const Arguments args = with_constant_sizes(given);
  const Tile tile = args.schedule.tile_by_rows<TILE_M, TILE_N>(args.shape, blockIdx.x);
  const Window window(args.shape,
                      {tile.row, tile.column - min(tile.column, Index(SECTOR)), tile.batch});
  const GridDependency dependency;
  const u32 stage = shared_address(memory);
  stage_operands(args, tile, stage);
  if constexpr (STAGES_A) wait_for_stage();
#pragma unroll 1
  for (u32 first = 0; first < PERIOD; first += THREADS / WARP) {
    const Stripe stripe(args, window, first + warp_index(), stage);
    if (!STAGES_A && first == 0) wait_for_stage();
    stripe.write(tile.column, stage);
  }
}
