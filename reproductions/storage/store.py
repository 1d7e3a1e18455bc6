"""A results directory: entries named by their cache keys, and an index of the current ones."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from reproductions.common.files import write_atomically
from reproductions.storage.cache_key import RunId, get_versions
from reproductions.storage.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from reproductions.storage.history import Header, append_history, create_history, read_history
from reproductions.storage.manifest import FORMAT, MANIFEST_NAME, Json
from reproductions.storage.migration import EntryReader, import_entries, read_manifest

MAX_UNSAVED_SECONDS = 5
MAX_SAVING_FRACTION = 0.02


@dataclass
class Entry:
    """A history's header, and the `row` of each record in the order of writing."""

    header: Header
    rows: list[Json] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.header.key.name

    @property
    def has_results(self) -> bool:
        """Whether it has a row that isn't the record of a failure."""
        return any(row.get("status") != "failed" for row in self.rows)


@dataclass
class _PendingWrite:
    """The buffered changes to one entry."""

    creates_history: bool
    lines: list[Json] = field(default_factory=list)
    load_checkpoint: Callable[[], Checkpoint] | None = None


class Throttle:
    """Rate-limits `action` to MAX_SAVING_FRACTION of the wall time.

    It is first due after `delay` seconds, and then at least every `max_interval` seconds.
    """

    def __init__(
        self, action: Callable[[], object], delay: float = 0, max_interval: float = math.inf
    ) -> None:
        self._action = action
        self._max_interval = max_interval
        self._deadline = time.monotonic() + delay

    def call_if_due(self) -> None:
        if (start := time.monotonic()) >= self._deadline:
            self._action()
            end = time.monotonic()
            self._deadline = end + min((end - start) / MAX_SAVING_FRACTION, self._max_interval)


class ResultStore:
    """The entries and the manifest of a results directory.

    Changes are buffered until `flush`, whose caller must hold the directory's lock.

    A directory of an older format, or with tables and no histories, is imported into the buffer by
    `read_entries`. So reading it changes no file, and the first `flush` migrates it.
    """

    def __init__(self, directory: Path, kind: str, read_entries: EntryReader) -> None:
        self.directory = directory
        self.manifest = read_manifest(directory)
        self.manifest.check_experiment(directory, kind)
        self.manifest.kind = kind
        self._entries: dict[str, Entry] = {}
        self._pending: dict[str, _PendingWrite] = {}
        self._obsolete_paths: list[Path] = []
        self._saved_manifest = b""
        self._autosave = Throttle(self.flush, max_interval=MAX_UNSAVED_SECONDS)
        self._import_marker = directory / "history" / ".importing"
        is_current_format = self.manifest.format == FORMAT and self.manifest.settings is not None
        has_histories = any(directory.glob("history/*.jsonl")) and not self._import_marker.exists()
        if is_current_format and has_histories:
            self._saved_manifest = (directory / MANIFEST_NAME).read_bytes()
        else:
            for imported in import_entries(directory, self.manifest, read_entries):
                entry = self._create_entry(imported.header)
                self._buffer_records(entry, imported.records, imported.load_checkpoint)
                self._obsolete_paths += imported.obsolete_paths
        # An older format in the manifest shows that an import is incomplete. If the format is
        # already current, a marker file must show it.
        self._needs_import_marker = is_current_format and not has_histories
        generations = [n for names in self.manifest.superseded.values() for n in names.values()]
        self._generation = max(generations, default=0) + 1
        self._is_index_changed = True

    def get_entry(self, name: str) -> Entry | None:
        """Return the entry whose key has this `name`, whether or not the index lists it."""
        if name not in self._entries and (path := self._get_history_path(name)).exists():
            header, records = read_history(path)
            if header.key.name == name:  # otherwise it is a copy of another run's history
                self._entries[name] = Entry(header, [record["row"] for record in records])
        return self._entries.get(name)

    def get_current_entry(self, run: RunId) -> Entry | None:
        """Return the entry of the key that the index lists for `run`, if there is one."""
        return self.get_entry(self.manifest.keys[run].name) if run in self.manifest.keys else None

    def list_current_entries(self) -> list[Entry]:
        return [entry for run in self.manifest.keys if (entry := self.get_current_entry(run))]

    def list_versions(self, run: RunId) -> list[Entry]:
        """Return the current entry of `run`, if any, and its superseded ones, the newest first."""
        superseded = map(self.get_entry, reversed(self.manifest.superseded.get(run, {})))
        return [entry for entry in (self.get_current_entry(run), *superseded) if entry]

    def group_superseded_entries(self) -> dict[int, list[Entry]]:
        """Return the superseded entries by generation, the oldest first."""
        groups: dict[int, list[Entry]] = {}
        for names in self.manifest.superseded.values():
            for name, generation in names.items():
                if entry := self.get_entry(name):
                    groups.setdefault(generation, []).append(entry)
        return dict(sorted(groups.items()))

    def list_superseded_entries(self) -> list[Entry]:
        """Return the superseded entries of every run, the oldest generation first."""
        return [entry for group in self.group_superseded_entries().values() for entry in group]

    def read_records(self, entry: Entry) -> list[Json]:
        """Return the entry's records, each of which has a `row` and may have larger fields."""
        pending = self._pending.get(entry.name, _PendingWrite(creates_history=False))
        path = self._get_history_path(entry.name)
        saved = [] if pending.creates_history else read_history(path)[1]
        return saved + [line for line in pending.lines if "row" in line]

    def read_checkpoint(self, entry: Entry, with_arrays: bool = True) -> Checkpoint | None:
        """Return the entry's latest checkpoint, buffered or saved, or None if it has none."""
        if (pending := self._pending.get(entry.name)) and pending.load_checkpoint:
            return pending.load_checkpoint()
        path = self._get_checkpoint_path(entry.name)
        return read_checkpoint(path, with_arrays) if path.exists() else None

    def select_entry(self, header: Header) -> Entry:
        """Make the entry of `header.key` the current one of its run. Create it if needed."""
        entry = self.get_entry(header.key.name) or self._create_entry(header)
        # Neither the names of the state nor the path of a rule's file are part of the key.
        updated = replace(entry.header, state_names=header.state_names, spec=header.spec)
        if updated != entry.header:
            entry.header = updated
            self._get_pending(entry).lines.append(updated.to_json())
        if self.manifest.keys.get(header.run) != header.key:
            self.supersede_run(header.run, keep_position=True)
            self.manifest.keys[header.run] = header.key
            superseded = self.manifest.superseded.get(header.run, {})
            superseded.pop(entry.name, None)
            if superseded.pop(entry.header.replaces, None):
                self._delete_entry(entry.header.replaces)
            self._is_index_changed = True
        return entry

    def replace_entry(
        self, old: Entry, header: Header, records: list[Json], checkpoint: Checkpoint | None = None
    ) -> None:
        """Store the results of `old` under the key in `header`, and delete `old`."""
        header = replace(header, replaces=old.name)
        entry = self.get_entry(header.key.name) or self._create_entry(header)
        self.append_records(entry, records, checkpoint)
        self.select_entry(header)

    def supersede_run(self, run: RunId, keep_position: bool = False) -> None:
        """Remove the current key of `run`, and list its entry as superseded if that has results.

        With `keep_position`, the key stays in the index, for the caller to overwrite.
        """
        entry = self.get_current_entry(run)
        if entry and entry.has_results:
            names = self.manifest.superseded.setdefault(run, {})
            names[entry.name] = max(self._generation, 1 + max(names.values(), default=0))
        if not keep_position:
            self.manifest.keys.pop(run, None)
        self._is_index_changed = True

    def append_records(
        self, entry: Entry, records: list[Json], checkpoint: Checkpoint | None = None
    ) -> None:
        """Add records and replace the checkpoint. Frequent calls are flushed together."""
        if get_versions() not in self.manifest.versions:
            self.manifest.versions.append(get_versions())
            self._is_index_changed = True
        self._buffer_records(entry, records, (lambda: checkpoint) if checkpoint else None)
        self._autosave.call_if_due()

    def save_manifest(self) -> None:
        """Flush, including any direct change to the manifest's fields."""
        self._is_index_changed = True
        self.flush()

    def flush(self) -> None:
        """Write the entries, then the index that refers to them, and only then delete files."""
        if self._needs_import_marker:
            self._import_marker.parent.mkdir(exist_ok=True)
            self._import_marker.touch()
            self._obsolete_paths.append(self._import_marker)
            self._needs_import_marker = False
        for name, pending in list(self._pending.items()):
            self._write_entry(name, pending)
            del self._pending[name]
        if self._is_index_changed and (text := self.manifest.serialize()) != self._saved_manifest:
            with write_atomically(self.directory / MANIFEST_NAME) as file:
                file.write(text)
            self._saved_manifest = text
        self._is_index_changed = False
        while self._obsolete_paths:
            self._obsolete_paths.pop().unlink(missing_ok=True)

    def _write_entry(self, name: str, pending: _PendingWrite) -> None:
        """Write the history before the checkpoint, which is of no use without its rows.

        A first checkpoint precedes the history, so a missing one always means that it was deleted.
        """
        path = self._get_checkpoint_path(name)
        load_checkpoint = pending.load_checkpoint
        is_first_checkpoint = not path.exists()
        if load_checkpoint and is_first_checkpoint:
            write_checkpoint(path, load_checkpoint())
        write_lines = create_history if pending.creates_history else append_history
        write_lines(self._get_history_path(name), pending.lines)
        if load_checkpoint and not is_first_checkpoint:
            write_checkpoint(path, load_checkpoint())

    def _create_entry(self, header: Header) -> Entry:
        entry = self._entries[header.key.name] = Entry(header)
        self._pending[entry.name] = _PendingWrite(creates_history=True, lines=[header.to_json()])
        return entry

    def _delete_entry(self, name: str) -> None:
        self._entries.pop(name, None)
        self._obsolete_paths += [self._get_history_path(name), self._get_checkpoint_path(name)]

    def _buffer_records(
        self, entry: Entry, records: list[Json], load_checkpoint: Callable[[], Checkpoint] | None
    ) -> None:
        pending = self._get_pending(entry)
        pending.lines += records
        entry.rows += [record["row"] for record in records]
        pending.load_checkpoint = load_checkpoint or pending.load_checkpoint

    def _get_pending(self, entry: Entry) -> _PendingWrite:
        return self._pending.setdefault(entry.name, _PendingWrite(creates_history=False))

    def _get_history_path(self, name: str) -> Path:
        return self.directory / "history" / f"{name}.jsonl"

    def _get_checkpoint_path(self, name: str) -> Path:
        return self.directory / "runs" / f"{name}.npz"
