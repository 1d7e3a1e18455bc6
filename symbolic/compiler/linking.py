"""Code that both back ends share: the PyTensor linker, node evaluation and a broadcast check."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.link.basic import Container, PerformLinker

type StorageCell = list[Any]  # PyTensor's storage for a variable: a list of one value


class VirtualMachine(Protocol):
    """The callable behind a `pytensor.function`. It reads its arguments from the input cells."""

    output_cells: list[StorageCell]

    def __call__(self) -> Sequence[object]: ...


class Linker(PerformLinker):
    """A linker that passes the user's graph to `vm_class` without PyTensor's rewrites."""

    required_rewrites = ()
    vm_class: Callable[[FunctionGraph, Sequence[StorageCell]], VirtualMachine]

    def make_all(
        self,
        input_storage: list[StorageCell] | None = None,
        output_storage: None = None,
        storage_map: object = None,
    ) -> tuple[VirtualMachine, list[Container], list[Container], list[object], list[Apply]]:
        fgraph = self.fgraph
        cells = input_storage or [[None] for _ in fgraph.inputs]
        vm = self.vm_class(fgraph, cells)
        inputs = list(map(Container, fgraph.inputs, cells, strict=True))
        outputs = list(map(Container, fgraph.outputs, vm.output_cells, strict=True))
        return vm, inputs, outputs, [], []


def perform_node(node: Apply, inputs: Sequence[object]) -> list[Any]:
    """Evaluate `node` on the values `inputs` with its Op's `perform` method."""
    cells: list[StorageCell] = [[None] for _ in node.outputs]
    node.op.perform(node, list(inputs), cells)
    return [cell[0] for cell in cells]


def check_broadcast(variable: Variable, shape: Sequence[int], target: Sequence[int]) -> None:
    """Raise ValueError unless `shape` equals `target` on each non-broadcastable axis."""
    if shape == target:
        return
    broadcastable = getattr(variable, "broadcastable", ())
    axes = zip(shape[::-1], target[::-1], broadcastable[::-1], strict=False)
    if len(shape) > len(target) or any(
        length != target_length and not is_broadcastable
        for length, target_length, is_broadcastable in axes
    ):
        raise ValueError(
            f"Arrays of different shapes can't be broadcast: {tuple(shape)} and {tuple(target)}. "
            "Only an axis with a static length of 1 broadcasts."
        )


def create_index_error(axis: int, length: int, index: int) -> IndexError:
    return IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")
