"""The damped quadratic model of Hessian-free descent, minimized by conjugate gradients (CG)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode
from pytensor.tensor import TensorVariable

from symbolic.updates import blocks
from symbolic.updates.blocks import Blocks, BlockUpdates, flatten_updates

WARM_START_DECAY = 0.95
PRECONDITIONER_POWER = 0.75
MIN_PROGRESS = 0.0005
SAVED_ITERATIONS = frozenset(math.ceil(5 * 1.3**j) for j in range(50))


class Iterate(NamedTuple):
    """A point of the CG iteration, and its value in the model."""

    p: list[np.ndarray]
    phi: float


class QuadraticModel:
    """The model φ(p) = g·p + ½·p·(G + λI)·p, whose vectors are shared variables shaped like `p`.

    The caller sets the gradient `g` and the Fisher diagonal `F`, and supplies the products with G.
    M is the preconditioner, r is the residual, y = r/M, and s is the search direction.
    """

    def __init__(self, p: Blocks, mode: Mode | str | None) -> None:
        names = "g", "F", "M", "r", "s", "Gs"
        g, F, M, r, s, Gs = (blocks.shared(p.get_value() * 0.0, name) for name in names)
        self.p, self.g, self.F, self.s, self.Gs = p, g, F, s, Gs
        damping, ry = pt.dscalars("damping", "ry")

        def compile_function(
            inputs: list[TensorVariable],
            outputs: list[TensorVariable],
            updates: BlockUpdates,
        ) -> Callable[..., list[float]]:
            function = pytensor.function(inputs, outputs, mode, flatten_updates(updates))
            return lambda *values: list(map(float, function(*values)))

        s_ = p * pt.constant(WARM_START_DECAY)
        self._set_warm_start = compile_function([], [s_.dot(s_)], [(s, s_), (Gs, s_ * 0.0)])

        M_ = (F + damping) ** PRECONDITIONER_POWER
        r_ = (g + Gs + s * damping) * -1.0
        y = r_ / M_
        machine_epsilon = float(np.finfo(g.dot(g).dtype).eps)
        rounding_error = machine_epsilon**2 * g.dot(g / M_).astype("float64")
        outputs = [r_.dot(y), s.dot(g - r_) / 2, rounding_error]
        updates = [(M, M_), (p, s), (r, r_), (s, y)]
        self._initialize_residual = compile_function([damping], outputs, updates)

        As = Gs + s * damping
        sAs = s.dot(As)
        alpha = pt.switch((sAs > 0) & (sAs < np.inf), ry / sAs, 0)
        r_ = r - As * alpha
        y = r_ / M
        ry_ = r_.dot(y)
        updates = [(p, p + s * alpha), (r, r_), (s, y + s * (ry_ / ry))]
        self._run_cg_iteration = compile_function([damping, ry], [alpha, ry_], updates)

    def copy_iterate(self, phi: float) -> Iterate:
        """Return a copy of the current `p`, paired with `phi`."""
        return Iterate(self.p.get_value().parts, phi)

    def minimize(
        self, compute_product: Callable[[], object], damping: float, max_iterations: int
    ) -> tuple[list[Iterate], float]:
        """Minimize φ in place in `p`. Return the CG iterates numbered ⌈5·1.3ʲ⌉, and the final φ.

        CG starts from 0.95 times the current `p`. It stops at iteration i if φ has decreased by a
        fraction below 0.0005·k over the last k = max(10, ⌈i/10⌉) iterations, or if the residual has
        reached rounding error, when further products would be wasted.

        Args:
            compute_product: A function that sets `Gs` to G·s.
            damping: λ.
            max_iterations: The maximum number of iterations.
        """
        (start_squared_norm,) = self._set_warm_start()
        if start_squared_norm:
            compute_product()
        ry, initial_phi, rounding_error = self._initialize_residual(damping)
        phi = [initial_phi]
        iterates = []
        for i in range(1, max_iterations + 1):
            if not ry > rounding_error:
                break
            if i - 1 in SAVED_ITERATIONS:
                iterates.append(self.copy_iterate(phi[-1]))
            compute_product()
            alpha, next_ry = self._run_cg_iteration(damping, ry)
            if not alpha:
                break
            phi.append(phi[-1] - alpha * ry / 2)
            ry = next_ry
            k = max(10, math.ceil(i / 10))
            if i > k and phi[i] < 0 and (phi[i] - phi[i - k]) / phi[i] < MIN_PROGRESS * k:
                break
        return iterates, phi[-1]
