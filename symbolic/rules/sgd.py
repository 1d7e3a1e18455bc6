"""Stochastic gradient descent with momentum."""

from typing import Annotated

import pytensor
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.ranges import Decay, NotNegative, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import create_state


@update_rule
def SGD(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(0.001, 10)] = 0.1,
    momentum: Annotated[Decay, SearchRange(0.5, 0.98)] = 0.0,
) -> Updates:
    """Return the updates of gradient descent with momentum (Polyak, 1964).

        v ← momentum·v − lr·g
        p ← p + v

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The learning rate.
        momentum: The decay of the velocity v. 0 gives plain gradient descent.
    """
    updates = []
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        v = create_state(p, "v")
        v_ = momentum * v - lr * g
        updates += [(v, v_), (p, p + v_)]
    return updates
