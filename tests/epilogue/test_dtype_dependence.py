"""A fused function that depends on its dtype gives what it gives unfused. Others run in f32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_like_float64, bf16, f16, f32, like
from epilogue.test_operations import ACTIVATIONS
from jax import lax

import jax_nuvec as nv
from jax_nuvec.api.widening import trace_widely
from jax_nuvec.epilogue.translation import Translation

narrow_dtypes = pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
VALUES = np.array([[-300, -3, -1, 0, 0.5, 1, 8, 300]] * 8)


def info(x):
    return jnp.finfo(x.dtype)


def through(function, fn):
    """`fn(x)`, where `x` is the sum of a product with the identity."""

    def apply(x):
        eye = jnp.eye(8, dtype=x.dtype)
        if function == "gated_linear":
            both = jnp.hstack([x, jnp.ones_like(x)])
            return nv.gated_linear(
                both, jnp.vstack([eye, 0 * eye]), jnp.vstack([0 * eye, eye]), activation=fn
            )
        if function == "linear":
            return nv.linear(x, eye, activation=fn)
        return nv.fused_matmul(x, eye, fn)

    return nv.elementwise(fn) if function == "elementwise" else apply


FUNCTIONS = "linear", "fused_matmul", "gated_linear", "elementwise"
IN_A_KERNEL = {
    "a share of max": lambda s: jnp.where(s > 9, s, -0.7 * float(info(s).max)),
    "half of min": lambda s: jnp.where(s > 9, s, info(s).min / 2),
    "root of max": lambda s: jnp.minimum(s, float(info(s).max) ** 0.5),
    "eps": lambda s: s + info(s).eps,
    "eps under jit": jax.jit(lambda s: jnp.maximum(s, float(info(s).eps))),
    "smallest normal": lambda s: jnp.maximum(s, info(s).tiny / info(s).eps),
    "nmant": lambda s: s + info(s).nmant,
    "itemsize": lambda s: s * s.dtype.itemsize,
    "a power": lambda s: jnp.clip(s, -2, 2) ** s.dtype.itemsize,
    "a branch": lambda s: s if s.dtype == f32 else -s,
    "swapped operands": lambda s: s - 2 * s if s.dtype == f32 else 2 * s - s,
    "a signed zero": lambda s: 1 / (jnp.abs(s) * (0.0 if s.dtype == f32 else -0.0)),
    "a table by dtype": lambda s: s * {f16: 2, bf16: 3}[s.dtype],
    "an array": lambda s: s + np.full(8, info(s).eps, s.dtype),
    "a cast back": lambda s: (y := s.astype(f32) + 2**-13) - y.astype(s.dtype).astype(f32),
    "a step that overflows": lambda s: jnp.nan_to_num(s * s) / 4,
    "a step that rounds": lambda s: (abs(s) + 1 + info(s).eps / 4) - (abs(s) + 1),
}
IN_XLA = {
    "nextafter": lambda s: jnp.nextafter(s + 400, 2 * s),
    "spacing": lambda s: jnp.spacing(s + 400),
    "frexp": lambda s: jnp.frexp(s + 1 - 2**-13)[1].astype(s.dtype),
    "reduce_precision": lambda s: lax.reduce_precision(s, 8, info(s).nmant - 6),
    "random bits": lambda s: s * 0 + jax.random.uniform(jax.random.key(0), s.shape, s.dtype),
    "cond": lambda s: lax.cond(s[0, 0] < 0, lambda s: s + info(s).eps, lambda s: s, s),
    "a callback": lambda s: jax.pure_callback(lambda x: np.full_like(x, x.dtype.itemsize), s, s),
}


def assert_as_unfused(function, fn, dtype):
    x = jnp.asarray(VALUES, dtype)
    actual, expected = jax.jit(through(function, fn))(x), fn(x)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(np.float64(actual), np.float64(expected))


@pytest.mark.sweep
@narrow_dtypes
@pytest.mark.parametrize("name", IN_A_KERNEL)
@pytest.mark.parametrize("function", ["linear", "elementwise"])
def test_constants_and_branches_follow_the_unfused_dtype(function, name, dtype):
    assert_as_unfused(function, IN_A_KERNEL[name], dtype)


@pytest.mark.sweep
@pytest.mark.usefixtures("allow_fall_back")
@narrow_dtypes
@pytest.mark.parametrize("name", IN_XLA)
@pytest.mark.parametrize("function", ["linear", "elementwise"])
def test_primitives_that_read_the_dtype(function, name, dtype):
    assert_as_unfused(function, IN_XLA[name], dtype)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_mask_stays_finite(function):
    result = through(function, IN_A_KERNEL["a share of max"])(jnp.full((8, 8), 8, f16))
    np.testing.assert_array_equal(result, np.full((8, 8), -45856, f16), strict=True)


@pytest.mark.usefixtures("allow_fall_back")
def test_the_next_float():
    x = jnp.ones(4, bf16)
    np.testing.assert_array_equal(np.float64(nv.elementwise(jnp.nextafter)(x, 2 * x)), 1.0078125)


@jax.custom_jvp
def slope_of_eps(x):
    return x


slope_of_eps.defjvps(lambda tangent, _, x: tangent * info(x).eps)


@jax.custom_vjp
def gradient_of_itemsize(x):
    return x


gradient_of_itemsize.defvjp(lambda x: (x, None), lambda _, g: (g * g.dtype.itemsize,))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    "fn",
    [slope_of_eps, jax.jit(gradient_of_itemsize), lambda s: jnp.abs(s) * info(s).eps],
    ids=["custom_jvp", "custom_vjp", "no rule"],
)
def test_derivatives(function, fn):
    x = jnp.asarray(VALUES + 0.25, bf16)
    actual, expected = (jax.grad(lambda x, f=f: f(x).sum())(x) for f in (through(function, fn), fn))
    np.testing.assert_array_equal(np.float64(actual), np.float64(expected))


INDEPENDENT = {
    **ACTIVATIONS,
    "typed constants": lambda s: s * jnp.asarray(0.3, s.dtype) + np.sqrt(2).astype(s.dtype),
    "a constant past f16": lambda s: jnp.where(s > 0.1, s, -1e9),
    "a constant beside a tie": lambda s: s * (1 + 2**-11 + 2**-40),
    "a cast there and back": lambda s: jax.nn.gelu(s.astype(f32)).astype(s.dtype),
    "a mask": lambda s: s * (s > 0).astype(s.dtype),
    "copysign": lambda s: jnp.copysign(jnp.maximum(abs(s) - 0.3, 0), s),
    "hypot": lambda s: jnp.hypot(s, 0.3),
    "sinc": jnp.sinc,
}


@narrow_dtypes
@pytest.mark.parametrize("name", INDEPENDENT)
def test_other_functions_have_the_formula_that_they_have_in_f32(name, dtype):
    fn, total = INDEPENDENT[name], jax.core.ShapedArray((4, 8), dtype)
    in_f32 = Translation(jax.make_jaxpr(fn)(like(4, 8)))
    assert Translation(trace_widely(fn, [], [total]).jaxpr).formulas == in_f32.formulas


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize("fn", [jax.nn.softmax, lambda s: s - s.mean(-1, keepdims=True)])
def test_a_reduction_that_xla_applies_is_rounded_once(rng, fn):
    a, b = rng.standard_normal((2, 16, 16)).astype(bf16)
    ours = functools.partial(nv.fused_matmul, epilogue=fn)
    assert_like_float64(ours(a, b), lambda a, b: fn(a @ b), a, b)


def test_a_python_number_may_be_cast_and_the_sum_stays_wide():
    a, b = np.array([[1, 2**-10]], bf16), np.ones((2, 1), bf16)
    for dtype_of in lambda s: s.dtype, lambda _: bf16:
        result = nv.fused_matmul(a, b, lambda s, x, f=dtype_of: s - x.astype(f(s)), 1.0)
        assert result.item() == 2**-10
