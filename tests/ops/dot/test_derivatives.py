"""Forward, reverse and higher derivatives are right, and run on our kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    DTYPES,
    assert_agrees,
    assert_product,
    bf16,
    count_products,
    f16,
    f32,
    normal,
    normals,
    pull_back,
)

import jax_nuvec as nv

GEMM_SHAPES = (5, 7), (7, 4), (4,), (), ()


def gemm(lib, a, b, c, alpha, beta):
    return lib.gemm(a, b, c, alpha=alpha, beta=beta)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reverse_mode(rng, dtype):
    arrays = normals(rng, (2, 136, 200), (2, 136, 264), (264, 200), dtype=dtype)
    assert_agrees(lambda lib, *xs: pull_back(lib.matmul, *xs), *arrays)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "shape"),
    [((7,), (7,), ()), ((5, 7), (7,), (5,)), ((2, 1, 5, 7), (1, 3, 7, 4), (2, 3, 5, 4))],
    ids=str,
)
def test_reverse_mode_of_vectors_and_broadcasts(rng, a_shape, b_shape, shape):
    assert_agrees(
        lambda lib, *xs: pull_back(lib.matmul, *xs), *normals(rng, shape, a_shape, b_shape)
    )


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "dtype"), [(bf16, bf16, f32), (bf16, f32, f32), (f32, f32, f16)], ids=str
)
def test_gradients_have_the_operands_dtypes(rng, a_dtype, b_dtype, dtype):
    assert_agrees(
        lambda lib, *xs: pull_back(
            functools.partial(lib.matmul, preferred_element_type=dtype), *xs
        ),
        normal(rng, (5, 4), dtype),
        normal(rng, (5, 7), a_dtype),
        normal(rng, (7, 4), b_dtype),
    )


def test_gradient_of_einsum(rng):
    def gradients(lib, *xs):
        return pull_back(functools.partial(lib.einsum, "bhqk,bkhd->bqhd"), *xs)

    assert_agrees(gradients, *normals(rng, (2, 5, 3, 8), (2, 3, 5, 6), (2, 6, 3, 8)))


@pytest.mark.parametrize("moving", [[0], [1], [2], [3], [4], [0, 1, 2, 3, 4]], ids=str)
def test_forward_mode_of_gemm(rng, moving):
    def tangent(lib, primals, tangents):
        def of_moving(*values):
            given = dict(zip(moving, values, strict=True))
            return gemm(lib, *(given.get(i, x) for i, x in enumerate(primals)))

        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

    assert_agrees(tangent, normals(rng, *GEMM_SHAPES), normals(rng, *GEMM_SHAPES))


@pytest.mark.parametrize("dtype", [f32, bf16], ids=str)
@pytest.mark.parametrize("c_shape", [(4,), (5, 4), (3, 5, 4)], ids=str)
def test_reverse_mode_of_gemm(rng, dtype, c_shape):
    shape = np.broadcast_shapes((5, 4), c_shape)
    assert_agrees(
        lambda lib, *xs: pull_back(functools.partial(gemm, lib), *xs),
        *normals(rng, shape, (5, 7), (7, 4), c_shape, dtype=dtype),
        *normals(rng, (), ()),
    )


@pytest.mark.parametrize(("alpha", "beta"), [(0, 0), (1, 1)])
def test_gradients_at_special_coefficients(rng, alpha, beta):
    assert_agrees(
        lambda lib, *xs: pull_back(functools.partial(gemm, lib), *xs),
        *normals(rng, (5, 4), *GEMM_SHAPES[:3]),
        *np.float32([alpha, beta]),
    )


def test_an_ignored_c_keeps_nan_out_of_the_gradients(rng):
    g, a, b = normals(rng, (5, 4), (5, 7), (7, 4))
    c = np.full(4, np.nan, f32)
    gradients = jax.jit(functools.partial(pull_back, functools.partial(gemm, nv)))
    da, db, dc, dalpha, _ = gradients(g, a, b, c, 1.0, 0.0)
    assert_product(da, g, b.T)
    assert_product(db, a.T, g)
    np.testing.assert_array_equal(dc, 0)
    assert np.isfinite(dalpha)


def test_a_gradient_takes_one_product_for_each_operand_that_needs_it(rng):
    def loss(*xs):
        return gemm(nv, *xs).sum()

    arrays = normals(rng, *GEMM_SHAPES)
    assert count_products(jax.grad(loss, 0), *arrays) == 1
    assert count_products(jax.grad(loss, (0, 1)), *arrays) == 2
    assert count_products(jax.grad(loss, (2, 4)), *arrays) == 0
    assert count_products(jax.value_and_grad(loss, (0, 1, 2)), *arrays) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev], ids=lambda f: f.__name__)
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev], ids=lambda f: f.__name__)
def test_second_derivatives(rng, outer, inner):
    def hessian(lib, x, scale):
        def loss(x, scale):
            return (lib.gemm(x, x.T, x[:, 0], alpha=scale, beta=scale) ** 2).sum()

        return outer(inner(loss, (0, 1)), (0, 1))(x, scale)

    assert_agrees(hessian, *normals(rng, (3, 2), ()))


def test_mixed_derivative_in_c_and_beta_at_zero(rng):
    def mixed(lib, a, b, c, beta):
        in_beta = jax.grad(lambda c, beta: lib.gemm(a, b, c, beta=beta).sum(), 1)
        return jax.grad(in_beta)(c, beta)

    assert_agrees(mixed, *normals(rng, *GEMM_SHAPES[:3]), np.float32(0))


def test_third_derivative(rng):
    def third(lib, x, scale):
        def cubic(scale):
            return lib.matmul(scale * x, lib.gemm(scale * x, x, alpha=scale)).sum()

        return jax.grad(jax.grad(jax.grad(cubic)))(scale)

    assert_agrees(third, *normals(rng, (4, 4), ()))


@pytest.mark.parametrize("linear", [[0], [1], [0, 2], [3], [3, 4], [1, 4]], ids=str)
def test_linear_transpose(rng, linear):
    """In each of these sets of arguments, gemm is linear: with c where it has c or beta."""

    def transposed(lib, cotangent, primals):
        def of_linear(*values):
            given = dict(zip(linear, values, strict=True))
            a, b, c, alpha, beta = (given.get(i, x) for i, x in enumerate(primals))
            return gemm(lib, a, b, c if {2, 4} & set(linear) else None, alpha, beta)

        return jax.linear_transpose(of_linear, *(primals[i] for i in linear))(cotangent)

    assert_agrees(transposed, normal(rng, (5, 4)), normals(rng, *GEMM_SHAPES))


def test_an_integer_operand_has_no_gradient(rng):
    counts, (w, g) = rng.integers(0, 9, (5, 7), np.int32), normals(rng, (7, 4), (5, 4))
    in_counts, in_w = pull_back(nv.matmul, jnp.asarray(g), counts, w)
    assert in_counts.dtype == jax.dtypes.float0
    assert_product(in_w, counts.T, g)
