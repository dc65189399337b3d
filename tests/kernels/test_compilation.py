"""Every kernel family compiles, without spills and without serialised wgmma. Needs no GPU."""

import functools
import itertools
import re
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from checks import bf16, like
from problems import make_complex, make_problem, plan_for, thin_problem, with_groups, with_outputs

import jax_nuvec as nv
from jax_nuvec.epilogue.expression import cuda_expression
from jax_nuvec.epilogue.formula import is_heavy
from jax_nuvec.epilogue.translation import Translation
from jax_nuvec.gemm.backends.wgmma.plan import WgmmaPlan
from jax_nuvec.gemm.matrix import Packed
from jax_nuvec.gemm.packing import Packing
from jax_nuvec.gemm.planner import choose_plan
from jax_nuvec.gemm.problem import Accuracy
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.ops.cross_entropy.folding import FoldingHead
from jax_nuvec.ops.cross_entropy.problems import Head, span_for
from jax_nuvec.ops.fp8.own_kernel import OwnPlan
from jax_nuvec.ops.linalg.blocks import Copy, Factor, Finish, Substitute
from jax_nuvec.ops.linalg.system import System
from jax_nuvec.runtime.device import TARGETS
from jax_nuvec.runtime.nvrtc import compile_kernel
from jax_nuvec.runtime.program import TensorMap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed only on Linux")

H100 = TARGETS["sm_90"]
CUBE = 4096, 4096, 4096


def log_without_spills(kernel):
    log = compile_kernel(kernel).log
    assert "0 bytes stack frame, 0 bytes spill stores" in re.findall(
        r"\d+ bytes stack frame, \d+ bytes spill stores", log
    ), log
    assert "C75" not in log
    return log


def assert_compiles_cleanly(plan, device):
    for kernel in gemm_program(plan, device).kernels:
        log = log_without_spills(kernel)
        if "wgmma" in kernel.name and isinstance(hopper := plan.kernel, WgmmaPlan):
            # setmaxnreg waits forever for registers that the block was not launched with.
            producer, consumer = hopper.registers
            launched = int(re.search(r"Used (\d+) registers", log)[1]) * hopper.threads
            assert (
                producer == consumer
                or launched >= 128 * producer + (hopper.threads - 128) * consumer
            )


@pytest.mark.parametrize(
    ("problem", "method", "tile", "more"),
    [
        (make_problem("bf16", *CUBE), "native", (128, 256, 64), {"cluster": 2}),
        (make_problem("f16", *CUBE, "tt", c="full"), "native", (128, 256, 64), {}),
        (make_problem("bf16", *CUBE, "nt", result="f32", c="row"), "native", (128, 256, 64), {}),
        (make_problem("bf16", 4095, 4097, 4099), "native", (128, 256, 64), {}),
        (make_problem("bf16", *CUBE, "tn"), "native", (192, 192, 64), {"swapped": True}),
        (make_problem("bf16", *CUBE), "native", (128, 248, 64), {"swapped": True}),
        (make_problem("f16", *CUBE, c="row"), "native", (128, 232, 64), {"swapped": True}),
        (make_problem("tf32", *CUBE), "tf32", (192, 136, 32), {"swapped": True}),
        (make_problem("bf16", 16, 4096, 4096), "native", (64, 32, 128), {"splits": 2}),
        (
            make_problem("bf16", 256, 256, 64, batch=(8, 8, 8)),
            "native",
            (64, 192, 64),
            {"resident": 2},
        ),
        (make_problem("tf32", *CUBE, "nt"), "tf32", (128, 256, 32), {"cluster": 2}),
        (make_problem("tf32", *CUBE, "tn"), "tf32", (128, 256, 32), {}),
        (make_problem("f32*bf16", *CUBE, "tn"), "2xbf16", (128, 256, 32), {"cluster": 2}),
        (make_problem("f16*f32", *CUBE, "nt"), "tf32", (128, 256, 32), {}),
        (make_problem("f32", *CUBE), "3xtf32", (128, 128, 32), {}),
        (
            make_problem("f32", 64, 64, 64, "tt", batch=(4096,)),
            "3xtf32",
            (64, 64, 32),
            {"resident": 2},
        ),
        (make_problem("f32", *CUBE), "3xf16", (128, 128, 32), {"cluster": 2}),
        (make_problem("f32", 4095, 4097, 4099, c="full"), "3xf16", (128, 128, 32), {}),
        (
            make_complex(make_problem("f32", *CUBE), "c c"),
            "3xf16",
            (128, 128, 32),
            {"swapped": True},
        ),
        (
            make_complex(make_problem("f32", *CUBE, "tn"), "c* c").of_one_array(),
            "3xf16",
            (128, 128, 32),
            {},
        ),
        (
            make_problem("bf16", *CUBE, "nt").of_one_array(),
            "native",
            (192, 192, 64),
            {"cluster": 2},
        ),
    ],
)
def test_hopper_kernels(problem, method, tile, more):
    assert_compiles_cleanly(plan_for(problem, H100, "wgmma", method, tile, **more), H100)


def test_a_stage_is_freed_at_cluster_scope_with_no_more_instructions():
    plan = plan_for(make_problem("bf16", *CUBE), H100, "wgmma", "native", (128, 128, 64), cluster=2)
    (kernel,) = gemm_program(plan, H100).kernels
    (order,) = re.findall(r"mbarrier\.arrive([.\w]*)\.shared::cluster", kernel.source)
    assert order.endswith(".cluster")
    in_block_scope = replace(kernel, source=kernel.source.replace(f"arrive{order}", "arrive"))
    assert compile_kernel(kernel).cubin == compile_kernel(in_block_scope).cubin


@pytest.mark.usefixtures("hopper")
def test_the_docs_name_attention_among_strides_that_do_not_nest():
    subscripts, heads = "bqhd,bkhd->bhqk", like(8, 1024, 16, 128, dtype=bf16)
    (record,) = nv.explain(functools.partial(nv.einsum, subscripts))(heads, heads)
    (launch,) = gemm_program(choose_plan(*record._task[:3]), record._task.device).steps
    of_a = next(field for field in launch.fields if isinstance(field, TensorMap))
    axes = [axis for axis in of_a.axes if axis.extent > 1]
    assert any(y.stride_bytes < x.extent * x.stride_bytes for x, y in itertools.pairwise(axes))
    page = Path(__file__).parents[2].joinpath("docs", "architecture.md").read_text("utf-8")
    assert re.search(f"strides do not nest[^|]*{subscripts}", page)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89"])
@pytest.mark.parametrize("kind", ["f16", "bf16", "tf32", "f32"])
def test_ampere_and_ada_kernels(target, kind):
    plan = choose_plan(make_problem(kind, *CUBE), TARGETS[target])
    assert plan.choice.kernel == "mma"
    assert_compiles_cleanly(plan, TARGETS[target])


@pytest.mark.parametrize(
    ("problem", "method", "tile"),
    [
        (make_problem("tf32", *CUBE, "tn", c="full"), "tf32", (128, 256, 32)),
        (make_problem("f32", 4095, 4097, 4099, "tt", c="full"), "3xf16", (64, 128, 32)),
    ],
)
def test_ampere_kernels_that_take_every_register(problem, method, tile):
    a100 = TARGETS["sm_80"]
    assert_compiles_cleanly(plan_for(problem, a100, "mma", method, tile), a100)


@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
@pytest.mark.parametrize(
    "problem",
    [
        make_problem("bf16", 1, 4096, 4096),
        make_problem("f32", 4, 4096, 4096, "nt", c="row"),
        make_problem("f32", 8, 8, 8, batch=(262_144,)),
        make_problem("f16", 3, 3, 3, batch=(2**20,)),
        make_problem("bf16", 1, 1, 2**32, "nt"),
        make_problem("bf16", 333, 555, 77, "tn"),
        make_problem("f32", 333, 555, 777, "tt"),
        make_problem("f16", 9001, 1717, 12, "tt", c="row"),
        make_problem("f32", 5001, 6003, 16),
        make_complex(make_problem("f32", 4096, 1, 4096, c="full"), "c* c"),
    ],
)
def test_small_and_thin_products(target, problem):
    assert_compiles_cleanly(choose_plan(problem, TARGETS[target]), TARGETS[target])


@pytest.mark.parametrize(
    ("target", "problem", "kernel"),
    [
        ("sm_90", thin_problem("f32", 16, 256, 256, batch=(50_000,)), "wgmma_stacked"),
        ("sm_90", thin_problem("f32", 3, 256, 256, batch=(50_000,)), "wgmma_narrow"),
        ("sm_90", thin_problem("bf16", 5, 256, 256, batch=(50_000,)), "wgmma_narrow"),
        ("sm_90", make_problem("bf16", 197, 64, 197, batch=(768,)), "mma_realigning"),
        ("sm_90", make_problem("bf16", 197, 64, 197, batch=(769,)), "mma_realigning"),
        ("sm_90", make_problem("f16", 577, 577, 64, "nt", batch=(256,)), "shallow"),
        ("sm_90", make_problem("f16", 399, 5642, 84, "tt"), "shallow"),
        ("sm_80", make_problem("bf16", 7001, 333, 27), "shallow"),
        ("sm_86", make_problem("f16", 14395, 13490, 22, "tn"), "shallow"),
    ],
)
def test_thin_matrices_and_unaligned_rows(target, problem, kernel):
    plan = choose_plan(problem, TARGETS[target])
    assert plan.choice.kernel == kernel
    assert_compiles_cleanly(plan, TARGETS[target])


@pytest.mark.parametrize(
    ("target", "kind"), [("sm_90", "bf16"), ("sm_90", "f32"), ("sm_80", "bf16")]
)
@pytest.mark.parametrize(("axis", "layout", "shared"), [("m", "nn", "a"), ("k", "tn", "ab")])
def test_ragged_products(target, kind, axis, layout, shared):
    problem = with_groups(make_problem(kind, *CUBE, layout, batch=(4,), shared=shared), axis)
    assert_compiles_cleanly(choose_plan(problem, TARGETS[target]), TARGETS[target])


@pytest.mark.parametrize(
    ("target", "problem", "activation"),
    [
        ("sm_90", make_problem("bf16", 8192, 3072, 768, c="row"), jax.nn.gelu),
        ("sm_90", make_problem("bf16", *CUBE, c="full"), jax.nn.silu),
        ("sm_90", make_problem("f32", *CUBE, c="row"), jax.nn.gelu),
        ("sm_90", make_problem("f16", 128, 128, 65536, c="column"), jax.nn.relu),
        ("sm_90", make_problem("f32", 1, 4096, 4096, c="row"), jax.nn.silu),
        ("sm_80", make_problem("bf16", *CUBE, c="row"), jax.nn.gelu),
    ],
)
def test_common_activations(target, problem, activation):
    traced = jax.make_jaxpr(lambda total, bias: activation(total + bias))(like(), like())
    (formula,) = Translation(traced).formulas
    text = cuda_expression(formula, approximate=problem.a.dtype != "f32")
    problem = replace(with_outputs(problem, text), has_heavy_epilogue=is_heavy(formula))
    assert_compiles_cleanly(choose_plan(problem, TARGETS[target]), TARGETS[target])


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("weights", [1, 2], ids=["gelu", "gated"])
def test_kernels_that_save_their_accumulators(weights):
    layer = (
        nv.gated_linear if weights == 2 else functools.partial(nv.linear, activation=jax.nn.gelu)
    )
    operands = [like(4096, 4096, dtype=bf16)] * (1 + weights)
    (record,) = nv.explain(functools.partial(jax.vjp, layer))(*operands)
    assert_compiles_cleanly(choose_plan(*record._task[:3]), record._task.device)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("weights", [1, 2], ids=["gelu", "gated"])
def test_kernels_that_apply_a_derivative_and_recompute_the_activation(weights):
    def backward(g, w, *saved):
        y, pull_back = jax.vjp(
            jax.nn.gelu if weights == 1 else lambda x, y: jax.nn.silu(x) * y, *saved
        )
        return y, pull_back(g @ w.T)

    shapes = (8192, 1024), (4096, 1024), *[(8192, 4096)] * weights
    (record,) = nv.explain(nv.accelerate(backward))(*(like(*x, dtype=bf16) for x in shapes))
    assert record.notes == (f"writes {1 + weights} results", "ping-pong")
    assert_compiles_cleanly(choose_plan(*record._task[:3]), record._task.device)


@pytest.mark.parametrize(
    ("target", "dtype", "features", "classes"),
    [("sm_90", "bf16", 2560, 128256), ("sm_90", "f16", 768, 50257), ("sm_80", "bf16", 768, 50304)],
)
def test_the_kernels_of_a_loss(target, dtype, features, classes):
    device = TARGETS[target]
    kind = FoldingHead if dtype == "bf16" else Head
    head = kind(dtype, features, classes, True, Accuracy.EXACT, span_for(device))
    plan = choose_plan(head.logits(4096, has_softcap=False, is_stored=True), device)
    assert not plan.passes_after
    assert_compiles_cleanly(plan, device)
    assert_compiles_cleanly(choose_plan(head.gradient_of_w(4096, dtype, adds=True), device), device)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("recipe", ["row", "block"])
def test_a_gate_in_fp8(monkeypatch, recipe):
    planned = []
    monkeypatch.setattr(OwnPlan, "record", lambda own, whole, *_: planned.append(own) or whole)
    nv.explain(functools.partial(nv.gated_linear, fp8=recipe))(*[like(4096, 4096, dtype=bf16)] * 3)
    (own,) = planned
    assert_compiles_cleanly(own.plan, own.device)


def _experts(x, w, indices, fp8):
    return nv.experts(x, w, w, w, indices, x[:, :2], fp8=fp8)


def _two_layers(x, w, sizes=None, *, fp8):
    keywords = {"group_sizes": sizes, "fp8": fp8}
    return nv.linear(nv.gated_linear(x, w, w, **keywords), w, **keywords)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("recipe", "layer"),
    [
        ("row", _experts),
        ("block", _experts),
        ("block", lambda x, w, n, fp8: _two_layers(x, w[0], fp8=fp8)),
        ("row", lambda x, w, n, fp8: _two_layers(x, w, n[:8, 0], fp8=fp8)),
    ],
    ids=["experts", "quantising experts", "dense", "ragged"],
)
def test_the_derivative_of_a_gate_in_fp8(monkeypatch, recipe, layer):
    planned = []
    monkeypatch.setattr(OwnPlan, "record", lambda own, whole, *_: planned.append(own) or whole)
    step = jax.grad(lambda *x: layer(*x, recipe).sum().astype("f4"), (0, 1))
    x, w = like(8192, 1280, dtype=bf16), like(8, 1280, 1280, dtype=bf16)
    nv.explain(step)(x, w, like(8192, 2, dtype="i4"))
    (own,) = (x for x in planned if len(x.problem.inputs) > 1)
    assert not own.plan.passes_after
    assert_compiles_cleanly(own.plan, own.device)


@pytest.mark.parametrize(("axis", "layout", "shared"), [("m", "nn", "a"), ("k", "tn", "ab")])
def test_a_gate_with_gathered_rows(axis, layout, shared):
    bare = with_groups(make_problem("bf16", *CUBE, layout, batch=(4,), shared=shared), axis)
    gathering = replace(bare, gate=bare.b, groups=bare.groups._replace(gathers=True))
    assert_compiles_cleanly(choose_plan(with_outputs(gathering, "sum", "x0"), H100), H100)


@pytest.mark.parametrize(
    ("packing", "m", "target", "kernel"),
    [
        (Packing("int4", 128, "bf16", False), 16, "sm_80", "skinny"),
        (Packing("e2m1", 32, "e8m0", False), 4, "sm_90", "skinny"),
        (Packing("int8", 64, "f16", True), 32, "sm_86", "skinny"),
        (Packing("int4", 32, "f16", True), 128, "sm_90", "wgmma"),
        (Packing("int4", 128, "bf16", False), 4096, "sm_90", "wgmma"),
    ],
    ids=str,
)
def test_a_quantised_weight(packing, m, target, kernel):
    bare = make_problem("bf16", m, 14336, 4096, "nt")
    b = replace(bare.b, packed=Packed(packing))
    plan = choose_plan(replace(bare, b=b, gate=b if m < 32 else None).numbered(), TARGETS[target])
    assert plan.choice.kernel == kernel
    assert_compiles_cleanly(plan, TARGETS[target])


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_90", "f32"), ("sm_86", "f32"), ("sm_90", "c64")]
)
def test_the_kernels_of_a_diagonal_block(target, dtype):
    device, matrix = TARGETS[target], replace(make_problem("f32", *CUBE).a, dtype=dtype)
    system = System.of_cholesky(1, matrix, replace(matrix, buffer=1))
    solve, span = replace(system, triangle=matrix), range(system.block_order)
    blocks = Factor(system, matrix, span), Substitute(solve, matrix, span, span)
    for step in *blocks, Finish(system), Copy(solve, matrix, span):
        (launch,) = step.launches(device, is_last=False)
        assert launch.shared_bytes <= device.shared_bytes
        log_without_spills(launch.kernel)
