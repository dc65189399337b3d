"""Layers of experts, and a dense loop over the experts to compare them with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from checks import F32_SUM, assert_close, bf16, f32, normal, widened

import jax_nuvec as nv

_COARSEST = {"tensor": jnp.float8_e5m2, "row": jnp.float8_e4m3fn, "block": jnp.float8_e4m3fn}


def clamped_glu(gate, up):
    """As in gpt-oss, with a limit that these values reach."""
    gate = jnp.minimum(gate, 1.0)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -1.0, 1.0) + 1)


def smooth_glu(gate, up):
    return jax.nn.gelu(gate) * (jnp.tanh(up) + 1)


def draw_layer(rng, tokens, width, hidden, experts, top_k, dtype=bf16, *, gate=True, biases=""):
    """The learned arrays, and the indices. `biases` has "g", "u" and "d" for those it has."""
    shape = np.atleast_1d(tokens).tolist()

    def weight(rows, columns):
        return (normal(rng, (experts, rows, columns)) / np.sqrt(rows)).astype(dtype)

    widths = zip("gud", (hidden, hidden, width), strict=True)
    learned = {
        "x": normal(rng, (*shape, width), dtype),
        "w_gate": weight(width, hidden) if gate else None,
        "w_up": weight(width, hidden),
        "w_down": weight(hidden, width),
        "weights": rng.random((*shape, top_k)).astype(f32),
        "biases": tuple(
            normal(rng, (experts, n), dtype) if x in biases else None for x, n in widths
        ),
    }
    return learned, rng.integers(0, experts, (*shape, top_k), np.int32)


def dense_loop(
    x, w_gate, w_up, w_down, indices, weights, *, activation=jax.nn.silu, glu=None, biases=None
):
    def of_expert(total, expert):
        e, *own = expert
        gate, up, down = (
            functools.partial(lambda w, b, x: jnp.matmul(x, w) + (0 if b is None else b), *pair)
            for pair in zip(own[:3], own[3], strict=True)
        )
        if w_gate is None:
            hidden = activation(up(x))
        else:
            hidden = glu(gate(x), up(x)) if glu else activation(gate(x)) * up(x)
        share = jnp.where(indices == e, weights, 0).sum(-1, keepdims=True)
        return total + (share * down(hidden)).astype(total.dtype), None

    stacks = jnp.arange(len(w_up)), w_gate, w_up, w_down, biases or (None,) * 3
    return jax.lax.scan(of_expert, jnp.zeros_like(x), stacks)[0]


def step_of(layer, **keywords):
    """The result and every gradient."""

    def step(learned, indices, cotangent):
        result, pull_back = jax.vjp(lambda x: layer(indices=indices, **x, **keywords), learned)
        return result, *pull_back(cotangent)

    return step


@functools.lru_cache(maxsize=8)
def _in_float64(**keywords):
    """The step, and the root of the sum of the squares of each element's terms."""
    bounding = {"activation": lambda up: up + 1, "glu": lambda gate, up: (gate + 1) * (up + 1)}

    @jax.jit
    def both(learned, indices, cotangent):
        squares, squared = jax.tree.map(jnp.square, (learned, cotangent))
        sizes = step_of(dense_loop, **bounding)(squares, indices, squared)
        return step_of(dense_loop, **keywords)(learned, indices, cotangent), jax.tree.map(
            jnp.sqrt, sizes
        )

    return both


def assert_step_is_right(rng, learned, indices, *, run=jax.jit, fp8=None, **keywords):
    cotangent = normal(rng, learned["x"].shape, learned["x"].dtype)
    actual = run(step_of(nv.experts, fp8=fp8, **keywords))(learned, indices, cotangent)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        exact = _in_float64(**keywords)(jax.tree.map(widened, learned), indices, widened(cotangent))
    # A term passes through up to four roundings, which add at random.
    tolerance = 4 * F32_SUM + 2 * float(jnp.finfo(_COARSEST.get(fp8, cotangent.dtype)).eps)

    def compare(actual, given, expected, size):
        assert actual.dtype == given.dtype
        assert_close(actual, expected, abs(expected) + size, tolerance)
        # The norm of one token's few cancelling sums scatters by a factor of two.
        if fp8 and actual.size > 8:
            error = np.linalg.norm(widened(actual) - expected)
            assert error <= 0.4 * tolerance * np.linalg.norm(expected)

    jax.tree.map(compare, actual, (cotangent, learned), *jax.device_get(exact))
    return actual
