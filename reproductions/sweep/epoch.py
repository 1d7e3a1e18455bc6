"""A sweep's unit of work: train one epoch of one run, from a state to the next state.

`train_epoch` reads and writes no results. It runs unchanged in this process, in a process pool and
on a cluster, so a worker that dies loses at most one epoch, and needs no shared file system.
"""

import gc
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytensor
from filelock import FileLock

from reproductions.common.errors import Failure
from reproductions.problems.problem import Experiment
from reproductions.storage.checkpoint import State
from reproductions.storage.digest import compute_digest
from reproductions.storage.runs import Record, Row
from reproductions.sweep.trainer import Trainer
from symbolic import fast_mode, jax_mode
from symbolic.compiler.codegen.thread_pool import set_threads

BACKEND_MODES = {"numba": fast_mode, "jax": jax_mode}
MAX_CACHED_TRAINERS = 2


class EpochTask(NamedTuple):
    """The input of `train_epoch`."""

    sweep_id: str  # the key under which a worker caches the experiment
    backend: str
    thread_count: int
    graph_digest: str  # the key under which a worker caches the compiled trainer
    seed: int
    epoch: int
    state: State
    # The payload, which is sent only in reply to a `PayloadRequest`.
    experiment: Experiment | None = None
    trainer: Trainer | None = None
    code_digest: str = ""


class PayloadRequest(NamedTuple):
    """A worker's reply to a cache miss: resend the task with its trainer."""

    needs_experiment: bool


class EpochResult(NamedTuple):
    """The output of `train_epoch`."""

    record: Record  # its row has only the cost, the status and the held-out metrics
    seconds: float
    state: State
    weights: dict[str, np.ndarray]


_task_lock = threading.Lock()  # a Dask worker may have several threads
_experiment_cache: dict[str, Experiment] = {}  # at most one entry
_trainer_cache: dict[str, Trainer] = {}  # the least recently used first


def train_epoch(task: EpochTask) -> EpochResult | Failure | PayloadRequest:
    """Run `task`, or request its payload if that isn't cached. An error becomes a `Failure`."""
    with _task_lock:
        if task.sweep_id not in _experiment_cache:
            if task.experiment is None:
                return PayloadRequest(needs_experiment=True)
            clear_worker_cache()
            _experiment_cache[task.sweep_id] = task.experiment
        experiment = _experiment_cache[task.sweep_id]
        trainer = _trainer_cache.get(task.graph_digest, task.trainer)
        if trainer is None:
            return PayloadRequest(needs_experiment=False)

        set_threads(task.thread_count)
        try:
            if task.graph_digest not in _trainer_cache:
                _compile_trainer(trainer, task, experiment)
            _cache_trainer(trainer, task.graph_digest)
            return _run_task(trainer, task, experiment)
        except (Exception, SystemExit) as error:
            failure = Failure.from_exception(error)
        if re.search("(?i)shape|broadcast|dimension", failure.message):
            shapes = trainer.describe_shapes(chain(*experiment.get_splits(task.seed)))
            return failure._replace(message=f"{failure.message}\n{shapes}")
        return failure


def clear_worker_cache() -> None:
    """Release the cached data and compiled functions."""
    _experiment_cache.clear()
    _trainer_cache.clear()


def compute_code_digest(experiment: Experiment) -> str:
    """Return a digest of the modules that a worker imports, which must match the command's."""
    return compute_digest(train_epoch, type(experiment), sys.modules["symbolic"]).text


def _run_task(trainer: Trainer, task: EpochTask, experiment: Experiment) -> EpochResult:
    """Train the task's epoch with a compiled `trainer`, and evaluate the held-out metrics."""
    splits = experiment.get_splits(task.seed)
    trainer.set_state(task.state)
    start_time = time.perf_counter()
    minibatches = experiment.iterate_minibatches(task.seed, task.epoch)
    cost = trainer.train_epoch(minibatches, splits.batches)
    seconds = time.perf_counter() - start_time

    state = trainer.get_state()
    weights = trainer.get_evaluation_weights(state)
    status = trainer.get_status(cost, task.state, state, weights)
    row: Row = {"cost": cost, "status": status}
    if status != "diverged":
        for split_name, batches in splits.get_evaluation_splits().items():
            for metric_name, mean in trainer.compute_metrics(batches).items():
                row[f"{split_name}_{metric_name}"] = mean
    # A cached trainer may have been built for another run, whose variables have other names.
    state = dict(zip(task.state, state.values(), strict=True))
    return EpochResult(trainer.build_record(row, task.state, state), seconds, state, weights)


def _cache_trainer(trainer: Trainer, graph_digest: str) -> None:
    """Make `trainer` the most recently used entry, and evict the oldest if the cache is full."""
    _trainer_cache.pop(graph_digest, None)
    _trainer_cache[graph_digest] = trainer
    if len(_trainer_cache) > MAX_CACHED_TRAINERS:
        del _trainer_cache[next(iter(_trainer_cache))]
        gc.collect()  # graphs have reference cycles, and hold large arrays


def _compile_trainer(trainer: Trainer, task: EpochTask, experiment: Experiment) -> None:
    if task.code_digest != compute_code_digest(experiment):
        raise RuntimeError(
            "This worker's copy of symbolic-descent differs from the command's. Install the same "
            "version on both or, if the source was just edited, run the command again."
        )
    minibatches = experiment.iterate_minibatches(task.seed, 1)
    with _lock_or_disable_numba_cache():
        mode = BACKEND_MODES[task.backend]()
        trainer.compile_functions(mode, experiment.get_splits(task.seed), minibatches)


@contextmanager
def _lock_or_disable_numba_cache() -> Iterator[None]:
    """Hold the lock on Numba's cache or, if it can't be acquired, disable the cache.

    Concurrent writers can corrupt its entries. The call doesn't block, since the lock's holder may
    be suspended, and a network file system may not support locks (ENOLCK).
    """
    lock = FileLock(Path(pytensor.config.base_compiledir, "symbolic-descent.lock"))
    try:
        context = lock.acquire(blocking=False)
    except OSError:  # which includes filelock's Timeout
        context = pytensor.config.change_flags(numba__cache=False)
    with context:
        yield
