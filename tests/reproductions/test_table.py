import csv
import errno
import os

import numpy as np
import pandas as pd
import pytest

from reproductions.common.errors import InputError
from reproductions.table import COLUMNS, read_table, write_table

TEXT = """\
method,dropout,seed,epoch,cost,test_accuracy,seconds,status,data
rmsprop,off,0,1,0.43,0.957,1.5,ok,MNIST
rmsprop,off,0,2,1e-09,0.984,3.25,ok,MNIST
"adam[lr=0.001,epsilon=0.001]",on,7,1,,,0.5,diverged,MNIST
"""
TABLE = pd.DataFrame(
    [
        ["rmsprop", "off", 0, 1, 0.43, 0.957, 1.5, "ok", "MNIST"],
        ["rmsprop", "off", 0, 2, 1e-9, 0.984, 3.25, "ok", "MNIST"],
        ["adam[lr=0.001,epsilon=0.001]", "on", 7, 1, np.nan, np.nan, 0.5, "diverged", "MNIST"],
    ],
    columns=list(COLUMNS),
)
AMBIGUOUS_TEXTS = [
    "=1+1",
    "+x",
    "-x",
    "@x",
    "\t=x",
    " =x",
    "'x",
    "007",
    "1e-3",
    "TRUE",
    "NA",
    "Mar 1",
    "",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.csv"


def make_rows(count, **columns):
    return TABLE.iloc[[0] * count].reset_index(drop=True).assign(seed=range(count), **columns)


def assert_round_trip(path, table):
    write_table(path, table)
    pd.testing.assert_frame_equal(read_table(path), table, check_exact=True)


def test_format(path):
    assert_round_trip(path, TABLE)
    assert path.read_text() == TEXT


def test_empty_table(path):
    write_table(path, pd.DataFrame())
    assert read_table(path).empty and list(read_table(path)) == list(TABLE)


def test_floats_round_trip(path):
    costs = np.frombuffer(np.random.default_rng(0).bytes(8000), np.float64)
    costs = [*costs[~np.isnan(costs)], 0.0, 5e-324, np.inf, -np.inf, np.nan]
    assert_round_trip(path, make_rows(len(costs), cost=costs, test_accuracy=np.nan))


def test_text_round_trips(path):
    rng = np.random.default_rng(0)
    characters = list("a1=+-@'\" ,;\t\n\r$#é学\\")
    labels = AMBIGUOUS_TEXTS + [
        "".join(rng.choice(characters, rng.integers(1, 5))) for _ in range(1000)
    ]
    assert_round_trip(path, make_rows(len(labels), method=labels, data=labels[::-1]))


def test_text_is_escaped(path):
    write_table(path, make_rows(len(AMBIGUOUS_TEXTS), method=AMBIGUOUS_TEXTS, data=AMBIGUOUS_TEXTS))
    with path.open(newline="") as file:
        cells = [(row["method"], row["data"]) for row in csv.DictReader(file)]
    assert cells == [(f"'{text}", f"'{text}") for text in AMBIGUOUS_TEXTS]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "My runs,,\n\n" + TEXT.replace("\n", ",,\n,,,\n"),
        TEXT.replace("1e-09", "1.00E-09").replace("0.957", "95.70%").replace(",7,", ",7.00,"),
        TEXT.replace("test_accuracy", " Test Accuracy").replace(",off,", ", Off ,"),
        TABLE.to_csv(sep=";", decimal=",", index=False),
        TABLE.to_csv(decimal=",", index=False),
        TABLE.to_csv(sep=";", decimal=",", index=False).replace("1e-09", "1.000e-09"),
        TABLE.to_csv(sep="\t", quoting=csv.QUOTE_ALL),
        TABLE.assign(note="mine").iloc[:, ::-1].to_csv(index=False),
    ],
)
def test_spreadsheet_dialects(path, saved):
    path.write_bytes(saved.encode())
    pd.testing.assert_frame_equal(read_table(path), TABLE, check_exact=True)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "no column method"),
        (TEXT.encode() + b"\x81", "not text in UTF-8, UTF-16 or cp1252"),
        (TEXT.replace(",seconds", ",time"), "no column seconds"),
        (TEXT.replace(",data", ",data,cost"), "more than one column called cost"),
        (TEXT[:-12], "line 4: status is 'div'"),
        (TEXT.replace("0.43", "0,43"), "line 2, has more than 9 cells"),
        (TEXT.replace("0.43", "####"), "line 2: cost is '####'"),
        (TEXT.replace(",on,", ",TRUE,"), "line 4: dropout is 'TRUE'"),
        (TEXT.replace(",0,2,", ",0,2.5,"), "line 3: epoch"),
        (TEXT.replace(",0,2,", ",0,0,"), "line 3: epoch must be at least 1"),
        (TEXT.replace(",0,2,", ",0,1,"), "line 3: an earlier line"),
        (TEXT.replace("3.25", "inf"), "line 3: seconds"),
        (TEXT.replace("1.5,ok", "1.5,stopped"), "line 2: status is not ok"),
        (TABLE.to_csv(sep=";", decimal=",").replace("3,25", "3.250"), "line 3: seconds is '3.250'"),
    ],
)
def test_invalid_table_errors(path, contents, cause):
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    with pytest.raises(InputError, match=rf"results\.csv.*{cause}"):
        read_table(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", ["größe", "é", "naïve", "€ µ ½"])
def test_encodings(path, encoding, name):
    path.write_bytes(TEXT.replace("MNIST", f"a {name}").encode(encoding))
    assert set(read_table(path)["data"]) == {f"a {name}"}


def test_full_disk_keeps_old_table(path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_table(path, TABLE)
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"):
        write_table(path, TABLE[:1])
    assert path.read_text() == TEXT and list(path.parent.iterdir()) == [path]
