"""`autotune`: times the planner's best candidates for each product and stores the winners."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nuvec.epilogue.evaluation import widened
from jax_nuvec.gemm import tunings
from jax_nuvec.gemm.backends import BACKENDS
from jax_nuvec.gemm.cost import estimate
from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.plan import Plan
from jax_nuvec.gemm.planner import shortlist
from jax_nuvec.gemm.problem import Accuracy, Problem, Symmetry
from jax_nuvec.measurement import timing
from jax_nuvec.ops.base.precision import JAX_DTYPES
from jax_nuvec.ops.base.records import Record, Task
from jax_nuvec.ops.base.settings import current_options
from jax_nuvec.ops.dot import lowering
from jax_nuvec.runtime.device import attached_device
from jax_nuvec.runtime.threads import map_in_threads
from jax_nuvec.transforms.explain.explanation import Report, explain

_CANDIDATES = 8
_MOST_SETS = 64
_BURST_SECONDS = 0.008
_RESULT_BYTES_AT_ONCE = 4 << 30
# The planner's own choice stands unless another is faster by more than the noise.
_MARGIN = 0.99
# Sizes then differ from their mean by about a third.
_EVENNESS = 10

# Part of jit's cache key, so that what was compiled before a tuning is compiled again.
_generation = jax.make_user_context(default_value=0)


def _buffer_like(problem: Problem, matrix: Matrix) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        (problem.bytes_of(matrix) // matrix.item_bytes,), JAX_DTYPES[matrix.dtype]
    )


def _layout(problem: Problem, matrix: Matrix) -> tuple[list[int], list[int]]:
    """Its sizes, with 1 along the axes that share it, and the axis order in which it is dense."""
    strides = *matrix.batch_strides, matrix.row_stride, matrix.column_stride
    sizes = [
        n if stride else 1
        for n, stride in zip((*problem.batch, matrix.rows, matrix.columns), strides, strict=True)
    ]
    return sizes, sorted(range(len(sizes)), key=lambda axis: -strides[axis])


def _as_batch_of_matrices(buffer: jax.Array, problem: Problem, matrix: Matrix) -> jax.Array:
    """In f32 or complex64."""
    sizes, order = _layout(problem, matrix)
    stored = buffer.reshape([sizes[axis] for axis in order])
    values = stored.transpose([order.index(axis) for axis in range(len(sizes))])
    return (values.conj() if matrix.conjugated else values).astype(widened(buffer.dtype))


def _as_buffer(values: jax.Array, problem: Problem, matrix: Matrix) -> jax.Array:
    sizes, order = _layout(problem, matrix)
    stored = jnp.broadcast_to(values.conj() if matrix.conjugated else values, sizes)
    return stored.transpose(order).ravel().astype(JAX_DTYPES[matrix.dtype])


@functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
def is_right(task: Task, results: Sequence[jax.Array], operands: Sequence[jax.Array]) -> jax.Array:
    """Compares every element with XLA's f32 product, allowing for the errors of both."""
    problem = task.problem
    a, *others = (_as_batch_of_matrices(operands[x.buffer], problem, x) for x in problem.operands)
    weights, inputs = others[: len(problem.weights)], others[len(problem.weights) :]
    tolerance = 2.0**-10 if problem.accuracy is Accuracy.TF32 else 2.0**-16

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            product = jnp.matmul(a, b.mT, precision=lax.Precision.HIGHEST)
        return product.astype(jnp.complex64) if problem.result.is_complex else product.real

    # An epilogue may jump, or leave its domain, between two accumulators that are both right.
    accumulators = [
        [multiply(a, b) + side * tolerance * multiply(abs(a), abs(b)) for side in (-1, 0, 1)]
        for b in weights
    ]
    values = [
        [x.apply(*totals, *inputs) for totals in itertools.product(*accumulators)]
        for x in task.epilogues
    ]
    # It may also subtract numbers as large as these, as GELU does in its tail.
    terms = math.prod(abs(middle) for _, middle, _ in accumulators) + sum(map(abs, inputs))
    rounding = jnp.finfo(results[0].dtype)

    def is_among(result: jax.Array, right: Sequence[jax.Array]) -> jax.Array:
        actual = _as_batch_of_matrices(result, problem, problem.result)
        if problem.result.is_complex:
            middle = right[len(right) // 2]
            radius = functools.reduce(jnp.maximum, (abs(x - middle) for x in right))
            is_near = abs(actual - middle) <= radius + 2.0**-18 * (abs(middle) + terms)
            return jnp.all(is_near | ~jnp.isfinite(radius))
        low, high = (functools.reduce(x, right) for x in (jnp.minimum, jnp.maximum))
        largest = jnp.maximum(abs(low), abs(high))
        slack = float(rounding.eps) * jnp.maximum(largest, float(rounding.tiny))
        slack += 2.0**-18 * (largest + terms)
        is_between = (actual >= low - slack) & (actual <= high + slack)
        return jnp.all(is_between | jnp.isnan(largest) | (largest > float(rounding.max)))

    return functools.reduce(jnp.logical_and, map(is_among, results, values))


@functools.partial(jax.jit, static_argnums=1)
def _draw(seed: int, like: jax.ShapeDtypeStruct) -> jax.Array:
    key = jax.random.key(seed, impl="rbg")
    return jax.random.normal(key, like.shape, widened(like.dtype)).astype(like.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _draw_factors(seed: int, problem: Problem) -> list[jax.Array]:
    """An `a` and a `b` of the same values, or conjugates, so that the product has its symmetry."""
    a, b = problem.a, problem.b
    shape = tuple(map(min, _layout(problem, a)[0], _layout(problem, b)[0]))
    values = _draw(seed, jax.ShapeDtypeStruct(shape, JAX_DTYPES[(b if a.is_complex else a).dtype]))
    others = values.conj() if problem.symmetry is Symmetry.HERMITIAN else values
    return [_as_buffer(values, problem, a), _as_buffer(others, problem, b)]


def _in_equal_groups(problem: Problem) -> tuple[Problem, np.ndarray]:
    """The dense batch that equal groups make of the start of each buffer, and their sizes."""
    (groups,), is_in_m = problem.batch, problem.is_ragged_in_m
    length = problem.m if is_in_m else problem.k
    filled, size = min(groups, length), max(1, length // groups)

    def by_rows(x: Matrix) -> Matrix:
        return replace(x, rows=size, batch_strides=(x.batch_strides[0] or size * x.row_stride,))

    dense = replace(problem, batch=(filled,), groups=None)
    if is_in_m:
        dense = replace(dense.with_results(by_rows), a=by_rows(problem.a))
    else:
        a, b = (by_rows(x.transposed).transposed for x in (problem.a, problem.b))
        dense = replace(dense, a=a, b=b)
    return dense, size * (np.arange(groups, dtype=np.int32) < filled)


def _uneven_sizes(seed: int, problem: Problem) -> jax.Array:
    """As a router gives them. Equal groups would flatter a tile that happens to divide them."""
    rng, (groups,) = np.random.default_rng(seed), problem.batch
    length = problem.m if problem.is_ragged_in_m else problem.k
    return jnp.asarray(rng.multinomial(length, rng.dirichlet([_EVENNESS] * groups)), np.int32)


class CompiledPlan(NamedTuple):
    call: Callable[..., list[jax.Array]]
    burst_over: Callable[[timing.OperandSets], timing.Burst]


class Bench:
    """The buffers on which a task's plans are checked and timed. Calibration uses it too."""

    def __init__(self, task: Task, best: Plan, most_sets: int) -> None:
        self.task, problem = task, task.problem
        self.results = [_buffer_like(problem, matrix) for matrix in problem.results]
        self.operands = [_buffer_like(problem, matrix) for matrix in problem.operands]
        self.sizes = [jax.ShapeDtypeStruct(problem.batch, np.int32)] if problem.groups else []
        call_bytes = sum(map(problem.bytes_of, (*problem.results, *problem.operands)))
        self.sets = min(timing.sets_needed(call_bytes, self.expected_seconds(best)), most_sets)
        result_bytes = self.sets * problem.bytes_of(problem.result)
        self.plans_at_once = math.ceil(_RESULT_BYTES_AT_ONCE / result_bytes)

    def expected_seconds(self, plan: Plan) -> float:
        return estimate(plan, self.task.device) * 1e-6

    def draw_set(self, index: int) -> list[jax.Array]:
        first_seed = index * len(self.operands)
        factors = _draw_factors(first_seed, self.task.problem) if self.task.problem.symmetry else []
        others = list(enumerate(self.operands, first_seed))[len(factors) :]
        sizes = (_uneven_sizes(index, self.task.problem) for _ in self.sizes)
        return [*factors, *(_draw(seed, like) for seed, like in others), *sizes]

    def gives_right_results(self, call: Callable[..., Any], operands: Sequence[jax.Array]) -> bool:
        if not self.sizes:
            return bool(is_right(self.task, call(*operands), operands))
        dense, sizes = _in_equal_groups(self.task.problem)

        def starts(buffers: Sequence[jax.Array], matrices: Sequence[Matrix]) -> list[jax.Array]:
            return [
                x[: _buffer_like(dense, y).size] for x, y in zip(buffers, matrices, strict=True)
            ]

        results = starts(call(*operands[:-1], sizes), dense.results)
        task = self.task._replace(problem=dense)
        return bool(is_right(task, results, starts(operands[:-1], dense.operands)))

    def compile(self, plan: Plan, expected_seconds: float, burst_seconds: float) -> CompiledPlan:
        @jax.jit
        def call(*operands: jax.Array) -> list[jax.Array]:
            return lowering.run_plan(plan, self.task.device, operands, self.results)

        likes = self.operands + self.sizes
        loop = timing.compile_loop(call, [likes] * self.sets, expected_seconds, burst_seconds)
        return CompiledPlan(call.lower(*likes).compile(), loop)


def _time_plans(task: Task, plans: Sequence[Plan]) -> dict[int, float]:
    """Seconds a call on random operands, by index, for the plans whose result is right."""
    bench = Bench(task, plans[0], _MOST_SETS)
    expected, at_once = bench.expected_seconds(plans[0]), bench.plans_at_once
    compiled = map_in_threads(lambda plan: bench.compile(plan, expected, _BURST_SECONDS), plans)
    sets = list(map(bench.draw_set, range(bench.sets)))
    loops = {}
    for index, (call, loop) in enumerate(compiled):
        if bench.gives_right_results(call, sets[0]):
            loops[index] = loop
        else:
            warnings.warn(
                f"autotune rejects {plans[index].choice}: its result is wrong", stacklevel=1
            )

    seconds: dict[int, float] = {}
    for first in range(0, len(loops), at_once):
        bursts = {index: loops[index](sets) for index in list(loops)[first : first + at_once]}
        timings = timing.time_interleaved(bursts, rounds=3, pause_seconds=_BURST_SECONDS / 2)
        seconds |= {index: timed.seconds for index, timed in timings.items()}
    return seconds


def _tune(task: Task) -> float:
    """Stores the fastest plan, and returns its microseconds."""
    plans = shortlist(task.problem, task.device, task.constraints, _CANDIDATES)
    key = tunings.problem_key(task.problem, batch_invariant=task.constraints.batch_invariant)
    if not (seconds := _time_plans(task, plans)):
        raise RuntimeError(f"autotune found no plan with a right result for the product {key}")
    winner = min(seconds, key=lambda index: seconds[index] * (_MARGIN if index == 0 else 1))
    tunings.store(tunings.device_key(task.device), {key: plans[winner].choice})
    _generation.set_global(_generation.get_global() + 1)
    return seconds[winner] * 1e6


def _with_time(record: Record, microseconds: float | None) -> Record:
    is_left = record.kernel in BACKENDS and record._task is None
    notes = (*record.notes, "autotune cannot time it") if is_left else record.notes
    return replace(record, microseconds=microseconds, notes=notes)


def autotune(fn: Callable[..., Any]) -> Callable[..., Report]:
    """Like `explain`, but first times candidate plans for each product and stores the winners.

    It runs the products alone, on random data, and never `fn`. Later calls and later processes use
    the winners. A product with a forced `tile` or `split_k` is left as it is.
    """
    report = explain(fn)

    def tune(*args: Any, **kwargs: Any) -> Report:
        if (target := current_options().target) and attached_device() is None:
            raise RuntimeError(f"autotune needs a GPU to time plans for target={target!r}")
        tasks = dict.fromkeys(record._task for record in report(*args, **kwargs))
        # A task is one device's product, and the caller's mesh would spread it again.
        with jax.set_mesh(None):
            times = {task: _tune(task) for task in tasks if task and not task.constraints.is_forced}
        records = report(*args, **kwargs)
        return Report(_with_time(x, x._task and times.get(x._task)) for x in records)

    return tune
