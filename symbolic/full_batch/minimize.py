"""Nonlinear conjugate gradients, after Carl Edward Rasmussen's `minimize` (2006)."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode
from pytensor.tensor import TensorVariable

from symbolic.full_batch.base import (
    MAX_FAILURES,
    Batch,
    FullBatchMethod,
    compute_dot_product,
    count_examples,
)
from symbolic.full_batch.line_search import (
    MAX_TRIALS,
    Trial,
    choose_next_step,
    satisfies_wolfe_conditions,
)
from symbolic.graph.variables import Tensors

MAX_STEP_RATIO = 10.0


class Minimize(FullBatchMethod):
    """Polak-Ribière conjugate gradients with a Wolfe line search, at one evaluation per epoch.

    The first direction s is −g, with an initial step of 1/(1 + ‖g‖²). After an accepted step,

        s ← −g + s·(g − g_old)·g / ‖g_old‖²        (or −g, if that is not a descent direction)

    and the next initial step is the accepted step times min(10, old slope/new slope). A line search
    fails after 20 rejected trials, and the method restarts from the best point. It stops after two
    consecutive failures, which soon occur under dropout, or when the gradient vanishes.

    `epoch` returns the cost of the point that it evaluated, and sets `params` to the best point.

    Args:
        cost: The scalar to minimize.
        params: The shared variables to update.
        inputs: The symbolic inputs of `cost`.
        mode: The compilation mode. None is `fast_mode()`.
    """

    def __init__(
        self,
        cost: TensorVariable,
        params: Tensors,
        inputs: Tensors = (),
        mode: Mode | str | None = None,
    ) -> None:
        super().__init__(cost, params, inputs, mode)
        self._best_cost = self._add_state("best_cost", math.inf)
        self._best_gradient = self._add_state("best_gradient", self._create_zero_vector())
        self._origin = self._add_state("origin", self._create_zero_vector())
        self._origin_gradient = self._add_state("origin_gradient", self._create_zero_vector())
        self._direction = self._add_state("direction", self._create_zero_vector())
        self._next_step = self._add_state("step", 0.0)
        self._trials = self._add_state("trials", np.zeros((1 + MAX_TRIALS, 3)))  # origin first
        self._trial_count = self._add_state("tried", 0)  # the number of valid rows in `_trials`

    def _compile_functions(self) -> None:
        batch_weight = pt.scalar(dtype=self.cost.dtype)
        grads = pytensor.grad(batch_weight * self.cost, self.params)
        self._evaluate_batch = self._compile_batch_function([batch_weight], [self.cost, *grads])

    def _restart_search(self) -> None:
        self._trial_count.set_value(0)

    def _run_epoch(self, batches: Sequence[Batch]) -> float:
        if self._has_failed():
            return float(self._best_cost.get_value())
        trial_count = int(self._trial_count.get_value())
        step = float(self._next_step.get_value())
        direction = self._direction.get_value(borrow=True)
        point = best_point = self._get_position()
        if trial_count:
            point = self._origin.get_value(borrow=True) + step * direction
        self._set_position(point)
        try:
            cost, gradient = self._compute_cost_and_gradient(batches)
            trial = Trial(step, cost, compute_dot_product(gradient, direction))
            if not all(map(math.isfinite, trial)):
                trial = Trial(step, math.nan, math.nan)
            if not trial_count or trial.cost < self._best_cost.get_value():
                best_point = point
                self._best_cost.set_value(cost)
                self._best_gradient.set_value(gradient)
        finally:
            self._set_position(best_point)

        if not trial_count:
            self._start_steepest_descent(best_point)
            return cost
        start, *trials = (Trial(*row) for row in self._trials.get_value()[:trial_count].tolist())
        if satisfies_wolfe_conditions(start, trial):
            self._consecutive_failures.set_value(0)
            self._start_conjugate_direction(point, gradient, start, trial)
        elif trial_count < MAX_TRIALS:
            self._record_trial(trial_count, trial, choose_next_step(start, [*trials, trial]))
        else:
            self._consecutive_failures.set_value(self._consecutive_failures.get_value() + 1)
            self._start_steepest_descent(best_point)
        return cost

    def _compute_cost_and_gradient(self, batches: Sequence[Batch]) -> tuple[float, np.ndarray]:
        """Return the cost and the flat gradient, as means over all examples in `batches`."""
        example_count = sum(map(count_examples, batches))
        mean_cost = 0.0
        gradient = self._create_zero_vector()
        gradient_parts = self._split_vector(gradient)
        for batch in batches:
            weight = count_examples(batch) / example_count
            cost, *grads = self._evaluate_batch(*batch, np.asarray(weight, self.cost.dtype))
            mean_cost += weight * float(cost)
            for part, g in zip(gradient_parts, grads, strict=True):
                part += np.asarray(g)  # the graph has already applied the weight
        return mean_cost, gradient

    def _start_steepest_descent(self, best_point: np.ndarray) -> None:
        """Start a line search from `best_point`, along its negative gradient."""
        g = self._best_gradient.get_value()
        gg = compute_dot_product(g, g)
        start = Trial(0, self._best_cost.get_value(), -gg)
        self._start_line_search(best_point, g, -g, start, 1 / (1 + gg))

    def _start_conjugate_direction(
        self, point: np.ndarray, g: np.ndarray, start: Trial, accepted: Trial
    ) -> None:
        """Start a line search from the accepted `point`, along the Polak-Ribière direction."""
        g_old = self._origin_gradient.get_value(borrow=True)
        beta = compute_dot_product(g - g_old, g) / compute_dot_product(g_old, g_old)
        s = beta * self._direction.get_value(borrow=True) - g
        slope = compute_dot_product(g, s)
        if not slope < 0:
            s, slope = -g, -compute_dot_product(g, g)
        step = accepted.step * min(MAX_STEP_RATIO, start.slope / slope if slope else math.inf)
        self._start_line_search(point, g, s, Trial(0, accepted.cost, slope), step)

    def _start_line_search(
        self, origin: np.ndarray, g: np.ndarray, s: np.ndarray, start: Trial, step: float
    ) -> None:
        """Start a line search from `origin` along `s`.

        The method fails if `g` is 0, or if ‖g‖² or the cost is not finite.
        """
        self._origin.set_value(origin, borrow=True)
        self._origin_gradient.set_value(g, borrow=True)
        self._direction.set_value(s, borrow=True)
        self._record_trial(0, start, step)
        if not (math.isfinite(start.cost) and 0 < compute_dot_product(g, g) < math.inf):
            self._consecutive_failures.set_value(MAX_FAILURES)

    def _record_trial(self, index: int, trial: Trial, next_step: float) -> None:
        """Store `trial` as the last of the line search, and `next_step` for the next epoch."""
        trials = self._trials.get_value()
        trials[index] = trial
        self._trials.set_value(trials)
        self._trial_count.set_value(index + 1)
        self._next_step.set_value(next_step)


def minimize(
    cost: TensorVariable,
    params: Tensors,
    inputs: Tensors = (),
    batches: Sequence[Batch] = ((),),
    *,
    evaluations: int = 100,
    mode: Mode | str | None = None,
) -> list[float]:
    """Set `params` to the best point that `Minimize` finds, and return each evaluation's cost.

    Each evaluation is a pass over `batches`. The list is shorter than `evaluations` if the method
    stops early. The other arguments are those of `Minimize`.
    """
    if not isinstance(evaluations, Integral) or evaluations < 1:
        raise ValueError(f"evaluations is {evaluations!r}: expected a positive integer.")
    method = Minimize(cost, params, inputs, mode)
    costs: list[float] = []
    while len(costs) < evaluations and not method.stopped:
        costs.append(method.epoch(batches))
    return costs
