"""Many seeds of one method on one Boolean program, in one compiled function."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytensor
from pytensor.compile import SharedVariable
from pytensor.tensor.type import DenseTensorType

from reproductions.chain import run_graph
from reproductions.chain.programs import PROGRAMS
from reproductions.chain.run_graph import (
    Instance,
    RuleError,
    RunGraph,
    Task,
    TaskGraph,
    sample_instance,
)
from reproductions.methods.specs import Method, parse_methods
from reproductions.storage.cache_key import CacheKey
from reproductions.storage.digest import Digest, compute_digest
from symbolic.binary import REPRESENTATIONS
from symbolic.compiler.mode import fast_mode
from symbolic.compiler.rewrites.vectorization import vectorize_runs
from symbolic.graph.evaluation import evaluate_variables
from symbolic.loop import Loop
from symbolic.updates.bits import check_bits

# Variable updates per call of the compiled loop, so that Ctrl-C takes effect in about a second.
MAX_UPDATES_PER_CALL = 2**28


class Observation(NamedTuple):
    """The state of a batch. The first axis of each array indexes the runs."""

    epochs: np.ndarray
    costs: np.ndarray
    wrong_counts: np.ndarray  # of the outputs that differ from their targets
    is_solved: np.ndarray
    is_diverged: np.ndarray  # whether a parameter is not finite
    probabilities: np.ndarray  # that each variable is 1
    bits: np.ndarray
    parameters: np.ndarray


class RunBatch:
    """A run of `method` on `task` for each of `seeds`. A seed gives the same run in any batch.

    The rule builds the graph of one run, which is then vectorised. It is compiled on first use.
    """

    def __init__(self, method: Method, task: Task, seeds: Sequence[int]) -> None:
        self.method = method
        self.task = task
        instance = sample_instance(method, task, seed=0)
        self._task_graph = TaskGraph(task, instance)
        # Two different parameters reveal which of the rule's variables depend on the initial one.
        self._graph, other_graph = (
            RunGraph(method, self._task_graph, self._create_probe(instance, *bounds))
            for bounds in [(0.9, 0.3), (0.1, 0.4)]
        )
        self._derived_variables = self._find_derived_variables(other_graph)
        task_variables = [self._task_graph.solution, self._task_graph.targets]
        self._stacked = {
            variable: _stack_variable(variable)
            for variable in [*self._graph.shared_variables, *task_variables]
            if variable.ndim
            or variable in self._graph.updates
            or variable in self._derived_variables
        }
        self._option_variables = [*self._graph.hyperparameters.values(), self._task_graph.epsilon]
        self._set_options(method, task)
        self.reset(seeds)

    def _set_options(self, method: Method, task: Task) -> None:
        """Switch to a `method` and `task` that differ only in the values of shared variables."""
        self.method, self.task = method, task
        for name, variable in self._graph.hyperparameters.items():
            variable.set_value(np.array(method.hyperparameters[name]))
        epsilon = task.epsilon or REPRESENTATIONS[method.representation].epsilon
        self._task_graph.epsilon.set_value(np.array(epsilon, "float64"))

    def _create_probe(self, instance: Instance, start: float, stop: float) -> np.ndarray:
        """Return the initial parameter for evenly spaced, instead of random, numbers."""
        fractions = np.linspace(start, stop, instance.parameter.size)
        parameter = REPRESENTATIONS[self.method.representation].initialize(fractions)
        return parameter.reshape(instance.parameter.shape).astype("float32")

    def _find_derived_variables(self, other_graph: RunGraph) -> list[SharedVariable]:
        """Return the rule's variables whose initial values differ in `other_graph`."""
        graph, label = self._graph, self.method.label
        for variable in graph.shared_variables:
            if not isinstance(variable.type, DenseTensorType):
                raise RuleError(
                    f"{label} has the variable {variable}, which can't be stacked for many seeds. "
                    "Keep state in dense arrays, and draw random numbers from symbolic.Noise."
                )
        digests = {
            compute_digest(g.graphs, slots=g.shared_variables).text for g in (graph, other_graph)
        }
        if len(digests) > 1:
            raise RuleError(
                f"The graph of {label} depends on the initial parameters, so the seeds can't share "
                "it. Store each value that it takes from get_value() in a shared variable."
            )
        pairs = zip(graph.shared_variables, other_graph.shared_variables, strict=True)
        return [
            variable
            for variable, other in pairs
            if variable is not graph.parameter
            and not np.array_equal(variable.get_value(), other.get_value(), equal_nan=True)
        ]

    def reset(self, seeds: Sequence[int]) -> None:
        """Start a run at epoch 0 for each of `seeds`, without recompiling."""
        self.seeds = seeds
        runs = [self._sample_initial_values(seed) for seed in seeds]
        for variable, stacked in self._stacked.items():
            default = variable.get_value(borrow=True)
            stacked.set_value(np.stack([run.get(variable, default) for run in runs]), borrow=True)
        task_graph = self._task_graph
        (targets,) = vectorize_runs([task_graph.solution_outputs], self._stacked)
        self.targets = evaluate_variables([targets])[targets]
        self.solutions = self._stacked[task_graph.solution].get_value()
        self._stacked[task_graph.targets].set_value(self.targets)

    def _sample_initial_values(self, seed: int) -> dict[SharedVariable, np.ndarray]:
        """Return the values that depend on `seed`, by the variables of the single run's graph."""
        graph, task_graph = self._graph, self._task_graph
        instance = sample_instance(self.method, self.task, seed)
        values = {
            # It is flat for a rule that takes one vector.
            graph.parameter: instance.parameter.reshape(
                graph.parameter.get_value(borrow=True).shape
            ),
            task_graph.solution: instance.solution,
            **{state: state.get_value() ^ instance.noise for state in graph.noise_states},
            **dict(zip(task_graph.data, instance.data, strict=True)),
        }
        if self._derived_variables:
            own_graph = RunGraph(self.method, task_graph, instance.parameter)
            own = dict(zip(graph.shared_variables, own_graph.shared_variables, strict=True))
            values |= {variable: own[variable].get_value() for variable in self._derived_variables}
        return values

    # `vectorize_graph` infers each dtype again, so it needs the floatX that the rule had.
    @functools.cached_property
    @pytensor.config.change_flags(floatX="float32")
    def loop(self) -> Loop:
        graph = self._graph
        is_done, *values = vectorize_runs([graph.is_done, *graph.updates.values()], self._stacked)
        variables = [self._stacked[variable] for variable in graph.updates]
        return Loop(list(zip(variables, values, strict=True)), is_done)

    @functools.cached_property
    @pytensor.config.change_flags(floatX="float32")
    def _compute_metrics(self) -> Callable[[], list[np.ndarray]]:
        outputs = vectorize_runs(list(self._graph.metrics.values()), self._stacked)
        return pytensor.function([], outputs, fast_mode())

    def advance(self, epochs: int) -> None:
        """Update each run `epochs` times, or until it is solved or has diverged."""
        epochs_per_call = max(1, MAX_UPDATES_PER_CALL // (self.task.k * len(self.seeds)))
        for remaining in range(epochs, 0, -epochs_per_call):
            previous_epochs = self._get_value("epochs")
            with self._report_rule_errors():
                self.loop(min(remaining, epochs_per_call))
            self._check_bits()
            if (self._get_value("epochs") - previous_epochs < epochs_per_call).all():
                break

    def compile_loop(self) -> None:
        """Run one update and undo it, since the first update compiles the loop."""
        state = self.get_state()
        with self._report_rule_errors():
            self.loop(1)
        self.set_state(state)

    @contextmanager
    def _report_rule_errors(self) -> Iterator[None]:
        """Convert an exception from the graph of a user's rule to a RuleError."""
        try:
            yield
        except Exception as error:
            if not self.method.user_rule:
                raise
            raise RuleError.from_exception(self.method, error) from error

    def _check_bits(self) -> None:
        """Raise RuleError if a user's rule for bits has left a parameter at another value."""
        method = self.method
        if method.user_rule and REPRESENTATIONS[method.representation].is_discrete:
            advice = f"make {method.label} keep them so, or use ste+ for a rule of real weights"
            try:
                check_bits([self._stacked[self._graph.parameter]], advice)
            except ValueError as error:
                raise RuleError(str(error)) from error

    def observe(self) -> Observation:
        """Evaluate each run, without updating it."""
        with self._report_rule_errors():
            metrics = dict(zip(self._graph.metrics, self._compute_metrics(), strict=True))
        is_diverged = np.broadcast_to(metrics["is_diverged"], len(self.seeds))
        is_solved = (metrics["wrong_count"] == 0) & ~is_diverged
        # On bits, each correct output costs −log(1 + ε), which is slightly negative.
        costs = np.where(is_solved & (metrics["cost"] <= 0), 0, metrics["cost"])
        return Observation(
            epochs=self._get_value("epochs"),
            costs=np.where(is_diverged, np.nan, costs),
            wrong_counts=metrics["wrong_count"],
            is_solved=is_solved,
            is_diverged=is_diverged,
            probabilities=metrics["probabilities"],
            bits=metrics["bits"],
            parameters=metrics["parameters"],
        )

    def get_results(self) -> pd.DataFrame:
        """Return a row for each run at its current epoch. docs/formats.md has the columns."""
        observation = self.observe()
        # The loop detects a rise one epoch later, so it has not yet counted the last epoch's.
        has_risen = observation.wrong_counts > self._get_value("last_wrong")
        return pd.DataFrame(
            {
                "seed": self.seeds,
                "solved": observation.is_solved,
                "diverged": observation.is_diverged,
                "epochs": observation.epochs,
                "wrong": observation.wrong_counts,
                "flips": self._get_value("flips"),
                "rises": self._get_value("rises") + (has_risen & (observation.epochs > 0)),
            }
        )

    def _get_value(self, name: str) -> np.ndarray:
        return self._stacked[self._graph.state[name]].get_value()

    def get_state(self) -> dict[str, np.ndarray]:
        """Return a copy of every updated variable, by name, with a row for each run."""
        return {name: self._get_value(name) for name in self._graph.state}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Continue from `state`, whose rows `get_state` returned for the same seeds."""
        expected = {name: value.shape for name, value in self.get_state().items()}
        if (actual := {name: np.shape(value) for name, value in state.items()}) != expected:
            raise ValueError(f"The state has the shapes {actual}; expected {expected}.")
        for name, variable in self._graph.state.items():
            self._stacked[variable].set_value(state[name])

    def compute_key(self) -> CacheKey:
        """Return the cache key of the graphs and code, which is not yet bound to a seed."""
        program, rule = self._graph_digests
        return CacheKey.compute(
            (),
            problem=[program, self.task.program.input_count],
            rule=[rule, *(variable.get_value() for variable in self._option_variables)],
            code=_digest_code(self.task.program.sample_data),
        )

    @functools.cached_property
    def _graph_digests(self) -> tuple[Digest, Digest]:
        """The digests of the program and the run, without the values of `_option_variables`."""
        task_graph = self._task_graph
        instance_variables = [task_graph.solution, *task_graph.data]
        return (
            compute_digest(task_graph.solution_outputs, slots=instance_variables),
            compute_digest(self._graph.graphs, slots=self._option_variables),
        )


@functools.cache
def _digest_code(sample_data: Callable[..., object] | None) -> Digest:
    return compute_digest(sys.modules[__name__], run_graph, sample_data)


def start_batch(method: Method, task: Task, seeds: Sequence[int]) -> RunBatch:
    """Return `RunBatch(method, task, seeds)`, which may be an earlier result after a reset.

    The points of a grid of a built-in rule thus share one compiled function for each k.
    """
    if method.user_rule or method.uses_total_steps or task.program not in PROGRAMS.values():
        return RunBatch(method, task, seeds)
    batch = _create_default_batch(method.name, Task(task.program, task.k, target=task.target))
    changes = dict(method.hyperparameters.items() ^ batch.method.hyperparameters.items())
    if not changes.keys() <= batch._graph.hyperparameters.keys():
        return RunBatch(method, task, seeds)
    batch._set_options(method, task)
    batch.reset(seeds)
    return batch


@functools.lru_cache(maxsize=32)
def _create_default_batch(method_name: str, task: Task) -> RunBatch:
    return RunBatch(parse_methods([method_name], is_boolean=True)[0], task, seeds=[0])


def _stack_variable(variable: SharedVariable) -> SharedVariable:
    """Return a variable like `variable`, with a leading axis of any length for the runs."""
    value = variable.get_value(borrow=True)
    return pytensor.shared(value[None], name=variable.name, shape=(None, *value.shape))
