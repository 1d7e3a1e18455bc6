"""`chf_with` on the banana function, against CHF and against NumPy."""

from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from reproductions.experiments.chf_ablation import chf_with
from symbolic import CHF

START = np.array([-1.2, 1.0])


def compute_path(rule, step_count):
    x = pytensor.shared(START)
    residuals = pt.stack([1 - x[0], 10 * (x[1] - x[0] ** 2)])
    updates = rule((residuals**2).sum(), x, residuals)
    step = pytensor.function([], updates=updates, mode=pytensor.compile.Mode("py", None))
    path = []
    for _ in range(step_count):
        step()
        path.append(x.get_value())
    return path


def test_defaults_match_chf():
    expected = compute_path(lambda cost, x, _: CHF(cost, x), 100)
    assert_allclose(compute_path(chf_with, 100), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "change",
    [{"mem": 3}, {"decays": 1}, {"direction": "rms"}, {"curvature": "gauss-newton"}],
    ids=str,
)
def test_change_matches_numpy(change):
    x = START
    mem = change.get("mem", 100)
    mG, mG2, mHd = np.zeros((3, 2))
    expected = []
    for _ in range(20):
        residuals = np.array([1 - x[0], 10 * (x[1] - x[0] ** 2)])
        J = np.array([[-1, 0], [-20 * x[0], 10]])
        g = 2 * J.T @ residuals
        H = 2 * J.T @ J
        if "curvature" not in change:
            H[0, 0] -= 40 * residuals[1]
        r = 1 / mem
        mG = mG + r * (g - mG)
        mG2 = mG2 + r * (g**2 - mG2)
        d = mG / np.sqrt(mG2 + 1e-6) if "direction" in change else mG
        mHd = mHd + r * (H @ d - mHd)
        x = x - r * (mG @ d) / (abs(d @ mHd) + 1e-8) * d
        expected.append(x)
        mem = change.get("mem", 1 + mem * (1 - 0.1 * (mG @ mG) / mG2.sum()))
        if "decays" not in change:
            mG, mG2, mHd = np.array([mG, mG2, mHd]) * (1 - r)
    assert_allclose(compute_path(partial(chf_with, **change), 20), expected, rtol=1e-9)
