"""Reads a sweep's runs from its table, and from the histories and checkpoints of formats 1 to 4."""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from reproductions.storage.cache_key import CacheKey
from reproductions.storage.chain_migration import read_chain_entries
from reproductions.storage.checkpoint import Checkpoint, decode_checkpoint, open_checkpoint
from reproductions.storage.history import Header, read_json_lines
from reproductions.storage.manifest import FORMAT, MANIFEST_NAME, Json, Manifest
from reproductions.storage.migration import (
    ImportedEntry,
    get_listed_key,
    is_built_in_record,
    parse_label,
)
from reproductions.table import KEY_COLUMN, RESULTS_FILENAME, RUN_COLUMNS, read_table

_RUN_FILE = re.compile(r"(.*)-dropout_(on|off)-seed(0|[1-9][0-9]*)\.(npz|jsonl)")
type _Run = tuple[str, str, int]


def read_sweep_entries(directory: Path, manifest: Manifest) -> list[ImportedEntry]:
    """Return an entry for each run and key name. A history's row replaces the table's."""
    is_old_format = manifest.format < FORMAT
    if is_old_format and "program" in (manifest.settings or {}):
        return list(read_chain_entries(directory, manifest))
    stored = json.loads((directory / MANIFEST_NAME).read_bytes()) if is_old_format else {}
    entries: dict[tuple[_Run, str], ImportedEntry] = {}

    def get_entry(run: _Run, key_name: str) -> ImportedEntry:
        key_name = key_name or get_listed_key(manifest, run).name
        if (run, key_name) not in entries:
            entries[run, key_name] = ImportedEntry(_build_header(run, key_name, manifest, stored))
        return entries[run, key_name]

    if (directory / RESULTS_FILENAME).exists():
        for row in read_table(directory / RESULTS_FILENAME).to_dict("records"):
            run = row["method"], row["dropout"], row["seed"]
            get_entry(run, row.get(KEY_COLUMN, "")).records.append({"row": row})
    for run, path in _list_run_files(directory, stored):
        if path.suffix == ".jsonl":
            for record in read_json_lines(path):
                entry = get_entry(run, record["row"].get(KEY_COLUMN, ""))
                entry.records.append(record)
                entry.obsolete_paths.append(path)
            continue
        with open_checkpoint(path) as (record, arrays):
            entry = get_entry(run, record.get("key", {}).get("name", ""))
            entry.records += _extract_records(record.get("rows", []), arrays.get("step_costs"))
        entry.load_checkpoint = functools.partial(_read_old_checkpoint, path)
        entry.obsolete_paths.append(path)

    for entry in entries.values():
        by_epoch = {record["row"]["epoch"]: record for record in entry.records}
        entry.records = [_remove_identifiers(by_epoch[epoch]) for epoch in sorted(by_epoch)]
        entry.obsolete_paths = list(set(entry.obsolete_paths))
        # A run's length was not recorded. That of a finished run is its row count.
        entry.header = replace(entry.header, epochs=len(by_epoch))
        manifest.methods.setdefault(str(entry.header.run[0]), entry.header.hyperparameters)
    return list(entries.values())


def _build_header(run: _Run, key_name: str, manifest: Manifest, stored: Json) -> Header:
    """Return the header of an imported run. `stored` is the JSON of an older manifest, or `{}`."""
    label, dropout, _ = run
    is_built_in = is_built_in_record(stored.get("methods", {}).get(label, {}))
    is_function = not is_built_in and ":" not in label.partition("[")[0]
    return Header(
        run,
        CacheKey(key_name),
        spec=f":{label}" if is_function else label,
        hyperparameters=manifest.methods.get(label) or parse_label(label),
        state_names=stored.get("state", {}).get(label, {}).get(dropout, {}),
        seed0_key=get_listed_key(manifest, (label, dropout, 0)),
    )


def _remove_identifiers(record: Json) -> Json:
    """Return `record` without the columns that a header stores."""
    identifiers = *RUN_COLUMNS, KEY_COLUMN
    row = {name: cell for name, cell in record["row"].items() if name not in identifiers}
    return record | {"row": row}


def _list_run_files(directory: Path, stored: Json) -> Iterator[tuple[_Run, Path]]:
    """Yield each checkpoint and then each history, which older formats named by the run."""
    labels = {}
    for label in stored.get("methods", {}):
        readable = re.sub(r"[^A-Za-z0-9.]+", "_", label)[:60].strip("_.")
        checksum = hashlib.sha256(label.encode(errors="replace")).hexdigest()[:10]
        labels[f"{readable}-{checksum}"] = label
    for path in sorted(directory.glob("runs/*.npz")) + sorted(directory.glob("runs/*.jsonl")):
        if (match := _RUN_FILE.fullmatch(path.name)) and match[1] in labels:
            yield (labels[match[1]], match[2], int(match[3])), path


def _extract_records(rows: list[Json], step_costs: np.ndarray | None) -> list[Json]:
    """Return the records in a checkpoint of formats 1 to 3. `step_costs` covers its last epochs."""
    records: list[Json] = [{"row": row} for row in rows]
    all_costs = () if step_costs is None else step_costs
    for record, costs in zip(reversed(records), reversed(all_costs), strict=False):
        record["steps"] = base64.b64encode(costs.astype("<f8").tobytes()).decode()
    return records


def _read_old_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint of formats 1 to 4, inferring any fields that its record lacks."""
    with open_checkpoint(path) as (record, arrays):
        if "epoch" not in record:
            names = [name.removeprefix("state/") for name in arrays if name.startswith("state/")]
            layers = [name for name in names if re.fullmatch(r"w\d+", name)]
            layers.sort(key=lambda name: int(name[1:]))
            inferred = {
                "epoch": len(record["rows"]),
                "order": [*names, *record["generators"]],
                "weights": {name: f"state/{name}" for name in layers},
            }
            record = inferred | record
        return decode_checkpoint(record, arrays)
