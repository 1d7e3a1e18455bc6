"""Compile-time arrays: strided views of buffers whose memory is not yet allocated."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsInt

import numpy as np
from numpy.typing import ArrayLike

from symbolic.compiler.codegen.ir_builder import ITEMSIZE

type Shape = tuple[int, ...]
type _BasicIndex = int | slice | None

_DTYPE_NAMES = {np.dtype(name): name for name in ITEMSIZE}  # `dtype.name` is slow
_DUMMY_BASE = np.empty(1)  # the base of arrays that serve only for address arithmetic


class LoopRow(NamedTuple):
    """Row `(first_row + iteration) % len(trace)` of `trace`, which has a row per loop iteration."""

    trace: View
    first_row: int


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory: an input, an output, a `constant`, a `loop_row` or a temporary."""

    nbytes: int = 0  # of a temporary
    index: int | None = None  # in the plan's buffer table; a temporary gets it at allocation
    offset: int = 0  # in bytes, from the address in the buffer table
    constant: np.ndarray | None = None
    loop_row: LoopRow | None = None
    may_be_sparse: bool = True  # a hint for whether a matmul should look for zeros in it

    @property
    def base(self) -> Buffer:
        """The buffer that owns this buffer's memory."""
        return self.loop_row.trace.buffer.base if self.loop_row else self


@dataclass(unsafe_hash=True, slots=True)
class View:
    """A strided view of `buffer`, treated as immutable. `strides` and `offset` are in bytes.

    Advanced indexing adds `gather_offsets`: for each element, a byte offset to add to its address.
    """

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0
    gather_offsets: View | None = None

    @classmethod
    def empty(
        cls, shape: Sequence[SupportsInt], dtype: str, axis_order: Sequence[int] | None = None
    ) -> View:
        """Return a view of a new temporary buffer, in C order unless `axis_order` is given."""
        lengths = tuple(map(int, shape))
        if min(lengths, default=0) < 0:
            raise ValueError(f"The shape {lengths} has a negative length.")
        strides = [0] * len(shape)
        nbytes = ITEMSIZE[dtype]
        for axis in reversed(range(len(shape)) if axis_order is None else axis_order):
            strides[axis] = nbytes
            nbytes *= max(1, lengths[axis])
        return cls(Buffer(nbytes), dtype, lengths, tuple(strides))

    @classmethod
    def from_array(cls, value: ArrayLike) -> View:
        """Return a constant view that shares the memory of `value`."""
        array = np.asarray(value)
        buffer = Buffer(index=0, offset=_get_address(array), constant=array)
        return cls(buffer, _DTYPE_NAMES[array.dtype], array.shape, array.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEMSIZE[self.dtype]

    @property
    def axis_order(self) -> list[int]:
        """The axes, by decreasing absolute stride."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_broadcast(self) -> bool:
        """Whether some axis repeats one element, with a stride of 0."""
        axes = zip(self.shape, self.strides, strict=True)
        return any(length != 1 and not stride for length, stride in axes)

    @property
    def is_constant(self) -> bool:
        return self.buffer.constant is not None and self.gather_offsets is None

    @property
    def value(self) -> np.ndarray:
        """The elements of a constant view."""
        array = self.buffer.constant
        assert array is not None
        if (self.shape, self.strides, self.offset) == (array.shape, array.strides, 0):
            return array
        return self.to_array(array)

    @property
    def scalar_value(self) -> float | None:
        """The value of a constant that broadcasts a single element, and otherwise None."""
        if self.is_constant and (compact := self.unbroadcast()).size == 1:
            return compact.value.item()
        return None

    @property
    def byte_bounds(self) -> tuple[int, int]:
        """The half-open range of byte offsets that the view spans in its buffer."""
        if not self.size:
            return 0, 0
        axes = zip(self.shape, self.strides, strict=True)
        spans = [(length - 1) * stride for length, stride in axes]
        start = self.offset + sum(span for span in spans if span < 0)
        stop = self.offset + sum(span for span in spans if span > 0) + ITEMSIZE[self.dtype]
        return start, stop

    def has_same_layout(self, other: View) -> bool:
        """Return whether the views are equal apart from their buffers and length-1 strides."""
        if (self.shape, self.dtype, self.offset) != (other.shape, other.dtype, other.offset):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(stride == other_stride or length == 1 for length, stride, other_stride in axes)

    def may_overlap(self, other: View) -> bool:
        """Return whether this view may share an element with `other`, a view of the same buffer."""
        if self.gather_offsets or other.gather_offsets:
            return True
        return np.shares_memory(self.to_array(_DUMMY_BASE), other.to_array(_DUMMY_BASE))

    def may_overlap_itself(self) -> bool:
        """Return whether two elements of the view may have the same address."""
        inner_span = 0
        for axis in reversed(self.axis_order):
            length = self.shape[axis]
            stride = abs(self.strides[axis])
            if length > 1 and stride <= inner_span:
                return True
            inner_span += (length - 1) * stride
        return self.gather_offsets is not None

    def as_strided(
        self, shape: Sequence[int], strides: Sequence[int], extra_offset: int = 0
    ) -> View:
        """Return a view of the same buffer that starts `extra_offset` bytes later."""
        offset = self.offset + extra_offset
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def apply_view_function(self, function: Callable[[np.ndarray], np.ndarray]) -> View:
        """Apply a NumPy `function`, which must return a view and must not read any element."""
        dummy = self.to_array(_DUMMY_BASE)
        try:
            result = function(dummy)
        except (IndexError, ValueError) as error:
            # A debugger would print `dummy` from the traceback, and read invalid memory.
            raise error.with_traceback(None) from None
        extra_offset = _get_address(result) - _get_address(dummy)
        return self.as_strided(result.shape, result.strides, extra_offset)

    def __getitem__(self, index: _BasicIndex | tuple[_BasicIndex, ...]) -> View:
        indices = index if isinstance(index, tuple) else (index,)
        return self.apply_view_function(lambda array: array[(*indices, ...)])

    def dimshuffle(self, pattern: Sequence[int | str]) -> View:
        """Reorder the axes as `pattern` lists them, inserting a new axis for each "x"."""
        shape = tuple([1 if isinstance(axis, str) else self.shape[axis] for axis in pattern])
        strides = tuple([0 if isinstance(axis, str) else self.strides[axis] for axis in pattern])
        gather_offsets = self.gather_offsets and self.gather_offsets.dimshuffle(pattern)
        return View(self.buffer, self.dtype, shape, strides, self.offset, gather_offsets)

    def broadcast(self, shape: Shape) -> View:
        """Broadcast to `shape`, which the caller must have checked to be compatible."""
        if shape == self.shape:
            return self
        axes = zip(self.shape, self.strides, strict=True)
        strides = [0 if length == 1 else stride for length, stride in axes]
        return self.as_strided(shape, [0] * (len(shape) - len(strides)) + strides)

    def unbroadcast(self) -> View:
        """Undo broadcasting: reduce each axis with a stride of 0 to length 1."""
        if 0 not in self.strides or self.gather_offsets:
            return self
        axes = zip(self.shape, self.strides, strict=True)
        shape = [length if stride else min(length, 1) for length, stride in axes]
        return self.as_strided(shape, self.strides)

    def to_array(self, base: np.ndarray) -> np.ndarray:
        """Return this view as a NumPy array, with `base` as the memory of its buffer."""
        interface = {
            "data": (_get_address(base) + self.offset, not base.flags.writeable),
            "strides": self.strides,
            "shape": self.shape,
            "typestr": np.dtype(self.dtype).str,
            "version": 3,
        }
        return np.asarray(_ArrayInterface(interface, base))


@dataclass
class _ArrayInterface:
    __array_interface__: dict[str, object]
    base: np.ndarray  # keeps the memory alive


def _get_address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def get_broadcast_shape(views: Sequence[View]) -> Shape:
    """Return the shape to which `views` of equal ndim broadcast, without checking that they do."""
    shapes = {view.shape for view in views}
    if len(shapes) == 1:
        return views[0].shape
    lengths_by_axis = zip(*shapes, strict=True)
    return tuple([next((n for n in lengths if n != 1), 1) for lengths in lengths_by_axis])


def ceil_div(numerator: int, denominator: int) -> int:
    """Return `numerator / denominator`, rounded up to an integer."""
    return -(-numerator // denominator)


def round_up(value: int, unit: int) -> int:
    """Return the smallest multiple of `unit` that is at least `value`."""
    return ceil_div(value, unit) * unit
