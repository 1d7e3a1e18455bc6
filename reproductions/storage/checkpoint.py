"""runs/KEY.npz: a run's state after its latest saved epoch. It contains no pickle."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reproductions.common.errors import InputError
from reproductions.common.files import write_atomically
from reproductions.storage.manifest import Json

type State = dict[str, Any]  # arrays, and the state dictionaries of NumPy generators
type Arrays = Mapping[str, np.ndarray]

_RECORD = "record"
_STATE_PREFIX = "state/"
_WEIGHTS_PREFIX = "weights/"
_LOSS_SIGNS = {"validation_accuracy": -1, "validation_cost": 1}


class Checkpoint(NamedTuple):
    """A run's state at the end of `epoch`."""

    epoch: int
    state: State
    weights: dict[str, np.ndarray]  # the evaluation parameters, usually arrays of `state`
    earlier_weights: Mapping[int, dict[str, np.ndarray]] = frozendict()  # by epoch

    def get_weights_by_epoch(self) -> dict[int, dict[str, np.ndarray]]:
        """Return the weights of each epoch that has them."""
        return {**self.earlier_weights, self.epoch: self.weights} if self.weights else {}

    def advance(
        self, rows: Sequence[Json], state: State, weights: dict[str, np.ndarray]
    ) -> Checkpoint:
        """Return the next checkpoint, which keeps the weights of the best validation epochs.

        `rows` has a row for each epoch from 1 to the new one.
        """
        candidates = self.get_weights_by_epoch()
        epochs = [*candidates, len(rows)]
        best_epochs = set()
        for metric, sign in _LOSS_SIGNS.items():
            losses = [(sign * rows[epoch - 1].get(metric, math.nan), epoch) for epoch in epochs]
            _, best_epoch = min((loss for loss in losses if loss[0] < math.inf), default=(0, 0))
            best_epochs.add(best_epoch)
        earlier_weights = {epoch: candidates[epoch] for epoch in candidates if epoch in best_epochs}
        return Checkpoint(len(rows), state, weights, earlier_weights)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically. An array in both its state and its weights is stored once."""
    epoch, state, weights, earlier_weights = checkpoint
    arrays: dict[str, Any] = {
        _STATE_PREFIX + name: value
        for name, value in state.items()
        if isinstance(value, np.ndarray)
    }
    members_by_id = {id(array): member for member, array in arrays.items()}
    weight_members = {
        name: members_by_id.get(id(array), _WEIGHTS_PREFIX + name)
        for name, array in weights.items()
    }
    arrays |= {weight_members[name]: array for name, array in weights.items()}
    earlier_members = {}
    for earlier_epoch, values in earlier_weights.items():
        members = {name: f"{earlier_epoch}/{name}" for name in values}
        arrays |= {members[name]: array for name, array in values.items()}
        earlier_members[earlier_epoch] = members
    record = {
        "key": path.stem,
        "epoch": epoch,
        "order": list(state),
        "generators": {name: value for name, value in state.items() if isinstance(value, dict)},
        "weights": weight_members,
        "earlier_weights": earlier_members,
    }
    text = json.dumps(record, default=np.ndarray.tolist)
    arrays[_RECORD] = np.frombuffer(text.encode(), np.uint8)
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path) as file:
        np.savez(file, **arrays)


def read_checkpoint(path: Path, with_arrays: bool = True) -> Checkpoint:
    """Read a checkpoint. If `with_arrays` is False, its state and weights are left empty."""
    with open_checkpoint(path) as (record, archive):
        if record["key"] != path.stem:
            raise KeyError(f"it has cache key {record['key']}; expected {path.stem}")
        if not with_arrays:
            return Checkpoint(record["epoch"], {}, {})
        return decode_checkpoint(record, archive)


def decode_checkpoint(record: Json, archive: Arrays) -> Checkpoint:
    """Return the checkpoint that `record` describes, with its arrays read from `archive`."""
    arrays = dict(archive)
    generators = record["generators"]
    state = {name: generators.get(name) or arrays[_STATE_PREFIX + name] for name in record["order"]}
    weights = {name: arrays[member] for name, member in record["weights"].items()}
    earlier_weights = {
        int(epoch): {name: arrays[member] for name, member in members.items()}
        for epoch, members in record.get("earlier_weights", {}).items()
    }
    return Checkpoint(record["epoch"], state, weights, earlier_weights)


@contextmanager
def open_checkpoint(path: Path) -> Iterator[tuple[Json, Arrays]]:
    """Yield the file's JSON record and its arrays, which are read on demand."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield json.loads(archive[_RECORD].tobytes()), archive
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it: the run keeps its rows, "
            "and restarts from epoch 1 if it needs more epochs."
        ) from error
