"""compute-sanitizer, from the CUDA toolkit, on random problems that use every kind of kernel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jax_nuvec as nv
from hardening import initcheck
from hardening.operations import Dice, fp8_expert_layer, operation_of, ragged_step
from hardening.plans import use_random_plans
from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.runtime import cubins, custom_call
from jax_nuvec.runtime.program import Launch

_KERNELS = Path(nv.__file__).with_name("kernels")
# A file's opening comment shows that a kernel's source includes it.
_OPENINGS = {
    x.relative_to(_KERNELS).as_posix(): x.read_text("utf-8").partition("\n#")[0]
    for x in _KERNELS.rglob("*.cu*")
}

SEEDS = (
    1,
    5,
    6,
    8,
    9,
    10,
    12,
    40,
    58,
    60,
    65,
    80,
    92,
    137,
    462,
    562,
    2003,
    2007,
    2009,
    2014,
    2033,
    2050,
    2045,
    2506,
    2518,
    2761,
    2800,
    2802,
    2825,
    2950,
    2960,
    *(992, 2192, 2808, 2844),
    *(3051, 3059, 3064),
    *(3250, 3253, 3254, 3255, 3258, 3263, 3266, 3288),
    *(3650, 3658, 3664, 3668, 3682, 3701),
    *(3851, 3858, 3862, 4010),
)
KINDS = {
    *_OPENINGS,
    *BACKENDS,
    *METHODS,
    *(f"wgmma {method}" for method in ("native", "tf32", "3xtf32", "3xf16")),
    *(f"mma {method}" for method in ("native", "tf32", "3xtf32", "3xf16")),
    *(f"{kernel} in parts" for kernel in ("wgmma", "mma", "direct", "row_sum")),
    *(f"quantize {scales}" for scales in ("tensor", "row", "1x128", "128x128")),
    *("ragged_step on wgmma", "ragged_step on mma", "fp8_step on cublaslt"),
    *(f"aligned 2-byte results, cluster {x}, resident {y}" for x, y in ((1, 1), (2, 1), (1, 2))),
    *("shifted 2-byte results", "shifted 4-byte results", "cublaslt 1x128 and 128x128"),
    *("elementwise on elementwise", "repacks a", "with its gate", "outer fma"),
    *(f"{x} by 3xf16" for x in ("ill_scaled_matmul", "complex_gemm", "gram")),
    *(f"gram on {kernel}" for kernel in ("wgmma", "mma", "direct")),
    *("wgmma 2xbf16", "two_dtypes by tf32", "ping-pong", "writes 3 results", "staged inputs"),
    *("gathers its rows", "sums two products", "expert_layer on gather_sum", "ragged K in parts"),
    *(f"reductions by {x}" for x in ("wgmma", "a pass")),
    *(f"{x}: one triangle, mirrored" for x in ("symmetric", "Hermitian")),
    *("cholesky 3xf16", "triangular_solve 3xtf32", "triangular_solve in parts", "in place"),
    *("skinny e4m3/128", "skinny e2m1/32", "skinny in parts", "wgmma int4/32"),
    *("quantized_layer on dequantize", "fp8_fused_step on wgmma", "fp8_expert_layer on wgmma"),
    *(f"{verb} 2 of its results" for verb in ("measures", "quantises")),
    *(f"wgmma_{x} {y}" for x in ("stacked", "narrow") for y in ("native", "3xtf32")),
    *("mma_realigning native", "shallow native", "a peeled K", "a peeled K in parts"),
    *(f"shallow stages {x} {y}" for x in "AB" for y in ("transposed", "by elements", "by runs")),
    *(
        "stream-K after whole tiles",
        "nuvec_decompose in clusters",
        "mma 3xf16 in parts",
        "staged words",
        "a fine width",
    ),
}
# XLA probes the driver with calls that may fail, and Python may take a while to reach the first.
_SANITIZER_FLAGS = (
    "--report-api-errors no --launch-timeout 0 --show-backtrace device --print-limit 20"
)
# Flags and XLA's allocator. Its own pool hands out memory that is written already, and only
# CUDA's asynchronous one shows where each buffer ends.
_TOOLS = {
    "memcheck": ("--track-stream-ordered-races no", "cuda_async"),
    "initcheck": ("", "platform"),
    "synccheck": ("--kernel-name kns=nuvec", "platform"),
}
_PLANTED = """
import sys, jax
from jax_nuvec.runtime import custom_call, device
from jax_nuvec.runtime.program import Address, Kernel, Launch, Program

source = f'extern "C" __global__ void planted(int* to) {{ {sys.argv[1]}; }}'
kernel = Kernel("planted", source, device.attached_device().architecture)
program = Program((Launch(kernel, (Address(0),), blocks=1, threads=1),))
result = jax.ShapeDtypeStruct((256,), "int32")
jax.jit(lambda: custom_call.run_program("nuvec_gemm", program, [], result))().block_until_ready()
"""


class ExplainedError(Exception):
    """Stops an operation before it runs, and carries its records."""


class Explaining(Dice):
    def call(self, fn, *arrays):
        # A new function, so that no later call finds this lowering, which has no code.
        jax.jit(lambda *x: fn(*x)).trace(*arrays).lower(lowering_platforms=("cuda",))
        raise ExplainedError(nv.explain(fn)(*arrays))


def note_launches(monkeypatch):
    """Returns a list that they are added to as they are lowered. Nothing is compiled."""
    launches, run_program = [], custom_call.run_program

    def noting(target, program, *rest):
        launches.extend(x for x in program.steps if isinstance(x, Launch))
        return run_program(target, program, *rest)

    monkeypatch.setattr(custom_call, "run_program", noting)
    monkeypatch.setattr(cubins, "cubins_for", lambda kernels: dict.fromkeys(kernels, b""))
    return launches


def kinds_of(seed, monkeypatch):
    plans, launches = use_random_plans(seed, monkeypatch), note_launches(monkeypatch)
    with pytest.raises(ExplainedError) as stopped:
        operation_of(seed)(Explaining(seed))
    for record in stopped.value.args[0]:
        yield from record.notes
        yield f"{record.kernel} {record.method}"
        yield f"{operation_of(seed).__name__} on {record.kernel}"
        yield f"{operation_of(seed).__name__} by {record.method}"
        if record.split_k > 1:
            yield f"{record.kernel} in parts"
            yield f"{record.kernel} {record.method} in parts"
    for launch in launches:
        yield from (name for name, text in _OPENINGS.items() if text in launch.kernel.source)
        if launch.cluster > 1:
            yield f"{launch.kernel.name} in clusters"
    for plan in plans:
        yield from (plan.choice.kernel, plan.choice.method.name)
        operands = plan.kernel.workspace.a, plan.kernel.workspace.b
        if plan.choice.kernel == "mma" and any(
            x.dtype == "f32" and not x.is_row_major for x in operands
        ):
            yield "staged words"
        if plan.choice.kernel == "wgmma" and plan.choice.tile.n % 16:
            yield "a fine width"
        if getattr(plan.kernel, "peeled_depth", 0):
            yield "a peeled K" + " in parts" * (plan.splits > 1)
        for side, operand, run in zip(
            "AB", operands, getattr(plan.kernel, "runs", ()), strict=False
        ):
            way = {1: "by elements", 8: "by pieces"}.get(run, "by runs")
            yield f"shallow stages {side} {way if operand.is_row_major else 'transposed'}"
        if plan.problem.is_ragged_in_k and plan.splits > 1:
            yield "ragged K in parts"
        if plan.choice.stream_k and plan.kernel.add_tail.tail.whole_tiles:
            yield "stream-K after whole tiles"
        if plan.problem.reductions:
            yield f"reductions by {'a pass' if plan.passes_after else plan.choice.kernel}"
        if getattr(plan.kernel, "shifted_staging_bytes", 0):
            yield f"shifted {plan.kernel.problem.result.item_bytes}-byte results"
        if getattr(plan.kernel, "staged_inputs", None):
            yield "staged inputs"
        if plan.choice.kernel == "wgmma" and plan.splits == 1 and plan.problem.n % 8 == 0:
            traits = plan.problem.result.item_bytes, plan.choice.cluster, plan.choice.resident
            yield "aligned {}-byte results, cluster {}, resident {}".format(*traits)


@pytest.mark.hardening
@pytest.mark.usefixtures("hopper")
def test_the_seeds_use_every_kind_of_kernel():
    assert len(set(_OPENINGS.values())) == len(_OPENINGS)
    missing = set(KINDS)
    for seed in SEEDS:
        with pytest.MonkeyPatch.context() as monkeypatch:
            missing -= set(kinds_of(seed, monkeypatch))
    assert missing == set()


def sanitizer_version():
    text = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
    return tuple(map(int, re.search(r"Version (\d+)\.(\d+)", text).groups()))


def sanitized(tool, *arguments, checks_tma=False):
    """Runs Python with these arguments."""
    assert shutil.which("compute-sanitizer"), "put the CUDA toolkit's compute-sanitizer on PATH"
    assert sanitizer_version() >= (2025, 4), "earlier versions hang or exit on cuBLASLt's FP8"
    flags, allocator = _TOOLS[tool]
    if checks_tma and tool == "memcheck" and sanitizer_version() >= (2026, 2):
        flags += " --check-tensor-ops yes"
    settings = {"XLA_PYTHON_CLIENT_ALLOCATOR": allocator, "JAX_PLATFORMS": "cuda,cpu"}
    settings[initcheck.VARIABLE] = "1" * (tool == "initcheck")
    sanitizer = f"compute-sanitizer --tool {tool} {_SANITIZER_FLAGS} {flags}".split()
    run = subprocess.run(
        [*sanitizer, sys.executable, *arguments],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(run.stdout)
    return run


@pytest.mark.gpu
@pytest.mark.hardening
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("tool", _TOOLS)
def test_the_sanitizer_finds_nothing(tool, seed):
    file = Path(__file__).with_name("test_random_problems.py")
    test = f"{file}::test_a_random_problem_agrees_with_float64[{seed}]"
    # The optional check of TMA refuses the overlapping axes of a ragged K's tensor maps.
    checks_tma = operation_of(seed) not in (ragged_step, fp8_expert_layer)
    run = sanitized(tool, "-m", "pytest", "-q", "--harden", test, checks_tma=checks_tma)
    assert run.returncode == 0
    assert "1 passed" in run.stdout
    assert "ERROR SUMMARY: 0 errors" in run.stdout


@pytest.mark.gpu
@pytest.mark.hardening
@pytest.mark.parametrize(
    ("tool", "statement", "report"),
    [
        ("memcheck", "to[256] = 1", "Invalid __global__ write"),
        ("initcheck", "to[0] = to[1]", "Uninitialized __global__ memory read"),
    ],
)
def test_the_sanitizer_finds_a_planted_fault(tool, statement, report):
    assert report in sanitized(tool, "-c", _PLANTED, statement).stdout
