"""Bop, an optimizer for binary weights, with the equations and symbols of Jialin Lu's post."""

from typing import Annotated

import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.rules.ranges import NotNegative, SearchRange, StrictDecay
from symbolic.updates.bits import Bits
from symbolic.updates.decorator import update_rule
from symbolic.updates.state import format_state_name


@update_rule
def Bop(
    cost: TensorVariable,
    params: Bits,
    gamma: Annotated[StrictDecay, SearchRange(0.99, 0.999999)] = 1 - 1e-5,
    tau: Annotated[NotNegative, SearchRange(1e-9, 1e-5)] = 0.1,
) -> Updates:
    """Return the updates of the binary optimizer (Helwegen et al., 2019), as in Jialin Lu's post.

        m ← γ·m + (1 − γ)·g
        w ← 1 − w   if |m| > τ and (w = 1 and m > 0, or w = 0 and m < 0)

    Args:
        cost: The scalar to minimize, or a list of its gradients.
        params: The shared variables to update. Every element must be 0 or 1.
        gamma: The decay of m. The paper and larq take the rate 1 − γ instead.
        tau: The threshold that |m| must exceed for a flip. A flip doesn't reset m.
    """
    updates = []
    for w, g in zip(params, pytensor.grad(cost, params), strict=True):
        m = pytensor.shared(w.get_value() * 0, name=format_state_name("m", w))
        m_ = gamma * m + (1 - gamma) * g
        flip = (abs(m_) > tau) & ((pt.eq(w, 1) & (m_ > 0)) | (pt.eq(w, 0) & (m_ < 0)))
        updates += [(w, pt.switch(flip, 1 - w, w)), (m, m_)]
    return updates
