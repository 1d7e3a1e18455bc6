"""After a kill or a failed write at any point, repeating a command gives the same results."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pandas.testing import assert_frame_equal

from reproductions.analysis.pooling import append_superseded_runs, read_directories
from reproductions.chain import table as parity
from reproductions.chain.plan import build_plan
from reproductions.common.errors import InputError
from reproductions.storage import measurement, store
from reproductions.storage.runs import export_tables, open_sweep
from reproductions.sweep import Problem, compare
from reproductions.table import read_table
from reproductions.trained import trained

DATA = Path(__file__).parents[2] / "data"
INITIAL = Path("initial")  # each interrupted command runs in a copy of this directory
parametrize_fault = pytest.mark.parametrize("fault", ["kill", "failed write"])


class SimulatedKill(BaseException):
    pass


@pytest.fixture(autouse=True)
def initial_directory(fast_store, monkeypatch, no_report):
    monkeypatch.setattr(store, "MAX_UNSAVED_SECONDS", 0)  # flush after every epoch
    INITIAL.mkdir()


class FaultInjector:
    """Makes the file operation at `fault_index` fail.

    After a kill, every later operation also fails. A failed write is a single error. In both cases,
    a file that wasn't yet synced loses its last bytes.

    An atomic write has three operations: open a temporary file, sync it, and rename it. A fault in
    any of them leaves the destination unchanged, so only the sync counts, unless `is_exhaustive`.
    """

    def __init__(self, fault, fault_index, is_exhaustive):
        self.fault = fault
        self.fault_index = fault_index
        self.is_exhaustive = is_exhaustive
        self.has_fired = False
        self._counter = itertools.count()

    def install(self, monkeypatch):
        path_open, path_replace, path_unlink = Path.open, Path.replace, Path.unlink

        def fsync(descriptor):
            if self._should_fail():
                os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 9))
                self._raise_fault()

        def open_path(path, mode="r", *args, **kwargs):
            if mode not in ("r", "rb") and self._should_fail(path):
                self._raise_fault()
            return path_open(path, mode, *args, **kwargs)

        def replace_path(path, target):
            if self._should_fail(path):
                self._raise_fault()
            return path_replace(path, target)

        def unlink_path(path, missing_ok=False):
            if path.exists() and self._should_fail(path):
                self._raise_fault()
            return path_unlink(path, missing_ok)

        monkeypatch.setattr(os, "fsync", fsync)
        monkeypatch.setattr(Path, "open", open_path)
        monkeypatch.setattr(Path, "replace", replace_path)
        monkeypatch.setattr(Path, "unlink", unlink_path)

    def _should_fail(self, path=None):
        if self.has_fired:
            return self.fault == "kill"
        if path and path.suffix == ".partial" and not self.is_exhaustive:
            return False
        return next(self._counter) == self.fault_index

    def _raise_fault(self):
        self.has_fired = True
        raise SimulatedKill if self.fault == "kill" else OSError(errno.ENOSPC, "No space")


def interrupt_at_each_operation(command, fault, is_exhaustive=False):
    """For each file operation of `command`, yield a copy of INITIAL in which it failed there."""
    for fault_index in itertools.count():
        directory = Path(shutil.copytree(INITIAL, f"copy{fault_index}"))
        injector = FaultInjector(fault, fault_index, is_exhaustive)
        with pytest.MonkeyPatch.context() as monkeypatch:
            injector.install(monkeypatch)
            try:
                command(directory)
            except SimulatedKill, OSError:
                assert injector.has_fired
            else:
                assert not injector.has_fired, "the error was swallowed"
                assert fault_index > 2
                return
        yield directory


def train_scaling_rule(factor, epochs, directory):
    """Train a rule that multiplies the weight by `factor`, and return its rows."""

    def Rule(cost, params):
        return [(params[0], params[0] * factor)]

    w = pytensor.shared(np.ones(1), name="w")
    return compare([Rule], Problem((w**2).sum(), w), directory, epochs=epochs)


def assert_recovers(factor, epochs, directory):
    """Repeat the command, and compare every stored result with its closed form."""
    expected = [factor ** (2 * epoch) for epoch in range(epochs)]
    assert train_scaling_rule(factor, epochs, directory)["cost"].tolist() == expected
    assert read_table(directory / "results.csv")["cost"].tolist() == expected
    run = trained(directory)
    assert (run.epoch, run.weights["w"]) == (epochs, factor**epochs)
    assert run.steps["cost"].tolist() == expected
    assert not (directory / "backup").exists()


def assert_weights_match_rows(directory):
    """Check that `trained` either rejects the directory or returns the last epoch's weights."""
    try:
        run, rows = trained(directory), read_directories([directory])
    except InputError:
        return
    assert run.epoch == len(rows)


@parametrize_fault
@pytest.mark.parametrize("start", ["empty", "shorter", "no checkpoint", "no history", "release"])
def test_sweep_recovers(start, fault, set_release):
    if start == "release":
        train_scaling_rule(0.5, 3, INITIAL)
        set_release("99")
    elif start != "empty":
        train_scaling_rule(0.5, 1, INITIAL)
    if deleted := {"no checkpoint": "runs", "no history": "history"}.get(start):
        shutil.rmtree(INITIAL / deleted)
    epochs = 3 if start == "release" else 2

    def train(directory):
        return train_scaling_rule(0.5, epochs, directory)

    for directory in interrupt_at_each_operation(train, fault, is_exhaustive=start == "shorter"):
        assert_weights_match_rows(directory)
        if start == "no history":  # the table has no record of the steps
            assert train(directory)["cost"].tolist() == [1, 0.25]
            assert trained(directory).weights["w"] == 0.25
        else:
            assert_recovers(0.5, epochs, directory)
        assert not (directory / "earlier").exists()


@pytest.mark.parametrize("factors", [[0.5, 0.25], [0.25, 0.5, 0.25]], ids=["edit", "undo"])
def test_kill_after_edit_keeps_both_versions(factors):
    *old_factors, new_factor = factors
    for factor in old_factors:
        old_rows = train_scaling_rule(factor, 1, INITIAL)

    def train_new_version(directory):
        train_scaling_rule(new_factor, 1, directory)

    for directory in interrupt_at_each_operation(train_new_version, "kill"):
        # Equal seconds show that the old version wasn't trained again.
        assert_frame_equal(train_scaling_rule(old_factors[-1], 1, directory), old_rows)
        assert_recovers(new_factor, 1, directory)


def build_regression(initial_weight):
    w = pytensor.shared(np.array([float(initial_weight)]), name="w")
    x, y = pt.dvectors(2)
    return Problem(((w[0] * x - y) ** 2).mean(), w, [x, y], [([1.0, -1.0], [3.0, -3.0])] * 2)


def read_all_versions(directory):
    table = append_superseded_runs(read_directories([directory], steps=True), [directory], True, [])
    return table.drop(columns="run_key")


def migrate_sweep(directory):
    export_tables(open_sweep(directory))


@pytest.mark.parametrize("fixture", ["format3/compare", "format4/compare", "table only"])
def test_kill_during_migration(fixture):
    if fixture == "table only":
        compare(["sgd"], lambda seed: build_regression(seed + 1), INITIAL, seeds=2, epochs=2)
        compare(["sgd"], build_regression, INITIAL, seeds=2, epochs=2)
        shutil.rmtree(INITIAL / "history")
    else:
        shutil.copytree(DATA / fixture, INITIAL, dirs_exist_ok=True)
    rows = read_all_versions(INITIAL)
    weights = trained(INITIAL, "sgd", seed=1).weights
    assert rows["source"].nunique() == 2

    for directory in interrupt_at_each_operation(migrate_sweep, "kill"):
        assert_frame_equal(read_all_versions(directory), rows)
        migrate_sweep(directory)
        assert_frame_equal(read_all_versions(directory), rows)
        assert trained(directory, "sgd", seed=1).weights == weights


@parametrize_fault
def test_parity_table_recovers(fault):
    shutil.copytree(DATA / "format4/parity-edited", INITIAL, dirs_exist_ok=True)
    jobs = build_plan(methods=["bop"], sizes=[4], seeds=5)

    def complete_table(directory):
        return parity.complete(directory, jobs=jobs)

    expected = complete_table(Path("uninterrupted"))
    for directory in interrupt_at_each_operation(complete_table, fault):
        assert len(parity.read(directory)) >= 4
        assert_frame_equal(complete_table(directory), expected)
        assert len((directory / "earlier/runs.csv").read_text().splitlines()) == 1 + 4


@parametrize_fault
def test_measurement_recovers(fault):
    source = DATA / "format4/banana-edited"
    shutil.copytree(source, INITIAL, dirs_exist_ok=True)
    settings = measurement.read_settings(source)
    dtypes = {"cost": "float64"}
    old_table = measurement.read_table(source, "costs", dtypes)
    new_tables = {"costs": old_table[:2]}

    def measure(directory):
        measurement.measure_if_needed(directory, "banana", settings, 0, new_tables.copy)

    for directory in interrupt_at_each_operation(measure, fault, is_exhaustive=True):
        assert len(measurement.read_table(directory, "costs", dtypes)) in (2, len(old_table))
        measure(directory)
        assert len((directory / "costs.csv").read_text().splitlines()) == 1 + 2
        for generation, original in (1, source / "earlier/1"), (2, source):
            exported = directory / f"earlier/costs-{generation}.csv"
            assert exported.read_bytes() == (original / "costs.csv").read_bytes()
