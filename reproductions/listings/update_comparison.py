"""Structural comparison of two update lists, node for node and constant for constant."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Variable, ancestors, graph_replace
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import toposort
from pytensor.scalar import AND, OR, Cast, Switch

from reproductions.problems.state_names import assign_state_names, get_creation_index
from reproductions.storage.digest import compute_digest
from symbolic.graph.op_classes import get_op_class, get_owner_class
from symbolic.graph.rewriting import rebuild_graph, replace_inputs
from symbolic.graph.variables import Updates
from symbolic.rules.chf import nonzero

SAME_GRAPH = "same graph"
SAME_EXCEPT_GUARD = "same graph, except for the port's guard against 0/0"
DIFFERENT_GRAPH = "different graph"
DIFFERENT_INITIAL_VALUE = "different initial value"


@dataclass(frozen=True)
class UpdateComparison:
    """A variable of the listing, its counterpart in the reference, and their updates' verdict."""

    name: str
    variable: SharedVariable | None
    reference_variable: SharedVariable | None
    verdict: str

    @property
    def is_equivalent(self) -> bool:
        return self.verdict in (SAME_GRAPH, SAME_EXCEPT_GUARD)

    @property
    def is_paired(self) -> bool:
        """Whether both lists update the variable exactly once."""
        return self.is_equivalent or self.verdict in (DIFFERENT_GRAPH, DIFFERENT_INITIAL_VALUE)


def compare_updates(
    updates: Updates, reference_updates: Updates, inputs: Sequence[Variable]
) -> list[UpdateComparison]:
    """Return a comparison for each of `reference_updates`, then for each extra one in `updates`.

    `inputs` are the cost and the parameters, which both lists share. The state variables are
    paired in order of creation or in order of update, whichever gives more equivalent updates.
    """
    common = set(ancestors(inputs))
    updates = _restore_booleans(updates, common)
    reference_updates = _restore_booleans(reference_updates, common)

    def sort_by_creation(pairs: Updates) -> list[SharedVariable]:
        variables = ancestors([variable for pair in pairs for variable in pair])
        state = {v for v in variables if isinstance(v, SharedVariable) and v not in common}
        return sorted(state, key=get_creation_index)

    def sort_by_update(pairs: Updates) -> list[SharedVariable]:
        return [variable for variable in dict(pairs) if variable not in common]

    candidates = []
    for sort_state in sort_by_creation, sort_by_update:
        pairing = dict(zip(sort_state(updates), sort_state(reference_updates), strict=False))
        candidates.append(_compare_with_pairing(updates, reference_updates, pairing, common))
    return max(candidates, key=lambda comparisons: sum(c.is_equivalent for c in comparisons))


def _compare_with_pairing(
    updates: Updates,
    reference_updates: Updates,
    pairing: dict[SharedVariable, SharedVariable],
    common: set[Variable],
) -> list[UpdateComparison]:
    """Compare the updates, given a `pairing` from the listing's state to the reference's."""
    shared_inputs = [variable for variable in common if isinstance(variable, SharedVariable)]
    digest_listing = partial(compute_digest, slots=[*shared_inputs, *pairing])
    digest_reference = partial(compute_digest, slots=[*shared_inputs, *pairing.values()])
    counterparts = {variable: variable for variable in common}
    counterparts.update((reference, variable) for variable, reference in pairing.items())
    names = assign_state_names([], dict(reference_updates))
    comparisons = []
    for reference, reference_value in reference_updates:
        variable = counterparts.get(reference)
        values = [value for target, value in updates if target is variable]
        if variable is None or len(values) != 1:
            verdict = f"the listing updates it {len(values)} times"
        elif not _have_same_value(variable, reference):
            verdict = DIFFERENT_INITIAL_VALUE
        elif (digest := digest_listing(values[0])) == digest_reference(reference_value):
            verdict = SAME_GRAPH
        elif digest == digest_reference(_remove_guards(reference_value)):
            verdict = SAME_EXCEPT_GUARD
        else:
            verdict = DIFFERENT_GRAPH
        comparisons.append(UpdateComparison(names[reference], variable, reference, verdict))
    compared = {comparison.variable for comparison in comparisons}
    return comparisons + [
        UpdateComparison("an extra variable", variable, None, "only in the listing")
        for variable, _ in updates
        if variable not in compared
    ]


def _restore_booleans(updates: Updates, common: set[Variable]) -> Updates:
    """Return `updates` with each condition of a switch in bool, which Theano spells as int8."""

    def remove_cast(variable: Variable) -> Variable:
        is_int8_cast = get_owner_class(variable) is Cast and variable.dtype == "int8"
        is_boolean = is_int8_cast and variable.owner.inputs[0].dtype == "bool"
        return variable.owner.inputs[0] if is_boolean else variable

    def rebuild_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
        op_class = get_op_class(node.op)
        operands = list(map(remove_cast, inputs))
        if op_class is Switch:
            return node.op.make_node(operands[0], *inputs[1:]).outputs
        if op_class in (AND, OR) and all(operand.dtype == "bool" for operand in operands):
            return [node.op(*operands).astype(node.out.dtype)]
        return replace_inputs(node, inputs)

    values = rebuild_graph([value for _, value in updates], rebuild_node, {v: v for v in common})
    return [(variable, value) for (variable, _), value in zip(updates, values, strict=True)]


def _have_same_value(a: SharedVariable, b: SharedVariable) -> bool:
    return a.type == b.type and np.array_equal(a.get_value(), b.get_value())


def _remove_guards(output: Variable) -> Variable:
    """Return `output` with each `nonzero(x)` in its graph replaced by `x`."""
    replacements = {node.out: node.inputs[2] for node in toposort([output]) if _is_guard(node)}
    return graph_replace(output, replacements, strict=False)


def _is_guard(node: Apply) -> bool:
    is_switch = isinstance(getattr(node.op, "scalar_op", None), Switch)
    return is_switch and equal_computations(node.outputs, [nonzero(node.inputs[2])])
