"""Fallbacks for nodes that have no kernel: the Op's `perform`, Numba, or a Python loop."""

import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pytensor
from pytensor.graph import Apply, Constant, Variable
from pytensor.scalar import ScalarType
from pytensor.scan.op import ScanInfo
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.type import DenseTensorType

from symbolic.compiler.codegen.thread_pool import call_lapack
from symbolic.compiler.linking import perform_node
from symbolic.compiler.rewrites.scans import ScanLayout
from symbolic.graph.internals import NUMBA_DISPATCHERS, get_registered_implementations
from symbolic.graph.op_classes import is_pytensor_class

type GraphFunction = Callable[..., Sequence]  # from input values to output values

_MAX_UFUNC_OPERANDS = 32


def compile_node(node: Apply) -> GraphFunction:
    """Return a function that runs `node`, mutates no input, and validates the outputs' types."""
    compute = _compile_with_numba(node) if _needs_numba(node) else _wrap_perform(node)
    destroyed_indices = [i for indices in node.op.destroy_map.values() for i in indices]

    def run_node(*arguments: object) -> list[object]:
        inputs = list(arguments)
        for i in destroyed_indices:
            inputs[i] = copy.deepcopy(inputs[i])
        return list(map(_coerce_output, compute(*inputs), node.outputs, strict=True))

    return run_node


def _coerce_output(value: object, variable: Variable) -> object:
    """Cast `value` to the dtype of `variable`. Raise ValueError if its type can't hold `value`."""
    if not isinstance(variable.type, DenseTensorType):
        return value
    array = np.asarray(value)
    if array.ndim != variable.ndim:
        raise ValueError(
            f"{variable.owner.op} returned shape {array.shape}; expected ndim={variable.ndim}."
        )
    if array.dtype == variable.type.numpy_dtype:
        return array
    result = (array if "complex" in variable.dtype else array.real).astype(variable.dtype)
    may_round = result.dtype.kind == "c" or (result.dtype.kind == "f" and np.isreal(array).all())
    if not (may_round or np.array_equal(result, array)):
        raise ValueError(
            f"{variable.owner.op} returned values that its output dtype, {variable.dtype}, can't "
            "represent. Cast its input to a wider dtype."
        )
    return result


def _needs_numba(node: Apply) -> bool:
    """Return whether the Op has a user's Numba implementation, or is an `Elemwise` with no ufunc.

    Such an `Elemwise` would otherwise loop over its elements in Python.
    """
    if not isinstance(node.op, Elemwise):
        return bool(get_registered_implementations(node.op, NUMBA_DISPATCHERS))
    if any(v.dtype == "float16" for v in node.inputs + node.outputs):  # Numba has no float16
        return False
    op = node.op.scalar_op
    has_ufunc = getattr(op, "nfunc_spec", None) and is_pytensor_class(type(op))
    return not has_ufunc or node.nin + node.nout > _MAX_UFUNC_OPERANDS


def _wrap_perform(node: Apply) -> GraphFunction:
    """Return a function that calls the `perform` method of the node's Op."""
    if hasattr(node.op, "prepare_node"):
        node.op.prepare_node(node, None, None, "py")
    core_op = getattr(node.op, "core_op", node.op)
    if type(core_op).__module__.startswith("pytensor.tensor.linalg"):
        perform = _perform_solve if isinstance(node.op, SolveBase) else perform_node
        return lambda *inputs: call_lapack(functools.partial(perform, node), inputs)
    scalar_indices = [i for i, v in enumerate(node.inputs) if isinstance(v.type, ScalarType)]

    def run_perform(*arguments: object) -> list[object]:
        inputs = list(arguments)
        for i in scalar_indices:
            inputs[i] = np.asarray(inputs[i])[()]
        return perform_node(node, inputs)

    return run_perform


def _perform_solve(node: Apply, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Solve Ax = b. For a singular A, PyTensor returns NaNs in A's shape; return them in b's."""
    (x,) = perform_node(node, inputs)
    b = inputs[1]
    return [np.full(b.shape, np.nan) if x.shape != b.shape and np.isnan(x).all() else x]


def _compile_with_numba(node: Apply) -> GraphFunction:
    op = Elemwise(node.op.scalar_op) if isinstance(node.op, Elemwise) else node.op
    inputs = [v.type() for v in node.inputs]
    arguments = [
        old if isinstance(old, Constant) else new
        for old, new in zip(node.inputs, inputs, strict=True)
    ]
    # With fastmath, rounding would depend on which functions came from Numba's cache.
    with pytensor.config.change_flags(numba__fastmath=False):
        outputs = op.make_node(*arguments).outputs
        return pytensor.function(inputs, outputs, mode="NUMBA", on_unused_input="ignore")


def compile_python_scan(node: Apply, info: ScanInfo, run_step: GraphFunction) -> GraphFunction:
    """Return a function that runs a `Scan` or `WhileScan` node as a Python loop over `run_step`.

    This is for a scan that has a data-dependent `n_steps`, a random generator as a state, or a
    fallback node in its step.
    """
    layout = ScanLayout(info)
    write_count = len(layout.writes)
    nit_sot_outputs = node.outputs[len(layout.taps) : len(layout.start_rows)]

    def run_scan(n_steps: int, *inputs: np.ndarray) -> list[np.ndarray]:
        n_steps = int(n_steps)
        sequences, initial_traces, states, lengths, non_sequences = layout.split_inputs(inputs)
        layout.check_step_count(n_steps, list(map(len, sequences)))
        traces = [np.array(initial, order="C") for initial in initial_traces]
        if not n_steps:
            empty_traces = [np.empty((0,) * v.ndim, v.dtype) for v in nit_sot_outputs]
            counts = [np.array(0, "int64")] if info.as_while else []
            return [*traces, *empty_traces, *copy.deepcopy(states), *counts]
        reads = [(sequence, 0) for sequence in sequences]
        reads += [(traces[i], first_row) for i, first_row in layout.reads]
        for t in range(n_steps):
            rows = [array[(t + first_row) % len(array), ...] for array, first_row in reads]
            results = run_step(*rows, *states, *non_sequences)
            if t == 0:  # the first step gives the shapes of the outputs that no step reads
                nit_sot_rows = results[write_count - info.n_nit_sot : write_count]
                for length, row, v in zip(lengths, nit_sot_rows, nit_sot_outputs, strict=True):
                    traces.append(np.empty((int(length), *np.shape(row)), v.dtype))
            for (i, first_row), result in zip(layout.writes, results, strict=False):
                traces[i][(t + first_row) % len(traces[i])] = result
            states = [*results[write_count : write_count + len(states)]]
            if info.as_while and results[-1]:
                break
        if info.as_while:
            return [*traces, *states, np.array(t + 1, "int64")]
        for i in range(info.n_mit_mot, len(traces)):
            traces[i] = _unwrap_trace(traces[i], layout.start_rows[i] + n_steps)
        return [*traces, *states]

    return run_scan


def _unwrap_trace(trace: np.ndarray, written_count: int) -> np.ndarray:
    """Rotate a circular `trace` so that its oldest row is first, or zero its unwritten rows."""
    if written_count > len(trace):
        return np.roll(trace, -written_count, axis=0)
    trace[written_count:] = 0
    return trace
