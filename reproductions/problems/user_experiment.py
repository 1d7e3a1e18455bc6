"""Validate a user's `Problem`, and adapt it to the `Experiment` protocol."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from reproductions.common.errors import InputError
from reproductions.common.pickling import Snapshot
from reproductions.problems.batches import (
    can_shuffle_examples,
    check_batch_weights,
    check_dtypes,
    move_examples_first,
)
from reproductions.problems.problem import BatchSplits, Problem
from symbolic.full_batch.base import Batch, check_batches
from symbolic.updates.decorator import validate_params


class UserExperiment:
    """An experiment on `create_problem(seed)`, which is called once for each seed.

    The problems of `seeds` are created at once. Others are created to check their stored runs.
    """

    def __init__(
        self, name: str, create_problem: Callable[[int], Problem], seeds: Iterable[int]
    ) -> None:
        self.name = name
        self.settings: dict[str, Any] = {"data": name}
        self.defaults: dict[str, Any] = {}
        self.layout: dict[str, Any] = {}
        self._create_problem = create_problem
        self._graphs: dict[int, Snapshot[Problem]] = {}
        self._splits: dict[int, BatchSplits] = {}
        for seed in seeds:
            self.get_splits(seed)

    def __getstate__(self) -> dict[str, object]:
        return {"_splits": self._splits}  # a worker needs only the data

    def build_problem(self, seed: int, dropout: bool) -> Problem:
        self.get_splits(seed)
        return self._graphs[seed].copy()

    def get_splits(self, seed: int) -> BatchSplits:
        if seed not in self._splits:
            self._add_problem(seed, _validate_problem(self._create_problem(seed)))
        return self._splits[seed]

    def iterate_minibatches(self, seed: int, epoch: int) -> Iterable[Batch]:
        return self.get_splits(seed).batches

    def _add_problem(self, seed: int, problem: Problem) -> None:
        self._graphs[seed] = Snapshot(problem.drop_batches(), problem.list_graphs())
        self._splits[seed] = BatchSplits(
            problem.batches, problem.test_batches, problem.validation_batches
        )


class ShuffledExperiment(UserExperiment):
    """A `UserExperiment` whose training data is shuffled in each epoch."""

    def __init__(
        self, name: str, create_problem: Callable[[int], Problem], seeds: Iterable[int]
    ) -> None:
        self._shuffles_examples: dict[int, bool] = {}
        super().__init__(name, create_problem, seeds)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_shuffles_examples": self._shuffles_examples}

    def iterate_minibatches(self, seed: int, epoch: int) -> Iterable[Batch]:
        """Shuffle the examples or, if they can't move between batches, the order of the batches."""
        batches = self.get_splits(seed).batches
        rng = np.random.default_rng([seed, epoch])
        if not self._shuffles_examples[seed]:
            return [batches[i] for i in rng.permutation(len(batches))]
        batch_ends = np.cumsum([len(batch[0]) for batch in batches])
        order = rng.permutation(batch_ends[-1])
        shuffled_inputs = (np.concatenate(values)[order] for values in zip(*batches, strict=True))
        return zip(*(np.split(values, batch_ends[:-1]) for values in shuffled_inputs), strict=True)

    def _add_problem(self, seed: int, problem: Problem) -> None:
        self._shuffles_examples[seed] = can_shuffle_examples(problem)
        super()._add_problem(seed, problem)


def _validate_problem(problem: Problem) -> Problem:
    """Check `problem`, and return it with lists of batches and its examples along axis 0."""
    splits: dict[str, Any] = {name: list(getattr(problem, name)) for name in BatchSplits._fields}
    problem = replace(problem, **splits)
    validate_params(problem.cost, problem.params)
    check_batches(problem.batches, problem.inputs)
    held_out = [*problem.test_batches, *problem.validation_batches]
    if held_out:
        check_batches(held_out, problem.inputs)
    elif problem.accuracy is not None or problem.metrics:
        raise InputError("The problem has metrics, but no validation_batches or test_batches.")
    for name, graph in problem.get_evaluation_metrics().items():
        if not re.fullmatch("[a-z][a-z0-9_]*", str(name)):
            raise InputError(f"A metric is called {name!r}: use lowercase letters, digits and _.")
        if getattr(graph, "ndim", None) != 0:
            raise InputError(f"The metric {name} must be a symbolic scalar: a mean over a batch.")
    for name, batches in splits.items():
        for index, batch in enumerate(batches):
            check_dtypes(batch, problem.inputs, f"{name}[{index}]")
    check_batch_weights(problem, problem.test_batches)
    check_batch_weights(problem, problem.validation_batches)
    if problem.example_axis is None:
        return problem
    copy = Snapshot(problem.drop_batches(), problem.list_graphs()).copy()
    return move_examples_first(replace(copy, **splits))
