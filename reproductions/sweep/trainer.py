"""A run's compiled functions, and its state as NumPy values."""

import pickle
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pytensor
from pytensor.compile import Mode, SharedVariable
from pytensor.tensor.random.type import RandomGeneratorType

from reproductions.common.pickling import serialize_value
from reproductions.methods.step_builder import Step
from reproductions.problems.batches import check_batch_weights
from reproductions.problems.problem import BatchSplits
from reproductions.storage.checkpoint import State
from reproductions.storage.runs import Record, Row
from reproductions.sweep.epoch_record import build_epoch_record
from symbolic.compiler.epochs import build_epoch_function
from symbolic.full_batch.base import Batch, count_examples
from symbolic.graph.variables import as_list
from symbolic.updates.bits import check_bits

MAX_LISTED_BATCH_SHAPES = 4
MAX_LISTED_VARIABLES = 12


class Trainer:
    """Compiles the graphs of `step`, and trains and evaluates with them.

    It is pickled as its graphs, so a worker needs neither the rule nor the user's files.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.variables = step.variables
        self.batch_method = step.batch_method

    def __reduce__(self) -> tuple[Callable[[bytes], Trainer], tuple[bytes]]:
        graphs = [*self.step.problem.list_graphs(), *self.step.list_graphs()]
        return _deserialize_trainer, (serialize_value(self.step, graphs),)

    def get_state(self) -> State:
        """Return a copy of each shared variable's value, by name."""
        state: State = {}
        for name, variable in self.variables.items():
            value = variable.get_value()
            is_generator = isinstance(value, np.random.Generator)
            state[name] = value.bit_generator.state if is_generator else np.asarray(value)
        return state

    def set_state(self, state: State) -> None:
        """Set the shared variables to the values of `state`, matched by position."""
        for variable, value in self._map_to_variables(state).items():
            if isinstance(variable.type, RandomGeneratorType):
                variable.get_value(borrow=True).bit_generator.state = value
            else:
                variable.set_value(value)

    def compile_functions(
        self, mode: Mode, splits: BatchSplits, minibatches: Iterable[Batch]
    ) -> None:
        """Compile the training and evaluation functions with `mode`.

        Both back ends compile lazily, so this also takes one step and then restores the state.
        """
        step, problem = self.step, self.step.problem
        initial_state = self.get_state()
        options = {"mode": mode, "on_unused_input": "ignore", "allow_input_downcast": True}
        inputs = list(problem.inputs)
        if splits.get_evaluation_splits():
            self._metrics_function = pytensor.function(inputs, [*step.metrics.values()], **options)

        names = {variable: name for name, variable in self.variables.items()}
        # A weight's state name is None if it is computed from the state, as an average may be.
        self._weight_names = {key: names.get(graph) for key, graph in step.weights.items()}
        self._problem_state_names = {key: names[v] for key, v in problem.get_state().items()}
        if not all(self._weight_names.values()):
            self._weights_function = pytensor.function([], [*step.weights.values()], **options)

        if self.batch_method:
            check_batch_weights(problem, splits.batches)
            self.batch_method.mode = mode
            self.batch_method.epoch(self._select_batches(minibatches, splits.batches)[:1])
        else:
            function = pytensor.function(inputs, problem.cost, updates=step.updates, **options)
            self._epoch_function = build_epoch_function(function, list(step.scalars.values()))
            self._epoch_function(minibatches, max_steps=1)
        self.set_state(initial_state)

    def train_epoch(self, minibatches: Iterable[Batch], batches: Sequence[Batch] = ()) -> float:
        """Train for one epoch, and return its cost. A full-batch method uses `batches`."""
        column_count = 1 + len(self.step.scalars)
        if self.batch_method:
            self._step_values = np.empty((0, column_count))
            return self.batch_method.epoch(self._select_batches(minibatches, batches))
        # A row for each step: its cost, and then each scalar's value after it.
        values = np.array(self._epoch_function(minibatches), "float64")
        self._step_values = values.reshape(-1, column_count)
        check_bits(self.step.bits, "bits+ needs a rule that only flips them. Use ste+ instead")
        with np.errstate(invalid="ignore"):
            return float(np.mean(np.ascontiguousarray(self._step_values[:, 0])))

    def build_record(self, row: Row, initial_state: State, final_state: State) -> Record:
        """Return the record of the epoch just trained, given the states before and after it."""
        initial = self._map_to_variables(initial_state)
        final = self._map_to_variables(final_state)
        params = as_list(self.step.problem.params)
        return build_epoch_record(
            row,
            self._step_values,
            initial_weights=[initial[param] for param in params],
            final_weights=[final[param] for param in params],
            scalars=[final[variable] for variable in self.step.scalars.values()],
            arrays=[final[variable] for variable in self.step.arrays.values()],
        )

    def get_status(
        self, cost: float, initial_state: State, final_state: State, weights: State
    ) -> str:
        """Return the status of the epoch just trained: "ok", "diverged" or "stopped".

        A cost is computed before its step, so only the weights show that the last step diverged.
        """
        params = as_list(self.step.problem.params)
        initial = self._map_to_variables(initial_state)
        final = self._map_to_variables(final_state)
        initial_params = [initial[param] for param in params]
        if _has_diverged(initial_params, [final[param] for param in params]):
            return "diverged"
        if list(self.step.weights.values()) != params and _has_diverged(
            initial_params, [weights[name] for name in self.step.weights]
        ):
            return "diverged"
        if self.batch_method:  # it rejects a trial step whose cost isn't finite, and continues
            return "stopped" if self.batch_method.stopped else "ok"
        return "ok" if np.isfinite(cost) else "diverged"

    def compute_metrics(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Return each metric's mean over the examples of `batches`. Random states may advance."""
        batch_means = np.array([self._metrics_function(*batch) for batch in batches], "float64")
        with np.errstate(all="ignore"):
            means = np.average(batch_means, axis=0, weights=list(map(count_examples, batches)))
        metrics = dict(zip(self.step.metrics, means.tolist(), strict=True))
        if "accuracy" in metrics:
            accuracy = metrics["accuracy"] = round(metrics["accuracy"], 10)
            if accuracy < 0 or accuracy > 1:  # NaN is allowed
                raise ValueError(
                    f"The accuracy is {accuracy:g}; expected a fraction from 0 to 1. Rescale it, "
                    "or give it another name in the problem's metrics."
                )
        return metrics

    def get_evaluation_weights(self, state: State) -> dict[str, np.ndarray]:
        """Return the evaluation parameters, followed by the arrays of `Problem.get_state`.

        `state` is the current state. An array that is part of it is returned without a copy.
        """
        if all(self._weight_names.values()):
            weights = {key: state[str(name)] for key, name in self._weight_names.items()}
        else:
            arrays = map(np.asarray, self._weights_function())
            weights = dict(zip(self.step.weights, arrays, strict=True))
        return weights | {key: state[name] for key, name in self._problem_state_names.items()}

    def describe_shapes(self, batches: Iterable[Batch]) -> str:
        """Describe the shapes of `batches` and of the state, for an error message."""
        batch_shapes = list(dict.fromkeys(tuple(map(np.shape, batch)) for batch in batches))
        state = self.get_state()
        arrays = [f"{name} {value.shape}" for name, value in state.items() if np.ndim(value)]
        text = f"The shared variables are {', '.join(arrays[:MAX_LISTED_VARIABLES])}."
        if inputs := ", ".join(map(str, self.step.problem.inputs)):
            shapes = " or ".join(map(str, batch_shapes[:MAX_LISTED_BATCH_SHAPES]))
            return f"A batch of {inputs} has the shapes {shapes}. {text}"
        return text

    def _map_to_variables(self, state: State) -> dict[SharedVariable, np.ndarray]:
        return dict(zip(self.variables.values(), state.values(), strict=True))

    def _select_batches(
        self, minibatches: Iterable[Batch], batches: Sequence[Batch]
    ) -> Sequence[Batch]:
        """Return whichever of `minibatches` and `batches` the full-batch method takes."""
        assert self.batch_method is not None
        return list(minibatches) if self.batch_method.takes_minibatches else batches


def _has_diverged(initial: Sequence[np.ndarray], final: Sequence[np.ndarray]) -> bool:
    """Return whether `final` has a NaN, or more infinities than `initial` (a mask may be -inf)."""
    if all(np.isfinite(array).all() for array in final):
        return False
    if any(np.isnan(array).any() for array in final):
        return True
    return sum(np.isinf(a).sum() for a in final) > sum(np.isinf(a).sum() for a in initial)


def _deserialize_trainer(contents: bytes) -> Trainer:
    _, step = pickle.loads(contents)
    return Trainer(step)
