"""Partitions a graph into subgraphs that have kernels, and the fallback nodes between them."""

from collections import defaultdict
from collections.abc import Sequence

from pytensor.graph import Apply, Constant, Variable

from symbolic.compiler.lowering.planner import Subgraph
from symbolic.compiler.lowering.tracing import LoweredGraph
from symbolic.compiler.rewrites.static_values import get_value_inputs

# The variables that later nodes use: True if they read the values, False if only the shape.
type _LiveVariables = dict[Variable, bool]
type _UpdatePairs = Sequence[tuple[Variable, Variable]]


def partition_graph(
    graph: LoweredGraph, outputs: Sequence[Variable], updates: _UpdatePairs
) -> list[Subgraph | Apply]:
    """Return the subgraphs and the fallback nodes, in execution order.

    Each node with a kernel joins the latest subgraph that precedes its consumers. The last item is
    a subgraph with all the `updates`, so no state changes until every fallback node has succeeded.
    """
    stages = _group_fallback_nodes(graph)
    assigned: set[Apply] = set()
    nodes_before_stages = [
        _collect_ancestors(graph, [v for node in stage for v in node.inputs], assigned)
        for stage in stages
    ]
    last_nodes = _collect_ancestors(graph, [*outputs, *(new for _, new in updates)], assigned)

    # Liveness analysis runs backwards.
    live = dict.fromkeys(outputs, True)
    parts: list[Subgraph | Apply] = [_build_subgraph(graph, last_nodes, updates, live)]
    for nodes, stage in zip(reversed(nodes_before_stages), reversed(stages), strict=True):
        _mark_inputs_live(stage, live)
        parts += reversed(stage)
        if nodes:
            parts.append(_build_subgraph(graph, nodes, (), live))
    return parts[::-1]


def _mark_inputs_live(nodes: Sequence[Apply], live: _LiveVariables) -> None:
    for node in nodes:
        for variable in node.inputs:
            live.setdefault(variable, False)
        live.update(dict.fromkeys(get_value_inputs(node), True))


def _build_subgraph(
    graph: LoweredGraph, nodes: Sequence[Apply], updates: _UpdatePairs, live: _LiveVariables
) -> Subgraph:
    """Return the subgraph of `nodes` that outputs their `live` results.

    `live` is updated to the variables that are live before the subgraph.
    """
    produced = dict.fromkeys(v for node in nodes for v in node.outputs)
    outputs = [v for v in produced if live.get(v) is True]
    shape_only_outputs = [v for v in produced if live.get(v) is False]
    _mark_inputs_live(nodes, live)
    live.update((new, True) for _, new in updates)
    for variable in produced:
        live.pop(variable, None)
    used = [v for node in nodes for v in node.inputs] + [v for pair in updates for v in pair]
    inputs = [v for v in dict.fromkeys(used) if v not in produced and not isinstance(v, Constant)]
    return Subgraph(graph, nodes, inputs, outputs, shape_only_outputs, updates)


def _group_fallback_nodes(graph: LoweredGraph) -> list[list[Apply]]:
    """Group the fallback nodes into the fewest stages, such that a stage needs no kernel within."""
    first_subgraph: dict[Apply, int] = {}  # the earliest subgraph that can use a node's outputs
    stages: dict[int, list[Apply]] = defaultdict(list)
    for node in graph.nodes:
        parents = [v.owner for v in node.inputs if v.owner in first_subgraph]
        if node in graph.lowerings:
            first_subgraph[node] = max((first_subgraph[parent] for parent in parents), default=0)
        else:
            # Stage i follows subgraph i. A node can share the stage of a fallback parent.
            stage = max(
                (first_subgraph[parent] - (parent not in graph.lowerings) for parent in parents),
                default=0,
            )
            stages[stage].append(node)
            first_subgraph[node] = stage + 1
    return [stages[stage] for stage in sorted(stages)]


def _collect_ancestors(
    graph: LoweredGraph, outputs: Sequence[Variable], assigned: set[Apply]
) -> list[Apply]:
    """Return the nodes with lowerings that `outputs` need and that are not yet `assigned`.

    Add them to `assigned`, except for those that a later subgraph should recompute.
    """
    ancestors = set()
    stack = [v.owner for v in outputs]
    while stack:
        node = stack.pop()
        if node in graph.lowerings and node not in assigned and node not in ancestors:
            ancestors.add(node)
            stack += [v.owner for v in node.inputs]
    assigned.update(node for node in ancestors if not graph.lowerings[node].is_recomputable)
    assigned.update(
        v.owner for v in outputs if v.owner in ancestors and v not in graph.static_variables
    )
    return [node for node in graph.nodes if node in ancestors]
