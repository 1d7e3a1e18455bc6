"""The lowerings of indexing. JAX itself clamps or drops an index that is out of range."""

import functools
from collections.abc import Sequence

import numpy as np
from pytensor.graph import Apply
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)
lazy import jax.numpy as jnp

from symbolic.compiler.jax.faults import Array
from symbolic.compiler.jax.tracing import (
    Trace,
    is_static,
    is_zero,
    register_lowering,
    to_jax,
)
from symbolic.compiler.linking import check_broadcast, create_index_error

type Index = tuple[slice | int | Array, ...]


@register_lowering(Subtensor, AdvancedSubtensor)
def lower_subtensor(trace: Trace, node: Apply, x: Array, *indices: Array) -> list[Array]:
    return [_index_array(x, _build_index(trace, node, x.shape, indices))]


@register_lowering(IncSubtensor, AdvancedIncSubtensor)
def lower_inc_subtensor(
    trace: Trace, node: Apply, x: Array, y: Array, *indices: Array
) -> list[Array]:
    is_set = node.op.set_instead_of_inc
    if node.op.idx_list == (0,) and indices[0].dtype == bool and not y.ndim:
        # Writing one value under a mask needs no data-dependent shape.
        mask = indices[0]
        _check_mask_shape(mask.shape, x.shape[: mask.ndim])
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return [jnp.where(mask, y if is_set else to_jax(x) + y, to_jax(x))]

    index = _build_index(trace, node, x.shape, indices)
    selected = _index_array(x, index)
    check_broadcast(node.inputs[1], y.shape, selected.shape)
    if not selected.size or (not is_set and is_zero(y)):
        return [x]
    if not is_set and getattr(node.op, "ignore_duplicates", False):
        y = to_jax(selected) + to_jax(y)
        is_set = True
    target = to_jax(x).at[index]
    y = to_jax(y).astype(x.dtype)
    return [target.set(y) if is_set else target.add(y)]


def _index_array(x: Array, index: Index) -> Array:
    is_static_index = all(isinstance(entry, slice | int) or is_static(entry) for entry in index)
    return x[index] if is_static_index else to_jax(x)[index]


def _build_index(trace: Trace, node: Apply, shape: Sequence[int], inputs: Sequence[Array]) -> Index:
    """Return the node's index with one entry for each axis, and check it against `shape`."""
    index: list[slice | int | Array] = []
    for entry in unflatten_index_variables(inputs, node.op.idx_list):
        if isinstance(entry, slice):
            bounds = entry.start, entry.stop, entry.step
            index.append(slice(*(None if bound is None else int(bound) for bound in bounds)))
        elif entry.dtype == bool:
            _check_mask_shape(entry.shape, shape[len(index) :][: entry.ndim])
            index += np.asarray(entry).nonzero()
        else:
            index.append(entry.astype("int64"))

    arrays = {axis: x for axis, x in enumerate(index) if not isinstance(x, slice | int)}
    index_shapes = [array.shape for array in arrays.values()]
    try:
        common_shape = np.broadcast_shapes(*index_shapes)
    except ValueError:
        raise IndexError(f"Indices of shapes {index_shapes} don't broadcast.") from None
    for axis, array in arrays.items():
        length = shape[axis]
        if 0 in common_shape:  # NumPy checks no index of an empty selection
            index[axis] = np.empty(common_shape, "int64")
        elif length == 0:
            raise IndexError(f"Axis {axis} has size 0, so any index is out of bounds.")
        else:
            is_valid = (array >= -length) & (array < length)
            trace.check(is_valid, functools.partial(create_index_error, axis, length), array)
            if is_static(array) and not array.ndim:
                index[axis] = int(array)  # JAX compiles this to a slice, not a gather
    return tuple(index)


def _check_mask_shape(mask_shape: Sequence[int], indexed_shape: Sequence[int]) -> None:
    if mask_shape != indexed_shape:
        raise IndexError(f"A mask of shape {mask_shape} can't index axes of shape {indexed_shape}.")
