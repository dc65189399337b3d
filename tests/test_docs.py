"""The manual's examples run, its links lead somewhere, and its tables are the recorded lines'."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import ON_GPU, normals
from flax import linen as nn

import jax_nuvec as nv
from benchmarks import pages, whole_jobs
from benchmarks.lines import read_results

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECORDED = ROOT / "benchmarks/results/h100.jsonl"
CODE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
CACHE_FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"


def examples():
    for page in PAGES:
        blocks = (code for kind, code in CODE.findall(page.read_text("utf-8")) if kind == "python")
        for number, code in enumerate(blocks, 1):
            yield pytest.param(page.stem, code, id=f"{page.stem}-{number}")


def the_readers_own(rng, page):
    """What the examples take for granted."""
    x, w, w_gate, w_up, bias, square = normals(rng, (16, 16), *[(16, 16)] * 3, (16,), (16, 16))

    def loss(weights, batch):
        return jnp.tanh(nv.matmul(batch, weights)).sum()

    def step(weights, batch):
        return weights - jax.grad(loss)(weights, batch) @ weights

    own = {}
    if page == "experts":
        stacks = dict.fromkeys(
            ("w_gate", "w_up", "w_down"), np.stack([w, w_gate, w_up, square]) / 4
        )
        own = stacks | {"router": w[:, :4], "biases": (w[:4],) * 3, "shares": abs(x[:, :2])}
        own["indices"] = np.arange(32).reshape(16, 2) % 4
    return {
        **{"jax": jax, "jnp": jnp, "nv": nv, "nn": nn, "functools": functools},
        **{"x": x, "w": np.stack([w_gate, w_up]) if page == "ragged" else w, "bias": bias},
        **{"w_gate": w_gate, "w_up": w_up, "group_sizes": np.array([5, 11], np.int32)},
        **dict.fromkeys(("a", "b", "residual", "mask", "weights", "state", "batch"), square),
        **dict.fromkeys(("model", "layer"), lambda x: nv.matmul(x, w)),
        **{"hidden": x, "embedding": w, "labels": np.arange(16)},
        **{"loss": loss, "step": step, "train_step": step, "arguments": [x]},
        **own,
    }


@pytest.fixture
def _cache_flag_restored():
    before = jax.config.values[CACHE_FLAG]
    yield
    jax.config.update(CACHE_FLAG, before)


@pytest.mark.usefixtures("_cache_flag_restored")
@pytest.mark.parametrize(("page", "code"), list(examples()))
def test_an_example_runs_and_gives_finite_arrays(page, code, rng, request):
    if "make_mesh" in code and jax.device_count() < 4:
        pytest.skip("needs four devices")
    if "fp8" in code:
        request.getfixturevalue("h100")
    if "autotune" in code and not ON_GPU:
        request.getfixturevalue("real_cpu")  # The simulation has no kernel to time.
    names = the_readers_own(rng, page)
    exec(code, names)
    arrays = [x for x in names.values() if isinstance(x, jax.Array)]
    assert all(np.isfinite(np.asarray(x, np.complex128)).all() for x in arrays)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_tables_are_those_of_the_recorded_lines():
    figures = pages.figures_of(*read_results([RECORDED]))
    texts = {page.name: page.read_text("utf-8") for page in PAGES}
    stale = [name for name, text in texts.items() if pages.updated(text, figures) != text]
    assert stale == [], "run `make docs`"
    assert [x for x in figures if not any(f"figures: {x} -->" in y for y in texts.values())] == []


def test_the_readmes_chart_is_that_of_the_recorded_lines():
    groups = whole_jobs.charted(read_results([RECORDED])[1])
    drawn = re.findall(r"> ([\d.]+)×<", (ROOT / "docs/jobs.svg").read_text("utf-8"))
    assert drawn == [f"{x:.2f}" for bars in groups.values() for _, x in bars], "run `make docs`"
