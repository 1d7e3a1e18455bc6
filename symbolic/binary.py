"""Representations of bits: as bits, by the straight-through estimator, and as logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.ops.random.noise import Noise
from symbolic.updates.hyperparameters import Hyperparameter

INITIAL_TEMPERATURE = 2.5
# The post's relaxations have no ε. This one has an effect only if a probability underflows.
UNDERFLOW_EPSILON = 1e-30


def binarize(w: TensorVariable) -> TensorVariable:
    """Return the straight-through estimator ŵ (Bengio et al., 2013), as in Jialin Lu's post.

        ŵ = 1 if w > 0.5, and 0 otherwise

    The gradient of ŵ passes to `w` unchanged where `w` is in [0, 1], and is zero outside.
    """
    w = pt.as_tensor(w)
    w_hat = (w > 0.5).astype(w.dtype)
    pass_through = pt.where((w >= 0) & (w <= 1), w, 0)
    return w_hat + (pass_through - disconnected_grad(pass_through))


def gumbel_softmax(
    logits: TensorVariable,
    temperature: Hyperparameter,
    noise: Noise | TensorVariable,
    axis: int = -1,
) -> TensorVariable:
    """Return a relaxed one-hot sample along `axis` (Jang et al., 2016; Maddison et al., 2016).

        softmax((logits − log(−log u)) / temperature)

    `noise` is either a `Noise`, which draws a new uniform u at each call, or u itself. u is clipped
    to the open interval (0, 1), where both logarithms are finite.
    """
    logits = pt.as_tensor(logits)
    if isinstance(noise, Noise):
        noise = noise.uniform(tuple(logits.shape))
    limits = np.finfo(logits.dtype)
    u = pt.clip(pt.cast(noise, logits.dtype), limits.tiny, 1 - limits.epsneg)
    gumbel = -pt.log(-pt.log(u))
    return pt.special.softmax((logits + gumbel) / pt.cast(temperature, logits.dtype), axis=axis)


def anneal(temperature: SharedVariable, rate: float = 0.9999, floor: float = 1e-6) -> Updates:
    """Return the update T ← max(rate·T, floor) of `temperature`. `floor` keeps 1/T finite."""
    return [(temperature, pt.maximum(rate * temperature, floor).astype(temperature.dtype))]


class Probabilities(NamedTuple):
    """The probabilities that each element of an array of bits is 0, and that it is 1.

    Both are needed, because a tiny probability can't be recovered from its complement, which
    rounds to 1.
    """

    zero: TensorVariable
    one: TensorVariable

    @classmethod
    def from_bits(cls, bits: TensorVariable) -> Probabilities:
        """Return the probabilities of `bits`, which are floats that equal 0 or 1."""
        return cls(1 - bits, bits)


@dataclass(frozen=True)
class Representation:
    """The parameter that a rule updates in place of an array of bits."""

    # From uniform numbers in [0, 1], one for each element of the parameter, to its initial value.
    initialize: Callable[[np.ndarray], np.ndarray]
    decode: Callable[[TensorVariable], Probabilities]  # from the parameter to its bits
    # What a cost adds to a probability before the logarithm. On bits, an incorrect output has a
    # gradient of 1/ε, and a correct one has a gradient of 1.
    epsilon: float = 1e-7
    is_discrete: bool = False  # whether the rule must keep every element of the parameter at 0 or 1
    has_logits: bool = False  # whether the parameter has a first axis, for the logits of 0 and 1
    # If the cost is of a random sample: from the parameter and a `Noise` to that sample, and the
    # updates to apply at each step.
    sample: Callable[[TensorVariable, Noise], tuple[Probabilities, Updates]] | None = None


def _decode_logits(logits: TensorVariable) -> Probabilities:
    mus = pt.special.softmax(logits, axis=0)
    return Probabilities(mus[0], mus[1])


def _sample_gumbel(logits: TensorVariable, noise: Noise) -> tuple[Probabilities, Updates]:
    temperature = pytensor.shared(np.array(INITIAL_TEMPERATURE), name="temperature")
    sample = gumbel_softmax(logits, temperature, noise, axis=0)
    return Probabilities(sample[0], sample[1]), anneal(temperature)


_RELAXATION = Representation(np.asarray, _decode_logits, UNDERFLOW_EPSILON, has_logits=True)
# By the prefix that selects each in a SPEC, as in `ste+adam`.
REPRESENTATIONS = {
    "bits": Representation(lambda u: u > 0.5, Probabilities.from_bits, is_discrete=True),
    "ste": Representation(lambda u: 0.45 + 0.1 * u, lambda w: Probabilities.from_bits(binarize(w))),
    "relaxed": _RELAXATION,
    "gumbel": replace(_RELAXATION, sample=_sample_gumbel),
}
