import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import describe_plan, fast_mode
from symbolic.compiler.rewrites.vectorization import vectorize_runs
from symbolic.graph.evaluation import evaluate_variables
from symbolic.ops.random.noise import Uniform
from symbolic.ops.roll import Roll


@pytest.mark.parametrize(
    "build",
    [
        lambda x, indices, state: pt.concatenate([np.ones((1, 4)), Roll(5)(x)[1:]]),
        lambda x, indices, state: pt.stack([x[0, 0], 2.0, x[1, -1]]),
        lambda x, indices, state: x[0][indices] * x[:, [3, 3, 0]].mean(),
        lambda x, indices, state: x[indices[0, 0] % 3] + x[1:].set(x[0])[:, :1].T.sum(),
        lambda x, indices, state: pytensor.ifelse(x[0, 0] > 0.5, x, -x),
        lambda x, indices, state: Uniform()(state, *x.shape) * x,
    ],
)
def test_value_and_gradient_match_each_run(build):
    rng = np.random.default_rng(0)
    arrays = rng.random((5, 3, 4)), rng.integers(4, size=(5, 2, 3)), rng.integers(99, size=(5, 3))
    arrays = *arrays[:2], arrays[2].astype("uint32")
    variables = [pytensor.shared(array[0]) for array in arrays]
    y = build(*variables)
    outputs = [y, pytensor.grad((y**2).sum(), variables[0])]
    stacked = dict(zip(variables, map(pytensor.shared, arrays), strict=True))
    function = pytensor.function([], vectorize_runs(outputs, stacked), fast_mode())
    results = function()
    assert "Python" not in describe_plan(function)
    for run in range(5):
        for variable, array in zip(variables, arrays, strict=True):
            variable.set_value(array[run])
        for result, expected in zip(results, evaluate_variables(outputs).values(), strict=True):
            np.testing.assert_allclose(result[run], expected, rtol=1e-6)
