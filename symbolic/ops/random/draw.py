"""The base Op of the random generators, and automatic updates of their states."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode, SharedVariable
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op, Variable
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Length, infer_static_shape

# The generators' arithmetic is written once for NumPy and JAX arrays, Numba scalars and the values
# of the code generator. These have no common type, and neither do their NumPy-like namespaces.
type Array = Any
type ArrayNamespace = Any


def register_state_update(state: SharedVariable, next_state: TensorVariable) -> None:
    """Make every compiled function that reads `state` update it to `next_state`.

    This uses `default_update`, which PyTensor deprecates. Its replacement is an explicit update
    list, and a caller who forgets that list silently draws the same numbers at every call.
    """
    if not _are_default_updates_supported():
        raise RuntimeError(
            f"PyTensor {pytensor.__version__} ignores default_update, so random numbers would "
            "repeat at every call. Install a release that symbolic-descent supports."
        )
    set_default_update(state, next_state)


def set_default_update(state: SharedVariable, next_state: TensorVariable) -> None:
    """Set `state.default_update` to `next_state`, without PyTensor's deprecation warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting default_update", DeprecationWarning)
        state.default_update = next_state


@functools.cache
def _are_default_updates_supported() -> bool:
    """Return whether the installed PyTensor still applies `default_update`."""
    call_count = pytensor.shared(np.array(0))
    set_default_update(call_count, call_count + 1)
    pytensor.function([], call_count, mode=Mode(linker="py", optimizer=None))()
    return bool(call_count.get_value() == 1)


class Draw(Op):
    """`Draw()(state, *shape)` returns a sample, and also the next state if `returns_state`."""

    dtype = "float32"
    returns_state = False

    def draw(self, xp: ArrayNamespace, state: Array, shape: Sequence[int]) -> tuple[Array, ...]:
        """Compute the outputs of the Op with `xp`, which is `numpy` or `jax.numpy`."""
        raise NotImplementedError

    def make_node(self, state: TensorVariable, *shape: Length) -> Apply:
        lengths, static_shape = infer_static_shape(shape)
        sample = pt.tensor(dtype=self.dtype, shape=static_shape)
        outputs = [sample, state.type()] if self.returns_state else [sample]
        return Apply(self, [state, *lengths], outputs)

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list]) -> None:
        values = self.draw(np, inputs[0], [int(length) for length in inputs[1:]])
        for output, value in zip(outputs, values, strict=True):
            output[0] = value

    def infer_shape(
        self, node: Apply, shapes: list[Sequence[Variable]]
    ) -> list[Sequence[Variable]]:
        return [node.inputs[1:], shapes[0]][: node.nout]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] * node.nout for _ in node.inputs]

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        return [DisconnectedType()() for _ in inputs]


def build_numba_draw(node: Apply, fill: Callable) -> Callable:
    """Return the Numba kernel of a `Draw` node.

    `fill(state, flat_sample)` must write the sample in place, and return the next state, if any.
    """
    lengths = [f"n{axis}" for axis in range(node.outputs[0].ndim)]
    source = f"""
def draw(state, {", ".join(lengths)}):
    sample = np.empty(({"".join(f"{n}.item(), " for n in lengths)}), np.{node.op.dtype})
    next_state = fill(state, sample.reshape(sample.size))
    return sample{", next_state" * node.op.returns_state}
"""
    return numba.njit(compile_numba_function_src(source, "draw", {"np": np, "fill": fill}))
