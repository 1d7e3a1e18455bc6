"""Reading several directories as one table, in which only runs of one experiment share a curve."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from plots.aggregation import (
    add_source_column,
    get_settings,
    get_state_column,
    get_steps_column,
    set_settings,
)
from reproductions.common.errors import InputError, MissingInputError
from reproductions.storage.manifest import Json
from reproductions.storage.runs import Run, build_table, list_current_runs, open_sweep, read_records
from reproductions.storage.state_tables import build_epoch_table, describe_state_columns
from reproductions.storage.store import Entry, ResultStore
from reproductions.table import RESULTS_FILENAME, RUN_COLUMNS, read_table

_ROW_KEY = [*RUN_COLUMNS, "epoch"]
type _StateByRow = dict[tuple[object, ...], dict[str, object]]  # by _ROW_KEY, and then by column


@dataclass
class _Experiment:
    """The pooled runs of one or more directories."""

    paths: list[Path]
    settings: Json | None
    digests: dict[Hashable, object]  # two directories must agree on those that both have
    table: pd.DataFrame

    def can_pool(self, other: _Experiment) -> bool:
        """Return whether the settings, data, digests and the costs of shared runs all agree."""
        if self.settings is None or self.settings != other.settings:
            return False
        if any(other.digests.get(name, digest) != digest for name, digest in self.digests.items()):
            return False
        if set(self.table["data"]) != set(other.table["data"]):
            return False
        shared = self.table.merge(other.table, on=_ROW_KEY)
        return np.allclose(shared["cost_x"], shared["cost_y"], rtol=1e-6, atol=0, equal_nan=True)

    def add_runs(self, other: _Experiment) -> None:
        """Add the runs of `other`. Of a duplicate run, keep the longer copy."""
        runs = pd.concat([self.table.assign(copy=0), other.table.assign(copy=1)], ignore_index=True)
        longest = runs.loc[runs.groupby(RUN_COLUMNS)["epoch"].idxmax(), [*RUN_COLUMNS, "copy"]]
        self.table = runs.merge(longest).drop(columns="copy")
        self.paths += other.paths
        self.digests |= other.digests


def read_directories(
    directories: Sequence[Path], steps: bool = False, watch: Sequence[str] = ()
) -> pd.DataFrame:
    """Return one table. If it has several experiments, a `source` column distinguishes them.

    Each state variable in `watch` gets a column of its value after each epoch. With `steps`, the
    cost and those variables also get a column of arrays, with a value for each step of the epoch.
    """
    experiments: list[_Experiment] = []
    for path in dict.fromkeys(get_results_path(directory).resolve() for directory in directories):
        new_experiment = _read_experiment(path, steps, watch)
        if new_experiment.table.empty:
            raise InputError(f"{path} has no finished epoch.")
        for experiment in experiments:
            if experiment.can_pool(new_experiment):
                experiment.add_runs(new_experiment)
                break
        else:
            experiments.append(new_experiment)
    if len(experiments) == 1:
        return set_settings(experiments[0].table, {"": experiments[0].settings})

    parents = [path.parent for experiment in experiments for path in experiment.paths]
    root = os.path.commonpath(parents)
    tables, settings = [], {}
    for experiment in experiments:
        source = ", ".join(str(path.relative_to(root)) for path in experiment.paths)
        tables.append(experiment.table.assign(source=source))
        settings[source] = experiment.settings
    return set_settings(pd.concat(tables, ignore_index=True), settings)


def append_superseded_runs(
    table: pd.DataFrame, directories: Sequence[Path], steps: bool, watch: Sequence[str]
) -> pd.DataFrame:
    """Return `table` followed by the superseded runs of `directories`, marked by `source`."""
    tables = [add_source_column(table)]
    settings = dict(get_settings(table))
    for directory in dict.fromkeys(get_results_path(path).parent for path in directories):
        store = open_sweep(directory)
        prefix = f"{directory}, " if len(directories) > 1 else ""
        for generation, entries in store.group_superseded_entries().items():
            source = f"{prefix}earlier {generation}"
            rows = _build_table_with_state(store, entries, steps, watch)
            tables.append(rows.assign(source=source))
            settings[source] = entries[0].header.settings
    return set_settings(pd.concat(tables, ignore_index=True), settings)


def read_state_descriptions(
    directories: Sequence[Path], with_superseded: bool
) -> dict[str, dict[str, str]]:
    """Return each recorded state variable's description, by the label of its method."""
    descriptions: dict[str, dict[str, str]] = {}
    for directory in directories:
        store = open_sweep(get_results_path(directory).parent)
        superseded = store.list_superseded_entries() if with_superseded else []
        for entry in store.list_current_entries() + superseded:
            label = Run.from_id(entry.header.run).method
            for name, description in describe_state_columns(entry.header.state_names).items():
                descriptions.setdefault(name, {}).setdefault(label, description)
    return descriptions


def get_results_path(path: Path) -> Path:
    """Return the results.csv in the directory `path`, or `path` itself if it is a file."""
    return path / RESULTS_FILENAME if path.is_dir() else path


def _read_experiment(path: Path, steps: bool, watch: Sequence[str]) -> _Experiment:
    """Read a directory's current runs if `path` is its results.csv, or else the CSV file itself."""
    if path.name != RESULTS_FILENAME:
        table = read_table(path)
        if table.duplicated(_ROW_KEY).any():
            raise InputError(
                f"{path} has several versions of a run. Draw its directory with --earlier."
            )
        return _Experiment([path], None, {}, _add_state_columns(table, {}, steps, watch))
    store = open_sweep(path.parent)
    entries = list_current_runs(store)
    if not entries and not path.exists():
        raise MissingInputError(f"{path} does not exist.")
    table = _build_table_with_state(store, entries, steps, watch)
    return _Experiment([path.parent], store.manifest.settings, _collect_digests(entries), table)


def _collect_digests(entries: Sequence[Entry]) -> dict[Hashable, object]:
    """Return the parts of the entries' cache keys, each indexed by what determines it."""
    digests: dict[Hashable, object] = {}
    for entry in entries:
        run = Run.from_id(entry.header.run)
        for seed, key in (0, entry.header.seed0_key), (run.seed, entry.header.key):
            if key.rule:
                digests[run.method, run.dropout, seed] = key.rule, key.metrics
                digests[run.dropout, seed] = key.problem, key.data
                digests[key.release] = key.code
    return digests


def _build_table_with_state(
    store: ResultStore, entries: Sequence[Entry], steps: bool, watch: Sequence[str]
) -> pd.DataFrame:
    """Return the rows of `entries`, with the columns that `read_directories` describes."""
    state: _StateByRow = {}
    for entry in entries if steps or watch else ():
        records = read_records(store, entry)
        names = entry.header.state_names
        epoch_table = build_epoch_table(records, names).reindex(columns=list(watch))
        values_by_epoch = epoch_table.rename(columns=get_state_column).to_dict("index")
        for record in records:
            epoch = record.row["epoch"]
            row = values_by_epoch.get(epoch, {})
            if steps and len(record.steps):
                columns = ["cost", *map(get_state_column, names.get("scalars", []))]
                row |= dict(zip(map(get_steps_column, columns), record.steps.T, strict=False))
            state[*entry.header.run, epoch] = row
    return _add_state_columns(build_table(entries), state, steps, watch)


def _add_state_columns(
    table: pd.DataFrame, state: _StateByRow, steps: bool, watch: Sequence[str]
) -> pd.DataFrame:
    """Return `table` with the columns for `steps` and `watch`, filled in from `state`."""
    rows = [state.get(key, {}) for key in table[_ROW_KEY].itertuples(index=False, name=None)]
    watched = list(map(get_state_column, watch))
    columns = {column: [row.get(column, np.nan) for row in rows] for column in watched}
    for column in map(get_steps_column, ["cost", *watched] if steps else []):
        columns[column] = pd.Series([row.get(column) for row in rows], table.index, dtype=object)
    return table.assign(**columns)
