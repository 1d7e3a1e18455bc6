import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic.loop import Loop
from symbolic.ops.roll import Roll


def build_diffusion_loop(roll):
    """Return a loop, unrelated to parity, that smooths each row until its norm is small."""
    x = pytensor.shared(np.zeros((2, 2)), name="x")
    weight = pytensor.shared(np.zeros((1, 2)), shape=(1, None))
    steps = pytensor.shared(np.zeros((2, 1), "int64"), shape=(None, 1))
    rate = pytensor.shared(0.4)
    x_ = (
        rate * pt.tanh(x + roll(weight * x, 3)) + pt.where(x > 0, roll(roll(x, -1) ** 2, -1), 0) / 9
    )
    done = (x**2).sum(axis=1, keepdims=True) < 1e-3
    return Loop([(x, x_), (steps, steps + 1)], done), x, weight, steps


def run_numpy_diffusion(x, weight, max_steps):
    for step in range(max_steps):
        if (x**2).sum() < 1e-3:
            return x, step
        x = 0.4 * np.tanh(x + np.roll(weight * x, 3)) + (x > 0) * np.roll(x, -2) ** 2 / 9
    return x, max_steps


@pytest.mark.parametrize(
    ("roll", "is_fused"),
    [(lambda x, shift: Roll(shift)(x), True), (lambda x, shift: pt.roll(x, shift, axis=1), False)],
)
def test_each_run_stops_when_done(roll, is_fused):
    loop, x, weight, steps = build_diffusion_loop(roll)
    assert loop.is_fused == is_fused
    rng = np.random.default_rng(0)
    for k in (2, 4, 5, 67):
        initial = rng.normal(size=(6, k)) * np.array([[0], [0.03], [0.1], [0.3], [1], [2]])
        x.set_value(initial)
        weight.set_value(rng.random((1, k)))
        steps.set_value(np.zeros((6, 1), "int64"))
        max_steps = 0
        for step_count in (0, 1, 3, 100):
            loop(step_count)
            max_steps += step_count
            results = [
                run_numpy_diffusion(row, weight.get_value()[0], max_steps) for row in initial
            ]
            expected_x, expected_steps = zip(*results, strict=True)
            np.testing.assert_allclose(x.get_value(), expected_x, atol=1e-12)
            assert steps.get_value()[:, 0].tolist() == list(expected_steps)
        assert len(set(expected_steps)) > 2


def test_reject_inconsistent_shapes():
    loop, x, weight, _ = build_diffusion_loop(lambda x, shift: Roll(shift)(x))
    x.set_value(np.ones((1, 5)))
    weight.set_value(np.ones((1, 5)))
    with pytest.raises(ValueError, match=r"x has the shape \(1, 5\).* 2 .* 5"):
        loop(1)
