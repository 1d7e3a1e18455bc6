"""`describe_plan`: a table of a compiled function's kernel calls, with the time of each."""

import copy
import ctypes
import time
from collections.abc import Generator, Sequence

import numpy as np
from pytensor.compile import Function
from pytensor.graph import Constant, Variable

from symbolic.compiler.codegen.kernels import Kernel
from symbolic.compiler.codegen.thread_pool import ThreadCountTuner
from symbolic.compiler.lowering.kernel_calls import KernelCall
from symbolic.compiler.lowering.operations import SpeculationError
from symbolic.compiler.runtime.plan import Plan
from symbolic.compiler.runtime.program import Block, Conditional, Program
from symbolic.compiler.runtime.segment import Segment

type _Values = dict[Variable, object]

_REPEAT_COUNT = 9
_CALIBRATION_TIMER_COUNT = 2  # back to back, so that the second measures a timer's overhead
_KernelCallback = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_int64
)


def describe_plan(function: Function, *arguments: object) -> str:
    """Profile `function(*arguments)`, for a function compiled with `fast_mode()`.

    Return a table with a line for each kernel call: its median time in microseconds, its task
    count, the kernel, and the shapes and Ops. A call in a loop has the total time of all
    iterations, and one in a branch that isn't taken has 0. Each node that runs in Python also has a
    line. The function runs on copies of its shared variables, so they don't change.
    """
    program = getattr(function.vm, "program", None)
    if not isinstance(program, Program):
        raise TypeError("describe_plan requires a function compiled with mode=fast_mode().")
    parameters = [parameter for parameter in function.maker.inputs if not parameter.implicit]
    if len(arguments) != len(parameters):
        raise TypeError(f"The function takes {len(parameters)} arguments, not {len(arguments)}.")
    inputs = [
        parameter.variable.type.filter(argument, parameter.strict, parameter.allow_downcast)
        for parameter, argument in zip(parameters, arguments, strict=True)
    ]
    inputs += [cell[0] for cell in function.vm.cells[len(parameters) :]]
    header = f"{'µs':>10}  {'tasks':>5}  {'kernel':<8} description"
    return "\n".join([header, *_profile_block(program, inputs)])


def _format_row(seconds: float, task_count: int | str, kernel_name: str, description: str) -> str:
    return f"{seconds * 1e6:10.1f}  {task_count:>5}  {kernel_name:<8} {description}".rstrip()


def _profile_block(block: Block, inputs: Sequence[object]) -> Generator[str, None, _Values]:
    """Run the statements of `block` on `inputs`, yield the table's rows, and return all values."""
    values = dict(zip(block.inputs, inputs, strict=True))
    for function, variables, outputs, node in block.statements:
        arguments = [v.data if isinstance(v, Constant) else values[v] for v in variables]
        if isinstance(function, Segment):
            try:
                results: Sequence[object] = yield from _profile_segment(function, arguments)
            except SpeculationError:
                fallback = function.get_fallback()
                assert isinstance(fallback, Block)
                fallback_values = yield from _profile_block(fallback, arguments)
                results = [fallback_values[v] for v in outputs]
        else:
            results = list(function(*arguments))  # also a warm-up
            start = time.perf_counter()
            function(*arguments)
            seconds = time.perf_counter() - start
            yield _format_row(seconds, "", "Python", str(node.op if node else ""))
        if isinstance(function, Conditional):
            condition, *branch_inputs = arguments
            for row in _profile_block(function.get_branch(bool(condition)), branch_inputs):
                yield f"{row} (in branch)"
        values.update(zip(outputs, results, strict=False))
    return values


def _profile_segment(
    segment: Segment, arguments: Sequence[object]
) -> Generator[str, None, list[np.ndarray]]:
    """Run the plan of `segment` on copies of its states, yield its rows, and return its results."""
    arrays = segment.convert_inputs(arguments)
    for i in segment.overwritable_indices:
        arrays[i] = copy.copy(arrays[i])
    plan = segment.build_plan(*segment.get_plan_key(arrays), inplace=True)
    if plan is None:
        raise SpeculationError
    durations, results = _time_kernel_calls(plan, arrays)
    for call, seconds in zip(plan.schedule.calls, durations, strict=True):
        yield _format_row(seconds, call.task_count, call.kernel.name, call.description)
    return results


def _time_kernel_calls(
    plan: Plan, arrays: list[np.ndarray]
) -> tuple[list[float], list[np.ndarray]]:
    """Return the median seconds of each kernel call of `plan`, and the plan's results.

    This modifies `plan`, by inserting a timer callback after each call.
    """
    seconds = np.zeros((_REPEAT_COUNT, _CALIBRATION_TIMER_COUNT + len(plan.schedule.calls)))
    hit_counts = np.zeros_like(seconds)
    last_exit_time = 0.0

    @_KernelCallback
    def record_time(argument_words: Sequence[int], task_index: int, buffer_table: int) -> int:
        nonlocal last_exit_time
        now = time.perf_counter()
        seconds[repeat, argument_words[0]] += now - last_exit_time
        hit_counts[repeat, argument_words[0]] += 1
        last_exit_time = time.perf_counter()
        return 0

    timer = Kernel("timer", ctypes.cast(record_time, ctypes.c_void_p).value or 0, {"index": False})
    calls = [KernelCall(timer, 1, "", index=index) for index in range(_CALIBRATION_TIMER_COUNT)]
    for index, call in enumerate(plan.schedule.calls, _CALIBRATION_TIMER_COUNT):
        calls += [call, KernelCall(timer, 1, "", index=index)]
    plan.encode_table(calls)
    plan.tuner = ThreadCountTuner(parallel_call_count=0)  # never tries a single thread

    initial_states = [
        (array, array.copy())
        for array, view in zip(arrays, plan.lowered.inputs, strict=True)
        if view.buffer in plan.lowered.written_inputs
    ]
    for repeat in range(_REPEAT_COUNT):  # noqa: B007  (`record_time` reads it)
        for array, initial_value in initial_states:
            array[...] = initial_value
        results = plan(arrays)
    assert results is not None
    timer_overhead = seconds[:, 1].min()
    medians = np.median(seconds - hit_counts * timer_overhead, axis=0)
    return medians[_CALIBRATION_TIMER_COUNT:].clip(0).tolist(), results
