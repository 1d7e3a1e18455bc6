"""Repeated application of an update list to a batch of independent runs."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import graph_inputs, graph_replace
from pytensor.tensor import TensorVariable

from symbolic.compiler.mode import fast_mode
from symbolic.compiler.stencil import UnsupportedStencilError, compile_stencil
from symbolic.graph.variables import Updates


class Loop:
    """`Loop(updates, done)(steps)` updates each run `steps` times, or until it is done.

    The first axis of `done` and of the shared variables indexes the runs. A scalar, or a variable
    whose first axis has a static length, is common to all runs. The number of runs may change
    between calls without recompilation.

    If `symbolic.compiler.stencil` supports the updates, the loop is one kernel and `is_fused` is
    true. Otherwise a function in the fast mode is called at each step, with the same result.
    """

    def __init__(self, updates: Updates, done: TensorVariable) -> None:
        # A new value may be common to all runs.
        updates = [(v, new if new.ndim == v.ndim else pt.second(v, new)) for v, new in updates]
        try:
            self._run_steps = compile_stencil(updates, done)
            self.is_fused = True
        except UnsupportedStencilError:
            self._run_steps = _UnfusedLoop(updates, done.flatten())
            self.is_fused = False

    def __call__(self, steps: int) -> None:
        self._run_steps(steps)


class _UnfusedLoop:
    """The fallback of `Loop`: one function call for each step, on the unfinished runs only."""

    def __init__(self, updates: Updates, done: TensorVariable) -> None:
        self._evaluate_done = pytensor.function([], done, fast_mode())
        done_after_step = graph_replace(done, updates, strict=False)
        self._run_step = pytensor.function([], done_after_step, fast_mode(), updates)
        graphs = [done, *(graph for update in updates for graph in update)]
        self._batched_variables = [
            variable
            for variable in graph_inputs(graphs)
            if isinstance(variable, SharedVariable) and variable.type.shape[:1] == (None,)
        ]

    def __call__(self, steps: int) -> None:
        done = self._evaluate_done()
        while steps and not done.all():
            steps = self._run_until_any_done(steps, done)

    def _run_until_any_done(self, steps: int, done: np.ndarray) -> int:
        """Step the runs not `done` until one finishes. Update `done`, and return the steps left."""
        rows = np.flatnonzero(~done)
        # Each number of rows needs its own plan, so some runs are repeated to make up a round one.
        rows = np.resize(rows, min(len(done), _round_up(len(rows))))
        full_values = {v: v.get_value(borrow=True) for v in self._batched_variables}
        for variable, full_value in full_values.items():
            variable.set_value(full_value[rows], borrow=True)
        try:
            newly_done = done[rows]
            while steps and not np.count_nonzero(newly_done):
                newly_done = self._run_step()
                steps -= 1
        finally:
            for variable, full_value in full_values.items():
                full_value[rows] = variable.get_value(borrow=True)
                variable.set_value(full_value, borrow=True)
        done[rows] = newly_done
        return steps


def _round_up(count: int) -> int:
    """Return the least of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that is at least `count`."""
    unit = 2 ** max(count.bit_length() - 2, 0)
    return -(-count // unit) * unit
