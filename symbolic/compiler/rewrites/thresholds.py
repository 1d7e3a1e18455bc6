"""Merge a test of a magnitude into tests of the sign: |x| > t and x < 0 becomes x < −max(t, 0).

The result is exact, also for NaN, and has fewer comparisons for each element.
"""

from collections.abc import Sequence
from itertools import permutations

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable

from symbolic.graph.op_classes import get_op_class, get_owner_class
from symbolic.graph.rewriting import rebuild_graph, replace_inputs
from symbolic.graph.variables import is_float


def merge_thresholds(outputs: Sequence[Variable]) -> list[Variable]:
    """Return `outputs`, without each test |x| > t that can be merged into tests of x's sign."""
    return rebuild_graph(outputs, _merge_conjunction, {})


def _merge_conjunction(node: Apply, inputs: list[Variable]) -> list[Variable]:
    if get_op_class(node.op) is ps.AND and len(inputs) == 2:
        for magnitude_test, condition in permutations(inputs):
            threshold, magnitude = _get_ordered_operands(magnitude_test)
            if magnitude is None or get_owner_class(magnitude) is not ps.Abs:
                continue
            x = magnitude.owner.inputs[0]
            if is_float(x) and is_float(threshold):
                merged = _apply_threshold(condition, x, pt.maximum(threshold, 0))
                if merged is not None and merged.type == node.out.type:
                    return [merged]
    return replace_inputs(node, inputs)


def _apply_threshold(condition: Variable, x: Variable, threshold: Variable) -> Variable | None:
    """Return `condition` & (|x| > `threshold`), or None if that needs another comparison."""
    smaller, larger = _get_ordered_operands(condition)
    if larger is x and _is_zero(smaller):
        return x > threshold
    if smaller is x and _is_zero(larger):
        return x < -threshold
    op_class = get_owner_class(condition)
    if op_class not in (ps.AND, ps.OR):
        return None
    operands = condition.owner.inputs
    merged = [_apply_threshold(operand, x, threshold) for operand in operands]
    required_count = len(operands) if op_class is ps.OR else 1
    if len(merged) - merged.count(None) < required_count:
        return None
    pairs = zip(merged, operands, strict=True)
    return condition.owner.op(*(old if new is None else new for new, old in pairs))


def _get_ordered_operands(comparison: Variable) -> tuple[Variable | None, Variable | None]:
    """Return (a, b) if `comparison` is a < b or b > a, and otherwise (None, None)."""
    op_class = get_owner_class(comparison)
    if op_class not in (ps.LT, ps.GT):
        return None, None
    left, right = comparison.owner.inputs
    return (left, right) if op_class is ps.LT else (right, left)


def _is_zero(variable: Variable) -> bool:
    value = pt.get_underlying_scalar_constant_value(variable, raise_not_constant=False)
    return not isinstance(value, Variable) and value == 0
