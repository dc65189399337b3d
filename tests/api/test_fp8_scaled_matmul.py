"""`fp8.scaled_matmul` against float64. Without a GPU, cublaslt_model.py stands in for cuBLASLt."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, bf16, f16, f32, like, normal, widened
from fp8_checks import (
    assert_scaled_product,
    e4m3,
    e5m2,
    fp8_hardware,  # noqa: F401
    quantized,
    real,
    uneven,
)

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("fp8_hardware")

STRIP, TILE = (1, 128), (128, 128)
MODES = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": (STRIP, TILE)}


def draw(rng, a_shape, b_shape, granularities, dtypes=(e4m3, e4m3)):
    """The four operands, and the real values of a and b. Their products fit f16."""
    a, b = (
        quantized(uneven(rng, shape) / 16, *how)
        for shape, *how in zip((a_shape, b_shape), granularities, dtypes, strict=True)
    )
    return (a[0], b[0], a[1], b[1]), (real(*a), real(*b))


def multiply(*operands, dtype=f32, **fixed):
    function = functools.partial(nv.fp8.scaled_matmul, preferred_element_type=dtype, **fixed)
    result = jax.jit(function)(*operands)
    assert result.dtype == dtype
    return result


@pytest.mark.parametrize(
    ("granularities", "sizes", "dtypes", "result"),
    [
        (MODES["tensor"], (256, 384, 512), (e4m3, e4m3), bf16),
        (MODES["tensor"], (3, 5, 7), (e5m2, e4m3), f32),
        (MODES["tensor"], (1, 48, 1368), (e4m3, e5m2), f16),
        (MODES["row"], (256, 384, 512), (e4m3, e4m3), bf16),
        (MODES["row"], (131, 259, 300), (e5m2, e4m3), f32),
        (("tensor", "row"), (1, 48, 64), (e4m3, e5m2), f16),
        (MODES["block"], (256, 384, 512), (e4m3, e4m3), bf16),
        (MODES["block"], (131, 259, 650), (e5m2, e4m3), f32),
        (MODES["block"], (1, 5, 129), (e4m3, e5m2), f16),
        ((STRIP, STRIP), (131, 259, 300), (e4m3, e4m3), f32),
        ((TILE, STRIP), (259, 131, 300), (e4m3, e4m3), bf16),
        ((TILE, TILE), (259, 131, 300), (e4m3, e4m3), f32),
        (("row", TILE), (20, 131, 300), (e4m3, e4m3), f32),
        ((STRIP, "tensor"), (20, 131, 300), (e4m3, e4m3), f32),
    ],
    ids=str,
)
def test_granularities_sizes_and_types(rng, granularities, sizes, dtypes, result):
    m, n, k = sizes
    operands, reals = draw(rng, (m, k), (n, k), granularities, dtypes)
    assert_scaled_product(multiply(*operands, dtype=result), *reals)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "sizes", [(1024, 2048, 1536), (64, 1024, 4096), (128, 128, 32768)], ids=str
)
def test_large_products_give_the_same_bits_each_time(rng, mode, sizes):
    m, n, k = sizes
    operands, reals = draw(rng, (m, k), (n, k), MODES[mode])
    first, second = (multiply(*operands, dtype=bf16) for _ in range(2))
    assert_scaled_product(first, *reals)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("mode", MODES)
def test_a_cpu_computes_the_same_product(rng, real_cpu, mode):
    operands, reals = draw(rng, (2, 5, 300), (131, 300), MODES[mode])
    c = normal(rng, 131)
    assert_scaled_product(multiply(*operands, c, alpha=2, beta=3), *reals, 3 * widened(c), 2)


@pytest.mark.parametrize(
    ("mode", "c_shape", "c_dtype", "result", "beta"),
    [
        *((mode, (37,), bf16, bf16, 1.0) for mode in MODES),
        *((mode, (20, 37), bf16, bf16, -2.0) for mode in MODES),
        ("tensor", (37,), f16, f16, 0.5),
        ("row", (20, 1), f32, bf16, 1.0),
        ("block", (), bf16, f32, 1.0),
    ],
    ids=str,
)
def test_alpha_and_an_addend(rng, mode, c_shape, c_dtype, result, beta):
    operands, reals = draw(rng, (20, 200), (37, 200), MODES[mode])
    c = normal(rng, c_shape, c_dtype)
    actual = multiply(*operands, c, alpha=0.75, beta=beta, dtype=result)
    assert_scaled_product(actual, *reals, beta * widened(c), 0.75)


@pytest.mark.parametrize("mode", MODES)
def test_traced_factors_and_a_beta_of_zero(rng, mode):
    operands, reals = draw(rng, (20, 200), (37, 200), MODES[mode])
    c, scaled = normal(rng, (20, 37), bf16), jax.jit(nv.fp8.scaled_matmul)
    assert_scaled_product(scaled(*operands, c, alpha=3.0, beta=0.5), *reals, widened(c) / 2, 3)
    c[:] = np.nan
    assert_scaled_product(scaled(*operands, c, alpha=3.0, beta=0.0), *reals, alpha=3)
    assert_scaled_product(multiply(*operands, c, beta=0), *reals)


@pytest.mark.parametrize(
    ("mode", "a_batch", "b_batch"),
    [
        *((mode, (3,), (3,)) for mode in MODES),
        ("tensor", (), (3,)),
        ("row", (2, 1), (1, 3)),
        ("block", (2, 3), ()),
        ("block", (1, 3), (2, 1)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(rng, mode, a_batch, b_batch):
    operands, reals = draw(rng, (*a_batch, 5, 200), (*b_batch, 131, 200), MODES[mode])
    c = normal(rng, (5, 131))
    assert_scaled_product(multiply(*operands, c), *reals, widened(c))


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_of_every_operand(seed):
    rng = np.random.default_rng(seed)
    batch, (m, n, k) = rng.integers(1, 4, rng.integers(3)), rng.choice([1, 5, 128, 131, 260], 3)

    def broadcasting(*shape):
        return [size if rng.random() < 0.6 else 1 for size in shape]

    def stored(rows):
        values = normal(rng, (*broadcasting(*batch), rows, k), e4m3)
        shape = *values.shape[:-2], rng.choice([rows, -(-rows // 128)]), -(-k // 128)
        return values, rng.uniform(0.5, 2, broadcasting(*shape)).astype(f32)

    (a, a_scale), (b, b_scale) = stored(m), stored(n)
    c = normal(rng, broadcasting(*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n), bf16)
    with nv.options(batch_invariant=seed % 5 == 0):
        actual = multiply(a, b, a_scale, b_scale, c, dtype=[f32, bf16][seed % 2])
    assert_scaled_product(actual, real(a, a_scale), real(b, b_scale), widened(c))


@pytest.mark.gpu
@pytest.mark.parametrize("scale_shape", [(2, 1, 1), (2, 1501, 1)], ids=str)
def test_large_matrices_with_their_own_scales_take_a_call_each(rng, scale_shape):
    (a, b, _, _), _ = draw(rng, (2, 1501, 64), (2, 1501, 64), MODES["tensor"])
    a_scale, b_scale = rng.uniform(1, 2, (2, *scale_shape)).astype(f32)
    (record,) = nv.explain(nv.fp8.scaled_matmul)(a, b, a_scale, b_scale)
    assert "2 calls" in record.notes
    assert_scaled_product(multiply(a, b, a_scale, b_scale), real(a, a_scale), real(b, b_scale))


@pytest.mark.parametrize(
    "axes", [(0, None, 0, None, None), (0, 0, None, None, None), (None, None, None, 0, 0)], ids=str
)
def test_vmap_with_shared_or_own_scales(rng, axes):
    (a, b, _, _), _ = draw(rng, (3, 5, 32), (3, 7, 32), MODES["tensor"])
    stacks, c = (a, b, *rng.uniform(1, 2, (3, 3)).astype(f32)), normal(rng, (5, 7))

    def product(*operands):
        return nv.fp8.scaled_matmul(*operands[:4], c, beta=operands[4], preferred_element_type=f32)

    given = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes, strict=True)]
    for i, actual in enumerate(np.asarray(jax.jit(jax.vmap(product, axes))(*given))):
        a, b, a_scale, b_scale, beta = (x[i * (y == 0)] for x, y in zip(stacks, axes, strict=True))
        assert_scaled_product(actual, real(a, a_scale), real(b, b_scale), beta * widened(c))


@pytest.mark.gpu
def test_a_batch_past_a_grid_limit():
    values = np.arange(65537) % 13
    a = np.broadcast_to(values[:, None, None], (65537, 4, 4)).astype(e4m3)
    actual = multiply(a, np.ones((65537, 1, 4), e4m3), 1.0, 1.0)
    np.testing.assert_array_equal(actual[:, -1, 0], 4 * values)


@pytest.mark.parametrize(("m", "k"), [(2, 0), (0, 16)])
def test_empty_operands(m, k):
    actual = multiply(np.ones((m, k), e4m3), np.ones((2, k), e4m3), 1.0, 1.0, np.ones(2), beta=2)
    np.testing.assert_array_equal(actual, np.full((m, 2), 2))


def test_two_e5m2_operands_run_in_our_own_kernel():
    ones = np.ones((32, 32), e5m2)
    np.testing.assert_array_equal(multiply(ones, ones, 1.0, 1.0), np.full((32, 32), 32))
    (record,) = nv.explain(nv.fp8.scaled_matmul)(ones, ones, 1.0, 1.0)
    assert (record.dtype, record.reason, record.epilogue) == ("float8_e5m2", None, ("mul",))


@pytest.mark.parametrize(
    ("mode", "dtype", "target"), [("row", e5m2, "sm_90"), ("block", e4m3, "sm_89")], ids=str
)
def test_what_cublaslt_lacks_is_widened(rng, mode, dtype, target):
    operands, reals = draw(rng, (5, 200), (2, 131, 200), MODES[mode], (dtype, dtype))
    c, scaled = normal(rng, 131, bf16), jax.jit(functools.partial(nv.fp8.scaled_matmul, alpha=2))
    with nv.options(target=target):
        assert_scaled_product(scaled(*operands, c, beta=3.0), *reals, 3 * widened(c), 2)
        assert_scaled_product(scaled(*operands, np.full_like(c, np.nan), beta=0.0), *reals, alpha=2)


@pytest.mark.parametrize("scale_shape", [(), (16, 1), (16, 32)], ids=str)
def test_sums_keep_their_small_terms(scale_shape):
    x, scale = np.full((16, 4096), 2.0**-3, e4m3), np.ones(scale_shape, f32)
    x[:, 0] = 256
    np.testing.assert_allclose(multiply(x, x, scale, scale), 65599.98, rtol=0, atol=2.5)


@pytest.mark.parametrize("mode", MODES)
def test_fast_accumulation_is_close_on_a_short_sum(rng, mode):
    operands, (a, b) = draw(rng, (32, 256), (48, 256), MODES[mode])
    error = abs(multiply(*operands, fast_accumulate=True) - a @ b.T)
    assert np.all(error <= 2.0**-7 * (abs(a) @ abs(b).T))


def test_row_scales_on_ada_follow_the_product(rng):
    operands, reals = draw(rng, (5, 200), (131, 200), MODES["row"])
    with nv.options(target="sm_89"):
        assert "XLA applies the scales" in nv.explain(nv.fp8.scaled_matmul)(*operands)[0].notes
        assert_scaled_product(multiply(*operands), *reals)


def test_explain_says_what_a_card_lacks():
    x = like(256, 256, dtype=e4m3)
    with nv.options(target="sm_80"):
        assert "the A100 has no FP8" in nv.explain(nv.fp8.scaled_matmul)(x, x, 1.0, 1.0)[0].reason


@pytest.mark.gpu
def test_calls_that_share_a_plan_keep_their_own_scales():
    """In a loop, which XLA captures as a graph, and in several threads."""
    ones = jnp.ones((64, 64), e4m3)

    @jax.jit
    def summed(first):
        def add(i, total):
            scales = (first + 8 * i + j for j in range(8))
            return total + sum(multiply(ones, ones, scale, 1.0) for scale in scales)

        return jax.lax.fori_loop(0, 4, add, jnp.zeros((64, 64)))

    with ThreadPoolExecutor(4) as pool:
        for first, total in enumerate(pool.map(summed, np.arange(16, dtype=f32))):
            np.testing.assert_array_equal(total, 64 * sum(range(first, first + 32)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"a": like(4, 256, dtype=bf16)}, TypeError, "a must be float8_e4m3fn or .*got bfloat16"),
        ({"b": like(256, 8, dtype=e4m3)}, TypeError, r"K is the last axis of both.*\(256, 8\)"),
        ({"a": like(256, dtype=e4m3)}, ValueError, "at least two axes"),
        ({"a": like(2, 4, 256, dtype=e4m3)}, ValueError, "leading axes must be equal"),
        ({"a_scale": like(4, 8)}, ValueError, r"a_scale has shape \(4, 8\).*\(4, 2\) for \(1, 128"),
        ({"b_scale": like(2)}, ValueError, r"b_scale has shape \(2,\), which fits no granularity"),
        ({"c": like(8, 4)}, ValueError, r"c has shape \(8, 4\).*\(3, 4, 8\)"),
        ({"alpha": like(2)}, ValueError, r"alpha must be a scalar; got shape \(2,\)"),
        ({"beta": like(dtype=np.complex64)}, TypeError, "beta must hold real numbers"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    operands = {"a": like(4, 256, dtype=e4m3), "b": like(3, 8, 256, dtype=e4m3)}
    with pytest.raises(error, match=message):
        jax.eval_shape(
            nv.fp8.scaled_matmul, **{**operands, "a_scale": 1.0, "b_scale": 1.0, **arguments}
        )


def test_an_fp8_result_and_derivatives_are_refused():
    product = functools.partial(nv.fp8.scaled_matmul, *[np.ones((4, 4), e4m3)] * 2, 1.0)
    with pytest.raises(TypeError, match=r"preferred_element_type must be .*got float8_e4m3fn"):
        product(1.0, preferred_element_type=e4m3)
    for name in None, "fp8":
        with pytest.raises(TypeError, match=f"element_type must be a dtype; got {name!r}"):
            product(1.0, preferred_element_type=name)
    with pytest.raises(TypeError, match=r"cannot be differentiated.*fp8\.matmul"):
        jax.grad(lambda scale: product(scale).sum())(1.0)


@pytest.mark.parametrize("product", [nv.fp8.matmul, nv.matmul], ids=["fp8.matmul", "matmul"])
def test_the_advice_for_derivatives_keeps_earlier_layers_gradients(rng, product):
    """Values of one size, and a cotangent of ones, lose nothing to quantisation."""
    x, first = np.eye(32, dtype=f32), 7 * rng.integers(-1, 2, (32, 32)).astype(f32)
    w, w_scale = (7 * rng.integers(-1, 2, (16, 32))).astype(e4m3), 0.25

    def refused(first):
        values, scale = nv.fp8.quantize(x @ first)
        return nv.fp8.scaled_matmul(values, w, scale, w_scale).sum()

    def advised(first):
        y = nv.matmul(x, first)
        return product(y, nv.fp8.dequantize(w, w_scale, y.dtype).mT).sum()

    with pytest.raises(TypeError, match=r"fp8\.matmul\(x, fp8\.dequantize\(w, w_scale") as raised:
        jax.grad(refused)(first)
    assert "stop_gradient" not in str(raised.value)
    real_w, ones = widened(w) * w_scale, np.ones((32, 16))
    assert_close(jax.grad(advised)(first), ones @ real_w, ones @ abs(real_w), 2.0**-9)
