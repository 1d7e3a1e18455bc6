"""A sweep on a Boolean program: the results directory of `descent parity`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from reproductions.analysis import report
from reproductions.chain.batch import RunBatch, start_batch
from reproductions.chain.programs import Program, load_program
from reproductions.chain.records import build_row, generate_records, get_state_names
from reproductions.chain.run_graph import RuleError
from reproductions.chain.settings import Settings
from reproductions.common.console import log_message, track_progress
from reproductions.common.files import lock_directory
from reproductions.methods.specs import Method, Spec, parse_methods
from reproductions.storage.cache_key import CacheKey, RunId
from reproductions.storage.digest import compute_digest
from reproductions.storage.history import Header
from reproductions.storage.manifest import Json
from reproductions.storage.runs import Row, Run, export_tables, get_rows, open_sweep
from reproductions.storage.store import Entry, ResultStore
from reproductions.sweep.invalidation import VERIFIED_EPOCHS, Candidate, Invalidator
from reproductions.sweep.resumption import find_missing_epochs, has_ended, load_checkpoint
from reproductions.sweep.runner import SweepPlan
from reproductions.table import RUN_COLUMNS, WRONG_OUTPUTS_COLUMN


def train(
    methods: Sequence[Spec] = ("bop",),
    out: Path | str | None = None,
    *,
    program: str | Callable[..., object] = "chain",
    k: int = 128,
    epochs: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    target: str | None = None,
    epsilon: float | None = None,
    alpha: float | None = None,
    max_ent: bool = False,
) -> pd.DataFrame:
    """Run each of `methods` until it solves `program`, store and plot the rows, and return them.

    The arguments are the options of `descent parity`. A method is a SPEC, a function of
    (cost, params) that flips bits, or a tuple such as ("ste", Lion, {"lr": [0.01, 0.1]}).
    `program` may also be a function from a vector of bits to a vector of outputs. If a rule
    raises an exception, its unfinished runs end with a `failed` row, and the other methods run.
    """
    parsed_methods = parse_methods(methods, is_boolean=True)
    runs = SweepPlan(seeds=seeds, seed=seed).list_runs(parsed_methods)
    loaded_program = load_program(program)
    options = {"epsilon": epsilon, "alpha": alpha, "max_ent": int(max_ent) or None}
    sweep = _ProgramSweep(
        loaded_program,
        {"k": k, "target": target or loaded_program.default_target}
        | {name: value for name, value in options.items() if value is not None},
        epochs,
    )
    max_epochs = {m.label: sweep.get_settings(m).max_epochs for m in parsed_methods}
    with suppress(RuleError):  # an invalid program raises before anything is written
        sweep.get_template(parsed_methods[0], max_epochs[parsed_methods[0].label])

    directory = Path(out or get_default_directory(loaded_program, k, target))
    with lock_directory(directory):
        store = open_sweep(directory)
        store.manifest.check_experiment(directory, "sweep", sweep.settings)
        store.manifest.settings = sweep.settings
        store.save_manifest()  # this migrates a directory of an older format
        try:
            invalidator = Invalidator(store, sweep, parsed_methods)
            invalidator.update_entries(runs, sweep.verify_entry)
            for method in track_progress(parsed_methods):
                store.manifest.methods[method.label] = method.json_hyperparameters
                method_runs = [run for run in runs if run.method == method.label]
                try:
                    sweep.complete_runs(store, method, method_runs, max_epochs[method.label])
                except RuleError as error:
                    log_message(error.message)
                    sweep.record_failures(store, method_runs, max_epochs[method.label])
        finally:
            store.save_manifest()
            table = export_tables(store)
        report.export_report(table, store.manifest, directory)
    table = table[table["epoch"] <= table["method"].map(max_epochs)]
    requested = pd.DataFrame(runs, columns=RUN_COLUMNS).merge(table)
    return report.attach_settings(requested, store.manifest)


def get_default_directory(program: Program, k: int, target: str | None) -> Path:
    """Return the output directory to use if `out` isn't given, such as results/chain-k128."""
    suffix = "" if target in (None, program.default_target) else f"-{target}"
    return Path("results", f"{re.sub(r'\W+', '-', program.name)}-k{k}{suffix}")


class _ProgramSweep:
    """Builds and trains the runs of `program`.

    `options` are arguments of `Settings.of`, and `epochs` is the requested length, if any.
    """

    def __init__(self, program: Program, options: Json, epochs: int | None) -> None:
        self._epochs = epochs
        self._program = program
        self._options = options
        self.settings = {"program": program.name} | options | {"k": int(options["k"])}
        self._data_name = f"{program.name}, k = {options['k']:,}"
        if options["target"] != program.default_target:
            self._data_name += f", {options['target']} targets"
        self._templates: dict[tuple[str, int], Header] = {}
        self._last_batch: RunBatch | None = None

    def get_settings(self, method: Method, epochs: int | None = None) -> Settings:
        return Settings.of(method.label, max_epochs=epochs or self._epochs, **self._options)

    def _start_batch(self, method: Method, epochs: int, seeds: Sequence[int]) -> RunBatch:
        """Return a batch at epoch 0. It is the previous one, if that has the same graphs."""
        batch, task = self._last_batch, self.get_settings(method, epochs).build_task(self._program)
        if batch and (batch.method.label, batch.task) == (method.label, task):
            batch.reset(seeds)
        else:
            batch = self._last_batch = start_batch(method, task, seeds)
        return batch

    def get_template(self, method: Method, epochs: int) -> Header:
        """Return the header that the seeds of `method` share, with a key that isn't yet bound."""
        if (method.label, epochs) not in self._templates:
            batch = self._start_batch(method, epochs, [0])
            key = batch.compute_key()
            key = replace(
                key,
                data=compute_digest(self.settings).text,
                rule=compute_digest(key.rule, method.json_hyperparameters).text,
                code=compute_digest(key.code, generate_records).text,
            )
            self._templates[method.label, epochs] = Header(
                (),
                key,
                self.settings,
                spec=method.spec,
                hyperparameters=method.json_hyperparameters,
                epochs=epochs,
                state_names=get_state_names(batch.get_state()),
            )
        return self._templates[method.label, epochs]

    def build_header(self, method: Method, run: RunId, epochs: int | None) -> Header:
        template = self.get_template(method, self.get_settings(method, epochs).max_epochs)
        return replace(template, run=run, key=template.key.bind_to(run), seed0_key=template.key)

    def compute_shared_key(self, run: RunId) -> CacheKey:
        (any_method,) = parse_methods(["bop"], is_boolean=True)
        return replace(self.get_template(any_method, epochs=1).key, name="", rule="")

    def verify_entry(self, candidate: Candidate) -> bool:
        """Return whether the entry's last row reproduces or, with the same graphs, an early one."""
        entry, method, header, _ = candidate
        row_count = VERIFIED_EPOCHS + 1 if candidate.has_same_graphs else None
        stored = _get_trained_rows(entry)[:row_count][-1]
        batch = self._start_batch(method, header.epochs, [Run.from_id(header.run).seed])
        batch.advance(stored["epoch"])
        row = build_row(batch.observe(), 0)
        return all(
            np.isclose(row[name], stored[name], rtol=1e-4, atol=1e-3, equal_nan=True)
            for name in ("cost", WRONG_OUTPUTS_COLUMN)
        ) and (row["epoch"], row["status"]) == (stored["epoch"], stored["status"])

    def complete_runs(
        self, store: ResultStore, method: Method, runs: Sequence[Run], epochs: int
    ) -> None:
        """Train the missing epochs of `runs`. Those that lack the same epochs share batches."""
        entries = {
            run.seed: store.select_entry(self.build_header(method, run, epochs)) for run in runs
        }
        export_if_due = report.create_live_export(store)
        seeds_by_range = defaultdict(list)
        for seed, entry in entries.items():
            if missing := find_missing_epochs(store, entry, _get_trained_rows(entry), epochs):
                seeds_by_range[missing.start, missing.stop].append(seed)
        for (first_epoch, last_epoch), seeds in seeds_by_range.items():
            for batch_seeds in self.get_settings(method, epochs).split_seeds(seeds):
                batch = self._start_batch(method, epochs, batch_seeds)
                batch_entries = [entries[seed] for seed in batch_seeds]
                self._train_batch(
                    store, batch, batch_entries, first_epoch, last_epoch, export_if_due
                )

    def record_failures(self, store: ResultStore, runs: Sequence[Run], epochs: int) -> None:
        """Append a failed row, which a later success replaces, to each unfinished run."""
        for run in runs:
            empty_header = Header(run, CacheKey().bind_to(run))
            entry = store.get_current_entry(run) or store.select_entry(empty_header)
            rows = _get_trained_rows(entry)
            epoch, seconds = (rows[-1]["epoch"] + 1, rows[-1]["seconds"]) if rows else (0, 0.0)
            if epoch <= epochs and not has_ended(rows):
                row = {"epoch": epoch, "cost": np.nan, WRONG_OUTPUTS_COLUMN: np.nan}
                row |= {"status": "failed", "seconds": seconds, "data": self._data_name}
                store.append_records(entry, [{"row": row}])

    def _train_batch(
        self,
        store: ResultStore,
        batch: RunBatch,
        entries: Sequence[Entry],
        first_epoch: int,
        last_epoch: int,
        export_if_due: Callable[[], None],
    ) -> None:
        """Train from the checkpoints of `entries`, or from the start if they are unusable."""
        seconds = [0.0] * len(entries)
        run_state = {name: value[0] for name, value in batch.get_state().items()}
        checkpoints = (load_checkpoint(store, entry, run_state) for entry in entries)
        states = [checkpoint.state for checkpoint in checkpoints if checkpoint]
        if first_epoch and len(states) == len(entries):
            batch.set_state({name: np.stack([s[name] for s in states]) for name in run_state})
            seconds = [
                next(row["seconds"] for row in reversed(entry.rows) if row["epoch"] == first_epoch)
                for entry in entries
            ]
        last_rows = [row for entry in entries for row in get_rows(entry)[-1:]]
        failed_epochs = [row["epoch"] for row in last_rows if row["status"] == "failed"]
        for index, record, checkpoint in generate_records(batch, last_epoch, failed_epochs):
            total_seconds = round(seconds[index] + record.row["seconds"], 6)
            record.row.update(seconds=total_seconds, data=self._data_name)
            store.append_records(entries[index], [record.to_json()], checkpoint)
            export_if_due()


def _get_trained_rows(entry: Entry) -> list[Row]:
    return [row for row in get_rows(entry) if row["status"] != "failed"]
