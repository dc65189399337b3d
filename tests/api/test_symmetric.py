"""Products of an array with itself: when one triangle is computed, and that the result is right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import (
    DTYPES,
    F32_SUM,
    assert_agrees,
    assert_close,
    assert_product,
    bf16,
    c64,
    f32,
    like,
    normal,
    normals,
    widened,
)

import jax_nuvec as nv

SYMMETRIC, HERMITIAN = (f"{x}: one triangle, mirrored" for x in ("symmetric", "Hermitian"))


def symmetry_in(fn, *args):
    (record,) = nv.explain(fn)(*args)
    return next((note for note in record.notes if note in (SYMMETRIC, HERMITIAN)), None)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("fn", "shape", "dtype", "expected"),
    [
        (lambda x: nv.matmul(x, x.T), (1024, 2048), f32, SYMMETRIC),
        (lambda x: nv.matmul(x.T, x), (1001, 777), bf16, SYMMETRIC),
        (lambda x: nv.einsum("bik,bjk->bji", x, x), (4, 512, 512), bf16, SYMMETRIC),
        (lambda x: nv.einsum("abk,cdk->abcd", x, x), (32, 32, 512), bf16, SYMMETRIC),
        (jax.vmap(lambda x: nv.gemm(x, x.T, x, alpha=2)), (4, 512, 512), f32, SYMMETRIC),
        (lambda x: nv.matmul(x, x.conj().T), (512, 512), c64, HERMITIAN),
        (lambda x: nv.matmul(x.T.conj(), x), (512, 512), c64, HERMITIAN),
        (lambda x: nv.matmul(x.conj(), x.conj().T), (512, 512), c64, SYMMETRIC),
        (lambda x: nv.matmul(x, x), (512, 512), f32, None),
        (lambda x: nv.matmul(x, (x + 1).T), (512, 512), f32, None),
        (lambda x: nv.einsum("bik,jbk->bij", x, x), (128, 128, 128), bf16, None),
        (lambda x: nv.einsum("ikl,jlk->ij", x, x), (512, 32, 32), bf16, None),
    ],
)
def test_explain_says_when_it_applies(fn, shape, dtype, expected):
    assert symmetry_in(fn, like(*shape, dtype=dtype)) == expected


@pytest.mark.parametrize(
    ("subscripts", "shape"),
    [
        ("ik,jk->ji", (6, 5)),
        ("ik,kj->ij", (6, 6)),
        ("bik,jbk->bij", (4, 4, 4)),
        ("kib,kjb->ijb", (5, 6, 3)),
        ("kil,kjl->ij", (3, 4, 5)),
        ("kil,ljk->ij", (3, 4, 3)),
        ("akb,ckd->abcd", (2, 5, 3)),
        ("akb,ckd->badc", (3, 5, 3)),
        ("akb,ckd->abdc", (3, 5, 3)),
        ("i,j->ij", (6,)),
    ],
)
def test_any_contraction_of_an_array_with_itself(rng, subscripts, shape):
    x = normal(rng, shape, c64)
    for other in jnp.positive, jnp.conj:
        actual = jax.jit(lambda x, other=other: nv.einsum(subscripts, x, other(x)))(x)
        expected = np.einsum(subscripts, widened(x), widened(other(x)))
        assert_close(actual, expected, np.einsum(subscripts, abs(widened(x)), abs(widened(x))))


@pytest.mark.parametrize("dtype", [*DTYPES, c64])
@pytest.mark.parametrize("shape", [(3, 5, 40), (333, 130), (130, 9000)])
def test_the_result_is_right_and_exactly_mirrored(rng, dtype, shape):
    x = normal(rng, shape, dtype)
    actual = np.asarray(jax.jit(lambda x: nv.matmul(x, x.conj().mT))(x))
    assert_product(actual, x, x.conj().mT)
    assert np.array_equal(actual, actual.conj().mT)


@pytest.mark.parametrize("dtype", [bf16, f32])
def test_an_epilogue_need_not_be_symmetric(rng, dtype):
    x, bias, c = normals(rng, (200, 72), (200,), (200, 200), dtype=dtype)

    def kernel_matrix(x, bias, c):
        return nv.fused_matmul(x, x.T, lambda acc, u, v: jnp.abs(acc + u) * v, bias, c)

    total, size = (f(widened(x)) @ f(widened(x.T)) + f(widened(bias)) for f in (np.positive, abs))
    assert_close(jax.jit(kernel_matrix)(x, bias, c), abs(total) * c, size * c, 2 * F32_SUM)


def test_derivatives(rng):
    def gradient(of, x, g):
        return jax.grad(lambda x: (of.gemm(x, x.T, g, alpha=2) * g).sum())(x)

    assert_agrees(gradient, *normals(rng, (9, 7), (9, 9)))


def test_an_eager_call_sees_one_array_given_twice(rng, kernel_calls):
    with jax.default_device(jax.devices("cpu")[0]):
        x, y = map(jnp.asarray, normals(rng, (13, 11), (13, 11)))
        for other in x, y:
            assert_product(nv.einsum("ik,jk->ij", x, other), x, other.T)
    assert [problem.symmetry is not None for problem in kernel_calls] == [True, False]


@pytest.mark.usefixtures("hopper")
def test_the_operand_is_prepared_once():
    def gram(x, **options):
        return nv.matmul(x.conj().T, x, **options)

    for dtype, copies in (f32, 1), (c64, 4):
        (record,) = nv.explain(gram)(like(4096, 4096, dtype=dtype))
        assert record.notes[0] == "splits a"
        assert record.workspace_bytes < 1.01 * copies * 4 * 4096**2
    tf32 = functools.partial(gram, precision="tensorfloat32")
    assert nv.explain(tf32)(like(4096, 4096))[0].notes == ("repacks a", SYMMETRIC)


@pytest.mark.usefixtures("hopper")
def test_a_deep_k_is_split():
    (record,) = nv.explain(lambda x: nv.matmul(x, x.T))(like(512, 2**20))
    assert record.split_k > 1
    assert SYMMETRIC in record.notes


@pytest.mark.usefixtures("hopper")
def test_explain_says_why_both_triangles_are_computed():
    def notes(**options):
        with nv.options(**options):
            return nv.explain(lambda x: nv.matmul(x, x.conj().T))(like(4096, 4096, dtype=c64))[
                0
            ].notes

    assert "both triangles, since batch_invariant is set" in notes(batch_invariant=True)
    assert "both triangles, since one would not fit the workspace" in notes(
        max_workspace_bytes=2**26
    )
