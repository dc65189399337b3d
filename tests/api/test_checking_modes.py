"""Every function under JAX's debugging and checking modes."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS, DIFFERENTIABLE, arguments_of
from checks import bf16, f16

import jax_nuvec as nv

pytestmark = pytest.mark.usefixtures("reused_executables")


@contextlib.contextmanager
def _warnings_of_rank_promotion():
    with jax.numpy_rank_promotion("warn"), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*rank promotion")
        yield


# Modes that cannot hide each other's faults share a case, since each case compiles six programs.
MODES = {
    "nans and infs": lambda: [jax.debug_nans(True), jax.debug_infs(True)],
    "no promotion": lambda: [
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ],
    "transfer_guard": lambda: [jax.transfer_guard("disallow"), _warnings_of_rank_promotion()],
    "checks": lambda: [jax.enable_checks(True), jax.checking_leaks(), jax.debug_key_reuse(True)],
    "disable_jit": lambda: [jax.disable_jit()],
    "enable_x64": lambda: [jax.enable_x64(True)],
}
# As in plain JAX, a backward pass outside jit sends these functions' constants to the device.
_WITH_CONSTANTS = (
    "linear",
    "fused_matmul",
    "elementwise with a keyword",
    "linear in groups with fp8",
)


def _pulled_back(call):
    def pull(first, *others):
        result, pull_back = jax.vjp(lambda x: call(x, *others), first)
        return pull_back(result)

    return pull


def _uses(name):
    """Each way of running the call, as a function and its arguments."""
    call = CALLS[name]
    given = first, *others = arguments_of(call, bf16)
    stacked = jnp.stack([first, first]), *others
    uses = {
        "eager": (call, given),
        "jit": (jax.jit(functools.partial(call)), given),
        "vmap": (jax.vmap(call, (0, *[None] * len(others))), stacked),
        "accelerate": (nv.accelerate(call), given),
    }
    if name in DIFFERENTIABLE:
        uses["vjp"] = _pulled_back(call), given
        uses["jit of vjp"] = jax.jit(_pulled_back(call)), given
    return uses


def _assert_same(actual, expected, use):
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert x.dtype == y.dtype, use
        # Outside jit, XLA's part of a derivative rounds more often.
        np.testing.assert_allclose(*(np.float32(z) for z in (x, y)), rtol=2**-6, err_msg=use)


def _results(name, uses):
    results = {use: fn(*arguments) for use, (fn, arguments) in uses.items()}
    return results, nv.explain(CALLS[name])(*uses["eager"][1])


@functools.cache
def _usual_results(name):
    return _results(name, _uses(name))


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CALLS)
def test_a_mode_changes_no_result(name, mode):
    uses = _uses(name)
    if mode == "transfer_guard" and name in _WITH_CONSTANTS:
        del uses["vjp"]
    with contextlib.ExitStack() as stack:
        for context in MODES[mode]():
            stack.enter_context(context)
        results, report = _results(name, uses)
    usual_results, usual_report = _usual_results(name)
    assert report == usual_report
    for use, actual in results.items():
        _assert_same(actual, usual_results[use], use)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CALLS)
def test_a_nan_in_the_result_raises(name):
    for fn, (first, *others) in _uses(name).values():
        spoilt = jnp.full_like(first, np.nan)
        # The second call takes jit's fast path, which has a check of its own.
        for _ in range(2):
            with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
                fn(spoilt, *others)


@pytest.mark.parametrize(
    "wrap", [lambda fn: fn, jax.jit, nv.accelerate], ids=["eager", "jit", "accelerate"]
)
def test_an_error_names_the_function(wrap):
    large, zeros = jnp.full((8, 8), 300, f16), jnp.zeros((8, 8), f16)
    infinite = large * large
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\)"):
        wrap(nv.matmul)(infinite, zeros)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\)"):
        wrap(nv.matmul)(large, large)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"in exp$"):
        nv.exp(large)


@pytest.mark.parametrize("epilogue", [lambda s, r: s, lambda s, r: jnp.where(r < 1, s * r, 0)])
def test_a_nan_that_only_the_backward_pass_makes_raises(epilogue):
    zeros, infinite = jnp.zeros((8, 8)), jnp.full((8, 8), np.inf)
    _, pull_back = jax.vjp(lambda x: nv.fused_matmul(x, zeros, epilogue, zeros), zeros)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        pull_back(infinite)


def _hidden(x, nans, infinities):
    """The results are finite, though operands and steps on the way are not."""
    return [
        nv.gemm(x, x, nans, beta=0),
        nv.gemm(x, x, nans, beta=x[0, 0] * 0),
        nv.linear(x, x, infinities, activation=lambda s: jnp.where(s < 1, s, 0)),
        nv.fused_matmul(300 * x, 300 * x, lambda s: s * 2.0**-12),
        nv.elementwise(lambda a: jnp.where(a > 2, jnp.log(a - 2), 0))(x),
        nv.fp8.quantize(0 * x, scale=x[0, 0])[0].astype(f16),
        nv.fp8.matmul(0 * x, x),
    ]


@pytest.mark.parametrize("disable_jit", [False, True])
@pytest.mark.parametrize("use", ["eager", "jit", "vmap"])
def test_no_false_alarm(use, disable_jit):
    x, nans, infinities = jnp.ones((16, 16), f16), *(jnp.full(16, y, f16) for y in (np.nan, np.inf))
    fn = {"eager": _hidden, "jit": jax.jit(_hidden), "vmap": jax.vmap(_hidden, (0, None, None))}
    x = x[None] if use == "vmap" else x
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(disable_jit):
        results = fn[use](x, nans, infinities)
    assert all(np.isfinite(y).all() for y in results)


def test_no_false_alarm_in_a_gradient():
    x, nans = jnp.ones((16, 16)), jnp.full(16, np.nan)

    def loss(x, beta):
        return nv.gemm(x, x, nans, beta=beta).sum() + nv.fp8.matmul(x, 0 * x).sum()

    with jax.debug_nans(True), jax.debug_infs(True):
        gradients = jax.grad(loss, (0, 1))(x, 0.0)
    assert all(np.isfinite(y).all() for y in gradients)


def test_a_users_own_promotions_still_raise():
    x, row = jnp.ones((8, 8)), jnp.ones(8)
    calls = [
        lambda: nv.linear(x, x, row, activation=lambda s: s * row),
        lambda: nv.fused_matmul(x, x, lambda s, r: s + r, row),
        lambda: nv.elementwise(lambda a, b: a + b)(x, row),
    ]
    for call in calls:
        call()
        with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
            call()
    narrow = x.astype(bf16)
    for call in lambda: nv.matmul(narrow, x), lambda: nv.linear(narrow, narrow, row):
        call()
        with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
            call()


def test_the_gradient_of_shared_experts_promotes_no_rank():
    x, experts, sizes = arguments_of(CALLS["ragged_dot"])

    def loss(experts):
        return jax.vmap(nv.ragged_dot, (0, None, None))(jnp.stack([x, x]), experts, sizes).sum()

    with jax.numpy_rank_promotion("raise"):
        gradient = jax.grad(loss)(experts)
    np.testing.assert_array_equal(gradient, jax.grad(loss)(experts))


def test_a_numpy_operand_is_still_a_transfer():
    x = np.ones((8, 8), np.float32)
    with jax.transfer_guard("disallow"), pytest.raises(jax.errors.JaxRuntimeError, match="Disal"):
        nv.gemm(x, x, alpha=2.0)
