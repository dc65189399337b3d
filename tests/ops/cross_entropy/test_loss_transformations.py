"""The loss under JAX's transformations, and the work that it is lowered to."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_like_float64, bf16, f32, like
from jax import lax
from losses import assert_within, draw_head, in_float64

import jax_nuvec as nv
from jax_nuvec.ops.cross_entropy import primitive
from jax_nuvec.ops.cross_entropy.chunks import tokens_per_chunk

TOKENS, FEATURES, CLASSES = 20000, 512, 50257
LARGE = like(TOKENS, FEATURES, dtype=bf16), like(FEATURES, CLASSES, dtype=bf16)
LABELS = like(TOKENS, dtype="int32")


def plain(x, w, labels, *, weights=1.0, reduction="mean", z_loss=0.0, softcap=None):
    logits = jnp.matmul(x, w, precision="highest")
    logits = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
    log_z = jax.nn.logsumexp(logits, -1)
    picked = (logits * jax.nn.one_hot(labels, w.shape[1], dtype=x.dtype)).sum(-1)
    weights = weights * (labels >= 0).astype(x.dtype)
    losses = weights * (log_z - picked + z_loss * log_z**2)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}[reduction]


def _squared(loss):
    return lambda *arguments: jnp.square(loss(*arguments)).sum()


def _mapped(loss, axes):
    def run(x, w, labels):
        stacks = x, w, labels
        given = (
            y if axis is None else jnp.stack([y, y[::-1]], axis)
            for y, axis in zip(stacks, axes, strict=True)
        )
        return jax.vmap(loss, axes)(*given)

    return run


def _scanned(loss):
    def run(x, w, labels):
        return lax.scan(lambda _, y: (None, loss(y[0], w, y[1])), None, (x, labels))[1]

    return run


def _grad(loss, of=(0, 1)):
    return jax.grad(_squared(loss), of)


def _forward(loss):
    return lambda x, w, y: jax.jvp(lambda x, w: loss(x, w, y), (x, w), (jnp.cos(x), jnp.sin(w)))


def _pushed_through_pullback(loss):
    def run(x, w, labels):
        value, pull_back = jax.vjp(lambda x, w: loss(x, w, labels), x, w)
        return jax.linear_transpose(pull_back, value)((jnp.cos(x), jnp.sin(w)))

    return run


USES = {
    "grad of vmap": lambda f: _grad(_mapped(f, (1, None, 0))),
    "grad of vmap over labels": lambda f: _grad(_mapped(f, (None, None, 2))),
    "grad of vmap over w": lambda f: _grad(_mapped(f, (None, 1, None))),
    "vmap of grad": lambda f: _mapped(_grad(f), (0, None, 0)),
    "vmap of grad by x": lambda f: _mapped(_grad(f, 0), (0, None, None)),
    "grad by w of scan": lambda f: _grad(_scanned(f), 1),
    "grad of remat": lambda f: _grad(_scanned(jax.checkpoint(f))),
    "jvp": _forward,
    "jacfwd": jax.jacfwd,
    "vmap of jvp": lambda f: _mapped(_forward(f), (None, 0, None)),
    "transposed pullback": _pushed_through_pullback,
    "jvp of grad": lambda f: _forward(_grad(f)),
    "grad of grad": lambda f: _grad(lambda *x: _grad(f, 1)(*x)),
    "grad of jvp": lambda f: _grad(lambda *x: _forward(f)(*x)[1]),
}


@pytest.mark.sweep
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("use", USES)
def test_a_transformation_agrees_with_the_plain_expression(rng, use, reduction):
    head = draw_head(rng, (2, 5), 8, 21, f32)
    ours, other = (
        USES[use](functools.partial(f, reduction=reduction, z_loss=0.05, softcap=4.0))
        for f in (nv.linear_cross_entropy, plain)
    )
    assert_like_float64(jax.jit(ours)(*head), other, *head, terms=64)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_its_scalars_may_be_traced_mapped_and_differentiated(rng, reduction):
    x, w, labels = draw_head(rng, 9, 8, 21, f32)

    def use(f):
        def loss(x, z_loss, softcap):
            return f(x, w, labels, reduction=reduction, z_loss=z_loss, softcap=softcap)

        return lambda *a: (
            jax.vmap(loss, (None, 0, 0))(*a),
            _grad(loss, (0, 1, 2))(a[0], a[1][0], a[2][0]),
        )

    arguments = x, np.float32([0.1, 0]), np.float32([2, 30])
    actual = jax.jit(use(nv.linear_cross_entropy))(*arguments)
    assert_like_float64(actual, use(plain), *arguments, terms=64)


def test_forward_mode_takes_chunks_and_ignores_a_nan(rng, monkeypatch):
    monkeypatch.setattr(primitive, "_TANGENT_TOKENS", 4)
    x, w, labels = draw_head(rng, (2, 7), 8, 21, f32)
    labels[0, 0], spoilt = -1, x.copy()
    spoilt[0, 0] = np.nan
    for reduction in "mean", "none":
        ours, other = (
            _forward(functools.partial(f, reduction=reduction))
            for f in (nv.linear_cross_entropy, plain)
        )
        assert_like_float64(jax.jit(ours)(spoilt, w, labels), other, x, w, labels, terms=64)
    assert "stablehlo.while" in jax.jit(ours).lower(x, w, labels).as_text()


def test_inside_shard_map_the_gradient_of_w_is_summed(rng, explicit_mesh):
    x, w, labels = draw_head(rng, 16, 8, 21)

    @jax.shard_map(in_specs=(jax.P("x"), jax.P(), jax.P("x")), out_specs=jax.P())
    def loss(x, w, labels):
        return lax.psum(nv.linear_cross_entropy(x, w, labels, reduction="sum"), "x")

    placed = jax.reshard((x, w, labels), (jax.P("x"), jax.P(), jax.P("x")))
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed)
    expected = in_float64(x, w, labels, reduction="sum")
    for actual, wanted in zip((value, *gradients), expected, strict=False):
        assert_within(actual, wanted._replace(bound=2 * wanted.bound))


def _none(*head):
    return nv.linear_cross_entropy(*head, reduction="none").std()


def _by_example(x, w, labels):
    examples = x.reshape(4, -1, FEATURES), w, labels.reshape(4, -1)
    return jax.vmap(nv.linear_cross_entropy, (0, None, 0))(*examples).mean()


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("fn", "products"),
    [
        (nv.linear_cross_entropy, 1),
        (jax.value_and_grad(nv.linear_cross_entropy, (0, 1)), 3),
        (nv.accelerate(jax.value_and_grad(nv.linear_cross_entropy, (0, 1))), 3),
        (jax.value_and_grad(nv.linear_cross_entropy, 0), 2),
        (jax.value_and_grad(jax.checkpoint(nv.linear_cross_entropy), (0, 1)), 4),
        (jax.value_and_grad(_none, (0, 1)), 4),
        (jax.value_and_grad(_by_example, (0, 1)), 4),
    ],
)
def test_the_number_of_products(fn, products):
    records = nv.explain(fn)(*LARGE, LABELS)
    assert {x.kernel for x in records} == {"wgmma"}
    work = sum(x.repeats * x.batch * x.m * x.n * x.k for x in records)
    assert work == products * TOKENS * FEATURES * CLASSES
    assert {x.workspace_bytes for x in records if x.n == CLASSES and x.k == FEATURES} == {0}


def _arrays_in(fn, *arguments, platform):
    """The sizes of the lowered program's arrays, by dtype."""
    text = jax.jit(fn).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    found = set(re.findall(r"tensor<((?:\d+x)+)(\w+)>", text))
    return text, {(int(np.prod(list(map(int, x.split("x")[:-1])))), dtype) for x, dtype in found}


@pytest.mark.usefixtures("hopper")
def test_without_a_derivative_nothing_is_larger_than_w():
    text, arrays = _arrays_in(nv.linear_cross_entropy, *LARGE, LABELS, platform="cuda")
    assert max(arrays) == (FEATURES * 50304, "bf16")
    assert "nuvec_rescale" not in text


@pytest.mark.parametrize("platform", ["cuda", "cpu"])
def test_a_gradient_holds_one_chunk_and_copies_no_tied_embedding(real_cpu, platform):
    def loss(x, embedding, labels):
        return nv.linear_cross_entropy(x, embedding.T, labels)

    with nv.options(target="sm_90"):
        arguments = LARGE[0], like(CLASSES, FEATURES, dtype=bf16), LABELS
        text, arrays = _arrays_in(jax.grad(loss, (0, 1)), *arguments, platform=platform)
    assert max(arrays)[0] <= 4096 * 50304
    products = re.findall(r"(?:call @launch|dot_general).*", text)
    assert any(f"{CLASSES}x{FEATURES}" in x for x in products)
    assert not any(f"<{FEATURES}x50" in x for x in products)


def test_a_scan_stacks_gradients_in_their_own_dtype(real_cpu):
    steps = like(3, 16, 8, dtype=bf16), like(8, 21, dtype=bf16), like(3, 16, dtype="int32")
    text, _ = _arrays_in(_grad(_scanned(nv.linear_cross_entropy), 1), *steps, platform="cpu")
    assert set(re.findall(r"3x8x21x(\w+)", text)) == {"bf16"}


@pytest.mark.gpu
def test_the_compiled_step_of_a_tied_embedding_holds_one_chunk():
    step = jax.grad(lambda x, w, labels: nv.linear_cross_entropy(x, w.T, labels), (0, 1))
    compiled = jax.jit(step).lower(LARGE[0], like(CLASSES, FEATURES, dtype=bf16), LABELS).compile()
    chunk, total = 2 * 4096 * CLASSES, 4 * FEATURES * CLASSES
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * chunk + total
    assert not re.search(
        rf"\[{FEATURES},{CLASSES}\]\S* (copy|transpose|fusion)", compiled.as_text()
    )


@pytest.mark.parametrize(
    ("tokens", "limit", "expected"),
    [(100, None, 100), (4097, None, 2304), (32768, None, 4096), (10000, 10**8, 768), (9, 10**5, 1)],
)
def test_chunks_are_about_equal_and_within_the_limit(tokens, limit, expected):
    assert tokens_per_chunk(tokens, 768, 10**5, limit) == expected


@pytest.mark.parametrize(("features", "expected"), [(2048, 5632), (2560, 6656), (16384, 8192)])
def test_a_wider_model_takes_larger_chunks(features, expected):
    assert tokens_per_chunk(32768, features, 10**5, None) == expected


@pytest.mark.usefixtures("hopper")
def test_explain_says_what_is_not_done(allow_fall_back):
    (record,) = nv.explain(nv.accelerate(nv.linear_cross_entropy, fp8="tensor"))(
        like(64, 64, dtype=bf16), like(64, 99, dtype=bf16), like(64, dtype="int32")
    )
    assert {"not FP8, since the loss has no FP8 form", "XLA pads w"} <= set(record.notes)
    with jax.enable_x64(True):
        wide = like(8, 8, dtype="float64"), like(8, 9, dtype="float64"), like(8, dtype="int32")
        (record,) = nv.explain(jax.grad(nv.linear_cross_entropy, (0, 1)))(*wide)
        assert (record.reason, record.repeats) == ("no kernel takes float64", 3)
        with nv.options(strict=True), pytest.raises(NotImplementedError, match="cross-entropy of"):
            jax.jit(nv.linear_cross_entropy).trace(*wide).lower(lowering_platforms=("cuda",))


def test_an_export_for_two_platforms_and_any_batch(rng, real_cpu, allow_fall_back):
    x, w, labels = draw_head(rng, 16, 8, 21)
    export = jax.export.export(
        jax.jit(jax.grad(nv.linear_cross_entropy)),
        platforms=["cpu", "cuda"],
        disabled_checks=nv.export_checks(),
    )
    (tokens,) = jax.export.symbolic_shape("tokens")
    fixed, symbolic = (
        export(x, w, labels),
        export(like(tokens, 8, dtype=bf16), w, like(tokens, dtype="int32")),
    )
    assert "@nuvec_rescale" in fixed.mlir_module()
    for exported in fixed, symbolic:
        assert_within(exported.call(x, w, labels), in_float64(x, w, labels)[1])
