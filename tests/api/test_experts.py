"""`experts`' values and gradients, and its checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import DTYPES, ON_GPU, assert_like_float64, bf16, examples, f16, f32, like, normal
from expert_layers import (
    assert_step_is_right,
    clamped_glu,
    dense_loop,
    draw_layer,
    smooth_glu,
    step_of,
)
from hypothesis import given
from hypothesis import strategies as st
from problems import sizes_up_to

import jax_nuvec as nv

ROUTINGS = {
    "random": lambda rng, x, experts: x,
    "idle experts": lambda rng, x, experts: x // 3 * 3,
    "one expert": lambda rng, x, experts: np.full_like(x, experts - 1),
    "repeated": lambda rng, x, experts: np.repeat(x[:, :1], x.shape[1], 1),
    "out of range": lambda rng, x, experts: rng.integers(-experts, 2 * experts, x.shape, np.int32),
    "none in range": lambda rng, x, experts: x + np.iinfo(np.int32).min,
}


@pytest.fixture
def kernels(request):
    if not ON_GPU:
        request.getfixturevalue("emulated")


@examples(on_gpu=40, elsewhere=5)
@given(
    st.integers(0, 2**32),
    st.tuples(
        *map(sizes_up_to, (300, 150, 150)), st.sampled_from([1, 3, 8, 70]), st.integers(1, 4)
    ),
    st.sampled_from(DTYPES),
    st.sampled_from([{}, {"biases": "gud"}, {"gate": False, "biases": "d"}]),
)
def test_random_layers_agree_with_float64_under_every_routing(seed, sizes, dtype, form):
    rng = np.random.default_rng(seed)
    learned, indices = draw_layer(rng, *sizes, dtype, **form)
    step = jax.jit(step_of(nv.experts))
    for routing in ROUTINGS.values():
        assert_step_is_right(rng, learned, routing(rng, indices, sizes[3]), run=lambda _: step)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("sizes", "dtype", "biases", "keywords", "target"),
    [
        (((2, 70), 72, 136, 4, 2), bf16, "gud", {"glu": smooth_glu}, None),
        ((1, 64, 64, 300, 8), bf16, "", {}, None),
        ((40, 24, 40, 3, 2), f16, "", {}, "sm_80"),
    ],
    ids=["biases", "one token", "ampere"],
)
def test_on_the_kernels(rng, sizes, dtype, biases, keywords, target):
    learned, indices = draw_layer(rng, *sizes, dtype, biases=biases)
    indices[..., 0] -= 1
    with nv.options(target=target):
        assert_step_is_right(rng, learned, indices, **keywords)


def test_gpt_oss_in_true_f32(rng):
    """In 16 bits, a saved pre-activation may round to the other side of the clamp."""
    assert_step_is_right(
        rng, *draw_layer(rng, 50, 24, 40, 4, 2, f32, biases="gud"), glu=clamped_glu
    )


@pytest.mark.parametrize("form", [{"biases": "gud"}, {"gate": False}])
def test_through_lax(rng, real_cpu, form):
    learned, indices = draw_layer(rng, 50, 24, 40, 4, 2, **form)
    assert_step_is_right(rng, learned, indices - 1, activation=jax.nn.gelu)


@pytest.mark.usefixtures("kernels")
def test_a_nan_stays_with_its_token_and_its_experts(rng):
    learned, indices = draw_layer(rng, 24, 16, 24, 4, 2, biases="d")
    indices %= 3
    indices[0], indices[1], cotangent = -1, 2, normal(rng, (24, 16), bf16)
    step = jax.jit(step_of(nv.experts))
    clean = step(learned, indices, cotangent)
    learned["x"][0] = learned["weights"][0] = cotangent[0] = np.nan
    for idle in learned["w_gate"], learned["w_up"], learned["w_down"], learned["biases"][2]:
        idle[3] = np.nan
    jax.tree.map(np.testing.assert_array_equal, step(learned, indices, cotangent), clean)
    learned["x"][1] = np.nan
    result, gradients = step(learned, indices, cotangent)
    np.testing.assert_array_equal(np.isnan(result).any(1), np.arange(24) == 1)
    np.testing.assert_array_equal(np.isnan(gradients["w_up"]).any((1, 2)), np.arange(4) == 2)


@pytest.mark.gpu
def test_a_larger_layer_has_the_same_bits_on_every_run(rng):
    learned, indices = draw_layer(rng, 1500, 256, 384, 12, 4, biases="gud")
    first = assert_step_is_right(np.random.default_rng(1), learned, indices)
    step, cotangent = (
        jax.jit(step_of(nv.experts)),
        normal(np.random.default_rng(1), (1500, 256), bf16),
    )
    for _ in range(10):
        jax.tree.map(np.testing.assert_array_equal, step(learned, indices, cotangent), first)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "sizes", [(0, 8, 8, 2, 2), (3, 8, 8, 2, 0), (3, 8, 0, 2, 2), (3, 0, 8, 2, 2), ((), 8, 8, 2, 2)]
)
def test_empty_axes_and_a_lone_token(rng, sizes):
    learned, indices = draw_layer(rng, *sizes, f32, biases="d")
    cotangent = np.ones_like(learned["x"])
    actual, expected = (step_of(f)(learned, indices, cotangent) for f in (nv.experts, dense_loop))
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-2, strict=True), actual, expected
    )


def test_an_activation_may_close_over_learned_values(rng):
    learned, indices = draw_layer(rng, 20, 8, 16, 3, 2, f32)

    def loss(layer, x, slopes):
        given = learned | {"x": x, "activation": lambda y: y * jax.nn.sigmoid(slopes * y)}
        return jnp.square(
            layer(
                indices=indices,
                **jax.tree.map(lambda y: y if callable(y) else jnp.asarray(y, x.dtype), given),
            )
        ).sum()

    arguments = learned["x"], normal(rng, 16)
    for of in 0, (0, 1):
        ours, other = (jax.grad(functools.partial(loss, f), of) for f in (nv.experts, dense_loop))
        assert_like_float64(jax.jit(ours)(*arguments), other, *arguments, terms=64)


def test_an_activation_without_a_kernel_runs_in_xla_unless_strict(rng):
    layer = draw_layer(rng, 20, 8, 16, 3, 2, f32)
    with pytest.raises(NotImplementedError, match="XLA would apply the epilogue"):
        assert_step_is_right(rng, *layer, activation=jax.nn.softmax)
    with nv.options(strict=False):
        assert_step_is_right(rng, *layer, activation=jax.nn.softmax)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": like(5, 2)}, TypeError, "indices must hold integers; got float32"),
        ({"weights": like(5, 2, dtype="int32")}, TypeError, "weights must hold real floats"),
        ({"w_up": None}, TypeError, "w_up must be an array; got NoneType"),
        (
            {"x": like(5, 9)},
            ValueError,
            r"x and w_up must have shapes .* got \(5, 9\) and \(3, 8, 16\)",
        ),
        ({"indices": like(5, dtype="int32")}, ValueError, "x and indices must have shapes"),
        ({"weights": like(5, 3)}, ValueError, r"weights must have shape \(5, 2\); got \(5, 3\)"),
        ({"w_down": like(3, 8, 16)}, ValueError, r"w_down must have shape \(3, 16, 8\)"),
        ({"w_up": like(*jax.export.symbolic_shape("e, 8, 16"))}, ValueError, "cannot be symbolic"),
        ({"biases": (None, None)}, TypeError, r"biases must be \(b_gate, b_up, b_down\)"),
        ({"biases": (None, None, jnp.ones(8))}, ValueError, r"b_down must have shape \(3, 8\)"),
        ({"w_gate": None, "biases": (jnp.ones((3, 16)), None, None)}, ValueError, "without w_gate"),
        ({"w_gate": None, "glu": jnp.multiply}, ValueError, "glu takes a gate, and w_gate is None"),
        ({"activation": "silu"}, TypeError, "activation must be a function"),
        ({"glu": jnp.append}, ValueError, r"must keep a row's shape \(16,\); got \(32,\)"),
    ],
)
def test_an_error_names_the_argument(changes, error, message):
    given = {
        "x": like(5, 8),
        "w_gate": like(3, 8, 16),
        "w_up": like(3, 8, 16),
        "w_down": like(3, 16, 8),
    }
    given |= {"indices": like(5, 2, dtype="int32"), "weights": like(5, 2)} | changes
    arrays = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    with pytest.raises(error, match=f"experts: .*{message}"):
        jax.eval_shape(lambda traced: nv.experts(**given | traced), arrays)
