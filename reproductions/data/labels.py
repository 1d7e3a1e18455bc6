"""Check the order and the spelling of labels, and choose held-out examples."""

import unicodedata
from collections.abc import Iterable

import numpy as np

from reproductions.common.errors import InputError

_WINDOW_SIZE = 256  # examples, which is about two batches
_GROUPING_MARGIN = 0.15  # in total variation distance


def is_grouped_by_class(labels: np.ndarray) -> bool:
    """Return whether windows of `labels` have far more skewed classes than after a shuffle.

    Such data can't be trained on in file order, and its last examples are a biased held-out set.
    """
    class_indices = np.unique(labels, return_inverse=True)[1]
    window_count = max(4, min(len(labels) // _WINDOW_SIZE, 1000))
    overall_frequencies = np.bincount(class_indices) / len(labels)

    def compute_mean_distance(sequence: np.ndarray) -> float:
        """Return the mean total variation distance of a window's classes from the overall ones."""
        frequencies = [
            np.bincount(window, minlength=len(overall_frequencies)) / len(window)
            for window in np.array_split(sequence, window_count)
            if len(window)
        ]
        return float(np.abs(np.array(frequencies) - overall_frequencies).sum(axis=1).mean() / 2)

    shuffled = np.random.default_rng(0).permutation(class_indices)
    return compute_mean_distance(class_indices) > compute_mean_distance(shuffled) + _GROUPING_MARGIN


def split_held_out(
    labels: np.ndarray, count: int
) -> tuple[slice, slice] | tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training examples, and those of `count` held-out examples.

    The last examples are held out or, if they are grouped by class, a seeded random sample.
    """
    train_count = len(labels) - count
    if not is_grouped_by_class(labels):
        return slice(train_count), slice(train_count, None)
    order = np.random.default_rng(0).permutation(len(labels))
    return np.sort(order[:train_count]), np.sort(order[train_count:])


def check_spellings(labels: Iterable[tuple[str, str]]) -> None:
    """Reject two spellings of what may be one class. `labels` has (location, label) pairs."""
    spellings: dict[str, str] = {}
    for location, label in labels:
        first_spelling = spellings.setdefault(_normalize_label(label), label)
        if label != first_spelling:
            raise InputError(
                f"{location}: the label {label!r} differs from {first_spelling!r} only in "
                "letter case, whitespace, a final period or Unicode form. If they are one class, "
                "use one spelling. If they are two, rename one."
            )


def _normalize_label(label: str) -> str:
    """Return `label` in NFKC form and case-folded, with single spaces and no final period.

    A single letter keeps its case, since "A" and "a" are two classes of handwriting.
    """
    normalized = " ".join(unicodedata.normalize("NFKC", label).split()).removesuffix(".")
    return normalized if len(normalized) == 1 else normalized.casefold()
