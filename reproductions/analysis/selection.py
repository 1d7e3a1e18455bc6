"""The selection of each rule's best configuration and of the epoch at which it is reported.

A configuration is a rule with one set of hyperparameters, such as `adam[lr=0.1]`. Every command
ranks them with `rank_configurations`, which never uses test data.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from plots.aggregation import (
    CURVE_COLUMNS,
    FAILURE_STATUSES,
    add_source_column,
    compute_median,
    get_worst_value,
    is_higher_better,
)
from plots.names import get_rule_name
from reproductions.common.errors import InputError
from reproductions.storage.manifest import Json
from reproductions.storage.migration import parse_label
from reproductions.table import WRONG_OUTPUTS_COLUMN, check_column_has_values, select_metric_columns

type Epoch = int | Literal["best"] | None  # None is each run's last

BEST_EPOCH_COLUMN = "best_epoch"
_SELECTION_METRICS = WRONG_OUTPUTS_COLUMN, "validation_accuracy", "validation_cost"
_RUN_COLUMNS = [*CURVE_COLUMNS, "dropout", "seed"]


class _RunEnd(NamedTuple):
    seed: int
    epoch: int
    status: str


class Budget(NamedTuple):
    """The last epoch of a configuration, and the seeds that have a result at that epoch."""

    epoch: int
    seeds: frozenset[int]


def get_numeric_hyperparameters(
    label: str, hyperparameters: Mapping[str, Json]
) -> dict[str, float]:
    """Return the numbers among `hyperparameters[label]` or, by default, those in `label`."""
    values = hyperparameters.get(label) or parse_label(label)
    return {name: value for name, value in values.items() if type(value) in (int, float)}


def get_selection_metric(runs: pd.DataFrame, by: str | None = None) -> str:
    """Return the column by which to rank `runs`: `by`, or else the first that they recorded."""
    if by is None:
        recorded = (name for name in _SELECTION_METRICS if name in runs)
        return next((name for name in recorded if runs[name].notna().any()), "cost")
    if by.startswith("test_"):
        raise InputError(f"Selecting by {by} would bias the test results. Use a validation metric.")
    check_column_has_values(runs, by)
    return by


def select_epoch(runs: pd.DataFrame, epoch: Epoch, metric: str) -> pd.DataFrame:
    """Return `runs` as if they had ended at `epoch`. For "best", that depends on `metric`."""
    if epoch is None:
        return runs
    if epoch == "best":
        return _apply_early_stopping(runs, metric)
    first, last = runs["epoch"].min(), runs["epoch"].max()
    has_ended = (_get_last_rows(runs)["status"] != "ok").all()
    if not isinstance(epoch, int | np.integer) or epoch < first or (epoch > last and not has_ended):
        raise InputError(f'epoch is {epoch!r}; expected "best" or an integer in {first}..{last}.')
    return runs[runs["epoch"] <= epoch]


def _apply_early_stopping(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Give each row the metrics of its run's best epoch so far, and that epoch's number.

    The earliest of equal epochs is the best. A run that diverged or failed later counts as stopped.
    """
    if not metric.startswith("validation_"):
        raise InputError(
            f"The best epoch is selected by a validation metric, but the criterion is {metric}. "
            "Train with validation data, such as --validation 1000."
        )
    rows = add_source_column(runs).reset_index(drop=True).sort_values("epoch", kind="stable")
    run_indices = rows.groupby(_RUN_COLUMNS).ngroup()
    losses = _convert_to_losses(rows[metric], metric)
    lowest_losses = losses.groupby(run_indices).cummin()
    is_improvement = losses < lowest_losses.groupby(run_indices).shift(fill_value=np.inf)
    improvement_indices = rows.index.to_series().where(is_improvement)
    best_indices = improvement_indices.groupby(run_indices).ffill().dropna()
    best_rows = rows.loc[best_indices.astype(int)].set_axis(best_indices.index)
    columns = ["cost", "test_accuracy", *select_metric_columns(rows)]
    rows.loc[best_rows.index, columns] = best_rows[columns]
    rows[BEST_EPOCH_COLUMN] = best_rows["epoch"]
    has_failed_later = rows["status"].isin(FAILURE_STATUSES) & rows[BEST_EPOCH_COLUMN].notna()
    rows.loc[has_failed_later, "status"] = "stopped"
    return rows.sort_index()


def _convert_to_losses(values: pd.Series, metric: str) -> pd.Series:
    """Return `values` with a sign that makes lower better, and with infinity for NaN."""
    return (-values if is_higher_better(metric) else values).fillna(np.inf)


def _get_last_rows(runs: pd.DataFrame) -> pd.DataFrame:
    rows = add_source_column(runs).reset_index(drop=True)
    return rows.loc[rows.groupby(_RUN_COLUMNS, sort=False)["epoch"].idxmax()]


def get_final_rows(runs: pd.DataFrame, epoch: int) -> pd.DataFrame:
    """Return the last row up to `epoch` of each run that reached that epoch or terminated."""
    return _select_rows_at(_add_expiry_column(runs), epoch)


def _add_expiry_column(runs: pd.DataFrame) -> pd.DataFrame:
    """Add `expiry`, the first epoch at which a row no longer holds. Some epochs may have no row."""
    rows = add_source_column(runs).reset_index(drop=True)
    next_epochs = rows.sort_values("epoch").groupby(_RUN_COLUMNS)["epoch"].shift(-1)
    final_expiries = (rows["epoch"] + 1.0).where(rows["status"] == "ok", np.inf)
    return rows.assign(expiry=next_epochs.fillna(final_expiries))


def _select_rows_at(rows: pd.DataFrame, epoch: int) -> pd.DataFrame:
    return rows[(rows["epoch"] <= epoch) & (epoch < rows["expiry"])]


def get_final_values(final_rows: pd.DataFrame, column: str) -> pd.Series:
    """Return `column` by seed, with the worst value for a seed that diverged or failed."""
    values = final_rows[column].astype(float)
    has_failed = final_rows["status"].isin(FAILURE_STATUSES)
    if column == "cost":
        has_failed |= ~np.isfinite(values)
    return values.mask(has_failed, get_worst_value(column)).set_axis(final_rows["seed"])


def rank_configurations(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return a row for each configuration of `runs`, which have one dropout value.

    The rows are in the order of the rules, and then of the ranks. Besides CURVE_COLUMNS, they have:
        rank: 0 for the best of its rule.
        epoch: Its last epoch. If it stopped or was solved, the last epoch of its rule.
        has_ended: Whether all its seeds have terminated, so that its result holds at any epoch.
        is_dropped: Whether another configuration of its rule has more epochs.
        is_leading: Whether it is the best of those that have its epoch and seeds.
    """
    runs = _add_expiry_column(runs)[list({*_RUN_COLUMNS, "epoch", "expiry", "status", metric})]
    runs.attrs = {}  # pandas copies them in every operation
    rule_names = runs["method"].map({name: get_rule_name(name) for name in runs["method"].unique()})
    groups = runs.groupby([rule_names, "source", "data"], sort=False)
    rankings = [
        _rank_rule(rule_runs, metric).assign(source=source, data=data)
        for (_, source, data), rule_runs in groups
    ]
    return pd.concat(rankings, ignore_index=True)


def _rank_rule(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Rank the configurations of one rule. Those with the most epochs come first.

    Each is compared with the others at its own epoch and on its own seeds. So one with few seeds
    is the best only if, on those seeds, it beats every configuration that has more.
    """
    last_rows = _get_last_rows(runs)
    max_epoch = last_rows["epoch"].max()
    ends: dict[str, list[_RunEnd]] = defaultdict(list)
    for label, *end in last_rows[["method", *_RunEnd._fields]].to_numpy():
        ends[label].append(_RunEnd(*end))
    budgets = {label: _get_budget(ends[label], max_epoch) for label in ends}
    # `min` returns the first of equal items, so in this order a tie goes to the larger budget.
    labels = sorted(budgets, key=lambda label: (-budgets[label].epoch, -len(budgets[label].seeds)))
    scores, leaders = {}, {}
    for budget in set(budgets.values()):
        scores[budget] = _score_configurations(runs, metric, budget)
        comparable = [label for label in labels if label in scores[budget]]
        leaders[budget] = min(comparable, key=scores[budget].__getitem__)

    def get_sort_key(label: str) -> tuple[float, ...]:
        budget = budgets[label]
        leading_seed_count = len(budget.seeds) if leaders[budget] == label else np.inf
        return -budget.epoch, leading_seed_count, *scores[budget][label]

    labels.sort(key=get_sort_key)
    ranking = pd.DataFrame({"method": labels, "rank": range(len(labels))})
    ranking["epoch"] = [budgets[label].epoch for label in labels]
    ranking["has_ended"] = [all(end.status != "ok" for end in ends[label]) for label in labels]
    ranking["is_dropped"] = ranking["epoch"] < ranking["epoch"].max()
    ranking["is_leading"] = [leaders[budgets[label]] == label for label in labels]
    return ranking


def _get_budget(ends: Sequence[_RunEnd], max_epoch: int) -> Budget:
    """Return the budget of the configuration whose runs have these `ends`."""
    if active_epochs := [end.epoch for end in ends if end.status == "ok"]:
        epoch = max(active_epochs)
    elif all(end.status in FAILURE_STATUSES for end in ends):
        epoch = max(end.epoch for end in ends)
    else:
        epoch = max_epoch
    seeds = (end.seed for end in ends if end.status != "ok" or end.epoch == epoch)
    return Budget(int(epoch), frozenset(seeds))


def _score_configurations(
    runs: pd.DataFrame, metric: str, budget: Budget
) -> dict[str, tuple[float, ...]]:
    """Return a score, lower being better, for each configuration with results for `budget`.

    A score has the fraction of seeds that are not solved, the median epochs to a solution, the
    median loss, and the fraction of seeds that diverged or failed.
    """
    rows = _select_rows_at(runs[runs["seed"].isin(budget.seeds)], budget.epoch)
    losses = _convert_to_losses(get_final_values(rows, metric), metric).to_numpy()
    solution_epochs = np.where(rows["status"] == "solved", rows["epoch"], np.inf)
    return {
        label: (
            np.isinf(solution_epochs[indices]).mean(),
            float(compute_median(solution_epochs[indices])),
            float(compute_median(losses[indices])),
            np.isinf(losses[indices]).mean(),
        )
        for label, indices in rows.groupby("method").indices.items()
        if len(indices) == len(budget.seeds)
    }


def rank_labels(runs: pd.DataFrame, epoch: int) -> list[str]:
    """Return the labels of one rule's `runs`, the best first, by their rows up to `epoch`."""
    runs = runs[runs["epoch"] <= epoch]
    return rank_configurations(runs, get_selection_metric(runs))["method"].tolist()


def has_finite_result(runs: pd.DataFrame, epoch: int) -> bool:
    """Return whether a configuration of `runs` has a finite median of the criterion at `epoch`."""
    metric = get_selection_metric(runs)
    groups = get_final_rows(runs, epoch).groupby("method")
    medians = [compute_median(get_final_values(rows, metric).to_numpy()) for _, rows in groups]
    return bool(np.isfinite(medians).any())


def get_best_labels(runs: pd.DataFrame, metric: str) -> dict[str, str]:
    """Return the label of each rule's best configuration by `metric`, keyed by the rule's name."""
    labels = rank_configurations(runs, metric).query("rank == 0")["method"]
    return {get_rule_name(label): label for label in labels}
