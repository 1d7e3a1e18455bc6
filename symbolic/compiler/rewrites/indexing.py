"""Resolve the index arithmetic of a graph whose shapes are fixed.

A sequence of slices, joins and gathers that only rotates a vector, such as `x[(i + 1) % k]`,
becomes a `Roll`, which the stencil compiler supports. One that restores the vector is removed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from symbolic.compiler.linking import perform_node
from symbolic.graph.evaluation import evaluate_variables
from symbolic.graph.op_classes import get_op_class
from symbolic.graph.rewriting import rebuild_graph
from symbolic.ops.roll import Roll

SHAPE_OPS = Shape, Shape_i
# The Ops that only copy elements, with the number of leading inputs that they copy from. None is
# all of them. The other inputs are indices or lengths.
_COPIED_INPUT_COUNTS: dict[type | None, int | None] = {
    DimShuffle: 1,
    JoinDims: 1,
    Reshape: 1,
    Roll: 1,
    SpecifyShape: 1,
    SplitDims: 1,
    basic.Alloc: 1,
    basic.Join: None,
    basic.MakeVector: None,
    basic.Split: 1,
    subtensor.AdvancedIncSubtensor: 2,
    subtensor.AdvancedSubtensor: 1,
    subtensor.IncSubtensor: 2,
    subtensor.Subtensor: 1,
}


class _Selection(NamedTuple):
    """An array that equals `vector[indices]`."""

    vector: Variable
    indices: np.ndarray


def count_copied_inputs(node: Apply) -> int:
    """Return how many leading inputs `node` copies elements from, or 0 if it computes on them."""
    if not getattr(node.op, "set_instead_of_inc", True):
        return 0
    return len(node.inputs[: _COPIED_INPUT_COUNTS.get(get_op_class(node.op), 0)])


def copy_elements(node: Apply, inputs: Sequence[Variable]) -> list[Variable]:
    """Apply a `node` that only copies elements to `inputs`, which may have another dtype."""
    op = basic.MakeVector(inputs[0].dtype) if type(node.op) is basic.MakeVector else node.op
    return op.make_node(*inputs).outputs


def resolve_indexing(output: Variable, input_values: Mapping[Variable, np.ndarray]) -> Variable:
    """Return `output` with its shapes and constants folded, and its rotations as `Roll`s.

    The result is valid for inputs with the shapes of `input_values`. No shape in the graph may
    depend on the values of an input.
    """
    values = evaluate_variables(
        [v for node in toposort([output]) for v in node.outputs], input_values
    )
    selections: dict[Variable, _Selection] = {}

    def rebuild_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
        if get_op_class(node.op) in SHAPE_OPS or _are_constant(inputs):
            return [v.type.make_constant(values[v]) for v in node.outputs]
        outputs = [
            _specify_shape(new, np.shape(values[old]))
            for old, new in zip(node.outputs, node.op.make_node(*inputs).outputs, strict=True)
        ]
        if new_selections := _compose_selections(node, inputs, selections):
            selections.update(zip(outputs, new_selections, strict=True))
        return [_convert_to_roll(v, selections) for v in outputs]

    return rebuild_graph([output], rebuild_node, {})[0]


def _are_constant(variables: Sequence[Variable]) -> bool:
    return all(isinstance(v, Constant) for v in variables)


def _specify_shape(variable: Variable, shape: tuple[int, ...]) -> Variable:
    """Return `variable` with the static `shape`, unless it already has a fully static one."""
    is_dynamic = None in getattr(variable.type, "shape", ())
    return pt.specify_shape(variable, shape) if is_dynamic else variable


def _compose_selections(
    node: Apply, inputs: list[Variable], selections: dict[Variable, _Selection]
) -> list[_Selection] | None:
    """Return the selection of each output of `node`, if it copies from one vector."""
    count = count_copied_inputs(node)
    if not count or not _are_constant(inputs[count:]):
        return None
    for v in inputs[:count]:
        if v not in selections and v.ndim == 1 and v.type.shape != (None,):
            selections[v] = _Selection(v, np.arange(v.type.shape[0]))
    sources = [selections.get(v) for v in inputs[:count]]
    if None in sources or len({source.vector for source in sources if source}) > 1:
        return None
    vectors, indices = zip(*sources, strict=True)
    index_inputs = [pt.constant(array) for array in indices] + inputs[count:]
    index_node = copy_elements(node, index_inputs)[0].owner
    results = perform_node(index_node, [v.data for v in index_node.inputs])
    return [_Selection(vectors[0], result) for result in results]


def _convert_to_roll(variable: Variable, selections: dict[Variable, _Selection]) -> Variable:
    """Return `variable` as a `Roll` of a vector, or as that vector, if it equals one."""
    if variable not in selections:
        return variable
    vector, indices = selections[variable]
    if vector.type != variable.type or not indices.size:
        return variable
    k, start = len(indices), int(indices[0])
    if not np.array_equal(indices, np.roll(np.arange(k), -start)):
        return variable
    # The shorter direction needs the smaller halo.
    rolled = Roll(-start if 2 * start <= k else k - start)(vector) if start else vector
    selections[rolled] = selections[variable]
    return rolled
