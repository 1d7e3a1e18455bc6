"""A circular shift as a single Op, whose gradient is the opposite shift.

`pt.roll` builds slices and a join, and its gradient builds a split and increments. From those, the
stencil compiler couldn't infer that each element reads only its neighbors.
"""

from collections.abc import Callable, Sequence

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key
from pytensor.tensor import TensorVariable

from symbolic.ops.numba_cache import hash_module_sources


class Roll(Op):
    """`Roll(shift)(x)` is `np.roll(x, shift, axis=-1)`."""

    __props__ = ("shift",)

    def __init__(self, shift: int) -> None:
        self.shift = shift

    def make_node(self, x: TensorVariable) -> Apply:
        x = pt.as_tensor(x)
        return Apply(self, [x], [x.type()])

    def perform(self, node: Apply, inputs: list[np.ndarray], outputs: list[list]) -> None:
        outputs[0][0] = np.roll(inputs[0], self.shift, axis=-1)

    def infer_shape(
        self, node: Apply, shapes: list[Sequence[Variable]]
    ) -> list[Sequence[Variable]]:
        return shapes

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        return [Roll(-self.shift)(cotangents[0])]


@register_funcify_default_op_cache_key(Roll)
def _build_numba_roll(op: Roll, **kwargs: object) -> tuple[Callable, int]:
    """Return the Numba kernel of `op`, and its cache version."""
    shift = op.shift

    @numba.njit
    def roll(x: np.ndarray) -> np.ndarray:
        k = x.shape[-1]
        out = np.empty(x.shape, x.dtype)
        if k == 0:
            return out
        input_rows, output_rows = np.ascontiguousarray(x).reshape(-1, k), out.reshape(-1, k)
        start = shift % k
        for row in range(len(input_rows)):
            source, destination = input_rows[row, : k - start], output_rows[row, start:]
            for i in range(k - start):
                destination[i] = source[i]
            for i in range(start):
                output_rows[row, i] = input_rows[row, k - start + i]
        return out

    return roll, hash_module_sources(__name__)
