"""AdamW, with a warm-up and a cosine schedule."""

from typing import Annotated

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.ranges import AtLeastOne, Decay, NotNegative, Positive, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.hyperparameters import build_cosine_schedule
from symbolic.updates.state import create_state


@update_rule
def AdamW(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(1e-5, 0.1)] = 0.001,
    beta1: Annotated[Decay, SearchRange(0.5, 0.98)] = 0.9,
    beta2: Decay = 0.999,
    epsilon: Positive = 1e-8,
    weight_decay: Annotated[NotNegative, SearchRange(1e-4, 1)] = 0.01,
    warm_up: Decay = 0.05,
    total_steps: AtLeastOne | None = None,
) -> Updates:
    """Return the updates of Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        p ← p − lr_t·(m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + ε) + weight_decay·p)

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The peak of the learning rate lr_t.
        beta1: The decay of the first moment m.
        beta2: The decay of the second moment v.
        epsilon: Added after the bias correction of v, as in PyTorch and Algorithm 1 of Kingma and
            Ba (2015). `Adam` adds it before, so the two differ even with `weight_decay=0`.
        weight_decay: Applies to parameters of two or more axes, so not to biases or gains.
        warm_up: The fraction of `total_steps` over which lr_t rises linearly to `lr`.
        total_steps: The step at which the cosine decay reaches 0. If None, lr_t is always `lr`.
    """
    t = pytensor.shared(0.0, name="t")
    lr_t = lr if total_steps is None else lr * build_cosine_schedule(t, total_steps, warm_up)
    updates = [(t, t + 1)]
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        m, v = create_state(p, "m"), create_state(p, "v")
        m_ = beta1 * m + (1 - beta1) * g
        v_ = beta2 * v + (1 - beta2) * g**2
        m_hat = m_ * (1 / (1 - beta1 ** (t + 1)))
        v_hat = v_ * (1 / (1 - beta2 ** (t + 1)))
        p_decayed = p * (1 - lr_t * weight_decay) if p.ndim > 1 else p
        p_ = p_decayed - lr_t * m_hat / (pt.sqrt(v_hat) + epsilon)
        updates += [(m, m_), (v, v_), (p, p_)]
    return updates
