"""The lowering pipeline: traces a subgraph, records its updates, and schedules kernel calls."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pytensor.graph import Apply, Variable

import symbolic.compiler.lowering.ops  # noqa: F401  (registers the lowering rules)
from symbolic.compiler.codegen.scalars import copy_values, flush_denormals
from symbolic.compiler.lowering.kernel_calls import Schedule
from symbolic.compiler.lowering.operations import (
    SpeculationError,
    build_branch,
    eliminate_dead_code,
)
from symbolic.compiler.lowering.recorder import Recorder
from symbolic.compiler.lowering.scheduler import schedule_operations
from symbolic.compiler.lowering.subtensor_updates import apply_update_in_place
from symbolic.compiler.lowering.tracing import LoweredGraph, get_view
from symbolic.compiler.lowering.views import Buffer, View


class Subgraph(NamedTuple):
    """A subset of the nodes of `graph`, all of which have lowerings."""

    graph: LoweredGraph
    nodes: Sequence[Apply]
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    shape_only_outputs: Sequence[Variable]  # later nodes use their shapes but not their values
    updates: Sequence[tuple[Variable, Variable]]  # (input, new value)


class LoweredSubgraph(NamedTuple):
    """A subgraph's kernel calls for one set of input layouts.

    `outputs` has the subgraph's outputs, and then the new values of the updates whose indices are
    in `out_of_place_updates`. The other updates overwrite `written_inputs`.
    """

    schedule: Schedule
    inputs: Sequence[View]
    written_inputs: Collection[Buffer]
    outputs: Sequence[View]
    shape_only_outputs: Sequence[View]
    out_of_place_updates: Sequence[int]


def lower_subgraph(
    subgraph: Subgraph,
    inputs: Sequence[View],
    static_values: Mapping[Variable, int],
    overwritable: Collection[Variable],
) -> LoweredSubgraph:
    """Lower `subgraph` for the layouts of `inputs`, and for the inputs' known `static_values`.

    An update of a variable in `overwritable` is made in place if the shape doesn't change.

    Raises:
        SpeculationError: Tracing failed, possibly only because of a branch that is never taken.
    """
    recorder = Recorder()
    views = dict(zip(subgraph.inputs, inputs, strict=True))
    states = [views[variable] for variable, _ in subgraph.updates]
    for state in states:
        state.buffer.may_be_sparse = False
    views.update({v: recorder.constant(value, v.dtype) for v, value in static_values.items()})
    try:
        subgraph.graph.trace_nodes(recorder, subgraph.nodes, views)
    except Exception as error:
        if subgraph.graph.has_speculation(subgraph.nodes):
            raise SpeculationError from error
        raise

    output_buffers: set[Buffer] = set()
    outputs = [
        _materialize_output(recorder, get_view(v, recorder, views), output_buffers)
        for v in subgraph.outputs
    ]
    inplace_updates = []
    out_of_place_updates = []
    for i, ((variable, new_value), old) in enumerate(zip(subgraph.updates, states, strict=True)):
        new = get_view(new_value, recorder, views)
        if variable in overwritable and new.shape == old.shape and not old.may_overlap_itself():
            inplace_updates.append((old, new))
        else:
            # Summation order depends on layout, so a new state is C-contiguous, as it would be
            # after loading a checkpoint.
            new = recorder.make_contiguous(new)
            outputs.append(_materialize_output(recorder, new, output_buffers))
            out_of_place_updates.append(i)
    _record_inplace_updates(recorder, inplace_updates)

    written_states = [old for old, _ in inplace_updates]
    operations = eliminate_dead_code(recorder.operations, outputs + written_states)
    schedule = Schedule()
    schedule_operations(schedule, operations, output_buffers)
    return LoweredSubgraph(
        schedule=schedule,
        inputs=inputs,
        written_inputs={state.buffer for state in written_states},
        outputs=outputs,
        shape_only_outputs=[views[v] for v in subgraph.shape_only_outputs],
        out_of_place_updates=out_of_place_updates,
    )


def _materialize_output(recorder: Recorder, x: View, output_buffers: set[Buffer]) -> View:
    """Return `x`, copied unless it fills a temporary buffer. Add its buffer to `output_buffers`."""
    dense = View.empty(x.shape, x.dtype, x.axis_order)
    is_temporary = x.buffer.index is None and x.buffer not in output_buffers
    if not (is_temporary and x.has_same_layout(dense) and x.buffer.nbytes == x.nbytes):
        x = recorder.copy(x, None if x.is_broadcast else x.axis_order)
    output_buffers.add(x.buffer)
    return x


def _record_inplace_updates(recorder: Recorder, updates: Sequence[tuple[View, View]]) -> None:
    """Record `old[...] = new` for each of `updates`, after every read of any old value."""
    state_buffers = {old.buffer for old, _ in updates}

    def copy_if_state(x: View) -> View:
        return recorder.copy(x.unbroadcast()).broadcast(x.shape) if x.buffer in state_buffers else x

    full_writes = []
    partial_writes = []
    # For each condition, the writes of an `ifelse` whose other branch returns the old value.
    conditional_writes: dict[View, tuple[Recorder, Recorder]] = defaultdict(
        lambda: (Recorder(), Recorder())
    )
    for old, new in updates:
        selection = recorder.selections.get(new)
        if selection and old in (selection.then_value, selection.else_value):
            condition, *values = selection
            for body, value in zip(conditional_writes[condition], values, strict=True):
                if value != old:
                    _write_state(body, old, copy_if_state(value))
            continue
        original, subtensor_updates = recorder.get_update_chain(new)
        if original != old:
            full_writes.append((old, copy_if_state(new)))
            continue
        for update in subtensor_updates:
            update = update._replace(values=copy_if_state(update.values))
            partial_writes.append((update, update.select(old)))
    branches = [
        build_branch(copy_if_state(condition), then_body.operations, else_body.operations)
        for condition, (then_body, else_body) in conditional_writes.items()
    ]
    recorder.operations += branches
    for update, region in partial_writes:
        apply_update_in_place(recorder, update, region)
    for old, new in full_writes:
        _write_state(recorder, old, new)


def _write_state(recorder: Recorder, old: View, new: View) -> None:
    if old.dtype.startswith("float") and old.size > 1:
        recorder.write(flush_denormals, [new, old], [old])
    else:
        recorder.write(copy_values, [new], [old])
