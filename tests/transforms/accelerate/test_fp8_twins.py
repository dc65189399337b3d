"""Higher derivatives and transposes of the FP8 products that have a twin without FP8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import like
from fp8_checks import fp8_hardware  # noqa: F401
from jax import lax
from jax.experimental import checkify

import jax_nuvec as nv
from jax_nuvec.jaxprs.inlining import TWINNED
from jax_nuvec.transforms.accelerate import fp8_choice

pytestmark = pytest.mark.usefixtures("fp8_hardware")

SIZES = np.int32([9, 11])
SHAPES = (23, 16), (2, 16, 16)
"""An odd number of rows, three of them past the groups."""
BY_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


@pytest.fixture(autouse=True)
def _small_products_count(monkeypatch):
    monkeypatch.setattr(fp8_choice, "_SMALLEST_SIZE", 8)


def draw(rng):
    return tuple(rng.standard_normal(x, np.float32) / 3 for x in SHAPES)


def gradient(layer):
    return jax.grad(lambda *arrays: jnp.sin(layer(*arrays)).sum(), (0, 1))


def forward_over_reverse(layer, arrays, direction):
    return jax.jvp(gradient(layer), arrays, direction)[1]


def reverse_over_reverse(layer, arrays, direction):
    return jax.vjp(gradient(layer), *arrays)[1](direction)


def hessian(layer, arrays, direction):
    def along(steps):
        return jnp.sin(layer(*(arrays[i] + steps[i] * direction[i] for i in (0, 1)))).sum()

    return [jax.hessian(along)(jnp.zeros(2))]


def transpose(layer, arrays, direction):
    return jax.linear_transpose(functools.partial(layer, arrays[0]), arrays[1])(direction[0])


def transpose_of_pull_back(layer, arrays, direction):
    result, pull_back = jax.vjp(layer, *arrays)
    return jax.linear_transpose(pull_back, result)(direction)


def transpose_of_pull_back_in_weight(layer, arrays, direction):
    def pulled_back(w):
        return jax.vjp(lambda x: layer(x, w), arrays[0])[1](direction[0])[0]

    return jax.linear_transpose(pulled_back, arrays[1])(arrays[0])


def transpose_of_tangent_in_weight(layer, arrays, direction):
    def tangent(w):
        return jax.jvp(lambda x: layer(x, w), arrays[:1], direction[:1])[1]

    return jax.linear_transpose(tangent, arrays[1])(arrays[0])


def transpose_of_normal_operator(layer, arrays, direction):
    """As a linear solver's derivative takes it. It reads the forward pass's value."""

    def normal(x):
        result, pull_back = jax.vjp(lambda x: layer(x, arrays[1]), x)
        return pull_back(result)[0]

    return jax.linear_transpose(normal, arrays[0])(direction[0])


def dense(x, w):
    return x @ w[0]


def gated(x, w):
    return jnp.tanh(x @ w[0] + w[1, 0]) * (x @ w[1])


def scanned(x, w):
    """The weight is a constant of the loop, so JAX hoists its quantisation."""
    step = jax.jit(lambda h, _: (jnp.tanh(h @ w[0]), None))
    return lax.scan(step, x, length=2)[0]


def through_a_ref(x, w):
    return dense(jax.new_ref(x)[...], w)


def beside_a_ref(x, w):
    return dense(x, w) * jax.new_ref(jnp.ones(()))[...]


def mapped(x, w):
    """A `scan` gives the forward pass real zeros for cotangents."""
    return lax.map(lambda w: ragged(x, w), jnp.stack([w, 2 * w])).sum(0)


def deep(x, w):
    """The second product's residual depends on `w`, and its pull-back in x does not."""
    return (x @ w[0]) @ np.triu(np.ones((16, 16), np.float32))


def ragged(x, w):
    return lax.ragged_dot(x, w, SIZES)


def by_groups(x, w):
    """JAX's own ragged product has no second derivative in reverse mode."""
    return jnp.concatenate([x[:9] @ w[0], x[9:20] @ w[1], 0 * x[20:]])


LAYERS = {
    "dense": (dense, dense),
    "ref": (through_a_ref, dense),
    "beside a ref": (beside_a_ref, dense),
    "deep": (deep, deep),
    "mapped": (mapped, lambda *x: 3 * by_groups(*x)),
    "gated": (gated, gated),
    "scan": (scanned, scanned),
    "ragged": (ragged, by_groups),
    "ragged epilogue": (lambda *x: jnp.tanh(ragged(*x)), lambda *x: jnp.tanh(by_groups(*x))),
    "ragged sum": (
        lambda x, w: w * lax.ragged_dot_general(x, x, SIZES, BY_ROWS),
        lambda x, w: w * jnp.stack([x[s].T @ x[s] for s in np.s_[:9, 9:20]]),
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "derive"),
    [
        ("dense", hessian),
        ("dense", transpose),
        ("ref", forward_over_reverse),
        ("gated", forward_over_reverse),
        ("scan", reverse_over_reverse),
        ("ragged", transpose),
        ("ragged", transpose_of_pull_back),
        ("ragged epilogue", reverse_over_reverse),
        ("ragged sum", forward_over_reverse),
    ],
)
def test_they_match_the_unquantised_expression(rng, name, derive):
    (layer, plain), given = LAYERS[name], (draw(rng), draw(rng))
    traced = jax.jit(functools.partial(derive, nv.accelerate(layer, fp8="row"))).trace(*given)
    assert derive is transpose or "nuvec_quantize" in str(traced.jaxpr)
    expected = jax.jit(functools.partial(derive, plain))(*given)
    for x, y in zip(traced.lower().compile()(*given), expected, strict=True):
        # FP8 costs a few per cent, and a dropped term far more.
        assert np.linalg.norm(x - y) < 0.1 * np.linalg.norm(y)


def under_checkify(layer):
    return lambda *arrays: checkify.checkify(layer)(*arrays)[1]


@pytest.mark.parametrize(
    ("name", "around", "derive"),
    [
        ("deep", jax.jit, transpose_of_pull_back_in_weight),
        ("ragged", jax.checkpoint, transpose_of_tangent_in_weight),
        ("mapped", jax.jit, transpose_of_normal_operator),
        ("beside a ref", jax.jit, transpose),
        ("ragged", under_checkify, transpose),
    ],
)
def test_a_transpose_in_an_operand_runs_without_fp8_and_says_so(rng, name, around, derive):
    (layer, plain), given = LAYERS[name], (draw(rng), draw(rng))
    ours = functools.partial(derive, around(nv.accelerate(layer, fp8="row")))
    (found,), (expected,) = (jax.jit(x)(*given) for x in (ours, functools.partial(derive, plain)))
    # TF32's error, and a tenth of FP8's.
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)
    notes = [" ".join(x.notes) for x in nv.explain(ours)(*given) if x.k]
    assert notes
    assert all("not FP8, since it is part of a transpose" in x for x in notes)


def test_a_transpose_in_the_epilogue_input_that_alone_has_a_tangent(rng):
    (x, w), (given, _) = draw(rng), draw(rng)
    layer = nv.accelerate(lambda scale: ragged(x, w) * scale, fp8="row")
    transposed = jax.linear_transpose(lambda y: jax.jvp(layer, [y], [x[1]])[0], x[0])
    (found,), expected = jax.jit(transposed)(given), (by_groups(x, w) * given).sum(0)
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def test_a_product_without_a_twin_refuses_such_a_transpose():
    arrays = like(32, 16), like(*SHAPES[1])
    derive = functools.partial(transpose_of_normal_operator, nv.accelerate(dense, fp8="row"))
    with pytest.raises(NotImplementedError, match="cannot be transposed in an operand"):
        jax.eval_shape(derive, arrays, arrays)


@pytest.mark.parametrize("is_inside", [False, True])
def test_checkify_finds_no_fault_with_the_padding_of_groups(rng, is_inside):
    def gradients(sizes, x, w):
        def layer(x, w):
            return lax.ragged_dot(x, w, sizes)

        if is_inside:
            return nv.accelerate(gradient(layer), fp8="row")(x, w)
        return gradient(nv.accelerate(layer, fp8="row"))(x, w)

    step, arrays = jax.vmap(gradients, (0, None, None)), draw(rng)
    error, found = jax.jit(checkify.checkify(step, checkify.index_checks))(SIZES[None], *arrays)
    assert error.get() is None
    for x, y in zip(found, jax.jit(gradient(by_groups))(*arrays), strict=True):
        assert np.linalg.norm(x[0] - y) < 0.1 * np.linalg.norm(y)


@pytest.mark.parametrize("layer", [dense, ragged])
def test_a_gradient_outside_has_three_products_in_fp8(layer):
    step = gradient(nv.accelerate(layer, fp8="row"))
    records = [x for x in nv.explain(step)(*(like(*x) for x in SHAPES)) if x.k]
    assert [(x.phase, "float8" in x.dtype) for x in records] == [
        ("forward", True),
        *[("backward", True)] * 2,
    ]


@pytest.mark.parametrize(("rows", "fp8"), [(32, "row"), (23, lambda _: "row")])
def test_what_the_first_release_ran_in_fp8_has_no_twin(rows, fp8):
    traced = jax.make_jaxpr(nv.accelerate(dense, fp8=fp8))(like(rows, 16), like(*SHAPES[1]))
    assert "nuvec_quantize" in str(traced)
    assert TWINNED not in str(traced)


def test_a_product_in_a_call_that_the_first_release_did_not_enter_has_one():
    arrays, before = (like(32, 16), like(*SHAPES[1])), jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        traced = jax.make_jaxpr(gradient(nv.accelerate(jax.checkpoint(dense), fp8="row")))(*arrays)
    finally:
        jax.config.update("jax_remat3", before)
    assert TWINNED in str(traced)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_an_epilogue_has_second_derivatives_in_its_own_inputs(rng, is_ragged):
    """Its product has no twin."""
    x, w, bias = (rng.standard_normal(x, np.float32) / 3 for x in ((32, 16), (2, 16, 16), (2, 16)))

    def total(bias, **fp8):
        if is_ragged:
            return nv.linear(x, w, bias, activation=jnp.tanh, group_sizes=SIZES, **fp8).sum()
        return nv.accelerate(lambda b: jnp.tanh(jnp.dot(x, w[0]) + b), **fp8)(bias[0]).sum()

    ours, plain = (
        jax.jit(jax.hessian(functools.partial(total, fp8=y)))(bias) for y in ("row", None)
    )
    assert 0 < np.linalg.norm(ours - plain) < 0.05 * np.linalg.norm(plain)
