"""Determine whether a script's updates descend or ascend the gradient."""

from collections.abc import Sequence

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, ancestors, graph_inputs, graph_replace

from reproductions.common.errors import InputError
from reproductions.problems.problem import collect_reachable_updates
from reproductions.problems.state_names import assign_state_names
from reproductions.recording.training_function import depends_on
from reproductions.scripts.observer import Gradient, ObservedFunction


def is_gradient_ascent(
    function: ObservedFunction, params: Sequence[SharedVariable], gradients: Sequence[Gradient]
) -> bool:
    """Return whether the pending call of `function` moves `params` in the direction of `gradients`.

    Each parameter's update is evaluated with a gradient of 1 and of -1. An update that reads the
    data in another way, as for a curvature that may be negative, is ignored.
    """
    leaves = graph_inputs([gradient.cost for gradient in gradients])
    data = {leaf for leaf in leaves if not isinstance(leaf, Constant)} - function.updates.keys()
    differences = {}
    for param in params:
        update = function.updates.get(param, param)
        positive, negative = (_replace_gradients(update, gradients, value) for value in (1, -1))
        if not depends_on([positive], data):
            differences[param] = positive - negative
    values = _evaluate_graphs(list(differences.values()), function)
    signs = dict(zip(differences, map(_compute_dominant_sign, values), strict=True))
    ascending = [param for param, sign in signs.items() if sign > 0]
    if ascending and -1 in signs.values():
        names = ", ".join(assign_state_names([], ascending).values())
        raise InputError(
            f"The script maximizes its cost over {names}, but minimizes it over other parameters. "
            "Select one group with --params."
        )
    return bool(ascending)


def _replace_gradients(graph: Variable, gradients: Sequence[Gradient], value: int) -> Variable:
    replacements = {
        result: pt.full_like(variable, value, dtype=result.dtype)
        for gradient in gradients
        for variable, result in zip(gradient.wrt, gradient.results, strict=True)
    }
    return graph_replace(graph, replacements, strict=False)


def _evaluate_graphs(graphs: list[Variable], function: ObservedFunction) -> list[np.ndarray]:
    """Evaluate `graphs` with the arguments of the pending call of `function`. No state changes."""
    reached = set(ancestors(graphs))
    givens = {key: value for key, value in function.givens.items() if key in reached}
    replacements = [value for value in givens.values() if isinstance(value, Variable)]
    reached.update(ancestors(replacements))
    pairs = zip(function.inputs, function.pending_values, strict=True)
    arguments = {variable: value for variable, value in pairs if variable in reached}
    random_states = collect_reachable_updates([*graphs, *replacements], [])
    evaluate = pytensor.function(
        list(arguments),
        graphs,
        mode="FAST_COMPILE",
        updates={state: state for state in random_states},
        givens=givens,
        allow_input_downcast=True,
        on_unused_input="ignore",
    )
    with np.errstate(all="ignore"):
        return evaluate(*arguments.values())


def _compute_dominant_sign(values: np.ndarray) -> int:
    """Return the sign that has over three quarters of the magnitude of `values`, or else 0."""
    total = np.sum(values)
    return int(np.sign(total)) if abs(total) > np.abs(values).sum() / 2 else 0
