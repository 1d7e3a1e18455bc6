"""Inference of the hidden layers of a network, and of their layouts, from the graph of its cost."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from symbolic.autodiff.curvature import is_matmul
from symbolic.autodiff.scan_channels import ChannelKind, split_scan
from symbolic.graph.internals import bind_inner_graph
from symbolic.graph.variables import is_float
from symbolic.updates.surrogate_cost import find_original_costs, is_initial_cotangent
from symbolic.updates.weight_layouts import IndexTracer


class _Provenance(NamedTuple):
    """The matrices that a variable is computed from."""

    weights: frozenset[Variable] = frozenset()  # it is a function of these weights, such as W.T
    applied: frozenset[Variable] = frozenset()  # it is an activation, after these matrices
    is_gradient: bool = False  # it depends on a backward pass inside the cost


class LayerAnalysis:
    """The role that each parameter of two or more axes has in the graph of `cost`.

    Such a parameter is called a matrix here, and a layer if it is an operand of a matrix product.
    """

    def __init__(self, cost: Variable, params: Sequence[SharedVariable]) -> None:
        self._matrices = [p for p in params if p.ndim > 1]
        self._costs = find_original_costs(cost)
        self._provenance = {p: _Provenance(weights=frozenset([p])) for p in self._matrices}
        self._aliases: dict[Variable, Variable] = {}
        self._layouts: dict[Variable, set[str | None]] = defaultdict(set)
        self._embeddings: set[Variable] = set()
        self._layers: set[Variable] = set()
        self._layers_with_successor: set[Variable] = set()
        self._layers_with_predecessor: set[Variable] = set()  # a layer or an embedding
        self._visit_graph(self._costs)

    def find_hidden_matrices(self) -> list[SharedVariable]:
        """Return the layers that precede another, except embeddings and the first convolution.

        If the cost has no layers, return every matrix that is not an embedding.
        """
        if self._matrices and not self._costs:
            raise ValueError(
                "The hidden layers can't be inferred from these gradients: list them in `hidden`."
            )
        hidden = self._layers_with_successor if self._layers else set(self._matrices)
        first_layers = self._layers - self._layers_with_predecessor
        first_convolutions = set(filter(self._is_filter_bank, first_layers))
        return [p for p in self._matrices if p in hidden - self._embeddings - first_convolutions]

    def is_layer(self, p: SharedVariable) -> bool:
        return p in self._layers

    def get_layouts(self, p: SharedVariable) -> set[str | None]:
        """Return the layouts of `p` in the products of the forward pass. None is an unknown layout.

        If the cost has no layers, a matrix has no inputs or outputs, and is "io" by convention.
        """
        if self._costs and not self._layers and p.ndim == 2:
            return {"io"}
        return self._layouts[p] or {None}

    def _is_filter_bank(self, p: SharedVariable) -> bool:
        return p.ndim > 2 and all(layout and "s" not in layout for layout in self.get_layouts(p))

    def _visit_graph(self, outputs: Sequence[Variable]) -> _Provenance:
        """Record each use of a matrix in the graph of `outputs`, and return their provenance."""
        for node in toposort(outputs, blockers=list(self._provenance)):
            provenance = self._visit_node(node)
            for output in node.outputs:
                self._provenance[output] = provenance if is_float(output) else _Provenance()
        return self._merge_provenance(outputs)

    def _visit_node(self, node: Apply) -> _Provenance:
        """Record any layer or embedding at `node`, and return the provenance of its outputs."""
        weights, applied, is_gradient = self._merge_provenance(node.inputs)
        if not (weights or applied):
            return _Provenance()
        if isinstance(node.op, Scan):
            weights, applied, is_gradient = self._visit_scan(node)
        elif isinstance(node.op, OpFromGraph):
            inner_outputs = bind_inner_graph(node.op, node.inputs)
            weights, applied, is_gradient = self._visit_graph(inner_outputs)
        elif weights and is_matmul(node):
            if not is_gradient:  # a backward pass multiplies by the transpose
                self._record_layer(node, predecessors=applied - weights)
            applied |= weights
        elif weights and _is_row_lookup(node):
            self._embeddings |= weights
            applied |= weights
        is_gradient |= is_initial_cotangent(node.outputs[0])
        return _Provenance(frozenset() if applied else weights, applied, is_gradient)

    def _visit_scan(self, node: Apply) -> _Provenance:
        """Visit the inner graph of the scan `node`, and return the provenance of its outputs."""
        channels, _ = split_scan(node)
        for channel in channels:
            provenance = self._merge_provenance([channel.outer_input])
            self._provenance |= dict.fromkeys(channel.inner_inputs, provenance)
            if channel.kind is ChannelKind.NON_SEQUENCE:
                self._aliases[channel.inner_inputs[0]] = channel.outer_input
            elif channel.kind is ChannelKind.SEQUENCE:
                self._aliases[channel.inner_inputs[0]] = channel.outer_input[0]
        return self._visit_graph([v for channel in channels for v in channel.inner_outputs])

    def _record_layer(self, product: Apply, predecessors: frozenset[Variable]) -> None:
        """Record the weight operand of `product` as a layer that follows `predecessors`."""
        left = self._infer_layouts(product.inputs[0], contracted_axis=-1)
        right = self._infer_layouts(product.inputs[1], contracted_axis=-2)
        # An operand without a layout, such as a learned initial state, is the other one's input.
        weight_operands = [operand for operand in (left, right) if any(operand.values())]
        layouts = weight_operands[0] if len(weight_operands) == 1 else dict.fromkeys(left | right)
        self._layers.update(layouts)
        if predecessors:
            self._layers_with_successor |= predecessors & self._layers
            self._layers_with_predecessor.update(layouts)
        for p, layout in layouts.items():
            if not (p in left and p in right):  # as in a penalty on W.T @ W
                self._layouts[p].add(layout)

    def _infer_layouts(self, operand: Variable, contracted_axis: int) -> dict[Variable, str | None]:
        """Return the layout of each matrix from which `operand` is built."""
        return {
            p: IndexTracer(p, self._aliases).infer_layout(operand, contracted_axis)
            for p in self._merge_provenance([operand]).weights
        }

    def _merge_provenance(self, variables: Iterable[Variable]) -> _Provenance:
        """Return the union of the provenances of `variables`."""
        provenances = [self._provenance.get(v, _Provenance()) for v in variables]
        return _Provenance(
            weights=frozenset(p for provenance in provenances for p in provenance.weights),
            applied=frozenset(p for provenance in provenances for p in provenance.applied),
            is_gradient=any(provenance.is_gradient for provenance in provenances),
        )


def _is_row_lookup(node: Apply) -> bool:
    """Return whether `node` indexes rows, as an embedding lookup does."""
    selects_one_row = isinstance(node.op, Subtensor) and node.out.ndim < 2
    return selects_one_row or isinstance(node.op, AdvancedSubtensor)
