"""Does CHF2, Funk's second version of CHF, work, and does its curvature term help?"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from reproductions.experiments import banana_learning_rates
from reproductions.experiments.claim import (
    Claim,
    Origin,
    format_count,
    format_number,
    format_percent,
)
from reproductions.experiments.experiment import Experiment
from reproductions.experiments.sweeps import (
    CHANCE_COST,
    MOMENTUM,
    Results,
    Sweep,
    SweepSizes,
    compute_median_costs,
    compute_medians_by_lr,
    draw_grid_search,
    draw_with_baselines,
)


def plan_sweeps(sizes: SweepSizes) -> dict[str, Sweep]:
    grids = [(spec, {"lr": sizes.build_grid(-3)}) for spec in ("chf2", MOMENTUM)]
    return {
        "second-chf": Sweep(["chf2", MOMENTUM], sizes.medium_epochs, sizes.seed_count),
        "chf2": Sweep(grids, epochs=3, seeds=sizes.seed_count, dropout="off"),
    }


def draw_learning_rates(results: Results, output_directory: Path) -> None:
    draw_grid_search(
        results.read_chf2_grid_search(),
        results.read_sweep("chf2"),
        output_directory / "cost-vs-rate-chf2",
        labels={"sgd": "momentum"},
    )


def evaluate_convergence(network_runs: pd.DataFrame, banana_runs: pd.DataFrame) -> Claim:
    costs = compute_medians_by_lr(network_runs)["chf2"]
    exact_runs = banana_runs[(banana_runs["rule"] == "chf2") & (banana_runs["noise"] == 0)]
    converged = np.isfinite(exact_runs["arrival_step"]).groupby(exact_runs["lr"]).mean()
    best_cost = format_number(costs.min())
    best_fraction = format_percent(converged.max())
    rows = {
        "network: cost": [f"{costs.idxmin():g}", best_cost],
        "banana: runs that reach the minimum": [f"{converged.idxmax():g}", best_fraction],
    }
    return Claim(
        statement="CHF2, the post's second version of CHF, works to some extent",
        test="At its best learning rate, our reconstruction reduces the network's cost below a "
        "tenth of chance level in 3 epochs. On the banana function without noise, most runs come "
        "within 0.1 of the minimum.",
        outcomes=[costs.min() < CHANCE_COST / 10, converged.max() > 0.5],
        finding=f"At its best learning rates, the network's cost is {best_cost}, and "
        f"{best_fraction} of its runs reach the banana function's minimum.",
        table=pd.DataFrame(rows, index=["best lr", "result"]).T,
        seed_count=network_runs["seed"].nunique(),
        figure_name="cost-vs-rate-chf2",
    )


def evaluate_curvature_term(
    network_runs: pd.DataFrame, default_sweep: pd.DataFrame, banana_runs: pd.DataFrame
) -> Claim:
    epoch = default_sweep["epoch"].max()
    default_costs = compute_median_costs(default_sweep, epoch).rename({MOMENTUM: "sgd"})
    cases = {"network, best lr, epoch 3": compute_medians_by_lr(network_runs).min()}
    for dropout, medians in default_costs.items():
        cases[f"network, lr 0.1, epoch {epoch}, {dropout}"] = medians
    for case, medians in banana_learning_rates.compute_medians_by_case(banana_runs).items():
        cases[f"{case}, best lr"] = medians.min()
    costs = pd.DataFrame(cases).T[["chf2", "sgd"]].rename(columns={"sgd": "momentum"})
    is_better = costs["chf2"] < 0.8 * costs["momentum"]
    return Claim(
        statement="CHF2's curvature term makes it better than plain momentum",
        origin=Origin.ADDED,
        test="Without its curvature term, CHF2 is momentum 0.9. Its cost is under 0.8 times "
        "momentum's in each case below.",
        outcomes=is_better,
        finding=f"It is clearly better in {format_count(is_better.filter(like='network'))} on the "
        f"network, and in {format_count(is_better.filter(like='banana'))} on the banana function.",
        table=costs.add_prefix("cost of "),
        seed_count=default_sweep["seed"].nunique(),
        figure_name="cost-vs-epoch-second-chf",
    )


def read_banana_runs(results: Results) -> pd.DataFrame:
    return results.read(banana_learning_rates.read_table, banana_learning_rates.NAME)


EXPERIMENT = Experiment(
    plan_sweeps=plan_sweeps,
    claims=[
        lambda results: evaluate_convergence(
            results.read_chf2_grid_search(), read_banana_runs(results)
        ),
        lambda results: evaluate_curvature_term(
            results.read_chf2_grid_search(),
            results.read_sweep("second-chf"),
            read_banana_runs(results),
        ),
    ],
    sweep_figures=[
        partial(draw_with_baselines, name="second-chf", baselines=["rmsprop", "chf"]),
        draw_learning_rates,
    ],
)
