"""A product is judged with the copies and passes that XLA would make around it."""

import jax
import jax.numpy as jnp
import pytest
from checks import assert_like_float64, bf16, f32, like, normals
from jax import lax

import jax_nuvec as nv
from jax_nuvec.runtime import stacking

pytestmark = pytest.mark.usefixtures("hopper")

X, W, STACK = (like(*x, dtype=bf16) for x in [(4096, 2048), (2048, 2048), (4, 2048, 2048)])


def scanned(layer):
    return lambda x, ws: lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]


def stacked_result(x, w):
    return lax.scan(lambda x, _: (x + 1, x @ w), x, length=4)[1]


def by_index(x, ws):
    return lax.fori_loop(0, len(ws), lambda i, x: x @ ws[i], x)


CASES = {
    "alone": (jnp.matmul, W, False),
    "a scanned weight": (scanned(jnp.matmul), STACK, True),
    "through calls": (scanned(jax.checkpoint(jax.jit(lambda x, w: x @ w.T))), STACK, True),
    "indexed by hand": (by_index, STACK, True),
    "a stacked result": (stacked_result, W, True),
    "a weight that is cast": (scanned(lambda x, w: x @ w.astype(bf16)), like(4, 2048, 2048), False),
    "one weight for every trip": (
        lambda x, w: lax.fori_loop(0, 4, lambda _, x: x @ w, x),
        W,
        False,
    ),
    "a result that is also read": (
        lambda x, w: lax.scan(lambda x, _: (x @ w,) * 2, x, length=4),
        W,
        False,
    ),
}


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize("fuses_slices", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_level_product_is_taken_where_xla_would_copy_for_its_own(monkeypatch, name, fuses_slices):
    monkeypatch.setattr(stacking, "_FUSES_SLICES", fuses_slices)
    fn, w, is_copied = CASES[name]
    (record,) = nv.explain(nv.accelerate(fn))(X, w)
    is_taken = is_copied and fuses_slices
    assert (record.reason is None, "in place in its scan's stack" in record.notes) == (
        is_taken,
    ) * 2


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize(
    ("subscripts", "shape", "is_taken"),
    [
        ("bqhd,bkhd->bhqk", (8, 1024, 16, 64), True),
        ("bhqd,bhkd->bhqk", (8, 16, 1024, 64), False),
        ("bqhd,bkhd->bhqk", (8, 1024, 16, 32), False),
    ],
    ids=["heads inside the rows", "heads outside", "thin"],
)
def test_xlas_transposes_count_where_the_products_are_level(subscripts, shape, is_taken):
    fn = nv.accelerate(lambda q, k: jnp.einsum(subscripts, q, k))
    (record,) = nv.explain(fn)(*[like(*shape, dtype=bf16)] * 2)
    assert (record.reason is None) == is_taken


@pytest.mark.usefixtures("allow_fall_back")
@pytest.mark.parametrize("key_heads", [8, 32])
def test_xla_keeps_attentions_level_products_and_the_layout_of_its_scores(key_heads):
    def loss(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).astype(f32).var()

    q, k = (like(2, 2048, heads, 128, dtype=bf16) for heads in (32, key_heads))
    records = nv.explain(nv.accelerate(jax.grad(loss, (0, 1, 2))))(q, k, k)
    assert [record.kernel for record in records] == ["xla"] * 6


def accumulate(total, x, g):
    return total + (x.T @ g).astype(f32)


def over_microbatches(total, xs, gs, compute=jnp.negative):
    def step(total, batch):
        return accumulate(total, *map(compute, batch)), None

    return lax.scan(step, total, (xs, gs))[0]


def aliases(fn, *args, donated=()):
    jitted = jax.jit(nv.accelerate(fn), donate_argnums=donated)
    text = jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @nuvec") == 1
    assert "stablehlo.convert" not in text
    return "output_operand_alias" in text


def test_a_gradient_is_accumulated_in_place_where_nothing_else_needs_the_buffer(monkeypatch):
    monkeypatch.setattr(stacking, "_FUSES_SLICES", True)
    args, batches = (like(2048, 2048), X, X), [like(4, 4096, 2048, dtype=bf16)] * 2
    assert aliases(over_microbatches, args[0], *batches)
    assert not aliases(lambda *xs: over_microbatches(*xs, lambda x: x), args[0], *batches)
    assert aliases(accumulate, *args, donated=0)
    assert not aliases(accumulate, *args)
    assert not aliases(lambda total, *xs: (accumulate(total, *xs), total.sum()), *args, donated=0)


@pytest.mark.parametrize("split_k", [None, 3])
@pytest.mark.parametrize(("dtype", "size"), [(bf16, 520), (bf16, 333), (f32, 520)])
def test_accumulated_gradients_are_right(rng, true_f32, dtype, size, split_k):
    (total,), batches = normals(rng, (size, size)), normals(rng, *[(3, 384, size)] * 2, dtype=dtype)
    with nv.options(split_k=split_k):
        actual = jax.jit(nv.accelerate(over_microbatches))(total, *batches)
    assert_like_float64(
        actual, lambda t, x, g: t + jnp.einsum("bkm,bkn->mn", x, g), total, *batches, terms=1152
    )


@pytest.mark.gpu
def test_a_scanned_gated_model_runs_each_call_once_and_copies_no_weight(rng, h100):
    def step(x, *stacks):
        def layer(x, w):
            return x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2], None

        return jax.grad(lambda w: lax.scan(layer, x, w)[0].astype(f32).var())(stacks)

    shapes = (4096, 1024), (3, 1024, 2048), (3, 1024, 2048), (3, 2048, 1024)
    args, ours = [like(*x, dtype=bf16) for x in shapes], nv.accelerate(step)
    compiled, plain = (jax.jit(fn).lower(*args).compile() for fn in (ours, step))
    assert (
        compiled.as_text().count('custom_call_target="nuvec') == len(nv.explain(ours)(*args)) == 8
    )
    sizes = [x.memory_analysis().temp_size_in_bytes for x in (compiled, plain)]
    assert sizes[0] < 0.7 * sizes[1]
