"""`autotune` and its file. Without a GPU it times the simulated kernels."""

import functools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import simulation
from checks import ON_GPU, assert_product, bf16, like, normals
from emulation.plugin import runs_kernels
from problems import run_all

import jax_nuvec as nv
from jax_nuvec.gemm import tunings
from jax_nuvec.gemm.methods import METHODS
from jax_nuvec.gemm.plan import Choice
from jax_nuvec.gemm.planner import choose_plan
from jax_nuvec.gemm.problem import Symmetry
from jax_nuvec.gemm.program import gemm_program
from jax_nuvec.gemm.tiling import Tile
from jax_nuvec.measurement import timing
from jax_nuvec.ops.dot import lowering
from jax_nuvec.transforms import autotune as tuning

OPERANDS = like(72, 264, dtype=bf16), like(264, 136, dtype=bf16)
KEY = "1x72x136x264 bf16(264,1,0) bf16(1,136,0) bf16(136,1,0) exact"
ENTRY = {"kernel": "mma", "method": "native", "tile": [16, 128, 32], "splits": 2}
CHOICE = Choice("mma", METHODS["native"], Tile(16, 128, 32), splits=2)


@pytest.fixture(autouse=True)
def path(_default_options, monkeypatch):
    monkeypatch.setattr(tuning, "_CANDIDATES", 3)
    monkeypatch.setattr(tuning, "_MOST_SETS", 2)
    if not ON_GPU:
        monkeypatch.setattr(lowering, "run_plan", simulation.run_plan)
    with nv.options(**{} if ON_GPU else {"target": None}):
        yield tunings.tunings_path()


def plan_in_use():
    (record,) = nv.explain(nv.matmul)(*OPERANDS)
    return record


def document(entry=ENTRY):
    device = tunings.device_key(plan_in_use()._task.device)
    return {"version": 1, "devices": {device: {KEY: entry}}}


def favour_the_last_candidate(monkeypatch):
    def time_interleaved(bursts, **_):
        return {index: timing.Timing(1 / (1 + index), 0) for index in bursts}

    monkeypatch.setattr(timing, "time_interleaved", time_interleaved)


def test_the_winner_is_stored_and_used(path, rng, monkeypatch):
    traces = []
    product = jax.jit(lambda a, b: traces.append(1) or nv.matmul(a, b))
    a, b = normals(rng, *(x.shape for x in OPERANDS), dtype=bf16)
    product(a, b)
    before = plan_in_use()
    favour_the_last_candidate(monkeypatch)
    (record,) = nv.autotune(nv.matmul)(a, b)
    (entries,) = json.loads(path.read_text())["devices"].values()
    assert (before.tuned, record.tuned, plan_in_use().tuned) == (False, True, True)
    assert (entries[KEY]["kernel"], tuple(entries[KEY]["tile"])) == (record.kernel, record.tile)
    assert record.microseconds == pytest.approx(1e6 / 3)
    assert_product(product(a, b), a, b)
    assert len(traces) == 2


def test_it_times_gradients_batches_and_epilogues():
    def loss(x, w, bias):
        return nv.gemm(x, w, bias, alpha=0.5, beta=2.0).sum()

    records = nv.autotune(jax.value_and_grad(loss, 1))(like(3, 20, 40), like(3, 40, 24), like(24))
    assert [record.microseconds > 0 for record in records] == [True, True]


def test_a_wrong_result_never_wins(monkeypatch):
    run_plan, (planned,) = lowering.run_plan, nv.explain(nv.matmul)(*OPERANDS)
    best = tuning.shortlist(*planned._task[:3], 1)[0]

    def spoil_the_others(plan, *rest):
        (result,) = run_plan(plan, *rest)
        return [result if plan.choice == best.choice else result.at[-1].add(1)]

    monkeypatch.setattr(lowering, "run_plan", spoil_the_others)
    favour_the_last_candidate(monkeypatch)
    with pytest.warns(UserWarning, match="its result is wrong"):
        (record,) = nv.autotune(nv.matmul)(*OPERANDS)
    assert (record.kernel, record.tile, record.microseconds) == (planned.kernel, planned.tile, 1e6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.numpy.log, jax.numpy.floor])
def test_right_results_of_any_epilogue_pass(monkeypatch, activation):
    favour_the_last_candidate(monkeypatch)
    (record,) = nv.autotune(nv.linear)(*OPERANDS, like(136), activation=activation)
    assert record.tuned


Z, X = like(40, 24, dtype=jnp.complex64), like(40, 24)


def scaled_squares(x, scales):
    return scales * (a := x + x.mT) @ a


def real_gradient(x, z):
    return jax.grad(lambda x: (nv.matmul(x, z.T) * z[:, :1]).real.sum())(x)


@pytest.mark.parametrize(
    ("fn", "operands", "symmetry"),
    [
        (nv.accelerate(lambda x: x.T @ x), [X], Symmetry.SYMMETRIC),
        (nv.accelerate(scaled_squares), [like(3, 24, 24), like(3, 1, 1)], Symmetry.SYMMETRIC),
        (nv.accelerate(lambda z: z.conj().T @ z), [Z], Symmetry.HERMITIAN),
        (nv.accelerate(lambda z: 2 * z @ z.conj().T), [Z], Symmetry.HERMITIAN),
        (nv.accelerate(lambda x, z: x @ z.conj().T), [X, Z], None),
        (real_gradient, [X, Z], None),
        (lambda z, w: nv.gemm(z.T, w, alpha=1 + 1j), [Z, Z], None),
    ],
)
def test_the_check_of_symmetric_and_complex_products(fn, operands, symmetry):
    (record,) = nv.explain(fn)(*operands)
    task, plan = record._task, choose_plan(*record._task[:3])
    assert task.problem.symmetry is symmetry
    bench = tuning.Bench(task, plan, 1)
    buffers = bench.draw_set(0)
    (result,) = jax.jit(lambda *x: lowering.run_plan(plan, task.device, x, bench.results))(*buffers)
    assert tuning.is_right(task, [result], buffers)
    assert not tuning.is_right(task, [result.at[5].add(1)], buffers)


@runs_kernels
@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("gated", [False, True])
def test_a_real_kernel_with_gelu_and_saved_sums_passes_the_check(rng, gated):
    layer = functools.partial(nv.gated_linear if gated else nv.linear, activation=jax.nn.gelu)
    operands = normals(rng, (64, 64), *[(64, 32)] * (1 + gated), dtype=bf16)
    with nv.options(tile=(64, 32, 64)):
        (record,) = nv.explain(functools.partial(jax.vjp, layer))(*operands)
    task = record._task
    buffers = [x.ravel() for x in operands]
    program = gemm_program(choose_plan(*task[:3]), task.device)
    results = [jnp.ravel(x) for x in run_all(task.problem, program, buffers)]
    assert len(results) == 2 + gated
    assert tuning.is_right(task, results, buffers)
    assert not tuning.is_right(task, [*results[:-1], results[-1].at[5].add(1)], buffers)


def test_nothing_is_timed_or_written_unasked(path, rng, monkeypatch):
    monkeypatch.delattr(timing, "time_interleaved")
    a, b = normals(rng, (9, 8), (8, 7))
    assert_product(nv.matmul(a, b), a, b)
    with nv.options(split_k=1):
        assert nv.autotune(nv.matmul)(a, b)[0].microseconds is None
    assert not path.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_copied_or_typed_file_is_obeyed(path, encoding):
    path.write_text(json.dumps(document(), indent="\t"), encoding, newline="\r\n")
    record = plan_in_use()
    assert (record.kernel, record.tile, record.split_k) == ("mma", (16, 128, 32), 2)
    with nv.options(split_k=1):
        assert not plan_in_use().tuned


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "line 1 column"),
        (lambda text: "[]", "the file must be a JSON object"),
        (lambda text: text.replace("splits", "split"), "'split' is not a field"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.replace("128", "12.8"), "positive integers in the entry"),
        (lambda text: text.replace('"tile"', '"tiles"'), "'tile' is missing in the entry"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(path, damage, cause):
    path.write_text(text := damage(json.dumps(document())))
    with pytest.warns(UserWarning, match=f"ignores the tunings in {path}: .*{cause}"):
        assert not plan_in_use().tuned
    with pytest.warns(UserWarning, match=f"leaves {path} as it is"):
        tunings.store("card", {"problem": CHOICE})
    assert tunings.stored_choice("card", "problem") == CHOICE
    assert path.read_text() == text


@pytest.mark.parametrize(
    "change", [{"tile": [17, 128, 32]}, {"method": "tf32"}, {"kernel": "other"}]
)
def test_an_entry_that_cannot_run_is_ignored(path, change):
    path.write_text(json.dumps(document(ENTRY | change)))
    with pytest.warns(UserWarning, match="cannot run this product"):
        assert not plan_in_use().tuned


@pytest.mark.filterwarnings("error:.*(jax_nuvec|NUVEC)")
@pytest.mark.parametrize("typed", ["{}\r", " {}", "{} \n", '"{}"', " '{}'\r", " ~/tunings.json"])
def test_the_path_is_read_as_people_type_it(path, monkeypatch, typed):
    path.write_text(json.dumps(document()))
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.setenv("NUVEC_TUNINGS", typed.format(path))
    assert plan_in_use().tuned


@pytest.mark.filterwarnings("error:.*(jax_nuvec|NUVEC)")
@pytest.mark.parametrize("blank", ["", " ", "\r", '""'])
def test_a_blank_path_means_the_usual_file(tmp_path, monkeypatch, blank):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("NUVEC_TUNINGS", blank)
    monkeypatch.chdir(tmp_path)
    assert not plan_in_use().tuned
    tunings.store("card", {"problem": CHOICE})
    assert (tmp_path / "jax_nuvec" / "tunings.json").exists()


def test_a_missing_folder_gets_one_warning_and_can_be_created(tmp_path, monkeypatch):
    monkeypatch.setenv("NUVEC_TUNINGS", str(path := tmp_path / "tpyo" / "tunings.json"))
    with pytest.warns(UserWarning, match="NUVEC_TUNINGS names .*tpyo.*does not exist") as caught:
        assert not any(nv.explain(nv.matmul)(like(m, 8), like(8, 8))[0].tuned for m in (8, 9))
    assert len(caught) == 1
    tunings.store("card", {"problem": CHOICE})
    assert path.exists()
    assert tunings.stored_choice("card", "problem") == CHOICE


def test_a_folder_in_place_of_the_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("NUVEC_TUNINGS", str(tmp_path))
    with pytest.warns(UserWarning, match="Is a directory.*NUVEC_TUNINGS"):
        assert not plan_in_use().tuned


def test_a_tilde_without_its_slash_names_the_variable(monkeypatch):
    monkeypatch.setenv("NUVEC_TUNINGS", "~tunings.json")
    with pytest.raises(ValueError, match=r"NUVEC_TUNINGS is '~tunings\.json'.*~/"):
        plan_in_use()


def test_processes_that_write_at_once_lose_nothing(path):
    script = (
        "import sys; from jax_nuvec.gemm import methods, plan, tiling, tunings\n"
        "choice = plan.Choice('mma', methods.NATIVE, tiling.Tile(16, 16, 32))\n"
        "print(flush=True); input()\n"
        "for i in range(25): tunings.store('card', {f'{sys.argv[1]} {i}': choice})"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(json.loads(path.read_text())["devices"]["card"]) == 75
    assert list(path.parent.iterdir()) == [path]


def test_on_a_mesh_it_tunes_the_shards_that_are_known(mesh):
    a, b = OPERANDS
    whole = like(2 * a.shape[0], a.shape[1], dtype=bf16)
    with jax.set_mesh(mesh):
        (record,) = nv.autotune(nv.matmul)(
            whole.update(sharding=jax.NamedSharding(mesh, jax.P("x"))), b
        )
    assert record.tuned == plan_in_use().tuned == bool(mesh.explicit_axes)


@pytest.mark.parametrize("rows", [3, 70])
def test_ragged_products_are_checked_timed_and_stored_apart_from_dense_ones(rows, path, recwarn):
    def step(x, w, bias, sizes):
        layer = functools.partial(nv.linear, x, bias=bias, activation=jnp.tanh, group_sizes=sizes)
        return jax.value_and_grad(lambda w: layer(w).sum())(w)

    arrays = like(rows, 40, dtype=bf16), like(4, 40, 72, dtype=bf16), like(4, 72, dtype=bf16)
    records = nv.autotune(step)(*arrays, like(4, dtype="int32"))
    assert [(x.tuned, x.microseconds > 0) for x in records] == [(True, True)] * 2
    assert not [x for x in recwarn if "rejects" in str(x.message)]
    assert all(f'ragged-{axis}"' in path.read_text() for axis in "mk")


def test_the_report_notes_a_product_that_it_cannot_time():
    (record,) = nv.autotune(nv.linear_cross_entropy)(*OPERANDS, like(72, dtype="int32"))
    assert (record.notes[-1], record.tuned) == ("autotune cannot time it", False)
