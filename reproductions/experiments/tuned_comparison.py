"""Does CHF still lose to RMSprop when every method of the post is tuned at one budget?

The criterion is the training cost, as in the post's figure, so no data is held out.
"""

from pathlib import Path

import pandas as pd

from plots.curves import draw_curves
from plots.names import get_rule_name
from reproductions.analysis.figure_rows import select_curves
from reproductions.analysis.selection import get_best_labels
from reproductions.experiments.claim import Claim, Origin, format_number
from reproductions.experiments.experiment import Experiment
from reproductions.experiments.sweeps import Results, Sweep, SweepSizes, compute_median_costs

NAME = "tuned"
METHODS = ["rmsprop", "chf", "23mem", "minimize"]  # minimize has no hyperparameter


def plan_sweeps(sizes: SweepSizes) -> dict[str, Sweep]:
    trials = 4 if sizes.quick else 16
    sweep = Sweep(METHODS, sizes.medium_epochs, seeds=1, dropout="off", trials=trials, tune=True)
    return {NAME: sweep}


def draw_best_trials(results: Results, output_directory: Path) -> None:
    best_trials = select_curves(results.read_sweep(NAME), best_only=True, by="cost")
    draw_curves(best_trials, output_directory, name_suffix=f"-{NAME}")


def evaluate_tuned_chf(sweep: pd.DataFrame) -> Claim:
    epoch = sweep["epoch"].max()
    labels = pd.Series(get_best_labels(sweep, "cost"))
    costs = labels.map(compute_median_costs(sweep, epoch)["no dropout"])
    trial_counts = sweep["method"].drop_duplicates().map(get_rule_name).value_counts()
    return Claim(
        statement="CHF still loses to RMSprop when both are tuned",
        origin=Origin.ADDED,
        test=f"Each method gets {trial_counts['chf']} trials from its declared ranges, without "
        f"dropout. At epoch {epoch}, the cost of CHF's best trial is over twice that of RMSprop's.",
        outcomes=[costs["chf"] > 2 * costs["rmsprop"]],
        finding=f"Tuned CHF reaches a cost of {format_number(costs['chf'])}, and tuned RMSprop "
        f"{format_number(costs['rmsprop'])}.",
        table=pd.DataFrame({"best trial": labels, "cost": costs}),
        seed_count=sweep["seed"].nunique(),
        figure_name=f"cost-vs-epoch-{NAME}",
    )


EXPERIMENT = Experiment(
    plan_sweeps=plan_sweeps,
    claims=[lambda results: evaluate_tuned_chf(results.read_sweep(NAME))],
    sweep_figures=[draw_best_trials],
)
