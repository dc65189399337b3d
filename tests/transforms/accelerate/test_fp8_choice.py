"""Which products `accelerate(fp8=...)` leaves as they are, and that it says why."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import bf16, f32, like
from flax import linen
from jax import lax

import jax_nuvec as nv
from jax_nuvec.runtime import device as devices
from jax_nuvec.transforms.accelerate import fp8_choice

pytestmark = pytest.mark.usefixtures("hopper", "allow_fall_back")

LARGE = like(1024, 1024, dtype=bf16)
SIZES = np.array([512, 512], np.int32)


def products(fn, *args):
    return [record for record in nv.explain(fn)(*args) if record.k]


def assert_refused(records, reason):
    assert records
    for record in records:
        assert "float8" not in record.dtype
        assert any(x.startswith("not FP8, since") and reason in x for x in record.notes)


def under_highest(x, w):
    with jax.default_matmul_precision("highest"):
        return x @ w


@pytest.mark.parametrize("fp8", ["tensor", lambda _: "row"], ids=["recipe", "rule"])
@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, w: jnp.matmul(x, w, precision="highest"), "states its precision"),
        (lambda x, w: jnp.einsum("ij,jk", x, w, precision="high"), "states its precision"),
        (lambda x, w: jnp.dot(x, w, precision="BF16_BF16_F32"), "states its precision"),
        (under_highest, "states its precision"),
        (lambda x, w: nv.ragged_dot(x, jnp.stack([w, w]), SIZES), "ragged"),
        (lambda x, w: nv.gated_linear(x, w, w), "jax_nuvec's own"),
        (nv.matmul, "jax_nuvec's own"),
        (lambda x, w: (x.astype("i1") @ w.astype("i1")).astype(bf16), "int8"),
    ],
)
def test_what_no_recipe_takes(fn, reason, fp8):
    assert_refused(products(nv.accelerate(fn, fp8=fp8), LARGE, LARGE), reason)
    loss = nv.accelerate(lambda x, w: fn(x, w).sum(), fp8=fp8)
    assert_refused(products(jax.value_and_grad(loss), LARGE, LARGE), reason)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [((1024, 1032), "no multiple of 16"), ((512, 1024), "under 1024")],
)
def test_sizes_that_a_recipe_leaves(shape, reason):
    x, w = like(*shape, dtype=bf16), like(shape[-1], 1024, dtype=bf16)
    assert_refused(products(nv.accelerate(jnp.matmul, fp8="row"), x, w), reason)
    (record,) = products(nv.accelerate(jnp.matmul, fp8=lambda _: None), x, w)
    assert "FP8" not in str(record.notes)


def test_a_ragged_product_on_a_mesh_is_taken_only_inside_shard_map(mesh):
    def layer(x, w, **keywords):
        return lax.ragged_dot(x, w, SIZES, **keywords)

    def records(fn):
        w = like(2, 1024, 1024, dtype=bf16)
        return products(nv.accelerate(fn, fp8=lambda _: "row"), LARGE, w)

    with jax.set_mesh(mesh):
        sharding = jax.P("x") if mesh.explicit_axes else None
        assert_refused(records(lambda *x: layer(*x, out_sharding=sharding)), "inside shard_map")
        (record,) = records(jax.shard_map(layer, in_specs=jax.P(), out_specs=jax.P()))
    assert record.dtype == "float8_e4m3fn"


def test_tf32_by_accelerates_own_argument_is_for_what_fp8_leaves():
    fn = nv.accelerate(lambda x: (x @ x, x[:512] @ x), fp8="row", precision="tensorfloat32")
    with nv.options(strict=True):
        assert [x.method for x in products(fn, like(1024, 1024))] == ["row", "tf32"]


def muon_step(w, x):
    gradient = jax.jit(jax.grad(lambda w: jnp.tanh(x @ w).astype(f32).var()))(w)
    optimiser = optax.contrib.muon(1.0)
    return optimiser.update(gradient, optimiser.init(w), w)[0]


def test_a_recipe_stays_out_of_the_optimiser():
    records = products(nv.accelerate(muon_step, fp8="tensor"), LARGE, LARGE)
    assert [(x.phase, x.kernel) for x in records[:2]] == [
        ("forward", "cublaslt"),
        ("backward", "cublaslt"),
    ]
    assert_refused(records[2:], "no part of the function's derivative")


def test_a_product_that_jax_hoists_out_of_a_scan_is_part_of_the_derivative():
    def loss(w, x):
        return lax.scan(lambda y, _: (jnp.tanh(y + x @ w), None), x, length=5)[0].astype(f32).var()

    step = nv.accelerate(lambda w, x: jax.grad(loss)(w, x @ x), fp8="tensor")
    assert [(x.phase, "float8" in x.dtype) for x in products(step, LARGE, LARGE)] == [
        (None, False),
        ("forward", True),
        ("backward", True),
    ]


def test_a_rule_may_choose_by_phase():
    fn = nv.accelerate(muon_step, fp8=lambda x: "row" if x.phase != "backward" else None)
    assert {(x.phase, "float8" in x.dtype) for x in products(fn, LARGE, LARGE)} == {
        ("forward", True),
        ("backward", False),
        (None, True),
    }


@pytest.mark.parametrize(
    ("architecture", "recipe", "is_taken"),
    [
        (80, "tensor", False),
        (89, "row", True),
        (89, "block", False),
        (100, "block", False),
        (120, "tensor", False),
    ],
)
def test_a_gpu_without_the_recipe_keeps_bf16(monkeypatch, architecture, recipe, is_taken):
    card = replace(devices.TARGETS["sm_89"], name="Other", architecture=architecture)
    monkeypatch.setattr(fp8_choice, "attached_device", lambda: card)
    with nv.options(target=None):
        text = str(jax.make_jaxpr(nv.accelerate(jnp.matmul, fp8=recipe))(LARGE, LARGE))
    assert ("f8_e4m3" in text) == is_taken


def test_block_scales_on_ada_say_why():
    with nv.options(target="sm_89"):
        records = products(nv.accelerate(jnp.matmul, fp8="block"), LARGE, LARGE)
    assert_refused(records, "'block' recipe on the L40S")


@pytest.mark.filterwarnings("ignore:The Fp8DotGeneralOp is deprecated")
@pytest.mark.parametrize("fp8", [None, "tensor"])
@pytest.mark.parametrize("is_inside", [True, False], ids=["grad inside", "grad outside"])
def test_flaxs_own_fp8_is_left_to_xla(is_inside, fp8):
    dense = linen.Dense(1024, dtype=bf16, dot_general_cls=linen.Fp8DotGeneralOp)
    variables = jax.eval_shape(dense.init, jax.random.key(0), LARGE)

    def loss(variables, x):
        return jax.nn.gelu(dense.apply(variables, x)).astype(f32).var()

    if is_inside:
        step = nv.accelerate(jax.grad(loss, (0, 1)), fp8=fp8)
    else:
        step = jax.grad(nv.accelerate(loss, fp8=fp8), (0, 1))
    with nv.options(strict=True):
        records = nv.explain(step)(variables, LARGE)
    assert [x.kernel for x in records] == ["xla"] * 3
    assert "dequantised FP8" in records[0].reason


def test_fp8_by_hand_is_left_only_if_both_operands_are():
    def fn(x, w, y, scale):
        x, w = (jax.jit(lambda x: x.astype(bf16) * scale)(x) for x in (x, w))
        return jax.jit(lambda x, w: x @ w.T)(x, w), y @ w

    stored = like(1024, 1024, dtype=jnp.float8_e4m3fn)
    with nv.options(strict=True):
        both, one = nv.explain(nv.accelerate(fn))(stored, stored, LARGE, like(dtype=bf16))
    assert ("dequantised FP8" in both.reason, one.reason) == (True, None)
