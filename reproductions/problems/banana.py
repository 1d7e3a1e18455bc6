"""Rosenbrock's banana function, with noise in its gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from symbolic import Noise

NOISE_LEVELS = (0.0, 1.0, 10.0)  # standard deviations of the gradient's noise
START_POINTS = ((-1.5, -0.5), (-1.2, 1.0), (-0.5, 2.0), (1.5, -0.5))


def compute_banana_cost(x: np.ndarray | TensorVariable) -> np.ndarray | TensorVariable:
    """Return Rosenbrock's function of (x[0], x[1]). Its minimum is 0, at (1, 1)."""
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


class NoisyBanana:
    """The `cost` of `x`, with a random linear term. One compiled function serves every run."""

    def __init__(self) -> None:
        self.x = pytensor.shared(np.zeros(2), name="x")
        self._deviation = pytensor.shared(0.0, name="deviation")
        self._noise = Noise()
        gradient_noise = self._deviation * np.sqrt(12) * (self._noise.uniform((2,)) - 0.5)
        self.cost: TensorVariable = compute_banana_cost(self.x) + (gradient_noise * self.x).sum()

    def iterate_runs(self, noise: float, seeds: int) -> Iterator[dict[str, Any]]:
        """Initialise the variables for each start point and seed, and yield the run's columns.

        `noise` is the standard deviation. If it is 0, only one of the `seeds` seeds is used.
        """
        self._deviation.set_value(noise)
        for start_index, point in enumerate(START_POINTS):
            for seed in range(seeds if noise else 1):
                self.x.set_value(np.array(point))
                self._noise.seed(seed * len(START_POINTS) + start_index)
                yield {"noise": noise, "start": start_index, "seed": seed}


@contextmanager
def preserve_state(updates: Sequence[tuple[SharedVariable, Variable]]) -> Iterator[None]:
    """Restore the variables of `updates` after the block, to reset them for the next run."""
    saved_values = [(variable, variable.get_value()) for variable, _ in updates]
    yield
    for variable, value in saved_values:
        variable.set_value(value)
