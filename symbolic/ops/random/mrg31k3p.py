"""The generator MRG31k3p (L'Ecuyer and Touzin, 2000), run on many substreams at once.

    x[n] = (2²²·x[n−2] + (2⁷ + 1)·x[n−3])   mod M1
    y[n] = (2¹⁵·y[n−1] + (2¹⁵ + 1)·y[n−3])  mod M2
    u[n] = ((x[n] − y[n]) mod M1, with M1 in place of 0) / 2³¹

A state has a column for each substream, which holds the last three x and then the last three y,
the newest first. Element i of a sample comes from substream i modulo the number of substreams.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numba
import numpy as np
from numba.extending import register_jitable
from pytensor.graph import Apply
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

from symbolic.ops.numba_cache import hash_module_sources
from symbolic.ops.random.draw import Array, ArrayNamespace, Draw, build_numba_draw

M1, M2 = 2**31 - 1, 2**31 - 21069
_MODULI = np.array([M1, M2], "uint64")[:, None, None]
_TRANSITION_MATRICES = np.array(
    [[[0, 2**22, 2**7 + 1], [1, 0, 0], [0, 1, 0]], [[2**15, 0, 2**15 + 1], [1, 0, 0], [0, 1, 0]]],
    "uint64",
)
# In float32, M1/2³¹ would round to 1, so Theano scaled by the next smaller number.
_SCALES = {"float64": np.float64(2.0**-31), "float32": np.nextafter(np.float32(2.0**-31), 0)}


@functools.cache
def _compute_jump_matrices(power: int) -> np.ndarray:
    """Return the two matrices that advance x and y by 2^`power` steps."""
    if power == 0:
        return _TRANSITION_MATRICES
    half_jump = _compute_jump_matrices(power - 1)
    return half_jump @ half_jump % _MODULI  # a sum of three products fits in 64 bits


def jump_ahead(state: np.ndarray, power: int) -> np.ndarray:
    """Return `state` advanced by 2^`power` steps."""
    jumped = _compute_jump_matrices(power) @ state.reshape(2, 3, -1).astype("uint64") % _MODULI
    return jumped.reshape(state.shape).astype("uint32")


def create_substreams(start: np.ndarray, substream_count: int) -> np.ndarray:
    """Return the state of `substream_count` substreams, 2⁷² steps apart, the first at `start`."""
    state = start.reshape(6, 1)
    for doubling in range((substream_count - 1).bit_length()):
        state = np.hstack([state, jump_ahead(state, 72 + doubling)])
    return state[:, :substream_count].copy()


@register_jitable
def _add_modulo(a: Array, b: Array, modulus: int, xp: ArrayNamespace) -> Array:
    """Return (a + b) mod `modulus`, where a + b < 2·`modulus`."""
    total = xp.uint32(a + b)
    # If total < modulus, the unsigned difference wraps around, so the minimum is total.
    return xp.minimum(total, xp.uint32(total - xp.uint32(modulus)))


@register_jitable
def _shift_modulo(a: Array, bit_count: int, modulus: int, xp: ArrayNamespace) -> Array:
    """Return a·2^`bit_count` mod `modulus`, using 2³¹ ≡ 2³¹ − `modulus` for the high bits."""
    low = (a << xp.uint32(bit_count)) & xp.uint32(M1)
    overflow = a >> xp.uint32(31 - bit_count)
    return _add_modulo(low, overflow * xp.uint32(2**31 - modulus), modulus, xp)


@register_jitable
def _compute_next_values(
    x2: Array, x3: Array, y1: Array, y3: Array, xp: ArrayNamespace
) -> tuple[Array, Array, Array]:
    """Return x[n], y[n] and u[n]·2³¹ from x[n−2], x[n−3], y[n−1] and y[n−3]."""
    x = _add_modulo(_shift_modulo(x2, 22, M1, xp), _shift_modulo(x3, 7, M1, xp), M1, xp)
    x = _add_modulo(x, x3, M1, xp)
    y = _add_modulo(_shift_modulo(_add_modulo(y1, y3, M2, xp), 15, M2, xp), y3, M2, xp)
    return x, y, xp.int32(_add_modulo(x, xp.uint32(M1 - 1) - y, M1, xp) + xp.uint32(1))


def advance_substreams(state: Array, dtype: str, xp: ArrayNamespace) -> list[Array]:
    """Return the next number of each substream, followed by the six rows of the next state."""
    x1, x2, x3, y1, y2, y3 = state
    x, y, number = _compute_next_values(x2, x3, y1, y3, xp)
    return [number.astype(dtype) * _SCALES[dtype], x, x1, x2, y, y1, y2]


class MRGUniform(Draw):
    """`MRGUniform(dtype)(state, *shape)` returns a sample in (0, 1), and the next state."""

    __props__ = ("dtype",)
    returns_state = True

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def draw(self, xp: ArrayNamespace, state: Array, shape: Sequence[int]) -> tuple[Array, ...]:
        size = math.prod(shape)
        substream_count = state.shape[1]
        chunks = [xp.zeros(0, self.dtype)]
        for start in range(0, size, substream_count):
            numbers, *rows = advance_substreams(state[:, : size - start], self.dtype, xp)
            state = xp.hstack([xp.stack(rows), state[:, size - start :]])
            chunks.append(numbers)
        return xp.concatenate(chunks).reshape(shape), state.copy()


@register_funcify_default_op_cache_key(MRGUniform)
def _build_numba_uniform(op: MRGUniform, node: Apply, **kwargs: object) -> tuple[Callable, int]:
    """Return the Numba kernel of `node`, and its cache version."""
    scale = _SCALES[op.dtype]
    float_type = np.dtype(op.dtype).type

    @numba.njit
    def fill(state: np.ndarray, sample: np.ndarray) -> np.ndarray:
        state = state.copy()
        substream_count = state.shape[1]
        x1, x2, x3, y1, y2, y3 = state[0], state[1], state[2], state[3], state[4], state[5]
        for start in range(0, len(sample), substream_count):
            chunk = sample[start : start + substream_count]
            for i in range(len(chunk)):
                x, y, number = _compute_next_values(x2[i], x3[i], y1[i], y3[i], np)
                x1[i], x2[i], x3[i] = x, x1[i], x2[i]
                y1[i], y2[i], y3[i] = y, y1[i], y2[i]
                chunk[i] = float_type(number) * scale
        return state

    return build_numba_draw(node, fill), hash_module_sources(__name__, Draw.__module__)
