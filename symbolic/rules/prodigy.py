"""Prodigy."""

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

_INITIAL_DISTANCE = 1e-6


@update_rule
def Prodigy(
    cost: TensorVariable,
    params: list[SharedVariable],
    lr: Annotated[NotNegative, SearchRange(0.01, 100)] = 1.0,
    beta1: Decay = 0.9,
    beta2: Decay = 0.999,
    epsilon: Positive = 1e-8,
    bias_correction: bool = False,
    total_steps: AtLeastOne | None = None,
) -> Updates:
    """Return the updates of Prodigy (Mishchenko and Defazio, 2024).

    This is Adam with a rate proportional to d, an estimate of the distance to the minimum. With
    γ = lr·d, and d₀ = 1e-6 as the initial d:

        m ← β₁·m + (1 − β₁)·d·g           r ← √β₂·r + γ·d/d₀ · g·(p₀ − p)
        v ← β₂·v + (1 − β₂)·d²·g²         s ← √β₂·s + γ·d/d₀ · g
        d ← max(d, r/‖s‖₁)
        p ← p − γ·m/(√v + d·ε)

    The displacement p₀ − p is accumulated from the steps, so that d grows even while they are too
    small to change p.

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        lr: The multiplier of d.
        beta1: The decay of the first moment m.
        beta2: The decay of the second moment v.
        epsilon: Keeps the denominator positive.
        bias_correction: Whether to multiply γ by √(1 − β₂ᵗ)/(1 − β₁ᵗ).
        total_steps: The step at which a cosine decay of `lr` reaches 0. If None, `lr` is constant.
    """
    if bias_correction not in (True, False):
        raise ValueError(f"bias_correction is {bias_correction!r}: expected True or False.")
    t = pytensor.shared(0.0, name="t")
    r = pytensor.shared(0.0, name="r")
    d = pytensor.shared(_INITIAL_DISTANCE, name="d")
    lr_t = lr if total_steps is None else lr * build_cosine_schedule(t, total_steps, warm_up=0)
    gamma = d * lr_t
    if bias_correction:
        gamma *= pt.sqrt(1 - beta2 ** (t + 1)) / (1 - beta1 ** (t + 1))
    weight = gamma * d / _INITIAL_DISTANCE

    updates = [(t, t + 1)]
    moments = []
    r_ = beta2**0.5 * r
    s_norm = 0
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        # "moved" is the name of the displacement in checkpoints and in recorded state.
        m, v, s, displacement = (create_state(p, name) for name in ("m", "v", "s", "moved"))
        m_ = beta1 * m + (1 - beta1) * d * g
        v_ = beta2 * v + (1 - beta2) * (d * g) ** 2
        s_ = beta2**0.5 * s + weight * g
        r_ += weight * (g * displacement).sum()
        s_norm += abs(s_).sum()
        updates += [(m, m_), (v, v_), (s, s_)]
        moments.append((p, displacement, m_, v_))

    d_ = pt.switch(s_norm > 0, pt.maximum(d, r_ / s_norm), d)
    for p, displacement, m_, v_ in moments:
        step = gamma * m_ / (pt.sqrt(v_) + d_ * epsilon)
        updates += [(displacement, displacement + step), (p, p - step)]
    return [*updates, (r, r_), (d, d_)]
