import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from symbolic import Noise, Rop, fast_mode
from symbolic.network import cross_entropy, dropout, init_weights, model

PYTHON_MODE = pytensor.compile.Mode("py", "fast_run")  # the default rewrites, without Numba


@pytest.fixture(scope="module", params=[PYTHON_MODE, fast_mode()], ids=["python", "fast"])
def cost_and_gradient(request):
    logits, Y = pt.fmatrices(2)
    cost = cross_entropy(logits, Y)
    outputs = [cost, pytensor.grad(cost, logits)]
    return pytensor.function([logits, Y], outputs, mode=request.param, allow_input_downcast=True)


def test_cross_entropy_with_large_logits(cost_and_gradient):
    cost, gradient = cost_and_gradient([[0, 200]], [[1, 0]])
    assert (cost, gradient.tolist()) == (200, [[-1, 1]])
    cost, gradient = cost_and_gradient([[0, 200]], [[0, 1]])
    assert (cost, gradient.tolist()) == (0, [[0, 0]])


@pytest.mark.parametrize("tiny", [1e-9, 1e-20])
def test_cross_entropy_does_not_underflow(cost_and_gradient, tiny):
    cost, gradient = cost_and_gradient([[0, -np.log(tiny)]], [[0, 1]])
    assert cost.dtype == "float32"
    assert_allclose([cost, *gradient[0]], [tiny, tiny, -tiny], rtol=1e-5)


def test_cross_entropy_matches_scipy(cost_and_gradient):
    rng = np.random.default_rng(0)
    for Y in np.eye(5)[rng.integers(5, size=7)], rng.dirichlet(np.ones(5), 7):
        logits = rng.integers(-3, 3, (7, 5)).astype(float)  # with ties
        cost, gradient = cost_and_gradient(logits, Y)
        assert_allclose(cost, -(Y * log_softmax(logits, axis=1)).sum() / 7, rtol=1e-5)
        assert_allclose(gradient, (np.exp(log_softmax(logits, axis=1)) - Y) / 7, atol=1e-6)


@pytest.mark.parametrize("with_dropout", [False, True])
def test_hessian_vector_product_matches_finite_differences(with_dropout):
    rng = np.random.default_rng(1)
    noise = Noise()
    weights = init_weights([6, 9, 8, 4], 0, "float64")
    point, v = ([rng.normal(size=w.get_value().shape) for w in weights] for _ in range(2))
    X = pt.constant(rng.normal(size=(5, 6)))
    Y = pt.constant(np.eye(4)[rng.integers(4, size=5)])
    g = pytensor.grad(cross_entropy(model(X, weights, noise if with_dropout else None), Y), weights)
    function = pytensor.function([], g + Rop(g, weights, v), mode=fast_mode())

    def evaluate_at(distance):
        noise.seed(0)
        for w, start, direction in zip(weights, point, v, strict=True):
            w.set_value(start + distance * direction)
        return function()

    for Hv, g_plus, g_minus in zip(
        evaluate_at(0)[3:], evaluate_at(1e-6)[:3], evaluate_at(-1e-6)[:3], strict=True
    ):
        assert np.abs(Hv).max() > 0.01
        assert_allclose(Hv, (g_plus - g_minus) / 2e-6, rtol=1e-5, atol=1e-7)


def test_rop_of_square_and_of_constant_gradient():
    x, v = pt.dvectors(2)
    products = [Rop(x**2, x, v), Rop(pytensor.grad(x.sum(), x), x, v)]
    square, linear = pytensor.function([x, v], products, PYTHON_MODE)([-3, 0], [2, 1])
    assert (square.tolist(), linear.tolist()) == ([-12, 0], [0, 0])


def test_dropout_preserves_mean_and_resamples():
    X = pt.fmatrix()
    function = pytensor.function([X], dropout(X, 0.2, Noise(3)), mode=fast_mode())
    first, second = (function(np.ones((300, 300), "float32")) for _ in range(2))
    assert set(np.unique(first)) == {0, 1.25}
    assert_allclose([first.mean(), (first * second).mean()], 1, atol=0.01)
