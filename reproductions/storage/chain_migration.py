"""Reads the run in a directory of the kind "parity", which `descent parity` no longer writes."""

import math
from collections.abc import Iterator
from pathlib import Path

from reproductions.common.csv_files import CsvTable
from reproductions.storage.cache_key import CacheKey
from reproductions.storage.checkpoint import Checkpoint
from reproductions.storage.exports import EARLIER_DIRECTORY
from reproductions.storage.history import Header, read_history
from reproductions.storage.manifest import FORMAT, MANIFEST_NAME, Manifest
from reproductions.storage.migration import ImportedEntry, read_stored_manifest
from reproductions.table import WRONG_OUTPUTS_COLUMN

_COST_FILENAME = "parity-cost.csv"
_BITS_FILENAME = "parity-bits.csv"


def read_chain_entries(directory: Path, manifest: Manifest) -> Iterator[ImportedEntry]:
    """Yield each version of the only run that `manifest` lists, the oldest first."""
    ((run, key),) = manifest.keys.items()
    label = str(run[0])
    assert manifest.settings is not None
    data_name = f"chain, k = {manifest.settings['k']:,}"
    if manifest.settings["target"] == "random":
        data_name += ", random targets"

    for key_name in [*_list_superseded_keys(directory), key.name]:
        files = _read_files(directory, key_name, is_current=key_name == key.name)
        if _COST_FILENAME not in files:
            continue
        header = Header(
            run,
            CacheKey(key_name),
            spec=label,
            hyperparameters=manifest.methods[label],
            epochs=(read_stored_manifest(directory).settings or {})["max_epochs"],
        )
        entry = ImportedEntry(header)
        columns = {"epoch": "int64", "cost": "float64", "wrong": "int64"}
        costs = CsvTable(directory / _COST_FILENAME, list(columns), files[_COST_FILENAME])
        for epoch, cost, wrong_count in costs.parse_columns(columns).itertuples(index=False):
            row = {
                "epoch": epoch,
                "cost": cost if wrong_count else max(cost, 0.0),
                WRONG_OUTPUTS_COLUMN: wrong_count,
                "seconds": math.nan,
                "status": "ok" if wrong_count else "solved",
                "data": data_name,
            }
            entry.records.append({"row": row})
        if entry.records and _BITS_FILENAME in files:
            bits = CsvTable(directory / _BITS_FILENAME, ["x"], files[_BITS_FILENAME])
            weights = {"xs": bits.parse_column("x", "int64").to_numpy(bool)}
            checkpoint = Checkpoint(entry.records[-1]["row"]["epoch"], {}, weights)
            entry.load_checkpoint = lambda checkpoint=checkpoint: checkpoint  # type: ignore[misc]
        yield entry


def _list_superseded_keys(directory: Path) -> list[str]:
    """Return the names of the superseded keys, except those imported from `earlier/N`."""
    generations = read_stored_manifest(directory).superseded.get(("parity",), {})
    return [
        name
        for name, generation in generations.items()
        if not (directory / EARLIER_DIRECTORY / str(generation) / MANIFEST_NAME).exists()
    ]


def _read_files(directory: Path, key_name: str, is_current: bool) -> dict[str, bytes]:
    """Return the tables of one key, from its history or, if it is current, from the exports."""
    history_path = directory / "history" / f"{key_name}.jsonl"
    if read_stored_manifest(directory).format == FORMAT and history_path.exists():
        _, records = read_history(history_path)
        return {record["row"]["file"]: record["contents"].encode("latin-1") for record in records}
    paths = [directory / _COST_FILENAME, directory / _BITS_FILENAME] if is_current else []
    return {path.name: path.read_bytes() for path in paths if path.is_file()}
