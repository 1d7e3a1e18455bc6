"""Find the source and data files that a script reads, with Python's audit events."""

import os
import sys
import traceback
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType
from typing import Any

from reproductions.common.code_origin import is_user_file
from reproductions.scripts import observer
from reproductions.scripts.audit_events import handle_audit_events
from reproductions.storage.exports import compute_checksum

# A file that these packages open is a module or a cache, and not the script's data.
_IGNORED_READERS = {"importlib", "linecache", "matplotlib", "numba", "pytensor", "symbolic"}
_SYSTEM_DIRECTORIES = "/proc/", "/sys/"
_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND


class InputFiles:
    """The `checksums` of the files that were read within `track`, by their absolute paths.

    A file that was written before it was read is not an input.
    """

    def __init__(self, script_path: Path) -> None:
        self._seen_paths: set[str] = set()
        self.checksums: dict[str, str] = {}
        self._add_path(script_path, is_read=True)

    def track(self) -> AbstractContextManager[None]:
        return handle_audit_events(("open", "exec"), self._handle_event)

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Handle the audit event `exec` or `open`."""
        if event == "exec" and isinstance(code := arguments[0], CodeType):
            if is_user_file(code.co_filename) and _is_script_running():
                self._add_path(code.co_filename, is_read=True)
        elif event == "open" and not isinstance(arguments[0], int):
            file, flags = os.fsdecode(arguments[0]), arguments[2]
            if is_user_file(file) and _is_script_running() and not _is_reader_ignored():
                self._add_path(file, is_read=not flags & _WRITE_FLAGS)

    def _add_path(self, file: str | Path, is_read: bool) -> None:
        path = os.path.abspath(file)
        if path not in self._seen_paths and not path.startswith(_SYSTEM_DIRECTORIES):
            self._seen_paths.add(path)
            if is_read and (checksum := compute_checksum(Path(path))):
                self.checksums[path] = checksum


def _is_script_running() -> bool:
    """Return False within a compiled function or an observer, which may load a rule or results."""
    frames = traceback.walk_stack(sys._getframe())
    return all(frame.f_code.co_filename != observer.__file__ for frame, _ in frames)


def _is_reader_ignored() -> bool:
    """Return whether one of `_IGNORED_READERS` is running below the script's innermost frame."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            return False
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _IGNORED_READERS:
            return True
    return True
