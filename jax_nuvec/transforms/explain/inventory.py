"""Lists the work in a lowered program: our markers, and every product of XLA's.

Each equation gets a tag in its name stack, which JAX writes into the locations of the operations
that it lowers to. So an operation leads back to its equation, even one made during the lowering.
"""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.mlir.dialects import chlo, stablehlo
from jax.interpreters import mlir

from jax_nuvec.jaxprs.dataflow import labels_of
from jax_nuvec.jaxprs.rewriting import Rewriter
from jax_nuvec.jaxprs.views import shape_of
from jax_nuvec.ops.base import packed
from jax_nuvec.ops.base.marking import Mark
from jax_nuvec.ops.base.records import Record, recording, with_unmet_requests
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.ops.dot.lowering import UNREDUCED
from jax_nuvec.ops.dot.primitive import product_p
from jax_nuvec.ops.linalg.records import plain_record
from jax_nuvec.transforms import lax_products
from jax_nuvec.transforms.accelerate.flat.call import with_flat_body
from jax_nuvec.transforms.explain import widening
from jax_nuvec.transforms.lax_linalg import is_lax_linalg
from jax_nuvec.transforms.sites import Site, with_hoisted_names

# No scope of a user's can pass for a tag.
_TAG = f"nuvec_{uuid.uuid4().hex[:8]}_"
_DOT, _RAGGED_DOT = "stablehlo.dot_general", "chlo.ragged_dot"
_SOLVE = re.compile(r"stablehlo\.triangular_solve|lapack_.trsm\w*")
_LINALG = re.compile(rf"{_SOLVE.pattern}|stablehlo\.cholesky|(lapack_.|\w+solver_)potrf\w*")
_DTYPES = [np.dtype(x) for x in vars(jnp).values() if isinstance(x, type(jnp.float32))]
_UNSEEN = "it is a lax product that accelerate has not seen"
_UNSEEN_LINALG = "accelerate has not seen it"


class _Origin(NamedTuple):
    eqn: JaxprEqn
    site: Site
    mark: Mark | None
    """Set if `accelerate` has left this product to XLA."""
    widenings: tuple[widening.Widening | None, ...]


@dataclass(frozen=True, eq=False)
class _Tagger(Rewriter):
    """Copies a jaxpr for each place that calls it, so that a tag has one site."""

    origins: list[_Origin]
    site: Site
    widenings: tuple[widening.Widening | None, ...] = ()

    def rewrite(self, jaxpr: Any) -> Any:
        return self.rewrite_afresh(jaxpr)

    def equations(self, jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, Rewriter]]:
        marks = lax_products.marks_in(jaxpr)
        widened = widening.widenings_in(jaxpr, self.widenings)
        for eqn in map(with_flat_body, with_hoisted_names(jaxpr).eqns):
            site, info = self.site.of(eqn), eqn.source_info
            names = info.name_stack.extend(f"{_TAG}{len(self.origins)}")
            mark, widenings = (
                next(map(marks.get, eqn.outvars), None),
                labels_of(eqn.invars, widened),
            )
            self.origins.append(_Origin(eqn, site, mark, widenings))
            # An unrolled body would be listed for each copy, and each time with all the trips.
            params = {**eqn.params, "unroll": 1} if "unroll" in eqn.params else eqn.params
            tagged = eqn.replace(params=params, source_info=info.replace(name_stack=names))
            yield tagged, replace(self, site=site.inside(eqn), widenings=widenings)


class _AsCuda:
    """A back end under the name of the platform that is lowered for."""

    platform = "cuda"

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _lower_pretence(ctx: Any) -> list[Any]:
    """JAX lowers a host callback only for the back end that it has, though it does not use it."""
    ctx.module_context.backend = _AsCuda(ctx.module_context.backend or jax.devices()[0].client)
    return [mlir.ir_constant(np.zeros((), bool))]


_pretend_cuda_p = Primitive("nuvec_pretend_cuda")
_pretend_cuda_p.def_abstract_eval(lambda: jax.core.ShapedArray((), bool))
mlir.register_lowering(_pretend_cuda_p, _lower_pretence, cacheable=False)


def _work_in(
    operation: Any, functions: Mapping[str, Any], tag: int = -1
) -> Iterator[tuple[Any, int]]:
    """The products and custom calls, in program order, each with its innermost equation's tag."""
    attributes = operation.attributes
    callees = [attributes[name].value for name in ("callee", "decomposition") if name in attributes]
    is_work = operation.name in (_DOT, _RAGGED_DOT) or "call_target_name" in attributes
    is_work |= bool(_LINALG.fullmatch(operation.name))
    if is_work or callees or operation.regions:
        tag = max([tag, *map(int, re.findall(rf"{_TAG}(\d+)", str(operation.location)))])
    if is_work and not packed.is_dropped(operation):
        yield operation, tag
    for callee in callees:
        yield from _work_in(functions[callee], functions, tag)
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _work_in(inner.operation, functions, tag)


def _dtype_name(value: Any) -> str:
    with value.context:
        return next(x.name for x in _DTYPES if mlir.dtype_to_ir_type(x) == value.type.element_type)


def _record_of_operation(operation: Any, reason: str) -> Record:
    (a, b, *_), (result,) = operation.operands, operation.results
    numbers: Any
    if operation.name == _DOT:
        numbers = stablehlo.DotDimensionNumbers(operation.attributes["dot_dimension_numbers"])
    else:
        attribute = operation.attributes["ragged_dot_dimension_numbers"]
        numbers = chlo.RaggedDotDimensionNumbers(attribute)
    sizes = lax_products.sizes_of(
        shape_of(a),
        shape_of(b),
        (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions),
        (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions),
        getattr(numbers, "rhs_group_dimensions", ()),
    )
    return Record(*sizes, _dtype_name(a), _dtype_name(result), reason=reason)


def _out_of_reach(eqn: JaxprEqn) -> str:
    return f"it is out of reach: {eqn.primitive.name} makes it only as it is lowered"


def _record_of_xlas(operation: Any, origin: _Origin, options: Options) -> Record:
    eqn, mark = origin.eqn, origin.mark
    if mark:
        record, options = lax_products.record_of(eqn, mark.record.reason), mark.options
    elif lax_products.is_lax_product(eqn):
        record = lax_products.record_of(eqn, lax_products.why_left(eqn) or _UNSEEN)
    elif eqn.primitive is product_p:
        record, options = _record_of_operation(operation, UNREDUCED), eqn.params["product"].options
    else:
        record = _record_of_operation(operation, _out_of_reach(eqn))
    return with_unmet_requests(record, options, is_product=True)


def _name_of(operation: Any) -> str:
    attributes = operation.attributes
    return (
        attributes["call_target_name"].value if "call_target_name" in attributes else operation.name
    )


def _record_of_linalg(operation: Any, eqn: JaxprEqn) -> Record:
    reason = _UNSEEN_LINALG if is_lax_linalg(eqn) else _out_of_reach(eqn)
    is_solve, result = _SOLVE.fullmatch(_name_of(operation)), operation.results[0]
    order = shape_of(operation.operands[0])[-1] if is_solve else None
    return plain_record(shape_of(result), _dtype_name(result), order, reason=reason)


def _with_widenings(record: Record, origin: _Origin) -> Record:
    if record.reason or not origin.eqn.primitive.name.startswith("nuvec_"):
        return record
    notes = widening.notes_on(origin.widenings, is_product="product" in origin.eqn.params)
    return replace(record, notes=(*notes, *record.notes))


def records_of(
    fn: Callable[[Sequence[Any]], list[Any]], arrays: Sequence[Any], options: Options
) -> list[Record]:
    """Lowers `fn(arrays)` for the target in `options`, or else for the default platform."""
    tagger = _Tagger([], Site.of_caller())

    def tagged(traced: Sequence[Any]) -> list[Any]:
        return [_pretend_cuda_p.bind() if options.target else None, *tagger.call(fn, traced)]

    traced = jax.jit(tagged).trace(arrays)
    with recording() as markers:
        lowered = traced.lower(lowering_platforms=("cuda",) if options.target else None)
    module: Any = lowered.compiler_ir()
    functions = {op.attributes["sym_name"].value: op.operation for op in module.body}
    records = []
    for operation, tag in _work_in(functions["main"], functions):
        origin = tagger.origins[tag]
        if operation.name in (_DOT, _RAGGED_DOT):
            records.append(origin.site.placed(_record_of_xlas(operation, origin, options)))
        elif _LINALG.fullmatch(_name_of(operation)):
            records.append(origin.site.placed(_record_of_linalg(operation, origin.eqn)))
        elif record := markers.get(_name_of(operation)):
            records.append(origin.site.placed(_with_widenings(record, origin)))
    return records
