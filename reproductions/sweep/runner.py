"""The main loop of a sweep: train each run's missing epochs, and store each as it completes."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from reproductions.common.console import log_message, propagate_interrupt
from reproductions.common.errors import Failure, InputError, check_integers
from reproductions.methods.specs import MAX_RUNS, Method
from reproductions.methods.user_code import find_return_line
from reproductions.storage.cache_key import CacheKey
from reproductions.storage.checkpoint import Checkpoint
from reproductions.storage.history import Header
from reproductions.storage.manifest import normalize_json
from reproductions.storage.runs import (
    Row,
    Run,
    build_table,
    export_tables,
    get_finished_rows,
    get_rows,
    read_records,
)
from reproductions.storage.store import Entry, ResultStore, Throttle
from reproductions.sweep.builder import RunBuilder
from reproductions.sweep.dispatcher import EpochDispatcher, EpochRequest, Job
from reproductions.sweep.epoch import BACKEND_MODES
from reproductions.sweep.executors import open_pool
from reproductions.sweep.halving import plan_rounds
from reproductions.sweep.invalidation import VERIFIED_EPOCHS, Candidate, Invalidator
from reproductions.sweep.progress import Progress, create_progress
from reproductions.sweep.resumption import find_missing_epochs, has_ended, load_checkpoint
from reproductions.sweep.sources import SourceTracker
from reproductions.sweep.verification import VerificationRun, continue_entry, verify_rows

FIRST_EXPORT_SECONDS = 10  # a sweep that takes longer also exports its table during training

type JobFactory = Callable[[Progress], Job]


@dataclass(frozen=True)
class SweepPlan:
    """The options that select a sweep's runs, their length and their executor."""

    dropouts: Sequence[str] = ("off",)
    epochs: int = 100
    seeds: int = 1  # the number of seeds
    seed: int = 0  # the first seed
    jobs: int = 1  # the number of worker processes
    scheduler: str | None = None  # the address of a Dask scheduler
    backend: str = "numba"

    def __post_init__(self) -> None:
        check_integers(epochs=self.epochs, jobs=self.jobs, seeds=self.seeds)
        check_integers(0, seed=self.seed)
        check_integers(0, **{"the last seed": int(self.seed) + self.seeds - 1})
        backend = self.backend
        if backend not in BACKEND_MODES:
            raise InputError(f"Unknown back end {backend!r}. Choose {' or '.join(BACKEND_MODES)}.")
        if not self.scheduler and importlib.util.find_spec(backend) is None:
            raise InputError(f'The {backend} back end is not installed: pip install ".[{backend}]"')
        if self.scheduler and self.jobs > 1:
            raise InputError("With --scheduler, the cluster sets the worker count. Omit --jobs.")

    def list_runs(self, methods: Sequence[Method]) -> list[Run]:
        """Return a run for each combination of method, dropout value and seed."""
        if len(methods) * len(self.dropouts) * self.seeds > MAX_RUNS:
            raise InputError(
                f"The sweep has more than {MAX_RUNS:,} runs. Split it across directories."
            )
        labels = [method.label for method in methods]
        seeds = range(self.seed, self.seed + self.seeds)
        return [Run(*values) for values in itertools.product(labels, self.dropouts, seeds)]


class SweepRunner:
    """Trains the epochs of `plan` that `store` lacks. The caller holds the directory's lock.

    `on_epoch` is called after each epoch is stored.
    """

    def __init__(
        self,
        builder: RunBuilder,
        methods: Sequence[Method],
        plan: SweepPlan,
        store: ResultStore,
        on_epoch: Callable[[], object] = lambda: None,
    ) -> None:
        self._builder = builder
        self._methods = {method.label: method for method in methods}
        self._plan = plan
        self._store = store
        self._on_epoch = on_epoch
        self._pool_context = ExitStack()
        self._dispatchers: dict[int, EpochDispatcher] = {}  # the open pool's, by its worker count
        self._periodic_export = Throttle(partial(export_tables, store), delay=FIRST_EXPORT_SECONDS)

    def complete_runs(self, runs: Sequence[Run]) -> pd.DataFrame:
        """Train the missing epochs of `runs`, and return the exported table of all current runs.

        A trial of a search trains only until successive halving drops it.
        """
        store = self._store
        _check_settings(store, self._builder)
        store.save_manifest()  # this migrates a directory of an older format
        methods, builder = list(self._methods.values()), self._builder
        invalidator = Invalidator(store, builder, methods, rebuild_header=builder.rebuild_header)
        tracker = SourceTracker(store.manifest, self._builder, invalidator)
        try:
            tracker.check_runs(runs)
            with self._pool_context:
                self._verify_candidates(invalidator)
                invalidator.report_changes()
                tracker.record_sources()
                for label, method in self._methods.items():
                    store.manifest.methods[label] = method.json_hyperparameters
                store.save_manifest()
                rounds = plan_rounds(runs, self._methods, self._plan.epochs, self._read_rows)
                for round_runs, epochs in rounds:
                    self._train_runs(round_runs, epochs)
            tracker.record_sources()  # a rule may import a file when it is first called
        finally:
            store.save_manifest()
            table = export_tables(store)
        return table

    def _verify_candidates(self, invalidator: Invalidator) -> None:
        candidates = invalidator.pop_candidates()
        jobs = [partial(self._verify_run, invalidator, candidate) for candidate in candidates]
        self._execute_jobs(jobs, VERIFIED_EPOCHS * len(jobs))

    def _read_rows(self, runs: Sequence[Run]) -> pd.DataFrame:
        return build_table(filter(None, map(self._store.get_current_entry, runs)))

    def _train_runs(self, runs: Sequence[Run], epochs: int) -> None:
        """Train `runs` up to the epoch `epochs`. Their length, for a schedule, is the plan's."""
        missing_epochs = {run: self._count_missing_epochs(run, epochs) for run in runs}
        jobs = [partial(self._train_run, run, epochs) for run in runs if missing_epochs[run]]
        if jobs and any(method.search_index is not None for method in self._methods.values()):
            log_message(f"Search round: training {len(jobs)} run(s) up to epoch {epochs}.")
        self._execute_jobs(jobs, sum(missing_epochs.values()))

    def _execute_jobs(self, jobs: Sequence[JobFactory], total_epochs: int) -> None:
        """Run `jobs` on the plan's executor. `total_epochs` sizes the progress bar."""
        if not jobs:
            return
        dispatcher = self._open_dispatcher(min(self._plan.jobs, len(jobs)))
        with create_progress(total_epochs) as progress:
            dispatcher.run_jobs(create_job(progress) for create_job in jobs)

    def _open_dispatcher(self, worker_count: int) -> EpochDispatcher:
        """Return a dispatcher for `worker_count` workers, reusing the open pool if it has those."""
        if worker_count not in self._dispatchers:
            self._pool_context.close()
            self._pool_context.callback(self._dispatchers.clear)
            pool = self._pool_context.enter_context(open_pool(worker_count, self._plan.scheduler))
            dispatcher = EpochDispatcher(pool, self._builder.experiment, self._plan.backend)
            self._dispatchers[worker_count] = dispatcher
        return self._dispatchers[worker_count]

    def _verify_run(
        self, invalidator: Invalidator, candidate: Candidate, progress: Progress
    ) -> Job:
        """Retrain the first epochs of `candidate`, and supersede it if the results differ."""
        entry, method, header, can_continue = candidate
        run = Run.from_id(header.run)
        built_run = self._builder.build_run(method, run.dropout, run.seed, header.epochs)
        verification = VerificationRun(built_run, run.seed, built_run.trainer.get_state())
        rows = get_finished_rows(entry)[:VERIFIED_EPOCHS]
        progress.start_run(run, 0, VERIFIED_EPOCHS)
        is_verified = yield from verify_rows(rows, verification)
        invalidator.record_verification(candidate, is_verified)
        if is_verified and can_continue:
            continue_entry(self._store, entry, header, verification)
        progress.finish_run(run, "verified" if is_verified else "differs")

    def _count_missing_epochs(self, run: Run, epochs: int) -> int:
        """Count the epochs of `run` that lack a row or are later than its checkpoint."""
        entry = self._store.get_current_entry(run)
        if entry is None:
            return epochs
        return len(find_missing_epochs(self._store, entry, get_finished_rows(entry), epochs))

    def _train_run(self, run: Run, epochs: int, progress: Progress) -> Job:
        """Train `run` from its checkpoint, and store a record and a checkpoint for each epoch."""
        method, store = self._methods[run.method], self._store
        try:
            with propagate_interrupt():
                built_run = self._builder.build_run(method, run.dropout, run.seed)
        except (Exception, SystemExit) as error:
            progress.start_run(run, 0, epochs)
            entry = store.select_entry(Header(run, CacheKey().bind_to(run)))
            progress.finish_run(run, self._record_failure(entry, Failure.from_exception(error)))
            return

        entry = store.select_entry(self._builder.get_header(method, run))
        rows = get_finished_rows(entry)
        last_epoch = max(len(rows), epochs)
        initial_state = built_run.trainer.get_state()
        checkpoint = load_checkpoint(store, entry, initial_state)
        if checkpoint is None or checkpoint.epoch > len(rows):
            checkpoint = Checkpoint(0, initial_state, {})
        rows = rows[: checkpoint.epoch]
        progress.start_run(run, checkpoint.epoch, last_epoch)
        has_moved = bool(rows) and any(record.move != 0 for record in read_records(store, entry))
        while len(rows) < last_epoch and not has_ended(rows):
            result = yield EpochRequest(built_run, run.seed, len(rows) + 1, checkpoint.state)
            if isinstance(result, Failure):
                progress.finish_run(run, self._record_failure(entry, result))
                return
            rows.append(self._create_row(rows, result.seconds) | result.record.row)
            checkpoint = checkpoint.advance(rows, result.state, result.weights)
            has_moved = has_moved or result.record.move != 0
            record = result.record._replace(row=rows[-1]).to_json()
            store.append_records(entry, [record], checkpoint)
            self._periodic_export.call_if_due()
            self._on_epoch()
            progress.finish_epoch(run, rows[-1])

        status = rows[-1]["status"]
        outcome = f"cost {rows[-1]['cost']:.3g}" if status == "ok" else status
        progress.finish_run(run, f"{outcome} at epoch {len(rows)}")
        if not has_moved:
            log_message(f"{run}: its weights never moved.")

    def _create_row(self, previous_rows: list[Row], seconds: float = 0.0) -> Row:
        """Return the row after `previous_rows`, with the values that a failed epoch has."""
        previous = previous_rows[-1] if previous_rows else {"epoch": 0, "seconds": 0.0}
        return {
            "epoch": previous["epoch"] + 1,
            "cost": math.nan,
            "test_accuracy": math.nan,
            "seconds": round(previous["seconds"] + seconds, 6),
            "status": "failed",
            "data": self._builder.experiment.name,
        }

    def _record_failure(self, entry: Entry, failure: Failure) -> str:
        """Append a failed row, which a later success replaces, and return the error message."""
        rows = [row for row in get_rows(entry) if row["status"] != "failed"]
        self._store.append_records(entry, [{"row": self._create_row(rows)}])
        user_rule = self._methods[Run.from_id(entry.header.run).method].user_rule
        default_location = find_return_line(user_rule.original) if user_rule else None
        return f"failed.\n{failure.format_with_source(default_location)}"


def _check_settings(store: ResultStore, builder: RunBuilder) -> None:
    """Reject settings that differ from the stored ones, and record them in the manifest otherwise.

    A setting may differ if it had and has its default value, which was edited in the source.
    """
    manifest, experiment = store.manifest, builder.experiment
    settings = normalize_json(builder.settings)
    defaults = normalize_json(experiment.defaults)
    stored = settings if manifest.settings is None else manifest.settings
    edited_defaults = {
        name: value
        for name, value in defaults.items()
        if settings[name] == value and stored.get(name) == manifest.defaults.get(name)
    }
    expected = replace(manifest, settings=stored | edited_defaults)
    expected.check_experiment(store.directory, "sweep", settings)
    if manifest.settings != settings:
        manifest.defaults = defaults
    manifest.settings = settings
    manifest.layout = experiment.layout
