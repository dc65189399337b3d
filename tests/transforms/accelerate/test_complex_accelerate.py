"""complex64 products under `accelerate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_trees_close, bf16, f32, like, normal
from jax import lax

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("true_f32")

c64 = np.dtype(np.complex64)

# Each with the dtypes that its product is bound on, "c" for complex and "f" for float.
PRODUCTS = {
    "complex": ("cc", lambda z, w, x: z @ w),
    "conjugated": ("cc", lambda z, w, x: z.conj().T @ w.conj()),
    "Hermitian": ("cc", lambda z, w, x: 2 * z @ z.conj().T),
    "real first": ("fc", lambda z, w, x: x @ z),
    "real second": ("cf", lambda z, w, x: (z @ x.T).T),
    "cast": ("fc", lambda z, w, x: x.T.astype(c64) @ z),
    "cast and conjugated": ("cf", lambda z, w, x: z @ x.astype(c64).conj().T),
    "both cast": ("fc", lambda z, w, x: x.astype(c64) @ x.astype(c64)),
    "no epilogue": ("cc", lambda z, w, x: jnp.abs(z @ w) + x),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_values_and_gradients(rng, name):
    kinds, fn = PRODUCTS[name]
    z, w, weights = (normal(rng, (6, 6)) + 1j * normal(rng, (6, 6)) for _ in range(3))
    args = z, w, normal(rng, (6, 6))
    eqns = jax.make_jaxpr(nv.accelerate(fn))(*args).eqns
    (product,) = (eqn for eqn in eqns if "product" in eqn.params)
    assert "".join(x.aval.dtype.kind for x in product.invars) == kinds
    assert product.params["product"].epilogue.is_identity

    def with_gradients(fn):
        def loss(*args):
            return ((result := fn(*args)) * weights).real.sum(), result

        return jax.grad(loss, (0, 1, 2), has_aux=True)

    ours = with_gradients(nv.accelerate(fn)), nv.accelerate(with_gradients(fn))
    expected = jax.jit(with_gradients(fn))(*args)
    assert_trees_close(jax.jit(lambda *args: [f(*args) for f in ours])(*args), [expected] * 2)


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize(
    ("fn", "a", "reason"),
    [
        (jnp.matmul, bf16, "no kernel gives complex64 from bfloat16 and complex64"),
        (
            lambda a, b: lax.ragged_dot(a, b[None], jnp.array([8])),
            c64,
            "no kernel takes complex64",
        ),
    ],
)
def test_other_complex_products_are_left(fn, a, reason):
    with nv.options(target="sm_90"):
        (record,) = nv.explain(nv.accelerate(fn))(like(8, 8, dtype=a), like(8, 8, dtype=c64))
    assert (record.kernel, record.reason) == ("xla", reason)


@pytest.mark.usefixtures("hopper")
def test_fp8_never_applies():
    ours = nv.accelerate(lambda x, z: x.astype(c64) @ z, fp8=lambda _: "tensor")
    (record,) = nv.explain(ours)(like(64, 64, dtype=f32), like(64, 64, dtype=c64))
    assert record.notes[-1:] == ("not FP8, since complex products have no FP8 form",)


@pytest.mark.usefixtures("hopper")
def test_explain_notes_only_a_cast_that_stays():
    def product(x, z, matmul=jnp.matmul):
        return matmul(x.astype(c64), z)

    for fn, expected in (nv.accelerate(product), 0), (lambda *xs: product(*xs, nv.matmul), 1):
        (record,) = nv.explain(fn)(like(64, 64), like(64, 64, dtype=c64))
        assert sum("widens a from float32 to complex64" in x for x in record.notes) == expected
