import pandas as pd
import pytest

from reproductions.experiments.tuned_comparison import evaluate_tuned_chf


@pytest.mark.parametrize(("chf_cost", "verdict"), [(0.5, "holds"), (0.15, "doesn't hold")])
def test_compare_best_trials_that_finished(chf_cost, verdict):
    costs_by_label = {
        "rmsprop[lr=1]": [1.0, 0.1],
        "rmsprop[lr=2]": [1.0, 0.3],
        "chf[lr=1]": [0.01],  # dropped
        "chf[lr=2]": [1.0, chf_cost],
    }
    rows = [
        {"method": label, "epoch": epoch, "cost": cost}
        for label, costs in costs_by_label.items()
        for epoch, cost in enumerate(costs, 1)
    ]
    sweep = pd.DataFrame(rows).assign(dropout="off", seed=0, status="ok", data="MNIST")
    claim = evaluate_tuned_chf(sweep)
    assert claim.verdict == verdict
    assert claim.table["cost"].to_dict() == {"rmsprop": 0.1, "chf": chf_cost}
