"""Type aliases, dtype predicates and shape helpers for PyTensor variables."""

from collections.abc import Sequence, ValuesView
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc, get_scalar_constant_value

type Tensors = TensorVariable | Sequence[TensorVariable]
type Length = int | TensorVariable
Updates = list[tuple[SharedVariable, TensorVariable]]  # Not a `type` statement: it is subclassed.

# The dtypes that the compiler's kernels support. codegen/ir_builder.py has an LLVM type for each.
NATIVE_FLOAT_DTYPES = frozenset({"float32", "float64"})
NATIVE_DTYPES = NATIVE_FLOAT_DTYPES.union(
    ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
)


def as_list(variables: object) -> list[Any]:
    """Convert a list, a tuple or a dict's values to a list, and wrap anything else in one."""
    return list(variables) if isinstance(variables, list | tuple | ValuesView) else [variables]


def get_widest_dtype(variables: Sequence[TensorVariable]) -> str:
    """Return "float32" if all `variables` are float32, and "float64" otherwise."""
    return "float32" if all(v.dtype == "float32" for v in variables) else "float64"


def is_float(variable: Variable) -> bool:
    """Return whether `variable` has a floating-point dtype. It need not be a tensor."""
    return getattr(variable, "dtype", "").startswith("float")


def infer_static_shape(shape: Sequence[Length]) -> tuple[list[TensorVariable], list[int | None]]:
    """Return `shape` as int64 variables, and as a static shape with None for non-constants.

    PyTensor's function of this name rewrites the whole graph of `shape`. With one call in each
    layer, the time to build a network would be quadratic in its depth.
    """
    lengths = [pt.as_tensor(length) for length in shape]
    for length in lengths:
        if length.ndim or "int" not in length.dtype:
            raise TypeError(f"A length must be an integer scalar, but {length} is a {length.type}.")
    values = [get_scalar_constant_value(length, raise_not_constant=False) for length in lengths]
    static_shape = [None if isinstance(value, TensorVariable) else int(value) for value in values]
    return [length.astype("int64") for length in lengths], static_shape


def alloc(value: TensorVariable, shape: Sequence[Length]) -> TensorVariable:
    """Broadcast `value` to `shape`, as `pt.alloc` does, but with `infer_static_shape` above."""
    lengths, static_shape = infer_static_shape(shape)
    return Apply(Alloc(), [value, *lengths], [pt.tensor(dtype=value.dtype, shape=static_shape)]).out
