"""Exports are never read back, and the user's files and edits are never lost."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from click.testing import CliRunner
from pandas.testing import assert_frame_equal

from reproductions.analysis.pooling import read_directories
from reproductions.chain import table as parity
from reproductions.chain.plan import build_plan
from reproductions.cli import descent
from reproductions.common.errors import InputError
from reproductions.summary import summary
from reproductions.sweep import Problem, compare
from reproductions.table import read_table, write_table
from reproductions.trained import trained

pytestmark = pytest.mark.usefixtures("fast_store")

OUT = Path("out")
RESULTS = OUT / "results.csv"
SUPERSEDED_RESULTS = OUT / "earlier/results.csv"


def train_scaling_rule(factor, epochs=3):
    """Train a rule that multiplies the weight by `factor`, and return its rows."""

    def Rule(cost, params):
        return [(params[0], params[0] * factor)]

    w = pytensor.shared(np.ones(1), name="w")
    return compare([Rule], Problem((w**2).sum(), w), OUT, epochs=epochs)


def compute_costs(factor, epochs=3):
    return [factor ** (2 * epoch) for epoch in range(epochs)]


def read_files(pattern):
    return {path: path.read_bytes() for path in OUT.glob(pattern) if path.is_file()}


def test_edited_exports_are_backed_up_and_rewritten(capsys):
    train_scaling_rule(0.5)
    rows = train_scaling_rule(0.25)
    names = "results.csv", "summary.csv", "earlier/results.csv", "cost-vs-epoch.svg"
    originals = {name: (OUT / name).read_bytes() for name in names}
    for number in 1, 2:
        edits = {}
        for name, original in originals.items():
            edits[name] = b"My notes %d\n" % number + original.replace(b"0.0625", b"0.1")
            (OUT / name).write_bytes(edits[name])
        assert summary(OUT)["mean"].tolist() == compute_costs(0.25)[-1:]
        assert_frame_equal(train_scaling_rule(0.25), rows)
        messages = capsys.readouterr().err
        for name, original in originals.items():
            backup = (OUT / "backup" / name).with_stem(f"{Path(name).stem}-{number}")
            assert (OUT / name).read_bytes() == original
            assert backup.read_bytes() == edits[name] and str(backup) in messages


def test_exports_of_other_commands_need_no_backup():
    train_scaling_rule(0.5)
    for command in "plot out --title Mine", "summary out --target 0.5":
        assert CliRunner().invoke(descent, command.split()).exit_code == 0
    train_scaling_rule(0.25)
    assert not (OUT / "backup").exists()
    assert "earlier" not in (OUT / "cost-vs-epoch.svg").read_text()
    assert (OUT / "cost-vs-epoch.png").exists()


def test_stale_table_is_not_used_for_current_run(no_report):
    train_scaling_rule(0.5, epochs=6)
    stale_table = RESULTS.read_bytes()
    train_scaling_rule(0.25)
    RESULTS.write_bytes(stale_table)
    assert read_directories([OUT])["cost"].tolist() == compute_costs(0.25)
    shutil.rmtree(OUT / "history")  # the table is now the only source of rows
    assert train_scaling_rule(0.25, epochs=6)["cost"].tolist() == compute_costs(0.25, 6)
    assert read_table(SUPERSEDED_RESULTS)["cost"].tolist() == compute_costs(0.5, 6)


def test_other_runs_leave_files_unchanged(no_report):
    train_scaling_rule(0.5)
    run_files = read_files("history/*") | read_files("runs/*")
    user_files = {OUT / name: b"mine" for name in ("a.pdf", "runs/my.npz", "history/my.jsonl")}
    for path, contents in user_files.items():
        path.write_bytes(contents)
    for factor in 0.25, 0.125, 0.5:
        train_scaling_rule(factor)
        assert read_files("**/*").items() >= (run_files | user_files).items()
    superseded_costs = read_table(SUPERSEDED_RESULTS)["cost"].tolist()
    assert superseded_costs == compute_costs(0.25) + compute_costs(0.125)


@pytest.mark.parametrize("pattern", ["runs/*", "history/*"])
def test_reject_file_copied_from_another_key(pattern, no_report):
    train_scaling_rule(0.5)
    (old_contents,) = read_files(pattern).values()
    key = train_scaling_rule(0.25)["run_key"][0]
    next(OUT.glob(pattern.replace("*", f"{key}.*"))).write_bytes(old_contents)
    with pytest.raises(InputError, match=f"expected {key}|no finished epoch"):
        trained(OUT)


def test_table_and_manifest_suffice_to_skip_runs(trained_epochs, no_report):
    rows = train_scaling_rule(0.5)
    for name in "history", "runs":
        shutil.rmtree(OUT / name)
    assert_frame_equal(read_directories([OUT]), rows)
    trained_epochs.clear()
    assert_frame_equal(train_scaling_rule(0.5), rows)
    assert trained_epochs == [] and len(read_files("history/*")) == 1


def test_hand_written_table_is_imported_once():
    rows = pd.DataFrame({"epoch": [10, 20], "cost": [0.9, 0.2], "seconds": [1.0, 2.0]})
    rows = rows.assign(method="paper", dropout="off", seed=0, test_accuracy=np.nan)
    OUT.mkdir()
    write_table(RESULTS, rows.assign(status="ok", data="your problem"))
    original = RESULTS.read_bytes()
    for epochs in 1, 2:
        train_scaling_rule(0.5, epochs)
        assert read_table(RESULTS)["cost"].tolist() == [0.9, 0.2, *compute_costs(0.5, epochs)]
    assert read_files("backup/*") == {OUT / "backup/results-1.csv": original}


@pytest.mark.parametrize(
    ("name", "seed", "metric"),
    [
        ("=a,\r", 0, np.nan),
        ('-1"\n', 2**53 + 1, -np.inf),
        ("'#é\\", 2**63 - 1, 5e-324),
        (" ;\t ", 0, 9.3),
    ],
)
def test_extreme_values_round_trip(name, seed, metric, request):
    w = pytensor.shared(np.ones(1), name="w")
    metrics = {"gap": pt.constant(metric, dtype="float64")}
    problem = Problem((w**2).sum(), w, batches=[()] * 2, test_batches=[()], metrics=metrics)
    methods = ["sgd", "sgd[lr=1e300]"]
    written = compare(methods, problem, OUT, name=name, seed=seed, epochs=2)
    shutil.rmtree(OUT / "runs")
    request.getfixturevalue("no_report")  # the figure has been drawn once
    assert compare(methods, problem, OUT, name=name, seed=seed, epochs=2).equals(written)
    assert read_directories([OUT]).equals(written)


def test_edited_parity_table_is_backed_up_and_ignored():
    rows = parity.complete(OUT, jobs=build_plan(methods=["bop"], sizes=[8], seeds=2))
    pd.read_csv("out/runs.csv").assign(epochs=1, note="mine").to_csv("out/runs.csv", index=False)
    assert_frame_equal(parity.read(OUT), rows)
    extended = parity.complete(OUT, jobs=build_plan(methods=["bop"], sizes=[8], seeds=3))
    assert_frame_equal(extended[:2], rows)
    assert pd.read_csv("out/backup/runs-1.csv")["note"].tolist() == ["mine"] * 2


def test_runner_imports_no_plots_or_commands():
    program = "import sys, reproductions.sweep.runner; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"plots", "matplotlib", "reproductions.summary", "reproductions.cli"} & set(modules)
