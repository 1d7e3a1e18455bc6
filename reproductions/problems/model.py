"""Build a network's cost graph, for `descent mnist`, the suite and the claims' experiments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytensor.tensor as pt

from reproductions.problems.architecture import Architecture
from reproductions.problems.problem import Problem
from symbolic import Noise
from symbolic.autodiff.curvature import compute_cross_entropy_curvature
from symbolic.network import cross_entropy, squared_error


@dataclass(frozen=True)
class Model:
    """A network for rows of `pixel_count` numbers. If `classes` is None, it is a regression."""

    pixel_count: int
    pixel_dtype: str
    classes: np.ndarray | None
    hidden: Sequence[int]
    architecture: Architecture
    dtype: str = "float32"
    divisor: float | None = None  # of the pixels: by default 255 for uint8, and otherwise 1

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        if self.architecture.autoencoder:
            output_size = self.pixel_count
        else:
            output_size = 1 if self.classes is None else len(self.classes)
        return self.architecture.get_weight_shapes(self.pixel_count, self.hidden, output_size)

    def build_problem(self, seed: int, dropout: bool) -> Problem:
        """Return a problem with new weights and no batches. Its metrics never use dropout."""
        classes = self.classes
        pixels = pt.matrix("pixels", dtype=self.pixel_dtype)
        labels = pt.vector("labels", dtype=self.dtype if classes is None else classes.dtype.name)
        X = pixels.astype(self.dtype)
        divisor = self.divisor or (255 if self.pixel_dtype == "uint8" else 1)
        if divisor != 1:
            X = X / np.asarray(divisor, self.dtype)

        weights = self.architecture.create_parameters(self.weight_shapes, seed, self.dtype)
        build_outputs = partial(self.architecture.build_outputs, X, self.pixel_count, weights)
        outputs = build_outputs(Noise(seed) if dropout else None)
        evaluation_outputs = build_outputs()
        create_problem = partial(Problem, params=weights, inputs=[pixels, labels], outputs=outputs)
        if self.architecture.autoencoder or classes is None:
            Y = X if self.architecture.autoencoder else labels[:, None]
            return create_problem(
                cost=squared_error(outputs, Y),
                output_curvature=1 / X.shape[0].astype(self.dtype),
                metrics={"cost": squared_error(evaluation_outputs, Y)},
                predictions=evaluation_outputs,
            )

        Y = pt.eq(labels[:, None], classes)
        prediction = evaluation_outputs.argmax(axis=1)
        if not np.array_equal(classes, range(len(classes))):
            prediction = pt.constant(classes)[prediction]
        return create_problem(
            cost=cross_entropy(outputs, Y),
            accuracy=pt.eq(prediction, labels).astype("float64").mean(),
            output_curvature=compute_cross_entropy_curvature(outputs),
            metrics={"cost": cross_entropy(evaluation_outputs, Y)},
            predictions=prediction,
        )
