"""The role of each axis of a weight array, inferred from its use in a matrix product.

A layout has one letter for each axis: "i" for inputs, which the product sums over, "o" for outputs,
and "s" for an axis that indexes a stack of matrices. `X @ W` gives "io", `X @ W.T` gives "oi", and
the filters of `conv2d` have "oiii".
"""

import math

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor, Split
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Prod
from pytensor.tensor.shape import Reshape, Shape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from symbolic.compiler.linking import perform_node
from symbolic.graph.variables import is_float

_REARRANGING_OPS = (DimShuffle, Join, Reshape, SpecifyShape, Split, Subtensor)
_SHAPE_OPS = (MakeVector, ScalarFromTensor, Elemwise, Prod)


class IndexTracer:
    """Evaluates the graph between the parameter `p` and a product, on the flat indices of `p`.

    Any other float has the index -1. `aliases` maps an inner input of a scan to its outer variable.
    """

    def __init__(self, p: SharedVariable, aliases: dict[Variable, Variable]) -> None:
        self._shape = p.get_value(borrow=True).shape
        self._aliases = aliases
        indices = np.arange(math.prod(self._shape)).reshape(self._shape)
        self._values: dict[Variable, np.ndarray | None] = {p: indices}

    def infer_layout(self, operand: Variable, contracted_axis: int) -> str | None:
        """Return the layout of `p`, from the `contracted_axis` (-1 or -2) of `operand`, or None."""
        indices = self._evaluate(operand)
        if indices is None or not (indices >= 0).any():
            return None
        indices = np.ma.masked_less(indices.astype(int), 0)
        free_axis = -1 if contracted_axis == -2 else -2
        letters = []
        free_axes = []
        for axis, length in enumerate(self._shape):
            coordinates = indices // math.prod(self._shape[axis + 1 :]) % length
            is_input = length == 1 or coordinates.ptp(contracted_axis).any()
            letters.append("i" if is_input else "s")
            if coordinates.ptp(free_axis).any():
                free_axes.append(axis)
        if any(letters[axis] == "i" for axis in free_axes):
            return None
        if free_axes:  # `einsum` merges a stack's axes into the outputs
            letters[free_axes[-1]] = "o"
        return "".join(letters) if len(letters) - letters.count("s") >= 2 else None

    def _evaluate(self, variable: Variable) -> np.ndarray | None:
        """Return the indices of a float `variable`, or the value of an integer. None is unknown."""
        if variable in self._values:
            return self._values[variable]
        if variable in self._aliases:
            return self._evaluate(self._aliases[variable])
        if isinstance(variable, Constant):
            return (
                np.broadcast_to(-1, np.shape(variable.data))
                if is_float(variable)
                else variable.data
            )
        if isinstance(variable, SharedVariable) and is_float(variable):
            return np.broadcast_to(-1, variable.get_value(borrow=True).shape)
        self._values[variable] = (
            self._evaluate_node(variable.owner)[variable.index] if variable.owner else None
        )
        return self._values[variable]

    def _evaluate_node(self, node: Apply) -> list[np.ndarray | None]:
        """Return the result of `_evaluate` for each output of `node`."""
        output = node.outputs[0]
        op_type = type(node.op)
        if op_type is Elemwise and is_float(output):  # such as a mask or a normalization
            float_inputs = [variable for variable in node.inputs if is_float(variable)]
            operands = [
                self._evaluate(variable)
                for variable in float_inputs
                if variable.broadcastable == output.broadcastable
            ]
            known_indices = [indices for indices in operands if indices is not None]
            return [np.maximum.reduce(known_indices) if known_indices else None] * node.nout
        is_shape_arithmetic = op_type in _SHAPE_OPS and not any(map(is_float, node.inputs))
        if op_type in (*_REARRANGING_OPS, Shape) or is_shape_arithmetic:
            inputs = [self._evaluate(variable) for variable in node.inputs]
            if all(value is not None for value in inputs):
                return perform_node(node, inputs)
        return [None] * node.nout
