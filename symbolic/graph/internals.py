"""Access to private APIs and memory layouts of PyTensor, Numba, NumPy and CPython."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Protocol

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba.core.codegen import get_host_cpu_features
from pytensor.graph import Op, Variable
from pytensor.link.numba.dispatch.basic import (
    numba_funcify,
    numba_funcify_and_cache_key,
    numba_funcify_default_op_cache_key,
)

NUMBA_DISPATCHERS = numba_funcify, numba_funcify_and_cache_key, numba_funcify_default_op_cache_key
# Its module differs between PyTensor's releases.
IfElse = type(pytensor.ifelse(pt.scalar(), pt.scalar(), pt.scalar()).owner.op)

# The byte offsets of the fields that generated code reads from CPython and NumPy objects.
_HEADER_SIZE = object.__basicsize__
OBJECT_TYPE = _HEADER_SIZE - 8
TUPLE_ITEMS = tuple.__basicsize__
DTYPE_BYTE_ORDER = _HEADER_SIZE + 10
DTYPE_NUMBER = _HEADER_SIZE + 12
ARRAY_DATA = _HEADER_SIZE
ARRAY_NDIM = _HEADER_SIZE + 8
ARRAY_SHAPE = _HEADER_SIZE + 16
ARRAY_STRIDES = _HEADER_SIZE + 24
ARRAY_DTYPE = _HEADER_SIZE + 40
ARRAY_FLAGS = _HEADER_SIZE + 48
# Bits of the array flags.
ALIGNED = 0x100
WRITEABLE = 0x400


class Dispatcher(Protocol):
    """A `functools.singledispatch` function, such as `numba_funcify`."""

    registry: Mapping[type, object]


@functools.cache
def check_offsets() -> None:
    """Raise RuntimeError unless the offsets above are correct for a sample array.

    A pointer is dereferenced only after the adjacent fields have been verified.
    """

    def read_int64(address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    def read_int32(address: int) -> int:
        return ctypes.c_int32.from_address(address).value

    array = np.zeros((3, 5), "float32")
    arrays = (array,)
    if not (
        ctypes.sizeof(ctypes.c_void_p) == 8
        and read_int64(id(array) + OBJECT_TYPE) == id(np.ndarray)
        and read_int64(id(array) + ARRAY_DATA) == array.ctypes.data
        and read_int32(id(array) + ARRAY_NDIM) == array.ndim
        and read_int64(id(array) + ARRAY_DTYPE) == id(array.dtype)
        and read_int32(id(array) + ARRAY_FLAGS) == array.flags.num
        and read_int32(id(array.dtype) + DTYPE_NUMBER) == array.dtype.num
        and read_int64(read_int64(id(array) + ARRAY_SHAPE)) == array.shape[0]
        and read_int64(read_int64(id(array) + ARRAY_STRIDES)) == array.strides[0]
        and read_int64(id(arrays) + TUPLE_ITEMS) == id(array)
        and ctypes.string_at(id(array.dtype) + DTYPE_BYTE_ORDER, 1) == b"="
    ):
        raise RuntimeError(
            f"The fast mode can't read the arrays of NumPy {np.__version__} on this Python. "
            "Install releases that symbolic-descent supports, or use PyTensor's default mode."
        )


def get_cpu_features() -> str:
    """Return the features of the CPU that Numba compiles for, as an LLVM feature string."""
    configured = numba.config.CPU_FEATURES
    return get_host_cpu_features() if configured is None else configured


def bind_inner_graph(op: Op, inputs: Sequence[Variable]) -> list[Variable]:
    """Return the outputs of the inner graph of `op`, such as a scan's step, applied to `inputs`."""
    return op.fgraph.bind(dict(zip(op.fgraph.inputs, inputs, strict=True)))


def get_registered_implementations(op: Op, dispatchers: Sequence[Dispatcher]) -> list[object]:
    """Return the functions registered in `dispatchers` for the third-party classes of `op`."""
    op_classes = [
        op_class
        for op_class in type(op).__mro__[:-1]
        if not op_class.__module__.startswith(("pytensor.", "symbolic."))
    ]
    return [
        dispatcher.registry[op_class]
        for dispatcher in dispatchers
        for op_class in op_classes
        if op_class in dispatcher.registry
    ]
