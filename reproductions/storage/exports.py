"""Exports: tables and figures that are written from the histories and never read back."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from reproductions.common.console import log_message
from reproductions.common.files import write_atomically

CHECKSUMS_NAME = ".exports.json"
EARLIER_DIRECTORY = "earlier"  # exports of superseded results
BACKUP_DIRECTORY = "backup"


def write_exports(
    directory: Path, files: Mapping[str, bytes], optional_names: Sequence[str] = ()
) -> None:
    """Write `files`, by relative path, and delete each of `optional_names` that they don't include.

    An existing file whose checksum isn't recorded was edited or made by the user. It is moved to
    the backup directory instead of being overwritten, and it is never deleted.
    """
    checksums = _read_checksums(directory)
    for name in optional_names:
        if name not in files and compute_checksum(directory / name) in checksums.get(name, []):
            (directory / name).unlink()

    changed = {}
    for name, contents in files.items():
        old = compute_checksum(directory / name)
        new = hashlib.sha256(contents).hexdigest()
        if old == new:
            continue
        is_unedited = old in checksums.get(name, [])
        if old and not is_unedited:
            _move_to_backup(directory, name)
        # Both checksums are valid until the file is replaced, so a kill can't make it look edited.
        checksums[name] = [old, new] if is_unedited else [new]
        changed[name] = contents
    if not changed:
        return
    checksums_file = {CHECKSUMS_NAME: json.dumps(checksums).encode()}
    for name, contents in (checksums_file | changed).items():
        (directory / name).parent.mkdir(exist_ok=True)
        with write_atomically(directory / name) as file:
            file.write(contents)


def export_table(directory: Path, name: str, current: bytes, superseded: bytes | None) -> None:
    """Write `name` and `earlier/name`. The latter is deleted if `superseded` is None."""
    earlier_name = f"{EARLIER_DIRECTORY}/{name}"
    files = {name: current}
    if superseded is not None:
        files[earlier_name] = superseded
    write_exports(directory, files, optional_names=[earlier_name])


def export_figures(
    directory: Path, draw: Callable[[Path], list[Path]], optional_names: Sequence[str] = ()
) -> list[Path]:
    """Call `draw` on a temporary directory, export the files it writes, and return their paths."""
    with TemporaryDirectory() as temporary:
        paths = draw(Path(temporary))
        files = {path.name: path.read_bytes() for path in Path(temporary).iterdir()}
    write_exports(directory, files, optional_names)
    return [directory / path.name for path in paths]


def compute_checksum(path: Path) -> str:
    """Return a file's SHA-256, or the empty string if there is no such file."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_checksums(directory: Path) -> dict[str, list[str]]:
    try:
        return dict(json.loads((directory / CHECKSUMS_NAME).read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return {}  # every existing file then counts as edited


def _move_to_backup(directory: Path, name: str) -> None:
    """Move the file `name` to backup/, with the first unused number appended to its stem."""
    base = directory / BACKUP_DIRECTORY / name
    candidates = (base.with_stem(f"{base.stem}-{number}") for number in itertools.count(1))
    backup = next(path for path in candidates if not path.exists())
    backup.parent.mkdir(parents=True, exist_ok=True)
    (directory / name).replace(backup)
    log_message(f"Moved {directory / name} to {backup}, since it may contain your edits.")
