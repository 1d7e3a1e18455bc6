"""Update lists: their validation, and the evaluation parameters that they may carry."""

from collections.abc import Mapping
from contextlib import ExitStack

import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates, is_float

type UpdatesLike = Updates | Mapping[SharedVariable, TensorVariable]

_EXPECTED_FORMAT = (
    "A rule must return a list of (shared variable, new value) pairs, or a dict of them"
)


class EvaluatedAt(Updates):
    """An update list whose model is evaluated at other values than those in its parameters.

    `weights` maps some or all parameters to these evaluation parameters, each a graph of shared
    variables, such as an average of iterates. Concatenation with `+` preserves `weights`.
    """

    def __init__(self, updates: UpdatesLike, weights: UpdatesLike) -> None:
        super().__init__(normalize_updates(updates))
        self.weights = dict(normalize_updates(weights))

    def __add__(self, other: Updates) -> EvaluatedAt:  # type: ignore[override]
        return EvaluatedAt([*self, *other], self.weights | get_evaluation_parameters(other))

    def __radd__(self, other: Updates) -> EvaluatedAt:
        return EvaluatedAt([*other, *self], self.weights)

    def __iadd__(self, other: Updates) -> EvaluatedAt:  # type: ignore[override]
        self.extend(other)
        self.weights |= get_evaluation_parameters(other)
        return self


def get_evaluation_parameters(updates: object) -> dict[SharedVariable, TensorVariable]:
    """Return the `weights` of an `EvaluatedAt`, or an empty dict for any other update list."""
    return updates.weights if isinstance(updates, EvaluatedAt) else {}


def normalize_updates(updates: object) -> Updates:
    """Validate `updates`, and return it as a list with each new value in its variable's type."""
    pairs = list(updates.items()) if isinstance(updates, Mapping) else updates
    if not isinstance(pairs, list | tuple) or not pairs:
        raise TypeError(f"{_EXPECTED_FORMAT}, not {updates!r}.")
    normalized = []
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{_EXPECTED_FORMAT}, but one item is {pair!r}.")
        variable, value = pair
        if not isinstance(variable, SharedVariable):
            raise TypeError(f"{_EXPECTED_FORMAT}, but {variable} is not a shared variable.")
        if isinstance(variable, TensorVariable) and is_float(variable):
            value = pt.cast(value, variable.dtype)
        normalized.append((variable, variable.type.filter_variable(value)))
    return normalized


def use_answer(updates: UpdatesLike) -> ExitStack:
    """Assign the evaluation parameters of `updates`, if it has any, to the parameters.

    In a `with` statement, the previous values are restored at the end of the block, so training is
    unaffected. Most rules are evaluated at their parameters, and for them this does nothing.
    """
    normalize_updates(updates)  # rejects anything else, such as parameters or a compiled function
    # Evaluate all graphs before any assignment, since one graph may read another's parameter.
    graphs = get_evaluation_parameters(updates)
    values = {p: graph.eval(mode="FAST_COMPILE") for p, graph in graphs.items()}
    restore_stack = ExitStack()
    for p, value in values.items():
        restore_stack.callback(p.set_value, p.get_value())
        p.set_value(value)
    return restore_stack
