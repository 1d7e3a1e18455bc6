"""Theano's convolution and max pooling, built from indexing, a matrix product and a maximum.

`grad`, `Rop` and every back end therefore support them. Images have the axes (image, channel, row,
column). Internally the channel axis is last, so that a patch is a few contiguous ranges of memory.
"""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Length, alloc, is_float


def conv2d(
    images: TensorVariable,
    filters: TensorVariable,
    border_mode: str = "valid",
    subsample: Sequence[int] = (1, 1),
) -> TensorVariable:
    """Return the 2-D convolution of `images` with `filters`.

    Args:
        images: A tensor with the axes (image, channel, row, column).
        filters: A tensor with the axes (filter, channel, row, column). Each filter is flipped.
        border_mode: "valid" keeps the filter inside the image, and "full" includes every overlap.
            "half" pads by half a filter, which preserves the image size if the filter size is odd.
        subsample: The stride along rows and columns.
    """
    images, filters = pt.as_tensor(images), pt.as_tensor(filters)
    if images.ndim != 4 or filters.ndim != 4:
        raise TypeError(
            f"images and filters must have 4 axes each, not {images.ndim} and {filters.ndim}."
        )
    if border_mode not in ("valid", "full", "half"):
        raise ValueError(f"border_mode is {border_mode!r}: expected 'valid', 'full' or 'half'.")
    sizes = tuple(filters.shape)[2:]
    strides = _validate_pair("subsample", subsample)
    patches = images.transpose(0, 2, 3, 1)
    for axis, size in zip((1, 2), sizes, strict=True):
        if border_mode != "valid":
            pad_width = size - 1 if border_mode == "full" else size // 2
            patches = _pad_axis(patches, axis, pad_width, pad_width, 0)
    patches = _extract_windows(patches, sizes, strides)
    image_count, rows, columns, height, width, channels = patches.shape
    weights = filters[:, :, ::-1, ::-1].transpose(2, 3, 1, 0).reshape((-1, filters.shape[0]))
    features = patches.reshape((image_count * rows * columns, height * width * channels)) @ weights
    return features.reshape((image_count, rows, columns, filters.shape[0])).transpose(0, 3, 1, 2)


def max_pool_2d(
    images: TensorVariable,
    ds: Sequence[int],
    ignore_border: bool = False,
    st: Sequence[int] | None = None,
    padding: Sequence[int] = (0, 0),
) -> TensorVariable:
    """Return the maximum of each window of `images`. At a tie, every maximum gets the gradient.

    Args:
        images: A tensor with the axes (image, channel, row, column).
        ds: The height and width of a window.
        ignore_border: Whether to drop the windows that extend past the edge.
        st: The stride along rows and columns. None is `ds`.
        padding: The number of rows and columns to add on each side. They are never the maximum.
    """
    images = pt.as_tensor(images)
    sizes = _validate_pair("ds", ds)
    strides = _validate_pair("st", ds if st is None else st)
    pad_widths = _validate_pair("padding", padding, minimum=0)
    if images.ndim != 4:
        raise TypeError(f"images must have 4 axes, not {images.ndim}.")
    if any(pad_widths) and not (ignore_border and np.less(pad_widths, sizes).all()):
        raise ValueError(
            f"padding is {padding!r}: it requires ignore_border and must be less than ds."
        )
    x = images.transpose(0, 2, 3, 1)
    fill = -np.inf if is_float(x) else np.iinfo(x.dtype).min
    for axis, size, stride, pad_width in zip((1, 2), sizes, strides, pad_widths, strict=True):
        x = _pad_axis(x, axis, pad_width, pad_width, fill) if pad_width else x
        length = x.shape[axis]
        if ignore_border:
            x = x[*[slice(None)] * axis, : length - (length - size) % stride]
        else:  # the last window is the first to reach the edge, or the last to start before it
            last_start = pt.maximum(length - 1 + min(0, stride - size), 0) // stride * stride
            x = _pad_axis(x, axis, 0, pt.maximum(last_start + size - length, 0), fill)
    if strides == sizes:  # a reshape is faster than indexing in other back ends
        image_count, rows, columns, channels = x.shape
        height, width = sizes
        windows = x.reshape(
            (image_count, rows // height, height, columns // width, width, channels)
        )
        return windows.max(axis=(2, 4)).transpose(0, 3, 1, 2)
    return _extract_windows(x, sizes, strides).max(axis=(3, 4)).transpose(0, 3, 1, 2)


def _extract_windows(
    x: TensorVariable, sizes: Sequence[Length], strides: Sequence[int]
) -> TensorVariable:
    """Return the windows of `x`, shaped (image, window row, window column, row, column, channel).

    The indices are evenly spaced, so the fast mode reads them as a strided view.
    """
    rows, columns = (
        pt.arange(0, x.shape[axis] - size + 1, stride)[:, None] + pt.arange(size)
        for axis, size, stride in zip((1, 2), sizes, strides, strict=True)
    )
    return x[:, rows[:, None, :, None], columns[None, :, None, :]]


def _pad_axis(
    x: TensorVariable, axis: int, before: Length, after: Length, fill: float
) -> TensorVariable:
    """Return `x` padded along `axis` with `before` and `after` elements equal to `fill`."""

    def build_border(length: Length) -> TensorVariable:
        shape = [length if i == axis else n for i, n in enumerate(x.shape)]
        return alloc(pt.constant(np.array(fill, x.dtype)), shape)

    return pt.concatenate([build_border(before), x, build_border(after)], axis)


def _validate_pair(name: str, values: Sequence[int], minimum: int = 1) -> list[int]:
    """Check that the argument `name` is two integers of at least `minimum`, and return them."""
    if np.shape(values) != (2,) or not all(
        isinstance(n, Integral) and n >= minimum for n in values
    ):
        raise ValueError(f"{name} is {values!r}: expected two integers of at least {minimum}.")
    return [int(n) for n in values]
