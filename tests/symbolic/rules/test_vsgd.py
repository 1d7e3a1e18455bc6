import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import fast_mode
from symbolic.autodiff.curvature import bbprop, compute_cross_entropy_curvature
from symbolic.network import cross_entropy, init_weights, model
from symbolic.ops.random.noise import Noise
from symbolic.rules.vsgd import vSGD

PYTHON_MODE = pytensor.compile.Mode("py", None)


def build_noisy_quadratic(initial, h, **hyperparameters):
    """Return x and a vSGD step on Σ ½·h·(x − c)², whose argument is the sample c."""
    x = pytensor.shared(initial)
    c = pt.dvector()
    updates = vSGD((h * (x - c) ** 2).sum() / 2, x, h, **hyperparameters)
    return x, pytensor.function([c], updates=updates, mode=fast_mode())


@pytest.mark.parametrize("distance", [0.5, 1, 3])
def test_optimal_rate_on_noisy_quadratic(distance):
    """With unit noise in c, the rate that minimises the expected cost is x²/(x² + 1)/h."""
    rng = np.random.default_rng(0)
    h = np.geomspace(1, 1e4, 200)
    x, step = build_noisy_quadratic(np.full(200, float(distance)), h, n0=500, C=1)
    for _ in range(501):
        np.testing.assert_array_equal(x.get_value(), distance)
        step(c := rng.standard_normal(200))
    rate = (distance - x.get_value()) / (h * (distance - c))
    assert np.mean(rate * h) == pytest.approx(distance**2 / (distance**2 + 1), rel=0.04)


def test_rate_anneals_without_schedule():
    rng = np.random.default_rng(0)
    x, step = build_noisy_quadratic(np.full(200, 2.0), np.geomspace(1, 1e4, 200), n0=10, C=2)
    errors = []
    for _ in range(2000):
        step(rng.standard_normal(200))
        errors.append(np.mean(x.get_value() ** 2))
    assert errors[-1] < errors[200] / 4
    assert errors[-1] < 10 / 2000  # the mean of all the samples would give 1/2000


@pytest.mark.parametrize(("C", "expected_C"), [(None, 3), (5, 5), (pytensor.shared(5.0), 5)])
def test_slow_start_matches_manual_calculation(C, expected_C):
    x, step = build_noisy_quadratic(np.ones(30), 2.0, n0=pytensor.shared(2), C=C)
    for c in (0.0, -1.0, 0.5):  # the gradients are 2, 4 and 1
        step(np.full(30, c))
    g, v, h = 7 / 3, (expected_C * 20 + 1) / 3, (expected_C * 4 + 2) / 3
    np.testing.assert_allclose(x.get_value(), 1 - g**2 / (h * v))


@pytest.mark.parametrize(
    ("per_pattern", "expected"),
    [
        (False, [1.2376473025, -1.7783300861, 3.1297731731]),
        (True, [1.204686448, -1.9399883989, 3.1194051151]),
    ],
)
def test_match_reference_implementation(per_pattern, expected):
    """From schaul/py-optim at commit 78fc76b, started from the state after vSGD's slow start."""
    rng = np.random.default_rng(0)
    data = rng.standard_normal((30, 4, 3))
    targets = data @ [1, -2, 3] + rng.standard_normal((30, 4))
    X, Y = pt.dmatrix(), pt.dvector()
    w = pytensor.shared(np.zeros(3))
    cost = ((pt.dot(X, w) - Y) ** 2).mean() / 2
    updates = vSGD(cost, w, (X**2).mean(axis=0), 5, 2, 1e-30, per_pattern)
    step = pytensor.function([X, Y], updates=updates, mode=PYTHON_MODE)
    for batch in zip(data, targets, strict=True):
        step(*batch)
    np.testing.assert_allclose(w.get_value(), expected, atol=1e-9)


def test_small_step_for_gradient_first_seen_after_slow_start():
    x = pytensor.shared(1.0)
    a = pt.dscalar()
    updates = vSGD((a * x - 1) ** 2 / 2, x, a**2, n0=3, C=2)
    step = pytensor.function([a], updates=updates, mode=PYTHON_MODE)
    for rare_input in (0, 0, 0, 0.01):  # a Newton step would go to 100
        step(rare_input)
    assert x.get_value() == pytest.approx(1 + 0.2 / (0.8 * 2) * 0.0099, rel=1e-6)  # τ is 5


def test_train_float32_network(caplog):
    rng = np.random.default_rng(0)
    X, Y = pt.fmatrices(2)
    w = init_weights([4, 30, 2], 0, "float32")
    unused = w[0].get_value()[3]
    logits = model(X, w, Noise(0))
    cost = cross_entropy(logits, Y)
    curvature = bbprop(logits, compute_cross_entropy_curvature(logits), w)
    updates = vSGD(cost, w, curvature, n0=10, C=100)
    train = pytensor.function([X, Y], cost, updates=updates, mode=fast_mode())
    costs = []
    for _ in range(200):
        images = (rng.standard_normal((64, 4)) * [1, 1, 1, 0]).astype("float32")
        costs.append(train(images, np.eye(2, dtype="float32")[(images[:, 0] > 0) * 1]))
    assert np.mean(costs[-50:]) < 0.4
    np.testing.assert_array_equal(w[0].get_value()[3], unused)

    # The graph must also pass the rewrites of PyTensor's default mode, which only logs a failure.
    pytensor.function([X, Y], cost, updates=updates, mode=pytensor.compile.Mode("py", "fast_run"))
    assert not caplog.records


def test_reject_invalid_arguments():
    x, y = pytensor.shared(np.ones(3), name="x"), pytensor.shared(np.ones(3), name="y")
    with pytest.raises(ValueError, match="one for each"):
        vSGD((x * y).sum(), [x, y], [1])
    with pytest.raises(ValueError, match="expected True or False"):
        vSGD(x.sum(), x, 1, per_pattern="no")
