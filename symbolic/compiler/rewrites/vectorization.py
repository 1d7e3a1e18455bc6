"""Vectorise the graph of one run over a leading axis of runs.

`vectorize_graph` wraps an Op that it has no rule for in a `Blockwise`, which loops in Python. The
rewrites here replace the `Blockwise` of each Op that gradients and update rules commonly use.
"""

from collections.abc import Mapping, Sequence

import pytensor.tensor as pt
from pytensor.graph import Apply, Variable, graph_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor import basic, special, subtensor
from pytensor.tensor.blockwise import Blockwise

from symbolic.compiler.rewrites import decompositions
from symbolic.compiler.rewrites.indexing import SHAPE_OPS
from symbolic.graph.evaluation import evaluate_variables
from symbolic.graph.internals import IfElse
from symbolic.graph.op_classes import get_op_class
from symbolic.graph.rewriting import Replacement, apply_rewrites, define_rewrite
from symbolic.graph.variables import alloc
from symbolic.ops.random.noise import Uniform
from symbolic.ops.roll import Roll


def vectorize_runs(
    outputs: Sequence[Variable], stacked: Mapping[Variable, Variable]
) -> list[Variable]:
    """Return `outputs` for many runs, given the `stacked` form of each per-run shared variable.

    The shapes within a run are fixed at their current values, and the result is not differentiable.
    """
    outputs = _fold_shapes(apply_rewrites(outputs, _BEFORE_VECTORIZATION))
    return apply_rewrites(
        vectorize_graph(outputs, stacked), [_remove_blockwise, _batch_join, _batch_indexing]
    )


@define_rewrite(IfElse)
def _replace_ifelse(node: Apply) -> Replacement:
    """ifelse(c, x, y) → switch(c, x, y), since the runs may take different branches."""
    condition, *branches = node.inputs
    pairs = zip(branches[: node.nout], branches[node.nout :], strict=True)
    return [pt.switch(condition, if_true, if_false) for if_true, if_false in pairs]


_BEFORE_VECTORIZATION = [
    _replace_ifelse,
    decompositions.remove_identity,
    decompositions.inline_all_but_softmax,
    define_rewrite(special.LogSumExp, special.LogAddExp)(decompositions.inline_inner_graph.apply),
]


def _fold_shapes(outputs: list[Variable]) -> list[Variable]:
    """Replace each shape by a constant. `vectorize_graph` would give each run its own copy."""
    shapes = [node.out for node in toposort(outputs) if get_op_class(node.op) in SHAPE_OPS]
    # PyTensor would compile an inner graph in order to evaluate it.
    inlined = apply_rewrites(shapes, [decompositions.inline_inner_graph])
    values = evaluate_variables(inlined)
    constants = {v: v.type.make_constant(values[w]) for v, w in zip(shapes, inlined, strict=True)}
    return graph_replace(outputs, constants, strict=False)


def _is_batched(variable: Variable) -> bool:
    """Return whether an input of a `Blockwise` differs between runs."""
    return not variable.broadcastable[0]


def _get_core_class(node: Apply) -> type | None:
    """Return the class of the core Op of a `Blockwise`, if its only batch axis is the runs."""
    is_over_runs = node.op.batch_ndim(node) == 1 and any(map(_is_batched, node.inputs))
    return get_op_class(node.op.core_op) if is_over_runs else None


def _count_runs(node: Apply) -> Variable:
    return next(filter(_is_batched, node.inputs)).shape[0]


def _broadcast_over_runs(x: Variable, node: Apply) -> Variable:
    """Return the input `x` of `node` with a row for each run."""
    if _is_batched(x):
        return x
    lengths = [length or x.shape[axis] for axis, length in enumerate(x.type.shape)]
    return alloc(x, [_count_runs(node), *lengths[1:]])


@define_rewrite(Blockwise)
def _remove_blockwise(node: Apply) -> Replacement:
    """Apply an Op directly if it accepts leading axes on its first input."""
    x, *lengths = node.inputs
    if _get_core_class(node) not in (Roll, Uniform) or any(map(_is_batched, lengths)):
        return None
    return node.op.core_op(x, *(n[0] for n in lengths))


@define_rewrite(Blockwise)
def _batch_join(node: Apply) -> Replacement:
    """Join, or stack, arrays of which only some differ between runs."""
    core_class = _get_core_class(node)
    if core_class not in (basic.Join, basic.MakeVector):
        return None
    arrays = [_broadcast_over_runs(x, node) for x in node.inputs]
    if core_class is basic.MakeVector:
        return pt.stack(arrays, axis=1).astype(node.outputs[0].dtype)
    return pt.concatenate(arrays, axis=node.op.core_op.axis + 1)


@define_rewrite(Blockwise)
def _batch_indexing(node: Apply) -> Replacement:
    """Read, set or increment a subtensor of every run, by prepending an index of the runs."""
    core_class = _get_core_class(node)
    if core_class in (subtensor.Subtensor, subtensor.AdvancedSubtensor):
        array_count = 1
    elif core_class in (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor):
        array_count = 2
    else:
        return None
    index = _build_batched_index(node, node.inputs[array_count:])
    if index is None:
        return None
    region = _broadcast_over_runs(node.inputs[0], node)[index]
    if array_count == 1:
        return region
    op, y = node.op.core_op, node.inputs[1]
    y = pt.expand_dims(y, tuple(range(1, 1 + region.ndim - y.ndim)))
    return subtensor.inc_subtensor(
        region,
        y,
        set_instead_of_inc=op.set_instead_of_inc,
        ignore_duplicates=getattr(op, "ignore_duplicates", False),
    )


def _build_batched_index(node: Apply, index_inputs: list[Variable]) -> tuple | None:
    """Return the index of a `Blockwise` indexing `node` for all runs, or None if unsupported."""
    idx_list = node.op.core_op.idx_list
    if any(v.dtype == "bool" for v in index_inputs):
        return None
    if not any(map(_is_batched, index_inputs)):
        index = subtensor.unflatten_index_variables([v[0] for v in index_inputs], idx_list)
        axes = [axis for axis, entry in enumerate(index) if not isinstance(entry, slice)]
        # NumPy would move the axes of index arrays that aren't adjacent before the runs' axis.
        has_gap = any(v.ndim > 1 for v in index_inputs) and axes[-1] - axes[0] >= len(axes)
        return None if has_gap else (slice(None), *index)
    if idx_list != (0,):
        return None
    (indices,) = index_inputs
    return pt.shape_padright(pt.arange(_count_runs(node)), indices.ndim - 1), indices
