"""Random problems of every operation, under random plans and in poisoned memory."""

import os

import numpy as np
import pytest
from checks import ON_GPU, like
from emulation.plugin import EVERYTHING_VARIABLE
from fp8_checks import fp8_hardware  # noqa: F401

from hardening import initcheck
from hardening.operations import (
    FIRST_EXPERTS_SEED,
    FIRST_LINALG_SEED,
    FIRST_LOSS_SEED,
    FIRST_NARROW_SEED,
    FIRST_SCIENCE_SEED,
    FIRST_TRAINING_SEED,
    FP8_OPERATIONS,
    OPERATIONS,
    SEED_COUNT,
    Dice,
    fp8_expert_layer,
    fp8_fused_step,
    operation_of,
)
from hardening.plans import use_random_plans
from hardening.poison import run_poisoned
from jax_nuvec.runtime import custom_call
from jax_nuvec.runtime.program import Program


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        sample = *range(len(OPERATIONS)), *range(FIRST_SCIENCE_SEED, FIRST_SCIENCE_SEED + 3)
        sample += FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + 1, FIRST_LOSS_SEED, FIRST_EXPERTS_SEED
        sample += FIRST_LINALG_SEED, FIRST_LINALG_SEED + 1
        sample += tuple(range(FIRST_NARROW_SEED + 1, FIRST_NARROW_SEED + 4))
        metafunc.parametrize(
            "seed", range(SEED_COUNT) if metafunc.config.getoption("--harden") else sample
        )


def test_a_random_problem_agrees_with_float64(seed, request, monkeypatch):
    use_random_plans(seed, monkeypatch)
    if operation_of(seed) in (*FP8_OPERATIONS, fp8_fused_step, fp8_expert_layer):
        request.getfixturevalue("fp8_hardware")
    if os.environ.get(initcheck.VARIABLE):
        initcheck.show_all_stores(monkeypatch)
    elif ON_GPU:
        monkeypatch.setattr(custom_call, "run_program", run_poisoned)
    if not ON_GPU and os.environ.get(EVERYTHING_VARIABLE):
        request.getfixturevalue("emulated")
    operation_of(seed)(Dice(seed))


@pytest.mark.gpu
def test_the_poison_shows_a_result_that_nothing_wrote():
    assert np.isnan(run_poisoned(custom_call.GEMM_TARGET, Program(()), [], like(70_001))).all()
