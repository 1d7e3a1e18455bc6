"""history/KEY.jsonl: an append-only file with a header line and then a line for each record."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from reproductions.common.errors import InputError
from reproductions.common.files import add_path_to_errors, write_atomically
from reproductions.storage.cache_key import CacheKey, RunId
from reproductions.storage.manifest import Json


@dataclass(frozen=True)
class Header:
    """The metadata of a history. A later header line overrides an earlier one."""

    run: RunId
    key: CacheKey
    settings: Json | None = None  # the manifest's, when the run was created
    replaces: str = ""  # the name of an earlier key under which the results were the same
    # Only a sweep uses the remaining fields.
    spec: str = ""  # rebuilds the method; empty if a hyperparameter has no text form
    hyperparameters: Json = field(default_factory=dict)
    epochs: int = 0  # the run's length, which a learning-rate schedule depends on
    state_names: Json = field(default_factory=dict)
    seed0_key: CacheKey = field(default_factory=CacheKey)  # to compare runs of different seeds

    def to_json(self) -> Json:
        keys = {"key": self.key.to_json(), "seed0_key": self.seed0_key.to_json()}
        return {"header": vars(self) | keys}

    @classmethod
    def from_json(cls, line: Json) -> Header:
        stored = line["header"]
        keys = {name: CacheKey(**stored[name]) for name in ("key", "seed0_key")}
        return cls(**stored | keys | {"run": tuple(stored["run"])})


def read_history(path: Path) -> tuple[Header, list[Json]]:
    """Return the last header and all the records."""
    lines = read_json_lines(path)
    try:
        header = Header.from_json([line for line in lines if "header" in line][-1])
    except (IndexError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} has no valid header. Restore it, or delete it to train its run again."
        ) from error
    return header, [line for line in lines if "header" not in line]


def read_json_lines(path: Path) -> list[Json]:
    """Return the objects in a file, without any line that an interrupted write truncated."""
    lines = []
    with path.open(encoding="ascii", errors="replace") as file:
        for line in file:
            try:
                lines.append(json.loads(line))
            except ValueError:
                continue
    return [line for line in lines if isinstance(line, dict)]


def create_history(path: Path, lines: Iterable[Json]) -> None:
    """Write a new history atomically."""
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path) as file:
        file.writelines(map(_encode_line, lines))


def append_history(path: Path, lines: Iterable[Json]) -> None:
    """Append `lines` to an existing history, and sync it to disk."""
    with add_path_to_errors(path), path.open("rb+") as file:
        file.seek(-1, os.SEEK_END)
        if file.read() != b"\n":  # the last write was interrupted
            file.write(b"\n")
        file.writelines(map(_encode_line, lines))
        file.flush()
        os.fsync(file.fileno())


def _encode_line(line: Json) -> bytes:
    return json.dumps(line).encode() + b"\n"
