// The GEMM by plain multiply-adds, for products with too little reuse to stage: a matrix and a few
// vectors, batches of tiny matrices, a very short K.
#include "impls/direct.cuh"
#include "mainloop/blocked_sum.cuh"

// Each pass of the loop loads K_RUNS runs of K_RUN values along K before it uses any.
constexpr int PASS_DEPTH = K_RUNS * K_RUN;

// Where the operands are one array, a result and its mirror image get the same bits, if a complex
// term's two products are added to each other first.
constexpr int TERMS_AT_ONCE = MIRRORS ? EmbeddingB::COLUMNS : 1;

// RUN elements along the contiguous axis make one aligned load. A complex value is loaded once.
template <class Element, int ROWS, bool K_MAJOR, int RUN, class Embedding>
class DirectOperand {
  static constexpr int VALUE = Embedding::IS_COMPLEX ? 2 : 1;
  static constexpr int STEP_DOWN = K_MAJOR ? Embedding::ROWS : Embedding::COLUMNS;
  static constexpr int STEP_ALONG = K_MAJOR ? Embedding::COLUMNS : Embedding::ROWS;
  // Elements of memory for each of the operand's, along the contiguous axis.
  static constexpr int SPACING = VALUE / STEP_ALONG;
  static constexpr int DOWN = (K_MAJOR ? ROWS : K_RUN) / STEP_DOWN;
  static constexpr int ACROSS = (K_MAJOR ? K_RUN : ROWS) * SPACING / RUN;
  using Run = Bits<RUN * sizeof(Element)>;

 public:
  DirectOperand(const Matrix<const Element>& matrix, const Batch& batch, const Span& rows)
      : corner_(matrix.address(batch, rows.first, 0)), matrix_(matrix), rows_(rows) {}

  struct Values {
    Run runs[DOWN][ACROSS];

    f32 at(int row, int k) const {
      const int along = (K_MAJOR ? k : row) / STEP_ALONG * VALUE + Embedding::part(row, k);
      const Run& run = runs[(K_MAJOR ? row : k) / STEP_DOWN][along / RUN];
      return Embedding::with_sign(unpack<Element>(run, along % RUN), row, k);
    }
  };

  void load(Values& values, i64 k) const {
#pragma unroll
    for (int down = 0; down < DOWN; ++down)
#pragma unroll
      for (int across = 0; across < ACROSS; ++across) {
        const Element* const from =
            K_MAJOR
                ? corner_ +
                      rows_.clamp(down * STEP_DOWN) / STEP_DOWN * STEP_DOWN * matrix_.row_stride +
                      k * SPACING + across * RUN
                : corner_ + (k + down * STEP_DOWN) * matrix_.column_stride +
                      rows_.clamp(across * RUN / SPACING) * SPACING / RUN * RUN;
        values.runs[down][across] = *reinterpret_cast<const Run*>(from);
      }
  }

 private:
  const Element* const corner_;
  const Matrix<const Element>& matrix_;
  const Span& rows_;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    KERNEL_NAME(const __grid_constant__ Arguments given) {
  const Arguments args = with_constant_sizes(given);
  run_direct(args, [&](TileAccumulators& totals, const Window& window) {
    using A = DirectOperand<ElementA, TILE_M, A_K_MAJOR, A_RUN, EmbeddingA>;
    using B = DirectOperand<ElementB, TILE_N, B_K_MAJOR, B_RUN, EmbeddingB>;
    const A a(args.a, window.batch, window.rows);
    const B b(args.b, window.batch, window.columns);
    const Range range = args.shape.k_range(window.batch);
    const Index end = range.first + range.count;
    BlockedSum acc[TILE_SIZE];
    u32 passes = 0;
#pragma unroll 1
    for (Index k = range.first + k_lane() * K_RUN; k < end; k += PASS_DEPTH * K_LANES) {
      A::Values x[K_RUNS] = {};
      B::Values y[K_RUNS] = {};
#pragma unroll
      for (int run = 0; run < K_RUNS; ++run)
        if (const int ahead = run * K_RUN * K_LANES; k + ahead < end)
          a.load(x[run], i64(k) + ahead), b.load(y[run], i64(k) + ahead);
#pragma unroll
      for (int d = 0; d < PASS_DEPTH; d += TERMS_AT_ONCE)
#pragma unroll
        for (int i = 0; i < TILE_SIZE; ++i) {
          const auto of_a = [&](int at) { return x[at / K_RUN].at(i / TILE_N, at % K_RUN); };
          const auto of_b = [&](int at) { return y[at / K_RUN].at(i % TILE_N, at % K_RUN); };
          if constexpr (TERMS_AT_ONCE == 1) {
            acc[i].add_product(of_a(d), of_b(d));
          } else {
            acc[i].partial += of_a(d) * of_b(d) + of_a(d + 1) * of_b(d + 1);
          }
        }
      if (COMPENSATED && ++passes % (SUM_BLOCK / PASS_DEPTH) == 0) {
#pragma unroll
        for (BlockedSum& sum : acc) sum.end_block();
      }
    }
#pragma unroll
    for (int i = 0; i < TILE_SIZE; ++i) totals[i / TILE_N][i % TILE_N] = acc[i].value();
  });
}
