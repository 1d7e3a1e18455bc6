"""Imports older formats and kinds of directory, and tables that have no histories, as format 5.

The migration modules only read: `ResultStore.flush` writes the result.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from reproductions.common.errors import InputError
from reproductions.storage.cache_key import CacheKey, RunId, compute_name
from reproductions.storage.checkpoint import Checkpoint
from reproductions.storage.exports import EARLIER_DIRECTORY
from reproductions.storage.history import Header
from reproductions.storage.manifest import FORMAT, MANIFEST_NAME, Json, Manifest

# The keys of parity.json that are results. The others are settings.
_CHAIN_RESULTS = {"solved", "epochs", "wrong", "flips", "rises", "cost", "advice"}
# The defaults of the options that such a file records.
_CHAIN_RULE_DEFAULTS = {"gamma": 1 - 1e-5, "tau": 0.1, "lr": 0.001}
_CHAIN_EPSILON = 1e-7
_RENAMED_KEY_PARTS = {"doubt": "nonce"}


@dataclass
class ImportedEntry:
    """An entry read from old files. Its key's name is the stored one, or empty before format 4."""

    header: Header
    records: list[Json] = field(default_factory=list)
    load_checkpoint: Callable[[], Checkpoint] | None = None
    obsolete_paths: list[Path] = field(default_factory=list)  # deleted once the import is complete


type EntryReader = Callable[[Path, Manifest], Iterable[ImportedEntry]]


def import_entries(
    directory: Path, manifest: Manifest, read_entries: EntryReader
) -> list[ImportedEntry]:
    """Return the entries of `directory`, and update its `manifest` in memory to index them."""
    has_valid_names = manifest.format == FORMAT and manifest.settings is not None
    keys: dict[RunId, CacheKey] = {}
    imported: dict[str, ImportedEntry] = {}
    for generation, path, source in _list_sources(directory, manifest):
        for entry in read_entries(path, source):
            run = entry.header.run
            old_name = entry.header.key.name
            listed = get_listed_key(source, run, old_name)
            key = listed if listed.name == old_name and old_name else CacheKey(old_name)
            if not (has_valid_names and _is_indexed(manifest, run, old_name)):
                key = replace(key, name=compute_name("imported", run, old_name, generation))
            entry.header = replace(entry.header, key=key, settings=source.settings)
            imported[key.name] = entry
            is_current = listed.name == old_name or source.settings is None
            if is_current and not generation and run not in keys:
                keys[run] = key
                continue
            names = manifest.superseded.setdefault(run, {})
            names.setdefault(key.name, max(generation, 1 + max(names.values(), default=0)))
            if generation:  # `earlier/N` is left unchanged, as a separate results directory
                entry.obsolete_paths = []
        manifest.versions += [item for item in source.versions if item not in manifest.versions]
    manifest.format = FORMAT
    manifest.keys = keys
    return list(imported.values())


def get_listed_key(manifest: Manifest, run: RunId, name: str = "") -> CacheKey:
    """Return the current key of `run`. Format 4 listed a parity table's keys only by `name`."""
    return manifest.keys.get(run) or manifest.keys.get((name,), CacheKey())


def _is_indexed(manifest: Manifest, run: RunId, name: str) -> bool:
    """Return whether `manifest` lists `name` as a current or superseded key of `run`."""
    names = [get_listed_key(manifest, run).name, *manifest.superseded.get(run, {})]
    return name != "" and name in names


def _list_sources(directory: Path, manifest: Manifest) -> Iterator[tuple[int, Path, Manifest]]:
    """Yield (generation, path, manifest) for each directory to import. The current one is 0."""
    earlier = directory / EARLIER_DIRECTORY
    if manifest.format == FORMAT and manifest.settings is not None:
        yield 1, earlier, replace(manifest, keys={})
    else:
        names = [path.parent.name for path in earlier.glob(f"*/{MANIFEST_NAME}")]
        for name in sorted(filter(str.isdecimal, names), key=int):
            yield int(name), earlier / name, read_manifest(earlier / name)
    yield 0, directory, manifest


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest of a directory. Its `format` is below FORMAT if it needs an import."""
    manifest = read_stored_manifest(directory)
    try:
        return _convert_chain_manifest(manifest) if manifest.kind == "parity" else manifest
    except (TypeError, KeyError) as error:
        raise InputError(f"The settings in {directory} are damaged ({error!r}).") from error


def read_stored_manifest(directory: Path) -> Manifest:
    """Return the manifest of a directory of any format, with its stored `format` and `kind`."""
    path = directory / MANIFEST_NAME
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else _infer_manifest(directory)
        if not (stored or path.exists()):
            return Manifest()
        if (format_version := stored.get("format", 1)) <= FORMAT:
            is_current = format_version == FORMAT
            return Manifest.from_json(stored if is_current else _upgrade_manifest(stored))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        damaged = path if path.exists() else f"The description of the results in {directory}"
        raise InputError(f"{damaged} is damaged ({error!r}).") from error
    raise InputError(f"{directory} is from a later release. Upgrade to open it.")


def _convert_chain_manifest(manifest: Manifest) -> Manifest:
    """Return the manifest of a sweep that has the one run of a directory of the kind "parity"."""
    stored = {name: value for name, value in (manifest.settings or {}).items() if value is not None}
    settings = {"program": "chain", "k": int(stored["k"]), "target": stored["target"]}
    settings |= {name: stored[name] for name in ("epsilon", "alpha", "max_ent") if name in stored}
    if settings.get("epsilon") == _CHAIN_EPSILON:
        del settings["epsilon"]
    hyperparameters = {name: stored[name] for name in _CHAIN_RULE_DEFAULTS if name in stored}
    assignments = ",".join(
        f"{name}={value}"
        for name, value in hyperparameters.items()
        if value != _CHAIN_RULE_DEFAULTS[name]
    )
    label = f"{stored['method']}[{assignments}]" if assignments else stored["method"]
    key = CacheKey(get_listed_key(manifest, ("parity",)).name)
    return Manifest(
        format=min(manifest.format, FORMAT - 1),
        settings=settings,
        versions=manifest.versions,
        keys={(label, "off", stored["seed"]): key},
        methods={label: hyperparameters},
    )


def _infer_manifest(directory: Path) -> Json:
    """Return a manifest for a directory without experiment.json, or `{}` if it is new.

    Before format 3, only a sweep had that file.
    """
    if (path := directory / "measurement.json").exists():
        stored = json.loads(path.read_bytes())
        return stored | {"kind": stored["settings"].pop("experiment")}
    if (path := directory / "parity.json").exists():
        summary = json.loads(path.read_bytes())
        settings = {name: value for name, value in summary.items() if name not in _CHAIN_RESULTS}
        return {"kind": "parity", "settings": settings}
    if (path := directory / "runs.csv").exists() and b"study" in path.read_bytes():
        return {"kind": "parity-table", "settings": {}}
    return {}


def _upgrade_manifest(stored: Json) -> Json:
    """Convert a manifest of formats 1 to 4 to the current layout, keeping its `format`."""
    upgraded: Json = {"format": 1} | stored | {"settings": dict(stored["settings"])}
    settings = upgraded["settings"]
    kind = stored.get("kind", "sweep")
    if kind == "sweep" and upgraded["format"] == 1:
        upgraded |= {"format1": stored, "defaults": {"hidden": [625, 625], "batch_size": 128}}
        if "graph_sha256" in settings:  # a user-defined problem
            del settings["graph_sha256"], settings["data_sha256"]
    if stored.get("methods") and "hidden" in settings and "layout" not in stored:
        # Before format 3, all data was bytes in ten classes.
        upgraded["layout"] = {"dtype": "uint8", "classes": list(range(10))}
    upgraded["runs"] = [
        {"run": run, "key": {_RENAMED_KEY_PARTS.get(part, part): key[part] for part in key}}
        for run, key in _list_old_keys(upgraded, kind)
    ]
    upgraded["methods"] = {
        label: (record if is_built_in_record(record) else {}) | parse_label(label)
        for label, record in stored.get("methods", {}).items()
    }
    return upgraded


def _list_old_keys(stored: Json, kind: str) -> Iterator[tuple[RunId, Json]]:
    """Yield each run's key. One from before format 4 has no name, and is used only in pooling."""
    for label, record in stored.get("format1", {}).get("methods", {}).items():
        graph = stored["format1"]["settings"].get("graph_sha256", "")
        for dropout in "off", "on":
            yield (label, dropout, 0), {"problem": graph, "rule": json.dumps(record)}
    for item in stored.get("fingerprints", []):
        key = {part: item.get(part, "") for part in ("problem", "data", "metrics")}
        yield (item["method"], item["dropout"], item["seed"]), key | {"rule": item["step"]}
    for item in stored.get("runs", []):
        yield (item["method"], item["dropout"], item["seed"]), item["key"]
    for key in stored.get("keys", []):
        yield (key.get("name", "") if kind == "parity-table" else kind,), key


def is_built_in_record(record: Json) -> bool:
    """Return whether an entry of an older manifest's `methods` describes a built-in method."""
    return not ("own" in record or "source_sha256" in record)


def parse_label(label: str) -> Json:
    """Return the hyperparameters in a label, for results that recorded them nowhere else."""
    hyperparameters = {}
    for name, text in re.findall(r"[\[,](\w+)=(.*?)(?=,\w+=|\]$)", label):
        hyperparameters[name] = text
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := ast.literal_eval(text), int | float | None):
                hyperparameters[name] = value
    return hyperparameters
