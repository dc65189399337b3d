"""`benchmarks transformers`, at tiny sizes."""

import math

import jax
import pytest

from benchmarks import tables
from benchmarks.__main__ import main
from benchmarks.jobs import measuring
from benchmarks.lines import read_results
from benchmarks.transformers import experts, losses, products, programs

SHRINK = 256


@pytest.fixture(autouse=True)
def _short_bursts(allow_fall_back, monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 1e-4)


def test_every_job_traces_at_its_full_size():
    def values(job):
        arguments = jax.eval_shape(job.draw, 0)
        for fn in job.variants.values() or [job.plain]:
            jax.eval_shape(fn, *arguments)
        return sum(x.size for x in jax.tree.leaves(arguments))

    jobs = *products.jobs(1), *programs.jobs(1), *losses.jobs(1), *experts.jobs(1)
    assert {job.name: values(job) >> 20 for job in jobs} == {
        "two dtypes, 8192x4096x4096": 80,
        "two dtypes, 8 groups 8192x2048x2048": 64,
        "decode, 8 layers": 1344,
        "training, 8 layers": 400,
        "llama-8b block": 264,
        "gpt2 bf16": 117,
        "llama-1b bf16": 1274,
        "loss, 8192x768x50257": 42,
        "loss, 32768x2560x128256": 393,
        "experts, 16384x2560x1280, 4 of 64": 680,
        "experts, 24576x1536x256, 8 of 128": 216,
    }


# The jobs with attention take too long to compile here.
@pytest.mark.parametrize("only", ["groups", "decode"])
def test_a_job_is_timed_compared_and_reported(only, tmp_path, capsys):
    output = tmp_path / "lines.jsonl"
    assert main(["transformers", f"--only={only}", f"--shrink={SHRINK}", f"--output={output}"]) == 0
    _, (line,) = read_results([output])
    assert len(line["contenders"]) == 3
    for name, findings in line["contenders"].items():
        assert findings["ms"] > 0
        assert findings["temporary_bytes"] >= 0
        assert name == "xla-plain" or findings["difference"] < 0.1

    capsys.readouterr()
    assert main(["report", str(output)]) == 0
    report = capsys.readouterr().out.partition("### transformers")[2]
    assert "| × XLA | temporary MB | taken | left | results differ |" in report
    assert f"| {line['case']} | direct calls |" in report


def test_a_job_that_xla_cannot_run_is_compared_with_accelerate():
    (line,) = measuring.measure(tables.TRANSFORMERS_SUITE, experts.jobs(SHRINK)[:1], threads=1)
    (table,) = tables.tables_of([line])
    assert len(table.rows) == 3
    assert line["contenders"]["ours-direct"]["difference"] < 0.02


def test_each_way_fails_alone():
    job = products.jobs(SHRINK)[0]

    def scaled(factor):
        return lambda *operands: (job.plain(*operands)[0], factor * job.plain(*operands)[1])

    variants = {"outside": lambda *_: 1 / 0, "direct": scaled(math.nan)}
    job = job._replace(ours=scaled(2), variants=variants)
    (line,) = measuring.measure(tables.TRANSFORMERS_SUITE, [job], threads=1)
    raised, wrong = tables.failures(line)
    assert "ours-outside: ZeroDivision" in raised
    assert "ours-direct: the difference of the results is nan" in wrong
    (table,) = tables.tables_of([line])
    assert [row["results differ"] for row in table.rows] == ["", "1.0e+00", "", "nan"]
    assert [bool(row["ms"]) for row in table.rows] == [True, True, False, True]
