"""Runs a whole epoch in one call of a compiled JAX function."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from pytensor.compile import Function, SharedVariable
from pytensor.link.basic import Container
lazy import jax
lazy import jax.numpy as jnp

from symbolic.compiler.jax.faults import NO_FAULT, Array, Faults

type Batch = Sequence[ArrayLike]
type Batches = Iterable[Batch]
# The step's index, the recorded values, the values of the shared variables, and the faults.
type _Carry = tuple[Array | int, list[jax.Array], list[Array], Faults]


class JaxEpoch:
    """Runs each group of consecutive batches of one shape as one JAX call.

    The batches stay on the device from one epoch to the next. An epoch that raises an error
    changes no shared variable.
    """

    def __init__(self, step: Function, watched: Sequence[SharedVariable]) -> None:
        shared_variables = step.get_shared()
        input_count = len(step.input_storage) - len(shared_variables)
        self._step = step.vm.compiled
        self._input_containers = step.input_storage[:input_count]
        self._shared_containers = step.input_storage[input_count:]
        # From the index of a shared variable to that of the output that updates it.
        self._updates = {
            input_index - input_count: output_index
            for output_index, input_index in step.maker.fgraph.update_mapping.items()
        }
        self._watched_indices = [shared_variables.index(variable) for variable in watched]
        self._column_dtypes = [v.dtype for v in [step.maker.fgraph.outputs[0], *watched]]
        self._batches: list[Batch] = []
        self._groups: list[tuple[int, list[Array]]] = []
        self._run_group = jax.jit(self._trace_group, static_argnums=0)

    def __call__(self, batches: Batches, max_steps: int | None = None) -> list[float]:
        """Take a step on each batch, or on the first `max_steps` batches of each group."""
        self._load_batches(list(batches))
        state = [container.storage[0] for container in self._shared_containers]
        outputs = []
        for batch_count, stacks in self._groups:
            step_count = min(batch_count, max_steps or batch_count)
            columns, state, faults = self._run_group(batch_count, step_count, stacks, state)
            faults.raise_first()
            outputs += list(np.stack([np.asarray(c)[:step_count] for c in columns], axis=1).flat)
        for i in self._updates:
            self._shared_containers[i].storage[0] = state[i]
        return outputs

    def _trace_group(
        self, batch_count: int, step_count: Array, stacks: list[Array], state: list[Array]
    ) -> tuple[list[Array], list[Array], Faults]:
        """Take `step_count` steps, or stop after the first that has a fault."""

        def should_continue(carry: _Carry) -> Array:
            t, _, _, faults = carry
            return (t < step_count) & (faults.codes == NO_FAULT).all()

        def run_step(carry: _Carry) -> _Carry:
            t, columns, state, _ = carry
            results, faults = self._step([*(stack[t] for stack in stacks), *state])
            state = [
                results[self._updates[i]] if i in self._updates else value
                for i, value in enumerate(state)
            ]
            row = [results[0], *(state[i] for i in self._watched_indices)]
            columns = [column.at[t].set(x) for column, x in zip(columns, row, strict=True)]
            return t + 1, columns, state, faults

        _, faults = self._step.eval_shape([*(stack[0] for stack in stacks), *state])
        no_faults = Faults(np.full(faults.codes.shape, NO_FAULT), faults.factories)
        columns = [jnp.zeros(batch_count, dtype) for dtype in self._column_dtypes]
        return jax.lax.while_loop(should_continue, run_step, (0, columns, state, no_faults))[1:]

    def _load_batches(self, batches: list[Batch]) -> None:
        """Copy the batches to the device, unless they are the arrays that it already has."""
        if _identify_arrays(batches) == _identify_arrays(self._batches):
            return
        self._batches, self._groups = [], []
        groups = []
        for _, group in itertools.groupby(batches, key=lambda batch: list(map(np.shape, batch))):
            group_batches = list(group)
            arguments = zip(self._input_containers, zip(*group_batches, strict=True), strict=True)
            stacks = [
                jax.device_put(np.stack([_convert_argument(container, x) for x in values]))
                for container, values in arguments
            ]
            groups.append((len(group_batches), stacks))
        self._batches, self._groups = batches, groups


def _identify_arrays(batches: Batches) -> list[list[object]]:
    """Return the address, shape and dtype of each array in `batches`, or else its `id`."""
    return [[getattr(x, "__array_interface__", id(x)) for x in batch] for batch in batches]


def _convert_argument(container: Container, value: ArrayLike) -> np.ndarray:
    """Convert `value` as a call of the function would, but never truncate it to an integer."""
    with np.errstate(invalid="ignore"):
        array = container.type.filter(value, container.strict, container.allow_downcast)
    if array.dtype.kind in "iub" and not np.array_equal(array, value):
        raise TypeError(
            f"Input {container.name} has dtype {array.dtype}, which can't represent the "
            f"{np.asarray(value).dtype} values of a batch."
        )
    return array
