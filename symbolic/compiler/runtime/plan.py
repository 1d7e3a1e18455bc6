"""A plan: the kernel calls for one set of input layouts, encoded for the native plan runner."""

import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from symbolic.compiler.codegen.control import take_exception
from symbolic.compiler.codegen.runner import (
    CHECK_FAILED,
    INPUT_MISMATCH,
    SCHED_YIELD_ADDRESS,
    InputRecord,
    PlanHeader,
    StepsHeader,
    compile_plan_runner,
)
from symbolic.compiler.codegen.thread_pool import (
    ThreadCountTuner,
    get_plan_runner,
    get_steps_runner,
    thread_pool,
)
from symbolic.compiler.lowering.kernel_calls import KernelCall, encode_calls
from symbolic.compiler.lowering.memory import (
    ALIGNMENT,
    allocate_temporaries,
    assign_loop_rows,
    check_bounds,
)
from symbolic.compiler.lowering.operations import SpeculationError
from symbolic.compiler.lowering.planner import LoweredSubgraph
from symbolic.compiler.lowering.views import View
from symbolic.graph.internals import TUPLE_ITEMS, WRITEABLE

_MAX_RETAINED_WORKSPACE_BYTES = 512 << 20

type Commit = Callable[[], object]  # implemented in C, and returns a false value
type _RunPlan = Callable[[int, int], int]  # from (task queue address, thread count) to a status


class _Workspace(threading.local):
    """The memory of temporary buffers. They never outlive a call, so a thread's plans share it."""

    memory = np.empty(0, "uint8")

    def get_memory(self, nbytes: int) -> np.ndarray:
        """Return a block of at least `nbytes`, and retain it unless it is very large."""
        memory = self.memory
        if len(memory) < nbytes:
            memory = _allocate_aligned(nbytes)
            if nbytes <= _MAX_RETAINED_WORKSPACE_BYTES:
                self.memory = memory
        return memory


_workspace = _Workspace()


def _allocate_aligned(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + ALIGNMENT, "uint8")
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


class Plan:
    """An executable `LoweredSubgraph`.

    Its buffer table has the null address, the inputs, the outputs, the workspace and the loop rows.
    """

    def __init__(self, lowered: LoweredSubgraph) -> None:
        self.lowered = lowered
        self.schedule = lowered.schedule
        self.out_of_place_updates = lowered.out_of_place_updates
        check_bounds(self.schedule, [*lowered.inputs, *lowered.outputs])

        for index, output in enumerate(lowered.outputs, 1 + len(lowered.inputs)):
            output.buffer.index = index
        self._output_allocators = [_create_allocator(output) for output in lowered.outputs]
        self._shape_only_outputs = [
            np.broadcast_to(np.zeros((), y.dtype), y.shape) for y in lowered.shape_only_outputs
        ]
        self._array_count = len(lowered.inputs) + len(lowered.outputs) + 1
        self._workspace_bytes = allocate_temporaries(self.schedule, self._array_count)
        assign_loop_rows(self.schedule, first_index=self._array_count + 1)
        # A signal handler could run another plan, which would overwrite the thread's workspace.
        runs_handlers = take_exception in self.schedule.error_factories
        self._get_memory = _allocate_aligned if runs_handlers else _workspace.get_memory

        calls = self.schedule.calls
        parallel_call_count = sum(call.repeat_count for call in calls if call.is_parallel)
        self.tuner = ThreadCountTuner(parallel_call_count) if parallel_call_count else None
        self._runner = get_plan_runner()
        self.encode_table(calls)

    def encode_table(self, calls: Sequence[KernelCall]) -> None:
        """Build the table that the plan runner reads, with `calls` as its kernel calls."""
        inputs = self.lowered.inputs
        words: list[int] = []
        for x in inputs:
            flags = WRITEABLE if x.buffer in self.lowered.written_inputs else 0
            dtype_number = np.dtype(x.dtype).num
            words += InputRecord(dtype_number, x.ndim, flags, *x.byte_bounds, checked_address=0)
        for x in inputs:
            for length, stride in zip(x.shape, x.strides, strict=True):
                words += length, stride
        words += encode_calls(calls)
        header = PlanHeader(
            ndarray_type=id(np.ndarray),
            sched_yield=SCHED_YIELD_ADDRESS,
            input_count=len(inputs),
            array_count=self._array_count,
            buffer_count=1 + self._array_count + len(self.schedule.loop_rows),
            word_count=len(PlanHeader._fields) + len(words),
        )
        self._table = np.array([*header, *words], "int64")
        self._table_address = self._table.ctypes.data

    def __call__(
        self,
        inputs: Sequence[object],
        prepare_commit: Callable[[list[np.ndarray]], Commit] | None = None,
    ) -> list[np.ndarray] | None:
        """Return the shape-only outputs and then the outputs, or None if `inputs` don't match.

        If the plan succeeds, the result of `prepare_commit(outputs)` is called with no Python
        bytecode in between, so that a KeyboardInterrupt can't separate the two.
        """
        outputs = [allocate() for allocate in self._output_allocators]
        arrays = (*inputs, *outputs, self._get_memory(self._workspace_bytes))
        address = id(arrays) + TUPLE_ITEMS
        if not (prepare_commit or self.tuner):
            status = self._runner(self._table_address, address, 0, 1)
        else:
            run: _RunPlan = functools.partial(self._runner, self._table_address, address)
            if prepare_commit:
                run = functools.partial(_run_and_commit, run, prepare_commit(outputs))
            status = _run_with_tuner(run, self.tuner) if self.tuner else run(0, 1)
        if not status:
            return self._shape_only_outputs + outputs
        if status == INPUT_MISMATCH:
            return None
        raise self._create_error()

    def run_steps(
        self,
        batches: Sequence[Sequence[object]],
        states: Sequence[object],
        watched: Sequence[np.ndarray],
    ) -> list[tuple[float | np.ndarray, ...]]:
        """Run the plan on `[*batch, *states]` for each of `batches`, in one native call.

        Stop before a batch that doesn't match the plan or fails a guard. Return a tuple for each
        step that ran, with the outputs and then the values of `watched`. All of those must be
        C-contiguous, the batches must have equal lengths, and all updates must be in place.
        """
        arguments = tuple(itertools.chain.from_iterable(batches))
        argument_count = len(arguments) // len(batches)
        outputs = [allocate() for allocate in self._output_allocators]
        memory = self._get_memory(self._workspace_bytes)
        arrays = [*[None] * argument_count, *states, *outputs, memory]
        assert len(arrays) == self._array_count
        array_addresses = np.array(list(map(id, arrays)), "int64")
        sources = [*outputs, *watched]
        source_table = np.array([(x.ctypes.data, x.nbytes) for x in sources], "int64")
        records = np.empty(len(batches), [("", x.dtype, x.shape) for x in sources])
        header = StepsHeader(
            run_plan=compile_plan_runner(),
            table=self._table_address,
            arrays=array_addresses.ctypes.data,
            arguments=id(arguments) + TUPLE_ITEMS,
            argument_count=argument_count,
            step_count=len(batches),
            sources=source_table.ctypes.data,
            source_count=len(sources),
            records=records.ctypes.data,
        )
        words = np.array(header, "int64")
        run = functools.partial(get_steps_runner(), words.ctypes.data)
        status = _run_with_tuner(run, self.tuner, len(batches)) if self.tuner else run(0, 1)
        if status == CHECK_FAILED:
            error = self._create_error()
            if not isinstance(error, SpeculationError):
                raise error
        return records[: StepsHeader(*words).completed_count].tolist()

    def _create_error(self) -> BaseException:
        """Return the error of the check that aborted the last run."""
        check_index, error_value = self.schedule.error_report.tolist()
        create_error = self.schedule.error_factories[check_index]
        # A check can run before a guard, on the values of a branch that isn't taken.
        if create_error is not take_exception and SpeculationError in self.schedule.error_factories:
            return SpeculationError()
        return create_error(error_value)


def _run_with_tuner(run: _RunPlan, tuner: ThreadCountTuner, step_count: int = 1) -> int:
    """Call `run` on the thread count that `tuner` has chosen, and report the time to `tuner`."""
    start = time.perf_counter()
    status = thread_pool.run(run) if tuner.is_parallel else run(0, 1)
    if not status:
        tuner.record_time((time.perf_counter() - start) / step_count)
    return status


def _run_and_commit(run: _RunPlan, commit: Commit, task_queue: int, thread_count: int) -> int:
    """Return the status of `run`, after calling `commit` if it is 0. C code chains the calls."""
    calls = [functools.partial(run, task_queue, thread_count), commit]
    return next(filter(None, map(operator.methodcaller("__call__"), calls)), 0)


def _create_allocator(view: View) -> Callable[[], np.ndarray]:
    """Return a function that allocates an uninitialised array with the layout of `view`."""
    if view.has_same_layout(View.empty(view.shape, view.dtype)):
        return functools.partial(np.empty, view.shape, np.dtype(view.dtype))
    storage_shape = view.dimshuffle(view.axis_order).shape
    axes = np.argsort(view.axis_order).tolist()
    return lambda: np.empty(storage_shape, view.dtype).transpose(axes)


@functools.cache
def raise_mmap_threshold() -> None:
    """Free one large block, after which glibc's malloc keeps smaller blocks for reuse.

    It would otherwise return each output to the OS, and page-fault it in again on the next call.
    """
    np.empty(31 << 20, np.uint8)
