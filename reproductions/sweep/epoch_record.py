"""Summarize a run's state at the end of an epoch."""

import math
from collections.abc import Iterable

import numpy as np

from reproductions.storage.runs import Record, Row
from symbolic.full_batch.base import compute_dot_product


def build_epoch_record(
    row: Row,
    steps: np.ndarray,
    initial_weights: Iterable[np.ndarray],
    final_weights: Iterable[np.ndarray],
    scalars: Iterable[np.ndarray],
    arrays: Iterable[np.ndarray],
) -> Record:
    """Return the record of an epoch. `scalars` and `arrays` are the state after it."""
    with np.errstate(all="ignore"):
        differences = map(np.subtract, final_weights, initial_weights, strict=True)
        distance = math.hypot(*map(_compute_norm, differences))
        rms = [_compute_norm(array) / math.sqrt(array.size or 1) for array in arrays]
    return Record(row, steps, distance, list(map(float, scalars)), rms)


def _compute_norm(array: np.ndarray) -> float:
    """Return the Euclidean norm of `array`, flattened."""
    vector = np.ravel(array)
    squared_norm = compute_dot_product(vector, vector)
    if not 1e-20 < squared_norm < np.inf:  # float32 may have underflowed or overflowed
        vector = vector.astype("float64")
        squared_norm = compute_dot_product(vector, vector)
    return math.sqrt(squared_norm)
