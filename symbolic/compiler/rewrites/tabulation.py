"""Replace arithmetic on a few neighbouring bits by a selection among its possible results.

Bop's gradient on the parity chain depends on three adjacent bits, so it has eight possible values.
Those are computed once, by the same operations, which leaves seven `switch`es for each element.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.elemwise import Elemwise

from symbolic.graph.op_classes import get_owner_class
from symbolic.graph.rewriting import apply_rewrites, replace_inputs
from symbolic.ops.roll import Roll

MAX_BIT_COUNT = 3


class _Element(NamedTuple):
    """Element i + `offset` of each row of `array`. Only a matrix has more than one."""

    array: Variable
    offset: int

    @property
    def is_uniform(self) -> bool:
        """Whether its value is the same for every i."""
        return getattr(self.array, "ndim", 0) != 2 or self.array.broadcastable[1]

    def list_operands(self) -> list[_Element] | None:
        """Return the elements that it is computed from, or None if it isn't elementwise."""
        node = self.array.owner
        if node and isinstance(node.op, Roll):
            return [_Element(node.inputs[0], self.offset - node.op.shift)]
        if not node or not isinstance(node.op, Elemwise) or node.nout > 1:
            return None
        is_fill = get_owner_class(self.array) is ps.Second  # its first input is only a shape
        return [_Element(v, self.offset) for v in (node.inputs[1:] if is_fill else node.inputs)]


def tabulate_bit_functions(outputs: Sequence[Variable]) -> list[Variable]:
    """Return `outputs`, with a table for each function of a few bits that it makes cheaper."""

    @functools.cache
    def rebuild(variable: Variable) -> Variable:
        if (node := variable.owner) is None:
            return variable
        if bits := _find_table_bits(_Element(variable, 0)):
            return _build_table(_Element(variable, 0), bits, {})
        return replace_inputs(node, [rebuild(v) for v in node.inputs])[variable.index]

    return apply_rewrites([rebuild(v) for v in outputs], [])  # this merges the tables' equal nodes


def _find_table_bits(root: _Element) -> list[_Element]:
    """Return the bits that determine `root`, or none if a table of them wouldn't be cheaper."""
    bits, visited, pending = [], set(), [root]
    while pending:
        element = pending.pop()
        if element in visited or element.is_uniform:
            continue
        visited.add(element)
        if element.array.dtype == "bool":
            bits.append(element)
        elif (operands := element.list_operands()) is not None:
            pending += operands
        else:
            return []
    operation_count = len(visited) - len(bits)
    return bits if len(bits) <= MAX_BIT_COUNT and operation_count > 2 ** len(bits) else []


def _build_table(
    root: _Element, bits: Sequence[_Element], values: Mapping[_Element, bool]
) -> Variable:
    """Return `root` as a tree of switches on `bits`, given the `values` of its other bits."""
    if not bits:
        return _substitute_bits(root, values)
    bit, *rest = bits
    branches = [_build_table(root, rest, {**values, bit: value}) for value in (True, False)]
    return pt.switch(Roll(-bit.offset)(bit.array), *branches)


def _substitute_bits(root: _Element, values: Mapping[_Element, bool]) -> Variable:
    """Return `root` for the given `values` of its bits, as a graph that is the same for every i."""

    @functools.cache
    def substitute(element: _Element) -> Variable:
        if element in values:
            return pt.constant(np.full([1] * element.array.ndim, values[element]))
        if element.is_uniform:
            return element.array
        operands = [substitute(operand) for operand in element.list_operands() or []]
        if get_owner_class(element.array) in (Roll, ps.Second):
            return operands[0]
        return element.array.owner.op(*operands)

    return substitute(root)
