"""`descent suite` and the `scoring` package, on problems with closed-form costs."""

import functools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from click.testing import CliRunner

from plots.suite import suite_figure
from reproductions.cli import descent
from reproductions.common.errors import InputError
from reproductions.methods.specs import parse_methods
from reproductions.problems.suite import SuiteProblem
from reproductions.scoring import driver, trials
from reproductions.scoring.folder import COST_COLUMNS, read
from reproductions.scoring.page import format_page
from reproductions.scoring.trials import ProblemTrials
from reproductions.storage import digest
from reproductions.suite import suite
from reproductions.sweep import Problem
from reproductions.sweep.builder import RunBuilder
from reproductions.table import read_table
from reproductions.trained import trained
from symbolic import Noise

MODEL_SOURCE = """
import numpy as np, pytensor, pytensor.tensor as pt
from reproductions.sweep import Problem

def quadratic(seed):
    w, x = pytensor.shared(np.array(0.0), name="w"), pt.dvector("x")
    batches = [(np.array([20.0 + seed + n]),) for n in (-1, 1)]
    return Problem(((w - x) ** 2).mean() - 50, w, [x], batches)

def broken(seed):
    return 1 / seed

def wrong_type(seed):
    return seed

def wrong_batches(seed):
    w, x = pytensor.shared(0.0), pt.dscalar()
    return Problem(w * x, w, [x], [(1.0, 2.0)])
"""
RULES_SOURCE = """
import pytensor
from symbolic import EvaluatedAt

def Identity(cost, params):
    return [(p, p) for p in params]

def Broken(cost, params):
    raise ValueError("no")

def Halving(cost, params):
    (w,), steps = params, pytensor.shared(0.0, name="steps")
    return EvaluatedAt([(w, w), (steps, steps + 1)], {w: 21 + 0 * w + 2 ** (5 - steps)})
"""
USER_METHODS = ["rules.py:Identity", "rules.py:Broken", "rules.py:Halving"]


def run_descent(*arguments):
    return CliRunner().invoke(descent, list(map(str, arguments)), catch_exceptions=False)


def build_quadratic(seed=0, minimum=1.0):
    w, x = pytensor.shared(np.array(0.0), name="w"), pt.dvector("x")
    return Problem(((w - x) ** 2).mean(), w, [x], [(np.array([minimum + n]),) for n in (-1, 1)])


@pytest.fixture(scope="module", autouse=True)
def cached_source_trees():
    """Scan the project's source once, instead of once for each sweep."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(digest, "dump_module_trees", functools.cache(digest.dump_module_trees))
        yield


@pytest.fixture
def small_suite(monkeypatch):
    """Limit the learning-rate search to four values, and draw no figure."""
    monkeypatch.setattr(trials, "LEARNING_RATES", [0.0003, 0.001, 0.01, 0.1])
    monkeypatch.setattr(driver, "draw", lambda *_: [])


@pytest.fixture(scope="module")
def suite_run(tmp_path_factory):
    """The directory of a suite on a user-defined problem, and the command's output."""
    root = tmp_path_factory.mktemp("suite")
    (root / "model.py").write_text(MODEL_SOURCE)
    (root / "rules.py").write_text(RULES_SOURCE)
    options = [f"--method={root / method}" for method in USER_METHODS]
    options += ["--method=sgd[lr=0.0001,0.05,1e30]", f"--problem={root}/model.py:quadratic"]
    result = run_descent("suite", *options, "--out", root / "out")
    assert result.exit_code == 0, result.output
    return root / "out", result.stdout


@pytest.fixture
def directory(suite_run):
    return suite_run[0]


def test_target_is_adamw_final_training_cost(directory):
    curves = read(directory).curves.query("role == 'baseline'")
    for row in curves.itertuples():
        w = trained(directory / "model.quadratic/adamw", row.method, seed=row.seed).weights["w"]
        assert row.cost_10 == pytest.approx((w - 20 - row.seed) ** 2 + 1 - 50)
    assert list(curves["seed"]) == [0, 1, 2] and curves["cost_11"].isna().all()


def test_grid_extends_until_best_rate_is_interior(directory):
    table = read_table(directory / "model.quadratic/adamw/results.csv")
    runs = table.query("seed == 0 and epoch == 10")
    rates = runs["method"].str.removeprefix("adamw[lr=").str.removesuffix("]").astype(float)
    costs = runs.set_index(rates)["answer_cost"].sort_index()
    baseline = read(directory).scores.iloc[0]
    assert 0.1 < costs.idxmin() == costs.index[-2]
    assert (baseline["method"], baseline["is_at_edge"]) == (f"adamw[lr={costs.idxmin()}]", False)
    assert (baseline["epochs"], baseline["time_ratio"]) == (10, 1)


def test_cost_uses_evaluation_parameters(directory):
    curves = read(directory).curves.query("method == 'rules.py:Halving' and seed == 1")
    expected = (2.0 ** (5 - 2 * np.arange(1, 16))) ** 2 + 1 - 50
    np.testing.assert_allclose(curves[COST_COLUMNS].iloc[0], expected, rtol=1e-7)


def test_report_misses_failed_seeds_and_selection(suite_run):
    directory, output = suite_run
    results = read(directory)
    scores = results.scores.query("role == 'method'").set_index("method")
    assert list(scores.index) == [*USER_METHODS, "sgd[lr=0.05]"]
    assert list(scores["lost"]) == [0, 3, 0, 0] and np.isinf(scores["epochs"][:2]).all()
    assert list(results.choices["method"]) == ["sgd[lr=0.05]", "sgd[lr=0.0001]", "sgd[lr=1e+30]"]
    assert "over 15, 3 diverged or failed" in output and "sgd[lr=0.0001]: 30.0" in output
    assert "Geometric mean, your problems (1)" in output and "Validation" not in output
    later_seeds = read_table(directory / "model.quadratic/methods/results.csv").query("seed > 0")
    assert "sgd[lr=0.0001]" not in set(later_seeds["method"])


def test_page_and_figure_need_only_the_tables(directory, tmp_path):
    for name in "scores.csv", "curves.csv", "choices.csv", "experiment.json":
        shutil.copy(directory / name, tmp_path)
    assert run_descent("plot", tmp_path).exit_code == 0
    assert (tmp_path / "suite.svg").read_bytes() == (directory / "suite.svg").read_bytes()
    output = run_descent("suite", "--stored", "--out", tmp_path, "--format", "markdown").stdout
    assert output == (tmp_path / "scores.md").read_text() == (directory / "scores.md").read_text()
    assert format_page(read(tmp_path), "latex").count(r"\begin{table}") == 4


def test_panel_shows_baseline_and_target(directory):
    results = read(directory)
    (axes,) = suite_figure(results.scores, results.curves).axes
    lines = {line.get_label(): line.get_ydata() for line in axes.lines}
    baseline = results.curves.query("role == 'baseline'")[COST_COLUMNS[:10]]
    np.testing.assert_array_equal(lines["Tuned AdamW"], baseline.median())
    assert lines["Target"][0] == baseline["cost_10"].median()
    assert axes.get_ylim()[0] < lines["Target"][0] < 0 and axes.get_yscale() == "linear"
    assert sorted(text.get_text() for text in axes.texts) == ["×", "×", "×", "↑"]


def test_reuse_runs_and_keep_old_scores(tmp_path, small_suite):
    for name in "scores.csv", "scores.md":
        (tmp_path / name).write_text(f"the old {name}")
    first = suite(["sgd"], tmp_path, problems=[build_quadratic()])
    assert list(first["seeds"]) == [1, 1, 1]
    # Training again would give different seconds.
    pd.testing.assert_frame_equal(suite(["sgd"], tmp_path, problems=[build_quadratic()]), first)
    backups = {path.name: path.read_text() for path in tmp_path.glob("backup/*")}
    assert backups == {"scores-1.csv": "the old scores.csv", "scores-1.md": "the old scores.md"}

    edited = suite(["sgd"], tmp_path, problems=[build_quadratic(minimum=2.0)])
    assert edited["target"][0] != first["target"][0]
    superseded = pd.read_csv(tmp_path / "earlier/scores-1.csv")
    assert superseded["target"][0] == pytest.approx(first["target"][0])


def test_held_out_problems_do_not_select(tmp_path, monkeypatch, small_suite):
    def build_steep_quadratic(seed):
        problem = build_quadratic()
        return replace(problem, cost=1000 * problem.cost)

    built_in = {
        "a": SuiteProblem("A", "models", build_quadratic),
        "b": SuiteProblem("B", "held-back", build_steep_quadratic),
    }
    monkeypatch.setattr(driver, "get_suite_problems", lambda datasets: built_in)
    calls, build_run = [], RunBuilder.build_run
    monkeypatch.setattr(RunBuilder, "build_run", lambda *args: calls.append(1) or build_run(*args))

    table = suite(["sgd[lr=0.0001,0.1]"], tmp_path, problems=["design", "b"], quick=True)
    assert list(table.query("role == 'method'")["method"]) == ["sgd[lr=0.1]"] * 2
    assert set(read_table(tmp_path / "b/methods/results.csv")["method"]) == {"sgd[lr=0.1]"}
    assert "B (held out)" in (tmp_path / "scores.md").read_text()
    assert len(calls) == len(list(tmp_path.glob("*/*/runs/*.npz")))  # each run is built once
    with pytest.raises(InputError, match="held-out problems can't select"):
        suite(["sgd[lr=0.0001,0.1]"], tmp_path, problems=["held-back"])


@pytest.mark.parametrize("generator", ["Noise", "NumPy"])
def test_stochastic_cost_is_evaluated_with_fixed_samples(generator, tmp_path):
    w = pytensor.shared(np.array(1.0), name="w")
    if generator == "Noise":
        sample, updates = Noise(0).uniform([3]), []
    else:
        rng = pytensor.shared(np.random.default_rng(0), name="rng")
        next_rng, sample = pt.random.uniform(size=3, rng=rng, return_next_rng=True)
        updates = [(rng, next_rng)]
    problem = Problem(((w - sample) ** 2).sum(), w, updates=updates)
    problem_trials = ProblemTrials(SuiteProblem("Random", "own", lambda _: problem), tmp_path, 1, 1)
    runs = problem_trials.train_methods(parse_methods(["sgd[lr=0]"]))
    assert runs["cost"].nunique() == 15 and runs["answer_cost"].nunique() == 1


def test_flag_rate_at_grid_limit(tmp_path, small_suite):
    table = suite(["sgd"], tmp_path, problems=[build_quadratic(minimum=100.0)])
    assert list(table["is_at_edge"]) == [True, True, False]
    assert "0.1, the grid's edge" in (tmp_path / "scores.md").read_text()


def test_baseline_skips_rate_that_fails_on_later_seed(tmp_path):
    def build_problem(seed):
        """Return a quadratic with its minimum at 1. For seed 1, the cost is NaN beyond 0.5."""
        w = pytensor.shared(np.array(0.0), name="w")
        return Problem((w - 1) ** 2 + 1e-9 * pt.sqrt((0.5 if seed else 1e9) - w), w)

    runs = ProblemTrials(SuiteProblem("Bounded", "own", build_problem), tmp_path, 2, 1).adamw.runs
    assert set(runs["method"]) == {"adamw[lr=0.03]"} and len(runs) == 20


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mnst", "There is no problem mnst. Choose from mnist"),
        ("other.py:quadratic", "There is no file other.py"),
        ("model.py:cubic", "has no Problem or function cubic. It has: quadratic, broken,"),
        ("model.py:broken", "line 11: return 1 / seed\nZeroDivisionError"),
        ("model.py:wrong_type", "must return a Problem, not int"),
        ("model.py:wrong_batches", "model.py:wrong_batches is not a valid problem"),
    ],
)
def test_reject_invalid_problem_before_training(spec, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL_SOURCE)
    result = run_descent("suite", "--problem", "model.py:quadratic", "--problem", spec)
    assert result.exit_code == 1 and message in result.output and not Path("results").exists()


def test_quick_option(tmp_path, monkeypatch, small_suite):
    monkeypatch.chdir(tmp_path)
    result = run_descent("suite", "--quick", "--problem", "uneven-logistic", "--method", "adam")
    assert result.exit_code == 0 and "Quick mode" in result.stdout
    scores = read(Path("results/suite-quick")).scores
    assert (scores["validation_cost"] < np.log(2)).all() and set(scores["seeds"]) == {1}


def test_committed_page_matches_committed_tables():
    directory = Path(__file__).parents[2] / "docs/results/suite"
    assert format_page(read(directory)) == (directory / "scores.md").read_text(encoding="utf-8")
