"""`compare` on a user-defined problem."""

from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reproductions.common.errors import InputError
from reproductions.sweep import Problem, compare
from reproductions.table import read_table

RESULTS = Path("out/results.csv")


def build_regression(seed=0, slope=3.0):
    """Return a problem whose cost is (w − slope)², from w = seed, with two steps in an epoch."""
    w = pytensor.shared(np.array([float(seed)]), name="w")
    x, y = pt.dvectors(2)
    batches = [([1.0, -1.0], [slope, -slope])] * 2
    return Problem(((w[0] * x - y) ** 2).mean(), w, [x, y], batches)


def Halve(cost, params, lr=0.25):
    """Gradient descent, which by default halves the regression's error in each step."""
    return [(p, p - lr * pytensor.grad(cost, p)) for p in params]


def compute_first_cost(rule, problem):
    return compare([rule], problem, "out", epochs=1)["cost"].item()


def test_costs_match_closed_form_and_params_are_unchanged():
    problem = build_regression()
    table = compare([Halve, "sgd[lr=0.25]"], problem, "out", epochs=2)
    assert_allclose(table["cost"], [(9 + 9 / 4) / 2, (9 / 16 + 9 / 64) / 2] * 2)
    assert table["method"].tolist() == ["Halve"] * 2 + ["sgd[lr=0.25]"] * 2
    assert problem.params.get_value() == [0]
    assert compute_first_cost(Halve, build_regression(slope=4.0)) == (16 + 4) / 2
    assert compute_first_cost(Halve, build_regression(seed=1)) == (4 + 1) / 2
    assert len(read_table(RESULTS)) == 1  # the run of sgd had another problem


def test_changed_data_reruns_only_its_seed(capsys):
    before = compare([Halve], build_regression, "out", seeds=2, epochs=1)
    after = compare(
        [Halve], lambda seed: build_regression(seed, 3.0 + 4 * seed), "out", seeds=2, epochs=2
    )
    assert "Superseded, since the data or their order changed: Halve" in capsys.readouterr().err
    assert_allclose(after["cost"], np.outer([9, 36], [5 / 8, 5 / 128]).ravel())
    assert after["seconds"][0] == before["seconds"][0]
    assert read_table(Path("out/earlier/results.csv"))["cost"].tolist() == [2.5]


def test_changed_data_supersedes_other_methods_for_its_seed():
    compare(["adam"], build_regression, "out", seeds=2, epochs=1)
    compare(["sgd"], lambda seed: build_regression(seed, 3.0 + seed), "out", seed=1, epochs=1)
    runs = read_table(RESULTS)[["method", "seed"]]
    assert runs.to_numpy().tolist() == [["adam", 0], ["sgd", 1]]


def test_rule_closure_is_copied_for_each_run(capsys):
    rng = np.random.default_rng(0)
    hyperparameters = {"lr": 0.0}

    class Schedule:
        def get_rate(self):
            return hyperparameters["lr"]

    def Rule(cost, params):
        return Halve(cost, params, Schedule().get_rate() + 0 * rng.random())

    for _ in range(2):
        assert compute_first_cost(Rule, build_regression()) == 9
    assert "Superseded" not in capsys.readouterr().err
    hyperparameters["lr"] = 0.25
    assert compute_first_cost(Rule, build_regression()) == (9 + 9 / 4) / 2


def test_unseeded_rule_is_rerun_with_explanation(capsys):
    def Rule(cost, params):
        return Halve(cost, params, np.random.default_rng().random())

    first, second = (compute_first_cost(Rule, build_regression()) for _ in range(2))
    assert first != second and "unseeded generator" in capsys.readouterr().err


def test_several_seeds_require_a_function():
    with pytest.raises(InputError, match="function that makes a Problem"):
        compare([Halve], build_regression(), "out", seeds=2)
    table = compare([(Halve, {"lr": [0]})], build_regression, "out", seeds=3, epochs=1)
    assert table["cost"].tolist() == [9, 4, 1]


def test_numpy_generator_is_checkpointed():
    def build_noisy_problem():
        w, rng = pytensor.shared(1.0), pt.random.shared_rng(seed=0)
        next_rng, noise = rng.normal()
        return Problem((w - noise) ** 2, w, updates=[(rng, next_rng)])

    uninterrupted = compare(["sgd"], build_noisy_problem(), "uninterrupted", epochs=4)
    for epochs in 2, 4:
        resumed = compare(["sgd"], build_noisy_problem(), "resumed", epochs=epochs)
    assert_array_equal(resumed["cost"], uninterrupted["cost"])
    w, expected = 1.0, []
    for noise in np.random.default_rng(0).normal(size=4):
        expected.append((w - noise) ** 2)
        w -= 0.2 * (w - noise)
    assert_allclose(uninterrupted["cost"], expected)
