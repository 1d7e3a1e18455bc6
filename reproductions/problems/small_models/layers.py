"""Layers, a cost and batch sampling, shared by the small models and the suite's problems."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from reproductions.problems.problem import Problem
from symbolic.full_batch.base import Batch

EPSILON = np.float32(1e-5)  # added to a variance before its square root is taken


class LayerBuilder:
    """Builds layers, and collects their named float32 weights in `params`."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.params: list[SharedVariable] = []

    def add_parameter(self, name: str, value: np.ndarray) -> SharedVariable:
        """Return a new parameter with the initial `value`."""
        self.params.append(pytensor.shared(value.astype("float32"), name=name))
        return self.params[-1]

    def add_normal_parameter(
        self, name: str, shape: tuple[int, ...], deviation: float
    ) -> SharedVariable:
        """Return a new parameter drawn from N(0, `deviation`²)."""
        return self.add_parameter(name, self.rng.normal(0, deviation, shape))

    def add_linear(
        self, name: str, x: TensorVariable, input_size: int, output_size: int
    ) -> TensorVariable:
        """Return `x @ w` for a new matrix `w` of shape (input_size, output_size)."""
        w = self.add_normal_parameter(f"{name}.w", (input_size, output_size), input_size**-0.5)
        return x @ w

    def add_dense(
        self, name: str, x: TensorVariable, input_size: int, output_size: int
    ) -> TensorVariable:
        """Return `x @ w + b` for a new matrix `w` and a new bias `b`."""
        product = self.add_linear(name, x, input_size, output_size)
        return product + self.add_parameter(f"{name}.b", np.zeros(output_size))

    def add_mlp(
        self,
        name: str,
        x: TensorVariable,
        widths: Sequence[int],
        activation: Callable[[TensorVariable], TensorVariable],
    ) -> TensorVariable:
        """Apply new dense layers to `x`. The last has no activation.

        `widths` has the input size, followed by the output size of each layer.
        """
        for i, (input_size, output_size) in enumerate(pairwise(widths)):
            x = self.add_dense(f"{name}.{i}", activation(x) if i else x, input_size, output_size)
        return x

    def add_normalisation(
        self, name: str, x: TensorVariable, width: int, axis: int
    ) -> TensorVariable:
        """Return `x` standardised along `axis`, with a new gain and bias for each feature.

        Axis 0 gives batch normalisation, and the last axis gives layer normalisation.
        """
        gain = self.add_parameter(f"{name}.gain", np.ones(width))
        bias = self.add_parameter(f"{name}.b", np.zeros(width))
        centred = x - x.mean(axis, keepdims=True)
        variance = (centred**2).mean(axis, keepdims=True)
        return gain * centred / pt.sqrt(variance + EPSILON) + bias


def sparse_cross_entropy(logits: TensorVariable, labels: TensorVariable) -> TensorVariable:
    """Return the mean cross-entropy of integer labels. The last axis of `logits` is the class."""
    rows = logits.reshape((-1, logits.shape[-1]))
    log_probabilities = pt.special.log_softmax(rows, axis=-1)
    return -log_probabilities[pt.arange(rows.shape[0]), labels.ravel()].mean()


def sample_problem(
    cost: TensorVariable,
    layers: LayerBuilder,
    inputs: Sequence[TensorVariable],
    batch_count: int,
    sample_batch: Callable[[], Batch],
    sample_validation_batch: Callable[[], Batch] | None = None,
) -> Problem:
    """Return a problem with `batch_count` training batches, and a fifth as many for validation.

    The validation batches come from `sample_validation_batch`, which defaults to `sample_batch`.
    """
    batches = [sample_batch() for _ in range(batch_count)]
    sample_validation_batch = sample_validation_batch or sample_batch
    validation_batches = [sample_validation_batch() for _ in range(max(1, batch_count // 5))]
    return Problem(cost, layers.params, inputs, batches, validation_batches=validation_batches)
