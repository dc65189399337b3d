"""Writes `struct Epilogue` (kernels/epilogue/epilogue.cuh) for a problem."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from jax_nuvec.gemm.arguments import matrix_struct
from jax_nuvec.gemm.matrix import Matrix
from jax_nuvec.gemm.problem import Problem, Rest
from jax_nuvec.runtime.arguments import Member, Members, Struct
from jax_nuvec.runtime.source import Component, Settings


def _input(matrix: Matrix, row_axes: Sequence[int]) -> Struct:
    matrix = matrix.as_complex if matrix.embedding else matrix
    columns = {0: "SHARED", 1: "CONTIGUOUS"}.get(matrix.column_stride, "STRIDED")
    if matrix.column_stride == 1 and matrix.longest_run(2) == 2 and not matrix.is_complex:
        columns = "ALIGNED_PAIRS"
    by_row = any([matrix.row_stride, *(matrix.batch_strides[axis] for axis in row_axes)])
    kind = f"EpilogueInput<{matrix.dtype}, {int(by_row)}, {columns}>"
    return matrix_struct(matrix, matrix.dtype)._replace(type=kind)


def _evaluator(output: int, expression: str, values: dict[str, str]) -> str:
    """Reads only the values that it names, since the compiler cannot drop a read by shuffles."""
    named = (x for x in values if re.search(rf"\b{x}\b", expression))
    return f"""
  f32 operator()(OutputIndex<{output}>, f32 own, const Window& window, u32 row, u32 column,
                 f32 other = 0, const f32* reduced = nullptr) const {{
    const auto sum = whole_value<PARTS>(own, other, column);
    {"".join(f"const auto {x} = {values[x]};" for x in named)}
    return part_at({expression}, column);
  }}"""


def leading_reductions(problem: Problem) -> int:
    """How many must be complete before the other results are evaluated."""
    named = re.findall(r"\br(\d+)\b", " ".join(x.expression for x in problem.sinks))
    return max(map(int, named), default=-1) + 1


def _reductions(problem: Problem) -> Component:
    """For kernels/epilogue/row_reduction.cuh. The members are `Epilogue`'s."""
    count = len(problem.reductions)
    is_short = count > 0 and problem.n % problem.span > 0
    settings: Settings = {"REDUCTIONS": count, "LAST_SPAN_IS_SHORT": is_short}
    if not count:
        declaration = "template <class, bool> class ReducingEpilogue;"
        return Component({}, settings, {"reductions": declaration})
    settings |= {
        "SPAN": problem.span,
        "LEADING_REDUCTIONS": leading_reductions(problem),
        "MAXIMA": sum(x.is_maximum << i for i, x in enumerate(problem.reductions)),
    }
    results: list[Member] = [matrix_struct(x.matrix, "f32") for x in problem.reductions]
    source = '#include "epilogue/row_reduction.cuh"'
    return Component({"reductions": results}, settings, {"reductions": source})


def _quantizing(problem: Problem) -> Component:
    """For kernels/epilogue/quantizing.cuh. The members are `Epilogue`'s."""
    arrays = problem.quantized
    settings: Settings = {"QUANTIZED": len(arrays)}
    if not arrays:
        return Component({}, settings, {"quantizing": "class QuantizingSink;"})
    settings |= {
        "Format": arrays[0].copies[0].dtype,
        "STRAIGHT_COPIES": sum(bool(x.straight) << i for i, x in enumerate(arrays)),
        "TRANSPOSED_COPIES": sum(bool(x.transposed) << i for i, x in enumerate(arrays)),
    }
    # One that is not written holds the place of one that is missing.
    copies = [copy for x in arrays for copy in (x.copies[0], x.copies[-1])]
    members: Members = {
        "values": [matrix_struct(x, "char") for x in copies],
        "scales": [matrix_struct(x.scales.matrix if x.scales else x, "f32") for x in copies],
    }
    return Component(members, settings, {"quantizing": '#include "epilogue/quantizing.cuh"'})


def epilogue(
    problem: Problem, staged: Mapping[int, int] = MappingProxyType({}), row_axes: Sequence[int] = ()
) -> Component:
    """`staged` has the offset in a warp's staging of each input that passes through it.

    A tile's rows run on through the matrices along the batch's `row_axes`.
    """
    inputs = {f"input{i}": _input(matrix, row_axes) for i, matrix in enumerate(problem.inputs)}
    reads = [f"{name}.read(window, row, column)" for name in inputs]
    values = {f"x{i}": x for i, x in enumerate(["other", *reads] if problem.gate else reads)}
    values |= {f"r{i}": f"reduced[{i}]" for i in range(len(problem.reductions))}
    values["column_index"] = "window.columns.first + column"
    expressions = [x.expression for x in problem.sinks]
    if problem.groups and problem.groups.rest is Rest.ZERO:
        is_in_group = "window.batch.group == window.batch.at[0]"
        expressions = [f"select({is_in_group}, {x}, 0.f)" for x in expressions]
    calls = "".join(_evaluator(i, x, values) for i, x in enumerate(expressions))
    kinds = {name: f"PrefetchedInput<{x.type}>" for name, x in inputs.items()}
    kinds |= {
        f"input{i}": f"StagedInput<{problem.inputs[i].dtype}, {x}>" for i, x in staged.items()
    }
    take = f"take_subtile(window, index{''.join(f', input{i}' for i in staged)});"
    source = '#include "epilogue/staged_input.cuh"' if staged else ""
    source += f"""
struct PrefetchedEpilogue {{
  {"".join(f"{kind} {name};" for name, kind in kinds.items())}{calls}
  void begin_subtile(const Window& window, int index) {{ {take if staged else ""} }}
}};
struct Epilogue {{
  MEMBERS_OF(Epilogue);{calls}
  void begin_subtile(const Window&, int) const {{}}
  void prefetch_matrices(const Window& window) const {{
    {"".join(f"prefetch_unless_held({name}, window);" for name in inputs)}
  }}
  PrefetchedEpilogue prefetch(const Window& window, const InputStaging& staging) const {{
    return {{{"".join(f"{{{name}, window, staging}}," for name in inputs)}}};
  }}
}};"""
    reducing, quantizing = _reductions(problem), _quantizing(problem)
    return Component(
        {"epilogue": Struct("Epilogue", {**inputs, **reducing.members, **quantizing.members})},
        {"OUTPUTS": len(problem.outputs), **reducing.settings, **quantizing.settings},
        {"epilogue": source, **reducing.sources, **quantizing.sources},
    )
