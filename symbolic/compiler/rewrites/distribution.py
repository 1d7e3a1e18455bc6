"""Rewrites that distribute a factor over a linear Op, where it then cancels or is masked.

The gradient of log(p[i]) for a softmax p is zeros[i].inc(g / p[i])·p. Distributing p over the
increment gives zeros[i].inc(g / p[i]·p[i]), and the rewrites of factors.py then cancel p[i].
Factors move through sums, `switch`, broadcasts, transposes and reshapes in the same way.
"""

import functools
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from symbolic.compiler.rewrites.patterns import (
    FRACTION_OPS,
    SELECTION_OPS,
    Fraction,
    get_exponents,
    get_reduced_axes,
    get_scalar_value,
    is_native_float,
    is_zero,
    match_operand,
    match_operands,
    strip_ops,
)
from symbolic.graph.op_classes import get_owner_class
from symbolic.graph.rewriting import Replacement, RewriteGraph, define_rewrite

# For each Op, the inputs in which it is linear when they are scaled together.
_LINEAR_INPUTS: dict[type | None, slice] = {
    ps.Add: slice(None),
    ps.Sub: slice(None),
    ps.Second: slice(1, None),
    ps.Switch: slice(1, None),
    DimShuffle: slice(1),
    Reshape: slice(1),
    Sum: slice(1),
    IncSubtensor: slice(2),
    AdvancedIncSubtensor: slice(2),
}
_MAX_SEARCH_SIZE = 48  # variables


@define_rewrite(ps.Mul, ps.TrueDiv, is_recursive=True)
def distribute_factor(node: Apply, rewrite_graph: RewriteGraph) -> Replacement:
    """L(a / x)·x → L(a), where L is a linear Op."""
    fraction = Fraction.from_variable(node.out)
    factors = [
        x for x in fraction.numerator if x.dtype == node.out.dtype and get_scalar_value(x) is None
    ]
    if len(factors) < 2:
        return None
    for linear in factors:
        if get_owner_class(linear) not in _LINEAR_INPUTS:
            continue
        divisors = list(_find_divisors(linear))
        for factor in factors:
            if factor is linear or not any(_may_cancel(factor, x) for x in divisors):
                continue
            if (product := _multiply_inputs(linear, factor, rewrite_graph)) is not None:
                fraction.numerator[fraction.numerator.index(linear)] = product
                fraction.numerator.remove(factor)
                return fraction.to_variable()
    return None


@define_rewrite(ps.Mul, ps.TrueDiv, is_recursive=True)
def extract_softmax(node: Apply, rewrite_graph: RewriteGraph) -> Replacement:
    """L(a / Σ exp(x))·exp(x) → L(a)·softmax(x), which is in the gradient of log Σ exp(x)."""
    fraction = Fraction.from_variable(node.out)
    for exponential in fraction.numerator:
        if (x := match_operand(exponential, ps.Exp)) is None:
            continue
        for total in dict.fromkeys(strip_ops(v, *SELECTION_OPS) for v in _find_divisors(node.out)):
            if match_operands(total, Sum) != [exponential] or total.dtype != x.dtype:
                continue
            axes = get_reduced_axes(total)
            cofactors = Fraction.from_variable(node.out)
            cofactors.numerator.remove(exponential)
            normalizer = pt.expand_dims(total, axes)
            product = _try_cancelling(cofactors.multiply_factors(), normalizer, rewrite_graph)
            if product is not None:
                return product * pt.special.softmax(x, axes)
    return None


def _try_cancelling(
    v: TensorVariable, factor: TensorVariable, rewrite_graph: RewriteGraph
) -> TensorVariable | None:
    """Return v·factor if a rewrite applies to that product, or else None."""
    inputs = rewrite_graph([v, factor])
    [product] = rewrite_graph([pt.mul(*inputs)])
    return None if match_operands(product, ps.Mul) == inputs else product


def _multiply_inputs(
    linear: TensorVariable, factor: TensorVariable, rewrite_graph: RewriteGraph
) -> TensorVariable | None:
    """Return linear·factor with the factor inside the linear Op, if it then cancels."""
    if match_operands(linear, ps.Add):
        return _multiply_terms(linear, factor, rewrite_graph)
    node = linear.owner
    inputs = list(node.inputs)
    has_cancelled = False
    for i in range(node.nin)[_LINEAR_INPUTS[get_owner_class(linear)]]:
        if is_zero(inputs[i]):
            continue
        aligned = _align_factor(factor, node, i)
        if aligned is None or aligned.ndim != inputs[i].ndim:
            return None
        product = _try_cancelling(inputs[i], aligned, rewrite_graph)
        has_cancelled |= product is not None
        inputs[i] = inputs[i] * aligned if product is None else product
    return node.op(*inputs) if has_cancelled else None


def _multiply_terms(
    total: TensorVariable, factor: TensorVariable, rewrite_graph: RewriteGraph
) -> TensorVariable | None:
    """Return total·factor, with the factor moved into each term in which it cancels.

    A gradient accumulates as ((a + b) + c) + ..., so this loops where recursion would be too deep.
    """
    terms = [total]
    while (inputs := match_operands(terms[-1], ps.Add)) and terms[-1].dtype == total.dtype:
        terms[-1:] = reversed(inputs)
    products = []
    remainder = []
    for term in reversed(terms):
        if (product := _try_cancelling(term, factor, rewrite_graph)) is None:
            remainder.append(term.astype(total.dtype))
        else:
            products.append(product)
    if not products:
        return None
    if remainder:
        products.append(functools.reduce(pt.add, remainder) * factor)
    return functools.reduce(pt.add, products)


def _align_factor(factor: TensorVariable, node: Apply, input_index: int) -> TensorVariable | None:
    """Return the factor of input `input_index` that scales the output by `factor`, or None."""
    op = node.op
    op_class = get_owner_class(node.out)
    x = node.inputs[input_index]
    if type(op) is Elemwise:
        return factor
    # If the output is broadcast against the factor, no factor of an input is equivalent.
    if any(a and not b for a, b in zip(node.out.broadcastable, factor.broadcastable, strict=True)):
        return None
    if op_class is DimShuffle:
        order = op.new_order
        return factor.dimshuffle([order.index(i) if i in order else "x" for i in range(x.ndim)])
    if op_class is Sum:
        return pt.expand_dims(factor, get_reduced_axes(node.out))
    if factor.broadcastable != node.out.broadcastable:
        return None
    if op_class is Reshape:
        reshape = _find_reshape(x, factor)
        return reshape and Apply(reshape.op, [factor, reshape.inputs[1]], [reshape.out.type()]).out
    if input_index == 0:
        return factor
    select = Subtensor if op_class is IncSubtensor else AdvancedSubtensor
    return select(op.idx_list)(factor, *node.inputs[2:])


def _find_reshape(v: TensorVariable, factor: TensorVariable) -> Apply | None:
    """Return a `Reshape` of the source of `factor` that has the shape of `v` by construction."""

    def get_inputs_of_same_shape(y: TensorVariable) -> list[TensorVariable]:
        is_elementwise = y.owner and type(y.owner.op) is Elemwise
        updated = match_operands(y, IncSubtensor, AdvancedIncSubtensor)[:1]
        inputs = y.owner.inputs if is_elementwise else updated
        return [x for x in inputs if x.broadcastable == y.broadcastable]

    for y in islice(walk([v], get_inputs_of_same_shape), _MAX_SEARCH_SIZE):
        if match_operands(y, Reshape) and y.dtype == factor.dtype and _may_cancel(factor, y):
            return y.owner
    return None


def _find_divisors(v: TensorVariable) -> Iterator[TensorVariable]:
    """Yield the divisors reachable from `v` through linear Ops and products, breadth first.

    sigmoid(−x) is yielded too, since it is the rewritten form of a division by 1 + exp(x).
    """

    def get_scaling_inputs(y: TensorVariable) -> list[TensorVariable]:
        op_class = get_owner_class(y)
        if op_class in FRACTION_OPS:
            return y.owner.inputs[:1] if op_class is ps.TrueDiv else y.owner.inputs
        return y.owner.inputs[_LINEAR_INPUTS[op_class]] if op_class in _LINEAR_INPUTS else []

    for y in islice(walk([v], get_scaling_inputs), _MAX_SEARCH_SIZE):
        if inputs := match_operands(y, ps.TrueDiv, ps.Reciprocal):
            yield from Fraction.from_variable(inputs[-1]).numerator
        elif match_operands(y, ps.Sigmoid):
            yield y


def _may_cancel(factor: TensorVariable, divisor: TensorVariable) -> bool:
    """Return whether `factor` and `divisor` are computed from one source, in any layout."""
    sources = [_get_source(x) for x in (divisor, *get_exponents(divisor))]
    return _get_source(factor) in sources


def _get_source(v: TensorVariable) -> TensorVariable:
    return strip_ops(v, *SELECTION_OPS, ps.Sigmoid, ps.Exp, ps.Neg, ps.Abs)


class _MaskedValue(NamedTuple):
    """switch(condition, value, zero), or switch(condition, zero, value) if `is_inverted`."""

    condition: TensorVariable
    value: TensorVariable
    zero: TensorVariable
    is_inverted: bool

    @property
    def mask(self) -> TensorVariable:
        """The boolean tensor that is true where `value` is selected."""
        return (pt.eq if self.is_inverted else pt.neq)(self.condition, 0)


def _match_masked(v: TensorVariable) -> _MaskedValue | None:
    if not (inputs := match_operands(v, ps.Switch)):
        return None
    condition, if_true, if_false = inputs
    if is_zero(if_false):
        return _MaskedValue(condition, if_true, if_false, is_inverted=False)
    if is_zero(if_true):
        return _MaskedValue(condition, if_false, if_true, is_inverted=True)
    return None


@define_rewrite(ps.Mul, ps.TrueDiv, ps.Neg, ps.Sqr)
def move_factor_into_switch(node: Apply) -> Replacement:
    """switch(c, x, 0)·y → switch(c, x·y, 0), as in Theano.

    The gradient of switch(c, f(x), y) is switch(c, g, 0)·f′(x). Without this rewrite it is NaN
    wherever f′ is, even where c is false.
    """
    if not is_native_float(node.out):
        return None
    factors = node.inputs[:1] if match_operands(node.out, ps.TrueDiv) else node.inputs
    for i, factor in enumerate(factors):
        if masked := _match_masked(factor):
            inputs = list(node.inputs)
            inputs[i] = masked.value.astype(factor.dtype)
            branches = [node.op(*inputs), masked.zero.astype(node.out.dtype)]
            if masked.is_inverted:
                branches.reverse()
            return pt.switch(masked.condition, *branches)
    return None


@define_rewrite(ps.Switch)
def merge_masks(node: Apply) -> Replacement:
    """switch(c, switch(d, x, 0), 0) → switch(c & d, x, 0).

    A factor then moves through one `switch`, instead of one for each step of a long chain.
    """
    outer = _match_masked(node.out)
    inner = outer and _match_masked(outer.value)
    if not (outer and inner):
        return None
    value, zero = (v.astype(node.out.dtype) for v in (inner.value, outer.zero))
    merged = pt.switch(outer.mask & inner.mask, value, zero)
    has_full_shape = merged.broadcastable == node.out.broadcastable
    return merged if has_full_shape else pt.second(inner.zero, merged)
