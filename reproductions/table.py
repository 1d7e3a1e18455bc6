"""Read and write results.csv, which has one row for each run and epoch.

The file survives being opened and saved in a spreadsheet.
"""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd

from reproductions.common.csv_files import CsvTable, escape_text, serialize_csv
from reproductions.common.errors import InputError
from reproductions.common.files import write_atomically

RESULTS_FILENAME = "results.csv"
COLUMNS = {
    "method": "str",
    "dropout": "str",
    "seed": "int64",
    "epoch": "int64",
    "cost": "float64",
    "test_accuracy": "float64",
    "seconds": "float64",
    "status": "str",
    "data": "str",
}
KEY_COLUMN = "run_key"  # the name of the row's cache key, in every exported table
RUN_COLUMNS = ["method", "dropout", "seed"]  # these identify a run
WRONG_OUTPUTS_COLUMN = "wrong_outputs"  # only the runs of a Boolean program have this metric
_ALLOWED_VALUES = {
    "dropout": ("off", "on"),
    "status": ("ok", "solved", "diverged", "stopped", "failed"),
}
_METRIC_COLUMN = re.compile(rf"(validation|test|answer)_\w+|{WRONG_OUTPUTS_COLUMN}")


def select_metric_columns(names: Iterable[str]) -> list[str]:
    """Return the `names` of optional metric columns, such as `validation_cost`."""
    return [name for name in names if _METRIC_COLUMN.fullmatch(name) and name not in COLUMNS]


def get_column_types(names: Collection[str]) -> dict[str, str]:
    """Return the dtype of each column to write, for a table with the columns `names`."""
    key_column = {KEY_COLUMN: "str"} if KEY_COLUMN in names else {}
    return COLUMNS | dict.fromkeys(select_metric_columns(names), "float64") | key_column


def serialize_table(table: pd.DataFrame) -> bytes:
    """Return the contents of a results.csv. Every float and label reads back exactly."""
    dtypes = get_column_types(table)
    table = table[list(dtypes)] if len(table) else pd.DataFrame(columns=dtypes)
    table = table.astype(dtypes)
    return serialize_csv(
        table.assign(method=escape_text(table["method"]), data=escape_text(table["data"]))
    )


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to `path` atomically, in the format of results.csv."""
    with write_atomically(path) as file:
        file.write(serialize_table(table))


def read_table(path: Path) -> pd.DataFrame:
    """Return the known columns of a results.csv. Raise InputError, naming the line, if invalid."""
    csv_table = CsvTable(Path(path), list(COLUMNS))
    table = csv_table.parse_columns(COLUMNS | _ALLOWED_VALUES)
    for name in select_metric_columns(csv_table.column_names):
        with suppress(InputError):  # a non-numeric column may be the user's notes
            table[name] = csv_table.parse_column(name, "float64")
    run_columns = list(RUN_COLUMNS)
    if KEY_COLUMN in csv_table.column_names:
        table[KEY_COLUMN] = csv_table.get_text_column(KEY_COLUMN)
        run_columns.append(KEY_COLUMN)  # earlier/results.csv may have several versions of a run

    is_duplicate = table.duplicated([*run_columns, "epoch"])
    csv_table.reject_rows(is_duplicate, "an earlier line has the same run and epoch")
    is_invalid_duration = (table["seconds"] < 0) | (table["seconds"] == math.inf)
    csv_table.reject_rows(is_invalid_duration, "seconds must be finite and non-negative")
    first_epoch = 0 if WRONG_OUTPUTS_COLUMN in table else 1  # a program may start at a solution
    csv_table.reject_rows(table["epoch"] < first_epoch, f"epoch must be at least {first_epoch}")
    last_epoch = table.groupby(run_columns)["epoch"].transform("max")
    has_ended_early = (table["status"] != "ok") & (table["epoch"] < last_epoch)
    csv_table.reject_rows(has_ended_early, "status is not ok, but the run has later rows")
    return table.reset_index(drop=True)


def check_column_has_values(table: pd.DataFrame, column: str) -> None:
    """Raise InputError unless `column` is a numeric column that was recorded in `table`."""
    metrics = ["cost", "test_accuracy", *select_metric_columns(table)]
    is_known = column in ("epoch", "seconds", *metrics)
    if not is_known or (column != "cost" and table[column].isna().all()):
        recorded = ", ".join(name for name in metrics if table[name].notna().any())
        detail = f"They have: {recorded}." if recorded else "No run has finished an epoch."
        raise InputError(f"These results have no {column}. {detail}")
