"""Identify a script's training function, its cost and its parameters, or ask the user to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors
from pytensor.graph.basic import equal_computations
from pytensor.tensor import TensorVariable
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from reproductions.common.errors import InputError
from reproductions.problems.state_names import assign_state_names, get_creation_index
from reproductions.scripts.observer import Gradient, ObservedFunction
from symbolic.graph.variables import is_float


@dataclass(frozen=True)
class Selection:
    """The user's answers to ambiguities. Each is a name, or a number in the list of candidates."""

    function: str | None = None
    cost: str | None = None
    params: Sequence[str] = ()


class Training(NamedTuple):
    """The graphs of a script, just before its first training step."""

    function: ObservedFunction  # the training function
    cost_index: int  # the index of the cost in `function.outputs`
    functions: list[ObservedFunction]  # every function that the script has compiled
    gradients: list[Gradient]  # every call of `grad`


def describe_function(function: ObservedFunction) -> str:
    """Return text such as `train (net.py, line 60)`."""
    file, line = function.location
    return f"{function.name or 'the function'} ({Path(file).name}, line {line})"


def is_training_function(
    called: ObservedFunction,
    functions: Sequence[ObservedFunction],
    gradients: Sequence[Gradient],
    choice: str | None,
    selected: ObservedFunction | None,
) -> bool:
    """Return whether `called` is the training function among the `functions` compiled so far.

    A candidate has updates and a scalar output. Unless `choice` names one, candidates whose updates
    use a gradient are preferred. Raise InputError if `called` is one of several matches, or if it
    matches although another function is `selected` already.
    """
    candidates = [f for f in functions if f.updates and any(map(_is_float_scalar, f.outputs))]
    if called not in candidates:
        return False
    if choice:
        matches = _match_choice(choice, {f: f.name for f in candidates})
    else:
        results = [result for gradient in gradients for result in gradient.results]
        matches = [f for f in candidates if depends_on(f.updates.values(), results)] or [
            f
            for f in candidates  # a function that decays a learning rate returns that variable
            if any(output.owner for output in f.outputs) and not f.updates.keys() & f.outputs
        ]
    if called in matches and (selected or len(matches) > 1):
        descriptions = {f: describe_function(f) for f in candidates}
        raise _create_ambiguity_error(
            "The training function is ambiguous", "--function", descriptions
        )
    return called in matches


def select_cost_output(
    function: ObservedFunction, gradients: Sequence[Gradient], choice: str | None
) -> int:
    """Return the index of the scalar output that is differentiated, or is a term of such a cost."""
    outputs = dict(enumerate(function.outputs))
    scalars = [index for index, output in outputs.items() if _is_float_scalar(output)]
    costs = [gradient.cost for gradient in gradients if gradient.cost is not None]
    if choice:
        matches = _match_choice(choice, {index: outputs[index].name for index in scalars})
    else:
        matches = (
            [index for index in scalars if outputs[index] in costs]
            or [index for index in scalars if depends_on(costs, [outputs[index]])]
            or scalars
        )
    if len(matches) != 1:
        descriptions = {
            index: f"{outputs[index].name or 'unnamed'}, at index {index}" for index in scalars
        }
        cause = f"The cost among the outputs of {describe_function(function)} is ambiguous"
        raise _create_ambiguity_error(cause, "--cost", descriptions)
    return matches[0]


def select_parameters(
    cost: Variable,
    updates: Mapping[SharedVariable, Variable],
    gradients: Sequence[Gradient],
    choices: Sequence[str],
) -> list[SharedVariable]:
    """Return the variables that `cost` reads, `updates` change, and the script differentiates."""
    reached = set(ancestors([cost]))
    candidates = [
        v for v in updates if v in reached and isinstance(v, TensorVariable) and is_float(v)
    ]
    candidates.sort(key=get_creation_index)
    names = assign_state_names([], candidates)
    descriptions = {v: f"{names[v]} {v.get_value(borrow=True).shape}" for v in candidates}
    if choices:
        matches = [_match_choice(choice, names) for choice in choices]
        if not all(matches):
            cause = f"{choices[matches.index([])]!r} is not a candidate parameter"
            raise _create_ambiguity_error(cause, "--params A,B,...", descriptions)
        return [v for v in candidates if [v] in matches]
    differentiated = list_differentiated_variables(gradients)
    params = [v for v in differentiated if v in names]
    results = [result for gradient in gradients for result in gradient.results]
    other_updates = [updates[v] for v in candidates if v not in params]
    if not params or depends_on(other_updates, results):
        cause = "The script's calls of grad don't determine the parameters"
        raise _create_ambiguity_error(cause, "--params A,B,...", descriptions)
    return params


def select_gradient(
    output: Variable, updates: Iterable[Variable], gradients: Sequence[Gradient]
) -> Gradient | None:
    """Return the one of `gradients` that `updates` follow, or None if there is none.

    Its cost may differ from the training function's `output`, as by a penalty on the weights.
    """
    reached = set(ancestors(list(updates)))
    gradients = [gradient for gradient in gradients if gradient.cost is not None]
    gradients = [g for g in gradients if not reached.isdisjoint(g.results)] or gradients
    gradients = [g for g in gradients if g.cost is output] or gradients
    if not gradients:
        return None
    first = gradients[0]
    if not all(equal_computations([g.cost], [first.cost]) for g in gradients):
        raise InputError(
            "The script's updates use the gradients of several costs, and the training function "
            "returns none of them. Make it return the cost that --method should minimize."
        )
    return first


def list_differentiated_variables(gradients: Sequence[Gradient]) -> list[Variable]:
    """Return the `wrt` variables in order, with `x` in place of a subtensor such as `x[rows]`."""
    variables = []
    for gradient in gradients:
        for variable in gradient.wrt:
            while variable.owner and isinstance(variable.owner.op, Subtensor | AdvancedSubtensor):
                variable = variable.owner.inputs[0]
            variables.append(variable)
    return list(dict.fromkeys(variables))


def depends_on(graphs: Iterable[Variable], variables: Collection[Variable]) -> bool:
    """Return whether any of `variables` is one of `graphs` or an ancestor of one."""
    return not set(variables).isdisjoint(ancestors(list(graphs)))


def _is_float_scalar(variable: Variable) -> bool:
    return isinstance(variable, TensorVariable) and variable.ndim == 0 and is_float(variable)


def _match_choice[Item](choice: str, names: Mapping[Item, str | None]) -> list[Item]:
    """Return the keys of `names` whose name or 1-based position is `choice`."""
    return [item for n, (item, name) in enumerate(names.items(), 1) if choice in (name, str(n))]


def _create_ambiguity_error[Item](
    cause: str, option: str, descriptions: Mapping[Item, str]
) -> InputError:
    """Return an error that numbers the candidates, and names the `option` that selects one."""
    lines = [f"  {n}  {text}" for n, text in enumerate(descriptions.values(), 1)]
    header = f"{cause}. Answer with {option}, by name or by number:"
    return InputError("\n".join([header, *(lines or ["  (it is empty)"])]))
