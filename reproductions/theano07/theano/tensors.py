"""The functions of `theano.tensor` that PyTensor has removed or changed."""

import functools
from collections.abc import Callable, Iterable, Sequence

import pytensor.tensor as pt
from pytensor.scalar import upcast
from pytensor.tensor import TensorLike, TensorVariable

from reproductions.theano07.errors import reject_keywords

Axes = int | Sequence[int] | None


def to_static_shape(broadcastable: Iterable[bool]) -> list[int | None]:
    """Convert a Theano broadcast pattern to a PyTensor static shape."""
    return [1 if is_broadcastable else None for is_broadcastable in broadcastable]


def TensorType(
    dtype: str, broadcastable: Iterable[bool], name: str | None = None, sparse_grad: bool = False
) -> pt.TensorType:
    reject_keywords("TensorType", "Use dense gradients.", sparse_grad=sparse_grad)
    return pt.TensorType(dtype, to_static_shape(broadcastable), name=name)


def patternbroadcast(x: TensorVariable, broadcastable: Iterable[bool]) -> TensorVariable:
    return pt.specify_shape(x, to_static_shape(broadcastable))


def unbroadcast(x: TensorVariable, *axes: int) -> TensorVariable:
    """Return `x` unchanged: PyTensor unifies the types in a `scan` or an update automatically."""
    return pt.as_tensor(x)


def flatten(x: TensorVariable, outdim: int = 1) -> TensorVariable:
    return pt.flatten(x, outdim)


def arange(
    start: TensorLike,
    stop: TensorLike | None = None,
    step: TensorLike = 1,
    dtype: str | None = None,
) -> TensorVariable:
    """Return a range, by default in the dtype of its arguments: int8 for small constants."""
    limits = (0, start, step) if stop is None else (start, stop, step)
    return pt.arange(*limits, dtype or upcast(*(pt.as_tensor(limit).dtype for limit in limits)))


def split(
    x: TensorLike, splits_size: TensorLike, n_splits: int, axis: int = 0
) -> list[TensorVariable]:
    return pt.split(x, splits_size, n_splits=n_splits, axis=axis)


def _preserve_dtype(function: Callable[..., TensorVariable]) -> Callable[..., TensorVariable]:
    """Wrap `function` to compute integers in int64, and cast the result to the input's dtype."""

    @functools.wraps(function)
    def call(x: TensorLike, *args: object, **kwargs: object) -> TensorVariable:
        x = pt.as_tensor(x)
        widened = x if x.dtype.startswith("float") else x.astype("int64")
        return function(widened, *args, **kwargs).astype(x.dtype)

    return call


ceil = _preserve_dtype(pt.ceil)
floor = _preserve_dtype(pt.floor)
trunc = _preserve_dtype(pt.trunc)
cumsum = _preserve_dtype(pt.cumsum)
cumprod = _preserve_dtype(pt.cumprod)


def _cast_to_float(x: TensorLike) -> TensorVariable:
    """Cast `x` to a float. For an integer, PyTensor's gradients truncate log(2) and log(10)."""
    return pt.cast(x, pt.exp(x).dtype)


def log2(x: TensorLike) -> TensorVariable:
    return pt.log2(_cast_to_float(x))


def log10(x: TensorLike) -> TensorVariable:
    return pt.log10(_cast_to_float(x))


def round(a: TensorVariable, mode: str = "half_away_from_zero") -> TensorVariable:
    return pt.round(a, mode)


def iround(a: TensorVariable, mode: str = "half_away_from_zero") -> TensorVariable:
    return pt.iround(a, mode)


def stack(*tensors: TensorLike, axis: int | None = None) -> TensorVariable:
    """Stack the arguments, of which a list counts as one tensor.

    Later releases took a list and an axis. Theano 0.7 rejected that call, so it has their meaning.
    """
    match tensors:
        case [list() | tuple() as sequence, int() as positional_axis]:
            return pt.stack(sequence, positional_axis)
        case [list() | tuple() as sequence] if axis is not None:
            return pt.stack(sequence, axis)
    return pt.stack([pt.as_tensor(x) for x in tensors], axis or 0)


def main_diag(x: TensorLike) -> TensorVariable:
    """Emulate `nlinalg.diag`, which had no offset parameter."""
    return pt.diag(x)


def mean(
    input: TensorLike,
    axis: Axes = None,
    dtype: str | None = None,
    op: bool = False,
    keepdims: bool = False,
    acc_dtype: str | None = None,
) -> TensorVariable:
    return pt.mean(input, axis, dtype, keepdims, acc_dtype)


def var(input: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorVariable:
    return pt.var(input, axis, keepdims=keepdims)


def std(input: TensorLike, axis: Axes = None, keepdims: bool = False) -> TensorVariable:
    return pt.std(input, axis, keepdims=keepdims)


def argsort(
    a: TensorLike, axis: int | None = -1, kind: str = "quicksort", order: None = None
) -> TensorVariable:
    """Sort stably, as NumPy 1.11 did for short arrays. NumPy 2's ties depend on the CPU."""
    return pt.argsort(a, axis, "stable", order)


def batched_dot(x: TensorVariable, y: TensorVariable) -> TensorVariable:
    """Return `dot(x[i], y[i])` for each index `i` of the first axis."""
    if {x.ndim, y.ndim} - {2, 3}:
        raise TypeError(f"batched_dot supports ndim 2 or 3; got {x.ndim} and {y.ndim}.")
    x_axes = "ij" if x.ndim == 3 else "j"
    y_axes = "jk" if y.ndim == 3 else "j"
    return pt.einsum(f"b{x_axes},b{y_axes}->b{x_axes[:-1]}{y_axes[1:]}", x, y)
