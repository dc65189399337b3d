"""A repeated eager call traces nothing, and never runs what its function used to mean."""

import dataclasses
import functools
import gc
import itertools
import math
import sys
import time
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS, arguments_of, bound
from checks import bf16, f32
from numpy.testing import assert_array_equal

import jax_nuvec as nv
from jax_nuvec.ops.base.settings import TF32_VARIABLE, TILES_VARIABLE

SCALE = 2.0


def helper(s):
    return s * SCALE


@pytest.fixture
def x():
    return jnp.eye(8)


@pytest.fixture(params=["linear", "gated_linear", "fused_matmul", "elementwise"])
def apply(request, x):
    """Gives a function's value at 1, through each way of passing a function."""
    calls = {
        "linear": lambda fn: nv.linear(x, x, activation=fn),
        "gated_linear": lambda fn: nv.gated_linear(x, x, x, activation=fn),
        "fused_matmul": lambda fn: nv.fused_matmul(x, x, fn),
        "elementwise": lambda fn: nv.elementwise(fn)(x),
    }
    return lambda fn: np.asarray(calls[request.param](fn))[0, 0]


@pytest.fixture
def compilations(caplog):
    with jax.log_compiles():
        yield lambda: caplog.text.count("Compiling ")


def twice(call, *arguments):
    """The second call must trace nothing."""
    first = call(*arguments)
    with jax.no_tracing(True):
        second = call(*arguments)
    jax.tree.map(functools.partial(assert_array_equal, strict=True), first, second)
    return second


@pytest.mark.sweep
@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_traces_nothing_and_gives_what_jit_does(name):
    given = arguments_of(CALLS[name], bf16)
    results = twice(CALLS[name], *given), jax.jit(CALLS[name])(*given)
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        assert (jax.typeof(actual), actual.committed) == (jax.typeof(expected), False)
        assert_array_equal(actual, expected)


def test_a_repeat_is_quick():
    def seconds(call):
        start = time.thread_time()
        jax.block_until_ready([call() for _ in range(20)])
        return (time.thread_time() - start) / 20

    calls = {name: bound(name) for name in CALLS}
    times = {name: min(seconds(call) for _ in range(5)) for name, call in calls.items()}
    assert {name: taken for name, taken in times.items() if taken > 6e-4} == {}


def _with_a_rule():
    fn = jax.custom_jvp(lambda s: s * 2)
    fn.defjvp(lambda primals, tangents: (fn(*primals), tangents[0]))
    return fn


def _power(s, n=1):
    return s * 2 if n == 0 else _power(s, n - 1)


_JITTED = jax.jit(lambda s: s * 2)
DOUBLINGS = {
    "a lambda": lambda: lambda s: jnp.abs(s) * math.sqrt(4) * jax.nn.relu(s),
    "a helper": lambda: lambda s: helper(s),
    "a partial": lambda: functools.partial(jnp.multiply, np.float32(2)),
    "a library's function": lambda: functools.partial(jax.lax.mul, 2.0),
    "dtypes": lambda: lambda s: s.astype(jnp.bfloat16).astype(np.float32) * float(np.sqrt(4)),
    "a loop": lambda: lambda s: sum(s * k for k in range(1, 3)) - s,
    "recursion": lambda: _power,
    "a custom rule": _with_a_rule,
    "jit": lambda: _JITTED,
}


@pytest.mark.parametrize("kind", DOUBLINGS)
def test_a_fresh_function_with_the_same_code_traces_nothing(apply, kind):
    assert twice(lambda: apply(DOUBLINGS[kind]())) == 2


@dataclasses.dataclass
class Settings:
    scale: float


def _changes(monkeypatch):
    """Functions that double, each with a change after which it triples."""
    module, cell, default = sys.modules[__name__], 2.0, lambda s, k=2.0, *, j=1.0: s * k * j
    items, entries, array = [2.0], {"a": {"b": 2.0}}, np.full((), 2, f32)
    space, settings, other = types.SimpleNamespace(k=2.0), Settings(2.0), types.ModuleType("other")
    other.k, partial = 2.0, functools.partial(default, k=2.0)
    marked, on_device = lambda s: s * marked.k, [jnp.float32(2)]
    marked.k, ruled = 2.0, jax.custom_jvp(helper)
    ruled.defjvp(lambda primals, tangents: (ruled(*primals), tangents[0]))

    def set_cell():
        nonlocal cell
        cell = 3.0

    def setting(*arguments):
        return lambda: monkeypatch.setattr(*arguments)

    return {
        "global": (lambda s: s * SCALE, setting(module, "SCALE", 3.0)),
        "a helper's global": (lambda s: helper(s), setting(module, "SCALE", 3.0)),
        "an inner function's global": (
            lambda s: (lambda: s * SCALE)(),
            setting(module, "SCALE", 3),
        ),
        "a rule's global": (ruled, setting(module, "SCALE", 3.0)),
        "helper": (lambda s: helper(s), setting(module, "helper", lambda s: s * 3)),
        "code": (helper, setting(helper, "__code__", (lambda s: s * 3).__code__)),
        "shadowed builtin": (lambda s: abs(s * 2), setting(module, "abs", lambda s: s + 1, False)),
        "library": (lambda s: jnp.fabs(s * 2), setting(jnp, "fabs", lambda s: s + 1)),
        "cell": (lambda s: s * cell, set_cell),
        "default": (default, setting(default, "__defaults__", (3.0,))),
        "keyword's default": (default, lambda: default.__kwdefaults__.update(j=1.5)),
        "partial's keyword": (partial, lambda: partial.keywords.update(k=3.0)),
        "list": (lambda s: s * sum(items), lambda: items.append(1.0)),
        "dict": (lambda s: s * entries["a"]["b"], lambda: entries["a"].update(b=3.0)),
        "numpy": (lambda s: s * array, lambda: array.fill(3)),
        "jax array": (lambda s: s * on_device[0], lambda: on_device.insert(0, jnp.float32(3))),
        "namespace": (lambda s: s * space.k, setting(space, "k", 3.0)),
        "object": (lambda s: s * settings.scale, setting(settings, "scale", 3.0)),
        "module": (lambda s: s * other.k, setting(other, "k", 3.0)),
        "function's attribute": (marked, setting(marked, "k", 3.0)),
    }


@pytest.mark.sweep
@pytest.mark.parametrize("kind", _changes(None))
def test_a_change_is_seen(apply, kind, monkeypatch):
    fn, change = _changes(monkeypatch)[kind]
    assert twice(apply, fn) == 2
    change()
    assert twice(apply, fn) == 3


def _counters(monkeypatch):
    """Functions that scale by more whenever they are traced, or after time has passed."""
    ticks, cell, items, more = itertools.count(1), 0, [], {"n": 0}

    class Counter:
        tick = property(lambda _: next(ticks))

        def __call__(self, s):
            return s * self.tick

    def in_cell(s):
        nonlocal cell
        cell += 1
        return s * cell

    def in_global(s):
        global SCALE
        SCALE += 1
        return s * SCALE

    def in_dict(s):
        more["n"] += 1
        return s * more["n"]

    def imports(s):
        import time

        return s * (time.perf_counter_ns() % 1000003)

    counter = Counter()
    if monkeypatch:
        monkeypatch.setattr(sys.modules[__name__], "SCALE", 0)
    return {
        "next": lambda s: s * next(ticks),
        "time": lambda s: s * (time.perf_counter_ns() % 1000003),
        "np.random": lambda s: s * np.random.rand(),
        "property": lambda s: s * counter.tick,
        "object": counter,
        "method": counter.__call__,
        "append": lambda s: items.append(0) or s * len(items),
        "checkpoint": lambda s: jax.checkpoint(lambda s: counter(s))(s),
        "vmap": jax.vmap(counter),
        "disguised": functools.wraps(jnp.tanh)(lambda s: counter(s)),
        "cell": in_cell,
        "global": in_global,
        "dict": in_dict,
        "import": imports,
    }


@pytest.mark.parametrize("kind", _counters(None))
def test_a_function_that_may_change_is_traced_each_time(x, kind, monkeypatch):
    fn = _counters(monkeypatch)[kind]
    assert len({float(nv.linear(x, x, activation=fn)[0, 0]) for _ in range(3)}) == 3


def test_side_effects_happen_on_every_call(x, capsys, allow_fall_back):
    seen = []

    def calls_back(s):
        jax.debug.callback(lambda y: seen.append(y), s)
        return s

    for count in 1, 2, 3:
        nv.elementwise(lambda s: print("traced") or s)(x), nv.elementwise(calls_back)(x)
        jax.effects_barrier()
        assert "traced" in capsys.readouterr().out
        assert len(seen) == count


def test_equal_values_of_other_types_or_bits_are_told_apart(x):
    def scaled(k):
        return twice(nv.elementwise(lambda s: s * k), x)

    assert [np.signbit(scaled(k)[0, 0]) for k in (0.0, -0.0)] == [False, True]
    which = nv.elementwise(lambda s, k: s * (1 + isinstance(k, int) + isinstance(k, bool)))
    assert [twice(functools.partial(which, k=k), x)[0, 0] for k in (1.0, 1, True)] == [1, 2, 3]


def test_an_object_is_still_itself(apply):
    def choose(module):
        return 2 if module is jnp and module.inf > 0 else 5

    assert twice(apply, lambda s: jnp.abs(s) * choose(jnp)) == 2


def test_a_function_may_read_the_value_of_an_array_that_it_closes_over(apply):
    def guarded(s):
        try:
            return s * float(k)
        except TypeError:
            return s

    for k in jnp.float32(2), jnp.float32(3):
        assert apply(lambda s: s * float(k)) == apply(guarded) == k  # noqa: B023


def test_options_precision_and_the_environment_are_seen(x, hopper, monkeypatch, kernel_calls):
    def accuracy():
        kernel_calls.clear()
        twice(nv.linear, x, x)
        return [problem.accuracy.name for problem in kernel_calls]

    if jax.default_backend() == "cpu":
        assert accuracy() == ["EXACT"]
        with jax.default_matmul_precision("tensorfloat32"):
            assert accuracy() == ["TF32"]
        monkeypatch.setenv(TF32_VARIABLE, "1")
        assert accuracy() == ["TF32"]
    twice(nv.linear, x, x)
    with nv.options(tile=(3, 3, 3)), pytest.raises(ValueError, match="tile"):
        nv.linear(x, x)
    for variable in TILES_VARIABLE, TF32_VARIABLE:
        with monkeypatch.context() as patch:
            patch.setenv(variable, "nonsense")
            with pytest.raises(ValueError, match=variable):
                nv.linear(x, x)


def test_other_arrays_and_numbers_trace_nothing(x):
    def results(k, bias):
        return [
            nv.linear(x, x, activation=lambda s: s + bias),
            nv.gemm(x, x, x, alpha=k, beta=k),
            nv.fused_matmul(x, x, jnp.add, k),
            nv.add(x, k),
            nv.add(x, int(k)),
        ]

    first, second = jnp.full(8, 2.0), jnp.full(8, 3.0)
    results(2.0, first)
    with jax.no_tracing(True):
        found = results(3.0, second)
    assert [y[0, 0] for y in found] == [4, 6, 4, 4, 4]


def test_a_closure_that_keeps_changing_stops_compiling(x, compilations, allow_fall_back):
    def call(k):
        table = np.full(8, k, f32)
        assert nv.linear(x, x, activation=lambda s: s + table)[0, 0] == 1 + k
        assert nv.linear(x, x, activation=lambda s: jnp.flip(s) * k)[0, 0] == k

    for k in range(5):
        call(k + 0.5)
    before = compilations()
    for k in range(5, 10):
        call(k + 0.5)
    assert compilations() == before > 0


def test_what_xla_applies_rounds_at_every_step(x, rng, allow_fall_back):
    def steps(s, r):
        return jnp.flip(s * r + r) / 3.0 * 1.1

    # One kernel's sums are another's only if they are exact.
    w, r = jnp.asarray(rng.integers(1, 99, (8, 8)), f32), jnp.asarray(rng.random((8, 8)), f32)
    assert_array_equal(twice(nv.fused_matmul, x, w, steps, r), steps(w, r))

    def error(s):
        return jnp.flip(s - s.astype(bf16).astype(f32), 0)

    result = twice(nv.fused_matmul, jnp.eye(64), jnp.full((64, 64), 1 + 2**-10), error)
    assert_array_equal(result, 2**-10)


def test_no_array_is_kept():
    def call():
        a, bias = jnp.eye(8) + 1, jnp.ones(8) + 1
        result = twice(lambda: nv.linear(a, a, activation=lambda s: s + bias))
        return [weakref.ref(y) for y in (a, bias, result)]

    references = call()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_the_cache_is_bounded(x):
    def programs():
        gc.collect()
        return sum(type(y) is type(_JITTED) for y in gc.get_objects())

    before = programs()
    for offset in range(600):
        with pytest.raises(NotImplementedError, match="group_offset"):
            nv.ragged_dot(x, x, x, group_offset=str(offset))
    assert programs() < before + 550


def test_a_result_lies_where_its_operands_do(real_cpu):
    device = jax.devices("cpu")[1]
    there, anywhere = jax.device_put(jnp.eye(8), device), jnp.eye(8)
    arrays = {"read": anywhere, "unread": there}
    result = twice(nv.linear, anywhere, there)
    assert (result.committed, result.devices()) == (True, {device})
    assert not twice(nv.elementwise(lambda s: s + arrays["read"]), anywhere).committed
    assert not twice(lambda: nv.gemm(anywhere, anywhere, there, beta=0)).committed
