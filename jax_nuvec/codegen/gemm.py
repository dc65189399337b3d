"""The steps that carry out a plan."""

from jax_nuvec.codegen.fma_gemm import fma_gemm, repair
from jax_nuvec.codegen.hopper_gemm import hopper_gemm
from jax_nuvec.codegen.preparation import repack, split
from jax_nuvec.planning.plan import FmaPlan, Plan
from jax_nuvec.runtime.device import Device
from jax_nuvec.runtime.program import Launch, Program


def gemm_program(plan: Plan, device: Device) -> Program:
    if isinstance(plan, FmaPlan):
        return Program((fma_gemm(plan, device),))
    problem, workspace = plan.problem, plan.workspace
    steps: list[Launch] = []
    for side, (source, prepared) in enumerate([(problem.a, workspace.a), (problem.b, workspace.b)]):
        if workspace.lines:
            steps.append(split(source, prepared, workspace.lines[side], problem.batch, device))
        elif prepared != source:
            steps.append(repack(source, prepared, problem.batch, device))
    steps.append(hopper_gemm(plan))
    if workspace.doubts_offset is not None:
        steps.append(repair(problem, workspace.doubts_offset, device))
    return Program(tuple(steps), workspace.size)
