"""Do CHF and minimize fall into local minima, as Funk conjectures?

No straight line from a local minimum has a monotonically decreasing cost, so the measurement looks
for such a line. RMSprop trains for a few epochs from a method's final weights, without dropout, and
the line interpolates between those weights and RMSprop's. escape.csv has a row for each method,
seed and point on the line:

    way   the interpolation fraction, from 0 to 1
    cost  the cost there, over the whole training set
"""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from plots.style import escape_text, figure, get_line_style
from reproductions.analysis.pooling import read_directories
from reproductions.data import load
from reproductions.experiments.claim import Claim, Origin, format_count
from reproductions.experiments.experiment import Experiment, Measurement
from reproductions.experiments.sweeps import MAIN_SWEEP, SweepSizes
from reproductions.experiments.training import NetworkRunner, build_training_step
from reproductions.problems.network import Network
from reproductions.storage import measurement
from reproductions.trained import trained

NAME = "escape"
COLUMNS = {"method": "str", "seed": "int64", "way": "float64", "cost": "float64"}
METHODS = ("chf", "minimize")
RMSPROP_EPOCHS = 5
FRACTIONS = (0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)


def interpolate_costs(
    runner: NetworkRunner, start: dict[str, np.ndarray], fractions: Sequence[float] = FRACTIONS
) -> Iterator[float]:
    """Yield the cost at each of `fractions` of the line from the weights `start` to RMSprop's."""
    trainer = runner.start_run("rmsprop", runner.build_problem(0))
    trainer.set_state(trainer.get_state() | start)
    runner.train_epochs(trainer, RMSPROP_EPOCHS)
    end = trainer.get_state()
    training_set = runner.network.get_splits(0).batches
    for fraction in fractions:
        weights = {name: w + fraction * (end[name] - w) for name, w in start.items()}
        trainer.set_state(end | weights)
        yield trainer.compute_metrics(training_set)["cost"]


def compute_tables(network: Network, sweep_directory: Path, seed_count: int) -> measurement.Tables:
    runner = NetworkRunner(network)
    rows = []
    for method, seed in product(METHODS, range(seed_count)):
        start = trained(sweep_directory, f"{method}[]", seed=seed, dropout="off").weights
        for fraction, cost in zip(FRACTIONS, interpolate_costs(runner, start), strict=True):
            rows.append((method, seed, fraction, cost))
    return {NAME: pd.DataFrame(rows, columns=list(COLUMNS))}


def run_measurement(
    directory: Path,
    sweep_directory: Path,
    data: Path | None,
    quick: bool,
    seeds: int,
    label: str | None = None,
) -> None:
    """Compute the table from the checkpoints in `sweep_directory`, unless it is up to date."""
    network = Network(load(data, quick, label=label))
    settings = {"seeds": seeds, "rmsprop_epochs": RMSPROP_EPOCHS} | network.settings
    # The cache key has the sweep's costs instead of its weights, since checkpoints may be deleted.
    sweep = read_directories([sweep_directory]).query("method in @METHODS and dropout == 'off'")
    inputs = sweep["cost"].to_numpy(), build_training_step("rmsprop", network, 0).list_graphs()
    measurement.measure_if_needed(
        directory, NAME, settings, inputs, lambda: compute_tables(network, sweep_directory, seeds)
    )


def run_after_main_sweep(
    directory: Path, data: Path | None, quick: bool, label: str | None
) -> None:
    """Call `run_measurement` on every seed of the main sweep, which is a sibling of `directory`."""
    seed_count = SweepSizes(quick).seed_count
    run_measurement(directory, directory.parent / MAIN_SWEEP, data, quick, seed_count, label)


def read_table(directory: Path) -> pd.DataFrame:
    return measurement.read_table(directory, NAME, COLUMNS)


def draw_figures(directory: Path, output_directory: Path) -> list[Path]:
    """Draw the cost along the line, for each method and seed."""
    table = read_table(directory)
    data_name = measurement.read_settings(directory)["data"]
    with figure(output_directory / "chf-escape", (8.0, 3.4)) as fig:
        axes = fig.subplots()
        for method, runs in table.groupby("method", sort=False):
            for index, (_, rows) in enumerate(runs.groupby("seed")):
                label = escape_text(method) if index == 0 else None
                axes.plot(rows["way"], rows["cost"], label=label, **get_line_style(method))
        axes.set(xlabel="Interpolation fraction", ylabel="Training cost", ylim=(0, None))
        title = f"From a method's final weights to RMSprop's, on {data_name}: a line for each seed"
        axes.set_title(escape_text(title), loc="left")
        axes.legend()
    return [output_directory / "chf-escape.png"]


def evaluate_local_minima(table: pd.DataFrame) -> Claim:
    lines = table.sort_values("way").groupby(["method", "seed"])["cost"]
    initial_costs = lines.first()
    min_costs = lines.agg(lambda costs: costs[(costs.diff() > 0).cumsum() == 0].min())
    is_local_minimum = min_costs > initial_costs / 2
    counts = [
        f"{format_count(has_descent, 'runs')} of {method}"
        for method, has_descent in (~is_local_minimum).groupby("method")
    ]
    columns = {"initial cost": initial_costs, "lowest cost before any increase": min_costs}
    return Claim(
        statement="CHF and minimize fall into local minima",
        origin=Origin.CONJECTURE,
        test="On the straight line from a run's final weights to those that RMSprop reaches from "
        "there, the cost increases before it has halved.",
        outcomes=is_local_minimum,
        finding=f"The cost halves monotonically along a straight line in {' and '.join(counts)}.",
        table=pd.DataFrame(columns).map("{:.3g}".format),
        seed_count=table["seed"].nunique(),
        figure_name="chf-escape",
    )


EXPERIMENT = Experiment(
    measurement=Measurement(NAME, run_after_main_sweep, draw_figures),
    claims=[lambda results: evaluate_local_minima(results.read(read_table, NAME))],
)
