"""The components that the product kernels and their passes share."""

from jax_nuvec.gemm.matrix import Matrix, ceil_div
from jax_nuvec.gemm.problem import MAX_BATCH_AXES, Groups, Problem, Rest, Symmetry
from jax_nuvec.gemm.tiling import Schedule, Tile, index_type, shifted_staging_bytes, subtile_n
from jax_nuvec.gemm.triangle import TriangularSchedule
from jax_nuvec.runtime.arguments import Member, Members, Pointer, Struct
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address
from jax_nuvec.runtime.source import Component, Grid, Settings

DIRECT_THREADS = 256


def _per_batch_axis(values: tuple[int, ...], filler: int) -> list[Member]:
    return [*values, *[filler] * (MAX_BATCH_AXES + 1 - len(values))]


def matrix_struct(matrix: Matrix, element: str) -> Struct:
    members: Members = {
        "data": Pointer("T", Address(matrix.buffer, matrix.offset_bytes)),
        "row_stride": matrix.row_stride,
        "column_stride": matrix.column_stride,
        "batch_stride": _per_batch_axis(matrix.batch_strides, 0),
    }
    return Struct(f"Matrix<{element}>", members)


def embedding_type(matrix: Matrix) -> str:
    """For kernels/ptx/complex.cuh."""
    rows, columns = matrix.embedding or (1, 1)
    return f"Embedding<{rows}, {columns}, {str(matrix.conjugated).lower()}>"


def operands(a: Matrix, b: Matrix) -> Component:
    members, settings = {}, Settings()
    for name, matrix in {"A": a, "B": b}.items():
        members[name.lower()] = matrix_struct(matrix, f"const Element{name}")
        settings |= {f"Element{name}": matrix.dtype, f"{name}_K_MAJOR": matrix.is_row_major}
        settings[f"Embedding{name}"] = embedding_type(matrix)
    settings |= {"A_VALUES_PER_ELEMENT": 1, "A_MATRICES": 1}
    return Component(members, settings)


def packed_weights(*weights: Matrix) -> Component:
    """For kernels/mainloop/decode.cuh. They have one packing."""
    structs: list[Member] = []
    for weight in weights:
        assert weight.packed
        (packing, scales), (blocks, columns) = weight.packed, weight.packed_shape
        members: Members = {
            "codes": Pointer("const char", Address(weight.buffer)),
            "scales": Pointer("const Scale", Address(scales)),
            "zero_points": Pointer("const u8", Address(scales + packing.has_zero_points)),
            "blocks": blocks,
            "columns": columns,
            "batch_stride": _per_batch_axis(weight.matrix_strides, 0),
        }
        structs.append(Struct("PackedWeight", members))
    settings: Settings = {
        # CUDA has a type called int4.
        "Code": packing.codes + "_code" * packing.codes.startswith("int"),
        "Scale": packing.scale_dtype,
        "GROUP_SIZE": packing.group_size,
        "HAS_ZERO_POINTS": packing.has_zero_points,
    }
    return Component({"weights": structs}, settings)


def scheduler(
    sizes: tuple[int, int, int],
    batch: tuple[int, ...],
    schedule: Schedule | TriangularSchedule,
    part_depth: int = 0,
    groups: Groups | None = None,
) -> Component:
    """For kernels/scheduler/."""
    m, n, k = sizes
    axes = _per_batch_axis(batch, 1)
    shape = Struct("Shape", {"m": m, "n": n, "k": k, "part_depth": part_depth, "batch": axes})
    counts = schedule._asdict()
    tiles = Struct("Schedule", {name: counts.pop(name) for name in Schedule._fields})
    if isinstance(schedule, TriangularSchedule):
        tiles = Struct(
            "TriangularSchedule", {"tiles": tiles, **counts}, "scheduler/triangular_scheduler.cuh"
        )
    if groups:
        group_sizes = Pointer("const int", Address(groups.buffer))
        members: Members = {"dense": tiles, "sizes": group_sizes, "sizes_stride": groups.stride}
        tiles = Struct("RaggedSchedule", members, "scheduler/ragged_scheduler.cuh")
    settings: Settings = {
        "Index": index_type(*sizes, schedule.total),
        "BATCH_AXES": len(batch),
        "SPLIT_K": part_depth > 0,
        "STREAM_K": False,
        "STACK_AXIS": 0,
        "NARROW_ROWS": 0,
        "RAGGED_M": groups is not None and groups.axis == "m",
        "RAGGED_K": groups is not None and groups.axis == "k",
        "VISITS_REST": groups is not None and groups.axis == "m" and groups.rest != Rest.SKIPPED,
    }
    return Component({"shape": shape, "schedule": tiles}, settings)


def result_tiles(
    problem: Problem, tile: Tile, schedule: Schedule | TriangularSchedule
) -> Component:
    """The outputs' matrices, then any mirror images of them, and the scheduler of their tiles."""
    sizes = problem.m, problem.n, problem.k
    tiles = scheduler(sizes, problem.batch, schedule, problem.part_depth, problem.groups)
    # C++ has no empty arrays.
    destinations = problem.destinations or [problem.result]
    results: list[Member] = [matrix_struct(x, x.dtype) for x in destinations]
    settings: Settings = {
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "Result": problem.result.dtype,
        "PARTS": problem.parts,
        "MIRRORS": problem.symmetry is not None,
        "HERMITIAN": problem.symmetry is Symmetry.HERMITIAN,
        "LAUNCHES_DEPENDENTS": problem.part_depth > 0,
    }
    return Component({"results": results, **tiles.members}, tiles.settings | settings)


def direct_tiles(problem: Problem, tile: Tile, k_lanes: int) -> tuple[Grid, Component]:
    """For kernels/impls/direct.cuh, whose tile is one thread's."""
    schedule = Schedule.of_product(problem, tile.m, tile.n)
    members, settings, _ = result_tiles(problem, tile, schedule)
    run = problem.result.longest_run(tile.n) if problem.result.is_row_major else problem.parts
    settings |= {"K_LANES": k_lanes, "RESULT_RUN": run}
    grid = Grid(ceil_div(schedule.total * k_lanes, DIRECT_THREADS), DIRECT_THREADS)
    return grid, Component(members, settings)


def store_settings(
    problem: Problem, warp_tile_n: int, staging_bytes: int, device: Device
) -> Settings:
    """For kernels/epilogue/store.cuh, without TMA and with no subtile held in registers."""
    return {
        "WEIGHTS": len(problem.weights),
        "WARP_TILE_N": warp_tile_n,
        "SUBTILE_N": subtile_n(warp_tile_n, problem.result),
        "STAGING_BYTES": staging_bytes,
        "RESULT_TRANSPOSED": not problem.result.is_row_major,
        "RESULT_RUN": problem.result.longest_run(8),
        "SHIFTS_ROWS": shifted_staging_bytes(warp_tile_n, problem) > 0,
        # It stages 16 columns at a time.
        "HAS_STMATRIX": device.capabilities.has_wgmma and warp_tile_n % 16 == 0,
        "STORE_BY_TMA": False,
        "EVICT_RESULT_FIRST": False,
        "HELD_SUBTILES": 0,
    }
