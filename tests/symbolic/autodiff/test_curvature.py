"""The diagonal curvature estimates and the per-example squared gradients, against NumPy."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import softmax

from symbolic import fast_mode
from symbolic.autodiff.curvature import (
    bbprop,
    compute_cross_entropy_curvature,
    compute_squared_gradients,
)
from symbolic.network import model
from symbolic.ops.random.noise import Noise

PYTHON_MODE = pytensor.compile.Mode("py", None)


def test_bbprop_matches_numpy_under_dropout():
    rng = np.random.default_rng(0)
    X, W0, W1 = (rng.standard_normal(shape) for shape in [(6, 4), (4, 5), (5, 3)])
    w = [pytensor.shared(W0), pytensor.shared(W1)]
    logits = model(pt.constant(X), w, Noise(0))
    curvature = bbprop(logits, compute_cross_entropy_curvature(logits), w)
    h0, h1 = pytensor.function([], curvature, mode=fast_mode())()

    reference_noise = Noise(0)
    samples = [reference_noise.uniform((6, 4)), reference_noise.uniform((6, 5))]
    u0, u1 = pytensor.function([], samples, mode=PYTHON_MODE)()
    X = X * (u0 >= 0.2) / 0.8
    slope = (X @ W0 > 0) * (u1 >= 0.5) / 0.5
    hidden = X @ W0 * slope
    p = softmax(hidden @ W1, axis=1)
    logit_curvature = p * (1 - p) / 6
    np.testing.assert_allclose(h1, (hidden**2).T @ logit_curvature)
    np.testing.assert_allclose(h0, (X**2).T @ (slope**2 * (logit_curvature @ (W1**2).T)))


def test_bbprop_is_exact_for_one_layer():
    rng = np.random.default_rng(0)
    X, W, B = (rng.standard_normal(shape) for shape in [(6, 4), (3, 4), 3])
    w, b = pytensor.shared(W), pytensor.shared(B)
    curvature = bbprop(pt.tanh(pt.constant(X) @ w.T + b), 2, [w, b])
    hw, hb = pytensor.function([], curvature, PYTHON_MODE)()
    slope = 1 - np.tanh(X @ W.T + B) ** 2
    np.testing.assert_allclose(hw, 2 * (slope**2).T @ X**2)
    np.testing.assert_allclose(hb, 2 * (slope**2).sum(axis=0))


def test_saturated_softmax_curvature_in_float32():
    curvature = compute_cross_entropy_curvature(pt.constant(np.array([[0, 30]], "float32")))
    np.testing.assert_allclose(curvature.eval(mode=fast_mode()), [[np.exp(-30)] * 2], rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_squared_gradients_match_per_example_gradients(seed):
    rng = np.random.default_rng(seed)
    X = pt.dmatrix()
    shapes = [(5, 4), 5, (5, 3), 3, (), (3, 3)]
    params = [pytensor.shared(rng.standard_normal(shape)) for shape in shapes]
    transposed, bias, matrix, vector, gain, tied = params
    hidden = pt.tanh(pt.dot(pt.tanh(pt.dot(X, transposed.T) + bias), matrix))
    cost = ((gain * pt.dot(pt.dot(pt.dot(hidden, tied), tied), vector)) ** 2).mean()
    gradient = pytensor.function([X], pytensor.grad(cost, params), mode=PYTHON_MODE)
    squares = [pt.as_tensor(x) for pair in compute_squared_gradients(cost, params) for x in pair]
    batch = rng.standard_normal((6 + seed, 4))
    *results, tied_square, tied_count = pytensor.function([X], squares, mode=PYTHON_MODE)(batch)
    example_gradients = [gradient(example[None]) for example in batch]
    for i in range(5):
        expected = np.mean([g[i] ** 2 for g in example_gradients], axis=0)
        np.testing.assert_allclose(results[2 * i], expected)
        assert results[2 * i + 1] == len(batch)
    np.testing.assert_allclose(tied_square, gradient(batch)[-1] ** 2)
    assert tied_count == 1


def test_bbprop_rejects_unsupported_op_and_unused_parameter():
    x, y = pytensor.shared(np.ones(3), name="x"), pytensor.shared(np.ones(3), name="y")
    with pytest.raises(NotImplementedError, match="through Cum"):
        bbprop(pt.cumsum(x), 1, x)
    with pytest.raises(ValueError, match="doesn't depend on y"):
        bbprop(2 * x, 1, [x, y])
