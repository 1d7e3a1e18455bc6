"""The base class of the full-batch methods, and helpers for their batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
from numpy.typing import ArrayLike
from pytensor.compile import Mode, SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.compiler.mode import fast_mode
from symbolic.graph.variables import Tensors, Updates, as_list, get_widest_dtype
from symbolic.updates.decorator import validate_params

Batch = Sequence[Any]  # a value for each symbolic input of the cost
CompiledFunction = Callable[..., list[np.ndarray]]
MAX_FAILURES = 2


def compute_dot_product(a: np.ndarray, b: np.ndarray) -> float:
    """Return a·b without BLAS, whose threads compete with the graph's and can change rounding."""
    return float(np.einsum("i,i", a, b))


def count_examples(batch: Batch) -> int:
    """Return the length of the first input in `batch`, or 1 if that is a scalar or is absent."""
    return len(batch[0]) if len(batch) and np.ndim(batch[0]) else 1


def check_batches(batches: Sequence[Batch], inputs: Sequence[TensorVariable]) -> None:
    """Raise an error unless there are `batches`, each nonempty and with a value for each input."""
    if not len(batches):
        raise ValueError("There are no batches: pass [()] for a cost with no inputs.")
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != len(inputs):
            raise TypeError(
                f"Each batch must be a tuple of {len(inputs)} value(s), one for each of "
                "`inputs`: for example, inputs=[X, Y] and batches=[(images, labels), ...]."
            )
        if not count_examples(batch):
            raise ValueError("A batch is empty, so its mean cost is undefined: remove it.")


class FullBatchMethod(ABC):
    """An optimizer that treats `params` as one vector, and `cost` as a mean over batches.

    `state` lists the shared variables that persist between epochs, other than the parameters and
    the random states of the cost. Their shapes are fixed, and their initial values don't depend on
    the parameters. Copying their values therefore resumes a run exactly, or starts a new one. If
    the caller assigns only the parameters, the search restarts from the new values.
    """

    takes_minibatches = False  # whether an iteration uses only a subset of the batches

    def __init__(
        self, cost: TensorVariable, params: Tensors, inputs: Tensors, mode: Mode | str | None
    ) -> None:
        self.params = validate_params(cost, params)
        self.cost = cost
        self.inputs = as_list(inputs)
        self.mode = mode
        self.dtype = get_widest_dtype(self.params)
        self.state: list[SharedVariable] = []
        self._shapes = [p.get_value(borrow=True).shape for p in self.params]
        self._end_offsets = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes])
        self._is_compiled = False
        self._consecutive_failures = self._add_state("failures", 0)
        self._last_position = self._add_state("last_position", self._create_zero_vector())

    @property
    def stopped(self) -> bool:
        """Whether the search has ended, so that further epochs leave these parameters unchanged."""
        return self._has_failed() and not self._is_position_modified()

    def compile(self) -> None:
        """Compile the method's functions, unless they are already compiled."""
        if not self._is_compiled:
            self.mode = self.mode or fast_mode()
            self._compile_functions()
            self._is_compiled = True

    def epoch(self, batches: Sequence[Batch] = ((),)) -> float:
        """Run one pass over `batches`, and return the cost of the epoch.

        A batch is a tuple of values for `inputs`. Every epoch must receive the same batches.
        """
        check_batches(batches, self.inputs)
        self.compile()
        if self._is_position_modified():
            self._consecutive_failures.set_value(0)
            self._restart_search()
        with np.errstate(all="ignore"):  # a trial step may overflow, and is then rejected
            cost = self._run_epoch(batches)
        self._last_position.set_value(self._get_position(), borrow=True)
        return cost

    @abstractmethod
    def _compile_functions(self) -> None:
        """Compile the functions that `_run_epoch` calls."""

    @abstractmethod
    def _restart_search(self) -> None:
        """Discard the state that refers to previous values of the parameters."""

    @abstractmethod
    def _run_epoch(self, batches: Sequence[Batch]) -> float:
        """Run one pass over the validated `batches`, and return the cost of the epoch."""

    def _has_failed(self) -> bool:
        return bool(self._consecutive_failures.get_value() >= MAX_FAILURES)

    def _is_position_modified(self) -> bool:
        """Return whether the parameters have been assigned new values since the last epoch."""
        last_position = self._last_position.get_value(borrow=True)
        return not np.array_equal(self._get_position(), last_position, equal_nan=True)

    def _compile_batch_function(
        self,
        extra_inputs: list[TensorVariable],
        outputs: list[TensorVariable],
        updates: Updates | None = None,
    ) -> CompiledFunction:
        """Compile a function whose arguments are a batch's values and then `extra_inputs`."""
        return pytensor.function(
            [*self.inputs, *extra_inputs],
            outputs,
            updates=updates,
            mode=self.mode,
            on_unused_input="ignore",
            allow_input_downcast=True,
        )

    def _add_state(self, name: str, value: ArrayLike) -> SharedVariable:
        """Append a new shared variable to `state`, and return it. Checkpoints store its `name`."""
        variable = pytensor.shared(np.asarray(value), name=name, borrow=True)
        self.state.append(variable)
        return variable

    def _create_zero_vector(self) -> np.ndarray:
        return np.zeros(self._end_offsets[-1], self.dtype)

    def _split_vector(self, vector: np.ndarray) -> list[np.ndarray]:
        """Return views of the flat `vector`, with the shapes of the parameters."""
        parts = np.split(vector, self._end_offsets[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _get_position(self) -> np.ndarray:
        """Return the values of the parameters as one flat vector."""
        return np.concatenate([np.ravel(p.get_value(borrow=True)) for p in self.params])

    def _set_position(self, vector: np.ndarray) -> None:
        """Assign the flat `vector` to the parameters."""
        for p, part in zip(self.params, self._split_vector(vector), strict=True):
            p.set_value(part.astype(p.dtype), borrow=True)
