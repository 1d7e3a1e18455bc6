"""One panel of curves on ordinary axes.

`axes.lines` holds the data. Annotations are added to the figure, and positioned at draw time.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import ConnectionPatch
from matplotlib.transforms import ScaledTranslation, Transform

from plots.aggregation import Curve
from plots.labels import GRAY, Label, LabelColumn, call_before_draw, convert_to_axes_coordinates
from plots.scale import MAX_MAGNITUDE, Scale
from plots.style import escape_text

_MARKER_COUNT = 5  # on a long curve
_DODGE_WIDTH = 2.0  # inches over which single-epoch curves are spread
_TERMINATION_MARKERS = {  # by status: the marker, its size and its edge width
    "diverged": ("x", 7, 2),
    "failed": ("x", 7, 2),
    "stopped": ("|", 11, 2.5),
    "solved": ("o", 3, 1),
}


@dataclass(frozen=True)
class Panel:
    """The curves of one pair of axes, with their labels. Heights are in inches."""

    labels: dict[Curve, Label]
    scale: Scale
    axis_title: str
    min_height: float
    title: str = ""
    is_magnified: bool = False
    background: dict[Curve, str] = field(default_factory=dict)  # the color of each faint curve

    @property
    def height(self) -> float:
        return max(self.min_height, sum(label.height for label in self.labels.values()))


def configure_x_axis(axes: Axes, curves: list[Curve], x: str) -> None:
    """Set the scale, limits and ticks for `curves` against `x`: epoch, seconds or step."""
    last = max(curve.x[-1] for curve in curves) or 1
    skips_epochs = x == "epoch" and any((np.diff(curve.x) > 1).any() for curve in curves)
    if x == "step" or skips_epochs:
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set_xlim(-0.25, last**1.02)
    elif x == "epoch" and _has_single_x(curves):
        axes.set(xlim=(last - 0.5, last + 0.5), xticks=[last])
        axes.grid(False, axis="x")
    else:
        first = min(1, *(curve.x[0] for curve in curves)) if x == "epoch" and last < 20 else 0
        axes.set_xlim(first - 0.025 * (last - first), last + 0.02 * (last - first))
        locator = ticker.MaxNLocator(8, integer=x == "epoch", steps=[1, 2, 5, 10])
        axes.xaxis.set_major_locator(locator)


def _has_single_x(curves: list[Curve]) -> bool:
    return len({x for curve in curves for x in (curve.x[0], curve.x[-1])}) == 1


def draw_panel(axes: Axes, panel: Panel, is_decimal: bool) -> None:
    """Draw `panel`, after `configure_x_axis`. `is_decimal` avoids scientific notation in ticks."""
    axes.set_ylabel(escape_text(panel.axis_title))
    if panel.title:
        axes.set_title(escape_text(panel.title), loc="left", size=9, color=GRAY, pad=4)
    is_dodged = len(panel.labels) > 1 and _has_single_x(list(panel.labels))
    for curve, color in panel.background.items():
        marker = "." if np.isfinite(curve.median).sum() == 1 else ""
        median = _clip_values(curve.median)
        axes.plot(curve.x, median, color=color, marker=marker, linewidth=0.7, alpha=0.3)
    endpoints = []
    for index, curve in enumerate(panel.labels):
        phase = (index + 0.5) / len(panel.labels)
        offset = _DODGE_WIDTH * (phase - 0.5) if is_dodged else 0
        dodge = ScaledTranslation(offset, 0, axes.figure.dpi_scale_trans)
        _draw_curve(axes, curve, panel, phase, dodge)
        _draw_annotations(axes, curve, panel, dodge)
        _draw_divergence_line(axes, curve, panel)
        if 2 * curve.failure_count >= curve.seed_count or np.isnan(curve.final_value):
            endpoints.append((np.nan, curve.median[-1]))
        else:
            endpoints.append((curve.x[-1], curve.final_value))
    panel.scale.apply_to(axes, is_decimal)
    label_column = LabelColumn(axes, list(panel.labels.values()), endpoints)
    call_before_draw(axes, label_column.update_positions)


def _draw_curve(axes: Axes, curve: Curve, panel: Panel, phase: float, dodge: Transform) -> None:
    """Draw the median and range. `phase`, from 0 to 1, staggers the markers of different curves."""
    label = panel.labels[curve]
    color = label.style["color"]
    x = curve.x
    median, low, high = map(_clip_values, (curve.median, curve.low, curve.high))
    transform = axes.transData + dodge
    marked = np.arange(len(x))
    if len(x) > 12:
        positions, _ = convert_to_axes_coordinates(axes, x, np.nan)
        targets = (np.arange(_MARKER_COUNT) + phase) / _MARKER_COUNT
        marked = np.unique(np.searchsorted(positions, targets))
    style = {"label": label.name, "markevery": marked[marked < len(x)].tolist(), **label.style}
    axes.plot(x, median, transform=transform, **style)
    if curve.seed_count > 1 and len(x) == 1:
        axes.vlines(x, low, high, color=color, linewidth=1, transform=transform)
    elif curve.seed_count > 1:
        axes.fill_between(x, low, high, color=color, alpha=0.14, linewidth=0)
        # Where the median is infinite, a thin line follows the best remaining seed.
        if (is_infinite := np.isinf(curve.median)).any():
            best = high if panel.scale.is_percent else low
            axes.plot(x, np.where(is_infinite, best, np.nan), color=color, linewidth=0.6)


def _clip_values(values: np.ndarray) -> np.ndarray:
    """Return `values` limited to what Matplotlib can draw, with NaN for the non-finite ones."""
    return np.where(np.isfinite(values), np.clip(values, -MAX_MAGNITUDE, MAX_MAGNITUDE), np.nan)


def _draw_annotations(axes: Axes, curve: Curve, panel: Panel, dodge: Transform) -> None:
    """Mark where seeds terminate, and add arrows where the curve is outside the view limits."""

    def add_markers(marker: str, size: float, edge_width: float = 1) -> Line2D:
        line = Line2D([], [], color=panel.labels[curve].style["color"], linestyle="none")
        line.set(marker=marker, markersize=size, markeredgewidth=edge_width)
        line.set_transform(axes.transAxes + dodge)
        axes.figure.add_artist(line)
        return line

    def move_markers(line: Line2D, x: np.ndarray, y: np.ndarray) -> None:
        is_visible = (x >= 0) & (x <= 1)
        if panel.is_magnified:
            is_visible &= (y >= 0) & (y <= 1)
        line.set_data(x[is_visible], np.clip(y[is_visible], 0, 1))

    def update_arrows(up_arrows: Line2D, down_arrows: Line2D) -> None:
        x, y = convert_to_axes_coordinates(axes, curve.x, curve.median)
        has_failed = np.isinf(curve.median) & bool(curve.failure_count)
        starts_interval = np.diff(np.floor(x * _MARKER_COUNT), prepend=-1) > 0
        for arrows, is_outside in (up_arrows, y > 1), (down_arrows, y < 0):
            crosses_limit = np.diff(is_outside, prepend=False)
            has_arrow = is_outside & ~has_failed & (crosses_limit | starts_interval)
            move_markers(arrows, x[has_arrow], y[has_arrow])

    def update_termination(line: Line2D, data_x: float, data_y: float) -> None:
        x, y = convert_to_axes_coordinates(axes, np.array([data_x]), data_y)
        move_markers(line, x, np.nan_to_num(y, nan=-np.inf if panel.scale.is_percent else np.inf))

    call_before_draw(axes, partial(update_arrows, add_markers("$↑$", 8), add_markers("$↓$", 8)))
    for end in curve.terminations:
        line = add_markers(*_TERMINATION_MARKERS[end.status])
        value = np.nan if end.status == "diverged" else end.y
        call_before_draw(axes, partial(update_termination, line, end.x, value))


def _draw_divergence_line(axes: Axes, curve: Curve, panel: Panel) -> None:
    """If `curve` diverged, draw a dotted line from its last finite point to the panel's edge."""
    has_diverged = any(end.status == "diverged" for end in curve.terminations)
    if not (has_diverged and np.isinf(curve.median[-1]) and curve.final_value >= 0):
        return
    if panel.scale.is_above(np.array(curve.final_value)):
        return
    last_index = np.flatnonzero(np.isfinite(curve.median))[-1]
    start = curve.x[last_index], curve.final_value
    end = curve.x[last_index + 1], 0 if panel.scale.is_percent else 1
    line = ConnectionPatch(start, end, axes.transData, axes.get_xaxis_transform())
    line.set(color=panel.labels[curve].style["color"], linewidth=1, linestyle=":", clip_on=True)
    axes.add_artist(line)
