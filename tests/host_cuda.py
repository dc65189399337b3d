"""Runs epilogues' CUDA text on the CPU, with C's library in place of CUDA's.

This checks what the text computes. Only a GPU shows the errors of CUDA's own functions.
"""

import ctypes
import os
import re
import subprocess

import numpy as np

_PRELUDE = """
#include <math.h>
using f32 = float;
using u32 = unsigned;
using f16 = _Float16;
struct bf16 {
  bf16(f32 x) : bits(__builtin_bit_cast(u32, x)) {
    if (x == x) bits = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  }
  operator f32() const { return __builtin_bit_cast(f32, bits); }
  u32 bits;
};
template <class T> T narrow(f32 x) { return T(x); }
f32 widen(f32 x) { return x; }
bool is_finite(f32 x) { return isfinite(x); }
int __float_as_int(f32 x) { return __builtin_bit_cast(int, x); }
f32 __int_as_float(int x) { return __builtin_bit_cast(f32, x); }
int __float2int_rz(f32 x) { return x != x ? 0 : int(fmin(fmax(x, -0x1p31), 0x1p31 - 1)); }
#define rsqrtf(x) (1 / sqrtf(x))
f32 erfinvf(f32 y) {
  if (!(fabsf(y) < 1) || y == 0) return y == 0 ? y : fabsf(y) == 1 ? y * INFINITY : NAN;
  double x = 0;
  for (int i = 0; i < 50; ++i) x -= (erf(x) - y) / (M_2_SQRTPI * exp(-x * x));
  return x;
}

// PTX instructions. ex2 and rcp are up to two ulps off, as the GPU's may be.
f32 off(f32 x) { return isnormal(x) && x != 1 ? x * (1 - 0x1p-23f) : x; }
f32 flush(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
f32 div_full(f32 x, f32 y) { return x / y; }
f32 sqrt_approx(f32 x) { return sqrtf(x); }
f32 ex2_approx(f32 x) { return off(exp2f(x)); }
f32 ex2_approx_ftz(f32 x) { return flush(ex2_approx(flush(x))); }
f32 rcp_approx_ftz(f32 x) { return flush(off(1 / flush(x))); }
f32 max_NaN(f32 x, f32 y) { return x != x || x > y || (x == y && signbit(y)) ? x : y; }
f32 min_NaN(f32 x, f32 y) { return -max_NaN(-x, -y); }
"""
_ASSEMBLY = re.compile(r'asm\("([\w.]+)\.f32 [^"]*" : "=f"\(r\) : (.*?)\);')
_INPUTS = 3


def _as_call(assembly):
    name, operands = assembly[1].replace(".", "_"), assembly[2].replace('"f"', "")
    return f"r = {name}({operands});"


def compile_expressions(expressions, folder):
    """Returns a function of f32 arrays `x0`, `x1` and so on for each expression. The sum is 0."""
    inputs = "".join(f", x{i} = inputs[{i} * size + at]" for i in range(_INPUTS))
    functions = (
        f'extern "C" void run{index}(const f32* inputs, f32* results, int size) {{'
        f"for (int at = 0; at < size; ++at) {{ const f32 sum = 0{inputs};"
        f"results[at] = {_ASSEMBLY.sub(_as_call, text)}; }} }}\n"
        for index, text in enumerate(expressions)
    )
    path = folder / "expressions.so"
    flags = ["-x", "c++", "-std=c++20", "-ffp-contract=off", "-shared", "-fPIC", "-", "-o"]
    command = [os.environ.get("CXX", "c++"), *flags, path]
    subprocess.run(command, input=_PRELUDE + "".join(functions), text=True, check=True)
    library = ctypes.CDLL(str(path))

    def function(index):
        def run(*arrays):
            given = np.zeros((_INPUTS, arrays[0].size), np.float32)
            given[: len(arrays)] = [np.ravel(x) for x in arrays]
            results = np.empty(arrays[0].shape, np.float32)
            library[f"run{index}"](given.ctypes, results.ctypes, results.size)
            return results

        return run

    return [function(index) for index in range(len(expressions))]
