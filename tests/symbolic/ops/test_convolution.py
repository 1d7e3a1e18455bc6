import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.signal import convolve2d

from symbolic import Rop, conv2d, fast_mode, jax_mode, max_pool_2d

parametrize_modes = pytest.mark.parametrize(
    "mode", [lambda: "FAST_COMPILE", fast_mode], ids=["python", "fast"]
)


@parametrize_modes
@pytest.mark.parametrize("border", ["valid", "full", "half"])
def test_convolution_matches_scipy(border, mode):
    rng = np.random.default_rng(0)
    X = pt.dtensor4()
    for shape, strides in ((4, 3, 3, 5), (1, 1)), ((1, 1, 1, 3), (2, 3)):
        images = rng.normal(size=(2, shape[1], 7, 9))
        filters = rng.normal(size=shape)
        scipy_mode = border.replace("half", "same")
        expected = [
            [sum(convolve2d(a, b, scipy_mode) for a, b in zip(x, f, strict=True)) for f in filters]
            for x in images
        ]
        expected = np.array(expected)[..., :: strides[0], :: strides[1]]
        shared_filters = pytensor.shared(filters)
        for W in shared_filters, shared_filters + 0:  # the size is known, and then symbolic
            actual = conv2d(X, W, border, strides).eval({X: images}, mode=mode())
            assert_allclose(actual, expected, atol=1e-12)


@parametrize_modes
@pytest.mark.parametrize(
    ("ignore_border", "pooled", "maximum_count"),
    [(False, [6, 3, 4, 4, 6, 5, 6, 2, 3], 25), (True, [6, 3, 4, 6], 16)],  # from Theano 0.7.0
)
def test_pooling_values_and_ties(ignore_border, pooled, maximum_count, mode):
    X = pt.dtensor4()
    image = np.arange(25.0).reshape(1, 1, 5, 5) % 7
    y = max_pool_2d(X, (2, 2), ignore_border)
    function = pytensor.function([X], [y, pytensor.grad(y.sum(), X).sum()], mode=mode())
    assert (function(image - 9)[0].ravel() + 9).tolist() == pooled
    assert function(image * 0)[1] == maximum_count


@pytest.mark.parametrize("mode", [fast_mode, jax_mode])
def test_derivatives_match_finite_differences(mode):
    rng = np.random.default_rng(1)
    X = pt.dtensor4()
    initial = [rng.normal(size=shape) / 3 for shape in [(5, 2, 3, 3), (3, 5, 2, 2)]]
    weights = list(map(pytensor.shared, initial))
    directions = [rng.normal(size=w.shape) for w in initial]
    hidden = max_pool_2d(pt.tanh(conv2d(X, weights[0], "full")), (2, 2))
    cost = pt.sin(max_pool_2d(conv2d(hidden, weights[1]), (3, 2), ignore_border=True)).sum()
    g = pytensor.grad(cost, weights)
    outputs = [cost, *g, *Rop(g, weights, [pt.constant(v) for v in directions])]
    function = pytensor.function([X], outputs, mode=mode())
    images = rng.normal(size=(3, 2, 7, 8))

    def evaluate_at(step):
        for w, value, v in zip(weights, initial, directions, strict=True):
            w.set_value(value + step * v)
        return list(map(np.asarray, function(images)))

    center = evaluate_at(0)
    differences = [
        (a - b) / 2e-7 for a, b in zip(evaluate_at(1e-7), evaluate_at(-1e-7), strict=True)
    ]
    directional_derivative = sum(map(np.vdot, center[1:3], directions, strict=True))
    assert_allclose(directional_derivative, differences[0], rtol=1e-6)
    for product, difference in zip(center[3:], differences[1:3], strict=True):
        assert_allclose(product, difference, rtol=1e-5, atol=1e-5)


def test_reject_invalid_arguments():
    X = pt.dtensor4()
    filters = np.ones((1, 2, 3, 3))
    for invalid_call, message in [
        (lambda: conv2d(X[0], filters), "4 axes"),
        (lambda: max_pool_2d(X, (2, 2), padding=(1, 1)), "requires ignore_border"),
        (lambda: conv2d(X, filters, "same"), "'valid', 'full' or 'half'"),
        (lambda: conv2d(X, filters, subsample=(0, 1)), "two integers"),
        (lambda: max_pool_2d(X, 2), "two integers"),
        (lambda: conv2d(X, filters).eval({X: np.ones((1, 3, 4, 4))}, mode=fast_mode()), "hape"),
    ]:
        with pytest.raises((TypeError, ValueError, AssertionError), match=message):
            invalid_call()
