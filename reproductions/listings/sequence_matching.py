"""Order-preserving matching of two sequences by similarity (Needleman-Wunsch)."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

lazy import numpy as np

_MIN_SIMILARITY = 0.3
_SKIP_LEFT, _MATCH, _SKIP_RIGHT = range(3)


class Item(NamedTuple):
    key: str  # items are equal if they have the same key, unless it is empty
    features: list[str]  # items are similar if they share features


def match_sequences(
    left: Sequence[Item], right: Sequence[Item]
) -> list[tuple[int | None, int | None]]:
    """Return the index pairs of the matching with the highest score. None is no counterpart."""
    moves = np.full((len(left) + 1, len(right) + 1), _SKIP_LEFT, "int8")
    moves[0] = _SKIP_RIGHT
    totals = np.zeros(len(right) + 1, "int64")  # the best score for each prefix of `right`
    for row, scores in zip(moves[1:], _compute_scores(left, right), strict=True):
        matched = totals[:-1] + scores
        row[1:][(scores > 0) & (matched > totals[1:])] = _MATCH
        totals[1:] = np.maximum(totals[1:], matched)
        best_totals = np.maximum.accumulate(totals)
        row[1:][(best_totals[:-1] >= totals[1:])] = _SKIP_RIGHT
        totals = best_totals
    pairs: list[tuple[int | None, int | None]] = []
    i, j = len(left), len(right)
    while i or j:
        uses_left, uses_right = moves[i, j] != _SKIP_RIGHT, moves[i, j] != _SKIP_LEFT
        i, j = i - int(uses_left), j - int(uses_right)
        pairs.append((i if uses_left else None, j if uses_right else None))
    return pairs[::-1]


def _compute_scores(left: Sequence[Item], right: Sequence[Item]) -> Iterator[np.ndarray]:
    """Yield the integer scores of each item of `left` against all of `right`.

    A score is the fourth power of the features' Dice coefficient, so that one close match outweighs
    many distant ones, plus a bonus for equality.
    """
    indices_by_feature = defaultdict(list)
    indices_by_key = defaultdict(list)
    for index, item in enumerate(right):
        indices_by_key[item.key].append(index)
        for feature in _number_repeats(item.features):
            indices_by_feature[feature].append(index)
    postings = {feature: np.array(indices) for feature, indices in indices_by_feature.items()}
    feature_counts = np.array([len(item.features) for item in right])
    for item in left:
        shared_counts = np.zeros(len(right))
        for feature in postings.keys() & _number_repeats(item.features):
            shared_counts[postings[feature]] += 1
        similarities = 2 * shared_counts / (feature_counts + len(item.features))
        scores = np.square(np.square(similarities)) * (similarities >= _MIN_SIMILARITY)
        if item.key:
            scores[indices_by_key[item.key]] += 1
        yield np.ceil(scores * 2**20).astype("int64")


def _number_repeats(features: list[str]) -> set[tuple[str, int]]:
    """Convert a multiset to a set."""
    return {(feature, i) for feature, count in Counter(features).items() for i in range(count)}
