"""Turns operations into kernel calls, with jumps for their loops and branches."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np

from symbolic.compiler.codegen.control import (
    LOOP_ROW_WORDS,
    SIGNAL_FUNCTIONS,
    build_check_kernel,
    build_jump_kernel,
    build_loop_kernel,
    build_signal_kernel,
    take_exception,
)
from symbolic.compiler.codegen.kernels import Kernel
from symbolic.compiler.lowering.elementwise import schedule_fused_group
from symbolic.compiler.lowering.fusion import fuse_operations
from symbolic.compiler.lowering.kernel_calls import KernelCall, Schedule
from symbolic.compiler.lowering.matmul import schedule_matmul
from symbolic.compiler.lowering.operations import (
    Branch,
    Check,
    Elementwise,
    Loop,
    Matmul,
    Operation,
)
from symbolic.compiler.lowering.views import Buffer, View

_ELEMENTS_PER_SIGNAL_CHECK = 2**23
_CALL_OVERHEAD = 64  # the time of an empty kernel call, in elements
_FALSE = View.from_array(np.False_)


def schedule_operations(
    schedule: Schedule, operations: list[Operation], output_buffers: Collection[Buffer]
) -> None:
    """Fuse `operations`, and append their kernel calls to `schedule`."""
    groups = fuse_operations(operations)
    group_counts: Counter[Buffer] = Counter()
    for group in groups:
        group_counts.update({x.buffer for member in group for x in member.reads + member.outputs})
    # Any other buffer is local to one fused kernel, and stays in registers.
    stored_buffers = {
        buffer
        for buffer, count in group_counts.items()
        if count > 1 or buffer in output_buffers or buffer.loop_row or buffer.index is not None
    }
    for group in groups:
        match group[0]:
            case Elementwise():
                members = [member for member in group if isinstance(member, Elementwise)]
                schedule_fused_group(schedule, members, stored_buffers)
            case Matmul(inputs=[A, B], outputs=[C]):
                schedule_matmul(schedule, A, B, C)
            case Check(inputs=[value], create_error=create_error):
                _schedule_check(schedule, build_check_kernel(), create_error, error_value=value)
            case Branch() as branch:
                _schedule_branch(schedule, branch, stored_buffers)
            case Loop() as loop:
                _schedule_loop(schedule, loop)


def _schedule_check(
    schedule: Schedule,
    kernel: Kernel,
    create_error: Callable[[int], BaseException],
    **arguments: int | View,
) -> None:
    """Append a call of `kernel`, which can abort the plan with an argument for `create_error`."""
    call = KernelCall(
        kernel,
        task_count=1,
        description="",
        report=View.from_array(schedule.error_report),
        check_index=len(schedule.error_factories),
        **arguments,
    )
    schedule.calls.append(call)
    schedule.error_factories.append(create_error)


def _schedule_body(
    schedule: Schedule, body: list[Operation], output_buffers: Collection[Buffer]
) -> Sequence[KernelCall]:
    """Append the calls of a loop's or a branch's `body`, and return them."""
    start = len(schedule.calls)
    outer_masks = schedule.masks
    schedule.masks = {}  # masks are not reused across the body's boundary
    schedule_operations(schedule, body, output_buffers)
    schedule.masks = outer_masks
    return schedule.calls[start:]


def _schedule_branch(
    schedule: Schedule, branch: Branch, output_buffers: Collection[Buffer]
) -> None:
    """Append the calls of each body of `branch`, after a jump that can skip them."""

    def append_jump(description: str, condition: View) -> KernelCall:
        call = KernelCall(build_jump_kernel(), 1, description, condition=condition, jump=0)
        schedule.calls.append(call)
        return call

    skip_then = append_jump("if", branch.condition)
    _schedule_body(schedule, branch.then_body, output_buffers)
    skip_else = append_jump("else", _FALSE)
    _schedule_body(schedule, branch.else_body, output_buffers)
    end = append_jump("end if", _FALSE)
    skip_then.jump_target = skip_else
    skip_else.jump_target = end


def _schedule_loop(schedule: Schedule, loop: Loop) -> None:
    """Append the calls of the loop's body, between two calls of the loop kernel."""
    row_table = np.zeros((len(loop.row_buffers), LOOP_ROW_WORDS), "int64")
    counter = View.empty((), "int64")
    schedule.loop_rows += zip(loop.row_buffers, row_table, strict=True)

    def append_loop_call(description: str, is_back_edge: bool) -> KernelCall:
        call = KernelCall(
            build_loop_kernel(),
            task_count=1,
            description=description,
            counter=counter,
            row_table=View.from_array(row_table),
            row_count=len(row_table),
            iteration_count=loop.iteration_count,
            jump=0,  # `encode_calls` sets it for the back edge
            is_back_edge=is_back_edge,
            until=loop.until if loop.until and is_back_edge else _FALSE,
        )
        call.extra_live_views = loop.inputs + loop.outputs
        schedule.calls.append(call)
        return call

    header = append_loop_call(f"begin, {loop.iteration_count} iterations", is_back_edge=False)
    body_calls = _schedule_body(schedule, loop.body, output_buffers=())
    if loop.until:
        period = max(1, _ELEMENTS_PER_SIGNAL_CHECK // sum(map(_estimate_work, body_calls)))
        kernel = build_signal_kernel()
        _schedule_check(
            schedule, kernel, take_exception, counter=counter, period=period, **SIGNAL_FUNCTIONS
        )
    for call in body_calls:
        call.repeat_count *= loop.iteration_count
    append_loop_call("end", is_back_edge=True).jump_target = header


def _estimate_work(call: KernelCall) -> int:
    """Return a rough measure of the time of all repetitions of `call`, in elements."""
    return call.repeat_count * (_CALL_OVERHEAD + max(view.size for view in call.views))
