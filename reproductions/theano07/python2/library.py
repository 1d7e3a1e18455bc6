"""Overrides of library attributes that were changed or removed after Python 2 and NumPy 1.11."""

import array
import base64
import bz2
import collections.abc
import csv
import functools
import gzip
import hashlib
import importlib.metadata
import inspect
import io
import itertools
import string
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from reproductions.theano07.python2 import pickles, rng, text
from reproductions.theano07.python2.arithmetic import get_operators, is_integer, promote_scalars

Overrides = dict[str, dict[str, object]]  # module name -> attribute name -> legacy value


class _ModuleProxy:
    """A view of `module` in which `overrides` replace attributes, also in its submodules."""

    _overrides: Overrides

    def __init__(self, module: ModuleType, overrides: Overrides) -> None:
        attributes = overrides[module.__name__]
        public_names = [name for name in vars(module) if not name.startswith("_")]
        exported_names = [*getattr(module, "__all__", public_names), *attributes]
        vars(self).update(__all__=exported_names, _module=module, _overrides=overrides)
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> object:
        return apply_overrides(getattr(self._module, name), self._overrides)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)


def apply_overrides(value: object, overrides: Overrides) -> object:
    """Return a proxy if `value` is a module with `overrides`, and otherwise `value` itself."""
    if isinstance(value, ModuleType) and value.__name__ in overrides:
        return _ModuleProxy(value, overrides)
    return value


def make_pkg_resources() -> ModuleType:
    """Return a stub of the removed `pkg_resources`, from which libraries read their version."""
    module = ModuleType("pkg_resources")
    vars(module).update(
        get_distribution=importlib.metadata.distribution,
        DistributionNotFound=importlib.metadata.PackageNotFoundError,
    )
    return module


class _PromotingFunction:
    """A NumPy `function` whose arguments in the slice `operands` are promoted as in NumPy 1.11."""

    def __init__(self, function: Callable[..., object], operands: slice = slice(2)) -> None:
        self._function = function
        self._operands = operands

    def __call__(self, *args: object, **kwargs: object) -> object:
        arguments = list(args)
        arguments[self._operands] = promote_scalars(*args[self._operands])
        return self._function(*arguments, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_function"), name)


def _wrap_rounding_ufunc(ufunc: Callable[..., object]) -> Callable[..., object]:
    """Wrap `ufunc` to return floats for integer input."""

    def call(x: ArrayLike, *args: object, **kwargs: object) -> object:
        if is_integer(x):
            x = np.asarray(x, np.result_type(np.asarray(x).dtype, "float16"))
        return ufunc(x, *args, **kwargs)

    return call


def _divide(a: ArrayLike, b: ArrayLike, *args: object, **kwargs: object) -> object:
    """Emulate `np.divide` under Python 2, where it floored integers."""
    ufunc: Callable[..., object] = np.floor_divide if is_integer(a) and is_integer(b) else np.divide
    return ufunc(a, b, *args, **kwargs)


def _fromstring(
    string: str, dtype: DTypeLike = float, count: int = -1, sep: str = ""
) -> np.ndarray:
    """Emulate `np.fromstring`, which read binary data if `sep` was empty."""
    if sep:
        return np.fromstring(string, dtype, count, sep=sep)
    return np.frombuffer(text.to_bytes(string), dtype, count).copy()


class _CastTable:
    """Emulates `np.cast`, which mapped each numeric dtype to a conversion function."""

    def __getitem__(self, dtype: DTypeLike) -> Callable[..., np.ndarray]:
        return functools.partial(np.array, dtype=np.dtype(dtype))


_NUMPY_OVERRIDES = {
    **{
        name: _PromotingFunction(value)
        for name, value in vars(np).items()
        if isinstance(value, np.ufunc) and value.nin == 2 and name != "pow"
    },
    **{name: _wrap_rounding_ufunc(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    "where": _PromotingFunction(np.where, slice(1, 3)),
    "clip": _PromotingFunction(np.clip, slice(3)),
    "full": lambda shape, fill_value, dtype=float: np.full(shape, fill_value, dtype),
    "load": functools.partial(np.load, allow_pickle=True, encoding="latin1"),
    "frombuffer": lambda buffer, *args, **kw: np.frombuffer(text.to_bytes(buffer), *args, **kw),
    "fromstring": _fromstring,
    **{"float": float, "int": int, "object": object, "float_": np.float64, "mat": np.asmatrix},
    **{"Inf": np.inf, "infty": np.inf, "NaN": np.nan, "product": np.prod, "alltrue": np.all},
    **{"Infinity": np.inf, "PINF": np.inf, "NINF": -np.inf, "NAN": np.nan},
    **{"complex": complex, "complex_": np.complex128, "str": str, "bool8": np.bool_},
    **{"cumproduct": np.cumprod, "sometrue": np.any, "round_": np.round, "rank": np.ndim},
    **{"row_stack": np.vstack, "trapz": np.trapezoid, "alen": len},
    "in1d": lambda ar1, *args, **kwargs: np.isin(ar1, *args, **kwargs).ravel(),
    "asfarray": lambda a, dtype=float: np.asarray(
        a, dtype if np.dtype(dtype).kind == "f" else float
    ),
    "asscalar": lambda a: a.item(),
    "cast": _CastTable(),
    # `from numpy import *` did not shadow these built-in names.
    "__all__": sorted(set(np.__all__) - {"abs", "bool", "max", "min", "pow", "round"}),
}


class _CsvWriter:
    """Emulates `csv.writer`, which wrote every digit of a float64, where `str` gives 12."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._writer = csv.writer(*args, **kwargs)

    def writerow(self, row: Iterable[object]) -> None:
        self._writer.writerow([f"{x!r}" if type(x) is np.float64 else x for x in row])

    def writerows(self, rows: Iterable[Iterable[object]]) -> None:
        for row in rows:
            self.writerow(row)


class _Popen(subprocess.Popen[bytes]):
    """A process whose pipes legacy code reads and writes as `str`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in "stdin", "stdout", "stderr":
            pipe = getattr(self, name)
            if pipe is not None and not self.universal_newlines:
                setattr(self, name, text.File(pipe))

    def communicate(self, input: Any = None, timeout: float | None = None) -> Any:
        data = input if self.universal_newlines else text.to_bytes(input)
        return tuple(map(text.from_bytes, super().communicate(data, timeout)))


def _wrap_tempfile_opener(opener: Callable[..., object]) -> Callable[..., object]:
    """Like `text.wrap_opener`, for the functions of `tempfile`, which take no file name."""
    open_file = text.wrap_opener(lambda _, mode, **options: opener(mode, **options))
    return lambda mode="w+b", **options: open_file(None, mode, **options)


_ALPHABETS = "letters", "lowercase", "uppercase"
_STRING_FUNCTIONS = "count find lower lstrip replace rfind rstrip split strip upper zfill"
_ABSTRACT_CLASSES = set(collections.abc.__all__) - {"ByteString"}
_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")

# Removed from the standard library by Python 3.11, but present in both Pythons of 2015.
_STDLIB_OVERRIDES: Overrides = {
    "collections": {name: getattr(collections.abc, name) for name in _ABSTRACT_CLASSES},
    "inspect": {"getargspec": lambda function: _ArgSpec(*inspect.getfullargspec(function)[:4])},
    "time": {"clock": time.process_time},
}


def make_overrides(is_python2: bool) -> Overrides:
    """Return the overrides by Python 3 module name. NumPy 1.11's apply under both versions."""
    if not is_python2:
        return _STDLIB_OVERRIDES | {"numpy": _NUMPY_OVERRIDES}
    return _STDLIB_OVERRIDES | {
        "numpy": _NUMPY_OVERRIDES | {"divide": _PromotingFunction(_divide)},
        "math": {"floor": lambda x: float(np.floor(x)), "ceil": lambda x: float(np.ceil(x))},
        "operator": {"div": get_operators(is_python2=True)["div"]},
        "sys": {"maxint": sys.maxsize},
        "string": {
            **{name: getattr(string, f"ascii_{name}") for name in _ALPHABETS},
            **{name: getattr(str, name) for name in _STRING_FUNCTIONS.split()},
            "join": lambda words, sep=" ": sep.join(words),
            "atoi": int,
            "atof": float,
        },
        "types": {
            **{f"{cls.__name__.title()}Type": cls for cls in (int, float, list, tuple, dict)},
            **{"BooleanType": bool, "LongType": int, "StringType": str, "StringTypes": (str,)},
        },
        "subprocess": {
            "Popen": _Popen,
            "check_output": text.wrap_bytes_function(subprocess.check_output),
        },
        "tempfile": {
            name: _wrap_tempfile_opener(getattr(tempfile, name))
            for name in ("TemporaryFile", "NamedTemporaryFile")
        },
        "random": rng.make_random_functions(),
        "itertools": {
            "izip": zip,
            "imap": map,
            "ifilter": filter,
            "ifilterfalse": itertools.filterfalse,
            "izip_longest": itertools.zip_longest,
        },
        "pickle": {
            name: getattr(pickles, name) for name in ("load", "loads", "dump", "dumps", "Unpickler")
        },
        "array": {"array": lambda code, *values: array.array(code, *map(text.to_bytes, values))},
        "csv": {"writer": _CsvWriter},
        # These two need a proxy only to apply the overrides of the modules that they export.
        "six": {},
        "six.moves": {},
        "gzip": dict.fromkeys(["open", "GzipFile"], text.wrap_opener(gzip.GzipFile)),
        "bz2": {"BZ2File": text.wrap_opener(bz2.BZ2File)},
        "io": {"BytesIO": lambda data="": text.File(io.BytesIO(text.to_bytes(data)))},
        **{
            module.__name__: {
                name: text.wrap_bytes_function(getattr(module, name)) for name in names
            }
            for module, names in [
                (struct, ["pack", "unpack", "unpack_from"]),
                (base64, ["b64encode", "b64decode"]),
                (zlib, ["compress", "decompress"]),
                (hashlib, ["md5", "sha1", "sha256"]),
            ]
        },
    }
