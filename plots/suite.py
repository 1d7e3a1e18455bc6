"""The suite's figure: a panel for each problem, with the baseline and the target cost."""

import math
import textwrap
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from plots.names import get_display_names
from plots.palette import assign_line_styles
from plots.scale import MAX_MAGNITUDE, fit_scale
from plots.style import LineStyle, create_figure, escape_text

# Values of the `role` column: tuned AdamW, tuned RMSprop, and a method that the user requested.
BASELINE, SECOND_BASELINE, METHOD = "baseline", "second", "method"
_BASELINE_NAMES = {BASELINE: "Tuned AdamW", SECOND_BASELINE: "Tuned RMSprop"}
_PANEL_WIDTH, _PANEL_HEIGHT = 3.3, 2.5  # inches
_BASELINE_STYLE: LineStyle = {"color": "black", "linewidth": 2.4, "marker": "o"}
_TARGET_STYLE: LineStyle = {"color": "#888888", "linewidth": 1, "label": "Target"}


def get_entry_names(table: pd.DataFrame) -> pd.Series:
    """Return a display name for each row's method that is the same on every problem."""
    names = get_display_names(table["method"][table["role"] == METHOD])
    return table["role"].map(_BASELINE_NAMES).fillna(table["method"].map(names))


def suite_figure(scores: pd.DataFrame, curves: pd.DataFrame) -> Figure:
    """Return an unsaved figure of a suite's tables. Its `axes` are the problems, in order."""
    scores = scores.assign(entry=get_entry_names(scores))
    styles = _assign_entry_styles(scores)
    problems = list(scores.groupby("problem", sort=False))
    column_count = min(5, math.ceil(math.sqrt(len(problems))))
    row_count = math.ceil(len(problems) / column_count)
    width = max(7.5, _PANEL_WIDTH * column_count)
    with create_figure((width, max(3.4, _PANEL_HEIGHT * row_count) + 1.5)) as figure:
        for index, (problem, entries) in enumerate(problems):
            axes = figure.add_subplot(row_count, column_count, index + 1)
            _draw_problem(axes, entries, curves[curves["problem"] == problem], styles)
            axes.set_xlabel("Epoch" if index + column_count >= len(problems) else "")
            axes.set_ylabel("" if index % column_count else "Training cost")

        handles = [Line2D([], [], label=escape_text(name), **styles[name]) for name in styles]
        handles.append(Line2D([], [], **_TARGET_STYLE))
        handle_width = 0.8 + 0.08 * max(map(len, styles))
        legend_columns = max(1, int(width / handle_width))
        figure.legend(handles=handles, loc="outside lower center", ncols=legend_columns)
        seed_count = scores["seeds"].max()
        statistic = f"median of {seed_count} seeds" if seed_count > 1 else "one seed"
        figure.suptitle(
            f"Training cost at each rule's evaluation parameters: {statistic}\n"
            "Marker: the rule's score. ×: a diverged or failed seed. ↑: a curve above the panel.",
            fontsize=11,
        )
    return figure


def _assign_entry_styles(scores: pd.DataFrame) -> dict[str, LineStyle]:
    """Return the line style for each entry's name."""
    entries = scores.drop_duplicates("entry")
    entries = entries[entries["role"] != BASELINE]
    # The role keeps a requested method distinct from the second baseline.
    curve_ids = [(f"{row.method}[{row.role}]", "", "") for row in entries.itertuples()]
    styles = dict(zip(entries["entry"], assign_line_styles(curve_ids), strict=True))
    return {_BASELINE_NAMES[BASELINE]: _BASELINE_STYLE} | styles


def _draw_problem(
    axes: Axes, entries: pd.DataFrame, curves: pd.DataFrame, styles: Mapping[str, LineStyle]
) -> None:
    """Draw one problem's panel from its rows of the scores (`entries`) and of the `curves`."""
    medians = {}
    for row in entries.itertuples():
        runs = curves[(curves["role"] == row.role) & (curves["method"] == row.method)]
        costs = runs.filter(like="cost_").dropna(axis=1, how="all").to_numpy()
        median = np.median(np.where(np.abs(costs) < MAX_MAGNITUDE, costs, np.inf), axis=0)
        median[np.isinf(median)] = np.nan
        medians[row.entry] = median
        marked = [int(row.epochs) - 1] if np.isfinite(row.epochs) else []
        style: LineStyle = styles[row.entry] | {"markevery": marked, "markersize": 7}
        axes.plot(np.arange(1, len(median) + 1), median, label=escape_text(row.entry), **style)
        for has_failed in np.isinf(costs):
            if has_failed.any():
                _draw_symbol_at_top(axes, has_failed.argmax() + 1, "×", style["color"])
    problem = entries.iloc[0]
    axes.axhline(problem["target"], zorder=1, **_TARGET_STYLE)

    # The panel spans the baseline's curve and all lower values.
    top = np.fmax.reduce(medians[_BASELINE_NAMES[BASELINE]])
    values = np.concatenate(list(medians.values()))
    values = values[values <= top]
    scale = fit_scale(values, is_log=bool((values > 0).all()) and top > 3 * values.min())
    axes.set_xlim(0.5, curves.filter(like="cost_").shape[1] + 0.5)
    axes.set_xticks([1, 5, 10, 15])
    scale.apply_to(axes, scale.is_decimal)
    hidden_names = [
        name
        for name, median in medians.items()
        if np.isfinite(median).any() and scale.is_above(median[np.isfinite(median)]).all()
    ]
    for index, name in enumerate(hidden_names):
        _draw_symbol_at_top(axes, len(medians[name]) - 0.6 * index, "↑", styles[name]["color"])
    suffix = " (held out)" if problem["group"] == "held-back" else ""
    axes.set_title(textwrap.fill(escape_text(problem["about"] + suffix), 36), fontsize=10)


def _draw_symbol_at_top(axes: Axes, epoch: float, symbol: str, color: str) -> None:
    transform = axes.get_xaxis_transform()
    axes.text(
        epoch, 1, symbol, color=color, fontsize=13, transform=transform, ha="center", va="top"
    )
