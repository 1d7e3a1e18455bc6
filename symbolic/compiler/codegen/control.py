"""The control-flow kernels of a plan: runtime checks, jumps, loop iteration and signals."""

import ctypes

from symbolic.compiler.codegen.ir_builder import Value
from symbolic.compiler.codegen.kernels import KernelBuilder, compile_kernel
from symbolic.compiler.codegen.runner import CHECK_FAILED

NO_ERROR = -(2**63)  # the error value of a check that passes
LOOP_ROW_WORDS = 6  # the length of an entry of the loop kernel's `row_table`

# The addresses of the functions of CPython that the signal kernel takes as arguments.
SIGNAL_FUNCTIONS = {
    name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
    for name in (
        "PyGILState_Ensure",
        "PyErr_CheckSignals",
        "PyErr_GetRaisedException",
        "PyGILState_Release",
    )
}


@compile_kernel
def build_check_kernel() -> KernelBuilder:
    """Build the kernel that aborts the plan unless `error_value` is `NO_ERROR`.

    On failure it stores `check_index` and the error value in the array `report`.
    """
    builder = KernelBuilder("check")
    error_value = builder.load(builder.declare_array("error_value"))
    with builder.if_then(error_value.not_equals(NO_ERROR)):
        _emit_abort(builder, error_value)
    return builder


def _emit_abort(builder: KernelBuilder, error_value: Value) -> None:
    """Declare the arguments `report` and `check_index`, fill in `report`, and abort the plan."""
    report = builder.declare_array("report")
    builder.store(report, builder.declare_integer("check_index"))
    builder.store(report + 8, error_value)
    builder.ret(CHECK_FAILED)


@compile_kernel
def build_signal_kernel() -> KernelBuilder:
    """Build the kernel that runs Python's signal handlers once in `period` iterations of a loop.

    If a handler raises an exception, such as KeyboardInterrupt, the kernel aborts the plan as a
    check does. The error value is then an argument for `take_exception`.
    """
    builder = KernelBuilder("signals")
    iteration = builder.load(builder.declare_array("counter"))
    period = builder.declare_integer("period")
    with builder.if_then(((iteration + 1) % period).equals(0)):
        acquire, run_handlers, get_exception, release = map(
            builder.declare_integer, SIGNAL_FUNCTIONS
        )
        gil_state = builder.call_indirect(acquire)
        builder.call_indirect(run_handlers)
        exception = builder.call_indirect(get_exception)
        builder.call_indirect(release, gil_state)
        with builder.if_then(exception.not_equals(0)):
            _emit_abort(builder, exception)
    return builder


def take_exception(address: int) -> BaseException:
    """Return the exception at `address`, and release the signal kernel's reference to it."""
    exception = ctypes.cast(address, ctypes.py_object).value
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(exception))
    return exception


@compile_kernel
def build_jump_kernel() -> KernelBuilder:
    """Build the kernel that jumps by `jump` bytes unless the Boolean `condition` is true."""
    builder = KernelBuilder("jump")
    condition = builder.load(builder.declare_array("condition"), "bool")
    builder.ret(builder.select(condition, 0, builder.declare_integer("jump")))
    return builder


@compile_kernel
def build_loop_kernel() -> KernelBuilder:
    """Build the kernel that starts a loop iteration, by pointing each loop row at its memory.

    The call before the loop body passes `is_back_edge=0`, which resets `counter`. The call after
    the body passes 1, which increments it, and jumps by `jump` bytes if iterations remain and the
    Boolean `until` is false.

    `row_table` has an entry for each loop row: its buffer index, its trace's buffer index and byte
    offset, its row index at iteration 0, and the trace's length and stride. Row indices wrap.
    """
    builder = KernelBuilder("loop")
    counter = builder.declare_array("counter")
    row_table = builder.declare_array("row_table")
    row_count = builder.declare_integer("row_count")
    iteration_count = builder.declare_integer("iteration_count")
    jump = builder.declare_integer("jump")
    is_back_edge = builder.declare_integer("is_back_edge")
    until = builder.load(builder.declare_array("until"), "bool")

    iteration = (builder.load(counter) + 1) * is_back_edge
    builder.store(counter, iteration)
    entry_bytes = 8 * LOOP_ROW_WORDS
    with builder.for_range(row_table, row_table + entry_bytes * row_count, entry_bytes) as entry:
        row_buffer, trace_buffer, offset, first_row, length, stride = (
            builder.load(entry + 8 * i) for i in range(LOOP_ROW_WORDS)
        )
        trace = builder.load(builder.buffer_table + 8 * trace_buffer) + offset
        row_slot = builder.buffer_table + 8 * row_buffer
        builder.store(row_slot, trace + (first_row + iteration) % length * stride)
    builder.ret(builder.select((iteration < iteration_count) & ~until, jump, 0))
    return builder
