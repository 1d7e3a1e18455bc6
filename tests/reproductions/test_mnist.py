"""The options, output and exit status of `descent mnist`. sweep/ has the tests of its training."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from reproductions.cli import descent

RULES = """
    import pytensor

    def Plain(cost, params, note=""):
        return {p: p - 0.1 * g for p, g in zip(params, pytensor.grad(cost, params))}

    def Broken(cost, params):
        return 1 / 0
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_mnist(options):
    arguments = f"mnist --quick --hidden 4 --dropout off --epochs 1 {options}".split()
    return CliRunner().invoke(descent, arguments, catch_exceptions=False)


def test_export_figures_and_escape_labels(write):
    write("=a.py", RULES)
    result = run_mnist("--method =a.py:Plain[note=$x^$] --seeds 2")
    assert result.exit_code == 0 and "95%" in result.stdout  # several seeds print a summary
    directory = Path("results/mnist-quick")
    assert "\n'=a.py:Plain[note=$x^$]," in (directory / "results.csv").read_text()
    assert "$x^$" in (directory / "cost-vs-epoch.svg").read_text()
    assert (directory / "cost-vs-epoch.png").exists()


@pytest.mark.parametrize(
    ("method", "status", "exit_code"),
    [("sgd[lr=1e30]", "diverged", 0), ("rules.py:Broken", "failed", 1)],
)
def test_report_runs_that_end_early(write, method, status, exit_code):
    write("rules.py", RULES)
    result = run_mnist(f"--method {method}")
    assert result.exit_code == exit_code and f"1 of 1 {status}" in result.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epochs 0", "epochs is 0"),
        ("--seed -1", "seed is -1"),
        ("--seeds 1000000000", "more than 100,000 runs"),
        ("--hidden 0", "hidden is 0"),
        ("--hidden wide", "such as 625,625"),
        ("--hidden 99999,99999", "smaller --hidden"),
        ("--batch-size 5001", "only 5,000 images"),
        ("--jobs 2 --scheduler x", "Omit --jobs"),
    ],
)
def test_reject_invalid_options(options, message):
    result = run_mnist(f"{options} --out out")
    assert result.exit_code != 0 and message in result.stderr
    assert not Path("out").exists()
