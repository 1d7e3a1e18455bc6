"""The cost graph of the post's network: example 4 of Alec Radford's Theano-Tutorials."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from symbolic.ops.random.noise import Noise

# The standard deviation of the initial weights: Glorot and Bengio (2010), and He et al. (2015).
INIT_SCALES = {
    "glorot": lambda fan_in, fan_out: (2 / (fan_in + fan_out)) ** 0.5,
    "he": lambda fan_in, fan_out: (2 / fan_in) ** 0.5,
}


def init_weights(
    sizes: Sequence[int] | Sequence[Sequence[int]], seed: int, dtype: str, scale: float | str = 0.01
) -> list[SharedVariable]:
    """Return shared weights `w0`, `w1`, ..., drawn from a normal distribution with mean 0.

    Args:
        sizes: The layer widths, which give one (inputs, outputs) matrix for each adjacent pair, or
            a list of shapes, which may include those of convolution filters.
        seed: The seed of NumPy's generator.
        dtype: The dtype of the weights.
        scale: The standard deviation, or a key of `INIT_SCALES`.
    """
    rng = np.random.default_rng(seed)
    shapes: Iterable = sizes if np.ndim(sizes[0]) else pairwise(sizes)
    weights = []
    for layer, shape in enumerate(shapes):
        std = INIT_SCALES[scale](*_compute_fans(shape)) if isinstance(scale, str) else scale
        values = (std * rng.standard_normal(shape)).astype(dtype)
        weights.append(pytensor.shared(values, name=f"w{layer}"))
    return weights


def _compute_fans(shape: Sequence[int]) -> tuple[int, int]:
    """Return the fan-in and fan-out of a weight matrix or of a stack of convolution filters."""
    if len(shape) == 2:
        return shape[0], shape[1]
    filter_count, channel_count, *window = shape
    return channel_count * math.prod(window), filter_count * math.prod(window)


def rectify(X: TensorVariable) -> TensorVariable:
    """Return max(X, 0), the ReLU activation."""
    return pt.maximum(X, 0)


def dropout(X: TensorVariable, p: float, noise: Noise | None) -> TensorVariable:
    """Zero each element of `X` with probability `p`, and scale the rest to preserve the mean.

    If `noise` is None, return `X` unchanged.
    """
    if not 0 <= p < 1:
        raise ValueError(f"The dropout probability is {p}: expected at least 0 and below 1.")
    if noise is None or p == 0:
        return X
    mask = noise.uniform(tuple(X.shape)) >= np.float32(p)
    return X * mask / np.asarray(1 - p, X.dtype)


def model(
    X: TensorVariable,
    weights: Sequence[TensorVariable],
    noise: Noise | None = None,
    p_drop_input: float = 0.2,
    p_drop_hidden: float = 0.5,
    activation: Callable[[TensorVariable], TensorVariable] = rectify,
    biases: Sequence[TensorVariable] = (),
) -> TensorVariable:
    """Return the logits of a multilayer perceptron, by default with ReLUs and no biases.

    Dropout is applied only if `noise` is given.
    """

    def apply_layer(h: TensorVariable, i: int) -> TensorVariable:
        return pt.dot(h, weights[i]) + biases[i] if biases else pt.dot(h, weights[i])

    h = dropout(X, p_drop_input, noise)
    for i in range(len(weights) - 1):
        h = dropout(activation(apply_layer(h, i)), p_drop_hidden, noise)
    return apply_layer(h, -1)


def cross_entropy(logits: TensorVariable, Y: TensorVariable) -> TensorVariable:
    """Return the mean cross-entropy of softmax(`logits`) against `Y`, whose rows sum to 1.

    This is log Σ exp(margin), where a margin is a logit minus the label's logit. In this form,
    nothing overflows, and neither the cost nor its gradient adds a tiny number to 1. In float32,
    the usual log-softmax rounds every cost below 6e-8 to 0.
    """
    Y = Y.astype(logits.dtype)
    margin = (logits - (Y * logits).sum(axis=-1, keepdims=True)) * pt.neq(Y, 1)
    max_margin = disconnected_grad(margin.max(axis=-1, keepdims=True))
    sum_minus_one = (pt.exp(margin - max_margin) - Y).sum(axis=-1)
    return (max_margin[..., 0] + pt.log1p(sum_minus_one)).mean()


def squared_error(outputs: TensorVariable, Y: TensorVariable) -> TensorVariable:
    """Return half the squared distance between `outputs` and `Y`, averaged over the rows."""
    return ((outputs - Y) ** 2).sum(axis=-1).mean() / 2
