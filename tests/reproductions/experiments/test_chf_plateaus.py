import numpy as np
import pandas as pd
import pytest

from reproductions.experiments import chf_plateaus
from reproductions.experiments.training import NetworkRunner
from reproductions.problems.network import Network


def test_epoch_metrics_match_weight_changes(network):
    """With a single batch, an epoch is one step."""
    runner = NetworkRunner(Network(network.data, hidden=(4,), batch_size=256, dtype="float64"))
    costs, states = zip(*chf_plateaus.iterate_states(runner, 0, 6), strict=True)
    changes = np.diff([np.append(state["w0"], state["w1"]) for state in states], axis=0)
    norms = np.linalg.norm(changes, axis=1)
    rows = list(chf_plateaus.compute_epoch_metrics(zip(costs, states, strict=True)))
    assert [row["epoch"] for row in rows] == [2, 3, 4, 5, 6]
    for i, row in enumerate(rows, 1):
        cosine = changes[i] @ changes[i - 1] / (norms[i] * norms[i - 1])
        assert row["turn"] == pytest.approx(np.degrees(np.arccos(cosine)))
        assert row["step"] == pytest.approx(norms[i], rel=0.015)  # mem has since grown by up to 1
        assert row["fall"] == pytest.approx(1 - costs[i + 1] / costs[i])


@pytest.mark.parametrize(("turn_epoch", "verdict"), [(14, "doesn't hold"), (15, "holds")])
def test_turn_must_follow_drop(turn_epoch, verdict):
    table = pd.DataFrame({"seed": 0, "epoch": range(2, 21), "mem": 1, "step": 1})
    table["fall"] = table["epoch"].isin([13, 14])
    table["turn"] = 5 + 40 * (table["epoch"] == turn_epoch)
    assert chf_plateaus.evaluate_turns(table).verdict == verdict
