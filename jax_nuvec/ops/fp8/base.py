"""What the FP8 primitives share: where they run, how they are divided, and their errors."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_nuvec.gemm.backends.cublaslt import BLOCK, Shape
from jax_nuvec.ops.base.contraction import Labels
from jax_nuvec.ops.base.lowering import How, Lowering
from jax_nuvec.ops.sharding.layouts import MeshAxes, MeshShape
from jax_nuvec.ops.sharding.shards import Sharded

_WITHOUT_DERIVATIVES: set[Primitive] = set()


class Fp8Lowering(Lowering[How]):
    def why_no_kernel(self) -> str | None:
        if self.device.capabilities.has_kernels and not self.device.capabilities.has_fp8:
            return f"the {self.device.name} has no FP8 hardware"
        return self.why_no_launch()


class ShardedBlocks(Sharded):
    """Along a label an array has every element, one for each block, or one for all."""

    def __init__(self, lowering: Lowering[Any], labels: Sequence[Labels]) -> None:
        super().__init__(lowering)
        arrays = [
            dict(zip(x, y.shape, strict=True)) for x, y in zip(labels, self.avals, strict=True)
        ]
        self.sizes = {label: max(x.get(label, 1) for x in arrays) for x in arrays for label in x}
        # How many parts a label could have at most, if none is to cut a block.
        self._pieces = dict(self.sizes)
        for label, size in self.sizes.items():
            if any(1 < x.get(label, 1) < size for x in arrays):
                self._pieces[label] = 1 if size % BLOCK else size // BLOCK
        self.stored = [
            tuple(label if min(n, self._pieces[label]) > 1 else None for label, n in x.items())
            for x in arrays
        ]

    def usable_axes(self, label: int, axes: MeshAxes, mesh_shape: MeshShape) -> MeshAxes:
        """The outermost of the mesh axes, as many as divide the label evenly."""
        while self._pieces[label] % math.prod(mesh_shape[axis] for axis in axes):
            axes = axes[:-1]
        return axes


def shaped_like(x: jax.Array, shape: Shape) -> Any:
    """The type of scales that are divided as `x` is, along the axes where they can be."""
    sharding = jax.typeof(x).sharding
    entries = (axes if isinstance(axes, tuple) else (axes,) for axes in sharding.spec.partitions)
    spec = [
        axes
        if None not in axes and size % math.prod(map(sharding.mesh.shape.get, axes)) == 0
        else None
        for size, axes in zip(shape, entries, strict=False)
    ]
    return jax.core.ShapedArray(shape, "float32", sharding=sharding.update(spec=jax.P(*spec)))


def refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "fp8.quantize and fp8.scaled_matmul cannot be differentiated, since their cotangents would"
        " be unscaled FP8 and flush to zero. Train with fp8.matmul(x, w), which quantises its own"
        " operands. For a weight that is stored in FP8, leave x unquantised and use"
        " fp8.matmul(x, fp8.dequantize(w, w_scale, x.dtype).mT). That, and any function given"
        " fp8=..., has first derivatives only: for second derivatives, multiply without FP8."
    )


def _transpose(_: Any, *operands: Any, **params: Any) -> list[None]:
    (how,) = params.values()
    if not how.options.is_held:
        raise NotImplementedError(
            "An FP8 product cannot be transposed in an operand, since quantising is not linear."
            " Use jax.vjp, or multiply without FP8."
        )
    return [None] * len(operands)


def define_no_derivative(primitive: Primitive) -> None:
    """For a primitive whose one parameter has `options`."""
    _WITHOUT_DERIVATIVES.add(primitive)
    ad.primitive_jvps[primitive] = refuse_derivative
    ad.primitive_transposes[primitive] = _transpose


def has_no_derivative(primitive: Primitive) -> bool:
    return primitive in _WITHOUT_DERIVATIVES
