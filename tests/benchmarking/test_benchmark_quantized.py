"""`benchmarks quantized`, at tiny sizes."""

import jax

from benchmarks import quantized
from benchmarks.__main__ import main
from benchmarks.jobs import measuring
from benchmarks.lines import read_results


def test_every_way_traces_at_its_full_size():
    for job in quantized.jobs(1)[-4:]:
        arguments = jax.eval_shape(job.draw, 0)
        ways = job.ours, *job.variants.values()
        assert len({jax.eval_shape(way, *arguments) for way in ways}) == 1


def test_a_job_is_timed_compared_and_reported(allow_fall_back, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(measuring, "_SECONDS", 1e-4)
    output = tmp_path / "lines.jsonl"
    assert main(["quantized", "--only=16x128x128", "--shrink=64", f"--output={output}"]) == 0
    _, (line,) = read_results([output])
    int4, int8 = (line["contenders"][f"ours-{x}"]["difference"] for x in ("int4", "int8"))
    assert 0 < 5 * int8 < int4 < 0.2
    capsys.readouterr()
    assert main(["report", str(output)]) == 0
    assert "| 16x128x128 | int4 |" in capsys.readouterr().out
