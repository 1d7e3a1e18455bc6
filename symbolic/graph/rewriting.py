"""Graph transformations that copy the nodes they change, and never modify the original graph.

`rebuild_graph` is the traversal. `RewritePass` and `NodeMerger` are built on it.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp, view_op
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarOp
from pytensor.tensor import TensorConstant, TensorType

from symbolic.graph.op_classes import get_op_class

type Replacement = Variable | list[Variable] | None
type RewriteGraph = Callable[[Sequence[Variable]], list[Variable]]

_MAX_MERGED_CONSTANT_SIZE = 1024  # elements


def rebuild_graph(
    outputs: Sequence[Variable],
    rebuild_node: Callable[[Apply, list[Variable]], Sequence[Variable]],
    memo: dict[Variable, Variable],
    rebuild_leaf: Callable[[Variable], Variable] = lambda leaf: leaf,
) -> list[Variable]:
    """Rebuild the graph of `outputs` from its leaves up, and return the new outputs.

    `rebuild_node(node, new_inputs)` returns the new outputs of a node, and may call this function
    again. `memo` maps old variables to new ones and is updated in place. The traversal stops at
    the variables in `memo`. `toposort` would copy them into a set at each call, whereas the time
    of this function doesn't grow with the size of `memo`.
    """
    stack = list(reversed(outputs))
    while stack:
        variable = stack[-1]
        node = variable.owner
        if variable in memo:
            stack.pop()
        elif node is None:
            memo[variable] = rebuild_leaf(variable)
        elif unvisited := [v for v in node.inputs if v not in memo]:
            stack += reversed(unvisited)
        else:
            new_outputs = rebuild_node(node, [memo[v] for v in node.inputs])
            memo.update(zip(node.outputs, new_outputs, strict=True))
    return [memo[v] for v in outputs]


def replace_inputs(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Return the outputs of `node` for `inputs`. The node is cloned only if they differ."""
    return (node if inputs == node.inputs else node.clone_with_new_inputs(inputs)).outputs


class Rewrite(NamedTuple):
    """A function from a node to its replacement or None, and the exact Op classes that it matches.

    If `is_recursive`, the function's second argument applies the current pass to a new graph.
    """

    apply: Callable[..., Replacement]
    op_classes: tuple[type, ...]
    is_recursive: bool


def define_rewrite(
    *op_classes: type, is_recursive: bool = False
) -> Callable[[Callable[..., Replacement]], Rewrite]:
    """Decorate a function as a `Rewrite` of the Ops whose `get_op_class` is in `op_classes`."""
    return functools.partial(Rewrite, op_classes=op_classes, is_recursive=is_recursive)


def apply_rewrites(outputs: Sequence[Variable], rewrites: Sequence[Rewrite]) -> list[Variable]:
    """Run one `RewritePass` of `rewrites`, and return the new outputs, on the same inputs."""
    return RewritePass(rewrites).rewrite_graph(outputs)


class RewritePass:
    """One pass over a graph, which merges equal nodes and applies the first matching rewrite.

    A node is rewritten after its inputs, and its replacement is rewritten in turn, so no rewrite
    may undo another. `applied` collects the rewrites that have replaced a node. Each constant or
    computed variable in `opaque` is wrapped in a separate `ViewOp`, which no rewrite matches.
    """

    def __init__(self, rewrites: Sequence[Rewrite], opaque: Collection[Variable] = ()) -> None:
        self.applied: set[Rewrite] = set()
        self._rewrites: dict[type | None, list[Rewrite]] = defaultdict(list)
        for rewrite in rewrites:
            for op_class in rewrite.op_classes:
                self._rewrites[op_class].append(rewrite)
        self._opaque = set(opaque)
        self._memo: dict[Variable, Variable] = {}
        self._constants: dict[Hashable, Constant] = {}
        self._nodes: dict[tuple[object, ...], list[Apply]] = defaultdict(list)

    def rewrite_graph(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Return the rewritten `outputs`, sharing nodes with the results of earlier calls."""
        return rebuild_graph(outputs, self._rebuild_node, self._memo, self._rebuild_leaf)

    def _rebuild_leaf(self, leaf: Variable) -> Variable:
        if not isinstance(leaf, Constant):
            return leaf
        if leaf in self._opaque:
            return self._wrap_in_view(leaf)
        data = leaf.data
        if isinstance(data, np.ndarray | np.generic) and data.size <= _MAX_MERGED_CONSTANT_SIZE:
            return self._constants.setdefault((leaf.type, data.shape, data.tobytes()), leaf)
        return leaf

    def _rebuild_node(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        outputs = zip(node.outputs, self._merge_or_rewrite(node, inputs), strict=True)
        return [self._wrap_in_view(new) if old in self._opaque else new for old, new in outputs]

    def _wrap_in_view(self, variable: Variable) -> Variable:
        view = view_op(variable)
        self._memo[view] = view
        return view

    def _merge_or_rewrite(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        """Return the outputs of an equal node that was already rewritten, or rewrite this one."""
        candidates = self._nodes[type(node.op), *inputs]
        for candidate in candidates:
            if candidate.op == node.op and _get_output_types(candidate) == _get_output_types(node):
                return [self._memo[v] for v in candidate.outputs]
        if inputs != node.inputs or not self._opaque.isdisjoint(node.outputs):
            node = _copy_node(node, inputs)
        outputs = self._rewrite_node(node)
        self._memo.update(zip(node.outputs, outputs, strict=True))
        if _is_mergeable(node):
            candidates.append(node)
        return outputs

    def _rewrite_node(self, node: Apply) -> list[Variable]:
        if isinstance(node.op, ScalarOp):  # The rewrites are for tensors.
            return node.outputs
        for rewrite in self._rewrites[get_op_class(node.op)]:
            arguments = (node, self.rewrite_graph) if rewrite.is_recursive else (node,)
            replacement = rewrite.apply(*arguments)
            if replacement is not None:
                self.applied.add(rewrite)
                outputs = replacement if isinstance(replacement, list) else [replacement]
                outputs = list(map(_restore_broadcastable, outputs, node.outputs, strict=True))
                return self.rewrite_graph(outputs)
        return node.outputs


def _is_mergeable(node: Apply) -> bool:
    """Return False for a `ViewOp`: any two `grad_scale` Ops compare equal in PyTensor."""
    return not isinstance(node.op, ViewOp)


def _get_output_types(node: Apply) -> list[Hashable]:
    return [v.type for v in node.outputs]


def _copy_node(node: Apply, inputs: list[Variable]) -> Apply:
    """Copy `node` onto `inputs`. The output types are inferred again only if a dtype changed."""
    for old, new in zip(node.inputs, inputs, strict=True):
        if isinstance(new.type, TensorType) and new.dtype != old.dtype:
            return node.op.make_node(*inputs)
    copy = Apply(node.op, inputs, [v.type() for v in node.outputs])
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.tag = old.tag  # It has the user's stack trace, for error messages.
    return copy


def _restore_broadcastable(new: Variable, old: Variable) -> Variable:
    """Return `new` with a type that is broadcastable on every axis on which `old` is."""
    if not isinstance(old.type, TensorType):
        return new
    axes = [axis for axis, is_broadcastable in enumerate(old.broadcastable) if is_broadcastable]
    if all(new.broadcastable[axis] for axis in axes):
        return new
    return pt.specify_broadcastable(new, *axes)


class NodeMerger:
    """Common subexpression elimination for a graph that is still being built.

    An `Rop` of an `Rop` derives every first-order tangent again, and this reuses those in its
    operand. Unlike a `RewritePass`, it never changes the nodes passed to `register_graph`.
    """

    def __init__(self, replacements: Mapping[Variable, Variable]) -> None:
        self._memo = dict(replacements)
        self._outputs: dict[Hashable, list[Variable]] = {}

    def register_graph(self, outputs: Sequence[Variable], excluded: Iterable[Variable]) -> None:
        """Make the graph of `outputs` available for reuse, except the nodes of `excluded`."""
        excluded_nodes = {variable.owner for variable in excluded}
        for node in toposort(outputs):
            self._memo.update(zip(node.outputs, node.outputs, strict=True))
            if node not in excluded_nodes:
                self._outputs.setdefault(_get_node_key(node, node.inputs), node.outputs)

    def merge_graph(self, output: Variable) -> Variable:
        """Return a variable equal to `output` that reuses every node registered or merged."""
        return rebuild_graph([output], self._merge_node, self._memo)[0]

    def _merge_node(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        key = _get_node_key(node, inputs)
        if key not in self._outputs:
            self._outputs[key] = replace_inputs(node, inputs)
        outputs = self._outputs[key]
        self._memo.update(zip(outputs, outputs, strict=True))
        return outputs


def _get_node_key(node: Apply, inputs: Sequence[Variable]) -> Hashable:
    """Return a key that two nodes share only if they have the same values and gradients."""
    return (node.op, *map(_get_input_key, inputs)) if _is_mergeable(node) else node


def _get_input_key(variable: Variable) -> Hashable:
    """Identify a one-element constant, as tangent rules create, by its type and value."""
    if isinstance(variable, TensorConstant) and variable.data.size == 1:
        return variable.type, variable.data.tobytes()
    return variable
