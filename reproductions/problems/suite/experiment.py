"""The suite's experiment, which also evaluates the training cost after each epoch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomGeneratorType

from reproductions.problems.problem import BatchSplits, Problem
from reproductions.problems.user_experiment import UserExperiment
from symbolic.full_batch.base import Batch


class ScoredSplits(BatchSplits):
    def get_evaluation_splits(self) -> dict[str, Sequence[Batch]]:
        """Return the training batches, for the `answer_*` columns, and the held-out splits."""
        return {"answer": self.batches} | super().get_evaluation_splits()


class ScoredExperiment(UserExperiment):
    """An experiment that records `answer_cost`, the training cost at the evaluation parameters.

    It ignores the problem's test batches.
    """

    def __init__(
        self, name: str, create_problem: Callable[[int], Problem], seeds: Iterable[int]
    ) -> None:
        super().__init__(name, lambda seed: _add_scored_cost(create_problem(seed)), seeds)

    def get_splits(self, seed: int) -> BatchSplits:
        splits = super().get_splits(seed)
        return ScoredSplits(splits.batches, (), splits.validation_batches)


def _add_scored_cost(problem: Problem) -> Problem:
    """Return `problem` with a deterministic metric called "cost"."""
    batches = list(problem.batches)
    cost = problem.get_evaluation_metrics()["cost"]
    if isinstance(cost, TensorVariable):  # otherwise the problem's validation reports the error
        cost = _freeze_random_states(cost)
    metrics = {**problem.metrics, "cost": cost}
    # The test batches only satisfy the check that metrics have data to be evaluated on.
    return replace(problem, batches=batches, test_batches=batches, metrics=metrics)


def _freeze_random_states(cost: TensorVariable) -> TensorVariable:
    """Return `cost` with copies of its random states that are never updated."""
    states = filter(_is_random_state, ancestors([cost]))
    copies = {state: pytensor.shared(state.get_value()) for state in states}
    return graph_replace(cost, copies) if copies else cost


def _is_random_state(variable: Variable) -> bool:
    """Return whether `variable` is a NumPy generator, or self-updating integers as in `Noise`."""
    if not isinstance(variable, SharedVariable):
        return False
    if isinstance(variable.type, RandomGeneratorType):
        return True
    return variable.default_update is not None and "int" in variable.type.dtype
