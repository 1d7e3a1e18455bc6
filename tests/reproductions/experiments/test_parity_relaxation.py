import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose

from reproductions.experiments import parity_relaxation
from reproductions.experiments.parity_relaxation import Snapshot
from symbolic import parity_cost


def test_gradients_match_autodiff():
    p1 = np.random.default_rng(0).random((2, 7))
    p = pt.dmatrix()
    gradient = pytensor.grad(parity_cost(1 - p, p, epsilon=0), p)
    expected = gradient.eval({p: p1}, mode=pytensor.compile.Mode("py", None))
    assert_allclose(parity_relaxation.compute_gradients(1 - p1, p1)[:, 1:], expected[:, 1:])


def test_metrics_with_one_undecided_variable():
    probabilities = np.array([[0, 0, 0.45, 1, 1, 0.1]])
    first = Snapshot(0, probabilities, np.array([[0, 1, 2, 3, 4, 5]]))
    last = Snapshot(1, probabilities, np.array([[0, 1, -0.01, 3, 4, 5]]))
    assert next(parity_relaxation.compute_chain_metrics(first, last)) == {
        "halves": 1,
        "wrong": 2,
        "wrong_at_halves": 1,
        "first_gradient": 3,
        "last_gradient": 0.01,
    }


def test_quick_measurement(tmp_path, saved_figures):
    parity_relaxation.run_measurement(tmp_path, quick=True)
    runs = parity_relaxation.read_table(tmp_path)
    relaxed, _, even = parity_relaxation.evaluate_undecided_variables(runs)
    assert (relaxed.verdict, even.verdict) == ("holds", "doesn't hold")
    assert parity_relaxation.draw_figures(tmp_path, tmp_path) == [
        tmp_path / f"{relaxed.figure_name}.png"
    ]
    saved_figures[0].draw_without_rendering()  # parses the mathtext in the tick labels
