"""Rewrites that replace an Op by equivalent Ops that the back ends can lower."""

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.subtensor import AdvancedSubtensor, IncSubtensor, unflatten_index_variables

from symbolic.compiler.rewrites.static_values import find_static_variables, is_static_variable
from symbolic.graph.internals import bind_inner_graph
from symbolic.graph.op_classes import IDENTITY_OPS, SOFTMAX_OPS, get_op_class, get_owner_class
from symbolic.graph.rewriting import Replacement, define_rewrite


@define_rewrite(OpFromGraph, *SOFTMAX_OPS)
def inline_inner_graph(node: Apply) -> Replacement:
    """Replace an Op that wraps a graph, such as softmax or einsum, by that graph."""
    return bind_inner_graph(node.op, node.inputs)


@define_rewrite(OpFromGraph)
def inline_if_same_gradient(node: Apply) -> Replacement:
    """Inline an Op unless it overrides the gradient of its inner graph."""
    overrides_pullback = type(node.op).pullback is not OpFromGraph.pullback
    if overrides_pullback or node.op.pullback_overrides is not None:
        return None
    return inline_inner_graph.apply(node)


@define_rewrite(OpFromGraph)
def inline_all_but_softmax(node: Apply) -> Replacement:
    """Inline any Op but `SOFTMAX_OPS`, which the stabilisations have yet to match."""
    return inline_inner_graph.apply(node)


@define_rewrite(*IDENTITY_OPS)
def remove_identity(node: Apply) -> Replacement:
    """disconnected_grad(x) → x, and likewise for each Op that only alters a gradient."""
    return node.inputs[0]


@define_rewrite(Blockwise)
def remove_blockwise(node: Apply) -> Replacement:
    """Replace a `Blockwise` that has no batch axes by its core Op, unless that is `Dot`."""
    if node.op.batch_ndim(node) or get_op_class(node.op.core_op) is Dot:
        return None
    return node.op.core_op.make_node(*node.inputs).outputs


class RowsOfSlice(Op):
    """`RowsOfSlice(idx_list)(length, *bounds)` is `arange(length)[slice]`, for one slice."""

    def __init__(self, idx_list: tuple[slice]) -> None:
        self.idx_list = idx_list

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [pt.lvector()])

    def perform(self, node: Apply, inputs: list[int], outputs: list[list[object]]) -> None:
        length, *bounds = map(int, inputs)
        (rows,) = unflatten_index_variables(bounds, self.idx_list)
        outputs[0][0] = np.arange(*rows.indices(length), dtype="int64")


@define_rewrite(IncSubtensor)
def replace_row_slice(node: Apply) -> Replacement:
    """w[i:j].set(y) → w[arange(i, j)].set(y), which has a kernel.

    This is for a shared w and bounds that are not static. The Python fallback would copy w.
    """
    x, y, *bounds = node.inputs
    rows, *other_indices = node.op.idx_list or [None]
    if not isinstance(x, SharedVariable) or not isinstance(rows, slice) or other_indices:
        return None
    static_variables = find_static_variables(toposort(bounds))
    if all(is_static_variable(bound, static_variables) for bound in bounds):
        return None
    selection = x[RowsOfSlice(node.op.idx_list)(x.shape[0], *bounds)]
    return selection.set(y) if node.op.set_instead_of_inc else selection.inc(y)


@define_rewrite(Sum)
def replace_masked_sum(node: Apply) -> Replacement:
    """x[mask].sum() → x[~mask].set(0).sum(), whose shapes don't depend on data."""
    if node.outputs[0].ndim or get_owner_class(node.inputs[0]) is not AdvancedSubtensor:
        return None
    selection = node.inputs[0].owner
    x = selection.inputs[0]
    mask = selection.inputs[-1]
    if selection.op.idx_list != (0,) or mask.dtype != "bool":
        return None
    return x[~mask].set(0).sum(dtype=node.outputs[0].dtype)
