"""A summary formatted for a report, with each mean rounded to match its confidence interval."""

import math
from collections.abc import Mapping

import pandas as pd

from plots.aggregation import is_higher_better
from plots.caption import describe_criterion, get_axis_title
from plots.names import get_display_names
from reproductions.analysis.formats import TABLE_FORMATTERS, Cell, Number
from reproductions.table import WRONG_OUTPUTS_COLUMN


def format_summary(summary: pd.DataFrame, table_format: str, renames: Mapping[str, str]) -> str:
    """Return a table for each dropout value. `table_format` is a key of TABLE_FORMATTERS."""
    labels = [*summary["method"], *summary["baseline"], *summary["early_leader"]]
    names = {**get_display_names(filter(None, labels)), **renames}
    tables = []
    for _, rows in summary.groupby("dropout"):
        columns = _format_columns(rows, names)
        header = [title for title, _ in columns]
        body = zip(*(cells for _, cells in columns), strict=True)
        tables.append(TABLE_FORMATTERS[table_format](header, body, _format_caption(rows, names)))
    return "\n".join(tables)


def _format_columns(rows: pd.DataFrame, names: Mapping[str, str]) -> list[tuple[str, list[Cell]]]:
    """Return each column's title and cells. The difference and target are the first metric's."""
    (metric, first), *others = rows.groupby("measure", sort=False)
    seeds: list[Cell] = [
        f"{row.seeds}, {row.lost} diverged or failed" if row.lost else f"{row.seeds}"
        for row in first.itertuples()
    ]
    differences = [
        "baseline"
        if row.method == row.baseline
        else format_interval(metric, row.difference, row.difference_low, row.difference_high, "+")
        for row in first.itertuples()
    ]
    columns = [("Method", [*first["method"].map(names)]), ("Seeds", seeds)]
    if metric == WRONG_OUTPUTS_COLUMN and (first["target"] == 0).all():
        columns.append(("Solved", [*map(str, first["reached"])]))
    if first["epoch"].nunique() > 1:
        columns.append(("Epochs", [*map(str, first["epoch"])]))
    if first["best_epoch"].notna().any():
        columns.append(("Best epoch", [*map(_format_median_time, first["best_epoch"])]))
    return [
        *columns,
        _format_metric_column(metric, first),
        ("Difference", differences),
        *(_format_metric_column(*other) for other in others),
        ("Epochs to target", [*map(_format_median_time, first["epochs_to_target"])]),
        ("Seconds to target", [*map(_format_median_time, first["seconds_to_target"])]),
    ]


def _format_metric_column(metric: str, rows: pd.DataFrame) -> tuple[str, list[Cell]]:
    cells = [format_interval(metric, row.mean, row.low, row.high) for row in rows.itertuples()]
    return get_axis_title(metric), cells


def _format_caption(rows: pd.DataFrame, names: Mapping[str, str]) -> str:
    first = rows.iloc[0]
    metric = get_axis_title(first.measure).lower()
    criterion = describe_criterion(first.chosen_by)
    has_equal_epochs = rows["epoch"].nunique() == 1
    epoch = f"epoch {first.epoch}" if has_equal_epochs else "each method's last epoch"
    if rows["best_epoch"].notna().any():
        epoch = f"each run's best epoch by {criterion}, up to {epoch}"
    if first.dropout == "on":
        epoch += ", with dropout"
    baseline = names[first.baseline]
    if (rows["seeds"] > 1).any():
        sentences = [f"Means over seeds at {epoch}, with their 95% intervals."]
    else:
        sentences = [f"One seed at {epoch}."]
    if (rows["settings"] > 1).any():
        sentences.append(f"Each method has its best hyperparameters by {criterion}.")
    same_epoch = "" if has_equal_epochs else " at each row's epoch"
    sentences.append(f"The difference is in {metric}, from {baseline}{same_epoch}.")
    if isinstance(target := format_interval(first.measure, first.target), Number):
        sentences.append(f"The target for {metric} is {target.text}.")
    else:
        sentences.append(f"There is no target, since {baseline} has no result.")
    for row in rows.drop_duplicates("method").itertuples():
        if row.edge:
            sentences.append(f"{names[row.method]} is at the edge of its grid: {row.edge}.")
        if row.early_leader:
            leader = names[row.early_leader]
            sentences.append(f"{leader} led at its last epoch, but has too few epochs to compete.")
    return " ".join(sentences)


def format_interval(
    metric: str, mean: float, low: float = math.nan, high: float = math.nan, sign: str = ""
) -> Cell:
    """Return `mean` ± the margin, both rounded to the margin's second significant digit.

    An accuracy's interval that was clipped is written with its bounds. Without bounds, the margin
    is omitted. `sign` is the sign option of a format specification.
    """
    if not math.isfinite(mean):
        return ""
    is_percent = is_higher_better(metric)
    margin = max(high - mean, mean - low)
    is_clipped = is_percent and abs((high - mean) - (mean - low)) > 1e-9
    if is_percent:
        mean, margin = 100 * mean, 100 * margin
    has_margin = math.isfinite(margin)
    magnitude = _get_exponent(max(abs(mean), margin if has_margin else 0))
    last_digit_exponent = -2 if is_percent else magnitude - 2
    if has_margin and margin > 0:
        last_digit_exponent = max(_get_exponent(margin) - 1, magnitude - 5)
    elif not mean and not is_percent:
        last_digit_exponent = 0
    exponent = 0 if is_percent or -4 <= magnitude <= 5 else magnitude
    decimals = max(0, exponent - last_digit_exponent)
    text = f"{mean / 10.0**exponent:{sign}.{decimals}f}"
    if is_clipped:
        text = f"{text}% [{100 * low:.{decimals}f}%, {100 * high:.{decimals}f}%]"
        return Number(text, text.replace("%", r"\%").replace(" ", r"\ "))
    if has_margin:
        text = f"{text} ± {margin / 10.0**exponent:.{decimals}f}"
        text = f"({text})" if exponent or is_percent else text
    latex = text.replace("±", r"\pm")
    if exponent:
        return Number(f"{text}e{exponent}", rf"{latex} \times 10^{{{exponent}}}")
    return Number(f"{text}%", rf"{latex}\%") if is_percent else Number(text, latex)


def _get_exponent(value: float) -> int:
    """Return the exponent of `value` in scientific notation."""
    return max(-300, math.floor(math.log10(value))) if value else 0


def _format_median_time(value: float) -> Cell:
    if math.isnan(value):
        return ""
    rounded = round(value) if 1000 <= value < math.inf else float(f"{value:.3g}")
    return f"{rounded:,.10g}" if value < math.inf else "never"
