"""Rewrites of graphs that PyTensor builds, where they are wrong for some inputs.

Its gradients of `prod` and `cumprod` fail at zeros, and its integer `min`, `argmin` and boolean
`cumsum` overflow. These rewrites match PyTensor's exact graphs, so they are in the first pass.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.basic import equal_computations
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Max, Prod
from pytensor.tensor.subtensor import Subtensor

from symbolic.compiler.rewrites.patterns import (
    Fraction,
    get_reduced_axes,
    match_operand,
    match_operands,
)
from symbolic.graph.op_classes import get_owner_class
from symbolic.graph.rewriting import Replacement, define_rewrite
from symbolic.ops.product_derivatives import compute_cumprod_gradient, multiply_others


def _is_gradient(gradient: Variable, output: Variable, cotangent: Variable) -> bool:
    """Return whether `gradient` is the pullback of `cotangent` through the Op of `output`.

    PyTensor builds that pullback again, and the two graphs must be equal.
    """
    node = output.owner
    if cotangent.ndim != output.ndim:
        return False
    expected = node.op.pullback(node.inputs, [output], [cotangent])
    return equal_computations([gradient], expected, strict_dtype=False)  # floatX may have changed


@define_rewrite(ps.Switch)
def replace_prod_gradient(node: Apply) -> Replacement:
    """Replace the gradient of Π x by g times the product of the other elements of x."""
    without_zeros = node.inputs[1]  # g·Π x / x
    factors = match_operands(match_operand(without_zeros, ps.TrueDiv), ps.Mul)
    if len(factors) != 2:
        return None
    g, product = (match_operand(factor, DimShuffle) for factor in factors)
    if g is None or product is None or not match_operands(product, Prod):
        return None
    if not _is_gradient(node.out, product, g):
        return None
    divisors = Fraction.from_variable(g).denominator
    if any(product in (divisor, match_operand(divisor, ps.Abs)) for divisor in divisors):
        return without_zeros  # as for log|Π x|, where Π x cancels and x must not be 0
    axes = get_reduced_axes(product)
    x = product.owner.inputs[0].astype(product.dtype)
    return pt.expand_dims(g, axes) * multiply_others(x, axes)


@define_rewrite(ps.TrueDiv)
def replace_cumprod_gradient(node: Apply) -> Replacement:
    """Replace flip(cumsum(flip(cumprod(x)·g))) / x by a recurrence that doesn't divide by x."""
    cumsum = match_operand(node.inputs[0], Subtensor)
    factors = match_operands(match_operand(match_operand(cumsum, CumOp), Subtensor), ps.Mul)
    if len(factors) != 2 or not match_operands(factors[0], CumOp):
        return None
    cumprod, g = factors
    if not _is_gradient(node.out, cumprod, g):
        return None
    x = cumprod.owner.inputs[0].astype(node.out.dtype)
    return compute_cumprod_gradient(x, g, cumprod.owner.op.axis)


@define_rewrite(CumOp)
def cast_bool_cumsum(node: Apply) -> Replacement:
    """Compute a cumsum of booleans in int64, as NumPy does. PyTensor gives it the dtype bool."""
    x = node.inputs[0]
    return node.op(x.astype("int64")) if x.dtype == "bool" and node.op.mode == "add" else None


def _match_negated_integer(v: Variable) -> TensorVariable | None:
    """Return x if `v` is −x for signed integers x."""
    is_negation = get_owner_class(v) is ps.Neg and v.dtype.startswith("int")
    return v.owner.inputs[0] if is_negation else None


@define_rewrite(ps.Neg)
def invert_for_min(node: Apply) -> Replacement:
    """−max(−x) → ~max(~x). PyTensor's `min` negates x, which overflows at its dtype's minimum."""
    maximum = node.inputs[0]
    shuffle = None
    if get_owner_class(maximum) is DimShuffle:  # from keepdims=True
        shuffle = maximum.owner.op
        maximum = maximum.owner.inputs[0]
    if get_owner_class(maximum) is not Max or maximum.owner.op.initial:
        return None
    if (x := _match_negated_integer(maximum.owner.inputs[0])) is None:
        return None
    minimum = ~maximum.owner.op(~x)
    return shuffle(minimum) if shuffle else minimum


@define_rewrite(Argmax)
def invert_for_argmin(node: Apply) -> Replacement:
    """argmax(−x) → argmax(~x). PyTensor's `argmin` overflows as its `min` does."""
    x = _match_negated_integer(node.inputs[0])
    return None if x is None else node.op(~x)
