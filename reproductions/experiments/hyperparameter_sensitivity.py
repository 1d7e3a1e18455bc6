"""How much tuning does each method need on the post's network?

Each method runs for 3 epochs at nine values of its main hyperparameter, over four decades.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from reproductions.experiments.claim import Claim, Origin, format_number, format_percent
from reproductions.experiments.experiment import Experiment
from reproductions.experiments.sweeps import (
    Results,
    Sweep,
    SweepSizes,
    compute_medians_by_lr,
    count_decades_below,
    count_decades_near_best,
    draw_grid_search,
)
from reproductions.methods.specs import Spec

MIN_LR_EXPONENTS = {"rmsprop": -5, "chf": -4, "23mem": -4, "adam": -5, "smorms3": -5, "sgd": -3}


def plan_sweeps(sizes: SweepSizes) -> dict[str, Sweep]:
    lr_grids = [
        (rule, {"lr": sizes.build_grid(exponent)}) for rule, exponent in MIN_LR_EXPONENTS.items()
    ]
    vsgd_grids: list[Spec] = [
        ("vsgd", {"C": sizes.build_grid(1)}),
        "vsgd[C=2,1e3,1e5,per_pattern=True]",
    ]
    hf_grids = [("hf", {"damping": sizes.build_grid(-2)})]
    return {
        "rates": Sweep(lr_grids, epochs=3, seeds=sizes.seed_count, dropout="off"),
        "vsgd": Sweep(vsgd_grids, epochs=3, seeds=sizes.seed_count),
        "hf": Sweep(hf_grids, epochs=3, seeds=sizes.seed_count, dropout="off"),
    }


def draw_learning_rates(results: Results, output_directory: Path) -> None:
    runs = results.read_grid_search("rates")
    draw_grid_search(runs, results.read_sweep("rates"), output_directory / "cost-vs-rate", {})


def evaluate_robustness(
    name: str,
    origin: Origin,
    runs: pd.DataFrame,
    hyperparameter: str,
    figure_name: str | None = None,
) -> Claim:
    """Evaluate the claim that the method `name` needs no tuning, given its grid search `runs`."""
    costs = runs.groupby(hyperparameter)["cost"].median()
    decades = count_decades_near_best(costs)
    default_cost = runs[runs["default"]]["cost"].median()
    return Claim(
        statement=f"{name} needs no tuning",
        origin=origin,
        test=f"Its cost is within twice its best over 2 or more decades of {hyperparameter}, and "
        "at the default value.",
        outcomes=[decades >= 2, default_cost <= 2 * costs.min()],
        finding=f"It stays within twice its best cost over {decades:g} of 4 decades, and the "
        f"default gives {format_number(default_cost)}, where the best is "
        f"{format_number(costs.min())}.",
        table=costs.to_frame("cost").T.rename_axis(hyperparameter),
        seed_count=runs["seed"].nunique(),
        figure_name=figure_name,
    )


def evaluate_learning_rates(runs: pd.DataFrame) -> Iterator[Claim]:
    seed_count = runs["seed"].nunique()
    costs = compute_medians_by_lr(runs)
    chf_runs = runs[runs["rule"] == "chf"]
    yield evaluate_robustness("CHF", Origin.STATEMENT, chf_runs, "lr", "cost-vs-rate")

    rmsprop_decades = count_decades_near_best(costs["rmsprop"])
    yield Claim(
        statement="RMSprop needs manual tuning",
        test="Its cost is within twice its best over less than 2 decades of lr.",
        outcomes=[rmsprop_decades < 2],
        finding=f"It stays within twice its best cost over {rmsprop_decades:g} of 4 decades.",
        table=costs["rmsprop"].dropna().to_frame("cost").T.rename_axis("lr"),
        seed_count=seed_count,
        figure_name="cost-vs-rate",
    )

    thresholds = [factor * costs.min().min() for factor in (4, 10)]
    columns = [costs.apply(count_decades_below, max_cost=threshold) for threshold in thresholds]
    header = [f"decades with a cost under {format_number(threshold)}" for threshold in thresholds]
    decades = columns[0]
    yield Claim(
        statement="Some rule with a learning rate works at almost any value of it",
        origin=Origin.OPEN_QUESTION,
        test="One rule stays within 4 times the best cost of any method over 2 or more decades of "
        "lr.",
        outcomes=[decades.max() >= 2],
        finding=f"The least sensitive is {decades.idxmax()}, which stays near the best cost of any "
        f"rule over {decades.max():g} of 4 decades.",
        table=pd.concat(columns, axis=1, keys=header),
        seed_count=seed_count,
        figure_name="cost-vs-rate",
    )


def evaluate_vsgd_slow_start(runs: pd.DataFrame) -> Claim:
    is_per_pattern = runs["method"].str.contains("per_pattern")
    runs = runs.assign(per_pattern=is_per_pattern.map({False: "no", True: "yes"}))
    keys = ["per_pattern", "C"]
    medians = runs[runs["dropout"] == "off"].groupby(keys)["cost"].median()
    diverged = runs.groupby(keys)["cost"].agg(lambda costs: np.isinf(costs).mean())
    decades = count_decades_near_best(medians["no"].mask(diverged["no"] > 0, np.inf))
    return Claim(
        statement="vSGD needs no tuning",
        origin=Origin.ADDED,
        test="Over 2 or more decades of its slow-start factor C, no run diverges, and its cost "
        "without dropout is within twice its best. The verdict ignores the runs with per_pattern.",
        outcomes=[decades >= 2],
        finding=f"It stays within twice its best cost over {decades:g} of 4 decades, and "
        f"{format_percent(diverged['no'].mean())} of its runs diverge.",
        table=pd.DataFrame(
            {"cost without dropout": medians, "runs that diverge": diverged.map(format_percent)}
        ),
        seed_count=runs["seed"].nunique(),
    )


EXPERIMENT = Experiment(
    plan_sweeps=plan_sweeps,
    claims=[
        lambda results: evaluate_learning_rates(results.read_grid_search("rates")),
        lambda results: evaluate_robustness(
            "Hessian-free", Origin.ADDED, results.read_grid_search("hf", "damping"), "damping"
        ),
        lambda results: evaluate_vsgd_slow_start(results.read_grid_search("vsgd", "C")),
    ],
    sweep_figures=[draw_learning_rates],
)
