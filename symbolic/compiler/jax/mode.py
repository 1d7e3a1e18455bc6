"""The JAX mode: a linker that rewrites a graph as the fast mode does, and compiles it with JAX."""

import copy
import functools
import os
from collections.abc import Sequence

import numpy as np
from pytensor.compile.mode import Mode
from pytensor.graph import FunctionGraph, Variable
from pytensor.tensor import TensorType
from pytensor.tensor.random.type import RandomGeneratorType
lazy import jax

import symbolic.compiler.jax.lowerings  # noqa: F401 (registers them)
from symbolic.compiler.jax.faults import Array, Faults
from symbolic.compiler.jax.tracing import trace_graph
from symbolic.compiler.linking import Linker, StorageCell
from symbolic.compiler.rewrites.pipeline import rewrite_for_jax


@functools.cache
def _initialize_jax() -> None:
    """Import and configure JAX, once."""
    # JAX would preallocate three quarters of a GPU's memory, and leave none for a second job.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import pytensor.link.jax.dispatch  # noqa: F401 (disables float64 unless it is floatX)

    jax.config.update("jax_enable_x64", True)
    jax.tree_util.register_dataclass(Faults)


class JaxVM:
    """The JAX mode's `VirtualMachine`. If a call raises an error, PyTensor applies no update."""

    allow_gc = True

    def __init__(self, fgraph: FunctionGraph, cells: Sequence[StorageCell]) -> None:
        _initialize_jax()
        self._inputs = fgraph.inputs
        self._cells = cells
        self._outputs = rewrite_for_jax(fgraph.inputs, fgraph.outputs)
        updated_inputs = fgraph.update_mapping or {}
        for output_index, input_index in updated_inputs.items():
            if isinstance(input_type := fgraph.inputs[input_index].type, TensorType):
                self._outputs[output_index] = self._outputs[output_index].astype(input_type.dtype)
        self._integer_inputs = [
            i
            for i, v in enumerate(fgraph.inputs)
            if _is_integer_scalar(v) and i not in updated_inputs.values()
        ]
        self._static_inputs: list[int] = []
        self._generator_inputs = _find_generator_indices(self._inputs)
        self._generator_outputs = _find_generator_indices(self._outputs)
        # `compiled(arguments)` returns the outputs, with the updates last, and the faults.
        self.compiled = jax.jit(self._trace, static_argnums=1)
        self.output_cells: list[StorageCell] = [[None] for _ in self._outputs]
        self.storage_map: dict[Variable, StorageCell] = {}  # Intermediates have no storage.

    def _trace(
        self, arguments: list[Array], static_values: tuple[int, ...] = ()
    ) -> tuple[list[Array], Faults]:
        """Trace the graph, with `static_values` for the inputs that `_static_inputs` lists."""
        for i, value in zip(self._static_inputs, static_values, strict=False):
            arguments[i] = np.asarray(value, self._inputs[i].dtype)
        # By default, a GPU rounds the factors of a float32 product to TF32's 10 bits.
        with jax.default_matmul_precision("highest"):
            return trace_graph(self._inputs, self._outputs, arguments)

    def __call__(self) -> list[object]:
        arguments = [cell[0] for cell in self._cells]
        for i in self._generator_inputs:
            arguments[i] = copy.deepcopy(arguments[i]).integers(2**32, size=2, dtype="uint32")
        try:
            static_values = tuple(int(arguments[i]) for i in self._static_inputs)
            outputs, faults = self.compiled(arguments, static_values)
        except jax.errors.JAXTypeError:
            if self._static_inputs == self._integer_inputs:
                raise
            # A shape depends on data. Retry with a compilation for each value of the integers.
            self._static_inputs = self._integer_inputs
            return self()
        faults.raise_first()
        for i in self._generator_outputs:
            outputs[i] = np.random.default_rng(np.asarray(outputs[i]))
        return outputs


def _is_integer_scalar(variable: Variable) -> bool:
    return isinstance(variable.type, TensorType) and not variable.ndim and "int" in variable.dtype


def _find_generator_indices(variables: Sequence[Variable]) -> list[int]:
    return [i for i, v in enumerate(variables) if isinstance(v.type, RandomGeneratorType)]


class JaxLinker(Linker):
    """A linker that runs a graph as one compiled JAX function."""

    vm_class = JaxVM


def jax_mode() -> Mode:
    """Return the `mode` that runs a `pytensor.function` with JAX. It needs the `jax` extra."""
    _initialize_jax()
    return Mode(JaxLinker(), optimizer=None)
