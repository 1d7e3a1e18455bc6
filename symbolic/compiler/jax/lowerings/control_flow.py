"""The lowerings of Ops with inner graphs: `scan`, `ifelse`, and Ops mapped over batch axes."""

import copy
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot
lazy import jax
lazy import jax.numpy as jnp

from symbolic.compiler.jax.faults import NO_FAULT, Array, Faults, concatenate_faults
from symbolic.compiler.jax.lowerings.arithmetic import lower_matmul
from symbolic.compiler.jax.tracing import (
    Trace,
    is_static,
    register_lowering,
    to_jax,
    trace_graph,
)
from symbolic.compiler.linking import check_broadcast
from symbolic.compiler.rewrites.branches import LazyIfElse
from symbolic.compiler.rewrites.pipeline import rewrite_for_jax
from symbolic.compiler.rewrites.scans import ScanLayout, WhileScan
from symbolic.graph.internals import bind_inner_graph
from symbolic.graph.op_classes import get_op_class

# The window of each recurrent output, and the untraced states.
type _ScanCarry = tuple[list[list[Array]], list[Array]]


@register_lowering(WhileScan)
def reject_while_scan(trace: Trace, node: Apply, *inputs: Array) -> list[Array]:
    raise NotImplementedError("JAX can't run a scan with `until`: its length depends on data.")


@register_lowering(Scan)
def lower_scan(trace: Trace, node: Apply, n_steps: Array, *inputs: Array) -> list[Array]:
    """Lower to `lax.scan`, carrying a sliding window of the rows that one step reads or writes."""
    info = node.op.info
    layout = ScanLayout(info)
    step_count = int(n_steps)
    sequences, buffers, states, lengths, non_sequences = layout.split_inputs(inputs)
    layout.check_step_count(step_count, [len(sequence) for sequence in sequences])
    if step_count == 0:
        mapped_outputs = node.outputs[len(buffers) :][: len(lengths)]
        return [*buffers, *(np.empty((0,) * v.ndim) for v in mapped_outputs), *states]

    step_inputs = [v.type() for v in node.op.inner_inputs]
    step_outputs = rewrite_for_jax(step_inputs, bind_inner_graph(node.op, step_inputs))
    accesses = [*layout.reads, *layout.writes]
    depths = [max(row for i, row in accesses if i == k) for k in range(len(buffers))]
    buffers = [to_jax(buffer) for buffer in buffers]

    def run_step(carry: _ScanCarry, rows: Sequence[list[Array]]) -> tuple[_ScanCarry, object]:
        windows, states = carry
        sequence_rows, entering_rows = rows
        windows = [[*window, row] for window, row in zip(windows, entering_rows, strict=True)]
        taps = [windows[i][row] for i, row in layout.reads]
        arguments = [*sequence_rows, *taps, *states, *non_sequences]
        results, faults = trace_graph(step_inputs, step_outputs, arguments)
        mapped_rows = []
        for (i, row), result in zip(layout.writes, results, strict=False):
            if i < len(buffers):
                buffer = buffers[i]
                windows[i][row] = jnp.broadcast_to(result, buffer.shape[1:]).astype(buffer.dtype)
            else:
                mapped_rows.append(result)
        next_windows = [window[1:] for window in windows]
        next_states = results[len(layout.writes) :]
        leaving_rows = [window[0] for window in windows]
        return (next_windows, next_states), (leaving_rows, mapped_rows, faults)

    windows = [list(buffer[:depth]) for buffer, depth in zip(buffers, depths, strict=True)]
    # Only a gradient's accumulator (mit-mot) reads the row that enters its window.
    entering_rows = [
        buffer[depth:][:step_count] if i < info.n_mit_mot else None
        for i, (buffer, depth) in enumerate(zip(buffers, depths, strict=True))
    ]
    (windows, states), (leaving_rows, mapped_rows, faults) = jax.lax.scan(
        run_step,
        (windows, [to_jax(state) for state in states]),
        ([to_jax(sequence[:step_count]) for sequence in sequences], entering_rows),
        length=step_count,
    )
    trace.faults.append(faults.select_first_row())

    outputs = []
    for i, (buffer, rows, window) in enumerate(zip(buffers, leaving_rows, windows, strict=True)):
        parts = [rows] if len(buffer) > len(window) else []
        parts += [row[None] for row in window]
        if i < info.n_mit_mot:
            parts.append(buffer[step_count + len(window) :])
        outputs.append(_resize_rows(jnp.concatenate(parts), len(buffer)))
    outputs += map(_resize_rows, mapped_rows, map(int, lengths), strict=True)
    return [*outputs, *states]


def _resize_rows(rows: Array, row_count: int) -> Array:
    """Return the last `row_count` rows or, if there are fewer, append rows of zeros."""
    if row_count <= len(rows):
        return rows[len(rows) - row_count :]
    return jnp.concatenate([rows, jnp.zeros((row_count - len(rows), *rows.shape[1:]), rows.dtype)])


@register_lowering(LazyIfElse)
def lower_ifelse(trace: Trace, node: Apply, condition: Array, *inputs: Array) -> list[Array]:
    """Lower to `lax.cond`. The branches close over `inputs`, so that static ones stay static."""
    branches = [
        functools.partial(trace_graph, node.op.inputs, outputs, inputs)
        for outputs in (node.op.then, node.op.otherwise)
    ]
    if is_static(condition):
        results, faults = branches[0 if condition else 1]()
    else:
        results, faults = _trace_conditional(condition != 0, branches)
    trace.faults.append(faults)
    return results


def _trace_conditional(
    condition: Array, branches: Sequence[Callable[[], tuple[list[Array], Faults]]]
) -> tuple[list[Array], Faults]:
    """Trace both branches. An error in tracing one becomes a fault, for when it is taken."""
    compiled, errors = {}, {}
    for truth_value, branch in zip([True, False], branches, strict=True):
        try:
            compiled[truth_value] = jax.jit(branch)
            compiled[truth_value].eval_shape()  # later calls reuse this trace
        except jax.errors.JAXTypeError, NotImplementedError:
            raise
        except Exception as error:
            errors[truth_value] = error
    if len(errors) == 2:
        raise errors[True]
    if errors:
        (failing_value,) = errors
        code = jnp.where(condition == failing_value, 0, NO_FAULT)
        deferred = Faults(code[None], (lambda _: copy.copy(errors[failing_value]),))
        results, faults = compiled[not failing_value]()
        return results, concatenate_faults([deferred, faults])

    def run_branch(truth_value: bool) -> tuple[list[Array], Faults]:
        """Both branches must return the same checks, so the other branch's are filled in."""
        results, faults = compiled[truth_value]()
        factories = compiled[not truth_value].eval_shape()[1].factories
        skipped = Faults(np.full(len(factories), NO_FAULT), factories)
        return results, concatenate_faults([faults, skipped] if truth_value else [skipped, faults])

    return jax.lax.cond(condition, lambda: run_branch(True), lambda: run_branch(False))


@register_lowering(Blockwise)
def lower_blockwise(trace: Trace, node: Apply, *inputs: Array) -> Sequence[Array]:
    """Map the core Op over the flattened batch axes with `vmap`."""
    batch_ndim = node.op.batch_ndim(node)
    batch_shape = np.broadcast_shapes(*(x.shape[:batch_ndim] for x in inputs))
    for variable, x in zip(node.inputs, inputs, strict=True):
        check_broadcast(variable, x.shape, batch_shape + x.shape[batch_ndim:])
    if get_op_class(node.op.core_op) is Dot:
        return lower_matmul(trace, node, *inputs)

    core_inputs: list[Variable] = []
    arguments = []
    batch_size = math.prod(batch_shape)
    for variable, x in zip(node.inputs, inputs, strict=True):
        core_shape = x.shape[batch_ndim:]
        if is_static(x) and all(variable.broadcastable[:batch_ndim]):
            core_inputs.append(pt.constant(x.reshape(core_shape)))
        else:
            core_inputs.append(variable.type.clone(shape=variable.type.shape[batch_ndim:])())
            stack = jnp.broadcast_to(to_jax(x), batch_shape + core_shape)
            arguments.append(stack.reshape(batch_size, *core_shape))
    mapped_inputs = [v for v in core_inputs if not isinstance(v, pt.TensorConstant)]
    core_outputs = rewrite_for_jax(mapped_inputs, node.op.core_op.make_node(*core_inputs).outputs)
    trace_core = functools.partial(trace_graph, mapped_inputs, core_outputs)
    results, faults = jax.vmap(trace_core, axis_size=batch_size)(arguments)
    if batch_size:
        trace.faults.append(faults.select_first_row())
    return [result.reshape(batch_shape + result.shape[1:]) for result in results]
