"""The built-in names for legacy code, and the helpers that transformed code calls."""

import builtins
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any, NoReturn, SupportsFloat

import numpy as np

from reproductions.theano07.errors import ScriptInterrupt, UnsupportedFeatureError
from reproductions.theano07.python2 import arithmetic, rng, text
from reproductions.theano07.python2.syntax import Dialect
from reproductions.theano07.python2.transforms import INTERRUPT_NAME
from reproductions.theano07.theano.variables import LEGACY_MARKER


def make_builtins(dialect: Dialect) -> dict[str, object]:
    """Return the built-in names of `dialect`, with the helpers that transformed code calls."""
    is_python2 = dialect is not Dialect.PYTHON3
    is_ambiguous = dialect is Dialect.EITHER
    operators = arithmetic.get_operators(is_python2, is_ambiguous)
    names = vars(builtins) | {
        LEGACY_MARKER: True,
        **{f"__legacy_{name}__": operator for name, operator in operators.items()},
        "__augmented_target__": arithmetic.AugmentedTarget,
        INTERRUPT_NAME: ScriptInterrupt,
        "__report_skipped_import__": _report_skipped_import,
        "sum": arithmetic.sum_with_promotion,
    }
    if not is_python2:
        return names
    return names | {
        "__wrap_for_str__": text.wrap_for_str,
        "__get_method__": _get_method,
        "__convert_index__": _convert_index,
        "__unwrap_scalar__": _unwrap_scalar,
        "__print_statement__": text.print_statement,
        "sorted": _sorted,
        "round": functools.partial(_round, is_ambiguous=is_ambiguous),
        "range": lambda *limits: list(range(*limits)),
        "zip": lambda *sequences, **options: list(zip(*sequences, **options)),  # noqa: B905
        "map": _map,
        "filter": _filter,
        "print": text.print_function,
        "format": lambda value, spec="": format(text.wrap_for_format(value), spec),
        "xrange": range,
        "reduce": functools.reduce,
        "cmp": lambda a, b: int(a > b) - int(a < b),
        "hash": rng.compute_python2_hash,
        "isinstance": _isinstance,
        "long": int,
        **dict.fromkeys(["unicode", "basestring", "bytes"], str),
        "unichr": chr,
        "chr": lambda code: text.from_bytes(bytes([code])),
        "ord": text.get_character_code,
        **dict.fromkeys(["open", "file"], text.wrap_opener(open)),
        "raw_input": input,
        "StandardError": Exception,
        **{name: functools.partial(_reject_call, name) for name in ("exec", "input")},
    }


def _round(number: SupportsFloat, ndigits: int = 0, *, is_ambiguous: bool) -> float:
    """Round half away from zero, and always return a float."""
    number = float(number)
    if not math.isfinite(number):
        return number
    exact_context = Context(prec=2000, rounding=ROUND_HALF_UP)
    rounded = float(exact_context.quantize(Decimal(number), Decimal(1).scaleb(-int(ndigits))))
    if is_ambiguous and rounded != round(number, ndigits):
        raise arithmetic.make_ambiguity_error(f"round({number})")
    return rounded


def _map(function: Callable[..., object] | None, *sequences: Iterable[object]) -> list[object]:
    """Return a list, and pad shorter `sequences` with None."""
    if function is None:
        return list(itertools.zip_longest(*sequences) if sequences[1:] else sequences[0])
    if function is str:
        return [str(text.wrap_for_str(value)) for value in sequences[0]]
    return list(itertools.starmap(function, itertools.zip_longest(*sequences)))


def _filter(function: Callable[..., object] | None, sequence: Iterable[Any]) -> Iterable[object]:
    """Return a str or a tuple if `sequence` is one, and otherwise a list."""
    items = filter(function, sequence)
    if isinstance(sequence, str):
        return "".join(items)
    return tuple(items) if isinstance(sequence, tuple) else list(items)


def _isinstance(value: object, classinfo: type | tuple[type, ...]) -> bool:
    """Treat `np.int64` as a subclass of `int`."""
    return isinstance(value, classinfo) or (type(value) is np.int64 and isinstance(0, classinfo))


def _sorted(
    values: Iterable[Any],
    cmp: Callable[..., int] | None = None,
    key: Callable[..., Any] | None = None,
    reverse: bool = False,
) -> list[object]:
    """Sort `values`, optionally with the comparison function `cmp`."""
    if cmp is None:
        return sorted(values, key=key, reverse=reverse)
    to_key = functools.cmp_to_key(cmp)
    return sorted(values, key=lambda value: to_key(key(value) if key else value), reverse=reverse)


def _get_method(receiver: object, name: str) -> object:
    """Return `receiver.name`, or an emulation if that method's behavior has changed."""
    if name == "clip" and isinstance(receiver, np.ndarray):
        return lambda *limits, **kwargs: receiver.clip(
            *arithmetic.promote_scalars(receiver, *limits)[1:], **kwargs
        )
    is_generator = receiver is np.random or isinstance(receiver, np.random.RandomState)
    if name == "multinomial" and is_generator:
        return functools.partial(rng.draw_multinomial, receiver)
    if name == "sort" and isinstance(receiver, list):
        return lambda *args, **kwargs: receiver.__setitem__(
            slice(None), _sorted(receiver, *args, **kwargs)
        )
    return text.get_text_method(receiver, name)


def _convert_index(key: object) -> object:
    """Convert a list of bools to the indices 0 and 1, as NumPy 1.11 did."""
    is_bool_list = type(key) is list and key and isinstance(key[0], bool | np.bool_)
    return np.array(key, int) if is_bool_list else key


def _unwrap_scalar(value: object) -> object:
    """Convert an array of one element to a scalar, as `float` and `int` did."""
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _reject_call(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedFeatureError(
        f"{name} is not supported, because it would run code without Python 2's semantics."
    )


def _report_skipped_import(line: int) -> None:
    print(f"Skipped the unused import on line {line}: {sys.exception()}", file=sys.stderr)
