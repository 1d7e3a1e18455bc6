"""The `update_rule` decorator: argument validation, and updates in the parameters' precision."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates, as_list, get_widest_dtype
from symbolic.updates.bits import check_bits, requires_bits
from symbolic.updates.hyperparameters import (
    check_hyperparameters,
    get_declared_ranges,
    get_rule_signature,
)
from symbolic.updates.precision import prevent_upcasts
from symbolic.updates.surrogate_cost import build_surrogate_cost, remove_surrogate_cost
from symbolic.updates.update_list import EvaluatedAt, get_evaluation_parameters, normalize_updates

Rule = Callable[..., Updates]


def update_rule(rule: Rule) -> Rule:
    """Decorate a function `rule(cost, params, ...)` that returns updates.

    - `cost`, `params` and each hyperparameter annotated with a range are validated first.
    - `rule` always receives `params` as a list. With `params: Bits`, each element must be 0 or 1.
    - The annotated hyperparameters stay in float64 until they are combined with an array. Constants
      in `rule` take the precision of `params`, regardless of floatX.
    - The caller may pass a list of gradients as `cost`. `rule` then receives a surrogate cost that
      has those gradients.
    """
    signature = get_rule_signature(rule)
    ranges = get_declared_ranges(rule)

    @functools.wraps(rule)
    def validate_and_call(*args: object, **kwargs: object) -> Updates:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        cost_name, params_name, *hyperparameter_names = bound.arguments
        cost, params = bound.arguments[cost_name], bound.arguments[params_name]
        if has_gradients := isinstance(cost, list | tuple):
            cost = build_surrogate_cost(cost, _validate_shared_floats(params))
        params = validate_params(cost, params)
        if requires_bits(rule):
            check_bits(params, f"initialize it with bits, or use a rule other than {rule.__name__}")
        bound.arguments |= {cost_name: cost, params_name: params}
        dtype = get_widest_dtype(params)
        check_hyperparameters(rule, **bound.arguments)
        for name in ranges.keys() & hyperparameter_names:
            if (value := bound.arguments[name]) is None:
                continue
            ranges[name].check_precision(name, value, params)
            if isinstance(value, Variable):
                bound.arguments[name] = pt.cast(value, "float64")
            else:
                bound.arguments[name] = np.float64(value) if dtype == "float32" else float(value)
        with pytensor.config.change_flags(floatX=dtype):
            updates = preserve_precision(rule(*bound.args, **bound.kwargs), cost)
        return _remove_surrogate(updates, cost) if has_gradients else updates

    return validate_and_call


def _remove_surrogate(updates: Updates, surrogate_cost: TensorVariable) -> Updates:
    """Return `updates` and any evaluation parameters, with `surrogate_cost` removed from them."""
    variables, values = zip(*updates, *get_evaluation_parameters(updates).items(), strict=True)
    pairs = list(zip(variables, remove_surrogate_cost(values, surrogate_cost), strict=True))
    new_updates, weights = pairs[: len(updates)], pairs[len(updates) :]
    return EvaluatedAt(new_updates, weights) if weights else new_updates


def preserve_precision(updates: object, cost: TensorVariable) -> Updates:
    """Return a rule's `updates`, with float64 scalars cast where they would upcast float32 arrays.

    The graph of `cost` is left unchanged.
    """
    variables, values = zip(*normalize_updates(updates), strict=True)
    new_values = prevent_upcasts(list(values), blockers=list(ancestors([cost])))
    new_updates = normalize_updates(list(zip(variables, new_values, strict=True)))
    if isinstance(updates, EvaluatedAt):
        return EvaluatedAt(new_updates, updates.weights)
    return new_updates


def validate_params(cost: object, params: object) -> list[SharedVariable]:
    """Check that `cost` is a symbolic scalar that depends on `params`. Return them as a list."""
    if not isinstance(cost, TensorVariable):
        raise TypeError(
            f"The cost must be a symbolic expression, not a {type(cost).__name__}: "
            "build it from shared variables with pytensor.tensor."
        )
    if cost.ndim != 0:
        raise TypeError(
            f"The cost must be a scalar, but it has {cost.ndim} dimension(s): "
            "reduce it with cost.mean() or cost.sum()."
        )
    variables = _validate_shared_floats(params)
    cost_ancestors = set(ancestors([cost]))
    for p in variables:
        if p not in cost_ancestors:
            raise ValueError(f"The cost doesn't depend on {p}: remove it from the parameters.")
    if not any(p.get_value(borrow=True).size for p in variables):
        raise ValueError("Every parameter has size 0: pass one with at least one element.")
    return variables


def _validate_shared_floats(params: object) -> list[SharedVariable]:
    """Check that `params` are distinct shared variables of a float dtype. Return them as a list."""
    if isinstance(params, Mapping):
        raise TypeError("The parameters are in a dict: pass list(params.values()).")
    variables = as_list(params)
    if not variables:
        raise ValueError("There are no parameters: pass a shared variable or a list of them.")
    for p in variables:
        if not isinstance(p, SharedVariable):
            description = p if isinstance(p, Variable) else f"A {type(p).__name__}"
            raise TypeError(
                f"{description} is not a shared variable, so it can't be updated: "
                "create it with pytensor.shared(value), and build the cost from the result."
            )
        if p.dtype not in ("float32", "float64"):
            raise TypeError(
                f"{p} has dtype {p.dtype}, which has no gradient: "
                "create it from value.astype('float32') or value.astype('float64')."
            )
        if variables.count(p) > 1:
            raise ValueError(f"{p} is listed twice: list each parameter once.")
    return variables
