"""The lowerings of Ops that read, check or take shapes, and of assertions."""

import functools
from collections.abc import Sequence

import numpy as np
from pytensor.graph import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Split
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
lazy import jax.numpy as jnp

from symbolic.compiler.jax.faults import Array
from symbolic.compiler.jax.tracing import (
    Trace,
    broadcast_array,
    register_lowering,
)
from symbolic.compiler.linking import check_broadcast, perform_node
from symbolic.ops.roll import Roll


@register_lowering(Shape, Shape_i)
def lower_shape(trace: Trace, node: Apply, x: Array) -> list[Array]:
    return [np.array(x.shape[node.op.i] if type(node.op) is Shape_i else x.shape)]


@register_lowering(CheckAndRaise, inherited=True)
def lower_assertion(trace: Trace, node: Apply, x: Array, *conditions: Array) -> list[Array]:
    for condition in conditions:
        trace.check(condition, lambda _: node.op.exc_type(node.op.msg))
    return [x]


@register_lowering(SpecifyShape)
def lower_specify_shape(trace: Trace, node: Apply, x: Array, *lengths: Array | None) -> list[Array]:
    for axis, length in enumerate(lengths):
        if length is not None:
            create_error = functools.partial(_create_shape_error, x.shape, axis)
            trace.check(length == x.shape[axis], create_error, length.astype("int64"))
    return [x]


def _create_shape_error(shape: Sequence[int], axis: int, length: int) -> AssertionError:
    return AssertionError(f"SpecifyShape: Got shape {shape}, expected {length} on axis {axis}.")


@register_lowering(Reshape)
def lower_reshape(trace: Trace, node: Apply, x: Array, shape: Array) -> list[Array]:
    # NumPy resolves a length of -1 and rejects a wrong size, on an array that takes no memory.
    (template,) = perform_node(node, [np.broadcast_to(0, x.shape), np.asarray(shape)])
    return [x.reshape(template.shape)]


@register_lowering(Alloc)
def lower_alloc(trace: Trace, node: Apply, x: Array, *lengths: Array) -> list[Array]:
    shape = np.broadcast_shapes(tuple(map(int, lengths)))  # rejects a negative length
    check_broadcast(node.inputs[0], x.shape, shape)
    return [broadcast_array(x, shape)]


@register_lowering(AllocEmpty)
def lower_alloc_empty(trace: Trace, node: Apply, *lengths: Array) -> list[Array]:
    return [np.broadcast_to(np.zeros((), node.op.dtype), tuple(map(int, lengths)))]


@register_lowering(ARange)
def lower_arange(trace: Trace, node: Apply, *bounds: Array) -> Sequence[Array]:
    return perform_node(node, [np.asarray(bound) for bound in bounds])


@register_lowering(Split)
def lower_split(trace: Trace, node: Apply, x: Array, splits: Array) -> list[Array]:
    lengths = np.asarray(splits)
    axis = node.op.axis
    if len(lengths) != node.nout or (lengths < 0).any() or lengths.sum() != x.shape[axis]:
        raise ValueError(
            f"Can't split an axis of length {x.shape[axis]} into {node.nout} parts "
            f"of lengths {lengths.tolist()}."
        )
    return x.__array_namespace__().split(x, np.cumsum(lengths)[:-1], axis)


@register_lowering(Roll)
def lower_roll(trace: Trace, node: Apply, x: Array) -> list[Array]:
    return [jnp.roll(x, node.op.shift, axis=-1)]
