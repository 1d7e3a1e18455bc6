"""Methods with a representation, `bits+RULE` and `ste+RULE`, from their SPECs to predictions."""

from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from plots.names import get_display_names
from reproductions.common.errors import InputError
from reproductions.methods.specs import StoredMethodLoader, parse_methods
from reproductions.methods.step_builder import build_step
from reproductions.problems.architecture import Architecture
from reproductions.problems.model import Model
from reproductions.problems.problem import Problem
from reproductions.sweep.network_training import train
from reproductions.trained import trained

RULES = """
import pytensor, pytensor.tensor as pt
from symbolic import EvaluatedAt, Minimize

def Descend(cost, x, lr=0.5):
    return [(x, x - lr * pytensor.grad(cost, x))]

def Averaged(cost, params):
    return EvaluatedAt([(p, 1 - p) for p in params], {p: p / 2 for p in params})

def Search(cost, params):
    return Minimize(cost, params)
"""
RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(20, 9)), RNG.normal(size=(20, 4)), RNG.normal(size=(4, 9))


@pytest.fixture(autouse=True)
def rule_file(write):
    write("rules.py", RULES)


def build_regression(has_bias=False):
    """Return a problem whose matrix is (outputs, inputs), so that its weights become ±1/3."""
    w, b = pytensor.shared(W, name="w"), pytensor.shared(np.zeros(4), name="b")
    return Problem(((pt.dot(X, w.T) + b - Y) ** 2).mean(), [w, b] if has_bias else [w])


def run_steps(spec, problem, step_count):
    step = build_step(parse_methods(spec)[0], problem)
    function = pytensor.function([], [], updates=step.updates, mode="FAST_COMPILE")
    for _ in range(step_count):
        function()
    return [weight.eval(mode="FAST_COMPILE") for weight in step.weights.values()]


def compute_gradients(bits, bias):
    """Return the gradients of the regression's cost in its bits and in its bias."""
    errors = 2 * (X @ (2 * bits.T - 1) / 3 + bias - Y) / Y.size
    return 2 / 3 * errors.T @ X, errors.sum(axis=0)


def test_bop_matches_numpy():
    bits, m = np.heaviside(W, 0), 0
    for _ in range(10):
        m = 0.5 * m + 0.5 * compute_gradients(bits, 0)[0]
        bits = np.where((2 * bits - 1) * m > 0.1, 1 - bits, bits)
    assert (bits != np.heaviside(W, 0)).any()
    (weights,) = run_steps("bop[gamma=0.5,tau=0.1]", build_regression(), 10)
    assert_allclose(weights, (2 * bits - 1) / 3)


@pytest.mark.parametrize("spec", ["ste+sgd[lr=0.5]", "ste+rules.py:Descend"])
def test_ste_matches_numpy_and_keeps_bias_real(spec):
    latent, bias = 0.5 + 0.05 * W / np.abs(W).max(), np.zeros(4)
    for _ in range(10):
        latent_gradient, bias_gradient = compute_gradients(latent > 0.5, bias)
        latent = latent - 0.5 * latent_gradient * (np.abs(latent - 0.5) <= 0.5)
        bias = bias - 0.5 * bias_gradient
    weights, actual_bias = run_steps(spec, build_regression(has_bias=True), 10)
    assert_allclose(weights, np.where(latent > 0.5, 1, -1) / 3)
    assert_allclose(actual_bias, bias)


def test_scale_of_convolution_filters():
    model = Model(16, "float32", np.arange(3), [], Architecture(conv=[2, 4]))
    step = build_step(parse_methods("bop")[0], model.build_problem(0, False))
    weights = [weight.eval(mode="FAST_COMPILE") for weight in step.weights.values()]
    for weight, input_count in zip(weights, [25, 50, 4], strict=True):
        assert_allclose(np.abs(weight), input_count**-0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("spec", "label", "display_name"),
    [
        ("bits+bop", "bop", "Bop"),
        ("STE + Adam[lr=1]", "ste[lr=1.0]", "STE[lr=1.0]"),
        ("ste+mem23", "ste+23mem", "ste+23mem"),
        ("bits+rules.py:Descend[lr=2]", "bits+rules.py:Descend[lr=2]", "bits+Descend[lr=2]"),
    ],
)
def test_label_and_stored_spec(spec, label, display_name):
    (method,) = parse_methods(spec)
    assert method.label == label
    assert get_display_names([label]) == {label: display_name}
    loaded = StoredMethodLoader([]).load_method(label, method.spec)
    assert loaded.origin == method.origin
    assert replace(loaded, user_rule=None) == replace(method, user_rule=None)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("bits+adam", r"adam doesn't keep the weights at 0 or 1. Use ste\+adam"),
        ("ste+bop", r"bop updates only bits. Use bits\+bop"),
        ("ste+minimize", "minimize is a full-batch method"),
        ("bits+ste", "Unknown method 'ste'"),
        ("relaxed+adam", r"relaxed is for Boolean programs. For binary weights, use ste\+adam"),
        ("ste+vsgd", "vsgd needs the curvature from bbprop"),
        ("bop[lr=1]", "It has: gamma, tau"),
    ],
)
def test_reject_invalid_spec(spec, message):
    with pytest.raises(InputError, match=message):
        parse_methods(spec)


@pytest.mark.parametrize(
    ("spec", "has_bias", "message"),
    [
        ("bop", True, "b is not the weights of a layer"),
        ("bits+rules.py:Averaged", False, "can't return EvaluatedAt"),
        ("ste+rules.py:Search", False, "A full-batch method needs"),
    ],
)
def test_reject_invalid_combination(spec, has_bias, message):
    with pytest.raises(ValueError, match=message):
        run_steps(spec, build_regression(has_bias), 0)


def test_reject_problem_without_layers():
    x = pytensor.shared(np.ones((2, 2)))
    with pytest.raises(ValueError, match="operand of a matrix product"):
        run_steps("ste", Problem((x**2).sum(), x), 0)


def test_user_rule_must_keep_bits(mnist):
    result = mnist("--method bits+rules.py:Descend --dropout off --epochs 1")
    assert result.exit_code == 1
    assert "The weights must be 0 or 1" in result.output


def test_resume_and_predict(small_data):
    options = {"data": small_data, "hidden": [90], "batch_size": 32, "dropout": "on"}
    train("bop", "resumed", epochs=1, **options)
    table = train("bop", "resumed", epochs=3, **options)
    train("bop", "uninterrupted", epochs=3, **options)
    run = trained("resumed")
    for name, weight in trained("uninterrupted").weights.items():
        assert_array_equal(run.weights[name], weight)
        assert_allclose(np.abs(weight), len(weight) ** -0.5, rtol=1e-6)
    with np.load(small_data) as data:
        images, labels = data["x_test"], data["y_test"]
    w0, w1 = run.weights.values()
    expected = (np.maximum(images / 255 @ w0, 0) @ w1).argmax(axis=1)
    assert_array_equal(run.predict(images), expected)
    assert table["test_accuracy"].iloc[-1] == pytest.approx((expected == labels).mean())
    assert (expected == labels).mean() > 0.3
