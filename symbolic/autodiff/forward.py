"""Forward-mode differentiation: propagates tangents from the inputs of a graph to its outputs."""

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import TopologicalSorter

import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import view_op
from pytensor.gradient import DisconnectedType, NullTypeGradError, ZeroGrad, pullback
from pytensor.graph import Apply, Variable
from pytensor.graph.null_type import NullType
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan

from symbolic.autodiff.scan_channels import (
    OUTPUT_ORDER,
    Channel,
    ChannelKind,
    build_scan,
    select_channels,
    split_scan,
)
from symbolic.autodiff.tangent_rules import (
    NoTangentRuleError,
    Tangent,
    add_tangents,
    get_tangent_rule,
    materialize_zeros,
)
from symbolic.compiler.rewrites.pipeline import stabilize_for_derivative
from symbolic.graph.internals import IfElse
from symbolic.graph.op_classes import get_op_class
from symbolic.graph.rewriting import NodeMerger

# The first input of each is only a condition or a shape, or has its gradient set to zero.
_OPS_WITH_CONSTANT_FIRST_INPUT = ps.Switch, ps.Second, IfElse, ZeroGrad


def push_forward(
    outputs: Sequence[Variable], directions: Iterable[tuple[Variable, Variable]]
) -> list[Tangent]:
    """Return the tangents of `outputs`, given `directions` as (variable, tangent) pairs.

    The stabilised graph is differentiated, so a tangent is as stable as its value. The result
    refers to the caller's variables wherever they have a counterpart in that graph.
    """
    directions = list(directions)
    wrt = [x for x, _ in directions]
    stabilized = stabilize_for_derivative([*outputs, *wrt], wrt)
    originals: dict[Variable, Variable] = {}
    for old, new in stabilized.items():
        if new not in stabilized and new.type == old.type:
            originals.setdefault(new, old)
    merger = NodeMerger(originals | {stabilized[x]: x for x in wrt})
    merger.register_graph([*outputs, *(direction for _, direction in directions)], excluded=wrt)
    forward_pass = _ForwardPass(merger, [(stabilized[x], direction) for x, direction in directions])
    return forward_pass.compute_tangents([stabilized[v] for v in outputs])


class _ForwardPass:
    """Builds and memoises the tangents of a graph, for one set of directions."""

    def __init__(self, merger: NodeMerger, directions: Sequence[tuple[Variable, Variable]]) -> None:
        self._merger = merger
        self._directions: dict[Variable, Tangent] = {}
        for x, direction in directions:
            total = add_tangents([self._directions.get(x), _match_type(direction, x)])
            self._directions[x] = merger.merge_graph(total)
        self._tangents: dict[Variable, Tangent] = {
            x: direction
            for x, direction in self._directions.items()
            if x.owner is None or not _is_continuous(x)
        }

    def compute_tangents(self, variables: Sequence[Variable]) -> list[Tangent]:
        """Return the tangents of `variables`, building only the tangents that they depend on."""
        dependencies = _find_dependencies(variables, blockers=self._tangents)
        sorter: TopologicalSorter[Apply] = TopologicalSorter()
        for variable, inputs in dependencies.items():
            sorter.add(variable.owner, *(v.owner for v in inputs if v in dependencies))
        for node in sorter.static_order():
            outputs = [v for v in node.outputs if v in dependencies]
            connected = {v for output in outputs for v in dependencies[output]}
            input_tangents = [
                self._tangents.get(v) if v in connected and _can_have_tangent(node, i) else None
                for i, v in enumerate(node.inputs)
            ]
            output_tangents = self._differentiate_node(node, input_tangents, outputs)
            for output, tangent in zip(outputs, output_tangents, strict=True):
                self._store_tangent(output, add_tangents([tangent, self._directions.get(output)]))
        return [self._tangents.get(v) for v in variables]

    def _store_tangent(self, variable: Variable, tangent: Tangent) -> None:
        if tangent is not None:
            tangent = self._merger.merge_graph(_match_type(tangent, variable))
        self._tangents[variable] = tangent

    def _differentiate_node(
        self, node: Apply, tangents: Sequence[Tangent], outputs: Sequence[Variable]
    ) -> Sequence[Tangent]:
        """Return the tangents of some `outputs` of `node`, given the `tangents` of its inputs."""
        if all(tangent is None for tangent in tangents):
            return [None] * len(outputs)
        op_class = get_op_class(node.op)
        if op_class is IfElse:
            return _differentiate_ifelse(node, tangents, outputs)
        if op_class is Scan:
            return self._differentiate_scan(node, tangents, outputs)
        with suppress(NoTangentRuleError):
            results = get_tangent_rule(node)(node, tangents)
            return [results[v.index] for v in outputs] if isinstance(results, list) else [results]
        return _differentiate_by_pullbacks(node, tangents, outputs)

    def _differentiate_scan(
        self, node: Apply, tangents: Sequence[Tangent], outputs: Sequence[Variable]
    ) -> list[Tangent]:
        """Return the tangents of `outputs` from one new scan of the states and their tangents.

        As in Theano, `truncate_gradient` doesn't apply: the tangents pass through every step.
        """
        channels, until = split_scan(node)
        for channel in channels:
            channel.outer_input = self._merger.merge_graph(channel.outer_input)
        output_channels = select_channels(channels, OUTPUT_ORDER)
        targets = [output_channels[v.index] for v in outputs]
        outer_tangents = dict(zip(channels, tangents[1:], strict=True))
        sources = [channel for channel in channels if outer_tangents[channel] is not None]

        tangent_channels: dict[Channel, Channel] = {}
        directions: list[tuple[Variable, Variable]] = []
        for channel in _find_channels_between(sources, targets, channels):
            outer = channel.outer_input
            if channel.kind is not ChannelKind.NIT_SOT:
                outer = self._merger.merge_graph(materialize_zeros(outer_tangents[channel], outer))
            inner = [v.type.clone(dtype=outer.dtype)() for v in channel.inner_inputs]
            tangent_channels[channel] = replace(channel, outer_input=outer, inner_inputs=inner)
            directions += zip(channel.inner_inputs, inner, strict=True)
        if not tangent_channels:
            return [None] * len(outputs)

        primals = [v for channel in tangent_channels for v in channel.inner_outputs]
        inner_tangents = dict(zip(primals, push_forward(primals, directions), strict=True))
        for channel in tangent_channels.values():
            channel.inner_outputs = [
                materialize_zeros(inner_tangents[v], v) for v in channel.inner_outputs
            ]
        requested = [tangent_channels[c] for c in targets if c in tangent_channels]
        results = iter(build_scan(node, [*channels, *tangent_channels.values()], until, requested))
        return [next(results) if c in tangent_channels else None for c in targets]


def _find_channels_between(
    sources: Sequence[Channel], targets: Sequence[Channel], channels: Sequence[Channel]
) -> list[Channel]:
    """Return the `channels` on a differentiable path from one of `sources` to one of `targets`."""
    predecessors: dict[Channel, list[Channel]] = {}
    for channel in channels:
        outputs = channel.inner_outputs
        used = set(outputs).union(*_find_dependencies(outputs, blockers=()).values())
        candidates = channels if any(map(_is_continuous, outputs)) else ()
        predecessors[channel] = [c for c in candidates if not used.isdisjoint(c.inner_inputs)]

    def get_successors(channel: Channel) -> list[Channel]:
        return [c for c in channels if channel in predecessors[c]]

    upstream = set(walk(targets, predecessors.get))
    downstream = set(walk(sources, get_successors))
    return [channel for channel in channels if channel in upstream and channel in downstream]


def _find_dependencies(
    variables: Sequence[Variable], blockers: Container[Variable]
) -> dict[Variable, list[Variable]]:
    """Map each variable that a gradient of `variables` would pass through to its connected inputs.

    The search stops at `blockers`. The ancestors of a shape, a comparison or a `disconnected_grad`
    are omitted, so they cost nothing and need no gradient.
    """
    dependencies: dict[Variable, list[Variable]] = {}
    stack = list(variables)
    while stack:
        v = stack.pop()
        if v.owner and v not in dependencies and v not in blockers and _is_continuous(v):
            dependencies[v] = _get_connected_inputs(v)
            stack += dependencies[v]
    return dependencies


def _get_connected_inputs(output: Variable) -> list[Variable]:
    """Return the inputs of the node of `output` whose tangents can affect its tangent."""
    node = output.owner
    inputs = {i: v for i, v in enumerate(node.inputs) if _can_have_tangent(node, i)}
    if not hasattr(node.op, "connection_pattern"):
        return list(inputs.values())
    pattern = node.op.connection_pattern(node)
    connected = [v for i, v in inputs.items() if pattern[i][output.index]]
    if get_op_class(node.op) is Scan and output.index < len(node.op.info.tap_array):
        # A recurrent output begins with its initial values, even if no step reads them.
        connected.append(node.inputs[1 + node.op.info.n_seqs + output.index])
    return connected


def _can_have_tangent(node: Apply, input_index: int) -> bool:
    return input_index > 0 or get_op_class(node.op) not in _OPS_WITH_CONSTANT_FIRST_INPUT


def _is_continuous(variable: Variable) -> bool:
    """Return False for integers, booleans, slices and random generators, which have no tangent."""
    element_type = getattr(variable.type, "ttype", variable.type)  # A typed list has a `ttype`.
    return getattr(element_type, "dtype", "").startswith(("float", "complex"))


def _match_type(tangent: Variable, variable: Variable) -> Variable:
    """Give `tangent` the broadcast pattern of `variable`, and its dtype (floatX if discrete)."""
    if type(variable.type) is not pt.TensorType:
        return tangent
    if tangent.ndim != variable.ndim:
        raise ValueError(
            f"{variable} has {variable.ndim} axes, but its direction has {tangent.ndim}."
        )
    dtype = variable.dtype if _is_continuous(variable) else pytensor.config.floatX
    if tangent.dtype != dtype:
        tangent = tangent.astype(dtype)
    if tangent.broadcastable == variable.broadcastable:
        return tangent
    flags = list(zip(tangent.broadcastable, variable.broadcastable, strict=True))
    if (True, False) in flags:
        tangent = pt.second(variable, tangent)
    if (False, True) in flags:
        tangent = pt.specify_shape(tangent, variable.type.shape)
    return tangent


def _differentiate_ifelse(
    node: Apply, tangents: Sequence[Tangent], outputs: Sequence[Variable]
) -> list[Variable]:
    """Return the tangents of `outputs` from one new `IfElse`, so that they stay lazy."""
    then_indices = [1 + v.index for v in outputs]
    else_indices = [i + len(node.outputs) for i in then_indices]
    branches = [materialize_zeros(tangents[i], node.inputs[i]) for i in then_indices + else_indices]
    return IfElse(len(outputs)).make_node(node.inputs[0], *branches).outputs


def _differentiate_by_pullbacks(
    node: Apply, tangents: Sequence[Tangent], outputs: Sequence[Variable]
) -> list[Tangent]:
    """Return the tangents of `outputs` by two pullbacks, for any `node` that has a gradient.

    The pullback uᵀJ is linear in the cotangent u, so pulling v back through it to u gives J·v.
    """
    u = {output: output.zeros_like() for output in outputs}
    cotangents = [u.get(output, DisconnectedType()()) for output in node.outputs]
    gradients = node.op.pullback(list(node.inputs), node.outputs, cotangents)
    v = {}
    for gradient, tangent in zip(gradients, tangents, strict=True):
        if tangent is None or isinstance(gradient.type, DisconnectedType):
            continue
        if isinstance(gradient.type, NullType):
            raise NullTypeGradError(f"Rop can't differentiate {node.op}. {gradient.type.why_null}")
        v[view_op(gradient)] = tangent  # Two inputs may have the same variable as their gradient.
    if not v:
        return [None] * len(outputs)
    return pullback(
        list(v),
        list(u.values()),
        list(v.values()),
        consider_constant=[*node.inputs, *node.outputs],
        disconnected_inputs="ignore",
        return_disconnected="none",
    )
