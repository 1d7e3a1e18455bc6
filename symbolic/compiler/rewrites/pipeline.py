"""The rewrite passes of both back ends, in order. None of PyTensor's rewrites is used.

Fusion, constant folding and memory reuse happen later, during lowering, when the shapes are known.
"""

from collections.abc import Collection, Sequence

from pytensor.graph import FunctionGraph, Variable, ancestors
from pytensor.graph.traversal import applys_between, toposort
from pytensor.scan.op import Scan

from symbolic.compiler.rewrites import (
    corrections,
    decompositions,
    distribution,
    factors,
    stabilisations,
)
from symbolic.compiler.rewrites.branches import make_branches_lazy
from symbolic.compiler.rewrites.scans import shorten_scan_outputs
from symbolic.graph.internals import IfElse, bind_inner_graph
from symbolic.graph.op_classes import get_op_class
from symbolic.graph.rewriting import RewritePass, apply_rewrites

# The first pass, which sees the graph as PyTensor built it.
PREPARE = [
    decompositions.remove_blockwise,
    decompositions.inline_if_same_gradient,
    corrections.cast_bool_cumsum,
    corrections.invert_for_min,
    corrections.invert_for_argmin,
    corrections.replace_prod_gradient,
    corrections.replace_cumprod_gradient,
]
# These join the first pass if the graph won't be differentiated again.
DROP_GRADIENT_OVERRIDES = [decompositions.inline_all_but_softmax, decompositions.remove_identity]
# These change no value. They only expose the patterns of the stabilisations.
CANONICALIZE = [stabilisations.lift_selection, stabilisations.merge_dimshuffles]
STABILIZE = [
    *CANONICALIZE,
    stabilisations.stabilize_complement,
    stabilisations.stabilize_minus_one,
    stabilisations.stabilize_log,
    stabilisations.stabilize_log_bessel,
    stabilisations.stabilize_log1p,
    stabilisations.lift_log,
    stabilisations.stabilize_log_softmax,
    stabilisations.stabilize_log_sum_exp,
    stabilisations.stabilize_determinant,
    stabilisations.stabilize_log_prod,
    stabilisations.stabilize_sign_prod,
    distribution.move_factor_into_switch,
    distribution.merge_masks,
    factors.cancel_common_factors,
    factors.introduce_softmax,
    factors.introduce_sigmoid,
    factors.introduce_sign,
    factors.introduce_erfcx,
    factors.divide_terms,
    distribution.distribute_factor,
    distribution.extract_softmax,
]
# The last pass of each back end.
FOR_KERNELS = [decompositions.inline_inner_graph, decompositions.replace_row_slice]
FOR_JAX = [decompositions.inline_inner_graph, decompositions.replace_masked_sum]


def rewrite_for_kernels(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """Return `outputs` as the fast mode computes them, in a new graph on the same `inputs`."""
    return rewrite_control_flow(inputs, apply_rewrites(stabilize_graph(outputs), FOR_KERNELS))


def rewrite_for_jax(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """Return `outputs` as the JAX mode computes them, in a new graph on the same `inputs`."""
    return rewrite_control_flow(inputs, apply_rewrites(stabilize_graph(outputs), FOR_JAX))


def stabilize_graph(outputs: Sequence[Variable]) -> list[Variable]:
    """Return `outputs` after the passes that both back ends share."""
    return apply_rewrites(apply_rewrites(outputs, PREPARE + DROP_GRADIENT_OVERRIDES), STABILIZE)


def stabilize_for_derivative(
    outputs: Sequence[Variable], wrt: Collection[Variable]
) -> dict[Variable, Variable]:
    """Map each variable in the graph of `outputs` to a stable form with equal derivatives in `wrt`.

    If the graph needs no stabilisation, each variable maps to itself.
    """
    inputs = [v for v in ancestors(outputs) if v.owner is None]
    variables = inputs + [v for node in toposort(outputs) for v in node.outputs]
    first_pass = RewritePass(PREPARE, opaque=wrt)
    second_pass = RewritePass(STABILIZE)
    stabilized = second_pass.rewrite_graph(first_pass.rewrite_graph(variables))
    is_changed = first_pass.applied or second_pass.applied - set(CANONICALIZE)
    return dict(zip(variables, stabilized if is_changed else variables, strict=True))


def rewrite_control_flow(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """Return `outputs` with their scans' unused steps dropped, and each `ifelse` made lazy."""
    op_classes = {get_op_class(node.op) for node in applys_between(inputs, outputs)}
    if op_classes.isdisjoint([Scan, IfElse]):
        return list(outputs)
    fgraph = FunctionGraph(inputs, outputs, copy_inputs=False, copy_orphans=False)
    shorten_scan_outputs(fgraph)
    make_branches_lazy(fgraph)
    return fgraph.outputs


def rewrite_scan_step(op: Scan) -> tuple[list[Variable], list[Variable]]:
    """Return new inputs for the inner graph of `op`, and its outputs rewritten for kernels."""
    inputs = [v.type() for v in op.inner_inputs]
    return inputs, rewrite_for_kernels(inputs, bind_inner_graph(op, inputs))
