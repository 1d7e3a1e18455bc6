import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symbolic import fast_mode, jax_mode
from symbolic.full_batch.hessian_free import HessianFree
from symbolic.full_batch.minimize import Minimize
from symbolic.network import cross_entropy, init_weights, model
from symbolic.ops.random.noise import Noise

PYTHON_MODE = pytensor.compile.Mode("py", None)
IMAGES = np.random.default_rng(0).normal(0, 10, (20, 5)).astype("float32")
LABELS = np.eye(3, dtype="float32")[IMAGES[:, :3].argmax(axis=1)]
BATCHES = [(IMAGES[:12], LABELS[:12]), (IMAGES[12:], LABELS[12:])]


def build_method(name, dropout=False, seed=0, mode=PYTHON_MODE):
    """Return a method, and all the variables that its checkpoint would store."""
    X, Y = pt.fmatrices(2)
    noise = Noise(seed)
    weights = init_weights([5, 6, 3], seed, "float32")
    logits = model(X, weights, noise if dropout else None)
    cost = cross_entropy(logits, Y)
    if name == "minimize":
        method = Minimize(cost, weights, [X, Y], mode)
    else:
        hyperparameters = {"cg_iterations": 6, "gradient_batches": 1 if name == "hf" else None}
        method = HessianFree(cost, weights, logits, [X, Y], mode, **hyperparameters)
    return method, [*weights, *noise.states, *method.state]


def copy_values(source, target):
    for old, new in zip(source, target, strict=True):
        assert (old.name, old.get_value().shape) == (new.name, new.get_value().shape)
        new.set_value(old.get_value())


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("name", ["minimize", "hf", "martens"])
def test_resume_bitwise_from_copied_state(name, dropout):
    reference, reference_variables = build_method(name, dropout)
    resumed, resumed_variables = build_method(name, dropout, seed=1)
    assert len({v.name for v in reference_variables}) == len(reference_variables)
    costs = []
    for _ in range(30):
        resumed.epoch(BATCHES[::-1])  # corrupts anything that is stored outside `state`
        copy_values(reference_variables, resumed_variables)
        costs.append(reference.epoch(BATCHES))
        assert resumed.epoch(BATCHES) == costs[-1]
        assert resumed.stopped == reference.stopped
        for a, b in zip(reference_variables, resumed_variables, strict=True):
            np.testing.assert_array_equal(a.get_value(), b.get_value())
    assert min(costs) < costs[0]

    copy_values(build_method(name, dropout)[1], resumed_variables)
    assert [resumed.epoch(BATCHES) for _ in range(10)] == costs[:10]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("minimize", lambda: None), ("minimize", jax_mode), ("hf", fast_mode), ("hf", jax_mode)],
)
def test_backends_match_python(name, mode):
    methods = build_method(name, mode=mode())[0], build_method(name)[0]
    actual, expected = ([method.epoch(BATCHES) for _ in range(12)] for method in methods)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        ([(IMAGES,)], "tuple of 2"),
        ((IMAGES, LABELS), "tuple of 2"),
        ([(IMAGES[:0], LABELS[:0])], "is empty"),
    ],
)
def test_reject_invalid_batches(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_method("minimize")[0].epoch(batches)


def test_reject_non_scalar_cost():
    x = pytensor.shared(np.ones(2))
    with pytest.raises(TypeError, match="must be a scalar"):
        Minimize(x**2, x)
