"""Retrains the first epochs of a run that another release stored, to decide if it can continue."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from reproductions.common.errors import Failure
from reproductions.storage.checkpoint import Checkpoint, State
from reproductions.storage.history import Header
from reproductions.storage.runs import Record, Row, read_records
from reproductions.storage.store import Entry, ResultStore
from reproductions.sweep.builder import BuiltRun
from reproductions.sweep.dispatcher import EpochRequest
from reproductions.sweep.epoch import EpochResult
from reproductions.table import select_metric_columns

# Another release or processor may round differently. A value must agree to RELATIVE_TOLERANCE,
# or to TOLERANCE_FACTOR times its change when the initial state is perturbed by up to MAX_ULPS
# units in the last place, since some methods amplify rounding within an epoch.
RELATIVE_TOLERANCE = 1e-5
TOLERANCE_FACTOR = 10
MAX_ULPS = 8
PERTURBATION_COUNT = 3

# Like a `Job`, but it returns whether it succeeded.
type VerificationJob = Generator[EpochRequest, EpochResult | Failure, bool]


@dataclass
class VerificationRun:
    """A run that is trained from `state`, and is not stored."""

    built_run: BuiltRun
    seed: int
    state: State
    records: list[Record] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [record.row for record in self.records]

    def train_until(self, epoch: int) -> VerificationJob:
        """Train up to `epoch`, and return False if an epoch fails."""
        while len(self.records) < epoch:
            next_epoch = len(self.records) + 1
            result = yield EpochRequest(self.built_run, self.seed, next_epoch, self.state)
            if isinstance(result, Failure):
                return False
            self.state = result.state
            self.weights = result.weights
            self.records.append(result.record)
        return True


def verify_rows(stored: Sequence[Row], run: VerificationRun) -> VerificationJob:
    """Return whether `run` reproduces the `stored` rows. It stops at the first that differs."""
    rng = np.random.default_rng(0)
    perturbed_runs = [
        VerificationRun(run.built_run, run.seed, perturb_state(run.state, rng))
        for _ in range(PERTURBATION_COUNT)
    ]
    for epoch, row in enumerate(stored, 1):
        if not (yield from run.train_until(epoch)) or run.rows[-1]["status"] != row["status"]:
            return False
        perturbed_rows: list[list[Row]] = []
        for perturbed in perturbed_runs:
            if is_row_reproduced(row, epoch, run.rows, perturbed_rows):
                break
            if (yield from perturbed.train_until(epoch)):
                perturbed_rows.append(perturbed.rows)
        if not is_row_reproduced(row, epoch, run.rows, perturbed_rows):
            return False
    return True


def is_row_reproduced(
    stored: Row, epoch: int, rows: Sequence[Row], perturbed_rows: Sequence[Sequence[Row]]
) -> bool:
    """Return whether `rows` agree with `stored` at `epoch`.

    Each of `perturbed_rows` is a run from a perturbed state, which may widen the tolerance.
    """
    metrics = ["test_accuracy", *select_metric_columns(stored)]
    columns = ["cost", *(name for name in metrics if name in _drop_nans(stored))]
    tolerances = np.full(len(columns), RELATIVE_TOLERANCE)
    for perturbed in perturbed_rows:
        sensitivities = _compute_errors(rows[:epoch], perturbed[:epoch], columns)
        tolerances = np.fmax(tolerances, TOLERANCE_FACTOR * sensitivities)
    return not (_compute_errors([stored], [rows[epoch - 1]], columns) > tolerances).any()


def continue_entry(store: ResultStore, old: Entry, header: Header, run: VerificationRun) -> None:
    """Move the entry `old`, which `run` has verified, to the cache key in `header`."""
    records = [record for record in read_records(store, old) if record.row["status"] != "failed"]
    checkpoint = store.read_checkpoint(old)
    if len(run.records) == len(records):  # the new records may have more metrics and state
        records = [
            new._replace(row=stored.row | new.row | _drop_nans(stored.row))
            for stored, new in zip(records, run.records, strict=True)
        ]
        weights_by_epoch = checkpoint.get_weights_by_epoch() if checkpoint else {}
        stored_weights = weights_by_epoch.pop(len(records), {})
        weights = {name: stored_weights.get(name, new) for name, new in run.weights.items()}
        checkpoint = Checkpoint(len(records), run.state, weights, weights_by_epoch)
    elif checkpoint and not old.header.key.rule:  # its state may have another layout
        weights = checkpoint.weights
        if not weights and run.weights.keys() <= checkpoint.state.keys():
            weights = {name: checkpoint.state[name] for name in run.weights}
        checkpoint = Checkpoint(checkpoint.epoch if weights else 0, {}, weights)
    store.replace_entry(old, header, [record.to_json() for record in records], checkpoint)


def _drop_nans(row: Row) -> Row:
    return {name: value for name, value in row.items() if value == value}


@np.errstate(all="ignore")
def _compute_errors(first: Sequence[Row], second: Sequence[Row], columns: list[str]) -> np.ndarray:
    """Return, for each column, the largest relative difference between corresponding rows."""
    a = np.array([[row.get(name, np.nan) for name in columns] for row in first])
    b = np.array([[row.get(name, np.nan) for name in columns] for row in second])
    errors = np.nan_to_num(abs(a - b) / np.maximum(abs(a), abs(b)), nan=1)
    is_equal = (a == b) | ~(np.isfinite(a) | np.isfinite(b))
    return np.where(is_equal, 0, errors).max(axis=0)


def perturb_state[Key](state: dict[Key, Any], rng: np.random.Generator) -> dict[Key, Any]:
    """Return a copy of `state` in which each float array has random errors of up to MAX_ULPS."""
    perturbed = dict(state)
    for name, value in state.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim:
            ulps = rng.integers(-MAX_ULPS, MAX_ULPS + 1, value.shape, "int8")
            perturbed[name] = value * (1 + np.finfo(value.dtype).eps * ulps)
    return perturbed
