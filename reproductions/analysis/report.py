"""The output of a sweep: its figures, summary.csv and the printed summary."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import click
import pandas as pd
lazy from IPython.display import Image, display

from plots.aggregation import BACKGROUND_COLUMN, compute_median, set_settings
from plots.curves import draw_curves
from reproductions.analysis.figure_rows import select_curves
from reproductions.analysis.formats import format_terminal_table
from reproductions.analysis.live_export import LiveExport
from reproductions.analysis.pooling import read_directories
from reproductions.analysis.report_table import format_summary
from reproductions.analysis.summary import summarize_results
from reproductions.common.console import create_console
from reproductions.common.csv_files import escape_text, serialize_csv
from reproductions.storage.exports import export_figures, write_exports
from reproductions.storage.manifest import Manifest
from reproductions.storage.migration import read_manifest
from reproductions.storage.runs import build_table, list_current_runs
from reproductions.storage.store import ResultStore
from reproductions.table import RUN_COLUMNS

SUMMARY_FILENAME = "summary.csv"
_LABEL_COLUMNS = "method", "baseline", "early_leader"
_NUMBER_FORMATS = {"epoch": "g", "cost": ".3g", "test_accuracy": ".2%", "seconds": ".1f"}
_FIGURE_FILENAMES = [
    f"cost-vs-epoch{suffix}.{extension}"
    for suffix in ("", "-dropout")
    for extension in ("png", "svg")
]


def export_report(table: pd.DataFrame, manifest: Manifest, directory: Path) -> None:
    """Write the figures and summary of `table`. In a notebook, also display the figures."""
    paths = _export_curves(table, manifest, directory)
    if create_console().is_jupyter:
        for path in paths:
            if path.suffix == ".png":
                display(Image(path.read_bytes(), width=720))
    export_summary(summarize_results(table, hyperparameters=manifest.methods), directory)


def _export_curves(table: pd.DataFrame, manifest: Manifest, directory: Path) -> list[Path]:
    runs = attach_settings(select_curves(table), manifest)
    return export_figures(directory, partial(draw_curves, runs), optional_names=_FIGURE_FILENAMES)


def create_live_export(store: ResultStore) -> Callable[[], None]:
    """Return a function to call during training, which exports the figures when they are due."""
    live_export = LiveExport(
        lambda: build_table(list_current_runs(store)),
        lambda table: _export_curves(table, store.manifest, store.directory),
    )
    return live_export.export_if_due


def print_report(table: pd.DataFrame, directory: Path) -> None:
    """Print the last epochs of `table`, and the summary of all the runs in `directory`.

    The summary is omitted if it has neither an interval nor a selection to report.
    """
    manifest = read_manifest(directory)
    summary = summarize_results(read_directories([directory]), hyperparameters=manifest.methods)
    rows = select_curves(table)
    # A script's runs are stored with dropout "off" and no accuracy, whatever its model has.
    omitted_columns = ["dropout", "accuracy"] if "script" in (manifest.settings or {}) else []
    _print_last_epochs(rows[~rows[BACKGROUND_COLUMN]], omitted_columns)
    if (summary[["seeds", "settings"]] > 1).any(axis=None) or "validation_cost" in table:
        print_summary(summary)


def _print_last_epochs(table: pd.DataFrame, omitted_columns: list[str]) -> None:
    """Print the medians of each method's last epoch, and how many of its runs ended early."""
    last_epochs = table.groupby(RUN_COLUMNS, sort=False).tail(1)
    rows = []
    for (method, dropout), runs in last_epochs.groupby(["method", "dropout"], sort=False):
        medians = compute_median(runs[list(_NUMBER_FORMATS)].to_numpy(float))
        cells = [
            "" if pd.isna(value) else format(value, number_format)
            for value, number_format in zip(medians, _NUMBER_FORMATS.values(), strict=True)
        ]
        counts = runs["status"][runs["status"] != "ok"].value_counts()
        note = ", ".join(f"{count} of {len(runs)} {status}" for status, count in counts.items())
        rows.append([method, dropout, *cells, note])
    header = ["method", "dropout", "epochs", "cost", "accuracy", "seconds", ""]
    report = pd.DataFrame(rows, columns=header).drop(columns=omitted_columns)
    click.echo(format_terminal_table(list(report.columns), report.to_numpy().tolist()))


def attach_settings(table: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """Attach the experiment's settings to `table`, for its figures' subtitles, and return it."""
    return set_settings(table, {"": manifest.settings})


def export_summary(summary: pd.DataFrame, directory: Path) -> Path:
    """Write summary.csv to `directory`, and return its path."""
    write_exports(directory, {SUMMARY_FILENAME: _serialize_summary(summary)})
    return directory / SUMMARY_FILENAME


def print_summary(
    summary: pd.DataFrame, table_format: str = "text", renames: Mapping[str, str] | None = None
) -> None:
    """Print `summary` as text, markdown, latex or csv. `renames` maps labels to new names."""
    renames = renames or {}
    if table_format == "csv":
        renamed = summary.replace(dict.fromkeys(_LABEL_COLUMNS, renames))
        click.echo(_serialize_summary(renamed), nl=False)
    else:
        click.echo(format_summary(summary, table_format, renames), nl=False)


def _serialize_summary(summary: pd.DataFrame) -> bytes:
    labels = {column: escape_text(summary[column]) for column in _LABEL_COLUMNS}
    labels["early_leader"] = labels["early_leader"].where(summary["early_leader"] != "")
    return serialize_csv(summary.assign(**labels))
