"""Every built-in update rule, on zero, tiny and huge gradients, from a cost and from gradients."""

import inspect
from enum import Enum
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from symbolic import Prodigy, fast_mode, use_answer
from symbolic.methods import BUILT_IN

RULES = [name for name, method in BUILT_IN.items() if not isinstance(method, type)]
RULES_WITH_LR = [name for name in RULES if "lr" in inspect.signature(BUILT_IN[name]).parameters]
STEP_COUNT = 2000
INITIAL_STEP_COUNT = 5
MATRIX_MINIMUM = np.array([[0.5, -1, 0.2], [1, 0.3, -0.6]])
SCALAR_MINIMUM = 0.7
CURVATURES = np.array([[1, 2, 0.5], [1.5, 0.7, 1]])

# Factors on the cost. The square of a vanishing gradient is 0 in that precision.
SCALES = {
    "float32": {"zero": 0, "vanishing": 1e-25, "tiny": 1e-15, "unit": 1, "huge": 1e15},
    "float64": {"zero": 0, "vanishing": 1e-200, "tiny": 1e-100, "unit": 1, "huge": 1e100},
}


class Case(NamedTuple):
    initial_scale: str  # applies for INITIAL_STEP_COUNT steps
    later_scale: str


class Outcome(Enum):
    CONVERGES = "the state is finite, and the cost decreases by a factor of more than 1000"
    STALLS = "the state is finite, and the cost decreases by less"
    DIVERGES = "the state is not finite"


TINY = Case("tiny", "tiny")
HUGE = Case("huge", "huge")
CASES = [
    Case("unit", "unit"),
    Case("zero", "unit"),
    Case("vanishing", "unit"),
    Case("tiny", "unit"),
    TINY,
    HUGE,
]

# The other rules use their defaults.
HYPERPARAMETERS = {
    "rmsprop": {"lr": 0.003},
    "adam": {"lr": 0.01},
    "adamw": {"lr": 0.01, "total_steps": STEP_COUNT},
    "muon": {"adam_lr": 0.01, "total_steps": STEP_COUNT},
    "schedulefree": {"lr": 0.03},
    "smorms3": {"lr": 0.01},
}

# All other cases converge. These failures follow from the published equations of each rule.
STALLS_BELOW_EPSILON = {TINY: Outcome.STALLS}
NOT_SCALE_INVARIANT = {TINY: Outcome.STALLS, HUGE: Outcome.DIVERGES}
NON_CONVERGENT_CASES = {
    "rmsprop": STALLS_BELOW_EPSILON,
    "chf": STALLS_BELOW_EPSILON,
    ("chf", "float32"): {HUGE: Outcome.STALLS},  # mG·mHg, the cube of the scale, overflows
    "chf2": NOT_SCALE_INVARIANT,
    "23mem": STALLS_BELOW_EPSILON,
    "adam": STALLS_BELOW_EPSILON,
    "adamw": STALLS_BELOW_EPSILON,
    "smorms3": STALLS_BELOW_EPSILON,
    "sgd": NOT_SCALE_INVARIANT,
    "vsgd": STALLS_BELOW_EPSILON,
    "muon": STALLS_BELOW_EPSILON,  # in the scalar, which is AdamW's
    "schedulefree": STALLS_BELOW_EPSILON,
    "prodigy": STALLS_BELOW_EPSILON,
}


@pytest.mark.parametrize("form", ["cost", "gradients"])
@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("name", RULES)
def test_zero_tiny_and_huge_gradients(name, dtype, form):
    initial_values = np.full((2, 3), 1.5), 2.0, np.ones(4)
    params = [pytensor.shared(np.array(value, dtype)) for value in initial_values]
    matrix, scalar, inactive = params
    error = (CURVATURES.astype(dtype) * (matrix - MATRIX_MINIMUM.astype(dtype)) ** 2).sum()
    error += (scalar - np.array(SCALAR_MINIMUM, dtype)) ** 2 + pt.maximum(-inactive, 0).sum()
    scale = pt.scalar(dtype=dtype)
    cost = scale * error / 2

    hyperparameters = dict(HYPERPARAMETERS.get(name, {}))
    if name == "vsgd":
        hyperparameters["curvature"] = [scale * CURVATURES, scale, pt.zeros(4)]
    cost_or_gradients = pytensor.grad(cost, params) if form == "gradients" else cost
    updates = BUILT_IN[name](cost_or_gradients, params, **hyperparameters)
    assert all(variable.name for variable, _ in updates if variable not in params)
    assert {variable.dtype for variable, _ in updates if variable.ndim} == {dtype}
    step = pytensor.function([scale], updates=updates, mode=fast_mode())
    compute_error = pytensor.function([], error, mode="FAST_COMPILE")
    initial_state = {variable: variable.get_value() for variable, _ in updates}
    initial_error = compute_error()

    outcomes = {}
    for case in CASES:
        for variable, value in initial_state.items():
            variable.set_value(value)
        initial_scale, later_scale = (np.array(SCALES[dtype][key], dtype) for key in case)
        for t in range(STEP_COUNT):
            step(initial_scale if t < INITIAL_STEP_COUNT else later_scale)
        use_answer(updates)
        if not all(np.isfinite(variable.get_value()).all() for variable in initial_state):
            outcomes[case] = Outcome.DIVERGES
        elif compute_error() < initial_error / 1000:
            outcomes[case] = Outcome.CONVERGES
        else:
            outcomes[case] = Outcome.STALLS
        if outcomes[case] is not Outcome.DIVERGES:
            assert_allclose(inactive.get_value(), 1, rtol=1e-6)  # its gradient is always zero
    exceptions = NON_CONVERGENT_CASES.get(name, {}) | NON_CONVERGENT_CASES.get((name, dtype), {})
    assert outcomes == dict.fromkeys(CASES, Outcome.CONVERGES) | exceptions


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("name", RULES_WITH_LR)
def test_descend_with_shared_lr_under_pytensor_rewrites(name, dtype):
    rng = np.random.default_rng(0)
    params = [pytensor.shared(rng.uniform(1, 2, shape).astype(dtype)) for shape in [(2, 3), (), 4]]
    matrix, scalar, inactive = params
    inactive_value = inactive.get_value()
    scale = pt.scalar(dtype=dtype)
    cost = scale * ((matrix**2).sum() + scalar**2 + pt.maximum(-inactive, 0).sum())
    rule = BUILT_IN[name]
    lr = 1.0 if rule is Prodigy else 0.01  # Prodigy's lr multiplies an estimated rate
    updates = rule(cost, params, lr=pytensor.shared(lr))
    assert {variable.dtype for variable, _ in updates if variable.ndim} == {dtype}

    # The float32 graph, which has the casts, gets the rewrites of PyTensor's default mode.
    mode = pytensor.compile.Mode("py", "fast_run" if dtype == "float32" else None)
    step = pytensor.function([scale], cost, updates=updates, mode=mode.excluding("fusion"))
    for _ in range(3):  # the whole gradient is zero
        step(0)
    costs = [step(1) for _ in range(50)]
    assert costs[-1] < costs[0]
    assert all(np.isfinite(variable.get_value()).all() for variable, _ in updates)
    assert_array_equal(inactive.get_value(), inactive_value)


@pytest.mark.parametrize("name", ["chf", "rmsprop"])
def test_default_mode_matches_fast_mode(name):
    """A call of `pytensor.function` without `mode` compiles with Numba, which is slow."""
    results = []
    for mode in None, fast_mode():
        w = pytensor.shared(np.float32([1.5, -0.5, 2]))
        updates = BUILT_IN[name](pt.cosh(w).sum(), w, lr=pytensor.shared(0.1))
        step = pytensor.function([], updates=updates, mode=mode)
        for _ in range(5):
            step()
        results.append([variable.get_value() for variable, _ in updates])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-5, strict=True)
