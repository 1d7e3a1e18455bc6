"""The suite's runs on one problem: tuned AdamW, tuned RMSprop and the methods to be scored."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from reproductions.analysis import scores
from reproductions.common.console import log_message
from reproductions.common.errors import Failure, InputError
from reproductions.common.files import lock_directory
from reproductions.methods.specs import Method, parse_methods
from reproductions.problems.suite import SuiteProblem
from reproductions.problems.suite.experiment import ScoredExperiment
from reproductions.storage.runs import open_sweep
from reproductions.sweep.builder import RunBuilder
from reproductions.sweep.runner import SweepPlan, SweepRunner
from reproductions.table import RUN_COLUMNS

LEARNING_RATES = [float(f"{digit}e{power}") for power in range(-8, 3) for digit in (1, 3)]
INITIAL_RATE_RANGES = {"adamw": (0.001, 0.1), "rmsprop": (0.0003, 0.01)}


class TunedRuns(NamedTuple):
    """The runs of all the seeds at a baseline's best learning rate."""

    runs: pd.DataFrame
    is_at_edge: bool  # whether that rate is the first or the last of LEARNING_RATES


class ProblemTrials:
    """Trains the runs of `problem` on demand, and caches them in `directory`.

    The directory has three sweeps: `adamw`, `rmsprop` and `methods`.
    """

    def __init__(
        self, problem: SuiteProblem, directory: Path, seed_count: int, worker_count: int
    ) -> None:
        self.problem = problem
        self._directory = directory
        self._seed_count = seed_count if problem.depends_on_seed else 1
        self._worker_count = worker_count
        # Each sweep's builder is reused, since it caches the runs' keys.
        self._builders: dict[str, RunBuilder] = {}
        seeds = range(self._seed_count)
        try:
            self._experiment = ScoredExperiment(problem.title, problem.build_problem, seeds)
        except (TypeError, ValueError, AttributeError) as error:
            cause = Failure.from_exception(error).format_with_source()
            raise InputError(f"{problem.title} is not a valid problem.\n{cause}") from error

    @cached_property
    def adamw(self) -> TunedRuns:
        """The baseline: the rate with the lowest final cost, of those at which no seed fails."""
        title = self.problem.title

        def rank_by_final_cost(runs: pd.DataFrame) -> list[str]:
            if (runs["status"] == "failed").all():
                raise InputError(f"AdamW failed on {title}, so it has no target.")
            last_epochs = runs.groupby("method", sort=False).tail(1)
            costs = scores.get_evaluation_costs(last_epochs).sort_values(kind="stable")
            return list(last_epochs.loc[costs.index, "method"])

        for method in self._search_learning_rates("adamw", rank_by_final_cost):
            tuned = self._train_baseline(method)
            if not scores.has_failed_run(tuned.runs):
                return tuned
        raise InputError(f"AdamW diverged on {title} at every learning rate, so it has no target.")

    @cached_property
    def rmsprop(self) -> TunedRuns:
        """RMSprop at the learning rate that has the best score."""
        baseline = self.adamw.runs

        def rank_by_score(runs: pd.DataFrame) -> list[str]:
            times = scores.compute_times_to_target(baseline, runs)
            return list(scores.rank_hyperparameters([times])["method"])

        return self._train_baseline(self._search_learning_rates("rmsprop", rank_by_score)[0])

    def score_first_seed(self, methods: Sequence[Method]) -> pd.DataFrame:
        """Train `methods` on the first seed, and return their times to its target."""
        baseline = self.adamw.runs
        runs = self._train_sweep("methods", methods, seed_count=1)
        return scores.compute_times_to_target(baseline, runs)

    def train_methods(self, methods: Sequence[Method]) -> pd.DataFrame:
        """Train `methods` on all the seeds, and return their rows."""
        return self._train_sweep("methods", methods, self._seed_count)

    def _search_learning_rates(
        self, rule_name: str, rank_labels: Callable[[pd.DataFrame], list[str]]
    ) -> list[Method]:
        """Grid-search on the first seed, and return a method for each rate tried, the best first.

        The grid is extended while its best rate is at either end.
        """
        low, high = map(LEARNING_RATES.index, INITIAL_RATE_RANGES[rule_name])
        while True:
            methods = parse_methods([(rule_name, {"lr": LEARNING_RATES[low : high + 1]})])
            labels = rank_labels(self._train_sweep(rule_name, methods, seed_count=1))
            if labels[0] == methods[0].label and low > 0:
                low -= 1
            elif labels[0] == methods[-1].label and high < len(LEARNING_RATES) - 1:
                high += 1
            else:
                return sorted(methods, key=lambda method: labels.index(method.label))

    def _train_baseline(self, method: Method) -> TunedRuns:
        runs = self._train_sweep(method.name, [method], self._seed_count)
        is_at_edge = method.hyperparameters["lr"] in (LEARNING_RATES[0], LEARNING_RATES[-1])
        return TunedRuns(runs, is_at_edge)

    def _train_sweep(self, name: str, methods: Sequence[Method], seed_count: int) -> pd.DataFrame:
        """Complete these runs of the sweep `name`, and return their rows. Export no figures."""
        epochs = scores.BASELINE_EPOCHS if name == "adamw" else scores.MAX_EPOCHS
        plan = SweepPlan(epochs=epochs, seeds=seed_count, jobs=self._worker_count)
        runs = plan.list_runs(methods)
        directory = self._directory / name
        log_message(f"{self.problem.title}: {len(runs)} run(s) in {directory}")
        if name not in self._builders:
            self._builders[name] = RunBuilder(self._experiment, epochs)
        with lock_directory(directory):
            runner = SweepRunner(self._builders[name], methods, plan, open_sweep(directory))
            rows = pd.DataFrame(runs, columns=RUN_COLUMNS).merge(runner.complete_runs(runs))
        return rows.reindex(columns=rows.columns.union(["answer_cost", "validation_cost"]))
