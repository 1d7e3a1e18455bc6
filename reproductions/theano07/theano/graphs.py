"""Theano's shared variables, loops and derivatives, where they differ from PyTensor's."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.gradient import DisconnectedGrad, DisconnectedType, pushforward
from pytensor.graph import Apply, Variable, ancestors, clone_replace, graph_replace
from pytensor.graph.traversal import applys_between, toposort, walk
from pytensor.scan import views
from pytensor.scan.basic import get_updates_and_outputs
from pytensor.scan.op import Scan
from pytensor.scan.utils import until
from pytensor.tensor import TensorLike, TensorType
from pytensor.tensor.math import Argmax, Max, Min

from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.theano.tensors import to_static_shape
from symbolic.autodiff import operators as autodiff
from symbolic.graph.variables import Tensors, as_list


class _ExactTypeCheck(type):
    def __instancecheck__(cls, value: object) -> bool:
        return type(value) is pt.TensorVariable


class TensorVariable(metaclass=_ExactTypeCheck):
    """Unlike PyTensor's class, this excludes shared variables and constants in `isinstance`."""

    def __new__(
        cls,
        type: TensorType,
        owner: Apply | None = None,
        index: int | None = None,
        name: str | None = None,
    ) -> pt.TensorVariable:
        return pt.TensorVariable(type, owner, index, name)


def shared(
    value: object,
    name: str | None = None,
    strict: bool = False,
    allow_downcast: bool | None = None,
    *,
    broadcastable: Iterable[bool] | None = None,
    **kwargs: object,
) -> SharedVariable:
    """Return a shared variable, with `broadcastable` converted to a static shape."""
    if getattr(value, "dtype", None) == "bool":
        raise TypeError("Theano has no bool dtype. Pass value.astype('int8').")
    shape = {} if broadcastable is None else {"shape": to_static_shape(broadcastable)}
    return pytensor.shared(value, name, strict, allow_downcast, **shape, **kwargs)


def clone(
    output: Tensors,
    replace: Mapping[Variable, Variable] | Iterable[tuple[Variable, Variable]] | None = None,
    strict: bool = True,
    share_inputs: bool = True,
    copy_inputs: bool | None = None,
) -> Tensors:
    """Copy a graph. `copy_inputs` is an older name for `share_inputs`.

    Without `share_inputs` the inputs are copied too, and a shared variable's copy shares its value.
    """
    share_inputs = share_inputs if copy_inputs is None else copy_inputs
    return clone_replace(output, replace, rebuild_strict=strict, copy_inputs_over=share_inputs)


def inputs(
    variable_list: Sequence[Variable], blockers: Collection[Variable] | None = None
) -> list[Variable]:
    """Return the leaves of the graph of `variable_list`, in Theano's traversal order."""

    def get_parents(v: Variable) -> list[Variable]:
        return v.owner.inputs[::-1] if v.owner and v not in (blockers or ()) else []

    return [v for v in walk(variable_list, get_parents, bfs=False) if v.owner is None]


class OrderedUpdates(dict[SharedVariable, Variable]):
    """A dict of updates that can be merged with another by `+`."""

    def __add__(self, other: Mapping[SharedVariable, Variable]) -> OrderedUpdates:
        if any(self.get(variable, value) is not value for variable, value in dict(other).items()):
            raise KeyError("The operands have different updates for the same variable.")
        return OrderedUpdates(self | dict(other))

    def __radd__(self, other: Mapping[SharedVariable, Variable]) -> OrderedUpdates:
        return OrderedUpdates(other) + self


def _add_random_updates(fn: Callable[..., object]) -> Callable[..., object]:
    """Wrap the loop body `fn` to advance every random stream that it uses in each iteration.

    As in Theano, that includes the random variables that were defined outside the loop.
    """

    def step(*args: Variable) -> object:
        condition, outputs, updates = get_updates_and_outputs(fn(*args))
        conditions = [] if condition is None else [condition]
        variables = ancestors([*outputs, *updates.values(), *conditions], blockers=args)
        state = (v for v in variables if isinstance(v, SharedVariable))
        random_updates = {v: v.default_update for v in state if v.default_update is not None}
        return outputs, random_updates | updates, *(until(c) for c in conditions)

    return step


def _wrap_loop(loop: Callable[..., Any]) -> Callable[..., tuple[Tensors, OrderedUpdates]]:
    """Wrap `scan` or a variant of it to return OrderedUpdates, and to ignore `mode`."""

    @functools.wraps(loop)
    def call(
        fn: Callable[..., object], *args: object, **kwargs: object
    ) -> tuple[Tensors, OrderedUpdates]:
        # PyTensor deprecates returning a loop's updates, and the random streams that need them.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            outputs, updates = loop(_add_random_updates(fn), *args, **kwargs | {"mode": None})
        return outputs, OrderedUpdates(updates)

    return call


scan = _wrap_loop(views.scan)
map = _wrap_loop(views.map)
reduce = _wrap_loop(views.reduce)
foldl = _wrap_loop(views.foldl)
foldr = _wrap_loop(views.foldr)


def ifelse(
    condition: TensorLike, then_branch: Tensors, else_branch: Tensors, name: str | None = None
) -> Tensors:
    """Build one IfElse per output, since PyTensor cannot differentiate a subset of its outputs."""
    if not isinstance(then_branch, list | tuple):
        return pytensor.ifelse(condition, then_branch, else_branch, name)
    pairs = zip(then_branch, else_branch, strict=True)
    return type(then_branch)(ifelse(condition, a, b, name) for a, b in pairs)


def _reject_integers(wrt: Tensors, allow_scalars: bool) -> None:
    """Raise UnsupportedFeatureError if a variable in `wrt` has an integer dtype.

    Theano truncated such a variable's tangent, and its Ops disagreed on the derivative.
    """
    for x in as_list(wrt):
        is_integer = getattr(x, "dtype", "").startswith(("int", "uint"))
        if is_integer and not (allow_scalars and x.ndim == 0):
            raise UnsupportedFeatureError(
                f"Cannot differentiate with respect to {x}, which has dtype {x.dtype}. "
                "Use a floating-point dtype."
            )


@functools.wraps(pytensor.grad, assigned=())
def grad(cost: Variable | None, wrt: Tensors, *args: object, **kwargs: object) -> Tensors:
    """Call `pytensor.grad`, unless `wrt` includes an integer array."""
    _reject_integers(wrt, allow_scalars=True)
    return pytensor.grad(cost, wrt, *args, **kwargs)


def Lop(
    f: Tensors,
    wrt: Tensors,
    eval_points: Tensors,
    consider_constant: Sequence[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Tensors:
    """Return the vector-Jacobian product, unless `wrt` includes an integer array."""
    _reject_integers(wrt, allow_scalars=True)
    return autodiff.Lop(f, wrt, eval_points, consider_constant, disconnected_inputs)


def Rop(f: Tensors, wrt: Tensors, eval_points: Tensors) -> Tensors:
    """Return the Jacobian-vector product.

    A graph with a loop, `max` or `min` uses each Op's forward-mode rule, as in Theano. That takes
    one loop instead of two, and at a tie it follows only the first extremum.
    """
    _reject_integers(wrt, allow_scalars=False)
    outputs = as_list(f)
    constants = [n.out for n in applys_between([], outputs) if isinstance(n.op, DisconnectedGrad)]
    if any(isinstance(node.op, Scan | Max | Min) for node in applys_between(constants, outputs)):
        with suppress(NotImplementedError):
            rewritten = _replace_extrema_with_indexing(f, wrt)
            return pushforward(rewritten, wrt, eval_points, "ignore", use_op_pushforward=True)
    return autodiff.Rop(f, wrt, eval_points)


class _DisconnectedArgmax(Argmax):
    """An `argmax` whose tangent is disconnected, where PyTensor's `pushforward` raises an error."""

    def pushforward(self, *_: object, **__: object) -> list[Variable]:
        return [DisconnectedType()()]


def _replace_extrema_with_indexing(f: Tensors, wrt: Tensors) -> Tensors:
    """Return `f` with each `max` or `min` along a matrix's axis replaced by `x[argmax(x)]`.

    PyTensor's rule sums the tangents of all tied elements, where Theano's took the first.
    """
    outputs = as_list(f)
    for node in reversed(list(toposort(outputs, blockers=set(ancestors(as_list(wrt)))))):
        if isinstance(node.op, Max | Min) and (node.inputs[0].ndim, node.out.ndim) == (2, 1):
            rows = node.inputs[0] if node.op.axis == (1,) else node.inputs[0].T
            indices = _DisconnectedArgmax((1,))(rows if isinstance(node.op, Max) else -rows)
            extrema = node.out.type.filter_variable(rows[pt.arange(rows.shape[0]), indices])
            outputs = graph_replace(outputs, {node.out: extrema})
    return type(f)(outputs) if isinstance(f, list | tuple) else outputs[0]
