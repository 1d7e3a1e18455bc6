"""Two models of the packaged sample of MNIST, whose test images are their validation data."""

import functools
from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from reproductions.data import Dataset, load
from reproductions.problems.problem import Problem
from reproductions.problems.small_models.layers import (
    LayerBuilder,
    sample_problem,
    sparse_cross_entropy,
)
from symbolic import Noise
from symbolic.full_batch.base import Batch
from symbolic.network import rectify

PIXEL_COUNT = 784
CLASS_COUNT = 10


def build_residual_network(
    *, batch: int, width: int, depth: int, steps: int = 100, seed: int = 0
) -> Problem:
    """Return a classifier of `depth` residual blocks, each of two dense layers.

    Batch normalisation follows each of those layers. It has no running means, so a validation
    batch is also normalised by its own statistics.
    """
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    images, labels = pt.fmatrix("images"), pt.ivector("labels")

    def add_normalised_layer(name: str, x: TensorVariable) -> TensorVariable:
        x = layers.add_linear(name, x, width, width)
        return layers.add_normalisation(name, x, width, axis=0)

    h = rectify(layers.add_dense("in", images, PIXEL_COUNT, width))
    for i in range(depth):
        inner = rectify(add_normalised_layer(f"{i}.first", h))
        h = rectify(h + add_normalised_layer(f"{i}.second", inner))
    cost = sparse_cross_entropy(layers.add_dense("out", h, width, CLASS_COUNT), labels)
    sample = load_mnist_sample()
    sample_batch = _create_sampler(rng, batch, sample.train_images, sample.train_labels)
    sample_validation_batch = _create_sampler(rng, batch, sample.test_images, sample.test_labels)
    return sample_problem(
        cost, layers, [images, labels], steps, sample_batch, sample_validation_batch
    )


def build_vae(*, batch: int, width: int, latent: int, steps: int = 100, seed: int = 0) -> Problem:
    """Return a variational autoencoder with a Gaussian latent variable and Bernoulli pixels.

    The cost is the negative evidence lower bound of an image, from one latent sample.
    """
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    images = pt.fmatrix("images")
    h = rectify(layers.add_dense("encoder", images, PIXEL_COUNT, width))
    mean = layers.add_dense("mean", h, width, latent)
    log_variance = layers.add_dense("log_variance", h, width, latent)
    z = mean + pt.exp(log_variance / 2) * _sample_standard_normal(Noise(seed), mean)
    h = rectify(layers.add_dense("decoder", z, latent, width))
    logits = layers.add_dense("out", h, width, PIXEL_COUNT)
    reconstruction_cost = (pt.softplus(logits) - images * logits).sum(axis=1)
    kl_divergence = (mean**2 + pt.exp(log_variance) - log_variance - 1).sum(axis=1) / 2
    cost = (reconstruction_cost + kl_divergence).mean()
    sample_batch = _create_sampler(rng, batch, load_mnist_sample().train_images)
    sample_validation_batch = _create_sampler(rng, batch, load_mnist_sample().test_images)
    return sample_problem(cost, layers, [images], steps, sample_batch, sample_validation_batch)


def _sample_standard_normal(noise: Noise, template: TensorVariable) -> TensorVariable:
    """Return standard normal noise with the shape of `template`, by the Box-Muller transform."""
    radius = pt.sqrt(-2 * pt.log(1 - noise.uniform(template.shape)))
    return radius * pt.cos(np.float32(2 * np.pi) * noise.uniform(template.shape))


@functools.cache
def load_mnist_sample() -> Dataset:
    """Return the sample of MNIST, which is read only once."""
    return load(quick=True)


def _create_sampler(
    rng: np.random.Generator, batch: int, images: np.ndarray, labels: np.ndarray | None = None
) -> Callable[[], Batch]:
    """Return a function that samples `batch` images with replacement, and any `labels`."""

    def sample_batch() -> Batch:
        rows = rng.integers(len(images), size=batch)
        pixels = images[rows] / np.float32(255)
        return (pixels,) if labels is None else (pixels, labels[rows].astype("int32"))

    return sample_batch
