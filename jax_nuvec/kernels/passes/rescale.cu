// Makes a chunk's exponentials, each against the largest logit of its span, the gradient of the
// logits, in place. A block takes a piece of one token's row, and asks for all of it at once.
#include "ptx/ptx.cuh"

#include "generated/arguments.cuh"

constexpr int RUN = 16 / sizeof(Element);
using Run = Bits<16>;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  const u32 token = blockIdx.x / u32(args.across), classes = args.classes;
  const u32 first = (blockIdx.x % u32(args.across) * RUNS * THREADS + threadIdx.x) * RUN;
  const i64 row = token * args.pitch;
  const GridDependency dependency;
  Run runs[RUNS] = {};
  f32 maxima[RUNS] = {};
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    if (const u32 column = first + run * THREADS * RUN; column < classes) {
      runs[run] = *reinterpret_cast<const Run*>(args.exponentials + row + column);
      maxima[run] = args.maxima[column / SPAN * args.tokens + token];
    }
  }
  const f32 largest = args.largest[token], factor = args.factor[token];
  const f32 at_label = args.at_label[token];
  const u32 label = args.labels[token];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const u32 column = first + run * THREADS * RUN;
    const f32 scale = factor * fast_exp(maxima[run] - largest);
    const Run gradient = round_all<Element, RUN>([&](int i) {
      const f32 scaled = factor == 0 ? 0 : unpack<Element>(runs[run], i) * scale;
      return column + i == label ? at_label : scaled;
    });
    store_if<false>(column < classes, args.gradient + row + column, gradient);
  }
}
