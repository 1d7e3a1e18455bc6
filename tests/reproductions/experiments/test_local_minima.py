import numpy as np
import pandas as pd
import pytest

from reproductions.experiments import local_minima
from reproductions.experiments.training import NetworkRunner


def test_line_starts_at_given_weights(network):
    rng = np.random.default_rng(0)
    shapes = {"w0": (784, 16), "w1": (16, 16), "w2": (16, 10)}
    start = {name: rng.normal(0, 0.1, shape).astype("float32") for name, shape in shapes.items()}
    runner = NetworkRunner(network)
    runner.batches *= 10
    first_cost, last_cost = local_minima.interpolate_costs(runner, start, (0, 1))

    hidden = np.maximum(network.data.train_images / 255 @ start["w0"], 0)
    logits = np.maximum(hidden @ start["w1"], 0) @ start["w2"]
    label_logits = logits[range(len(logits)), network.data.train_labels]
    expected = (np.log(np.exp(logits).sum(axis=1)) - label_logits).mean()
    assert first_cost == pytest.approx(expected, rel=1e-5)
    assert last_cost < first_cost / 2


@pytest.mark.parametrize(
    ("costs", "verdict"), [([4, 3, 1, 2], "doesn't hold"), ([4, 3, 3.1, 1], "holds")]
)
def test_only_monotonic_halving_refutes_minimum(costs, verdict):
    table = pd.DataFrame({"method": "chf", "seed": 0, "way": [0, 0.1, 0.5, 1], "cost": costs})
    assert local_minima.evaluate_local_minima(table[::-1]).verdict == verdict
