"""Run a script once for each method and seed that a results directory lacks."""

import io
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd

from reproductions.analysis import report
from reproductions.common.console import log_message
from reproductions.common.errors import Failure, InputError, check_integers
from reproductions.common.files import lock_directory
from reproductions.methods.adapter import UpdateMap, build_updates
from reproductions.methods.specs import Method, parse_methods
from reproductions.recording.cache_keys import compute_problem_digest, compute_rule_digest
from reproductions.recording.input_files import InputFiles
from reproductions.recording.recorder import Recorder
from reproductions.recording.run_writer import IS_LAST, RunWriter, is_complete
from reproductions.recording.substitution import ScriptRule
from reproductions.recording.training_function import Selection, Training, describe_function
from reproductions.scripts.file_rollback import roll_back_files
from reproductions.scripts.observer import StopScript
from reproductions.scripts.script import Script
from reproductions.scripts.seeding import seed_generators
from reproductions.storage.cache_key import CacheKey, RunId
from reproductions.storage.digest import Digest, compute_digest
from reproductions.storage.exports import compute_checksum
from reproductions.storage.history import Header
from reproductions.storage.manifest import Json
from reproductions.storage.runs import (
    Record,
    Row,
    Run,
    export_tables,
    get_finished_rows,
    open_sweep,
)
from reproductions.storage.store import ResultStore
from reproductions.sweep.invalidation import VERIFIED_EPOCHS, Candidate, Invalidator
from reproductions.sweep.verification import PERTURBATION_COUNT, is_row_reproduced, perturb_state
from reproductions.table import RUN_COLUMNS

OWN_RULE = "script"  # the SPEC and the label of the script's own rule


class _OwnMethod(Method):
    """The script's own rule, which isn't one of the built-in rules."""

    uses_total_steps = False


_OWN_METHOD = _OwnMethod(OWN_RULE, OWN_RULE, {}, None)


@dataclass(frozen=True)
class RecordingPlan:
    """The options of a recording. Without `epochs`, each run lasts until the script ends."""

    epochs: int | None = None
    steps_per_epoch: int | None = None
    seeds: int = 1  # the number of seeds
    seed: int = 0  # the first seed
    selection: Selection = field(default_factory=Selection)

    def __post_init__(self) -> None:
        counts = {"epochs": self.epochs, "steps_per_epoch": self.steps_per_epoch}
        check_integers(seeds=self.seeds, **{k: n for k, n in counts.items() if n is not None})
        if not 0 <= self.seed <= 2**32 - self.seeds:
            raise InputError(f"seed is {self.seed}; expected seeds from 0 to 2³² − 1.")


def record_script(
    script: Script, specs: Sequence[str], directory: Path, plan: RecordingPlan
) -> pd.DataFrame:
    """Complete the runs of `script` under `specs` in `directory`, and return their rows."""
    methods = _parse_script_methods(specs or [OWN_RULE], plan)
    seeds = range(plan.seed, plan.seed + plan.seeds)
    runs = [Run(label, "off", seed) for seed in seeds for label in methods]
    directory = directory.absolute()  # the script may change the working directory
    mpl.use("agg")  # so that the script's `show` doesn't block
    with lock_directory(directory):
        store = open_sweep(directory)
        table = ScriptRunner(script, methods, plan, store).complete_runs(runs)
        report.export_report(table, store.manifest, directory)
    table = table[table["epoch"] <= (plan.epochs or math.inf)]
    return pd.DataFrame(runs, columns=RUN_COLUMNS).merge(table)


def _parse_script_methods(specs: Sequence[str], plan: RecordingPlan) -> dict[str, Method]:
    """Return the methods by label."""
    methods: dict[str, Method] = {OWN_RULE: _OWN_METHOD} if OWN_RULE in specs else {}
    other_specs = [spec for spec in specs if spec != OWN_RULE]
    for method in parse_methods(other_specs) if other_specs else []:
        if method.representation:
            raise InputError(f"{method.name} needs binary weights, but a script has its own model.")
        if method.uses_total_steps and not (plan.epochs and plan.steps_per_epoch):
            raise InputError(
                f"{method.name} depends on the run's length. Give --epochs and --steps-per-epoch."
            )
        methods[method.label] = method
    return methods


@contextmanager
def _discard_output() -> Iterator[None]:
    """Hide a script's stdout and undo its changes to files, in a check or a verification."""
    with roll_back_files(), redirect_stdout(io.StringIO()):
        yield


class ScriptRunner:
    """Executes `script` for the runs that `store` lacks. The caller holds the directory's lock.

    The cache keys depend on the script's graphs. So if a seed has stored runs, a first execution
    checks them at its first step, and stops there.
    """

    def __init__(
        self, script: Script, methods: dict[str, Method], plan: RecordingPlan, store: ResultStore
    ) -> None:
        self._script = script
        self._methods = methods
        self._invalidator = Invalidator(store, self, [_OWN_METHOD, *methods.values()])
        self._plan = plan
        self._store = store
        self._nonce = uuid.uuid4().hex
        self._export_if_due = report.create_live_export(store)
        self._logged_messages: set[str] = set()
        self._problem_digests: dict[int, Digest] = {}  # by seed
        self._pending_runs: list[Run] = []
        self._settings: Json = {
            "script": script.path.name,
            "arguments": list(script.arguments),
            "data": script.dataset.name if script.dataset else None,
            "dtype": script.dtype,
            "python": script.python,
            "steps_per_epoch": plan.steps_per_epoch,
        }

    def complete_runs(self, runs: Sequence[Run]) -> pd.DataFrame:
        """Execute the missing `runs`, and return the exported table of all current runs."""
        store = self._store
        entries = [*store.list_current_entries(), *store.list_superseded_entries()]
        if any(entry.has_results for entry in entries):
            manifest = replace(store.manifest, settings=store.manifest.settings or {})
            manifest.check_experiment(store.directory, "sweep", self._settings)
        self._stored_runs = list(map(Run.from_id, store.manifest.list_runs()))
        self._pending_runs = list(runs)
        try:
            for seed in dict.fromkeys(run.seed for run in [*runs, *self._stored_runs]):
                self._seed = seed
                self._complete_seed()
        finally:
            if self._problem_digests:
                store.save_manifest()
                table = export_tables(store)
        return table

    def _complete_seed(self) -> None:
        """Check the stored runs of the current seed, and execute its missing runs."""
        if any(run.seed == self._seed for run in self._stored_runs):
            with _discard_output():
                self._execute_script(is_check=True)
            self._invalidator.verify_candidates(self._verify_entry)
            self._invalidator.report_changes()
        while self._find_missing_run():
            self._execute_script()

    def _find_missing_run(self) -> Run | None:
        """Return the first pending run of the current seed that isn't complete, if any."""
        for run in self._pending_runs:
            entry = self._store.get_current_entry(run)
            if run.seed == self._seed and not is_complete(entry, self._plan.epochs):
                return run
        return None

    def _execute_script(self, is_check: bool = False) -> None:
        """Execute the script as the next missing run or, if `is_check`, to its first step."""
        plan = self._plan
        self._next_run = None if is_check else self._find_missing_run()
        self._files = InputFiles(self._script.path)
        self._has_started = False
        self._writer: RunWriter | None = None
        self._recorder = recorder = Recorder(
            plan.selection, plan.epochs, plan.steps_per_epoch, self._start_run, self._store_epoch
        )
        try:
            with mpl.rc_context(), self._files.track():
                replace(self._script, seed=self._seed).run(recorder)
        except (InputError, SystemExit) as error:
            if self._writer is None:
                raise
            if not recorder.has_diverged():  # a script may raise an error when its cost is NaN
                self._writer.append_failure(
                    f"The script called sys.exit({error.code!r})."
                    if isinstance(error, SystemExit)
                    else error.message
                )
                return
        if not self._has_started:
            raise InputError(self._explain_missing_training())
        if self._writer:
            recorder.end_epoch()
            self._writer.finish_run(has_script_ended=not recorder.is_stopped)

    def _start_run(self, training: Training) -> None:
        """Give the script, which is about to take its first step, the next pending method."""
        self._has_started = True
        self._training = training
        self._early_paths = set(self._files.checksums)
        digest = compute_problem_digest(training)
        if self._seed not in self._problem_digests:
            self._check_runs(digest)
        if digest.text != self._problem_digests[self._seed].text:
            raise InputError(
                "The script's initial weights or first batch differ from one run to the next, so "
                "the methods can't be compared. It may seed from the clock, or load saved weights."
            )
        if (run := self._next_run) is None:
            raise StopScript
        self._pending_runs.remove(run)
        log_message(f"Running {self._script.path.name} with {run.method}, seed {run.seed}.")
        method, header = self._methods[run.method], Header(run, CacheKey().bind_to(run))
        try:
            header = self.build_header(method, run, None) or header
            self._replace_rule(method, header.epochs)
        except (Exception, SystemExit) as error:  # such as a graph that has an input of its own
            message = Failure.from_exception(error).format_with_source()
            self._open_writer(header).append_failure(message)
            raise StopScript from error
        header = replace(header, state_names=self._recorder.select_state(training))
        self._writer = self._open_writer(header)

    def _replace_rule(self, method: Method, epochs: int) -> None:
        if method is not _OWN_METHOD:
            rule = self._find_rule()
            self._log_once(
                f"Each method replaces the updates of {rule.describe_parameters()}, including any "
                "weight decay, clipping or norm constraint in them."
            )
            rule.replace_updates(self._build_updates(rule, method, epochs))

    def _check_runs(self, problem_digest: Digest) -> None:
        """Compute the digests that the runs of this seed share, and check the stored runs."""
        store = self._store
        if self._methods.keys() - {OWN_RULE}:
            self._find_rule()  # an ambiguity is no failure of one method
        self._problem_digests[self._seed] = problem_digest
        self._shared_parts: dict[str, object] = {
            "problem": problem_digest,
            "data": self._list_input_checksums(),
            "code": compute_digest(Recorder, ScriptRule, Script),
        }
        store.manifest.settings = self._settings
        data_digest = self.compute_shared_key(()).data
        for run in (run for run in self._stored_runs if run.seed == self._seed):
            # Unlike digests of graphs, the checksums of files are comparable between releases.
            if (key := store.manifest.keys.get(run)) and key.data != data_digest:
                self._invalidator.supersede_run(run, "the script, or a file that it reads, changed")
            self._invalidator.check_run(run, is_requested=run in self._pending_runs)
        for label, method in self._methods.items():
            store.manifest.methods[label] = method.json_hyperparameters

    def compute_shared_key(self, run: RunId) -> CacheKey:
        return CacheKey.compute((), self._nonce, **self._shared_parts)

    def build_header(self, method: Method, run: RunId, epochs: int | None) -> Header | None:
        """Return the header of `run`, or None if the options leave the script's rule ambiguous."""
        epochs = epochs or self._plan.epochs or 0
        updates = self._training.function.updates
        if method is not _OWN_METHOD:
            try:
                rule = self._find_rule()
            except InputError:
                return None
            updates = self._build_updates(rule, method, epochs)
        rule_digest = compute_rule_digest(self._training, updates)
        return Header(
            run,
            CacheKey.compute(run, self._nonce, rule=rule_digest, **self._shared_parts),
            self._settings,
            spec=method.spec,
            hyperparameters=method.json_hyperparameters,
            epochs=epochs,
        )

    def _verify_entry(self, candidate: Candidate) -> bool:
        """Return whether the script reproduces the first epochs of the candidate's entry."""
        stored_rows = get_finished_rows(candidate.entry)[:VERIFIED_EPOCHS]
        rows = self._replay_run(candidate, len(stored_rows))
        if [row["status"] for row in rows] != [row["status"] for row in stored_rows]:
            return False
        if stored_rows[-1].get(IS_LAST) and self._recorder.is_stopped:
            return False  # the script now has more epochs
        rng = np.random.default_rng(0)
        perturbed_rows: list[list[Row]] = []
        for row in stored_rows:
            while not is_row_reproduced(row, row["epoch"], rows, perturbed_rows):
                if len(perturbed_rows) == PERTURBATION_COUNT:
                    return False
                perturbed_rows.append(self._replay_run(candidate, len(rows), rng))
        return True

    def _replay_run(
        self, candidate: Candidate, epochs: int, rng: np.random.Generator | None = None
    ) -> list[Row]:
        """Return the rows of `epochs` epochs, which aren't stored. `rng` perturbs the state."""

        def start_run(training: Training) -> None:
            self._training = training
            self._replace_rule(candidate.method, candidate.header.epochs)
            self._recorder.select_state(training)
            if rng:
                state = {v: v.get_value() for f in training.functions for v in f.updates}
                for variable, value in perturb_state(state, rng).items():
                    variable.set_value(value)

        plan = self._plan
        records: list[Record] = []
        self._recorder = Recorder(
            plan.selection, epochs, plan.steps_per_epoch, start_run, records.append
        )
        with _discard_output(), mpl.rc_context(), suppress(InputError, SystemExit):
            replace(self._script, seed=self._seed).run(self._recorder)
        self._recorder.end_epoch()
        return [record.row for record in records]

    def _find_rule(self) -> ScriptRule:
        return ScriptRule(self._training, self._plan.selection.params)

    def _build_updates(self, rule: ScriptRule, method: Method, epochs: int) -> UpdateMap:
        with seed_generators(self._seed):  # so that the script's generators don't advance
            total_steps = (epochs or 1) * (self._plan.steps_per_epoch or 1)
            return build_updates(method, rule.cost, rule.params, total_steps)

    def _open_writer(self, header: Header) -> RunWriter:
        dataset = self._script.dataset
        name = self._script.path.name
        return RunWriter(self._store, header, f"{dataset.name}, in {name}" if dataset else name)

    def _list_input_checksums(self) -> list[str]:
        """Return checksums of the data set and of the script's files, for a cache key.

        A file that the script reads after its first step is known only from an earlier run. It is
        included if it differs from when it was first read, so that it leaves that run's key valid.
        """
        checksums = list(self._files.checksums.values())
        for path, first_checksum in self._store.manifest.sources.get(OWN_RULE, {}).items():
            if (checksum := compute_checksum(Path(path))) != first_checksum:
                checksums.append(checksum)
        return [*checksums, self._script.dataset.digest if self._script.dataset else ""]

    def _store_epoch(self, record: Record) -> None:
        assert self._writer is not None
        if record.row["epoch"] == 1:
            self._log_once(self._recorder.describe_epoch(len(record.steps)))
        late_files = self._store.manifest.sources.setdefault(OWN_RULE, {})
        for path in sorted(self._files.checksums.keys() - self._early_paths - late_files.keys()):
            late_files[path] = self._files.checksums[path]
        self._writer.append_epoch(record)
        self._export_if_due()

    def _explain_missing_training(self) -> str:
        choice = self._plan.selection.function
        names = ", ".join(map(describe_function, self._recorder.functions))
        return (
            f"{self._script.path.name} called no training function"
            f"{f' that matches --function {choice}' if choice else ''}. That is one with updates "
            f"and a scalar output, the cost. It compiled: {names or 'no function'}."
        )

    def _log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            log_message(message)
