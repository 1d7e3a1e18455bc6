"""The range and tick labels of the y-axis, chosen so that outliers don't flatten other curves."""

from dataclasses import dataclass

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from plots.aggregation import Curve

MAX_MAGNITUDE = 1e150  # larger values overflow Matplotlib's arithmetic
_MARGIN = 0.05  # as a fraction of the range, on each side
_MAX_DECADES = 16
# By a minor tick's leading digit, the longest axis (in decades) on which it is labeled.
_MAX_LABELED_DECADES = {2: 2.5, 5: 2.5, 3: 1.2, 7: 1.2}


@dataclass(frozen=True)
class Scale:
    """The range of values to show. With `has_zero`, a log scale gets a linear segment for 0."""

    low: float
    high: float
    is_log: bool = False
    has_zero: bool = False
    is_percent: bool = False

    @property
    def is_decimal(self) -> bool:
        """Whether the tick labels are short enough without scientific notation."""
        return not self.is_log or (self.low >= 1e-3 and self.high < 1e5)

    @property
    def longest_tick_label(self) -> str:
        """A text at least as wide as any tick label, for sizing the margin."""
        relative_offset = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = "0" * int(np.log10(max(1, relative_offset)))
        has_only_powers = self.high > 1000 * self.low
        return f"0.0005{digits}" if self.is_decimal or has_only_powers else f"0.0 × 10−00{digits}"

    def normalize(self, values: np.ndarray | float) -> np.ndarray:
        """Map `values` to positions along the axis, with `low` at 0 and `high` at 1."""
        values = np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        limits = np.array([self.low, self.high])
        if self.is_log:
            values = np.log10(np.maximum(values, 1 / MAX_MAGNITUDE**2))
            limits = np.log10(limits)
        with np.errstate(over="ignore"):
            return (values - limits[0]) / (limits[1] - limits[0])

    def is_above(self, values: np.ndarray) -> np.ndarray:
        return self.normalize(values) > 1 + _MARGIN

    def is_below(self, values: np.ndarray) -> np.ndarray:
        return (self.normalize(values) < -_MARGIN) & ~(self.has_zero & (values == 0))

    def format_value(self, value: float) -> str:
        """Return `value` as a percentage, or to three significant digits."""
        if self.is_percent:
            return f"{100 * value:.6g}%"
        rounded = float(f"{value:.3g}")
        mantissa, _, exponent = f"{rounded:g}".partition("e")
        return (f"{mantissa}e{int(exponent)}" if exponent else mantissa).replace("-", "−")

    def apply_to(self, axes: Axes, is_decimal: bool) -> None:
        """Autoscale `axes` to this range instead of its lines. Lines added later can extend it."""
        if self.has_zero:
            threshold = 10 ** np.floor(np.log10(self.low))
            decades = np.log10(self.high / threshold)
            axes.set_yscale("symlog", linthresh=threshold, linscale=max(0.3, 0.08 * decades))
            axes.yaxis.get_major_locator().set_params(numticks=9)  # type: ignore[call-arg]
            axes.yaxis.set_major_formatter(_SparseLogFormatter(is_decimal))
        elif self.is_log:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(_SparseLogFormatter(is_decimal))
            axes.yaxis.set_minor_formatter(_SparseLogFormatter(is_decimal))
        elif self.is_percent:
            axes.yaxis.set_major_formatter(_AccuracyFormatter(1))
        axes.ignore_existing_data_limits = True
        left, right = axes.get_xlim()
        axes.update_datalim([(left, 0 if self.has_zero else self.low), (right, self.high)])
        axes.set_ymargin(_MARGIN)
        axes.autoscale_view(scalex=False)


class _AccuracyFormatter(ticker.PercentFormatter):
    """Omits the label of a tick that is in the margin beyond 0% or 100%."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) if 0 <= round(x, 10) <= 1 else ""


class _SparseLogFormatter(ticker.LogFormatterSciNotation):
    """Labels the ticks that fit on a short panel, as 2 × 10⁻¹ or, if `is_decimal`, as 0.2.

    On a range of one or two decades, the base class labels either only the powers of 10 or so many
    ticks that they overlap, depending on `minor_thresholds`.
    """

    def __init__(self, is_decimal: bool) -> None:
        super().__init__(minor_thresholds=(np.inf, np.inf))
        self._is_decimal = is_decimal

    def __call__(self, x: float, pos: int | None = None) -> str:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        decades = np.log10(high) - np.log10(low) if low > 0 else np.inf
        leading_digit = int(f"{abs(x):.0e}"[0])
        if leading_digit > 1 and decades > _MAX_LABELED_DECADES.get(leading_digit, 0.5):
            return ""
        return f"{x:,.10g}" if self._is_decimal else super().__call__(x, pos)


def fit_scale(values: np.ndarray, is_log: bool, is_percent: bool = False) -> Scale:
    """Return a scale that spans the finite `values`. `is_log` applies only if one is positive."""
    if is_log and (positive := values[values > 1 / MAX_MAGNITUDE]).size:
        high = positive.max()
        low = max(positive.min(), high / 10**_MAX_DECADES)
        padding = 2.0 if high / low < 1 + 1e-7 else 1
        return Scale(low / padding, high * padding, is_log=True, has_zero=bool((values == 0).any()))
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    padding = 0.0
    if high - low <= max(1e-7 * abs(high), 1 / MAX_MAGNITUDE):
        padding = 0.01 * (abs(high) if abs(high) > 1 / MAX_MAGNITUDE else 1)
    return Scale(low - padding, high + padding, is_percent=is_percent)


def fit_cost_scale(curves: list[Curve]) -> Scale:
    """Return a scale that excludes exploding costs. It is logarithmic unless a cost is negative."""
    values = _collect_values(curves)
    minima = [curve.low[np.abs(curve.low) < MAX_MAGNITUDE] for curve in curves]
    minima = [costs for costs in minima if costs.size]
    if not minima:
        return fit_scale(values, is_log=False)
    # A cost has exploded if it is far above both the smallest initial cost and the final costs of
    # the decreasing curves of a comparable magnitude.
    initial_cost = min(abs(costs[0]) for costs in minima)
    max_comparable = 1000 * initial_cost
    final_costs = [abs(costs[-1]) for costs in minima if costs[-1] < costs[0]]
    typical_cost = max([initial_cost, *(cost for cost in final_costs if cost <= max_comparable)])
    lowest = _collect_values([curve for curve in curves if not curve.failure_count]).min(initial=0)
    lowest = min(lowest, *(costs[0] for costs in minima if abs(costs[0]) <= max_comparable))
    if lowest < 0:
        limit = 4 * max(typical_cost, -lowest)
        return fit_scale(values[np.abs(values) <= limit], is_log=False)
    limit = max(20 * typical_cost, 10)
    return fit_scale(values[(values >= 0) & (values <= limit)], is_log=True)


def fit_accuracy_scale(curves: list[Curve]) -> Scale:
    """Return a percentage scale that spans every value, since an accuracy is bounded."""
    return fit_scale(_collect_values(curves), is_log=False, is_percent=True)


def fit_state_scale(curves: list[Curve]) -> Scale:
    """Return a scale that spans every value: logarithmic for over a decade with none negative."""
    values = _collect_values(curves)
    positive = values[values > 0]
    spans_decade = positive.size > 0 and positive.max() / 10 > positive.min()
    return fit_scale(values, is_log=bool(spans_decade and values.min() >= 0))


def _collect_values(curves: list[Curve]) -> np.ndarray:
    """Return the medians and bounds of `curves` that are small enough to draw."""
    arrays = [array for curve in curves for array in (curve.low, curve.median, curve.high)]
    values = np.concatenate([[], *arrays])
    return values[np.abs(values) < MAX_MAGNITUDE]
