"""Detect the header of a CSV data set, and select its label and feature columns."""

import re
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reproductions.common.csv_files import is_number, normalize_column_name
from reproductions.common.errors import InputError
from reproductions.data.dataset import MissingLabelsError

_LABEL_NAMES = "label", "labels", "class", "target", "digit"
_ID_NAME = re.compile(r"(image|row)?_?id")
_INDEX_NAMES = "", "unnamed:_0", "index"  # pandas' names for its index, in the first column
_RENAMING_CAUSE = "it renames repeated values, as in {}, when it reads a row as a header"
_MIN_SEQUENCE_LENGTH = 10  # this many consecutive numbers are no coincidence


class Columns(NamedTuple):
    """0-based column indices. More than one label column means one-hot labels."""

    labels: list[int]
    features: list[int]


@dataclass(frozen=True)
class Header:
    """The column names of a table. If the file has no header, they are "1", "2" and so on."""

    path: Path
    raw_names: list[str]
    is_in_file: bool

    @classmethod
    def from_first_row(cls, path: Path, cells: list[str], label: str | None) -> Header:
        """Use `cells` as the header, unless they are numbers and at most one text label."""
        texts = [normalize_column_name(cell) for cell in cells if cell and not is_number(cell)]
        renamed = [cells[index] for index in _find_renamed_duplicates(cells)]
        if texts and set(texts) <= set(renamed):  # such as 0.5.1, from a second 0.5
            raise _make_header_error(path, _RENAMING_CAUSE.format(texts[0]))
        known_names = {*_LABEL_NAMES, "y", "id", normalize_column_name(label or "")}
        if len(texts) > 1 or known_names.intersection(texts) or _is_range_header(cells):
            return cls(path, cells, is_in_file=True)
        return cls(path, [str(index + 1) for index in range(len(cells))], is_in_file=False)

    @cached_property
    def names(self) -> list[str]:
        """The normalised names, by which columns are matched."""
        return [normalize_column_name(name) for name in self.raw_names]

    @property
    def has_names(self) -> bool:
        """Whether the file names its columns, other than by 0, 1, 2 and so on."""
        return self.is_in_file and not _is_range_header(self.raw_names)

    @property
    def data_indices(self) -> list[int]:
        """The indices of all columns except row IDs and pandas' index."""
        start = 1 if self.names[0] in _INDEX_NAMES else 0
        return [i for i in range(start, len(self.names)) if not _ID_NAME.fullmatch(self.names[i])]

    def split_columns(self, label_indices: list[int]) -> Columns:
        """Return `label_indices` as the labels, and the other data columns as the features."""
        return Columns(label_indices, [i for i in self.data_indices if i not in label_indices])

    def describe_labels(self, columns: Columns) -> str:
        """Return a description of the label columns, such as "column digit"."""
        first = self.raw_names[columns.labels[0]]
        last = self.raw_names[columns.labels[-1]]
        return f"column {first}" if len(columns.labels) == 1 else f"columns {first} to {last}"

    def check_first_row(self, cells: list[str], columns: Columns, labels: list[str]) -> None:
        """Reject a first row of one word and numbers, if `labels` suggest it was misclassified.

        A word that recurs among the labels is probably a class, and otherwise a column name.
        """
        word = cells[columns.labels[0]]
        if is_number(word) or not all(is_number(cells[i]) for i in columns.features):
            return
        is_class = labels.count(word) > (0 if self.is_in_file else 1)
        if is_class == self.is_in_file:
            raise InputError(
                f"{self.path} starts with {word!r} and numbers, which may be a header or an "
                "example. If it is a header, give the word to --label. If not, add a header."
            )

    def check_numeric_header(
        self, cells: list[str], columns: Columns, features: np.ndarray
    ) -> None:
        """Reject a first row of `cells` that was read as an example, but may be pandas' header."""
        if self.is_in_file:
            return
        renamed = _find_renamed_duplicates(cells)
        is_renamed = [index in renamed for index in columns.features]
        is_integer_below = (features[1:, is_renamed] % 1 == 0).all(axis=0)
        if len(renamed) >= _MIN_SEQUENCE_LENGTH or is_integer_below.any():
            raise _make_header_error(self.path, _RENAMING_CAUSE.format(cells[min(renamed)]))
        if _has_column_numbers(cells):
            raise _make_header_error(self.path, "it numbers the columns that have no names")

    def select_columns(self, label: str | None) -> Columns:
        """Select as labels the columns that `label` matches, or else the only likely column."""
        if label is None:
            matches = [i for i, name in enumerate(self.names) if name in _LABEL_NAMES]
            is_y_a_coordinate = "x" in self.names and len(self.data_indices) > 2
            if not matches and not is_y_a_coordinate:
                matches = [i for i, name in enumerate(self.names) if name == "y"]
            expected = "recognised label column"
        else:
            pattern = normalize_column_name(label)
            matches = [i for i, name in enumerate(self.raw_names) if name == label]
            matches = matches or [i for i, name in enumerate(self.names) if name == pattern]
            one_hot = [i for i, name in enumerate(self.names) if fnmatchcase(name, pattern)]
            if len(one_hot) > 1 and not matches:
                return self.split_columns(one_hot)
            expected = f"column {label!r}"
        if len(matches) != 1:
            raise InputError(
                f"{self.path} has {'more than one' if matches else 'no'} {expected}. "
                f"Name one with --label. Its columns are {_format_names(self.raw_names)}."
            )
        return self.split_columns(matches)

    def match_columns(self, train: Header, columns: Columns) -> Columns:
        """Find the training file's `columns` in this test file: by name, or else by position."""
        has_same_width = len(self.names) == len(train.names)
        if self.names == train.names or (has_same_width and not self.is_in_file):
            return columns
        if self.has_names and train.has_names:
            return self._match_by_name(train, columns)
        if len(self.data_indices) == len(columns.features):
            raise MissingLabelsError(f"{self.path} has no labels.")
        label_indices = [i for i in self.data_indices if self.names[i] in _LABEL_NAMES]
        if len(label_indices) == 1 and len(self.data_indices) == len(columns.features) + 1:
            return self.split_columns(label_indices)
        if has_same_width and self.data_indices == train.data_indices:
            return columns
        raise InputError(f"{self.path} must have the same columns as {train.path}.")

    def _match_by_name(self, train: Header, columns: Columns) -> Columns:
        label_names = [train.names[i] for i in columns.labels]
        feature_names = [train.names[i] for i in columns.features]
        train_names = label_names + feature_names
        test_names = [self.names[i] for i in self.data_indices]
        if sorted(test_names) == sorted(feature_names):
            raise MissingLabelsError(f"{self.path} has no labels.")
        if unmatched := ({*test_names} - {*train_names}) | ({*train_names} - {*self.names}):
            raise InputError(
                f"{train.path} and {self.path} must have the same column names, "
                f"but only one has {_format_names(sorted(unmatched))}."
            )
        if any(len(set(names)) < len(names) for names in (test_names, train_names)):
            raise InputError(f"{self.path} can't be matched by column name, since one is repeated.")
        indices = {name: i for i, name in enumerate(self.names)}
        return Columns(
            [indices[name] for name in label_names], [indices[name] for name in feature_names]
        )


def _is_range_header(cells: list[str]) -> bool:
    """Return whether `cells` are 0, 1, 2, 3 and so on, as pandas names unnamed columns."""
    cells = cells if cells[0] else cells[1:]
    return len(cells) > 3 and cells == [str(number) for number in range(len(cells))]


def _make_header_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"The first row of {path} may be an example or a header from pandas: {cause}. "
        "If it is a header, delete it. If it is an example, add a header above it."
    )


def _find_renamed_duplicates(cells: list[str]) -> set[int]:
    """Return the indices of the suffixed cells, if pandas may have made 0,0,0 into 0,0.1,0.2."""
    if len(set(cells)) < len(cells):
        return set()
    counts: Counter[str] = Counter()
    indices = set()
    for index, cell in enumerate(cells):
        original, _, suffix = cell.rpartition(".")
        if counts[original] and suffix == str(counts[original]):
            indices.add(index)
            counts[original] += 1
        else:
            counts[cell] += 1
    return indices


def _has_column_numbers(cells: list[str]) -> bool:
    """Return whether `cells` count from 0, or a long row counts from 0 or 1 beside one label."""
    numbers = [str(number) for number in range(len(cells))]
    if cells == numbers:
        return True
    if len(cells) <= _MIN_SEQUENCE_LENGTH:
        return False
    return any(features in (numbers[:-1], numbers[1:]) for features in (cells[:-1], cells[1:]))


def _format_names(names: list[str]) -> str:
    """Join `names` with commas, and elide the middle of a long list."""
    return ", ".join(names if len(names) <= 40 else [*names[:10], "...", *names[-10:]])
