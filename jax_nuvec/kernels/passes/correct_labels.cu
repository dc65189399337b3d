// Adds to the total of w's gradient, in place, what each label's term lost as its two operands were
// rounded. Those terms are the largest by far, so their error would be most of the gradient's.
//
// The tokens are sorted by label. A thread takes a run of features, and the first token of a label
// takes all of that label's, so the order of summation is fixed.
#include "ptx/ptx.cuh"

#include "generated/arguments.cuh"

using Run = Bits<RUN * sizeof(bf16)>;
using Sums = Vector<f32, RUN>;
constexpr int AT_ONCE = 8;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  const u64 place = u64(blockIdx.x) * THREADS + threadIdx.x, run = place % RUNS;
  const i64 first = place / RUNS;
  const GridDependency dependency;
  if (first >= args.tokens) return;
  const int label = args.sorted_labels[first];
  const auto has_label = [&](i64 i) { return i < args.tokens && args.sorted_labels[i] == label; };
  if (label < 0 || (first > 0 && has_label(first - 1))) return;
  Sums total = reinterpret_cast<const Sums*>(args.total)[u64(label) * RUNS + run];
  f32 lost[RUN] = {};
#pragma unroll 1
  for (i64 start = first; has_label(start); start += AT_ONCE) {
    Run x[AT_ONCE] = {};
    f32 factors[AT_ONCE] = {}, at_label[AT_ONCE] = {}, stored[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (!has_label(start + i)) continue;
      const u64 token = args.sorted_tokens[start + i];
      x[i] = reinterpret_cast<const Run*>(args.x)[token * RUNS + run];
      factors[i] = args.factors[token];
      at_label[i] = args.at_label[token];
      stored[i] = args.stored[token];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const Run scaled =
          round_all<bf16, RUN>([&](int j) { return unpack<bf16>(x[i], j) * factors[i]; });
#pragma unroll
      for (int j = 0; j < RUN; ++j)
        lost[j] += fmaf(at_label[i], unpack<bf16>(x[i], j), -stored[i] * unpack<bf16>(scaled, j));
    }
  }
#pragma unroll
  for (int j = 0; j < RUN; ++j) total.at[j] += *args.scale * lost[j];
  reinterpret_cast<Sums*>(args.corrected)[u64(label) * RUNS + run] = total;
}
