"""A surrogate cost, which lets a caller pass gradients to a rule that is written for a cost.

`pytensor.grad` of the surrogate returns the given gradients, and higher derivatives differentiate
those. The surrogate has no value, and is removed before compilation.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op, Variable, ancestors
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorConstant, TensorVariable

from symbolic.compiler.rewrites.static_values import get_value_inputs
from symbolic.graph.op_classes import get_owner_class
from symbolic.graph.rewriting import rebuild_graph, replace_inputs
from symbolic.graph.variables import get_widest_dtype

_NO_VALUE_MESSAGE = "This rule needs the cost's value: pass the cost instead of its gradients."
_NO_CURVATURE_MESSAGE = (
    "This rule needs curvature, but the gradients don't depend on the parameters: "
    "pass the cost, or gradients that pytensor.grad built from it."
)


class _SurrogateCost(Op):
    """The surrogate cost. Its inputs are the parameters, then the gradients that it has in them."""

    __props__ = ()

    def make_node(self, *inputs: TensorVariable) -> Apply:
        return Apply(self, list(inputs), [pt.scalar(dtype=get_widest_dtype(inputs))])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        param_count = len(node.inputs) // 2
        return [[True]] * param_count + [[False]] * param_count

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        gradients = inputs[len(inputs) // 2 :]
        [cotangent] = cotangents
        if not is_initial_cotangent(cotangent):
            gradients = [cotangent.astype(g.dtype) * g for g in gradients]
        return gradients + [DisconnectedType()() for _ in gradients]

    def perform(self, *_: object) -> NoReturn:
        raise ValueError(_NO_VALUE_MESSAGE)


class _WithoutCurvature(Op):
    """Marks a gradient whose derivative is unknown, which `Rop` would otherwise treat as zero."""

    __props__ = ()

    def make_node(self, gradient: TensorVariable, parameter: SharedVariable) -> Apply:
        return Apply(self, [gradient, parameter], [gradient.type()])

    def pullback(self, *_: object) -> NoReturn:
        raise ValueError(_NO_CURVATURE_MESSAGE)

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list]) -> None:
        outputs[0][0] = inputs[0].copy()


def build_surrogate_cost(
    gradients: Sequence[object], params: list[SharedVariable]
) -> TensorVariable:
    """Return a scalar whose gradients in `params` are `gradients`, cast to each one's dtype."""
    if len(gradients) != len(params):
        raise ValueError(
            f"There are {len(gradients)} gradient(s) for {len(params)} parameter(s): "
            "pass one for each parameter, in the same order."
        )
    converted = list(map(_convert_gradient, gradients, params, strict=True))
    if _find_value_ancestors(converted).isdisjoint(params):
        converted = list(map(_WithoutCurvature(), converted, params, strict=True))
    return _SurrogateCost()(*params, *converted)


def _convert_gradient(gradient: object, p: SharedVariable) -> TensorVariable:
    """Check that `gradient` is a tensor of the shape of `p`, and convert it to the type of `p`."""
    if not isinstance(gradient, TensorVariable):
        raise TypeError(
            f"The gradient of {p} must be a symbolic expression, not a {type(gradient).__name__}: "
            "build it with pytensor.grad, or make it an input of the function."
        )
    shape = p.get_value(borrow=True).shape
    lengths = zip(gradient.type.shape, shape, strict=False)
    if gradient.ndim != p.ndim or any(static not in (None, actual) for static, actual in lengths):
        raise ValueError(
            f"{p} has the shape {shape}, but its gradient has {gradient.type.shape}: "
            "pass the gradients in the order of the parameters."
        )
    return p.type.filter_variable(gradient.astype(p.dtype))


def remove_surrogate_cost(values: Sequence[Variable], cost: TensorVariable) -> list[Variable]:
    """Return `values`, which a rule built from the surrogate `cost`, in a compilable form."""
    if cost in _find_value_ancestors(values):
        raise ValueError(_NO_VALUE_MESSAGE)
    gradients = cost.owner.inputs[cost.owner.nin // 2 :]
    memo = {g: g.owner.inputs[0] if _lacks_curvature(g) else g for g in gradients}
    memo[cost] = pt.constant(np.zeros((), cost.dtype))  # Only its shape is used.
    # Unlike `graph_replace`, this doesn't clone the nodes of the gradients.
    return rebuild_graph(values, replace_inputs, memo)


def is_surrogate_cost(cost: TensorVariable) -> bool:
    """Return whether `cost` is a surrogate cost, or is computed from one."""
    return any(get_owner_class(v) is _SurrogateCost for v in ancestors([cost]))


def require_curvature(cost: TensorVariable) -> None:
    """Raise ValueError if `cost` is a surrogate whose gradients depend on no parameter."""
    if any(map(_lacks_curvature, ancestors([cost]))):
        raise ValueError(_NO_CURVATURE_MESSAGE)


def find_original_costs(cost: TensorVariable) -> list[TensorVariable]:
    """Return `[cost]` or, for a surrogate, the costs that `pytensor.grad` took its gradients of."""
    if not is_surrogate_cost(cost):
        return [cost]
    candidates = [v.owner.inputs[0] for v in ancestors([cost]) if is_initial_cotangent(v)]
    return [candidate for candidate in candidates if not is_surrogate_cost(candidate)]


def is_initial_cotangent(variable: Variable) -> bool:
    """Return whether `variable` is the `ones_like(cost)` from which `pytensor.grad` starts."""
    if get_owner_class(variable) is not ps.Second or variable.ndim:
        return False
    fill_value = variable.owner.inputs[1]
    return isinstance(fill_value, TensorConstant) and fill_value.data == 1


def _lacks_curvature(gradient: Variable) -> bool:
    return get_owner_class(gradient) is _WithoutCurvature


def _find_value_ancestors(outputs: Sequence[Variable]) -> set[Variable]:
    """Return the variables on whose values, and not only shapes, `outputs` depend."""
    return set(walk(outputs, lambda v: get_value_inputs(v.owner) if v.owner else []))
