import math

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic.full_batch.line_search import (
    MAX_TRIALS,
    Trial,
    choose_next_step,
    satisfies_wolfe_conditions,
)
from symbolic.full_batch.minimize import Minimize, minimize
from symbolic.ops.random.noise import Noise

PYTHON_MODE = pytensor.compile.Mode("py", None)


def compute_banana(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-3)])
def test_converge_on_banana(dtype, tolerance):
    x = pytensor.shared(np.array([-1.2, 1], dtype))
    costs = minimize(compute_banana(x), x, evaluations=200, mode=PYTHON_MODE)
    assert costs[0] == pytest.approx(24.2)
    assert x.get_value().dtype == dtype
    np.testing.assert_allclose(x.get_value(), [1, 1], atol=tolerance)


@pytest.mark.parametrize(
    ("start", "scale", "expected"),
    [
        ([-1.2, 1], 1, [3.840252182, 1.39088955, 0.3517604307, 1.283671496, 0.004834544137]),
        (
            [-1.2, 1],
            1e-3,
            [2.78405436e-3, 2.452772973e-3, 5.908377386e-4, 2.081279107e-4, 6.555437268e-5],
        ),
        (
            [2, -1, 0.5, 3, 0],
            0.01,
            [2.134972013, 0.1328012703, 0.04643288482, 0.04614031925, 0.04043918046],
        ),
    ],
)
def test_match_reference_implementation(start, scale, expected):
    """Compare every tenth cost on Rosenbrock's function with the minimize.py that Funk used."""
    x = pytensor.shared(np.array(start, "float64"))
    cost = scale * (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
    np.testing.assert_allclose(
        minimize(cost, x, evaluations=50, mode=PYTHON_MODE)[9::10], expected, 1e-6
    )


def test_least_squares_with_unequal_batches():
    rng = np.random.default_rng(0)
    data, targets = rng.standard_normal((23, 4)), rng.standard_normal(23)
    X, Y = pt.dmatrix(), pt.dvector()
    w, b = pytensor.shared(np.zeros(4)), pytensor.shared(0.0)
    batches = [(data[i : i + 10], targets[i : i + 10]) for i in (0, 10, 20)]
    costs = minimize(((X @ w + b - Y) ** 2).mean(), [w, b], [X, Y], batches, mode=PYTHON_MODE)
    expected = np.linalg.lstsq(np.c_[data, np.ones(23)], targets)[0]
    assert costs[0] == pytest.approx(np.mean(targets**2))
    np.testing.assert_allclose([*w.get_value(), b.get_value()], expected, atol=1e-7)


def test_first_step_and_best_point():
    x = pytensor.shared(np.array([-1.2, 1]))
    cost = compute_banana(x)
    method = Minimize(cost, x, mode=PYTHON_MODE)
    costs = []
    for _ in range(60):
        costs.append(method.epoch())
        assert compute_banana(x.get_value()) == pytest.approx(min(costs), rel=1e-12)
    g = np.array([-215.6, -88])
    assert costs[1] == pytest.approx(compute_banana([-1.2, 1] - g / (1 + g @ g)))
    assert costs != sorted(costs, reverse=True)


@pytest.mark.parametrize("seed", range(30))
def test_line_search_satisfies_strong_wolfe_conditions(seed):
    rng = np.random.default_rng(seed)
    f = np.polynomial.Polynomial([0, -1, *rng.normal(size=2), rng.uniform(0.01, 3)])
    start = Trial(0, 0, -1)
    trials = []
    step = 10 ** rng.uniform(-3, 2)
    for _ in range(MAX_TRIALS):
        trials.append(Trial(step, f(step), f.deriv()(step)))
        if satisfies_wolfe_conditions(start, trials[-1]):
            break
        step = choose_next_step(start, trials)
    assert f(step) <= -0.05 * step
    assert abs(f.deriv()(step)) < 0.1


@pytest.mark.parametrize(
    ("trial", "expected"),
    [
        (Trial(0.5, -0.75, -1), 1),  # on t² − 2t, the cubic is exact
        (Trial(0.1, -0.19, -1.8), 0.3),  # at most three times as far
        (Trial(1, -2, -2), 3),  # a straight line has no minimum
        (Trial(1.5, -0.75, 1), 1),
        (Trial(3, 3, 1e9), 1),  # above the start, the slope is ignored
        (Trial(100, 9800, 198), 10),  # a tenth of the bracket from its end
        (Trial(4, math.nan, math.nan), 2),
    ],
)
def test_choose_next_step(trial, expected):
    assert choose_next_step(Trial(0, 0, -2), [trial]) == pytest.approx(expected)


def test_recover_from_non_finite_cost():
    x = pytensor.shared(3.0)
    costs = minimize(x - 0.01 * pt.log(x), x, mode=PYTHON_MODE)
    assert np.isnan(costs).any()
    assert x.get_value() == pytest.approx(0.01)


@pytest.mark.parametrize("start", [-1.0, 1.0])
def test_stop_on_non_finite_cost_or_zero_gradient(start):
    x = pytensor.shared(start)
    assert len(minimize(x - pt.log(x), x, mode=PYTHON_MODE)) == 1
    assert x.get_value() == start


def test_stop_under_noise():
    x = pytensor.shared(np.ones(20))
    method = Minimize(((x - 4 * Noise(0).uniform((20,))) ** 2).sum(), x, mode=PYTHON_MODE)
    costs = []
    while not method.stopped and len(costs) < 300:
        costs.append(method.epoch())
    assert 2 * MAX_TRIALS < len(costs) < 300
    best = x.get_value()
    assert method.epoch() == min(costs)
    np.testing.assert_array_equal(x.get_value(), best)


def test_reject_zero_evaluations():
    x = pytensor.shared(1.0)
    with pytest.raises(ValueError, match="a positive integer"):
        minimize(x**2, x, evaluations=0)
