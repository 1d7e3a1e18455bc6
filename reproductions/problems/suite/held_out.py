"""The held-out problems: five types of model that are not among the design problems.

Never design or tune a rule on them, or they no longer test it.
"""

import numpy as np
import pytensor.tensor as pt

from reproductions.problems.problem import Problem
from reproductions.problems.small_models.images import load_mnist_sample
from reproductions.problems.small_models.layers import (
    LayerBuilder,
    sample_problem,
    sparse_cross_entropy,
)
from symbolic.full_batch.base import Batch
from symbolic.network import rectify

QUANTILE_LEVELS = np.array([0.1, 0.5, 0.9], "float32")


def build_survival_network(seed: int) -> Problem:
    """Return a network for a log hazard, fitted by Cox's partial likelihood (1972).

    A batch is sorted by decreasing time, so an event's risk set is its row and all earlier rows.
    """
    batch_size = 128
    batch_count = 200
    widths = [12, 64, 64, 1]
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    features, is_event = pt.fmatrix("features"), pt.fvector("is_event")
    log_hazards = layers.add_mlp("hazard", features, widths, rectify)[:, 0]
    log_hazards -= log_hazards.max()
    risk_set_sums = np.tri(batch_size, dtype="float32") @ pt.exp(log_hazards)
    log_risk_set_sums = pt.log(risk_set_sums + np.float32(1e-30))
    cost = (is_event * (log_risk_set_sums - log_hazards)).sum() / is_event.sum()

    def sample_batch() -> Batch:
        x = rng.normal(size=(batch_size, widths[0]))
        log_hazard = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + abs(x[:, 3]) - x[:, 4] / 2
        event_time = rng.exponential(np.exp(-log_hazard))
        censoring_time = rng.exponential(2, batch_size)
        order = np.argsort(-np.minimum(event_time, censoring_time))
        return x[order].astype("float32"), (event_time < censoring_time)[order].astype("float32")

    return sample_problem(cost, layers, [features, is_event], batch_count, sample_batch)


def build_quantile_network(seed: int) -> Problem:
    """Return a network for three quantiles of a skewed target, with the pinball loss."""
    batch_size = 64
    batch_count = 300
    widths = [6, 64, 64, len(QUANTILE_LEVELS)]
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    features, targets = pt.fmatrix("features"), pt.fvector("targets")
    errors = targets[:, None] - layers.add_mlp("quantiles", features, widths, rectify)
    cost = pt.maximum(QUANTILE_LEVELS * errors, (QUANTILE_LEVELS - 1) * errors).mean()

    def sample_batch() -> Batch:
        x = rng.uniform(-2, 2, (batch_size, widths[0]))
        location = np.sin(x[:, 0] * x[:, 1]) + x[:, 2] ** 2 / 2 - x[:, 3]
        y = location + rng.exponential(0.1 + 0.1 * x[:, 4] ** 2)
        return x.astype("float32"), y.astype("float32")

    return sample_problem(cost, layers, [features, targets], batch_count, sample_batch)


def build_mixture_of_experts(seed: int) -> Problem:
    """Return a mixture of experts (Jacobs and others, 1991), whose gate weights their logits.

    The label is the argmax of a linear map, which differs between four regions of the input.
    """
    batch_size = 64
    batch_count = 300
    input_size = 16
    width = 32
    expert_count = 4
    class_count = 8
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    features, labels = pt.fmatrix("features"), pt.ivector("labels")
    gate = pt.special.softmax(layers.add_dense("gate", features, input_size, expert_count), axis=1)
    logits = sum(
        gate[:, i, None]
        * layers.add_mlp(f"expert{i}", features, [input_size, width, class_count], rectify)
        for i in range(expert_count)
    )
    cost = sparse_cross_entropy(logits, labels)
    region_weights = rng.normal(size=(input_size, expert_count))
    slopes = rng.normal(size=(expert_count, input_size, class_count))

    def sample_batch() -> Batch:
        x = rng.normal(size=(batch_size, input_size))
        scores = np.einsum("bi,bic->bc", x, slopes[(x @ region_weights).argmax(axis=1)])
        return x.astype("float32"), scores.argmax(axis=1).astype("int32")

    return sample_problem(cost, layers, [features, labels], batch_count, sample_batch)


def build_denoiser(seed: int) -> Problem:
    """Return a denoiser, as in the diffusion model of Ho, Jain and Abbeel (2020).

    Given a noisy digit of 7 × 7 pixels and the level of its noise, it predicts that noise.
    """
    batch_size = 64
    batch_count = 200
    widths = [49 + 2, 128, 128, 49]
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    noisy, noise = pt.fmatrix("noisy"), pt.fmatrix("noise")
    predictions = layers.add_mlp("denoiser", noisy, widths, lambda h: h * pt.sigmoid(h))
    cost = ((predictions - noise) ** 2).mean()
    images = load_mnist_sample().train_images
    downsampled = images.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49)

    def sample_batch() -> Batch:
        clean = rng.choice(downsampled, batch_size) / 127.5 - 1
        sampled_noise = rng.normal(size=(batch_size, 49))
        angle = rng.uniform(0.05, np.pi / 2, (batch_size, 1))
        signal_level = np.cos(angle)
        noise_level = np.sin(angle)
        corrupted = signal_level * clean + noise_level * sampled_noise
        inputs = np.hstack([corrupted, signal_level, noise_level])
        return inputs.astype("float32"), sampled_noise.astype("float32")

    return sample_problem(cost, layers, [noisy, noise], batch_count, sample_batch)


def build_sine_network(seed: int) -> Problem:
    """Return a network of sines (Sitzmann and others, 2020) from pixel coordinates to values.

    The image is a 3 × 3 grid of digits.
    """
    batch_size = 256
    batch_count = 200
    width = 64
    side = 3 * 28
    frequency = 15
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    coordinates, values = pt.fmatrix("places"), pt.fvector("values")
    h = pt.sin(np.float32(frequency) * layers.add_dense("in", coordinates, 2, width))
    predictions = layers.add_mlp("body", h, [width, width, width, 1], pt.sin)[:, 0]
    cost = ((predictions - values) ** 2).mean()
    digits = rng.choice(load_mnist_sample().train_images, 9).reshape(3, 3, 28, 28)
    image = digits.transpose(0, 2, 1, 3).reshape(side, side) / 255

    def sample_batch() -> Batch:
        pixels = rng.integers(side, size=(batch_size, 2))
        return (2 * pixels / side - 1).astype("float32"), image[*pixels.T].astype("float32")

    return sample_problem(cost, layers, [coordinates, values], batch_count, sample_batch)
