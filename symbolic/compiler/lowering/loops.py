"""Records a loop, and moves out of it the work that is faster done once for all iterations.

That is loop-invariant code, and three kinds of matmul, each of which becomes one batched matmul:
one that reads only sequences, one whose result is only stored, and one whose results are only
summed, as in the gradient of a recurrent weight.

A *trace* is an array with a row for each iteration, or a circular buffer of the latest rows.
"""

import functools
from collections.abc import Callable, Sequence

from symbolic.compiler.codegen.ir_builder import ITEMSIZE
from symbolic.compiler.codegen.scalars import copy_values
from symbolic.compiler.lowering.operations import (
    Loop,
    Matmul,
    Operation,
    eliminate_dead_code,
    rebuild_loop,
)
from symbolic.compiler.lowering.recorder import Recorder
from symbolic.compiler.lowering.views import Buffer, LoopRow, View

_MAX_STACKED_BYTES = 64 << 20  # of a value that is stored for all iterations only to save time

type _Deferred = Callable[[], View]  # records operations after the loop, and returns the result


class LoopRecorder:
    """Records one iteration in `body`. `finish_loop` then adds the loop to the `outer` recorder."""

    def __init__(self, outer: Recorder, iteration_count: int) -> None:
        self.outer = outer
        self.body = Recorder()
        self.iteration_count = iteration_count
        self._rows: dict[LoopRow, View] = {}
        self._row_buffers: list[Buffer] = []
        self._stacked: set[Buffer] = set()  # row buffers whose trace retains every iteration
        self._varying: set[Buffer] = set()  # buffers whose contents depend on the iteration
        self._loop = Loop([], [], [], iteration_count, [])

    def get_row(self, trace: View, first_row: int) -> View:
        """Return the view that is row `first_row + iteration` of `trace` in each iteration."""
        loop_row = LoopRow(trace, first_row % trace.shape[0])
        if loop_row not in self._rows:
            buffer = Buffer(loop_row=loop_row, may_be_sparse=trace.buffer.may_be_sparse)
            self._row_buffers.append(buffer)
            self._rows[loop_row] = View(buffer, trace.dtype, trace.shape[1:], trace.strides[1:])
        return self._rows[loop_row]

    def get_sequence_row(self, sequence: View) -> View:
        """Return the current iteration's row of the read-only input `sequence`."""
        if sequence.scalar_value is not None:
            return sequence[0]
        row = self.get_row(sequence, 0)
        self._stacked.add(row.buffer)
        return row

    def exit_if(self, condition: View) -> View:
        """End the loop after the iteration in which `condition` is true.

        Return the number of iterations that ran. Nothing is then batched over the iterations.
        """
        counter = self.outer.copy(self.outer.full((1,), 0, "int64"))
        count = self.get_row(counter, 0)
        self.body.write(copy_values, [self.body.apply_op("Add", "int64", count, 1)], [count])
        self._loop.until = self.get_row(View.empty((1,), "bool"), 0)
        self.body.write(copy_values, [condition.dimshuffle([])], [self._loop.until])
        return counter[0]

    def finish_loop(
        self,
        writes: Sequence[tuple[View, int, View]],
        write_once_traces: Sequence[View],
        write_only_traces: Sequence[View],
    ) -> dict[View, View]:
        """End each iteration with `writes`, and return the final value of each written trace.

        Args:
            writes: (trace, row index at iteration 0, value) for each output of the body.
            write_once_traces: The traces in which no row is overwritten.
            write_only_traces: The traces that the body never reads.
        """
        self._hoist_invariant_operations()
        self._hoist_sequence_matmuls()
        values = [value for _, _, value in writes]
        deferred: dict[View, _Deferred] = {}
        stores = []
        for i, (trace, first_row, value) in enumerate(writes):
            if value.shape != trace.shape[1:]:
                raise ValueError(
                    f"A scan's step returned shape {value.shape} for a state of shape "
                    f"{trace.shape[1:]}."
                )
            is_write_only = trace in write_only_traces
            if is_write_only and (matmul := self._defer_stored_matmul(trace, value)):
                deferred[trace] = matmul
            elif trace.shape[0]:
                row = self.get_row(trace, first_row)
                if trace.shape[0] == 1 and not is_write_only:
                    other_values = values[:i] + values[i + 1 :]
                    value = self._defer_summed_matmuls(trace, row, value, other_values, deferred)
                if value != row:
                    if value.buffer.loop_row:  # another store may overwrite that row first
                        value = self.body.copy(value)
                    stores.append((row, value))
        for row, value in stores:
            self.body.write(copy_values, [value], [row])
        self.outer.operations.append(self._loop)
        self._rebuild_loop()
        self._register_reusable_matmuls(write_once_traces)
        return {trace: deferred[trace]() if trace in deferred else trace for trace, _, _ in writes}

    def _rebuild_loop(self) -> None:
        """Update the `Loop` in place, since the outer recorder already holds it."""
        self._loop.row_buffers = self._row_buffers
        vars(self._loop).update(vars(rebuild_loop(self._loop, self.body.operations)))

    def _register_reusable_matmuls(self, write_once_traces: Sequence[View]) -> None:
        """Let the outer recorder reuse the body's matmuls, which a gradient's scan recomputes."""

        def store_results(C: View) -> View:
            results = self._stack_iterations(C)
            self._rebuild_loop()
            return results

        for operation in self.body.operations:
            if isinstance(operation, Matmul) and self._can_stack(*operation.outputs):
                (C,) = operation.outputs
                A, B = self.body.get_producer(C)[1] or operation.inputs
                row = A.buffer.loop_row
                if row and row.trace in write_once_traces and B.buffer not in self._varying:
                    operands = self._view_all_rows(A), self._stack_iterations(B)
                    self.outer.loop_matmuls[operands] = functools.partial(store_results, C)

    def _hoist_invariant_operations(self) -> None:
        """Move the loop-invariant operations to the outer recorder, and fill in `_varying`."""

        def is_varying(operation: Operation) -> bool:
            return any(x.buffer in self._varying for x in operation.reads + operation.outputs)

        operations = self.body.operations
        self._varying.update(self._row_buffers)
        for operation in operations:
            if is_varying(operation):
                self._varying.update(y.buffer for y in operation.outputs)
        self.outer.operations += [x for x in operations if not is_varying(x)]
        self.body.operations = list(filter(is_varying, operations))

    def _hoist_sequence_matmuls(self) -> None:
        """Batch the matmuls of sequences and invariants before the loop.

        For any other matmul with an invariant B, make B row-major once, before the loop.
        """
        for matmul in [x for x in self.body.operations if isinstance(x, Matmul)]:
            A, B = matmul.inputs
            (C,) = matmul.outputs
            is_known_before_loop = all(
                x.buffer in self._stacked or x.buffer not in self._varying for x in (A, B)
            )
            if is_known_before_loop and self._can_stack(A, B, C):
                A = self._stack_iterations(A)
                B = self._stack_iterations(B)
                # A gradient's scan runs backwards. In forward order, its matmul may be a common
                # subexpression of the forward scan's.
                forward = slice(None, None, -1 if A.strides[0] < 0 else 1)
                self._bind_to_trace(C.buffer, self.outer.matmul(A[forward], B[forward])[forward])
                self.body.operations.remove(matmul)
            elif B.buffer not in self._varying and B.strides[-1] != ITEMSIZE[B.dtype]:
                matmul.inputs[1] = self.outer.make_contiguous(B)

    def _can_stack(self, *views: View) -> bool:
        """Return whether each of `views` is small enough to be stored for all iterations."""
        sizes = [max(x.buffer.nbytes, x.nbytes) for x in views if x.buffer in self._varying]
        is_small = self.iteration_count * max(sizes, default=0) <= _MAX_STACKED_BYTES
        return is_small and self._loop.until is None

    def _bind_to_trace(self, buffer: Buffer, trace: View) -> None:
        """Turn the temporary `buffer` into the current iteration's row of `trace`."""
        buffer.loop_row = LoopRow(trace, 0)
        self._row_buffers.append(buffer)
        self._stacked.add(buffer)

    def _stack_iterations(self, x: View) -> View:
        """Return the values of `x` in all iterations, stacked along a new first axis."""
        if x.buffer not in self._varying:
            return x.broadcast((self.iteration_count, *x.shape))
        if x.buffer not in self._stacked:
            if x.buffer.loop_row:
                x = self.body.copy(x, x.axis_order)
            trace = View.empty((self.iteration_count, x.buffer.nbytes), "uint8")
            trace.buffer.may_be_sparse = x.buffer.may_be_sparse
            self._bind_to_trace(x.buffer, trace)
        return self._view_all_rows(x)

    def _view_all_rows(self, x: View) -> View:
        """Extend `x`, a view of a loop row, over all iterations. The trace must not wrap."""
        assert x.buffer.loop_row
        trace, first_row = x.buffer.loop_row
        shape = (self.iteration_count, *x.shape)
        strides = (trace.strides[0], *x.strides)
        offset = trace.offset + first_row * trace.strides[0] + x.offset
        return View(trace.buffer, x.dtype, shape, strides, offset)

    def _get_stackable_operands(self, x: View) -> Sequence[View]:
        """Return (A, B) if `x` is the matrix A·B and both can be stacked, and otherwise ()."""
        op_name, operands = self.body.get_producer(x)
        return operands if op_name == "Dot" and x.ndim == 2 and self._can_stack(*operands) else ()

    def _defer_stored_matmul(self, trace: View, value: View) -> _Deferred | None:
        """If `value` is a matmul with an invariant B, compute all of `trace` after the loop."""
        operands = self._get_stackable_operands(value)
        if not operands or operands[1].buffer in self._varying:
            return None
        if trace.shape[0] != self.iteration_count or trace.dtype != value.dtype:
            return None
        return functools.partial(self.outer.matmul, *map(self._stack_iterations, operands))

    def _flatten_sum(self, x: View, max_depth: int = 10) -> list[View]:
        """Return the terms of the nested sum `x`, all with the shape and dtype of `x`."""
        op_name, terms = self.body.get_producer(x)
        is_uniform = all((term.shape, term.dtype) == (x.shape, x.dtype) for term in terms)
        if not (op_name == "Add" and is_uniform and max_depth):
            return [x]
        return [leaf for term in terms for leaf in self._flatten_sum(term, max_depth - 1)]

    def _defer_summed_matmuls(
        self,
        trace: View,
        row: View,
        value: View,
        other_values: list[View],
        deferred: dict[View, _Deferred],
    ) -> View:
        """If `value` adds matmuls to the accumulator `row`, move them to `deferred[trace]`.

        Return the rest of `value`. This requires that nothing else in the body reads `row`.
        """
        terms = self._flatten_sum(value)
        matmuls = [x for x in terms if self._get_stackable_operands(x)]
        if terms.count(row) != 1 or not matmuls:
            return value
        results = other_values + [x for x in terms if x != row]
        live_operations = eliminate_dead_code(self.body.operations, results)
        reads = [x for operation in live_operations for x in operation.reads]
        if any(x.buffer is row.buffer for x in reads + results):
            return value
        stacked_operands = [
            list(map(self._stack_iterations, self._get_stackable_operands(x))) for x in matmuls
        ]

        def add_matmuls_to_trace() -> View:
            sums = [self.outer.sum_matmuls(A, B)[None] for A, B in stacked_operands]
            return self.outer.apply_op("Add", trace.dtype, trace, *sums)

        deferred[trace] = add_matmuls_to_trace
        remaining = [x for x in terms if x not in matmuls]
        return self.body.apply_op("Add", value.dtype, *remaining) if len(remaining) > 1 else row
