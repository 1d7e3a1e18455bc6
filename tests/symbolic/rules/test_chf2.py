from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose
from scipy.optimize import rosen_der, rosen_hess

from symbolic import CHF2, SGD, fast_mode


def compute_trajectory(rule, cost, params, step_count):
    step = pytensor.function(
        [], pt.concatenate(params), updates=rule(cost, params), mode=fast_mode()
    )
    return np.array([step() for _ in range(step_count)])


def test_match_scipy_rosenbrock_derivatives():
    x = np.array([-1.2, 1.0, 0.7])
    z = np.zeros(3)
    expected = []
    for _ in range(100):
        expected.append(x)
        z = 0.8 * z + 0.0005 * (rosen_der(x) - rosen_hess(x) @ z)
        x = x - z

    params = [pytensor.shared(expected[0][:1]), pytensor.shared(expected[0][1:])]
    v = pt.concatenate(params)
    cost = (100 * (v[1:] - v[:-1] ** 2) ** 2 + (1 - v[:-1]) ** 2).sum()
    trajectory = compute_trajectory(partial(CHF2, lr=0.0005, rn=0.8), cost, params, 100)
    assert_allclose(trajectory, expected, rtol=1e-10)


def test_z_converges_to_damped_newton_step():
    H = np.array([[3.0, 1.0], [1.0, 2.0]])
    b = np.array([1.0, -2.0])
    x = pytensor.shared(np.zeros(2))
    _, (z, z_) = CHF2(x @ H @ x / 2 + b @ x, x, lr=0.2, rn=0.98)
    update_z = pytensor.function([], updates=[(z, z_)], mode=fast_mode())
    for _ in range(200):
        update_z()
    assert_allclose(z.get_value(), np.linalg.solve(H + (1 - 0.98) / 0.2 * np.eye(2), b))


def test_zero_curvature_equals_momentum():
    trajectories = []
    for rule in CHF2, partial(SGD, momentum=0.9):
        x = pytensor.shared(np.array([2.0, -1.0]))
        trajectories.append(compute_trajectory(rule, abs(x).sum(), [x], 30))
    assert_allclose(*trajectories, rtol=1e-12)
