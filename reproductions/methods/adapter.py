"""Apply any method to the caller's own variables, whatever arguments its rule takes."""

from collections.abc import Callable, Sequence

import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, graph_replace
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable

from reproductions.common.errors import InputError
from reproductions.methods.specs import Method, Spec, parse_methods
from reproductions.methods.step_builder import build_step
from reproductions.problems.problem import Problem, collect_reachable_updates
from symbolic.graph.variables import Updates, as_list
from symbolic.ops.random.draw import set_default_update
from symbolic.updates.update_list import normalize_updates

type UpdateMap = dict[SharedVariable, Variable]


def adapt_rule(spec: Spec) -> Callable[[TensorVariable, Sequence[SharedVariable]], Updates]:
    """Return a function from a cost and a list of parameters to the updates of `spec`.

    `spec` is a SPEC or a function. That may be a pasted Theano listing, which uses `theano` and `T`
    without importing them, and may take one flat vector `x`, as the post's CHF does.
    """
    method, *other_methods = parse_methods([spec])
    if other_methods or method.representation or method.uses_total_steps:
        raise InputError(
            f"adapt_rule takes one rule for real weights that needs no total_steps, not {spec!r}."
        )
    return lambda cost, params: list(build_updates(method, cost, as_list(params)).items())


def build_updates(
    method: Method, cost: TensorVariable, params: list[SharedVariable], total_steps: int = 1
) -> UpdateMap:
    """Return the updates by which `method` minimizes `cost`. They read and write `params`."""
    problem = Problem(cost, params, list(explicit_graph_inputs([cost])))
    default_updates = collect_reachable_updates([cost], [])
    try:
        step = build_step(method, problem, total_steps)
    finally:
        for variable, value in default_updates.items():  # flattening has modified them
            set_default_update(variable, value)
    if step.batch_method:
        raise ValueError(f"{method.name} is a full-batch method, and has no update list.")
    step_params = as_list(step.problem.params)
    if step_params == params:
        return dict(step.updates)
    return _unflatten_updates(dict(step.updates), step_params[0], params)


def _unflatten_updates(
    updates: UpdateMap, vector: SharedVariable, params: Sequence[SharedVariable]
) -> UpdateMap:
    """Rewrite the `updates` of a flat `vector` to read and write `params`.

    The caller's other functions, `get_value` and `set_value` therefore keep working.
    """
    joined = pt.concatenate([param.ravel() for param in params]).astype(vector.dtype)
    values = graph_replace(list(updates.values()), {vector: joined}, strict=False)
    updates = dict(zip(updates, values, strict=True))
    sizes = [param.get_value(borrow=True).size for param in params]
    segments = as_list(pt.split(updates.pop(vector), sizes, n_splits=len(sizes)))
    arrays = [segment.reshape(p.shape) for segment, p in zip(segments, params, strict=True)]
    return dict(normalize_updates([*zip(params, arrays, strict=True), *updates.items()]))
