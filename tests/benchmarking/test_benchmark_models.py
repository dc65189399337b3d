"""`benchmarks models`, at tiny sizes."""

import functools
import json
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulation.plugin import slow_to_emulate

import jax_nuvec as nv
from benchmarks import fp8_loss, tables
from benchmarks.__main__ import main
from benchmarks.models import comparison
from benchmarks.models.workload import MODELS, Workload, workload_named

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _short_bursts(allow_fall_back, monkeypatch):
    monkeypatch.setattr(comparison, "_BURST_SECONDS", 1e-4)


def measured_with(accelerated_step, monkeypatch):
    """Of a step whose state is its gradient, and whose output is a product."""
    workload = Workload(
        step=lambda state, x: (state + x, x @ x),
        draw=lambda _: (jnp.zeros((8, 8)), jnp.ones((8, 8))),
        gradients_in=lambda state: state,
    )
    monkeypatch.setattr(nv, "accelerate", lambda _, fp8: accelerated_step)
    return comparison.measure("toy", workload, rounds=1)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gpt2-f32", "llama-train", "llama-decode", "experts", "polar"])
def test_a_model_is_timed_compared_and_reported(name, tmp_path, capsys):
    output = tmp_path / "lines.jsonl"
    assert main(["models", name, "--tiny", "--rounds", "1", "--output", str(output)]) == 0
    _, line = map(json.loads, output.read_text().splitlines())
    plain, ours = line["contenders"].values()
    assert min(plain["ms"], ours["ms"], plain["compile_s"], ours["compile_s"]) > 0
    assert ("gradients" in line["differences"]) == (name not in ("llama-decode", "polar"))
    assert max(line["differences"].values()) < (1e-4 if name in ("gpt2-f32", "polar") else 5e-2)

    capsys.readouterr()
    assert main(["report", str(output)]) == 0
    assert f"| {name} tiny | {plain['ms']:.3f} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "millions"), [("gpt2-bf16", 124), ("llama-train", 218), ("experts", 411)]
)
def test_full_sizes(name, millions):
    workload = workload_named(name, tiny=False)
    arguments = jax.eval_shape(workload.draw, KEY)
    gradients = jax.tree.leaves(workload.gradients_in(arguments[0]))
    assert round(sum(x.size for x in gradients) / 1e6) == millions


@pytest.mark.parametrize(("name", "layers"), [("gpt2-fp8", 4), ("llama-train-fp8", 7)])
def test_fp8_models_move_their_dense_layers(name, layers, hopper):
    workload = workload_named(name, tiny=name == "gpt2-fp8")
    accelerated = nv.accelerate(workload.step, fp8=workload.fp8)
    records = nv.explain(accelerated)(*jax.eval_shape(workload.draw, KEY))
    products = [x for x in records if x.k and x.dtype.startswith("float8")]
    assert sum(1 + ("with its gate" in x.notes) for x in products) == 3 * layers


@slow_to_emulate
def test_fp8_training_is_compared_with_bf16(tmp_path, capsys, monkeypatch):
    for recipe in "row", "block":
        monkeypatch.delitem(fp8_loss._RECIPES, recipe)
    monkeypatch.setattr(fp8_loss, "_LARGEST_EXCESS", -1)
    output = tmp_path / "lines.jsonl"
    assert main(["fp8-loss", "--tiny", "--steps", "60", "--output", str(output)]) == 1
    line = json.loads(output.read_text().splitlines()[1])
    plain, ours = (line["contenders"][name]["losses"] for name in ("bf16", "tensor"))
    assert ours["last"] < ours["first"] - 0.2
    assert 0 < abs(ours["held_out"] / plain["held_out"] - 1) < 0.02
    assert "tensor: its held-out loss is" in [*tables.failures(line)][-1]
    assert f"{ours['held_out']:.4f}" in capsys.readouterr().out


@pytest.mark.usefixtures("hopper")
def test_the_recipe_reaches_the_layer_of_experts(rng):
    sizes = fp8_loss._TINY._replace(experts=8)
    loss = functools.partial(fp8_loss._loss, "row", sizes)
    records = nv.explain(loss)(fp8_loss._draw_parameters(sizes, rng), np.zeros((2, 9), np.uint8))
    assert [x.dtype for x in records if "8 ragged groups" in x.notes] == ["float8_e4m3fn"] * 2


def test_f32_models_ask_for_true_f32():
    exact = {name for name in MODELS if workload_named(name, tiny=True).precision == "highest"}
    assert exact == {"gpt2-f32", "polar"}


def test_the_polar_factor_is_that_of_the_svd():
    workload = workload_named("polar", tiny=True)
    state, matrix = workload.draw(KEY)
    u, _, vt = np.linalg.svd(np.asarray(matrix, np.float64))
    with jax.default_matmul_precision(workload.precision):
        np.testing.assert_allclose(workload.step(state, matrix)[1], u @ vt, atol=1e-4)


def test_products_are_counted_and_differences_found(monkeypatch):
    def step(state, x):
        integers = x.astype(jnp.int32)
        return state + 1.5 * x, nv.matmul(x, x) + nv.matmul(x, 2 * x) - nv.matmul(
            integers, integers
        ) / 4

    line = measured_with(step, monkeypatch)
    assert line["products"] == {"taken": 2, "left": 1}
    assert line["differences"] == pytest.approx({"outputs": 1.75, "gradients": 0.5})
    (table,) = tables.tables_of([line])
    plain, ours = line["contenders"].values()
    assert table.rows[0]["× plain"] == f"{plain['ms'] / ours['ms']:.2f}"
    assert table.notes == ["toy leaves products to XLA, since no kernel takes int32."]


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (lambda state, x: 1 / 0, "accelerated: ZeroDivisionError"),
        (lambda state, x: (state, x * math.nan), "the case: the difference of the outputs is nan"),
    ],
)
def test_a_failure_keeps_the_plain_time(step, complaint, monkeypatch):
    line = measured_with(step, monkeypatch)
    (failure,) = tables.failures(line)
    assert complaint in failure
    (table,) = tables.tables_of([line])
    assert float(table.rows[0]["plain ms"]) > 0


def test_bad_input_is_explained(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        main(["models", "gpt3"])
    assert "unknown model 'gpt3': choose among gpt2-bf16" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "benchmarks.models.llama", None)
    with pytest.raises(SystemExit, match=r"need Flax and Optax.*\[benchmarks\]"):
        main(["models", "llama-decode"])
