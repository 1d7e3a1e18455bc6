"""The suite's problems against NumPy. No update rule is run on a held-out problem."""

import numpy as np
import pytensor
import pytest
from pytensor.compile import Mode
from scipy import special, stats

from reproductions.problems.small_models import MODELS
from reproductions.problems.small_models.images import load_mnist_sample
from reproductions.problems.suite import get_suite_problems

PROBLEMS = get_suite_problems(dict.fromkeys(["mnist", "fashion"], load_mnist_sample))


def compile_problem(name):
    """Return a problem's cost function, its weights by name in float64, and its first batch."""
    problem, rng = PROBLEMS[name].build_problem(0), np.random.default_rng(0)
    assert problem.cost.dtype == "float32" and 100 <= len(problem.batches) <= 400
    for p in problem.params:
        if not p.get_value().any():  # a zero bias would hide its omission from the graph
            p.set_value(rng.normal(0, 0.01, p.get_value().shape).astype("float32"))
    cost = pytensor.function(problem.inputs, problem.cost, mode=Mode("py", None))
    return cost, {p.name: p.get_value().astype(float) for p in problem.params}, problem.batches[0]


def apply_dense(weights, name, x):
    return x @ weights[f"{name}.w"] + weights[f"{name}.b"]


def apply_mlp(weights, name, x, depth, activation=np.tanh):
    for i in range(depth):
        x = apply_dense(weights, f"{name}.{i}", activation(x) if i else x)
    return x


@pytest.mark.parametrize(
    "name", [name for name in PROBLEMS if PROBLEMS[name].dataset_name in ("mnist", "fashion")]
)
def test_validation_is_disjoint_from_training(name):
    problem = PROBLEMS[name].build_problem(0)
    training = {image.tobytes() for images, _ in problem.batches for image in images}
    held_out = {image.tobytes() for images, _ in problem.validation_batches for image in images}
    assert len(training) > 4000 and len(held_out) > 800 and training.isdisjoint(held_out)


def test_count_features_have_condition_number():
    rows = np.concatenate(
        [x for x, _ in MODELS["counts"](batch=200, features=4, spread=30).batches]
    )
    assert np.linalg.cond(rows) == pytest.approx(30, rel=0.05)


@pytest.mark.parametrize("name", ["uneven-logistic", "uneven-absolute"])
def test_uneven_features(name):
    cost, weights, (x, y) = compile_problem(name)
    np.testing.assert_allclose(x.std(axis=0), np.logspace(-3, 3, 20), rtol=0.3)
    outputs = x @ weights["slopes"] + weights["intercept"]
    logistic = -special.log_expit(np.where(y, outputs, -outputs))
    expected = logistic if name == "uneven-logistic" else abs(outputs - y)
    assert cost(x, y) == pytest.approx(expected.mean(), rel=1e-5)


def test_mixture_density():
    cost, weights, (hand, angles) = compile_problem("mixture-density")
    h = np.tanh(apply_mlp(weights, "body", hand, 2))
    means, log_scales = (
        apply_dense(weights, name, h).reshape(-1, 6, 2) for name in ("means", "log_scales")
    )
    densities = stats.norm.pdf(angles[:, None], means, np.exp(log_scales)).prod(axis=2)
    likelihood = (special.softmax(apply_dense(weights, "shares", h), axis=1) * densities).sum(
        axis=1
    )
    assert cost(hand, angles) == pytest.approx(-np.log(likelihood).mean(), rel=1e-5)


def test_siamese():
    cost, weights, (pairs, is_same_class) = compile_problem("siamese")
    label = dict(
        zip(
            map(bytes, load_mnist_sample().train_images),
            load_mnist_sample().train_labels,
            strict=True,
        )
    )
    assert [label[bytes(a)] == label[bytes(b)] for a, b in pairs] == list(is_same_class)
    embeddings = apply_mlp(weights, "tower", pairs / 255, 3, lambda x: np.maximum(x, 0))
    distances = np.linalg.norm(embeddings[:, 0] - embeddings[:, 1], axis=1)
    expected = np.where(is_same_class, distances, np.maximum(1 - distances, 0)) ** 2
    assert cost(pairs, is_same_class) == pytest.approx(expected.mean(), rel=1e-3)


def test_graph_network_is_permutation_invariant():
    cost, _, (edges, colours, labels) = compile_problem("graph")
    for node, label in enumerate(labels[0]):
        ends = [
            end for via in np.flatnonzero(edges[0, node]) for end in np.flatnonzero(edges[0, via])
        ]
        assert label == colours[0, ends].sum(axis=0).argmax()
    order, expected = np.random.default_rng(0).permutation(20), cost(edges, colours, labels)
    permuted = colours[:, order], labels[:, order]
    assert cost(edges[:, order][:, :, order], *permuted) == pytest.approx(expected, rel=1e-5)
    assert cost(edges, *permuted) != pytest.approx(expected, rel=1e-3)


def test_burgers_matches_finite_differences():
    cost, weights, (interior, boundary, boundary_values) = compile_problem("physics")

    def u(points):
        return apply_mlp(weights, "u", points, 4)[:, 0]

    h = 1e-4
    dx, dt = h * np.eye(2)
    u_x, u_t = ((u(interior + d) - u(interior - d)) / (2 * h) for d in (dx, dt))
    u_xx = (u(interior + dx) - 2 * u(interior) + u(interior - dx)) / h**2
    expected = (u_t + u(interior) * u_x - 0.03 * u_xx) ** 2 + (u(boundary) - boundary_values) ** 2
    assert cost(interior, boundary, boundary_values) == pytest.approx(expected.mean(), rel=1e-4)


def test_flow_includes_jacobian():
    cost, weights, (points,) = compile_problem("flow")

    def transform(x):
        for i in range(6):
            scale, shift = apply_mlp(weights, str(i), x[:, :1], 3).T
            x = np.stack([x[:, 1] * np.exp(np.tanh(scale)) + shift, x[:, 0]], axis=1)
        return x

    columns = [(transform(points + d) - transform(points - d)) / 2e-6 for d in 1e-6 * np.eye(2)]
    determinants = abs(np.linalg.det(np.stack(columns, axis=2)))
    expected = -(stats.norm.logpdf(transform(points)).sum(axis=1) + np.log(determinants)).mean()
    assert cost(points) == pytest.approx(expected, rel=1e-4)


def test_adding():
    cost, weights, (sequences, sums) = compile_problem("adding")
    marked = sequences[..., 0][sequences[..., 1] == 1].reshape(len(sums), 2)
    np.testing.assert_allclose(marked.sum(axis=1), sums, rtol=1e-6)
    h = np.zeros(32)
    for x in sequences.transpose(1, 0, 2):
        h = np.tanh(apply_dense(weights, "in", x) + h @ weights["recurrent"])
    expected = ((apply_dense(weights, "out", h)[:, 0] - sums) ** 2).mean()
    assert cost(sequences, sums) == pytest.approx(expected, rel=1e-4)


def rectify(x):
    return np.maximum(x, 0)


def test_survival():
    cost, weights, (x, is_event) = compile_problem("survival")
    hazards = np.exp(apply_mlp(weights, "hazard", x, 3, rectify)[:, 0])
    probabilities = [hazards[i] / hazards[: i + 1].sum() for i in np.flatnonzero(is_event)]
    assert cost(x, is_event) == pytest.approx(-np.log(probabilities).mean(), rel=1e-5)


def test_quantiles():
    cost, weights, (x, y) = compile_problem("quantiles")
    errors = y[:, None] - apply_mlp(weights, "quantiles", x, 3, rectify)
    expected = abs(errors) * np.where(errors > 0, [0.1, 0.5, 0.9], [0.9, 0.5, 0.1])
    assert cost(x, y) == pytest.approx(expected.mean(), rel=1e-5)


def test_experts():
    cost, weights, (x, labels) = compile_problem("experts")
    expert_logits = [apply_mlp(weights, f"expert{i}", x, 2, rectify) for i in range(4)]
    logits = np.einsum(
        "be,ebc->bc", special.softmax(apply_dense(weights, "gate", x), axis=1), expert_logits
    )
    log_probabilities = special.log_softmax(logits, axis=1)[range(len(x)), labels]
    assert cost(x, labels) == pytest.approx(-log_probabilities.mean(), rel=1e-5)


def test_diffusion():
    cost, weights, (inputs, noise) = compile_problem("diffusion")
    clean = (inputs[:, :49] - inputs[:, 50:] * noise) / inputs[:, 49:50]
    assert np.median(clean) < -0.9 and abs(clean).max() < 1.01
    predictions = apply_mlp(weights, "denoiser", inputs, 3, lambda h: h * special.expit(h))
    assert cost(inputs, noise) == pytest.approx(((predictions - noise) ** 2).mean(), rel=1e-5)


def test_image_fit():
    cost, weights, (coordinates, values) = compile_problem("image-fit")
    predictions = apply_mlp(
        weights, "body", np.sin(15 * apply_dense(weights, "in", coordinates)), 3, np.sin
    )[:, 0]
    assert cost(coordinates, values) == pytest.approx(
        ((predictions - values) ** 2).mean(), rel=1e-4
    )
