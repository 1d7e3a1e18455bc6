"""Record a script's calls of compiled functions, and execute only a sample of them.

A skipped call returns the last computed result. The script thus reaches its end quickly, and its
later inputs, its evaluation and its loop bounds are recorded too.
"""

import copy
import functools
import io
import math
import sys
import time
import timeit
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, graph_inputs
from pytensor.tensor import TensorType

from reproductions.common.code_origin import is_user_file
from reproductions.common.errors import InputError, SourceLocation
from reproductions.scripts.file_rollback import roll_back_files
from reproductions.scripts.observer import ObservedFunction, Observer, StopScript
from reproductions.scripts.script import Script

MAX_SKIPPED_CALLS = 200_000
# Updated variables are stored for this many executed calls of a function, and at powers of 10.
_MAX_SNAPSHOTS = 10
# A call with new argument shapes is executed. This limits such calls if all outputs are scalars.
_MAX_SHAPES = 10
_PROJECTION = np.random.default_rng(0).standard_normal(2**16)


class Fingerprint(NamedTuple):
    """A summary of an array, for approximate comparison.

    `projection` is the dot product with a fixed random vector. The projections of two arrays
    therefore differ by about the norm of the arrays' difference.
    """

    projection: float
    norm: float
    size: int
    dtype: np.dtype


class Snapshot(NamedTuple):
    """The value of an output or an updated variable, after a call."""

    value: np.ndarray
    scale: float  # the norm of an output, or of a variable's change


class Call(NamedTuple):
    function: ObservedFunction
    number: int  # the 1-based position among the calls of `function`
    location: SourceLocation
    inputs: list[Fingerprint]  # one for each variable of `list_inputs(function)`
    source_index: int  # the index of the executed call that computed the result
    outputs: dict[Variable, Snapshot] | None = None  # None if the call was skipped
    variables: dict[Variable, Snapshot] | None = None  # None if they were not stored


class PrintedLine(NamedTuple):
    call_count: int  # the number of calls before the line was printed
    location: SourceLocation
    text: str


@dataclass
class Recording:
    filename: str
    functions: list[ObservedFunction] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    printed_lines: list[PrintedLine] = field(default_factory=list)
    is_truncated: bool = False  # whether the script was stopped at MAX_SKIPPED_CALLS
    error: str | None = None
    names: dict[Variable, str] = field(default_factory=dict)  # the names in the script's source

    def is_script_file(self, file: str) -> bool:
        return file == self.filename or is_user_file(file)

    def find_script_frames(self) -> Iterator[FrameType]:
        """Yield the script's frames on the current stack, from the innermost."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return (frame for frame in frames if self.is_script_file(frame.f_code.co_filename))


def record_script(script: Script, call_count: int, leader: Recording | None = None) -> Recording:
    """Run `script`, and execute the first `call_count` calls from each line, and a few later ones.

    With a `leader`, execute exactly the calls that it executed.
    """
    recording = Recording(str(script.path))
    with (
        roll_back_files(),
        redirect_stdout(_LineRecorder(recording)),
        _count_calls_as_seconds(recording),
    ):
        try:
            script.run(_CallRecorder(recording, call_count, leader))
        except InputError as error:
            recording.error = error.message
        except SystemExit as error:
            recording.error = f"{script.path} called exit({error.code!r})."
    return recording


def list_graphs(function: ObservedFunction) -> list[Variable]:
    """Return the outputs, the new values of the updates and the replacements of the givens."""
    values = *function.outputs, *function.updates.values(), *function.givens.values()
    return [value for value in values if isinstance(value, Variable)]


def list_inputs(function: ObservedFunction) -> list[Variable]:
    """Return the tensors among the inputs of `function`, then among its shared variables."""
    shared = [x for x in graph_inputs(list_graphs(function)) if isinstance(x, SharedVariable)]
    return [x for x in (*function.inputs, *shared) if isinstance(x.type, TensorType)]


def compute_norm(values: np.ndarray) -> float:
    """Return the Euclidean norm of the finite `values`."""
    return float(np.linalg.norm(values[np.isfinite(values)] * np.float64(1)))


def compute_fingerprint(value: object, dtype: str) -> Fingerprint:
    """Return the fingerprint of `value`, cast to `dtype`."""
    array = np.asarray(value).astype(dtype, copy=False).ravel()
    projection = squared_norm = 0.0
    for index, start in enumerate(range(0, array.size, _PROJECTION.size)):
        chunk = array[start : start + _PROJECTION.size].real.astype("float64", copy=False)
        if not math.isfinite(chunk_square := chunk.dot(chunk)):  # substitute arbitrary numbers
            chunk = np.nan_to_num(chunk, nan=0.713, posinf=1.937, neginf=-2.591).clip(-1e150, 1e150)
            chunk_square = chunk.dot(chunk)
        # Each chunk has its own weight, so that swapping two chunks changes the projection.
        projection += chunk.dot(_PROJECTION[: chunk.size]) * (2 + math.sin(index))
        squared_norm += chunk_square
    return Fingerprint(projection, math.sqrt(squared_norm), array.size, array.dtype)


class _CallRecorder(Observer):
    """Wraps each function in a `_SampledFunction`, and holds the state that those share."""

    def __init__(self, recording: Recording, call_count: int, leader: Recording | None) -> None:
        self.recording = recording
        self.call_count = call_count
        self.leader = leader
        self.skipped_count = 0
        # Each variable's current array, and the fingerprint of its last assigned value.
        self.assignments: dict[Variable, tuple[object, Fingerprint]] = {}

    def observe_function(self, function: ObservedFunction) -> None:
        self.recording.functions.append(function)
        for frame in self.recording.find_script_frames():
            for name, value in frame.f_locals.items():
                if isinstance(value, Variable):
                    self.recording.names.setdefault(value, name)
        function.run = _SampledFunction(function, self)

    def fingerprint_assignment(self, variable: SharedVariable) -> Fingerprint:
        """Return the fingerprint of the initial value of `variable`, or of its last `set_value`."""
        value = variable.get_value(borrow=True)
        if variable not in self.assignments or self.assignments[variable][0] is not value:
            self.assignments[variable] = value, compute_fingerprint(value, variable.type.dtype)
        return self.assignments[variable][1]


class _SampledFunction:
    """Records each call of `function`, and either executes or skips it."""

    def __init__(self, function: ObservedFunction, recorder: _CallRecorder) -> None:
        self._function = function
        self._recorder = recorder
        self._run = function.run
        self._inputs = list_inputs(function)
        self._counts: Counter[SourceLocation] = Counter()
        self._snapshot_count = 0
        self._results: dict[int, object] = {}  # by the index of the executed call
        self._last_indices: dict[tuple[object, ...], int] = {}  # by location and argument shapes
        self._first_inputs: list[Fingerprint] = []
        self._changed_indices: set[int] = set()

    def __call__(self, *arguments: object) -> object:
        recorder, calls = self._recorder, self._recorder.recording.calls
        if recorder.skipped_count == MAX_SKIPPED_CALLS:
            recorder.recording.is_truncated = True
            raise StopScript
        caller = sys._getframe(2)
        location = caller.f_code.co_filename, caller.f_lineno
        self._counts[location] += 1
        inputs = self._fingerprint_inputs(arguments)
        call = Call(self._function, self._counts.total(), location, inputs, len(calls))
        if recorder.leader:
            source_index, stores_variables = self._follow_leader(recorder.leader, len(calls))
        else:
            source_index, stores_variables = self._plan_call(call, arguments)
        if source_index == len(calls):
            call = self._execute_call(call, arguments, stores_variables)
        else:
            call = call._replace(source_index=source_index)
            recorder.skipped_count += 1
        calls.append(call)
        return copy.deepcopy(self._results[source_index])

    def _fingerprint_inputs(self, arguments: Sequence[object]) -> list[Fingerprint]:
        values = dict(zip(self._function.inputs, arguments, strict=True))
        with np.errstate(all="ignore"):
            return [
                self._recorder.fingerprint_assignment(x)
                if isinstance(x, SharedVariable)
                else compute_fingerprint(values[x], x.type.dtype)
                for x in self._inputs
            ]

    def _plan_call(self, call: Call, arguments: Sequence[object]) -> tuple[int, bool]:
        """Return the `source_index` for `call`, and whether to store the variables it updates."""
        self._first_inputs = self._first_inputs or call.inputs
        changed = {i for i, x in enumerate(call.inputs) if x != self._first_inputs[i]}
        has_first_change = not changed <= self._changed_indices  # such as a decayed learning rate
        self._changed_indices |= changed
        key = call.location, *(np.asarray(argument).shape for argument in arguments)
        has_new_shapes = key not in self._last_indices and (
            len(self._last_indices) < _MAX_SHAPES or any(x.ndim for x in self._function.outputs)
        )
        count = self._counts[call.location]
        is_power_of_ten = math.log10(count).is_integer()
        is_early = count <= self._recorder.call_count
        if is_early or is_power_of_ten or has_first_change or has_new_shapes:
            self._last_indices[key] = call.source_index
        source_index = self._last_indices.get(key, next(reversed(self._results), 0))
        return source_index, is_power_of_ten or self._snapshot_count < _MAX_SNAPSHOTS

    def _follow_leader(self, leader: Recording, index: int) -> tuple[int, bool]:
        """Like `_plan_call`, but as `leader` did at the call with this `index`."""
        if index < len(leader.calls):
            call = leader.calls[index]
            if call.source_index == index or call.source_index in self._results:
                return call.source_index, call.variables is not None
        return next(reversed(self._results), index), False  # the scripts differ already

    def _execute_call(
        self, call: Call, arguments: Sequence[object], stores_variables: bool
    ) -> Call:
        """Store the result of `call`, and return `call` with its snapshots."""
        function, assignments = self._function, self._recorder.assignments
        updated = [x for x in function.updates if isinstance(x.type, TensorType)]
        previous_values = {x: x.get_value() for x in updated if stores_variables}
        result = copy.deepcopy(self._run(*arguments))  # a later call may reuse its memory
        self._results[call.source_index] = result
        for x in assignments.keys() & {*self._inputs, *updated}:  # an update is no assignment
            assignments[x] = x.get_value(borrow=True), assignments[x][1]
        self._snapshot_count += stores_variables
        results = [result] if function.has_single_output else result or []
        outputs, variables = {}, {}
        with np.errstate(all="ignore"):
            for x, value in zip(function.outputs, results, strict=True):
                if isinstance(x.type, TensorType):
                    outputs[x] = Snapshot(np.asarray(value), compute_norm(np.asarray(value)))
            for x, previous in previous_values.items():
                value = np.asarray(x.get_value())
                change = value * 1.0 - previous if value.shape == previous.shape else value
                variables[x] = Snapshot(value, compute_norm(np.asarray(change)))
        return call._replace(outputs=outputs, variables=variables if stores_variables else None)


class _LineRecorder(io.StringIO):
    """A replacement for stdout, which appends to `recording.printed_lines`."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        self._is_line_open = False

    def write(self, text: str) -> int:
        lines, call_count = self._recording.printed_lines, len(self._recording.calls)
        frame = next(self._recording.find_script_frames(), sys._getframe())
        for part in text.splitlines(keepends=True):
            if self._is_line_open and lines[-1].call_count == call_count:
                lines[-1] = lines[-1]._replace(text=lines[-1].text + part)
            else:
                location = frame.f_code.co_filename, frame.f_lineno
                lines.append(PrintedLine(call_count, location, part))
            self._is_line_open = not part.endswith(("\n", "\r"))
        return len(text)


@contextmanager
def _count_calls_as_seconds(recording: Recording) -> Iterator[None]:
    """Give the script a deterministic clock, so that the durations that it prints are equal."""
    read_counts: Counter[int] = Counter()  # by call count

    def wrap_clock(clock: Callable[[], float]) -> Callable[[], float]:
        @functools.wraps(clock)
        def read_clock() -> float:
            if not recording.is_script_file(sys._getframe(1).f_code.co_filename):
                return clock()
            call_count = len(recording.calls)
            read_counts[call_count] += 1
            # Successive readings differ, since a script may divide by a duration.
            return call_count + 1e-12 * (1 + call_count) * read_counts[call_count]

        return read_clock

    clocks = [(time, name) for name in ("time", "perf_counter", "process_time", "monotonic")]
    with ExitStack() as stack:
        for module, name in [*clocks, (timeit, "default_timer")]:
            stack.enter_context(patch.object(module, name, wrap_clock(getattr(module, name))))
        yield
