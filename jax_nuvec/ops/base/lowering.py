"""The one way from an equation to a custom call, to lax, or to a marker for `explain`."""

import functools
import itertools
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_nuvec.jaxprs.views import shape_of
from jax_nuvec.ops.base.precision import KERNEL_DTYPES
from jax_nuvec.ops.base.records import Record, is_recording, marker_target, with_unmet_requests
from jax_nuvec.ops.base.settings import Options
from jax_nuvec.runtime.device import Device, device_to_plan_for

How = TypeVar("How")


class NoKernel(Exception):
    """Any step raises it to leave the work to XLA. Its text completes "it runs in XLA, since"."""


class NoShardedKernel(NoKernel):
    """One device would have a kernel."""


class Call(NamedTuple):
    record: Record | None
    """None if `emit` binds other primitives of ours, which have records of their own."""
    emit: Callable[[], Any]


def _described(work: str, avals: Sequence[Any]) -> str:
    return f"the {work} of {' and '.join(aval.str_short() for aval in avals)}"


def refuse_fall_back(work: str, avals: Sequence[Any], options: Options, why: NoKernel) -> None:
    """If a sharding is the cause, one device would be batch-invariant, and XLA is not."""
    forbidding = ("strict", "batch_invariant") if isinstance(why, NoShardedKernel) else ("strict",)
    for option in forbidding:
        if getattr(options, option) and not is_recording():
            raise NotImplementedError(
                f"{_described(work, avals)} would run in XLA, since {why},"
                f" and {option}=True forbids it"
            )


def is_partitioned_by_xla(ctx: Any) -> bool:
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return any(sizes[axis] > 1 for axis in sizes if axis not in context.manual_axes)
    return isinstance(context, mlir.ShardingContext) and context.num_devices > 1


def why_no_dtype(avals: Sequence[Any], known: Container[str] = KERNEL_DTYPES) -> str | None:
    others = [aval.dtype for aval in avals if aval.dtype.name not in known]
    return f"no kernel takes {others[0]}" if others else None


class Lowering(Generic[How]):
    """Lowers one equation, whose one parameter is `how` and holds the caller's `options`.

    An operation supplies `reference`, `record`, `plan` and `plan_on_mesh`, and may add to
    `why_no_kernel`. `for_cuda` has their order.
    """

    work: ClassVar[str]
    """What an error calls it."""
    why_empty: ClassVar[str] = "there is nothing to multiply"
    named_operands: ClassVar[int | None] = 2
    """How many operands an error lists. None is all."""
    accumulates = True
    """Whether it adds, so that XLA's result could vary with the batch."""
    reference: ClassVar[Callable[..., Any]]
    """The primitive in plain lax."""

    def __init__(self, ctx: Any, *operands: Any, **params: Any) -> None:
        (how,) = params.values()
        self.ctx, self.operands, self.params = ctx, operands, params
        self.avals = *ctx.avals_in, *ctx.avals_out
        self.how: How = how
        self.options: Options = how.options

    def record(self, **facts: Any) -> Record:
        """The work's sizes and dtypes, with these further fields."""
        raise NotImplementedError

    def why_no_kernel(self) -> str | None:
        return why_no_dtype(self.avals) or self.why_no_launch()

    def as_other_work(self) -> Call | None:
        """If it is to be lowered as another equation of ours, on one device or many."""
        return None

    def plan(self) -> Call:
        """For one device: views the operands, states the problem and chooses how to run it."""
        raise NotImplementedError

    def plan_on_mesh(self) -> Call:
        """Divides the work, since XLA would gather a bare custom call's operands whole."""
        raise NotImplementedError

    def for_cuda(self) -> Any:
        if any(0 in aval.shape for aval in self.ctx.avals_in):
            return self.in_xla(self.why_empty)
        try:
            if reason := self.why_no_kernel():
                raise NoKernel(reason)
            plan = self.plan_on_mesh if is_partitioned_by_xla(self.ctx) else self.plan
            call = self.as_other_work() or plan()
            return self.marker(call.record) if call.record and is_recording() else call.emit()
        except NoKernel as raised:
            why = raised
        self.check_fall_back(why)
        return self.in_xla(str(why))

    def elsewhere(self) -> Any:
        return self.in_xla(f"the platform is {' or '.join(self.platforms)}")

    def for_platforms(self, on_any_platform: Primitive) -> Any:
        if "cuda" not in self.platforms:
            return self.elsewhere()
        return self.for_cuda() if len(self.platforms) == 1 else self.inline(on_any_platform.bind)

    def check_fall_back(self, why: NoKernel) -> None:
        """Raises or warns if an option rules XLA out."""
        avals, options = self.ctx.avals_in[: self.named_operands], self.options
        refuse_fall_back(self.work, avals, options, why if self.accumulates else NoKernel(why))
        is_rounded = self.accumulates and any(jnp.issubdtype(x.dtype, jnp.inexact) for x in avals)
        if options.batch_invariant and is_rounded and not is_recording():
            warnings.warn(
                f"batch_invariant=True is not honoured: {_described(self.work, avals)} runs in XLA,"
                f" since {why}",
                stacklevel=1,
            )

    def in_xla(self, reason: str) -> Any:
        if is_recording():
            return self.marker(self.record(reason=reason))
        return self.inline(type(self).reference)

    def marker(self, record: Record) -> Any:
        is_product = record.k is not None and len(self.operands) > 1
        target = marker_target(with_unmet_requests(record, self.options, is_product=is_product))
        return jax.ffi.ffi_lowering(target)(self.ctx, *self.operands)

    def inline(self, function: Callable[..., Any]) -> Any:
        """Lowers a function that takes the primitive's operands and parameter."""
        rule = mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(*arrays, **self.params)))
        return rule(self.ctx, *self.operands)

    def call(self, record: Record | None, run: Callable[..., Any], values: Sequence[Any]) -> Call:
        """`run` takes these values in place of the operands, and then any packed weights' codes.

        One device needs no shardings.
        """
        dtypes = itertools.chain((x.dtype for x in self.ctx.avals_in), itertools.repeat(jnp.uint8))
        avals = list(map(jax.core.ShapedArray, map(shape_of, values), dtypes))
        rule = mlir.lower_fun(lambda *arrays: jax.tree.leaves(run(*arrays)))
        return Call(record, lambda: rule(self.ctx.replace(avals_in=avals), *values))

    @property
    def platforms(self) -> tuple[str, ...]:
        if getattr(self.ctx.jaxpr_eqn_ctx, "compute_type", None) == "device_host":
            return ("cpu",)
        return tuple(self.ctx.platforms or self.ctx.module_context.platforms)

    @functools.cached_property
    def device(self) -> Device:
        exporting = self.ctx.module_context.lowering_parameters.for_export
        device = device_to_plan_for(self.options.target, exporting=exporting)
        return device.limited_to(self.options.sms)

    def why_no_launch(self) -> str | None:
        if not self.device.can_run_kernels:
            return f"no kernel for the {self.device.name} runs on sm_{self.device.compiled_for}"
        if any(jax.export.is_symbolic_dim(size) for aval in self.avals for size in aval.shape):
            return "the shape is symbolic"
        return None

    def require_workspace(self, size: int) -> None:
        if size > self.device.workspace_limit(self.options.max_workspace_bytes):
            raise NoKernel(
                f"its kernel needs {size:,} bytes of workspace, over max_workspace_bytes"
            )


class InlinedLowering(Lowering[How]):
    """For a primitive that exists for its rules, and whose reference binds others of ours."""

    def for_platforms(self, on_any_platform: Primitive) -> Any:
        return self.inline(type(self).reference)
