"""Read a data set from CSV files that have one labelled example in each row."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd

from reproductions.common.csv_files import (
    CsvBlock,
    CsvReader,
    is_number,
    open_csv,
    parse_float_or_nan,
    parse_integer,
)
from reproductions.common.errors import InputError
from reproductions.data.columns import Columns, Header
from reproductions.data.dataset import (
    Dataset,
    MissingLabelsError,
    Split,
    check_class_count,
    create_dataset,
    create_split,
)
from reproductions.data.formats import open_decompressed
from reproductions.data.labels import check_spellings, split_held_out

_CELLS_PER_BLOCK = 250_000
_TOTALS_ROW = re.compile(r"\W*(grand total|totals?|sum|mean|average)\b", re.IGNORECASE)
_MISSING_VALUE = re.compile(r"[-?.]|#?n/?a|nan|null|none", re.IGNORECASE)


class _Examples(NamedTuple):
    """The features of a file, and its labels as text indexed by line number."""

    path: Path
    features: np.ndarray
    labels: pd.Series
    decimal_mark: str


def read_csv(paths: list[Path], label: str | None = None) -> Dataset:
    """Read a training file and an optional test file. `label` names the label column."""
    with _open_examples(paths[0], label) as train_file:
        if label is None and not train_file.header.has_names:
            columns, train_examples = train_file.read_with_inferred_columns()
        else:
            columns = train_file.header.select_columns(label)
            train_examples = train_file.read_examples(columns)
    label_source = train_file.header.describe_labels(columns)
    if len(paths) == 2:
        with suppress(MissingLabelsError):  # such as the test.csv of a Kaggle competition
            with _open_examples(paths[1], label) as test_file:
                test_columns = test_file.header.match_columns(train_file.header, columns)
                test_examples = test_file.read_examples(test_columns)
            train, test = _create_splits([train_examples, test_examples])
            if not test_file.header.has_names:  # its first column may be row numbers
                check_class_count(test)
            return create_dataset(train, test, label_source)
    return _hold_out_test_set(train_examples, label_source)


def _hold_out_test_set(examples: _Examples, label_source: str) -> Dataset:
    """Return a data set that tests on a seventh of `examples`, which is MNIST's fraction."""
    (split,) = _create_splits([examples])
    if len(split.labels) < 2:
        raise InputError(f"{examples.path} has only one row, which leaves nothing to test on.")
    test_count = max(1, len(split.labels) // 7)
    train_rows, test_rows = split_held_out(split.labels, test_count)
    dataset = create_dataset(split.select(train_rows), split.select(test_rows), label_source)
    selection = "its first" if isinstance(train_rows, slice) else "a seeded sample of"
    click.echo(
        f"{examples.path} has no labelled test file beside it: training on {selection} "
        f"{len(split.labels) - test_count:,} images and testing on the other {test_count:,}.",
        err=True,
    )
    return dataset


@contextmanager
def _open_examples(path: Path, label: str | None) -> Iterator[_ExampleFile]:
    with open_decompressed(path) as file, open_csv(path, file) as reader:
        yield _ExampleFile(reader, label)


class _ExampleFile:
    """An open CSV file of examples, with its detected header and decimal mark."""

    def __init__(self, reader: CsvReader, label: str | None) -> None:
        self._reader = reader
        self._path = reader.path
        self._first_row = reader.find_first_row()
        self.header = Header.from_first_row(self._path, self._first_row.cells, label)
        self._first_line = self._first_row.line_number + (1 if self.header.is_in_file else 0)
        self._decimal_mark = reader.infer_decimal_mark(self._first_line, self._first_row.delimiter)

    def read_examples(self, columns: Columns) -> _Examples:
        """Read the features and labels in `columns`, block by block."""
        line_count = 1 + _CELLS_PER_BLOCK // len(self.header.names)
        feature_buffer = _FeatureBuffer()
        label_blocks = []
        last_line = ""
        for block in self._reader.iterate_blocks(self._first_row, self._first_line, line_count):
            features, labels = self._read_block(block, columns)
            feature_buffer.append(features)
            label_blocks.append(labels)
            if len(labels):
                last_line = block.lines[labels.index[-1] - block.first_line]
        if not last_line:
            raise InputError(f"{self._path} has no rows of numbers below its header.")
        labels = pd.concat(label_blocks)
        features = feature_buffer.get_values().reshape(len(labels), len(columns.features))
        # A first cell such as "mean" may also be a class, but then other rows have it too.
        is_class = columns.labels == [0] and labels.duplicated().iloc[-1]
        if _TOTALS_ROW.match(last_line) and not is_class:
            raise InputError(
                f"{self._path}, line {labels.index[-1]}, has totals, not an example. Delete it."
            )
        self.header.check_first_row(self._first_row.cells, columns, labels.tolist())
        self.header.check_numeric_header(self._first_row.cells, columns, features)
        return _Examples(self._path, features, labels, self._decimal_mark)

    def read_with_inferred_columns(self) -> tuple[Columns, _Examples]:
        """Read a file whose labels are its first column, or one-hot columns at either end."""
        indices = self.header.data_indices
        columns = self.header.split_columns(indices[:1])
        examples = self.read_examples(columns)
        unique_labels = examples.labels.unique()
        if all(map(is_number, unique_labels)):
            numbers = {cell: parse_float_or_nan(cell, self._decimal_mark) for cell in unique_labels}
            first_column = examples.labels.map(numbers)
            all_columns = [first_column.to_numpy("float32"), *examples.features.T]
            has_classes = len(unique_labels) > 1 and not (first_column % 1).any()
            if count := _count_one_hot_columns(all_columns):
                columns = self.header.split_columns(indices[:count])
                one_hot = np.column_stack(all_columns[:count])
                examples = examples._replace(
                    features=examples.features[:, count - 1 :],
                    labels=self._decode_one_hot(one_hot, first_column.index),
                )
            elif not has_classes and (count := _count_one_hot_columns(all_columns[::-1])):
                columns = self.header.split_columns(indices[-count:])
                examples = self.read_examples(columns)
            elif not has_classes:
                raise InputError(
                    f"{self._path} has no header, and its first column doesn't hold classes. "
                    "Give the number of the label column with --label."
                )
        label_source = self.header.describe_labels(columns)
        click.echo(
            f"{self._path} has no header, so its labels are taken from {label_source}.", err=True
        )
        return columns, examples

    def _read_block(self, block: CsvBlock, columns: Columns) -> tuple[np.ndarray, pd.Series]:
        """Return the features and the labels of `block`."""
        if (count := len(columns.labels)) == 1:
            return block.read_numbers(columns.features, columns.labels[0], self._decimal_mark)
        number_columns = columns.labels + columns.features
        numbers, texts = block.read_numbers(number_columns, None, self._decimal_mark)
        return numbers[:, count:], self._decode_one_hot(numbers[:, :count], texts.index)

    def _decode_one_hot(self, one_hot: np.ndarray, line_numbers: pd.Index) -> pd.Series:
        """Return the index of the 1 in each row of `one_hot`, as text."""
        is_valid = np.isin(one_hot, (0, 1)).all(axis=1) & (one_hot.sum(axis=1) == 1)
        if not is_valid.all():
            raise InputError(
                f"{self._path}, line {line_numbers[is_valid.argmin()]}: "
                "one-hot labels must have a single 1, and 0 elsewhere."
            )
        return pd.Series(one_hot.argmax(axis=1), line_numbers).astype(str)


class _FeatureBuffer:
    """A growing array, in uint8 until a value needs float32.

    A bytearray grows in place, whereas concatenating the blocks would double the peak memory.
    """

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._dtype = "uint8"

    def append(self, rows: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            converted = rows.astype(self._dtype)
        if self._dtype == "uint8" and not np.array_equal(converted, rows):
            self._bytes = bytearray(self.get_values().astype("float32").data)
            self._dtype = "float32"
            converted = rows.astype("float32")
        self._bytes += converted.tobytes()

    def get_values(self) -> np.ndarray:
        """Return a flat view of all the appended values."""
        return np.frombuffer(self._bytes, self._dtype)


def _count_one_hot_columns(columns: list[np.ndarray]) -> int:
    """Return how many leading `columns` form a one-hot encoding, or 0 if none do."""
    row_sums = np.zeros(len(columns[0]))
    for count, column in enumerate(columns[:-1], 1):
        row_sums += column
        if not np.isin(column, (0, 1)).all() or row_sums.max() > 1:
            break
        if row_sums.all():
            return count if count > 1 else 0
    return 0


def _create_splits(files: list[_Examples]) -> list[Split]:
    """Return a split for each file. The labels are integers in all files, or text in all."""
    counts = pd.concat([examples.labels for examples in files]).value_counts()
    texts = [label for label in counts.index if not is_number(label)]
    # Among numbers, a word that occurs once or denotes a missing value is an error, not a class.
    has_text_class = any(counts[text] > 1 and not _MISSING_VALUE.fullmatch(text) for text in texts)
    if has_text_class or len(texts) == len(counts):
        check_spellings(
            (f"{examples.path}, line {line_number}", label)
            for examples in files
            for line_number, label in examples.labels.drop_duplicates().items()
        )
        labels = [np.array(examples.labels.tolist()) for examples in files]
    else:
        labels = [_parse_integer_labels(examples) for examples in files]
    return [
        create_split(examples.features, file_labels, examples.path)
        for examples, file_labels in zip(files, labels, strict=True)
    ]


def _parse_integer_labels(examples: _Examples) -> np.ndarray:
    integers = {}
    for line_number, label in examples.labels.drop_duplicates().items():
        try:
            integers[label] = parse_integer(label, examples.decimal_mark)
        except ValueError as error:
            raise InputError(
                f"{examples.path}, line {line_number}: the label is {label!r}. "
                "Labels are classes: either integers of up to 18 digits, or text."
            ) from error
    return examples.labels.map(integers).to_numpy("int64")
