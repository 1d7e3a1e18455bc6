"""An observer that divides the calls of a script's training function into epochs."""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph import ancestors
from pytensor.tensor.type import DenseTensorType

from reproductions.problems.state_names import assign_state_names
from reproductions.recording.training_function import (
    Selection,
    Training,
    describe_function,
    is_training_function,
    list_differentiated_variables,
    select_cost_output,
)
from reproductions.scripts.observer import (
    CallHook,
    Gradient,
    ObservedFunction,
    Observer,
    StopScript,
)
from reproductions.storage.manifest import Json
from reproductions.storage.runs import Record
from reproductions.sweep.epoch_record import build_epoch_record
from symbolic.graph.variables import is_float


class Recorder(Observer):
    """Records one run of a script.

    It calls `on_start` before the first step, which may replace the updates, and `on_epoch` with
    each epoch's record. The `seconds` in that record's row are those of the epoch alone.
    """

    def __init__(
        self,
        selection: Selection,
        max_epochs: int | None,
        steps_per_epoch: int | None,
        on_start: Callable[[Training], None],
        on_epoch: Callable[[Record], None],
    ) -> None:
        self._selection = selection
        self._max_epochs = max_epochs
        self._steps_per_epoch = steps_per_epoch
        self._on_start = on_start
        self._on_epoch = on_epoch
        self._gradients: list[Gradient] = []
        self._values = array("d")  # for each step of this epoch, its cost and then each scalar
        self._epoch_count = 0
        self._start_time = 0.0
        self.functions: list[ObservedFunction] = []
        self.training: Training | None = None
        self.delimiter: ObservedFunction | None = None  # the first function that ended an epoch
        self.is_stopped = False  # whether the recorder ended the script

    def observe_gradient(self, gradient: Gradient) -> None:
        self._gradients.append(gradient)

    def observe_function(self, function: ObservedFunction) -> None:
        self.functions.append(function)
        function.before_call = partial(self._classify_function, function)

    def _classify_function(self, function: ObservedFunction) -> None:
        """Set the hooks of `function`, before its first call."""
        choice, selected = self._selection.function, self.training and self.training.function
        if is_training_function(function, self.functions, self._gradients, choice, selected):
            self._start_training(function)
        elif self.training:
            if self._steps_per_epoch or function in self._step_functions:
                function.before_call = None
            else:
                function.before_call = partial(self._delimit_epoch, function)
                function.before_call()

    def _start_training(self, function: ObservedFunction) -> None:
        cost_index = select_cost_output(function, self._gradients, self._selection.cost)
        training = Training(function, cost_index, self.functions, self._gradients)
        differentiated = list_differentiated_variables(self._gradients)
        updated = {variable for compiled in self.functions for variable in compiled.updates}
        self._params = [variable for variable in differentiated if variable in updated]
        self._weights = [param.get_value() for param in self._params]
        # A function that updates a parameter, as by normalizing it, is part of a step.
        self._step_functions = [f for f in self.functions if f.updates.keys() & self._params]
        self._on_start(training)
        self.training = training
        self._record_step = self._create_step_hook(training)
        function.before_call = None
        function.after_call = self._record_first_step

    def select_state(self, training: Training) -> Json:
        """Select the variables to record, and return their `Header.state_names`.

        `on_start` must call this, after any change to the updates.
        """
        function = training.function
        # Another function may update a variable that a step reads, such as a learning rate.
        updated = [variable for compiled in self.functions for variable in compiled.updates]
        read = set(ancestors([*function.outputs, *function.updates.values()]))
        other_state = [variable for variable in updated if variable in read]
        names = assign_state_names([], [*self._params, *function.updates, *other_state])
        state = [variable for variable in names if isinstance(variable.type, DenseTensorType)]
        self._scalars = {names[v]: v for v in state if v.ndim == 0}
        self._arrays = {names[v]: v for v in state if v.ndim and is_float(v)}
        sizes = {name: v.get_value(borrow=True).size for name, v in self._arrays.items()}
        return {"scalars": list(self._scalars), "arrays": sizes}

    def _record_first_step(self, arguments: Sequence[object], result: object) -> None:
        """Start timing after the first call, which includes the compilation of the kernels."""
        assert self.training is not None
        self._start_time = time.perf_counter()
        self.training.function.after_call = self._record_step
        self._record_step(arguments, result)

    def _create_step_hook(self, training: Training) -> CallHook:
        """Return the `after_call` hook, which is optimized since a step may take microseconds."""
        values, append = self._values, self._values.append
        cost_index = None if training.function.has_single_output else training.cost_index
        cells = [variable.container.storage for variable in self._scalars.values()]
        epoch_length = (self._steps_per_epoch or 0) * (1 + len(cells))

        def record_step(arguments: Sequence[object], result: Any) -> None:
            append(result if cost_index is None else result[cost_index])
            if cells:
                for cell in cells:
                    append(cell[0])
            if epoch_length and len(values) == epoch_length:
                self.end_epoch()

        return record_step

    def _delimit_epoch(self, function: ObservedFunction) -> None:
        if self._values:
            self.delimiter = self.delimiter or function
            self.end_epoch()

    def has_diverged(self) -> bool:
        """Return whether a cost of the current epoch is not finite."""
        return bool(self._values) and not np.isfinite(self._get_steps()[:, 0]).all()

    def _get_steps(self) -> np.ndarray:
        return np.array(self._values).reshape(-1, 1 + len(self._scalars))

    def end_epoch(self) -> None:
        """Pass the steps since the last epoch, if there are any, to `on_epoch`."""
        if not self._values:
            return
        assert self.training is not None
        seconds = time.perf_counter() - self._start_time
        steps = self._get_steps()
        del self._values[:]
        self._epoch_count += 1
        previous_weights = self._weights
        self._weights = [param.get_value() for param in self._params]
        with np.errstate(all="ignore"):
            cost = float(np.mean(np.ascontiguousarray(steps[:, 0])))
        status = "ok" if math.isfinite(cost) else "diverged"
        row = {"epoch": self._epoch_count, "cost": cost, "seconds": seconds, "status": status}
        arrays = [variable.get_value(borrow=True) for variable in self._arrays.values()]
        record = build_epoch_record(
            row, steps, previous_weights, self._weights, steps[-1, 1:], arrays
        )
        self._on_epoch(record if self._params else record._replace(move=math.nan))
        # Stop only at the next step, so that the script still reports on this epoch.
        is_last = status != "ok" or self._epoch_count == self._max_epochs
        self.training.function.before_call = self._stop_script if is_last else self._start_epoch

    def _start_epoch(self) -> None:
        assert self.training is not None
        self.training.function.before_call = None
        self._start_time = time.perf_counter()

    def _stop_script(self) -> None:
        self.is_stopped = True
        raise StopScript

    def describe_epoch(self, step_count: int) -> str:
        """Return a sentence on how the first epoch, of `step_count` steps, was delimited."""
        assert self.training is not None
        calls = f"{step_count:,} call(s) of {describe_function(self.training.function)}"
        if self._steps_per_epoch:
            return f"An epoch is {calls}, as set by --steps-per-epoch."
        if self.delimiter:
            hint = " Group the calls with --steps-per-epoch." if step_count == 1 else ""
            return (
                f"An epoch ends where the script calls another function. The first had {calls}, "
                f"followed by {describe_function(self.delimiter)}.{hint}"
            )
        return (
            f"The script called no other function, so its {calls} are one epoch. "
            "Divide them with --steps-per-epoch."
        )
