"""Runs a compiled training step on every batch of an epoch, with either back end."""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np
from pytensor.compile import Function, SharedVariable
from pytensor.tensor import TensorType

from symbolic.compiler.jax.epochs import Batch, Batches, JaxEpoch
from symbolic.compiler.jax.mode import JaxLinker
from symbolic.compiler.mode import FastFunction

# Python handles Ctrl-C between chunks of batches, and holds only one chunk of a generator.
_CHUNK_SECONDS = 0.01
_MAX_CHUNK_LENGTH = 4096

type _Record = Sequence[float | np.ndarray]  # a step's output, and then the watched scalars


def build_epoch_function(
    step: Function, watched: Sequence[SharedVariable] = ()
) -> Callable[..., Sequence[float | np.ndarray]]:
    """Return `run_epoch(batches, max_steps=None)`, which calls `step` on each batch.

    `run_epoch` returns a flat list: for each batch, the one output of `step`, then the new value of
    each `watched` scalar. `max_steps` limits the number of steps. With `max_steps=1`, it compiles
    for such `batches` at the cost of one step.
    """
    has_only_tensor_inputs = all(
        isinstance(spec.variable.type, TensorType) for spec in step.maker.inputs
    )
    if isinstance(step.maker.linker, JaxLinker) and has_only_tensor_inputs:
        return JaxEpoch(step, watched)
    return _ChunkedEpoch(step, watched)


class _ChunkedEpoch:
    """Runs consecutive batches in one native call for as long as they match the last plan.

    Any other batch takes an ordinary call of `step`, which selects the plan for the next ones. If a
    step raises an error, the shared variables keep the updates of the steps before it.
    """

    def __init__(self, step: Function, watched: Sequence[SharedVariable]) -> None:
        self._step = step
        self._watched_cells = [variable.container.storage for variable in watched]
        self._chunk_length = 1

    def __call__(self, batches: Batches, max_steps: int | None = None) -> list[float | np.ndarray]:
        remaining = itertools.islice(batches, max_steps)
        pending: list[Batch] = []
        values: list[float | np.ndarray] = []
        while True:
            pending += itertools.islice(remaining, max(0, self._chunk_length - len(pending)))
            if not pending:
                return values
            start = time.perf_counter()
            records = self._run_chunk(pending[: self._chunk_length])
            steps_per_second = len(records) / (time.perf_counter() - start)
            limit = min(2 * self._chunk_length, _MAX_CHUNK_LENGTH)
            self._chunk_length = max(1, min(int(steps_per_second * _CHUNK_SECONDS), limit))
            values += itertools.chain.from_iterable(records)
            del pending[: len(records)]

    def _run_chunk(self, chunk: list[Batch]) -> Sequence[_Record]:
        """Take a step on each of the first batches of `chunk`, and on at least one."""
        step = self._step
        if (
            isinstance(step, FastFunction)
            and step.matched_plan
            and step.unpack_single
            and step.outputs[0].variable.ndim <= 1  # so that it is C-contiguous
            and set(map(len, chunk)) == {step.argument_count}
        ):
            watched = [np.asarray(cell[0]) for cell in self._watched_cells]
            if records := step.matched_plan.run_steps(chunk, step.get_states(), watched):
                if len(records) < len(chunk):
                    step.matched_plan = None
                return records
        output = step(*chunk[0])
        return [[output, *(float(cell[0]) for cell in self._watched_cells)]]
