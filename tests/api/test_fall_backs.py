"""What no kernel covers runs through lax, and is right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    DTYPES,
    assert_agrees,
    assert_close,
    assert_product,
    bf16,
    f16,
    f32,
    like,
    normal,
    normals,
    pull_back,
)

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("allow_fall_back")


def complex_normals(rng, *shapes):
    return [np.complex64(normal(rng, shape) + 1j * normal(rng, shape)) for shape in shapes]


def test_float64(rng):
    a, b, c = normals(rng, (5, 7), (7, 4), (4,), dtype=np.float64)
    with jax.enable_x64(True):
        result = nv.gemm(a, b, c, alpha=0.1, beta=0.3)
    assert result.dtype == np.float64
    assert_close(result, 0.1 * a @ b + 0.3 * c, abs(a) @ abs(b) + abs(c), tolerance=2**-50)


def test_x64_mode_leaves_narrower_products_on_our_kernels(rng):
    with jax.enable_x64(True), nv.options(strict=True):
        a, b = normals(rng, (5, 7), (7, 4))
        result = nv.gemm(a, b, 0.0, alpha=np.float64(1), beta=2.0)
    assert result.dtype == f32
    assert_product(result, a, b)


@pytest.mark.parametrize(("dtype", "preferred"), [("i4", None), ("i1", "i4"), ("?", None)])
def test_integers(rng, dtype, preferred):
    a, b = (rng.integers(-100, 100, shape).astype(dtype) for shape in [(5, 7), (7, 4)])
    result = nv.matmul(a, b, preferred_element_type=preferred)
    np.testing.assert_array_equal(result, np.matmul(a, b, dtype=preferred), strict=True)


def test_integer_gemm_stays_exact():
    a = np.full((2, 2), 2**12 + 1, np.int32)
    result = nv.gemm(a, a, a, alpha=3.0, beta=-1)
    np.testing.assert_array_equal(result, 3 * a @ a - a, strict=True)
    with pytest.raises(TypeError, match="alpha is float32"):
        nv.gemm(a, a, alpha=0.5)


def test_integer_operands_with_a_float_c(rng):
    a, c = rng.integers(-9, 9, (4, 4), np.int32), normal(rng, (4,))
    assert_agrees(lambda lib, a, c: lib.gemm(a, a, c, alpha=0.5), a, c)


@pytest.mark.parametrize("real", [[], [0], [0, 1], [2, 3]], ids=str)
def test_complex_gemm_and_its_gradients(rng, real):
    def with_gradients(lib, g, *xs):
        def gemm(a, b, c, alpha):
            return lib.gemm(a, b, c, alpha=alpha)

        return gemm(*xs), pull_back(gemm, g, *xs)

    g, *arrays = complex_normals(rng, (5, 4), (5, 7), (7, 4), (4,), ())
    assert_agrees(with_gradients, g, *(x.real if i in real else x for i, x in enumerate(arrays)))


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.complex128, jnp.float8_e4m3fn])
def test_strict_forbids_a_fall_back_and_says_why(dtype):
    a = like(8, 8, dtype=dtype)
    refusal = pytest.raises(NotImplementedError, match="strict=True")
    with jax.enable_x64(dtype == jnp.complex128), nv.options(strict=True), refusal as error:
        jax.jit(nv.matmul).lower(a, a)
    assert np.dtype(dtype).name in str(error.value)


def test_symbolic_shapes_export_through_lax(rng):
    a, b = normals(rng, (5, 7), (7, 4))
    (rows,) = jax.export.symbolic_shape("rows")
    for product in nv.matmul, nv.gemm, functools.partial(nv.einsum, "ij,jk"):
        exported = jax.export.export(jax.jit(product))(like(rows, 7), like(7, 4))
        assert_product(exported.call(a, b), a, b)


@pytest.mark.usefixtures("real_cpu")
class TestOnTheCpu:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_gemm_and_its_gradients(self, rng, dtype):
        def with_gradients(lib, g, a, b, c):
            gemm = functools.partial(lib.gemm, alpha=0.3)
            return gemm(a, b, c), pull_back(gemm, g, a, b, c)

        shapes = (2, 3, 5, 4), (2, 1, 5, 70), (3, 70, 4), (2, 3, 5, 4)
        assert_agrees(with_gradients, *normals(rng, *shapes, dtype=dtype))

    @pytest.mark.parametrize(
        ("dtype", "result"),
        [(f16, f16), (bf16, bf16), (bf16, f32), (f32, bf16), (f16, bf16)],
        ids=str,
    )
    def test_sums_are_kept_in_f32(self, rng, dtype, result):
        a, b = normals(rng, (3, 4096), (4096, 5), dtype=dtype)
        assert_product(nv.matmul(a, b, preferred_element_type=result), a, b)

    def test_strict_is_for_gpus_only(self, rng):
        a, b = normals(rng, (5, 7), (7, 4))
        with nv.options(strict=True):
            assert_product(nv.matmul(a, b), a, b)
            (record,) = nv.explain(nv.matmul)(a, b)
        assert (record.kernel, record.reason) == ("xla", "the platform is cpu")

    def test_a_traced_zero_beta_ignores_c(self, rng):
        a, b = normals(rng, (5, 7), (7, 4))
        c = np.float32([np.nan, np.inf, -np.inf, 1])
        assert_product(jax.jit(nv.gemm)(a, b, c, beta=0.0), a, b)
