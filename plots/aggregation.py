"""Aggregation of a results table into curves, each with the median and range over its seeds.

Besides the columns of results.csv, a table may have a `source` column that separates experiments,
the columns named by `get_state_column` and `get_steps_column`, BACKGROUND_COLUMN, and the `attrs`
of `set_settings` and `set_rules`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plots.names import get_rule_name

type CurveId = tuple[str, str, str]  # the values of CURVE_COLUMNS
type SettingsBySource = Mapping[str, Mapping[str, Any] | None]  # from each experiment.json

CURVE_COLUMNS = ["method", "source", "data"]
BACKGROUND_COLUMN = "is_background"  # whether a row's curve is drawn faintly, with no label
SELECTION_NOTES = "selection_notes"  # a key of `table.attrs`: a subtitle sentence by dropout value
FAILURE_STATUSES = ("diverged", "failed")
_MAX_STEP_POINTS = 400


def get_state_column(name: str) -> str:
    """Return the column with the value of the state variable `name` after each epoch."""
    return f"state {name}"


def get_steps_column(column: str) -> str:
    """Return the column whose cells are arrays of `column` at each step of the epoch."""
    return "step_costs" if column == "cost" else f"steps of {column}"


def is_higher_better(column: str) -> bool:
    """Return whether `column` is an accuracy. Any other metric is treated as a cost."""
    return column.endswith("_accuracy")


def get_worst_value(column: str) -> float:
    """Return the value of `column` that is assigned to a diverged or failed seed."""
    return -np.inf if is_higher_better(column) else np.inf


def set_settings(table: pd.DataFrame, settings: SettingsBySource) -> pd.DataFrame:
    """Attach `settings` to `table` and return it. Any selection of its rows inherits them."""
    table.attrs["settings"] = settings
    return table


def get_settings(table: pd.DataFrame) -> SettingsBySource:
    return table.attrs.get("settings", {})


def set_rules(table: pd.DataFrame) -> pd.DataFrame:
    """Attach `get_rules(table)` and return it, so that any selection of rows keeps its colors."""
    table.attrs["rules"] = get_rules(table)
    return table


def get_rules(table: pd.DataFrame) -> list[CurveId]:
    """Return each rule, source and data of `table`, after those attached by `set_rules`."""
    curve_ids = add_source_column(table)[CURVE_COLUMNS].drop_duplicates().itertuples(index=False)
    rules = [(get_rule_name(label), source, data) for label, source, data in curve_ids]
    return list(dict.fromkeys([*table.attrs.get("rules", []), *rules]))


def add_source_column(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with a `source` column, which defaults to the empty string."""
    return table.assign(source=table.get("source", ""))


class Termination(NamedTuple):
    """The point at which one seed diverged, failed, stopped or was solved."""

    status: str
    epoch: int
    x: float
    y: float  # the seed's last finite value, or NaN if it had none


@dataclass(frozen=True, eq=False)
class Curve:
    """One method's values at each `x`, aggregated over seeds.

    `median` is infinite once half the seeds have diverged or failed. `low` and `high` are the
    range of the finite values.
    """

    method: str
    source: str
    data: str
    x: np.ndarray
    median: np.ndarray
    low: np.ndarray
    high: np.ndarray
    seed_count: int
    unfinished_count: int  # seeds that have fewer epochs, but have not terminated
    terminations: list[Termination]
    final_cost: float
    is_solvable: bool  # whether its runs end when they solve their problem

    @property
    def id(self) -> CurveId:
        return self.method, self.source, self.data

    @property
    def failure_count(self) -> int:
        """The number of seeds that diverged or failed."""
        return sum(end.status in FAILURE_STATUSES for end in self.terminations)

    @property
    def final_value(self) -> float:
        """The median's last finite value, or NaN."""
        return _get_last_finite(self.median)


def build_curves(table: pd.DataFrame, y: str, x: str) -> list[Curve]:
    """Return the curves of `y` against `x` in a `table` of one dropout value, in its order."""
    groups = add_source_column(table).groupby(CURVE_COLUMNS, sort=False)
    if x == "step":
        return [_build_step_curve(curve_id, runs, y) for curve_id, runs in groups]
    return [_build_curve(curve_id, runs, y, x) for curve_id, runs in groups]


def _build_curve(curve_id: CurveId, runs: pd.DataFrame, y: str, x: str) -> Curve:
    """Return a curve with a point for each epoch of `runs`."""
    epochs, epoch_indices = np.unique(runs["epoch"].to_numpy(int), return_inverse=True)
    seeds, seed_indices = np.unique(runs["seed"].to_numpy(), return_inverse=True)
    is_recorded = np.zeros((len(seeds), len(epochs)), bool)
    is_recorded[seed_indices, epoch_indices] = True
    if is_recorded.sum() < len(runs):
        raise ValueError(f"{curve_id[0]} has more than one row for a seed and epoch.")
    terminated = [
        (seed_indices[row], epoch_indices[row], str(status))
        for row, status in enumerate(runs["status"].to_numpy())
        if status != "ok"
    ]
    # A long run has rows for only some epochs. One without a row takes the seed's previous row.
    indices = np.arange(len(epochs))
    previous_indices = np.maximum.accumulate(np.where(is_recorded, indices, 0), axis=1)
    source_indices = np.where(indices <= previous_indices[:, -1:], previous_indices, indices)

    def pivot_column(column: str) -> np.ndarray:
        """Return `column` as a matrix of seeds by epochs, with NaN after a seed's last row."""
        values = np.full(is_recorded.shape, np.nan)
        values[seed_indices, epoch_indices] = runs[column].to_numpy(float, na_value=np.nan)
        return np.take_along_axis(values, source_indices, axis=1)

    def pivot_metric(column: str) -> np.ndarray:
        """Pivot `column`. A failed seed is padded with the worst value, a stopped one its last."""
        values = pivot_column(column)
        worst = get_worst_value(column)
        if column == "cost":
            values[is_recorded & ~np.isfinite(values)] = worst
        for seed, end, status in terminated:
            if status in FAILURE_STATUSES:
                values[seed, end:] = worst
            else:
                values[seed, end:] = _get_last_finite(values[seed, : end + 1])
        return values

    is_state = y.startswith(get_state_column(""))  # a state variable has no worst value
    values = pivot_column(y) if is_state else pivot_metric(y)
    median, low, high = _aggregate_seeds(values)
    x_values = epochs.astype(float) if x == "epoch" else compute_median(pivot_column(x))
    x_values = np.fmax.accumulate(np.fmax(x_values, 0))
    terminations = [
        Termination(
            status, int(epochs[end]), x_values[end], _get_last_finite(values[seed, : end + 1])
        )
        for seed, end, status in terminated
    ]
    unfinished = set(np.flatnonzero(~is_recorded[:, -1])) - {seed for seed, _, _ in terminated}
    final_cost = _get_last_finite(compute_median(pivot_metric("cost")))
    failure_count = sum(end.status in FAILURE_STATUSES for end in terminations)
    if 2 * failure_count >= len(seeds) or np.isnan(final_cost):
        final_cost = np.inf
    return Curve(
        *curve_id,
        x=x_values,
        median=median,
        low=low,
        high=high,
        seed_count=len(seeds),
        unfinished_count=len(unfinished),
        terminations=terminations,
        final_cost=final_cost,
        is_solvable="wrong_outputs" in runs and runs["wrong_outputs"].notna().any(),
    )


def _build_step_curve(curve_id: CurveId, runs: pd.DataFrame, y: str) -> Curve:
    """Return a curve against steps, averaged over logarithmically spaced bins."""
    curve = _build_curve(curve_id, runs, y, "epoch")
    step_counts = runs[get_steps_column("cost")].dropna().map(len)
    if step_counts.empty:
        blank = np.full(1, np.nan)
        return replace(curve, x=np.zeros(1), median=blank, low=blank, high=blank, terminations=[])
    steps_per_epoch = step_counts.iloc[0]
    runs = runs[runs[get_steps_column(y)].notna()]
    if runs.empty:  # `y` was recorded only after each epoch
        return replace(curve, x=curve.x * steps_per_epoch - 1)

    seeds, seed_indices = np.unique(runs["seed"].to_numpy(), return_inverse=True)
    recorded = np.stack(runs[get_steps_column(y)].tolist())
    recorded = np.where(np.isfinite(recorded), recorded, np.inf)
    values = np.full((len(seeds), runs["epoch"].max(), steps_per_epoch), np.nan)
    values[seed_indices, runs["epoch"].to_numpy() - 1] = recorded
    values = values.reshape(len(seeds), -1)

    edges = np.geomspace(1, values.shape[1] + 1, _MAX_STEP_POINTS)
    edges = np.unique(edges.round().astype(int)) - 1
    with np.errstate(over="ignore"):
        means = np.add.reduceat(values, edges[:-1], axis=1) / np.diff(edges)
    median, low, high = _aggregate_seeds(means)
    centers = (edges[:-1] + edges[1:] - 1) / 2
    terminations = [end._replace(x=end.epoch * steps_per_epoch - 1) for end in curve.terminations]
    return replace(curve, x=centers, median=median, low=low, high=high, terminations=terminations)


def _aggregate_seeds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the median, the finite minimum and the finite maximum along the first axis."""
    finite = np.where(np.isfinite(values), values, np.nan)
    return compute_median(values), np.fmin.reduce(finite), np.fmax.reduce(finite)


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median along the first axis, ignoring NaN.

    Unlike pandas, this counts infinities. Unlike `np.nanmedian`, it neither overflows nor warns
    about an all-NaN column.
    """
    ordered = np.sort(values, axis=0)
    counts = (~np.isnan(values)).sum(axis=0)
    lower, upper = np.take_along_axis(ordered, np.stack([(counts - 1) // 2, counts // 2]), axis=0)
    return lower / 2 + upper / 2


def _get_last_finite(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(finite[-1]) if finite.size else np.nan
