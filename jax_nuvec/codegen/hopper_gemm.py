"""The launch of kernels/hopper_gemm.cu."""

import math
from typing import NamedTuple

from jax_nuvec.codegen.arguments import index_settings, matrix_fields, shape_fields, tensor_map
from jax_nuvec.codegen.epilogue import epilogue_source
from jax_nuvec.codegen.source import Setting, make_kernel
from jax_nuvec.planning.plan import WARP_ROWS, HopperPlan, Method, widest_swizzle
from jax_nuvec.planning.problem import Matrix
from jax_nuvec.runtime.program import Address, Field, Launch, TensorMap


class _Boxes(NamedTuple):
    rows: int
    row_bytes: int


def _operand_boxes(operand: Matrix, lines: int, depth: int, sharers: int) -> _Boxes:
    """Blocks that share an operand load whole panels where those divide evenly, else slices."""
    rows, width = (lines, depth) if operand.is_row_major else (depth, lines)
    row_bytes = widest_swizzle(width * operand.item_bytes)
    panels = width * operand.item_bytes // row_bytes
    return _Boxes(rows // (sharers // math.gcd(panels, sharers)), row_bytes)


def _result_map(plan: HopperPlan, placeholder: TensorMap) -> TensorMap:
    if not plan.stores_by_tma:
        return placeholder
    result = plan.problem.result
    rows, width = WARP_ROWS, plan.chunk_columns
    if not result.is_row_major:
        rows, width = width, rows
    return tensor_map(result, plan.problem.batch, rows, width * result.item_bytes)


def _mma_source(plan: HopperPlan) -> str:
    """wgmma names every accumulator, so it takes generated text for each width."""
    a, b, count = plan.workspace.a, plan.workspace.b, plan.tile.n // 2
    if a.dtype == "f32":
        shape, layouts = "k8.f32.tf32.tf32", ""
    else:
        shape = f"k16.f32.{a.dtype}.{a.dtype}"
        layouts = f", {int(not a.is_row_major)}, {int(not b.is_row_major)}"
    if plan.a_in_registers:
        a_type, a_slots = "const f32*", "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
        a_inputs = ", ".join(f'"r"(__float_as_uint(a[{i}]))' for i in range(4))
    else:
        a_type, a_slots, a_inputs = "u64", f"%{count + 2}", '"l"(a)'
    slots = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f"""
inline void mma(Accumulators& sums, {a_type} a, u64 b, bool accumulate) {{
  asm volatile("{{.reg .pred keep; setp.ne.b32 keep, %{count + 1}, 0;"
               "wgmma.mma_async.sync.aligned.m64n{plan.tile.n}{shape} "
               "{{{slots}}}, {a_slots}, %{count}, keep, 1, 1{layouts};}}"
               : {sums} : "l"(b), "r"(int(accumulate)), {a_inputs});
}}"""


def _main_loop(plan: HopperPlan) -> tuple[str, tuple[Field, ...]]:
    """Its file, and the members of its `MainLoop`."""
    workspace = plan.workspace
    if workspace.doubts_offset is None:
        return "from_registers" if plan.a_in_registers else "from_shared", ()
    doubts = Address(plan.problem.workspace_buffer, workspace.doubts_offset)
    name = "f16x3" if plan.method is Method.F16X3 else "tf32x3"
    return name, (doubts, *matrix_fields(*workspace.lines))


def hopper_gemm(plan: HopperPlan) -> Launch:
    problem, tile, a, b = plan.problem, plan.tile, plan.workspace.a, plan.workspace.b
    a_boxes = _operand_boxes(a, tile.m, plan.staged_k, plan.cluster[1])
    b_boxes = _operand_boxes(b, tile.n, plan.staged_k, plan.cluster[0])
    # wgmma would truncate to TF32, with more than twice the error of rounding.
    a_map = tensor_map(a, problem.batch, *a_boxes, to_tf32=plan.method is Method.TF32)
    b_map = tensor_map(b, problem.batch, *b_boxes, to_tf32=plan.method is Method.TF32)
    main_loop, main_loop_fields = _main_loop(plan)
    sizes = problem.m, problem.n, problem.k
    fields = (
        *(a_map, b_map, _result_map(plan, placeholder=a_map)),
        *matrix_fields(a, b, problem.result),
        *shape_fields(*sizes, problem.batch),
        *plan.schedule,
        plan.steps,
        *main_loop_fields,
        *matrix_fields(*problem.inputs),
    )
    settings: dict[str, Setting] = {
        **index_settings(sizes, problem.batch, plan.schedule),
        "Element": a.dtype,
        "Result": problem.result.dtype,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": plan.staged_k,
        "CLUSTER_M": plan.cluster[0],
        "CLUSTER_N": plan.cluster[1],
        "STAGES": plan.stages,
        "STAGE_BYTES": plan.stage_bytes,
        "A_K_MAJOR": a.is_row_major,
        "A_BOX_ROWS": a_boxes.rows,
        "A_ROW_BYTES": a_boxes.row_bytes,
        "B_K_MAJOR": b.is_row_major,
        "B_BOX_ROWS": b_boxes.rows,
        "B_ROW_BYTES": b_boxes.row_bytes,
        "PRODUCER_REGISTERS": plan.registers[0],
        "CONSUMER_REGISTERS": plan.registers[1],
        "RESULT_TRANSPOSED": not problem.result.is_row_major,
        "STORE_BY_TMA": plan.stores_by_tma,
        "STORE_INTERVAL": plan.store_interval,
        "STAGING_BYTES": plan.staging_bytes,
        "CHUNK_COLUMNS": plan.chunk_columns,
        "HELD_CHUNKS": plan.held_chunks,
    }
    name = (
        f"nuvec_{plan.method.value}_{problem.a.dtype}_{problem.layout}_{tile.m}x{tile.n}x{tile.k}"
    )
    kernel = make_kernel(
        "hopper_gemm.cu",
        name,
        90,
        fields,
        settings,
        mma=_mma_source(plan),
        main_loop=f'#include "main_loops/{main_loop}.cuh"',
        epilogue=epilogue_source(problem),
    )
    return Launch(
        kernel, fields, plan.blocks, plan.threads, plan.shared_bytes, math.prod(plan.cluster)
    )
