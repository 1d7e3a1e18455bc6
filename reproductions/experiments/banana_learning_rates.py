"""How sensitive are CHF and CHF2 to the learning rate on the banana function?

CHF, CHF2 and momentum (CHF2 without its curvature term) each run at nine learning rates over four
decades. The starts, the noise levels and the columns of runs.csv are those of banana_paths.py.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plots.style import figure, get_line_style
from reproductions.experiments import banana_paths
from reproductions.experiments.banana import COST_LIMITS, format_noise_level
from reproductions.experiments.claim import Claim, format_count, format_number, format_percent
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.sweeps import (
    compute_medians_by_lr,
    count_decades_below,
    count_decades_near_best,
)
from reproductions.methods.specs import parse_methods
from reproductions.storage import measurement
from symbolic import CHF, CHF2, SGD

NAME = "banana-rates"
_LEARNING_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1)
RULE_GRID: banana_paths.RuleGrid = {
    "chf[lr={:g}]": (CHF, (*_LEARNING_RATES[2:], 0.3, 1)),
    "chf2[lr={:g}]": (CHF2, _LEARNING_RATES),
    "sgd[lr={:g},momentum=0.9]": (partial(SGD, momentum=0.9), _LEARNING_RATES),
}


def compute_tables(step_count: int, seed_count: int) -> measurement.Tables:
    return {"runs": banana_paths.compute_tables(step_count, seed_count, RULE_GRID)["runs"]}


def run_measurement(directory: Path, quick: bool = False) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    step_count = 200 if quick else banana_paths.STEP_COUNT
    seed_count = 1 if quick else banana_paths.SEED_COUNT
    settings = {
        "quick": quick,
        "steps": step_count,
        "seeds": seed_count,
        "rates": {label: learning_rates for label, (_, learning_rates) in RULE_GRID.items()},
    }
    _, _, updates = banana_paths.build_updates(RULE_GRID)
    measurement.measure_if_needed(
        directory, NAME, settings, updates, lambda: compute_tables(step_count, seed_count)
    )


def read_table(directory: Path) -> pd.DataFrame:
    """Return the stored runs, with the added columns `rule` and `lr`."""
    runs = measurement.read_table(directory, "runs", banana_paths.COLUMNS["runs"])
    methods = {label: parse_methods(label)[0] for label in runs["method"].unique()}
    return runs.assign(
        rule=[methods[label].name for label in runs["method"]],
        lr=[methods[label].hyperparameters["lr"] for label in runs["method"]],
    )


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw the final cost against the learning rate, with a panel for each noise level."""
    runs_by_noise = read_table(directory).groupby("noise")
    step_count = measurement.read_settings(directory)["steps"]
    with figure(output_directory / "banana-rates", (9.5, 3.8)) as fig:
        panels = fig.subplots(1, len(runs_by_noise), sharex=True)
        for axes, (noise, runs) in zip(panels, runs_by_noise, strict=True):
            for rule, rows in runs.groupby("rule"):
                medians = rows.groupby("lr")["final_cost"].median().clip(*COST_LIMITS)
                style = get_line_style(rule) | {"label": rule}
                if rule == "sgd":  # drawn beneath CHF2, whose line nearly coincides with it
                    style |= {"label": "momentum", "zorder": 1.9, "markersize": 8}
                axes.loglog(medians, **style)
            axes.set(title=format_noise_level(noise), xlabel="Learning rate (lr)")
            _set_cost_ticks(axes)
        panels[0].set_ylabel("Final cost")
        fig.legend(*panels[-1].get_legend_handles_labels(), loc="outside right center")
        fig.suptitle(f"{step_count:,} steps on the banana function: median over starts and seeds")
    return [output_directory / "banana-rates.png"]


def _set_cost_ticks(axes: Axes) -> None:
    """Put a tick at every second decade, and mark the two costs at which values are clipped."""
    min_cost, max_cost = COST_LIMITS
    labels = {10.0**exponent: f"$10^{{{exponent}}}$" for exponent in range(-12, 5, 2)}
    labels[min_cost] = f"≤ {labels[min_cost]}"
    labels[max_cost] = f"≥ {labels[max_cost]}, or\ndiverged"
    bottom, top = axes.get_ylim()
    ticks = [tick for tick in labels if bottom <= tick <= top]
    axes.set_yticks(ticks, [labels[tick] for tick in ticks])
    axes.minorticks_off()


def compute_medians_by_case(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return `compute_medians_by_lr` of the final costs for each noise level, by its label."""
    return {
        f"banana, noise {noise:g}": compute_medians_by_lr(rows, "final_cost")
        for noise, rows in runs.groupby("noise")
    }


def evaluate_lr_sensitivity(network_runs: pd.DataFrame, banana_runs: pd.DataFrame) -> Claim:
    rules = ["chf", "chf2"]
    widths = {"network": compute_medians_by_lr(network_runs)[rules].apply(count_decades_near_best)}
    for case, medians in compute_medians_by_case(banana_runs).items():
        widths[case] = medians[rules].apply(count_decades_below, max_cost=1)
    decades = pd.DataFrame(widths).T
    diverged = np.isinf(network_runs["cost"]).groupby(network_runs["rule"]).mean()
    outcomes = [*(decades["chf2"] < decades["chf"]), diverged["chf2"] > diverged["chf"]]
    tables = [
        decades.map(format_number).add_suffix(": decades", axis=0),
        diverged[rules].map(format_percent).to_frame("network: runs that diverge").T,
    ]
    return Claim(
        statement="CHF2 is more sensitive to the learning rate than CHF",
        test="Each rule runs at nine learning rates over four decades. CHF2 succeeds over fewer "
        "decades: on the network, where success is a cost in epoch 3 within twice the rule's best, "
        "and on the banana function at each noise level, where it is a final cost under 1. More of "
        "its runs on the network diverge.",
        outcomes=outcomes,
        finding=f"It is more sensitive in {format_count(outcomes)}; over all learning rates, "
        f"{format_percent(diverged['chf2'])} of its runs on the network diverge, and "
        f"{format_percent(diverged['chf'])} of CHF's.",
        table=pd.concat(tables),
        seed_count=network_runs["seed"].nunique(),
        figure_name="banana-rates",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(
        NAME, lambda directory, data, quick, label: run_measurement(directory, quick), draw_figures
    ),
    claims=[
        lambda results: evaluate_lr_sensitivity(
            results.read_chf2_grid_search(), results.read(read_table, NAME)
        ),
    ],
)
