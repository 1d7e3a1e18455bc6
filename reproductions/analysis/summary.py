"""Statistics over seeds for each rule's best configuration, compared with a baseline."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from plots.aggregation import is_higher_better
from plots.names import get_rule_name
from reproductions.analysis.selection import (
    BEST_EPOCH_COLUMN,
    Epoch,
    get_final_rows,
    get_final_values,
    get_numeric_hyperparameters,
    get_selection_metric,
    rank_configurations,
    select_epoch,
)
from reproductions.common.errors import InputError
from reproductions.storage.manifest import Json
from reproductions.table import WRONG_OUTPUTS_COLUMN, check_column_has_values

_DEFAULT_METRICS = [
    WRONG_OUTPUTS_COLUMN,
    *("test_accuracy", "test_cost", "validation_accuracy", "validation_cost"),
]
_COLUMNS = [
    *("method", "dropout", "settings", "chosen_by", "edge", "measure", "epoch", "seeds", "lost"),
    *("mean", "low", "high", "baseline", "difference", "difference_low", "difference_high"),
    *("target", "reached", "epochs_to_target", "seconds_to_target", "best_epoch", "early_leader"),
]


def summarize_results(
    results: pd.DataFrame,
    y: str | Sequence[str] | None = None,
    baseline: str | None = None,
    target: float | None = None,
    hyperparameters: Mapping[str, Json] | None = None,
    epoch: Epoch = None,
    by: str | None = None,
) -> pd.DataFrame:
    """Return a row for each rule, dropout value and metric. docs/formats.md has the columns.

    Args:
        results: The runs of one experiment.
        y: The metrics to report.
        baseline: The rule or configuration from which differences are computed.
        target: The value of the first metric for which to report the time to target.
        hyperparameters: Each label's hyperparameters. By default they are parsed from the label.
        epoch: The epoch to report, or "best" for each seed's best. By default, each rule's last.
        by: The metric that selects the best configuration and epoch.
    """
    if results.get("source", results["data"]).nunique() > 1:
        raise InputError("These results contain several experiments. Summarize each separately.")
    metrics = list(
        dict.fromkeys([y] if isinstance(y, str) else y or [_get_default_metric(results)])
    )
    for metric in metrics:
        check_column_has_values(results, metric)
    rules = dict.fromkeys(map(get_rule_name, results["method"]))
    if baseline and baseline not in {*rules, *results["method"]}:
        raise InputError(f"The baseline {baseline} has no runs. Available: {', '.join(rules)}.")
    if target is None and metrics[0] == WRONG_OUTPUTS_COLUMN:
        target = 0
    tables = []
    for _, runs in results.groupby("dropout"):
        selection_metric = get_selection_metric(runs, by)
        reported_runs = select_epoch(runs, epoch, selection_metric)
        choices = _list_choices(reported_runs, selection_metric, hyperparameters or {})
        for metric in metrics:
            metric_target = target if metric == metrics[0] else None
            statistics = _summarize_metric(reported_runs, choices, metric, baseline, metric_target)
            tables.append(choices.join(statistics))
    return pd.concat(tables, ignore_index=True)[_COLUMNS]


def _get_default_metric(results: pd.DataFrame) -> str:
    for metric in _DEFAULT_METRICS:
        if metric in results and results[metric].notna().any():
            return metric
    return "cost"


def _list_choices(
    runs: pd.DataFrame, metric: str, hyperparameters: Mapping[str, Json]
) -> pd.DataFrame:
    """Return a row for each rule, with its best configuration by `metric` and its epoch."""
    ranking = rank_configurations(runs, metric)
    last_epoch = ranking.query("rank == 0")["epoch"].max()
    choices = []
    for _, rows in ranking.groupby(ranking["method"].map(get_rule_name), sort=False):
        best = rows.iloc[0]
        early_leaders = rows.query("is_dropped and is_leading and not has_ended")["method"]
        choices.append(
            {
                "method": best["method"],
                "dropout": runs["dropout"].iloc[0],
                "settings": len(rows),
                "chosen_by": metric,
                "edge": _describe_grid_edges(best["method"], list(rows["method"]), hyperparameters),
                "epoch": last_epoch if best["has_ended"] else best["epoch"],
                "early_leader": next(iter(early_leaders), ""),
            }
        )
    return pd.DataFrame(choices)


def _summarize_metric(
    runs: pd.DataFrame,
    choices: pd.DataFrame,
    metric: str,
    baseline: str | None,
    target: float | None,
) -> pd.DataFrame:
    """Return the statistics of `metric` for each of `choices`.

    A difference compares two runs at the same epoch, and is NaN if the baseline has fewer epochs.
    """
    runs_by_label = dict(list(runs.groupby("method")))
    epochs = dict(zip(choices["method"], choices["epoch"], strict=True))

    def get_values(label: str, epoch: int, column: str = metric) -> pd.Series:
        label_runs = runs_by_label.get(label, runs[:0])  # another dropout value may have `label`
        return get_final_values(get_final_rows(label_runs, epoch), column)

    values_by_label = {label: get_values(label, epoch) for label, epoch in epochs.items()}
    best_labels = {get_rule_name(label): label for label in epochs}
    if not baseline:
        baseline = max(
            best_labels,
            key=lambda rule: (
                np.isfinite(values_by_label[best_labels[rule]]).any(),
                epochs[best_labels[rule]],
                rule == "rmsprop",
            ),
        )
    baseline = best_labels.get(baseline, baseline)
    if target is None:
        baseline_epoch = epochs.get(baseline, runs["epoch"][runs["method"] == baseline].max())
        baseline_values = get_values(baseline, baseline_epoch)
        finite = baseline_values[np.isfinite(baseline_values)]
        target = finite.min() if is_higher_better(metric) else finite.max()

    rows = []
    for label, values in values_by_label.items():
        paired_values, paired_baseline = values.align(get_values(baseline, epochs[label]), "inner")
        interval = _compute_confidence_interval(values)
        difference = _compute_confidence_interval(paired_values - paired_baseline)
        if is_higher_better(metric):
            interval, difference = np.clip(interval, 0, 1), np.clip(difference, -1, 1)
        times = _compute_times_to_target(runs_by_label[label], values.index, metric, target)
        best_epoch = np.nan
        if BEST_EPOCH_COLUMN in runs:
            best_epoch = _compute_median(get_values(label, epochs[label], BEST_EPOCH_COLUMN))
        rows.append(
            {
                "measure": metric,
                "seeds": len(values),
                "lost": int(np.isinf(values).sum()),
                "mean": interval[0],
                "low": interval[1],
                "high": interval[2],
                "baseline": baseline,
                "difference": difference[0],
                "difference_low": difference[1],
                "difference_high": difference[2],
                "target": target,
                "reached": int(np.isfinite(times["epoch"]).sum()),
                "epochs_to_target": _compute_median(times["epoch"]),
                "seconds_to_target": _compute_median(times["seconds"]),
                "best_epoch": best_epoch,
            }
        )
    return pd.DataFrame(rows)


def _compute_times_to_target(
    runs: pd.DataFrame, seeds: pd.Index, metric: str, target: float
) -> pd.DataFrame:
    """Return the `epoch` and `seconds` at which each seed first reaches `target`, or infinity."""
    has_reached = runs[metric] >= target if is_higher_better(metric) else runs[metric] <= target
    times = runs[has_reached].groupby("seed")[["epoch", "seconds"]].min().astype(float)
    # `target` is NaN if the baseline has no finite value.
    return times.reindex(seeds, fill_value=np.nan if np.isnan(target) else np.inf)


def _compute_median(values: pd.Series) -> float:
    """Return the median. Unlike `Series.median`, it is NaN if any value is."""
    return float(np.median(values)) if len(values) else np.nan


def _compute_confidence_interval(values: pd.Series) -> np.ndarray:
    """Return the mean and the bounds of its 95% t-interval, or NaNs if a value is not finite."""
    if not len(values) or not np.isfinite(values).all():
        return np.full(3, np.nan)
    mean = values.mean()
    margin = stdtrit(len(values) - 1, 0.975) * values.sem()
    return np.array([mean, mean - margin, mean + margin])


def _describe_grid_edges(label: str, grid: list[str], hyperparameters: Mapping[str, Json]) -> str:
    """Describe each hyperparameter of `label` that is the lowest or highest among `grid`."""
    grid_values = [get_numeric_hyperparameters(other, hyperparameters) for other in grid]
    notes = []
    for name, value in get_numeric_hyperparameters(label, hyperparameters).items():
        tried = {values.get(name, value) for values in grid_values}
        if len(tried) > 1 and value in (min(tried), max(tried)):
            notes.append(f"{name} is the {'lowest' if value == min(tried) else 'highest'} tried")
    return ", ".join(notes)
