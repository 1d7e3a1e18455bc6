"""The tangent rule of each Op, registered by its exact class.

A rule's result may still have to be broadcast or cast to the type of the node's output.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Constant, Variable, ancestors
from pytensor.graph.null_type import NullType
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.summary import SLogDet
from pytensor.tensor.math import Dot, Max, Min, Prod, Sum
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from symbolic.compiler.rewrites.patterns import get_reduced_axes
from symbolic.graph.op_classes import get_op_class, get_owner_class
from symbolic.graph.rewriting import rebuild_graph
from symbolic.ops.product_derivatives import compute_cumprod_tangent, multiply_others
from symbolic.ops.softmax import normalize_exponential

type Tangent = Variable | None
# A function of a node and its inputs' tangents. It returns a list if the Op has several outputs.
type TangentRule = Callable[[Apply, Sequence[Tangent]], Tangent | list[Tangent]]
TANGENT_RULES: dict[type | None, TangentRule] = {}


class NoTangentRuleError(Exception):
    """No rule applies to the node, so its tangent must be derived from its pullback."""


def register_tangent_rule(*op_classes: type) -> Callable[[TangentRule], TangentRule]:
    """Register a rule for the Ops for which `get_op_class` is one of `op_classes`."""

    def register(rule: TangentRule) -> TangentRule:
        TANGENT_RULES.update(dict.fromkeys(op_classes, rule))
        return rule

    return register


def get_tangent_rule(node: Apply) -> TangentRule:
    """Return the tangent rule for `node`, or raise `NoTangentRuleError`."""
    if isinstance(node.op, ps.ScalarOp):  # The rules are for tensors.
        raise NoTangentRuleError
    if rule := TANGENT_RULES.get(get_op_class(node.op)):
        return rule
    if type(node.op) is Elemwise and node.nout == 1:
        return _differentiate_by_scalar_gradient
    raise NoTangentRuleError


def add_tangents(terms: Iterable[Tangent]) -> Tangent:
    """Return the sum of `terms`, or None if they are all None."""
    nonzero = [term for term in terms if term is not None]
    return reduce(pt.add, nonzero) if nonzero else None


def materialize_zeros(tangent: Tangent, variable: Variable) -> Variable:
    """Return `tangent`, or zeros like `variable` if it is None."""
    return variable.zeros_like() if tangent is None else tangent


@register_tangent_rule(ps.Add, ps.Second, ps.Cast, ps.Identity)
def _differentiate_add(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    return add_tangents(tangents)


@register_tangent_rule(ps.Sub)
def _differentiate_sub(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    return _subtract_tangents(*tangents)


@register_tangent_rule(ps.Mul)
def _differentiate_mul(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    return add_tangents(
        pt.mul(tangent, *node.inputs[:i], *node.inputs[i + 1 :])
        for i, tangent in enumerate(tangents)
        if tangent is not None
    )


@register_tangent_rule(ps.TrueDiv)
def _differentiate_div(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    """d(x/y) = (dx − x/y·dy)/y. The gradient uses y², which can overflow."""
    dx, dy = tangents
    divisor_term = None if dy is None else node.out * dy
    return _subtract_tangents(dx, divisor_term) / node.inputs[1]


@register_tangent_rule(ps.Switch)
def _differentiate_switch(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    zero = _make_constant(np.zeros((), node.out.dtype), node.out.ndim)
    return pt.switch(node.inputs[0], *(zero if t is None else t for t in tangents[1:]))


def _subtract_tangents(first: Tangent, second: Tangent) -> Variable:
    if second is None:
        return first
    return -second if first is None else first - second


def _make_constant(value: np.ndarray, ndim: int) -> Variable:
    return pt.constant(value.reshape((1,) * ndim), dtype=value.dtype)


def _differentiate_by_scalar_gradient(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    """Apply the scalar Op's pullback to the tangents: a diagonal Jacobian is its own transpose."""
    op = node.op.scalar_op
    scalar_node = op.make_node(*(ps.get_scalar_type(v.dtype)() for v in node.inputs))
    cotangent = scalar_node.out.type()
    gradients = op.pullback(scalar_node.inputs, scalar_node.outputs, [cotangent])
    tensors = dict(zip(scalar_node.inputs, node.inputs, strict=True))
    tensors[scalar_node.out] = node.out
    terms = []
    for gradient, tangent in zip(gradients, tangents, strict=True):
        if tangent is None or isinstance(gradient.type, DisconnectedType):
            continue
        if isinstance(gradient.type, NullType):
            raise NoTangentRuleError
        if cotangent not in ancestors([gradient]):
            continue
        if not _is_linear(gradient, cotangent):
            raise NoTangentRuleError
        terms.append(_lift_to_tensors(gradient, tensors | {cotangent: tangent}, node.out.ndim))
    return add_tangents(terms)


def _is_linear(scalar: Variable, cotangent: Variable) -> bool:
    """Return whether `scalar` is structurally linear in `cotangent`. A clipped one is not."""
    if scalar.owner is None:
        return scalar is cotangent or (isinstance(scalar, Constant) and scalar.data == 0)
    op_class = get_owner_class(scalar)
    inputs = scalar.owner.inputs
    dependents = [v for v in inputs if cotangent in ancestors([v])]
    if op_class in (ps.Add, ps.Sub, ps.Neg):
        linear_inputs = inputs
    elif op_class is ps.Switch and inputs[0] not in dependents:
        linear_inputs = inputs[1:]
    elif op_class is ps.Mul and len(dependents) == 1:
        linear_inputs = dependents
    elif op_class is ps.TrueDiv and dependents == inputs[:1]:
        linear_inputs = inputs[:1]
    else:
        return False
    return all(_is_linear(v, cotangent) for v in linear_inputs)


def _lift_to_tensors(scalar: Variable, tensors: dict[Variable, Variable], ndim: int) -> Variable:
    """Return the graph of `scalar` as `Elemwise` Ops. `tensors` maps its inputs to tensors."""
    return rebuild_graph(
        [scalar],
        lambda node, inputs: Elemwise(node.op).make_node(*inputs).outputs,
        tensors,
        lambda constant: _make_constant(np.asarray(constant.data, constant.dtype), ndim),
    )[0]


@register_tangent_rule(Subtensor, AdvancedSubtensor, ExtractDiag, Split)
@register_tangent_rule(Alloc, DimShuffle, JoinDims, Reshape, SpecifyShape, SplitDims, Sum)
def _differentiate_linear_op(node: Apply, tangents: Sequence[Tangent]) -> list[Tangent]:
    """Apply the Op to the tangent of its first input. The other inputs are indices and shapes."""
    return node.op.make_node(tangents[0], *node.inputs[1:]).outputs


@register_tangent_rule(ViewOp)
def _differentiate_view(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    return tangents[0]


@register_tangent_rule(IncSubtensor, AdvancedIncSubtensor)
def _differentiate_inc_subtensor(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    if tangents[1] is None and not node.op.set_instead_of_inc:
        return tangents[0]
    base, values = map(materialize_zeros, tangents[:2], node.inputs[:2], strict=True)
    return node.op(base, values, *node.inputs[2:])


@register_tangent_rule(MakeVector, Join)
def _differentiate_join(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    return node.op(*map(materialize_zeros, tangents, node.inputs, strict=True))


@register_tangent_rule(Dot)
def _differentiate_dot(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    A, B = node.inputs
    dA, dB = tangents
    left = None if dA is None else node.op(dA, B)
    right = None if dB is None else node.op(A, dB)
    return add_tangents([left, right])


@register_tangent_rule(SLogDet)
def _differentiate_slogdet(node: Apply, tangents: Sequence[Tangent]) -> list[Tangent]:
    """The sign is constant, and the tangent of log|det A| is trace(A⁻¹·dA)."""
    [A], [dA] = node.inputs, tangents
    return [None, (pt.linalg.inv(A).mT * dA).sum(axis=(-2, -1))]


@register_tangent_rule(Blockwise)
def _differentiate_blockwise(node: Apply, tangents: Sequence[Tangent]) -> Tangent | list[Tangent]:
    """Apply the rule of `Dot` or `SLogDet`, which also holds for stacks of matrices."""
    core_class = get_op_class(node.op.core_op)
    if core_class not in (Dot, SLogDet):
        raise NoTangentRuleError
    return TANGENT_RULES[core_class](node, tangents)


@register_tangent_rule(Max, Min)
def _differentiate_extremum(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    """Sum the tangents of all elements that attain the extremum, as the gradient does."""
    [x], [dx] = node.inputs, tangents
    axes = get_reduced_axes(node.out)
    return (pt.eq(pt.expand_dims(node.out, axes), x) * dx).sum(axes)


@register_tangent_rule(Prod)
def _differentiate_prod(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    x = node.inputs[0].astype(node.out.dtype)
    return (multiply_others(x, node.op.axis) * tangents[0]).sum(node.op.axis)


@register_tangent_rule(CumOp)
def _differentiate_cumulative_op(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    [x], [dx] = node.inputs, tangents
    return node.op(dx) if node.op.mode == "add" else compute_cumprod_tangent(x, dx, node.op.axis)


@register_tangent_rule(Softmax)
def _differentiate_softmax(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    p = node.out
    [dx] = tangents
    return p * (dx - (p * dx).sum(node.op.axis, keepdims=True))


@register_tangent_rule(LogSoftmax)
def _differentiate_log_softmax(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    [x], [dx] = node.inputs, tangents
    p = pt.special.softmax(x, node.op.axis)
    return dx - (p * dx).sum(node.op.axis, keepdims=True)


@register_tangent_rule(LogSumExp)
def _differentiate_logsumexp(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    [x], [dx] = node.inputs, tangents
    p = pt.special.softmax(x, node.op.axis)
    return (p * dx).sum(node.op.axis)


@register_tangent_rule(LogAddExp)
def _differentiate_logaddexp(node: Apply, tangents: Sequence[Tangent]) -> Tangent:
    if node.nin == 1:
        return tangents[0]
    return add_tangents(
        normalize_exponential(node.inputs, i) * tangent
        for i, tangent in enumerate(tangents)
        if tangent is not None
    )
