from itertools import pairwise

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import expit, softmax

from symbolic import fast_mode
from symbolic.full_batch.hessian_free import HessianFree, build_gauss_newton_product
from symbolic.full_batch.quadratic import Iterate, QuadraticModel
from symbolic.network import cross_entropy, model
from symbolic.ops.random.noise import Noise
from symbolic.updates.blocks import Blocks

PYTHON_MODE = pytensor.compile.Mode("py", None)
MARTENS_HYPERPARAMETERS = {"gradient_batches": None, "cg_iterations": 250, "damping": 0.1}


def record_batch_calls(monkeypatch, observe):
    """Return a list to which each call of a compiled function on a batch adds `observe(*args)`."""
    calls = []
    original_function = pytensor.function

    def compile_with_recording(inputs, *args, **kwargs):
        compiled = original_function(inputs, *args, **kwargs)
        if not any(variable.ndim for variable in inputs):
            return compiled
        return lambda *values: calls.append(observe(*values)) or compiled(*values)

    monkeypatch.setattr(pytensor, "function", compile_with_recording)
    return calls


def build_least_squares(dtype="float64", noise=None, **hyperparameters):
    rng = np.random.default_rng(0)
    data, targets = rng.standard_normal((23, 4)).astype(dtype), rng.random(23).astype(dtype)
    X, Y = pt.matrix(dtype=dtype), pt.vector(dtype=dtype)
    w = pytensor.shared(np.zeros(4, dtype))
    outputs = pt.dot(X * noise.uniform(tuple(X.shape)) if noise else X, w)
    cost = ((outputs - Y) ** 2).mean() / 2
    method = HessianFree(
        cost, w, outputs, [X, Y], PYTHON_MODE, **MARTENS_HYPERPARAMETERS | hyperparameters
    )
    return method, w, data, targets, [(data[i : i + 10], targets[i : i + 10]) for i in (0, 10, 20)]


def test_gauss_newton_product_matches_explicit_matrix():
    rng = np.random.default_rng(0)
    X, flat, v = rng.standard_normal((5, 3)), rng.standard_normal(24), rng.standard_normal(24)

    def compute_logits(flat):
        return np.maximum(X @ flat[:12].reshape(3, 4), 0) @ flat[12:].reshape(4, 3)

    J = (
        np.stack(
            [compute_logits(flat + e) - compute_logits(flat - e) for e in 1e-6 * np.eye(24)], -1
        )
        / 2e-6
    )
    P = softmax(compute_logits(flat), axis=1)
    G = sum(j.T @ (np.diag(p) - np.outer(p, p)) @ j for j, p in zip(J, P, strict=True)) / 5

    w = [pytensor.shared(flat[:12].reshape(3, 4)), pytensor.shared(flat[12:].reshape(4, 3))]
    logits = model(pt.constant(X), w)
    cost = cross_entropy(logits, pt.constant(np.eye(3)[[0, 1, 2, 0, 1]]))
    parts = [pt.constant(v[:12].reshape(3, 4)), pt.constant(v[12:].reshape(4, 3))]
    Gv = pytensor.function(
        [], build_gauss_newton_product(cost, [logits], w, parts), mode=PYTHON_MODE
    )()
    np.testing.assert_allclose(np.ravel([Gv[0].ravel(), Gv[1].ravel()]), G @ v, atol=1e-8)


def run_cg(a, g, max_iterations, M=1.0):
    """Return the iterates for the diagonal matrix `a`, and the number of products."""
    p = pytensor.shared(0 * g)
    model = QuadraticModel(Blocks([p], [p]), PYTHON_MODE)
    products = []
    model.g.parts[0].set_value(g)
    model.F.parts[0].set_value(np.ones_like(g) * M ** (4 / 3))

    def compute_product():
        products.append(1)
        model.Gs.parts[0].set_value(a * model.s.parts[0].get_value())

    iterates, phi = model.minimize(compute_product, 0.0, max_iterations)
    iterates.append(model.copy_iterate(phi))
    return [Iterate(*iterate.p, iterate.phi) for iterate in iterates], len(products)


def test_cg_saves_iterates_and_stops_early():
    a, g = np.geomspace(1, 1e4, 500), np.ones(500)
    iterates, product_count = run_cg(a, g, 250)
    assert 20 < product_count < 250
    for iterate, number in zip(iterates, [5, 7, 9, 11, 15, 19], strict=False):
        truncated, _ = run_cg(a, g, number)
        np.testing.assert_array_equal(iterate.p, truncated[-1].p)
    for p, phi in iterates:
        assert phi == pytest.approx(g @ p + p @ (a * p) / 2)
    assert iterates[-1].phi == pytest.approx(-np.sum(1 / a) / 2, rel=0.02)


@pytest.mark.parametrize("curvature", [0.0, -1.0])
def test_cg_takes_no_step_without_positive_curvature(curvature):
    iterates, _ = run_cg(np.full(3, curvature), np.ones(3), 10)
    np.testing.assert_array_equal(iterates[-1].p, 0)


def test_single_cg_iteration_follows_preconditioned_gradient():
    method, w, data, targets, batches = build_least_squares(
        fraction=1, damping=0.5, cg_iterations=1
    )
    while not w.get_value().any():
        method.epoch(batches)
    example_gradients = -targets[:, None] * data
    g = example_gradients.mean(axis=0)
    A = data.T @ data / 23 + 0.5 * np.eye(4)
    s = -g / ((example_gradients**2).mean(axis=0) + 0.5) ** 0.75
    np.testing.assert_allclose(w.get_value(), -(g @ s) / (s @ A @ s) * s, rtol=1e-10)


def test_preconditioner_reduces_product_count():
    a, g = np.geomspace(1, 1e4, 500), np.ones(500)
    iterates, product_count = run_cg(a, g, 250, a**0.75)
    assert product_count < 20
    np.testing.assert_allclose(iterates[-1].p, -g / a, rtol=0.01)


def test_damped_newton_steps_are_deferred():
    method, w, data, targets, batches = build_least_squares(fraction=1, damping=45)
    expected = np.zeros(4)
    positions = []
    for _ in range(18):
        cost = method.epoch(batches)
        assert cost == pytest.approx(np.mean((data @ w.get_value() - targets) ** 2) / 2)
        positions.append(w.get_value())
    assert not np.any(
        positions[:6]
    )  # a gradient, its squares, four products and a trial come first
    steps = [current for previous, current in pairwise(positions) if (current != previous).any()]
    for damping, step in zip([45, 30], steps, strict=True):
        g = data.T @ (data @ expected - targets) / 23
        expected = expected - np.linalg.solve(data.T @ data / 23 + damping * np.eye(4), g)
        np.testing.assert_allclose(step, expected, rtol=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-7), ("float32", 1e-3)])
def test_converge_and_stop_on_least_squares(dtype, tolerance):
    method, w, data, targets, batches = build_least_squares(dtype, fraction=1)
    costs = [method.epoch(batches) for _ in range(400)]
    assert method.stopped
    assert costs == sorted(costs, reverse=True)
    assert w.get_value().dtype == dtype
    np.testing.assert_allclose(w.get_value(), np.linalg.lstsq(data, targets)[0], atol=tolerance)


def minimize_in_krylov_space(A, g, M, start, size):
    """Return the result of `size` iterations of preconditioned CG, by a direct solve."""
    basis = [(g + A @ start) / M]
    while len(basis) < size:
        basis.append(A @ basis[-1] / M)
    B = np.linalg.qr(np.stack(basis, axis=1))[0]
    return start - B @ np.linalg.solve(B.T @ A @ B, B.T @ (g + A @ start))


def test_minibatch_form_matches_explicit_matrices():
    rng = np.random.default_rng(1)
    data = rng.standard_normal((60, 20, 6))
    labels = (data @ rng.standard_normal(6) + rng.logistic(size=(60, 20)) > 0) * 1.0

    def compute_cost(w, x, y):
        return np.mean(np.logaddexp(0, x @ w) - y * (x @ w))

    w, p = np.zeros(6), np.zeros(6)
    damping = 1.0
    processed_batches = 0
    trajectory = []
    for iteration in range(20):
        indices = (8 * iteration + np.arange(8)) % 60
        x, y = data[indices].reshape(-1, 6), labels[indices].ravel()
        trajectory.append((processed_batches // 60, compute_cost(w, x, y), w))
        q = expit(x @ w)
        example_gradients = (q - y)[:, None] * x
        rows = slice(iteration % 8 * 20, iteration % 8 * 20 + 20)
        g = example_gradients.mean(axis=0)
        G = x[rows].T @ ((q * (1 - q))[rows, None] * x[rows]) / 20
        M = ((example_gradients[rows] ** 2).mean(axis=0) + damping) ** 0.75
        # The gradient, its squares, the warm start, the products and the trial step.
        processed_batches += 8 + 1 + p.any() + 3 + 8
        p = minimize_in_krylov_space(G + damping * np.eye(6), g, M, 0.95 * p, 3)
        ratio = (compute_cost(w + p, x, y) - compute_cost(w, x, y)) / (g @ p + p @ G @ p / 2)
        damping *= 2 / 3 if ratio > 0.75 else 3 / 2 if ratio < 0.25 else 1
        rate = 1.0
        while compute_cost(w + rate * p, x, y) > compute_cost(w, x, y) + 0.01 * rate * g @ p:
            rate *= 0.8
            processed_batches += 8
        w = w + rate * p

    X, Y = pt.dmatrix(), pt.dvector()
    weights = pytensor.shared(np.zeros(6))
    logits = X @ weights
    cost = (pt.softplus(logits) - Y * logits).mean()
    method = HessianFree(cost, weights, logits, [X, Y], fast_mode())
    for epoch in range(trajectory[-1][0]):
        _, costs, positions = zip(*(step for step in trajectory if step[0] == epoch), strict=True)
        assert method.epoch(list(zip(data, labels, strict=True))) == pytest.approx(np.mean(costs))
        np.testing.assert_allclose(weights.get_value(), positions[-1], rtol=1e-8)
    assert epoch >= 5


def test_zero_gradient_batches_do_not_stop_the_run():
    x = pt.dvector()
    w = pytensor.shared(1.0)
    outputs = x * w
    method = HessianFree((outputs**2).mean(), w, outputs, [x], PYTHON_MODE, gradient_batches=1)
    for _ in range(12):
        method.epoch([(np.zeros(2),)] * 5 + [(np.ones(2),)])
    assert not method.stopped
    dampings = np.array([1, 2 / 3, 4 / 9])  # of the three Newton steps that have taken effect
    assert w.get_value() == pytest.approx(np.prod(dampings / (2 + dampings)))


@pytest.mark.parametrize("gradient_batches", [None, 2])
def test_epochs_count_every_processed_example(monkeypatch, gradient_batches):
    calls = record_batch_calls(monkeypatch, lambda X, *rest: len(X))
    method, *_, batches = build_least_squares(gradient_batches=gradient_batches)
    pending_passes = next(v for v in method.state if v.name == "passes_owed")
    for epoch in range(1, 20):
        method.epoch(batches)
        assert pending_passes.get_value() > 0
        assert sum(calls) / 23 == pytest.approx(epoch + pending_passes.get_value())


def test_dropout_masks_are_fixed_per_iteration(monkeypatch):
    noise = Noise(0)
    calls = record_batch_calls(
        monkeypatch, lambda X, *rest: (X[0, 0], int(noise.states[0].get_value()[2]))
    )
    method, *_, batches = build_least_squares(noise=noise)
    for _ in range(12):
        method.epoch(batches)
    first_elements = [X[0, 0] for X, _ in batches]
    assert all(draw % 3 == first_elements.index(first) for first, draw in calls)
    iterations = [draw // 3 for _, draw in calls]
    assert iterations == sorted(iterations)
    assert iterations[-1] >= 2
    assert all(iterations.count(i) > 6 for i in range(iterations[-1] + 1))


def test_backtrack_from_non_finite_cost():
    x = pytensor.shared(5.0)
    method = HessianFree(x - pt.log(x), x, x, mode=PYTHON_MODE, damping=1e-9)
    costs = [method.epoch() for _ in range(100)]
    assert costs == sorted(costs, reverse=True)
    assert x.get_value() == pytest.approx(1, abs=1e-6)


def test_shared_hyperparameter_is_in_state():
    damping = pytensor.shared(2.0)
    assert damping in build_least_squares(damping=damping)[0].state


@pytest.mark.parametrize(
    "hyperparameter",
    [
        {"damping": 0},
        {"damping": np.inf},
        {"fraction": 1.5},
        {"cg_iterations": 2.5},
        {"gradient_batches": 0},
    ],
)
def test_reject_out_of_range_hyperparameter(hyperparameter):
    with pytest.raises(ValueError, match=f"{next(iter(hyperparameter))} is .*: give"):
        build_least_squares(**hyperparameter)


def test_reject_outputs_outside_cost_graph():
    x = pytensor.shared(1.0)
    with pytest.raises(ValueError, match="the same variable"):
        HessianFree((2 * x) ** 2, x, 2 * x)
