"""Where an unfinished run continues, given its stored rows and its checkpoint."""

from collections.abc import Sequence

import numpy as np

from reproductions.storage.checkpoint import Checkpoint, State
from reproductions.storage.runs import Row
from reproductions.storage.store import Entry, ResultStore


def has_ended(rows: Sequence[Row]) -> bool:
    """Return whether the run stopped or diverged at its last row, and so takes no more epochs."""
    return bool(rows) and rows[-1]["status"] != "ok"


def find_missing_epochs(
    store: ResultStore, entry: Entry, rows: Sequence[Row], epochs: int
) -> range:
    """Return the range from the epoch at which `entry`, which has `rows`, resumes to its last."""
    stored_epoch = rows[-1]["epoch"] if rows else 0
    last_epoch = stored_epoch if has_ended(rows) else max(stored_epoch, epochs)
    checkpoint = store.read_checkpoint(entry, with_arrays=False)
    if checkpoint is None:  # the user has deleted it
        return range(last_epoch if last_epoch > stored_epoch else 0)
    has_rows = checkpoint.epoch <= stored_epoch  # a kill may have lost them
    return range(checkpoint.epoch if has_rows else 0, last_epoch)


def load_checkpoint(store: ResultStore, entry: Entry, initial_state: State) -> Checkpoint | None:
    """Return the entry's checkpoint, or None unless it has the layout of `initial_state`."""
    if (checkpoint := store.read_checkpoint(entry)) is None:
        return None
    values = checkpoint.state.values()
    if list(map(np.shape, values)) != list(map(np.shape, initial_state.values())):
        return None  # an imported checkpoint may hold only the weights
    # Match the variables by position, since renaming one doesn't change the cache key.
    return checkpoint._replace(state=dict(zip(initial_state, values, strict=True)))
