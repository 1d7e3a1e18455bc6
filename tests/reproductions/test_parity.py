import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from reproductions.cli import descent
from reproductions.common.files import lock_directory
from reproductions.parity import main
from reproductions.trained import trained


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def get_summary(*arguments):
    result = run_command(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_max_ent_start_is_unsolved():
    summary = get_summary("--type=0", "--k=16", "--max_ent=1")
    assert summary["solved"]
    assert summary["epochs"] >= 8  # the distance from the input to the middle of the chain


def test_post_command_with_en_dashes():
    result = run_command("–type=3", "–k=128", "–v=128")
    assert result.stdout == run_command("--method", "bop").stdout
    *rows, last_line = result.stdout.splitlines()
    assert last_line == f"Solved at epoch {len(rows) - 1}."
    assert set(rows[0][:128]) == {"█", " "}
    assert rows[-1].startswith("█" * 128 + " epoch") and rows[-1].endswith("loss 0")


def test_unused_options_warn():
    flags = "--type=3 --k=8 --v=128 --n_epochs=99 --seed=1 --learning_rate=1 --alpha=1 --max_ent=0"
    result = run_command(*flags.split())
    assert "Solved" in result.stdout
    assert "--alpha has no effect" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--k 1", "k is 1, but must be from 2"),
        ("--k 1000000000", "k is 1000000000"),
        ("--gamma 1", "gamma is 1.0, but must be above 0 and below 1"),
        ("--gamma 0 --method ste", "gamma is 0.0"),
        ("--tau nan", "tau is nan"),
        ("--epsilon 0", "epsilon is 0.0"),
        ("--n_epochs 0", "max_epochs is 0"),
        ("--type 2 --method bop", "--type 2 is ste"),
        ("--method chf", "Use relaxed+chf"),
        ("--method bop[tau=1] --tau 2", "Both --tau and bop[tau=1]"),
        ("--seeds 2 --json", "for a single run"),
        ("--program automaton --k 65536", "at most 1,024 bits"),
        ("--program sudoku", "sudoku"),
    ],
)
def test_invalid_options(options, message):
    result = run_command(*options.split())
    assert result.exit_code == 1
    assert message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    "options",
    [
        "--k 1024 --tau 0.001",
        "--k 1024 --gamma 0.999",
        "--k 1024 --gamma 0.00001",
        "--k 128 --tau 1e6",
        "--k 128 --epsilon 0.01",
        "--k 128 --n_epochs 5",
    ],
)
def test_suggested_options_solve_chain(options):
    summary = get_summary(*options.split())
    assert not summary["solved"]
    assert summary["epochs"] == summary["max_epochs"]
    suggestion = summary["advice"].removeprefix("Try ").partition(". ")[0]
    assert get_summary(*options.split(), *suggestion.split())["solved"]


def test_single_run_directory(tmp_path):
    options = ["--k", 20, "--tau", 1, "--out", tmp_path]
    summary = get_summary(*options)
    assert (summary["method"], summary["tau"]) == ("bop", 1)
    rows = pd.read_csv(tmp_path / "results.csv")
    assert rows["epoch"].tolist() == list(range(summary["epochs"] + 1))
    assert not np.any(trained(tmp_path, "bop[tau=1.0]").weights["xs"])
    assert {path.stem for path in tmp_path.glob("*.png")} == {"cost-vs-epoch", "parity-variables"}
    with lock_directory(tmp_path):
        assert "Another command" in run_command(*options).stderr


def test_several_methods_give_ordinary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_command("--method", "bop[tau=0.1,1e9]", "--seeds", 3, "--k", 16, "--epochs", 250)
    directory = Path("results/chain-k16")
    assert str(directory) in result.stdout
    (summary,) = pd.read_csv(directory / "summary.csv").itertuples()
    solved_rows = pd.read_csv(directory / "results.csv").query("status == 'solved'")
    assert (summary.method, summary.reached) == ("bop[tau=0.1]", 3)
    assert summary.epochs_to_target == solved_rows["epoch"].median()

    CliRunner().invoke(descent, ["plot", str(directory), "--watch", "m"], catch_exceptions=False)
    assert "RMS of m" in (directory / "cost-vs-epoch-with-m.svg").read_text(encoding="utf-8")


def test_failed_rule_gives_nonzero_exit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rule.py").write_text("def Broken(cost, params):\n    return gamma\n")
    result = run_command("--method", "rule.py:Broken", "--method", "bop", "--k", 16, "--out", "out")
    assert result.exit_code == 1
    assert "line 2: return gamma" in result.stderr and "1 run(s) failed" in result.stderr
    assert not trained("out", "bop").weights["xs"].any()
