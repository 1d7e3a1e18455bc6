"""Hyperparameters stay float64 among scalars when the parameters are float32."""

import numpy as np
import pytensor
import pytest
from numpy.testing import assert_allclose

from symbolic import Adam, RMSprop, fast_mode


@pytest.mark.parametrize("convert", [float, pytensor.shared], ids=["number", "shared"])
@pytest.mark.parametrize(
    ("rule", "hyperparameters", "expected_step"),
    [
        (RMSprop, {"rho": 0.999999, "epsilon": 1e-30}, 1.0),  # lr / √(1 − ρ)
        (Adam, {"beta2": 1 - 1e-8, "epsilon": 1e-30}, 0.001),  # the first step is lr
    ],
)
def test_decay_near_one_keeps_precision_in_float32(rule, hyperparameters, expected_step, convert):
    w = pytensor.shared(np.zeros(2, "float32"))
    arguments = {name: convert(value) for name, value in hyperparameters.items()}
    updates = rule(3 * w.sum(), w, **arguments)
    pytensor.function([], updates=updates, mode=fast_mode())()
    assert_allclose(w.get_value(), -expected_step, rtol=1e-6)
