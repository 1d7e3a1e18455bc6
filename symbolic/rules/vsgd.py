"""Variance-based SGD (vSGD)."""

from typing import Annotated

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.autodiff.curvature import SquaredGradient, compute_squared_gradients
from symbolic.graph.variables import Tensors, Updates, as_list
from symbolic.rules.ranges import AtLeastOne, Positive, SearchRange
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import create_state
from symbolic.updates.surrogate_cost import is_surrogate_cost


@update_rule
def vSGD(
    cost: TensorVariable,
    params: list[SharedVariable],
    curvature: Tensors,
    n0: AtLeastOne = 10,
    C: Annotated[Positive, SearchRange(3, 30000)] | None = 300,
    epsilon: Positive = 1e-9,
    per_pattern: bool = False,
) -> Updates:
    """Return the updates of vSGD (Schaul, Zhang and LeCun, "No More Pesky Learning Rates", 2013).

        τ ← τ + 1, where g is an outlier: (g − ḡ)² > (v̄ − ḡ²)/n
        ḡ, v̄, h̄ ← moving averages of g, g² + ε and |curvature| + ε, at the rate 1/τ
        s = n·ḡ²/(v̄ + (n − 1)·ḡ²)
        p ← p − s/h̄ · g
        τ ← (1 − s)·τ + 1

    After the first `n0` steps, h̄ is raised to at least 1. Schaul's first code had that lower bound,
    and he later dropped it. Without it, the weight of a pixel that is rarely nonzero takes a full
    Newton step on its first sample, and training on MNIST diverges immediately.

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
        curvature: The diagonal of the Hessian for each parameter, as `bbprop` returns it.
        n0: The number of initial steps that only accumulate the averages and leave p unchanged.
        C: The factor by which v̄ and h̄ are then multiplied, so that the steps start small. None is
            the paper's max(1, d/10), for d weights.
        epsilon: Keeps v̄ and h̄ positive.
        per_pattern: If false, a batch is one sample, so n = 1. If true, as in Schaul's code, g² is
            the mean squared gradient of the batch's n examples. On the post's network, that
            mostly diverges.
    """
    curvature = as_list(curvature)
    if len(curvature) != len(params):
        raise ValueError(
            f"curvature has {len(curvature)} item(s) for {len(params)} parameter(s): "
            "expected one for each, as bbprop returns."
        )
    if per_pattern not in (True, False):
        raise ValueError(f"per_pattern is {per_pattern!r}: expected True or False.")
    if per_pattern and is_surrogate_cost(cost):
        raise ValueError("per_pattern needs per-example gradients: pass the cost.")
    if C is None:
        C = max(1.0, sum(p.get_value(borrow=True).size for p in params) / 10)
    grads = pytensor.grad(cost, params)
    if per_pattern:
        squares = compute_squared_gradients(cost, params)
    else:
        squares = [SquaredGradient(g**2, 1) for g in grads]

    t = pytensor.shared(0.0, name="t")
    has_started = t >= n0
    is_starting = ~has_started & (t + 1 >= n0)
    updates = [(t, t + 1)]
    for p, g, (v, n), h in zip(params, grads, squares, curvature, strict=True):
        g_bar, v_bar, h_bar = (create_state(p, name) for name in ("g_bar", "v_bar", "h_bar"))
        tau = create_state(p, "tau", 1.0)
        is_outlier = n * (g - g_bar) ** 2 > v_bar - g_bar**2
        tau_ = tau + (has_started & is_outlier)
        r = 1 / tau_
        g_bar_ = (1 - r) * g_bar + r * g
        v_bar_ = (1 - r) * v_bar + r * (v + epsilon)
        h_bar_ = (1 - r) * h_bar + r * (pt.abs(h).astype(p.dtype) + epsilon)
        # Without the bound, rounding or a C below 1 could make s exceed 1, and so τ fall below 1.
        s = has_started * pt.minimum(n * g_bar_**2 / (v_bar_ + (n - 1) * g_bar_**2), 1)
        updates += [
            (g_bar, g_bar_),
            (v_bar, pt.switch(is_starting, C * v_bar_, v_bar_)),
            (h_bar, pt.switch(is_starting, C * pt.maximum(h_bar_, 1), h_bar_)),
            (p, p - s / h_bar_ * g),
            (tau, (1 - s) * tau_ + 1),
        ]
    return updates
