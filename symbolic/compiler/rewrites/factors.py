"""Rewrites of products and quotients, which keep a gradient finite where a factor reaches 0.

The gradient of log(s) divides by s, and that of a sigmoid or a softmax multiplies by it again.
As in Theano, the two cancel. A product in which nothing cancels is left unchanged.
"""

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from symbolic.compiler.rewrites.patterns import (
    PRODUCT_OPS,
    Fraction,
    get_exponents,
    get_reduced_axes,
    get_scalar_value,
    get_terms,
    match_addend,
    match_operand,
    match_operands,
    negate,
)
from symbolic.graph.rewriting import Replacement, define_rewrite
from symbolic.ops.softmax import normalize_exponential


@define_rewrite(*PRODUCT_OPS)
def cancel_common_factors(node: Apply) -> Replacement:
    """x·y / x → y."""
    fraction = Fraction.from_variable(node.out)
    divisor_count = len(fraction.denominator)
    for x in list(fraction.denominator):
        if x in fraction.numerator and get_scalar_value(x) is None:
            fraction.numerator.remove(x)
            fraction.denominator.remove(x)
    return fraction.to_variable() if len(fraction.denominator) < divisor_count else None


@define_rewrite(ps.Mul, ps.TrueDiv)
def divide_terms(node: Apply) -> Replacement:
    """(a·x + b·x)/x → a + b."""
    fraction = Fraction.from_variable(node.out)
    for x in fraction.denominator:
        for i, total in enumerate(fraction.numerator):
            terms = get_terms(total) if total.dtype == node.out.dtype else []
            if len(terms) < 2 or get_scalar_value(x) is not None:
                continue
            if all(x in Fraction.from_variable(term).numerator for term in terms):
                fraction.denominator.remove(x)
                fraction.numerator[i] = pt.add(*(term / x for term in terms))
                return fraction.to_variable()
    return None


@define_rewrite(ps.Mul, ps.TrueDiv)
def introduce_sign(node: Apply) -> Replacement:
    """x/|c·x| → sign(x)/|c|, which is 0 at 0."""
    fraction = Fraction.from_variable(node.out)
    for divisor in fraction.denominator:
        for inner in map(Fraction.from_variable, match_operands(divisor, ps.Abs)):
            factors = inner.numerator + inner.denominator
            variables = [x for x in factors if get_scalar_value(x) is None]
            if len(variables) != 1:
                continue
            [x] = variables
            if x in inner.numerator and x in fraction.numerator:
                inner.numerator.remove(x)
                fraction.numerator[fraction.numerator.index(x)] = pt.sign(x)
                scale = abs(inner.multiply_factors())
                fraction.denominator[fraction.denominator.index(divisor)] = scale
                return fraction.to_variable()
    return None


def _is_negation_of(x: TensorVariable, y: TensorVariable) -> bool:
    return match_operands(x, ps.Neg) == [y] or match_operands(y, ps.Neg) == [x]


@define_rewrite(*PRODUCT_OPS)
def introduce_sigmoid(node: Apply) -> Replacement:
    """1/(1 + exp(x)) → sigmoid(−x),  sigmoid(−x)·exp(x) → sigmoid(x)."""
    fraction = Fraction.from_variable(node.out)
    for divisor in fraction.denominator:
        if (x := match_operand(match_addend(divisor, 1), ps.Exp)) is not None:
            fraction.denominator.remove(divisor)
            fraction.numerator.append(pt.sigmoid(negate(x)))
            return fraction.to_variable()
    for exponential in fraction.numerator:
        if (x := match_operand(exponential, ps.Exp)) is None:
            continue
        for i, sigmoid in enumerate(fraction.numerator):
            if any(_is_negation_of(x, y) for y in match_operands(sigmoid, ps.Sigmoid)):
                fraction.numerator[i] = pt.sigmoid(x)
                fraction.numerator.remove(exponential)
                return fraction.to_variable()
    return None


@define_rewrite(ps.Mul, ps.TrueDiv)
def introduce_softmax(node: Apply) -> Replacement:
    """exp(x) / Σ exp(x) → softmax(x),  exp(x) / (exp(x) + exp(y)) → sigmoid(x − y)."""
    fraction = Fraction.from_variable(node.out)
    for divisor in fraction.denominator:
        for i, exponential in enumerate(fraction.numerator):
            if (quotient := _divide_exponential(exponential, divisor)) is not None:
                fraction.numerator[i] = quotient
                fraction.denominator.remove(divisor)
                return fraction.to_variable()
    return None


def _divide_exponential(exponential: TensorVariable, total: TensorVariable) -> Replacement:
    """Return a stable form of exponential / total, if `exponential` is a term of `total`."""
    x = match_operand(exponential, ps.Exp)
    if x is None or total.dtype != x.dtype:
        return None
    if x in (exponents := get_exponents(total)):
        return normalize_exponential(exponents, exponents.index(x))
    reduction = match_operand(total, DimShuffle)
    if match_operands(reduction, Sum) != [exponential]:
        return None
    axes = get_reduced_axes(reduction)
    kept_axes = iter(range(x.ndim))
    keepdims_order = tuple("x" if axis in axes else next(kept_axes) for axis in range(x.ndim))
    return pt.special.softmax(x, axes) if total.owner.op.new_order == keepdims_order else None


@define_rewrite(ps.Mul, ps.TrueDiv)
def introduce_erfcx(node: Apply) -> Replacement:
    """exp(−x²)/erfc(x) → 1/erfcx(x) for x > 0, which is in the gradient of log(erfc(x))."""
    fraction = Fraction.from_variable(node.out)
    for divisor in fraction.denominator:
        for x in match_operands(divisor, ps.Erfc):
            for i, gaussian in enumerate(fraction.numerator):
                if _is_gaussian_of(gaussian, x):
                    # erfcx overflows for x < 0. There, 2 − erfc(−x) is erfc(x) in a form that this
                    # rewrite doesn't match again.
                    left_tail = gaussian / (2 - pt.erfc(-x))
                    fraction.numerator[i] = pt.switch(x > 0, 1 / pt.erfcx(x), left_tail)
                    fraction.denominator.remove(divisor)
                    return fraction.to_variable()
    return None


def _is_gaussian_of(v: TensorVariable, x: TensorVariable) -> bool:
    """Return whether `v` is exp(−x²)."""
    if not (inputs := match_operands(v, ps.Exp)):
        return False
    exponent = Fraction.from_variable(inputs[0])
    expected = Fraction.from_variable(-(x * x))
    return (
        exponent.is_negative
        and exponent.numerator == expected.numerator
        and exponent.denominator == expected.denominator
    )
