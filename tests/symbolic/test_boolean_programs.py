import itertools

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import parity_cost, parity_problem, parity_program


def test_parity_program():
    outputs = parity_program(pt.as_tensor([0, 0, 1, 1, 1])).eval(mode="FAST_COMPILE")
    assert outputs.tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize("k", [2, 3, 6])
def test_cost_and_gradient_match_enumeration(k):
    rng = np.random.default_rng(k)
    p = rng.random(k)
    ys = rng.random(k) > 0.5

    def enumerate_cost(p):
        xs = np.array(list(itertools.product([0, 1], repeat=k)))
        probabilities = np.where(xs, p, 1 - p).prod(axis=1)
        return -np.log(probabilities @ ((xs ^ np.roll(xs, -1, axis=1)) == ys) + 0.01).sum()

    one = pytensor.shared(p)
    cost = parity_cost(1 - one, one, ys, epsilon=np.float64(0.01))
    value, g = pytensor.function([], [cost, pytensor.grad(cost, one)], mode="FAST_COMPILE")()
    assert value == pytest.approx(enumerate_cost(p), rel=1e-12)
    expected_gradient = [enumerate_cost(p + 1e-20j * step).imag / 1e-20 for step in np.eye(k)]
    np.testing.assert_allclose(g, expected_gradient, rtol=1e-10)


def test_reject_single_variable():
    with pytest.raises(ValueError, match="at least 2 variables"):
        parity_cost(np.ones(1), np.zeros(1))


@pytest.mark.parametrize("k", [2, 5])
def test_parity_problem_equals_batched_program(k):
    x_0, xs = pt.scalar(dtype="bool"), pt.vector(dtype="bool")
    compute_outputs = pytensor.function([x_0, xs], parity_problem(x_0, xs), mode="FAST_COMPILE")
    chains = np.array(list(itertools.product([False, True], repeat=k)))
    expected = [[chain[i] != chain[(i + 1) % k] for i in range(k)] for chain in chains]
    assert [compute_outputs(chain[0], chain[1:]).tolist() for chain in chains] == expected
    assert parity_program(pt.as_tensor(chains)).eval(mode="FAST_COMPILE").tolist() == expected
