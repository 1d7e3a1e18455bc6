import numpy as np
import pytensor
import pytensor.tensor as pt

from symbolic.ops.roll import Roll


def test_numba_kernel_matches_numpy():
    x = pt.matrix()
    roll = pytensor.function([x], [Roll(-1)(x), Roll(7)(x.T)], mode="NUMBA")
    for shape in [(1, 1), (3, 5), (7, 2), (2, 0)]:
        value = np.random.default_rng(0).random(shape)
        left, right = roll(value)
        np.testing.assert_array_equal(left, np.roll(value, -1, axis=1))
        np.testing.assert_array_equal(right, np.roll(value.T, 7, axis=1))
