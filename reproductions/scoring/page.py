"""The suite's report: its scores as tables in text, Markdown or LaTeX."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from plots.suite import BASELINE, SECOND_BASELINE, get_entry_names
from reproductions.analysis.formats import TABLE_FORMATTERS
from reproductions.analysis.scores import (
    BASELINE_EPOCHS,
    MAX_EPOCHS,
    MISSED_TARGET_EPOCHS,
    compute_geometric_mean,
    compute_mean_epochs,
)
from reproductions.problems.groups import DESIGN_GROUPS, HELD_OUT, NETWORKS_GROUP, USER_DEFINED
from reproductions.scoring.folder import SuiteResults

PAGE_NAME = "scores.md"
# The problem groups that each row of geometric means covers.
_GROUPS_BY_MEAN = {
    "networks": [NETWORKS_GROUP],
    "design problems": DESIGN_GROUPS,
    "held-out problems": [HELD_OUT],
    "your problems": [USER_DEFINED],
}


class ReportTable(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]


def format_page(results: SuiteResults, output_format: str = "markdown") -> str:
    """Return the report on `results`. `output_format` is "text", "markdown" or "latex"."""
    if results.settings["quick"]:
        note = "Quick mode: one seed, on a sample."
    else:
        seed_counts = " or ".join(map(str, sorted(set(results.scores["seeds"]))))
        note = f"Each number for a problem is a median over {seed_counts} seed(s)."

    format_table = TABLE_FORMATTERS[output_format]
    is_markdown = output_format == "markdown"
    sections = []
    if is_markdown:
        sections.append(f"# The suite's scores\n\n{note} `descent suite` writes this page.\n")
    for title, caption, header, rows in _build_tables(results):
        if is_markdown:
            sections.append(f"## {title}\n\n{format_table(header, rows, caption)}")
        else:
            sections.append(format_table(header, rows, f"{title}. {caption} {note}"))
    return "\n".join(sections)


def _build_tables(results: SuiteResults) -> Iterator[ReportTable]:
    """Yield the tables of the report, omitting any that would be empty."""
    scores = results.scores.assign(entry=get_entry_names(results.scores))
    method_scores = scores[scores["role"] != BASELINE]
    yield ReportTable(
        "Epochs to the target",
        f"The target is the training cost of tuned AdamW after its {BASELINE_EPOCHS} epochs. In a "
        f"geometric mean, a miss counts as {MISSED_TARGET_EPOCHS}.",
        *_pivot_scores(method_scores, _format_epochs, _format_mean_epochs),
    )
    yield ReportTable(
        "Seconds to the target, as a ratio to one run of tuned AdamW",
        f"In a geometric mean, a miss counts as the time of {MISSED_TARGET_EPOCHS} epochs of the "
        "rule or of AdamW, whichever is slower. No ratio includes the learning-rate search.",
        *_pivot_scores(method_scores, _format_time_ratio, _format_mean_time_ratio),
    )
    if len(validated := scores[scores["validation_cost"].notna()]):
        yield ReportTable(
            "Validation cost at the target",
            "For tuned AdamW, and for a seed that misses, it is that of the last epoch.",
            *_pivot_scores(validated, lambda row: f"{row['validation_cost']:.4g}"),
        )
    yield _build_baseline_table(scores)
    if len(results.choices):
        yield _build_selection_table(results.choices)


def _pivot_scores(
    scores: pd.DataFrame,
    format_cell: Callable[[pd.Series], str],
    format_mean: Callable[[pd.DataFrame], str] | None = None,
) -> tuple[list[str], list[list[str]]]:
    """Return a header with a column for each entry, and a row for each problem.

    With `format_mean`, a row follows for each group of problems.
    """
    rows = []
    for _, entries in scores.groupby("problem", sort=False):
        cells = [format_cell(row) for _, row in entries.iterrows()]
        rows.append([_format_problem(entries.iloc[0]), *cells])
    for name, groups in _GROUPS_BY_MEAN.items():
        group_scores = scores[scores["group"].isin(groups)]
        if format_mean and (problem_count := group_scores["problem"].nunique()):
            means = [format_mean(entry) for _, entry in group_scores.groupby("entry", sort=False)]
            rows.append([f"Geometric mean, {name} ({problem_count})", *means])
    return ["Problem", *scores["entry"].unique()], rows


def _build_baseline_table(scores: pd.DataFrame) -> ReportTable:
    rows = []
    for _, entries in scores.groupby("problem", sort=False):
        adamw = entries[entries["role"] == BASELINE].iloc[0]
        rmsprop = entries[entries["role"] == SECOND_BASELINE].iloc[0]
        cells = [_format_problem(adamw), f"{adamw['target']:.6g}", f"{adamw['seconds']:.3g}"]
        rows.append([*cells, _format_learning_rate(adamw), _format_learning_rate(rmsprop)])
    header = ["Problem", "Target", "AdamW's seconds", "AdamW's rate", "RMSprop's rate"]
    caption = "Each learning rate was tuned on the first seed."
    return ReportTable("The baselines", caption, header, rows)


def _build_selection_table(choices: pd.DataFrame) -> ReportTable:
    rows = []
    for _, grid in choices.groupby("grid"):
        selected, *others = (f"{row.method}: {row.epochs:.1f}" for row in grid.itertuples())
        rows.append([selected, "; ".join(others)])
    caption = (
        f"Each grid point has its geometric mean of epochs on the {choices['problems'].max()} "
        "problem(s) that aren't held out, with the first seed. Only the best is scored above."
    )
    return ReportTable("Hyperparameter selection", caption, ["Selected", "Others"], rows)


def _format_problem(row: pd.Series) -> str:
    return f"{row['about']} (held out)" if row["group"] == HELD_OUT else row["about"]


def _format_epochs(row: pd.Series) -> str:
    epochs = f"over {MAX_EPOCHS}" if np.isinf(row["epochs"]) else f"{row['epochs']:g}"
    return f"{epochs}, {row['lost']} diverged or failed" if row["lost"] else epochs


def _format_mean_epochs(scores: pd.DataFrame) -> str:
    return f"{compute_mean_epochs(scores['epochs']):.1f}"


def _format_time_ratio(row: pd.Series) -> str:
    return "miss" if np.isinf(row["epochs"]) else f"{row['time_ratio']:.2f}"


def _format_mean_time_ratio(scores: pd.DataFrame) -> str:
    return f"{compute_geometric_mean(scores['time_ratio']):.2f}"


def _format_learning_rate(row: pd.Series) -> str:
    """Format the learning rate in a baseline's label, such as `adamw[lr=0.01]`."""
    rate = float(row["method"].partition("=")[2].removesuffix("]"))
    return f"{rate:g}, the grid's edge" if row["is_at_edge"] else f"{rate:g}"
