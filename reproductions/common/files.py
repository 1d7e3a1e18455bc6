"""Text decoding, directory locks and atomic writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock
lazy import charset_normalizer

from reproductions.common.errors import InputError


def decode_text(contents: bytes, source: Path | str = "The file") -> tuple[str, str]:
    """Return `contents` as text, and its encoding: that of a BOM, or else UTF-8, or else cp1252.

    `source` names the file in the error if none of those encodings is valid.
    """
    # chunk_size=0 disables the language heuristics, which are unreliable on tables and code.
    match = charset_normalizer.from_bytes(
        contents,
        steps=1,
        chunk_size=0,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or cp1252. Save it as UTF-8.")
    return str(match), match.encoding


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock. Raise InputError if another process holds it."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"Another command is using {directory}. Wait for it, or give another directory "
            "with --out."
        ) from error
    with lock:
        yield


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `path` once it is complete and synced to disk.

    The caller must hold the directory's lock if other processes may write there. The temporary
    name is fixed, so that files left by killed processes are reused and don't accumulate.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with add_path_to_errors(path):
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an OSError in the block. A failed write has none."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
