import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from symbolic import NoFuss, fast_mode, use_answer
from symbolic.rules.nofuss.preconditioning import whiten_matrix

RNG = np.random.default_rng(0)
A = RNG.normal(size=(90, 60))
TRUE_WEIGHTS = RNG.normal(size=(60, 3))


def run_nofuss(initial, build_cost, step_count):
    """Return the parameter and its evaluation value after `step_count` steps."""
    x = pytensor.shared(initial)
    updates = NoFuss(build_cost(x), x)
    step = pytensor.function([], updates=updates, mode=fast_mode())
    for _ in range(step_count):
        step()
    return x.get_value(), updates.weights[x].eval(mode="FAST_COMPILE")


@pytest.mark.parametrize(
    ("initial", "build_cost", "minimum"),
    [
        (np.array([-1.2, 1]), lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, 1),
        (np.zeros(()), lambda x: (x - 1e4) ** 2, 1e4),
        (np.zeros(2), lambda x: 1e12 * ((x - 1e-6) ** 2).sum(), 1e-6),
        (np.ones((1, 3), "float32"), lambda x: ((x - 3) ** 2).sum(), 3),
        (np.zeros((60, 3)), lambda x: ((A @ (x - TRUE_WEIGHTS)) ** 2).mean() - 7, TRUE_WEIGHTS),
        (np.zeros((2, 1, 3, 3), "float32"), lambda x: pt.cosh(x - 2).sum(), 2),
        (np.ones((2, 2)), lambda x: 0 * x.sum(), 1),
    ],
    ids=["banana", "far", "tiny", "row", "least squares", "filters", "flat"],
)
def test_converge_at_any_scale_and_shape(initial, build_cost, minimum):
    assert_allclose(run_nofuss(initial, build_cost, 5000)[1], minimum, rtol=1e-2)


def test_first_step_is_four_newton_steps():
    point, _ = run_nofuss(np.array([100.0]), lambda x: 4 * ((x - 99.5) ** 2).sum(), 1)
    assert_allclose(point, 100 - 4 * 0.5, rtol=1e-6)


@pytest.mark.parametrize("shape", [(20,), (20, 1)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logistic_regression_with_unscaled_features(shape, dtype):
    rng = np.random.default_rng(1)
    scales = np.geomspace(1e-3, 1e3, 20)
    standardized = rng.normal(size=(2560, 20))
    labels = rng.logistic(standardized @ rng.normal(0, 0.5, 20)) > 0

    def compute_cost(weights):
        logits = standardized @ weights
        return np.mean(np.logaddexp(0, logits) - labels * logits)

    w = pytensor.shared(np.zeros(shape, dtype))
    x, y = pt.matrix(dtype=dtype), pt.bvector()
    logits = (x @ w).ravel()
    updates = NoFuss((pt.softplus(logits) - y * logits).mean(), w)
    step = pytensor.function([x, y], updates=updates, mode=fast_mode())
    features = (standardized * scales).astype(dtype)
    for rows in rng.integers(len(standardized), size=(2000, 128)):
        step(features[rows], labels[rows].astype("int8"))
    use_answer(updates)
    min_cost = minimize(compute_cost, np.zeros(20)).fun
    assert compute_cost(w.get_value().ravel() * scales) - min_cost < 0.001


def test_converge_on_piecewise_linear_cost():
    _, x = run_nofuss(np.zeros(3), lambda x: abs(x - np.array([3, -1, 20])).sum(), 5000)
    assert_allclose(x, [3, -1, 20], rtol=1e-3)


def test_state_is_under_eight_times_the_parameters():
    params = [pytensor.shared(np.ones(s, "float32")) for s in [(784, 625), (625, 625), (625, 10)]]
    updates = NoFuss(sum((p**2).sum() for p in params), params)
    state_size = sum(v.get_value().size for v, _ in updates if v not in params)
    assert state_size < 8 * sum(p.get_value().size for p in params)


@pytest.mark.parametrize("row_count", [6, 131], ids=["one block", "two, with padding"])
def test_whitening_decorrelates_rows(row_count):
    rng = np.random.default_rng(2)
    D = pt.dmatrix()
    whitened = whiten_matrix(D, D, pytensor.shared(np.zeros((row_count, 200))))
    step = pytensor.function(
        [D], whitened.matrix * whitened.gain, updates=whitened.updates, mode=fast_mode()
    )
    for _ in range(60):
        sample = rng.normal(size=(row_count, 200)) + 2 * rng.normal(size=200)
        result = step(sample)
    pairs = np.triu_indices(6, 1)
    assert np.corrcoef(sample[:6])[pairs].mean() > 0.7
    assert abs(np.corrcoef(result[:6])[pairs].mean()) < 0.15
    assert result.std() == pytest.approx(sample.std(), rel=0.1)
