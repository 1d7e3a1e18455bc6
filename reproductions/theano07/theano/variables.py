"""Theano's semantics for a tensor's operators and methods, and for the gradient at a tie."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType, MethodType
from typing import Any
from unittest.mock import patch

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Op, Variable
from pytensor.tensor import TensorVariable

from reproductions.theano07.theano import tensors
from symbolic import fast_mode

# Code that has this among its global or built-in names gets Theano's semantics.
LEGACY_MARKER = "__theano07__"

_ARITHMETIC_OPERATORS = "add sub mul truediv floordiv mod pow and or xor".split()  # noqa: SIM905
_ORDER_OPERATORS = "lt", "le", "gt", "ge"


def call_without_bool(function: Callable[..., object], *args: object, **kwargs: object) -> Any:
    """Call `function` without the bool dtype: a bool array becomes uint8, and a result int8."""
    keywords = {name: _convert_argument(value) for name, value in kwargs.items()}
    result = function(*map(_convert_argument, args), **keywords)
    if isinstance(result, TensorVariable) and result.dtype == "bool":
        return result.astype("int8")
    return result


def _convert_argument(value: object) -> object:
    """Copy each NumPy array in `value`, as Theano's constants did, and cast bool to uint8."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_convert_argument, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.astype("uint8" if value.dtype == bool else value.dtype)
    return value


def _make_operator(name: str) -> Callable[..., TensorVariable]:
    """Return Theano's version of the binary operator method `__name__`."""
    pytensor_method = getattr(TensorVariable, f"__{name}__")

    def operator(self: TensorVariable, other: object) -> TensorVariable:
        result = call_without_bool(pytensor_method, self, other)
        if name in _ORDER_OPERATORS:
            result.tag.is_comparison = True
        return result

    return operator


def _index_tensor(self: TensorVariable, key: object) -> TensorVariable:
    """Index as Theano did: a basic index with `None` dropped the axes that it didn't reach.

    That raised an error unless they were all broadcastable. Such an index has NumPy's meaning here.
    """
    indices = key if isinstance(key, tuple) else (key,)
    axis_count = sum(index is not None for index in indices)
    is_basic = all(
        index is None or isinstance(index, slice | int) or getattr(index, "ndim", None) == 0
        for index in indices
    )
    has_newaxis = axis_count < len(indices)
    if is_basic and has_newaxis and axis_count < self.ndim and all(self.broadcastable[axis_count:]):
        self = self.dimshuffle(*range(axis_count))
    return call_without_bool(self.__getitem__, key)


def _get_truth_value(self: TensorVariable) -> bool:
    """Return True, except for the result of a comparison, which raises TypeError."""
    if hasattr(self.tag, "is_comparison"):
        raise TypeError("A symbolic comparison has no truth value. Use T.switch or ifelse.")
    return True


# `Variable.eval` reuses its compiled function only if the mode is the same object.
_get_eval_mode = functools.cache(fast_mode)

THEANO_METHODS: dict[str, Callable[..., object]] = {
    **{f"__{name}__": _make_operator(name) for name in (*_ARITHMETIC_OPERATORS, *_ORDER_OPERATORS)},
    **{f"__r{name}__": _make_operator(f"r{name}") for name in _ARITHMETIC_OPERATORS},
    **{
        name: functools.partial(call_without_bool, getattr(TensorVariable, name))
        for name in ("any", "all", "dot", "clip", "astype")
    },
    **{
        name: getattr(tensors, name)
        for name in ("argsort", "cumprod", "cumsum", "round", "std", "var")
    },
    "__bool__": _get_truth_value,
    "__getitem__": _index_tensor,
    "reshape": lambda self, shape, ndim=None: self.reshape(shape, ndim=ndim),
    "eval": lambda self, inputs_to_values=None: self.eval(inputs_to_values, mode=_get_eval_mode()),
}


class _CallerDependentMethod:
    """A descriptor that binds `theano_method` for legacy code, and else `pytensor_method`."""

    def __init__(self, theano_method: Callable[..., object], pytensor_method: FunctionType) -> None:
        self._theano_method = theano_method
        self._pytensor_method = pytensor_method

    def __get__(self, variable: Variable | None, owner: type) -> object:
        caller = sys._getframe(1)
        is_legacy = LEGACY_MARKER in caller.f_builtins or LEGACY_MARKER in caller.f_globals
        if variable is not None and is_legacy:
            return MethodType(self._theano_method, variable)
        return self._pytensor_method.__get__(variable, owner)


def _symmetrize_pullback(original: Callable[..., Sequence[Variable]]) -> Callable[..., object]:
    """Wrap the pullback of `maximum` or `minimum` to pass the gradient to both inputs at a tie.

    PyTensor passes it only to the first.
    """

    def pullback(
        op: Op, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        return [original(op, order, outputs, cotangents)[0] for order in (inputs, inputs[::-1])]

    return pullback


@contextmanager
def patch_tensor_methods() -> Iterator[None]:
    """Install THEANO_METHODS and Theano's gradient at a tie until the context exits."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting default_update", DeprecationWarning)
        for name, method in THEANO_METHODS.items():
            original = inspect.getattr_static(TensorVariable, name)
            descriptor = _CallerDependentMethod(method, original)
            stack.enter_context(patch.object(TensorVariable, name, descriptor))
        for op in ps.Maximum, ps.Minimum:
            stack.enter_context(patch.object(op, "pullback", _symmetrize_pullback(op.pullback)))
        yield
