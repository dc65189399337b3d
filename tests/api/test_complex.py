"""complex64 through the public functions, against complex128."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    F32_SUM,
    ON_GPU,
    TF32_SUM,
    assert_close,
    assert_like_float64,
    assert_product,
    bf16,
    c64,
    examples,
    f32,
    like,
    normal,
    normals,
    widened,
)
from hypothesis import given
from hypothesis import strategies as st

import jax_nuvec as nv

FORMS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.swapaxes(-1, -2),
    "conjugate": lambda x: x.conj(),
    "adjoint": lambda x: x.conj().swapaxes(-1, -2),
    "adjoint, the other way": lambda x: x.swapaxes(-1, -2).conj(),
    "conjugated twice": lambda x: x.conj().conj(),
}


@examples(on_gpu=60, elsewhere=12)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 7, 64, 131])] * 3),
    batches=st.sampled_from([((), ()), ((3,), (3,)), ((), (3,)), ((2, 1), (3,))]),
    forms=st.tuples(*[st.sampled_from(list(FORMS.values()))] * 2),
    dtypes=st.sampled_from([(c64, c64), (c64, c64), (f32, c64), (c64, f32), (bf16, c64)]),
    precision=st.sampled_from([None, "tensorfloat32", "TF32_TF32_F32_X3"]),
)
def test_any_shape_form_and_mix(sizes, batches, forms, dtypes, precision):
    (m, n, k), (of_a, of_b), rng = sizes, forms, np.random.default_rng(0)
    a, b = normal(rng, (*batches[0], m, k), dtypes[0]), normal(rng, (*batches[1], k, n), dtypes[1])
    product = jax.jit(lambda x, y: nv.matmul(of_a(x), of_b(y), precision=precision))
    actual = product(of_a(a), of_b(b))
    assert actual.dtype == c64
    assert_product(actual, a, b, TF32_SUM if precision == "tensorfloat32" else F32_SUM)


def test_einsum_and_dot_general(rng):
    a, b, c = normals(rng, (4, 5, 6), (6, 4, 7), (7, 3), dtype=c64)
    wide = [widened(x) for x in (a, b, c)]
    for subscripts, count in ("bik,kbj->jbi", 2), ("bik,kbj,jl->il", 3):
        expected, size = (np.einsum(subscripts, *map(f, wide[:count])) for f in (np.positive, abs))
        assert_close(nv.einsum(subscripts, *(a, b, c)[:count]), expected, size)
    assert_product(nv.dot_general(a, b, (((2,), (0,)), ((0,), (1,)))), a, b.swapaxes(0, 1))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtypes", [(c64, c64), (f32, c64), (c64, f32)], ids=["cc", "rc", "cr"])
def test_xla_makes_no_copy(form, dtypes):
    product = jax.jit(lambda x, y: nv.matmul(FORMS[form](x), FORMS[form](y)))
    operands = [like(2048, 2048, dtype=x) for x in dtypes]
    (record,) = nv.explain(product)(*operands)
    assert (record.method, record.result_dtype) == ("3xf16", "complex64")
    assert (record.m, record.n, record.k, record.notes) == (*[2048] * 3, ("splits a", "splits b"))
    # A conjugate that nothing reads is still in the lowered text, so this follows the operands.
    task = record._task.problem
    is_conjugate = form in ("conjugate", "adjoint", "adjoint, the other way")
    assert [x.conjugated for x in (task.a, task.b)] == [is_conjugate and x == c64 for x in dtypes]
    assert record.workspace_bytes < 2048**2 * (25 if dtypes == (c64, c64) else 13)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [c64, f32])
def test_the_compiled_program_is_one_call(dtype):
    product = jax.jit(lambda x, y, z: nv.gemm(x.conj().T, y, z, alpha=2j))
    operands = like(512, 256, dtype=c64), like(512, 384, dtype=dtype), like(256, 384, dtype=c64)
    text = product.lower(*operands).compile().as_text()
    assert text.count("custom-call(") == 1
    assert not any(f" {x}(" in text for x in ("real", "imag", "complex", "transpose", "convert"))


@pytest.mark.parametrize("run", ["simulated", "emulated"])
def test_gemm(rng, request, run):
    if run == "emulated" and not ON_GPU:
        request.getfixturevalue("emulated")
    a, b, c = normals(rng, (9, 20), (20, 7), (9, 7), dtype=c64)
    gemm = jax.jit(lambda c, alpha, beta: nv.gemm(a, b, c, alpha=alpha, beta=beta))
    total, size = widened(a) @ widened(b), abs(widened(a)) @ abs(widened(b))
    assert_close(gemm(c, 1 - 2j, 0.5j), (1 - 2j) * total + 0.5j * c, 3 * size + abs(c))
    assert_close(gemm(c * np.nan, 1j, 0j), 1j * total, size)


@pytest.mark.parametrize("shape", [(), (7,), (9, 1)])
@pytest.mark.parametrize("dtype", [c64, f32, bf16])
def test_gemm_broadcasts_and_promotes_c(rng, shape, dtype):
    a, b, c = normal(rng, (9, 20), c64), normal(rng, (20, 7)), normal(rng, shape, dtype)
    total, size = widened(a) @ widened(b), abs(widened(a)) @ abs(widened(b))
    assert_close(nv.gemm(a, b, c, alpha=2), 2 * total + widened(c), 2 * size + abs(widened(c)))


def _gemm(matmul, a, b, c, alpha):
    return nv.gemm(a, b, c, alpha=alpha) if matmul is nv.matmul else alpha * (a @ b) + c


@pytest.mark.parametrize("dtypes", [(c64, c64), (f32, c64), (c64, f32)], ids=["cc", "rc", "cr"])
def test_derivatives_have_jax_s_conventions(rng, dtypes):
    a, b = normal(rng, (2, 5, 6), dtypes[0]), normal(rng, (6, 4), dtypes[1])
    c, alpha = normal(rng, (4,), c64), normal(rng, (), c64)

    def derivatives(matmul, a, b, c, alpha):
        def loss(a, b, c, alpha):
            y = matmul(a.conj(), b) * _gemm(matmul, a, b, c, alpha)
            return (jax.vmap(lambda x: matmul(x, x.conj().T))(y).imag ** 2).sum() + y.real.sum()

        return jax.jvp(jax.grad(loss, (0, 1, 2, 3)), (a, b, c, alpha), (a, b, c, alpha))

    actual = jax.jit(functools.partial(derivatives, nv.matmul))(a, b, c, alpha)
    types = jax.eval_shape(functools.partial(derivatives, jnp.matmul), a, b, c, alpha)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.jit(functools.partial(derivatives, jnp.matmul))(*map(widened, (a, b, c, alpha)))
    for found, kind, wanted in zip(*map(jax.tree.leaves, (actual, types, exact)), strict=True):
        assert found.dtype == kind.dtype
        assert_close(found, np.asarray(wanted), np.abs(np.asarray(wanted)).max(), 8 * F32_SUM)


def test_a_real_operand_s_gradient_computes_only_the_real_part(rng):
    a, b, g = normal(rng, (5, 6)), normal(rng, (6, 4), c64), normal(rng, (5, 4), c64)

    def gradient(matmul, a, b, g):
        return jax.vjp(lambda a: matmul(a, b), a)[1](g)[0]

    (record,) = nv.explain(functools.partial(gradient, nv.matmul))(a, b, g)
    assert (record.dtype, record.result_dtype) == ("complex64", "float32")
    assert_close(gradient(nv.matmul, a, b, g), (widened(g) @ b.T).real, abs(widened(g)) @ abs(b.T))
    # That product has derivatives too.
    twice = jax.grad(lambda a, b, g: (gradient(nv.matmul, a, b, g) ** 2).sum(), (1, 2))(a, b, g)
    plain = jax.grad(lambda a, b, g: ((g @ b.T).real ** 2).sum(), (1, 2))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(twice[0], plain(a, b, g)[0], atol=1e-4)
        np.testing.assert_allclose(twice[1], plain(a, b, g)[1], atol=1e-4)


@pytest.mark.usefixtures("real_cpu")
@pytest.mark.parametrize("precision", [None, "TF32_TF32_F32_X3"])
def test_lax_gives_the_same_values_elsewhere(rng, precision):
    a, b = normal(rng, (5, 6)), normal(rng, (6, 4), c64)
    product = functools.partial(nv.matmul, precision=precision)
    assert_product(product(a, b), a, b)
    assert_product(product(b.T, a.T), b.T, a.T)
    gradient = jax.grad(lambda a: product(a, b).imag.sum())(a)
    assert_like_float64(gradient, lambda a: jnp.broadcast_to(b.imag.sum(1), a.shape), a)


@pytest.mark.usefixtures("allow_fall_back")
def test_an_algorithm_that_only_xla_has_keeps_the_imaginary_parts(rng):
    a, b = (normal(rng, (9, 9), c64) for _ in range(2))
    result = nv.matmul(a, b, precision="BF16_BF16_F32")
    assert (abs(result - widened(a) @ widened(b)) <= 2**-6 * abs(a) @ abs(b)).all()


def test_gemm_with_a_real_result_takes_the_real_part(rng):
    def ours(a, b, c):
        return nv.gemm(a, b, c, alpha=2, preferred_element_type=f32)

    def with_gradients(fn):
        return jax.value_and_grad(lambda *xs: jnp.sin(fn(*xs)).sum(), (0, 1, 2))

    args = normal(rng, (5, 5), c64), normal(rng, (5, 5), c64), normal(rng, (5, 5))
    plain = with_gradients(lambda a, b, c: (2 * a @ b + c).real)
    assert_like_float64(jax.jit(with_gradients(ours))(*args), plain, *args)


@pytest.mark.usefixtures("allow_fall_back")
def test_explain_says_what_xla_does():
    x, real = like(8, 8, dtype=c64), like(8, 8)
    (record,) = nv.explain(functools.partial(nv.linear, activation=jnp.exp))(x, x)
    assert "XLA applies the epilogue, since only gemm has an epilogue for complex64" in record.notes
    (record,) = nv.explain(nv.gemm)(real, real, x)
    assert record.reason == "no kernel mixes real accumulators or inputs with complex64"


def test_a_row_does_not_depend_on_its_batch(rng):
    a, b = normals(rng, (200, 96), (96, 40), dtype=c64)
    with nv.options(batch_invariant=True):
        assert np.array_equal(nv.matmul(a[:3], b), nv.matmul(a, b)[:3])


@pytest.mark.parametrize("specs", [(jax.P("x"), jax.P()), (jax.P(None, "x"), jax.P("x"))])
def test_on_a_mesh(rng, mesh, specs):
    a, b = normal(rng, (16, 24), c64), normal(rng, (24, 8), c64)
    placed = [
        jax.device_put(x, jax.NamedSharding(mesh, y)) for x, y in zip((a, b), specs, strict=True)
    ]
    is_explicit = bool(mesh.explicit_axes)
    out_sharding = jax.NamedSharding(mesh, jax.P("x")) if is_explicit else None
    product = jax.jit(lambda a, b: nv.matmul(a.conj(), b, out_sharding=out_sharding))
    assert_product(product(*placed), a.conj(), b)
