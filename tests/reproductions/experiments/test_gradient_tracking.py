import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose

from reproductions.experiments import gradient_tracking
from reproductions.experiments.gradient_tracking import (
    ESTIMATES,
    GradientTracker,
    TrackingConfig,
)
from reproductions.experiments.training import compare_vectors


def test_compare_vectors():
    expected = {"error": 0.5**0.5, "angle": 45, "length": 0.5**0.5}
    assert compare_vectors(np.array([1.0, 1]), np.array([2.0, 0])) == pytest.approx(expected)
    assert compare_vectors(np.ones(2), np.zeros(2))["angle"] == np.inf


def test_estimates_match_recurrences():
    """The cost is ½x², whose gradient is x and whose Hessian is 1."""
    param = pytensor.shared(np.ones(1))
    tracker = GradientTracker((param**2).sum() / 2, [param])
    arguments = TrackingConfig(steps=60, probes=2), lambda: (), lambda: [param.get_value()]
    rows = list(tracker.iterate_probes(*arguments))

    x = 1
    mem = 100
    mG = mG2 = mHg = m = s = 0
    for _ in range(60):
        r = 1 / mem
        rn = 1 - r
        mG = rn * mG + r * x
        mG2 = rn * mG2 + r * x * x
        mHg = rn * mHg + r * mG
        m = rn * m + r * x
        s = rn**2 * s + (1 - rn**2) * x
        expected = np.abs([mG / x, m / x, s / x])
        x -= r * mG**3 / (abs(mG * mHg) + 1e-8)
        mem = 1 + mem * (1 - 0.1 * mG**2 / mG2)
        mG, mG2, mHg = rn * mG, rn * mG2, rn * mHg
    assert [row["step"] for row in rows] == [10, 60]
    assert [rows[-1][f"{name}_length"] for name in ESTIMATES] == pytest.approx(expected)
    assert list(tracker.iterate_probes(*arguments)) == rows


def test_quick_measurement(tmp_path, monkeypatch, saved_figures):
    config = TrackingConfig(steps=20, probes=2, seeds=2, images=200, hidden=(16,))
    monkeypatch.setattr(gradient_tracking, "QUICK_CONFIG", config)
    gradient_tracking.run_measurement(tmp_path, quick=True)
    rows = gradient_tracking.read_table(tmp_path).query("problem == 'network' and step == 10")
    assert rows["seed"].tolist() == [0, 1]
    assert rows["chf_angle"].nunique() == 2
    # The gradient has barely changed, so each average is about 10/100 of it.
    assert_allclose(rows["momentum_length"], 0.1, rtol=0.3)
    gradient_tracking.draw_figures(tmp_path, tmp_path)
    assert any("--quick" in axes.get_title() for axes in saved_figures[0].axes)
