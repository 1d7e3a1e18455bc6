"""Every run records its rule's state, which `trained` returns as tables and `plot` draws."""

import shutil
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

from plots import curves
from reproductions.cli import descent
from reproductions.common.errors import InputError
from reproductions.plot import plot
from reproductions.sweep import Problem, compare
from reproductions.trained import trained

DATA_DIRECTORY = Path(__file__).parents[1] / "data"

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_quadratic_problem():
    """Return a problem with two parameters, and three steps in each epoch."""
    a = pytensor.shared(np.ones(1), name="a")
    b = pytensor.shared(np.full(3, 2.0), name="b")
    x = pt.dscalar()
    return Problem(x * ((a**2).sum() + (b**2).sum()), [a, b], [x], [(1.0,)] * 3)


def run_sweep(methods, directory="out", epochs=2, **options):
    return compare(methods, make_quadratic_problem(), directory, epochs=epochs, **options)


def Halving(cost, params):
    count = pytensor.shared(0)
    size = pytensor.shared(8.0)
    updates = [(count, count + 1), (size, size / 2)]
    for p in params:
        last = pytensor.shared(p.get_value() * 0)
        updates += [(last, p), (p, p / 2)]
    return updates


@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_tables_match_closed_form(backend):
    for epochs in 1, 2:
        run_sweep([Halving], epochs=epochs, backend=backend)
    run = trained("out")
    factors = 0.5 ** np.arange(7)
    assert run.steps.to_dict("list") == {
        "epoch": [1, 1, 1, 2, 2, 2],
        "cost": list(13 * factors[:6] ** 2),
        "count": [1, 2, 3, 4, 5, 6],
        "size": list(8 * factors[1:]),
    }
    assert run.state["count"].to_dict() == {1: 3, 2: 6}
    assert_allclose(run.state["step"], 13**0.5 * -np.diff(factors[::3]))
    assert_allclose(run.state["b"], 2 * factors[[3, 6]])
    assert_allclose(run.state["last"], (13 / 4) ** 0.5 * factors[[2, 5]])


def test_listing_state_uses_source_names(listings, write):
    write("post.py", "print 'Python 2'\n" + listings["CHF"])
    run_sweep(["post.py:CHF", "chf"])
    state = trained("out", "post.py:CHF").state
    names = ["step", "mem", "mG", "mG2", "mHg"]
    assert set(state) == {*names, "x"}
    assert_allclose(state[names], trained("out", "chf").state[names], rtol=1e-9)


def test_rename_variable_without_retraining(write):
    source = """
        import pytensor
        def zero(): return pytensor.shared(0.0)
        def Rule(cost, params):
            NAME = zero()
            return [(NAME, NAME + 1), *((p, p / 2) for p in params)]
    """
    tables = []
    for name, column in ("t", "t"), ("clock", "clock"), ("step", "step#2"):
        write("mine.py", source.replace("NAME", name))
        tables.append(run_sweep(["mine.py:Rule"]))
        assert list(trained("out").state[column]) == [3, 6]
    assert tables[0].equals(tables[2])


def test_state_panels_without_checkpoints():
    run_sweep([Halving, "sgd", "minimize"])
    for path in Path("out/runs").glob("*.npz"):
        path.unlink()

    _, size_axes, step_axes = plot("out", watch=["size", "step", "size"], magnify=False).axes
    (line,) = size_axes.lines
    assert line.get_xydata().tolist() == [[1, 1], [2, 1 / 8]]
    assert size_axes.get_ylabel() == "size"
    assert size_axes.get_title("left") == "No record of size for: SGD, minimize"
    assert [line.get_label() for line in step_axes.lines] == ["Halving", "SGD", "minimize"]

    _, size_axes, b_axes = plot("out", x="step", watch=["size", "b"], only="Halving").axes
    assert size_axes.lines[0].get_xydata().tolist() == [[t, 4 / 2**t] for t in range(6)]
    assert b_axes.lines[0].get_xydata().tolist() == [[2, 1 / 4], [5, 1 / 32]]
    assert b_axes.get_ylabel() == "RMS of b"

    with pytest.raises(InputError, match=r"named mem\. Available: step, size, count, a, b, last"):
        plot("out", watch="mem")


def test_superseded_run_keeps_state():
    def Edited(cost, params):
        count = pytensor.shared(0)
        return [(count, count + 2), *((p, p / 3) for p in params)]

    Edited.__name__ = "Halving"
    run_sweep([Halving])
    run_sweep([Edited])
    current, superseded = plot("out", watch="count", earlier=True).axes[-1].lines
    assert list(current.get_ydata()) == [6, 12]
    assert list(superseded.get_ydata()) == [3, 6]
    assert current.get_color() != superseded.get_color()


def test_old_format_has_no_state(monkeypatch):
    figures = {}
    monkeypatch.setattr(curves, "save_figure", lambda figure, stem: figures.update({stem: figure}))
    shutil.copytree(DATA_DIRECTORY / "format3/mnist", "out")
    result = CliRunner().invoke(descent, ["plot", "out", "--watch", "mem", "--x", "step"])
    assert result.exit_code == 0
    assert "no record of their state" in result.stderr
    figure = figures[Path("out/cost-vs-step-dropout-with-mem")]
    assert "no record of mem" in figure.axes[-1].get_title("left")
    figure.draw_without_rendering()
    run = trained("out", "chf")
    assert run.state.empty
    assert len(run.steps) == 2 * 38


def test_warn_if_weights_are_unchanged(capsys):
    run_sweep(["sgd[lr=0,0.1]"])
    warnings = [line for line in capsys.readouterr().err.splitlines() if "never moved" in line]
    assert warnings == ["sgd[lr=0.0], seed 0: its weights never moved."]


def test_write_size_is_constant_per_epoch():
    checkpoint_sizes, history_inodes, histories = set(), set(), []
    for epochs in 10, 11, 30, 31:
        run_sweep(["sgd[lr=0.001]"], epochs=epochs)
        (checkpoint,) = Path("out").glob("*/*.npz")
        (history,) = Path("out").glob("*/*.jsonl")
        checkpoint_sizes.add(checkpoint.stat().st_size)
        history_inodes.add(history.stat().st_ino)
        histories.append(history.read_bytes())
    assert len(checkpoint_sizes) == len(history_inodes) == 1
    assert histories[3].startswith(histories[2])
    assert histories[3].count(b"\n") == 1 + 31


def test_resume_truncated_history():
    expected = run_sweep([Halving], "uninterrupted", epochs=4)
    run_sweep([Halving], epochs=2)
    (history,) = Path("out/history").glob("*.jsonl")
    history.write_bytes(history.read_bytes() + b'{"row": {"met')
    assert run_sweep([Halving], epochs=4)["cost"].equals(expected["cost"])
    assert trained("out").state.equals(trained("uninterrupted").state)
