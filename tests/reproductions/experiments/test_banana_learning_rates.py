import numpy as np
import pytest
from numpy.testing import assert_allclose

from reproductions.experiments import banana_learning_rates


def test_nine_learning_rates_over_four_decades(tmp_path, saved_figures):
    banana_learning_rates.run_measurement(tmp_path, quick=True)
    learning_rates = banana_learning_rates.read_table(tmp_path).groupby("rule")["lr"]
    assert learning_rates.nunique().to_dict() == {"chf": 9, "chf2": 9, "sgd": 9}
    assert_allclose(learning_rates.max() / learning_rates.min(), 1e4)
    assert banana_learning_rates.draw_figures(tmp_path, tmp_path)[0].exists()
    saved_figures[0].draw_without_rendering()  # parses the mathtext in the tick labels


@pytest.mark.parametrize(("sensitive", "verdict"), [("chf2", "holds"), ("chf", "doesn't hold")])
def test_verdict(sensitive, verdict, product_table):
    runs = product_table(rule=["chf", "chf2"], lr=[1e-4, 1e-3, 0.01, 0.1, 1], seed=[0])
    runs["cost"] = np.where(runs.eval("rule == @sensitive and lr > 1e-3"), np.inf, 0.5)
    banana_runs = runs.merge(product_table(noise=[0, 1]), how="cross")
    banana_runs = banana_runs.rename(columns={"cost": "final_cost"})
    assert banana_learning_rates.evaluate_lr_sensitivity(runs, banana_runs).verdict == verdict
