"""Pattern matching on graphs, for the rewrites.

Each `match_*` function accepts None, and returns None or [] if there is no match, so calls nest.
"""

from dataclasses import dataclass, field

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from symbolic.graph.op_classes import get_owner_class
from symbolic.graph.variables import NATIVE_FLOAT_DTYPES

# Each element of their output is an element of their first input.
SELECTION_OPS = DimShuffle, Reshape, Subtensor, AdvancedSubtensor
PRODUCT_OPS = ps.Mul, ps.TrueDiv, ps.Reciprocal
FRACTION_OPS = *PRODUCT_OPS, ps.Sqr, ps.Neg
_MAX_FACTOR_COUNT = 24


def is_native_float(v: Variable) -> bool:
    """Return whether `v` is float32 or float64."""
    return v.dtype in NATIVE_FLOAT_DTYPES


def match_operands(v: Variable | None, *op_classes: type) -> list[TensorVariable]:
    """Return the inputs of `v` if it is a real float computed by one of `op_classes`, else []."""
    if v is None or get_owner_class(v) not in op_classes:
        return []
    if not is_native_float(v) or any("complex" in getattr(x, "dtype", "") for x in v.owner.inputs):
        return []
    return v.owner.inputs


def match_operand(v: Variable | None, op_class: type) -> TensorVariable | None:
    """Return the first of `match_operands`, cast to the dtype of `v`, or None."""
    inputs = match_operands(v, op_class)
    return inputs[0].astype(v.dtype) if v is not None and inputs else None


def match_addend(v: Variable | None, constant: float) -> TensorVariable | None:
    """Return x, in the dtype of `v`, if `v` is `constant` + x, written as a sum or a difference."""
    if v is None:
        return None
    if len(terms := match_operands(v, ps.Add)) == 2:
        for term, other_term in terms, terms[::-1]:
            if get_scalar_value(term) == constant:
                return other_term.astype(v.dtype)
    if terms := match_operands(v, ps.Sub):
        if get_scalar_value(terms[0]) == constant:
            return negate(terms[1].astype(v.dtype))
        if get_scalar_value(terms[1]) == -constant:
            return terms[0].astype(v.dtype)
    return None


def strip_ops(v: TensorVariable, *op_classes: type) -> TensorVariable:
    """Follow first inputs from `v` while the Op is in `op_classes`, and return the last one."""
    while inputs := match_operands(v, *op_classes):
        v = inputs[0]
    return v


def get_scalar_value(v: Variable) -> float | None:
    """Return the value of a one-element constant, even behind broadcasts and casts, else None."""
    while get_owner_class(v) is DimShuffle or match_operands(v, ps.Cast):
        v = v.owner.inputs[0]
    if not isinstance(v, Constant) or v.data.size != 1:
        return None
    return v.data.item()


def is_zero(v: Variable) -> bool:
    """Return whether the graph of `v` shows that all its elements are zero."""
    if isinstance(v, Constant):
        return not np.any(v.data)
    if inputs := match_operands(v, ps.Second):
        return is_zero(inputs[1])
    if get_owner_class(v) in (DimShuffle, Alloc) or match_operands(v, ps.Cast):
        return is_zero(v.owner.inputs[0])
    return any(get_scalar_value(factor) == 0 for factor in match_operands(v, ps.Mul))


def negate(x: TensorVariable) -> TensorVariable:
    """Return −x, without a double negation."""
    negated = match_operand(x, ps.Neg)
    return -x if negated is None else negated


def get_terms(total: TensorVariable, max_depth: int = 3) -> list[TensorVariable]:
    """Flatten a tree of sums and differences, down to `max_depth`, into terms that add up to it."""
    inputs = match_operands(total, ps.Add, ps.Sub) if max_depth else []
    if not inputs or any(x.dtype != total.dtype for x in inputs):
        return [total]
    first_terms = get_terms(inputs[0], max_depth - 1)
    other_terms = [term for x in inputs[1:] for term in get_terms(x, max_depth - 1)]
    if match_operands(total, ps.Sub):
        other_terms = list(map(negate, other_terms))
    return first_terms + other_terms


def get_exponents(total: TensorVariable) -> list[TensorVariable]:
    """Return [x, y, ...] if `total` is exp(x) + exp(y) + ..., else []."""
    terms = get_terms(total, max_depth=6) if match_operands(total, ps.Add) else []
    if len(terms) < 2 or not all(match_operands(term, ps.Exp) for term in terms):
        return []
    return [match_operand(term, ps.Exp) for term in terms]


def get_reduced_axes(reduction: TensorVariable) -> tuple[int, ...]:
    """Return the axes of its input that `reduction`, such as a sum, reduces."""
    axes = reduction.owner.op.axis
    return tuple(range(reduction.owner.inputs[0].ndim)) if axes is None else axes


@dataclass
class Fraction:
    """The factors of `original`, a tree of `FRACTION_OPS` in one float dtype.

    A rewrite edits `numerator` and `denominator`, then calls `to_variable`.
    """

    original: TensorVariable
    numerator: list[TensorVariable] = field(default_factory=list)
    denominator: list[TensorVariable] = field(default_factory=list)
    is_negative: bool = False

    @classmethod
    def from_variable(cls, v: TensorVariable) -> Fraction:
        """Flatten `v` into factors. Flattening stops at `_MAX_FACTOR_COUNT` of them."""
        fraction = cls(v)
        stack = [(v, True)]
        while stack:
            x, in_numerator = stack.pop()
            inputs = match_operands(x, *FRACTION_OPS)
            factor_count = len(stack) + len(fraction.numerator) + len(fraction.denominator)
            if not inputs or x.dtype != v.dtype or factor_count >= _MAX_FACTOR_COUNT:
                (fraction.numerator if in_numerator else fraction.denominator).append(x)
                continue
            match x.owner.op.scalar_op:
                case ps.TrueDiv():
                    stack += [(inputs[1], not in_numerator), (inputs[0], in_numerator)]
                case ps.Reciprocal():
                    stack += [(inputs[0], not in_numerator)]
                case ps.Sqr():
                    stack += [(inputs[0], in_numerator)] * 2
                case op:
                    fraction.is_negative ^= isinstance(op, ps.Neg)
                    stack += [(factor, in_numerator) for factor in reversed(inputs)]
        return fraction

    def multiply_factors(self) -> TensorVariable:
        """Return the graph of the fraction, in the broadcast shape of its current factors."""
        dtype = self.original.dtype
        numerator = [x.astype(dtype) for x in self.numerator if get_scalar_value(x) != 1]
        value = _build_product(numerator) if numerator else pt.constant(1, dtype=dtype)
        if self.denominator:
            value = value / _build_product([x.astype(dtype) for x in self.denominator])
        return negate(value) if self.is_negative else value

    def to_variable(self) -> TensorVariable:
        """Return the graph of the fraction, broadcast to the shape of `original`."""
        value = self.multiply_factors()
        if value.broadcastable != self.original.broadcastable:
            for x in self.original.owner.inputs:
                value = pt.second(x, value)
        return value


def _build_product(factors: list[TensorVariable]) -> TensorVariable:
    return pt.mul(*factors) if len(factors) > 1 else factors[0]
