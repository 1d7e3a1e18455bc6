"""Resuming and skipping runs, and the failures that a sweep must survive."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from reproductions.analysis.pooling import read_directories
from reproductions.data import load
from reproductions.table import read_table
from symbolic.methods import BUILT_IN

PLAIN_RULE = """
    import pytensor

    def Plain(cost, params, lr=0.1):
        return {p: p - lr * g for p, g in zip(params, pytensor.grad(cost, params))}
"""
BROKEN_RULES = """
    def Raises(cost, params):
        return 1 / 0
    def Nothing(cost, params):
        updates = []
    def Backwards(cost, params):
        return [(p - 1, p) for p in params]
    def Misshapen(cost, params):
        return [(p, p + p.T) for p in params]
    def Exits(cost, params):
        raise SystemExit(0)
"""
SGD_OPTIONS = "--method sgd --dropout off --out out"


def read_results(directory):
    return read_table(Path(directory, "results.csv")).drop(columns="seconds")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("method", BUILT_IN)
def test_resumed_run_equals_uninterrupted_run(mnist, method):
    """Seed 1 of the uninterrupted sweep also reuses the functions that seed 0 compiled."""
    spec = {"vsgd": "vsgd[n0=3,C=2]"}.get(method, method)
    options = f"--method {spec} --dropout on --shuffle"
    mnist(f"{options} --seeds 2 --epochs 4 --out uninterrupted")
    for epochs in 1, 3, 4:
        mnist(f"{options} --seed 1 --epochs {epochs} --out resumed")
    uninterrupted, resumed = read_results("uninterrupted"), read_results("resumed")
    assert resumed["status"].tolist() == ["ok"] * 4
    expected = uninterrupted.query("seed == 1").reset_index(drop=True)
    assert_frame_equal(resumed, expected, check_exact=True)
    assert uninterrupted["cost"].iloc[0] != resumed["cost"].iloc[0]


def test_methods_share_masks_and_diverge_independently(mnist):
    mnist("--method sgd[lr=1e30,0] --method rmsprop[lr=0] --dropout on --epochs 3 --out out")
    runs = dict(list(read_results("out").groupby("method")))
    assert runs["sgd[lr=1e+30]"]["status"].tolist() == ["diverged"]
    assert_allclose(runs["sgd[lr=0.0]"]["cost"], runs["rmsprop[lr=0.0]"]["cost"], rtol=1e-7)
    assert runs["sgd[lr=0.0]"]["cost"].nunique() == 3  # each epoch has new masks


def test_skip_finished_runs_without_checkpoints(mnist):
    mnist(f"{SGD_OPTIONS} --epochs 3")
    files, table = read_files("out"), read_results("out")
    mnist(f"{SGD_OPTIONS} --epochs 2")
    assert read_files("out") == files
    Path("out/results.csv").unlink()
    mnist(f"{SGD_OPTIONS} --epochs 3")
    assert read_files("out") == files
    shutil.rmtree("out/runs")
    mnist(f"{SGD_OPTIONS} --epochs 3")
    assert not Path("out/runs").exists()
    mnist(f"{SGD_OPTIONS} --epochs 4")
    assert_frame_equal(read_results("out")[:3], table, check_exact=True)


def test_reject_changed_settings(mnist, write, small_data):
    write("mine.py", PLAIN_RULE)
    options = "--method mine.py:Plain --dropout off --epochs 1"
    mnist(f"{options} --out out")
    manifest = json.loads(Path("out/experiment.json").read_text())
    assert manifest["format"] == 5 and "pytensor" in manifest["versions"][0]
    assert manifest["settings"]["data_sha256"] == load(small_data).digest

    arrays = dict(np.load(small_data))
    arrays["x_train"][0, 0] += 1
    np.savez("other.npz", **arrays)
    files = read_files("out")
    write("mine.py", PLAIN_RULE.replace("0.1", "0.2"))
    for change, message in [
        ("--hidden 8", "hidden was [90], not [8]"),
        ("--shuffle", "shuffle"),
        ("--dtype float64", "dtype"),
        ("--activation tanh", "another experiment"),
        ("--data other.npz", "data_sha256"),
    ]:
        result = mnist(f"{options} --out out {change}")
        assert result.exit_code == 1 and message in result.stderr
        assert read_files("out") == files
    mnist(f"{options} --seed 1 --out edited")
    assert read_directories([Path("out"), Path("edited")])["source"].nunique() == 2


def test_failed_rule_is_isolated_and_retried(mnist, write):
    write("bad.py", BROKEN_RULES)
    names = ["Raises", "Nothing", "Backwards", "Misshapen", "Exits"]
    methods = " ".join(f"--method bad.py:{name}" for name in names)
    result = mnist(f"{methods} {SGD_OPTIONS} --epochs 2")
    assert result.exit_code == 1
    for message in [
        "line 2: return 1 / 0\nZeroDivisionError",
        "line 3: def Nothing(cost, params):\nTypeError: A rule must return a list",
        "line 6: return [(p - 1, p) for p in params]\nTypeError",
        "line 8: return [(p, p + p.T) for p in params]\nValueError",
        "line 10: raise SystemExit(0)",
    ]:
        assert message in result.stderr
    assert read_results("out")["status"].value_counts().to_dict() == {"failed": 5, "ok": 2}

    write("bad.py", PLAIN_RULE.replace("Plain", "Raises"))
    assert mnist("--method bad.py:Raises --dropout off --epochs 2 --out out").exit_code == 0
    costs = read_results("out").groupby("method")["cost"].agg(list)
    assert_allclose(costs["bad.py:Raises"], costs["sgd"], rtol=1e-6)


def test_locked_directory_and_full_disk_lose_no_data(mnist, monkeypatch):
    mnist(f"{SGD_OPTIONS} --epochs 2")
    files = read_files("out")
    with FileLock("out/.lock"):
        assert "Another command is using out" in mnist(f"{SGD_OPTIONS} --epochs 3").stderr

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    result = mnist(f"{SGD_OPTIONS} --epochs 3")
    assert result.exit_code == 1 and "No space left on device: 'out/" in result.stderr
    assert all(path.read_bytes().startswith(contents) for path, contents in files.items())


def test_damaged_files_are_reported_and_unchanged(mnist):
    mnist(f"{SGD_OPTIONS} --epochs 1")
    (checkpoint,) = Path("out/runs").glob("*.npz")
    manifest = Path("out/experiment.json")
    for path, contents, message in [
        (checkpoint, checkpoint.read_bytes()[:5000], f"{checkpoint} is damaged"),
        (manifest, manifest.read_bytes().replace(b'"format": 5', b'"format": 6'), "later release"),
        (manifest, b"[]", "experiment.json is damaged"),
    ]:
        path.write_bytes(contents)
        files = read_files("out")
        assert message in mnist(f"{SGD_OPTIONS} --epochs 2").stderr
        assert read_files("out") == files
