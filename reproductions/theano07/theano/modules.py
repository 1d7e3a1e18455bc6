"""The `theano` module and its submodules, whose attributes come from the table in names.py."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from inspect import Parameter
from types import ModuleType
from typing import Any, NoReturn

from pytensor.tensor import TensorType

from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.theano.names import (
    SIGNATURES,
    THEANO,
    format_unsupported_name,
    list_members,
    parse_aliases,
)
from reproductions.theano07.theano.variables import call_without_bool


class TheanoModule(ModuleType):
    """A module that resolves its attributes on first access."""

    def __getattr__(self, name: str) -> object:
        qualified_name = f"{self.__name__}.{name}"
        if name == "__all__":
            return [member for member in list_members(self.__name__) if not member.startswith("_")]
        if qualified_name in THEANO:
            return resolve(THEANO[qualified_name])
        if name.startswith("__"):
            raise AttributeError(format_unsupported_name(qualified_name))
        attribute_type = TheanoModule if list_members(qualified_name) else _UnsupportedName
        attribute = vars(self)[name] = attribute_type(qualified_name)
        return attribute


@functools.cache
def resolve(target: str) -> object:
    """Import `target`, a value of THEANO, and adapt it to Theano's signature and dtypes.

    The pickles that scripts write refer to this function by name.
    """
    implementation = pkgutil.resolve_name(":".join(target.rsplit(".", 1)))
    if target in SIGNATURES:
        implementation = _adapt_signature(implementation, SIGNATURES[target])
    builds_graphs = target.startswith("pytensor.tensor.") or ".tensors." in target
    if builds_graphs and not isinstance(implementation, type | TensorType):
        return _TensorFunction(target, implementation)
    return implementation


def _adapt_signature(function: Callable[..., object], parameters: str) -> Callable[..., object]:
    """Wrap `function` to take `parameters`, a value of SIGNATURES, and its other keywords."""
    new_names = parse_aliases(parameters)
    defaults = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    theano_parameters = [
        Parameter(old, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(new))
        for old, new in new_names.items()
    ]
    signature = inspect.Signature([*theano_parameters, Parameter("kwargs", Parameter.VAR_KEYWORD)])

    def call(*args: object, **kwargs: object) -> object:
        arguments = signature.bind_partial(*args, **kwargs).arguments
        other_keywords = arguments.pop("kwargs", {})
        renamed = {new_names[old]: value for old, value in arguments.items() if new_names[old]}
        return function(**renamed, **other_keywords)

    vars(call)["__signature__"] = signature
    return call


class _TensorFunction:
    """Calls `function` through `call_without_bool`.

    Unlike a closure it can be pickled, as in a layer that stores its activation function.
    """

    def __init__(self, target: str, function: Callable[..., object]) -> None:
        self._target = target
        self.__wrapped__ = function
        self.__name__ = target.rpartition(".")[2]

    def __call__(self, *args: object, **kwargs: object) -> object:
        return call_without_bool(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self._target,)


class _UnsupportedName:
    """A placeholder that can be imported and passed around, and raises an error when used."""

    _name: str

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def __getattr__(self, name: str) -> _UnsupportedName:
        return self._raise() if name.startswith("__") else _UnsupportedName(f"{self._name}.{name}")

    def _raise(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedFeatureError(format_unsupported_name(self._name))

    __call__ = __bool__ = __iter__ = __getitem__ = __contains__ = __setattr__ = __eq__ = _raise
    __instancecheck__ = __repr__ = __float__ = __index__ = __reduce_ex__ = _raise
    __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = __lt__ = __gt__ = _raise
    __hash__ = object.__hash__
