"""`fast_mode`: a PyTensor mode whose linker rewrites a graph and runs it as native kernels."""

import copyreg
import functools
import operator
from collections.abc import Callable, Sequence

from pytensor.compile import Function, SharedVariable
from pytensor.compile.maker import FunctionMaker
from pytensor.compile.mode import Mode
from pytensor.graph import FunctionGraph, Variable
from pytensor.tensor import TensorType

from symbolic.compiler.linking import Linker, StorageCell
from symbolic.compiler.lowering.operations import SpeculationError
from symbolic.compiler.rewrites.pipeline import rewrite_for_kernels
from symbolic.compiler.runtime.plan import Plan, raise_mmap_threshold
from symbolic.compiler.runtime.program import Program, find_scan_length_inputs
from symbolic.compiler.runtime.segment import Update

_get_cell_value = operator.itemgetter(0)


class FastVM:
    """The virtual machine that a `pytensor.function` calls. It applies the updates atomically."""

    need_update_inputs = False  # tells PyTensor not to apply the updates itself
    allow_gc = True

    def __init__(self, fgraph: FunctionGraph, cells: Sequence[StorageCell]) -> None:
        raise_mmap_threshold()
        inputs = fgraph.inputs
        results = rewrite_for_kernels(inputs, fgraph.outputs)
        update_mapping = fgraph.update_mapping or {}
        updates = []
        for output_index, input_index in update_mapping.items():
            old = inputs[input_index]
            new = results[output_index]
            if isinstance(old.type, TensorType):
                new = new.astype(old.dtype)
            may_overwrite = isinstance(old, SharedVariable)
            updates.append(Update(old, new, cells[input_index], may_overwrite))
        outputs = [result for i, result in enumerate(results) if i not in update_mapping]
        self.program = Program(inputs, outputs, updates, find_scan_length_inputs(inputs, results))
        self.cells = cells
        self.output_cells: list[StorageCell] = [[None] for _ in results]
        # PyTensor requires this attribute. Intermediate variables have no storage cells.
        self.storage_map: dict[Variable, StorageCell] = {}

    def __call__(self) -> Sequence[object]:
        outputs = self.program.run(*map(_get_cell_value, self.cells))
        for cell, output in zip(self.output_cells, outputs, strict=False):
            cell[0] = output
        return outputs


class FastLinker(Linker):
    """The linker of `fast_mode`."""

    vm_class = FastVM


class FastFunction(Function):
    """A `Function` that first tries its last plan on the positional arguments.

    The plan runner accepts only arrays with the dtypes and layouts of an earlier call, which
    PyTensor has validated. Validating them again in Python takes longer than a small plan.
    """

    vm: FastVM

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        parameters = [x for x in self.maker.inputs if not x.implicit]
        self.argument_count = len(parameters)
        self._state_cells = self.vm.cells[len(parameters) :]
        # PyTensor stores the argument of a parameter with a default value for the next call.
        is_plain = all(x.value is None for x in parameters)
        self._segment = self.vm.program.segment if is_plain else None
        # The plan that served the last call, if it accepted the arguments without conversion.
        self.matched_plan: Plan | None = None

    def get_states(self) -> list[object]:
        """Return the values of the shared variables, which follow the arguments in a plan."""
        return [cell[0] for cell in self._state_cells]

    def __call__(self, *arguments: object, **keywords: object) -> object:
        self.matched_plan = None
        segment = self._segment
        plan = segment.direct_plan if segment else None
        is_positional = len(arguments) == self.argument_count and not keywords
        if not (segment and plan and is_positional) or self.profile:
            return super().__call__(*arguments, **keywords)
        inputs = [*arguments, *self.get_states()]
        outputs: Sequence[object] | None
        try:
            outputs = plan(inputs)
            self.matched_plan = None if outputs is None else plan
        except SpeculationError:
            outputs = segment.run_fallback(inputs)
        if outputs is None:
            return super().__call__(*arguments)
        return outputs[0] if self.unpack_single else None if self.return_none else outputs


copyreg.pickle(FastFunction, copyreg.dispatch_table[Function])


class FastMode(Mode):
    """A mode for which `pytensor.function` returns a `FastFunction`."""

    @property
    def function_maker(self) -> Callable[..., FunctionMaker]:
        return functools.partial(FunctionMaker, function_class=FastFunction)


def fast_mode() -> Mode:
    """Return the `mode` for `pytensor.function` that compiles a graph to native kernels.

    It accepts any graph, and changes no global PyTensor setting.
    """
    return FastMode(FastLinker(), optimizer=None)
