import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import Adam, Noise, anneal, binarize, fast_mode, gumbel_softmax, parity_cost

PYTHON_MODE = pytensor.compile.Mode("py", "fast_run")  # the default rewrites, without Numba


def compile_function(outputs, updates=()):
    return pytensor.function([], outputs, updates=updates, mode=fast_mode())


@pytest.mark.parametrize("mode", [PYTHON_MODE, fast_mode()], ids=["python", "fast"])
def test_binarize_value_and_gradient(mode):
    edges = [-np.inf, -1e-6, 0, 0.5, np.nextafter(np.float32(0.5), 1), 1, 1.000001, np.inf]
    values = np.append(edges, np.random.default_rng(0).random(200)).astype("float32")
    w = pytensor.shared(values)
    outputs = [binarize(w), 1 - binarize(w), pytensor.grad(3 * binarize(w).sum(), w)]
    one, zero, g = pytensor.function([], outputs, mode=mode)()
    assert one[:8].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert (one == (values > 0.5)).all() and (zero == (values <= 0.5)).all()
    assert g.tolist() == [0, 0, 3, 3, 3, 3, 0, 0] + [3] * 200


def test_straight_through_step_on_parity_chain():
    # The bits are 0 0 1 1 1. Adam's first step is lr against the gradient's sign.
    w = pytensor.shared(np.array([0.5, 0.5005, 1.0, 1.2]))
    x = pt.concatenate([pt.zeros(1), binarize(w)])
    cost = parity_cost(1 - x, x)
    value = compile_function(cost, Adam(cost, w))()
    assert value == pytest.approx(-2 * np.log(1e-7) - 3 * np.log1p(1e-7), rel=1e-12)
    np.testing.assert_allclose(w.get_value(), [0.501, 0.4995, 1.001, 1.2], atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", [PYTHON_MODE, fast_mode()], ids=["python", "fast"])
def test_gumbel_softmax_is_finite_at_zero_and_one(dtype, mode):
    logits = pytensor.shared(np.tile(np.log([1, 3]), (5, 1)).astype(dtype))
    u = pytensor.shared(np.array([[0, 0], [0, 1], [1, 0], [1, 1], np.exp([-1, -2])]))
    sample = gumbel_softmax(logits, 0.5, u)
    y, g = pytensor.function([], [sample, pytensor.grad(sample[:, 0].sum(), logits)], mode=mode)()
    assert y.dtype == dtype and np.isfinite(g).all()
    # The weight of each class is (p / −log u)^(1/T).
    np.testing.assert_allclose(y[:, 0], [0.1, 0, 1, 0.1, 1 / (1 + 1.5**2)], atol=1e-5)


def test_gumbel_softmax_class_frequencies():
    p = np.array([0.2, 0.5, 0.3])
    draw_sample = compile_function(gumbel_softmax(np.tile(np.log(p), (20_000, 1)), 2.5, Noise(1)))
    first, second = draw_sample(), draw_sample()
    np.testing.assert_allclose(np.bincount(first.argmax(axis=1)) / 20_000, p, atol=0.012)
    assert not np.array_equal(first, second)


def test_anneal_stops_at_floor():
    temperature = pytensor.shared(2.0)
    step = compile_function(temperature, anneal(temperature, rate=0.5, floor=0.3))
    assert [float(step()) for _ in range(5)] == [2, 1, 0.5, 0.3, 0.3]
