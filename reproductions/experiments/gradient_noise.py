"""How sensitive are CHF and CHF2 to gradient noise?

A narrow version of the post's network is trained with each rule at its defaults. The noise comes
from dropout or from smaller batches. noisy.csv has the mean `cost` in the last epoch of each run.
"""

from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from plots.names import get_rule_name
from reproductions.data import Dataset, load
from reproductions.experiments import banana_learning_rates
from reproductions.experiments.claim import Claim, format_count, format_percent
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.sweeps import DROPOUT_LABELS, compute_medians_by_lr
from reproductions.experiments.training import (
    NetworkRunner,
    build_narrow_network,
    list_cache_key_parts,
)
from reproductions.storage import measurement

NAME = "noisy"
METHODS = ("chf", "chf2", "sgd[momentum=0.9]")
COLUMNS = {"method": "str", "batch": "int64", "dropout": "str", "seed": "int64", "cost": "float64"}


@dataclass(frozen=True)
class GradientNoiseConfig:
    seeds: int = 3
    epochs: int = 2
    hidden: tuple[int, ...] = (64, 64)
    # Pairs of a batch size and a dropout value.
    noises: tuple[tuple[int, str], ...] = ((128, "off"), (128, "on"), (32, "off"), (8, "off"))


QUICK_CONFIG = GradientNoiseConfig(
    seeds=1, epochs=1, hidden=(16, 16), noises=((128, "off"), (32, "off"))
)


def compute_tables(dataset: Dataset, config: GradientNoiseConfig) -> measurement.Tables:
    rows = []
    for batch_size, dropout in config.noises:
        network = build_narrow_network(dataset, config.hidden, batch_size)
        runner = NetworkRunner(network, dropout == "on")
        for method, seed in product(METHODS, range(config.seeds)):
            cost = runner.compute_final_cost(method, runner.build_problem(seed), config.epochs)
            rows.append((method, batch_size, dropout, seed, cost))
    return {NAME: pd.DataFrame(rows, columns=list(COLUMNS))}


def run_measurement(
    directory: Path, data: Path | None = None, quick: bool = False, label: str | None = None
) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    config = QUICK_CONFIG if quick else GradientNoiseConfig()
    dataset = load(data, quick, label=label)
    settings = asdict(config) | {"data": dataset.name, "data_sha256": dataset.digest}
    graphs = list_cache_key_parts(METHODS, build_narrow_network(dataset, config.hidden))
    measurement.measure_if_needed(
        directory, NAME, settings, graphs, lambda: compute_tables(dataset, config)
    )


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


def _label_network_cases(runs: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `case`, `rule` and `is_noisy` to the network's runs."""
    return runs.assign(
        case=[
            f"network, batches of {run.batch}, {DROPOUT_LABELS[run.dropout]}"
            for run in runs.itertuples()
        ],
        rule=runs["method"].map(get_rule_name),
        is_noisy=(runs["batch"] < runs["batch"].max()) | (runs["dropout"] != "off"),
    )


def _label_banana_cases(runs: pd.DataFrame) -> pd.DataFrame:
    """Select each rule's best noise-free learning rate, and add `case`, `cost` and `is_noisy`."""
    best_lrs = compute_medians_by_lr(runs[runs["noise"] == 0], "final_cost").idxmin()
    runs = runs[runs["lr"] == runs["rule"].map(best_lrs)]
    return runs.assign(
        case=runs["noise"].map("banana, noise {:g}".format),
        cost=runs["final_cost"],
        is_noisy=runs["noise"] > 0,
    )


def evaluate_noise_sensitivity(network_runs: pd.DataFrame, banana_runs: pd.DataFrame) -> Claim:
    runs = pd.concat([_label_network_cases(network_runs), _label_banana_cases(banana_runs)])
    costs = runs.groupby(["is_noisy", "case", "rule"])["cost"]
    medians = costs.median().unstack()
    diverged = costs.agg(lambda values: np.isinf(values).mean()).unstack()
    is_worse = ((medians["chf2"] > medians["chf"]) | (diverged["chf2"] > diverged["chf"])).loc[True]
    cost_table = medians.rename(columns={"sgd": "momentum"}).add_prefix("cost of ")
    diverged_table = diverged[["chf", "chf2"]].map(format_percent).add_suffix(" runs that diverge")
    return Claim(
        statement="CHF2 is more sensitive to noise than CHF",
        test="With each source of noise, CHF2's final cost is higher, or more of its runs diverge. "
        "On a narrow network, the rules run at their defaults for 2 epochs, and the noise is "
        "dropout or smaller batches. On the banana function, each keeps the learning rate that is "
        "best without noise.",
        outcomes=is_worse,
        finding="With noise, it is worse than CHF in "
        f"{format_count(is_worse.filter(like='network'))} on the network, and in "
        f"{format_count(is_worse.filter(like='banana'))} on the banana function.",
        table=cost_table.join(diverged_table).droplevel("is_noisy").sort_index(),
        seed_count=network_runs["seed"].nunique(),
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_measurement),
    claims=[
        lambda results: evaluate_noise_sensitivity(
            results.read(read_table, NAME),
            results.read(banana_learning_rates.read_table, banana_learning_rates.NAME),
        ),
    ],
)
