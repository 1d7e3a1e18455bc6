"""Is CHF ahead of minimize in the early epochs because its gradients are noisier?

A narrow version of the post's network is trained on the first images of the training set, without
dropout. CHF runs once on minibatches, and once for as many steps on the exact gradient, which
removes the noise and changes nothing else. noiseless.csv has a row for each seed, with each run's
final cost over all those images: `batches`, `exact`, and `minimize` after as many epochs.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from reproductions.data import load
from reproductions.experiments.claim import Claim, Origin, format_number
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.sweeps import EARLY_EPOCH, compute_final_costs, compute_median_costs
from reproductions.experiments.training import (
    NetworkRunner,
    build_narrow_network,
    get_full_batch,
    list_cache_key_parts,
    truncate_training_set,
)
from reproductions.problems.network import Network
from reproductions.storage import measurement

NAME = "noiseless"
COLUMNS = {"seed": "int64", "batches": "float64", "exact": "float64", "minimize": "float64"}


@dataclass(frozen=True)
class ExactGradientConfig:
    seeds: int = 3
    epochs: int = 10
    images: int = 2560
    hidden: tuple[int, ...] = (64, 64)


QUICK_CONFIG = ExactGradientConfig(seeds=1, images=512, hidden=(16, 16))


def compute_tables(network: Network, config: ExactGradientConfig) -> measurement.Tables:
    runner = NetworkRunner(network)
    full_batch = [get_full_batch(network)]
    rows = []
    for seed in range(config.seeds):
        chf_costs = []
        for batches in runner.batches, full_batch * len(runner.batches):
            trainer = runner.start_run("chf", runner.build_problem(seed))
            runner.train_epochs(trainer, config.epochs, batches)
            chf_costs.append(trainer.compute_metrics(full_batch)["cost"])
        trainer = runner.start_run("minimize", runner.build_problem(seed))
        minimize_cost = min(runner.train_epochs(trainer, config.epochs, full_batch))
        rows.append((seed, *chf_costs, minimize_cost))
    return {NAME: pd.DataFrame(rows, columns=list(COLUMNS))}


def run_measurement(
    directory: Path, data: Path | None = None, quick: bool = False, label: str | None = None
) -> None:
    """Compute the table and store it in `directory`, unless it is up to date."""
    config = QUICK_CONFIG if quick else ExactGradientConfig()
    dataset = truncate_training_set(load(data, quick, label=label), config.images)
    network = build_narrow_network(dataset, config.hidden)
    settings = asdict(config) | network.settings
    graphs = list_cache_key_parts(["chf", "minimize"], network)
    measurement.measure_if_needed(
        directory, NAME, settings, graphs, lambda: compute_tables(network, config)
    )


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


def evaluate_early_advantage(main_sweep: pd.DataFrame) -> Claim:
    costs = compute_final_costs(main_sweep[main_sweep["epoch"] <= EARLY_EPOCH])
    medians = compute_median_costs(main_sweep, EARLY_EPOCH).loc[["chf", "minimize"]]
    chf_cost, minimize_cost = medians["no dropout"]
    return Claim(
        statement="CHF outperforms minimize in the early epochs",
        test=f"Its cost is lower at epoch {EARLY_EPOCH}, for each seed, with and without dropout.",
        outcomes=costs["chf"] < costs["minimize"],
        finding=f"At epoch {EARLY_EPOCH} without dropout, its cost is {format_number(chf_cost)}, "
        f"against minimize's {format_number(minimize_cost)}.",
        table=medians.add_prefix("cost, "),
        seed_count=main_sweep["seed"].nunique(),
        figure_name="cost-vs-epoch",
    )


def evaluate_noise_as_cause(costs: pd.DataFrame) -> Claim:
    noisy_margin = costs["minimize"] - costs["batches"]
    exact_margin = costs["minimize"] - costs["exact"]
    medians = costs.median().map(format_number)
    labels = {"batches": "chf on minibatches", "exact": "chf on the exact gradient"}
    return Claim(
        statement="CHF outperforms minimize early because its gradients are noisier",
        origin=Origin.CONJECTURE,
        test=f"A narrow network trains on a subset of the images for {EARLY_EPOCH} epochs. For "
        "each seed, CHF's cost is lower than minimize's, and the margin shrinks by half or more "
        "when CHF takes as many steps on the exact gradient.",
        outcomes=(noisy_margin > 0) & (exact_margin <= noisy_margin / 2),
        finding=f"CHF's cost is {medians['batches']} with minibatch noise and {medians['exact']} "
        f"without it, against minimize's {medians['minimize']}.",
        table=costs.set_index("seed").rename(columns=labels).add_prefix("cost of "),
        seed_count=len(costs),
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_measurement),
    claims=[
        lambda results: evaluate_early_advantage(results.read_sweep()),
        lambda results: evaluate_noise_as_cause(results.read(read_table, NAME)),
    ],
)
