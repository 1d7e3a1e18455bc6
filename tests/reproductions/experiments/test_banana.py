import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose

from reproductions.common.errors import InputError
from reproductions.experiments import banana, banana_paths
from reproductions.problems.banana import NoisyBanana
from reproductions.storage.measurement import read_settings
from symbolic import fast_mode


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("banana")
    banana.run_measurement(directory, quick=True, steps=40)
    return directory


def test_store_every_run(directory):
    assert len(banana.read_table(directory)) == 13 * 3 * 4  # methods, noise levels, starts


def test_momentum_path_matches_numpy(directory):
    x = np.array([-1.5, -0.5])
    v = 0
    expected = []
    for _ in range(41):
        expected.append(x)
        height = x[1] - x[0] ** 2
        v = 0.9 * v - 1e-4 * np.array([2 * (x[0] - 1) - 400 * x[0] * height, 200 * height])
        x = x + v
    path = banana.read_table(directory, "paths").query(
        "method == @banana_paths.MOMENTUM and noise == 0"
    )
    assert path["step"].iloc[[0, -1]].tolist() == [0, 40]
    assert_allclose(path[["x0", "x1"]], np.array(expected)[path["step"]], rtol=1e-3)


def test_early_steps_match_committed_paths(directory, committed_results):
    committed_paths = banana.read_table(committed_results / "banana", "paths")
    paths = banana.read_table(directory, "paths")
    merged = paths.merge(committed_paths, on=["method", "noise", "step"])
    assert len(merged) > 200
    assert_allclose(merged[["x0_x", "x1_x"]], merged[["x0_y", "x1_y"]], atol=2e-3)


def test_reject_other_settings(directory):
    with pytest.raises(InputError, match="another experiment"):
        banana.run_measurement(directory)


def test_noise_standard_deviation():
    problem = NoisyBanana()
    gradient = pytensor.function([], pytensor.grad(problem.cost, problem.x), mode=fast_mode())
    next(problem.iterate_runs(10.0, 1))
    problem.x.set_value(np.ones(2))
    samples = np.array([gradient() for _ in range(4000)])
    assert_allclose(samples.mean(axis=0), 0, atol=0.5)
    assert_allclose(samples.std(axis=0), 10, rtol=0.03)


def test_path_metrics():
    path = np.array([(0, 2), (0, 0.05), (0, -0.2), (0, -0.5), (0, 0.1), (0, -1), (1, 1.05)])
    assert banana_paths.compute_path_metrics(path) == pytest.approx(
        {
            "trough_step": 1,
            "overshoot": 0.25,
            "worst_overshoot": 0.5,
            "arrival_step": 6,
            "final_cost": 0.25,
        }
    )


def test_path_metrics_before_reaching_valley():
    metrics = banana_paths.compute_path_metrics(np.array([(0, 2)]))
    assert metrics["overshoot"] == 0
    assert metrics["trough_step"] == metrics["arrival_step"] == np.inf


def test_path_metrics_after_divergence():
    metrics = banana_paths.compute_path_metrics(np.array([(0, 2), (np.nan, np.nan)]))
    assert metrics["final_cost"] == metrics["overshoot"] == np.inf


def test_committed_tables_have_default_settings(committed_results):
    settings = read_settings(committed_results / "banana")
    assert (settings["steps"], settings["seeds"]) == (
        banana_paths.STEP_COUNT,
        banana_paths.SEED_COUNT,
    )
    assert len(settings["methods"]) == sum(len(lrs) for _, lrs in banana.RULE_GRID.values())
    costs = banana.read_table(committed_results / "banana", "costs")
    assert costs["step"].max() == banana_paths.STEP_COUNT
