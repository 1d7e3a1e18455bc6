"""The small models, against float64 NumPy and SciPy."""

import numpy as np
import pytensor
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph import ancestors
from scipy import special, stats

from reproductions.problems.small_models import MODELS
from symbolic import Noise

PYTHON_MODE = Mode("py", None)  # It compiles nothing, which at these sizes is quickest.
SIZES = {
    "transformer": {"batch": 3, "length": 5, "width": 6, "heads": 2, "vocabulary": 7},
    "lstm": {"batch": 3, "length": 5, "width": 4, "vocabulary": 7},
    "factorisation": {"batch": 16, "users": 5, "items": 4, "width": 3},
    "counts": {"batch": 32, "features": 3},
    "residual": {"batch": 16, "width": 6, "depth": 2},
    "vae": {"batch": 4, "width": 6, "latent": 3},
}


def apply_dense(w, name, x):
    return x @ w[f"{name}.w"] + w[f"{name}.b"]


def apply_normalization(w, name, x, axis):
    deviation = np.sqrt(x.var(axis, keepdims=True) + 1e-5)
    return w[f"{name}.gain"] * (x - x.mean(axis, keepdims=True)) / deviation + w[f"{name}.b"]


def compute_cross_entropy(logits, label):
    return special.logsumexp(logits) - logits[label]


def compute_transformer_cost(w, tokens, targets):
    costs = []
    for row, labels in zip(tokens, targets, strict=True):
        h = w["tokens"][row] + w["positions"][: len(row)]
        for i in range(2):
            x = apply_normalization(w, f"{i}.norm1", h, 1)
            q, k, v = (x @ w[f"{i}.{role}.w"] for role in ("query", "key", "value"))
            attended = np.zeros_like(h)
            for t in range(len(row)):
                for head in slice(0, 3), slice(3, 6):
                    attention_weights = special.softmax(k[: t + 1, head] @ q[t, head] / np.sqrt(3))
                    attended[t, head] = attention_weights @ v[: t + 1, head]
            h = h + apply_dense(w, f"{i}.mix", attended)
            x = apply_dense(w, f"{i}.up", apply_normalization(w, f"{i}.norm2", h, 1))
            h = h + apply_dense(w, f"{i}.down", x * stats.norm.cdf(x))
        costs += map(
            compute_cross_entropy,
            apply_dense(w, "out", apply_normalization(w, "norm", h, 1)),
            labels,
            strict=True,
        )
    return np.mean(costs)


def compute_lstm_cost(w, tokens, targets):
    costs = []
    for row, labels in zip(tokens, targets, strict=True):
        h = cell = np.zeros(4)
        for token, label in zip(row, labels, strict=True):
            gates = w["tokens"][token] @ w["input"] + h @ w["recurrent"] + w["bias"]
            input_gate, forget_gate, candidate, output_gate = gates.reshape(4, -1)
            cell = special.expit(forget_gate) * cell + special.expit(input_gate) * np.tanh(
                candidate
            )
            h = special.expit(output_gate) * np.tanh(cell)
            costs.append(compute_cross_entropy(apply_dense(w, "out", h), label))
    return np.mean(costs)


def compute_factorisation_cost(w, user, item, rating):
    table = w["users"] @ w["items"].T + w["users.b"][:, None] + w["items.b"] + w["offset"]
    penalty = 0.01 * (np.sum(w["users"][user] ** 2) + np.sum(w["items"][item] ** 2))
    return (np.sum((table[user, item] - rating) ** 2) + penalty) / len(rating)


def compute_counts_cost(w, x, y):
    mean, r = np.exp(x @ w["slopes"] + w["intercept"]), np.exp(w["log_dispersion"])
    return -stats.nbinom.logpmf(y, r, r / (r + mean)).mean()


def compute_residual_cost(w, images, labels):
    h = apply_dense(w, "in", images).clip(0)
    for i in range(2):
        inner = apply_normalization(w, f"{i}.first", h @ w[f"{i}.first.w"], 0).clip(0)
        h = (h + apply_normalization(w, f"{i}.second", inner @ w[f"{i}.second.w"], 0)).clip(0)
    return np.mean(list(map(compute_cross_entropy, apply_dense(w, "out", h), labels, strict=True)))


def compute_vae_cost(w, images):
    h = apply_dense(w, "encoder", images).clip(0)
    mean, deviation = apply_dense(w, "mean", h), np.exp(apply_dense(w, "log_variance", h) / 2)
    noise = Noise(0)
    u, v = (noise.uniform(mean.shape).eval(mode=PYTHON_MODE) for _ in range(2))
    z = mean + deviation * np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * np.pi * v)
    logits = apply_dense(w, "out", apply_dense(w, "decoder", z).clip(0))
    likelihood = images * special.log_expit(logits) + (1 - images) * special.log_expit(-logits)
    divergence = (mean**2 + deviation**2 - 1) / 2 - np.log(deviation)
    return (divergence.sum() - likelihood.sum()) / len(images)


REFERENCES = {
    "transformer": compute_transformer_cost,
    "lstm": compute_lstm_cost,
    "factorisation": compute_factorisation_cost,
    "counts": compute_counts_cost,
    "residual": compute_residual_cost,
    "vae": compute_vae_cost,
}


def perturb_weights(problem):
    """Add noise to every weight, so that no bias is 0 and no gain is 1. Return them by name."""
    rng = np.random.default_rng(1)
    for p in problem.params:
        value = p.get_value()
        p.set_value(np.asarray(value + rng.normal(0, 0.1, value.shape), "float32"))
    return {p.name: p.get_value().astype("float64") for p in problem.params}


@pytest.mark.parametrize("name", MODELS)
def test_cost_matches_reference(name):
    problem = MODELS[name](**SIZES[name], steps=1)
    weights = perturb_weights(problem)
    compute_cost = pytensor.function(problem.inputs, problem.cost, mode=PYTHON_MODE)
    batches = list(problem.batches)
    if "length" in SIZES[name]:  # sequences may be truncated
        batches += [[array[:, :length] for array in batches[0]] for length in range(1, 5)]
    for batch in batches:
        assert compute_cost(*batch) == pytest.approx(REFERENCES[name](weights, *batch), rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_float32_gradient_lowers_validation_cost(name):
    problem = MODELS[name](**SIZES[name], steps=40)
    gradients = pytensor.grad(problem.cost, problem.params)
    variables = ancestors([problem.cost, *gradients])
    doubles = [v for v in variables if getattr(v, "dtype", None) == "float64"]
    assert problem.cost.dtype == "float32"
    assert [v for v in doubles if not all(v.broadcastable)] == []

    compute_cost = pytensor.function(problem.inputs, problem.cost, mode=PYTHON_MODE)
    compute_gradients = pytensor.function(problem.inputs, gradients, mode=PYTHON_MODE)
    before = np.mean([compute_cost(*batch) for batch in problem.validation_batches])
    momenta = [0] * len(gradients)
    for batch in problem.batches:  # sign descent with momentum, in NumPy to keep the graph small
        momenta = [0.8 * m + g for m, g in zip(momenta, compute_gradients(*batch), strict=True)]
        for p, m in zip(problem.params, momenta, strict=True):
            p.set_value(np.asarray(p.get_value() - 0.02 * np.sign(m), "float32"))
    after = np.mean([compute_cost(*batch) for batch in problem.validation_batches])
    assert after < 0.9 * before


@pytest.mark.parametrize("name", MODELS)
def test_seed_determines_weights_and_batches(name):
    def collect_values(seed):
        problem = MODELS[name](**SIZES[name], steps=1, seed=seed)
        arrays = [*(p.get_value() for p in problem.params), *problem.batches[0]]
        return np.concatenate(arrays, axis=None)

    values = collect_values(1)
    assert np.array_equal(values, collect_values(1))
    assert not np.array_equal(values, collect_values(2))


def test_heads_must_divide_width():
    with pytest.raises(ValueError, match="multiple of the 4 heads"):
        MODELS["transformer"](**SIZES["transformer"] | {"heads": 4})
