"""Storing, reusing and reading the tables of a measurement."""

import shutil

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from reproductions.common.errors import InputError
from reproductions.storage.cache_key import CacheKey
from reproductions.storage.manifest import MANIFEST_NAME
from reproductions.storage.measurement import measure_if_needed, read_table

TABLE = pd.DataFrame({"method": ["a[x=1,y=2]", "b"], "step": [1, 20000], "cost": [0.5, np.inf]})
COLUMNS = {"method": "str", "step": "int64", "cost": "float64"}
pending_tables = []


def request_measurement(directory, table=TABLE, steps=(1, 2), inputs=1.0):
    """Call `measure_if_needed`, and return whether it computed the table."""
    pending_tables[:] = [{"t": table}]
    measure_if_needed(directory, "test", {"steps": steps}, inputs, pending_tables.pop)
    return not pending_tables


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A directory that holds TABLE. Cache keys omit the code, which holds `pending_tables`."""
    compute = CacheKey.compute
    monkeypatch.setattr(CacheKey, "compute", lambda run, code, **parts: compute(run, **parts))
    assert request_measurement(tmp_path)
    return tmp_path


def test_table_round_trips_and_is_cached(directory):
    assert not request_measurement(directory)
    assert_frame_equal(read_table(directory, "t", COLUMNS), TABLE)


def test_new_results_supersede_and_undo_restores(directory):
    assert request_measurement(directory, inputs=2) and not (directory / "earlier").exists()
    old = (directory / "t.csv").read_bytes()
    assert request_measurement(directory, TABLE[:1], inputs=3)
    assert (directory / "earlier/t-1.csv").read_bytes() == old
    assert len(read_table(directory, "t", COLUMNS)) == 1
    assert not request_measurement(directory, inputs=2)
    assert (directory / "t.csv").read_bytes() == old


def test_reject_other_settings_and_back_up_edited_table(directory):
    original = (directory / "t.csv").read_bytes()
    with pytest.raises(InputError, match=r"another experiment: steps was"):
        request_measurement(directory, TABLE[:1], steps=3)
    (directory / "t.csv").write_text("mine")
    assert_frame_equal(read_table(directory, "t", COLUMNS), TABLE)
    assert not request_measurement(directory)
    assert (directory / "t.csv").read_bytes() == original
    assert (directory / "backup/t-1.csv").read_text() == "mine"


def test_table_without_history_needs_current_key(directory):
    old = (directory / "t.csv").read_bytes()
    assert request_measurement(directory, TABLE[:1], inputs=3)
    shutil.rmtree(directory / "history")
    assert not request_measurement(directory, inputs=3)
    shutil.rmtree(directory / "history")
    (directory / "t.csv").write_bytes(old)
    assert request_measurement(directory, TABLE[:1], inputs=3)
    assert len(read_table(directory, "t", COLUMNS)) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b,20000,inf,KEY\n", "", "2 rows"),
        ("0.5", "", "no empty cell"),
        ("0.5", "half", "half"),
        ("cost", "loss", "no column cost"),
    ],
)
def test_reject_damaged_table_without_history(directory, old, new, message):
    shutil.rmtree(directory / "history")
    path = directory / "t.csv"
    old = old.replace("KEY", pd.read_csv(path)["run_key"][0])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_table(directory, "t", COLUMNS)


def test_reject_missing_or_damaged_manifest(tmp_path):
    with pytest.raises(InputError, match="no finished measurement"):
        read_table(tmp_path, "t", COLUMNS)
    escaping_key = '{"format": 5, "settings": {}, "runs": [{"run": [], "key": {"name": "../x"}}]}'
    for contents in "[]", "null", escaping_key:
        (tmp_path / MANIFEST_NAME).write_text(contents)
        with pytest.raises(InputError, match="damaged"):
            read_table(tmp_path, "t", COLUMNS)


def test_uncacheable_keys_are_unique():
    assert CacheKey.compute((), rule=np.sin) == CacheKey.compute((), rule=np.sin)
    for uncacheable in np.loadtxt, np.frompyfunc(lambda x: x, 1, 1):
        assert len({CacheKey.compute((), rule=uncacheable).name for _ in range(2)}) == 2
