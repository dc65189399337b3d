"""`benchmarks linalg`, at tiny sizes."""

import json

import pytest

from benchmarks.__main__ import main
from benchmarks.jobs import measuring


@pytest.mark.parametrize("only", ["cholesky c64", "solve f32 4, 4", "gaussian"])
def test_a_job_is_timed_checked_and_reported(only, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 1e-4)
    output = tmp_path / "lines.jsonl"
    assert main(["linalg", "--only", only, "--shrink", "1024", "--output", str(output)]) == 0
    _, line = map(json.loads, output.read_text().splitlines())
    ours = [x for name, x in line["contenders"].items() if name != "xla-plain"]
    assert [x["ms"] > 0 and x["difference"] < 1e-4 for x in ours] == [True, True]

    capsys.readouterr()
    assert main(["report", str(output)]) == 0
    assert f"| {line['case']} | accelerate |" in capsys.readouterr().out.partition("### linalg")[2]
