"""`theano.function`, which compiles in the fast mode regardless of its `mode` argument."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import call, itemgetter
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode as PyTensorMode
from pytensor.graph import Variable
from pytensor.tensor import TensorType

import symbolic
from reproductions.theano07.errors import reject_keywords
from reproductions.theano07.theano.config import config

type Replacements = Mapping[Variable, Variable] | Sequence[tuple[Variable, Variable]]

# The scalar types that convert to each dtype without loss.
_SCALAR_TYPES = {"float64": (float, np.float64), "int64": (int, np.int64), "float32": (np.float32,)}


def Mode(linker: object = None, optimizer: object = "default") -> PyTensorMode:
    """Return the fast mode, ignoring `linker` and `optimizer`."""
    return symbolic.fast_mode()


class In:
    """An input with a default `value`, which PyTensor's `In` no longer accepts.

    `mutable` and `borrow` are ignored: the argument is never overwritten.
    """

    def __init__(
        self,
        variable: Variable,
        name: str | None = None,
        value: object = None,
        update: Variable | None = None,
        mutable: bool | None = None,
        strict: bool = False,
        allow_downcast: bool | None = None,
        autoname: bool = True,
        implicit: bool | None = None,
        borrow: bool | None = None,
        shared: bool = False,
    ) -> None:
        hint = "Keep the state in a shared variable, and pass `updates` to the function."
        reject_keywords("In", hint, update=update, implicit=implicit, shared=shared)
        self.variable = variable
        self.value = value
        self.name = variable.name if name is None and autoname else name
        self.strict = strict
        self.allow_downcast = allow_downcast


def Param(
    variable: Variable,
    default: object = None,
    name: str | None = None,
    mutable: bool = False,
    strict: bool = False,
    allow_downcast: bool | None = None,
    implicit: bool | None = None,
    borrow: bool | None = None,
) -> In:
    """Return an `In`, from the parameters of its older equivalent."""
    return In(
        variable, name, default, strict=strict, allow_downcast=allow_downcast, implicit=implicit
    )


class Function:
    """A compiled function with Theano's calling convention.

    It runs the fast mode's program directly, since PyTensor's checks take longer than a small step.
    """

    def __init__(
        self,
        inputs: Sequence[Variable | In],
        outputs: object = None,
        mode: object = None,
        updates: Replacements | None = None,
        givens: Replacements | None = None,
        no_default_updates: bool | Sequence[Variable] = False,
        accept_inplace: bool = False,
        name: str | None = None,
        rebuild_strict: bool = True,
        allow_input_downcast: bool | None = None,
        profile: object = None,
        on_unused_input: str | None = None,
    ) -> None:
        if not isinstance(inputs, list | tuple):
            raise TypeError("`inputs` must be a list or a tuple, even for a single input.")
        self._inputs = [
            x if isinstance(x, In) else In(x, allow_downcast=allow_input_downcast) for x in inputs
        ]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._compiled = pytensor.function(
                [x.variable for x in self._inputs],
                [] if outputs is None else outputs,
                Mode(),
                updates,
                givens,
                no_default_updates=no_default_updates,
                name=name,
                rebuild_strict=rebuild_strict,
                on_unused_input=on_unused_input or config.on_unused_input,
            )

    maker = property(lambda self: self._compiled.maker)

    def __getstate__(self) -> dict[str, object]:
        return {"_inputs": self._inputs, "_compiled": self._compiled}

    def __copy__(self) -> Function:
        """Return a copy with separate shared variables, as in Theano."""
        return copy.deepcopy(self)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if kwargs or len(args) != len(self._inputs):
            return self.run_positional(*self.bind_arguments(args, kwargs))
        return self.run_positional(*args)

    def bind_arguments(self, args: tuple[object, ...], kwargs: dict[Any, object]) -> list[object]:
        """Return one value per input, from `args`, then from `kwargs` or the input's default."""
        values = [kwargs.pop(x.name, x.value) for x in self._inputs[len(args) :]]
        if kwargs or len(args) > len(self._inputs) or any(value is None for value in values):
            names = ", ".join(x.name or str(x.variable) for x in self._inputs)
            raise TypeError(f"The function takes one value for each of its inputs: ({names}).")
        return [*args, *values]

    @functools.cached_property
    def run_positional(self) -> Callable[..., object]:
        """A closure that converts its arguments and runs the compiled program."""
        filters = list(map(_make_filter, self._inputs))
        program = self._compiled.vm.program.run
        shared_cells = self._compiled.vm.cells[len(filters) :]
        has_single_output = self._compiled.unpack_single
        get_value = itemgetter(0)

        def run(*args: object) -> object:
            results = program(*map(call, filters, args, strict=True), *map(get_value, shared_cells))
            return results[0] if has_single_output else results

        return run


def _make_filter(x: In) -> Callable[[object], object]:
    """Return PyTensor's `filter` for the input `x`, with a fast path for values of its type."""
    x_type = x.variable.type
    slow_filter = functools.partial(x_type.filter, strict=x.strict, allow_downcast=x.allow_downcast)
    if not isinstance(x_type, TensorType) or x.strict or any(n is not None for n in x_type.shape):
        return slow_filter
    dtype, ndim = x_type.numpy_dtype, x_type.ndim
    scalar_types = () if ndim else _SCALAR_TYPES.get(x_type.dtype, ())

    def fast_filter(value: object) -> object:
        if type(value) in scalar_types:
            return np.array(value, dtype)
        if type(value) is np.ndarray and value.dtype is dtype and value.ndim == ndim:
            return value
        return slow_filter(value)

    return fast_filter
