"""The line search of `Minimize`, as pure functions of the previous trials."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_TRIALS = 20
SUFFICIENT_DECREASE = 0.05
SLOPE_RATIO = 0.1
MAX_EXTRAPOLATION = 3.0
MARGIN = 0.1  # the minimum distance of a trial from the ends of its interval, as a fraction


class Trial(NamedTuple):
    """The cost and its directional derivative at a step. Both are NaN if either isn't finite."""

    step: float
    cost: float
    slope: float


def satisfies_wolfe_conditions(start: Trial, trial: Trial) -> bool:
    """Return whether `trial` satisfies the strong Wolfe conditions, relative to `start`."""
    return _has_sufficient_decrease(start, trial) and abs(trial.slope) < -SLOPE_RATIO * start.slope


def choose_next_step(start: Trial, trials: Sequence[Trial]) -> float:
    """Return the step to evaluate after the rejected `trials`.

    Until a trial overshoots, the lower end of the bracket stays at `start`, as in Rasmussen's code.
    """
    low, high = start, None
    for trial in trials:
        if _has_sufficient_decrease(start, trial) and trial.slope < 0:
            low = trial if high else start
        else:
            high = trial
    with np.errstate(all="ignore"):
        if high is None:
            return float(_extrapolate_step(start, trials[-1]))
        return float(_interpolate_step(start, low, high))


def _has_sufficient_decrease(start: Trial, trial: Trial) -> bool:
    return trial.cost - start.cost <= SUFFICIENT_DECREASE * trial.step * start.slope


def _extrapolate_step(start: Trial, last: Trial) -> float:
    """Return a step between 1.1 and 3 times that of `last`, by cubic extrapolation."""
    step = _find_cubic_minimum(start, last)
    max_step = MAX_EXTRAPOLATION * last.step
    return max(step, (1 + MARGIN) * last.step) if 0 <= step <= max_step else max_step


def _interpolate_step(start: Trial, low: Trial, high: Trial) -> float:
    """Return a step between `low` and `high`, by interpolation or, failing that, bisection."""
    width = high.step - low.step
    find_minimum = _find_quadratic_minimum if high.cost > start.cost else _find_cubic_minimum
    step = find_minimum(low, high)
    if not np.isfinite(step):
        return low.step + width / 2
    return min(max(step, low.step + MARGIN * width), high.step - MARGIN * width)


def _find_quadratic_minimum(a: Trial, b: Trial) -> float:
    """Return the minimizer of the parabola with the cost and slope of `a`, and the cost of `b`."""
    width = np.float64(b.step - a.step)
    return a.step + width / 2 * a.slope / (a.slope - (b.cost - a.cost) / width)


def _find_cubic_minimum(a: Trial, b: Trial) -> float:
    """Return the local minimizer of the cubic with the costs and slopes of `a` and `b`.

    The result isn't finite if there is none. At a fraction t of the interval from `a` to `b`, the
    slope of the cubic is a.slope + 2·p·t + 3·q·t².
    """
    width = np.float64(b.step - a.step)
    secant = (b.cost - a.cost) / width
    p = 3 * secant - 2 * a.slope - b.slope
    q = a.slope + b.slope - 2 * secant
    return a.step - width * a.slope / (p + np.sqrt(p * p - 3 * q * a.slope))
