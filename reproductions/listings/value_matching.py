"""Pair the outputs or variables of two calls by value, whatever their names, order or grouping."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from pytensor.graph import Variable

from reproductions.listings.call_recording import Snapshot, compute_norm

FLOAT64_TOLERANCE = 1e-9
FLOAT32_TOLERANCE = 1e-4
# A variable's error is relative to its change, or to this fraction of the change in all variables
# if that is larger. Otherwise, a variable that changes only by rounding would never agree.
_MIN_SCALE_FRACTION = 1e-3
_ROUNDING_ULPS = 4

type Snapshots = Mapping[Variable, Snapshot]


class Match(NamedTuple):
    """Variables of each side that hold the same values, or should. One side may have none."""

    left: tuple[Variable, ...]
    right: tuple[Variable, ...]
    error: float = np.inf
    agrees: bool = False


def get_tolerance(dtypes: Iterable[np.dtype], override: float | None) -> float:
    """Return `override`, or else the relative tolerance for the least precise of `dtypes`."""
    if override is not None:
        return override
    is_single = any(dtype in (np.float16, np.float32, np.complex64) for dtype in dtypes)
    return FLOAT32_TOLERANCE if is_single else FLOAT64_TOLERANCE


def match_values(
    left: Snapshots, right: Snapshots, are_variables: bool, tolerance: float | None
) -> Iterator[Match]:
    """Yield the matches between `left` and `right` that agree, and then describe the remainder.

    Values are first paired one to one. The unpaired values of each side are then concatenated and
    compared. If `are_variables`, the elements are sorted first, since a port may flatten, transpose
    or interleave its parameters. If values remain on both sides, the last match is the closest
    pair, which disagrees. If they remain on one side, each is yielded with an empty counterpart.
    """
    total_scale = math.hypot(*(x.scale for x in left.values()))
    compare = functools.partial(
        _compare_groups,
        min_scale=_MIN_SCALE_FRACTION * total_scale if are_variables else 0,
        tolerance=tolerance,
    )
    other_left, other_right = dict(left), dict(right)

    def remove_match(match: Match) -> Match:
        for keys, others in (match.left, other_left), (match.right, other_right):
            for key in keys:
                del others[key]
        return match

    for x in left:
        matches = (compare({x: left[x]}, {y: right[y]}) for y in other_right)
        if match := next((match for match in matches if match.agrees), None):
            yield remove_match(match)
    pooled_matches: list[Match] = []
    for min_size in 1, 2:  # 2 omits scalars, such as a step counter that only one side has
        groups = (_select_arrays(others, min_size) for others in (other_left, other_right))
        pooled_matches.append(compare(*groups, sort=are_variables))
    if match := next((match for match in pooled_matches if match.agrees), None):
        yield remove_match(match)
    if other_left and other_right:
        x = next(iter(other_left))
        matches = (compare({x: left[x]}, {y: right[y]}) for y in other_right)
        closest = min(matches, key=lambda match: match.error)
        comparable = (m for m in [closest, *pooled_matches] if m.error < np.inf and not m.agrees)
        yield next(comparable, closest)
    else:
        yield from (Match((x,), ()) for x in other_left)
        yield from (Match((), (y,)) for y in other_right)


def _select_arrays(snapshots: Snapshots, min_size: int) -> Snapshots:
    return {key: x for key, x in snapshots.items() if x.value.size >= min_size}


def _compare_groups(
    left: Snapshots, right: Snapshots, min_scale: float, tolerance: float | None, sort: bool = False
) -> Match:
    """Compare the concatenations of `left` and of `right`, relative to their scale."""
    groups = list(left.values()), list(right.values())
    left_size, right_size = (sum(x.value.size for x in group) for group in groups)
    if not left or not right or left_size != right_size:
        return Match(tuple(left), tuple(right))
    a, b = (np.concatenate([x.value.ravel() for x in group]) for group in groups)
    if sort:
        a, b = np.sort(a), np.sort(b)
    with np.errstate(all="ignore"):
        differences = a * np.float64(1) - b
        differences[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        distance = compute_norm(differences) if np.isfinite(differences).all() else np.inf
        epsilon = max((np.finfo(x.dtype).eps for x in (a, b) if x.dtype.kind in "fc"), default=0)
        rounding_error = _ROUNDING_ULPS * float(epsilon) * compute_norm(a)
    scale = max(min_scale, *(math.hypot(*(x.scale for x in group)) for group in groups))
    allowed = get_tolerance([a.dtype, b.dtype], tolerance) * scale + rounding_error
    agrees = distance <= allowed < np.inf or distance == 0
    return Match(tuple(left), tuple(right), distance / (scale or 1), agrees)
