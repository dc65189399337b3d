"""Python numbers, literals and NumPy values, which JAX hands to our rules as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS, DIFFERENTIABLE, arguments_of
from checks import assert_trees_close

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("reused_executables")

OUTER = ((), ()), ((), ())
A = np.arange(6, dtype=np.float32).reshape(2, 3) / 4

# Ours and the same in plain JAX, of two scalars, and linear in the first.
OF_SCALARS = {
    "dot_general": (lambda x, y: nv.dot_general(x, y, OUTER), lambda x, y: x * y),
    "dot_general with an array": (lambda x, y: nv.dot_general(x, A, OUTER), lambda x, y: x * A),
    "einsum": (lambda x, y: nv.einsum(",->", x, y), lambda x, y: x * y),
    "einsum of three": (lambda x, y: nv.einsum(",,ij->ij", x, y, A), lambda x, y: x * y * A),
    "gemm's alpha": (lambda x, y: nv.gemm(A, A.T, alpha=x) * y, lambda x, y: x * y * (A @ A.T)),
    "gemm's c": (
        lambda x, y: nv.gemm(0 * A, A.T, x, beta=y),
        lambda x, y: jnp.full((2, 2), x * y),
    ),
    "linear": (lambda x, y: nv.linear(0 * A[0], A[0], x) * y, lambda x, y: x * y),
    "fused_matmul": (
        lambda x, y: nv.fused_matmul(A[1], A[1], lambda s, p, q: s * p * q, x, y),
        lambda x, y: (A[1] @ A[1]) * x * y,
    ),
    "elementwise": (nv.elementwise(lambda x, y: x * jnp.sin(y)), lambda x, y: x * jnp.sin(y)),
    "add": (lambda x, y: nv.add(x, x) * y, lambda x, y: 2 * x * y),
    "exp": (lambda x, y: x * nv.exp(y), lambda x, y: x * jnp.exp(y)),
}
USES = {
    "jvp": lambda f, x: jax.jvp(f, (x, x), (x, x)),
    "grad": lambda f, x: jax.grad(lambda x, y: f(x, y).sum(), (0, 1))(x, x),
    "hessian": lambda f, x: jax.hessian(lambda x: f(x, x))(x),
    "jvp of jvp": lambda f, x: jax.jvp(lambda x: jax.jvp(f, (x, x), (x, x)), (x,), (x,)),
    "vmap": lambda f, x: jax.vmap(f, (0, None))(A[1], x),
    "vmap of a literal": lambda f, x: jax.vmap(jax.jit(lambda y: f(y, x)))(A[1]),
    "grad of a literal": lambda f, x: jax.grad(jax.jit(lambda y: f(y, x).sum()))(x),
    "vjp": lambda f, x: jax.vjp(f, x, x)[1](x if np.ndim(y := f(x, x)) == 0 else np.asarray(y)),
    "linear_transpose": lambda f, x: jax.linear_transpose(lambda y: f(y, x), x)(
        x if np.ndim(y := f(x, x)) == 0 else np.asarray(y)
    ),
}


def test_the_second_derivative_of_a_square():
    assert jax.hessian(lambda x: nv.dot_general(x, x, OUTER))(1.0) == 2


@pytest.mark.sweep
@pytest.mark.parametrize("x", [1.5, np.float32(1.5), np.array(1.5)], ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("name", OF_SCALARS)
def test_scalars(name, x):
    ours, plain = OF_SCALARS[name]
    for use in USES.values():
        assert_trees_close(*(jax.tree.map(jnp.asarray, use(f, x)) for f in (ours, plain)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", CALLS)
def test_numpy_arrays(name):
    def results(convert):
        call, (first, *others) = CALLS[name], map(convert, arguments_of(CALLS[name]))
        found = [jax.vmap(lambda x: call(x, *others))(convert(np.stack([first, first])))]
        if name in DIFFERENTIABLE:
            result, pull_back = jax.vjp(lambda x: call(x, *others), first)
            found.append(pull_back(convert(result)))
        if name in DIFFERENTIABLE and "fp8" not in name:
            found.append(jax.jvp(lambda x: call(x, *others), (first,), (first,)))
        return found

    jax.tree.map(np.testing.assert_array_equal, results(np.asarray), results(jnp.asarray))
