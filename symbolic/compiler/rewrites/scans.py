"""The memory layout of a scan, and the rewrite that stores only the last steps of its outputs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.scalar import Add
from pytensor.scan.op import Scan, ScanInfo
from pytensor.tensor.basic import Alloc, AllocEmpty
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor, unflatten_index_variables

from symbolic.compiler.rewrites.static_values import get_value_inputs
from symbolic.graph.op_classes import get_op_class, get_owner_class
from symbolic.graph.variables import alloc


class ScanLayout:
    """The rows that a scan's step reads and writes, derived from PyTensor's `ScanInfo`.

    A *trace* is the buffer of an output, with one row for each step. If it has fewer rows, it is a
    ring buffer. `reads` and `writes` list (trace index, row at the first step), in the order of the
    step's inputs and outputs.
    """

    def __init__(self, info: ScanInfo) -> None:
        self.info = info
        self.taps = [*info.mit_mot_in_slices, *info.mit_sot_in_slices, *info.sit_sot_in_slices]
        self.start_rows = [-min(taps) for taps in self.taps] + [0] * info.n_nit_sot
        single_output_count = len(self.start_rows) - info.n_mit_mot
        self.reads = self._convert_taps(self.taps)
        self.writes = self._convert_taps([*info.mit_mot_out_slices, *[[0]] * single_output_count])

    def _convert_taps(self, taps_by_trace: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
        """Return (trace index, row at the first step) for each tap."""
        return [
            (i, self.start_rows[i] + tap) for i, taps in enumerate(taps_by_trace) for tap in taps
        ]

    def split_inputs[Value](self, inputs: Sequence[Value]) -> list[list[Value]]:
        """Split the `inputs` after `n_steps` into five lists.

        They are the sequences, the initial traces, the untraced states, the lengths of the nit-sot
        outputs, and the non-sequences.
        """
        info = self.info
        counts = info.n_seqs, len(self.taps), info.n_untraced_sit_sot, info.n_nit_sot, None
        remaining = iter(inputs)
        return [list(islice(remaining, count)) for count in counts]

    def check_step_count(self, n_steps: int, lengths: list[int]) -> None:
        """Raise ValueError if `n_steps` is negative, or exceeds one of the sequences' `lengths`."""
        if not 0 <= n_steps <= min(lengths, default=n_steps):
            raise ValueError(
                f"A scan's n_steps is {n_steps}, but must be between 0 and the length of its "
                f"shortest sequence. The sequences have lengths {lengths}."
            )


class WhileScan(Op):
    """A `scan` with `until`, whose outputs have shapes that don't depend on the data.

    It returns the traces at their allocated lengths, with undefined values in the rows of the steps
    that didn't run. An extra last output is the number of steps that ran.
    """

    def __init__(self, scan: Scan) -> None:
        self.scan = scan

    def perform(self, node: Apply, inputs: list[object], outputs: list[list[object]]) -> None:
        raise NotImplementedError("WhileScan has no Python implementation: use fast_mode().")


def get_scan(op: Op) -> Scan | None:
    """Return `op` if it is a `Scan`, the `Scan` of a `WhileScan`, and otherwise None."""
    if isinstance(op, WhileScan):
        return op.scan
    return op if get_op_class(op) is Scan else None


def shorten_scan_outputs(fgraph: FunctionGraph) -> None:
    """Shorten each scan output of which only `[-1]` is read to the rows that its taps need.

    The last row is then broadcast to the full length, which takes no memory. A scan with `until`
    becomes a `WhileScan`, whose other outputs are sliced to the steps that ran.
    """
    for node in fgraph.toposort():
        if get_op_class(node.op) is Scan:
            _shorten_outputs(fgraph, node)


def _shorten_outputs(fgraph: FunctionGraph, node: Apply) -> None:
    info = node.op.info
    n_steps = node.inputs[0]
    inputs = list(node.inputs)
    full_lengths = {}
    depths = ScanLayout(info).start_rows  # the number of initial values, which is 0 for a nit-sot
    for output_index, depth in enumerate(depths[info.n_mit_mot :], info.n_mit_mot):
        uses = set(_classify_uses(fgraph, node.outputs[output_index]))
        # The shape of a while loop's output depends on the data, so it needs the whole trace.
        can_shorten = uses <= {"last"} if info.as_while else uses - {"shape"} == {"last"}
        if not can_shorten:
            continue
        index = 1 + info.n_seqs + output_index + (0 if depth else info.n_untraced_sit_sot)
        if not depth and inputs[index] is n_steps:
            inputs[index] = pt.constant(1, dtype="int64")
            full_lengths[output_index] = n_steps
        elif depth and (rows := _match_initial_rows(inputs[index], depth, n_steps)) is not None:
            inputs[index] = rows
            full_lengths[output_index] = n_steps + depth
    if not (full_lengths or info.as_while):
        return
    outputs = list(map(_clone_without_length, node.outputs))
    last_indices = dict.fromkeys(full_lengths, -1)
    if info.as_while:
        step_count = pt.lscalar()
        Apply(WhileScan(node.op), inputs, [*outputs, step_count])
        for output_index, depth in enumerate(depths):
            if output_index not in full_lengths:
                outputs[output_index] = outputs[output_index][: depth + step_count]
            elif depth > 1:
                last_indices[output_index] = (step_count - 1) % depth
    else:
        Apply(node.op, inputs, list(outputs))
    for output_index, length in full_lengths.items():
        last_row = outputs[output_index][last_indices[output_index]]
        outputs[output_index] = alloc(last_row, [length, *tuple(last_row.shape)])
    fgraph.replace_all(zip(node.outputs, outputs, strict=True), reason="shorten_scan_outputs")


def _clone_without_length(v: Variable) -> Variable:
    """Return a new variable of the type of `v`, but with no static length on its first axis."""
    if not getattr(v, "ndim", 0):
        return v.type()
    return v.type.clone(shape=(None, *v.type.shape[1:]))()


def _classify_uses(
    fgraph: FunctionGraph, trace: Variable
) -> Iterator[Literal["last", "shape", "other"]]:
    """Yield what each client reads of `trace`, or of a suffix of it such as `trace[1:]`."""
    for client, _ in fgraph.clients[trace]:
        index = None
        if get_op_class(client.op) is Subtensor:
            index = unflatten_index_variables(client.inputs[1:], client.op.idx_list)[0]
        if trace not in get_value_inputs(client):
            yield "shape"
        elif isinstance(index, slice) and index.stop is None and index.step is None:
            yield from _classify_uses(fgraph, client.out)
        else:
            yield "last" if isinstance(index, Constant) and index.data == -1 else "other"


def _match_initial_rows(trace: Variable, depth: int, n_steps: Variable) -> Variable | None:
    """Return the first `depth` rows of `trace`, if it was allocated for exactly `n_steps` more."""
    while get_owner_class(trace) is SpecifyShape:
        trace = trace.owner.inputs[0]
    if get_owner_class(trace) is IncSubtensor and trace.owner.op.set_instead_of_inc:
        buffer, rows = trace.owner.inputs[:2]
        if get_owner_class(buffer) is AllocEmpty and _has_addend(buffer.owner.inputs[0], n_steps):
            return rows.astype(trace.dtype)
    if get_owner_class(trace) is Alloc and _has_addend(trace.owner.inputs[1], n_steps):
        value, _, *row_shape = trace.owner.inputs
        return alloc(value, [depth, *row_shape]) if value.ndim <= len(row_shape) else None
    return None


def _has_addend(total: Variable, addend: Variable) -> bool:
    return get_owner_class(total) is Add and addend in total.owner.inputs
