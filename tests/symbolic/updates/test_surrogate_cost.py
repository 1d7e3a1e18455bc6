"""Update rules that receive gradients instead of a cost."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile import Mode
from pytensor.gradient import disconnected_grad

from symbolic import (
    CHF,
    CHF2,
    SGD,
    Adam,
    Bop,
    EvaluatedAt,
    Muon,
    NoFuss,
    Rop,
    fast_mode,
    update_rule,
    use_answer,
    vSGD,
)
from symbolic.methods import BUILT_IN

pytestmark = pytest.mark.usefixtures("fast_graph_construction", "python_default_mode")

PYTHON_MODE = Mode(linker="py", optimizer=None)
RULES = [rule for rule in BUILT_IN.values() if not isinstance(rule, type)]
INITIAL_VALUE = np.array([1.0, -2.0])


def run_steps(step_count, updates, x, mode=PYTHON_MODE):
    """Apply `updates` `step_count` times, and return the value of `x`."""
    step = pytensor.function([], updates=updates, mode=mode)
    for _ in range(step_count):
        step()
    return x.get_value()


@pytest.mark.parametrize("rule", RULES)
def test_gradients_and_cost_give_same_updates(rule):
    def train_network(get_objective):
        rng = np.random.default_rng(0)
        w, b, v = params = [pytensor.shared(rng.normal(size=s)) for s in [(3, 4), (4,), (4, 2)]]
        cost = ((pt.tanh(rng.normal(size=(5, 3)) @ w + b) @ v - 1) ** 2).mean()
        hyperparameters = {"curvature": [p**2 for p in params], "n0": 2} if rule is vSGD else {}
        updates = rule(get_objective(cost, params), params, **hyperparameters)
        run_steps(4, updates, w)
        state = [variable.get_value() for variable, _ in updates]
        use_answer(updates)
        return [*state, *(p.get_value() for p in params)]

    for actual, expected in zip(
        train_network(pytensor.grad), train_network(lambda cost, _: cost), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-12)


def test_bop_accepts_gradients():
    w = pytensor.shared(np.array([1.0, 1.0, 0.0]))
    assert_array_equal(run_steps(1, Bop([pt.as_tensor([1, -1, -1])], w, gamma=0.5), w), [0, 1, 1])


def test_clipping_and_weight_decay():
    x = pytensor.shared(INITIAL_VALUE)
    (g,) = pytensor.grad((x**4).sum(), [x])
    actual = run_steps(1, SGD([pt.clip(g, -5, 5) + 0.5 * x], x, lr=0.1), x)
    assert_allclose(actual, INITIAL_VALUE - 0.1 * np.array([4 + 0.5, -5 - 1]))


@pytest.mark.parametrize("rule", [CHF, CHF2, NoFuss])
@pytest.mark.parametrize("clipping", ["by element", "by norm"])
def test_curvature_rule_converges_with_clipped_gradients(rule, clipping):
    x = pytensor.shared(INITIAL_VALUE)
    g = pytensor.grad((np.array([1, 0.6]) * x**2).sum(), x)
    if clipping == "by norm":
        g /= disconnected_grad(pt.maximum(1, pt.sqrt((g**2).sum())))
    else:
        g = pt.clip(g, -2.1, 2.1)
    updates = rule([g], x)
    run_steps(3000, updates, x, fast_mode())
    use_answer(updates)
    assert_allclose(x.get_value(), 0, atol=0.01)


@pytest.mark.parametrize(
    "curvature",
    [
        lambda cost, x, d: Rop(Rop(cost, x, d), x, d),
        lambda cost, x, d: Rop(pytensor.grad(cost, x), x, d) @ d,
        lambda cost, x, d: pytensor.grad(pytensor.grad(cost, x) @ d, x) @ d,
    ],
    ids=["two Rops", "Rop of grad", "two grads"],
)
def test_custom_rule_differentiates_gradients(curvature):
    @update_rule
    def RecordCurvature(cost, params):
        return [(result, curvature(cost, params[0], pt.as_tensor([3.0, 5.0])))]

    x = pytensor.shared(INITIAL_VALUE)
    result = pytensor.shared(0.0)
    assert_allclose(
        run_steps(1, RecordCurvature([x**3], x), result), 3 * INITIAL_VALUE**2 @ [9, 25]
    )
    with pytest.raises(ValueError, match="needs curvature"):
        RecordCurvature([pt.vector()], x)


def test_custom_rule_extends_cost_and_calls_rule():
    @update_rule
    def Penalised(cost, params):
        updates = SGD(2 * cost + (params[0] ** 2).sum(), params, lr=0.1)
        return EvaluatedAt(updates, {params[0]: -params[0]})

    x = pytensor.shared(INITIAL_VALUE)
    updates = Penalised([pt.ones(2)], x)
    assert_allclose(run_steps(1, updates, x), 0.8 * INITIAL_VALUE - 0.2)
    use_answer(updates)
    assert_allclose(x.get_value(), 0.2 - 0.8 * INITIAL_VALUE)


@pytest.mark.parametrize("mode", [fast_mode(), "FAST_COMPILE"], ids=["fast", "python"])
def test_gradient_input_of_other_dtype(mode):
    x = pytensor.shared(INITIAL_VALUE.astype("float32"))
    g = pt.dvector()
    pytensor.function([g], updates=Adam([g], x, lr=0.5), mode=mode)([3, -7])
    assert x.get_value().dtype == "float32"
    assert_allclose(x.get_value(), [0.5, -1.5], rtol=1e-5)


@pytest.mark.parametrize("rule", [CHF, CHF2, NoFuss])
def test_curvature_rule_rejects_constant_gradients(rule):
    x = pytensor.shared(INITIAL_VALUE)
    g = pt.vector()
    for gradient in g, g.reshape(x.shape), pytensor.shared(INITIAL_VALUE):
        with pytest.raises(ValueError, match="needs curvature, but the gradients don't depend"):
            rule([gradient], x)


def test_rule_that_needs_cost_rejects_gradients():
    @update_rule
    def Polyak(cost, params):
        g = pytensor.grad(cost, params[0])
        return [(params[0], params[0] - cost / (g @ g) * g)]

    x = pytensor.shared(INITIAL_VALUE)
    w = pytensor.shared(np.eye(2))
    for rule, p, message in [
        (Polyak, x, "needs the cost's value"),
        (partial(vSGD, curvature=x, per_pattern=True), x, "per_pattern needs.*pass the cost"),
        (Muon, w, "list them in `hidden`"),
    ]:
        with pytest.raises(ValueError, match=message):
            rule([2 * p], p)
