"""Operators for legacy code: Python 2's division, and NumPy 1.11's type promotion of scalars."""

import functools
import operator
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.python2 import text

__theano07__ = True  # operators that this module applies to tensors have Theano's semantics

Operator = Callable[[Any, Any], Any]
_ARITHMETIC_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
_DTYPES_BY_TYPE = {bool: np.dtype(bool), int: np.dtype("int64"), float: np.dtype("float64")}
_RANKS_BY_KIND = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 2}
_NUMPY_TYPES = np.ndarray, np.generic


def promote_scalars(*operands: Any) -> list[Any]:
    """Return `operands`, with each scalar cast to the dtype of NumPy 1.11's result.

    Among scalars, Python numbers had 64 bits. With an array of the same or a higher kind, a scalar
    had the smallest dtype that could represent its value, whatever its actual dtype.
    """
    dtypes = [dtype for dtype in map(_get_numeric_dtype, operands) if dtype is not None]
    if len(dtypes) < len(operands):
        return list(operands)
    array_dtypes = [value.dtype for value in operands if _is_array(value)]
    if len(array_dtypes) == len(operands):
        return list(operands)
    if array_dtypes and _get_max_rank(array_dtypes) == _get_max_rank(dtypes):
        is_signed = any(dtype.kind == "i" for dtype in array_dtypes)
        dtypes = [
            dtype if _is_array(value) else _get_min_dtype(value, dtype, is_signed)
            for value, dtype in zip(operands, dtypes, strict=True)
        ]
    result_type = np.result_type(*dtypes).type
    return [value if _is_array(value) else result_type(value) for value in operands]


def _is_array(value: object) -> bool:
    return getattr(value, "ndim", 0) > 0


def _get_numeric_dtype(value: object) -> np.dtype | None:
    """Return the dtype of a number or a numeric array, or None for anything else."""
    if isinstance(value, _NUMPY_TYPES):
        return value.dtype if value.dtype.kind in _RANKS_BY_KIND else None
    overflows_int64 = type(value) is int and abs(value) >= 2**63
    return None if overflows_int64 else _DTYPES_BY_TYPE.get(type(value))


def _get_max_rank(dtypes: list[np.dtype]) -> int:
    return max(_RANKS_BY_KIND[dtype.kind] for dtype in dtypes)


def _get_min_dtype(value: Any, dtype: np.dtype, prefer_signed: bool) -> np.dtype:
    """Return the smallest dtype that represents the scalar `value`, whose dtype is `dtype`."""
    is_signed = prefer_signed and dtype.kind in "iu" and 0 <= value < 2**63
    return np.min_scalar_type(-1 - int(value) if is_signed else value)


def make_ambiguity_error(operation: str) -> UnsupportedFeatureError:
    """Return the error for an `operation` whose result depends on an unknown Python version."""
    return UnsupportedFeatureError(
        f"{operation} differs between Python 2 and Python 3, and the script's version cannot be "
        "detected. Pass --python 2 or --python 3 to descent theano, or make "
        "#!python2 or #!python3 the file's first line."
    )


def is_integer(value: object) -> bool:
    """Return whether `value` is an integer, or an array, tensor or sequence of integers."""
    if isinstance(value, list | tuple):  # the other operand of a division must be an array
        return all(map(is_integer, value))
    dtype = getattr(value, "dtype", None)
    return isinstance(value, Integral) if dtype is None else np.dtype(dtype).kind in "biu"


@functools.cache
def get_operators(is_python2: bool, is_ambiguous: bool = False) -> dict[str, Operator]:
    """Return the operators by their names in `operator`. Python 2 adds `div` and `idiv`.

    If `is_ambiguous`, an integer division whose result would differ in Python 3 raises an error.
    """
    operators = {}
    for name in _ARITHMETIC_OPERATORS:
        operators[name] = _add_promotion(getattr(operator, f"__{name}__"))
        operators[f"i{name}"] = _add_promotion(getattr(operator, f"__i{name}__"), in_place=True)
    for name in "lt", "le", "gt", "ge":
        operators[name] = _add_promotion(getattr(operator, name))
    for name in "eq", "ne":
        operators[name] = _make_equality(_add_promotion(getattr(operator, name)), is_python2)
    if is_python2:
        for prefix in "", "i":
            operators[f"{prefix}div"] = _make_classic_division(
                operators[f"{prefix}truediv"], operators[f"{prefix}floordiv"], is_ambiguous
            )
            operators[f"{prefix}mod"] = _add_string_formatting(operators[f"{prefix}mod"])
    return operators


def _add_promotion(function: Operator, in_place: bool = False) -> Operator:
    """Wrap `function` to apply `promote_scalars` if either operand is a NumPy value."""

    def apply(a: object, b: object) -> object:
        if isinstance(a, _NUMPY_TYPES) or isinstance(b, _NUMPY_TYPES):
            promoted_a, b = promote_scalars(a, b)
            a = a if in_place and isinstance(a, np.ndarray) else promoted_a
        return function(a, b)

    return apply


def _make_classic_division(true_div: Operator, floor_div: Operator, is_ambiguous: bool) -> Operator:
    """Return Python 2's `/`, which floors if both operands have integer types."""

    def divide(a: Any, b: Any) -> object:
        if type(a) is float or type(b) is float or not (is_integer(a) and is_integer(b)):
            return true_div(a, b)
        if is_ambiguous and (isinstance(remainder := a % b, TensorVariable) or np.any(remainder)):
            raise make_ambiguity_error("This division of integers")
        return floor_div(a, b)

    return divide


def _add_string_formatting(modulo: Operator) -> Operator:
    return lambda a, b: text.apply_percent_format(a, b) if isinstance(a, str) else modulo(a, b)


def _make_equality(function: Operator, is_python2: bool) -> Operator:
    """Wrap `==` or `!=` so that an array differs from None, and Python 2's bytes equal its str."""

    def compare(a: object, b: object) -> object:
        if (a is None or b is None) and (isinstance(a, np.ndarray) or isinstance(b, np.ndarray)):
            return function(0, 1)  # the scalar result for unequal operands
        if any(isinstance(x, np.ndarray) and x.dtype.kind == "S" for x in (a, b)):
            return function(text.to_bytes(a), text.to_bytes(b))
        return function(text.from_bytes(a), text.from_bytes(b)) if is_python2 else function(a, b)

    return compare


def sum_with_promotion(values: Iterable[object], start: object = 0) -> object:
    """Emulate the built-in `sum`, whose initial 0 widened every NumPy scalar to 64 bits."""
    return functools.reduce(get_operators(is_python2=False)["add"], values, start)


class AugmentedTarget:
    """A proxy for `target` in `target[i] += x` and `target.a += x`, which applies `function`.

    With it, each subexpression of the statement is evaluated only once.
    """

    def __init__(self, function: Operator, target: object) -> None:
        object.__setattr__(self, "state", (function, target))

    def __getattribute__(self, name: str) -> _AugmentedOperand:
        function, target = object.__getattribute__(self, "state")
        return _AugmentedOperand(function, getattr(target, name))

    def __setattr__(self, name: str, value: object) -> None:
        _, target = object.__getattribute__(self, "state")
        setattr(target, name, value)

    def __getitem__(self, key: object) -> _AugmentedOperand:
        function, target = object.__getattribute__(self, "state")
        return _AugmentedOperand(function, target[key])

    def __setitem__(self, key: object, value: object) -> None:
        _, target = object.__getattribute__(self, "state")
        target[key] = value


class _AugmentedOperand:
    """Applies `function` on `+=`, which replaces every augmented operator in transformed code."""

    def __init__(self, function: Operator, value: object) -> None:
        self._function = function
        self._value = value

    def __iadd__(self, other: object) -> Any:
        return self._function(self._value, other)
