"""The graphs of one run: a program, in a representation, under an update rule."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RNGConsumerOp

from reproductions.chain.programs import PROGRAMS, Program
from reproductions.common.errors import Failure, InputError
from reproductions.methods.specs import Method
from reproductions.methods.step_builder import build_step
from reproductions.methods.user_code import find_return_line
from reproductions.problems.problem import Problem, collect_reachable_updates
from symbolic.binary import REPRESENTATIONS, UNDERFLOW_EPSILON, Probabilities
from symbolic.graph.evaluation import evaluate_variables
from symbolic.graph.variables import Updates, as_list
from symbolic.ops.random.noise import Noise, Uniform
from symbolic.relaxation import BooleanProgram, RelaxationError, compute_cost

# `rises` counts the epochs that increased the number of wrong outputs from `last_wrong`.
COUNTERS = "epochs", "flips", "rises", "last_wrong"
_PROGRAM_HINT = (
    "The bits are symbolic: write pt.switch for if, pt.eq for ==, ~ for not, np.True_ and "
    "np.False_ for constants, and dtype=bool for an array."
)


class RuleError(InputError):
    """The rule of a method is invalid, or raised an exception. Other methods can still run."""

    @classmethod
    def from_exception(cls, method: Method, error: Exception) -> RuleError:
        location = find_return_line(method.user_rule.original) if method.user_rule else None
        cause = Failure.from_exception(error).format_with_source(location)
        return cls(f"{method.label} can't be applied to the program.\n{cause}")


@dataclass(frozen=True)
class Task:
    """A program of `k` bits, with the options that don't belong to a rule. None is the default."""

    program: Program
    k: int
    max_epochs: int = 20_000  # the `total_steps` of a rule that has a schedule
    target: str | None = None  # the hidden solution: "zeros" or "random"
    epsilon: float | None = None  # added to each probability in the cost
    alpha: float | None = None  # start the logits from a Dirichlet distribution with this parameter
    max_ent: bool | None = False  # start the logits equal

    def __post_init__(self) -> None:
        name, max_k = self.program.name, self.program.max_k
        if self.k > max_k:
            raise InputError(f"k is {self.k}, but {name} takes at most {max_k:,} bits.")

    @property
    def has_random_solution(self) -> bool:
        return (self.target or self.program.default_target) == "random"


class Instance(NamedTuple):
    """What a seed determines."""

    parameter: np.ndarray  # the initial value
    noise: np.ndarray  # combined by XOR with the initial state of each `Noise` draw
    solution: np.ndarray
    data: tuple[np.ndarray, ...]


def sample_instance(method: Method, task: Task, seed: int) -> Instance:
    representation = REPRESENTATIONS[method.representation]
    k = task.k
    rng = np.random.default_rng(seed)
    if not representation.has_logits:
        parameter = representation.initialize(rng.random(k))
    elif task.max_ent:
        parameter = np.zeros((2, k))
    elif task.alpha:
        parameter = np.log(rng.dirichlet([task.alpha] * 2, k).T + UNDERFLOW_EPSILON)
    else:
        parameter = representation.initialize(rng.random((2, k)))
    noise = np.append(rng.integers(2**32, size=2), 0).astype("uint32")
    if task.program is not PROGRAMS["chain"]:
        # An independent stream gives every representation the same solution and data. The chain
        # needs none: by symmetry, all its solutions are equally hard.
        (rng,) = rng.spawn(1)
    solution = rng.random(k) > 0.5 if task.has_random_solution else np.zeros(k, bool)
    if representation.is_discrete:
        parameter[: task.program.input_count] = solution[: task.program.input_count]
    data = task.program.sample_data(rng, solution) if task.program.sample_data else ()
    return Instance(parameter.astype("float32"), noise, solution, data)


class TaskGraph:
    """The program of `task`, with shared variables for the solution and data of one `instance`."""

    def __init__(self, task: Task, instance: Instance) -> None:
        self.task = task
        self.data = [_create_shared(array, "data") for array in instance.data]
        self.solution = _create_shared(instance.solution, "solution")
        self.epsilon = _create_shared(np.array(0.0), "epsilon")
        is_input = np.arange(task.k) < task.program.input_count
        self._is_input = _create_shared(is_input.astype("int32"), "is_input")  # as wide as a float
        try:
            with task.program.activate():
                self.program = BooleanProgram(
                    lambda xs: task.program.function(xs, *self.data), task.k
                )
            self.program.relax(Probabilities.from_bits(self.solution.astype("float32")))
        except RelaxationError as error:
            raise InputError(f"In {task.program.name}: {error}") from error
        except Exception as error:
            cause = Failure.from_exception(error).format_with_source()
            hint = f"\n{_PROGRAM_HINT}" if isinstance(error, TypeError) else ""
            raise InputError(
                f"The program {task.program.name} failed on xs, a PyTensor vector of "
                f"k = xs.type.shape[0] = {task.k} bits.\n{cause}{hint}"
            ) from error
        self.solution_outputs = self.program.evaluate(self.solution)
        if any(
            isinstance(node.op, Uniform | RNGConsumerOp)
            for node in toposort([self.solution_outputs])
        ):
            raise InputError(
                f"The program {task.program.name} draws random numbers, so its outputs have no "
                "fixed targets. Use constants, such as an array from np.random.default_rng(0)."
            )
        targets = evaluate_variables([self.solution_outputs])[self.solution_outputs]
        self.targets = _create_shared(targets, "targets")
        # Constants make the kernel of the post's problem faster.
        is_all_zeros = not (task.has_random_solution or self.data or targets.any())
        self._solution = pt.constant(False) if is_all_zeros else self.solution
        self._targets = pt.constant(False) if is_all_zeros else self.targets

    def build_problem(self, method: Method, initial_value: np.ndarray) -> Problem:
        """Return the cost and metrics in the representation of `method`, with a new parameter."""
        representation = REPRESENTATIONS[method.representation]
        w = _create_shared(initial_value, "logits" if representation.has_logits else "w")
        updates: Updates = []
        if representation.is_discrete:
            # `w` holds the inputs itself, and `RunGraph` keeps them. That is faster than selecting
            # them wherever `w` is read.
            probabilities = sample = representation.decode(
                self.set_inputs(w.copy(), disconnected_grad(w))
            )
            bits, is_diverged = pt.eq(w, 1), pt.constant(False)
        else:
            probabilities = sample = representation.decode(w)
            if representation.sample:
                noise = Noise()
                sample, updates = representation.sample(w, noise)
                for state in noise.states:
                    state.set_value(np.zeros(3, state.dtype))  # the seed alone supplies its keys
            probabilities, sample = map(self._set_input_probabilities, [probabilities, sample])
            # A tie counts as wrong. Otherwise equal logits would solve the post's problem at once.
            bits = (
                pt.switch(pt.eq(w[0], w[1]), ~self._solution, w[1] > w[0])
                if representation.has_logits
                else w > 0.5
            )
            bits = self.set_inputs(bits, self._solution)
            is_diverged = _count_true(~(abs(w) <= np.finfo(w.dtype).max)) > 0
        cost = compute_cost(self.program.relax(sample), self._targets, self.epsilon)
        metrics = {
            "wrong_count": _count_true(self.program.evaluate(bits) ^ self._targets),
            "is_diverged": is_diverged,
            "probabilities": probabilities.one,
            "bits": bits,
            "parameters": w.copy(),
        }
        return Problem(cost, w, updates=updates, metrics=metrics)

    def set_inputs(self, xs: TensorVariable, known: TensorVariable) -> TensorVariable:
        """Return `xs`, with the elements that are the program's inputs taken from `known`."""
        return pt.switch(self._is_input, known, xs) if self.task.program.input_count else xs

    def _set_input_probabilities(self, xs: Probabilities) -> Probabilities:
        known = Probabilities.from_bits(self._solution.astype(xs.one.dtype))
        return Probabilities(*map(self.set_inputs, xs, known, strict=True))


class RunGraph:
    """The updates and metrics of `method` on a task, from the parameter `initial_value`."""

    def __init__(self, method: Method, task_graph: TaskGraph, initial_value: np.ndarray) -> None:
        problem = task_graph.build_problem(method, initial_value)
        try:
            step = build_step(method, problem, task_graph.task.max_epochs)
        except Exception as error:
            raise RuleError.from_exception(method, error) from error
        updates = collect_reachable_updates([step.problem.cost], step.updates)
        self.hyperparameters = {
            name: v
            for name, v in step.variables.items()
            if name in method.hyperparameters and v not in updates
        }
        (self.parameter,) = as_list(step.problem.params)
        # The cost is the one that the rule descends. The others are at its evaluation parameters.
        self.metrics = step.metrics | {"cost": step.problem.cost}
        for w in step.bits:
            updates[w] = task_graph.set_inputs(updates[w], w)
            # This changes no value, but tells the compiler that the gradient is a function of bits.
            as_bits = {step.metrics["probabilities"]: step.metrics["bits"].astype(w.dtype)}
            values = graph_replace(list(updates.values()), as_bits, strict=False)
            updates = dict(zip(updates, values, strict=True))
        counter_updates = _build_counters(self.metrics, updates)
        self.updates = updates | counter_updates
        self.is_done = pt.eq(self.metrics["wrong_count"], 0) | self.metrics["is_diverged"]

        self.state = {name: v for name, v in step.variables.items() if v in updates}
        # A rule's variable gives way to a counter of the same name.
        self.state = {
            f"{name}#2" if name in COUNTERS else name: v for name, v in self.state.items()
        }
        self.state |= dict(zip(COUNTERS, counter_updates, strict=True))
        self.graphs = [self.is_done, *self.metrics.values(), *self.updates.values()]
        self.shared_variables = [
            v for v in ancestors([*self.graphs, *self.updates]) if isinstance(v, SharedVariable)
        ]
        draws = [node for node in toposort(self.graphs) if isinstance(node.op, Uniform)]
        self.noise_states = [node.inputs[0] for node in draws]


def _build_counters(
    metrics: dict[str, Variable], updates: dict[SharedVariable, Variable]
) -> dict[SharedVariable, Variable]:
    """Return the updates of new variables for `COUNTERS`."""
    epochs, flips, rises, last_wrong = (_create_shared(np.array(0), name) for name in COUNTERS)
    bits, wrong_count = metrics["bits"], metrics["wrong_count"]
    return {
        epochs: epochs + 1,
        flips: flips + _count_true(bits ^ graph_replace(bits, updates, strict=False)),
        rises: rises + ((wrong_count > last_wrong) & (epochs > 0)),
        last_wrong: wrong_count.astype("int64"),
    }


def _create_shared(value: np.ndarray, name: str) -> SharedVariable:
    return pytensor.shared(value, name=name, shape=value.shape)


def _count_true(mask: TensorVariable) -> TensorVariable:
    return mask.sum(dtype="int32", acc_dtype="int32")
