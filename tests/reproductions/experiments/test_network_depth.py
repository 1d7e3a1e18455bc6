from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from reproductions.experiments import network_depth
from reproductions.problems.network import Network


def test_ratios_of_softmax_regression(network):
    regression = Network(network.data, hidden=())
    problem = regression.build_problem(0, False)
    X = network.data.train_images / 255
    Y = np.eye(10)[network.data.train_labels]
    P = softmax(X @ problem.params[0].get_value(), axis=1)
    gradients = [X[rows].T @ (P - Y)[rows] / 128 for rows in (slice(128), slice(128, 256))]
    g = np.sqrt(np.mean(np.square(gradients), axis=0))
    h = (X**2).T @ (P * (1 - P)) / 256
    batches = list(regression.iterate_minibatches(0, 1))
    (ratios,) = network_depth.compile_ratio_function(problem)(batches)
    assert_allclose(ratios, g[h > 0] / h[h > 0], rtol=2e-3)


def test_quick_measurement(tmp_path, monkeypatch, network, saved_figures):
    config = replace(network_depth.QUICK_CONFIG, width=16, depths=(1, 2))
    monkeypatch.setattr(network_depth, "QUICK_CONFIG", config)
    monkeypatch.setattr(network_depth, "load", lambda *_, **__: network.data)
    network_depth.run_measurement(tmp_path, quick=True)
    (path,) = network_depth.draw_figures(tmp_path, tmp_path)
    assert path.exists()
    tables = [network_depth.read_table(tmp_path, name) for name in ("costs", "ratios")]
    for claim in network_depth.evaluate_depth(*tables):
        assert claim.figure_name == path.stem
        assert claim.table.notna().all(axis=None)


@pytest.mark.parametrize(
    ("stalled_epsilons", "spread", "verdict"),
    [([1e-6, 1e-30], 20, "holds"), ([1e-6], 20, "holds in part"), ([], 1, "doesn't hold")],
)
def test_verdict_separates_depth_from_epsilon(stalled_epsilons, spread, verdict, product_table):
    networks = {"depth": [2, 8], "init": ["post", "he"], "seed": [0]}
    costs = product_table(**networks, epsilon=[1e-6, 1e-30], lr=[1e-3], cost=[0.1])
    is_stalled = costs.eval("depth == 8 and init == 'post' and epsilon in @stalled_epsilons")
    costs.loc[is_stalled, "cost"] = 2.3
    ratios = product_table(
        **networks, epoch=[0, 1], layer=[1, 2], ratio_10=[1], ratio_50=[2], ratio_90=[3]
    )
    ratios.loc[ratios.eval("depth == 8 and init == 'post' and layer == 1"), "ratio_50"] *= spread
    assert next(network_depth.evaluate_depth(costs, ratios)).verdict == verdict
    assert network_depth.evaluate_constant_ratio(ratios).verdict == "holds"
