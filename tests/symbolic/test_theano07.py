"""Trajectories recorded with Theano 0.7.0; tests/data/README.md has the method."""

from functools import partial
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from symbolic import CHF, RMSprop, fast_mode
from symbolic.network import cross_entropy, model, rectify

with np.load(Path(__file__).parents[1] / "data" / "theano07.npz") as archive:
    RECORDED = dict(archive)
SHAPES = [(784, 8), (8, 12), (12, 10)]
PYTHON_MODE = pytensor.compile.Mode("py", None)
assert_close = partial(assert_allclose, rtol=1e-9, atol=1e-12)


def build_updates(method, cost, params):
    if method == "rmsprop":
        return RMSprop(cost, params)
    return CHF(cost, params, lr=pytensor.shared({"chf": 0.1, "chf_lr1": 1.0}[method]))


def split_into_matrices(vector):
    ends = np.cumsum([rows * columns for rows, columns in SHAPES])
    return [
        vector[end - shape[0] * shape[1] : end].reshape(shape)
        for end, shape in zip(ends.tolist(), SHAPES, strict=True)
    ]


@pytest.mark.parametrize("mode", [PYTHON_MODE, fast_mode()], ids=["python", "fast"])
@pytest.mark.parametrize("method", ["chf", "chf_lr1", "rmsprop"])
def test_banana_trajectory(method, mode):
    x = pytensor.shared(RECORDED["banana_x0"])
    cost = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
    updates = build_updates(method, cost, x)
    step = pytensor.function([], cost, updates=updates, mode=mode)
    for t, expected in enumerate(RECORDED[f"banana_{method}_cost"]):
        assert_close(step(), expected)
        assert_close(x.get_value(), RECORDED[f"banana_{method}_x"][t])
        if method != "rmsprop":
            assert_close(updates[-1][0].get_value(), RECORDED[f"banana_{method}_mem"][t])


@pytest.mark.parametrize(
    ("layout", "mode"),
    [("vector", PYTHON_MODE), ("list", PYTHON_MODE), ("list", fast_mode())],
    ids=["vector", "list", "list-fast"],
)
@pytest.mark.parametrize("method", ["chf", "chf_lr1", "rmsprop"])
@pytest.mark.parametrize("problem", ["mlp", "dropout"])
def test_network_trajectory(problem, method, layout, mode):
    if layout == "vector":
        params = [pytensor.shared(RECORDED["mlp_x0"])]
        weights = split_into_matrices(params[0])
    else:
        params = weights = [pytensor.shared(w) for w in split_into_matrices(RECORDED["mlp_x0"])]
    inputs = X, Y, *masks = pt.dmatrices(5)
    if problem == "mlp":
        logits = model(X, weights)
    else:
        h = rectify((X * masks[0] / 0.8) @ weights[0])
        h = rectify((h * masks[1] / 0.5) @ weights[1])
        logits = (h * masks[2] / 0.5) @ weights[2]
    cost = cross_entropy(logits, Y)
    updates = build_updates(method, cost, params)
    step = pytensor.function(inputs, cost, updates=updates, mode=mode, on_unused_input="ignore")

    name = f"{problem}_{method}"
    for t, expected in enumerate(RECORDED[f"{name}_cost"]):
        mask_values = [RECORDED[f"keep{layer}"][t] for layer in range(3)]
        assert_close(
            step(RECORDED["images"][t] / 255, np.eye(10)[RECORDED["labels"][t]], *mask_values),
            expected,
        )
        if method != "rmsprop":
            assert_close(updates[-1][0].get_value(), RECORDED[f"{name}_mem"][t])
    assert_close(
        np.concatenate([p.get_value().ravel() for p in params]), RECORDED[f"{name}_x_last"]
    )
