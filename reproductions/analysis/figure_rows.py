"""The rows of a results table that a figure draws."""

from collections.abc import Mapping, Sequence

import pandas as pd

from plots.aggregation import (
    BACKGROUND_COLUMN,
    CURVE_COLUMNS,
    SELECTION_NOTES,
    add_source_column,
    get_rules,
)
from plots.caption import describe_criterion
from plots.curves import MAX_UNSPLIT_CURVES, X_AXIS_TITLES
from plots.names import get_rule_name
from reproductions.analysis.selection import (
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
from reproductions.storage.migration import parse_label

MAX_CURVES = 60


def select_curves(
    table: pd.DataFrame, best_only: bool = False, by: str | None = None, epoch: Epoch = None
) -> pd.DataFrame:
    """Return the rows to draw. If it omits any, the result's `attrs` has a sentence that says so.

    With `best_only`, keep one configuration of each rule. Otherwise, if there are too many for one
    panel, mark the dropped ones as background, and keep at most MAX_CURVES of the others.
    """
    selections, notes = [], {}
    for dropout, runs in add_source_column(table).groupby("dropout"):
        metric = get_selection_metric(runs, by)
        ranking = rank_configurations(select_epoch(runs, epoch, metric), metric)
        if isinstance(epoch, int):
            runs = select_epoch(runs, epoch, metric)
        total = len(ranking)
        ranking[BACKGROUND_COLUMN] = ranking["is_dropped"] & (total > MAX_UNSPLIT_CURVES)
        dropped_count = ranking[BACKGROUND_COLUMN].sum()
        if best_only or total - dropped_count > MAX_CURVES:
            candidates = ranking[ranking["rank"] == 0 if best_only else ~ranking["is_dropped"]]
            ranking = candidates.nsmallest(MAX_CURVES, "rank")
        if len(ranking) < total:
            subject = "Each method's best" if best_only else "The best"
            counts = f"{len(ranking)} of {total} configurations"
            notes[dropout] = f"{subject} by {describe_criterion(metric)}: {counts}."
        elif dropped_count:
            notes[dropout] = f"Faint lines: {dropped_count} configurations with fewer epochs."
        selections.append(runs.merge(ranking[[*CURVE_COLUMNS, BACKGROUND_COLUMN]]))
    selection = pd.concat(selections, ignore_index=True)
    selection.attrs = table.attrs | {SELECTION_NOTES: notes, "rules": get_rules(table)}
    return selection


def select_points(
    runs: pd.DataFrame,
    metrics: Sequence[str],
    x: str,
    hyperparameters: Mapping[str, Json],
    by: str | None = None,
    epoch: Epoch = None,
) -> pd.DataFrame:
    """Return the table of plots/hyperparameters.py for those of `runs` that have a value of `x`.

    `runs` have one dropout value. The best configuration of each rule is circled.
    """
    values = {
        label: get_numeric_hyperparameters(label, hyperparameters)
        for label in runs["method"].unique()
    }
    x_values = {label: numbers[x] for label, numbers in values.items() if x in numbers}
    if not x_values:
        names = dict.fromkeys(name for numbers in values.values() for name in numbers)
        available = ", ".join([*X_AXIS_TITLES, *names])
        raise InputError(f"No run has a numeric hyperparameter {x}. --x can be: {available}.")
    metric = get_selection_metric(runs, by)
    rows = select_epoch(add_source_column(runs), epoch, metric)
    ranking = rank_configurations(rows, metric)
    ranking = ranking[ranking["method"].isin(x_values)].assign(is_circled=ranking["rank"] == 0)
    tables = []
    for last_epoch, configurations in ranking.groupby("epoch"):
        final_rows = get_final_rows(rows.merge(configurations[CURVE_COLUMNS]), last_epoch)
        final_values = {name: get_final_values(final_rows, name).to_numpy() for name in metrics}
        tables.append(final_rows[[*CURVE_COLUMNS, "dropout", "seed"]].assign(**final_values))
    points = ranking.merge(pd.concat(tables))
    points[x] = points["method"].map(x_values)
    points = points.merge(_group_into_series(list(x_values), x))
    points.attrs = runs.attrs
    return points


def _group_into_series(labels: Sequence[str], x: str) -> pd.DataFrame:
    """Return the `series` and `has_line` of each `method`.

    A grid has a series for each combination of its other hyperparameters. If a search varies them
    with `x`, its rule is one series with no line.
    """
    rows = []
    for label in labels:
        others = [f"{name}={value}" for name, value in parse_label(label).items() if name != x]
        rule = get_rule_name(label)
        rows.append((label, rule, f"{rule}[{','.join(others)}]" if others else rule))
    table = pd.DataFrame(rows, columns=["method", "rule", "series"])
    series_by_rule = table.groupby("rule")["series"]
    table["has_line"] = series_by_rule.transform("nunique") <= series_by_rule.transform("size") / 2
    table["series"] = table["series"].where(table["has_line"], table["rule"])
    return table.drop(columns="rule")
