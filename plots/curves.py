"""Training curves: the cost or a held-out metric, against epochs, seconds or steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cbook import normalize_kwargs
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from plots.aggregation import (
    BACKGROUND_COLUMN,
    SELECTION_NOTES,
    Curve,
    build_curves,
    get_rules,
    get_settings,
    get_state_column,
    is_higher_better,
)
from plots.caption import (
    describe_anomalies,
    describe_differences,
    describe_experiment,
    get_axis_title,
    get_default_title,
    group_by_axis_title,
)
from plots.labels import GRAY, Label, measure_text_width, wrap_text
from plots.names import get_display_names, get_rule_name
from plots.palette import assign_base_styles, assign_line_styles
from plots.panel import Panel, configure_x_axis, draw_panel
from plots.scale import Scale, fit_accuracy_scale, fit_cost_scale, fit_scale, fit_state_scale
from plots.style import LineStyle, create_figure, escape_text, save_figure

# Only for users' calls of `draw_curves` with `best`. The project's callers select their rows first.
lazy from reproductions.analysis.figure_rows import select_curves

X_AXIS_TITLES = {"epoch": "Epoch", "seconds": "Training time (seconds)", "step": "Step"}
MAX_UNSPLIT_CURVES = 12
_MAX_PANEL_CURVES = 10
# For the metrics that share a panel, such as the training, validation and test costs.
_METRIC_STYLES: list[LineStyle] = [
    {"linestyle": "-"},
    {"linestyle": (0, (4, 1.5)), "markerfacecolor": "white"},
    {"linestyle": (0, (1, 1.2)), "markerfacecolor": "white"},
    {"linestyle": (0, (5, 1.2, 1, 1.2)), "markerfacecolor": "white"},
]

# Distances as fractions of the y-axis.
_LEADER_DISTANCES = (0.2, 0.04)  # from the best curve's end, for inclusion in a magnified panel
_OVERLAP_DISTANCE = 0.015  # below this, two curves are indistinguishable
_SEPARATION_DISTANCE = 0.05  # a magnified panel must separate two such curves by this

# Lengths in inches.
_FIGURE_WIDTH = 8.0
_BOTTOM_MARGIN = 0.52
_PANEL_GAP = 0.55
_SUBTITLE_LINE_HEIGHT = 0.17


def draw_curves(
    table: pd.DataFrame,
    folder: Path,
    y: str | Sequence[str] = "cost",
    x: str = "epoch",
    best: bool = False,
    name_suffix: str = "",
    **options: Any,
) -> list[Path]:
    """Write a PNG and an SVG to `folder` for each dropout value of `table`, and return the paths.

    With `best`, draw only each rule's best configuration. `name_suffix` is appended to each file's
    stem. `options` are passed to `build_curves_figure`.
    """
    if best:
        table = select_curves(table, best_only=True)
    build_figure = partial(build_curves_figure, y=y, x=x, **options)
    return draw_by_dropout(table, build_figure, y, x, name_suffix, Path(folder))


def draw_by_dropout(
    table: pd.DataFrame,
    build_figure: Callable[[pd.DataFrame], Figure],
    y: str | Sequence[str],
    x: str,
    name_suffix: str,
    directory: Path,
) -> list[Path]:
    """Save `build_figure(runs)` for each dropout value, under a name made of `y` and `x`."""
    name = f"{'-and-'.join(list_metrics(y))}-vs-{x}".replace("_", "-")
    paths = []
    for dropout, runs in table.groupby("dropout"):
        stem = directory / f"{name}{'-dropout' if dropout == 'on' else ''}{name_suffix}"
        save_figure(build_figure(runs), stem)
        paths += [Path(f"{stem}.png"), Path(f"{stem}.svg")]
    return paths


def list_metrics(y: str | Sequence[str]) -> list[str]:
    """Return the distinct metrics of `y`, which is one name or several."""
    return [y] if isinstance(y, str) else list(dict.fromkeys(y))


def build_curves_figure(
    runs: pd.DataFrame,
    y: str | Sequence[str] = "cost",
    x: str = "epoch",
    title: str | None = None,
    looks: Mapping[str, LineStyle] | None = None,
    magnify: bool | None = None,
    watch: Mapping[str, Mapping[str, str]] | None = None,
) -> Figure:
    """Return a figure of `y` against `x`, with a curve for each method, source and data.

    Args:
        runs: Results with a single dropout value.
        y: One or more metrics. Those of one quantity, such as the costs, share a panel.
        title: Replaces the default title.
        looks: Keyword arguments of `Axes.plot`, including `label`, by the method's stored label.
        magnify: Force or suppress the magnified panel. By default it appears where it helps.
        watch: For each state variable that gets a panel, its axis title by the method's label.
    """
    metrics = list_metrics(y)
    if not metrics or not set(metrics) <= set(runs) or x not in X_AXIS_TITLES:
        raise ValueError(
            f"y must name columns of the table, and x must be {' or '.join(X_AXIS_TITLES)}; "
            f"got y={y!r} and x={x!r}."
        )
    is_background = runs.get(BACKGROUND_COLUMN, np.zeros(len(runs), bool))
    runs, background_runs = runs[~is_background], runs[is_background]
    metrics_by_title = group_by_axis_title(metrics)
    panels = []
    for axis_title, panel_metrics in metrics_by_title.items():
        labels = _build_labels(runs, panel_metrics, x, looks or {})
        background = _build_background(background_runs, panel_metrics[0], x)
        panels += _build_metric_panels(labels, panel_metrics[0], axis_title, background)

    curves = [curve for panel in panels for curve in panel.labels]
    sentences = describe_experiment(curves, get_settings(runs))
    if selection_note := runs.attrs.get(SELECTION_NOTES, {}).get(runs["dropout"].iloc[0]):
        sentences.append(selection_note)
    if len(panels) > len(metrics_by_title):
        sentences.append("Each panel has its own scale.")
    elif magnify or (magnify is None and len(metrics) == 1):
        panels += _build_magnified_panels(labels, panels[-1], is_forced=bool(magnify))
    for name, axis_titles in (watch or {}).items():
        state_labels = _build_labels(runs, [get_state_column(name)], x, looks or {})
        panels += _build_state_panels(state_labels, name, axis_titles)

    title = get_default_title(runs, metrics) if title is None else title
    return _lay_out_figure(panels, curves, x, title, wrap_text(" ".join(sentences), 100))


def _lay_out_figure(
    panels: list[Panel], curves: list[Curve], x: str, title: str, subtitle_lines: list[str]
) -> Figure:
    """Return a figure with `panels` stacked below the title and subtitle.

    The layout is computed here, since the labels need each panel's size in advance, and a layout
    engine would double the drawing time.
    """
    top_margin = 0.5 + _SUBTITLE_LINE_HEIGHT * len(subtitle_lines)
    gaps = _PANEL_GAP * (len(panels) - 1)
    height = top_margin + sum(panel.height for panel in panels) + gaps + _BOTTOM_MARGIN
    tick_width = max(measure_text_width(panel.scale.longest_tick_label, 10) for panel in panels)
    label_width = max(label.width for panel in panels for label in panel.labels.values())
    left_margin = 0.4 + tick_width
    side_margins = left_margin + 0.08 + label_width
    panel_width = max(3.5, _FIGURE_WIDTH - side_margins)
    width = panel_width + side_margins
    left = left_margin / width
    # All panels of one metric use the same notation.
    scientific_titles = {panel.axis_title for panel in panels if not panel.scale.is_decimal}

    with create_figure((width, height), layout="none") as figure:
        figure.text(left, 1 - 0.26 / height, escape_text(title), size=12, weight="bold")
        for number, line in enumerate(subtitle_lines, 1):
            baseline = 1 - (0.29 + number * _SUBTITLE_LINE_HEIGHT) / height
            figure.text(left, baseline, escape_text(line), size=9, color=GRAY)
        top = height - top_margin
        for panel in panels:
            rect = left, (top - panel.height) / height, panel_width / width, panel.height / height
            axes = figure.add_axes(rect, sharex=figure.axes[0] if figure.axes else None)
            configure_x_axis(axes, curves, x)
            draw_panel(axes, panel, is_decimal=panel.axis_title not in scientific_titles)
            top -= panel.height + _PANEL_GAP
        axes.set_xlabel(X_AXIS_TITLES[x])
    return figure


def _build_labels(
    runs: pd.DataFrame, metrics: Sequence[str], x: str, overrides: Mapping[str, LineStyle]
) -> dict[Curve, Label]:
    """Return each method's curve of each metric, and its label with `overrides` applied."""
    curves_by_metric = [build_curves(runs, metric, x) for metric in metrics]
    methods = curves_by_metric[0]
    names = get_display_names(curve.method for curve in methods)
    styles = assign_line_styles([curve.id for curve in methods], get_rules(runs))
    labels = {}
    for method_style, *curves in zip(styles, *curves_by_metric, strict=True):
        for index, curve in enumerate(curves):
            style, notes = dict(method_style), describe_differences(curve, methods)
            if len(metrics) > 1:
                style |= _METRIC_STYLES[index]
                notes.insert(0, get_axis_title(metrics[index]).lower())
            style |= normalize_kwargs(dict(overrides.get(curve.method, {})), Line2D)
            labels[curve] = Label(style.pop("label", names[curve.method]), notes, style)
    return labels


def _build_background(runs: pd.DataFrame, y: str, x: str) -> dict[Curve, str]:
    """Return the curves of `runs`, each with the color of its rule."""
    base_styles = assign_base_styles(get_rules(runs))
    return {
        curve: base_styles[get_rule_name(curve.method), curve.source, curve.data][0]
        for curve in build_curves(runs, y, x)
    }


def _partition_curves(curves: list[Curve]) -> list[list[Curve]]:
    """Split `curves` into panels, keeping the curves of one rule together where they fit."""
    if len(curves) <= MAX_UNSPLIT_CURVES:
        return [curves]
    curves_by_rule: dict[str, list[Curve]] = {}
    for curve in curves:
        curves_by_rule.setdefault(get_rule_name(curve.method), []).append(curve)
    groups: list[list[Curve]] = [[]]
    for rule_curves in curves_by_rule.values():
        chunk_count = math.ceil(len(rule_curves) / _MAX_PANEL_CURVES)
        chunk_size = math.ceil(len(rule_curves) / chunk_count)
        for start in range(0, len(rule_curves), chunk_size):
            chunk = rule_curves[start : start + chunk_size]
            if len(groups[-1]) + len(chunk) > _MAX_PANEL_CURVES:
                groups.append([])
            groups[-1] += chunk
    return groups


def _build_metric_panels(
    labels: dict[Curve, Label], y: str, axis_title: str, background: dict[Curve, str]
) -> list[Panel]:
    """Return the main panels, whose labels also note failures and values outside the scale."""
    groups = _partition_curves(list(labels))
    min_height = 3.6 if len(groups) == 1 else 2.4
    panels = []
    for group in groups:
        scale = fit_accuracy_scale(group) if is_higher_better(y) else fit_cost_scale(group)
        annotated_labels = {}
        for curve in group:
            notes = labels[curve].notes + describe_anomalies(curve, scale)
            annotated_labels[curve] = replace(labels[curve], notes=notes)
        rules = {get_rule_name(curve.method) for curve in group}
        colors = {
            curve: color
            for curve, color in background.items()
            if get_rule_name(curve.method) in rules
        }
        panels.append(Panel(annotated_labels, scale, axis_title, min_height, background=colors))
    return panels


def _build_magnified_panels(
    labels: dict[Curve, Label], main_panel: Panel, is_forced: bool
) -> list[Panel]:
    """Return one panel of the leading curves, if it separates two that overlap or `is_forced`."""
    scale = main_panel.scale
    end_positions = {}
    for curve in labels:
        position = float(scale.normalize(curve.final_value))
        is_visible = curve.final_value != 0 and 0 <= position <= 1
        if is_visible and curve.final_cost < np.inf and (len(curve.x) >= 5 or is_forced):
            end_positions[curve] = position
    if not end_positions:
        return []
    best = max(end_positions.values()) if scale.is_percent else min(end_positions.values())
    distances = {curve: abs(position - best) for curve, position in end_positions.items()}

    candidates = []
    for max_distance in _LEADER_DISTANCES:
        leaders = {curve: labels[curve] for curve in distances if distances[curve] <= max_distance}
        radius = max(distances[curve] for curve in leaders) + max_distance / 2
        tails = np.concatenate([curve.median[len(curve.x) // 10 :] for curve in leaders])
        tails = tails[np.isfinite(tails) & (abs(scale.normalize(tails) - best) <= radius)]
        magnified_scale = fit_scale(tails, scale.is_log, scale.is_percent)
        title = "The leading curves, magnified"
        panel = Panel(
            leaders, magnified_scale, main_panel.axis_title, 1.9, title, is_magnified=True
        )
        final_values = np.array([curve.final_value for curve in leaders])
        overlaps = _compute_pairwise_distances(final_values, scale) < _OVERLAP_DISTANCE
        magnified_distances = _compute_pairwise_distances(final_values, magnified_scale)
        if (magnified_distances[overlaps] > _SEPARATION_DISTANCE).any():
            return [panel]
        candidates.append(panel)
    return candidates[:1] if is_forced else []


def _compute_pairwise_distances(values: np.ndarray, scale: Scale) -> np.ndarray:
    positions = scale.normalize(values)
    return abs(np.subtract.outer(positions, positions))


def _build_state_panels(
    labels: dict[Curve, Label], name: str, axis_titles: Mapping[str, str]
) -> list[Panel]:
    """Return panels for the state variable `name`, separating the methods by their `axis_titles`.

    So a scalar of one rule doesn't share an axis with the RMS of another rule's array.
    """
    recorded = [curve for curve in labels if not np.isnan(curve.median).all()]
    missing = dict.fromkeys(labels[curve].name for curve in labels if curve not in recorded)
    title = ""
    if not recorded:
        title = f"These runs have no record of {name}"
    elif missing:
        title = wrap_text(f"No record of {name} for: {', '.join(missing)}", 90)[0]
    curves_by_title: dict[str, list[Curve]] = {} if recorded else {name: []}
    for curve in recorded:
        curves_by_title.setdefault(axis_titles.get(curve.method, name), []).append(curve)
    panels: list[Panel] = []
    for axis_title, curves in curves_by_title.items():
        for group in _partition_curves(curves):
            group_labels = {replace(curve, terminations=[]): labels[curve] for curve in group}
            scale = fit_state_scale(group)
            panels.append(Panel(group_labels, scale, axis_title, 1.9, "" if panels else title))
    return panels
