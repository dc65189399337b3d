"""The launch of kernels/impls/wgmma_gemm.cu."""

import itertools
import math
from dataclasses import replace

from jax_nuvec.gemm.arguments import operands, result_tiles, store_settings
from jax_nuvec.gemm.backends.wgmma.cost import demand
from jax_nuvec.gemm.backends.wgmma.plan import WgmmaPlan
from jax_nuvec.gemm.epilogue_source import epilogue
from jax_nuvec.gemm.matrix import CACHE_LINE, TMA_ALIGNMENT, Matrix, ceil_div
from jax_nuvec.gemm.problem import Problem
from jax_nuvec.gemm.tiling import WARP_TILE_M, widest_swizzle
from jax_nuvec.runtime.arguments import Member, Pointer, Struct
from jax_nuvec.runtime.program import Address, Launch, MapAxis, MapType, TensorMap
from jax_nuvec.runtime.source import Component, Grid, make_launch

# A grid has more blocks than SMs only if they mostly wait for memory, and each block runs long
# enough to outweigh its start.
_MOST_BUSY, _ROUND_US, _ROUND_TILES = 0.55, 15, 3.5
_HEAVY_EPILOGUE_REGISTERS = 16
# Each has a branch in the main loop, and with more the compiler spills.
_MOST_HELD_SUBTILES = 20


def _staged_depth(plan: WgmmaPlan) -> int:
    """In the workspace's elements, of which a decomposed operand has several for each value."""
    return plan.tile.k * plan.problem.a.item_bytes // plan.workspace.a.item_bytes


def tensor_map(
    matrix: Matrix, batch: tuple[int, ...], box_rows: int, row_bytes: int, *, to_tf32: bool = False
) -> TensorMap:
    """The matrix in the order of memory, in swizzled boxes of `box_rows` × `row_bytes`."""
    stored, item_bytes = matrix.as_stored, matrix.item_bytes

    def outer_axis(size: int, stride: int, box: int) -> MapAxis:
        return MapAxis(size, stride * item_bytes or TMA_ALIGNMENT, box)

    batch_axes = zip(stored.own_batch(batch), stored.batch_strides, strict=True)
    axes = (
        MapAxis(stored.columns, item_bytes, row_bytes // item_bytes),
        outer_axis(stored.rows, stored.row_stride, box_rows),
        *(outer_axis(size, stride, 1) for size, stride in batch_axes),
    )
    wide = MapType.ROUND_TO_TF32 if to_tf32 else MapType.BITS32
    kind = {1: MapType.BITS8, 2: MapType.BITS16}.get(item_bytes, wide)
    # Fetching two cache lines at a time makes rows that straddle them a fifth slower.
    promotion = 2 * CACHE_LINE if matrix.alignment == CACHE_LINE else CACHE_LINE
    address = Address(matrix.buffer, matrix.offset_bytes)
    return TensorMap(address, kind, row_bytes, axes, promotion)


def _as_rows(packed: Matrix) -> Matrix:
    """Its codes as TMA reads them: all the rows of one block of K, and then those of the next."""
    assert packed.packed
    rows, columns = (
        math.prod(packed.packed_shape),
        packed.packed.packing.column_bytes // packed.item_bytes,
    )
    strides = tuple(x * rows * columns for x in packed.matrix_strides)
    return Matrix(packed.dtype, rows, columns, columns, 1, strides, packed.buffer)


def _as_argument(operand: Matrix) -> Matrix:
    """A packed operand's column stride counts the rows from one block of K to the next."""
    return replace(operand, column_stride=operand.packed_shape[1]) if operand.packed else operand


def _operand_maps(
    plan: WgmmaPlan, operand: Matrix, extent: int, sharers: int, trims: bool
) -> list[Member]:
    """With the boxes that `Boxes` in kernels/loader/pipeline.cuh expects."""
    depth = _staged_depth(plan)
    if operand.packed:
        operand = _as_rows(operand)
        depth = operand.columns
    rows, width = (extent, depth) if operand.is_row_major else (depth, extent)
    row_bytes = widest_swizzle(width * operand.item_bytes)
    panels = width * operand.item_bytes // row_bytes
    box_rows = rows // sharers if panels % sharers else rows
    batch = plan.problem.batch
    if plan.problem.is_ragged_in_k and not operand.is_row_major:
        # The groups' axis, which the operand does not have, picks the row that K counts from.
        batch = operand.columns, *batch[1:]
        strides = operand.column_stride, *operand.batch_strides[1:]
        operand = replace(operand, batch_strides=strides)
    at_the_edge = [operand.rows % box_rows or box_rows] if trims and operand.is_row_major else []
    return [
        tensor_map(operand, batch, height, row_bytes, to_tf32=plan.loop.rounds_on_load)
        for height in (box_rows, *at_the_edge)
    ]


def _result_map(plan: WgmmaPlan, result: Matrix, placeholder: Member) -> Member:
    if not plan.stores_by_tma:
        return placeholder
    rows, width = WARP_TILE_M, plan.subtile_n
    if not result.is_row_major:
        rows, width = width // plan.problem.parts, rows * plan.problem.parts
    return tensor_map(result, plan.problem.batch, rows, width * result.item_bytes)


def _wgmma_function(name: str, width: int, a: Matrix, b: Matrix, *, a_in_registers: bool) -> str:
    """wgmma names every accumulator, so it takes generated text for each width."""
    count = width // 2
    if b.dtype == "f32":
        shape, layouts = "k8.f32.tf32.tf32", ""
    elif b.item_bytes == 1:
        shape, layouts = f"k32.f32.{a.dtype}.{b.dtype}", ""
    else:
        shape, in_shared = f"k16.f32.{b.dtype}.{b.dtype}", [b] if a_in_registers else [a, b]
        layouts = "".join(f", {int(not x.is_row_major)}" for x in in_shared)
    if a_in_registers:
        a_type, a_slots = "const f32*", "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        a_inputs = ", ".join(f'"r"(__float_as_uint(a[{i}]))' for i in range(4))
    else:
        a_type, a_slots, a_inputs = "u64", f"%{count + 2}", '"l"(a)'
    slots = ", ".join(f"%{i}" for i in range(count))
    acc = ", ".join(f'"+f"(acc[{i}])' for i in range(count))
    return f"""
inline void {name}(f32 (&acc)[{count}], {a_type} a, u64 b, bool accumulate) {{
  asm volatile("{{.reg .pred keep; setp.ne.b32 keep, %{count + 1}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{width}{shape} "
               "{{{slots}}}, {a_slots}, %{count}, keep, 1, 1{layouts};}}"
               : {acc} : "l"(b), "r"(int(accumulate)), {a_inputs});
}}"""


def _wgmma_source(plan: WgmmaPlan) -> str:
    problem, workspace, width = plan.problem, plan.workspace, plan.wgmma_n
    source = _wgmma_function(
        "mma", width, workspace.a, workspace.b, a_in_registers=plan.a_in_registers
    )
    if plan.loop.has_tf32_fallback:
        source += _wgmma_function("mma_tf32", width, problem.a, problem.b, a_in_registers=False)
    return source


def _rounds(plan: WgmmaPlan, clusters: int) -> int:
    """SMs get unequal shares of memory's rate. With blocks to spare, the faster take more."""
    problem, device, gpu = plan.problem, plan.device, plan.device.rates.gpu
    read = problem.bytes_of(problem.a) + problem.bytes_of(problem.b)
    written, asked = problem.bytes_of(problem.result), demand(plan, device.rates)
    memory_us = (read + written) / gpu.memory_bytes_per_us
    busy_us = asked.tiles / device.multiprocessors * asked.busy_cycles / gpu.cycles_per_us
    is_busy = busy_us > _MOST_BUSY * memory_us
    if problem.groups or read < written or is_busy or device.leaves_sms_free:
        return 1
    most = min(memory_us / _ROUND_US, plan.schedule.total / clusters / _ROUND_TILES)
    return 4 if most >= 4 else 2 if most >= 2 else 1


def _blocks(plan: WgmmaPlan) -> int:
    """Fewer blocks with equal shares of tiles end no later than a full grid, on less power."""
    choice, tiles = plan.choice, plan.schedule.total
    clusters = plan.device.multiprocessors * choice.resident // choice.cluster
    if choice.stream_k:
        return clusters * choice.cluster
    rounds = _rounds(plan, clusters)
    if plan.problem.groups or (choice.resident > 1 and rounds == 1):
        return min(clusters, tiles) * choice.cluster
    return ceil_div(tiles, ceil_div(tiles, clusters * rounds)) * choice.cluster


def _input_registers(plan: WgmmaPlan, place: int) -> int:
    """A row, a column or a scalar waits in registers, and a matrix passes through them."""
    if place in plan.staged_inputs:
        return plan.staged_inputs[place] // CACHE_LINE
    matrix = plan.problem.inputs[place]
    if matrix.column_stride == 0:
        return 2 if matrix.row_stride else 1
    is_held = matrix.row_stride == 0 and matrix.longest_run(2) == 2
    if is_held:
        return ceil_div(plan.tile.n * matrix.item_bytes, CACHE_LINE)
    # A transposed matrix takes an address for each load.
    return (6 if matrix.column_stride == 1 else 12) * matrix.item_bytes


def _held_subtiles(plan: WgmmaPlan, blocks: int) -> int:
    """Epilogue subtiles that wait in registers, to be stored during the next tile's main loop.

    Holding f32 results costs more registers than it saves time.
    """
    problem = plan.problem
    has_next_tile = plan.schedule.total * plan.choice.cluster > blocks
    is_narrow = problem.wider.item_bytes <= problem.result.item_bytes == 2
    has_much_to_store = plan.staged_inputs and len(problem.outputs) > 1
    if plan.choice.ping_pong or has_much_to_store or problem.quantized or not problem.outputs:
        return 0
    # Without TMA, deferred stores need a few main-loop steps to overlap with.
    if not (is_narrow and has_next_tile and (plan.stores_by_tma or plan.steps > 3)):
        return 0
    spare = plan.spare_registers - (0 if plan.stores_by_tma else 8)
    spare -= 4 + max(4, sum(_input_registers(plan, i) for i in range(len(problem.inputs))))
    if problem.has_heavy_epilogue:
        spare -= _HEAVY_EPILOGUE_REGISTERS
    spare -= 4 * len(problem.reductions)
    most = min(plan.tile.n // plan.subtile_n, _MOST_HELD_SUBTILES)
    return max(0, min(most, spare // (plan.subtile_bytes // 128)))


def _gather(problem: Problem) -> Component:
    """For kernels/loader/gather.cuh."""
    if not (problem.groups and problem.groups.gathers):
        return Component({}, {"GATHERS_A": False})
    indices = Pointer("const int", Address(problem.groups.buffer + 1))
    gather = Struct("RowGather", {"indices": indices}, "loader/gather.cuh")
    return Component({"gather": gather}, {"GATHERS_A": True})


def launch(plan: WgmmaPlan, *replacements: Component) -> Launch:
    problem, choice, a, b = plan.problem, plan.choice, plan.workspace.a, plan.workspace.b
    maps: dict[str, list[Member]] = {"a_maps": [], "b_maps": []}
    for rows in a, *problem.second[:1]:
        maps["a_maps"] += _operand_maps(plan, rows, plan.a_rows, 1, plan.trims[0])
    for weight in filter(None, [b, problem.gate, *problem.second[1:]]):
        maps["b_maps"] += _operand_maps(plan, weight, plan.tile.n, choice.cluster, plan.trims[1])
    unused = maps["a_maps"][0]
    maps["result_maps"] = [_result_map(plan, x, unused) for x in problem.destinations] or [unused]
    grid = Grid(_blocks(plan), plan.threads, plan.shared_bytes, choice.cluster)
    settings = store_settings(problem, plan.tile.n, plan.staging_bytes, plan.device)
    settings |= {
        "TILE_K": _staged_depth(plan),
        "STEP_DEPTH": plan.tile.k,
        "STEP_GROUP": plan.loop.step_group,
        "Factor": b.dtype,
        "A_ROWS": plan.a_rows,
        "PAIRS": problem.pairs,
        "WGMMA_N": plan.wgmma_n,
        "RESIDENT_BLOCKS": choice.resident,
        "SUBTILE_N": plan.subtile_n,
        "PING_PONG": choice.ping_pong,
        "INPUT_STAGING_BYTES": plan.input_staging_bytes,
        "STAGES": plan.stages,
        "STAGE_BYTES": plan.stage_bytes,
        "SCALE_BYTES": plan.scale_bytes,
        "SCALE_LOADERS": len(plan.staged_scales),
        "PRODUCER_REGISTERS": plan.registers[0],
        "CONSUMER_REGISTERS": plan.registers[1],
        "STORE_BY_TMA": plan.stores_by_tma,
        "SKIPS_IDLE_WARPGROUPS": plan.skips_idle_warpgroups,
        "EVICT_A_FIRST": plan.evicts_operands_first[0],
        "EVICT_B_FIRST": plan.evicts_operands_first[1],
        "EVICT_RESULT_FIRST": plan.evicts_result_first,
        "HELD_SUBTILES": _held_subtiles(plan, grid.blocks),
        "A_VALUES_PER_ELEMENT": plan.values_per_element,
        "A_IS_PACKED": bool(a.packed),
        "B_IS_PACKED": bool(b.packed),
        "TRIMS_A": plan.trims[0],
        "TRIMS_B": plan.trims[1],
        "LAUNCHES_DEPENDENTS": bool(plan.workspace.passes_after or problem.part_depth),
    }
    header = plan.loop.header(plan.a_in_registers)
    main_loop = Struct("MainLoop", plan.workspace.main_loop.members, header)
    settings |= plan.workspace.main_loop.settings | plan.loop.settings(problem, plan.wgmma_n)
    own = Component({"main_loop": main_loop}, settings, {"wgmma": _wgmma_source(plan)})
    tiles = result_tiles(problem, plan.tile, plan.schedule)
    offsets = itertools.accumulate(plan.staged_inputs.values(), initial=0)
    finish = epilogue(problem, dict(zip(plan.staged_inputs, offsets, strict=False)))
    factors = operands(_as_argument(a), _as_argument(b))
    components = Component(maps, {}), factors, tiles, own, _gather(problem), finish
    streaming = [plan.add_tail.scheduler] if plan.add_tail else []
    return make_launch(
        "impls/wgmma_gemm.cu", plan.name, plan.device, grid, *components, *streaming, *replacements
    )
