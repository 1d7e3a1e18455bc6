import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from reproductions.problems.small_models import MODELS
from symbolic import conv2d, max_pool_2d
from symbolic.network import cross_entropy, init_weights, model
from symbolic.updates.hidden_layers import LayerAnalysis

TRANSFORMER_BLOCK = ["0.query.w", "0.key.w", "0.value.w", "0.mix.w", "0.up.w", "0.down.w"]
X = pt.matrix("X")


def find_hidden_names(cost, params):
    return [p.name for p in LayerAnalysis(cost, params).find_hidden_matrices()]


def create_matrices(*names):
    return [pytensor.shared(np.ones((3, 3)), name=name) for name in names]


@pytest.mark.parametrize(
    ("name", "sizes", "expected"),
    [
        (
            "transformer",
            {"length": 3, "width": 4, "heads": 2, "vocabulary": 5, "depth": 1},
            TRANSFORMER_BLOCK,
        ),
        ("lstm", {"length": 3, "width": 4, "vocabulary": 5}, ["input", "recurrent"]),
        ("factorisation", {"users": 3, "items": 4, "width": 2}, []),
        ("counts", {"features": 3}, []),
        ("residual", {"width": 4, "depth": 1}, ["in.w", "0.first.w", "0.second.w"]),
        ("vae", {"width": 4, "latent": 2}, ["encoder.w", "mean.w", "log_variance.w", "decoder.w"]),
    ],
)
def test_small_models(name, sizes, expected):
    problem = MODELS[name](batch=2, steps=1, **sizes)
    assert find_hidden_names(problem.cost, problem.params) == expected


def test_weight_penalty_is_ignored():
    weights = init_weights([4, 3, 3, 2], seed=0, dtype="float64")
    penalty = sum((w**2).sum() + (w.T @ w).sum() for w in weights)
    cost = cross_entropy(model(X, weights), pt.matrix()) + penalty
    assert find_hidden_names(cost, weights) == ["w0", "w1"]


def test_first_convolution_is_not_hidden():
    shapes = [(2, 1, 3, 3), (2, 2, 3, 3), (8, 4), (4, 2)]
    first, second, *dense = weights = init_weights(shapes, seed=0, dtype="float64")
    features = conv2d(max_pool_2d(conv2d(pt.tensor4(), first, "full"), (2, 2)), second)
    assert find_hidden_names(model(features.flatten(2), dense).sum(), weights) == ["w1", "w2"]


def test_tied_embedding_is_not_hidden():
    table, middle = params = create_matrices("table", "middle")
    assert find_hidden_names((table[pt.ivector()] @ middle @ table.T).sum(), params) == ["middle"]


def test_layers_in_scan_and_einsum():
    table, recurrent, head = params = create_matrices("table", "recurrent", "head")

    def step(token, h):
        h = pt.tanh(table[token] + pt.einsum("i,ij->j", h, recurrent))
        return h, h @ head

    _, outputs = pytensor.scan(step, [pt.ivector()], [X[0], None], return_updates=False)
    assert find_hidden_names(outputs.sum(), params) == ["recurrent"]


def test_backward_pass_is_ignored():
    first, last = params = create_matrices("first", "last")
    input_gradient = pytensor.grad((pt.tanh(X @ first) @ last).sum(), X)
    assert find_hidden_names((input_gradient**2).sum(), params) == ["first"]


def test_first_stack_is_hidden():
    stack, last = params = init_weights([(2, 3, 4), (4, 2)], seed=0, dtype="float64")
    assert find_hidden_names((pt.tanh(X @ stack) @ last).sum(), params) == ["w0"]


def test_learned_initial_state_is_not_a_layer():
    initial, recurrent, head = params = create_matrices("initial", "recurrent", "head")
    states = pytensor.scan(
        lambda h: pt.tanh(h @ recurrent), outputs_info=[initial], n_steps=3, return_updates=False
    )
    assert find_hidden_names((states @ head).sum(), params) == ["recurrent"]


def test_single_matrix_is_hidden_unless_it_is_a_layer():
    (w,) = create_matrices("w")
    assert find_hidden_names((X @ w).sum(), [w]) == []
    assert find_hidden_names(((X - w) ** 2).sum(), [w]) == ["w"]
