"""Random operands, and element-by-element comparisons with float64."""

import functools
from types import SimpleNamespace

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_nuvec as nv

ON_GPU = jax.default_backend() == "gpu"
f16, bf16, f32 = np.dtype(jnp.float16), np.dtype(jnp.bfloat16), np.dtype(jnp.float32)
DTYPES = f16, bf16, f32
c64 = np.dtype(jnp.complex64)

# Of a sum's error, as fractions of the sum of its terms' sizes.
F32_SUM = 2.0**-18
TF32_SUM = 2.0**-10


def examples(on_gpu, elsewhere):
    """Hypothesis's settings. On a GPU each example compiles for seconds, so workers share them."""
    if not ON_GPU:
        return hypothesis.settings(max_examples=elsewhere)

    def in_parts(test):
        # Each case draws its own, after the simplest, which all draw.
        test = pytest.mark.usefixtures("part")(hypothesis.settings(max_examples=11)(test))
        return pytest.mark.parametrize("part", range(on_gpu // 10))(test)

    return in_parts


def import_nnx():
    """Skips where NNX does not import: it uses JAX's private names, so a new JAX can break it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def normal(rng, shape, dtype=f32):
    if dtype == c64:
        return np.asarray(normal(rng, shape) + 1j * normal(rng, shape), c64)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def normals(rng, *shapes, dtype=f32):
    return [normal(rng, shape, dtype) for shape in shapes]


def like(*shape, dtype=f32):
    return jax.ShapeDtypeStruct(shape, dtype)


def widened(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_close(actual, expected, magnitude, tolerance=F32_SUM):
    """Allows each element `tolerance * magnitude`, and one rounding to its dtype."""
    assert actual.shape == expected.shape
    bound = tolerance * np.abs(magnitude)
    if jnp.issubdtype(actual.dtype, jnp.inexact):
        info = jnp.finfo(actual.dtype)
        rounding = float(info.eps) * np.maximum(np.abs(expected) + bound, float(info.tiny)) / 2
        bound = bound + rounding
    actual = widened(actual)
    if (wrong := np.argwhere(~(np.abs(actual - expected) <= bound))).shape[0]:
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {actual.size} elements are wrong; at {first}, {actual[first]} is not"
            f" within {bound[first]:.3g} of {expected[first]}"
        )


def assert_trees_close(actual, expected):
    """Both sides round in f32, so each element may be off by a little of its array's largest."""

    def compare(actual, expected):
        if jnp.issubdtype(expected.dtype, jax.dtypes.prng_key):
            actual, expected = map(jax.random.key_data, (actual, expected))
        bound = 2.0**-16 * max(np.abs(expected).max(), 1e-2)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, strict=True)

    jax.tree.map(compare, actual, expected)


def assert_product(actual, a, b, tolerance=F32_SUM):
    a, b = widened(a), widened(b)
    assert_close(actual, a @ b, np.abs(a) @ np.abs(b), tolerance)


def _gemm(a, b, c=None, *, alpha=1, beta=1, preferred_element_type=None, **options):
    product = jnp.matmul(a, b, preferred_element_type=preferred_element_type, **options)
    if c is None:
        return (alpha * product).astype(product.dtype)
    dtype = preferred_element_type or jnp.result_type(product, c)
    return (alpha * product + beta * c).astype(dtype)


def _in_the_operands_type(function):
    return lambda *args, precision=None, preferred_element_type=None, **rest: function(
        *args, **rest
    )


plain = SimpleNamespace(
    matmul=jnp.matmul, dot_general=lax.dot_general, einsum=jnp.einsum, gemm=_gemm
)
"""What our functions stand in for."""
_exact = SimpleNamespace(**{name: _in_the_operands_type(f) for name, f in vars(plain).items()})


def assert_agrees(fn, *args, tolerance=F32_SUM, wrap=jax.jit):
    """Runs `fn(nv, *args)`. Its types must be those of `fn(plain, *args)`, its values float64's.

    `fn` must be a polynomial with positive coefficients, as products and their derivatives are, so
    that on `abs(args)` it gives the size of the terms behind each element.
    """
    ours = functools.partial(fn, nv)
    actual = wrap(ours)(*args)
    assert "dot_general" not in str(jax.make_jaxpr(ours)(*args))
    types = jax.eval_shape(functools.partial(fn, plain), *args)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact, wide = jax.jit(functools.partial(fn, _exact)), jax.tree.map(widened, args)
        expected = jax.device_get(exact(*wide))
        magnitude = jax.device_get(exact(*jax.tree.map(lambda x: widened(np.abs(x)), wide)))

    def compare(actual, kind, expected, magnitude):
        assert actual.dtype == kind.dtype
        assert_close(actual, expected, magnitude, tolerance)

    jax.tree.map(compare, actual, types, expected, magnitude)


def assert_like_float64(actual, fn, *args, roundings=0, terms=1):
    """For any smooth `fn`: `actual` must have its types, and its values in float64.

    Errors count against an array's typical size, which the terms of a long random sum pass by the
    root of their number. `roundings` counts those to the narrowest float among the arguments.
    """
    types = jax.eval_shape(fn, *args)
    floats = [x.dtype for x in jax.tree.leaves(args) if jnp.issubdtype(x.dtype, jnp.floating)]
    tolerance = F32_SUM * terms**0.5 + roundings * max(float(jnp.finfo(x).eps) for x in floats)
    wide = jax.tree.map(lambda x: widened(x) if x.dtype in floats else x, args)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.device_get(jax.jit(fn)(*wide))

    def compare(actual, kind, expected):
        assert actual.dtype == kind.dtype
        expected = widened(expected)
        assert_close(actual, expected, abs(expected) + np.sqrt(np.mean(expected**2)), tolerance)

    jax.tree.map(compare, actual, types, exact)


def pull_back(fn, cotangent, *primals):
    return jax.vjp(fn, *primals)[1](cotangent)


def count_products(fn, *args):
    return len(nv.explain(fn)(*args))
