"""A measurement: one entry whose records are whole CSV files.

Tables have no empty cells: `inf` denotes a cost that diverged or a target that was never reached.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from reproductions.common.console import log_message
from reproductions.common.csv_files import CsvTable, serialize_csv
from reproductions.common.errors import InputError, MissingInputError
from reproductions.common.files import lock_directory
from reproductions.storage.cache_key import NAME_PATTERN, CacheKey
from reproductions.storage.exports import EARLIER_DIRECTORY, write_exports
from reproductions.storage.history import Header
from reproductions.storage.manifest import MANIFEST_NAME, Json, Manifest, normalize_json
from reproductions.storage.migration import ImportedEntry, get_listed_key, read_manifest
from reproductions.storage.store import Entry, ResultStore
from reproductions.table import KEY_COLUMN

type Tables = Mapping[str, pd.DataFrame]
type Files = Mapping[str, bytes]

_KEY_CELL = re.compile(f",({KEY_COLUMN}|{NAME_PATTERN})$".encode(), re.MULTILINE)
_FILE_ENCODING = "latin-1"  # round-trips any bytes, and leaves ASCII readable


def measure_if_needed(
    directory: Path, kind: str, settings: Json, inputs: object, measure: Callable[[], Tables]
) -> None:
    """Store and export the tables that `measure` returns, unless their key is already stored.

    The key covers the `settings`, the graphs and data in `inputs`, and the code of `measure`
    with all that it uses.
    """
    key = CacheKey.compute((kind,), data=settings, rule=inputs, code=measure)
    with lock_directory(directory):
        store = open_measurement(directory, kind, settings)
        entry = store.get_entry(key.name)
        if entry and _has_all_tables(store, entry):
            _select_and_export(store, entry.header)
            return
        if store.list_current_entries():
            log_message(f"Measuring {directory} again, since its cache key has changed.")
        save_measurement(store, key, measure(), float_format="%.4g")


def open_measurement(directory: Path, kind: str, settings: Json) -> ResultStore:
    """Return the directory's store, or reject it if it holds another experiment."""
    store = ResultStore(directory, kind, _read_entries)
    store.manifest.check_experiment(directory, kind, settings)
    store.manifest.settings = normalize_json(settings)
    return store


def save_measurement(store: ResultStore, key: CacheKey, tables: Tables, float_format: str) -> None:
    """Store `tables` as the current entry, under `key`, and export them.

    The caller holds the directory's lock.
    """
    files = {}
    for name, table in tables.items():
        keyed = table.assign(**{KEY_COLUMN: key.name})
        files[f"{name}.csv"] = serialize_csv(keyed, float_format=float_format)
    row_counts = {f"{name}.csv": len(table) for name, table in tables.items()}
    header = Header((store.manifest.kind,), key, store.manifest.settings)
    records = [_encode_file(name, files[name], row_counts[name]) for name in files]
    store.flush()  # completes any migration
    current = store.get_current_entry(header.run)
    current_files = _read_files(store, current) if current else {}
    is_unchanged = _remove_keys(current_files).items() <= _remove_keys(files).items()
    if current and current.name != key.name and is_unchanged:
        store.replace_entry(current, header, records)
    elif current_files != files:
        store.append_records(store.select_entry(header), records)
    _select_and_export(store, header)


def _select_and_export(store: ResultStore, header: Header) -> None:
    """Make the entry of `header` current, and export its files and all superseded ones."""
    entry = store.select_entry(header)
    store.manifest.rows = {
        row["file"].removesuffix(".csv"): row["row_count"]
        for row in entry.rows
        if row["file"].endswith(".csv")
    }
    store.save_manifest()
    files = dict(_read_files(store, entry))
    for generation, (superseded,) in store.group_superseded_entries().items():
        for name, contents in _read_files(store, superseded).items():
            path = Path(name)
            files[f"{EARLIER_DIRECTORY}/{path.stem}-{generation}{path.suffix}"] = contents
    write_exports(store.directory, files)


def _has_all_tables(store: ResultStore, entry: Entry) -> bool:
    """Return False if the entry was imported with a table missing, or made under another key."""
    files = _read_files(store, entry)
    if entry is not store.get_current_entry(entry.header.run):
        return bool(files)
    return all(entry.name.encode() in files.get(f"{name}.csv", b"") for name in store.manifest.rows)


def _remove_keys(files: Files) -> Files:
    """Return `files` without the cache key column of each table."""
    return {name: _KEY_CELL.sub(b"", contents) for name, contents in files.items()}


def _encode_file(name: str, contents: bytes, row_count: int | None) -> Json:
    row = {"file": name, "row_count": row_count}
    return {"row": row, "contents": contents.decode(_FILE_ENCODING)}


def _read_files(store: ResultStore, entry: Entry) -> Files:
    return {
        Path(record["row"]["file"]).name: record["contents"].encode(_FILE_ENCODING)
        for record in store.read_records(entry)
    }


def _read_entries(directory: Path, manifest: Manifest) -> list[ImportedEntry]:
    """Import the files of a directory that has no history."""
    row_counts = {f"{name}.csv": count for name, count in manifest.rows.items()}
    records = [
        _encode_file(name, (directory / name).read_bytes(), count)
        for name, count in row_counts.items()
        if (directory / name).is_file()
    ]
    run = (manifest.kind,)
    key = get_listed_key(manifest, run)
    return [ImportedEntry(Header(run, CacheKey(key.name)), records)] if records else []


def read_settings(directory: Path) -> Json:
    """Return the settings of the measurement in `directory`."""
    if (settings := read_manifest(directory).settings) is None:
        raise MissingInputError(
            f"{directory} holds no finished measurement: it has no {MANIFEST_NAME}."
        )
    return settings


def read_files(directory: Path) -> Files:
    """Return the contents of the current measurement's files, by name."""
    return _read_files(*_open_current_entry(directory))


def _open_current_entry(directory: Path) -> tuple[ResultStore, Entry]:
    store = ResultStore(directory, read_manifest(directory).kind, _read_entries)
    if (entry := store.get_current_entry((store.manifest.kind,))) is None:
        raise MissingInputError(f"{directory} holds no finished measurement.")
    return store, entry


def read_table(
    directory: Path, name: str, columns: Mapping[str, str], nullable_columns: Sequence[str] = ()
) -> pd.DataFrame:
    """Return the table `name`, with the dtypes in `columns`. `nullable_columns` are floats."""
    store, entry = _open_current_entry(directory)
    path = directory / f"{name}.csv"
    files = _read_files(store, entry)
    if path.name not in files:
        raise MissingInputError(f"{path} does not exist.")
    csv_table = CsvTable(path, [*columns, *nullable_columns], files[path.name])
    table = csv_table.parse_columns(columns)
    advice = "Restore it, or delete it and run the command again"
    csv_table.reject_rows(table.isna().any(axis=1), f"there should be no empty cell. {advice}")
    row_count = {row["file"]: row["row_count"] for row in entry.rows}[path.name]
    if row_count not in (None, len(table)):
        raise InputError(f"{path} should have {row_count} rows, not {len(table)}. {advice}.")
    nullable = csv_table.parse_columns(dict.fromkeys(nullable_columns, "float64"))
    return table.join(nullable).reset_index(drop=True)
