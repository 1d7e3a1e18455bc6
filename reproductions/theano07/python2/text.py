"""Python 2's byte strings, files, `print` and 12-digit formatting of floats.

A non-ASCII byte is stored in a `str` as a lone surrogate, as in `os.fsdecode`. Lengths and indices
therefore count bytes, and writing restores the same bytes. Unicode text is written as UTF-8.
"""

import functools
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

__theano07__ = True  # operators that this module applies to tensors have Theano's semantics

_FIRST_SURROGATE = 0xDC00


def from_bytes(value: object) -> Any:
    """Convert bytes to an emulated Python 2 `str`. Return any other value unchanged."""
    return value.decode("ascii", "surrogateescape") if isinstance(value, bytes) else value


def to_bytes(value: object) -> Any:
    """Convert an emulated Python 2 `str` to bytes. Return any other value unchanged."""
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def wrap_bytes_function(function: Callable[..., object]) -> Callable[..., object]:
    """Wrap a `function` that takes and returns bytes, so that it takes and returns `str`."""

    def call(*args: object, **kwargs: object) -> object:
        result = function(*map(to_bytes, args), **kwargs)
        return tuple(map(from_bytes, result)) if type(result) is tuple else from_bytes(result)

    return call


def get_character_code(character: str) -> int:
    """Emulate `ord`, which maps a surrogate back to its byte."""
    code = ord(character)
    return code - _FIRST_SURROGATE if code >> 8 == _FIRST_SURROGATE >> 8 else code


class _Python2Float(float):
    """A float with 12 significant digits in `str`, and in a format with no type or precision."""

    def __str__(self) -> str:
        return format(float(self), ".12")

    def __format__(self, spec: str) -> str:
        sets_precision = "." in spec or spec[-1:].isalpha() or spec.endswith("%")
        return format(float(self if sets_precision else str(self)), spec) if spec else str(self)


def wrap_for_str(value: object) -> object:
    """Return an object whose `str` equals Python 2's `str(value)`."""
    if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind == "f":
        return _Python2Float(value)
    return _Python2Float(value) if type(value) is float else from_bytes(value)


def wrap_for_format(value: object) -> object:
    """Like `wrap_for_str`, but for `format`, which converted a NumPy scalar to a Python float."""
    return _Python2Float(value) if isinstance(value, np.floating) else wrap_for_str(value)


class _OneElementArray(np.ndarray):
    """An array of one element that `%f` and `%d` accept."""

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())


def _wrap_for_percent(value: object) -> object:
    if isinstance(value, np.ndarray) and value.ndim and value.size == 1:
        return value.view(_OneElementArray)
    return wrap_for_str(value)


def apply_percent_format(template: str, values: object) -> str:
    """Return `template % values` as Python 2 formatted it."""
    if isinstance(values, dict) and "%(" in template:
        return template % {key: _wrap_for_percent(value) for key, value in values.items()}
    if isinstance(values, tuple):
        return template % tuple(map(_wrap_for_percent, values))
    return template % _wrap_for_percent(values)


def get_text_method(receiver: object, name: str) -> object:
    """Return `receiver.name`, or an emulation if that method handles bytes or formats floats."""
    match receiver, name:
        case str() as template, "format":
            return lambda *args, **kwargs: template.format(
                *map(wrap_for_format, args),
                **{key: wrap_for_format(value) for key, value in kwargs.items()},
            )
        case str(), "decode":
            return to_bytes(receiver).decode
        case str() as string, "encode":
            return lambda *args, **kwargs: from_bytes(string.encode(*args, **kwargs))
        case np.ndarray() as array, "tostring" | "tobytes":
            return lambda *args: from_bytes(array.tobytes(*args))
        case io.TextIOBase(), "write":
            return functools.partial(_write_text, receiver)
    return getattr(receiver, name)


def _write_text(file: Any, text: str) -> int:
    """Write `text` and clear `file.softspace`. For the console, decode its bytes as UTF-8."""
    if getattr(file, "softspace", False):
        file.softspace = False
    is_console = file is sys.stdout or file is sys.stderr
    return file.write(to_bytes(text).decode("utf-8", "replace") if is_console else text)


def print_function(
    *values: object,
    sep: str | None = None,
    end: str | None = None,
    file: IO[str] | None = None,
    flush: bool = False,
) -> None:
    """Emulate the `print` of `from __future__ import print_function`."""
    file = file or sys.stdout
    line = (" " if sep is None else sep).join(str(wrap_for_str(value)) for value in values)
    _write_text(file, line + ("\n" if end is None else end))
    if flush:
        file.flush()


def print_statement(*values: object, end: str = "\n", file: Any = None) -> None:
    """Emulate the `print` statement. `file.softspace` defers a space until the next value."""
    file = file or sys.stdout
    for value in values:
        item = str(wrap_for_str(value))
        _write_text(file, " " * getattr(file, "softspace", False) + item)
        file.softspace = not (isinstance(value, str) and item[-1:].isspace() and item[-1] != " ")
    if end == "\n":
        _write_text(file, end)


class File:
    """A binary file whose reads return `str` to legacy code, and bytes to libraries."""

    def __init__(self, binary_file: IO[bytes]) -> None:
        self.binary_file = binary_file

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self.binary_file, name)
        is_read = name in ("read", "readline", "getvalue")
        if is_read and "__theano07__" in sys._getframe(1).f_builtins:  # the caller is legacy code
            return wrap_bytes_function(attribute)
        return attribute

    def __enter__(self) -> File:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self.binary_file.__exit__(*exception_info)

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return from_bytes(next(self.binary_file))

    def readlines(self, hint: int = -1) -> list[str]:
        return list(map(from_bytes, self.binary_file.readlines(hint)))

    def write(self, text: str | bytes) -> int:
        self.softspace = False
        return self.binary_file.write(to_bytes(text))

    def writelines(self, lines: Iterable[str | bytes]) -> None:
        self.binary_file.writelines(map(to_bytes, lines))


def wrap_opener(opener: Callable[..., Any]) -> Callable[..., File | IO]:
    """Wrap a function like `open` to return a `File`. Only mode "U" translates line endings."""

    def open(name: object = None, mode: str = "r", *args: object, **kwargs: object) -> File | IO:
        name = kwargs.pop("filename", name)
        if "U" in mode or "encoding" in kwargs:
            kwargs = {"encoding": "ascii", "errors": "surrogateescape", **kwargs}
            return opener(name, mode.replace("U", "").replace("b", "") or "r", *args, **kwargs)
        return File(opener(name, mode.replace("t", "").replace("b", "") + "b", *args, **kwargs))

    return open
