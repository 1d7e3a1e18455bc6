"""Muon against a NumPy implementation that takes singular values from an SVD."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from symbolic import Muon, conv2d, fast_mode, jax_mode

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 3))
IMAGES = RNG.normal(size=(4, 2, 4, 4))


def compute_direction(matrices):
    """Return the direction of the authors' code, for matrices of shape (..., outputs, inputs)."""
    U, singular_values, V = np.linalg.svd(matrices, full_matrices=False)
    singular_values = singular_values / np.maximum(
        np.linalg.norm(singular_values, axis=-1, keepdims=True), 1e-7
    )
    for _ in range(5):
        singular_values = (
            3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
        )
    output_count, input_count = matrices.shape[-2:]
    return (U * singular_values[..., None, :]) @ V * max(1, output_count / input_count) ** 0.5


def compute_transposed_direction(matrices):
    return compute_direction(matrices.mT).mT


def compute_filter_direction(filters):
    return compute_direction(filters.reshape(len(filters), -1)).reshape(filters.shape)


def scan_rows(W):
    return pytensor.scan(lambda x: W @ x, [pt.as_tensor(X)], return_updates=False)


def scan_stack(W):
    return pytensor.scan(lambda matrix: X @ matrix, [W], return_updates=False)


# The shape of W, the layer that uses it, and the expected direction as a function of the momentum.
LAYERS = {
    "X @ W": ((3, 7), lambda W: X @ W, compute_transposed_direction),
    "X @ W, narrowing": ((3, 2), lambda W: X @ W, compute_transposed_direction),
    "X @ W.T": ((7, 3), lambda W: X @ W.T, compute_direction),
    "X @ W.T, narrowing": ((2, 3), lambda W: X @ W.T, compute_direction),
    "W @ X": ((7, 3), lambda W: W @ X.T, compute_direction),
    "one output": ((3, 1), lambda W: X @ W, compute_transposed_direction),
    "one input": ((7, 1), lambda W: X[:, :1] @ W.T, compute_direction),
    "slices": ((8, 3), lambda W: (X @ W[:4].T) * (X @ W[4:].T), compute_direction),
    "joined": ((7, 3), lambda W: X @ pt.concatenate([X, W]).T, compute_direction),
    "masked": ((7, 3), lambda W: X @ (np.tri(7, 3) * W).T, compute_direction),
    "normalized": ((7, 3), lambda W: X @ (W / pt.sqrt((W**2).sum())).T, compute_direction),
    "einsum": ((7, 3), lambda W: pt.einsum("bi,oi->bo", X, W), compute_direction),
    "scan": ((7, 3), scan_rows, compute_direction),
    "stack": ((4, 3, 7), lambda W: X @ W, compute_transposed_direction),
    "transposed stack": ((4, 7, 3), lambda W: X @ W.mT, compute_direction),
    "stack of four axes": ((2, 2, 7, 3), lambda W: X @ W.mT, compute_direction),
    "stack in einsum": ((4, 7, 3), lambda W: pt.einsum("bi,hoi->hbo", X, W), compute_direction),
    "indexed stack": ((2, 7, 3), lambda W: (X @ W[0].T) * (X @ W[1].T), compute_direction),
    "scanned stack": ((4, 3, 7), scan_stack, compute_transposed_direction),
    "filters": ((9, 2, 2, 2), lambda W: conv2d(IMAGES, W), compute_filter_direction),
    "1 x 1 filters": ((5, 2, 1, 1), lambda W: conv2d(IMAGES, W), compute_filter_direction),
}


def check_steps(W, cost, compute_expected, mode=fast_mode, **arguments):
    updates = Muon(cost, W, lr=0.1, hidden=[W], **arguments)
    step = pytensor.function([], pytensor.grad(cost, W), updates=updates, mode=mode())
    expected = W.get_value()
    m = 0
    for _ in range(3):
        g = np.asarray(step())
        m = 0.95 * m + 0.05 * g
        expected = (1 - 0.1 * 0.01) * expected - 0.1 * compute_expected(0.95 * m + 0.05 * g)
        assert_allclose(W.get_value(), expected, atol=1e-9)


def create_weights(shape):
    return pytensor.shared(np.random.default_rng(1).normal(size=shape), name="W")


@pytest.mark.parametrize(("shape", "layer", "compute_expected"), LAYERS.values(), ids=LAYERS)
def test_steps_match_numpy(shape, layer, compute_expected):
    W = create_weights(shape)
    check_steps(W, pt.sin(layer(W)).sum(), compute_expected)


@pytest.mark.parametrize("name", ["X @ W.T", "stack", "filters"])
def test_steps_match_numpy_in_jax(name):
    shape, layer, compute_expected = LAYERS[name]
    W = create_weights(shape)
    check_steps(W, pt.sin(layer(W)).sum(), compute_expected, jax_mode)


def test_layout_ignores_backward_pass_and_penalty():
    W = create_weights((7, 3))
    x = pytensor.shared(X)
    input_gradient = pytensor.grad(pt.sin(x @ W.T).sum(), x)
    check_steps(W, (input_gradient**2).sum() + (W.T @ W).sum(), compute_direction)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda W: pt.tanh(X @ W.T) @ W, 'used both as "io" and as "oi"'),
        (lambda W: X @ W.reshape((3, 7)), "input axes can't be inferred"),
        (lambda W: X @ W.cumsum(axis=0).T, "input axes can't be inferred"),
        (lambda W: X @ W.T + X @ W.cumsum(axis=0).T, "input axes can't be inferred"),
    ],
    ids=["tied", "reshaped", "transformed", "also transformed"],
)
def test_ambiguous_layout_requires_argument(layer, cause):
    W = create_weights((7, 3))
    cost = pt.sin(layer(W)).sum()
    with pytest.raises(ValueError, match=f"layout of W.*{cause}.*pass layouts="):
        Muon(cost, W, hidden=[W])
    check_steps(W, cost, compute_direction, layouts={W: "oi"})


@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 3)])
def test_square_matrix_in_both_orientations(shape):
    W = create_weights(shape)
    check_steps(W, pt.sin(pt.tanh(X @ W) @ W.mT).sum(), compute_direction)


def test_gradients_without_cost_require_layout():
    W = create_weights((7, 3))
    with pytest.raises(ValueError, match="Muon needs the layout of W"):
        Muon([pt.matrix()], W, hidden=[W])


def test_reject_invalid_layouts():
    W = create_weights((7, 3))
    for layouts, message in [
        ("oi", "pass a dict"),
        ({"W": "oi"}, "not a hidden matrix"),
        *(({W: layout}, "has 2 axes and the layout") for layout in ("soi", "ii", "ox", "", 0)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Muon(W.sum(), W, layouts=layouts)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-12, 1e-7, 1e-6, 1, 1e30])
def test_scale_invariance_above_epsilon(scale):
    G = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")
    W = pytensor.shared(0 * G)
    cost = pytensor.shared(np.float32(scale)) * (W * G).sum()
    pytensor.function([], updates=Muon(cost, W), mode=fast_mode())()
    expected = -0.02 * compute_transposed_direction(0.0975 * scale * G.astype("float64"))
    assert_allclose(W.get_value(), expected, rtol=0, atol=1e-4 * abs(expected).max())


def test_step_decays_with_zero_gradient():
    W = pytensor.shared(np.ones((3, 3)))
    scale = pt.dscalar()
    updates = Muon(scale * (W**2).sum(), W, weight_decay=0)
    step = pytensor.function([scale], updates=updates, mode=fast_mode())
    for t in range(1000):
        previous_value = W.get_value()
        step(t == 0)
    assert_allclose(W.get_value(), previous_value, rtol=0, atol=1e-12)


def test_output_layer_defaults_to_adamw():
    first, last = (pytensor.shared(np.eye(3), name=name) for name in ("first", "last"))
    cost = ((X @ first @ last) ** 2).sum()

    def find_adamw_params(**arguments):
        names = {variable.name for variable, _ in Muon(cost, [first, last], **arguments)}
        return [p for p in (first, last) if f"v[{p.name}]" in names]

    assert find_adamw_params() == [last]
    assert find_adamw_params(hidden=[last]) == [first]
    with pytest.raises(ValueError, match="hidden contains last: expected only parameters"):
        Muon(cost, first, hidden=[last])
