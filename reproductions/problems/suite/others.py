"""Six more design problems, from density estimation to a partial differential equation."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

from reproductions.problems.problem import Problem
from reproductions.problems.small_models.images import CLASS_COUNT, PIXEL_COUNT, load_mnist_sample
from reproductions.problems.small_models.layers import (
    EPSILON,
    LayerBuilder,
    sample_problem,
    sparse_cross_entropy,
)
from symbolic.full_batch.base import Batch
from symbolic.network import rectify

LOG_TWO_PI = np.float32(np.log(2 * np.pi))


def build_mixture_density_network(seed: int) -> Problem:
    """Return a mixture density network (Bishop, 1994) for the angles of a two-jointed arm.

    Its input is the hand position, which has two solutions. The cost is the negative log
    likelihood of the angles under a mixture of normal distributions.
    """
    batch_size = 128
    batch_count = 300
    width = 64
    component_count = 6
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    hand, angles = pt.fmatrix("hand"), pt.fmatrix("angles")
    h = pt.tanh(layers.add_mlp("body", hand, [2, width, width], pt.tanh))
    logits = layers.add_dense("shares", h, width, component_count)
    log_weights = pt.special.log_softmax(logits, axis=1)
    shape = (-1, component_count, 2)
    means = layers.add_dense("means", h, width, 2 * component_count).reshape(shape)
    log_scales = layers.add_dense("log_scales", h, width, 2 * component_count).reshape(shape)
    errors = (angles[:, None, :] - means) * pt.exp(-log_scales)
    log_joint = log_weights - (errors**2 / 2 + log_scales).sum(axis=2) - LOG_TWO_PI
    # For any component k, p(angles) = p(angles, k) / p(k | angles).
    log_likelihood = (log_joint - pt.special.log_softmax(log_joint, axis=1)).mean(axis=1)

    def sample_batch() -> Batch:
        shoulder = rng.uniform(-1.5, 1.5, batch_size)
        elbow = rng.uniform(-2.5, 2.5, batch_size)
        position = np.exp(1j * shoulder) + 0.7 * np.exp(1j * (shoulder + elbow))
        observed = rng.normal(np.stack([position.real, position.imag], axis=1), 0.01)
        return observed.astype("float32"), np.stack([shoulder, elbow], axis=1).astype("float32")

    return sample_problem(-log_likelihood.mean(), layers, [hand, angles], batch_count, sample_batch)


def build_siamese_network(seed: int) -> Problem:
    """Return an embedding of the sample of MNIST, learned from pairs of images.

    The cost is the contrastive loss of Hadsell, Chopra and LeCun (2006): the squared distance for
    two images of one digit, and a squared hinge with a margin of 1 for different digits.
    """
    batch_size = 64
    batch_count = 200
    widths = [PIXEL_COUNT, 64, 32, 8]
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    pairs, is_same_class = pt.tensor3("pairs", dtype="uint8"), pt.fvector("is_alike")
    images = pairs.reshape((-1, PIXEL_COUNT)).astype("float32") / np.float32(255)
    embeddings = layers.add_mlp("tower", images, widths, rectify).reshape((-1, 2, widths[-1]))
    squared_distances = ((embeddings[:, 0] - embeddings[:, 1]) ** 2).sum(axis=1)
    margin_violations = rectify(1 - pt.sqrt(squared_distances + EPSILON))
    cost = (is_same_class * squared_distances + (1 - is_same_class) * margin_violations**2).mean()

    def sample_pairs(pixels: np.ndarray, labels: np.ndarray) -> Batch:
        first = rng.integers(CLASS_COUNT, size=batch_size)
        is_same = rng.random(batch_size) < 0.5
        different = (first + rng.integers(1, CLASS_COUNT, batch_size)) % CLASS_COUNT
        pair_labels = np.stack([first, np.where(is_same, first, different)], axis=1)
        class_sizes = np.bincount(labels)
        class_starts = np.cumsum(class_sizes) - class_sizes
        sorted_indices = class_starts[pair_labels] + rng.integers(class_sizes[pair_labels])
        return pixels[np.argsort(labels, kind="stable")[sorted_indices]], is_same.astype("float32")

    sample = load_mnist_sample()
    return sample_problem(
        cost,
        layers,
        [pairs, is_same_class],
        batch_count,
        lambda: sample_pairs(sample.train_images, sample.train_labels),
        lambda: sample_pairs(sample.test_images, sample.test_labels),
    )


def build_graph_network(seed: int) -> Problem:
    """Return a message-passing network that labels the nodes of random graphs.

    A node's label is the most frequent colour at the ends of its walks of length 2, or the first
    in a tie. Each round adds to a node a function of itself and its neighbours' sum.
    """
    batch_size = 16
    batch_count = 200
    node_count = 20
    colour_count = 4
    width = 32
    round_count = 3
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    edges = pt.ftensor3("edges")
    features = pt.ftensor3("colours")
    labels = pt.imatrix("labels")
    h = layers.add_dense("in", features, colour_count, width)
    for i in range(round_count):
        messages = layers.add_linear(f"{i}.neighbours", edges @ h / np.float32(3), width, width)
        h = h + rectify(messages + layers.add_dense(f"{i}.self", h, width, width))
    cost = sparse_cross_entropy(layers.add_dense("out", h, width, colour_count), labels)

    def sample_batch() -> Batch:
        upper = np.triu(rng.random((batch_size, node_count, node_count)) < 0.15, 1)
        adjacency = (upper | upper.transpose(0, 2, 1)).astype("float32")
        colours = rng.integers(colour_count, size=(batch_size, node_count))
        one_hot = np.eye(colour_count, dtype="float32")[colours]
        most_frequent = (adjacency @ adjacency @ one_hot).argmax(axis=2)
        return adjacency, one_hot, most_frequent.astype("int32")

    return sample_problem(cost, layers, [edges, features, labels], batch_count, sample_batch)


def build_burgers_pinn(seed: int) -> Problem:
    """Return a network that is fitted to Burgers' equation, as by Raissi and others (2019).

    The equation is u_t + u·u_x = ν·u_xx for x from −1 to 1 and t from 0 to 1, where u is
    −sin(πx) at t = 0 and is 0 at both ends. The cost is the mean square of the equation's residual
    at interior points, plus that of the error at points of the boundary.
    """
    batch_size = 128
    batch_count = 300
    widths = [2, 32, 32, 32, 1]
    viscosity = np.float32(0.03)
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    interior = pt.fmatrix("inner")
    boundary = pt.fmatrix("boundary")
    boundary_values = pt.fvector("known")
    u = layers.add_mlp("u", interior, widths, pt.tanh)[:, 0]
    du = pytensor.grad(u.sum(), interior)
    u_x = du[:, 0]
    u_t = du[:, 1]
    u_xx = pytensor.grad(u_x.sum(), interior)[:, 0]
    errors = graph_replace(u, {interior: boundary}) - boundary_values
    cost = ((u_t + u * u_x - viscosity * u_xx) ** 2).mean() + (errors**2).mean()

    def sample_batch() -> Batch:
        points = rng.uniform([-1, 0], [1, 1], (2, batch_size, 2))
        interior_points, boundary_points = points.astype("float32")
        boundary_points[: batch_size // 2, 1] = 0
        boundary_points[batch_size // 2 :, 0] = rng.choice([-1, 1], batch_size // 2)
        return interior_points, boundary_points, -np.sin(np.float32(np.pi) * boundary_points[:, 0])

    return sample_problem(
        cost, layers, [interior, boundary, boundary_values], batch_count, sample_batch
    )


def build_normalising_flow(seed: int) -> Problem:
    """Return a density of points on two spirals, from the affine couplings of Real NVP.

    That is the flow of Dinh, Sohl-Dickstein and Bengio (2017). The cost is the negative log
    likelihood.
    """
    batch_size = 128
    batch_count = 300
    width = 32
    coupling_count = 6
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    points = pt.fmatrix("points")
    conditioning = points[:, :1]
    transformed = points[:, 1:]
    log_scales = []
    for i in range(coupling_count):
        scale_and_shift = layers.add_mlp(str(i), conditioning, [1, width, width, 2], pt.tanh)
        log_scales.append(pt.tanh(scale_and_shift[:, :1]))
        transformed = transformed * pt.exp(log_scales[-1]) + scale_and_shift[:, 1:]
        conditioning, transformed = transformed, conditioning
    cost = ((conditioning**2 + transformed**2) / 2 - pt.add(*log_scales)).mean() + LOG_TWO_PI

    def sample_batch() -> Batch:
        angle = 2 * np.pi * np.sqrt(rng.random(batch_size))
        position = rng.choice([-1, 1], batch_size) * angle / 3 * np.exp(1j * angle)
        observed = rng.normal(np.stack([position.real, position.imag], axis=1), 0.08)
        return (observed.astype("float32"),)

    return sample_problem(cost, layers, [points], batch_count, sample_batch)


def build_adding_rnn(seed: int) -> Problem:
    """Return a plain tanh RNN for the adding problem of Hochreiter and Schmidhuber (1997).

    It reads a sequence of numbers, two of which are marked, and finally outputs their sum.
    """
    batch_size = 64
    batch_count = 250
    length = 20
    width = 32
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    sequences, sums = pt.ftensor3("sequences"), pt.fvector("sums")
    projected_inputs = layers.add_dense("in", sequences.transpose(1, 0, 2), 2, width)
    recurrent = layers.add_parameter("recurrent", np.linalg.qr(rng.normal(size=(width, width)))[0])

    def compute_step(x: TensorVariable, h: TensorVariable) -> TensorVariable:
        return pt.tanh(x + h @ recurrent)

    initial_state = pt.zeros((sequences.shape[0], width), "float32")
    states = pytensor.scan(
        compute_step,
        sequences=[projected_inputs],
        outputs_info=[initial_state],
        return_updates=False,
    )
    cost = ((layers.add_dense("out", states[-1], width, 1)[:, 0] - sums) ** 2).mean()

    def sample_batch() -> Batch:
        numbers = rng.random((batch_size, length))
        marks = np.zeros((batch_size, length))
        for offset in 0, length // 2:  # one mark in each half
            marks[np.arange(batch_size), offset + rng.integers(length // 2, size=batch_size)] = 1
        totals = (numbers * marks).sum(axis=1)
        return np.stack([numbers, marks], axis=2).astype("float32"), totals.astype("float32")

    return sample_problem(cost, layers, [sequences, sums], batch_count, sample_batch)
