"""Ranges of hyperparameters, such as `1e-5..0.1`, and quasi-random draws from them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

lazy from scipy.stats import qmc

from reproductions.common.errors import InputError
from symbolic.rules.ranges import SearchRange

SIGNIFICANT_DIGITS = 2
MAX_DRAWS_PER_TRIAL = 16  # after rounding, a narrow range has few distinct values

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(?P<low>{_NUMBER})\s*\.\.(?!\.)\s*(?P<high>{_NUMBER})")
_RANGE_START = re.compile(rf"{_NUMBER}\s*\.\.")

type Point = dict[str, object]  # a value for each hyperparameter
type Axis = SearchRange | Sequence[object]


def is_range(value: object) -> bool:
    """Return whether `value` is a `SearchRange`, or text that starts with a number and `..`."""
    if isinstance(value, str):
        return bool(_RANGE_START.match(value))
    return isinstance(value, SearchRange)


def parse_axis(name: str, values: list[object]) -> Axis:
    """Return the range that `values` holds, as text or as a `SearchRange`, or else `values`."""
    if not any(map(is_range, values)):
        return values
    if len(values) > 1:
        raise InputError(f"{name} has a range and other values. Give one range, or only values.")
    (value,) = values
    bounds = value if isinstance(value, SearchRange) else _parse_range(name, str(value))
    if not -math.inf < bounds.low < bounds.high < math.inf:
        raise InputError(f"The range of {name} is {value}; expected finite bounds, low first.")
    return bounds


def draw_points(
    axes: Mapping[str, Axis], count: int, integer_names: Collection[str]
) -> list[Point]:
    """Return the first `count` distinct points of the Sobol sequence, or all if there are fewer.

    The sequence isn't scrambled, so it needs no seed. It starts at the centre of the ranges.
    An axis with one value takes no dimension of it.
    """
    names = [name for name, axis in axes.items() if isinstance(axis, SearchRange) or len(axis) > 1]
    sampler = qmc.Sobol(len(names), scramble=False).fast_forward(1)  # skips the lowest corner
    points: dict[str, Point] = {}
    for coordinates in sampler.random(MAX_DRAWS_PER_TRIAL * count).tolist():
        fractions = dict(zip(names, coordinates, strict=True))
        point = {
            name: _get_value(axis, fractions.get(name, 0), name in integer_names)
            for name, axis in axes.items()
        }
        points[repr(point)] = point
        if len(points) == count:
            break
    return list(points.values())


def _parse_range(name: str, text: str) -> SearchRange:
    if not (bounds := _RANGE.fullmatch(text)):
        raise InputError(f"Can't parse the range {name}={text}. Write it as in {name}=1e-5..0.1.")
    return SearchRange(*map(_parse_number, bounds.groups()))


def _parse_number(text: str) -> float:
    return int(text) if re.fullmatch(r"[-+]?\d{1,18}", text) else float(text)


def _get_value(axis: Axis, fraction: float, is_integer: bool) -> object:
    """Return the rounded value that lies `fraction` of the way along `axis`."""
    if not isinstance(axis, SearchRange):
        return axis[int(fraction * len(axis))]
    low, high = axis.low, axis.high
    if high < 1 < low + high:  # a decay rate: nearer to 1 than to 0
        value = float(1 - _round_value(_interpolate(1 - low, 1 - high, fraction)))
    else:
        value = float(_round_value(_interpolate(low, high, fraction)))
    value = min(max(value, low), high)
    return round(value) if is_integer else float(value)


def _interpolate(start: float, end: float, fraction: float) -> float:
    """Interpolate geometrically between positive bounds, and linearly otherwise."""
    if start > 0:
        return math.pow(start, 1 - fraction) * math.pow(end, fraction)
    return (1 - fraction) * start + fraction * end


def _round_value(value: float) -> Decimal:
    """Round to SIGNIFICANT_DIGITS, as a `Decimal`, so that 1 − x gains no further digits."""
    return Decimal(f"{value:.{SIGNIFICANT_DIGITS}g}")
