"""The fields of the structs in kernels/matrix.cuh and kernels/tma.cuh, and the settings they need."""

from jax_nuvec.codegen.source import Setting
from jax_nuvec.planning.hopper import LARGEST_INDEX
from jax_nuvec.planning.plan import Schedule
from jax_nuvec.planning.problem import MAX_BATCH_AXES, TMA_ALIGNMENT, Matrix
from jax_nuvec.runtime.program import Address, Field, MapAxis, MapType, TensorMap


def _address(matrix: Matrix) -> Address:
    return Address(matrix.buffer, matrix.offset_bytes)


def _padded(values: tuple[int, ...], filler: int) -> tuple[int, ...]:
    return values + (filler,) * (MAX_BATCH_AXES - len(values))


def matrix_fields(*matrices: Matrix) -> tuple[Field, ...]:
    fields: list[Field] = []
    for matrix in matrices:
        fields += _address(matrix), matrix.row_stride, matrix.column_stride
        fields += _padded(matrix.batch_strides, 0)
    return tuple(fields)


def shape_fields(m: int, n: int, k: int, batch: tuple[int, ...]) -> tuple[int, ...]:
    return m, n, k, *_padded(batch, 1)


def index_settings(
    sizes: tuple[int, ...], batch: tuple[int, ...], schedule: Schedule
) -> dict[str, Setting]:
    """Indices are 32 bits wide where that is enough; offsets always have 64."""
    narrow = max(*sizes, schedule.total) <= LARGEST_INDEX
    return {"Index": "u32" if narrow else "u64", "BATCH_AXES": len(batch)}


def tensor_map(
    matrix: Matrix, batch: tuple[int, ...], box_rows: int, row_bytes: int, *, to_tf32: bool = False
) -> TensorMap:
    """Describes the matrix in the order of memory, in swizzled boxes of `box_rows` × `row_bytes`."""
    stored, item_bytes = matrix.as_stored, matrix.item_bytes

    def outer_axis(extent: int, stride: int, box: int) -> MapAxis:
        return MapAxis(extent, stride * item_bytes or TMA_ALIGNMENT, box)

    batch_axes = zip(stored.own_batch(batch), stored.batch_strides, strict=True)
    axes = (
        MapAxis(stored.columns, item_bytes, row_bytes // item_bytes),
        outer_axis(stored.rows, stored.row_stride, box_rows),
        *(outer_axis(extent, stride, 1) for extent, stride in batch_axes),
    )
    plain = MapType.BITS16 if item_bytes == 2 else MapType.BITS32
    return TensorMap(_address(matrix), MapType.ROUND_TO_TF32 if to_tf32 else plain, row_bytes, axes)
