"""Lowering rules for basic and advanced indexing, and for setting or incrementing subtensors."""

import functools
from collections.abc import Sequence

import numpy as np
from pytensor.graph import Apply, Op
from pytensor.tensor import subtensor
from pytensor.tensor.subtensor import unflatten_index_variables

from symbolic.compiler.codegen.control import NO_ERROR
from symbolic.compiler.codegen.scalars import copy_values
from symbolic.compiler.linking import check_broadcast, create_index_error
from symbolic.compiler.lowering.recorder import Recorder, SubtensorUpdate
from symbolic.compiler.lowering.subtensor_updates import apply_updates, promote_dtypes
from symbolic.compiler.lowering.tracing import Lowering, StaticVariables, register_lowering
from symbolic.compiler.lowering.views import View
from symbolic.compiler.rewrites.static_values import is_static_variable

type _Index = Sequence[slice | View]

_MAX_SLICE_DISTRIBUTION_DEPTH = 3


def _apply_index(recorder: Recorder, index: _Index, x: View) -> View:
    """Return the view x[index], with NumPy's semantics.

    Evenly spaced constant indices become strides. Any other index array becomes gather offsets.
    """
    if len(index) == 1 and isinstance(index[0], slice):
        return x[index[0]]
    x = x[tuple(entry if isinstance(entry, slice) else slice(None) for entry in index)]
    index_arrays = {axis: entry for axis, entry in enumerate(index) if isinstance(entry, View)}
    if not index_arrays:
        return x
    shapes = [indices.shape for indices in index_arrays.values()]
    try:
        index_shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"Index arrays of shapes {shapes} can't be broadcast together.") from None

    start_offset = 0
    index_strides = np.zeros(len(index_shape), "int64")
    gather_offsets = None
    for axis, indices in index_arrays.items() if 0 not in index_shape else ():
        if indices.is_constant:
            values = indices.broadcast(index_shape).unbroadcast().value
            values = _normalize_constant_indices(values, axis, x.shape[axis])
            byte_offsets = values * x.strides[axis]
            if (strides := _find_uniform_strides(byte_offsets)) is not None:
                start_offset += int(byte_offsets.flat[0])
                index_strides += np.array(strides, "int64")
                continue
            offsets = recorder.constant(byte_offsets)
        else:
            indices = _normalize_runtime_indices(recorder, indices, axis, x.shape[axis])
            offsets = recorder.apply_op("Mul", "int64", indices, x.strides[axis])
        offsets = offsets.broadcast(index_shape)
        if gather_offsets is not None:
            offsets = recorder.apply_op("Add", "int64", gather_offsets, offsets)
        gather_offsets = offsets

    # As in NumPy, the index axes replace adjacent indexed axes, and otherwise come first.
    are_adjacent = max(index_arrays) - min(index_arrays) < len(index_arrays)
    first_axis = min(index_arrays) if are_adjacent else 0
    sliced = x.dimshuffle([axis for axis in range(x.ndim) if axis not in index_arrays])
    result = x.as_strided(
        (*sliced.shape[:first_axis], *index_shape, *sliced.shape[first_axis:]),
        (*sliced.strides[:first_axis], *index_strides.tolist(), *sliced.strides[first_axis:]),
        start_offset,
    )
    if gather_offsets is not None:
        pattern = [*"x" * first_axis, *range(len(index_shape)), *"x" * (sliced.ndim - first_axis)]
        result.gather_offsets = gather_offsets.dimshuffle(pattern).broadcast(result.shape)
    return result


def _normalize_constant_indices(indices: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Check the bounds of `indices`, and return them as non-negative int64 values."""
    for index in int(indices.min()), int(indices.max()):
        if not -length <= index < length:
            raise create_index_error(axis, length, index)
    return indices.astype("int64") % length


def _normalize_runtime_indices(recorder: Recorder, indices: View, axis: int, length: int) -> View:
    """Record a bounds check of `indices`, and return them as non-negative int64 values.

    An invalid index becomes 0, since the gather may run before the check.
    """
    if not length:
        raise IndexError(f"Axis {axis} has size 0, so any index is out of bounds.")
    apply_op = recorder.apply_op
    indices = recorder.cast(indices, "int64")
    is_negative = apply_op("LT", "bool", indices, 0)
    from_end = apply_op("Add", "int64", indices, length)
    normalised = apply_op("Switch", "int64", is_negative, from_end, indices)
    is_above_start = apply_op("GE", "bool", normalised, 0)
    is_below_end = apply_op("LT", "bool", normalised, length)
    is_valid = apply_op("AND", "bool", is_above_start, is_below_end)
    reported_indices = apply_op("Maximum", "int64", indices, NO_ERROR + 1)
    error_values = apply_op("Switch", "int64", is_valid, NO_ERROR, reported_indices)
    recorder.add_check(error_values, functools.partial(create_index_error, axis, length))
    return apply_op("Switch", "int64", is_valid, normalised, 0)


def _find_uniform_strides(offsets: np.ndarray) -> list[int] | None:
    """Return the spacing of `offsets` along each axis, or None if some spacing is uneven."""
    strides = []
    for axis, length in enumerate(offsets.shape):
        differences = np.diff(offsets, axis=axis)
        strides.append(int(differences.flat[0]) if length > 1 else 0)
        if (differences != strides[-1]).any():
            return None
    return strides


def _build_index(op: Op, inputs: Sequence[View | np.ndarray]) -> _Index:
    """Return the index tuple of `op`, given its index inputs."""
    entries = [x if isinstance(x, View) else int(x) for x in inputs]
    return unflatten_index_variables(entries, op.idx_list)


def _find_slice_bound_inputs(op: Op, node: Apply, first_index_input: int) -> list[int] | None:
    """Return the indices of the node's inputs that are slice bounds, or None for a boolean mask."""
    if any(v.dtype == "bool" for v in node.inputs[first_index_input:]):
        return None
    slices = [entry for entry in op.idx_list if isinstance(entry, slice)]
    bounds = [i for entry in slices for i in (entry.start, entry.stop, entry.step)]
    return [first_index_input + i for i in bounds if i is not None]


def _read_subtensor(recorder: Recorder, index: _Index, x: View, max_depth: int) -> View:
    """Return x[index], without gather offsets.

    A small slice of a sum becomes the sum of slices, which can be fused with its consumer.
    """
    region = _apply_index(recorder, index, x)
    if region.gather_offsets:
        return recorder.map_elements(copy_values, x.dtype, region)
    op_name, terms = recorder.get_producer(x)
    is_small_slice = all(isinstance(entry, slice) for entry in index) and 2 * region.size <= x.size
    if not (op_name == "Add" and is_small_slice and max_depth):
        return region
    slices = [
        _read_subtensor(recorder, index, term.broadcast(x.shape), max_depth - 1) for term in terms
    ]
    return recorder.apply_op("Add", x.dtype, *slices)


@register_lowering(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _lower_subtensor(op: Op, node: Apply, static: StaticVariables) -> Lowering | None:
    def lower(recorder: Recorder, x: View, *indices: View | np.ndarray) -> list[View]:
        index = _build_index(op, indices)
        return [_read_subtensor(recorder, index, x, _MAX_SLICE_DISTRIBUTION_DEPTH)]

    bound_inputs = _find_slice_bound_inputs(op, node, first_index_input=1)
    is_view = all(is_static_variable(v, static) and not v.ndim for v in node.inputs[1:])
    return None if bound_inputs is None else Lowering(lower, bound_inputs, is_recomputable=is_view)


@register_lowering(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _lower_inc_subtensor(op: Op, node: Apply, static: StaticVariables) -> Lowering | None:
    def lower(recorder: Recorder, x: View, y: View, *indices: View | np.ndarray) -> list[View]:
        select = functools.partial(_apply_index, recorder, _build_index(op, indices))
        region = select(x)
        check_broadcast(node.inputs[1], y.shape, region.shape)
        is_increment = not op.set_instead_of_inc
        if is_increment and y.scalar_value == 0:
            return [x]
        if is_increment and getattr(op, "ignore_duplicates", False):  # x[index] = x[index] + y
            old = recorder.map_elements(copy_values, x.dtype, region)
            y = recorder.apply_op("Add", promote_dtypes(x, y), old, y.broadcast(old.shape))
            is_increment = False
        return [apply_updates(recorder, x, [SubtensorUpdate(select, y, is_increment)])]

    bound_inputs = _find_slice_bound_inputs(op, node, first_index_input=2)
    return None if bound_inputs is None else Lowering(lower, bound_inputs)
