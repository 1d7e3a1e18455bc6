"""experiment.json: a directory's options, and the index of its current and superseded runs."""

import json
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from reproductions.common.errors import InputError
from reproductions.storage.cache_key import NAME_PATTERN, CacheKey, RunId

FORMAT = 5
MANIFEST_NAME = "experiment.json"
OTHER_DIRECTORY_ADVICE = "Nothing was changed. Give another directory with --out."
type Json = dict[str, Any]


@dataclass
class Manifest:
    """The contents of experiment.json."""

    format: int = FORMAT
    kind: str = "sweep"
    settings: Json | None = None  # None if the directory has no manifest
    versions: list[dict[str, str]] = field(default_factory=list)
    keys: dict[RunId, CacheKey] = field(default_factory=dict)  # of the current runs
    # For each run, the generation of each superseded key's name. A command starts one generation.
    superseded: dict[RunId, dict[str, int]] = field(default_factory=dict)
    # By the name of an entry of another release, the key with which it was last compared.
    checked: dict[str, CacheKey] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)  # the row count of a measurement's tables
    # Only a sweep uses the remaining fields.
    defaults: Json = field(default_factory=dict)
    layout: Json = field(default_factory=dict)
    methods: dict[str, Json] = field(default_factory=dict)  # hyperparameters, by label
    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # see sweep/sources.py

    @classmethod
    def from_json(cls, stored: Json) -> Manifest:
        """Parse a manifest of the current format."""
        names = {attribute.name for attribute in fields(cls)} - {"keys", "superseded"}
        manifest = cls(**{name: stored[name] for name in names & stored.keys()})
        manifest.settings = dict(stored["settings"])
        manifest.checked = {
            name: CacheKey(**key) for name, key in stored.get("checked", {}).items()
        }
        for item in stored.get("runs", []):
            run = tuple(item["run"])
            if "key" in item:
                manifest.keys[run] = CacheKey(**item["key"])
            if "superseded" in item:
                manifest.superseded[run] = dict(item["superseded"])
            # Validate the names, since each becomes part of a path.
            for name in [item.get("key", {}).get("name", ""), *item.get("superseded", ())]:
                if name and not re.fullmatch(NAME_PATTERN, name):
                    raise ValueError(f"{name!r} is not the name of a cache key")
        return manifest

    def serialize(self) -> bytes:
        """Return the bytes of experiment.json, with `keys` and `superseded` merged as `runs`."""
        runs = []
        for run in self.list_runs():
            item: Json = {"run": run}
            if run in self.keys:
                item["key"] = self.keys[run].to_json()
            if self.superseded.get(run):
                item["superseded"] = self.superseded[run]
            runs.append(item)
        contents = {name: value for name, value in vars(self).items() if value}
        contents.update(settings=self.settings, runs=runs)
        contents.pop("keys", None)
        contents.pop("superseded", None)
        return json.dumps(contents, indent=1, default=CacheKey.to_json).encode() + b"\n"

    def list_runs(self) -> list[RunId]:
        """Return each run that has a current or a superseded key."""
        superseded = [run for run, names in self.superseded.items() if names]
        return list(dict.fromkeys([*self.keys, *superseded]))

    def check_experiment(self, directory: Path, kind: str, settings: Json | None = None) -> None:
        """Raise InputError unless the manifest has this `kind` and, if given, these `settings`."""
        if self.settings is None:
            return
        differences = describe_differences({"kind": self.kind}, {"kind": kind})
        if not differences and settings is not None:
            differences = describe_differences(self.settings, settings)
        if differences:
            raise InputError(
                f"{directory} holds another experiment: {differences}. {OTHER_DIRECTORY_ADVICE}"
            )


def normalize_json(values: Json) -> Json:
    """Return `values` as they would be read from a file, with tuples converted to lists."""
    return json.loads(json.dumps(values))


def describe_differences(stored: Json, requested: Json) -> str:
    """Describe how two sets of settings differ. The text is empty if they are equal."""
    requested = normalize_json(requested)
    return "; ".join(
        f"{name} was {stored.get(name, 'the default')}, not {requested.get(name, 'the default')}"
        for name in stored | requested
        if stored.get(name) != requested.get(name)
    )
