"""Python 2's `random` and the `hash` that seeded it, and NumPy 1.11's `multinomial`."""

import math
import random
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.python2.text import to_bytes


def compute_python2_hash(value: object) -> int:
    """Return `hash(value)` as Python 2 computed it on a 64-bit machine."""
    if isinstance(value, str):
        data = to_bytes(value)
        x = data[0] << 7 if data else 0
        for byte in data:
            x = (1000003 * x ^ byte) % 2**64
        x ^= len(data)
    elif isinstance(value, float) and math.isfinite(value) and not value.is_integer():
        mantissa, exponent = math.frexp(value)
        fraction, high_bits = math.modf(mantissa * 2**31)
        x = int(high_bits) + int(fraction * 2**31) + (exponent << 15)
    elif isinstance(value, tuple):
        x = 0x345678
        multiplier = 1000003
        for remaining, item in zip(reversed(range(len(value))), value, strict=True):
            x = (x ^ compute_python2_hash(item)) * multiplier
            multiplier += 82520 + 2 * remaining
        x += 97531
    elif isinstance(value, int):
        x = abs(value) % (2**64 - 1) * (-1 if value < 0 else 1)
    else:
        x = hash(value)
    x = (x + 2**63) % 2**64 - 2**63
    return -2 if x == -1 else x


class Random(random.Random):
    """A generator with Python 2's algorithms wherever Python 3's differ."""

    def seed(self, a: object = None, version: int = 1) -> None:
        if a is None:
            super().seed()
        else:
            super().seed(int(a) if isinstance(a, Integral) else compute_python2_hash(a) % 2**64)

    def _randbelow(self, n: int) -> int:
        """Draw an integer in [0, n), for `randrange`, `choice`, `shuffle` and `sample`."""
        if n >= 2**53:
            raise UnsupportedFeatureError(
                "Python 2's random integers are supported only for ranges under 2**53."
            )
        return int(self.random() * n)

    def gammavariate(self, alpha: float, beta: float) -> float:
        if alpha != 1:
            return super().gammavariate(alpha, beta)
        while (u := self.random()) <= 1e-7:
            pass
        return -math.log(u) * beta


def make_random_functions() -> dict[str, object]:
    """Return the functions of the `random` module by name, bound to a new `Random`."""
    generator = Random()
    names = [name for name in random.__all__ if hasattr(generator, name)]
    return {name: getattr(generator, name) for name in names} | {"Random": Random}


def draw_multinomial(
    generator: Any, n: int, pvals: ArrayLike, size: int | tuple[int, ...] | None = None
) -> np.ndarray:
    """Draw as NumPy 1.11 did, which consumed a random number even for a probability of 0.

    `generator` is a RandomState, or the module `np.random`.
    """
    pvals = np.asarray(pvals, "float64")
    if pvals[:-1].all():
        return generator.multinomial(n, pvals, size)
    counts = np.zeros((*np.broadcast_shapes(() if size is None else size), len(pvals)), "int64")
    for row in counts.reshape(-1, len(pvals)):
        remaining_trials = n
        remaining_mass = 1.0
        for outcome, p in enumerate(pvals[:-1]):
            if remaining_trials:
                row[outcome] = generator.binomial(remaining_trials, min(p / remaining_mass, 1))
                remaining_trials = remaining_trials - row[outcome]
                remaining_mass -= p
        row[-1] = remaining_trials
    return counts
