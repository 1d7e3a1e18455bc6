"""A whole graph as a generated Python function, which calls segments and fallback nodes."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

from pytensor.compile import SharedVariable
from pytensor.compile.aliasing import alias_root
from pytensor.compile.ops import deep_copy_op
from pytensor.graph import Apply, Constant, Op, Variable, graph_replace
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.math import Dot

from symbolic.compiler.lowering.planner import Subgraph
from symbolic.compiler.lowering.tracing import LoweredGraph
from symbolic.compiler.rewrites.branches import LazyIfElse
from symbolic.compiler.rewrites.pipeline import rewrite_control_flow, rewrite_scan_step
from symbolic.compiler.rewrites.scans import get_scan
from symbolic.compiler.rewrites.static_values import (
    find_static_variables,
    get_value_inputs,
    has_native_type,
)
from symbolic.compiler.runtime.fallback import GraphFunction, compile_node, compile_python_scan
from symbolic.compiler.runtime.partition import partition_graph
from symbolic.compiler.runtime.segment import Segment, Update


class Statement(NamedTuple):
    """`outputs = function(*inputs)`, where `function` is a `Segment` or runs `node`."""

    function: GraphFunction
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    node: Apply | None = None


class Block:
    """The `statements` of `graph`: `run(*inputs)` returns `outputs`, and applies `updates`."""

    def __init__(
        self,
        graph: LoweredGraph,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        updates: Sequence[Update],
    ) -> None:
        self.inputs = inputs
        self.statements = _compile_statements(graph, outputs, updates)
        self.run: GraphFunction = _generate_function(inputs, self.statements, outputs)


class Program(Block):
    """A compiled graph, in which no output shares memory with an input or with another output.

    The values of `static_inputs` select a plan, as shapes do. If all nodes have kernels, `segment`
    is the whole program, and has the same inputs and outputs.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        updates: Sequence[Update] = (),
        static_inputs: Collection[Variable] = (),
    ) -> None:
        results = _copy_aliased_results([*outputs, *(update.new for update in updates)])
        graph = LoweredGraph(inputs, results, static_inputs)
        if inputs and (variables := _find_expensive_constants(graph)):
            values = Program([], variables).run()
            constants = {v: v.type.make_constant(x) for v, x in zip(variables, values, strict=True)}
            results = _copy_aliased_results(graph_replace(results, constants, strict=False))
            graph = LoweredGraph(inputs, results, static_inputs)
        new_values = results[len(outputs) :]
        updates = [x._replace(new=new) for x, new in zip(updates, new_values, strict=True)]
        outputs = results[: len(outputs)]
        self.segment: Segment | None = None
        if graph.is_native and all(map(has_native_type, inputs)):
            pairs = [(update.old, update.new) for update in updates]
            subgraph = Subgraph(graph, graph.nodes, inputs, outputs, (), pairs)
            self.inputs = inputs
            self.run = self.segment = _compile_segment(subgraph, updates)
            self.statements = [Statement(self.segment, inputs, outputs)]
        else:
            super().__init__(graph, inputs, outputs, updates)


def find_scan_length_inputs(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> list[Variable]:
    """Return the integer scalar arguments among `inputs` that determine a scan's step count.

    Treating them as static inputs lets such a scan be lowered to a native loop.
    """
    integer_inputs = [
        v
        for v in inputs
        if has_native_type(v)
        and v.ndim == 0
        and "int" in v.dtype
        and not isinstance(v, SharedVariable)
    ]
    if not integer_inputs:
        return []
    nodes = list(toposort(outputs))
    static = find_static_variables(nodes, integer_inputs)
    step_counts = [node.inputs[0] for node in nodes if get_scan(node.op)]
    roots = [v for v in step_counts if v in static]
    ancestors = set(walk(roots, lambda v: get_value_inputs(v.owner) if v.owner else []))
    return [v for v in integer_inputs if v in ancestors]


def _find_expensive_constants(graph: LoweredGraph) -> list[Variable]:
    """Return the outputs of matmuls and fallback nodes that depend only on constants."""
    constant: set[Variable] = set()
    expensive: list[Variable] = []
    for node in graph.nodes:
        op = getattr(node.op, "core_op", node.op)
        is_pure = node in graph.lowerings or type(op).do_constant_folding is Op.do_constant_folding
        if is_pure and all(v in constant or isinstance(v, Constant) for v in node.inputs):
            constant.update(node.outputs)
            if node not in graph.lowerings or isinstance(op, Dot):
                expensive += filter(has_native_type, node.outputs)
    return expensive


def _copy_aliased_results(results: Sequence[Variable]) -> list[Variable]:
    """Wrap in a deep copy each of `results` that aliases an input or an earlier result."""
    roots = set()
    unaliased = []
    for result in results:
        root = alias_root(result)
        unaliased.append(deep_copy_op(result) if root.owner is None or root in roots else result)
        roots.add(root)
    return unaliased


def _compile_statements(
    graph: LoweredGraph, outputs: Sequence[Variable], updates: Sequence[Update]
) -> list[Statement]:
    """Partition `graph` into statements, the last of which applies `updates`."""
    kernel_updates = [update for update in updates if update.new.owner in graph.lowerings]
    precomputed = [update for update in updates if update.new.owner not in graph.lowerings]
    precomputed_values = [update.new for update in precomputed]
    update_pairs = [(update.old, update.new) for update in kernel_updates]
    *parts, last = partition_graph(graph, [*outputs, *precomputed_values], update_pairs)
    statements = list(map(_compile_statement, parts))
    assert isinstance(last, Subgraph)
    if last.nodes or updates:
        segment = _compile_segment(last, kernel_updates, precomputed)
        statements.append(Statement(segment, [*last.inputs, *precomputed_values], last.outputs))
    return statements


def _compile_segment(
    subgraph: Subgraph, updates: Sequence[Update] = (), precomputed: Sequence[Update] = ()
) -> Segment:
    """Return the segment that runs `subgraph`, and stores `updates` and `precomputed`."""

    @functools.cache
    def get_fallback() -> Block:
        graph = subgraph.graph.remove_speculation(subgraph.nodes)
        inputs = [*subgraph.inputs, *(update.new for update in precomputed)]
        outputs = [*subgraph.shape_only_outputs, *subgraph.outputs]
        return Block(graph, inputs, outputs, [*updates, *precomputed])

    return Segment(subgraph, updates, [update.cell for update in precomputed], get_fallback)


def _compile_statement(part: Subgraph | Apply) -> Statement:
    if isinstance(part, Subgraph):
        outputs = [*part.shape_only_outputs, *part.outputs]
        return Statement(_compile_segment(part), part.inputs, outputs)
    if scan := get_scan(part.op):
        function = compile_python_scan(part, scan.info, Program(*rewrite_scan_step(scan)).run)
    elif isinstance(part.op, LazyIfElse):
        function = Conditional(part.op)
    else:
        function = compile_node(part)
    return Statement(function, part.inputs, part.outputs, part)


class Conditional:
    """Runs a `LazyIfElse` that a plan can't. Each branch is compiled when it is first taken."""

    def __init__(self, op: LazyIfElse) -> None:
        self._op = op
        self.get_branch = functools.cache(self._compile_branch)

    def _compile_branch(self, condition: bool) -> Program:
        inputs = self._op.inputs
        outputs = self._op.then if condition else self._op.otherwise
        return Program(inputs, rewrite_control_flow(inputs, outputs))

    def __call__(self, condition: object, *inputs: object) -> Sequence:
        return self.get_branch(bool(condition)).run(*inputs)


def _generate_function(
    inputs: Sequence[Variable], statements: Sequence[Statement], outputs: Sequence[Variable]
) -> GraphFunction:
    """Compile `statements` to straight-line Python that deletes each value after its last use."""
    namespace: dict[str, object] = {}
    names: dict[Variable, str] = {}

    def format_variables(variables: Sequence[Variable]) -> str:
        for variable in variables:
            if variable not in names:
                names[variable] = f"v{len(names)}"
                if isinstance(variable, Constant):
                    namespace[names[variable]] = variable.data
        return "".join(f"{names[variable]}, " for variable in variables)

    last_uses = {
        v: i for i, statement in enumerate(statements) for v in statement.inputs if v.owner
    }
    lines = ["def run(*arguments):", f"    [{format_variables(inputs)}] = arguments"]
    for i, (function, arguments, results, _) in enumerate(statements):
        namespace[f"call{i}"] = function
        lines.append(f"    [{format_variables(results)}] = call{i}({format_variables(arguments)})")
        dead = [v for v in dict.fromkeys(arguments) if last_uses.get(v) == i and v not in outputs]
        if dead:
            lines.append(f"    del {format_variables(dead)}")
    lines.append(f"    return [{format_variables(outputs)}]")
    exec("\n".join(lines), namespace)
    return cast(GraphFunction, namespace["run"])
