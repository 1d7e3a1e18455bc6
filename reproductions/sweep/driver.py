"""A sweep from end to end: train the missing epochs, then export the figures and the summary."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from reproductions.common.errors import InputError
from reproductions.common.files import lock_directory
from reproductions.methods.search import parse_search
from reproductions.methods.specs import Method, Spec
from reproductions.problems.problem import Experiment, Problem
from reproductions.problems.user_experiment import ShuffledExperiment, UserExperiment
from reproductions.storage.runs import open_sweep
from reproductions.sweep.builder import RunBuilder
from reproductions.sweep.runner import SweepPlan, SweepRunner
from reproductions.table import RUN_COLUMNS
lazy from reproductions.analysis import report  # a worker imports this package, and draws nothing


def compare(
    methods: Sequence[Spec],
    problem: Problem | Callable[[int], Problem],
    out: Path | str,
    *,
    name: str = "your problem",
    shuffle: bool = False,
    trials: int | None = None,
    tune: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Train each of `methods` on `problem`, store and plot the results in `out`, and return them.

    Every method starts from the parameters' current values, which are left unchanged. For several
    seeds, `problem` must be a function from a seed to a `Problem`. `name` is the data's name in
    figures. `shuffle` reshuffles the examples in each epoch. `trials`, `tune` and the `options`
    (`epochs`, `seeds`, `seed`, `jobs`, `scheduler` and `backend`) are as for `descent mnist`.
    """
    plan = SweepPlan(**options)
    parsed_methods = parse_search(methods, trials, tune)
    if not callable(problem) and plan.seeds > 1:
        raise InputError("For several seeds, pass a function that makes a Problem from a seed.")
    build_problem = problem if callable(problem) else lambda _: problem
    seeds = [run.seed for run in plan.list_runs(parsed_methods)]
    experiment_class = ShuffledExperiment if shuffle else UserExperiment
    return run_sweep(experiment_class(name, build_problem, seeds), parsed_methods, Path(out), plan)


def run_sweep(
    experiment: Experiment, methods: Sequence[Method], directory: Path, plan: SweepPlan
) -> pd.DataFrame:
    """Complete the runs of `plan` in `directory`, and return their rows.

    The exported figures and summary cover all the directory's current runs, requested or not.
    """
    runs = plan.list_runs(methods)
    with lock_directory(directory):
        store = open_sweep(directory)
        builder = RunBuilder(experiment, plan.epochs, plan.backend)
        runner = SweepRunner(builder, methods, plan, store, report.create_live_export(store))
        table = runner.complete_runs(runs)
        report.export_report(table, store.manifest, directory)
    requested = pd.DataFrame(runs, columns=RUN_COLUMNS).merge(table[table["epoch"] <= plan.epochs])
    return report.attach_settings(requested, store.manifest)
