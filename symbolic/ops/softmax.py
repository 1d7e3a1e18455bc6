"""A softmax over separate tensors, used by both the rewrites and the tangent rules."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable


def normalize_exponential(exponents: Sequence[TensorVariable], index: int) -> TensorVariable:
    """Return exp(exponents[index]) / Σ exp(exponents), in a form that can't overflow."""
    others = [*exponents[:index], *exponents[index + 1 :]]
    log_sum_of_others = others[0] if len(others) == 1 else pt.logaddexp(*others)
    return pt.sigmoid(exponents[index] - log_sum_of_others)
