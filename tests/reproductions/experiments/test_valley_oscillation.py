import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from reproductions.experiments import valley_oscillation
from reproductions.problems.network import Network


def test_top_eigenpair_of_softmax_regression(network):
    regression = Network(network.data, hidden=())
    W = regression.build_problem(0, False).params[0].get_value()
    X = network.data.train_images / 255
    P = softmax(X @ W, axis=1)

    def multiply_by_hessian(V):
        weighted = P * (X @ V)
        return X.T @ (weighted - P * weighted.sum(axis=1, keepdims=True)) / len(X)

    V = np.random.default_rng(1).normal(size=W.shape)
    for _ in range(300):  # power iteration
        V = multiply_by_hessian(V / np.linalg.norm(V))
    eigenvalue, v = valley_oscillation.FullBatchCost(regression).compute_top_eigenpair(W.ravel())
    assert eigenvalue == pytest.approx(np.linalg.norm(V), rel=5e-3)
    assert_allclose(multiply_by_hessian(v.reshape(W.shape)).ravel(), eigenvalue * v, atol=1e-3)


@pytest.mark.parametrize("distance", [-1e-4, 1e-4])
def test_banana_offset_is_distance_from_floor(distance):
    normal = np.array([-2, 1]) / np.sqrt(5)  # to x₁ = x₀², at the minimum
    offset = valley_oscillation.compute_banana_offset(1 + distance * normal)
    assert offset == pytest.approx(distance, rel=1e-3)


def test_quick_measurement(tmp_path, monkeypatch, network, saved_figures):
    monkeypatch.setattr(valley_oscillation, "load", lambda *_, **__: network.data)
    valley_oscillation.run_measurement(tmp_path, quick=True)
    (path,) = valley_oscillation.draw_figures(tmp_path, tmp_path)
    assert path.exists()
    for claim in valley_oscillation.evaluate_oscillation(valley_oscillation.read_table(tmp_path)):
        assert claim.figure_name == path.stem
        assert claim.table.notna().all(axis=None)


@pytest.mark.parametrize(
    ("oscillating", "verdict"), [("rmsprop", "holds"), ("chf", "doesn't hold")]
)
def test_verdicts(oscillating, verdict, product_table):
    table = product_table(
        problem=["banana", "network"], method=["rmsprop", "chf"], noise=[0], run=[0], step=range(8)
    )
    table["offset"] = np.where(table["method"] == oscillating, (-1.0) ** table["step"], 0.1)
    claims = valley_oscillation.evaluate_oscillation(table)
    assert [claim.verdict for claim in claims] == [verdict, verdict]
