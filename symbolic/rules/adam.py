"""Adam."""

from typing import Annotated

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.ranges import Decay, NotNegative, Positive, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import create_state


@update_rule
def Adam(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(1e-5, 0.1)] = 0.001,
    beta1: Annotated[Decay, SearchRange(0.5, 0.98)] = 0.9,
    beta2: Decay = 0.999,
    epsilon: Annotated[Positive, SearchRange(1e-10, 0.01)] = 1e-8,
) -> Updates:
    """Return the updates of Adam (Kingma and Ba, 2015).

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        p ← p − lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ) · m/(√v + ε)

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The learning rate.
        beta1: The decay of the first moment m.
        beta2: The decay of the second moment v.
        epsilon: Added before the bias correction of v, as in Lasagne and Keras. This is the
            paper's ε̂, from the formula before its section 2.1. `AdamW` has the ε of Algorithm 1.
    """
    t = pytensor.shared(0.0, name="t")
    t_ = t + 1
    lr_t = lr * pt.sqrt(1 - beta2**t_) / (1 - beta1**t_)
    updates = [(t, t_)]
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        m, v = create_state(p, "m"), create_state(p, "v")
        m_ = beta1 * m + (1 - beta1) * g
        v_ = beta2 * v + (1 - beta2) * g**2
        updates += [(m, m_), (v, v_), (p, p - lr_t.astype(p.dtype) * m_ / (pt.sqrt(v_) + epsilon))]
    return updates
