"""`Problem`, a cost graph with its batches, and `Experiment`, which builds one for each seed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.tensor import TensorVariable
from pytensor.tensor.type import DenseTensorType

from symbolic.full_batch.base import Batch
from symbolic.graph.variables import as_list
from symbolic.ops.random.draw import set_default_update

STATE_PREFIX = "state:"  # of the keys of `Problem.get_state`
_GRAPH_FIELDS = "cost", "accuracy", "outputs", "output_curvature", "predictions"


@dataclass(frozen=True)
class Problem:
    """A cost graph and its data. A batch is a tuple with a value for each of `inputs`."""

    cost: TensorVariable
    params: SharedVariable | Sequence[SharedVariable]
    inputs: Sequence[TensorVariable] = ()
    batches: Sequence[Batch] = ((),)
    accuracy: TensorVariable | None = None  # the mean over a batch
    test_batches: Sequence[Batch] = ()
    updates: Sequence[tuple[SharedVariable, Variable]] = ()  # applied with the rule's updates
    outputs: TensorVariable | None = None  # such as the logits, for hf and vsgd
    output_curvature: TensorVariable | None = None  # ∂²cost/∂output² for each output, for vsgd
    metrics: Mapping[str, TensorVariable] = field(default_factory=dict)  # means over a batch
    validation_batches: Sequence[Batch] = ()
    predictions: TensorVariable | None = None
    # The axis that indexes examples: one for all inputs, or one each, with None for no such axis.
    example_axis: int | Sequence[int | None] | None = None

    def list_graphs(self) -> list[TensorVariable]:
        """Return the output of every graph in the problem, with its updates and metrics."""
        update_values = [value for _, value in self.updates]
        return [*self._get_graph_fields().values(), *update_values, *self.metrics.values()]

    def get_evaluation_metrics(self) -> dict[str, TensorVariable]:
        """Return the graphs to evaluate on held-out data, by name."""
        accuracy = {} if self.accuracy is None else {"accuracy": self.accuracy}
        return {"cost": self.cost} | accuracy | dict(self.metrics)

    def drop_batches(self) -> Problem:
        """Return a copy with the same graphs and no data."""
        return replace(self, batches=(), test_batches=(), validation_batches=())

    def collect_updates(self) -> dict[SharedVariable, Variable]:
        """Return `updates`, together with default updates such as those of random states."""
        return collect_reachable_updates(self.list_graphs(), self.updates)

    def get_state(self) -> dict[str, SharedVariable]:
        """Return the arrays that the problem itself updates, such as a running mean.

        A checkpoint stores each under its key here, which has its index and its name. The order
        doesn't depend on `predictions`. An integer array outside `updates` is a random state, and
        is omitted.
        """
        explicit = dict(self.updates)
        arrays = [
            variable
            for variable in explicit | collect_reachable_updates([self.cost], self.updates)
            if isinstance(variable.type, DenseTensorType)
            and (variable in explicit or variable.ndim == 0 or "float" in variable.dtype)
        ]
        return {
            f"{STATE_PREFIX}{index}:{variable.name or ''}": variable
            for index, variable in enumerate(arrays)
        }

    def replace_variables(self, replacements: Mapping[Variable, Variable]) -> Problem:
        """Return the problem with `replacements` applied to every graph.

        The default updates of its shared variables are modified in place.
        """
        groups = self._get_graph_fields(), self.collect_updates(), self.metrics
        graphs = [graph for group in groups for graph in group.values()]
        replaced = iter(graph_replace(graphs, replacements, strict=False))
        fields, updates, metrics = ({key: next(replaced) for key in group} for group in groups)
        explicit_updates = [(variable, updates.pop(variable)) for variable, _ in self.updates]
        for variable, value in updates.items():
            set_default_update(variable, value)
        return replace(self, updates=explicit_updates, metrics=metrics, **fields)

    def _get_graph_fields(self) -> dict[str, TensorVariable]:
        fields = {name: getattr(self, name) for name in _GRAPH_FIELDS}
        return {name: graph for name, graph in fields.items() if graph is not None}


class BatchSplits(NamedTuple):
    """The batches that cover each split of the data, for full-batch methods and for evaluation."""

    batches: Sequence[Batch]  # all of the training data
    test_batches: Sequence[Batch]
    validation_batches: Sequence[Batch] = ()

    def get_evaluation_splits(self) -> dict[str, Sequence[Batch]]:
        """Return the splits to evaluate after each epoch, by the prefix of their result columns."""
        splits = {"validation": self.validation_batches, "test": self.test_batches}
        return {name: batches for name, batches in splits.items() if batches}


class Experiment(Protocol):
    """A problem and its data for each seed. It is pickled to send the data to the workers."""

    @property
    def name(self) -> str:
        """The name of the data, as figures show it."""

    @property
    def settings(self) -> dict[str, Any]:
        """The options as JSON. A results directory rejects a command with different ones."""

    @property
    def defaults(self) -> dict[str, Any]:
        """The default `settings` in the source. A change in them means the source was edited."""

    @property
    def layout(self) -> dict[str, Any]:
        """The properties of the data that predictions need, such as its classes, as JSON."""

    def build_problem(self, seed: int, dropout: bool) -> Problem:
        """Return a new graph with new variables. Its batches are not used."""

    def get_splits(self, seed: int) -> BatchSplits:
        """Return the batches for full-batch methods and for the held-out metrics."""

    def iterate_minibatches(self, seed: int, epoch: int) -> Iterable[Batch]:
        """Return the batches on which an update rule steps in `epoch`."""


def collect_reachable_updates(
    outputs: Sequence[Variable], updates: Sequence[tuple[SharedVariable, Variable]]
) -> dict[SharedVariable, Variable]:
    """Return `updates`, and every default update that they or `outputs` depend on.

    The order is that of a traversal from `outputs`, so it is independent of the variables' names
    and of the order of `updates`. Variables that `outputs` don't reach come last.
    """
    explicit = dict(updates)
    reached: dict[SharedVariable, Variable] = {}
    for roots in list(outputs), list(explicit):
        while roots:
            candidates = {
                variable: explicit.get(variable, variable.default_update)
                for variable in ancestors(roots)
                if isinstance(variable, SharedVariable) and variable not in reached
            }
            new_updates = {v: value for v, value in candidates.items() if value is not None}
            reached |= new_updates
            roots = list(new_updates.values())
    return reached


def concatenate_flat(arrays: Iterable[np.ndarray], dtype: str | None = None) -> np.ndarray:
    """Return `arrays` as one vector: each is flattened in C order, and they are concatenated."""
    return np.concatenate(list(arrays), axis=None, dtype=dtype)


def flatten_parameters(problem: Problem) -> tuple[Problem, list[TensorVariable]]:
    """Return `problem` with one parameter vector `x`, and each old parameter as a graph of `x`.

    This is the form that the post's CHF takes.
    """
    params = as_list(problem.params)
    values = [p.get_value(borrow=True) for p in params]
    x = pytensor.shared(concatenate_flat(values), name="x", borrow=True)
    # The gradient of a split is one copy, whereas that of slices is a sum of padded vectors.
    segments = as_list(pt.split(x, [value.size for value in values], n_splits=len(values)))
    views = {
        p: p.type.filter_variable(segment.reshape(value.shape).astype(p.dtype))
        for p, segment, value in zip(params, segments, values, strict=True)
    }
    if any(variable in views for variable, _ in problem.updates):
        raise ValueError("Problem.updates has a parameter, so the parameters can't be flattened.")
    return replace(problem.replace_variables(views), params=x), [*views.values()]
