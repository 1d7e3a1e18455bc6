"""RMSprop, with the statements and symbols of Alec Radford's Theano tutorial."""

from typing import Annotated

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.ranges import Decay, NotNegative, Positive, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import format_state_name


@update_rule
def RMSprop(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(1e-5, 0.1)] = 0.001,
    rho: Decay = 0.9,
    epsilon: Annotated[Positive, SearchRange(1e-10, 0.01)] = 1e-6,
) -> Updates:
    """Return the updates of RMSprop (Tieleman and Hinton, 2012).

        acc ← ρ·acc + (1 − ρ)·g²
        p   ← p − lr·g / √(acc + ε)

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The learning rate.
        rho: The decay of acc, the moving average of the squared gradient.
        epsilon: Added inside the square root, so 1e-6 acts like 1e-3 outside it.
    """
    grads = pytensor.grad(cost=cost, wrt=params)
    updates = []
    for p, g in zip(params, grads, strict=True):
        acc = pytensor.shared(p.get_value() * 0.0, name=format_state_name("acc", p))
        acc_new = rho * acc + (1 - rho) * g**2
        gradient_scaling = pt.sqrt(acc_new + epsilon)
        g = g / gradient_scaling
        updates.append((acc, acc_new))
        updates.append((p, p - lr * g))
    return updates
