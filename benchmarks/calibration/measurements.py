"""Timed plans as lines of JSON, and back. Reading them needs no GPU."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any, NamedTuple

from benchmarks.lines import Line
from jax_nuvec.gemm import tunings
from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.plan import Choice, Plan
from jax_nuvec.gemm.planner import build_plan
from jax_nuvec.gemm.problem import Accuracy, Groups, Output, Problem
from jax_nuvec.runtime.device import Device


class Measurement(NamedTuple):
    case: str
    device: Device
    problem: Problem
    plan: Plan
    microseconds: float


Shape = Sequence[Measurement]
"""The plans that were timed for one problem on one device."""


def _encode_problem(problem: Problem) -> Line:
    return {
        "batch": problem.batch,
        "a": astuple(problem.a),
        "b": astuple(problem.b),
        "outputs": [(astuple(x.matrix), x.expression) for x in problem.outputs],
        "accuracy": problem.accuracy.value,
        "inputs": list(map(astuple, problem.inputs)),
        "gate": problem.gate and astuple(problem.gate),
        "has_heavy_epilogue": problem.has_heavy_epilogue,
        "groups": problem.groups,
    }


def _matrix(fields: Any) -> Matrix:
    """Release 0.1.0 named the fields."""
    matrix = Matrix(**fields) if isinstance(fields, dict) else Matrix(*fields)
    return replace(matrix, batch_strides=tuple(matrix.batch_strides))


def _outputs_of_first_release(fields: Line) -> list[tuple[Any, str]]:
    accumulators = ["sum", "x0"] if fields["gate"] else ["sum"]
    expressions = fields["epilogue"], *(accumulators if fields["saves_sums"] else ())
    return [(fields["result"], expression) for expression in expressions]


def _decode_problem(fields: Line) -> Problem:
    if "outputs" not in fields:
        axis, _, stride = fields["groups"] or [None] * 3
        groups = axis and (axis, stride)
        fields = fields | {"outputs": _outputs_of_first_release(fields), "groups": groups}
    return Problem(
        *(tuple(fields["batch"]), _matrix(fields["a"]), _matrix(fields["b"])),
        tuple(Output(_matrix(matrix), expression) for matrix, expression in fields["outputs"]),
        Accuracy(fields["accuracy"]),
        tuple(map(_matrix, fields["inputs"])),
        gate=fields["gate"] and _matrix(fields["gate"]),
        has_heavy_epilogue=fields["has_heavy_epilogue"],
        groups=fields["groups"] and Groups(*fields["groups"]),
    ).numbered()


def _heading(case: str, device: Device, problem: Problem) -> Line:
    return {"case": case, "device": asdict(device), "problem": _encode_problem(problem)}


def plan_line(case: str, device: Device, problem: Problem, choice: Choice) -> Line:
    """A line still lacks its "microseconds", or its "failure"."""
    return _heading(case, device, problem) | {"choice": tunings.encode_choice(choice)}


def shape_line(shape: Shape) -> Line:
    """The compact form. Each of its "plans" lists the microseconds, then the choice's fields."""

    def fields_of(choice: Choice) -> Iterable[Any]:
        """A tuning leaves out a flag that is false, which would shift those after it."""
        return (choice._asdict() | tunings.encode_choice(choice)).values()

    plans = [
        [float(f"{x.microseconds:.4g}"), *fields_of(x.plan.choice)]
        for x in sorted(shape, key=lambda x: x.microseconds)
    ]
    return _heading(*shape[0][:3]) | {"plans": plans}


def measurements_of(line: Line) -> list[Measurement | None]:
    """None stands for a failure, and for a plan that today's kernels cannot run."""
    if "failure" in line:
        return [None]
    problem, device = _decode_problem(line["problem"]), Device(**line["device"])

    def measurement(microseconds: float, choice: Line) -> Measurement | None:
        if not 0 < microseconds < math.inf:
            raise ValueError(f"microseconds must be positive; got {microseconds!r}")
        plan = build_plan(tunings.decode_choice(choice), problem, device)
        return Measurement(line["case"], device, problem, plan, microseconds) if plan else None

    if "plans" not in line:
        return [measurement(line["microseconds"], line["choice"])]
    # A field that was added to Choice since then has its default.
    return [measurement(x, dict(zip(Choice._fields, xs, strict=False))) for x, *xs in line["plans"]]


def by_shape(measurements: Sequence[Measurement]) -> list[Shape]:
    """A plan's last measurement counts."""
    shapes: dict[object, dict[object, Measurement]] = {}
    for x in measurements:
        shapes.setdefault((x.device, x.problem), {})[x.plan.choice] = x
    return [list(plans.values()) for plans in shapes.values()]
