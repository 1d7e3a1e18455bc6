"""Hessian-free descent (James Martens, "Deep learning via Hessian-free optimization", 2010)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode, SharedVariable
from pytensor.gradient import pullback as Lop
from pytensor.graph import ancestors
from pytensor.tensor import TensorVariable

from symbolic.autodiff.curvature import compute_squared_gradients
from symbolic.autodiff.operators import Rop
from symbolic.full_batch.base import (
    MAX_FAILURES,
    Batch,
    CompiledFunction,
    FullBatchMethod,
    count_examples,
)
from symbolic.full_batch.quadratic import Iterate, QuadraticModel
from symbolic.graph.variables import Tensors, as_list
from symbolic.rules.ranges import Positive, PositiveFraction, PositiveInteger, SearchRange
from symbolic.updates import blocks
from symbolic.updates.blocks import Blocks, flatten_updates
from symbolic.updates.hyperparameters import (
    Hyperparameter,
    check_hyperparameters,
    get_declared_ranges,
)

SUFFICIENT_DECREASE = 0.01
BACKTRACKING_FACTOR = 0.8
MAX_BACKTRACKS = 60


def build_gauss_newton_product(
    cost: TensorVariable,
    outputs: list[TensorVariable],
    params: list[SharedVariable],
    v: list[TensorVariable],
) -> list[TensorVariable]:
    """Return JᵀHJ·v, for the Jacobian J of `outputs` and the Hessian H of `cost` in `outputs`."""
    Jv = Rop(outputs, params, v)
    HJv = Rop(pytensor.grad(cost, outputs), outputs, Jv)
    return Lop(outputs, params, HJv, disconnected_inputs="ignore")


class HessianFree(FullBatchMethod):
    """Newton steps on the damped Gauss-Newton model, solved by conjugate gradients (CG).

    An iteration solves (G + λI)·p = −g, starting from 0.95 times the previous solution. The
    preconditioner is (F + λ)^¾, where F is the mean of the squared per-example gradients. It
    backtracks over the saved CG iterates while the cost improves, and then multiplies the step by
    0.8 until Armijo's condition (0.01) holds. λ is multiplied by 3/2 if the cost decreases by less
    than ¼ of what the undamped model predicts, and by 2/3 if by more than ¾. The method stops after
    two cycles through the batches without a step. Dropout masks are fixed within an iteration.

    Every example that passes through a graph counts towards the epochs. An iteration is computed
    immediately, but its step stays pending until the calls of `epoch` match its number of passes.
    `epoch` returns the mean initial cost of the iterations that it started or, if it started none,
    its previous result.

    The defaults suit batches of about 100 examples, as in Kiros's stochastic form (2013). Martens's
    form is `gradient_batches=None, cg_iterations=250`, with a `damping` tuned to the problem.

    Args:
        cost: The scalar to minimize.
        params: The shared variables to update.
        outputs: The intermediate variables, such as logits, in which `cost` is convex.
        inputs: The symbolic inputs of `cost`.
        mode: The compilation mode. None is `fast_mode()`.
        damping: The initial λ.
        cg_iterations: The maximum number of CG iterations for one step.
        fraction: The fraction of an iteration's batches that gives G and F; at least one is used.
        gradient_batches: The number of consecutive batches that gives g. None means all of them.
    """

    def __init__(
        self,
        cost: TensorVariable,
        params: Tensors,
        outputs: Tensors,
        inputs: Tensors = (),
        mode: Mode | str | None = None,
        damping: Annotated[Positive, SearchRange(0.01, 100)] = 1.0,
        cg_iterations: PositiveInteger = 3,
        fraction: PositiveFraction = 0.1,
        gradient_batches: PositiveInteger | None = 8,
    ) -> None:
        super().__init__(cost, params, inputs, mode)
        self.outputs = as_list(outputs)
        cost_ancestors = list(ancestors([cost]))
        if not self.outputs or not all(
            isinstance(output, TensorVariable)
            and output in cost_ancestors
            and not set(self.params).isdisjoint(ancestors([output]))
            for output in self.outputs
        ):
            raise ValueError(
                "`outputs` must depend on `params` and be ancestors of `cost`: "
                "pass the same variable, such as the logits, from which the cost was built."
            )
        self._random_states = [
            variable
            for variable in cost_ancestors
            if getattr(variable, "default_update", None) is not None
        ]
        self.damping = self._add_hyperparameter("damping", damping)
        self.cg_iterations = self._add_hyperparameter("cg_iterations", cg_iterations)
        self.fraction = self._add_hyperparameter("fraction", fraction)
        self.takes_minibatches = gradient_batches is not None
        if self.takes_minibatches:
            self.gradient_batches = self._add_hyperparameter("gradient_batches", gradient_batches)
        self._damping_scale = self._add_state("damping_scale", 1.0)  # λ/damping
        self._iteration_count = self._add_state("iterations", 0)
        self._batches_since_step = self._add_state("idle_batches", 0)
        self._pending_passes = self._add_state("passes_owed", 0.0)  # not yet counted as epochs
        self._last_cost = self._add_state("held_cost", 0.0)
        self._pending_position = self._add_state("pending", self._create_zero_vector())
        zeros = Blocks([np.zeros_like(p.get_value()) for p in self.params], self.params)
        self._solution = blocks.shared(zeros, "cg_solution")
        self.state += self._solution.parts

    def _add_hyperparameter(self, name: str, value: Hyperparameter) -> SharedVariable:
        """Validate `value`, and add it to `state` as a shared variable."""
        check_hyperparameters(HessianFree, **{name: value})
        get_declared_ranges(HessianFree)[name].check_precision(name, value, self.params)
        if not isinstance(value, SharedVariable):
            return self._add_state(name, float(value))
        value.name = value.name or name
        self.state.append(value)
        return value

    @property
    def stopped(self) -> bool:
        return super().stopped and bool(self._pending_passes.get_value() <= 0)

    def _compile_functions(self) -> None:
        x = Blocks(self.params, self.params)
        model = self._model = QuadraticModel(self._solution, self.mode)
        batch_weight = pt.scalar(dtype=self.cost.dtype)
        is_first_batch = pt.scalar(dtype="bool")
        cost = batch_weight * self.cost

        def compile_accumulator(
            total: Blocks, terms: list[TensorVariable], output: TensorVariable = batch_weight
        ) -> CompiledFunction:
            """Compile a function for `_BatchSample.compute_mean` that adds `terms` to `total`."""
            updates = [
                (part, pt.switch(is_first_batch, 0, part) + term.astype(part.dtype))
                for part, term in zip(total.parts, terms, strict=True)
            ]
            return self._compile_batch_function([batch_weight, is_first_batch], [output], updates)

        squares = compute_squared_gradients(self.cost, self.params)
        F = [batch_weight * square.mean for square in squares]
        Gs = build_gauss_newton_product(cost, self.outputs, self.params, model.s.parts)
        g = pytensor.grad(cost, self.params)
        self._accumulate_gradient = compile_accumulator(model.g, g, output=cost)
        self._accumulate_fisher = compile_accumulator(model.F, F)
        self._accumulate_product = compile_accumulator(model.Gs, Gs)
        self._evaluate_cost = compile_accumulator(Blocks([], []), [], output=cost)

        origin = blocks.shared(x.get_value(), "origin")
        rate = pt.dscalar()
        p = model.p
        compile_function = partial(pytensor.function, mode=self.mode)
        self._save_origin = compile_function([], updates=flatten_updates([(origin, x)]))
        self._restore_origin = compile_function([], updates=flatten_updates([(x, origin)]))
        self._apply_step = compile_function(
            [rate], [model.g.dot(p), p.dot(p)], updates=flatten_updates([(x, origin + p * rate)])
        )

    def _restart_search(self) -> None:
        self._pending_position.set_value(self._get_position(), borrow=True)
        self._pending_passes.set_value(0.0)
        self._batches_since_step.set_value(0)

    def _run_epoch(self, batches: Sequence[Batch]) -> float:
        pending_passes = self._pending_passes.get_value() - 1
        if pending_passes <= 0 and not self._has_failed():
            if self._iteration_count.get_value():
                self._set_position(self._pending_position.get_value(borrow=True))
            example_count = sum(map(count_examples, batches))
            costs = []
            while pending_passes <= 0 and not self._has_failed():
                cost, processed_examples = self._run_iteration(batches)
                costs.append(cost)
                pending_passes += processed_examples / example_count
            self._pending_position.set_value(self._get_position(), borrow=True)
            self._restore_origin()
            self._last_cost.set_value(np.mean(costs))
        self._pending_passes.set_value(pending_passes)
        return float(self._last_cost.get_value())

    def _run_iteration(self, batches: Sequence[Batch]) -> tuple[float, int]:
        """Take one step. Return the cost before it, and the number of examples processed."""
        iteration = int(self._iteration_count.get_value())
        batch_count = len(batches)
        if self.takes_minibatches:
            batch_count = int(min(self.gradient_batches.get_value(), batch_count))
        indices = _select_cyclic_indices(len(batches), batch_count, iteration)
        sample = _BatchSample([batches[i] for i in indices], self._random_states)
        self._save_origin()
        has_moved = False
        try:
            cost = sample.compute_mean(self._accumulate_gradient)
            has_moved = math.isfinite(cost) and self._take_newton_step(sample, cost, iteration)
        finally:
            sample.advance_random_states()
            if not has_moved:
                self._restore_origin()
                self._set_solution(self._split_vector(self._create_zero_vector()))
        batches_since_step = 0 if has_moved else self._batches_since_step.get_value() + batch_count
        self._batches_since_step.set_value(batches_since_step)
        failure_count = batches_since_step // len(batches) if math.isfinite(cost) else MAX_FAILURES
        self._consecutive_failures.set_value(failure_count)
        self._iteration_count.set_value(iteration + 1)
        return cost, sample.processed_examples

    def _take_newton_step(self, sample: _BatchSample, cost: float, iteration: int) -> bool:
        """Minimize the model and step along its solution. Return whether `cost` decreased."""
        batch_count = max(1, round(float(self.fraction.get_value()) * len(sample.batches)))
        curvature_indices = _select_cyclic_indices(len(sample.batches), batch_count, iteration)
        damping = float(self.damping.get_value() * self._damping_scale.get_value())
        sample.compute_mean(self._accumulate_fisher, curvature_indices)
        compute_product = partial(sample.compute_mean, self._accumulate_product, curvature_indices)
        max_iterations = int(self.cg_iterations.get_value())
        iterates, phi = self._model.minimize(compute_product, damping, max_iterations)

        def evaluate_step(rate: float) -> float:
            self._apply_step(rate)
            return sample.compute_mean(self._evaluate_cost)

        # Backtracking overwrites the last iterate, which is the warm start of the next iteration.
        last_iterate = self._model.copy_iterate(phi) if iterates else Iterate([], phi)
        phi, new_cost = self._backtrack_iterates(iterates, last_iterate, evaluate_step)
        slope, squared_norm = map(float, self._apply_step(1.0))
        if slope:  # a zero gradient gives no information about the model's accuracy
            self._adapt_damping(cost - new_cost, predicted=damping * squared_norm / 2 - phi)
        has_moved = _run_armijo_search(cost, slope, new_cost, evaluate_step)
        if iterates:
            self._set_solution(last_iterate.p)
        return has_moved

    def _backtrack_iterates(
        self, iterates: list[Iterate], last: Iterate, evaluate_step: Callable[[float], float]
    ) -> tuple[float, float]:
        """Go back from `last` through `iterates` while the cost improves. Return φ and the cost."""
        best = last
        best_cost = evaluate_step(1.0)
        for iterate in reversed(iterates):
            self._set_solution(iterate.p)
            cost = evaluate_step(1.0)
            if math.isfinite(best_cost) and not cost < best_cost:
                self._set_solution(best.p)
                break
            best, best_cost = iterate, cost
        return best.phi, best_cost

    def _set_solution(self, values: list[np.ndarray]) -> None:
        for part, value in zip(self._solution.parts, values, strict=True):
            part.set_value(value.astype(part.dtype), borrow=True)

    def _adapt_damping(self, actual: float, predicted: float) -> None:
        """Scale λ by the Levenberg-Marquardt rule, from the `actual` and `predicted` decreases."""
        ratio = actual / predicted if predicted > 0 else 0
        factor = 2 / 3 if ratio > 0.75 else 1 if ratio >= 0.25 else 3 / 2
        self._damping_scale.set_value(factor * self._damping_scale.get_value())


class _BatchSample:
    """The `batches` of one iteration, each with the same dropout masks at every evaluation.

    `random_states` are the shared variables that the compiled functions advance.
    """

    def __init__(self, batches: Sequence[Batch], random_states: list[SharedVariable]) -> None:
        self.batches = batches
        self.processed_examples = 0
        self._random_states = random_states
        self._snapshots = [self._take_snapshot()]  # one before each batch, and one after the last

    def compute_mean(
        self, function: CompiledFunction, indices: Sequence[int] | None = None
    ) -> float:
        """Call `function` on the batches at `indices`, and return the sum of its weighted outputs.

        Its arguments are the batch, the batch's fraction of the examples, and whether the batch is
        the first. `indices` defaults to all batches, and must be None in the first call.
        """
        indices = range(len(self.batches)) if indices is None else indices
        example_count = sum(count_examples(self.batches[i]) for i in indices)
        outputs = []
        for i in indices:
            batch = self.batches[i]
            self._restore_snapshot(self._snapshots[i])
            outputs += function(*batch, count_examples(batch) / example_count, i == indices[0])
            self.processed_examples += count_examples(batch)
            if len(self._snapshots) == i + 1:
                self._snapshots.append(self._take_snapshot())
        return sum(map(float, outputs))

    def advance_random_states(self) -> None:
        """Advance the random states past every mask that has been drawn."""
        self._restore_snapshot(self._snapshots[-1])

    def _take_snapshot(self) -> list[object]:
        return [state.get_value() for state in self._random_states]

    def _restore_snapshot(self, snapshot: list[object]) -> None:
        for state, value in zip(self._random_states, snapshot, strict=True):
            state.set_value(value)


def _select_cyclic_indices(length: int, count: int, iteration: int) -> list[int]:
    """Return the `count` indices, modulo `length`, that follow those of the previous iteration."""
    return [(iteration * count + i) % length for i in range(count)]


def _run_armijo_search(
    cost: float, slope: float, new_cost: float, evaluate_step: Callable[[float], float]
) -> bool:
    """Shrink the step, which gave `new_cost`, until Armijo's condition holds. Return success."""
    for backtrack_count in range(MAX_BACKTRACKS + 1):
        if not slope < 0 or new_cost == cost:  # not a descent direction, or below rounding error
            break
        rate = BACKTRACKING_FACTOR**backtrack_count
        if backtrack_count:
            new_cost = evaluate_step(rate)
        if -math.inf < new_cost - cost <= SUFFICIENT_DECREASE * rate * slope:
            return True
    return False
