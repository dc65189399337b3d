// Sums, for each row of the result, the TERMS rows of the source that its indices name. A negative
// index adds nothing. A thread takes one run of columns, and adds in the indices' order, in f32.
#include "ptx/ptx.cuh"

#include "generated/arguments.cuh"

using Run = Bits<RUN * sizeof(Element)>;
constexpr int AT_ONCE = TERMS < 8 ? TERMS : 8;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  const u64 place = u64(blockIdx.x) * THREADS + threadIdx.x, row = place / RUNS;
  const GridDependency dependency;
  if (row >= u64(args.rows)) return;
  const Run* const column = reinterpret_cast<const Run*>(args.source) + place % RUNS;
  f32 sums[RUN] = {};
#pragma unroll 1
  for (int first = 0; first < TERMS; first += AT_ONCE) {
    int indices[AT_ONCE];
    Run terms[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      indices[i] = first + i < TERMS ? args.indices[row * TERMS + first + i] : -1;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (indices[i] >= 0) terms[i] = column[indices[i] * RUNS];
#pragma unroll
    for (int i = 0; i < AT_ONCE * RUN; ++i)
      sums[i % RUN] += unpack<Element>(terms[i / RUN], i % RUN);
  }
  reinterpret_cast<Run*>(args.sums)[place] =
      round_all<Element, RUN>([&](int i) { return sums[i]; });
}
