"""The lowering rule for `Scan`: a native loop, if every node of the step has a lowering."""

from pytensor.graph import Apply, Op
from pytensor.scan.op import Scan

from symbolic.compiler.codegen.scalars import copy_values
from symbolic.compiler.lowering.loops import LoopRecorder
from symbolic.compiler.lowering.recorder import Recorder
from symbolic.compiler.lowering.tracing import (
    InnerGraph,
    Lowering,
    StaticVariables,
    register_lowering,
)
from symbolic.compiler.lowering.views import View
from symbolic.compiler.rewrites.pipeline import rewrite_scan_step
from symbolic.compiler.rewrites.scans import ScanLayout, WhileScan, get_scan
from symbolic.compiler.rewrites.static_values import is_static_variable


@register_lowering(Scan, WhileScan)
def _lower_scan(op: Op, node: Apply, static: StaticVariables) -> Lowering | None:
    op = get_scan(op)
    info = op.info
    layout = ScanLayout(info)
    length_inputs = [node.inputs[0], *op.outer_nitsot(node.inputs)]
    has_static_lengths = all(is_static_variable(v, static) for v in length_inputs)
    if info.n_untraced_sit_sot or not has_static_lengths:
        return None
    step_inputs, step_outputs = rewrite_scan_step(op)
    # The non-sequences are the last inputs of both the step and the node.
    non_sequence_pairs = [(step_inputs[-i], node.inputs[-i]) for i in range(1, info.n_non_seqs + 1)]
    static_inputs = [
        inner for inner, outer in non_sequence_pairs if is_static_variable(outer, static)
    ]
    step = InnerGraph(step_inputs, step_outputs, static_inputs)
    if not step.is_native:
        return None

    def lower(recorder: Recorder, n_steps: View, *inputs: View) -> list[View]:
        step_count = int(n_steps.value)
        sequences, initial_traces, _, nit_sot_lengths, non_sequences = layout.split_inputs(inputs)
        layout.check_step_count(step_count, [x.shape[0] for x in sequences])
        recurrent_count = len(initial_traces)
        nit_sot_outputs = node.outputs[recurrent_count:][: info.n_nit_sot]  # no step reads these
        if not step_count:
            empty_traces = [View.empty([0] * v.ndim, v.dtype) for v in nit_sot_outputs]
            counts = [recorder.constant(0, "int64")] if info.as_while else []
            return [*initial_traces, *empty_traces, *counts]

        loop = LoopRecorder(recorder, step_count)
        traces = [_initialize_trace(recorder, layout, i, x) for i, x in enumerate(initial_traces)]
        rows = [loop.get_sequence_row(x) for x in sequences]
        rows += [loop.get_row(traces[i], first_row) for i, first_row in layout.reads]
        results = step.trace_outputs(loop.body, [*rows, *non_sequences])
        completed_count = loop.exit_if(results.pop()) if info.as_while else None

        nit_sot_rows = results[len(results) - len(nit_sot_lengths) :]
        for length, row, v in zip(nit_sot_lengths, nit_sot_rows, nit_sot_outputs, strict=True):
            traces.append(View.empty([length.value, *row.shape], v.dtype))
        writes = [
            (traces[i], first_row, result)
            for (i, first_row), result in zip(layout.writes, results, strict=True)
        ]
        write_once_traces = [
            traces[i]
            for i in range(info.n_mit_mot, recurrent_count)
            if traces[i].shape[0] >= layout.start_rows[i] + step_count
        ]
        final_traces = loop.finish_loop(writes, write_once_traces, traces[recurrent_count:])
        if completed_count:
            return [*traces, completed_count]
        return [
            _unwrap_trace(recorder, layout, i, final_traces[trace], step_count)
            for i, trace in enumerate(traces)
        ]

    return Lowering(lower, is_speculative=step.has_speculation(step.nodes))


def _initialize_trace(recorder: Recorder, layout: ScanLayout, index: int, initial: View) -> View:
    """Return a new buffer for trace `index`, with the rows of `initial` that the loop reads."""
    trace = View.empty(initial.shape, initial.dtype)
    trace.buffer.may_be_sparse = False
    rows = slice(None if index < layout.info.n_mit_mot else layout.start_rows[index])
    values = initial[rows]
    # `scan` sets these rows in an empty array. Reading their source makes that array dead code.
    _, updates = recorder.get_update_chain(initial)
    if updates and not updates[-1].is_increment and updates[-1].select(initial) == values:
        values = updates[-1].values
    recorder.write(copy_values, [values], [trace[rows]])
    return trace


def _unwrap_trace(
    recorder: Recorder, layout: ScanLayout, index: int, trace: View, step_count: int
) -> View:
    """Rotate a circular `trace` so that its oldest row is first, or zero its unwritten rows."""
    written_count = layout.start_rows[index] + step_count
    length = trace.shape[0]
    if index < layout.info.n_mit_mot or not length:
        return trace
    if written_count < length:
        recorder.write(copy_values, [recorder.constant(0, trace.dtype)], [trace[written_count:]])
        return trace
    oldest_row = written_count % length
    if oldest_row == 0:
        return trace
    result = View.empty(trace.shape, trace.dtype)
    recorder.write(copy_values, [trace[oldest_row:]], [result[:-oldest_row]])
    recorder.write(copy_values, [trace[:oldest_row]], [result[-oldest_row:]])
    return result
