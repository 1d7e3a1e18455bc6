"""The three tables in a suite's directory. The report and the figure need only these, no runs."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from plots.style import save_figure
from plots.suite import suite_figure
from reproductions.analysis.scores import MAX_EPOCHS
from reproductions.common.csv_files import escape_text
from reproductions.common.errors import InputError
from reproductions.storage import measurement
from reproductions.storage.cache_key import CacheKey
from reproductions.storage.manifest import Json
from reproductions.storage.migration import read_manifest
from reproductions.storage.store import ResultStore

KIND = "suite"
COST_COLUMNS = [f"cost_{epoch}" for epoch in range(1, MAX_EPOCHS + 1)]

_ENTRY_DTYPES = {"problem": "str", "role": "str", "method": "str"}
_DTYPES_BY_TABLE = {
    "scores": {
        **_ENTRY_DTYPES,
        "about": "str",
        "group": "str",
        "is_at_edge": "bool",
        "seeds": "int64",
        "lost": "int64",
        **dict.fromkeys(["target", "epochs", "slowest", "seconds", "time_ratio"], "float64"),
    },
    "curves": {**_ENTRY_DTYPES, "seed": "int64"},
    "choices": {"grid": "int64", "method": "str", "epochs": "float64", "problems": "int64"},
}
_NULLABLE_COLUMNS = {"scores": ["validation_cost"], "curves": COST_COLUMNS, "choices": []}


class SuiteResults(NamedTuple):
    """The tables of a suite. docs/formats.md defines their columns."""

    scores: pd.DataFrame  # a row for each problem and method
    curves: pd.DataFrame  # a row for each run
    choices: pd.DataFrame  # a row for each point of each grid, the selected one first
    settings: Json


def save_results(store: ResultStore, results: SuiteResults, key: CacheKey) -> None:
    """Store the tables of `results` under `key`, and export them."""
    tables = {}
    for name, dtypes in _DTYPES_BY_TABLE.items():
        table = getattr(results, name)
        text_columns = [column for column, dtype in dtypes.items() if dtype == "str"]
        tables[name] = table.assign(**{c: escape_text(table[c]) for c in text_columns})
    measurement.save_measurement(store, key, tables, float_format="%.8g")


def read(directory: Path) -> SuiteResults:
    """Return the tables that `descent suite` last wrote to `directory`."""
    manifest = read_manifest(directory)
    if manifest.kind != KIND:
        raise InputError(f"{directory} holds no scores of this release's suite. Run descent suite.")
    tables = {
        name: measurement.read_table(directory, name, dtypes, _NULLABLE_COLUMNS[name])
        for name, dtypes in _DTYPES_BY_TABLE.items()
    }
    return SuiteResults(**tables, settings=manifest.settings or {})


def draw(directory: Path, output_directory: Path) -> list[Path]:
    """Save the figure of the suite in `directory`, and return the paths of its files."""
    results = read(directory)
    save_figure(suite_figure(results.scores, results.curves), output_directory / "suite")
    return [output_directory / "suite.png", output_directory / "suite.svg"]
