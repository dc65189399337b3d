"""`fp8=` on the fused layers, dense and ragged: each product against float64 of its operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import F32_SUM, ON_GPU, assert_close, bf16, f16, f32, like, widened
from fp8_checks import (
    FP8_SUM,
    RECIPES,
    assert_scaled_product,
    e4m3,
    e5m2,
    fp8_hardware,  # noqa: F401
    quantized,
    real,
    step_factors,
    uneven,
)

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("fp8_hardware")


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def draw(rng, *shapes, dtype=f32):
    return [(uneven(rng, shape) / 8).astype(dtype) for shape in shapes]


def step_of(layer):
    def step(cotangent, *arguments):
        y, pull_back = jax.vjp(layer, *arguments)
        return y, *pull_back(cotangent)

    return jax.jit(step)


def affine(acc, factor, addend):
    """Its slope is exact, and so is quantised as the reference's is."""
    return acc * factor + addend


def signs(rng, shape, dtype):
    return rng.choice([-2, -1, 0.5, 1], shape).astype(dtype)


@pytest.mark.parametrize(
    ("recipe", "sizes", "dtype"),
    [
        *((recipe, (35, 131, 150), f32) for recipe in RECIPES),
        *(on_gpu(x, *y) for x in RECIPES for y in [((700, 768, 1280), bf16), ((1, 48, 16), f16)]),
    ],
    ids=str,
)
def test_an_epilogue_and_all_its_gradients(rng, recipe, sizes, dtype):
    m, n, k = sizes
    x, w, addend, cotangent = draw(rng, (2, m, k), (k, n), (n,), (2, m, n), dtype=dtype)
    factor = signs(rng, (2, 1, n), dtype)
    step = step_of(lambda x, w, addend: nv.fused_matmul(x, w, affine, factor, addend, fp8=recipe))
    y, of_x, of_w, of_addend = step(cotangent, x, w, addend)
    rows, slope = x.reshape(-1, k), (cotangent * factor).reshape(-1, n)
    (a, b), for_x, for_w = step_factors(recipe, rows, w, slope)
    factors = np.broadcast_to(widened(factor), y.shape).reshape(-1, n)
    assert_scaled_product(np.reshape(y, (-1, n)), a, b, widened(addend), factors)
    assert_scaled_product(np.reshape(of_x, (-1, k)), *for_x)
    assert_scaled_product(of_w, *for_w)
    assert_close(of_addend, widened(cotangent).sum((0, 1)), abs(widened(cotangent)).sum((0, 1)))


def assert_within_roundings(actual, slopes, others, format_eps):
    """Each slope is rounded to FP8, and those errors add at random."""
    pairs = list(zip(slopes, others, strict=True))
    spread = np.sqrt(sum(np.square(a) @ np.square(b).T for a, b in pairs))
    assert_close(actual, sum(a @ b.T for a, b in pairs), spread, 1.5 * format_eps)


@pytest.mark.parametrize(
    ("recipe", "sizes", "dtype"),
    [("block", (70, 136, 144), bf16), *(on_gpu(x, (520, 1000, 640), bf16) for x in RECIPES)],
    ids=str,
)
def test_a_gate(request, rng, recipe, sizes, dtype):
    if not ON_GPU:
        request.getfixturevalue("emulated")
    m, n, k = sizes
    x, *weights, cotangent = draw(rng, (m, k), (k, n), (k, n), (m, n), dtype=dtype)
    layer = functools.partial(nv.gated_linear, activation=jnp.tanh, fp8=recipe)
    y, of_x, *of_weights = step_of(layer)(cotangent, x, *weights)
    forward, for_x, for_w = zip(
        *(step_factors(recipe, x, w, cotangent) for w in weights), strict=True
    )
    (gate, up), (of_gate, of_up) = ([f(a) @ f(b).T for a, b in forward] for f in (np.asarray, abs))
    assert_close(y, np.tanh(gate) * up, of_gate * abs(up) + of_up, FP8_SUM + 2.0**-10)
    slopes = [widened(cotangent) * x for x in (up / np.cosh(gate) ** 2, np.tanh(gate))]
    eps = float(jnp.finfo(e5m2 if recipe == "tensor" else e4m3).eps)
    assert_within_roundings(of_x, slopes, [w for _, w in for_x], eps)
    for found, slope in zip(of_weights, slopes, strict=True):
        assert_within_roundings(found.T, [slope.T], [for_w[0][0]], eps)


def by_groups(recipe, x, w, slope, sizes):
    """As `step_factors` for each group. Only a weight's scales, and blocks, are a group's own."""
    if recipe == "block":
        return [
            step_factors(recipe, x[end - size : end], own, slope[end - size : end])
            for own, size, end in zip(w, sizes, np.cumsum(sizes), strict=True)
            if size
        ]
    total, found = sum(sizes), []
    (x, _), (slope, _), for_w = step_factors(recipe, x[:total], w[0], slope[:total])
    for own, size, end in zip(w, sizes, np.cumsum(sizes), strict=True):
        rows, weights = slice(end - size, end), [real(*quantized(y, recipe)) for y in (own.T, own)]
        found += [
            [(x[rows], weights[0]), (slope[rows], weights[1]), [y[:, rows] for y in for_w]]
        ] * (size > 0)
    return found


@pytest.mark.parametrize(
    ("recipe", "sizes", "shape", "dtype", "is_emulated"),
    [
        *((recipe, (3, 0, 140, 9), (160, 40, 130), f32, False) for recipe in ("tensor", "row")),
        ("block", (3, 0, 140, 9), (160, 40, 144), bf16, True),
        *(on_gpu(x, (700, 0, 128, 1, 257), (1200, 520, 640), bf16, False) for x in RECIPES),
        on_gpu("block", (1,) * 40 + (0,) * 200, (40, 64, 48), f16, False),
    ],
    ids=lambda x: str(x)[:16],
)
def test_groups(request, rng, recipe, sizes, shape, dtype, is_emulated):
    if is_emulated and not ON_GPU:
        request.getfixturevalue("emulated")
    (m, n, k), count, total = shape, len(sizes), sum(sizes)
    x, w, addend, cotangent = draw(rng, (m, k), (count, k, n), (count, 1, n), (m, n), dtype=dtype)
    factor, w[0], x[total:], cotangent[total:] = (
        signs(rng, (m, 1), dtype),
        w[0] / 512,
        np.nan,
        np.nan,
    )

    def layer(x, w, addend):
        return nv.fused_matmul(
            x, w, affine, factor, addend, group_sizes=np.int32(sizes), fp8=recipe
        )

    y, of_x, of_w, of_addend = map(np.asarray, step_of(layer)(cotangent, x, w, addend))
    assert not any(np.any(z) for z in (y[total:], of_x[total:], of_w[np.equal(sizes, 0)]))
    factors = by_groups(recipe, x, w, cotangent * factor, sizes)
    for group, (forward, for_x, for_w) in zip(np.flatnonzero(sizes), factors, strict=True):
        rows = slice(sum(sizes[:group]), sum(sizes[: group + 1]))
        assert_scaled_product(y[rows], *forward, widened(addend[group]), widened(factor[rows]))
        assert_scaled_product(of_x[rows], *for_x)
        assert_scaled_product(of_w[group], *for_w)
        terms = widened(cotangent[rows])
        assert_close(of_addend[group, 0], terms.sum(0), abs(terms).sum(0), F32_SUM)


def _dense(x, w, bias, sizes, **keywords):
    return nv.linear(x, w[0], bias, activation=jnp.tanh, fp8="row", **keywords)


def _ragged(x, w, bias, sizes, **keywords):
    return nv.linear(x, w, bias, activation=jnp.tanh, group_sizes=sizes, fp8="row", **keywords)


def _assert_alike(actual, expected):
    """A slope at the edge between two FP8 values may go either way."""
    for own, other in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_close(own, widened(other), np.abs(widened(other)).max(), 0.01)


@pytest.mark.parametrize("layer", [_dense, _ragged])
def test_vmap_scan_and_a_checkpoint(rng, layer):
    xs, w, bias = draw(rng, (2, 16, 32), (2, 32, 16), (16,))
    sizes = np.int32([[5, 11], [16, 0]])

    def loss(w, bias, x, sizes):
        return jnp.square(layer(x, w, bias, sizes)).sum()

    def mapped(*learned):
        return jax.vmap(loss, (None, None, 0, 0))(*learned, xs, sizes).sum()

    def scanned(*learned):
        return jax.lax.map(lambda x: jax.checkpoint(loss)(*learned, *x), (xs, sizes)).sum()

    def unrolled(*learned):
        return sum(loss(*learned, *x) for x in zip(xs, sizes, strict=True))

    expected, *others = (
        jax.jit(jax.value_and_grad(fn, (0, 1)))(w, bias) for fn in (unrolled, mapped, scanned)
    )
    _assert_alike(others, [expected] * 2)


@pytest.mark.sweep
@pytest.mark.parametrize("layer", [_dense, _ragged])
def test_a_mesh_and_a_cpu_give_the_same_step(request, rng, layer, mesh):
    arrays = draw(rng, (32, 16), (32, 32), (2, 32, 16), (16,))
    layer = functools.partial(layer, sizes=np.int32([9, 20]))
    with jax.set_mesh(mesh):
        specs = [jax.P(mesh.axis_names[0])] * 2 + [jax.P()] * 2
        step = step_of(
            functools.partial(layer, out_sharding=specs[0] if mesh.explicit_axes else None)
        )
        on_mesh = step(*(jax.device_put(x, y) for x, y in zip(arrays, specs, strict=True)))
    request.getfixturevalue("real_cpu")
    _assert_alike(on_mesh, step_of(layer)(*arrays))


def test_what_runs_and_what_is_saved():
    x, w = like(256, 384, dtype=bf16), like(384, 512, dtype=bf16)
    gated = functools.partial(nv.gated_linear, fp8="block")
    records = nv.explain(step_of(gated))(like(256, 512, dtype=bf16), x, w, w)
    assert [y.kernel for y in records].count("quantize") == 5
    first, *gradients = (y for y in records if y.k)
    assert (first.kernel, "logistic" in first.epilogue, len(gradients)) == ("wgmma", True, 4)
    assert all(y.dtype == "float8_e4m3fn" for y in (first, *gradients))

    def wide_residuals(layer, *arguments):
        saved = jax.jit(lambda *x: jax.vjp(layer, *x)[1]).eval_shape(*arguments)
        return [y.shape for y in jax.tree.leaves(saved) if y.dtype == bf16]

    assert wide_residuals(gated, x, w, w) == [(256, 512)] * 2
    assert (
        wide_residuals(functools.partial(nv.linear, fp8="row"), x, w, like(512, dtype=bf16)) == []
    )


def test_explain_says_what_is_not_fused(allow_fall_back):
    def notes(target, **keywords):
        layer = functools.partial(nv.linear, **{"activation": jnp.tanh, **keywords}, fp8="tensor")
        with nv.options(target=target):
            return nv.explain(layer)(like(64, 64, dtype=bf16), like(64, 64, dtype=bf16))[-1].notes

    assert any("XLA applies the epilogue, since no FP8 kernel" in x for x in notes("sm_89"))
    assert any("XLA applies the epilogue" in x for x in notes("sm_90", activation=jnp.sort))
    assert "precision is not honoured" in notes("sm_90", precision="highest")


@pytest.mark.parametrize("sizes", [None, np.int32([2, 2])])
@pytest.mark.parametrize(
    ("dtype", "recipe", "error", "message"),
    [
        (f32, "mx", ValueError, "linear: fp8 must be one of 'tensor', 'row', 'block'; got 'mx'"),
        (f32, True, ValueError, "linear: fp8 must be one of"),
        (np.int32, "row", TypeError, "linear: with fp8, x must be .*; got int32"),
    ],
)
def test_an_error_names_the_argument(sizes, dtype, recipe, error, message):
    with pytest.raises(error, match=message):
        nv.linear(np.ones((4, 8), dtype), np.ones((2, 8, 8), dtype), group_sizes=sizes, fp8=recipe)


def _two_layers(sizes, x, w_down, *first):
    """`first` is a weight and its bias, or two weights."""
    keywords = {"group_sizes": sizes and np.int32(sizes), "fp8": "block"}
    layer = nv.gated_linear if first[0].shape == first[1].shape else nv.linear
    return nv.linear(layer(x, *first, activation=jnp.tanh, **keywords), w_down, **keywords)


@pytest.mark.sweep
@pytest.mark.parametrize("is_gated", [True, False])
@pytest.mark.parametrize("sizes", [None, (25, 0, 9)])
def test_a_derivative_is_the_epilogue_of_the_product_before_it(request, rng, sizes, is_gated):
    if is_gated and not ON_GPU:
        request.getfixturevalue("emulated")
    rows, stack = ((40,), (3,)) if sizes else ((2, 20), ())
    shapes = (*stack, 48, 32), (*stack, 32, 48), (*stack, 32, 48) if is_gated else (48,)
    cotangent, x, w_down, *first = draw(rng, (*rows, 32), (*rows, 32), *shapes, dtype=bf16)
    if sizes:
        x[sum(sizes) :] = cotangent[sum(sizes) :] = np.nan
    step, arrays = step_of(functools.partial(_two_layers, sizes)), (cotangent, x, w_down, *first)
    fused = [y for y in nv.explain(step)(*arrays) if "tanh" in y.epilogue]
    assert [(y.kernel, y.dtype) for y in fused] == [("wgmma", "float8_e4m3fn")] * 2
    _, of_x, _, *of_first = map(np.asarray, step(*arrays))

    x, of_x, cotangent = (y.reshape(40, 32) for y in (x, of_x, cotangent))
    eps, terms = float(jnp.finfo(e4m3).eps), []
    for group in np.flatnonzero(sizes) if sizes else [()]:
        own = slice(sum(sizes[:group]), sum(sizes[: group + 1])) if sizes else slice(None)
        hidden = np.zeros((len(x[own]), 48))
        a, b = step_factors("block", hidden, w_down[group], cotangent[own])[1]
        factors = [step_factors("block", x[own], w[group], hidden) for w in first[: 1 + is_gated]]
        acc, *up = (np.matmul(y[0][0], y[0][1].T) for y in factors)
        acc += 0 if is_gated else widened(first[1])
        slopes = [a @ b.T / np.cosh(acc) ** 2 * np.prod(up, 0), a @ b.T * np.tanh(acc)]
        terms.append(slopes[0])
        assert_within_roundings(of_x[own], slopes[: len(factors)], [y[1][1] for y in factors], eps)
        for found, slope, y in zip(of_first, slopes, factors, strict=False):
            assert_within_roundings(found[group].T, [slope.T], [y[2][0]], eps)
    if not is_gated:
        assert_close(of_first[1], np.vstack(terms).sum(0), abs(np.vstack(terms)).sum(0), 2.0**-7)


def test_a_cotangent_that_is_read_twice_is_written():
    def layer(x, w):
        hidden = nv.linear(x, w, activation=jnp.tanh, fp8="row")
        return nv.linear(hidden, w, fp8="row") + hidden

    records = nv.explain(step_of(layer))(*[like(64, 64, dtype=bf16)] * 3)
    assert sum("tanh" in x.epilogue for x in records) == 1


@pytest.mark.parametrize("layer", [_dense, _ragged])
def test_forward_mode_multiplies_by_the_saved_copies(rng, layer):
    shapes = (24, 32), (2, 32, 16), (16,)
    (x, w, bias), tangents = draw(rng, *shapes), draw(rng, *((2, *y) for y in shapes))
    sizes = (9, 15) if layer is _ragged else (24, 0)

    def tangent(*changes):
        return jax.jvp(functools.partial(layer, sizes=np.int32(sizes)), (x, w, bias), changes)[1]

    found, (dx, dw, of_bias) = jax.jit(jax.vmap(tangent))(*tangents), map(widened, tangents)
    factors = by_groups("row", x, w, np.zeros((24, 16)), sizes)
    for group, ((a, b), (_, saved_w), (saved_x, _)) in enumerate(factors):
        own = slice(sum(sizes[:group]), sum(sizes[: group + 1]))
        exact, size = (
            f(dx[:, own]) @ f(saved_w) + f(saved_x.T) @ f(dw[:, group]) + f(of_bias[:, None])
            for f in (np.asarray, abs)
        )
        assert_close(found[:, own], exact / np.cosh(a @ b.T + bias) ** 2, size, FP8_SUM + 2.0**-18)


def test_reverse_over_reverse_that_quantises_nothing_twice(rng):
    x, w, bias, cotangent = draw(rng, (8, 16), (1, 16, 16), (16,), (8, 16))

    def of_bias(cotangent):
        y, pull_back = jax.vjp(lambda bias: _dense(x, w, bias, None), bias)
        return pull_back(cotangent)[0].sum(), y

    found, y = jax.jit(jax.grad(of_bias, has_aux=True))(cotangent)
    assert_close(found, 1 - widened(y) ** 2, np.ones(y.shape), 2.0**-18)
