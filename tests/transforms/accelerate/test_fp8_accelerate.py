"""`accelerate(fn, fp8=...)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import bf16, f32, like
from fp8_checks import (
    assert_same_bits,
    assert_step,
    fp8_hardware,  # noqa: F401
    step,
    uneven,
)
from jax import lax
from meshes import place

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("fp8_hardware")

SHAPES = (2, 10, 150), (150, 131), (2, 10, 131)


def scanned(x, w):
    return lax.map(lambda w: x @ w, w[None])[0]


def with_grad_inside(layer, recipe):
    return nv.accelerate(functools.partial(step, layer), fp8=lambda _: recipe)


@pytest.mark.parametrize(
    ("layer", "recipe"),
    [(jnp.matmul, "block"), (scanned, "tensor")],
    ids=["plain", "scan"],
)
def test_with_grad_inside_the_step_is_that_of_fp8_matmul(rng, layer, recipe):
    operands = [uneven(rng, shape) for shape in SHAPES]
    assert_step(jax.jit(with_grad_inside(layer, recipe))(*operands), recipe, *operands)


def test_with_grad_outside_too(rng):
    operands = [uneven(rng, shape) for shape in SHAPES]
    layer = nv.accelerate(
        lambda x, w: (w.T @ x.reshape(20, -1).T).T.reshape(2, 10, -1), fp8=lambda _: "row"
    )
    assert_step(jax.jit(functools.partial(step, layer))(*operands), "row", *operands)


def test_on_an_explicit_mesh(rng, explicit_mesh):
    arrays = [uneven(rng, shape) for shape in SHAPES]
    operands = map(functools.partial(place, explicit_mesh), arrays, ("x", None, "x"))
    assert_step(jax.jit(with_grad_inside(jnp.matmul, "tensor"))(*operands), "tensor", *arrays)


@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_an_array_is_quantised_once_for_both_its_products(recipe):
    records = nv.explain(with_grad_inside(jnp.matmul, recipe))(*(like(*x) for x in SHAPES))
    passes = [record for record in records if record.kernel == "quantize"]
    assert (len(passes), len(set(passes))) == (3, 3)


def with_grad_outside(layer, recipe):
    return functools.partial(step, nv.accelerate(layer, fp8=lambda _: recipe))


def mixed_precision(x, w):
    return x @ w.astype(bf16)


def mixed_likes():
    return [like(*x, dtype=dtype) for x, dtype in zip(SHAPES, (bf16, f32, bf16), strict=True)]


@pytest.mark.parametrize("accelerated", [with_grad_inside, with_grad_outside])
def test_a_converted_weight_is_quantised_from_its_own_values(rng, accelerated):
    x, w, cotangent = (uneven(rng, like.shape, like.dtype) for like in mixed_likes())
    y, dx, dw = jax.jit(accelerated(mixed_precision, "block"))(x, w, cotangent)
    assert dw.dtype == f32
    assert_same_bits(dw, dw.astype(bf16).astype(f32))
    expected = jax.jit(functools.partial(step, unconverted))(x, w, cotangent)
    assert_same_bits((y, dx, dw.astype(bf16)), (*expected[:2], expected[2].astype(bf16)))


def unconverted(x, w):
    return nv.fp8.matmul(x, w, recipe="block", preferred_element_type=bf16)


@pytest.mark.parametrize("accelerated", [with_grad_inside, with_grad_outside])
def test_a_converted_weight_is_quantised_once_and_never_converted(accelerated):
    function = accelerated(mixed_precision, "tensor")
    records = nv.explain(function)(*mixed_likes())
    passes = [record for record in records if record.kernel == "quantize"]
    assert (len(passes), len(set(passes))) == (3, 3)
    assert {x.dtype for x in passes if (x.m, x.n) == SHAPES[1]} == {"float32"}
    assert {x.result_dtype for x in records if x.k} == {"bfloat16"}
    text = jax.jit(function).lower(*mixed_likes()).as_text()
    assert "(tensor<150x131xf32>) -> tensor<150x131xbf16>" not in text


def test_transposes_on_both_sides_of_a_conversion(rng):
    def layer(x, w, dtype):
        turned = w.transpose(1, 2, 0).astype(dtype).transpose(0, 2, 1)
        return lax.dot_general(x, turned, (((1,), (0,)), ((), ())), preferred_element_type=f32)

    x, w = uneven(rng, (8, 8)), uneven(rng, (8, 8, 8))
    converted, plain = (
        jax.jit(nv.accelerate(functools.partial(layer, dtype=dtype), fp8=lambda _: "row"))(x, w)
        for dtype in (bf16, f32)
    )
    assert_same_bits(converted, plain)


CONSTANT = np.ones((32, 48), f32)
CONVERSIONS = {
    "transposed": (lambda x, w: w.T.astype(bf16) @ x.T, "float32"),
    "constant": (lambda x, _: x @ jnp.asarray(CONSTANT).astype(bf16), "float32"),
    "two products": (lambda x, w: x @ (v := w.astype(bf16)) @ v.T, "float32"),
    "computed": (lambda x, w: x @ (2 * w).astype(bf16), "bfloat16"),
    "rounded on purpose": (lambda x, w: x @ w.astype(jnp.float16).astype(bf16), "bfloat16"),
    "returned": (lambda x, w: (x @ (v := w.astype(bf16)), v.T), "bfloat16"),
    "scanned": (lambda x, w: lax.map(lambda v: x @ v.astype(bf16), w[None]), "bfloat16"),
    "summed": (lambda x, w: x @ (v := w.astype(bf16)) + v.max(), "bfloat16"),
    "converted twice": (lambda x, w: x @ w.astype(bf16) + w.astype(bf16)[0], "bfloat16"),
    "a product in bf16": (lambda x, w: (x @ (v := w.astype(bf16)), x[:1] @ v), "bfloat16"),
}


@pytest.mark.parametrize(("layer", "dtype"), CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_conversion_goes_only_if_nothing_else_needs_it(allow_fall_back, layer, dtype):
    function = nv.accelerate(layer, fp8=lambda record: "row" if record.m > 1 else None)
    records = nv.explain(function)(like(16, 32, dtype=bf16), like(32, 48))
    assert {x.dtype for x in records if (x.m, x.n, x.k) == (32, 48, None)} == {dtype}


def test_integers_are_converted_first():
    function = nv.accelerate(mixed_precision, fp8=lambda _: "row")
    records = nv.explain(function)(like(16, 32, dtype=bf16), like(32, 48, dtype=jnp.int8))
    assert {x.dtype for x in records if x.kernel == "quantize"} == {"bfloat16"}


@pytest.mark.parametrize("first", ["row", None])
def test_a_product_reads_the_transpose_of_another(rng, allow_fall_back, first):
    def model(x, w, v, between):
        return between((x @ w).transpose(2, 0, 1)) @ v

    operands = [uneven(rng, shape) for shape in ((4, 4, 8), (8, 4), (4, 6))]
    direct, apart = (
        nv.accelerate(
            functools.partial(model, between=between),
            fp8=lambda record: first if record.k == 8 else "row",
        )
        for between in (lambda y: y, lax.optimization_barrier)
    )
    np.testing.assert_allclose(jax.jit(direct)(*operands), jax.jit(apart)(*operands), rtol=1e-5)


def test_a_recomputed_product_is_no_gradient():
    layer = jax.checkpoint(lambda x, w: jnp.sin(x @ w))
    records = nv.explain(with_grad_inside(layer, "tensor"))(*(like(*x) for x in SHAPES))
    has_cotangent = ["e5m2" in record.dtype for record in records if record.k]
    assert has_cotangent == [False, False, True, True]


@pytest.mark.parametrize(
    ("x", "w", "is_taken"),
    [
        ((4, 256, 1024), (1024, 2048), True),
        ((1008, 1024), (1024, 2048), False),
        ((1024, 1024), (1024, 50257), False),
        ((2, 1024, 1024), (2, 1024, 1024), False),
    ],
    ids=str,
)
def test_a_recipe_takes_large_aligned_layers(allow_fall_back, x, w, is_taken):
    records = nv.explain(nv.accelerate(jnp.matmul, fp8="row"))(like(*x, dtype=bf16), like(*w))
    assert (records[-1].kernel == "cublaslt") == is_taken


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_a_gate_is_fused(recipe):
    def layer(x, gate, up):
        return jax.nn.silu(x @ gate) * (x @ up)

    records = nv.explain(nv.accelerate(layer, fp8=recipe))(*[like(1024, 1024, dtype=bf16)] * 3)
    (product,) = (x for x in records if x.k)
    assert (product.kernel, "logistic" in product.epilogue) == ("wgmma", True)


@pytest.mark.usefixtures("hopper")
def test_a_block_scaled_weight_gradient_is_not_fused():
    def accumulated(total, x, w):
        return total + jax.grad(lambda w: jnp.square(x @ w).sum())(w)

    records = nv.explain(nv.accelerate(accumulated, fp8="block"))(
        *[like(1024, 1024, dtype=bf16)] * 3
    )
    assert (records[-1].kernel, records[-1].method) == ("cublaslt", "1x128")
    assert any("XLA applies the epilogue" in x for x in records[-1].notes)


@pytest.mark.parametrize("accelerated", [with_grad_inside, with_grad_outside])
def test_a_ragged_step_is_that_of_the_direct_call(h100, rng, accelerated):
    sizes = np.int32([9, 0, 20])
    operands = [uneven(rng, shape) for shape in ((32, 48), (3, 48, 16), (32, 16))]
    ours = accelerated(lambda x, w: lax.ragged_dot(x, w, sizes), "tensor")
    direct = functools.partial(step, functools.partial(nv.linear, group_sizes=sizes, fp8="tensor"))
    assert_same_bits(jax.jit(ours)(*operands), jax.jit(direct)(*operands))


def test_a_function_chooses_from_the_record():
    def model(x, w):
        return x @ w @ w.T

    choosy = nv.accelerate(model, fp8=lambda record: "row" if record.k == 32 else None)
    records = nv.explain(choosy)(like(8, 16), like(16, 32))
    assert [(x.k, x.kernel == "cublaslt") for x in records if x.k] == [(16, False), (32, True)]


def test_an_unknown_recipe_is_named():
    with pytest.raises(ValueError, match=r"fp8 must be one of 'tensor', 'row', 'block'; got True"):
        nv.accelerate(jnp.matmul, fp8=True)
    with pytest.raises(ValueError, match=r"what fp8 returns must be one of .*; got 'mx'"):
        nv.accelerate(jnp.matmul, fp8=lambda _: "mx")(jnp.ones(4), jnp.ones(4))


@pytest.mark.parametrize("accelerated", [with_grad_inside, with_grad_outside])
def test_a_converted_weight_on_an_explicit_mesh(rng, explicit_mesh, accelerated):
    arrays = [uneven(rng, like.shape, like.dtype) for like in mixed_likes()]
    operands = list(map(functools.partial(place, explicit_mesh), arrays, ("x", None, "x")))
    function = accelerated(mixed_precision, "tensor")
    records = nv.explain(function)(*operands)
    assert {x.dtype for x in records if (x.m, x.n, x.k) == (*SHAPES[1], None)} == {"float32"}
    assert list(map(jax.typeof, jax.eval_shape(function, *operands)[1:])) == list(
        map(jax.typeof, operands[:2])
    )
