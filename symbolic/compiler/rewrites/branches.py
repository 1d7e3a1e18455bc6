"""Lazy `ifelse`: an Op with each branch as an inner graph, and the rewrite that builds it."""

from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable, ancestors, clone_replace
from pytensor.graph.traversal import toposort

from symbolic.compiler.rewrites.static_values import find_static_variables, get_value_inputs
from symbolic.graph.internals import IfElse
from symbolic.graph.op_classes import get_op_class

type Use = tuple[Apply, int]  # a node and the index of one of its inputs, as in `fgraph.clients`


class LazyIfElse(Op):
    """`LazyIfElse(inputs, then, otherwise)(condition, *values)` evaluates one of two graphs."""

    def __init__(self, inputs: list[Variable], then: list[Variable], otherwise: list[Variable]):
        self.inputs = inputs
        self.then = then
        self.otherwise = otherwise
        value_inputs = {v for node in toposort([*then, *otherwise]) for v in get_value_inputs(node)}
        value_inputs.update(then, otherwise)
        # The indices of the node's inputs of which only the shape is used.
        self.unread_inputs = {i for i, v in enumerate(inputs, 1) if v not in value_inputs}

    def perform(self, node: Apply, inputs: list[object], outputs: list[list[object]]) -> None:
        raise NotImplementedError("LazyIfElse has no Python implementation: use fast_mode().")


def make_branches_lazy(fgraph: FunctionGraph) -> None:
    """Replace each `IfElse` in `fgraph` by a `LazyIfElse`, from the outermost inwards.

    A node moves into a branch if nothing outside that branch uses it.
    """
    while True:
        nodes = fgraph.toposort()
        conditionals = [node for node in nodes if get_op_class(node.op) is IfElse]
        if not conditionals:
            return
        group = _group_by_condition(conditionals)
        then_uses = [(node, 1 + i) for node in group for i in range(node.nout)]
        else_uses = [(node, index + node.nout) for node, index in then_uses]
        captured = [
            *_find_captured_variables(fgraph, nodes, then_uses),
            *_find_captured_variables(fgraph, nodes, else_uses),
        ]
        inner_inputs = {v: v.type() for v in captured if not isinstance(v, Constant)}
        op = LazyIfElse(
            list(inner_inputs.values()),
            clone_replace(_get_used_variables(then_uses), inner_inputs),
            clone_replace(_get_used_variables(else_uses), inner_inputs),
        )
        old_outputs = [v for node in group for v in node.outputs]
        new_node = Apply(op, [group[0].inputs[0], *inner_inputs], [v.type() for v in old_outputs])
        replacements = list(zip(old_outputs, new_node.outputs, strict=True))
        fgraph.replace_all(replacements, reason="make_branches_lazy")


def _group_by_condition(conditionals: list[Apply]) -> list[Apply]:
    """Return the last of `conditionals` and mutually independent others with its condition."""
    last = conditionals[-1]
    group = [last]
    upstream = set(ancestors(last.inputs))
    for node in reversed(conditionals[:-1]):
        if node.inputs[0] is last.inputs[0] and upstream.isdisjoint(node.outputs):
            group.append(node)
            upstream.update(ancestors(node.inputs, blockers=upstream))
    return group


def _get_used_variables(uses: list[Use]) -> list[Variable]:
    return [node.inputs[index] for node, index in uses]


def _find_captured_variables(
    fgraph: FunctionGraph, nodes: list[Apply], branch_uses: list[Use]
) -> list[Variable]:
    """Return the outer variables that a branch needs, given the uses of its outputs.

    The branch contains every node that only it uses. It also has a copy of any static computation
    that it needs, so that those values are known when it is lowered.
    """
    use_set = set(branch_uses)
    branch_nodes: set[Apply] = set()
    static_variables = find_static_variables(nodes)
    needed = dict.fromkeys(_get_used_variables(branch_uses))  # an ordered set
    for node in reversed(nodes):
        uses = [use for v in node.outputs for use in fgraph.clients[v]]
        if all(use in use_set or use[0] in branch_nodes for use in uses):
            branch_nodes.add(node)
        is_copied = node.outputs[0] in static_variables and any(v in needed for v in node.outputs)
        if node in branch_nodes or is_copied:
            needed.update(dict.fromkeys(node.inputs))
    return [v for v in needed if v.owner not in branch_nodes and v not in static_variables]
