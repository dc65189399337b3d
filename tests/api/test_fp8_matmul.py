"""`fp8.matmul` and `fp8.dot_general`: each product against float64 of its quantised operands."""

import collections
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import bf16, f16, f32, import_nnx, like
from fp8_checks import (
    RECIPES,
    assert_scaled_product,
    assert_step,
    e4m3,
    fp8_hardware,  # noqa: F401
    step,
    step_factors,
    uneven,
)
from jax import lax

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("fp8_hardware")


def layer(recipe):
    return functools.partial(nv.fp8.matmul, recipe=recipe)


def draw(rng, m, n, k, dtype=f32, batch=()):
    shapes = (*batch, m, k), (k, n), (*batch, m, n)
    return [(uneven(rng, shape) / 8).astype(dtype) for shape in shapes]


def kernels(fn, *args):
    return collections.Counter(record.kernel for record in nv.explain(fn)(*args))


@pytest.mark.parametrize(
    ("recipe", "sizes", "dtype"),
    [
        *((recipe, (70, 131, 150), f32) for recipe in RECIPES),
        *(
            pytest.param(recipe, sizes, dtype, marks=pytest.mark.gpu)
            for recipe in RECIPES
            for sizes, dtype in [((512, 768, 1280), bf16), ((72, 48, 16), f16)]
        ),
    ],
    ids=str,
)
def test_all_three_products(rng, recipe, sizes, dtype):
    operands = draw(rng, *sizes, dtype, batch=(2,))
    assert_step(jax.jit(functools.partial(step, layer(recipe)))(*operands), recipe, *operands)


def test_a_cpu_computes_the_same_step(rng, real_cpu):
    operands = draw(rng, 5, 131, 150, bf16)
    assert_step(step(layer("block"), *operands), "block", *operands)


@pytest.mark.parametrize("recipe", RECIPES)
def test_sizes_that_cublaslt_refuses_and_zeros(recipe):
    run = jax.jit(functools.partial(step, layer(recipe)))
    x, w, cotangent = np.ones((3, 1368), f32), np.ones((1368, 5), f32), np.ones((3, 5), f32)
    for actual, expected in zip(run(x, w, cotangent), (1368, 5, 3), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3)
    for actual in run(0 * x, w, 0 * cotangent):
        np.testing.assert_array_equal(actual, 0)
    for value in np.inf, np.nan:
        x[1, 200] = value
        y, _, dw = map(np.asarray, run(x, w, cotangent))
        assert np.isnan(y[1]).all()
        assert np.isnan(dw[200]).all()
        np.testing.assert_allclose(y[0], np.nan if recipe == "tensor" else 1368, rtol=1e-3)


@pytest.mark.parametrize(("turns_x", "turns_w"), [(False, True), (True, False)])
def test_transposed_operands_are_not_copied(rng, turns_x, turns_w):
    def stored(x, w):
        return x.T if turns_x else x, w.T if turns_w else w

    numbers = ((1 - turns_x,), (int(turns_w),)), ((), ())
    product = functools.partial(nv.fp8.dot_general, dimension_numbers=numbers, recipe="block")
    x, w, cotangent = draw(rng, 20, 131, 150)
    run = jax.jit(functools.partial(step, product))
    y, *gradients = run(*stored(x, w), cotangent)
    assert_step((y, *stored(*gradients)), "block", x, w, cotangent)
    assert "transpose[" not in str(run.trace(*stored(x, w), cotangent).jaxpr)


def test_batch_axes_in_any_place(rng):
    x, w = uneven(rng, (5, 2, 4, 8)), uneven(rng, (8, 7, 2, 4))
    numbers = ((3, 2), (0, 3)), ((1,), (2,))
    y = jax.jit(lambda x, w: nv.fp8.dot_general(x, w, numbers, recipe="row"))(x, w)
    for i, actual in enumerate(np.asarray(y)):
        left, right = (
            x[:, i].swapaxes(1, 2).reshape(5, 32),
            w[:, :, i].swapaxes(1, 2).reshape(32, 7),
        )
        assert_scaled_product(actual, *step_factors("row", left, right, actual)[0])


@pytest.mark.parametrize(
    ("x", "w"),
    [
        (like(8), like(8)),
        (like(2, 1, 5, 8, dtype=bf16), like(3, 8, 4)),
        (like(8, dtype=f16), like(3, 8, 4, dtype=f16)),
        (like(0, 8), like(8, 4)),
    ],
)
def test_types_are_those_of_jnp(x, w):
    def types(product):
        return jax.eval_shape(functools.partial(step, product), x, w, jax.eval_shape(product, x, w))

    assert types(nv.fp8.matmul) == types(jnp.matmul)


def test_a_step_reads_each_array_once_and_saves_only_fp8():
    x, w = like(256, 512, dtype=bf16), like(512, 384, dtype=bf16)
    training = functools.partial(step, nv.fp8.matmul)
    assert kernels(training, x, w, like(256, 384, dtype=bf16)) == {"quantize": 3, "cublaslt": 3}
    saved = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(nv.fp8.matmul, *args)[1], x, w))
    assert [(y.shape, y.dtype) for y in saved if y.size > 1] == [
        ((512, 256), e4m3),
        (w.shape, e4m3),
    ]


def test_a_frozen_weight_costs_no_transposes_of_the_others():
    records = nv.explain(jax.grad(lambda x, w: (nv.fp8.matmul(x, w) ** 2).sum()))(
        *[like(32, 32)] * 2
    )
    assert [x.notes for x in records if x.kernel == "quantize"] == [
        (),
        ("writes the transpose too",),
        (),
    ]


@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_vmap_of_a_step_is_a_loop_of_steps(rng, recipe):
    xs, w, cotangents = draw(rng, 5, 20, 150, batch=(3,))
    mapped = jax.vmap(functools.partial(step, layer(recipe)), (0, None, 0))
    results = jax.device_get(jax.jit(mapped)(xs, w, cotangents))
    for *actual, x, cotangent in zip(*results, xs, cotangents, strict=True):
        assert_step(actual, recipe, x, w, cotangent)


@pytest.mark.parametrize(
    "over_examples",
    [
        lambda f, xs: jax.vmap(f)(xs),
        lambda f, xs: lax.map(f, xs),
        lambda f, xs: lax.map(jax.checkpoint(f), xs),
    ],
    ids=["vmap", "scan", "remat"],
)
def test_gradients_through_vmap_scan_and_remat(rng, over_examples):
    def model(xs, w):
        return over_examples(lambda x: nv.fp8.matmul(x, w), xs)

    xs, w, cotangents = draw(rng, 16, 20, 24, batch=(2,))
    ys, dxs, dw = jax.device_get(jax.jit(functools.partial(step, model))(xs, w, cotangents))
    forward, in_x, in_w = zip(
        *map(step_factors, ["tensor"] * 2, xs, [w] * 2, cotangents), strict=True
    )
    assert_scaled_product(ys, *map(np.stack, zip(*forward, strict=True)))
    assert_scaled_product(dxs, *map(np.stack, zip(*in_x, strict=True)))
    assert_scaled_product(dw, *map(np.hstack, zip(*in_w, strict=True)))


@pytest.mark.parametrize("name", ["dots_saveable", "dots_with_no_batch_dims_saveable"])
def test_checkpoint_policies_save_fp8_products(name):
    def products(policy):
        saved = jax.checkpoint(lambda x, w: jnp.sin(nv.fp8.matmul(x, w)).sum(), policy=policy)
        return kernels(jax.value_and_grad(saved, (0, 1)), like(32, 32), like(32, 32))["cublaslt"]

    policy = getattr(jax.checkpoint_policies, name)
    assert (products(policy), products(nv.checkpoint_policy(policy))) == (4, 3)


def assert_hook_works(rng, model):
    x, w, cotangent = draw(rng, 5, 20, 24)
    hook = functools.partial(nv.fp8.dot_general, recipe="row")
    hooked = functools.partial(model, use_bias=False, dot_general=hook)
    actual = jax.jit(functools.partial(step, hooked))(x, w, cotangent)
    assert_step(actual, "row", x, w, cotangent)


def test_flax_linen_hook(rng):
    def model(x, w, **options):
        return nn.Dense(20, **options).apply({"params": {"kernel": w}}, x)

    assert_hook_works(rng, model)


def test_flax_nnx_hook(rng):
    nnx = import_nnx()

    def model(x, w, **options):
        return nnx.Linear(24, 20, kernel_init=lambda *_: w, rngs=nnx.Rngs(0), **options)(x)

    assert_hook_works(rng, model)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize(
    ("counts", "n", "k"),
    # cuBLASLt's algorithm is the one for 4,096 rows, however many there are.
    [((1, 17, 1024), 2048, 8192), ((1, 4096, 20_003), 128, 256)],
    ids=["long sums", "many rows"],
)
def test_with_batch_invariant_a_row_keeps_its_bits(rng, recipe, counts, n, k):
    x, w, _ = draw(rng, counts[-1], n, k, bf16)
    with nv.options(batch_invariant=True):
        *parts, whole = (np.asarray(jax.jit(layer(recipe))(x[-m:], w)) for m in counts)
    for part in parts:
        np.testing.assert_array_equal(part, whole[-len(part) :])


def test_what_cannot_be_done_is_explained():
    x = jnp.ones((4, 4))
    with pytest.raises(
        ValueError, match="recipe must be one of 'tensor', 'row', 'block'; got 'mx'"
    ):
        nv.fp8.matmul(x, x, recipe="mx")
    with pytest.raises(TypeError, match=r"w must be float16, .*got float8_e4m3fn"):
        nv.fp8.matmul(x, x.astype(e4m3))
    with pytest.raises(TypeError, match="x's last axis must match w's second-to-last"):
        nv.fp8.matmul(x, x[1:])
    with nv.options(batch_invariant=True):
        for function in nv.fp8.quantize, functools.partial(nv.fp8.matmul, x):
            with pytest.raises(ValueError, match="cannot go with batch_invariant"):
                function(x)
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda x: nv.fp8.matmul(x, x).sum()), x)


@pytest.mark.parametrize(
    "derive",
    [lambda f, x, dx: jax.jvp(f, x, dx)[1], lambda f, x, dx: jax.linearize(f, *x)[1](*dx)],
    ids=["jvp", "linearize"],
)
def test_forward_mode_multiplies_by_the_saved_copies(rng, derive):
    (x, w, cotangent), (dx, dw, _) = draw(rng, 5, 20, 24), draw(rng, 5, 20, 24)
    found = jax.jit(functools.partial(derive, layer("row")))((x, w), (dx, dw))
    _, (_, saved_w), (saved_x, _) = step_factors("row", x, w, cotangent)
    assert_scaled_product(found, np.hstack([dx, saved_x.T]), np.vstack([saved_w, dw]).T)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_forward_mode_of_an_accelerated_function(is_ragged):
    def model(x, w):
        return jnp.tanh(lax.ragged_dot(x, w, np.int32([1025])) if is_ragged else x @ w[0])

    def tangent(*arrays):
        return jax.jvp(nv.accelerate(model, fp8="row"), arrays, arrays)

    records = nv.explain(tangent)(like(1025, 1024, dtype=bf16), like(1, 1024, 1024, dtype=bf16))
    assert [x.dtype for x in records if x.k] == ["float8_e4m3fn", "bfloat16", "bfloat16"]


def test_an_accelerated_sum_over_each_groups_rows_has_derivatives(rng):
    numbers = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    product = nv.accelerate(
        lambda a, b: lax.ragged_dot_general(a, b, np.int32([5, 15]), numbers), fp8=lambda _: "row"
    )
    # TF32 holds these exactly.
    a, b, da, db = (uneven(rng, (20, 16), bf16).astype(f32) for _ in range(4))
    tangent = jax.jit(lambda *x: jax.jvp(product, x[:2], x[2:]))
    records = nv.explain(tangent)(a, b, da, db)
    assert [x.dtype for x in records if x.k] == ["float8_e4m3fn", "float32", "float32"]
    for found, rows in zip(tangent(a, b, da, db)[1], np.s_[:5, 5:], strict=True):
        pairs = (np.vstack([x[rows], y[rows]]).T.astype("f8") for x, y in ((da, a), (b, db)))
        assert_scaled_product(found, *pairs)
    assert jax.eval_shape(jax.grad(lambda a: product(a, b).sum()), a).shape == a.shape


def test_precision_is_checked_and_has_no_effect():
    def text(precision):
        product = functools.partial(nv.fp8.matmul, precision=precision)
        return str(jax.make_jaxpr(product)(like(4, 4), like(4, 4)))

    assert text("tensorfloat32") == text("highest")
    with pytest.raises(ValueError, match="finest"):
        text("finest")
