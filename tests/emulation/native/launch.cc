// Runs a grid, a cluster at a time, and reports the first fault.
#include <execinfo.h>
#include <fenv.h>

#include <cstdarg>
#include <cstdio>
#include <ctime>

#include "machine.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

// Python cannot interrupt a launch.
constexpr int kMostSeconds = 300;

char report[8192];
void* on_fault[5];
time_t deadline;

[[gnu::noinline]] void run_grid() {
  if (launch.threads > launch.kernel->most_threads)
    fail("%u threads are more than the kernel's launch bounds allow", launch.threads);
  blockDim = {launch.threads, 1, 1}, gridDim = {launch.blocks, 1, 1};
  deadline = time(nullptr) + kMostSeconds;
  forget_shared_variables();
  for (u32 first = 0; first < launch.blocks; first += launch.cluster) {
    reset_memory(), reset_warps(), reset_barriers(), reset_copies(), reset_tensor_cores();
    run_cluster(first);
  }
}

[[gnu::noinline]] bool runs_without_fault() {
  if (__builtin_setjmp(on_fault)) return false;
  run_grid();
  return true;
}

}  // namespace

// After a form feed come the offsets of the callers in the kernel's library.
void fail(const char* format, ...) {
  FILE* const text = fmemopen(report, sizeof report - 1, "w");
  if (self) fprintf(text, "block %u, thread %u: ", blockIdx.x, threadIdx.x);
  va_list values;
  va_start(values, format);
  vfprintf(text, format, values);
  va_end(values);
  fputc('\f', text);
  void* frames[24];
  const Kernel& kernel = *launch.kernel;
  for (int i = 0, count = self ? backtrace(frames, 24) : 0; i < count; ++i) {
    const char* const caller = static_cast<char*>(frames[i]) - 1;
    if (kernel.image <= caller && caller < kernel.image_end)
      fprintf(text, " %tx", caller - kernel.image);
  }
  fclose(text);
  __builtin_longjmp(on_fault, 1);
}

void check_deadline() {
  static u32 calls;
  if (++calls % (1 << 20) == 0 && time(nullptr) > deadline)
    fail("the kernel is still running after %d seconds", kMostSeconds);
}

// Null, or what went wrong.
extern "C" const char* emulate_launch(const Launch* given) {
  launch = *given, self = nullptr;
  // XLA's threads flush subnormal numbers to zero.
  fenv_t callers;
  fegetenv(&callers), fesetenv(FE_DFL_ENV);
  const bool succeeded = runs_without_fault();
  fesetenv(&callers);
  return succeeded ? nullptr : report;
}

}  // namespace emulator
