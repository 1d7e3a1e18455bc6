"""A segment: a subgraph that runs as one native call, with a cached plan per input layout."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from pytensor.graph import Variable

from symbolic.compiler.linking import StorageCell
from symbolic.compiler.lowering.operations import SpeculationError
from symbolic.compiler.lowering.planner import Subgraph, lower_subgraph
from symbolic.compiler.lowering.views import Buffer, Shape, View
from symbolic.compiler.runtime.fallback import GraphFunction
from symbolic.compiler.runtime.plan import Commit, Plan

_PLAN_CACHE_SIZE = 256

type _Layouts = Sequence[tuple[Shape, Shape]]  # the shape and strides of each input
type _StaticValues = tuple[int, ...]


class Update(NamedTuple):
    """An update of the function's input `old`, whose value is stored in `cell`."""

    old: Variable
    new: Variable
    cell: StorageCell
    may_overwrite: bool  # whether the array in `cell` may be modified in place


class Fallback(Protocol):
    """The subgraph of a segment, compiled so that Python selects its branches."""

    run: GraphFunction


class Segment:
    """A callable from the inputs of `subgraph` to its shape-only outputs and then its outputs.

    The last segment of a function also applies the `updates` atomically, in place where possible.
    Updates whose values were computed earlier are given as `precomputed_cells`. Their values are
    passed after the subgraph's inputs.

    After a `SpeculationError`, the call restarts in `get_fallback()`, which has the same inputs and
    outputs.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        updates: Sequence[Update],
        precomputed_cells: Sequence[StorageCell],
        get_fallback: Callable[[], Fallback],
    ) -> None:
        self.subgraph = subgraph
        self.get_fallback = get_fallback
        self._updates = updates
        self._precomputed_cells = precomputed_cells
        self._result_count = len(subgraph.shape_only_outputs) + len(subgraph.outputs)
        static = subgraph.graph.static_variables
        self._static_indices = [i for i, v in enumerate(subgraph.inputs) if v in static]
        input_indices = {v: i for i, v in enumerate(subgraph.inputs)}
        self.overwritable_indices = [input_indices[x.old] for x in updates if x.may_overwrite]
        self._get_plan = functools.lru_cache(_PLAN_CACHE_SIZE)(self.build_plan)
        self._last_plan: tuple[_StaticValues, Plan | None] = (), None
        # The last plan, if calling it on the arguments is all that a call of the segment does.
        self.direct_plan: Plan | None = None

    def __call__(self, *arguments: np.ndarray) -> Sequence[np.ndarray]:
        try:
            return self._find_and_run_plan(arguments)
        except SpeculationError:
            return self.run_fallback(arguments)

    def run_fallback(self, arguments: Sequence[object]) -> Sequence[np.ndarray]:
        """Restart a call that raised `SpeculationError`, which is hidden from any traceback."""
        try:
            return self.get_fallback().run(*arguments)
        except Exception as error:
            raise error from error.__cause__

    def _find_and_run_plan(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = arguments
        precomputed: Sequence[np.ndarray] = ()
        if self._precomputed_cells:
            inputs = arguments[: len(self.subgraph.inputs)]
            precomputed = arguments[len(self.subgraph.inputs) :]
        static_values: _StaticValues = ()
        if self._static_indices:
            static_values = tuple([int(inputs[i]) for i in self._static_indices])

        # The fast path retries the last plan, whose runner checks the input layouts itself.
        last_static_values, plan = self._last_plan
        results = None
        if plan and static_values == last_static_values:
            results = self._run_plan(plan, inputs, precomputed)
            if results is not None:
                return results

        arrays = self.convert_inputs(inputs)
        key = self.get_plan_key(arrays)
        if all(arrays[i] is inputs[i] for i in self.overwritable_indices):
            plan = self._get_plan(*key, inplace=True)
            self._last_plan = static_values, plan
            is_direct = plan and not (static_values or precomputed or plan.out_of_place_updates)
            self.direct_plan = plan if is_direct else None
            results = self._run_plan(plan, arrays, precomputed)
        if results is None:  # a state is read-only or aliased, so allocate new arrays
            results = self._run_plan(self._get_plan(*key, inplace=False), arrays, precomputed)
        assert results is not None
        return results

    def _run_plan(
        self, plan: Plan | None, inputs: Sequence[object], precomputed: Sequence[object]
    ) -> list[np.ndarray] | None:
        """Run `plan` and store the updates, or return None if `inputs` don't match it."""
        if plan is None:
            raise SpeculationError
        if not (precomputed or plan.out_of_place_updates):
            return plan(inputs)
        cells = [
            *self._precomputed_cells,
            *(self._updates[i].cell for i in plan.out_of_place_updates),
        ]

        def prepare_commit(outputs: list[np.ndarray]) -> Commit:
            values = [*precomputed, *outputs[len(self.subgraph.outputs) :]]
            assignments = map(operator.setitem, cells, itertools.repeat(0), values)
            return functools.partial(collections.deque, assignments, 0)  # consumes them in C

        results = plan(inputs, prepare_commit)
        return None if results is None else results[: self._result_count]

    def convert_inputs(self, arguments: Sequence[object]) -> list[np.ndarray]:
        """Return the subgraph's inputs among `arguments` as aligned arrays of the right dtypes."""
        pairs = zip(self.subgraph.inputs, arguments, strict=False)
        arrays = [np.asarray(argument, variable.dtype) for variable, argument in pairs]
        return [array if array.flags.aligned else array.copy() for array in arrays]

    def get_plan_key(self, arrays: Sequence[np.ndarray]) -> tuple[_Layouts, _StaticValues]:
        """Return the layouts of `arrays`, and the values of the static ones."""
        layouts = tuple([(array.shape, array.strides) for array in arrays])
        return layouts, tuple([int(arrays[i]) for i in self._static_indices])

    def build_plan(
        self, layouts: _Layouts, static_values: _StaticValues, inplace: bool
    ) -> Plan | None:
        """Lower the subgraph for a plan key, or return None if that key needs the fallback.

        If `inplace`, updates may overwrite the inputs.
        """
        inputs = self.subgraph.inputs
        views = [
            View(Buffer(index=1 + i), inputs[i].dtype, shape, strides)
            for i, (shape, strides) in enumerate(layouts)
        ]
        values = {inputs[i]: x for i, x in zip(self._static_indices, static_values, strict=True)}
        overwritable = {inputs[i] for i in self.overwritable_indices if inplace}
        try:
            return Plan(lower_subgraph(self.subgraph, views, values, overwritable))
        except SpeculationError:
            return None
