"""The native plan runner and worker loop, which distribute each kernel call's tasks over threads.

Scheduling is by work stealing. Each thread starts on a fixed range of the tasks, so that the same
memory stays in its cache from one kernel call to the next. It then steals from the ends of the
other threads' ranges. A sleeping or preempted thread therefore delays only a task it has started.
"""

import ctypes
import functools
import sys
from types import SimpleNamespace
from typing import NamedTuple

from symbolic.compiler.codegen.ir_builder import IRBuilder, Value
from symbolic.compiler.codegen.jit import IS_X86, compile_function
from symbolic.graph import internals

# The plan runner's status codes. Success is 0.
INPUT_MISMATCH = 1
CHECK_FAILED = 2

_MAX_PARALLEL_TASKS = 2**15
_SPINS_PER_YIELD = 512
_MAX_IDLE_SPINS = 2**15

# The byte offsets of the task queue's fields. Offset 0 holds the ticket of the current kernel
# call: its sequence number, followed by its task count in the low `_TASK_COUNT_BITS` bits.
_TASK_COUNT_BITS = 16
_CACHE_LINE = 64
_KERNEL = 8
_ARGUMENT_WORDS = 16
_BUFFER_TABLE = 24
_THREAD_COUNT = 32
_IS_RUNNING = _CACHE_LINE
_FINISHED_COUNT = 2 * _CACHE_LINE
_CLAIMS = 3 * _CACHE_LINE  # a cache line for each task: the last sequence number to claim it
TASK_QUEUE_BYTES = _CLAIMS + _MAX_PARALLEL_TASKS * _CACHE_LINE

if sys.platform == "win32":
    _sched_yield = ctypes.windll.kernel32.SwitchToThread
else:
    _sched_yield = ctypes.CDLL(None).sched_yield
SCHED_YIELD_ADDRESS = ctypes.cast(_sched_yield, ctypes.c_void_p).value or 0


class PlanHeader(NamedTuple):
    """The first int64 words of a plan's table.

    The header is followed by an `InputRecord` for each input, then by each input's (length, stride)
    pairs, and then by the kernel calls, as `KernelCall.encode` lays them out.
    """

    ndarray_type: int  # the address of `np.ndarray`
    sched_yield: int  # `SCHED_YIELD_ADDRESS`
    input_count: int
    array_count: int  # the inputs, the outputs and the workspace
    buffer_count: int  # the null address, the arrays and the loop rows
    word_count: int  # the length of the whole table


class InputRecord(NamedTuple):
    """What a plan expects of one input array."""

    dtype_number: int
    ndim: int
    flags: int  # `WRITEABLE` if the plan writes to the array, and otherwise 0
    start_offset: int  # the array's byte range, relative to its data pointer
    stop_offset: int
    checked_address: int  # the data pointer at the last successful overlap check


class StepsHeader(NamedTuple):
    """The int64 words that describe consecutive runs of one plan, each on its own arguments."""

    run_plan: int  # the result of `compile_plan_runner`
    table: int  # the address of the plan's table
    arrays: int  # the address of the plan's array objects, whose first are overwritten
    arguments: int  # the address of `argument_count` array objects for each step
    argument_count: int
    step_count: int
    sources: int  # the address of (address, byte count) pairs, to copy after each step
    source_count: int
    records: int  # the address to which those bytes are appended
    completed_count: int = 0  # an output


_INPUT_RECORD_BYTES = 8 * len(InputRecord._fields)
_SWAPPED_BYTE_ORDER = ord(">" if sys.byteorder == "little" else "<")


@functools.cache
def compile_plan_runner() -> int:
    """Compile `run_plan(table, arrays, task_queue, thread_count)`, and return its address.

    `arrays` points to the addresses of Python objects, as in a tuple. The function returns 0,
    `INPUT_MISMATCH` or `CHECK_FAILED`. Each kernel returns 0 to continue, `CHECK_FAILED` to abort,
    or a byte offset by which to jump in the table.
    """
    internals.check_offsets()
    builder = IRBuilder(argument_count=4)
    table, arrays, queue, thread_count = builder.arguments
    header = _load_struct(builder, PlanHeader, table)
    records = table + 8 * len(PlanHeader._fields)
    buffer_table = builder.allocate_stack(8 * header.buffer_count)
    builder.store(buffer_table, 0)
    first_call = _emit_bind_arrays(builder, header, records, arrays, buffer_table)
    cursor = builder.create_variable(first_call)
    _emit_overlap_check(builder, header.input_count, records, buffer_table)

    with builder.if_then(thread_count > 1):
        builder.store(queue + _BUFFER_TABLE, buffer_table)
        builder.store(queue + _THREAD_COUNT, thread_count, atomic=True)
        builder.store(queue + _IS_RUNNING, 1, atomic=True)
    status = builder.create_variable(0)
    end = table + 8 * header.word_count
    with builder.while_loop(lambda: (cursor.get() < end) & status.get().not_equals(CHECK_FAILED)):
        kernel, task_count, allows_parallel, word_count = (
            builder.load(cursor.get() + 8 * i) for i in range(4)
        )
        argument_words = cursor.get() + 32
        status.set(0)
        is_parallel = (
            allows_parallel.not_equals(0) & (task_count <= _MAX_PARALLEL_TASKS) & (thread_count > 1)
        )
        with builder.if_then(~is_parallel), builder.for_range(0, task_count) as task:
            status.set(builder.call_indirect(kernel, argument_words, task, buffer_table))
        with builder.if_then(is_parallel):
            builder.store(queue + _KERNEL, kernel)
            builder.store(queue + _ARGUMENT_WORDS, argument_words)
            _emit_parallel_call(builder, queue, task_count, thread_count, header.sched_yield)
        cursor.set(argument_words + 8 * word_count + status.get())
    with builder.if_then(thread_count > 1):
        builder.store(queue + _IS_RUNNING, 0, atomic=True)
    builder.ret(builder.select(status.get().equals(CHECK_FAILED), CHECK_FAILED, 0))
    return compile_function(builder)


@functools.cache
def compile_steps_runner() -> int:
    """Compile `run_steps(header, task_queue, thread_count)`, and return its address.

    `header` points to a `StepsHeader`. The function returns the first nonzero status, or 0.
    """
    builder = IRBuilder(argument_count=3)
    header_address, queue, thread_count = builder.arguments
    header = _load_struct(builder, StepsHeader, header_address)
    cursor = builder.create_variable(header.records)
    with builder.for_range(0, header.step_count) as step:
        arguments = header.arguments + 8 * header.argument_count * step
        with builder.for_range(0, 8 * header.argument_count, 8) as offset:
            builder.store(header.arrays + offset, builder.load(arguments + offset))
        status = builder.call_indirect(
            header.run_plan, header.table, header.arrays, queue, thread_count
        )
        with builder.if_then(status.not_equals(0)):
            builder.ret(status)
        with builder.for_range(0, header.source_count) as i:
            source, byte_count = (builder.load(header.sources + 16 * i + x) for x in (0, 8))
            with builder.for_range(0, byte_count) as offset:
                builder.store(cursor.get() + offset, builder.load(source + offset, "uint8"))
            cursor.set(cursor.get() + byte_count)
        builder.store(header_address + 8 * StepsHeader._fields.index("completed_count"), step + 1)
    return compile_function(builder)


@functools.cache
def compile_worker_loop() -> int:
    """Compile `run_worker(task_queue, thread_index, sched_yield)`, and return its address.

    It runs tasks of each published kernel call, and returns after `_MAX_IDLE_SPINS` idle spins if
    no plan is running.
    """
    builder = IRBuilder(argument_count=3)
    queue, thread_index, sched_yield = builder.arguments
    last_ticket = builder.create_variable(0)
    spin_count = builder.create_variable(0)

    def should_continue() -> Value:
        was_recently_active = spin_count.get() < _MAX_IDLE_SPINS
        return was_recently_active | builder.load(queue + _IS_RUNNING, atomic=True).not_equals(0)

    with builder.while_loop(should_continue):
        ticket = builder.load(queue, atomic=True)
        with builder.if_then(ticket.not_equals(last_ticket.get())):
            last_ticket.set(ticket)
            thread_count = builder.load(queue + _THREAD_COUNT, atomic=True)
            with builder.if_then(thread_index < thread_count):
                _emit_run_tasks(builder, queue, ticket, thread_index, thread_count)
                spin_count.set(0)
        _emit_spin_wait(builder, spin_count.get(), sched_yield)
        spin_count.set(spin_count.get() + 1)
    return compile_function(builder)


def _emit_parallel_call(
    builder: IRBuilder, queue: Value, task_count: Value, thread_count: Value, sched_yield: Value
) -> None:
    """Publish the kernel call in `queue`, run tasks as thread 0, and wait until all finish."""
    builder.store(queue + _FINISHED_COUNT, 0, atomic=True)
    sequence_number = (builder.load(queue) >> _TASK_COUNT_BITS) + 1
    ticket = sequence_number << _TASK_COUNT_BITS | task_count
    builder.store(queue, ticket, atomic=True)
    _emit_run_tasks(builder, queue, ticket, builder.constant(0), thread_count)
    spin_count = builder.create_variable(0)
    with builder.while_loop(
        lambda: builder.load(queue + _FINISHED_COUNT, atomic=True) < task_count
    ):
        _emit_spin_wait(builder, spin_count.get(), sched_yield)
        spin_count.set(spin_count.get() + 1)


def _emit_run_tasks(
    builder: IRBuilder, queue: Value, ticket: Value, thread_index: Value, thread_count: Value
) -> None:
    """Claim and run this thread's range of tasks, and then steal from the other ranges.

    A kernel call can't finish while one of its tasks is claimed, so the queue's other fields are
    read only after a successful claim.
    """
    task_count = ticket & (2**_TASK_COUNT_BITS - 1)
    sequence_number = ticket >> _TASK_COUNT_BITS
    finished_count = builder.create_variable(0)
    with builder.for_range(0, thread_count) as distance:
        owner = (thread_index + distance) % thread_count
        start, stop = ((owner + i) * task_count // thread_count for i in (0, 1))
        claimed_count = builder.create_variable(0)
        range_length = builder.create_variable(stop - start)
        with builder.while_loop(lambda: claimed_count.get() < range_length.get()):
            task = builder.select(
                distance.equals(0), start + claimed_count.get(), stop - 1 - claimed_count.get()
            )
            claim = queue + _CLAIMS + task * _CACHE_LINE
            is_claimed = builder.atomic_rmw("max", claim, sequence_number) < sequence_number
            with builder.if_then(is_claimed):
                kernel = builder.load(queue + _KERNEL)
                argument_words = builder.load(queue + _ARGUMENT_WORDS)
                buffer_table = builder.load(queue + _BUFFER_TABLE)
                builder.call_indirect(kernel, argument_words, task, buffer_table)
                finished_count.set(finished_count.get() + 1)
            # After a failed claim, other threads take the rest of this range.
            claimed_count.set(
                builder.select(is_claimed, claimed_count.get() + 1, range_length.get())
            )
    with builder.if_then(finished_count.get() > 0):
        builder.atomic_rmw("add", queue + _FINISHED_COUNT, finished_count.get())


def _emit_spin_wait(builder: IRBuilder, spin_count: Value, sched_yield: Value) -> None:
    """Emit one iteration of a spin-wait, which periodically yields to the OS scheduler."""
    if IS_X86:
        builder.call_void("llvm.x86.sse2.pause")
    with builder.if_then((spin_count % _SPINS_PER_YIELD).equals(_SPINS_PER_YIELD - 1)):
        builder.call_indirect(sched_yield)


def _emit_bind_arrays(
    builder: IRBuilder,
    header: SimpleNamespace,
    records: Value,
    arrays: Value,
    buffer_table: Value,
) -> Value:
    """Validate the inputs against `records`, and store each data pointer in `buffer_table`.

    Return the address of the first kernel call in the plan's table.
    """

    def load_int32(address: Value) -> Value:
        return builder.load(address, "int32").astype("int64")

    cursor = builder.create_variable(records + header.input_count * _INPUT_RECORD_BYTES)
    with builder.for_range(0, header.array_count) as i:
        array = builder.load(arrays + 8 * i)
        array_type = builder.load(array + internals.OBJECT_TYPE)
        _emit_reject_if(builder, array_type.not_equals(header.ndarray_type))
        builder.store(buffer_table + 8 * (i + 1), builder.load(array + internals.ARRAY_DATA))
        with builder.if_then(i < header.input_count):
            expected = _load_struct(builder, InputRecord, records + i * _INPUT_RECORD_BYTES)
            dtype = builder.load(array + internals.ARRAY_DTYPE)
            dtype_number = load_int32(dtype + internals.DTYPE_NUMBER)
            _emit_reject_if(builder, dtype_number.not_equals(expected.dtype_number))
            byte_order = builder.load(dtype + internals.DTYPE_BYTE_ORDER, "uint8")
            _emit_reject_if(builder, byte_order.equals(_SWAPPED_BYTE_ORDER))
            required_flags = expected.flags | internals.ALIGNED
            flags = load_int32(array + internals.ARRAY_FLAGS) & required_flags
            _emit_reject_if(builder, flags.not_equals(required_flags))
            ndim = load_int32(array + internals.ARRAY_NDIM)
            _emit_reject_if(builder, ndim.not_equals(expected.ndim))
            with builder.for_range(0, 8 * expected.ndim, 8) as axis_offset:
                for field in internals.ARRAY_SHAPE, internals.ARRAY_STRIDES:
                    actual = builder.load(builder.load(array + field) + axis_offset)
                    _emit_reject_if(builder, actual.not_equals(builder.load(cursor.get())))
                    cursor.set(cursor.get() + 8)
    return cursor.get()


def _emit_overlap_check(
    builder: IRBuilder, input_count: Value, records: Value, buffer_table: Value
) -> None:
    """Reject the inputs if one that the plan writes overlaps another.

    Only inputs whose data pointer has changed are checked again, and few change between calls.
    """

    def load_input(index: Value) -> tuple[SimpleNamespace, Value]:
        record = _load_struct(builder, InputRecord, records + index * _INPUT_RECORD_BYTES)
        return record, builder.load(buffer_table + 8 * index + 8)

    with builder.for_range(0, input_count) as i:
        record, address = load_input(i)
        has_moved = address.not_equals(record.checked_address)
        with builder.if_then(has_moved), builder.for_range(0, input_count) as j:
            other, other_address = load_input(j)
            starts_before_end = address + record.start_offset < other_address + other.stop_offset
            ends_after_start = other_address + other.start_offset < address + record.stop_offset
            overlaps = starts_before_end & ends_after_start & i.not_equals(j)
            _emit_reject_if(builder, overlaps & (record.flags | other.flags).not_equals(0))
    field_offset = 8 * InputRecord._fields.index("checked_address")
    with builder.for_range(0, input_count) as i:
        field = records + i * _INPUT_RECORD_BYTES + field_offset
        builder.store(field, builder.load(buffer_table + 8 * i + 8))


def _emit_reject_if(builder: IRBuilder, condition: Value) -> None:
    with builder.if_then(condition):
        builder.ret(INPUT_MISMATCH)


def _load_struct(builder: IRBuilder, layout: type[NamedTuple], address: Value) -> SimpleNamespace:
    """Load one int64 from `address` onwards for each field of `layout`."""
    fields = {name: builder.load(address + 8 * i) for i, name in enumerate(layout._fields)}
    return SimpleNamespace(**fields)
