import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_array_equal
from scipy import stats

from symbolic import Noise, fast_mode, jax_mode


def test_uniform_and_uncorrelated():
    """Check the correlations across element indices, calls, draws and seeds."""

    def draw_samples(seed):
        noise = Noise(seed)
        function = pytensor.function([], [noise.uniform((50_000,)) for _ in range(2)], fast_mode())
        return [*function(), *function()]

    rows = np.array(draw_samples(0) + draw_samples(1))
    assert min(stats.kstest(row, "uniform").pvalue for row in rows) > 1e-3
    correlations = np.corrcoef([*rows, np.roll(rows[0], 1), np.roll(rows[0], 625)])
    assert np.abs(correlations - np.eye(10)).max() < 0.02


def test_backends_agree_and_reseed():
    def draw_samples(mode):
        X = pt.matrix()
        noise = Noise(5)
        shapes = [(), (X.shape[0], 3), X.shape]
        function = pytensor.function([X], [noise.uniform(shape) for shape in shapes], mode=mode)
        calls = [function(np.ones((2, 4))) for _ in range(2)]
        noise.seed(5)
        assert_array_equal(function(np.ones((2, 4)))[2], calls[0][2])
        return np.concatenate([np.ravel(draw) for call in calls for draw in call])

    expected = draw_samples("FAST_COMPILE")
    assert len(set(expected)) == 30
    for mode in "NUMBA", fast_mode(), jax_mode():
        assert_array_equal(draw_samples(mode), expected)
