"""A metric against a hyperparameter, with a point for each configuration.

A table of points has a row for each run, with its `method`, its `seed`, the `epoch` of its result,
and columns for the hyperparameter and the metrics. A failed run has a metric's worst value. Also:
    series: The label shared by the configurations that get one style and one legend entry.
    has_line: Whether the configurations of the series differ only in the hyperparameter.
    is_dropped: Whether the configuration has fewer epochs than others of its rule.
    is_circled: Whether to circle the configuration.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from plots.aggregation import (
    add_source_column,
    compute_median,
    get_rules,
    get_settings,
    is_higher_better,
)
from plots.caption import describe_deviations, describe_seeds, get_axis_title
from plots.labels import GRAY, wrap_text
from plots.names import get_display_names
from plots.palette import assign_line_styles
from plots.scale import MAX_MAGNITUDE, Scale, fit_scale
from plots.style import LineStyle, create_figure, escape_text

_MARKER_STYLES: dict[str, LineStyle] = {
    "circled": {"marker": "o", "markersize": 12, "markerfacecolor": "none"},
    "dropped": {"marker": "o", "markerfacecolor": "none"},
    "failed": {"marker": "x", "markersize": 7, "markeredgewidth": 2, "clip_on": False},
    "above": {"marker": "$↑$", "markersize": 8, "clip_on": False},
}
_MARKER_LABELS = {
    "dropped": "after fewer epochs\n(the fainter, the fewer)",
    "failed": "diverged or failed",
    "above": "above the scale",
}


def build_hyperparameter_figure(
    points: pd.DataFrame,
    metrics: Sequence[str],
    x: str,
    title: str,
    circle_label: str,
    sentences: Sequence[str] = (),
    looks: Mapping[str, LineStyle] | None = None,
) -> Figure:
    """Return a figure with a panel for each of `metrics`, against the hyperparameter `x`.

    `sentences` are added to the subtitle. `looks` has keyword arguments of `Axes.plot` by series.
    """
    points = add_source_column(points)
    series = dict(list(points.groupby(["series", "source", "data"], sort=False)))
    names = get_display_names(points["series"])
    styles = assign_line_styles(list(series), get_rules(points))
    for (label, source, _), style in zip(series, styles, strict=True):
        style |= normalize_kwargs(dict((looks or {}).get(label, {})), Line2D)
        name = ", ".join(filter(None, [style.get("label", names[label]), source]))
        style["label"] = escape_text("\n".join(wrap_text(name, 30)))

    marker_kinds: set[str] = set()
    with create_figure((8.0, 1.6 + 2.8 * len(metrics))) as figure:
        panels = figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
        _configure_x_axis(panels[-1], points[x].to_numpy(float), x)
        for axes, metric in zip(panels, metrics, strict=True):
            scale = _fit_metric_scale(points[metric].to_numpy(float), is_higher_better(metric))
            scale.apply_to(axes, scale.is_decimal)
            axes.set(ylim=axes.get_ylim(), ylabel=escape_text(get_axis_title(metric)))
            for rows, style in zip(series.values(), styles, strict=True):
                marker_kinds |= _draw_series(axes, rows, metric, x, style)
        subtitle = " ".join([*_describe_points(points), *sentences])
        subtitle = escape_text("\n".join(wrap_text(subtitle, 90)))
        panels[0].set_title(subtitle, loc="left", size=9, color=GRAY, pad=8)
        figure.suptitle(escape_text(title), x=0.02, ha="left", size=12, weight="bold")
        handles = [Line2D([], [], **style) for style in styles]
        for kind, label in {"circled": circle_label, **_MARKER_LABELS}.items():
            if kind in marker_kinds:
                marker_style = {"color": GRAY, "linestyle": "none", **_MARKER_STYLES[kind]}
                handles.append(Line2D([], [], label=label, **marker_style))
        labels = [str(handle.get_label()) for handle in handles]
        figure.legend(handles, labels, loc="outside right center", fontsize=9)
    return figure


def _describe_points(points: pd.DataFrame) -> list[str]:
    finalists = points[~points["is_dropped"]]
    epochs = sorted(set(finalists["epoch"]))
    epoch_text = f"{epochs[0]} to {epochs[-1]}" if len(epochs) > 1 else f"{epochs[0]}"
    seed_counts = finalists.groupby(["method", "source", "data"]).size()
    data_names = "; ".join(points["data"].unique())
    return [
        f"Data: {data_names}.",
        describe_seeds(seed_counts),
        *describe_deviations(points["source"].unique(), get_settings(points)),
        f"At epoch {epoch_text}.",
    ]


def _configure_x_axis(axes: Axes, values: np.ndarray, x: str) -> None:
    """Set the label and limits, and a logarithmic scale if positive `values` span a decade."""
    positive = values[values > 0]
    if values.min() >= 0 and positive.size and positive.max() >= 10 * positive.min():
        if values.min() > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive.min(), linscale=0.5)
    axes.update_datalim([(values.min(), 1), (values.max(), 1)], updatey=False)
    axes.autoscale_view(scaley=False)
    axes.set(xlim=axes.get_xlim(), xlabel="Learning rate (lr)" if x == "lr" else escape_text(x))


def _fit_metric_scale(values: np.ndarray, is_accuracy: bool) -> Scale:
    """Return a scale for `values`. It excludes a cost that is far above the lower quartile."""
    values = values[np.abs(values) < MAX_MAGNITUDE]
    if is_accuracy or not values.size:
        return fit_scale(values, is_log=False, is_percent=is_accuracy)
    values = values[values <= max(10, 100 * np.quantile(np.abs(values), 0.25))]
    return fit_scale(values, is_log=bool(values.min() >= 0))


def _draw_series(axes: Axes, rows: pd.DataFrame, metric: str, x: str, style: LineStyle) -> set[str]:
    """Draw each configuration's median and range, and return the kinds of the markers used.

    A value off the scale is drawn at its edge.
    """
    configurations = rows.groupby("method").agg(
        x=(x, "first"),
        median=(metric, lambda values: compute_median(values.to_numpy())),
        low=(metric, "min"),
        high=(metric, "max"),
        **{column: (column, "first") for column in ("epoch", "is_dropped", "is_circled")},
    )
    configurations = configurations.sort_values("x")
    bottom, top = axes.get_ylim()
    has_failed = np.isinf(configurations["median"])
    is_above = (configurations["median"] > top) & ~has_failed
    columns = ["median", "low", "high"]
    configurations[columns] = configurations[columns].clip(bottom, top)
    color = style["color"]

    finalists = configurations[~configurations["is_dropped"]]
    is_on_scale = ~(has_failed | is_above)
    style = style | {"markevery": is_on_scale[finalists.index].tolist() or None}
    bounds = finalists["x"], finalists["low"], finalists["high"]
    if rows["has_line"].all() and len(finalists) > 1:
        axes.fill_between(*bounds, color=color, alpha=0.12, linewidth=0)
    else:
        axes.vlines(*bounds, color=color, linewidth=1)
        style["linestyle"] = "none"
    axes.plot(finalists["x"].to_numpy(), finalists["median"].to_numpy(), **style)

    selections = {
        "circled": configurations["is_circled"],
        "dropped": configurations["is_dropped"] & is_on_scale,
        "failed": has_failed,
        "above": is_above,
    }
    for kind, is_selected in selections.items():
        for epoch, selected in configurations[is_selected].groupby("epoch"):
            marker_style = {"color": color, "linestyle": "none", **_MARKER_STYLES[kind]}
            if kind == "dropped":
                alpha = 0.45 + 0.55 * epoch / configurations["epoch"].max()
                marker_style |= {"marker": style["marker"], "alpha": alpha}
            axes.plot(selected["x"], selected["median"], **marker_style)
    return {kind for kind, is_selected in selections.items() if is_selected.any()}
