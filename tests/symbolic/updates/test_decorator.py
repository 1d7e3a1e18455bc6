"""The validation and precision that `update_rule` gives to every rule."""

import inspect

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import SGD, update_rule, vSGD
from symbolic.methods import BUILT_IN
from symbolic.rules.ranges import Decay

RULES = [rule for rule in BUILT_IN.values() if not isinstance(rule, type)]
RULES_WITH_LR = [rule for rule in RULES if "lr" in inspect.signature(rule).parameters]


def get_required_arguments(rule):
    """Return the arguments that `rule` requires besides a cost and a single parameter."""
    return {"curvature": pt.constant(np.float32(1))} if rule is vSGD else {}


@pytest.mark.parametrize("rule", RULES)
def test_float32_graph_has_no_float64_arrays(rule):
    w = pytensor.shared(np.ones((2, 2), "float32"))
    arguments = get_required_arguments(rule)
    if rule in RULES_WITH_LR:
        arguments["lr"] = pytensor.shared(0.1)
    values = [value for _, value in rule(pt.tanh(w).sum(), w, **arguments)]
    tensors = [v for v in pytensor.graph.ancestors(values) if isinstance(v, pt.TensorVariable)]
    arrays = [v for v in tensors if not all(v.type.broadcastable)]
    assert "float64" not in {v.dtype for v in arrays}


def test_shared_lr_needs_no_recompilation():
    x = pytensor.shared(1.0)
    lr = pytensor.shared(0.0)
    step = pytensor.function([], updates=SGD(x**2, x, lr=lr), mode="FAST_COMPILE")
    step()
    lr.set_value(0.25)
    step()
    assert x.get_value() == 0.5


@pytest.mark.parametrize("rule", RULES)
def test_reject_invalid_cost_or_params(rule):
    x = pytensor.shared(np.ones(2), name="x")
    unused = pytensor.shared(np.ones(2), name="unused")
    symbol = pt.vector("symbol")
    integers = pytensor.shared(np.ones(2, int))
    cost = (x**2).sum()
    for arguments, message in [
        ((x**2, x), r"scalar.*cost\.mean\(\)"),
        ((1.0, x), "symbolic expression"),
        ((symbol.sum(), symbol), r"symbol is not a shared variable.*pytensor\.shared"),
        ((cost, np.ones(2)), r"pytensor\.shared"),
        ((integers.sum(), integers), "astype"),
        ((cost, []), "no parameters"),
        ((cost, [x, x]), "listed twice"),
        ((cost, [x, unused]), "doesn't depend on unused"),
        (([x], [x, unused]), r"1 gradient\(s\) for 2 parameter"),
        (([np.ones(2)], x), "gradient of x must be a symbolic expression"),
        (([cost], x), r"x has the shape \(2,\), but its gradient has \(\)"),
        (([pt.ones(1)], x), r"x has the shape \(2,\), but its gradient has \(1,\)"),
        (([symbol], symbol), "symbol is not a shared variable"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rule(*arguments, **get_required_arguments(rule))


@pytest.mark.parametrize("rule", RULES_WITH_LR)
def test_reject_invalid_lr(rule):
    x = pytensor.shared(np.ones(2))
    for lr, message in [
        (-0.1, "lr is -0.1.*zero or more"),
        (pytensor.shared(-0.1), "lr is -0.1"),
        (float("nan"), "finite"),
        ("0.1", "must be a number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rule((x**2).sum(), x, lr)


def test_check_only_declared_ranges():
    @update_rule
    def CustomRule(cost, params, gamma=0.5, rho: Decay = 0.5):
        return [(p, gamma * rho * p) for p in params]

    x = pytensor.shared(2.0)
    assert CustomRule(x**2, x, gamma=1.0)[0][1].eval(mode="FAST_COMPILE") == 1
    with pytest.raises(ValueError, match=r"rho is 1.*below 1"):
        CustomRule(x**2, x, rho=1.0)
