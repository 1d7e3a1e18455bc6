"""Theano's MRG_RandomStreams, which reproduces the numbers of Theano 0.7 on a CPU."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import DTypeLike
from pytensor.graph import Variable
from pytensor.scalar import upcast
from pytensor.tensor import TensorLike, TensorVariable

from symbolic.graph.variables import Length, Updates
from symbolic.ops.random.draw import register_state_update
from symbolic.ops.random.mrg31k3p import M1, M2, MRGUniform, create_substreams, jump_ahead

MAX_SUBSTREAMS = 15_360

type Seed = int | Sequence[int]
type Size = Sequence[Length] | TensorVariable


class MRG_RandomStreams:
    """A seeded source of random tensors, which change at each call of a compiled function.

    Each draw in a graph has a separate stream, 2¹³⁴ steps after that of the previous draw, so the
    order of the draws matters. A `size` is a tuple or a symbolic shape. The numbers depend on
    `nstreams`, the number of substreams, which by default is derived from `size` as in Theano.
    `use_cuda` is accepted and ignored.
    """

    def __init__(self, seed: Seed = 12345, use_cuda: bool | None = None) -> None:
        self.state_updates: Updates = []
        self._initial_seed = seed
        self.seed(seed)

    def seed(self, seed: Seed | None = None) -> None:
        """Reset every draw from `seed`, or from the initial seed. This needs no recompilation."""
        self.rstate = _validate_seed(self._initial_seed if seed is None else seed)
        for state, _ in self.state_updates:
            state.set_value(self._create_stream(state.get_value(borrow=True).shape[1]))

    def updates(self) -> Updates:
        """Return each draw's state and its next value. Functions apply these automatically."""
        return list(self.state_updates)

    def _create_stream(self, nstreams: int) -> np.ndarray:
        """Return the initial state of the next stream, which has `nstreams` substreams."""
        start = self.rstate
        self.rstate = jump_ahead(start, 134)
        return create_substreams(start, nstreams)

    def uniform(
        self,
        size: Size,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
        nstreams: int | None = None,
    ) -> TensorVariable:
        """Return a sample that is uniform between `low` and `high`."""
        shape = _validate_shape(size, ndim)
        low, high = _cast_to_common_dtype(dtype, low, high)
        nstreams = _guess_substream_count(size) if nstreams is None else nstreams
        if not isinstance(nstreams, Integral) or nstreams < 1:
            raise ValueError(f"nstreams is {nstreams!r}: expected a positive integer.")
        name = f"stream{len(self.state_updates)}"
        state = pytensor.shared(self._create_stream(int(nstreams)), name=name)
        u, next_state = MRGUniform(low.dtype)(state, *shape)
        register_state_update(state, next_state)
        self.state_updates.append((state, next_state))
        return u * (high - low) + low

    def binomial(
        self,
        size: Size | None = None,
        n: int = 1,
        p: TensorLike = 0.5,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
        nstreams: int | None = None,
    ) -> TensorVariable:
        """Return 1 with probability `p`, and otherwise 0. `size` defaults to the shape of `p`."""
        _check_single_trial(n)
        size = pt.as_tensor(p).shape if size is None else size
        return (self.uniform(size, ndim=ndim, nstreams=nstreams) < p).astype(dtype)

    def normal(
        self,
        size: Size,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
        nstreams: int | None = None,
    ) -> TensorVariable:
        """Return a normal sample, by the Box-Muller transform: all cosines, and then all sines."""
        shape = _validate_shape(size, ndim)
        avg, std = _cast_to_common_dtype(dtype, avg, std)
        is_static = isinstance(size, tuple) and all(isinstance(n, Integral) for n in size)
        element_count: Length = (
            math.prod(map(int, size)) if is_static else pt.as_tensor(math.prod(shape))
        )
        u = self.uniform((2, (element_count + 1) // 2), dtype=avg.dtype, nstreams=nstreams)
        radius = pt.sqrt(-2 * pt.log(u[0]))
        angle = np.asarray(2 * np.pi, u.dtype) * u[1]
        samples = pt.concatenate([radius * pt.cos(angle), radius * pt.sin(angle)])
        symbolic_shape = pt.as_tensor(shape, dtype="int64")
        return avg + std * samples[:element_count].reshape(symbolic_shape, ndim=len(shape))

    def multinomial(
        self,
        size: None = None,
        n: int = 1,
        pvals: TensorLike | None = None,
        ndim: None = None,
        dtype: DTypeLike = "int64",
        nstreams: int | None = None,
    ) -> TensorVariable:
        """Return a one-hot row for each row of probabilities in the matrix `pvals`."""
        _check_single_trial(n)
        if size is not None or ndim is not None or pvals is None or pt.as_tensor(pvals).ndim != 2:
            raise ValueError("multinomial takes a matrix as pvals, and no size or ndim.")
        pvals = pt.as_tensor(pvals)
        u = self.uniform((pvals.shape[0],), nstreams=nstreams)
        exceeds_u = (pvals.cumsum(axis=1) > u[:, None]).astype("int64")
        one_hot = exceeds_u * pt.eq(exceeds_u.cumsum(axis=1), 1)
        return one_hot.astype(pvals.dtype if dtype == "auto" else dtype)


def _validate_seed(seed: Seed) -> np.ndarray:
    """Check `seed`, and return it as the six words of a generator state."""
    values = [seed] * 6 if np.ndim(seed) == 0 else list(seed)  # type: ignore[arg-type]
    if len(values) != 6 or not all(
        any(component) and all(isinstance(v, Integral) and 0 <= int(v) < modulus for v in component)
        for component, modulus in [(values[:3], M1), (values[3:], M2)]
    ):
        raise ValueError(
            f"seed is {seed!r}: expected an integer from 1 to {M2 - 1}, or six integers: three "
            f"below {M1} that are not all 0, and three below {M2} that are not all 0."
        )
    return np.array(values, "uint32")


def _validate_shape(size: Size, ndim: int | None) -> list[Length]:
    """Check `size`, and return the length of each axis."""
    if isinstance(size, TensorVariable) and size.ndim == 1:
        return [size[axis] for axis in range(pt.get_vector_length(size) if ndim is None else ndim)]
    if not isinstance(size, tuple | list) or not all(
        isinstance(n, Variable) or (isinstance(n, Integral) and int(n) > 0) for n in size
    ):
        raise ValueError(
            f"size is {size!r}: expected a tuple of positive lengths, or a shape such as X.shape."
        )
    return list(size)


def _guess_substream_count(size: Size) -> int:
    """Return Theano's default number of substreams for a sample of `size`."""
    # Theano tested for Python 2's int, of which NumPy's int64 was a subclass and int32 was not.
    if isinstance(size, Variable) or not all(isinstance(n, int | np.int64) for n in size):
        return MAX_SUBSTREAMS
    element_count = math.prod(size)
    return min(element_count // 6 if element_count > 6 else element_count, MAX_SUBSTREAMS)


def _cast_to_common_dtype(dtype: DTypeLike | None, *values: TensorLike) -> list[TensorVariable]:
    """Return `values` cast to `dtype`, by default the widest of their dtypes and floatX."""
    tensors = [pt.as_tensor(value) for value in values]
    dtype = np.dtype(dtype or upcast(pytensor.config.floatX, *(t.dtype for t in tensors))).name
    if dtype not in ("float32", "float64"):
        raise ValueError(f"dtype is {dtype}: expected float32 or float64.")
    return [tensor.astype(dtype) for tensor in tensors]


def _check_single_trial(n: int) -> None:
    if n != 1:
        raise ValueError(f"MRG_RandomStreams supports only n=1, as in Theano 0.7, not n={n}.")
