"""Check a user's batches against the inputs' dtypes, and find the axis that indexes examples."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.sparse
from pytensor.graph import Variable

from reproductions.common.errors import InputError
from reproductions.problems.problem import BatchSplits, Problem
from symbolic.full_batch.base import Batch


def check_dtypes(batch: Batch, inputs: Sequence[Variable], location: str) -> None:
    """Reject a value that the cast to its input's dtype would change, other than by rounding."""
    for index, (value, variable) in enumerate(zip(batch, inputs, strict=True)):
        if not hasattr(variable.type, "dtype"):
            continue
        dtype = np.dtype(variable.type.dtype)
        array = value.tocoo().data if scipy.sparse.issparse(value) else np.asarray(value)
        if array.dtype.kind not in "buifcO" or dtype.kind == "c" or np.can_cast(array.dtype, dtype):
            continue
        with np.errstate(all="ignore"):
            if array.dtype.kind == "O":
                array = np.array(array.tolist(), "float64")
            cast = array.real.astype(dtype)
            if dtype.kind == "f":
                is_changed = (np.isinf(cast) & np.isfinite(array)) | (array.imag != 0)
            else:
                is_changed = cast != array
        if is_changed.any():
            raise InputError(
                f"{location} has the value {array[is_changed].flat[0]} for the input "
                f"{variable.name or index}, whose dtype {dtype} can't represent it. "
                "Change the input's dtype, or convert the values yourself."
            )


def _get_axis_lengths(batches: Sequence[Batch]) -> list[list[tuple[int, ...]]]:
    """Return, for each non-scalar input and each of its axes, the length in each batch."""
    shapes = (map(np.shape, values) for values in zip(*batches, strict=True))
    lengths = (list(zip(*input_shapes, strict=False)) for input_shapes in shapes)
    return [axes for axes in lengths if axes]


def _find_common_axes(batches: Sequence[Batch]) -> list[list[int]]:
    """Return, for each non-scalar input, the axes whose lengths every other input has."""
    lengths = _get_axis_lengths(batches)
    return [
        [axis for axis, length in enumerate(axes) if all(length in other for other in lengths)]
        for axes in lengths
    ]


def _make_axis_error(batches: Sequence[Batch], purpose: str) -> InputError:
    """Return the error for an ambiguous example axis, which is needed for `purpose`."""
    shapes = list(dict.fromkeys(tuple(map(np.shape, batch)) for batch in batches))
    return InputError(
        f"The batches' shapes, {' and '.join(map(str, shapes[:2]))}, don't determine which axis "
        f"indexes the examples, which is needed to {purpose}. Give the Problem example_axis=0 "
        "if it is the first, example_axis=1 for time-major batches, or one axis for each input."
    )


def check_batch_weights(problem: Problem, batches: Sequence[Batch]) -> None:
    """Reject batches of different shapes, unless the first input's length counts their examples."""
    lengths = _get_axis_lengths(batches)
    is_uniform = all(len(set(length)) == 1 for axes in lengths for length in axes)
    if is_uniform or problem.example_axis is not None:
        return
    is_first_common = all(axes[0] == lengths[0][0] for axes in lengths)
    is_only_common = all(axes == [0] for axes in _find_common_axes(batches))
    is_only_varying = all(len(set(length)) == 1 for axes in lengths for length in axes[1:])
    if not (np.ndim(batches[0][0]) and is_first_common and (is_only_common or is_only_varying)):
        raise _make_axis_error(batches, "weight each batch in a mean")


def can_shuffle_examples(problem: Problem) -> bool:
    """Return whether examples can move between batches, along the first axis of every input."""
    batches = problem.batches
    lengths = _get_axis_lengths(problem.batches)
    if not lengths or len(lengths) < len(problem.inputs):
        return False
    for first_axis, *other_axes in lengths:
        if first_axis != lengths[0][0] or any(len(set(length)) > 1 for length in other_axes):
            return False
    if problem.example_axis is not None:
        return None not in _get_example_axes(problem)
    if any(axes != [0] for axes in _find_common_axes(batches)):
        raise _make_axis_error(batches, "shuffle them")
    return True


def _get_example_axes(problem: Problem) -> list[int | None]:
    """Return the declared example axis of each input, counted from 0."""
    declared = problem.example_axis
    ndims = [getattr(variable.type, "ndim", 0) for variable in problem.inputs]
    if isinstance(declared, Sequence):
        axes = list(declared)
    else:
        axes = [declared if ndim else None for ndim in ndims]
    is_valid = len(axes) == len(ndims) and all(
        axis is None or (isinstance(axis, Integral) and -ndim <= int(axis) < ndim)
        for axis, ndim in zip(axes, ndims, strict=True)
    )
    if not is_valid or all(axis is None for axis in axes):
        raise InputError(
            f"example_axis is {declared!r}, but the inputs have {ndims} dimensions. Give one axis "
            "for each input, with None for an input that has no example axis."
        )
    return [None if axis is None else axis % ndim for axis, ndim in zip(axes, ndims, strict=True)]


def move_examples_first(problem: Problem) -> Problem:
    """Return an equivalent problem with its examples along axis 0, starting at the first input.

    Shuffling, held-out means and full-batch methods all count examples along that axis. It calls
    `replace_variables`, so pass a copy of the user's graphs.
    """
    axes = _get_example_axes(problem)
    first_index = next(index for index, axis in enumerate(axes) if axis is not None)
    order = [first_index, *(index for index in range(len(axes)) if index != first_index)]
    inputs = list(problem.inputs)
    replacements = {}
    for index, (variable, axis) in enumerate(zip(problem.inputs, axes, strict=True)):
        if axis:
            inputs[index] = pt.moveaxis(variable, axis, 0).type(variable.name)
            replacements[variable] = pt.moveaxis(inputs[index], 0, axis)

    def convert_batch(batch: Batch, location: str) -> Batch:
        values = [
            np.moveaxis(np.asarray(value), axis, 0) if axis else value
            for value, axis in zip(batch, axes, strict=True)
        ]
        counts = {np.shape(values[i])[:1] for i, axis in enumerate(axes) if axis is not None}
        if len(counts) > 1 or (0,) in counts:
            raise InputError(
                f"{location} has the shapes {tuple(map(np.shape, batch))}: the lengths along "
                f"example_axis={problem.example_axis!r} must be equal, and above 0."
            )
        return batch if not any(axes) and not first_index else tuple(values[i] for i in order)

    splits: dict[str, Any] = {
        name: [convert_batch(b, f"{name}[{i}]") for i, b in enumerate(getattr(problem, name))]
        for name in BatchSplits._fields
    }
    return replace(
        problem.replace_variables(replacements) if replacements else problem,
        inputs=[inputs[index] for index in order],
        example_axis=[None if axes[index] is None else 0 for index in order],
        **splits,
    )
