"""Figures of Boolean programs: the variables of one run, and the studies of `descent parity-table`.

Each function saves its figure under `stem`. `points` is a table from `chain.table.summarize`.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from plots.names import get_display_names
from plots.palette import assign_line_styles
from plots.style import LineStyle, escape_text, figure, get_line_style

_EPOCHS_TITLE = "epochs to solve (median and range)"
_PUBLISHED_STYLE: LineStyle = {"linestyle": "none", "markerfacecolor": "none", "markersize": 9}
_UNSOLVED_STYLE: LineStyle = {
    "linestyle": "none",
    "marker": "x",
    "color": "#B2182B",
    "markersize": 6,
}
# For each study of Bop, the column on the x-axis and its title.
_STUDY_X_AXES = {
    "tau": ("tau", "threshold τ, at k = 128"),
    "epsilon": ("epsilon", "ε in the log, at k = 128"),
    "size": ("k", "k"),
}


def draw_variables(epochs: np.ndarray, rows: np.ndarray, k: int, title: str, stem: Path) -> None:
    """Draw one run's `k` variables as an image, with time running down as in the terminal.

    Each of `rows` is shown from its entry in `epochs` until the next.
    """
    epoch_count = epochs[-1] + 1
    sampled_epochs = np.linspace(0, epochs[-1], min(epoch_count, 2 * len(epochs))).round()
    pixels = rows[np.searchsorted(epochs, sampled_epochs, side="right") - 1]
    with figure(stem, (8.0, 6.0)) as fig:
        axes = fig.subplots()
        extent = (-0.5, k - 0.5, epoch_count - 0.5, -0.5)
        image = axes.imshow(pixels, cmap="Greys", vmin=0, vmax=1, aspect="auto", extent=extent)
        axes.set(title=escape_text(title), xlabel="variable", ylabel="epoch")
        axes.grid(False)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator("auto", integer=True))
        fig.colorbar(image, label="probability of the solution's value")


def draw_success_rates(points: pd.DataFrame, title: str, stem: Path) -> None:
    """Draw each method's success rate and epochs against k."""
    names = get_display_names(points["method"])
    styles = assign_line_styles([(label, "", "") for label in names])
    with figure(stem, (10.0, 4.4)) as fig:
        rate_axes, epoch_axes = fig.subplots(1, 2, sharex=True)
        for (label, name), style in zip(names.items(), styles, strict=True):
            rows = points[points["method"] == label].sort_values("k")
            rate_axes.plot(rows["k"], 100 * rows["rate"], label=escape_text(name), **style)
            _draw_band(rate_axes, rows["k"], 100 * rows["rate_low"], 100 * rows["rate_high"], style)
            rate_axes.plot(rows["k"], 100 * rows["published_rate"], **style | _PUBLISHED_STYLE)
            _draw_epochs(epoch_axes, rows, "k", style)
        rate_axes.set(ylabel="solved, % (with 95% interval)", title="Success", ylim=(-5, 105))
        epoch_axes.set(ylabel=_EPOCHS_TITLE, title="Epochs of the runs that solved")
        for axes in rate_axes, epoch_axes:
            _configure_k_axis(axes)
        handles, _ = rate_axes.get_legend_handles_labels()
        if points["published_rate"].notna().any():
            style = _PUBLISHED_STYLE | {"color": "gray", "marker": "o"}
            handles.append(Line2D([], [], label="as published by Lu", **style))
        fig.legend(handles=handles, loc="outside lower center", ncols=5)
        fig.suptitle(escape_text(title))


def draw_bop_studies(points: pd.DataFrame, title: str, stem: Path) -> None:
    """Draw Bop's epochs against τ, ε and k, with a panel for each study in `points`."""
    studies = [study for study in _STUDY_X_AXES if (points["study"] == study).any()]
    with figure(stem, (1 + 3.4 * max(2, len(studies)), 4.2)) as fig:
        panels = fig.subplots(1, len(studies), squeeze=False)[0]
        for axes, study in zip(panels, studies, strict=True):
            x, x_title = _STUDY_X_AXES[study]
            rows = points[points["study"] == study].sort_values(x)
            curves = rows.groupby("tau") if study == "size" else [(None, rows)]
            for variant, (tau, curve) in enumerate(curves):
                style = get_line_style("bop", variant) | {"label": f"τ = {tau}"}
                _draw_epochs(axes, curve, x, style)
                unsolved = curve[curve["rate"] < 1]
                axes.plot(unsolved[x], unsolved["max_epochs"], **_UNSOLVED_STYLE)
            if study == "size":
                _configure_k_axis(axes)
                axes.legend()
            elif study == "tau":
                axes.set_xscale("symlog", linthresh=1e-4)
                axes.set_xticks([0, 1e-3, 0.1, 10, 1000])
                axes.set_xlim(-5e-5, 3000)
            else:
                axes.set_xscale("log")
            axes.set_xlabel(x_title)
        panels[0].set_ylabel(_EPOCHS_TITLE)
        handle = Line2D([], [], label="some runs were unsolved at this epoch", **_UNSOLVED_STYLE)
        fig.legend(handles=[handle], loc="outside lower center")
        fig.suptitle(f"Bop. {title}" if title else "Bop")


def draw_tau_range(points: pd.DataFrame, title: str, stem: Path) -> None:
    """Draw which τ solve the chain for each k and γ, over the band from `tau_low` to `tau_high`."""
    style = get_line_style("bop") | {"linestyle": "none"}
    band_label = "(1 − γ)²√k/ε < τ < (1 − γ)/ε"
    with figure(stem, (11.0, 4.6)) as fig:
        panels = fig.subplots(1, points["gamma"].nunique(), sharey=True, squeeze=False)[0]
        groups = points.sort_values("k").groupby("gamma")
        for axes, (gamma, rows) in zip(panels, groups, strict=True):
            _draw_band(axes, rows["k"], rows["tau_low"], rows["tau_high"], style, band_label)
            rate = rows["rate"]
            for label, mask, outcome_style in (
                ("every run solved in time", rate == 1, style),
                ("some did", (rate > 0) & (rate < 1), style | {"markerfacecolor": "white"}),
                ("none did", rate == 0, _UNSOLVED_STYLE),
            ):
                axes.plot(rows["k"][mask], rows["tau"][mask], label=label, **outcome_style)
            axes.set(title=f"γ = {gamma}", yscale="log")
            _configure_k_axis(axes)
            axes.set_xticks(rows["k"].unique())
        panels[0].set_ylabel("threshold τ")
        handles, _ = panels[0].get_legend_handles_labels()
        fig.legend(handles=handles, loc="outside lower center", ncols=4)
        fig.suptitle(title)


def _draw_epochs(axes: Axes, points: pd.DataFrame, x: str, style: LineStyle) -> None:
    """Draw the median and range of the epochs to solve, against the column `x`."""
    # An initial state that is already a solution takes 0 epochs, which the log scale shows as 1.
    epochs = points[["median_epochs", "fastest", "slowest"]].clip(lower=1)
    axes.plot(points[x], epochs["median_epochs"], **style)
    _draw_band(axes, points[x], epochs["fastest"], epochs["slowest"], style)
    if epochs["median_epochs"].notna().any():
        axes.set_yscale("log")


def _draw_band(
    axes: Axes,
    x: pd.Series,
    low: pd.Series,
    high: pd.Series,
    style: LineStyle,
    label: str | None = None,
) -> None:
    axes.fill_between(x, low, high, color=style["color"], alpha=0.14, linewidth=0, label=label)


def _configure_k_axis(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("k")
