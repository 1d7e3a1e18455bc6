"""Rewrites of logarithms and sums into forms that neither overflow nor lose precision.

Most are Theano's. Cost graphs written for Theano rely on them, as in `log(1 - sigmoid(x))`.
"""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.math import Prod, Sum
from pytensor.tensor.special import LogSoftmax, Softmax

from symbolic.compiler.rewrites.patterns import (
    SELECTION_OPS,
    get_exponents,
    get_reduced_axes,
    is_native_float,
    match_addend,
    match_operand,
    match_operands,
    negate,
    strip_ops,
)
from symbolic.graph.op_classes import get_op_class
from symbolic.graph.rewriting import Replacement, define_rewrite


@define_rewrite(*SELECTION_OPS)
def lift_selection(node: Apply) -> Replacement:
    """sigmoid(x).flatten() → sigmoid(x.flatten()), which exposes it to the other rewrites."""
    source, *other_inputs = node.inputs
    liftable = [ps.Sigmoid, ps.Neg]
    if type(node.op) is DimShuffle:  # Otherwise Σ exp(x) would stop sharing its terms.
        liftable.append(ps.Exp)
    if not (inputs := match_operands(source, *liftable)):
        return None
    [x] = inputs
    selection = Apply(node.op, [x, *other_inputs], [node.out.type.clone(x.dtype)()])
    return source.owner.op(selection.out)


@define_rewrite(DimShuffle)
def merge_dimshuffles(node: Apply) -> Replacement:
    """Merge consecutive `DimShuffle`s, as in x.T.T → x, so that equal factors are one variable."""
    [x] = node.inputs
    order = node.op.new_order
    if inputs := match_operands(x, DimShuffle):
        first_order = x.owner.op.new_order
        order = [axis if axis == "x" else first_order[axis] for axis in order]
        return DimShuffle(input_ndim=inputs[0].ndim, new_order=order)(inputs[0])
    is_identity = len(order) == x.ndim and all(
        axis == i or (axis == "x" and x.broadcastable[i]) for i, axis in enumerate(order)
    )
    return x if is_identity else None


@define_rewrite(ps.Add, ps.Sub)
def stabilize_complement(node: Apply) -> Replacement:
    """1 − sigmoid(x) → sigmoid(−x),  1 − exp(x) → −expm1(x),  1 ± erf(x) → erfc(∓x), and so on."""
    addend = match_addend(node.out, 1)
    subtrahend = match_operand(addend, ps.Neg)
    if (x := match_operand(subtrahend, ps.Sigmoid)) is not None:
        return pt.sigmoid(negate(x))
    if (x := match_operand(subtrahend, ps.Exp)) is not None:
        return 0 - pt.expm1(x)  # A negation would give −0 at x = 0.
    if (x := match_operand(subtrahend, ps.Erf)) is not None:
        return pt.erfc(x)
    if (x := match_operand(addend, ps.Erf)) is not None:
        return pt.erfc(negate(x))
    if (x := match_operand(subtrahend, ps.Erfc)) is not None:
        return pt.erf(x)
    return None


@define_rewrite(ps.Add, ps.Sub)
def stabilize_minus_one(node: Apply) -> Replacement:
    """exp(x) − 1 → expm1(x),  erf(x) − 1 → −erfc(x),  erfc(x) − 1 → −erf(x)."""
    term = match_addend(node.out, -1)
    if (x := match_operand(term, ps.Exp)) is not None:
        return pt.expm1(x)
    if (x := match_operand(term, ps.Erf)) is not None:
        return -pt.erfc(x)
    if (x := match_operand(term, ps.Erfc)) is not None:
        return -pt.erf(x)
    return None


@define_rewrite(ps.Log)
def stabilize_log(node: Apply) -> Replacement:
    """log(1 + x) → log1p(x),  log(sigmoid(x)) → −softplus(−x),  log(exp(x)) → x, and so on."""
    argument = node.inputs[0]
    if (x := match_addend(argument, 1)) is not None:
        return pt.log1p(x)
    if (x := match_operand(argument, ps.Sigmoid)) is not None:
        return -pt.softplus(negate(x))
    if (x := match_operand(argument, ps.Exp)) is not None:
        return x
    if (x := match_operand(argument, ps.Erfc)) is not None:
        return pt.switch(x > 1, pt.log(pt.erfcx(x)) - x * x, pt.log1p(-pt.erf(x)))
    if (x := match_operand(_match_negation(argument), ps.Expm1)) is not None:
        return pt.log1mexp(x)
    return None


def _match_negation(v: TensorVariable) -> TensorVariable | None:
    """Return x if `v` is −x or 0 − x."""
    return match_operand(v if match_operands(v, ps.Neg) else match_addend(v, 0), ps.Neg)


@define_rewrite(ps.Log)
def stabilize_log_bessel(node: Apply) -> Replacement:
    """log(ive(v, x)·exp(y)) → log ive(v, x) + y. PyTensor writes `iv` and `kv` as such products."""
    factors = match_operands(node.inputs[0], ps.Mul)
    if (
        len(factors) == 2
        and match_operands(factors[0], ps.Ive, ps.Kve)
        and match_operands(factors[1], ps.Exp)
    ):
        return pt.log(factors[0]) + pt.log(factors[1])
    return None


@define_rewrite(ps.Log1p)
def stabilize_log1p(node: Apply) -> Replacement:
    """Map log1p of exp(x), −exp(x) or −sigmoid(x) to softplus(x), log1mexp(x) or −softplus(x)."""
    argument = node.inputs[0]
    if (x := match_operand(argument, ps.Exp)) is not None:
        return pt.softplus(x)
    if (x := match_operand(match_operand(argument, ps.Neg), ps.Exp)) is not None:
        return pt.log1mexp(x)
    if (x := match_operand(match_operand(argument, ps.Neg), ps.Sigmoid)) is not None:
        return -pt.softplus(x)
    return None


@define_rewrite(ps.Log)
def lift_log(node: Apply) -> Replacement:
    """log(p[i]) → log(p)[i], for any of `SELECTION_OPS`, if p is a softmax or Σ exp(x)."""
    selected = node.inputs[0]
    source = strip_ops(selected, *SELECTION_OPS)
    if source is selected or not (match_operands(source, Softmax) or _match_sum_exp(source)):
        return None
    return selected.owner.op(pt.log(selected.owner.inputs[0]), *selected.owner.inputs[1:])


@define_rewrite(ps.Log)
def stabilize_log_softmax(node: Apply) -> Replacement:
    """log(softmax(x)) → log_softmax(x)."""
    softmax = node.inputs[0]
    x = match_operand(softmax, Softmax)
    return None if x is None else LogSoftmax(axis=softmax.owner.op.axis)(x)


def _match_sum_exp(total: TensorVariable) -> list[TensorVariable]:
    """Return [x] if `total` is a sum of exp(x) along some axes, else []."""
    return match_operands(match_operand(total, Sum), ps.Exp)


@define_rewrite(ps.Log)
def stabilize_log_sum_exp(node: Apply) -> Replacement:
    """log Σ exp(x) → logsumexp(x),  log(exp(x) + exp(y)) → logaddexp(x, y)."""
    total = node.inputs[0]
    if inputs := _match_sum_exp(total):
        return pt.logsumexp(inputs[0].astype(total.dtype), get_reduced_axes(total))
    exponents = get_exponents(total)
    return pt.logaddexp(*exponents) if exponents else None


@define_rewrite(ps.Log, ps.Sign)
def stabilize_determinant(node: Apply) -> Replacement:
    """Compute log|det(A)|, log(det(A)) and sign(det(A)) with `SLogDet`, which can't overflow."""
    is_log = get_op_class(node.op) is ps.Log
    abs_operand = match_operand(node.inputs[0], ps.Abs) if is_log else None
    determinant = node.inputs[0] if abs_operand is None else abs_operand
    if inputs := match_operands(determinant, Det):
        sign, log_abs = SLogDet()(*inputs)
    elif (
        match_operands(determinant, Blockwise) and get_op_class(determinant.owner.op.core_op) is Det
    ):
        sign, log_abs = Blockwise(SLogDet(), "(m,m)->(),()")(*determinant.owner.inputs)
    else:
        return None
    if not is_log:
        return sign
    return pt.switch(sign < 0, np.float32(np.nan), log_abs) if abs_operand is None else log_abs


@define_rewrite(ps.Log)
def stabilize_log_prod(node: Apply) -> Replacement:
    """log|Π x| → Σ log|x|, and log Π x → Σ log x for an x that can't be negative."""
    product = match_operand(node.inputs[0], ps.Abs)
    if product is None:
        product = node.inputs[0]
        if not match_operands(match_operand(product, Prod), ps.Abs, ps.Sqr, ps.Exp):
            return None
    x = match_operand(product, Prod)
    if x is None or not is_native_float(x):
        return None
    return pt.log(x if match_operands(x, ps.Exp) else abs(x)).sum(product.owner.op.axis)


@define_rewrite(ps.Sign)
def stabilize_sign_prod(node: Apply) -> Replacement:
    """sign(Π x) → Π sign(x), which can't underflow. It is in the gradient of log|Π x|."""
    product = node.inputs[0]
    x = match_operand(product, Prod)
    return None if x is None else pt.sign(x).prod(product.owner.op.axis)
