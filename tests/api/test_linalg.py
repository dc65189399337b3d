"""`nv.linalg` beside its namesakes: values, derivatives, `vmap` and errors."""

import functools
import inspect

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from checks import c64, examples, f32, like, normal, widened
from hypothesis import given
from hypothesis import strategies as st
from triangles import (
    assert_factors,
    assert_solves,
    badly_scaled,
    only,
    positive_definite,
    triangle,
)

import jax_nuvec as nv

NAMESAKES = {
    "cholesky": jnp.linalg.cholesky,
    "solve_triangular": jsl.solve_triangular,
    "cho_solve": jsl.cho_solve,
}
OURS = {name: getattr(nv.linalg, name) for name in NAMESAKES}
seeds, dtypes = st.integers(0, 2**31), st.sampled_from([f32, c64])
orders = st.one_of(st.integers(1, 9), st.integers(60, 70), st.integers(120, 300))
batches = st.sampled_from([(), (), (2,), (2, 1, 3)])


def assert_like_namesakes(program, *arrays):
    """`program(functions, *arrays)` must have their types, and their values in float64."""
    ours, theirs = (functools.partial(program, x) for x in (OURS, NAMESAKES))
    actual, types = jax.jit(ours)(*arrays), jax.eval_shape(theirs, *arrays)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.device_get(jax.jit(theirs)(*map(widened, arrays)))

    def compare(actual, kind, expected):
        assert (actual.shape, actual.dtype) == (kind.shape, kind.dtype)
        typical = np.sqrt(np.mean(abs(expected) ** 2))
        np.testing.assert_allclose(actual, expected, rtol=2.0**-16, atol=2.0**-16 * typical)

    jax.tree.map(compare, actual, types, exact)


@pytest.mark.parametrize("name", NAMESAKES)
def test_the_signature_is_the_namesakes(name):
    ours, theirs = (inspect.signature(x[name]).parameters.values() for x in (OURS, NAMESAKES))
    assert [(x.name, x.kind, x.default) for x in ours] == [
        (x.name, x.kind, x.default) for x in theirs
    ]


@examples(40, 8)
@given(seeds, dtypes, batches, orders, st.booleans(), st.booleans(), st.sampled_from([0, 25]))
def test_a_factor_has_a_small_residual(seed, dtype, batch, n, upper, is_transposed, spread):
    rng = np.random.default_rng(seed)
    a = badly_scaled(rng, positive_definite(rng, *batch, n, dtype=dtype), spread)

    def factor(x):
        x = x.mT if is_transposed else x
        return nv.linalg.cholesky(x, upper=upper, symmetrize_input=False)

    found = np.asarray(jax.jit(factor)(only(a).mT if is_transposed else only(a)))
    assert_factors(found.conj().mT if upper else found, a)


@examples(60, 12)
@given(
    *(seeds, dtypes, batches, orders, st.sampled_from([1, 2, 70]), st.sampled_from("NTC")),
    *(st.booleans(), st.booleans(), st.sampled_from(["", "a", "b", "ab"])),
)
def test_a_solve_has_a_small_residual(seed, dtype, batch, n, sides, trans, lower, unit, viewed):
    rng, kept = np.random.default_rng(seed), {"lower": lower, "unit_diagonal": unit}
    a, b = triangle(rng, *batch, n, dtype=dtype), normal(rng, (*batch, n, sides), dtype)

    def turned(a, b):
        return a.conj().mT if "a" in viewed else a, b.mT if "b" in viewed else b

    solve = jax.jit(lambda *x: nv.linalg.solve_triangular(*turned(*x), trans, **kept))
    x = np.asarray(solve(*turned(only(a, **kept), b)))
    assert_solves(x, a, b, transpose_a=trans != "N", conjugate_a=trans == "C", **kept)


@pytest.mark.parametrize("lower", [True, False])
def test_cho_solve_solves_with_either_factor(rng, lower):
    a, b = positive_definite(rng, 70, dtype=c64), normal(rng, (70, 3), c64)
    factor = only(np.asarray(nv.linalg.cholesky(a, upper=not lower)), lower=lower)
    x = nv.linalg.cho_solve((factor, lower), b)
    np.testing.assert_allclose(x, np.linalg.solve(widened(a), b), atol=2e-5)


def test_the_input_is_symmetrised_by_default(rng):
    a = positive_definite(rng, 6) + normal(rng, (6, 6)) / 20
    assert_like_namesakes(lambda f, a: f["cholesky"](a), a)


def test_only_a_matrix_that_is_not_positive_definite_gives_nan(rng):
    a = positive_definite(rng, 3, 6)
    a[1, 4, 4] = -1
    found = np.asarray(nv.linalg.cholesky(a))
    assert np.array_equal(found[1], jnp.linalg.cholesky(a[1]), equal_nan=True)
    assert_factors(found[::2], a[::2])


@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [((), (5,)), ((2,), (5,)), ((), (3, 5, 2)), ((2, 1), (3, 5, 4)), ((2,), (2, 5))],
)
@pytest.mark.filterwarnings("ignore:.*batched 1D solves")
def test_vectors_and_batches_broadcast(rng, of_a, of_b):
    a, b = triangle(rng, *of_a, 5), normal(rng, of_b, c64)
    assert_like_namesakes(lambda f, a, b: f["solve_triangular"](a, b, 1), a, b)


def test_integers_are_promoted():
    x = nv.linalg.solve_triangular(np.array([[2, 1], [0, 4]]), np.array([3, 2]))
    np.testing.assert_array_equal(x, f32.type([1.25, 0.5]), strict=True)


def test_empty_arrays_give_empty_results():
    assert nv.linalg.cholesky(np.zeros((0, 3, 3), f32)).shape == (0, 3, 3)
    assert nv.linalg.solve_triangular(np.eye(3, dtype=f32), np.zeros((3, 0), f32)).shape == (3, 0)


def _derivatives(fn, *arrays):
    """Forward and reverse, along directions that follow from the arrays."""
    tangent = jax.jvp(fn, arrays, tuple(jnp.flip(x, -1) for x in arrays))[1]
    y, pull_back = jax.vjp(fn, *arrays)
    return tangent, pull_back(jnp.flip(y, -2))


@examples(20, 3)
@given(seeds, dtypes, st.sampled_from([(5,), (2, 70), (140,)]), st.booleans())
def test_the_derivatives_of_a_factor(seed, dtype, shape, upper):
    def program(f, a):
        return _derivatives(functools.partial(f["cholesky"], upper=upper), a)

    a = positive_definite(np.random.default_rng(seed), *shape, dtype=dtype)
    assert_like_namesakes(program, a)


@examples(30, 6)
@given(
    *(seeds, dtypes, st.sampled_from([(5,), (2, 70), (140,)]), st.sampled_from("NTC")),
    *(st.booleans(), st.booleans()),
)
def test_the_derivatives_of_a_solve(seed, dtype, shape, trans, lower, unit):
    def program(f, a, b):
        return _derivatives(lambda a, b: f["solve_triangular"](a, b, trans, lower, unit), a, b)

    rng = np.random.default_rng(seed)
    assert_like_namesakes(
        program, triangle(rng, *shape, dtype=dtype), normal(rng, (*shape, 3), dtype)
    )


def test_without_symmetrising_only_the_lower_triangle_has_a_gradient(rng):
    def log_determinant(a):
        return 2 * jnp.log(jnp.diag(nv.linalg.cholesky(a, symmetrize_input=False))).sum()

    a = positive_definite(rng, 5)
    inverse = np.linalg.inv(widened(a))
    expected = np.tril(inverse) + np.tril(inverse, -1)
    np.testing.assert_allclose(jax.jit(jax.grad(log_determinant))(only(a)), expected, atol=1e-5)


def test_a_hessian_under_scan_and_remat(rng):
    def program(f, a, b):
        @jax.checkpoint
        def step(b, shift):
            return f["cho_solve"]((f["cholesky"](a + shift * jnp.eye(4)), True), b), None

        return jax.hessian(lambda shifts: jax.lax.scan(step, b, shifts)[0].sum())(abs(b[:2]))

    assert_like_namesakes(program, positive_definite(rng, 4), normal(rng, 4))


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (2, 0)], ids=str)
def test_vmap(rng, axes):
    def program(f, a, b):
        def solve(a, b):
            return f["solve_triangular"](f["cholesky"](a), b, lower=True)

        return jax.vmap(solve, axes)(a, b)

    stacks = positive_definite(rng, 3, 5), normal(rng, (3, 5, 2))
    arrays = [
        x[0] if i is None else np.moveaxis(x, 0, i) for x, i in zip(stacks, axes, strict=True)
    ]
    assert_like_namesakes(program, *arrays)


@pytest.mark.usefixtures("hopper")
def test_mapped_vectors_become_the_columns_of_one_solve():
    mapped = jax.vmap(nv.linalg.solve_triangular, (None, 0))
    (record,) = nv.explain(mapped)(like(300, 300), like(40, 300))
    assert (record.batch, record.m, record.n, record.k) == (1, 300, 40, 300)


def test_other_dtypes_run_in_xla_and_say_so(rng):
    a = widened(positive_definite(rng, 5))
    with jax.enable_x64(True):
        with pytest.raises(NotImplementedError, match=r"Cholesky.*no kernel takes float64"):
            nv.linalg.cholesky(a)
        with nv.options(strict=False):
            np.testing.assert_allclose(nv.linalg.cholesky(a), np.linalg.cholesky(a), rtol=1e-12)
        assert nv.explain(nv.linalg.cholesky)(a)[0].reason == "no kernel takes float64"


@pytest.mark.usefixtures("real_cpu")
def test_on_a_cpu_it_is_lax(rng):
    a, b = positive_definite(rng, 5), normal(rng, 5)
    ours, theirs = (f["cho_solve"]((f["cholesky"](a), True), b) for f in (OURS, NAMESAKES))
    np.testing.assert_array_equal(ours, theirs, strict=True)


_SQUARE = np.eye(3, dtype=f32)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("cholesky", [_SQUARE[:2]], ValueError, r"cholesky: a must have shape .* got \(2, 3\)"),
        ("cholesky", [[[1.0]]], TypeError, "a must be an array; got list"),
        ("solve_triangular", [_SQUARE, _SQUARE[:2]], ValueError, r"b has shape \(2, 3\)"),
        ("solve_triangular", [_SQUARE, 1.0], ValueError, r"b has shape \(\)"),
        ("solve_triangular", [_SQUARE, _SQUARE, "H"], ValueError, "trans must be .* got 'H'"),
        (
            "solve_triangular",
            [np.ones((2, 3, 3)), np.ones((4, 3, 1))],
            ValueError,
            "must broadcast",
        ),
        ("cho_solve", [_SQUARE, _SQUARE], TypeError, r"a pair \(c, lower\)"),
        ("cho_solve", [(_SQUARE[0], True), _SQUARE], ValueError, "cho_solve: c must have shape"),
    ],
)
def test_bad_arguments_are_named(name, arguments, error, message):
    with pytest.raises(error, match=message):
        OURS[name](*arguments)
