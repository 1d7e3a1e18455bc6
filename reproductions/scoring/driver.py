"""The suite from end to end: select hyperparameters, score each rule, and export the report."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from plots.suite import BASELINE, METHOD, SECOND_BASELINE
from reproductions.analysis import scores
from reproductions.common.errors import InputError, check_integers
from reproductions.common.files import lock_directory
from reproductions.data import load
from reproductions.methods.specs import Method, Spec, parse_methods
from reproductions.problems.groups import HELD_OUT
from reproductions.problems.suite import SuiteProblem, get_suite_problems
from reproductions.scoring.folder import COST_COLUMNS, KIND, SuiteResults, draw, read, save_results
from reproductions.scoring.page import PAGE_NAME, format_page
from reproductions.scoring.problem_selection import ProblemSpec, select_problems
from reproductions.scoring.trials import ProblemTrials, TunedRuns
from reproductions.storage.cache_key import CacheKey
from reproductions.storage.exports import write_exports
from reproductions.storage.measurement import open_measurement
from reproductions.table import KEY_COLUMN

DEFAULT_METHODS = (
    "nofuss",
    "muon[lr=0.003,0.01,0.03,adam_lr=0.01]",
    "schedulefree[lr=0.003,0.01,0.03]",
    "prodigy[lr=0.5,1,2]",
    "adamw[lr=0.003,0.01,0.03]",
    "smorms3[lr=0.001,0.003,0.01]",
)
QUICK_PROBLEMS = ("mnist", "mnist-dropout", "autoencoder", "regression")


def suite(
    methods: Sequence[Spec] = DEFAULT_METHODS,
    out: Path | str = "results/suite",
    *,
    problems: Sequence[ProblemSpec] = (),
    data: Path | None = None,
    label: str | None = None,
    fashion: Path | None = None,
    quick: bool = False,
    jobs: int = 1,
) -> pd.DataFrame:
    """Score `methods` on `problems`, export the results to `out`, and return the scores.

    Runs that `out` already has are reused. The arguments are the options of `descent suite`. A
    problem may also be a `Problem`, or a function from a seed to one.
    """
    check_integers(jobs=jobs)
    directory = Path(out)
    grids = _parse_grids(methods)
    selected = _load_problems(problems, data, label, fashion, quick)
    largest_grid = max(grids, key=len)
    if len(largest_grid) > 1 and all(problem.group == HELD_OUT for problem in selected.values()):
        raise InputError(
            f"{largest_grid[0].name} has a grid of {len(largest_grid)} points, and held-out "
            "problems can't select hyperparameters. Add another problem, or give no grid."
        )
    seed_count = 1 if quick else scores.SEED_COUNT
    trials = {
        name: ProblemTrials(problem, directory / name, seed_count, jobs)
        for name, problem in selected.items()
    }

    with lock_directory(directory):
        settings = {"quick": quick}
        store = open_measurement(directory, KIND, settings)
        best_methods, choices = _select_hyperparameters(grids, list(trials.values()))
        results = [_score_problem(name, trials[name], best_methods) for name in trials]
        table = pd.concat([problem_scores for problem_scores, _ in results], ignore_index=True)
        runs = pd.concat([problem_runs for _, problem_runs in results], ignore_index=True)
        run_keys = list(runs[KEY_COLUMN].unique())
        key = CacheKey.compute((KIND,), data=run_keys, code=scores.compute_scores)
        save_results(store, SuiteResults(table, _build_curves(runs), choices, settings), key)
        export_page_and_figure(directory)
    return table


def export_page_and_figure(directory: Path) -> None:
    """Write scores.md and the figure, from the tables that are stored in `directory`."""
    write_exports(directory, {PAGE_NAME: format_page(read(directory)).encode()})
    draw(directory, directory)


def _parse_grids(specs: Sequence[Spec]) -> list[list[Method]]:
    """Return, for each of `specs`, a method for each point of its grid."""
    parse_methods(specs)  # this rejects two rules with the same name
    spec_list = [specs] if isinstance(specs, str) or callable(specs) else specs
    return [parse_methods([spec]) for spec in spec_list]


def _load_problems(
    specs: Sequence[ProblemSpec],
    mnist_path: Path | None,
    label: str | None,
    fashion_path: Path | None,
    quick: bool,
) -> dict[str, SuiteProblem]:
    """Return the problems that `specs` denote, after loading and validating their data sets."""
    loaders = {
        "mnist": cache(partial(load, mnist_path, quick, label=label)),
        "fashion": cache(partial(load, fashion_path, dataset="fashion")),
    }
    built_in = get_suite_problems(loaders)
    selected = select_problems(specs or (QUICK_PROBLEMS if quick else list(built_in)), built_in)
    for name in {problem.dataset_name for problem in selected.values()} & loaders.keys():
        if not set(loaders[name]().classes.tolist()) <= set(range(10)):
            raise InputError("The suite's networks take the labels 0 to 9; the data has others.")
    return selected


def _select_hyperparameters(
    grids: Sequence[Sequence[Method]], all_trials: Sequence[ProblemTrials]
) -> tuple[list[Method], pd.DataFrame]:
    """Return the best method of each grid, and the `choices` table of the grids of 2 or more.

    The ranking uses the first seed of each problem that isn't held out.
    """
    candidates = {method.label: method for grid in grids if len(grid) > 1 for method in grid}
    times = [
        trials.score_first_seed(list(candidates.values()))
        for trials in all_trials
        if candidates and trials.problem.group != HELD_OUT
    ]
    mean_epochs = pd.Series()  # by label, the best first
    if times:
        mean_epochs = scores.rank_hyperparameters(times).set_index("method")["epochs"]

    best_methods = {}
    rows = []
    for grid_number, grid in enumerate(grids, 1):
        if len(grid) > 1:
            grid = sorted(grid, key=lambda method: mean_epochs.index.get_loc(method.label))
            for method in grid:
                rows.append((grid_number, method.label, mean_epochs[method.label], len(times)))
        best_methods[grid[0].label] = grid[0]
    choices = pd.DataFrame(rows, columns=["grid", "method", "epochs", "problems"])
    return list(best_methods.values()), choices


def _score_problem(
    name: str, trials: ProblemTrials, methods: Sequence[Method]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the scores on the problem `name`, and the rows of the runs that they come from."""
    baseline = trials.adamw.runs
    runs_by_role: Mapping[str, TunedRuns] = {
        BASELINE: trials.adamw,
        SECOND_BASELINE: trials.rmsprop,
        METHOD: TunedRuns(trials.train_methods(methods), is_at_edge=False),
    }
    score_tables, run_tables = [], []
    for role, (runs, is_at_edge) in runs_by_role.items():
        run_tables.append(runs.assign(problem=name, role=role))
        if role == BASELINE:  # its score is its whole run, even if it passes the target earlier
            runs = runs[runs["epoch"] == scores.BASELINE_EPOCHS]
        role_scores = scores.compute_scores(baseline, runs)
        score_tables.append(role_scores.assign(role=role, is_at_edge=is_at_edge))
    problem = trials.problem
    table = pd.concat(score_tables).assign(problem=name, about=problem.title, group=problem.group)
    first_columns = ["problem", "role", "method"]
    return table[[*first_columns, *table.columns.drop(first_columns)]], pd.concat(run_tables)


def _build_curves(runs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each run, with its cost after each epoch, padded with NaN."""
    run_columns = ["problem", "role", "method", "seed"]
    rows = []
    for run, epochs in runs.groupby(run_columns, sort=False):
        padding = [np.nan] * (scores.MAX_EPOCHS - len(epochs))
        rows.append([*run, *scores.get_evaluation_costs(epochs), *padding])
    return pd.DataFrame(rows, columns=[*run_columns, *COST_COLUMNS])
