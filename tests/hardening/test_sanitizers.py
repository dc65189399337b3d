"""compute-sanitizer, from the CUDA toolkit, on random problems that use every kind of kernel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jax_nuvec as nv
from hardening import initcheck
from hardening.operations import Dice, operation_of
from hardening.plans import use_random_plans

SEEDS = 1, 5, 6, 8, 10, 40, 58, 60, 65, 80, 92, 137, 462, 562
KINDS = {
    *(f"wgmma {method}" for method in ("native", "tf32", "3xtf32", "3xf16")),
    *(f"mma {method}" for method in ("native", "tf32", "3xtf32")),
    *(f"{kernel} in parts" for kernel in ("wgmma", "mma", "direct", "row_sum")),
    *(f"quantize {scales}" for scales in ("tensor", "row", "1x128", "128x128")),
    *("ragged_step on wgmma", "ragged_step on mma", "fp8_step on cublaslt"),
    *(f"aligned 2-byte results, cluster {x}, resident {y}" for x, y in ((1, 1), (2, 1), (1, 2))),
    *("shifted 2-byte results", "shifted 4-byte results", "cublaslt 1x128 and 128x128"),
    *("elementwise on elementwise", "repacks a", "with its gate"),
}
# XLA probes the driver with calls that may fail, and Python may take a while to reach the first.
_SANITIZER_FLAGS = (
    "--report-api-errors no --launch-timeout 0 --show-backtrace device --print-limit 20"
)


class ExplainedError(Exception):
    """Stops an operation before it runs, and carries its records."""


class Explaining(Dice):
    def call(self, fn, *arrays):
        raise ExplainedError(nv.explain(fn)(*arrays))


def kinds_of(seed, monkeypatch):
    plans = use_random_plans(seed, monkeypatch)
    with pytest.raises(ExplainedError) as stopped:
        operation_of(seed)(Explaining(seed))
    for record in stopped.value.args[0]:
        yield from record.notes
        yield f"{record.kernel} {record.method}"
        yield f"{operation_of(seed).__name__} on {record.kernel}"
        if record.split_k > 1:
            yield f"{record.kernel} in parts"
    for plan in plans:
        if getattr(plan.kernel, "shifted_staging_bytes", 0):
            yield f"shifted {plan.kernel.problem.result.item_bytes}-byte results"
        if plan.choice.kernel == "wgmma" and plan.splits == 1 and plan.problem.n % 8 == 0:
            traits = plan.problem.result.item_bytes, plan.choice.cluster, plan.choice.resident
            yield "aligned {}-byte results, cluster {}, resident {}".format(*traits)


@pytest.mark.hardening
@pytest.mark.usefixtures("hopper")
def test_the_seeds_use_every_kind_of_kernel(monkeypatch):
    assert KINDS - {kind for seed in SEEDS for kind in kinds_of(seed, monkeypatch)} == set()


def sanitizer_version():
    text = subprocess.check_output(["compute-sanitizer", "--version"], text=True)
    return tuple(map(int, re.search(r"Version (\d+)\.(\d+)", text).groups()))


@pytest.mark.gpu
@pytest.mark.hardening
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool, seed):
    assert shutil.which("compute-sanitizer"), "put the CUDA toolkit's compute-sanitizer on PATH"
    sanitizer = ["compute-sanitizer", "--tool", tool, *_SANITIZER_FLAGS.split()]
    assert sanitizer_version() >= (2025, 4), "earlier versions hang or exit on cuBLASLt's FP8"
    if tool == "memcheck" and sanitizer_version() >= (2026, 2):
        sanitizer += ["--check-tensor-ops", "yes"]
    if tool == "synccheck":
        sanitizer += ["--kernel-name", "kns=nuvec"]
    file = Path(__file__).with_name("test_random_problems.py")
    test = f"{file}::test_a_random_problem_agrees_with_float64[{seed}]"
    # XLA's own pool would hide where each buffer ends, and hand out memory that is written already.
    settings = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "JAX_PLATFORMS": "cuda,cpu"}
    settings[initcheck.VARIABLE] = "1" * (tool == "initcheck")
    run = subprocess.run(
        [*sanitizer, sys.executable, "-m", "pytest", "-q", "--harden", test],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(run.stdout)
    assert run.returncode == 0
    assert "1 passed" in run.stdout
    assert "ERROR SUMMARY: 0 errors" in run.stdout
