"""Comparison of the numbers that two scripts print, which NumPy may have computed."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from reproductions.listings.call_recording import PrintedLine

_NUMBER = re.compile(
    r"(?<![\w.])-?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?(?![\d_])|(?:nan|inf)\b)"
)
_TIME_OF_DAY = re.compile(r"\b\d\d?:\d\d:\d\d(?:[.,]\d+)?")
_MIN_ROUNDED_DIGITS = 6

type LinePair = tuple[PrintedLine | None, PrintedLine | None]


def find_unmatched_lines(
    left: Sequence[PrintedLine], right: Sequence[PrintedLine], tolerance: float
) -> Iterator[LinePair]:
    """Yield the lines whose numbers differ. One side is None if it prints no counterpart."""
    intervals: dict[int, tuple[list[PrintedLine], list[PrintedLine]]] = defaultdict(
        lambda: ([], [])
    )
    for side, lines in enumerate([left, right]):
        for line in lines:
            text = _TIME_OF_DAY.sub("", line.text).replace("True", "1").replace("False", "0")
            intervals[line.call_count][side].append(line._replace(text=text.strip()))
    for call_count in sorted(intervals):
        yield from _compare_interval(*intervals[call_count], tolerance)


def _compare_interval(
    left: list[PrintedLine], right: list[PrintedLine], tolerance: float
) -> Iterator[LinePair]:
    """Compare lines of one format number for number, and look up the other lines' numbers."""
    right_by_format = defaultdict(list)
    for line in reversed(right):
        right_by_format[_get_format(line)].append(line)
    other_left = []
    for line in left:
        if not (counterparts := right_by_format[_get_format(line)]):
            other_left.append(line)
            continue
        counterpart = counterparts.pop()
        pairs = zip(_parse_numbers(line), _parse_numbers(counterpart), strict=False)
        if not all(_are_equal(*pair, tolerance, _MIN_ROUNDED_DIGITS) for pair in pairs):
            yield line, counterpart
    other_right = [line for lines in right_by_format.values() for line in reversed(lines)]
    unmatched = (
        _find_unmatched_line(other_left, other_right, tolerance),
        _find_unmatched_line(other_right, other_left, tolerance),
    )
    if any(unmatched):
        yield unmatched


def _find_unmatched_line(
    lines: list[PrintedLine], others: list[PrintedLine], tolerance: float
) -> PrintedLine | None:
    """Return the first of `lines` with a number that `others` lack, even as a percentage.

    Integers count only if `lines` have no other numbers, and may be off by 1, as epochs often are.
    """
    numbers = [number for line in others for number in _parse_numbers(line)]
    candidates = [number.scaleb(exponent) for number in numbers for exponent in (0, -2, 2)]
    candidates += [x + offset for x in numbers if _is_integer(x) for offset in (-1, 1)]
    pairs = [(line, number) for line in lines for number in _parse_numbers(line)]
    for line, number in [pair for pair in pairs if not _is_integer(pair[1])] or pairs:
        if not any(_are_equal(number, x, tolerance, min_rounded_digits=2) for x in candidates):
            return line
    return None


def _is_integer(number: Decimal) -> bool:
    return number.as_tuple().exponent == 0


def _get_format(line: PrintedLine) -> str:
    return "".join(_NUMBER.sub("#", line.text).split())


def _parse_numbers(line: PrintedLine) -> list[Decimal]:
    return list(map(Decimal, _NUMBER.findall(line.text)))


def _are_equal(a: Decimal, b: Decimal, tolerance: float, min_rounded_digits: int) -> bool:
    """Return whether `a` and `b` are close. One with `min_rounded_digits` may be rounded."""
    if not (a.is_finite() and b.is_finite()):
        return str(a) == str(b)
    rounding_errors = [
        0.5 * 10.0**exponent
        for _, digits, exponent in (a.as_tuple(), b.as_tuple())
        if isinstance(exponent, int) and exponent < 0 and len(digits) >= min_rounded_digits
    ]
    return math.isclose(a, b, rel_tol=tolerance, abs_tol=max(rounding_errors, default=0))
