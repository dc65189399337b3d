"""The launches of the two kernels built on kernels/fma.cuh."""

from jax_nuvec.codegen.arguments import index_settings, matrix_fields, shape_fields
from jax_nuvec.codegen.epilogue import epilogue_source
from jax_nuvec.codegen.source import Setting, make_kernel
from jax_nuvec.planning.plan import FmaPlan
from jax_nuvec.planning.planner import FMA_TILES
from jax_nuvec.planning.problem import Problem
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Address, Field, Launch


def _launch(plan: FmaPlan, file: str, blocks: int, device: Device, *more_fields: Field) -> Launch:
    problem, tile = plan.problem, plan.tile
    sizes = problem.m, problem.n, problem.k
    fields = (
        *more_fields,
        *matrix_fields(problem.a, problem.b, problem.result),
        *shape_fields(*sizes, problem.batch),
        *plan.schedule,
        *matrix_fields(*problem.inputs),
    )
    settings: dict[str, Setting] = {
        **index_settings(sizes, problem.batch, plan.schedule),
        "Element": problem.a.dtype,
        "Result": problem.result.dtype,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TILE_K": tile.k,
        "THREAD_M": plan.thread_tile[0],
        "THREAD_N": plan.thread_tile[1],
        "THREADS": plan.threads,
        "A_K_MAJOR": problem.a.is_row_major,
        "B_K_MAJOR": problem.b.is_row_major,
    }
    name = f"nuvec_{file}_{problem.a.dtype}_{tile.m}x{tile.n}x{tile.k}"
    epilogue = epilogue_source(problem)
    kernel = make_kernel(
        f"{file}.cu", name, device.architecture, fields, settings, epilogue=epilogue
    )
    return Launch(kernel, fields, min(blocks, plan.schedule.total), plan.threads)


def fma_gemm(plan: FmaPlan, device: Device) -> Launch:
    return _launch(plan, "fma_gemm", 32 * device.multiprocessors, device)


def repair(problem: Problem, doubts_offset: int, device: Device) -> Launch:
    """Two blocks fit on an SM, and a second wave would only delay the usual case of no doubts."""
    doubts = Address(problem.workspace_buffer, doubts_offset)
    plan = FmaPlan(problem, *FMA_TILES[0])
    return _launch(plan, "repair", 2 * device.multiprocessors, device, doubts)
