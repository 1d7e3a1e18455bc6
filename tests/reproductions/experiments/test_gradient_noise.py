import numpy as np
import pytest

from reproductions.experiments import gradient_noise


def test_quick_measurement(tmp_path):
    gradient_noise.run_measurement(tmp_path, quick=True)
    costs = gradient_noise.read_table(tmp_path).set_index(["method", "batch"])["cost"]
    assert len(costs) == 6
    assert costs["chf2", 32] < costs["chf2", 128]  # smaller batches give more steps


@pytest.mark.parametrize(("sensitive", "verdict"), [("chf2", "holds"), ("chf", "doesn't hold")])
def test_verdict(sensitive, verdict, product_table):
    banana_runs = product_table(rule=["chf", "chf2"], lr=[1e-3, 1], noise=[0, 1], seed=[0])
    banana_runs["final_cost"] = np.where(
        banana_runs.eval("rule == @sensitive and noise > 0"), 1, 0.5
    )
    banana_runs.loc[banana_runs["lr"] == 1, "final_cost"] = np.inf
    runs = product_table(method=["chf", "chf2"], batch=[128, 8], dropout=["off"], seed=[0, 1, 2])
    has_diverged = runs.eval("method == @sensitive and batch == 8 and seed == 0")
    runs["cost"] = np.where(has_diverged, np.inf, 0.5)
    assert gradient_noise.evaluate_noise_sensitivity(runs, banana_runs).verdict == verdict
