"""Two linear models of features with very different scales, as unnormalised data has.

The scales range from 1e-3 to 1e3, and every feature contributes about equally to the target.
"""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from reproductions.problems.problem import Problem
from reproductions.problems.small_models.layers import LayerBuilder, sample_problem
from symbolic.full_batch.base import Batch

FEATURE_COUNT = 20
BATCH_SIZE = 128
BATCH_COUNT = 200
SCALES = np.geomspace(1e-3, 1e3, FEATURE_COUNT)


def build_logistic_regression(seed: int) -> Problem:
    """Return a logistic regression."""
    return _build_linear_model(
        seed,
        lambda logits, labels: pt.softplus(logits) - labels * logits,
        lambda rng, logits: rng.logistic(logits) > 0,
    )


def build_l1_regression(seed: int) -> Problem:
    """Return a regression whose cost is the mean absolute error. The noise is Laplacian."""
    return _build_linear_model(
        seed,
        lambda predictions, targets: abs(predictions - targets),
        lambda rng, means: rng.laplace(means, 0.1),
    )


def _build_linear_model(
    seed: int,
    compute_costs: Callable[[TensorVariable, TensorVariable], TensorVariable],
    sample_targets: Callable[[np.random.Generator, np.ndarray], np.ndarray],
) -> Problem:
    """Return a linear model with zero initial weights.

    `compute_costs` maps outputs and targets to each example's cost. `sample_targets` samples the
    targets, given the outputs of the true model.
    """
    rng = np.random.default_rng(seed)
    layers = LayerBuilder(rng)
    x, y = pt.fmatrix("features"), pt.fvector("targets")
    slopes = layers.add_parameter("slopes", np.zeros(FEATURE_COUNT))
    cost = compute_costs(x @ slopes + layers.add_parameter("intercept", np.zeros(())), y).mean()
    true_slopes = rng.normal(0, 0.5, FEATURE_COUNT) / SCALES

    def sample_batch() -> Batch:
        rows = rng.normal(0, SCALES, (BATCH_SIZE, FEATURE_COUNT))
        return rows.astype("float32"), sample_targets(rng, rows @ true_slopes).astype("float32")

    return sample_problem(cost, layers, [x, y], BATCH_COUNT, sample_batch)
