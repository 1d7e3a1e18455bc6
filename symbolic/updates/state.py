"""The state variables that a rule keeps for each parameter."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.tensor import TensorVariable

from symbolic.graph.variables import Updates
from symbolic.updates.hyperparameters import Hyperparameter


def create_state(p: SharedVariable, name: str, fill: float = 0.0) -> SharedVariable:
    """Return a new shared variable with the shape and dtype of `p`, initialized to `fill`."""
    return pytensor.shared(np.full_like(p.get_value(), fill), name=format_state_name(name, p))


def format_state_name(name: str, p: SharedVariable) -> str:
    """Return the full name of the state `name` of parameter `p`, such as `acc[w_h]`."""
    return f"{name}[{p.name}]" if p.name else name


class IterateAverage:
    """Schedule-Free's iterate z and its average x, for the parameter p = β·x + (1 − β)·z.

    The state is the offset x − p, and the last value that the rule assigned to p. An element of p
    that differs from that value has been assigned by the caller, and restarts with x = z = p. If
    its offset were kept, a projection after every step would make the offset grow without bound.
    """

    def __init__(self, p: SharedVariable, beta: Hyperparameter) -> None:
        self._p = p
        self._beta = beta
        self._last_p = create_state(p, "last_p")
        self._stored_offset = create_state(p, "x_offset")
        self._offset = pt.switch(pt.eq(p, self._last_p), self._stored_offset, 0)
        self.x = p + self._offset
        # NoFuss reads z only inside an `ifelse`. Reusing the comparison above for z would add a
        # kernel call to every step.
        stored_z = p - beta / (1 - beta) * self._stored_offset
        self.z = pt.switch(pt.neq(p, self._last_p), p, stored_z)

    def build_updates(self, step: TensorVariable, c: TensorVariable) -> Updates:
        """Return the updates equivalent to z ← z − step, followed by x ← x + c·(z − x)."""
        p, beta = self._p, self._beta
        offset = self._offset + (1 - beta) * step  # (1 − β)·(x − z), between the two assignments
        p_ = p - ((1 - beta) * step + c * beta / (1 - beta) * offset)
        return [(self._stored_offset, (1 - c) * offset), (self._last_p, p_), (p, p_)]
