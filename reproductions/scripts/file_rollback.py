"""Undo a script's changes to files, so that a shortened run replaces no checkpoint or log.

Before the script first modifies a path, the original is moved to a backup directory, and a working
copy replaces it. The original is never written, and keeps its hard links and open descriptors.
"""

import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import pytensor

from reproductions.common.errors import InputError
from reproductions.scripts.audit_events import handle_audit_events

type _PathArgument = str | bytes | os.PathLike

_OUTPUT_DESCRIPTORS = 1, 2


@contextmanager
def roll_back_files(*ignored_directories: Path) -> Iterator[None]:
    """On exit, undo this process's changes to files outside caches and `ignored_directories`."""
    caches = Path(pytensor.config.base_compiledir), platformdirs.user_cache_path()
    with ExitStack() as undo_stack:
        journal = _Journal(undo_stack, [*caches, *ignored_directories])
        with handle_audit_events(("open", "os.", "shutil."), journal.handle_event):
            yield


class _Journal:
    """Pushes onto `undo_stack` a callback that undoes each path's first modification."""

    def __init__(self, undo_stack: ExitStack, ignored_directories: Sequence[Path]) -> None:
        self._undo_stack = undo_stack
        # Changes to these paths, and to their descendants, need no further backup.
        self._ignored_paths = {directory.resolve() for directory in ignored_directories}
        # In the working directory, a move is normally a rename within one file system.
        self._backup_directory = Path.cwd() / "descent-backup"
        self._has_backup_directory = False
        self._process_id = os.getpid()  # a forked child would not restore what it moved
        self._lock = threading.Lock()

    def handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if os.getpid() == self._process_id:
            with self._lock:
                self._prepare_operation(event, arguments)

    def _prepare_operation(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Back up the paths that `event` is about to modify. The operation itself may still fail.

        An argument of -1 or None means that the path is not relative to a directory descriptor.
        """
        match event, arguments:
            case _, (int(), *_):  # a file descriptor, which was handled when it was opened
                pass
            case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_RDWR):
                self._back_up_file(path, copy_contents=not flags & os.O_TRUNC)
            case ("os.truncate", (path, _)) | ("os.chmod", (path, _, -1)):
                self._back_up_file(path, copy_contents=True)
            case "os.mkdir", (path, _, -1) if not os.path.lexists(path):
                if not self._is_ignored(directory := _resolve_parent(path)):
                    self._undo_stack.callback(_remove_empty_directory, directory)
            case ("os.remove" | "os.rmdir", (path, -1)) | ("os.symlink", (_, path, -1)):
                if not _is_populated_directory(path):
                    self._back_up_path(_resolve_parent(path), copy_contents=False)
            case "shutil.rmtree", (path, None) if os.path.isdir(path):
                self._back_up_path(_resolve_parent(path), copy_contents=False)
            case "os.link", (source, target, -1, -1):  # writing to `target` modifies `source`
                self._back_up_file(source, copy_contents=True)
                self._back_up_file(target, copy_contents=True)
            case "os.rename", (source, target, -1, -1):
                if os.path.lexists(source) and not _is_populated_directory(target):
                    self._back_up_path(_resolve_parent(source), copy_contents=True)
                    self._back_up_path(_resolve_parent(target), copy_contents=False)

    def _back_up_file(self, file: _PathArgument, copy_contents: bool) -> None:
        """Back up the target of `file`, unless it is a directory, a device or a pipe."""
        path = Path(os.fsdecode(os.path.realpath(file)))
        if path.is_file() or not os.path.exists(file):
            self._back_up_path(path, copy_contents)

    def _back_up_path(self, path: Path, copy_contents: bool) -> None:
        """Replace `path` with a working copy, which is empty unless `copy_contents` is set."""
        if self._is_ignored(path) or _is_redirected_output(path):
            return
        if os.path.lexists(path):
            backup = self._create_backup_path(path)
            shutil.move(path, backup)
            self._undo_stack.callback(_restore_backup, backup, path)
            _create_working_copy(backup, path, copy_contents)
        elif path.parent.is_dir():
            self._undo_stack.callback(_remove_path, path)
        else:
            return  # the operation will fail
        self._ignored_paths.add(path)

    def _is_ignored(self, path: Path) -> bool:
        is_bytecode = "__pycache__" in path.parts
        return is_bytecode or not self._ignored_paths.isdisjoint([path, *path.parents])

    def _create_backup_path(self, path: Path) -> Path:
        """Return an unused path in the backup directory, which is also a lock on the originals."""
        if not self._has_backup_directory:
            if self._backup_directory.exists():
                raise InputError(
                    f"{self._backup_directory} has the original files of another command, which is "
                    "running or was killed. If it was killed, move them back and remove it."
                )
            self._backup_directory.mkdir()
            self._has_backup_directory = True
            self._undo_stack.callback(_remove_empty_directory, self._backup_directory)
        return self._backup_directory / f"{len(self._ignored_paths)}-{path.name}"


def _resolve_parent(file: _PathArgument) -> Path:
    """Return the absolute path of `file`, without following it if it is a symbolic link."""
    path = Path(os.fsdecode(file))
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def _is_populated_directory(file: _PathArgument) -> bool:
    path = _resolve_parent(file)
    return path.is_dir(follow_symlinks=False) and any(path.iterdir())


def _is_redirected_output(path: Path) -> bool:
    """Return whether `path` receives this process's stdout or stderr, as `/dev/stdout` may."""
    return path.is_file(follow_symlinks=False) and any(
        os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in _OUTPUT_DESCRIPTORS
    )


def _create_working_copy(backup: Path, path: Path, copy_contents: bool) -> None:
    if copy_contents or backup.is_symlink():
        backup.copy(path, follow_symlinks=False, preserve_metadata=True)
        return
    if backup.is_dir():
        path.mkdir()
    else:
        path.touch()
    shutil.copymode(backup, path)


def _restore_backup(backup: Path, path: Path) -> None:
    _remove_path(path)
    shutil.move(backup, path)


def _remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _remove_empty_directory(path: Path) -> None:
    with suppress(OSError):  # it may be absent, or contain another process's files
        path.rmdir()
