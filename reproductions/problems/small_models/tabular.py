"""Two models of tabular data. The data of each is sampled from a model of the same form."""

import numpy as np
import pytensor.tensor as pt

from reproductions.problems.problem import Problem
from reproductions.problems.small_models.layers import LayerBuilder, sample_problem
from symbolic.full_batch.base import Batch

L2_PENALTY = np.float32(0.01)  # on the squared norms of the embeddings that a rating uses
TRUE_RANK = 4
TRUE_DISPERSION = 3


def build_factorisation(
    *, batch: int, users: int, items: int, width: int, steps: int = 100, seed: int = 0
) -> Problem:
    """Return a model of ratings: the product of a user's and an item's embeddings, plus biases."""
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    user = pt.ivector("user")
    item = pt.ivector("item")
    rating = pt.fvector("rating")
    user_factors = layers.add_normal_parameter("users", (users, width), 0.1)[user]
    item_factors = layers.add_normal_parameter("items", (items, width), 0.1)[item]
    user_bias = layers.add_parameter("users.b", np.zeros(users))[user]
    item_bias = layers.add_parameter("items.b", np.zeros(items))[item]
    offset = layers.add_parameter("offset", np.zeros(()))
    predicted = (user_factors * item_factors).sum(axis=1) + user_bias + item_bias + offset
    squared_norms = (user_factors**2 + item_factors**2).sum(axis=1)
    cost = ((predicted - rating) ** 2 + L2_PENALTY * squared_norms).mean()

    true_user_factors = rng.normal(0, 0.7, (users, TRUE_RANK))
    true_item_factors = rng.normal(0, 0.7, (items, TRUE_RANK))
    true_user_bias = rng.normal(0, 0.5, users)
    true_item_bias = rng.normal(0, 0.5, items)

    def sample_batch() -> Batch:
        user_ids = rng.integers(users, size=batch, dtype="int32")
        item_ids = rng.integers(items, size=batch, dtype="int32")
        affinity = (true_user_factors[user_ids] * true_item_factors[item_ids]).sum(axis=1)
        means = 0.5 + affinity + true_user_bias[user_ids] + true_item_bias[item_ids]
        return user_ids, item_ids, rng.normal(means, 0.1).astype("float32")

    return sample_problem(cost, layers, [user, item, rating], steps, sample_batch)


def build_count_regression(
    *, batch: int, features: int, spread: float = 1, steps: int = 100, seed: int = 0
) -> Problem:
    """Return a negative binomial regression with a log link and a learned dispersion r.

    A count whose mean is μ has the variance μ + μ²/r. The cost is the mean negative log likelihood.
    With a `spread` above 1 the features are correlated, as real ones are: it is the ratio of
    their largest principal standard deviation to their smallest.
    """
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    x, y = pt.fmatrix("features"), pt.fvector("counts")
    slopes = layers.add_normal_parameter("slopes", (features,), 0.01)
    log_mean = x @ slopes + layers.add_parameter("intercept", np.zeros(()))
    log_r = layers.add_parameter("log_dispersion", np.zeros(()))
    r = pt.exp(log_r)
    log_total = pt.log(r + pt.exp(log_mean))
    log_coefficient = pt.gammaln(y + r) - pt.gammaln(r) - pt.gammaln(y + 1)
    cost = -(log_coefficient + r * (log_r - log_total) + y * (log_mean - log_total)).mean()

    true_slopes = rng.normal(0, 0.7 * features**-0.5, features).astype("float32")
    rotation, _ = np.linalg.qr(np.random.default_rng([seed, 1]).normal(size=(features, features)))
    mixing = (np.geomspace(1, 1 / spread, features)[:, None] * rotation).astype("float32")

    def sample_batch() -> Batch:
        rows = rng.standard_normal((batch, features), dtype="float32")
        means = np.exp(1 + rows @ true_slopes)
        counts = rng.negative_binomial(TRUE_DISPERSION, TRUE_DISPERSION / (TRUE_DISPERSION + means))
        return rows if spread == 1 else rows @ mixing, counts.astype("float32")

    return sample_problem(cost, layers, [x, y], steps, sample_batch)
