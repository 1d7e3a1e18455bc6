"""Intercept `theano.function`, `pytensor.function` and `grad`, and report to an `Observer`."""

import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable

from reproductions.common.code_origin import is_project_file
from reproductions.common.console import propagate_interrupt
from reproductions.common.errors import SourceLocation
from reproductions.theano07.errors import ScriptInterrupt
from reproductions.theano07.theano.function import Function
from reproductions.theano07.theano.names import THEANO
from symbolic.graph.variables import as_list

type CallHook = Callable[[Sequence[object], Any], None]

_pytensor_function = pytensor.function
_pytensor_grad = pytensor.grad
_ASSIGNMENT = re.compile(r"\s*(?:\w+\.)*(\w+)\s*=[^=]")


class StopScript(ScriptInterrupt):
    """An observer raises this to end the script. `Script.run` then returns normally."""


class Gradient(NamedTuple):
    """A call of `grad`, which returned `results`."""

    cost: Variable | None
    wrt: list[Variable]
    consider_constant: list[Variable]
    results: list[Variable]


class Observer:
    """The base class of observers. An exception in a method or a call hook ends the script."""

    def observe_function(self, function: ObservedFunction) -> None:
        """Handle a function that the script has just compiled, such as by setting its hooks."""

    def observe_gradient(self, gradient: Gradient) -> None:
        """Handle a call of `grad`."""


class ObservedFunction:
    """The object that a script receives in place of a compiled function.

    Attributes:
        name: The variable that the script assigns it to, or else its `name` argument, or "".
        location: The file and the line that compiled it.
        inputs, outputs: Lists of variables.
        updates, givens: Dicts of the script's arguments. `updates` omits default updates.
        run: The compiled callable, which takes a value for each input. An observer may wrap it.
        before_call: None, or a hook that is called with no arguments before each call.
        pending_values: During `before_call`, the values of the inputs.
        after_call: None, or a hook that is called with the values of the inputs, as the script
            passed them, and the result. That is one value if `has_single_output`, or else a list.
    """

    def __init__(
        self, compile_function: Callable[..., Any], arguments: dict[str, Any], caller: FrameType
    ) -> None:
        self._compile_function = compile_function
        self._arguments = arguments
        self._session = _sessions[-1]
        self.updates: dict[SharedVariable, Variable] = dict(arguments.get("updates") or ())
        self.givens: dict[Variable, Variable] = dict(arguments.get("givens") or ())
        self._compile()
        self.location: SourceLocation = caller.f_code.co_filename, caller.f_lineno
        assignment = _ASSIGNMENT.match(linecache.getline(*self.location))
        self.name: str = assignment[1] if assignment else arguments.get("name") or ""
        self.inputs: list[Variable] = list(map(_unwrap_variable, arguments["inputs"]))
        outputs = arguments.get("outputs")
        self.has_single_output = not isinstance(outputs, list | tuple | None)
        output_list = [outputs] if self.has_single_output else outputs or []
        self.outputs: list[Variable] = list(map(_unwrap_variable, output_list))
        self.before_call: Callable[[], None] | None = None
        self.after_call: CallHook | None = None

    def replace_graphs(
        self, outputs: Sequence[Variable], updates: Mapping[SharedVariable, Variable]
    ) -> None:
        """Recompile with these `outputs` and `updates`. In `before_call`, it affects that call."""
        self.outputs, self.updates = list(outputs), dict(updates)
        if outputs:
            self._arguments["outputs"] = outputs[0] if self.has_single_output else self.outputs
        self._arguments |= {"updates": list(updates.items()), "on_unused_input": "ignore"}
        self._compile()

    def _compile(self) -> None:
        self._function = self._compile_function(**self._arguments)
        is_theano = isinstance(self._function, Function)
        self.run = self._function.run_positional if is_theano else self._function
        self._input_count = len(self._arguments["inputs"])

    def __call__(self, *args: object, **kwargs: object) -> object:
        if kwargs or len(args) != self._input_count:
            args = self._bind_arguments(args, kwargs)
        if self.before_call:
            self.pending_values = args
            self._session.notify(self.before_call)
        result = self.run(*args)
        if self.after_call:
            try:  # `notify` is inlined here, since a step may take only microseconds
                self.after_call(args, result)
            except (Exception, StopScript) as error:
                self._session.stop_script(error)
        return result

    def _bind_arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple:
        """Return a value for each input, in order."""
        if isinstance(self._function, Function):
            return tuple(self._function.bind_arguments(args, kwargs))
        names = [x.name for x in self._arguments["inputs"][len(args) :]]
        if set(names) != kwargs.keys():
            raise TypeError(f"The function takes one value for each of its inputs: {self.inputs}.")
        return *args, *map(kwargs.get, names)

    def __getattr__(self, name: str) -> object:
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy the plain function."""
        return next, (iter([self._function]),)

    def __copy__(self) -> object:
        return self._function.__copy__()


class _Session:
    """The observation of one run of a script."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.functions: list[ObservedFunction] = []
        self.is_notifying = False  # the observer's own calls are not observed
        self.error: BaseException | None = None

    def notify(self, hook: Callable[..., None], *arguments: object) -> None:
        """Call the observer's `hook`, and end the script if it raises an exception."""
        self.is_notifying = True
        try:
            hook(*arguments)
        except (Exception, StopScript) as error:
            self.stop_script(error)
        finally:
            self.is_notifying = False

    def stop_script(self, error: BaseException | None = None) -> None:
        """Raise StopScript, now and at every later call, in case a library catches it."""
        self.error = self.error or error
        self.stop_at_next_call()
        raise StopScript

    def stop_at_next_call(self) -> None:
        for function in self.functions:
            function.before_call = self.stop_script


_sessions: list[_Session] = []


@contextmanager
def observe_script(observer: Observer) -> Iterator[None]:
    """Report to `observer` within the block. On exit, raise any error that it raised."""
    session = _Session(observer)
    target = f"{__name__}.{compile_theano_function.__name__}"
    _sessions.append(session)
    try:
        with (
            propagate_interrupt(session.stop_at_next_call),  # the script may catch Ctrl-C
            patch.dict(THEANO, {"theano.function": target, "theano.compile.function": target}),
            patch.object(pytensor, "function", _compile_pytensor_function),
            patch.object(pytensor, "grad", _differentiate),
            patch.object(pytensor.gradient, "grad", _differentiate),
            patch.object(pt, "grad", _differentiate),
        ):
            yield
    except StopScript:
        pass
    finally:
        _sessions.pop()
    if isinstance(session.error, Exception):
        raise session.error


def compile_theano_function(*args: object, **kwargs: object) -> object:
    """Replace `theano.function`."""
    return _compile_observed(Function, args, kwargs, sys._getframe(1))


def _compile_pytensor_function(*args: object, **kwargs: object) -> object:
    return _compile_observed(_pytensor_function, args, kwargs, sys._getframe(1))


def _compile_observed(
    compile_function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    caller: FrameType,
) -> object:
    """Call `compile_function`, and observe the result unless this project is the `caller`."""
    session = _get_active_session()
    if session is None or is_project_file(caller.f_code.co_filename):
        return compile_function(*args, **kwargs)
    arguments = inspect.signature(compile_function).bind(*args, **kwargs).arguments
    for name in "updates", "givens":
        if isinstance(arguments.get(name), Iterator):
            arguments[name] = list(arguments[name])
    function = ObservedFunction(compile_function, arguments, caller)
    session.functions.append(function)
    session.notify(session.observer.observe_function, function)
    return function


def _differentiate(
    cost: Variable | None, wrt: Any, consider_constant: Any = None, *args: Any, **kwargs: Any
) -> object:
    results = _pytensor_grad(cost, wrt, consider_constant, *args, **kwargs)
    if session := _get_active_session():
        gradient = Gradient(cost, as_list(wrt), list(consider_constant or ()), as_list(results))
        session.notify(session.observer.observe_gradient, gradient)
    return results


def _get_active_session() -> _Session | None:
    """Return the session, or None if no script is running or an observer's hook is.

    A library may keep a reference to the patched `grad` or `function` after the script has ended.
    """
    return _sessions[-1] if _sessions and not _sessions[-1].is_notifying else None


def _unwrap_variable(value: Any) -> Variable:
    """Return the variable of an `In` or an `Out`, or else `value`."""
    return getattr(value, "variable", value)
