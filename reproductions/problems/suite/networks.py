"""Twelve small feed-forward networks, most of which differ from the post's in one respect."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from reproductions.data import Dataset
from reproductions.problems.architecture import Architecture
from reproductions.problems.model import Model
from reproductions.problems.problem import Problem

FRIEDMAN = "friedman"  # a synthetic regression data set
VALIDATION_BATCH_SIZE = 1000
DatasetLoaders = Mapping[str, Callable[[], Dataset]]  # for "mnist" and "fashion"


@dataclass(frozen=True)
class NetworkConfig:
    """A network that trains on the first `example_count` examples and validates on the last 1/6."""

    title: str
    dataset_name: str = "mnist"
    hidden: Sequence[int] = (96, 96)
    architecture: Architecture = field(default_factory=Architecture)
    batch_size: int = 128
    example_count: int = 50_000
    dropout: bool = False
    divisor: float = 255  # of the inputs
    cost_factor: float = 1

    def build_problem(self, dataset_loaders: DatasetLoaders, seed: int) -> Problem:
        if self.dataset_name == FRIEDMAN:
            inputs, targets = _sample_friedman(self.example_count * 6 // 5)
            classes = None
        else:
            dataset = dataset_loaders[self.dataset_name]()
            inputs, targets = dataset.train_images, dataset.train_labels
            classes = np.arange(10, dtype=targets.dtype)
        model = Model(
            inputs.shape[1],
            inputs.dtype.name,
            classes,
            self.hidden,
            self.architecture,
            divisor=self.divisor,
        )
        graphs = model.build_problem(seed, self.dropout)
        factor = np.float32(self.cost_factor)

        def slice_batches(starts: range) -> list[tuple[np.ndarray, np.ndarray]]:
            return [(inputs[i : i + starts.step], targets[i : i + starts.step]) for i in starts]

        validation_start = len(inputs) * 5 // 6
        validation_end = min(len(inputs), validation_start + self.example_count // 5)
        train_end = min(validation_start, self.example_count)
        return Problem(
            factor * graphs.cost,
            graphs.params,
            graphs.inputs,
            slice_batches(range(0, train_end - self.batch_size + 1, self.batch_size)),
            metrics={"cost": factor * graphs.metrics["cost"]},
            validation_batches=slice_batches(
                range(validation_start, validation_end, VALIDATION_BATCH_SIZE)
            ),
        )


def _sample_friedman(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample the first function of Friedman (1991): 10 uniform inputs, and noise of 0.1."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(10, count))
    y = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    return x.T.astype("float32", order="C"), (y + 0.1 * rng.normal(size=count)).astype("float32")


NETWORKS = {
    "mnist": NetworkConfig("MNIST"),
    "mnist-dropout": NetworkConfig("MNIST with dropout", dropout=True),
    "fashion": NetworkConfig("Fashion-MNIST", "fashion"),
    "unscaled": NetworkConfig("Pixels from 0 to 255", divisor=1),
    "cost-1000": NetworkConfig("The cost times 1,000", cost_factor=1000),
    "small-batch": NetworkConfig("Batches of 16", batch_size=16, example_count=10_000),
    "deep-tanh": NetworkConfig(
        "Six tanh layers with biases", hidden=[64] * 6, architecture=Architecture("tanh", True)
    ),
    "autoencoder": NetworkConfig(
        "An autoencoder",
        hidden=(96, 24, 96),
        architecture=Architecture(biases=True, autoencoder=True),
        example_count=20_000,
    ),
    "fashion-dropout": NetworkConfig("Fashion-MNIST with dropout", "fashion", dropout=True),
    "large-batch": NetworkConfig("Batches of 1,024", batch_size=1024),
    "regression": NetworkConfig(
        "A regression",
        FRIEDMAN,
        (64, 64),
        Architecture(biases=True, init="glorot"),
        example_count=20_000,
        divisor=1,
    ),
    "convolutional": NetworkConfig(
        "A convolutional network",
        hidden=[32],
        architecture=Architecture(biases=True, conv=(8, 16)),
        example_count=5000,
    ),
}
