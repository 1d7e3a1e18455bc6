import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import Adam, Bop, parity_cost


def compile_function(outputs, updates=()):
    return pytensor.function([], outputs, updates=updates, mode="FAST_COMPILE")


def build_chain_cost(free_variables):
    x = pt.concatenate([pt.zeros(1, free_variables.dtype), free_variables])
    return parity_cost(1 - x, x)


def test_flip_condition():
    w = pytensor.shared(np.array([1.0, 1, 1, 0, 0, 0, 1, 0]))
    g = np.array([2.0, 1, -2, -2, -1, 2, 0, 0])  # m is g/4, so ±1 is exactly at the threshold
    updates = Bop(w @ g, w, gamma=0.75, tau=0.25)
    step = compile_function([], updates)
    m = updates[1][0]
    step()
    assert w.get_value().tolist() == [0, 1, 1, 1, 0, 0, 1, 0]
    assert m.get_value().tolist() == [0.5, 0.25, -0.5, -0.5, -0.25, 0.5, 0, 0]
    step()
    assert w.get_value().tolist() == [0, 0, 1, 1, 1, 0, 1, 0]
    assert m.get_value().tolist() == (g * 7 / 16).tolist()  # a flip hasn't reset it


def test_one_step_on_parity_chain():
    # In 0 0 1 1 1, an incorrect output gives ±1/ε to its two inputs, and a correct one ±1.
    w = pytensor.shared(np.array([0.0, 1, 1, 1]))
    updates = Bop(build_chain_cost(w), w)
    compile_function([], updates)()
    correct, incorrect = 1 / (1 + 1e-7), 1e7
    g = np.array([correct - incorrect, incorrect - correct, -2 * correct, incorrect - correct])
    np.testing.assert_allclose(updates[1][0].get_value(), 1e-5 * g, rtol=1e-10)
    assert w.get_value().tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("wrap", [float, pytensor.shared])
@pytest.mark.parametrize("rate", [1e-5, 1e-9])
def test_preserve_rate_in_float32(wrap, rate):
    w = pytensor.shared(np.zeros(1, "float32"))
    _, (m, m_) = Bop(w.sum(), w, gamma=wrap(1 - rate))
    assert m.dtype == m_.dtype == "float32"
    np.testing.assert_allclose(compile_function(m_)(), rate, rtol=2e-7)


@pytest.mark.parametrize("gamma", [0, 1, -0.5, 1.5, np.nan, pytensor.shared(1.0)])
def test_reject_invalid_gamma(gamma):
    w = pytensor.shared(np.zeros(2))
    with pytest.raises(ValueError, match=r"gamma is .* above 0 and below 1"):
        Bop(w.sum(), w, gamma=gamma)


@pytest.mark.parametrize("weight", [-1, 0.5, np.nan, 1 + 1e-9])
def test_reject_non_binary_weights(weight):
    w = pytensor.shared(np.array([0.0, weight]), name="mask")
    with pytest.raises(ValueError, match=f"0 or 1, but mask contains {weight}"):
        Bop(w.sum(), w)


def test_train_jointly_with_adam():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 8))
    true_mask = np.array([1.0, 0, 0, 1, 1, 0, 1, 0])
    mask = pytensor.shared(1 - true_mask)
    bias = pytensor.shared(0.0)
    cost = ((X @ mask + bias - (X @ true_mask + 0.7)) ** 2).mean()
    step = compile_function([], Bop(cost, mask, gamma=0.9, tau=0.3) + Adam(cost, bias, lr=0.05))
    for _ in range(300):
        step()
    assert mask.get_value().tolist() == true_mask.tolist()
    assert bias.get_value() == pytest.approx(0.7, abs=1e-3)
