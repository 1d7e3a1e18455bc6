"""Make the user's code draw the same random numbers in every run, even if it seeds nothing."""

import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np

from reproductions.common.code_origin import is_user_file

type RandomStates = tuple[Any, tuple]  # of NumPy's and Python's global generators


def create_random_states(seed: int) -> RandomStates:
    return np.random.RandomState(seed).get_state(), random.Random(seed).getstate()


def get_random_states() -> RandomStates:
    return np.random.get_state(), random.getstate()


def _set_random_states(states: RandomStates) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])


@contextmanager
def use_random_states(states: RandomStates) -> Iterator[None]:
    """Set NumPy's and Python's global generators to `states`, and restore them on exit."""
    previous_states = get_random_states()
    try:
        _set_random_states(states)
        yield
    finally:
        _set_random_states(previous_states)


@contextmanager
def seed_generators(seed: int) -> Iterator[None]:
    """Seed NumPy's and Python's global generators, and each new one that is given no seed."""
    tempfile.mktemp()  # creates the generator of temporary names, which must stay unseeded
    entropy_sources: dict[str, random.Random] = {}
    seed_python_generator = random.Random.seed

    def get_entropy(bit_count: int) -> int:
        # Each library file has its own source, so that it can't shift the script's sequence.
        file = sys._getframe(1).f_code.co_filename
        name = "" if is_user_file(file) else file.rpartition("/")[2]
        if name not in entropy_sources:
            entropy_sources[name] = random.Random(f"{seed} {name}")
        return entropy_sources[name].getrandbits(bit_count)

    def seed_with_entropy(generator: random.Random, a: int | None = None, version: int = 2) -> None:
        seed_python_generator(generator, get_entropy(128) if a is None else a, version)

    with (
        use_random_states(create_random_states(seed)),
        patch.object(np.random.bit_generator, "randbits", get_entropy),
        patch.object(random.Random, "seed", seed_with_entropy),
    ):
        yield
