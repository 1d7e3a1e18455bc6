"""Finds the *static* variables of a graph, whose values depend only on shapes and constants."""

from collections.abc import Collection, Iterable

import numpy as np
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp, ScalarType, Second
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import DenseTensorType

from symbolic.graph.op_classes import get_op_class, is_pytensor_class
from symbolic.graph.variables import NATIVE_DTYPES

# The Ops that are evaluated during lowering if their inputs are static.
_FOLDABLE_OPS = (
    CAReduce,
    CheckAndRaise,
    DimShuffle,
    Elemwise,
    ScalarOp,
    SpecifyShape,
    basic.Join,
    basic.MakeVector,
    basic.ScalarFromTensor,
    basic.TensorFromScalar,
    subtensor.Subtensor,
)
_MAX_STATIC_CONSTANT_SIZE = 64  # elements


def has_native_type(v: Variable) -> bool:
    """Return whether `v` is a dense tensor or a scalar of a dtype that the kernels support."""
    return isinstance(v.type, DenseTensorType | ScalarType) and v.dtype in NATIVE_DTYPES


def is_static_variable(v: Variable, static_variables: Collection[Variable]) -> bool:
    """Return whether `v` is a small constant, the constant None, or in `static_variables`."""
    if not isinstance(v, Constant):
        return v in static_variables
    return v.data is None or (has_native_type(v) and np.size(v.data) <= _MAX_STATIC_CONSTANT_SIZE)


def find_static_variables(
    nodes: Iterable[Apply], static_inputs: Iterable[Variable] = ()
) -> set[Variable]:
    """Return the variables that depend only on shapes, small constants and `static_inputs`.

    Their values are known during lowering. `nodes` must be in topological order.
    """
    static_variables = set(static_inputs)
    for node in nodes:
        if get_op_class(node.op) in (Shape, Shape_i):
            is_static = has_native_type(node.inputs[0])
        else:
            is_static = _is_foldable(node.op) and all(
                is_static_variable(v, static_variables) for v in node.inputs
            )
        if is_static and all(map(has_native_type, node.outputs)):
            static_variables.update(node.outputs)
    return static_variables


def _is_foldable(op: Op) -> bool:
    """Return whether `op` is one of `_FOLDABLE_OPS` that PyTensor defines.

    A user's scalar Op is excluded, because it may have no Python implementation.
    """
    return isinstance(op, _FOLDABLE_OPS) and is_pytensor_class(type(getattr(op, "scalar_op", op)))


def get_value_inputs(node: Apply) -> list[Variable]:
    """Return the inputs whose values `node` reads. Of the others, it uses only the shapes."""
    if get_op_class(node.op) in (Shape, Shape_i):
        return []
    if get_op_class(node.op) is Second:
        return node.inputs[1:]
    shape_only_indices = getattr(node.op, "unread_inputs", ())
    return [v for i, v in enumerate(node.inputs) if i not in shape_only_indices]
