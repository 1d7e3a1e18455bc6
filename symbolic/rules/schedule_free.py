"""Schedule-Free Adam."""

from typing import Annotated

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.ranges import Decay, NotNegative, Positive, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import IterateAverage, create_state
from symbolic.updates.update_list import EvaluatedAt


@update_rule
def ScheduleFree(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(2.5e-5, 0.25)] = 0.0025,
    beta1: Annotated[Decay, SearchRange(0.5, 0.98)] = 0.9,
    beta2: Decay = 0.999,
    epsilon: Positive = 1e-8,
    warm_up_steps: NotNegative = 100,
) -> Updates:
    """Return the updates of Schedule-Free Adam (Defazio et al., 2024).

        γ = lr·min(1, t/warm_up_steps)
        v ← β₂·v + (1 − β₂)·g²
        z ← z − γ·g/(√(v/(1 − β₂ᵗ)) + ε)
        x ← x + (z − x)·γ²/Σγ²
        p ← β₁·x + (1 − β₁)·z

    The gradient is taken at p, and the model is evaluated at x: see `use_answer`.

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The learning rate after the warm-up.
        beta1: The weight of the average x in p.
        beta2: The decay of the second moment v.
        epsilon: Keeps the denominator positive.
        warm_up_steps: The length of the warm-up in steps, so that the rule needs no run length.
    """
    t = pytensor.shared(0.0, name="t")
    total_weight = pytensor.shared(0.0, name="total_weight")
    warm_up_factor = pt.minimum(1, (t + 1) / pt.maximum(warm_up_steps, 1))
    total_weight_ = total_weight + warm_up_factor**2
    updates = [(t, t + 1), (total_weight, total_weight_)]
    evaluation_parameters = {}
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        v = create_state(p, "v")
        average = IterateAverage(p, beta1)
        v_ = beta2 * v + (1 - beta2) * g**2
        step = lr * warm_up_factor * g / (pt.sqrt(v_ / (1 - beta2 ** (t + 1))) + epsilon)
        updates += [(v, v_), *average.build_updates(step, c=warm_up_factor**2 / total_weight_)]
        evaluation_parameters[p] = average.x
    return EvaluatedAt(updates, evaluation_parameters)
