"""The post's experiment: a network, and a data set divided into batches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from reproductions.common.errors import InputError, check_integers
from reproductions.data.dataset import Dataset
from reproductions.problems.architecture import Architecture
from reproductions.problems.model import Model
from reproductions.problems.problem import BatchSplits, Problem
from symbolic.full_batch.base import Batch

HIDDEN_SIZES = (625, 625)
BATCH_SIZE = 128
DTYPES = ("float32", "float64")
CHUNK_SIZE = 1000  # images in each batch of a full pass over a split
MAX_WEIGHTS = 50_000_000


@dataclass(frozen=True)
class Network:
    """An `Experiment` that trains a network on `data`. The defaults are the post's."""

    data: Dataset
    hidden: Sequence[int] = HIDDEN_SIZES
    batch_size: int = BATCH_SIZE
    shuffle: bool = False
    dtype: str = "float32"
    architecture: Architecture = field(default_factory=Architecture)
    validation: Batch = ()  # images and labels, which have been removed from `data`

    def __post_init__(self) -> None:
        check_integers(batch_size=self.batch_size)
        for width in self.hidden:
            check_integers(hidden=width)
        if self.batch_size > (image_count := len(self.data.train_images)):
            raise InputError(f"There are only {image_count:,} images. Give a smaller --batch-size.")
        if sum(map(math.prod, self.model.weight_shapes)) > MAX_WEIGHTS:
            raise InputError(
                f"The network has over {MAX_WEIGHTS:,} weights. Give a smaller --hidden."
            )
        if self.dtype not in DTYPES:
            raise InputError(f"dtype is {self.dtype!r}; expected {' or '.join(DTYPES)}.")

    @cached_property
    def classes(self) -> np.ndarray:
        """The distinct labels of `data` and `validation`, sorted."""
        classes = self.data.classes
        return np.union1d(classes, self.validation[1]) if self.validation else classes

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return `labels` as numbers: a text label becomes its index in `classes`."""
        return np.searchsorted(self.classes, labels) if labels.dtype.kind == "U" else labels

    @property
    def model(self) -> Model:
        images = self.data.train_images
        classes = self.encode_labels(self.classes)
        return Model(
            images.shape[1], images.dtype.name, classes, self.hidden, self.architecture, self.dtype
        )

    def build_problem(self, seed: int, dropout: bool) -> Problem:
        return self.model.build_problem(seed, dropout)

    def iterate_minibatches(self, seed: int, epoch: int) -> Iterable[Batch]:
        """Yield full batches only, so in file order the last few images are never used."""
        images = self.data.train_images
        labels = self.encode_labels(self.data.train_labels)
        order = np.arange(len(images))
        if self.shuffle:
            np.random.default_rng([seed, epoch]).shuffle(order)
        for start, end in pairwise(range(0, len(images) + 1, self.batch_size)):
            rows = order[start:end] if self.shuffle else slice(start, end)
            yield images[rows], labels[rows]

    def get_splits(self, seed: int) -> BatchSplits:
        data = self.data
        return BatchSplits(
            self._split_into_chunks(data.train_images, data.train_labels),
            self._split_into_chunks(data.test_images, data.test_labels),
            self._split_into_chunks(*self.validation) if self.validation else (),
        )

    def _split_into_chunks(self, images: np.ndarray, labels: np.ndarray) -> list[Batch]:
        labels = self.encode_labels(labels)
        starts = range(0, len(images), CHUNK_SIZE)
        return [(images[i : i + CHUNK_SIZE], labels[i : i + CHUNK_SIZE]) for i in starts]

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "data": self.data.name,
            "data_sha256": self.data.digest,
            "hidden": [int(width) for width in self.hidden],
            "batch_size": int(self.batch_size),
            "shuffle": bool(self.shuffle),
            "dtype": self.dtype,
            **self.architecture.non_default_options,
            **({"validation": len(self.validation[1])} if self.validation else {}),
        }

    @property
    def layout(self) -> dict[str, Any]:
        model = self.model
        return {
            "pixels": model.pixel_count,
            "dtype": model.pixel_dtype,
            "pixel_scale": self.data.pixel_scale,
            "classes": self.classes.tolist(),
            **({"label": self.data.label_source} if self.data.label_source else {}),
        }

    @property
    def defaults(self) -> dict[str, Any]:
        return {"hidden": HIDDEN_SIZES, "batch_size": BATCH_SIZE}
