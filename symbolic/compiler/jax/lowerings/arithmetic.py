"""The lowerings of elementwise Ops, reductions and matrix products."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply
from pytensor.scalar.math import PolyGamma
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.summary import SLogDet
from pytensor.tensor.math import Dot, Max, Min, Prod, Sum
lazy import jax.numpy as jnp
lazy from pytensor.link.jax.dispatch import jax_funcify

from symbolic.compiler.jax.faults import Array
from symbolic.compiler.jax.tracing import (
    Trace,
    broadcast_array,
    compact_array,
    is_foldable,
    is_static,
    is_zero,
    lower_with_pytensor,
    register_lowering,
    to_jax,
)
from symbolic.compiler.linking import check_broadcast, perform_node
from symbolic.graph.op_classes import get_op_class, is_pytensor_class

_OPS_WITHOUT_PROMOTION = {ps.Cast, ps.Switch, ps.Composite, PolyGamma}
_MAX_UNROLLED_EXPONENT = 8


@register_lowering(Elemwise)
def lower_elementwise(trace: Trace, node: Apply, *inputs: Array) -> list[Array]:
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    for variable, x in zip(node.inputs, inputs, strict=True):
        check_broadcast(variable, x.shape, shape)
    operands = [compact_array(x) for x in inputs]
    if (simplified := _simplify_by_constants(node, operands)) is not None:
        return [broadcast_array(simplified, shape)]
    results = _apply_scalar_op(node, operands)
    return [broadcast_array(result, shape) for result in results]


def _simplify_by_constants(node: Apply, operands: Sequence[Array]) -> Array | None:
    """Return the result if static operands determine it. As in the fast mode, 0·NaN is 0."""
    op_class = get_op_class(node.op)
    dtype = node.outputs[0].dtype
    constants = [x.item() if is_static(x) and x.size == 1 else None for x in operands]
    if op_class is ps.Second:
        return operands[1]
    if op_class is ps.Switch and constants[0] is not None:
        return operands[1] if constants[0] else operands[2]
    if (
        (op_class is ps.Mul and 0 in constants)
        or (op_class is ps.TrueDiv and constants == [0, None])
        or (op_class is ps.Switch and constants[1:] == [0, 0])
    ):
        return np.zeros((), dtype)
    if op_class is ps.Pow and not is_static(operands[0]):
        if constants[1] == 0.5:
            return jnp.sqrt(operands[0].astype(dtype))
        if constants[1] in range(_MAX_UNROLLED_EXPONENT + 1):  # JAX multiplies for a Python int
            return operands[0].astype(dtype) ** int(operands[1].real.item())
    return None


def _apply_scalar_op(node: Apply, operands: Sequence[Array]) -> Sequence[Array]:
    """Apply the scalar Op of `node` to `operands`, with PyTensor's type promotion."""
    op = node.op.scalar_op
    is_builtin = is_pytensor_class(type(op))
    if is_builtin and type(op) not in _OPS_WITHOUT_PROMOTION:
        dtype = np.result_type(*(v.dtype for v in [*node.inputs, *node.outputs]))
        operands = [x.astype(dtype) for x in operands]
    if is_builtin and all(map(is_foldable, operands)):
        return perform_node(node, np.broadcast_arrays(*operands))
    results = jax_funcify(op, node=node)(*map(to_jax, operands))
    return [results] if node.nout == 1 else results


@register_lowering(Sum, Prod)
def lower_accumulation(trace: Trace, node: Apply, x: Array) -> Sequence[Array]:
    """Accumulate in the output's dtype, since float64 is slow on a GPU."""
    if is_foldable(x):
        return perform_node(node, [x])
    reduce = jnp.sum if type(node.op) is Sum else jnp.prod
    return [reduce(to_jax(x), node.op.axis, dtype=node.outputs[0].dtype)]


@register_lowering(Max, Min)
def lower_extremum(trace: Trace, node: Apply, x: Array) -> Sequence[Array]:
    axes = range(x.ndim) if node.op.axis is None else node.op.axis
    if not node.op.initial and any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{node.op} is undefined for an empty array of shape {x.shape}.")
    return lower_with_pytensor(trace, node, x)


@register_lowering(Dot)
def lower_matmul(trace: Trace, node: Apply, A: Array, B: Array) -> list[Array]:
    """Multiply two matrices, or two stacks of matrices whose batch shapes broadcast."""
    if A.shape[-1] != B.shape[-2]:
        raise ValueError(f"Shape mismatch in a matrix product: {A.shape} times {B.shape}.")
    dtype = node.outputs[0].dtype
    if is_zero(A) or is_zero(B):
        batch_shape = np.broadcast_shapes(A.shape[:-2], B.shape[:-2])
        return [np.broadcast_to(np.zeros((), dtype), (*batch_shape, A.shape[-2], B.shape[-1]))]
    return [jnp.matmul(to_jax(A).astype(dtype), to_jax(B).astype(dtype))]


@register_lowering(SLogDet)
def lower_slogdet(trace: Trace, node: Apply, A: Array) -> Sequence[Array]:
    """Use QR: JAX's default expands the determinant of a small matrix, which can overflow."""
    return jnp.linalg.slogdet(to_jax(A).astype(node.outputs[1].dtype), method="qr")
