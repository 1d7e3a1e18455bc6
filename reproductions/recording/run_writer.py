"""Store the epochs of one run of a script."""

import math

from reproductions.common.console import log_message
from reproductions.storage.history import Header
from reproductions.storage.runs import Record, Row, get_finished_rows
from reproductions.storage.store import Entry, ResultStore

IS_LAST = "is_last"  # a key of the row after which the script ended


def is_complete(entry: Entry | None, max_epochs: int | None) -> bool:
    """Return whether `entry` has `max_epochs` epochs, or all that its script will ever run."""
    rows = get_finished_rows(entry) if entry else []
    has_ended = any(row["status"] != "ok" or row.get(IS_LAST) for row in rows)
    return has_ended or len(rows) >= (max_epochs or math.inf)


class RunWriter:
    """Appends to the entry of `header`. `data_name` is the name of the data in figures.

    A script has no checkpoint, so an unfinished run starts again. Its stored epochs are kept.
    """

    def __init__(self, store: ResultStore, header: Header, data_name: str) -> None:
        self._store = store
        self._entry = store.select_entry(header)
        self._data_name = data_name
        self._stored_rows = get_finished_rows(self._entry)
        self._last_record = Record({"epoch": 0, "seconds": 0.0})

    def append_epoch(self, record: Record) -> None:
        """Store `record`, whose row has the `seconds` of its own epoch, unless it is a repeat."""
        row = self._create_row(record.row)
        stored_rows = self._stored_rows[row["epoch"] - 1 : row["epoch"]]
        if stored_rows and stored_rows[0]["cost"] == row["cost"]:
            self._last_record = record._replace(row=stored_rows[0])
        else:
            self._last_record = record._replace(row=row)
            self._store.append_records(self._entry, [self._last_record.to_json()])

    def append_failure(self, message: str) -> None:
        """Store a failed row after the stored epochs. A later success replaces it."""
        epoch = len(get_finished_rows(self._entry)) + 1
        row = {"epoch": epoch, "cost": math.nan, "seconds": 0.0, "status": "failed"}
        self._store.append_records(self._entry, [{"row": self._create_row(row)}])
        self._log_outcome(f"failed.\n{message}")

    def finish_run(self, has_script_ended: bool) -> None:
        row = self._last_record.row
        if has_script_ended:
            record = self._last_record._replace(row=row | {IS_LAST: True})
            self._store.append_records(self._entry, [record.to_json()])
        outcome = f"cost {row['cost']:.3g}" if row["status"] == "ok" else row["status"]
        self._log_outcome(f"{outcome} at epoch {row['epoch']}")

    def _create_row(self, row: Row) -> Row:
        seconds = round(self._last_record.row["seconds"] + row["seconds"], 6)
        return row | {"seconds": seconds, "test_accuracy": math.nan, "data": self._data_name}

    def _log_outcome(self, outcome: str) -> None:
        method, _, seed = self._entry.header.run
        log_message(f"{method}, seed {seed}: {outcome}")
