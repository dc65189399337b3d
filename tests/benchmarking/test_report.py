"""What `python -m benchmarks report` makes of recorded lines: verdicts, pages and the chart."""

import json

import pytest

from benchmarks import pages, plots, summaries, targets, whole_jobs
from benchmarks.__main__ import main

PAGE = "before\n<!-- figures: split-k -->\nold\n<!-- end -->\nafter\n"


def line(case, ours, xla, suite="split-k"):
    contenders = {"ours": {"ms": ours}, "xla-plain": {"ms": xla} if xla else {"failure": "lost"}}
    flags = {"is_timed": True, "is_bound_by_memory": False}
    return {"suite": suite, "case": case, "dtype": "bf16", "contenders": contenders, **flags}


@pytest.fixture
def results(tmp_path):
    path = tmp_path / "results.jsonl"
    path.write_text("\n".join(map(json.dumps, [line(r"a \1 case", 1, 2), line("other", 5, 4)])))
    return str(path)


@pytest.mark.parametrize(
    ("second", "verdicts"),
    [
        (1.0, "1.20× JAX; 1.00× JAX on every row"),
        (0.999, "1.20× JAX; 1.00× JAX on every row (**missed**: 0.999)"),
        (0.5, "1.20× JAX (**missed**: 1.000); 1.00× JAX on every row (**missed**: 0.500)"),
        (None, "1.20× JAX (not measured); 1.00× JAX on every row (not measured)"),
    ],
)
def test_a_target_is_met_only_by_rows_that_were_all_measured(second, verdicts):
    (row,) = targets.verdicts([line("first", 1, 2), line("second", 1, second)]).rows
    assert row["targets"] == verdicts


def test_an_update_rewrites_the_table_and_keeps_the_prose(results, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(PAGE)
    assert main(["report", results, "--update", str(page)]) == 0
    text = page.read_text()
    assert text.startswith("before\n<!-- figures: split-k -->\n\n| case |")
    assert text.endswith(" 0.80 |\n\n<!-- end -->\nafter\n")
    assert r"| a \1 case |" in text
    assert "old" not in text


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<!-- figures: summary -->\nprose\n" + PAGE, "summary --> has no <!-- end -->"),
        (PAGE + PAGE.replace("split-k", "odd"), "no figures for <!-- figures: odd -->"),
    ],
)
def test_a_page_that_cannot_be_updated_is_left_as_it_is(text, complaint, results, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(SystemExit, match=f"page.md: .*{complaint}"):
        main(["report", results, "--update", str(page)])
    assert page.read_text() == text


def test_an_empty_block_waits_for_its_lines(results, tmp_path):
    page, waiting = tmp_path / "page.md", "<!-- figures: odd -->\n\n<!-- end -->\n"
    page.write_text(waiting + PAGE.replace("old", ""))
    assert main(["report", results, "--update", str(page)]) == 0
    assert page.read_text().startswith(f"{waiting}before\n<!-- figures: split-k -->\n\n| case |")


def test_the_chart_shows_losses_too(results, tmp_path):
    dots = plots.speed_ups([line("gain", 1, 2), line("loss", 5, 4)]).axes[0].collections[0]
    assert dots.get_offsets()[:, 0].tolist() == [2, 0.8]
    assert dots.get_facecolors()[0].tolist() != dots.get_facecolors()[1].tolist()
    assert main(["report", results, "--chart", str(tmp_path / "chart.svg")]) == 0
    assert "deep K" in (tmp_path / "chart.svg").read_text()


def test_targets_are_printed_and_reach_no_page(results, capsys):
    assert main(["report", results]) == 0
    assert "**missed**" in capsys.readouterr().out
    assert "missed" not in str(pages.figures_of([], [line("loss", 5, 4)]))


def test_a_page_names_each_machine_once():
    machines = ["H100; jax 1, jax_nuvec 2", "H100; jax 1, jax_nuvec 3, PyTorch 4", "H200; jax 1"]
    assert pages.figures_of(machines, [])["machine"] == "H100; jax 1, PyTorch 4\n\nH200; jax 1"


def test_random_shapes_are_summarised_by_dtype():
    lines = [line("gain", 1, 8, "random"), line("loss", 2, 1, "random") | {"dtype": "f16"}]
    assert summaries.random_shapes(lines).cells == [
        ["bf16", "1", "0", "8.00", "8.00", "8.00"],
        ["f16", "1", "1", "0.50", "0.50", "0.50"],
        ["all", "2", "1", "2.00", "0.50", "8.00"],
    ]


def test_a_complex_term_counts_as_four_real_ones():
    milliseconds = 2 * 4096**3 / 1e9
    job = line("c64 4096x4096x4096", milliseconds, 3 * milliseconds, "science")
    assert summaries.headline([job]).cells == [["complex64, 4096³", "sustained", "4", "3.00"]]


def test_the_job_chart_tells_gains_from_ties_and_losses():
    jobs = [line("gpt2 bf16", 1, 2, "transformers"), line("llama-8b block", 1, 1, "transformers")]
    shapes = [line("best", 1, 2, "random"), line("worst", 2, 1, "random")]
    (axes,) = plots.job_speed_ups([*jobs, *shapes]).axes
    ends = {bars.get_label(): [1 + x.get_width() for x in bars] for bars in axes.containers}
    assert ends == {"faster": [2], "level": [1], "slower": [0.5]}


def test_the_job_chart_needs_a_job(results, tmp_path):
    with pytest.raises(SystemExit, match="none of the chart's jobs"):
        main(["report", results, "--job-chart", str(tmp_path / "jobs.svg")])


def test_a_job_that_xla_cannot_run_is_compared_with_ours():
    job = {"suite": "quantized", "contenders": {"ours": {"ms": 3}, "ours-int4": {"ms": 1}}}
    assert list(whole_jobs.every_way(job)) == [("int4, over our bf16", 3)]
