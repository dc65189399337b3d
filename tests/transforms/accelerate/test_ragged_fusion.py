"""The patterns that `accelerate` finds around `lax.ragged_dot`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import ON_GPU, assert_like_float64, bf16, f32, like, normal
from jax import lax

import jax_nuvec as nv

SIZES = np.int32([30, 0, 21])


def _two_weights(x, w, sizes):
    gate, up = (lax.ragged_dot(x, y, sizes) for y in (w["gate"], w["up"]))
    return jax.nn.silu(gate) * up


def _packed(x, w, sizes):
    gate, up = jnp.split(lax.ragged_dot(x, w["packed"], sizes), 2, -1)
    return jax.nn.sigmoid(gate) * (up + 1)


def _biased(x, w, sizes):
    return jax.nn.gelu(lax.ragged_dot(x, w["up"], sizes) + w["bias"])


def _other_sizes(x, w, sizes):
    return jax.nn.silu(lax.ragged_dot(x, w["gate"], sizes)) * lax.ragged_dot(
        x, w["up"], sizes[::-1]
    )


HIDDEN = {f.__name__[1:]: f for f in (_two_weights, _packed, _biased, _other_sizes)}


def _shapes(width, hidden):
    inner = dict.fromkeys(("gate", "up"), (3, width, hidden))
    return inner | {"packed": (3, width, 2 * hidden), "bias": (hidden,), "down": (3, hidden, width)}


def _step(name):
    def loss(x, w, sizes):
        return jnp.square(lax.ragged_dot(HIDDEN[name](x, w, sizes), w["down"], sizes)).sum()

    return jax.grad(loss, (0, 1))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", HIDDEN)
def test_it_fuses_both_passes(name):
    w = {key: like(*shape, dtype=bf16) for key, shape in _shapes(512, 1024).items()}
    records = nv.explain(nv.accelerate(_step(name)))(like(8192, 512, dtype=bf16), w, SIZES)
    assert {x.kernel for x in records} == {"wgmma"}
    assert ("with its gate" in records[0].notes) == (name in ("two_weights", "packed"))
    assert bool(records[0].epilogue) == (name != "other_sizes")
    assert any("mul" in x.epilogue for x in records if x.phase == "backward")
    assert not any("XLA" in note for x in records for note in x.notes)


@pytest.mark.sweep
@pytest.mark.parametrize("name", HIDDEN)
def test_values_stay_those_of_lax_even_past_the_last_group(rng, name, request):
    if name == "packed" and not ON_GPU:
        request.getfixturevalue("emulated")
    w = {key: (normal(rng, shape) / 4).astype(bf16) for key, shape in _shapes(16, 24).items()}
    arguments = normal(rng, (64, 16), bf16), w, SIZES

    def both(*arguments):
        return HIDDEN[name](*arguments), _step(name)(*arguments)

    assert_like_float64(jax.jit(nv.accelerate(both))(*arguments), both, *arguments, roundings=4)


def test_grad_may_stand_outside(rng, true_f32):
    w = {key: normal(rng, shape) / 4 for key, shape in _shapes(16, 24).items()}
    arguments = normal(rng, (64, 16), f32), w, SIZES

    def loss(*arguments):
        return jnp.square(_packed(*arguments)).sum() + jnp.square(_biased(*arguments)).sum()

    actual = jax.jit(jax.grad(nv.accelerate(loss), (0, 1)))(*arguments)
    assert_like_float64(actual, jax.grad(loss, (0, 1)), *arguments, terms=64)
