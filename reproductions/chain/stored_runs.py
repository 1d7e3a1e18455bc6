"""The store of `descent parity-table`: an entry for each point, with a record for each seed.

docs/formats.md describes the columns of its export, runs.csv.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from reproductions.chain.plan import STUDIES
from reproductions.chain.settings import DEFAULTS, HYPERPARAMETERS, Settings
from reproductions.common.csv_files import ColumnType, CsvTable, escape_text, serialize_csv
from reproductions.common.errors import InputError
from reproductions.storage.cache_key import CacheKey, RunId
from reproductions.storage.exports import export_table
from reproductions.storage.history import Header
from reproductions.storage.manifest import Json, Manifest
from reproductions.storage.migration import ImportedEntry
from reproductions.storage.store import Entry, ResultStore
from reproductions.table import KEY_COLUMN

KIND = "parity-table"
RUNS_FILENAME = "runs.csv"
POINT_COLUMNS = ["study", "quick", *(field.name for field in dataclasses.fields(Settings))]
RECORD_COLUMNS = ["seed", "solved", "epochs", "wrong", "flips", "rises"]
COLUMNS = [*POINT_COLUMNS, *RECORD_COLUMNS]
_COLUMN_TYPES: dict[str, ColumnType] = {
    **dict.fromkeys(COLUMNS, "int64"),
    **dict.fromkeys(HYPERPARAMETERS, "float64"),
    "study": STUDIES,
    "quick": "bool",
    "method": "str",
    "target": "str",
    "solved": "bool",
}


def open_table(directory: Path) -> ResultStore:
    return ResultStore(directory, KIND, _import_entries)


def encode_point(study: str, quick: bool, settings: Settings) -> RunId:
    """Return the values of POINT_COLUMNS, with each hyperparameter as a float."""
    values: Json = {"study": study, "quick": quick} | vars(settings)
    floats = {name: float(values[name]) for name in HYPERPARAMETERS if values[name] is not None}
    return tuple((values | floats).values())


def decode_point(point: RunId) -> tuple[str, bool, Settings]:
    """Return the arguments from which `encode_point` made `point`."""
    values: Json = dict(zip(POINT_COLUMNS, point, strict=True))
    return values.pop("study"), values.pop("quick"), Settings(**values)


def encode_runs(runs: pd.DataFrame) -> list[Json]:
    """Return a history record for each row of `runs`."""
    return [{"row": row} for row in runs[RECORD_COLUMNS].to_dict("records")]


def get_rows_by_seed(entry: Entry) -> dict[int, Json]:
    return {row["seed"]: row for row in entry.rows}


def build_table(entries: Iterable[Entry]) -> pd.DataFrame:
    """Return a row for each seed of each of `entries`, with its cache key."""
    rows = []
    for entry in entries:
        point = dict(zip(POINT_COLUMNS, entry.header.run, strict=True)) | {KEY_COLUMN: entry.name}
        rows += [point | row for row in get_rows_by_seed(entry).values()]
    table = pd.DataFrame(rows, columns=[*COLUMNS, KEY_COLUMN])
    return table.astype(dict.fromkeys(HYPERPARAMETERS, "float64"))


def export_tables(store: ResultStore) -> None:
    """Write runs.csv and, if any runs are superseded, earlier/runs.csv."""
    store.flush()
    current_csv = _serialize_entries(store.list_current_entries())
    superseded = store.list_superseded_entries()
    superseded_csv = _serialize_entries(superseded) if superseded else None
    export_table(store.directory, RUNS_FILENAME, current_csv, superseded_csv)


def _serialize_entries(entries: Iterable[Entry]) -> bytes:
    table = build_table(entries)
    return serialize_csv(table.assign(method=escape_text(table["method"].astype("str"))))


def _import_entries(directory: Path, manifest: Manifest) -> Iterator[ImportedEntry]:
    """Validate and import the runs.csv of a directory that has no histories."""
    if not (path := directory / RUNS_FILENAME).is_file():
        return
    csv_table = CsvTable(path, COLUMNS)
    runs = csv_table.parse_columns(_COLUMN_TYPES)
    runs[KEY_COLUMN] = csv_table.get_text_column(KEY_COLUMN)
    csv_table.reject_rows(runs.select_dtypes("int64").lt(0).any(axis=1), "a count is negative")
    is_inconsistent = runs["solved"] != (runs["wrong"] == 0)
    csv_table.reject_rows(is_inconsistent, "solved must be True if and only if wrong is 0")
    is_duplicate = runs.duplicated([*POINT_COLUMNS, KEY_COLUMN, "seed"])
    csv_table.reject_rows(is_duplicate, "an earlier line has this seed and these settings")
    for _, point_runs in runs.groupby([*POINT_COLUMNS, KEY_COLUMN], dropna=False, sort=False):
        row = point_runs.iloc[0]
        try:
            point = encode_point(row["study"], bool(row["quick"]), _parse_settings(row))
        except InputError as error:
            raise InputError(f"{path}, line {point_runs.index[0]}: {error.message}") from error
        yield ImportedEntry(Header(point, CacheKey(row[KEY_COLUMN])), encode_runs(point_runs))


def _parse_settings(row: pd.Series) -> Settings:
    method = row["method"]
    hyperparameters = row[list(HYPERPARAMETERS)].dropna().to_dict()
    for name in DEFAULTS.get(method, {}):
        if name not in hyperparameters:
            raise InputError(f"A run of {method} has no {name}.")
    max_epochs = int(row["max_epochs"])
    return Settings.of(method, int(row["k"]), row["target"], max_epochs, **hyperparameters)
