"""A function that was traced on an explicit mesh, replayed inside `shard_map`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_like_float64, f32
from jax import lax

from jax_nuvec.epilogue.replay import replay


@jax.custom_vjp
def _reversed(x):
    return x


_reversed.defvjp(lambda x: (x, x), lambda x, cotangent: (-x * cotangent,))


@jax.custom_jvp
def _straight_through(x):
    return jnp.floor(x)


_straight_through.defjvps(lambda tangent, *_: tangent)


def _looped(x):
    return lax.fori_loop(0, 2, lambda i, y: lax.cond(i > 0, jnp.sin, jnp.cos, y), x)


@pytest.mark.parametrize("function", [_reversed, _straight_through, _looped])
def test_rules_and_control_flow_are_kept(explicit_mesh, function):
    def plain(x, slopes):
        return function(slopes * x)

    def replayed(x, slopes):
        traced = jax.make_jaxpr(lambda row: plain(row, slopes))(slopes)
        run = lambda consts, x: replay(traced.jaxpr, consts, x[0])[0][None]  # noqa: E731
        return jax.shard_map(run, out_specs=jax.P("x"))(traced.consts, jax.reshard(x, jax.P("x")))

    gradient = functools.partial(jax.grad, argnums=(0, 1))
    ours, other = (gradient(lambda *x, f=f: jnp.square(f(*x)).sum()) for f in (replayed, plain))
    arguments = np.linspace(0.3, 3, 8, dtype=f32).reshape(2, 4), f32.type([1.1, 2.2, -1.3, 0.7])
    actual = jax.jit(ours)(*jax.device_put(arguments, jax.P()))
    with jax.set_mesh(None):
        assert_like_float64(jax.device_get(actual), other, *arguments, terms=4)
