"""The network architectures that `descent mnist` can train. The defaults are the post's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Real

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from reproductions.common.errors import InputError, check_integers
from symbolic import Noise, conv2d, max_pool_2d
from symbolic.network import INIT_SCALES, init_weights, model, rectify

ACTIVATIONS = {"relu": rectify, "tanh": pt.tanh, "sigmoid": pt.sigmoid}
FILTER_SIZE = 5  # rows and columns


@dataclass(frozen=True)
class Architecture:
    """A network's options, other than the sizes of its dense layers.

    `init` is the scale of the initial weights, or one of `INIT_SCALES`. `conv` has the channel
    count of each convolution, which is followed by 2 × 2 max pooling.
    """

    activation: str = "relu"
    biases: bool = False
    init: float | str | None = None
    conv: Sequence[int] = ()
    autoencoder: bool = False

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise InputError(
                f"activation is {self.activation!r}; expected one of {', '.join(ACTIVATIONS)}."
            )
        is_scale = isinstance(self.init, Real) and 0 < float(self.init) < math.inf
        if not (is_scale or self.init in (None, *INIT_SCALES)):
            raise InputError(
                f"init is {self.init!r}; expected a number above 0, {' or '.join(INIT_SCALES)}."
            )
        for channel_count in self.conv:
            check_integers(conv=channel_count)
        object.__setattr__(self, "conv", tuple(map(int, self.conv)))

    @property
    def non_default_options(self) -> dict[str, object]:
        """The fields that differ from the post's."""
        options = vars(self)
        return {f.name: options[f.name] for f in fields(self) if options[f.name] != f.default}

    def get_weight_shapes(
        self, input_size: int, hidden: Sequence[int], output_size: int
    ) -> list[tuple[int, ...]]:
        """Return the shape of each layer's weights. `hidden` has the dense layers' sizes."""
        filter_shapes = [
            (out_channels, in_channels, FILTER_SIZE, FILTER_SIZE)
            for in_channels, out_channels in pairwise([1, *self.conv])
        ]
        if self.conv:
            if (side := math.isqrt(input_size)) ** 2 != input_size:
                raise InputError(f"--conv needs square images, and these have {input_size} pixels.")
            input_size = self.conv[-1] * math.ceil(side / 2 ** len(self.conv)) ** 2
        return [*filter_shapes, *pairwise([input_size, *hidden, output_size])]

    def create_parameters(
        self, shapes: list[tuple[int, ...]], seed: int, dtype: str
    ) -> list[SharedVariable]:
        """Return new weights with these `shapes`, followed by any biases."""
        # The post's scale of 0.01 suits only the post's layers.
        scale = self.init or ("glorot" if self.non_default_options.keys() - {"biases"} else 0.01)
        sizes = [shape[0] if len(shape) == 4 else shape[1] for shape in shapes]
        biases = [pytensor.shared(np.zeros(n, dtype), name=f"b{i}") for i, n in enumerate(sizes)]
        weights = init_weights(shapes, seed, dtype, scale)
        return weights + biases if self.biases else weights

    def build_outputs(
        self,
        X: TensorVariable,
        pixel_count: int,
        params: list[SharedVariable],
        noise: Noise | None = None,
    ) -> TensorVariable:
        """Return the logits for `X`, or its reconstruction. `noise` enables dropout."""
        layer_count = len(params) // 2 if self.biases else len(params)
        weights, biases = params[:layer_count], params[layer_count:]
        conv_count = len(self.conv)
        activation = ACTIVATIONS[self.activation]
        if self.conv:
            side = math.isqrt(pixel_count)
            h = X.reshape((X.shape[0], 1, side, side))
            for layer, filters in enumerate(weights[:conv_count]):
                h = max_pool_2d(conv2d(h, filters, "half"), (2, 2))
                h = activation(h + biases[layer][:, None, None] if biases else h)
            X = h.flatten(2)
        return model(
            X, weights[conv_count:], noise, activation=activation, biases=biases[conv_count:]
        )
