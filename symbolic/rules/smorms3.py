"""Simon Funk's two rules with an adaptive memory length for each weight: 23mem and SMORMS3."""

from collections.abc import Callable
from typing import Annotated

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.ranges import NotNegative, Positive, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import create_state


@update_rule
def mem23(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(1e-4, 1)] = 0.01,
    epsilon: Positive = 1e-16,
) -> Updates:
    """Return the updates of Simon Funk's 23mem.

        r   = 1/(mem + 1)
        mG  ← (1 − r)·mG + r·g
        mG2 ← (1 − r)·mG2 + r·g²
        x   = mG²/(mG2 + ε)
        p   ← p − lr·x·g/(√mG2 + ε)
        mem ← 1 + mem·(1 − x)

    This is a reconstruction: his post gives only the rate, mean(g)²/mean(g²)^1.5.

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The learning rate, which is multiplied by x.
        epsilon: Keeps the denominators positive.
    """
    return _build_adaptive_memory_updates(cost, params, epsilon, build_rate=lambda x: lr * x)


@update_rule
def SMORMS3(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(1e-5, 0.1)] = 0.001,
    epsilon: Positive = 1e-16,
) -> Updates:
    """Return the updates of SMORMS3 (Simon Funk, 20 April 2015).

    The equations are those of `mem23`, with min(lr, x) in place of lr·x.

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The upper bound of the learning rate.
        epsilon: Keeps the denominators positive.
    """
    return _build_adaptive_memory_updates(
        cost, params, epsilon, build_rate=lambda x: pt.minimum(lr, x)
    )


def _build_adaptive_memory_updates(
    cost: TensorVariable,
    params: list[SharedVariable],
    epsilon: Positive,
    build_rate: Callable[[TensorVariable], TensorVariable],
) -> Updates:
    """Return the updates of `mem23`, with `build_rate(x)` in place of lr·x."""
    updates = []
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        mem = create_state(p, "mem", 1.0)
        mG, mG2 = create_state(p, "mG"), create_state(p, "mG2")
        r = 1 / (mem + 1)
        mG_ = (1 - r) * mG + r * g
        mG2_ = (1 - r) * mG2 + r * g**2
        x = mG_**2 / (mG2_ + epsilon)
        updates += [
            (mG, mG_),
            (mG2, mG2_),
            (p, p - build_rate(x) * g / (pt.sqrt(mG2_) + epsilon)),
            (mem, 1 + mem * (1 - x)),
        ]
    return updates
