"""Schedules the epochs of concurrent jobs on a pool of workers."""

import pickle
import uuid
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from reproductions.common.errors import Failure
from reproductions.problems.problem import Experiment
from reproductions.storage.checkpoint import State
from reproductions.sweep.builder import BuiltRun
from reproductions.sweep.epoch import (
    EpochResult,
    EpochTask,
    PayloadRequest,
    compute_code_digest,
    train_epoch,
)
from reproductions.sweep.executors import Pool

POLL_INTERVAL_SECONDS = 5  # a cluster may gain workers while no task completes


class EpochRequest(NamedTuple):
    """A request to train one epoch of a run, starting from `state`."""

    built_run: BuiltRun
    seed: int
    epoch: int
    state: State


# A coroutine, such as one that trains or verifies a run. It is sent the result of each request.
type Job = Generator[EpochRequest, EpochResult | Failure]


class EpochDispatcher:
    """Submits each job's requests to `pool`, and sends a payload to any worker that lacks it."""

    def __init__(self, pool: Pool, experiment: Experiment, backend: str) -> None:
        self._pool = pool
        self._experiment = experiment
        self._backend = backend
        self._sweep_id = uuid.uuid4().hex
        self._thread_count = 1
        self._pending: dict[Future, tuple[Job, BuiltRun, EpochTask]] = {}

    def run_jobs(self, jobs: Iterable[Job]) -> None:
        """Run `jobs` to completion, as many at a time as there are workers."""
        queue = deque(jobs)
        while queue or self._pending:
            while queue and self._has_idle_worker():
                self._resume_job(queue.popleft(), None)
            completed, _ = wait(self._pending, POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
            for future in completed:
                self._handle_result(future)

    def _has_idle_worker(self) -> bool:
        worker_count, self._thread_count = self._pool.get_capacity()
        return len(self._pending) < worker_count

    def _resume_job(self, job: Job, result: EpochResult | Failure | None) -> None:
        """Send `result` to `job`, or start it if that is None, and submit its next request."""
        try:
            built_run, seed, epoch, state = next(job) if result is None else job.send(result)
        except StopIteration:
            return
        digest = built_run.graph_digest
        task = EpochTask(
            self._sweep_id, self._backend, self._thread_count, digest, seed, epoch, state
        )
        self._pending[self._pool.submit(train_epoch, task)] = job, built_run, task

    def _handle_result(self, future: Future) -> None:
        """Resume the job of a completed `future`, or resubmit its task with the payload."""
        job, built_run, task = self._pending.pop(future)
        try:
            result = future.result()
        except pickle.PicklingError as error:
            result = Failure.from_exception(error)
        if not isinstance(result, PayloadRequest):
            self._resume_job(job, result)
            return
        task_with_payload = task._replace(
            experiment=self._experiment if result.needs_experiment else None,
            trainer=built_run.trainer,
            code_digest=compute_code_digest(self._experiment),
        )
        self._pending[self._pool.submit(train_epoch, task_with_payload)] = job, built_run, task
