"""Apply a method to a problem, to build the graphs of one training step."""

from collections.abc import ItemsView, Iterator
from dataclasses import dataclass

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, graph_replace
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.type import DenseTensorType

from reproductions.common.errors import UserHint
from reproductions.methods.arguments import Role, RuleCall
from reproductions.methods.specs import Method, get_built_in_rule
from reproductions.methods.user_code import UserRule
from reproductions.problems.binary_weights import binarize_weights
from reproductions.problems.problem import Problem, collect_reachable_updates, flatten_parameters
from reproductions.problems.state_names import assign_state_names, assign_unique_names
from symbolic.autodiff.curvature import bbprop
from symbolic.binary import REPRESENTATIONS
from symbolic.full_batch.base import FullBatchMethod
from symbolic.graph.variables import Updates, as_list, get_widest_dtype
from symbolic.updates.decorator import preserve_precision
from symbolic.updates.hyperparameters import get_declared_ranges
from symbolic.updates.update_list import EvaluatedAt, normalize_updates


@dataclass(frozen=True)
class Step:
    """A run's graphs. An update rule has `updates`, and a full-batch method has `batch_method`."""

    problem: Problem
    updates: Updates
    batch_method: FullBatchMethod | None
    variables: dict[str, SharedVariable]  # all the state, in an order independent of its names
    scalars: dict[str, SharedVariable]  # the state that is recorded at each step
    arrays: dict[str, SharedVariable]  # the state whose RMS is recorded after each epoch
    weights: dict[str, Variable]  # the evaluation parameters, such as a rule's averaged weights
    metrics: dict[str, Variable]  # the held-out metrics, computed at `weights`
    bits: list[SharedVariable]  # the parameters that the rule must keep at 0 or 1

    def list_graphs(self) -> list[Variable]:
        """Return every graph that training or evaluation computes."""
        updates = collect_reachable_updates(self.problem.list_graphs(), self.updates)
        update_graphs = [variable for update in updates.items() for variable in update]
        return [self.problem.cost, *update_graphs, *self.weights.values(), *self.metrics.values()]

    def get_recorded_names(self) -> dict[str, object]:
        """Return, as JSON, the names of `scalars`, and the names and sizes of `arrays`."""
        sizes = {name: array.get_value(borrow=True).size for name, array in self.arrays.items()}
        return {"scalars": list(self.scalars), "arrays": sizes}

    def list_cache_key_parts(self) -> list[object]:
        """Return what a cache key must cover: the graphs, and a full-batch method's Python."""
        if self.batch_method is None:
            return [self.list_graphs()]
        gradient = pytensor.grad(self.problem.cost, as_list(self.problem.params))
        return [self.list_graphs(), gradient, self.batch_method]


def build_step(method: Method, problem: Problem, total_steps: int = 1) -> Step:
    """Return the step of `method` on `problem`, for a run of `total_steps` steps."""
    problem = problem.drop_batches()
    weights = as_list(problem.params)
    weight_names = assign_unique_names(weights).values()
    shared_hyperparameters = _create_shared_hyperparameters(method)
    representation = REPRESENTATIONS.get(method.representation)
    if representation and not method.is_boolean:  # a Boolean program is built in its representation
        problem, weights = binarize_weights(problem, representation)
    is_flat = method.is_boolean and weights[0].ndim == 1  # a program has one parameter
    if method.user_rule and Role.VECTOR in method.plan_call().roles.values() and not is_flat:
        params = as_list(problem.params)
        problem, views = flatten_parameters(problem)
        weights = _substitute_parameters(weights, dict(zip(params, views, strict=True)))
    result = _call_rule(method, problem, shared_hyperparameters, total_steps)
    bits = as_list(problem.params) if representation and representation.is_discrete else []
    if representation and isinstance(result, FullBatchMethod):
        raise ValueError("A full-batch method needs a cost that is continuous in the weights.")
    if bits and isinstance(result, EvaluatedAt):
        raise ValueError("A rule for bits can't return EvaluatedAt, whose weights may be real.")
    metrics = problem.get_evaluation_metrics()
    graphs = [*weights, *metrics.values()]
    if isinstance(result, EvaluatedAt):
        graphs = _substitute_parameters(graphs, result.weights)

    known_state = [*as_list(problem.params), *shared_hyperparameters.values()]
    if not isinstance(result, FullBatchMethod):
        updates, batch_method = [*result, *problem.updates], None
    elif problem.updates:
        raise ValueError(f"{method.name} is a full-batch method, and can't apply Problem.updates.")
    else:
        updates, batch_method = [], result
        known_state += result.state
    variables = _collect_state(known_state, problem, updates)
    recorded = {
        name: variable
        for name, variable in variables.items()
        if isinstance(variable.type, DenseTensorType)
        and variable not in shared_hyperparameters.values()
    }
    return Step(
        problem,
        updates,
        batch_method,
        variables,
        scalars={name: v for name, v in recorded.items() if v.ndim == 0},
        # An array of integers is a random state.
        arrays={name: v for name, v in recorded.items() if v.ndim and "float" in v.dtype},
        weights=dict(zip(weight_names, graphs[: len(weights)], strict=True)),
        metrics=dict(zip(metrics, graphs[len(weights) :], strict=True)),
        bits=bits,
    )


def _create_shared_hyperparameters(method: Method) -> dict[str, SharedVariable]:
    """Return a built-in method's numeric hyperparameters as shared variables.

    One compiled function then serves every point of a grid.
    """
    ranges = {} if method.user_rule else get_declared_ranges(get_built_in_rule(method.name))
    return {
        name: pytensor.shared(np.float64(value), name=name)  # type: ignore[arg-type]
        for name, value in method.hyperparameters.items()
        if name in ranges and value is not None
    }


def _collect_state(
    known_state: list[SharedVariable], problem: Problem, updates: Updates
) -> dict[str, SharedVariable]:
    """Return `known_state`, followed by every other updated variable, by unique name."""
    updated = collect_reachable_updates(problem.list_graphs(), updates)
    names = assign_state_names(known_state, [*dict(updates), *updated])
    for variable in names:
        if not isinstance(variable.type, DenseTensorType | RandomGeneratorType):
            raise TypeError(f"{variable} can't be checkpointed: keep state in dense arrays.")
    return {names[variable]: variable for variable in [*known_state, *updated]}


def _substitute_parameters(
    graphs: list[Variable], replacements: dict[Variable, Variable]
) -> list[Variable]:
    """Apply `replacements` simultaneously, since each value may depend on any of the parameters."""
    placeholders = {param: param.type() for param in replacements}
    graphs = graph_replace(graphs, placeholders, strict=False)
    graphs = [placeholders.get(graph, graph) for graph in graphs]
    values = {placeholders[param]: value for param, value in replacements.items()}
    return graph_replace(graphs, values, strict=False)


def _call_rule(
    method: Method,
    problem: Problem,
    shared_hyperparameters: dict[str, SharedVariable],
    total_steps: int,
) -> Updates | FullBatchMethod:
    """Call the rule of `method` with floatX set to the parameters' dtype, and check its result."""
    params = as_list(problem.params)
    hyperparameters = method.hyperparameters | shared_hyperparameters
    with pytensor.config.change_flags(floatX=get_widest_dtype(params)):
        supplied = {
            name: _supply_argument(name, problem, total_steps)
            for name in method.supplied_arguments
            if name not in hyperparameters
        }
        keywords = supplied | hyperparameters
        if method.user_rule:
            result = _call_user_rule(method.user_rule, method.plan_call(), problem, keywords)
        else:
            result = get_built_in_rule(method.name)(problem.cost, params, **keywords)
    if isinstance(result, FullBatchMethod):
        return result
    updates = result if isinstance(result, EvaluatedAt) else normalize_updates(result)
    if set(params).isdisjoint(variable for variable, _ in updates):
        raise ValueError("The rule updates no parameter: return (p, new value) for each one.")
    return updates


def _supply_argument(name: str, problem: Problem, total_steps: int) -> object:
    """Return the value for one of `Method.supplied_arguments`."""
    if name != "curvature":
        values = {"inputs": problem.inputs, "outputs": problem.outputs, "total_steps": total_steps}
        return values[name]
    if problem.outputs is None or problem.output_curvature is None:
        raise ValueError("This method needs the problem's outputs and output_curvature.")
    return bbprop(problem.outputs, problem.output_curvature, problem.params)


def _call_user_rule(
    user_rule: UserRule, call: RuleCall, problem: Problem, keywords: dict[str, object]
) -> object:
    """Call a new copy of `user_rule` with the graphs that its arguments are named for."""
    params = as_list(problem.params)
    roles = call.roles.values()
    graphs: dict[Role, object] = {
        Role.COST: problem.cost,
        Role.LIST: list(params),
        Role.VECTOR: params[0],
    }
    with user_rule.create_copy(get_widest_dtype(params)) as rule:
        if Role.GRADIENTS in roles:
            gradients = as_list(pytensor.grad(problem.cost, params))
            graphs[Role.GRADIENTS] = gradients[0] if Role.VECTOR in roles else gradients
        try:
            result = call.apply(rule, graphs, keywords)
            if isinstance(result, Iterator | ItemsView):
                result = list(result)
        except (TypeError, ValueError, AttributeError) as error:
            # The rule may have expected a vector and received a list, or the reverse.
            error.add_note(UserHint(call.describe_parameter_form()))
            raise
        return preserve_precision(result, problem.cost) if user_rule.is_theano else result
