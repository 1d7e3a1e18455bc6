"""NoFuss, a rule without hyperparameters: a whitened direction, with a curvature-bounded step."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.nofuss.preconditioning import (
    build_row_scales,
    get_smallest_normal,
    reshape_from_matrix,
    reshape_to_matrix,
    whiten_matrix,
)
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import IterateAverage, create_state, format_state_name
from symbolic.updates.surrogate_cost import require_curvature
from symbolic.updates.update_list import EvaluatedAt, normalize_updates

MAX_NEWTON_STEPS = 4  # the upper bound of η, as a multiple of the Newton step
INITIAL_RATE = 0.1  # the upper bound of η at t = 0, relative to the magnitude of the weights
EPSILON = np.float64(1e-300)


@update_rule
def NoFuss(cost: TensorVariable, params: list[SharedVariable]) -> Updates:
    """Return the updates of NoFuss, which needs no learning rate or run length at any cost scale.

        D ← g/√mean(g²),    m ← 0.8·m + 0.2·D                              (RMSprop, Nesterov)
        d ← a·unit·whiten(0.8·m + 0.2·D)                                   (Shampoo)
        η ← min(4·mean(|g·d|)/mean(|dᵀHd|), 0.1/√(1 + t/100))              (CHF)
        z ← z − η·d,    x ← x + 6·(z − x)/(t + 6),    p ← 0.7·x + 0.3·z    (Schedule-Free)

    `unit` is a scale for each row, and a is the ratio of one parameter's Newton step to that of all
    parameters. The whitening, `unit`, a and η adapt in the first 20 steps and then in every eighth.
    The gradient is taken at p, and the model is evaluated at x: see `use_answer`. docs/findings.md
    has the experiments.

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update.
    """
    require_curvature(cost)
    params = [p for p in params if p.get_value(borrow=True).size]  # an empty array has no RMS
    t = pytensor.shared(0.0, name="t")
    grads = pytensor.grad(cost, params)
    averages = [IterateAverage(p, beta=0.7) for p in params]
    vs = [create_state(p, "v") for p in params]
    vs_ = [_build_next_average(v, g**2, 0.01, t) for v, g in zip(vs, grads, strict=True)]
    multipliers = [pytensor.shared(1.0, name=format_state_name("a", p)) for p in params]

    zs = [average.z for average in averages]
    units, initial_factor, adaptation_updates = build_row_scales(params, zs, vs_, t)
    updates = [(t, t + 1), *zip(vs, vs_, strict=True)]
    directions = []
    for p, g, v_, unit, a in zip(params, grads, vs_, units, multipliers, strict=True):
        D = g / pt.sqrt(v_ + get_smallest_normal(p))
        m = create_state(p, "m")
        m_ = m + 0.2 * (D - m)
        whitened = whiten_matrix(reshape_to_matrix(0.8 * m_ + 0.2 * D), reshape_to_matrix(D - m), p)
        d = whitened.matrix * (a * whitened.gain * unit)[:, None]
        directions.append(reshape_from_matrix(d, p))
        updates.append((m, m_))
        adaptation_updates += whitened.updates

    eta = pytensor.shared(INITIAL_RATE, name="eta")
    scaled_directions = [initial_factor.astype(d.dtype) * d for d in directions]
    adaptation_updates += _build_rate_updates(params, grads, scaled_directions, multipliers, eta, t)
    adapted = dict(normalize_updates(adaptation_updates))
    is_adaptation_step = pt.eq(t % 8, 0) | (t < 20)
    rate, *new_values = pytensor.ifelse(
        is_adaptation_step,
        [adapted[eta] * initial_factor, *adapted.values()],
        [eta, *adapted.keys()],
    )
    updates += zip(adapted, new_values, strict=True)

    evaluation_parameters = {}
    for p, average, d in zip(params, averages, directions, strict=True):
        updates += average.build_updates(step=rate * d, c=6 / (t + 6))
        evaluation_parameters[p] = average.x
    return EvaluatedAt(updates, evaluation_parameters)


def _build_rate_updates(
    params: list[SharedVariable],
    grads: list[TensorVariable],
    directions: list[TensorVariable],
    multipliers: list[SharedVariable],
    eta: SharedVariable,
    t: SharedVariable,
) -> Updates:
    """Return the updates of η, of each multiplier a, and of the mean slopes and curvatures.

    Hd is a finite difference of the gradient over a quarter of a step. Unlike `Rop`, that detects
    the kinks of a piecewise linear cost.
    """
    h = eta / 4
    displaced_params = normalize_updates(
        [(p, p - h.astype(p.dtype) * d) for p, d in zip(params, directions, strict=True)]
    )
    displaced_grads = graph_replace(grads, dict(displaced_params), strict=False)
    slopes, curvatures = {}, {}
    for p, g, g_displaced, d in zip(params, grads, displaced_grads, directions, strict=True):
        gd = pytensor.shared(0.0, name=format_state_name("gd", p))
        dHd = pytensor.shared(0.0, name=format_state_name("dHd", p))
        slopes[gd] = _build_next_average(gd, abs((g * d).sum()), 0.1, t)
        curvature = abs(((g - g_displaced) * d).sum()) / h
        curvatures[dHd] = _build_next_average(dHd, curvature, 0.1, t)

    global_step = _compute_newton_step(sum(slopes.values()), sum(curvatures.values()))
    min_rate = 1 / (t + 1000)  # without it, weights at a kink would stall all the others
    max_rate = INITIAL_RATE / pt.sqrt(1 + t / 100)
    eta_ = pt.clip(MAX_NEWTON_STEPS * global_step, min_rate, max_rate)
    updates = [*slopes.items(), *curvatures.items(), (eta, eta_)]
    for a, gd_, dHd_ in zip(multipliers, slopes.values(), curvatures.values(), strict=True):
        updates.append((a, pt.clip(_compute_newton_step(gd_, dHd_) / global_step, 1 / 4, 4)))
    return updates


def _compute_newton_step(slope: TensorVariable, curvature: TensorVariable) -> TensorVariable:
    """Return `slope`/`curvature`, bounded by 1e6. The result is 1 if both are zero."""
    return (slope + EPSILON) / (curvature + 1e-6 * slope + EPSILON)


def _build_next_average(
    average: SharedVariable, sample: TensorVariable, rate: float, t: SharedVariable
) -> TensorVariable:
    """Return the next `average`: a cumulative mean until 1/(t + 1) < `rate`, then exponential."""
    return average + pt.maximum(rate, 1 / (t + 1)).astype(average.dtype) * (sample - average)
