"""What the experiments that use sweeps share: sizes, stored results, statistics and figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from plots.curves import draw_curves
from plots.hyperparameters import build_hyperparameter_figure
from plots.names import get_rule_name
from plots.style import save_figure
from reproductions.analysis.pooling import read_directories
from reproductions.methods.specs import Spec, parse_methods
from reproductions.problems.network import HIDDEN_SIZES
from reproductions.storage.migration import read_manifest
from reproductions.table import RUN_COLUMNS

MAIN_SWEEP = "main"  # the post's experiment, which supplies the baselines of the others
MOMENTUM = "sgd[momentum=0.9]"  # CHF2 without its curvature term
DROPOUT_LABELS = {"off": "no dropout", "on": "dropout"}
CHANCE_COST = np.log(10)  # the cross-entropy of a uniform prediction
EARLY_EPOCH = 10


@dataclass(frozen=True)
class Sweep:
    """The arguments of `network_training.train` that define one sweep."""

    methods: Sequence[Spec]
    epochs: int
    seeds: int
    dropout: str = "both"
    hidden: Sequence[int] = HIDDEN_SIZES
    dtype: str = "float32"
    trials: int | None = None
    tune: bool = False


@dataclass(frozen=True)
class SweepSizes:
    """The seed count, epoch counts and grid resolution, with or without --quick."""

    quick: bool

    @property
    def seed_count(self) -> int:
        return 1 if self.quick else 3

    @property
    def long_epochs(self) -> int:
        return 12 if self.quick else 100

    @property
    def medium_epochs(self) -> int:
        return 6 if self.quick else 20

    @property
    def short_epochs(self) -> int:
        return 3 if self.quick else 5

    def build_grid(self, min_exponent: int) -> list[float]:
        """Return nine values (five if `quick`) over four decades, from 10**`min_exponent`."""
        exponents = range(min_exponent, min_exponent + 5)
        values = [float(f"{digit}e{exponent}") for exponent in exponents for digit in (1, 3)]
        return values[: 9 : 2 if self.quick else 1]


class Results:
    """A results directory of `descent claims`, in which each table is read only once."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._tables: dict[tuple[object, ...], pd.DataFrame] = {}

    def read(self, reader: Callable[..., pd.DataFrame], name: str, *args: str) -> pd.DataFrame:
        """Return `reader(directory / name, *args)`, cached."""
        key = reader, name, *args
        if key not in self._tables:
            self._tables[key] = reader(self.directory / name, *args)
        return self._tables[key]

    def read_sweep(self, name: str = MAIN_SWEEP) -> pd.DataFrame:
        return self.read(_read_results_table, name)

    def read_with_baselines(self, name: str, baselines: Sequence[str]) -> pd.DataFrame:
        """Return the sweep `name`, and as many epochs of the main sweep's `baselines`."""
        table = self.read_sweep(name)
        main = self.read_sweep()
        is_baseline = main["method"].isin(baselines) & (main["epoch"] <= table["epoch"].max())
        return pd.concat([main[is_baseline], table], ignore_index=True)

    def read_grid_search(self, name: str, hyperparameter: str = "lr") -> pd.DataFrame:
        """Return each run's `rule`, `hyperparameter`, final `cost` and `default` flag."""
        runs = compute_final_costs(self.read_sweep(name)).reset_index()
        rules = runs["method"].map(get_rule_name)
        defaults = {rule: parse_methods(rule)[0].hyperparameters for rule in set(rules)}
        by_label = read_manifest(self.directory / name).methods
        runs["rule"] = rules
        runs["default"] = [by_label[run.method] == defaults[run.rule] for run in runs.itertuples()]
        runs[hyperparameter] = [by_label[label][hyperparameter] for label in runs["method"]]
        return runs

    def read_chf2_grid_search(self) -> pd.DataFrame:
        """Return `read_grid_search` for CHF, CHF2 and momentum, whose rule is sgd."""
        runs = self.read_grid_search("rates")
        tables = [runs[runs["rule"] == "chf"], self.read_grid_search("chf2")]
        return pd.concat(tables, ignore_index=True)


def _read_results_table(directory: Path) -> pd.DataFrame:
    return read_directories([directory / "results.csv"])


def compute_final_costs(table: pd.DataFrame) -> pd.Series:
    """Return each run's cost in its last epoch, or infinity if it diverged.

    minimize records the cost of a trial step, which may be rejected, so its minimum is used.
    """
    costs = table["cost"].mask(table["status"] == "diverged").fillna(np.inf)
    runs = table.assign(cost=costs).groupby(RUN_COLUMNS, sort=False)["cost"]
    last_costs = runs.last()
    return last_costs.where(last_costs.index.get_level_values("method") != "minimize", runs.min())


def compute_median_costs(table: pd.DataFrame, epoch: int) -> pd.DataFrame:
    """Return the median costs at `epoch`, by method (rows) and dropout (columns)."""
    costs = compute_final_costs(table[table["epoch"] <= epoch])
    return costs.groupby(["method", "dropout"]).median().unstack().rename(columns=DROPOUT_LABELS)


def compute_medians_by_lr(runs: pd.DataFrame, column: str = "cost") -> pd.DataFrame:
    """Return the medians of `column`, by learning rate (rows) and rule (columns)."""
    return runs.groupby(["lr", "rule"])[column].median().unstack()


def count_decades_below(costs: pd.Series, max_cost: float) -> float:
    """Return the width in decades of the widest index interval with `costs` <= `max_cost`."""
    is_below = costs.dropna().sort_index() <= max_cost
    if not is_below.any():
        return 0.0
    exponents = pd.Series(np.log10(is_below.index), is_below.index)
    intervals = exponents[is_below].groupby((~is_below).cumsum())
    return round(float((intervals.max() - intervals.min()).max()), 1)


def count_decades_near_best(costs: pd.Series) -> float:
    """Return `count_decades_below` for twice the minimum of `costs`."""
    return count_decades_below(costs, 2 * costs.min())


def draw_with_baselines(
    results: Results, output_directory: Path, name: str, baselines: Sequence[str]
) -> list[Path]:
    """Draw the cost curves of the sweep `name` with the main sweep's `baselines`."""
    table = results.read_with_baselines(name, baselines)
    table = table[table["dropout"].isin(results.read_sweep(name)["dropout"])]
    return draw_curves(table, output_directory, name_suffix=f"-{name}")


def draw_grid_search(
    runs: pd.DataFrame, sweep: pd.DataFrame, stem: Path, labels: Mapping[str, str]
) -> None:
    """Draw `runs` from `read_grid_search`, with the data and the last epoch of `sweep`."""
    points = runs.assign(
        series=runs["rule"], data=sweep["data"].iloc[0], epoch=sweep["epoch"].max()
    )
    points = points.assign(has_line=True, is_dropped=False, is_circled=runs["default"])
    looks = {rule: {"label": label} for rule, label in labels.items()}
    title = "Training cost without dropout"
    figure = build_hyperparameter_figure(points, ["cost"], "lr", title, "default", looks=looks)
    save_figure(figure, stem)
