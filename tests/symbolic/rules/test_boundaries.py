"""Every built-in method, at the limits of its hyperparameters and with empty parameters."""

import inspect

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import symbolic
from symbolic import Adam, HessianFree, Minimize, fast_mode, jax_mode, use_answer
from symbolic.methods import BUILT_IN
from symbolic.updates.hyperparameters import get_declared_ranges

RULES = [name for name, method in BUILT_IN.items() if not isinstance(method, type)]
RULES_WITH_RANGES = [name for name in RULES if get_declared_ranges(BUILT_IN[name])]
NON_NUMERIC_ARGUMENTS = {"curvature", "per_pattern", "bias_correction", "hidden", "layouts"}
EMPTY_SHAPES = [(0,), (0, 1), (1, 0), (0, 0), (3, 0), (2, 0, 3)]
PYTHON_MODE = pytensor.compile.Mode("py", None)


def build_updates(name, cost, params, **hyperparameters):
    if name == "vsgd":
        hyperparameters["curvature"] = [pt.ones_like(p) for p in params]
    return BUILT_IN[name](cost, params, **hyperparameters)


@pytest.mark.parametrize("method", BUILT_IN.values())
def test_method_is_exported_with_ranges(method):
    assert getattr(symbolic, method.__name__) is method
    parameters = inspect.signature(method).parameters.values()
    float_names = {parameter.name for parameter in parameters if type(parameter.default) is float}
    assert float_names <= set(get_declared_ranges(method))


@pytest.mark.parametrize("name", RULES)
def test_numeric_hyperparameters_declare_ranges(name):
    _, _, *names = inspect.signature(BUILT_IN[name]).parameters
    assert set(names) - NON_NUMERIC_ARGUMENTS == set(get_declared_ranges(BUILT_IN[name]))


@pytest.mark.parametrize(
    ("dtype", "mode"), [("float32", fast_mode), ("float64", fast_mode), ("float32", jax_mode)]
)
@pytest.mark.parametrize("name", RULES_WITH_RANGES)
def test_boundary_value_is_rejected_or_keeps_state_finite(name, dtype, mode):
    params = [pytensor.shared(np.ones(shape, dtype)) for shape in [(2, 2), (2,)]]
    scale = pt.scalar(dtype=dtype)
    cost = scale * sum(pt.sin(p[0]).sum() for p in params)  # each p[1] has a zero gradient
    signature = inspect.signature(BUILT_IN[name]).parameters
    defaults = {key: signature[key].default for key in get_declared_ranges(BUILT_IN[name])}
    defaults |= {key: 3 for key in ("total_steps", "n0") if key in defaults}
    variables = {key: pytensor.shared(float(value)) for key, value in defaults.items()}
    updates = build_updates(name, cost, params, **variables)
    step = pytensor.function([scale], updates=updates, mode=mode())
    initial_state = {v: v.get_value() for v in [*dict(updates), *variables.values()]}

    limits = np.finfo(dtype)
    non_finite = []
    for key, variable in variables.items():
        for value in 0, 5e-324, float(limits.tiny), float(limits.tiny / limits.eps), 1 - 2**-53, 1:
            for v, initial_value in initial_state.items():
                v.set_value(initial_value)
            try:
                build_updates(name, cost, params, **{key: value})
            except ValueError as error:
                assert str(error).startswith(f"{key} is ")
                continue
            variable.set_value(float(value))
            for gradient_scale in 0, 0, 0, 0, 1, 1, 0, 1:
                step(gradient_scale)
            with use_answer(updates):
                if not all(np.isfinite(v.get_value()).all() for v in initial_state):
                    non_finite.append((key, value))
    assert non_finite == []


@pytest.mark.parametrize("total_steps", [0, -1, 0.5, np.inf, np.nan, pytensor.shared(0)])
@pytest.mark.parametrize("name", ["adamw", "muon", "prodigy"])
def test_reject_total_steps_below_one(name, total_steps):
    w = pytensor.shared(np.ones(2))
    with pytest.raises(ValueError, match=r"total_steps is .* 1 or more"):
        BUILT_IN[name]((w**2).sum(), w, total_steps=total_steps)


def test_reject_hyperparameter_outside_dtype():
    w = pytensor.shared(np.ones(2, "float32"))
    for hyperparameters in {"epsilon": 1e-50}, {"lr": 1e39}:
        with pytest.raises(ValueError, match="out of range for float32"):
            Adam((w**2).sum(), w, **hyperparameters)
    with pytest.raises(ValueError, match=r"damping is 1e-50.*float32"):
        HessianFree((w**2).sum(), w, w, damping=1e-50)


@pytest.mark.parametrize("name", BUILT_IN)
def test_empty_parameters_have_no_effect(name):
    results = []
    for shapes in [], EMPTY_SHAPES:
        w = pytensor.shared(np.array([[1.0, 2], [3, -1]]))
        params = [*(pytensor.shared(np.zeros(shape)) for shape in shapes), w]
        cost = sum((p**2).sum() for p in params)
        if name == "minimize":
            step = Minimize(cost, params, mode=PYTHON_MODE).epoch
        elif name == "hf":
            step = HessianFree(cost, params, params, mode=PYTHON_MODE).epoch
        else:
            step = pytensor.function(
                [], updates=build_updates(name, cost, params), mode=fast_mode()
            )
        for _ in range(12):
            step()
        results.append(w.get_value())
    assert_allclose(*results, rtol=1e-12)
    assert results[0][0, 0] != 1


@pytest.mark.parametrize("name", RULES)
def test_reject_only_empty_parameters(name):
    w = pytensor.shared(np.zeros((0, 1)))
    with pytest.raises(ValueError, match="Every parameter has size 0"):
        build_updates(name, w.sum(), [w])
