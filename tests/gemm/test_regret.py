"""Holds the planner to plans that were timed on an H100. Its rates were fitted to other times."""

from pathlib import Path

import pytest

from benchmarks.calibration.measurements import by_shape, measurements_of
from benchmarks.calibration.quality import log_errors, quality_from, readers_of_rates
from benchmarks.calibration.rates import fitted_values
from benchmarks.lines import read_lines
from jax_nuvec.gemm.planner import ranked_plans

TIMED = Path(__file__).parents[2] / "benchmarks/results/plans_h100.jsonl"
# Lower these when the planner improves.
MEAN_REGRET, WORST_REGRET, MEAN_LOG_ERROR = 1.0328, 1.6, 0.1151


@pytest.fixture(scope="module")
def measurements():
    _, lines = read_lines([TIMED], measurements_of)
    found = [x for line in lines for x in line]
    assert None not in found, "a timed plan can no longer run"
    return found


def excesses(errors, shapes):
    quality = quality_from(errors, shapes)
    figures = {
        "mean regret": (quality.mean_regret, MEAN_REGRET),
        "worst regret": (quality.regrets[0][0], WORST_REGRET),
        "mean log error": (abs(errors).mean(), MEAN_LOG_ERROR),
    }
    return {name: value for name, (value, bound) in figures.items() if value > bound}


def test_regret_and_error_have_not_grown(measurements):
    assert excesses(log_errors(measurements, {}), by_shape(measurements)) == {}


def test_the_planner_considers_each_shapes_fastest_plan(measurements):
    def is_considered(x):
        return x.plan.choice in {plan.choice for plan in ranked_plans(x.problem, x.device)}

    fastest = [min(shape, key=lambda x: x.microseconds) for shape in by_shape(measurements)]
    assert [x.case for x in fastest if not is_considered(x)] == []


def test_a_tenfold_rate_is_noticed(measurements):
    """All but 13 of 117 are. Those are terms too small, or of plans that were not timed."""
    shapes, present = by_shape(measurements), log_errors(measurements, {})
    unnoticed = dict(fitted_values(90))
    for name, rows in readers_of_rates(measurements).items():
        errors = present.copy()
        errors[rows] = log_errors([measurements[i] for i in rows], {name: 10 * unnoticed[name]})
        if excesses(errors, shapes):
            del unnoticed[name]
    assert len(unnoticed) <= 13, list(unnoticed)
