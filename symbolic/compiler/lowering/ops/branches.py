"""The lowering rule for `ifelse`: a native branch, or a guard if one side has a Python node."""

from collections.abc import Sequence

from pytensor.graph import Apply, Variable

from symbolic.compiler.codegen.control import NO_ERROR
from symbolic.compiler.codegen.scalars import copy_values
from symbolic.compiler.lowering.operations import SpeculationError, build_branch
from symbolic.compiler.lowering.recorder import Recorder, Selection
from symbolic.compiler.lowering.tracing import (
    InnerGraph,
    Lowering,
    StaticVariables,
    register_lowering,
)
from symbolic.compiler.lowering.views import View
from symbolic.compiler.rewrites.branches import LazyIfElse
from symbolic.compiler.rewrites.pipeline import rewrite_control_flow
from symbolic.compiler.rewrites.static_values import is_static_variable


@register_lowering(LazyIfElse)
def _lower_ifelse(op: LazyIfElse, node: Apply, static: StaticVariables) -> Lowering | None:
    input_pairs = zip(op.inputs, node.inputs[1:], strict=True)
    static_inputs = [inner for inner, outer in input_pairs if is_static_variable(outer, static)]
    graphs = {
        value: InnerGraph(op.inputs, rewrite_control_flow(op.inputs, outputs), static_inputs)
        for value, outputs in [(True, op.then), (False, op.otherwise)]
    }
    native_graphs = {value: graph for value, graph in graphs.items() if graph.is_native}

    def lower(recorder: Recorder, condition: View, *inputs: View) -> list[View]:
        condition = recorder.cast(condition, "bool").dimshuffle([])
        values = [x for x in native_graphs if condition.scalar_value in (None, x)]
        if not values:
            raise SpeculationError("The condition selects a branch that has a Python node.")
        if len(values) == 2:
            return _record_branch(recorder, condition, list(graphs.values()), inputs, node.outputs)
        (assumed_value,) = values
        error_values = (NO_ERROR, 0) if assumed_value else (0, NO_ERROR)
        guard = recorder.apply_op("Switch", "int64", condition, *error_values)
        recorder.add_check(guard, SpeculationError)
        return native_graphs[assumed_value].trace_outputs(recorder, inputs)

    return Lowering(lower, is_speculative=True) if native_graphs else None


def _record_branch(
    recorder: Recorder,
    condition: View,
    graphs: Sequence[InnerGraph],
    inputs: Sequence[View],
    outputs: Sequence[Variable],
) -> list[View]:
    """Record a `Branch` in which each of the two `graphs` writes to the views that are returned."""
    then_recorder, else_recorder = Recorder(), Recorder()
    then_values = graphs[0].trace_outputs(then_recorder, inputs)
    else_values = graphs[1].trace_outputs(else_recorder, inputs)
    results = []
    for variable, a, b in zip(outputs, then_values, else_values, strict=True):
        if a.shape != b.shape:
            raise SpeculationError(f"The branches return the shapes {a.shape} and {b.shape}.")
        result = View.empty(a.shape, variable.dtype, None if a.is_broadcast else a.axis_order)
        then_recorder.write(copy_values, [a], [result])
        else_recorder.write(copy_values, [b], [result])
        recorder.selections[result] = Selection(condition, a, b)
        results.append(result)
    branch = build_branch(condition, then_recorder.operations, else_recorder.operations)
    recorder.operations.append(branch)
    return results
