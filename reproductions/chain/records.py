"""Trains a batch of runs of a Boolean program, and records each run at thinned epochs."""

import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from reproductions.chain.batch import Observation, RunBatch
from reproductions.chain.run_graph import COUNTERS
from reproductions.storage.checkpoint import Checkpoint, State
from reproductions.storage.manifest import Json
from reproductions.storage.runs import Record, Row
from reproductions.table import WRONG_OUTPUTS_COLUMN


def get_next_recorded_epoch(epoch: int) -> int:
    """Return the next of 0, 1, ..., 200, 210, ..., 2000, 2100, and so on, after `epoch`."""
    interval = 10 ** max(0, len(str(epoch // 2)) - 2)
    return (epoch // interval + 1) * interval


def generate_records(
    batch: RunBatch, last_epoch: int, extra_epochs: Sequence[int] = ()
) -> Iterator[tuple[int, Record, Checkpoint]]:
    """Train `batch`, and yield a run's index, record and checkpoint at each recorded epoch.

    `extra_epochs` are recorded too. A row's `seconds` count from this call.
    Each run has an equal part of the batch's time.
    """
    observation = batch.observe()
    epoch, seconds = int(observation.epochs[0]), 0.0
    if epoch == 0:
        yield from _build_records(batch, observation, observation, range(len(batch.seeds)), seconds)
    batch.compile_loop()
    while epoch < last_epoch:
        active = np.flatnonzero(~observation.is_solved & ~observation.is_diverged).tolist()
        if not active:
            return
        candidates = [get_next_recorded_epoch(epoch), last_epoch, *extra_epochs]
        epoch_count = min(candidate for candidate in candidates if candidate > epoch) - epoch
        for count in filter(None, [epoch_count - 1, 1]):  # `move` is that of the last epoch
            start_time = time.perf_counter()
            batch.advance(count)
            seconds += (time.perf_counter() - start_time) / len(active)
            previous, observation = observation, batch.observe()
        epoch += epoch_count
        yield from _build_records(batch, previous, observation, active, seconds)


def _build_records(
    batch: RunBatch,
    previous: Observation,
    observation: Observation,
    indices: Iterable[int],
    seconds: float,
) -> Iterator[tuple[int, Record, Checkpoint]]:
    state = batch.get_state()
    names = get_state_names(state)
    with np.errstate(all="ignore"):
        moves = np.sqrt(_sum_squares(observation.parameters - previous.parameters))
        rms = [np.sqrt(_sum_squares(state[name]) / size) for name, size in names["arrays"].items()]
    moves[observation.epochs == previous.epochs] = np.nan  # no epoch lies between them
    for index in indices:
        row: Row = build_row(observation, index) | {"seconds": seconds}
        scalars = [float(state[name][index]) for name in names["scalars"]]
        arrays = [float(values[index]) for values in rms]
        record = Record(row, move=float(moves[index]), scalars=scalars, arrays=arrays)
        run_state = {name: value[index, ...] for name, value in state.items()}
        yield index, record, Checkpoint(row["epoch"], run_state, {"xs": observation.bits[index]})


def build_row(observation: Observation, index: int) -> Row:
    """Return the row of the run at `index`, without its `seconds` and `data`."""
    status = "diverged" if observation.is_diverged[index] else "ok"
    if observation.is_solved[index]:
        status = "solved"
    return {
        "epoch": int(observation.epochs[index]),
        "cost": float(observation.costs[index]),
        WRONG_OUTPUTS_COLUMN: int(observation.wrong_counts[index]),
        "status": status,
    }


def get_state_names(state: State) -> Json:
    """Return `Header.state_names` for the `state` of a batch. Integer arrays are random states."""
    values = {name: value[0] for name, value in state.items() if name not in COUNTERS}
    return {
        "scalars": [name for name, value in values.items() if value.ndim == 0],
        "arrays": {n: v.size for n, v in values.items() if v.ndim and v.dtype.kind == "f"},
    }


def _sum_squares(values: np.ndarray) -> np.ndarray:
    """Return the sum of the squares in each run's part of `values`."""
    return np.square(values, dtype="float64").reshape(len(values), -1).sum(axis=1)
