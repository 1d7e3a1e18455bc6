import numpy as np
import pandas as pd
import pytest

from reproductions.experiments.sweeps import compute_final_costs, count_decades_below


def test_final_cost_of_diverged_run_and_of_minimize():
    table = pd.DataFrame(
        {
            "method": ["sgd", "sgd", "minimize", "minimize", "minimize"],
            "dropout": "off",
            "seed": 0,
            "status": ["ok", "diverged", "ok", "ok", "ok"],
            "cost": [1, 0.1, 2, 0.5, 9],
        }
    )
    assert compute_final_costs(table).tolist() == [np.inf, 0.5]


def test_decades_count_only_a_contiguous_interval():
    costs = pd.Series([1, 9, 1, 1, 1, np.inf], [1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1])
    assert count_decades_below(costs, 2) == pytest.approx(2)
    assert count_decades_below(costs, 0.5) == 0
