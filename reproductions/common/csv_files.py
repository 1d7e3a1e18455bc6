"""Read and write CSV, including the dialects and number formats of spreadsheets.

`CsvReader` finds a file's dialect, and `CsvBlock` parses its lines. Data sets are read block by
block. `CsvTable` reads a whole table of results, with a type for each column.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import BinaryIO, NamedTuple, TextIO, cast

import numpy as np
import pandas as pd

from reproductions.common.errors import InputError, MissingInputError
from reproductions.common.files import decode_text

ColumnType = str | tuple[str, ...]  # "str", "int64", "float64" or "bool"; or the allowed values

# Text that a spreadsheet would parse as a formula, a number, a date or a Boolean, or that a CSV
# reader would parse as a missing value.
_NEEDS_ESCAPE = re.compile(
    r"[\W\d]|(true|false|n/?a|nan|null|none|inf)\s*$"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W\d]+$",
    re.IGNORECASE,
)
_NUMBER = re.compile(
    r"(?P<sign>[-+−]?)(?=[.,]?\d)"
    r"(?P<integer>[1-9]\d{0,2}(?P<group>[.,'’\s])\d{3}((?P=group)\d{3})*(?![eE])|\d*)"
    r"((?!(?P=group))(?P<mark>[.,])(?P<fraction>\d*))?"
    r"([eE](?P<exponent>[-+]?\d+))?\s*(?P<percent>%?)"
)
# A number such as 1,200, whose separator may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}\s*%?")
_ENCODING_BLOCK_BYTES = 1 << 16
_DIALECT_SAMPLE_LINES = 50


def serialize_csv(table: pd.DataFrame, float_format: str | None = None) -> bytes:
    """Return `table` as UTF-8 CSV. Pass any column of user text through `escape_text` first."""
    text_columns = [table.iloc[:, i] for i, dtype in enumerate(table.dtypes) if dtype.kind == "O"]
    # Some spreadsheets also split cells at these characters, unless they are quoted.
    needs_quotes = any(
        re.search("[;\t\r]", str(cell)) for column in text_columns for cell in column.unique()
    )
    text = table.to_csv(
        index=False,
        lineterminator="\n",
        float_format=float_format,
        quoting=csv.QUOTE_NONNUMERIC if needs_quotes else csv.QUOTE_MINIMAL,
    )
    return text.encode(errors="backslashreplace")


def escape_text(column: pd.Series) -> pd.Series:
    """Add apostrophes to the cells that a spreadsheet or a CSV reader would change.

    A leading apostrophe keeps a cell from being parsed. A trailing one protects trailing spaces.
    """

    def escape_cell(text: str) -> str:
        prefix = "'" if not text or _NEEDS_ESCAPE.match(text) else ""
        suffix = "'" if re.search(r"[\s']\Z", text) else ""
        return prefix + text + suffix

    return column.map({text: escape_cell(text) for text in column.unique()})


def _unescape_text(cell: str) -> str:
    if not cell:
        raise ValueError(cell)
    return cell.removeprefix("'").removesuffix("'")


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, with underscores for spaces and hyphens."""
    return re.sub(r"[ -]", "_", name.strip().casefold())


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell))


def _normalize_number(cell: str, decimal_mark: str) -> str:
    """Return a number as a Python literal. Raise ValueError if it is invalid or ambiguous."""
    cell = cell.strip()
    parts = _NUMBER.fullmatch(cell)
    ambiguous = _AMBIGUOUS_NUMBER.fullmatch(cell)
    if not parts or (ambiguous and ambiguous[1] != decimal_mark):
        raise ValueError(cell)
    if ambiguous:
        integer, fraction = parts["integer"].split(decimal_mark)
    else:
        integer = re.sub(r"\D", "", parts["integer"])
        fraction = parts["fraction"] or ""
    sign = parts["sign"].replace("−", "-")
    exponent = int(parts["exponent"] or 0) - (2 if parts["percent"] else 0)
    return f"{sign}{integer}.{fraction}e{exponent}"


def parse_float_or_nan(cell: str, decimal_mark: str) -> float:
    """Return the number in `cell`, or NaN if it is invalid or ambiguous."""
    try:
        return float(_normalize_number(cell, decimal_mark))
    except ValueError:
        return math.nan


def parse_integer(cell: str, decimal_mark: str) -> int:
    """Return the exact integer in `cell`. Raise ValueError unless it is one that fits int64."""
    literal = _normalize_number(cell, decimal_mark)
    if abs(float(literal)) >= 2**64 or abs(value := Decimal(literal)) >= 2**63 or value % 1:
        raise ValueError(cell)
    return int(value)


def _infer_decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """Return the decimal mark of the first unambiguous number, or else the delimiter's default."""
    for cell in cells:
        parts = _NUMBER.fullmatch(cell.strip())
        if parts and parts["mark"] and not _AMBIGUOUS_NUMBER.fullmatch(parts[0]):
            return parts["mark"]
    return "," if delimiter == ";" else "."


class CsvRow(NamedTuple):
    """One line, split at its most frequent delimiter."""

    line_number: int
    delimiter: str
    cells: list[str]


@contextmanager
def open_csv(path: Path, file: io.BufferedIOBase | None = None) -> Iterator[CsvReader]:
    """Open `path`, or the binary `file` with its contents. Parse errors become InputError."""
    try:
        with file or path.open("rb") as binary:
            # All-ASCII blocks don't distinguish the encodings. Omitting them saves memory.
            blocks = iter(lambda: binary.read(_ENCODING_BLOCK_BYTES), b"")
            non_ascii = b"".join(block for block in blocks if not block.isascii())
            _, encoding = decode_text(non_ascii, path)
            binary.seek(0)
            with io.TextIOWrapper(cast(BinaryIO, binary), encoding, newline="") as text:
                yield CsvReader(path, text)
    except FileNotFoundError as error:
        raise MissingInputError(f"{path} does not exist.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is truncated, or is not {error.encoding} throughout: it has the bytes "
            f"{error.object[error.start : error.end]!r}. Save it as UTF-8."
        ) from error
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"{path} is truncated, or is not CSV: {cause}.") from error


@dataclass(frozen=True)
class CsvReader:
    """An open CSV file. Each method rewinds it, so use only one of its iterators at a time."""

    path: Path
    text: TextIO

    def iterate_lines(self, first_line: int = 1) -> Iterator[str]:
        """Yield the lines from number `first_line` on, without a BOM."""
        self.text.seek(0)
        lines = chain([self.text.readline().removeprefix("\ufeff")], self.text)
        return islice(lines, first_line - 1, None)

    def iterate_rows(self) -> Iterator[CsvRow]:
        """Yield the non-blank lines, as candidates for the header."""
        for line_number, line in enumerate(self.iterate_lines(), 1):
            delimiter = max("\t;,", key=re.sub(r'"[^"]*"', "", line).count)
            if any(cells := _split_line(line, delimiter)):
                yield CsvRow(line_number, delimiter, cells)

    def find_first_row(self) -> CsvRow:
        """Return the table's first row. Skip a title, which has fewer cells than most rows."""
        rows = list(islice(self.iterate_rows(), _DIALECT_SAMPLE_LINES))
        for row in rows:
            while not row.cells[-1]:
                row.cells.pop()
        rows = [row for row in rows if len(row.cells) > 1]
        column_count = mode(len(row.cells) for row in reversed(rows)) if rows else 0
        for row in rows:
            if len(row.cells) >= column_count:
                return row
            is_mostly_numeric = 2 * sum(map(is_number, row.cells)) > len(row.cells)
            lacks_one_name = column_count > 3 and len(row.cells) == column_count - 1
            if is_mostly_numeric or lacks_one_name:
                raise InputError(
                    f"{self.path}, line {row.line_number}, has fewer than {column_count} cells."
                )
        raise InputError(
            f"{self.path} has no rows of numbers separated by commas, semicolons or tabs."
        )

    def infer_decimal_mark(self, first_line: int, delimiter: str) -> str:
        """Return the decimal mark of the lines from number `first_line` on."""
        comma_marker = '"' if delimiter == "," else ","  # a comma between commas is quoted
        cells = (
            cell
            for line in self.iterate_lines(first_line)
            if "." in line or comma_marker in line
            for cell in _split_line(line, delimiter)
        )
        return _infer_decimal_mark(cells, delimiter)

    def iterate_blocks(
        self, first_row: CsvRow, first_line: int, line_count: int | None = None
    ) -> Iterator[CsvBlock]:
        """Yield blocks of `line_count` lines from `first_line` on, with `first_row`'s columns."""
        lines = self.iterate_lines(first_line)
        while block := list(islice(lines, line_count)):
            yield CsvBlock(self.path, block, first_line, first_row.delimiter, len(first_row.cells))
            first_line += len(block)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of one line, from which the dialect is inferred."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


@dataclass(frozen=True)
class CsvBlock:
    """Consecutive `lines` of a table, of which the first has the line number `first_line`."""

    path: Path
    lines: list[str]
    first_line: int
    delimiter: str
    column_count: int

    def read_text(self) -> pd.DataFrame:
        """Return the cells of the non-blank rows as text, indexed by line number."""
        max_count = max(self.column_count, *(line.count(self.delimiter) + 1 for line in self.lines))
        cells = pd.read_csv(
            io.StringIO("".join(self.lines), newline=""),
            sep=self.delimiter,
            names=range(max_count + 1),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
        cells.index += self.first_line
        is_filled = cells.to_numpy() != ""
        is_too_long = is_filled[:, self.column_count :].any(axis=1)
        if is_too_long.any():
            raise InputError(
                f"{self.path}, line {cells.index[is_too_long.argmax()]}, "
                f"has more than {self.column_count} cells."
            )
        return cells.iloc[is_filled.any(axis=1), : self.column_count]

    def read_numbers(
        self, number_columns: list[int], text_column: int | None, decimal_mark: str
    ) -> tuple[np.ndarray, pd.Series]:
        """Return `number_columns` in float64, and any `text_column` indexed by line number.

        Raise InputError for the first cell that is empty, or is not a number in float32's range.
        """
        with suppress(ValueError):
            return self._read_plain_numbers(number_columns, text_column, decimal_mark)
        cells = self.read_text()
        codes, unique_cells = pd.factorize(cells.to_numpy().ravel())
        values = np.array([parse_float_or_nan(cell, decimal_mark) for cell in unique_cells])
        numbers = values[codes].reshape(cells.shape)
        texts = pd.Series("", cells.index, object)
        is_invalid = np.zeros(cells.shape, bool)
        if text_column is not None:
            texts = cells[text_column].map(str.strip)
            is_invalid[:, text_column] = texts == ""
        is_invalid[:, number_columns] = _is_outside_float32(numbers[:, number_columns])
        if not is_invalid.any():
            return numbers[:, number_columns], texts

        row, column = np.argwhere(is_invalid)[0]
        if not (cell := cells.iloc[row, column].strip()):
            cause = "the cell is empty, or the line is truncated"
        elif not is_number(cell):
            cause = f"{cell!r} is not a number, and only the labels may be text"
        elif np.isnan(numbers[row, column]):
            cause = f"{cell!r} is ambiguous. Write numbers like 1234{decimal_mark}5"
        else:
            cause = f"{cell} is outside the range of float32"
        raise InputError(f"{self.path}, line {cells.index[row]}, column {column + 1}: {cause}.")

    def _read_plain_numbers(
        self, number_columns: list[int], text_column: int | None, decimal_mark: str
    ) -> tuple[np.ndarray, pd.Series]:
        """Convert full rows of plain numbers with NumPy. Raise ValueError for anything else.

        This is only a fast path. On MNIST's 785 columns, `pd.read_csv` takes twice as long.
        """
        # NumPy has no option for decimal commas, so swap commas and points.
        swap_marks = str.maketrans(",.", ".,") if decimal_mark == "," else {}
        lines = {
            line_number: trimmed.translate(swap_marks) if swap_marks else trimmed
            for line_number, line in enumerate(self.lines, self.first_line)
            if (trimmed := line.rstrip(f"{self.delimiter}\r\n"))
        }
        if not lines:
            raise ValueError("The lines are blank.")
        texts = []

        def collect_text(cell: str) -> int:
            if '"' in cell:  # NumPy keeps the quotes of a cell that starts with a space
                raise ValueError(cell)
            texts.append(cell.translate(swap_marks).strip())
            return 0

        converters: dict[int | str, Callable[[str], int]] = {
            column: collect_text if column == text_column else lambda cell: 0
            for column in set(range(self.column_count)).difference(number_columns)
        }
        numbers = np.loadtxt(
            lines.values(),
            delimiter=self.delimiter.translate(swap_marks),
            quotechar='"',
            comments=None,
            converters=converters,
            ndmin=2,
        )
        is_complete = numbers.shape == (len(lines), self.column_count) and all(texts)
        if not is_complete or _is_outside_float32(numbers).any():
            raise ValueError("A cell is missing or out of range.")
        return numbers.take(number_columns, axis=1), pd.Series(texts or "", list(lines), object)


def _is_outside_float32(numbers: np.ndarray) -> np.ndarray:
    """Return a mask of the `numbers` that are NaN, or overflow or underflow in float32."""
    with np.errstate(all="ignore"):
        rounded = numbers.astype("float32")
    return ~np.isfinite(rounded) | ((rounded == 0) & (numbers != 0))


class CsvTable:
    """A table whose header has all of `required_columns`, in any order and letter case."""

    def __init__(
        self, path: Path, required_columns: Sequence[str], contents: bytes | None = None
    ) -> None:
        """Read the file at `path`. If `contents` is given, `path` is used only in messages."""
        self.path = path
        with open_csv(path, None if contents is None else io.BytesIO(contents)) as reader:
            header = _find_header(reader, required_columns)
            (block,) = reader.iterate_blocks(header, header.line_number)
            self._cells = block.read_text().iloc[1:]
        self.column_names = list(map(normalize_column_name, header.cells))
        # One decimal mark applies to the whole file, so no thousands separator is taken for one.
        required_cells = self._cells[[self.column_names.index(name) for name in required_columns]]
        self._decimal_mark = _infer_decimal_mark(required_cells.to_numpy().flat, header.delimiter)

    def parse_columns(self, column_types: Mapping[str, ColumnType]) -> pd.DataFrame:
        """Return the columns of `column_types`, converted to them and indexed by line number."""
        return pd.DataFrame(
            {name: self.parse_column(name, dtype) for name, dtype in column_types.items()}
        )

    def parse_column(self, name: str, column_type: ColumnType) -> pd.Series:
        """Return the column `name`, converted to `column_type` and indexed by line number."""
        if self.column_names.count(name) > 1:
            raise InputError(f"{self.path} has more than one column called {name}.")
        cells = self._cells[self.column_names.index(name)]
        parse_cell, expected = self._get_parser(column_type)
        values = {}
        for cell in cells.unique():
            try:
                values[cell] = parse_cell(cell.strip())
            except ValueError:
                self.reject_rows(cells == cell, f"{name} is {cell!r}; expected {expected}")
        dtype = column_type if isinstance(column_type, str) else "str"
        return pd.Series([values[cell] for cell in cells], cells.index, dtype)

    def get_text_column(self, name: str) -> pd.Series:
        """Return an optional column of text. Its cells are empty if the table doesn't have it."""
        cells = self._cells[self.column_names.index(name)] if name in self.column_names else ""
        return pd.Series(cells, self._cells.index, "str").str.strip()

    def reject_rows(self, is_invalid: pd.Series, cause: str) -> None:
        """Raise InputError with `cause` and the first line at which `is_invalid` is true."""
        if is_invalid.any():
            raise InputError(f"{self.path}, line {is_invalid.idxmax()}: {cause}.")

    def _get_parser(self, column_type: ColumnType) -> tuple[Callable[[str], object], str]:
        """Return the function that parses a cell, and a description of the valid cells."""
        if isinstance(column_type, tuple):
            choices = column_type
            return lambda cell: choices[choices.index(cell.lower())], f"one of {', '.join(choices)}"
        parsers: dict[str, tuple[Callable[[str], object], str]] = {
            "str": (_unescape_text, "text"),
            "int64": (self._parse_integer, "an integer"),
            "float64": (self._parse_float, f"a number like 1234{self._decimal_mark}5"),
            "bool": (lambda cell: bool(("false", "true").index(cell.lower())), "True or False"),
        }
        return parsers[column_type]

    def _parse_float(self, cell: str) -> float:
        if cell == "#NAME?":  # a spreadsheet parsed -inf as a formula
            return -math.inf
        if self._decimal_mark == "." or not is_number(cell):
            with suppress(ValueError):
                return float(cell or "nan")
        return float(_normalize_number(cell, self._decimal_mark))

    def _parse_integer(self, cell: str) -> int:
        if _AMBIGUOUS_NUMBER.fullmatch(cell):  # 1.000 may be one or a thousand
            raise ValueError(cell)
        return parse_integer(cell, self._decimal_mark)


def _find_header(reader: CsvReader, required_columns: Sequence[str]) -> CsvRow:
    """Return the first row with all `required_columns`, or report what the closest row lacks."""
    fewest_missing = list(required_columns)
    for row in reader.iterate_rows():
        names = set(map(normalize_column_name, row.cells))
        missing = [name for name in required_columns if name not in names]
        if not missing:
            return row
        fewest_missing = min(fewest_missing, missing, key=len)
    raise InputError(f"{reader.path} has no column {', '.join(fewest_missing)}.")
