"""After an edit, the same command gives the new costs and keeps the old ones as superseded."""

from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from reproductions.analysis.pooling import read_directories
from reproductions.mnist import train
from reproductions.problems.network import Network
from reproductions.sweep import sources
from reproductions.sweep.builder import RunBuilder
from reproductions.table import read_table

PLAIN_RULE = """
    import functools, pytensor

    @functools.cache
    def get_rate():
        from sibling_rates import RATE
        return RATE

    def Plain(cost, params, scale=1):
        steps = pytensor.shared(0, name="steps")
        updates = [(p, p - scale * get_rate() * pytensor.grad(cost, p)) for p in params]
        return [(steps, steps + 1), *updates]
"""
RULE_TEMPLATE = """
    import {library}, sibling

    def Plain(cost, params, scale=1):
        return [(p, p - scale * sibling.RATE * {library}.grad(cost, p)) for p in params]
"""
PLAIN_OPTIONS = "--method mine.py:Plain --dropout off"


def read_results(directory):
    return read_table(Path(directory, "results.csv"))


def read_costs(directory, query="epoch > 0"):
    return read_results(directory).query(query)["cost"].tolist()


@pytest.fixture
def set_rate(write):
    """A function that sets the learning rate of mine.py:Plain, in a module that it imports."""
    write("mine.py", PLAIN_RULE)
    return lambda rate: write("sibling_rates.py", f"RATE = {rate}")


@pytest.fixture
def built_labels(monkeypatch):
    """The label of each run whose graph is built."""
    labels = []
    build_run = RunBuilder.build_run

    def record_and_build(builder, method, *arguments):
        labels.append(method.label)
        return build_run(builder, method, *arguments)

    monkeypatch.setattr(RunBuilder, "build_run", record_and_build)
    return labels


def test_edit_supersedes_and_undo_restores(mnist, set_rate, write):
    set_rate(0.1)
    other_methods = "--method mine.py:Plain[scale=2] --method sgd"
    mnist(f"{PLAIN_OPTIONS} {other_methods} --seeds 2 --epochs 2 --out out")
    original = read_results("out")

    set_rate(0.2)
    messages = mnist(f"{PLAIN_OPTIONS} --epochs 3 --out out").stderr
    assert "since the rule changed: mine.py:Plain, mine.py:Plain[scale=2]" in messages
    mnist(f"{PLAIN_OPTIONS} --epochs 3 --out edited")
    assert read_costs("out", "method != 'sgd'") == read_costs("edited")
    assert_frame_equal(read_results("out/earlier"), original.query("method != 'sgd'"))

    set_rate(0.1)
    write("mine.py", PLAIN_RULE.replace("steps", "count").replace("*updates]", "*updates]  # new"))
    assert "Restored" in mnist(f"{PLAIN_OPTIONS} --epochs 4 --out out").stderr
    mnist(f"{PLAIN_OPTIONS} --epochs 4 --out unedited")
    assert read_costs("out", "method == 'mine.py:Plain' and seed == 0") == read_costs("unedited")
    assert_frame_equal(read_results("out").query("epoch <= 2").reset_index(drop=True), original)
    assert read_costs("out/earlier") == read_costs("edited")


def test_broken_rule_hides_old_costs_until_fixed(mnist, set_rate):
    set_rate(0.1)
    mnist(f"{PLAIN_OPTIONS} --epochs 2 --out out")
    original = read_results("out")
    set_rate("1 / 0")
    result = mnist(f"{PLAIN_OPTIONS} --epochs 2 --out out")
    assert result.exit_code == 1 and "line 1: RATE = 1 / 0" in result.stderr
    assert read_results("out")["status"].tolist() == ["failed"]
    set_rate(0.1)
    mnist(f"{PLAIN_OPTIONS} --epochs 2 --out out")
    assert_frame_equal(read_results("out"), original)


def test_pool_seeds_only_for_same_rule_version(mnist, set_rate):
    for seed, rate in enumerate([0.1, 0.1, 0.2], 1):
        set_rate(rate)
        mnist(f"{PLAIN_OPTIONS} --epochs 1 --seed {seed} --out {seed}")
    assert "source" not in read_directories([Path("1"), Path("2")])
    assert read_directories([Path("1"), Path("3")])["source"].nunique() == 2


@pytest.mark.parametrize("library", ["pytensor", "theano"])
def test_rebuild_other_runs_only_if_sources_changed(library, mnist, write, built_labels):
    write("mine.py", RULE_TEMPLATE.format(library=library))
    write("sibling.py", "RATE = 0.1")
    options = "--dropout off --epochs 1 --out out"
    mnist(f"--method mine.py:Plain[scale=1,2] --method adam[lr=0.1,0.2] {options}")
    user_labels = {"mine.py:Plain[scale=1]", "mine.py:Plain[scale=2]"}
    for source, is_rebuilt, is_current in [
        ("RATE = 0.1", False, True),
        ("RATE = 0.1  # a comment", True, True),
        ("RATE = 0.1  # a comment", False, True),
        ("RATE = 0.2", True, False),
        ("RATE = 0.1", True, True),
    ]:
        write("sibling.py", source)
        built_labels.clear()
        assert mnist(f"--method sgd {options}").exit_code == 0
        assert set(built_labels) == {"sgd"} | (user_labels if is_rebuilt else set())
        assert (user_labels <= set(read_results("out")["method"])) == is_current
    built_labels.clear()
    mnist(f"--method mine.py:Plain[scale=3] {options}")
    assert built_labels == ["mine.py:Plain[scale=3]"]


def test_untracked_file_change_supersedes_all_runs_of_rule(mnist, write):
    source = PLAIN_RULE.replace("from sibling_rates import RATE", "import numpy")
    write("mine.py", source.replace("RATE", "numpy.loadtxt('rate')"))
    for rate, scales in (0.1, "1,2"), (0.2, "1"):
        write("rate", str(rate))
        mnist(f"--method mine.py:Plain[scale={scales}] --dropout off --epochs 1 --out out")
    assert read_results("out")["method"].tolist() == ["mine.py:Plain[scale=1]"]


def test_check_other_run_with_its_stored_length(mnist, monkeypatch, built_labels):
    mnist("--method adamw --dropout off --epochs 4 --out out")
    original = read_results("out")
    monkeypatch.setattr(sources, "compute_project_checksum", lambda: "another checksum")
    built_labels.clear()
    mnist("--method sgd --dropout off --epochs 2 --out out")
    assert "adamw" in built_labels
    assert_frame_equal(read_results("out")[:4], original)


def test_edited_default_supersedes_runs(small_data, monkeypatch, capsys):
    for width in 9, 8:
        monkeypatch.setattr(Network, "defaults", {"hidden": [width]})
        train(["sgd"], "out", data=small_data, hidden=[width], dropout="off", epochs=1)
    assert "hidden was [9], not [8]" in capsys.readouterr().err
    assert len(read_results("out")) == len(read_results("out/earlier")) == 1
