import json
import os
import sys
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import benchmarks
import jax_nuvec as nv
from benchmarks import expectations, tables, trial
from benchmarks.__main__ import main
from benchmarks.case import LAYOUTS, Case
from benchmarks.operands import DISTRIBUTIONS, drawer, reference_for
from benchmarks.runner import Settings, run_cases
from benchmarks.suites import DEFAULT_SUITES, suites
from benchmarks.wide_range import WIDE_RANGE
from jax_nuvec.measurement import timing
from jax_nuvec.measurement.verification import Errors, Reference

QUICK = ["--rounds", "1", "--peers", "xla-plain"]
TWO_CASES = ["tf32", "--shrink", "128", *QUICK]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "lines.jsonl"


def run(output, *words):
    status = main([*words, "--output", str(output)])
    machine, *lines = map(json.loads, output.read_text().splitlines())
    assert machine["machine"]["device"]
    return status, lines


def errors_of(case):
    (line,) = run_cases([("test", replace(case, is_timed=False))], Settings(2, 1, "none"))
    assert not list(tables.failures(line))
    return {name: Errors(**findings["errors"]) for name, findings in line["contenders"].items()}


def test_a_run_records_every_case_and_can_be_reported(output, capsys):
    status, lines = run(output, *TWO_CASES, "--first-calls", "all")
    assert status == 0
    assert [line["case"] for line in lines] == ["tf32 32x32x32 nn", "tf32 32x32x32 nt"]
    ours, xla = (lines[0]["contenders"][name] for name in ("ours", "xla-plain"))
    assert ours["tflop_per_s"] == pytest.approx(2 * 32**3 / ours["ms"] / 1e9)
    assert ours["gb_per_s"] == pytest.approx(3 * 4 * 32**2 / ours["ms"] / 1e6)
    assert min(ours["first_call_s"], ours["cached_first_call_s"], xla["first_call_s"]) > 0
    assert ours["kernel"]
    assert "× JAX in geometric mean" in capsys.readouterr().out

    assert main(["report", str(output), str(output)]) == 0
    assert capsys.readouterr().out.count("| tf32 32x32x32 nt |") == 1


def test_ratios_are_against_the_fastest_way_in_jax():
    def line(case, ours, plain, preset):
        times = {"ours": ours, "xla-plain": plain, "xla-3xtf32": preset, "cublas": 8}
        contenders = {name: {"ms": ms} for name, ms in times.items()}
        flags = {"is_timed": True, "is_bound_by_memory": False}
        return {"suite": "f32", "case": case, "dtype": "f32", "contenders": contenders, **flags}

    (table,) = tables.tables_of([line("first", 1, 9, 8), line("second", 4, 2, 3)])
    assert [(row["× JAX"], row["fastest"]) for row in table.rows] == [
        ("8.00", "3xtf32"),
        ("0.50", ""),
    ]
    assert table.notes == [
        "ours: 2.00× JAX in geometric mean; worst 0.50× (second).",
        "ours: 4.00× cuBLAS in geometric mean; worst 2.00× (second).",
    ]


def test_the_accuracy_suite_times_nothing(output, capsys):
    status, (line,) = run(output, "accuracy", "--only", "256x256x64 nn pos", "--shrink", "4")
    assert status == 0
    assert {"ours", "ours-3xtf32", "xla-plain"} <= set(line["contenders"])
    assert all("ms" not in findings for findings in line["contenders"].values())
    assert "relative Frobenius error" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("product", "complaint"),
    [(lambda a, b: a @ b * 1.01, "out of tolerance"), (lambda a, b: 1 / 0, "ZeroDivisionError")],
)
def test_a_bad_contender_fails_the_run_and_loses_no_other_row(
    product, complaint, output, monkeypatch, capsys
):
    def spoilt(case, variant, honest=trial.our_product):
        if case.layout == "nn":
            return lambda a, b: product(a, b) + 0 * honest(case, variant)(a, b)
        return honest(case, variant)

    monkeypatch.setattr(trial, "our_product", spoilt)
    status, (first, second) = run(output, *TWO_CASES, "--first-calls", "none")
    assert status == 1
    assert f"FAILED tf32 32x32x32 nn, ours: {complaint}" in capsys.readouterr().out
    assert "ms" in first["contenders"]["xla-plain"]
    assert "ms" in second["contenders"]["ours"]


def test_only_the_tuned_contender_sees_tunings(output, monkeypatch):
    files = {"ours": set(), "ours-tuned": set(), "autotune": set()}

    def watched(case, variant, honest=trial.our_product):
        def product(*operands):
            files[variant.name].add(os.environ["NUVEC_TUNINGS"])
            return honest(case, variant)(*operands)

        return product

    def autotune(_):
        return lambda *_: files["autotune"].add(os.environ["NUVEC_TUNINGS"])

    monkeypatch.setenv("NUVEC_TUNINGS", "mine.json")
    monkeypatch.setattr(trial, "our_product", watched)
    monkeypatch.setattr(nv, "autotune", autotune, raising=False)
    assert run(output, *TWO_CASES, "--only", "nt", "--autotune")[0] == 0
    assert files["autotune"] == files["ours-tuned"]
    assert len({*files["ours"], *files["ours-tuned"], "mine.json"}) == 3
    assert os.environ["NUVEC_TUNINGS"] == "mine.json"


def test_a_sweep_skips_impossible_tiles(output, capsys):
    status, (line,) = run(output, "sweep", "128x128x64", "--tiles", "128x128x64", "7x7x7", *QUICK)
    assert status == 0
    assert list(line["contenders"]) == ["ours", "ours-128x128x64", "xla-plain"]
    assert "cannot run bf16 128x128x64 nn: 7x7x7" in capsys.readouterr().out


SHAPES = [
    *(Case("f32", 5, 6, 7, layout, batch=3) for layout in LAYOUTS),
    Case("bf16", 9, 10, 33, has_bias=True),
    Case("bf16", 9, 10, 33, has_bias=True, fusion="gelu"),
    Case("bf16", 9, 10, 33, fusion="swiglu"),
    Case("f16", 70, 1, 1, stream="add"),
    Case("f32", 70, 1, 1, stream="exp"),
    Case("bf16", 70, 1, 33, stream="row_sum"),
]


@pytest.mark.parametrize("case", SHAPES, ids=lambda case: case.name)
@pytest.mark.parametrize("peer", ["xla", "cublas"])
def test_peers_compute_the_same_product(case, peer):
    if peer == "cublas":
        pytest.importorskip("torch")
    errors = errors_of(replace(case, peers=(peer,)))
    assert len(errors) > 1
    assert all(error.worst < (1e-6 if case.dtype == "f32" else 1e-2) for error in errors.values())


@pytest.mark.parametrize("case", suites()["fp8"][1:3], ids=lambda case: case.scaling)
def test_fp8_peers_compute_the_same_product(case, h100):
    errors = errors_of(replace(case, m=5, n=131, k=140, peers=("xla",)))
    assert len(errors) > 1
    assert all(error.worst < 1e-2 for error in errors.values())


def test_an_fp8_step_is_compared_with_bf16(output, capsys, h100):
    words = "fp8-step", "--only", "4096x4096x4096", "--shrink", "128", "--first-calls", "none"
    status, (line,) = run(output, *words, "--rounds", "1")
    assert status == 0
    errors = {name: x["errors"]["frobenius"] for name, x in line["contenders"].items()}
    assert errors["xla-bf16"] < 1e-2 < errors["ours-row"] < errors["ours"]
    assert errors["ours"] == pytest.approx(errors["xla-plain"], rel=0.05)
    ours = line["contenders"]["ours"]
    assert ours["tflop_per_s"] == pytest.approx(6 * 32**3 / ours["ms"] / 1e9)
    assert "× bf16" in capsys.readouterr().out


def test_a_gated_layer_counts_both_products(output, capsys):
    words = "fused", "--only", "8192x2048", "--shrink", "128", "--first-calls", "none"
    status, (line,) = run(output, *words, *QUICK)
    assert (status, line["case"]) == (0, "bf16 64x16x8 nn swiglu")
    ours = line["contenders"]["ours"]
    assert ours["tflop_per_s"] == pytest.approx(4 * 64 * 16 * 8 / ours["ms"] / 1e9)
    assert ours["gb_per_s"] == pytest.approx(2 * (64 * 8 + 2 * 8 * 16 + 64 * 16) / ours["ms"] / 1e6)
    distinct = {tables._plan(plan) for plan in (ours, *ours.get("later_plans", ()))}
    assert capsys.readouterr().out.count(" + ") == len(distinct) - 1


@pytest.mark.parametrize("case", suites()["fused"][:2], ids=lambda case: case.fusion)
def test_a_wrong_activation_is_out_of_tolerance(case):
    case = replace(case, m=16, n=16)
    operands = drawer(case)(0)
    x, w, last = (np.asarray(operand, np.float64) for operand in operands)
    with_relu = np.maximum(x @ w + last, 0) if case.has_bias else np.maximum(x @ w, 0) * (x @ last)
    assert expectations.breach(case, reference_for(case, operands).errors(with_relu), True)


@pytest.mark.parametrize(
    ("only", "name", "size"),
    [
        ("add f16", "add f16 4096", 2 * 3 * 4096),
        ("exp f32", "exp f32 4096", 4 * 2 * 4096),
        ("8x8388608", "row_sum bf16 1x512", 2 * 513),
    ],
)
def test_a_stream_counts_what_it_reads_and_writes(only, name, size, output, capsys):
    words = "streaming", "--only", only, "--shrink", "16384", "--first-calls", "none"
    status, (line,) = run(output, *words, *QUICK)
    assert (status, line["case"]) == (0, name)
    ours = line["contenders"]["ours"]
    assert ours["gb_per_s"] == pytest.approx(size / ours["ms"] / 1e6)
    assert "GB/s" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_sum_that_misses_a_thousandth_of_its_terms_is_out_of_tolerance(dtype):
    case = Case(dtype, 8, 1, 2**17, stream="row_sum")
    (x,) = operands = drawer(case)(0)
    errors = reference_for(case, operands).errors
    assert expectations.breach(case, errors(x.sum(-1)), True) is None
    assert expectations.breach(case, errors(x[:, 2**7 :].sum(-1)), True)


@pytest.mark.sweep
@pytest.mark.parametrize("data", DISTRIBUTIONS)
def test_every_kind_of_data_is_within_tolerance(data):
    assert errors_of(Case("f32", 12, 10, 16, data=data, peers=()))["ours"].misplaced == 0


@pytest.mark.parametrize("data", WIDE_RANGE)
def test_plain_f32_is_within_tolerance_on_data_of_a_wide_range(data):
    case = Case("f32", 4, 6, 1200, "nt", data=data)
    a, b = operands = drawer(case)(0)
    errors = reference_for(case, operands).errors
    result = np.asarray(jnp.matmul(a, b.T, precision="highest"))
    assert expectations.breach(case, errors(result), True) is None
    assert expectations.breach(case, errors(2 * result), True)


@pytest.mark.parametrize("data", ["decaying", "gaussian-kernel", "full-range"])
def test_subnormal_values_reach_the_device(data):
    a = np.asarray(drawer(Case("f32", 16, 1, 1200, data=data))(0)[0])
    assert ((a != 0) & (abs(a) < np.finfo(np.float32).tiny)).any()


def test_the_sample_has_the_first_and_the_last_row_and_matrix():
    a, b = np.ones((300, 200, 2), np.float32), np.ones((300, 2, 100), np.float32)
    reference = Reference(a, b)
    assert reference.errors(a @ b) == (0, 0, 0)
    for corner in (0, 0, 0), (-1, -1, -1):
        result = a @ b
        result[corner] = 3
        assert reference.errors(result).worst == 0.5
        result[corner] = np.nan
        assert reference.errors(result).misplaced == 1


def test_underflow_is_no_error():
    a = jnp.full((1, 1), 1e-3, jnp.float16)
    assert Reference(a, a).errors(a * a).worst <= 2**-11


def test_terms_may_underflow_but_not_be_flushed():
    a = np.full((1, 4096), 1.1 * 2.0**-72, np.float32)
    errors = Reference(a, a.T).errors
    assert errors((a * a).sum(1, keepdims=True)).worst == 0
    assert errors(np.zeros((1, 1))).worst > 2**-18


def test_a_deep_complex_reference_has_every_term():
    a = np.full((1, 2**15 + 1), 1j, np.complex64)
    errors = Reference(a, abs(a).T).errors
    assert errors(a @ abs(a).T) == (0, 0, 0)
    assert errors(a.conj() @ abs(a).T) == (2, 2, 0)


def test_true_f32_is_held_to_its_promise():
    case = Case("f32", 64, 64, 2**20)
    assert expectations.breach(case, Errors(3e-7, 2**-19, 0), True) is None
    for errors in Errors(5e-7, 0, 0), Errors(0, 2**-17, 0), Errors(0, 0, 1):
        assert expectations.breach(case, errors, True)


def test_loops_are_sized_by_measurement_unless_the_host_may_hide_the_speed():
    case = Case("bf16", 1024, 1024, 1024)
    assert 3e-6 < expectations.expected_seconds(case, "bf16", 40e-6) < 6e-6
    assert expectations.expected_seconds(case, "bf16", 1e-3) == 1e-3


@pytest.mark.parametrize(
    ("single_call", "loops"),
    [(1.6e-3, [(1, 1.6e-3), (3, 0.65e-3)]), (0.7e-3, [(3, 0.7e-3)]), (0.4e-3, [(4, 0.4e-3)])],
)
def test_a_loop_that_proves_short_is_compiled_again(single_call, loops, monkeypatch):
    compiled = []

    def compile_loop(_, sets_like, expected_seconds):
        compiled.append((len(sets_like), expected_seconds))
        return lambda _: lambda: 0.65e-3

    monkeypatch.setattr(trial, "on_gpu", lambda: True)
    monkeypatch.setattr(timing, "_COLD_BYTES", 1)
    monkeypatch.setattr(timing, "queued_seconds", lambda *_: single_call)
    monkeypatch.setattr(timing, "compile_loop", compile_loop)
    (line,) = run_cases([("test", Case("bf16", 8, 8, 8, peers=()))], Settings(2, 1, "none"))
    assert compiled == loops
    assert line["contenders"]["ours"]["sets"] == loops[-1][0]


def test_the_table_of_cases():
    table = suites()
    assert sum(len(table[suite]) for suite in DEFAULT_SUITES) == 59
    assert all(len({case.name for case in cases}) == len(cases) for cases in table.values())
    assert len(table["random"]) == 60
    assert suites(0)["random"] == table["random"] != suites(1)["random"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["squares"], "unknown suite 'squares': choose among f32, square"),
        (["--peers", "xla,mkl"], "unknown peer 'mkl'"),
        (["--peers", "cublas"], "The cublas peer needs PyTorch"),
        (["--rounds", "0"], "must be a positive integer; got '0'"),
        (["--only", "[/f64]"], "has '[/f64]' in its name"),
        (["--output", "missing/lines.jsonl", *QUICK], "Cannot write to missing/lines.jsonl"),
        (["science", "--only", "c128"], "has 'c128' in its name"),
        (["sweep", "64x64"], "three positive integers"),
        (["sweep", "64x64x64", "--tiles", "7x7x7"], "No tile is left"),
        (["report", "missing.jsonl"], "Cannot read missing.jsonl"),
        (["report", __file__], "does not hold the lines"),
    ],
)
def test_bad_arguments_are_explained(words, complaint, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(benchmarks, "cublas", raising=False)
    monkeypatch.setitem(sys.modules, "benchmarks.cublas", None)
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert complaint in f"{stop.value.code} {capsys.readouterr().err}"
