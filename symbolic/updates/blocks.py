"""Block vectors, which let a rule written for one vector update several arrays without a copy.

`grad`, `Rop`, `shared` and `sum` keep the names of the Theano functions that they apply to each
block. If the only block is a vector, they build exactly the graph that Theano's functions would.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.autodiff import operators as autodiff
from symbolic.graph.variables import Updates
from symbolic.updates.decorator import Rule
from symbolic.updates.state import format_state_name

type Operand = Blocks | TensorVariable | float
type BlockUpdates = Sequence[tuple[Blocks | SharedVariable, Blocks | TensorVariable]]


class Blocks:
    """A vector that represents the flattened concatenation of `parts`."""

    def __init__(self, parts: Iterable[Any], params: list[SharedVariable]) -> None:
        self.parts = list(parts)  # symbolic variables, or NumPy arrays from `get_value`
        self.params = params  # the parameter that each part belongs to

    def _map_blocks(self, operation: Callable, other: Operand) -> Blocks:
        """Apply the binary `operation` to each part, and the matching part or scalar of `other`."""
        if isinstance(other, Blocks):
            operands = other.parts
        elif isinstance(other, TensorVariable):
            # A float64 scalar, such as CHF's `mem`, must not upcast float32 parameters.
            operands = [other.astype(part.dtype) for part in self.parts]
        else:
            operands = [other] * len(self.parts)
        return Blocks(map(operation, self.parts, operands, strict=True), self.params)

    def __add__(self, other: Operand) -> Blocks:
        return self._map_blocks(operator.add, other)

    def __sub__(self, other: Operand) -> Blocks:
        return self._map_blocks(operator.sub, other)

    def __mul__(self, other: Operand) -> Blocks:
        return self._map_blocks(operator.mul, other)

    def __truediv__(self, other: Operand) -> Blocks:
        return self._map_blocks(operator.truediv, other)

    def __pow__(self, other: Operand) -> Blocks:
        return self._map_blocks(operator.pow, other)

    def __rmul__(self, other: Operand) -> Blocks:
        return self._map_blocks(lambda part, factor: factor * part, other)

    def dot(self, other: Blocks) -> TensorVariable:
        products = self._map_blocks(lambda a, b: a.dot(b) if a.ndim == 1 else (a * b).sum(), other)
        return functools.reduce(operator.add, products.parts)

    def get_value(self) -> Blocks:
        """Return the values of the shared parts as NumPy arrays, even if they hold JAX arrays."""
        return Blocks((np.asarray(part.get_value()) for part in self.parts), self.params)


def grad(cost: TensorVariable, wrt: Blocks) -> Blocks:
    """Return the gradient of `cost` with respect to `wrt`."""
    return Blocks(pytensor.grad(cost, wrt.parts), wrt.params)


def Rop(f: Blocks, wrt: Blocks, eval_points: Blocks) -> Blocks:
    """Return the product of the Jacobian of `f` with respect to `wrt`, and `eval_points`."""
    return Blocks(autodiff.Rop(f.parts, wrt.parts, eval_points.parts), wrt.params)


def shared(value: Blocks, name: str) -> Blocks:
    """Return new state variables called `name`, initialized to `value`."""
    parts = [
        pytensor.shared(part, name=format_state_name(name, p))
        for part, p in zip(value.parts, value.params, strict=True)
    ]
    return Blocks(parts, value.params)


def sum(vector: Blocks) -> TensorVariable:
    """Return the sum of all elements of `vector`."""
    return functools.reduce(operator.add, map(pt.sum, vector.parts))


def flatten_updates(updates: BlockUpdates) -> Updates:
    """Return `updates` with each pair of `Blocks` expanded into one pair for each part."""
    pairs: Updates = []
    for variable, value in updates:
        if isinstance(variable, Blocks):
            pairs += zip(variable.parts, value.parts, strict=True)
        else:
            pairs.append((variable, value))
    return pairs


def as_one_vector(rule: Callable[..., BlockUpdates]) -> Rule:
    """Decorate a `rule` for one vector, so that it accepts and updates a list of variables."""

    @functools.wraps(rule)
    def apply_to_list(
        cost: TensorVariable, x: list[SharedVariable], *args: object, **kwargs: object
    ) -> Updates:
        return flatten_updates(rule(cost, Blocks(x, x), *args, **kwargs))

    return apply_to_list
