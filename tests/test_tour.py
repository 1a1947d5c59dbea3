"""The notebook tour runs in a real kernel, with each cell run twice."""

import base64
import copy
from pathlib import Path

import nbclient
import nbformat
import pytest

TOUR = Path(__file__).resolve().parent.parent / "examples" / "tour.ipynb"


def plots_of(cell):
    shown = [output.get("data", {}) for output in cell.outputs]
    return [base64.b64decode(data["image/png"]) for data in shown if "image/png" in data]


def text_of(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


@pytest.mark.slow
def test_every_cell_runs_twice_and_draws_its_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))  # Keeps out of the user's history.
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(TOUR, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [copy.deepcopy(cell) for cell in code for _ in range(2)]

    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)

    plots = [plots_of(cell) for cell in notebook.cells]
    assert [len(drawn) for drawn in plots] == [c.source.count("plt.show()") for c in notebook.cells]
    assert sum(map(len, plots)) == 2 * 5
    assert [text for text in map(text_of, notebook.cells) if "Warning" in text] == []
    for number, (plot,) in enumerate(filter(None, plots[::2])):
        (tmp_path / f"plot-{number}.png").write_bytes(plot)  # To look at, with `--basetemp`.
