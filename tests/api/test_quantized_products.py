"""A `QuantizedWeight` in each product, under each transformation."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import F32_SUM, ON_GPU, assert_close, bf16, f16, f32, like, normal, widened
from numpy.testing import assert_array_equal
from weights import KINDS, draw, draw_act_order

import jax_nuvec as nv
from jax_nuvec import QuantizedWeight

SIZES = np.int32([2, 0, 3])
CHOICES, SHARES = np.int32([[0, 2], [1, 0], [2, 2], [1, 3], [0, 1]]), np.full((5, 2), 0.5, f32)


def _by_group(x, w):
    return np.einsum("mk,mkn->mn", x, w.repeat(SIZES, 0))


def _experts(x, gate, up, down):
    each = (x @ gate + 1) * (x @ up) @ down
    return np.einsum("emn,me->mn", each, (CHOICES[..., None] == np.arange(3)).mean(1))


# Ours, a polynomial for float64, each weight's axes, and how many roundings a term may pass.
PRODUCTS = {
    "matmul": (lambda x, w: x @ w, np.matmul, ["kn"], 1),
    "stack": (nv.matmul, np.matmul, ["ekn"], 1),
    "linear": (
        lambda x, w: nv.linear(x, w, jnp.ones(w.shape[1], x.dtype), activation=jnp.square),
        lambda x, w: (x @ w + 1) ** 2,
        ["kn"],
        2,
    ),
    "fused_matmul": (
        lambda x, w: nv.fused_matmul(x, w, lambda s, y: 2 * s + y, x[:, :1]),
        lambda x, w: 2 * x @ w + x[:, :1],
        ["kn"],
        1,
    ),
    "gated_linear": (
        functools.partial(nv.gated_linear, activation=lambda s: s + 1),
        lambda x, gate, up: (x @ gate + 1) * (x @ up),
        ["kn", "kn"],
        2,
    ),
    "ragged_dot": (lambda x, w: nv.ragged_dot(x, w, SIZES), _by_group, ["ekn"], 1),
    "gate in groups": (
        functools.partial(nv.gated_linear, activation=lambda s: s + 1, group_sizes=SIZES),
        lambda x, gate, up: (_by_group(x, gate) + 1) * _by_group(x, up),
        ["ekn", "ekn"],
        2,
    ),
    "experts": (
        lambda x, *w: nv.experts(x, *w, CHOICES, SHARES, activation=lambda s: s + 1),
        _experts,
        ["ekn", "ekn", "enk"],
        7,
    ),
    "scan": (
        lambda x, w: jax.lax.scan(lambda _, w: (None, x @ w), None, w)[1],
        np.matmul,
        ["ekn"],
        1,
    ),
    "vmap": (jax.vmap(nv.linear, (None, 0)), np.matmul, ["ekn"], 1),
    "vmap of x": (jax.vmap(nv.matmul, (0, None)), np.matmul, ["kn"], 1),
}
OF_GROUPS = "ragged_dot", "gate in groups", "experts"


def drawn(draw_one, name, k, n):
    sizes = {"e": 3, "k": k, "n": n}
    return zip(*(draw_one([sizes[x] for x in axes]) for axes in PRODUCTS[name][2]), strict=True)


def assert_right(name, x, quantized, exact):
    ours, polynomial, _, roundings = PRODUCTS[name]
    actual, wide = jax.jit(ours)(x, *quantized), widened(x)
    assert actual.dtype == x.dtype
    tolerance = roundings * (F32_SUM + float(jnp.finfo(x.dtype).eps) / 2)
    sizes = polynomial(abs(wide), *map(abs, exact))
    assert_close(actual, polynomial(wide, *exact), sizes, tolerance)
    # Long sums cancel, so the bound on each element is loose.
    if actual.size > 16:
        error = np.linalg.norm(widened(actual) - polynomial(wide, *exact))
        assert error <= 4 * tolerance * np.linalg.norm(widened(actual))


@pytest.mark.parametrize("seed", range(33 if ON_GPU else 11))
def test_random_products_agree_with_float64(rng, seed):
    dice, name = random.Random(seed), list(PRODUCTS)[seed % len(PRODUCTS)]
    kind = KINDS[(seed + 3 * (seed // len(PRODUCTS))) % len(KINDS)]
    k, n = (dice.choice([dice.randint(1, 300), 32 * dice.randint(1, 12)]) for _ in range(2))
    m = 5 if name in OF_GROUPS else dice.choice([1, dice.randint(2, 40), dice.randint(41, 200)])
    dtype = dice.choice([bf16, bf16, f16, f16, f32])
    print(name, kind, m, n, k, dtype)
    x = (normal(rng, (m, k)) / np.sqrt(k)).astype(dtype)
    assert_right(name, x, *drawn(functools.partial(draw, rng, kind), name, k, n))


@pytest.mark.parametrize("name", ["gated_linear", "ragged_dot", "scan"])
def test_act_order(rng, name):
    x = normal(rng, (5, 136), bf16)
    assert_right(name, x, *drawn(functools.partial(draw_act_order, rng), name, 136, 32))


@pytest.mark.usefixtures("real_cpu")
@pytest.mark.parametrize("name", ["matmul", "gated_linear"])
def test_act_order_sums_in_f32_through_lax(rng, name):
    x = normal(rng, (5, 1024), bf16)
    assert_right(name, x, *drawn(functools.partial(draw_act_order, rng), name, 1024, 32))


def abstract(*shape):
    return jax.eval_shape(lambda w: QuantizedWeight.quantize(w, "int4"), like(*shape, dtype=bf16))


def abstract_act_order(*leading, k=1024, n=1024):
    words = (like(*leading, *x, dtype="int32") for x in ((k // 8, n), (k // 128, n // 8), (k,)))
    qweight, qzeros, g_idx = words
    scales = like(*leading, k // 128, n, dtype=f16)
    return jax.eval_shape(QuantizedWeight.from_gptq, qweight, scales, qzeros, g_idx)


def test_a_gate_with_act_order_is_two_decoding_products():
    w = abstract_act_order()
    records = nv.explain(nv.gated_linear)(like(4, 1024, dtype=f16), w, w)
    assert [x.kernel for x in records] == ["skinny"] * 2


def test_explain_says_where_act_order_is_not_decoded():
    first, _ = nv.explain(nv.ragged_dot)(like(5, 1024, dtype=f16), abstract_act_order(3), SIZES)
    assert first.kernel == "dequantize"
    assert "act-order" in " ".join(first.notes)


@pytest.mark.parametrize("product", [nv.matmul, lambda x, w: nv.gated_linear(x, w, w)])
def test_act_order_does_not_hide_a_wrong_k(product):
    with pytest.raises(TypeError, match="last axis must match"):
        jax.eval_shape(product, like(4, 1000), abstract_act_order())


def test_eager_calls_are_cached_and_read_each_weight(rng):
    x, (w, _) = normal(rng, (2, 64), bf16), draw(rng, KINDS[1], (2, 64, 8))
    first, second = w
    expected = jax.jit(nv.matmul)(x, second)
    assert not np.array_equal(x @ first, expected)
    with jax.no_tracing(True):
        assert_array_equal(x @ second, expected, strict=True)
    assert_array_equal(jnp.asarray(x) @ second, expected, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: nv.dot_general(x, w, (((1,), (0,)), ((), ()))),
        lambda x, w: nv.einsum("mk,kn->mn", x, w),
        lambda x, w: nv.einsum("mk,kn,nl->ml", x, w, x),
        lambda x, w: nv.einsum(x, [0, 1], w, [1, 2]),
        nv.gemm,
        nv.fp8.matmul,
        lambda x, w: nv.linear_cross_entropy(x, w, jnp.arange(32)),
        lambda x, w: nv.matmul(w, x),
        lambda x, w: nv.linear(x, x, w),
        lambda x, w: w @ x,
        lambda x, w: np.asarray(w),
    ],
)
def test_other_places_say_what_takes_one(call):
    with pytest.raises(TypeError, match=r"cannot be a QuantizedWeight.*gated_linear.*dequantize"):
        jax.eval_shape(call, like(32, 32), abstract(32, 32))


def _layer(x, w):
    return jnp.tanh(nv.linear(x, w, activation=jax.nn.silu))


def _scanned(layer):
    return lambda x, w: jax.lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]


SAVES_DOTS = nv.checkpoint_policy(jax.checkpoint_policies.dots_saveable)
# With the weight's leading axes.
NETWORKS = {
    "plain": (_layer, ()),
    "jit": (jax.jit(_layer), ()),
    "remat": (jax.checkpoint(_layer, policy=SAVES_DOTS), ()),
    "gate": (lambda x, w: nv.gated_linear(x, w, w), ()),
    "scan": (_scanned(_layer), (3,)),
    "scan of jit and remat": (_scanned(jax.jit(jax.checkpoint(_layer))), (3,)),
    "scan with one weight": (lambda x, w: _scanned(lambda x, _: _layer(x, w))(x, SIZES), ()),
    "ragged": (lambda x, w: nv.gated_linear(x, w, w, group_sizes=SIZES), (3,)),
    "experts": (lambda x, w: nv.experts(x, w, w, w, CHOICES, SHARES), (3,)),
}


@pytest.mark.parametrize(
    ("name", "has_order"), [*((x, False) for x in NETWORKS), ("gate", True), ("ragged", True)]
)
def test_a_backward_pass_keeps_no_dequantised_weight(name, has_order):
    (network, leading), size = NETWORKS[name], 256
    w = (
        abstract_act_order(*leading, k=size, n=size)
        if has_order
        else abstract(*leading, size, size)
    )
    x = like(5, size, dtype=bf16)
    kept = jax.eval_shape(lambda x, w: jax.vjp(lambda x: network(x, w), x)[1], x, w)
    floats = [y for y in jax.tree.leaves(kept) if jnp.issubdtype(y.dtype, jnp.floating)]
    assert 0 < max(y.size for y in floats) < size * size


@pytest.mark.parametrize("name", ["gated_linear", "scan", "experts"])
def test_the_gradient_is_that_of_the_dequantised_weight(rng, name):
    (ours, polynomial, *_), x = PRODUCTS[name], normal(rng, (5, 32))
    make = draw_act_order if name == "gated_linear" else lambda rng, x: draw(rng, KINDS[1], x)
    quantized, exact = drawn(functools.partial(make, rng), name, 32, 32)
    product = jax.jit(jax.checkpoint(ours))
    actual = jax.jit(jax.grad(lambda x, *w: product(x, *w).sum()))(x, *quantized)
    # A small imaginary step gives a polynomial's derivative.
    steps = 1e-20j * np.eye(x.size).reshape(-1, *x.shape)
    expected = np.reshape([polynomial(x + y, *exact).sum().imag * 1e20 for y in steps], x.shape)
    assert_close(actual, expected, np.full(x.shape, abs(expected).max()), 2**-14)


@pytest.mark.parametrize(
    "derivative",
    [
        jax.grad,
        functools.partial(jax.grad, allow_int=True),
        jax.value_and_grad,
        jax.jacrev,
        jax.jacfwd,
        lambda f: jax.grad(jax.jit(f)),
    ],
)
def test_the_weights_own_gradient_is_refused(derivative):
    def loss(parameters, x):
        return (x @ parameters["w"] @ parameters["adapter"]).sum()

    parameters = {"w": abstract(32, 8), "adapter": like(8, 2)}
    with pytest.raises(TypeError, match=r"with respect to a weight.*adapter"):
        jax.eval_shape(derivative(loss), parameters, like(2, 32))


@pytest.mark.parametrize(
    "make",
    [
        lambda w: QuantizedWeight.quantize(w, "int4"),
        jax.jit(lambda w: QuantizedWeight.quantize(w, "fp8")),
        lambda w: QuantizedWeight.from_values(np.ones((32, 8), np.int8), w[:1]),
        lambda w: QuantizedWeight.from_values(w.astype(jnp.float8_e4m3fn), 1.0),
        lambda w: QuantizedWeight.from_awq(np.ones((32, 1), np.int32), w[:1], np.int32([[0]])),
    ],
)
def test_a_gradient_through_the_making_of_a_weight_is_refused(make):
    def loss(x, w, hold=lambda w: w):
        return (x @ make(hold(w))).sum()

    given = like(2, 32), like(32, 8)
    with pytest.raises(TypeError, match=r"through the making.*stop_gradient"):
        jax.eval_shape(jax.grad(loss, 1), *given)
    jax.eval_shape(jax.grad(jax.jit(loss)), *given)
    jax.eval_shape(jax.grad(functools.partial(loss, hold=jax.lax.stop_gradient), (0, 1)), *given)
