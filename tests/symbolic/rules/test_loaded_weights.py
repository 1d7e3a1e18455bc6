"""Every built-in method continues from weights that are assigned after it was built."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from symbolic import HessianFree, Minimize, NoFuss, ScheduleFree, fast_mode, jax_mode, use_answer
from symbolic.methods import BUILT_IN

RULES = [name for name, method in BUILT_IN.items() if not isinstance(method, type)]
AVERAGING_RULES = [NoFuss, ScheduleFree]
INITIAL = np.array([[0.1, 0.2, -0.1], [0.3, -0.2, 0.1]])
LOADED = np.array([[50.0, -40, 30], [20, 60, -10]])
CURVATURES = np.array([[1, 2, 0.5], [1.5, 0.7, 1]])
PYTHON_MODE = pytensor.compile.Mode("py", None)


def build_cost(initial):
    """Return the weights, the minimum as a shared variable, the residuals and the cost."""
    w = pytensor.shared(initial.copy(), name="w")
    minimum = pytensor.shared(LOADED + 1)
    residuals = w - minimum
    return w, minimum, residuals, (CURVATURES * residuals**2).sum() / 2


def build_rule(name, initial):
    w, minimum, _, cost = build_cost(initial)
    arguments = {"curvature": pt.constant(CURVATURES), "n0": 2} if name == "vsgd" else {}
    updates = BUILT_IN[name](cost, w, **arguments)
    return w, minimum, updates, pytensor.function([], updates=updates, mode=fast_mode())


def build_full_batch_method(method, initial):
    w, minimum, residuals, cost = build_cost(initial)
    arguments = {"outputs": residuals} if method is HessianFree else {}
    return w, minimum, method(cost, w, mode=PYTHON_MODE, **arguments)


def run_steps(step, count):
    return [step() for _ in range(count)]


@pytest.mark.parametrize("name", RULES)
def test_load_before_first_step(name):
    results = []
    for initial in INITIAL, LOADED:
        w, _, updates, step = build_rule(name, initial)
        w.set_value(LOADED)
        with use_answer(updates):
            assert_array_equal(w.get_value(), LOADED)
        run_steps(step, 30)
        use_answer(updates)
        results.append(w.get_value())
    assert_array_equal(*results)
    assert (results[0] != LOADED).all()


@pytest.mark.parametrize("name", RULES)
def test_load_during_training(name):
    w, minimum, updates, step = build_rule(name, INITIAL)
    minimum.set_value(INITIAL + 1)
    run_steps(step, 30)
    w.set_value(LOADED)
    minimum.set_value(LOADED)
    with use_answer(updates):
        assert_array_equal(w.get_value(), LOADED)
    step()
    assert_allclose(w.get_value(), LOADED, atol=0.5)  # momentum still moves them


@pytest.mark.parametrize("method", [Minimize, HessianFree])
@pytest.mark.parametrize("epochs_before", [0, 1, 3, 400])
def test_full_batch_method_restarts_after_load(method, epochs_before):
    w, minimum, optimizer = build_full_batch_method(method, INITIAL)
    minimum.set_value(INITIAL + 1)
    run_steps(optimizer.epoch, epochs_before)
    assert optimizer.stopped == (epochs_before == 400)
    w.set_value(LOADED)
    minimum.set_value(LOADED + 1)
    assert not optimizer.stopped
    assert optimizer.epoch() == pytest.approx(CURVATURES.sum() / 2)
    assert_array_equal(w.get_value(), LOADED)
    run_steps(optimizer.epoch, 100)
    assert_allclose(w.get_value(), LOADED + 1, atol=1e-3)


@pytest.mark.parametrize("mode", [fast_mode, jax_mode])
@pytest.mark.parametrize("rule", AVERAGING_RULES)
def test_projection_reaches_constrained_minimum(rule, mode):
    w = pytensor.shared(np.ones(3))
    updates = rule(((w - np.array([-2, 0.5, 2])) ** 2).sum(), w)
    step = pytensor.function([], updates=updates, mode=mode())
    for _ in range(3000):
        step()
        w.set_value(np.maximum(w.get_value(), 0))
    use_answer(updates)
    assert w.get_value()[0] == 0
    assert_allclose(w.get_value(), [0, 0.5, 2], atol=0.02)


@pytest.mark.parametrize("name", ["nofuss", "schedulefree"])
def test_use_answer_is_idempotent_and_preserves_training(name):
    w, _, updates, step = build_rule(name, INITIAL)
    expected_w, _, _, reference_step = build_rule(name, INITIAL)
    for _ in range(30):
        step()
        reference_step()
        with use_answer(updates):
            evaluation_value = w.get_value()
    assert_array_equal(w.get_value(), expected_w.get_value())
    assert (evaluation_value != w.get_value()).all()
    for _ in range(2):
        use_answer(updates)
        assert_array_equal(w.get_value(), evaluation_value)
