"""The registry of lowering rules, and tracing: running a graph on views to record operations."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import get_variable_trace_string
from pytensor.scalar import ScalarOp
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from symbolic.compiler.codegen.scalars import casts_inputs_to_output_dtype
from symbolic.compiler.linking import perform_node
from symbolic.compiler.lowering.recorder import Recorder
from symbolic.compiler.lowering.views import View
from symbolic.compiler.rewrites.static_values import (
    find_static_variables,
    has_native_type,
    is_static_variable,
)
from symbolic.graph.op_classes import get_op_class
from symbolic.graph.variables import as_list


class Lowering(NamedTuple):
    """How to lower one node: `lower(recorder, *inputs)` returns views of its outputs.

    The inputs at the indices `static_inputs` must be static, which means computable from shapes
    and small constants. They are passed as arrays, and the other inputs as views.
    """

    lower: Callable[..., Sequence[View]]
    static_inputs: Collection[int] = ()
    is_recomputable: bool = False  # it costs little or nothing, so each segment may repeat it
    is_speculative: bool = False  # lowering or running it may fail where Python would succeed


type StaticVariables = Collection[Variable]
# A rule returns None if its node must run in Python.
type LoweringRule = Callable[[Op, Apply, StaticVariables], Lowering | None]
LOWERING_RULES: dict[type | None, LoweringRule] = {}


def register_lowering(*op_classes: type) -> Callable[[LoweringRule], LoweringRule]:
    """Register a rule for the Ops for which `get_op_class` is one of `op_classes`."""

    def register(rule: LoweringRule) -> LoweringRule:
        LOWERING_RULES.update(dict.fromkeys(op_classes, rule))
        return rule

    return register


class LoweredGraph:
    """A graph's `nodes` in topological order, its `static_variables`, and its `lowerings`.

    A node that has no entry in `lowerings` must run in Python.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        static_inputs: Iterable[Variable] = (),
    ) -> None:
        self.nodes: list[Apply] = list(toposort(outputs, blockers=inputs))
        self.static_variables = find_static_variables(self.nodes, static_inputs)
        self.lowerings: dict[Apply, Lowering] = {}
        for node in self.nodes:
            if lowering := self._find_lowering(node):
                self.lowerings[node] = lowering

    @property
    def is_native(self) -> bool:
        """Whether every node has a lowering."""
        return len(self.lowerings) == len(self.nodes)

    def _find_lowering(self, node: Apply) -> Lowering | None:
        static = self.static_variables
        op_class = get_op_class(node.op)
        if node.outputs[0] in static and op_class not in (Shape, Shape_i):
            fold = functools.partial(_fold_constants, node)
            return Lowering(fold, range(node.nin), is_recomputable=True)
        # The constant None, as in an omitted slice bound, needs no native type.
        variables = (v for v in node.inputs + node.outputs if getattr(v, "data", 0) is not None)
        if op_class not in LOWERING_RULES or not all(map(has_native_type, variables)):
            return None
        lowering = LOWERING_RULES[op_class](node.op, node, static)
        if lowering is None:
            return None
        is_usable = all(is_static_variable(node.inputs[i], static) for i in lowering.static_inputs)
        return lowering if is_usable else None

    def remove_speculation(self, nodes: Sequence[Apply]) -> LoweredGraph:
        """Return the graph of `nodes` alone, in which the speculative ones run in Python."""
        graph = copy.copy(self)
        graph.nodes = list(nodes)
        graph.lowerings = {
            node: self.lowerings[node] for node in nodes if not self.lowerings[node].is_speculative
        }
        return graph

    def has_speculation(self, nodes: Iterable[Apply]) -> bool:
        """Return whether one of `nodes` has a speculative lowering."""
        return any(self.lowerings[node].is_speculative for node in nodes)

    def trace_nodes(
        self, recorder: Recorder, nodes: Iterable[Apply], views: dict[Variable, View]
    ) -> None:
        """Record the operations of `nodes`, and add their outputs to `views`."""
        for node in nodes:
            lower, static_inputs, *_ = self.lowerings[node]
            inputs = [
                _get_static_value(v, views) if i in static_inputs else get_view(v, recorder, views)
                for i, v in enumerate(node.inputs)
            ]
            try:
                views.update(zip(node.outputs, lower(recorder, *inputs), strict=True))
            except Exception as error:
                error.add_note(f"In {node}.{get_variable_trace_string(node.outputs[0])}".rstrip())
                raise


class InnerGraph(LoweredGraph):
    """A branch of an `ifelse` or the step of a `scan`, which is traced as a whole."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        static_inputs: Iterable[Variable],
    ) -> None:
        super().__init__(inputs, outputs, static_inputs)
        self.inputs = inputs
        self.outputs = outputs

    def trace_outputs(self, recorder: Recorder, inputs: Sequence[View]) -> list[View]:
        """Record the graph's operations on `inputs`, and return the views of its outputs."""
        views = dict(zip(self.inputs, inputs, strict=True))
        self.trace_nodes(recorder, self.nodes, views)
        return [get_view(v, recorder, views) for v in self.outputs]


def get_view(variable: Variable, recorder: Recorder, views: dict[Variable, View]) -> View:
    """Return `views[variable]`, adding it first if `variable` is a constant."""
    if variable not in views:
        views[variable] = recorder.constant(np.asarray(variable.data, variable.dtype))
    return views[variable]


def _get_static_value(variable: Variable, views: dict[Variable, View]) -> object:
    return variable.data if isinstance(variable, Constant) else views[variable].value


def _fold_constants(node: Apply, recorder: Recorder, *inputs: np.ndarray) -> list[View]:
    values = evaluate_node(node, [np.array(x) for x in inputs])
    return [recorder.constant(x, v.dtype) for x, v in zip(values, node.outputs, strict=True)]


@np.errstate(all="ignore")
def evaluate_node(node: Apply, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Evaluate `node` in Python on small `inputs`, with the same dtype casts as a kernel."""
    if not isinstance(node.op, Elemwise | ScalarOp):
        return perform_node(node, inputs)
    op = getattr(node.op, "scalar_op", node.op)
    if casts_inputs_to_output_dtype(type(op).__name__):
        inputs = [x.astype(node.outputs[0].dtype) for x in inputs]
    inputs = np.broadcast_arrays(*inputs)
    outputs = [np.empty(inputs[0].shape, v.dtype) for v in node.outputs]
    for index in np.ndindex(inputs[0].shape):
        results = as_list(op.impl(*(x[index] for x in inputs)))
        for output, result in zip(outputs, results, strict=True):
            output[index] = np.array(result).astype(output.dtype)
    return outputs
