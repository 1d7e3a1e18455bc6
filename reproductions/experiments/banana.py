"""Each rule on the banana function, with and without gradient noise.

banana_paths.py defines the problem and the columns of the tables.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plots.names import get_rule_name
from plots.style import escape_text, figure, get_line_style
from reproductions.common.errors import InputError
from reproductions.experiments.banana_paths import (
    COLUMNS,
    DEFAULT_CHF,
    DEFAULT_RMSPROP,
    FAST_CHF,
    MOMENTUM,
    SEED_COUNT,
    STEP_COUNT,
    RuleGrid,
    build_updates,
    compute_tables,
)
from reproductions.experiments.claim import Claim, format_count, format_percent
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.problems.banana import (
    NOISE_LEVELS,
    START_POINTS,
    compute_banana_cost,
)
from reproductions.storage import measurement
from symbolic import CHF, SGD, Adam, RMSprop

NAME = "banana"
QUICK_STEP_COUNT = 500
QUICK_SEED_COUNT = 1
RULE_GRID: RuleGrid = {
    "chf[lr={:g}]": (CHF, (0.1, 1)),
    "rmsprop[lr={:g}]": (RMSprop, (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)),
    "sgd[lr={:g},momentum=0.9]": (partial(SGD, momentum=0.9), (0.0001, 0.001)),
    "adam[lr={:g}]": (Adam, (0.001, 0.01, 0.1)),
}


def run_measurement(
    directory: Path, quick: bool = False, steps: int | None = None, seeds: int | None = None
) -> None:
    """Compute the tables and store them in `directory`, unless they are up to date."""
    if steps is None:
        steps = QUICK_STEP_COUNT if quick else STEP_COUNT
    if seeds is None:
        seeds = QUICK_SEED_COUNT if quick else SEED_COUNT
    if not (1 <= steps <= 10**6 and 1 <= seeds <= 1000 and steps * seeds <= 10**7):
        raise InputError(
            f"Got steps={steps} and seeds={seeds}. Expected 1 to 1,000,000 steps and 1 to 1,000 "
            "seeds, with a product of at most 10,000,000."
        )
    settings = {
        "quick": quick,
        "steps": steps,
        "seeds": seeds,
        "noises": NOISE_LEVELS,
        "starts": START_POINTS,
        "methods": [label.format(lr) for label, (_, lrs) in RULE_GRID.items() for lr in lrs],
    }
    _, _, updates = build_updates(RULE_GRID)
    measurement.measure_if_needed(
        directory, NAME, settings, updates, lambda: compute_tables(steps, seeds, RULE_GRID)
    )


def read_table(directory: Path, name: str = "runs") -> pd.DataFrame:
    """Return the stored table `name`: runs, costs or paths."""
    return measurement.read_table(directory, name, COLUMNS[name])


COST_LIMITS = 1e-12, 1e4
_X0_LIMITS = -1.8, 1.5
_X1_LIMITS = -1.0, 2.0


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw the paths and the cost curves, and return the PNG files."""
    paths = read_table(directory, "paths").sort_values("step", kind="stable")
    costs = read_table(directory, "costs").sort_values("step", kind="stable")
    title_suffix = " (--quick)" if measurement.read_settings(directory).get("quick") else ""
    return [
        _draw_paths(paths, output_directory / "banana-paths", title_suffix),
        _draw_costs(costs, output_directory / "banana-costs", title_suffix),
    ]


def format_noise_level(noise: float) -> str:
    return f"Gradient noise σ = {noise:g}" if noise else "Exact gradient"


def _format_method(method: str) -> str:
    return escape_text(method).replace(",", ",\n")


def _draw_paths(paths: pd.DataFrame, stem: Path, title_suffix: str) -> Path:
    """Draw each path on the cost's contours, with a panel for each method and noise level."""
    methods = list(paths["method"].unique())
    noise_levels = sorted(paths["noise"].unique())
    grid = np.array(np.meshgrid(np.linspace(*_X0_LIMITS, 150), np.linspace(*_X1_LIMITS, 150)))
    grid_costs = compute_banana_cost(grid)
    with figure(stem, (9.0, 0.9 + 1.7 * len(noise_levels))) as fig:
        panels = fig.subplots(
            len(noise_levels), len(methods), squeeze=False, sharex=True, sharey=True
        )
        for (method, noise), path in paths.groupby(["method", "noise"]):
            row = noise_levels.index(noise)
            column = methods.index(method)
            axes = panels[row, column]
            color = get_line_style(method)["color"]
            axes.contour(*grid, grid_costs, 4.0 ** np.arange(6), colors="#C8C8C8", linewidths=0.6)
            axes.plot(1, 1, "k+", markersize=10, zorder=3)
            axes.plot(path["x0"], path["x1"], color=color, linewidth=1.2)
            for point, face_color in (path.iloc[0], "white"), (path.iloc[-1], color):
                axes.plot(point["x0"], point["x1"], "o", color=color, markerfacecolor=face_color)
            axes.set(xlim=_X0_LIMITS, ylim=_X1_LIMITS)
            axes.grid(False)
            panels[0, column].set_title(_format_method(method), fontsize=10)
            panels[-1, column].set_xlabel("x₀")
            panels[row, 0].set_ylabel(f"{format_noise_level(noise)}\nx₁", fontsize=9)
        fig.suptitle(
            f"{paths['step'].max():,} steps on the banana function, "
            f"from ○ to ●. The minimum is at +.{title_suffix}"
        )
    return stem.with_suffix(".png")


def _draw_costs(costs: pd.DataFrame, stem: Path, title_suffix: str) -> Path:
    """Draw cost against step: CHF with RMSprop in the top row, and with the other rules below."""
    methods = list(costs["method"].unique())
    noise_levels = sorted(costs["noise"].unique())
    diverged_methods = set(costs.loc[np.isinf(costs["cost"]), "method"])
    methods_by_row = [
        [method for method in methods if get_rule_name(method) in ("chf", "rmsprop")],
        [method for method in methods if get_rule_name(method) != "rmsprop"],
    ]
    with figure(stem, (9.5, 6.0)) as fig:
        panels = fig.subplots(2, len(noise_levels), squeeze=False, sharex=True, sharey="col")
        for row, row_methods in zip(panels, methods_by_row, strict=True):
            for axes, noise in zip(row, noise_levels, strict=True):
                _plot_cost_curves(
                    axes, costs[costs["noise"] == noise], row_methods, diverged_methods
                )
            row[0].set_ylabel("Cost")
            row[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9, handlelength=3)
        for top, bottom, noise in zip(*panels, noise_levels, strict=True):
            top.set_title(format_noise_level(noise))
            bottom.set_xlabel("Step")
        fig.suptitle(f"Cost on the banana function: median over starts and seeds{title_suffix}")
    return stem.with_suffix(".png")


def _plot_cost_curves(
    axes: Axes, costs: pd.DataFrame, methods: list[str], diverged_methods: set[str]
) -> None:
    """Plot the curves of `methods`, on a y axis that covers all of `costs`."""
    for index, method in enumerate(methods):
        curve = costs[costs["method"] == method]
        variant = list(map(get_rule_name, methods[:index])).count(get_rule_name(method))
        axes.loglog(
            curve["step"],
            curve["cost"].clip(lower=COST_LIMITS[0] / 10),
            label=_format_method(method) + (" diverges" if method in diverged_methods else ""),
            markevery=(variant % 4, 4),
            **get_line_style(method, variant),
        )
    clipped_costs = costs["cost"].clip(*COST_LIMITS)
    axes.set_ylim(clipped_costs.min() / 2, clipped_costs.max() * 2)


def _compute_medians(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the medians of `metric`, by method (rows) and noise level (columns)."""
    return runs.groupby(["method", "noise"])[metric].median().unstack()


def _label_noise_columns(table: pd.DataFrame, quantity: str) -> pd.DataFrame:
    return table.rename(columns=lambda noise: f"{quantity} at noise {noise:g}")


def evaluate_overshoot(runs: pd.DataFrame) -> Claim:
    overshoots = _compute_medians(runs, "overshoot").loc[[DEFAULT_CHF, MOMENTUM]]
    chf_max, momentum_max = overshoots.max(axis=1)
    reaches_valley = np.isfinite(_compute_medians(runs, "trough_step").loc[DEFAULT_CHF])
    return Claim(
        statement="On the banana function, CHF enters the valley without overshooting",
        test="At each noise level, it reaches the valley, and its first overshoot of the valley "
        "floor is under 5% of the initial height.",
        outcomes=(overshoots.loc[DEFAULT_CHF] < 0.05) & reaches_valley,
        finding=f"It overshoots by {chf_max:.1%} at most, and momentum by "
        f"{format_percent(momentum_max)}.",
        table=_label_noise_columns(overshoots.map("{:.1%}".format), "overshoot"),
        seed_count=runs["seed"].nunique(),
        figure_name="banana-paths",
    )


def evaluate_convergence_with_noise(runs: pd.DataFrame) -> Claim:
    noisy_runs = runs[runs["noise"] > 0]
    has_converged = np.isfinite(noisy_runs["arrival_step"])
    fractions = has_converged.groupby([noisy_runs["method"], noisy_runs["noise"]]).mean()
    fractions = fractions.unstack().loc[[DEFAULT_CHF, FAST_CHF]]
    default_fraction, fast_fraction = fractions.mean(axis=1)
    return Claim(
        statement="CHF still reaches the banana function's minimum with gradient noise",
        test="Most runs come within 0.1 of the minimum, at lr 0.1 and 1 and at each noise level.",
        outcomes=(fractions > 0.5).stack(),
        finding=f"Of its noisy runs, {format_percent(default_fraction)} reach the minimum at its "
        f"default learning rate, and {format_percent(fast_fraction)} at lr 1.",
        table=_label_noise_columns(fractions.map(format_percent), "runs that reach it"),
        seed_count=runs["seed"].nunique(),
        figure_name="banana-paths",
    )


def evaluate_slowdown_with_noise(runs: pd.DataFrame) -> Claim:
    steps = _compute_medians(runs, "arrival_step").loc[[DEFAULT_CHF, FAST_CHF]]
    is_slower = steps.drop(columns=0.0).gt(steps[0.0], axis=0).stack()
    return Claim(
        statement="Noise slows CHF on the banana function",
        test="At lr 0.1 and 1, it takes more steps to come within 0.1 of the minimum at each noise "
        "level than without noise.",
        outcomes=is_slower,
        finding=f"With noise it reaches the minimum later, or never, in {format_count(is_slower)}.",
        table=_label_noise_columns(steps, "steps"),
        seed_count=runs["seed"].nunique(),
        figure_name="banana-costs",
    )


def evaluate_chf_against_rmsprop(runs: pd.DataFrame) -> Claim:
    costs = _compute_medians(runs, "final_cost")
    best_chf = costs[costs.index.str.startswith("chf")].min()
    best_rmsprop = costs[costs.index.str.startswith("rmsprop")].min()
    is_lower_by_default = costs.loc[DEFAULT_CHF] < costs.loc[DEFAULT_RMSPROP]
    is_lower_when_tuned = best_chf < best_rmsprop
    rows = {
        "chf, default lr": costs.loc[DEFAULT_CHF],
        "rmsprop, default lr": costs.loc[DEFAULT_RMSPROP],
        "chf, best lr": best_chf,
        "rmsprop, best lr": best_rmsprop,
    }
    return Claim(
        statement="CHF outperforms RMSprop on the banana function",
        test="Its final cost is lower at each noise level, both with the default learning rates "
        "and with the best.",
        outcomes=[*is_lower_by_default, *is_lower_when_tuned],
        finding=f"Its final cost is lower at {format_count(is_lower_by_default, 'noise levels')} "
        f"with the default learning rates, and at {is_lower_when_tuned.sum()} with the best.",
        table=_label_noise_columns(pd.DataFrame(rows).T, "cost"),
        seed_count=runs["seed"].nunique(),
        figure_name="banana-costs",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(
        NAME, lambda directory, data, quick, label: run_measurement(directory, quick), draw_figures
    ),
    claims=[
        lambda results: evaluate_overshoot(results.read(read_table, NAME)),
        lambda results: evaluate_convergence_with_noise(results.read(read_table, NAME)),
        lambda results: evaluate_slowdown_with_noise(results.read(read_table, NAME)),
        lambda results: evaluate_chf_against_rmsprop(results.read(read_table, NAME)),
    ],
)
