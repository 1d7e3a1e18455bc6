"""Lowering rules for elementwise Ops, reductions and matmuls."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import Composite, ScalarOp
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import All, Any, Argmax, Dot, Max, Min, Prod, Sum

from symbolic.compiler.codegen.scalars import SUPPORTED_OP_NAMES, has_kernel
from symbolic.compiler.linking import check_broadcast
from symbolic.compiler.lowering.recorder import Recorder, get_arange
from symbolic.compiler.lowering.subtensor_updates import add_arrays
from symbolic.compiler.lowering.tracing import (
    Lowering,
    StaticVariables,
    evaluate_node,
    get_view,
    register_lowering,
)
from symbolic.compiler.lowering.views import View, get_broadcast_shape
from symbolic.compiler.rewrites.static_values import has_native_type
from symbolic.graph.op_classes import get_op_class

# Indices are often these Ops applied to `arange`. Folding them can turn a gather into a view.
_INDEX_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_MAX_FOLDED_INDEX_SIZE = 2**16
_SCALAR_OPS = {getattr(ps, name) for name in SUPPORTED_OP_NAMES}
_REDUCTION_OPS = ps.Add, ps.Mul, ps.Maximum, ps.Minimum, ps.AND, ps.OR, ps.XOR


def _is_supported(op: ScalarOp, outputs: Sequence[Variable]) -> bool:
    """Return whether kernels support the scalar `op`, or every node of a `Composite`."""
    if get_op_class(op) is Composite:
        return all(
            has_native_type(node.outputs[0]) and _is_supported(node.op, node.outputs)
            for node in op.fgraph.apply_nodes
        )
    return get_op_class(op) in _SCALAR_OPS and has_kernel(type(op).__name__, outputs[0].dtype)


def _record_scalar_op(
    recorder: Recorder, op: ScalarOp, outputs: Sequence[Variable], inputs: Sequence[View]
) -> list[View]:
    """Record `op` applied elementwise to `inputs`. A `Composite` is inlined."""
    if isinstance(op, Composite):
        shape = get_broadcast_shape(inputs)
        views = dict(zip(op.fgraph.inputs, inputs, strict=True))
        for node in toposort(op.fgraph.outputs, blockers=op.fgraph.inputs):
            arguments = [get_view(v, recorder, views).broadcast(shape) for v in node.inputs]
            results = _record_scalar_op(recorder, node.op, node.outputs, arguments)
            views.update(zip(node.outputs, results, strict=True))
        return [get_view(v, recorder, views).broadcast(shape) for v in op.fgraph.outputs]
    op_name = type(op).__name__
    dtype = outputs[0].dtype
    if op_name == "Add":
        return [functools.reduce(functools.partial(add_arrays, recorder, dtype), inputs)]
    return [recorder.apply_op(op_name, dtype, *inputs)]


def _try_constant_folding(node: Apply, inputs: Sequence[View]) -> list[np.ndarray] | None:
    """Return the node's unbroadcast outputs, if they are constant and cheap to compute."""
    if not all(x.is_constant for x in inputs):
        return None
    inputs = [x.unbroadcast() for x in inputs]
    values = [x.value for x in inputs]
    size = math.prod(get_broadcast_shape(inputs))
    dtype = node.outputs[0].dtype
    op_name = type(getattr(node.op, "scalar_op", node.op)).__name__
    if op_name in _INDEX_ARITHMETIC and dtype == "int64" and size <= _MAX_FOLDED_INDEX_SIZE:
        return [functools.reduce(_INDEX_ARITHMETIC[op_name], (x.astype(dtype) for x in values))]
    return evaluate_node(node, values) if size == 1 and op_name != "Second" else None


@register_lowering(*_SCALAR_OPS, Composite)
def _lower_elementwise(op: Op, node: Apply, static: StaticVariables) -> Lowering | None:
    scalar_op = getattr(op, "scalar_op", op)

    def lower(recorder: Recorder, *inputs: View) -> list[View]:
        shape = get_broadcast_shape(inputs)
        for variable, view in zip(node.inputs, inputs, strict=True):
            check_broadcast(variable, view.shape, shape)
        if values := _try_constant_folding(node, inputs):
            return [recorder.constant(value).broadcast(shape) for value in values]
        results = _record_scalar_op(recorder, scalar_op, node.outputs, inputs)
        return [recorder.cast(x, v.dtype) for x, v in zip(results, node.outputs, strict=True)]

    return Lowering(lower) if _is_supported(scalar_op, node.outputs) else None


def _split_axes(op: CAReduce | Argmax, x: View, allow_empty: bool) -> tuple[list[int], list[int]]:
    """Return the axes of `x` that `op` reduces, and those that it keeps."""
    reduced_axes = [axis for axis in range(x.ndim) if op.axis is None or axis in op.axis]
    if not allow_empty and any(x.shape[axis] == 0 for axis in reduced_axes):
        raise ValueError(f"{op} is undefined for an empty array of shape {x.shape}.")
    return reduced_axes, [axis for axis in range(x.ndim) if axis not in reduced_axes]


@register_lowering(CAReduce, Sum, Prod, Max, Min, All, Any)
def _lower_reduction(op: CAReduce, node: Apply, static: StaticVariables) -> Lowering | None:
    if get_op_class(op.scalar_op) not in _REDUCTION_OPS:
        return None
    op_name = type(op.scalar_op).__name__
    dtype = node.outputs[0].dtype
    accumulator_dtype = (op.acc_dtype or dtype) if op_name in ("Add", "Mul") else dtype
    # With `initial`, the maximum or minimum of an empty array is the dtype's limit.
    has_initial = type(op) in (Max, Min) and op.initial
    allow_empty = has_initial or op_name not in ("Maximum", "Minimum")

    def lower(recorder: Recorder, x: View) -> list[View]:
        reduced_axes, kept_axes = _split_axes(op, x, allow_empty)
        result = recorder.reduce(op_name, x, reduced_axes, dtype, accumulator_dtype)
        return [result.dimshuffle(kept_axes)]

    return Lowering(lower)


@register_lowering(Argmax)
def _lower_argmax(op: Argmax, node: Apply, static: StaticVariables) -> Lowering:
    """Lower to the lowest index that holds the maximum. As in NumPy, NaN counts as the maximum."""

    def lower(recorder: Recorder, x: View) -> list[View]:
        reduced_axes, kept_axes = _split_axes(op, x, allow_empty=False)
        index_shape = [n if axis in reduced_axes else 1 for axis, n in enumerate(x.shape)]
        indices = recorder.reshape(get_arange(math.prod(index_shape), "int64"), index_shape)
        maximum = recorder.reduce("Maximum", x, reduced_axes, x.dtype, x.dtype)
        is_equal = recorder.apply_op("EQ", "bool", x, maximum)
        is_nan = recorder.apply_op("IsNan", "bool", x)
        is_maximum = recorder.apply_op("OR", "bool", is_equal, is_nan)
        candidates = recorder.apply_op("Switch", "int64", is_maximum, indices, indices.size)
        result = recorder.reduce("Minimum", candidates, reduced_axes, "int64", "int64")
        return [result.dimshuffle(kept_axes)]

    return Lowering(lower)


@register_lowering(Dot, Blockwise)
def _lower_matmul(op: Op, node: Apply, static: StaticVariables) -> Lowering | None:
    dtype = node.outputs[0].dtype
    if get_op_class(getattr(op, "core_op", op)) is not Dot or not dtype.startswith("float"):
        return None

    def lower(recorder: Recorder, A: View, B: View) -> list[View]:
        if A.shape[-1] != B.shape[-2]:
            raise ValueError(f"Shape mismatch in a matrix product: {A.shape} times {B.shape}.")
        batch_shape = get_broadcast_shape([x.dimshuffle(range(x.ndim - 2)) for x in (A, B)])
        operands = []
        for variable, x in zip(node.inputs, (A, B), strict=True):
            shape = batch_shape + x.shape[-2:]
            check_broadcast(variable, x.shape, shape)
            operands.append(recorder.cast(x, dtype).broadcast(shape))
        return [recorder.matmul(*operands)]

    return Lowering(lower) if min(v.ndim for v in node.inputs) >= 2 else None
