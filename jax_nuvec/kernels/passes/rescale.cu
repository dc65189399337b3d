// Makes a chunk's exponentials, each against the reference of its span, the gradient of the logits,
// in place. A block takes one token's row. Of a row that it `skips`, it writes only the label's.
#include "ptx/ptx.cuh"

#include "generated/arguments.cuh"

constexpr int RUN = 16 / sizeof(Element);
using Run = Bits<16>;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  const u32 token = blockIdx.x, classes = args.classes;
  const i64 row = token * args.pitch;
  const GridDependency dependency;
  const f32 largest = args.largest[token], factor = args.factor[token];
  const f32 at_label = args.at_label[token];
  const u32 label = args.labels[token];
  if (args.skips[token]) {
    store_if<false>(threadIdx.x == 0 && label < classes, args.gradient + row + label,
                    round_all<Element, 1>([&](int) { return at_label; }));
    return;
  }
#pragma unroll 1
  for (u32 first = threadIdx.x * RUN; first < classes; first += RUNS * THREADS * RUN) {
    Run runs[RUNS] = {};
    f32 references[RUNS] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      if (const u32 column = first + run * THREADS * RUN; column < classes) {
        runs[run] = *reinterpret_cast<const Run*>(args.exponentials + row + column);
        references[run] = args.references[column / SPAN * args.tokens + token];
      }
    }
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const u32 column = first + run * THREADS * RUN;
      // A reference may lie far below its span's logits, so the whole scale could underflow.
      const f32 root = fast_exp((references[run] - largest) / 2);
      const Run gradient = round_all<Element, RUN>([&](int i) {
        const f32 scaled = factor == 0 ? 0 : unpack<Element>(runs[run], i) * root * root * factor;
        return column + i == label ? at_label : scaled;
      });
      store_if<false>(column < classes, args.gradient + row + column, gradient);
    }
  }
}
