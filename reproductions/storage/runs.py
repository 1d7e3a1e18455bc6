"""A sweep's entries: one for each run, with a record for each epoch."""

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from reproductions.storage.cache_key import RunId
from reproductions.storage.exports import export_table
from reproductions.storage.manifest import Json
from reproductions.storage.store import Entry, ResultStore
from reproductions.storage.sweep_migration import read_sweep_entries
from reproductions.table import KEY_COLUMN, RESULTS_FILENAME, get_column_types, serialize_table

type Row = dict[str, Any]


class Run(NamedTuple):
    """The `RunId` of a sweep's run. `method` is a label, and `dropout` is "on" or "off"."""

    method: str
    dropout: str
    seed: int

    def __str__(self) -> str:
        dropout = ", dropout" if self.dropout == "on" else ""
        return f"{self.method}{dropout}, seed {self.seed}"

    @classmethod
    def from_id(cls, run: RunId) -> Run:
        return cls._make(run)


class Record(NamedTuple):
    """The results of one epoch. `Header.state_names` has the names of `scalars` and `arrays`."""

    row: Row
    steps: np.ndarray = np.empty((0, 1))  # for each step, its cost and then each scalar after it
    move: float | None = None  # the Euclidean distance between the initial and the final weights
    scalars: Sequence[float] = ()
    arrays: Sequence[float] = ()  # the RMS of each

    def to_json(self) -> Json:
        steps = base64.b64encode(self.steps.astype("<f8").tobytes()).decode()
        return self._asdict() | {"steps": steps}

    @classmethod
    def from_json(cls, line: Json) -> Record:
        values = np.frombuffer(base64.b64decode(line.get("steps", "")), "<f8")
        steps = values.reshape(-1, 1 + len(line.get("scalars", ())))
        return cls(**line)._replace(steps=steps)


def open_sweep(directory: Path) -> ResultStore:
    """Return the store of the sweep in `directory`, which may have any format."""
    return ResultStore(directory, "sweep", read_sweep_entries)


def get_rows(entry: Entry) -> list[Row]:
    """Return the last row written for each epoch, up to the one at which the run ended."""
    by_epoch = {row["epoch"]: row for row in entry.rows}
    rows = []
    for epoch in sorted(by_epoch):
        rows.append(by_epoch[epoch])
        if by_epoch[epoch]["status"] != "ok":
            break
    return rows


def get_finished_rows(entry: Entry) -> list[Row]:
    """Return the rows of epochs 1, 2, ..., up to the first that is missing or failed."""
    return [
        row
        for epoch, row in enumerate(get_rows(entry), 1)
        if row["epoch"] == epoch and row["status"] != "failed"
    ]


def read_records(store: ResultStore, entry: Entry) -> list[Record]:
    """Return the record of each of `get_rows(entry)`."""
    by_epoch = {line["row"]["epoch"]: line for line in store.read_records(entry)}
    return [Record.from_json(by_epoch[row["epoch"]]) for row in get_rows(entry)]


def list_current_runs(store: ResultStore) -> list[Entry]:
    """Return the current entries, with the methods in the order in which they were requested."""
    order = {label: index for index, label in enumerate(store.manifest.methods)}
    entries = store.list_current_entries()
    return sorted(
        entries, key=lambda entry: (order.get(str(entry.header.run[0]), 0), entry.header.run)
    )


def build_table(entries: Iterable[Entry]) -> pd.DataFrame:
    """Return the rows of `entries`, with the columns of results.csv."""
    rows = []
    for entry in entries:
        identifiers = dict(zip(Run._fields, entry.header.run, strict=True))
        identifiers[KEY_COLUMN] = entry.name
        rows += [row | identifiers for row in get_rows(entry)]
    columns = get_column_types({KEY_COLUMN: None} | {name: None for row in rows for name in row})
    return pd.DataFrame(rows, columns=list(columns)).astype(columns)


def export_tables(store: ResultStore) -> pd.DataFrame:
    """Flush, write results.csv and earlier/results.csv, and return the table of the former."""
    store.flush()
    table = build_table(list_current_runs(store))
    superseded = store.list_superseded_entries()
    superseded_csv = serialize_table(build_table(superseded)) if superseded else None
    export_table(store.directory, RESULTS_FILENAME, serialize_table(table), superseded_csv)
    return table
