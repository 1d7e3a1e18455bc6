"""Progress, figures and errors as a Jupyter notebook shows them."""

import nbformat
import pytest
from nbclient import NotebookClient

CELLS = [
    """
from reproductions.mnist import train
methods = ["sgd[lr=0.01,0.1]", "rmsprop"]
table = train(methods, "out", quick=True, hidden=[4], dropout="off", seeds=3, epochs=4)
""",
    """
from reproductions.plot import plot
figure = plot(table, "test_accuracy", title="Mine", looks={"sgd": {"c": "red"}})
print({line.get_color() for line in figure.axes[0].lines if line.get_label().startswith("SGD")})
figure
""",
    "train(['sgd'], 'out', quick=True, hidden=[5])",
]


@pytest.mark.filterwarnings("ignore")  # Jupyter emits some
def test_notebook_outputs(tmp_path, monkeypatch):
    for name in "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook, allow_errors=True, timeout=600).execute()
    training_cell, plotting_cell, failing_cell = notebook.cells
    progress, figure = training_cell.outputs
    colours, restyled_figure = plotting_cell.outputs
    (error,) = failing_cell.outputs
    assert progress.data["text/plain"] == "Trained 36 of 36 epochs."
    assert "image/png" in figure.data and "image/png" in restyled_figure.data
    assert colours.text == "{'red'}\n"
    assert "another directory with `out`" in error.evalue
