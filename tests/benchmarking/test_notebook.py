"""Runs the benchmarks' notebook in Jupyter's kernel, at small sizes."""

import re
from pathlib import Path

import nbclient
import nbformat

import benchmarks

FOLDER = Path(benchmarks.__file__).parent
RUNNING = """
RUN = ["f32", "square", "--only", "4096x4096x4096", "--rounds", "1"]
RUN_JOBS = {"science": ["--only", "bf16 x @ x.T"]}
"""


def test_the_notebook_draws_every_plot():
    notebook = nbformat.read(FOLDER / "explore.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (settings,) = (cell for cell in code if cell.source.startswith("RUN"))
    settings.source += "\nSHRINK, TILES = 128, TILES[:2]"
    # The cells that RUNNING changes follow again, which saves starting a second kernel.
    changed = [x.source for x in code if re.search(r'\blines\b|"science"', x.source)]
    notebook.cells += map(nbformat.v4.new_code_cell, (RUNNING, *changed))
    nbclient.execute(notebook, cwd=str(FOLDER))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 12 + 5
