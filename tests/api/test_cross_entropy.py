"""`linear_cross_entropy`'s values and gradients, and its checks."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import DTYPES, ON_GPU, bf16, examples, f16, f32, like, normal, widened
from hypothesis import given
from hypothesis import strategies as st
from losses import (
    Expected,
    assert_loss_is_right,
    assert_within,
    draw_head,
    in_chunks_of,
    in_float64,
    loss_and_gradients,
)
from problems import sizes_up_to

import jax_nuvec as nv

REDUCTIONS = "mean", "sum", "none"


@pytest.fixture(params=["kernels", "lax"])
def _both_ways(request):
    """Without a GPU, the kernels run on the emulator."""
    if request.param == "lax":
        request.getfixturevalue("real_cpu")
    elif not ON_GPU:
        request.getfixturevalue("emulated")


both_ways = pytest.mark.usefixtures("_both_ways")


def _total_error(actual, expected):
    return np.linalg.norm(widened(actual) - expected.value)


@examples(on_gpu=60, elsewhere=12)
@given(
    st.integers(0, 2**32),
    st.tuples(sizes_up_to(600), sizes_up_to(200), sizes_up_to(3000)),
    st.sampled_from(DTYPES),
    st.sampled_from([0.01, 1, 6, 40]),
    st.booleans(),
    st.fixed_dictionaries(
        {"reduction": st.sampled_from(REDUCTIONS)},
        optional={"z_loss": st.just(1e-2), "softcap": st.just(8.0), "pull": st.just(-3.0)},
    ),
)
def test_random_heads_agree_with_float64(seed, sizes, dtype, spread, is_tied, keywords):
    rng = np.random.default_rng(seed)
    head = draw_head(rng, *sizes, dtype, spread=spread)
    weights = rng.random(sizes[0]).astype(f32) if seed % 2 else None
    assert_loss_is_right(*head, weights=weights, is_tied=is_tied, **keywords)


@examples(on_gpu=30, elsewhere=5)
@given(
    st.integers(0, 2**32),
    st.tuples(st.sampled_from([256, 300]), st.integers(48, 200), st.integers(500, 5000)),
    st.sampled_from([0.05, 1, 4, 12]),
    st.sampled_from([0, 0.8]),
    st.sampled_from([128, 512]),
)
def test_it_is_at_least_as_close_to_float64_as_optax(seed, sizes, spread, share_predicted, chunk):
    rng = np.random.default_rng(seed)
    x, w, labels = draw_head(rng, *sizes, spread=spread, ignored=0)
    predicted = (widened(x) @ widened(w)).argmax(1)
    labels = np.where(rng.random(len(x)) < share_predicted, predicted, labels).astype(np.int32)

    def in_optax(x, w):
        # XLA would otherwise skip the rounding to bf16.
        logits = jax.lax.optimization_barrier(x @ w).astype(f32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), losses

    with jax.default_device(jax.devices("cpu")[0]):
        gradients, losses = jax.jit(jax.grad(in_optax, (0, 1), has_aux=True))(x, w)
    with in_chunks_of(chunk, x, w):
        of_ours = loss_and_gradients(x, w, labels)[1:3]
    ours = nv.linear_cross_entropy(x, w, labels, reduction="none"), *of_ours
    exact = in_float64(x, w, labels, reduction="none")[0], *in_float64(x, w, labels)[1:3]
    # With small logits both gradients have the same two roundings, of which each takes a sample.
    bounds = 0.1, *[1.1 if spread <= 1 else 0.7] * 2
    for own, other, expected, bound in zip(ours, (losses, *gradients), exact, bounds, strict=True):
        assert _total_error(own, expected) <= bound * _total_error(other, expected)


@pytest.mark.sweep
@both_ways
@pytest.mark.parametrize(
    ("dtype", "is_tied", "keywords"),
    [
        (bf16, False, {}),
        (bf16, True, {"reduction": "none", "z_loss": 0.1}),
        (f16, False, {"softcap": 3.0, "z_loss": 0.01, "reduction": "sum"}),
    ],
)
def test_chunks_of_unequal_sizes(rng, dtype, is_tied, keywords):
    x, w, labels = draw_head(rng, (3, 70), 64, 301, dtype)
    with in_chunks_of(64, x, w):
        weights = rng.random((3, 70)).astype(f32)
        assert_loss_is_right(x, w, labels, weights=weights, is_tied=is_tied, **keywords)


@pytest.mark.sweep
@both_ways
@pytest.mark.parametrize(("sizes", "chunk"), [((17, 9, 65), 1000), ((32, 256, 2001), 16)])
def test_an_odd_vocabulary_with_a_short_k(rng, sizes, chunk):
    x, w, labels = draw_head(rng, *sizes)
    with in_chunks_of(chunk, x, w):
        assert_loss_is_right(x, w, labels)


@both_ways
@pytest.mark.parametrize(("features", "is_tied"), [(64, False), (34, True)])
def test_folded_tokens_beside_rescaled_ones(rng, features, is_tied):
    """Only those with ordinary logits, weights and features keep their exponentials as they are."""
    x, w, labels = draw_head(rng, 96, features, 300)
    x[:, 0], w[0] = np.resize([0, 0, -9, 30, -60, 90], 96), 1
    x[:, 1], w[1] = np.resize([0, 0, 0, 0, 1], 96), np.where(np.arange(300) < 128, 0, -50)
    weights = np.resize([1, 0.5, 2, 1, 0, 1e-35, 1], 96).astype(f32)
    x[0], x[1, 2], labels[1], labels[10:30] = x[0] * 2.0**-100, np.nan, -100, 7
    with in_chunks_of(48, x, w):
        assert_loss_is_right(x, w, labels, weights=weights, is_tied=is_tied)


@both_ways
def test_tiny_features_keep_their_gradient_beside_large_exponentials(rng):
    x, w, labels = draw_head(rng, 64, 64, 256, spread=10)
    x, w = (x * 2.0**-90).astype(bf16), (w * 2.0**90).astype(bf16)
    with in_chunks_of(32, x, w):
        assert_loss_is_right(x, w, labels, reduction="sum")


@both_ways
@pytest.mark.parametrize(("largest", "weight"), [(100, 1), (39, 1e-27)])
def test_ordinary_logits_keep_their_gradient_in_a_rescaled_token(rng, largest, weight):
    """exp(-largest) times the weight underflows, though no probability does."""
    x, w = np.eye(64, dtype=bf16), (38 - rng.random((64, 256))).astype(bf16)
    w[:, 0], labels = largest, np.zeros(64, np.int32)
    weights = np.resize([1, weight], 64).astype(f32)
    with in_chunks_of(32, x, w):
        loss = assert_loss_is_right(x, w, labels, weights=weights, reduction="sum")[0]
    expected = in_float64(x, w, labels, weights=weights, reduction="sum")[0]
    np.testing.assert_allclose(loss, expected.value, rtol=1e-4)


def test_folding_costs_the_gradient_of_w_no_rounding(request, rng):
    """Each class's gradient is nearly all its labels' terms, which rounding x would spoil."""
    if not ON_GPU:
        request.getfixturevalue("emulated")
    x, w, labels = draw_head(rng, 96, 64, 256, spread=0.5)
    labels[:20] = 3
    with in_chunks_of(32, x, w):
        of_w = loss_and_gradients(x, w, labels)[2]
    exact = in_float64(x, w, labels)[2]
    assert _total_error(of_w, exact) < 1.02 * _total_error(exact.value.astype(bf16), exact)


def test_what_cannot_be_refused_gives_nan(rng):
    head = draw_head(rng, 32, 8, 21, ignored=0)
    assert np.isnan(nv.linear_cross_entropy(*head, weights=np.full(32, 3e37, f32)))
    assert np.isnan(nv.linear_cross_entropy(*head, softcap=jnp.zeros(())))


@pytest.mark.sweep
@both_ways
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [-30000, 0, 30000])
def test_logits_in_the_tens_of_thousands(rng, dtype, offset):
    """Whole numbers make the logits exact, so that nothing hides an error after them."""
    x, w = rng.integers(-1, 2, (32, 64)).astype(f32), rng.integers(-1, 2, (64, 256)).astype(f32)
    x[:, 0], w[0] = 128, offset // 128
    x[:16, 1], w[1] = 128, rng.integers(-128, 128, 256)
    x, w, labels = x.astype(dtype), w.astype(dtype), rng.integers(0, 256, 32, np.int32)
    labels[::2] = (widened(x) @ widened(w)).argmax(1)[::2]
    actual = loss_and_gradients(x, w, labels, reduction="none")
    losses, *gradients, _ = in_float64(x, w, labels, reduction="none", has_exact_logits=True)
    np.testing.assert_allclose(actual[0], losses.value, rtol=2e-5, atol=1e-30)
    for found, expected in zip(actual[1:], gradients, strict=False):
        assert_within(found, expected)


@both_ways
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tiny_probability_keeps_its_gradient(dtype):
    """Each token has a feature of its own, so w's gradient is that of the logits."""
    lowest = -11 if dtype == f16 else -70
    w = np.linspace(lowest, 0, 64 * 256).reshape(256, 64).T.astype(dtype)
    x, labels = np.eye(64, dtype=dtype), np.full(64, 255, np.int32)
    _, _, of_w, _ = assert_loss_is_right(x, w, labels, reduction="sum", pull=1024.0)
    assert np.all(of_w != 0)


@both_ways
def test_a_loss_scale_keeps_f16_gradients_from_underflowing(rng):
    x, w, labels = draw_head(rng, 32, 64, 256, f16)
    weights = np.full(32, 2.0**-28, f32)
    actual = assert_loss_is_right(x, w, labels, weights=weights, reduction="sum", pull=2.0**24)
    assert np.mean(actual[2] != 0) > 0.99


@both_ways
def test_a_single_class_has_no_loss(rng):
    x, w, labels = draw_head(rng, 32, 64, 1, spread=100)
    assert not any(np.any(x) for x in loss_and_gradients(x, w, labels)[:3])


@both_ways
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_with_no_counted_label_all_is_zero(rng, reduction):
    x, w, _ = draw_head(rng, 32, 64, 256)
    labels, x[0], w[:, 0] = np.resize(np.int32([-1, 256, -100, 2**31 - 1]), 32), np.nan, np.nan
    results = loss_and_gradients(x, w, labels, weights=np.ones(32, f32), reduction=reduction)
    assert not any(np.any(x) for x in results)


@both_ways
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_nan_counts_only_in_a_counted_row(rng, reduction):
    x, w, labels = draw_head(rng, 32, 64, 256, ignored=0)
    weights = np.ones(32, f32)
    labels[3], x[3, 5], weights[3] = -100, np.nan, np.nan
    assert_loss_is_right(x, w, labels, weights=weights, reduction=reduction)
    clean = in_float64(x, w, labels, weights=weights, reduction=reduction)[1]
    x[7, 0] = np.nan
    loss, of_x, of_w, _ = loss_and_gradients(x, w, labels, weights=weights, reduction=reduction)
    np.testing.assert_array_equal(np.isnan(loss), np.arange(32) == 7 if loss.ndim else True)
    assert np.isnan(of_w).all()
    assert np.isnan(of_x[7]).all()
    assert_within(np.delete(of_x, 7, 0), Expected(*(np.delete(y, 7, 0) for y in clean)))


@both_ways
def test_classes_masked_by_minus_infinity(rng):
    x, w, labels = draw_head(rng, 32, 64, 256, ignored=0)
    x[:, 0], w[0, 128:], labels = 1, -np.inf, labels % 128
    expected = in_float64(x, w[:, :128], labels, reduction="none")[0]
    assert_within(nv.linear_cross_entropy(x, w, labels, reduction="none"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "is_tied"), [(bf16, False), (bf16, True), (f32, False)])
def test_gpt2s_vocabulary_in_three_chunks(rng, dtype, is_tied):
    x, w, labels = draw_head(rng, 700, 128, 50257, dtype)
    labels[:2] = 0, 50256
    with in_chunks_of(256 if dtype == bf16 else 500, x, w):
        first = assert_loss_is_right(x, w, labels, is_tied=is_tied)
        again = loss_and_gradients(x, w, labels, is_tied=is_tied)
    for own, other in zip(first[:3], again, strict=False):
        np.testing.assert_array_equal(own, other)


@pytest.mark.parametrize(
    "shape", [((0,), 8, 5), ((2, 0), 8, 5), ((3,), 0, 5), ((3,), 8, 0), ((), 8, 5)]
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_empty_axes_and_one_token(rng, shape, reduction):
    tokens, features, classes = shape
    x, w = normal(rng, (*tokens, features)), normal(rng, (features, classes))
    labels = np.zeros(tokens, np.int32)
    loss, *gradients, _ = loss_and_gradients(x, w, labels, reduction=reduction)
    expected = 0 if 0 in (*tokens, classes) else np.log(np.exp(x @ w).sum(-1)) - (x @ w)[..., 0]
    np.testing.assert_allclose(loss, np.broadcast_to(np.mean(expected), loss.shape), rtol=1e-5)
    assert [y.shape for y in gradients] == [x.shape, w.shape]
    assert all(np.isfinite(y).all() for y in gradients)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_labels_of_any_integer_type(rng, dtype):
    x, w, _ = draw_head(rng, 4, 8, 300)
    labels = np.array([0, 127, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 2], dtype)
    expected = in_float64(x, w, np.array([y if y < 300 else -1 for y in labels.tolist()]))[0]
    with jax.enable_x64(True):
        assert_within(nv.linear_cross_entropy(x, w, labels), expected)


def test_two_dtypes_are_promoted_and_float64_is_kept(rng, allow_fall_back):
    x, w, labels = draw_head(rng, 9, 8, 30, f32)
    with jax.default_matmul_precision("highest"):
        loss, of_x, of_w, _ = loss_and_gradients(x.astype(bf16), w, labels)
    assert (loss.dtype, of_x.dtype, of_w.dtype) == (f32, bf16, f32)
    assert_within(of_w, in_float64(x.astype(bf16).astype(f32), w, labels)[2])
    with jax.enable_x64(True):
        loss = nv.linear_cross_entropy(widened(x), widened(w), labels)
    np.testing.assert_allclose(loss, in_float64(x, w, labels)[0].value, rtol=1e-13)


def test_a_row_has_the_same_bits_in_any_batch_if_asked(rng):
    x, w, labels = draw_head(rng, 300, 64, 1000)
    weights = rng.random(300).astype(f32)
    with nv.options(batch_invariant=True):
        whole, part = (
            loss_and_gradients(x[:n], w, labels[:n], weights=weights[:n], reduction="none")
            for n in (300, 7)
        )
    # The stand-in for the kernels sums as XLA does.
    tolerance = 0 if ON_GPU else 2.0**-7
    for own, other in zip(whole[:2], part, strict=False):
        np.testing.assert_allclose(widened(own[:7]), widened(other), rtol=tolerance)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": like(4)}, TypeError, "labels must hold integers.*float32"),
        ({"labels": like(4, dtype=bool)}, TypeError, "labels must hold integers.*bool"),
        ({"labels": [0, 1, 2, 3]}, TypeError, "labels must be an array; got list"),
        ({"labels": like(4, 1, dtype="int32")}, ValueError, r"labels .* \(4,\).* got \(4, 1\)"),
        ({"x": like(4, 8, dtype="int32")}, TypeError, "x must hold real floats; got int32"),
        ({"w": like(8, 9, dtype="complex64")}, TypeError, "w must hold real floats"),
        ({"w": like(9, 8)}, ValueError, r"got \(4, 8\) and \(9, 8\). Pass a tied embedding as w.T"),
        ({"w": like(8)}, ValueError, r"x and w must have shapes"),
        ({"w": like(8, 2**31)}, ValueError, "w may have 2,147,483,647 columns"),
        ({"weights": like(5)}, ValueError, r"weights must broadcast .* \(4,\); got \(5,\)"),
        ({"weights": like(4, 1)}, ValueError, "weights must broadcast"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of .* got 'avg'"),
        ({"softcap": 0}, ValueError, "softcap must be positive and finite, or None; got 0"),
        ({"softcap": math.nan}, ValueError, "softcap must be positive"),
        ({"z_loss": like(2)}, ValueError, "z_loss must be a scalar"),
        ({"z_loss": "1e-4"}, TypeError, "z_loss must be an array; got str"),
    ],
)
def test_an_error_names_the_argument(changes, error, message):
    given = {"x": like(4, 8), "w": like(8, 9), "labels": like(4, dtype="int32")} | changes
    arrays = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    with pytest.raises(error, match=f"linear_cross_entropy: .*{message}"):
        jax.eval_shape(lambda traced: nv.linear_cross_entropy(**given | traced), arrays)


def test_a_workspace_too_small_for_one_token_is_refused(rng):
    loss = functools.partial(nv.linear_cross_entropy, *map(jnp.asarray, draw_head(rng, 4, 8, 30)))
    message = re.escape("needs 76 bytes for one token, which is over max_workspace_bytes=75")
    with nv.options(max_workspace_bytes=75), pytest.raises(ValueError, match=message):
        loss()
