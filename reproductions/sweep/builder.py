"""Builds the graphs of an experiment's runs, and computes the cache key of each."""

import functools
import uuid
from contextlib import suppress
from typing import NamedTuple

import pytensor

from reproductions.methods.specs import Method
from reproductions.methods.step_builder import build_step
from reproductions.problems.problem import Experiment
from reproductions.storage.cache_key import CacheKey, RunId
from reproductions.storage.digest import Digest, compute_digest
from reproductions.storage.history import Header
from reproductions.storage.manifest import normalize_json
from reproductions.storage.runs import Run
from reproductions.sweep.epoch import train_epoch
from reproductions.sweep.trainer import Trainer
from symbolic.graph.variables import as_list


class BuiltRun(NamedTuple):
    """A run's uncompiled trainer and its cache key."""

    trainer: Trainer
    key: CacheKey
    # Equal for runs that differ only in their state, and so can share compiled functions.
    graph_digest: str


class RunBuilder:
    """Builds the runs of one command, in which a label always denotes the same method."""

    def __init__(self, experiment: Experiment, epochs: int = 1, backend: str = "numba") -> None:
        self.experiment = experiment
        self.epochs = epochs
        self.settings = experiment.settings | {"backend": backend}
        self._nonce = uuid.uuid4().hex
        self._code_digest = compute_digest(train_epoch, type(experiment))
        self._get_shared_digests = functools.cache(self._compute_shared_digests)
        self._get_data_digest = functools.cache(self._compute_data_digest)
        self._headers: dict[tuple[Run, int], Header] = {}

    def build_run(
        self, method: Method, dropout: str, seed: int, epochs: int | None = None
    ) -> BuiltRun:
        """Return a new graph of the run. `epochs`, its length, defaults to `self.epochs`."""
        run = Run(method.label, dropout, seed)
        epochs = epochs or self.epochs
        _, batch_count = self._get_data_digest(seed)
        # PyTensor records a stack trace for each variable. It is needed only to name the unnamed
        # state variables of a user's rule.
        trace_depth = pytensor.config.traceback__limit if method.user_rule else 0
        with pytensor.config.change_flags(traceback__limit=trace_depth):
            problem = self.experiment.build_problem(seed, dropout == "on")
            step = build_step(method, problem, total_steps=epochs * batch_count)

        state = list(step.variables.values())
        graph = compute_digest(step.list_cache_key_parts(), slots=[*step.problem.inputs, *state])
        initial_values = [variable.get_value(borrow=True) for variable in state]
        parts = self._get_shared_digests(dropout, seed)
        key = CacheKey.compute(run, self._nonce, rule=(graph, initial_values), **parts)
        self._headers[run, epochs] = Header(
            run,
            key,
            normalize_json(self.settings),
            spec=method.spec,
            hyperparameters=method.json_hyperparameters,
            epochs=epochs,
            state_names=step.get_recorded_names(),
            seed0_key=self._get_seed0_key(method, dropout, epochs) if seed else key,
        )

        compiled = compute_digest(graph, parts["metrics"], list(step.weights))
        # Restoring the shared variables wouldn't reset state that is held in the user's code.
        can_share = not (compiled.has_user_code or compiled.is_uncacheable)
        return BuiltRun(Trainer(step), key, compiled.text if can_share else uuid.uuid4().hex)

    def get_header(self, method: Method, run: Run, epochs: int | None = None) -> Header:
        """Return the header from the latest build of `run`. Build it only if there is none."""
        epochs = epochs or self.epochs
        if (run, epochs) not in self._headers:
            self.build_run(method, run.dropout, run.seed, epochs)
        return self._headers[run, epochs]

    def build_header(self, method: Method, run: RunId, epochs: int | None) -> Header:
        """Return `get_header` for a stored `run`."""
        return self.get_header(method, Run.from_id(run), epochs)

    def rebuild_header(self, method: Method, run: RunId, epochs: int | None) -> Header:
        """Return the header from a new build of `run`."""
        run = Run.from_id(run)
        self.build_run(method, run.dropout, run.seed, epochs)
        return self.get_header(method, run, epochs)

    def compute_shared_key(self, run: RunId) -> CacheKey:
        """Return a cache key with only the parts that don't depend on the method."""
        _, dropout, seed = Run.from_id(run)
        return CacheKey.compute((), self._nonce, **self._get_shared_digests(dropout, seed))

    def _get_seed0_key(self, method: Method, dropout: str, epochs: int) -> CacheKey:
        with suppress(Exception):  # a user's problem need not accept seed 0
            return self.get_header(method, Run(method.label, dropout, 0), epochs).key
        return CacheKey()

    def _compute_shared_digests(self, dropout: str, seed: int) -> dict[str, Digest]:
        """Return the digests that all methods share, by the name of their `CacheKey` field."""
        problem = self.experiment.build_problem(seed, dropout == "on")
        params = as_list(problem.params)
        updates = problem.collect_updates()
        state = list(dict.fromkeys([*params, *updates]))
        slots = [*problem.inputs, *state]
        initial_values = [variable.get_value(borrow=True) for variable in state]
        data_digest, _ = self._get_data_digest(seed)
        graph = compute_digest(problem.cost, updates, len(params), initial_values, slots=slots)
        return {
            "problem": graph,
            "data": data_digest,
            "metrics": compute_digest(problem.get_evaluation_metrics(), slots=slots),
            "code": self._code_digest,
        }

    def _compute_data_digest(self, seed: int) -> tuple[Digest, int]:
        """Return the digest of the data, and the number of batches in an epoch.

        Only the first epoch's batches are hashed. The key also covers the code that generates the
        later ones.
        """
        batches = [compute_digest(*batch) for batch in self.experiment.iterate_minibatches(seed, 1)]
        data_digest = compute_digest(self.settings, batches, *self.experiment.get_splits(seed))
        return data_digest, len(batches)
