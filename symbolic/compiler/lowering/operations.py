"""The intermediate representation: five kinds of operation on views, and dead code elimination."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from symbolic.compiler.codegen.scalars import ScalarFunction
from symbolic.compiler.lowering.views import Buffer, View


class SpeculationError(Exception):
    """A plan can't run its `ifelse`, so Python must select the branch. No state has changed."""


@dataclass(eq=False)
class Operation:
    inputs: list[View]
    outputs: list[View]

    @property
    def reads(self) -> list[View]:
        """The inputs, followed by the gather offsets of the inputs and outputs."""
        views = self.inputs + self.outputs
        return self.inputs + [view.gather_offsets for view in views if view.gather_offsets]


@dataclass(eq=False)
class Elementwise(Operation):
    """Applies `function` at each element. All its views have the shape of its iteration space.

    With a `reduction`, such as "Add", the output is broadcast along the reduced axes, and the
    results for each of its elements are combined in `accumulator_dtype`.
    """

    function: ScalarFunction
    reduction: str = ""
    accumulator_dtype: str = ""
    is_sequential: bool = False  # it may revisit an output element, so iteration order matters
    is_disjoint: bool = False  # its output overlaps no earlier write to the same buffer


@dataclass(eq=False)
class Matmul(Operation):
    """C = A·B, with up to two leading batch axes."""


@dataclass(eq=False)
class Check(Operation):
    """Raises `create_error(value)` unless the value of its one input is `NO_ERROR`.

    A *guard* is a check whose error is `SpeculationError`.
    """

    create_error: Callable[[int], Exception]


@dataclass(eq=False)
class Loop(Operation):
    """Repeats `body`. Its inputs and outputs are the outer views that `body` reads and writes."""

    body: list[Operation]
    iteration_count: int
    row_buffers: list[Buffer]  # each has a `loop_row`, which advances at each iteration
    until: View | None = None  # a Boolean that `body` writes, and that ends the loop if it is true


@dataclass(eq=False)
class Branch(Operation):
    """Runs one of two bodies. Its inputs and outputs are all the views that they read and write."""

    condition: View
    then_body: list[Operation]
    else_body: list[Operation]


def can_fail(operation: Operation) -> bool:
    """Return whether `operation` is or contains a `Check`, or a loop that a signal can abort."""
    if isinstance(operation, Loop):
        return operation.until is not None or any(map(can_fail, operation.body))
    if isinstance(operation, Branch):
        return any(map(can_fail, operation.then_body + operation.else_body))
    return isinstance(operation, Check)


def eliminate_dead_code(operations: list[Operation], results: Iterable[View]) -> list[Operation]:
    """Return the checks, and the operations on which they or `results` depend, in order."""
    return _keep_live_operations(operations, {view.buffer.base for view in results})


def _keep_live_operations(operations: list[Operation], live: set[Buffer]) -> list[Operation]:
    """Return the operations that write `live` buffers, and add those that they read to `live`."""
    kept: list[Operation] = []
    for operation in reversed(operations):
        if isinstance(operation, Loop):
            if operation.until:
                live.add(operation.until.buffer.base)
            previous_count = -1
            while previous_count < len(live):  # to a fixed point, for loop-carried dependencies
                previous_count = len(live)
                body = _keep_live_operations(operation.body, live)
            if body:
                kept.append(rebuild_loop(operation, body))
        elif isinstance(operation, Branch):
            then_body = _keep_live_operations(operation.then_body, live)
            else_body = _keep_live_operations(operation.else_body, live)
            if then_body or else_body:
                kept.append(build_branch(operation.condition, then_body, else_body))
                live.add(operation.condition.buffer.base)
        elif can_fail(operation) or any(y.buffer.base in live for y in operation.outputs):
            kept.append(operation)
            live.update([x.buffer.base for x in operation.reads])
    return kept[::-1]


def build_branch(condition: View, then_body: list[Operation], else_body: list[Operation]) -> Branch:
    """Return the `Branch` that runs `then_body` if the Boolean `condition` is true."""
    operations = then_body + else_body
    reads = dict.fromkeys(x for operation in operations for x in operation.reads)
    writes = dict.fromkeys(y for operation in operations for y in operation.outputs)
    return Branch([condition, *reads], list(writes), condition, then_body, else_body)


def rebuild_loop(loop: Loop, body: list[Operation]) -> Loop:
    """Return `loop` over `body`, with only the row buffers and outer views that `body` uses."""
    reads = [x for operation in body for x in operation.reads]
    writes = [y for operation in body for y in operation.outputs]
    used = {view.buffer for view in reads + writes}
    traces = {row: row.loop_row.trace for row in loop.row_buffers if row in used and row.loop_row}
    local = {y.buffer for y in writes if y.buffer not in traces}

    def get_outer_views(views: list[View]) -> list[View]:
        return list(dict.fromkeys(traces.get(x.buffer, x) for x in views if x.buffer not in local))

    inputs = get_outer_views(reads)
    outputs = get_outer_views(writes)
    return Loop(inputs, outputs, body, loop.iteration_count, list(traces), loop.until)
