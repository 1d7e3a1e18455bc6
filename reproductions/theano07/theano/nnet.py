"""`theano.tensor.nnet` and pooling, which PyTensor has removed."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

import symbolic
from reproductions.theano07.errors import UnsupportedFeatureError, reject_keywords

Shape = Sequence[int | None]

# These keywords of conv2d affected only speed or messages.
_IGNORED_OPTIONS = "unroll_batch", "unroll_kern", "unroll_patch", "verbose", "version", "openmp"


def softmax(c: TensorVariable) -> TensorVariable:
    """Return the softmax of each row of `c`. A vector is treated as a matrix with one row."""
    return pt.special.softmax(pt.atleast_2d(c), axis=-1)


def relu(x: TensorVariable, alpha: TensorLike = 0) -> TensorVariable:
    """Rectify `x` using `abs`, as Theano did, which halves the derivative at exactly 0."""
    return 0.5 * (1 + alpha) * x + 0.5 * (1 - alpha) * abs(x) if alpha != 0 else 0.5 * (x + abs(x))


def hard_sigmoid(x: TensorVariable) -> TensorVariable:
    """Return clip(0.2·x + 0.5, 0, 1)."""
    x = pt.as_tensor(x)
    return pt.clip(x * pt.constant(0.2, dtype=pt.exp(x).dtype) + 0.5, 0, 1)


def categorical_crossentropy(coding_dist: TensorVariable, true_dist: TensorLike) -> TensorVariable:
    """Return each row's cross-entropy. `true_dist` holds probabilities or integer labels."""
    true_dist = pt.as_tensor_variable(true_dist)
    if true_dist.ndim == coding_dist.ndim:
        return -(true_dist * pt.log(coding_dist)).sum(axis=-1)
    if true_dist.ndim != 1 or coding_dist.ndim != 2:
        raise TypeError("true_dist must have the shape of coding_dist, or be a vector of labels.")
    return -pt.log(coding_dist)[pt.arange(coding_dist.shape[0]), true_dist]


def binary_crossentropy(output: TensorVariable, target: TensorLike) -> TensorVariable:
    """Return the elementwise cross-entropy of the probabilities `output`."""
    return -(target * pt.log(output) + (1.0 - target) * pt.log(1.0 - output))


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    image_shape: Shape | None = None,
    filter_shape: Shape | None = None,
    border_mode: str = "valid",
    subsample: tuple[int, int] = (1, 1),
    filter_flip: bool = True,
    *,
    input_shape: Shape | None = None,
    **kargs: object,
) -> TensorVariable:
    """Convolve a batch of images with `filters`.

    `filter_flip` and `input_shape` are from later releases. Theano passed `kargs` to its Op.
    """
    unsupported = {name: value for name, value in kargs.items() if name not in _IGNORED_OPTIONS}
    reject_keywords("conv2d", "Pass only shapes, border_mode and subsample.", **unsupported)
    input = _specify_shape(input, image_shape or input_shape)
    filters = _specify_shape(filters, filter_shape)
    filters = filters if filter_flip else filters[:, :, ::-1, ::-1]
    return symbolic.conv2d(input, filters, border_mode, subsample)


def _specify_shape(x: TensorLike, shape: Shape | None) -> TensorVariable:
    """Assert that `x` has `shape`, except on the first axis: Theano allowed a smaller batch."""
    return pt.as_tensor(x) if shape is None else pt.specify_shape(x, (None, *shape[1:]))


def max_pool_2d(
    input: TensorLike,
    ds: tuple[int, int],
    ignore_border: bool = False,
    st: tuple[int, int] | None = None,
    padding: tuple[int, int] = (0, 0),
    mode: str = "max",
) -> TensorVariable:
    """Pool the last two axes of `input`, with window `ds` and stride `st`.

    `mode` is from later releases.
    """
    if mode != "max":
        raise UnsupportedFeatureError(
            f"Pooling supports only mode='max', not {mode!r}. Use reshape and mean instead."
        )
    input = pt.as_tensor(input)
    if input.ndim == 4:
        return symbolic.max_pool_2d(input, ds, ignore_border, st, padding)
    *batch_shape, rows, columns = input.shape
    pooled = max_pool_2d(input.reshape((-1, 1, rows, columns)), ds, ignore_border, st, padding)
    return pooled.reshape((*batch_shape, pooled.shape[2], pooled.shape[3]))
