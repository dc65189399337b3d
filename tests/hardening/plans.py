"""Has the lowering take a random plan among those that can run each product."""

import functools
import math
import random

import triangles
from problems import crowded, draw_plan

from hardening.operations import deep_gemm, ill_scaled_on_ampere, operation_of, tall_gemm
from jax_nuvec.gemm.planner import candidates
from jax_nuvec.ops.cross_entropy import kernel_steps
from jax_nuvec.ops.dot import decoding, lowering
from jax_nuvec.ops.fp8 import own_kernel
from jax_nuvec.ops.linalg import panels
from jax_nuvec.ops.ragged import lowering as ragged_lowering

_TRAITS = "kernel", "method", "cluster", "resident", "ping_pong", "stream_k"
# The plans that these operations are there for.
_PREFERRED = {
    deep_gemm: lambda plan: plan.choice.stream_k,
    tall_gemm: lambda plan: plan.choice.kernel == "wgmma" and plan.choice.tile.n % 16,
    ill_scaled_on_ampere: lambda plan: plan.choice.method.name == "3xf16",
}


def use_random_plans(seed, monkeypatch):
    """Returns a list that the plans are added to."""
    plans, operation = [], operation_of(seed)

    def choose_plan(problem, device, constraints):
        dice = random.Random(f"{seed} {problem.m} {problem.n} {problem.k}")
        device = dice.choice([device, crowded(device)])
        is_whole = problem.gate or problem.second or problem.is_ragged_in_m
        is_whole = is_whole or problem.quantized or (problem.groups and problem.a.scales)
        splits = (
            None
            if is_whole or (problem.groups and problem.batch[1:])
            else dice.choice([None, None, 3, 40])
        )
        if operation is deep_gemm:
            device, splits = crowded(device), None
        # Few tiles hold whole spans, so a pass would take nearly every reduction.
        preferred = (lambda plan: not plan.passes_after) if problem.reductions else None
        preferred = _PREFERRED.get(operation, preferred)
        constraints = constraints._replace(split_k=splits)
        plans.append(draw_plan(dice, problem, device, constraints, _TRAITS, preferred))
        print(plans[-1].choice)
        return plans[-1]

    def best_plan(problem, *rest):
        """Some seeds leave to cuBLASLt what it can run."""
        is_bare = not (problem.groups or problem.inputs or problem.is_compound)
        has_plan = any(candidates(problem, *rest)) and (seed % 3 or not is_bare)
        return choose_plan(problem, *rest) if has_plan else None

    def plans_of_update(problem, device, constraints):
        """One, with each kernel and method as likely as another."""
        kinds = {}
        for plan in candidates(problem, device, constraints):
            kinds.setdefault((plan.choice.kernel, plan.choice.method.name), []).append(plan)
        dice = random.Random(f"{seed} {problem.k}")
        return [dice.choice(dice.choice(list(kinds.values())))] if kinds else []

    triangles.plan_products_by(plans_of_update, monkeypatch)
    monkeypatch.setattr(panels, "steps_of", functools.cache(panels.steps_of.__wrapped__))

    def decoding_is_free(problem, *rest):
        return 0 if problem.b.packed and any(candidates(problem, *rest)) else math.inf

    if seed % 3:
        monkeypatch.setattr(decoding, "_microseconds", decoding_is_free)
    monkeypatch.setattr(own_kernel, "best_plan", best_plan)
    for module in lowering, ragged_lowering, kernel_steps:
        monkeypatch.setattr(module, "choose_plan", choose_plan)
    monkeypatch.setattr(lowering, "is_worth_one_kernel", lambda *task: any(candidates(*task)))
    return plans
