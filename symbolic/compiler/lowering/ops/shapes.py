"""Lowering rules for Ops that create, reshape, join, split or assert on arrays."""

from collections.abc import Sequence

import numpy as np
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.ops import DeepCopyOp
from pytensor.graph import Apply, Op
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor import basic
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from symbolic.compiler.codegen.control import NO_ERROR
from symbolic.compiler.codegen.scalars import copy_values
from symbolic.compiler.linking import check_broadcast
from symbolic.compiler.lowering.recorder import Recorder, get_arange
from symbolic.compiler.lowering.tracing import Lowering, StaticVariables, register_lowering
from symbolic.compiler.lowering.views import View
from symbolic.graph.op_classes import IDENTITY_OPS
from symbolic.ops.roll import Roll

_MAX_CONSTANT_ARANGE_LENGTH = 4096


@register_lowering(DimShuffle)
def _lower_dimshuffle(op: DimShuffle, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View) -> list[View]:
        if any(x.shape[axis] != 1 for axis in op.drop):
            raise ValueError(f"Can't drop axes {op.drop} of shape {x.shape}: each needs length 1.")
        return [x.dimshuffle(op.new_order)]

    return Lowering(lower, is_recomputable=True)


@register_lowering(
    *IDENTITY_OPS, SpecifyAssumptions, DeepCopyOp, basic.ScalarFromTensor, basic.TensorFromScalar
)
def _lower_identity(op: Op, node: Apply, static: StaticVariables) -> Lowering:
    """Return the input. No operation mutates its input, and a plan copies any aliased output."""
    return Lowering(lambda recorder, x: [x], is_recomputable=True)


@register_lowering(CheckAndRaise, Assert)
def _lower_assert(op: CheckAndRaise, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View, *conditions: View) -> list[View]:
        for condition in conditions:
            if condition.scalar_value == 0:
                raise op.exc_type(op.msg)
            error_value = recorder.apply_op("Switch", "int64", condition, NO_ERROR, 0)
            recorder.add_check(error_value, lambda _: op.exc_type(op.msg))
        return [x]

    return Lowering(lower)


@register_lowering(Shape, Shape_i)
def _lower_shape(op: Op, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View) -> list[View]:
        return [recorder.constant(x.shape[op.i] if isinstance(op, Shape_i) else x.shape, "int64")]

    return Lowering(lower, is_recomputable=True)


@register_lowering(SpecifyShape)
def _lower_specify_shape(op: SpecifyShape, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View, *lengths: np.ndarray | None) -> list[View]:
        expected = tuple(None if n is None else int(n) for n in lengths)
        if any(n not in (None, actual) for n, actual in zip(expected, x.shape, strict=True)):
            raise AssertionError(f"SpecifyShape: Got shape {x.shape}, expected {expected}.")
        return [x]

    return Lowering(lower, range(1, node.nin), is_recomputable=True)


@register_lowering(Reshape)
def _lower_reshape(op: Reshape, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View, shape: np.ndarray) -> list[View]:
        if len(shape) != op.ndim:
            raise ValueError(f"Reshape got shape {shape.tolist()}; expected {op.ndim} dimensions.")
        return [recorder.reshape(x, shape.tolist())]

    return Lowering(lower, [1])


@register_lowering(basic.Alloc)
def _lower_alloc(op: basic.Alloc, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View, *lengths: int) -> list[View]:
        shape = View.empty(lengths, x.dtype).shape
        check_broadcast(node.inputs[0], x.shape, shape)
        return [x.broadcast(shape)]

    return Lowering(lower, range(1, node.nin), is_recomputable=True)


@register_lowering(basic.AllocEmpty)
def _lower_alloc_empty(op: basic.AllocEmpty, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, *lengths: int) -> list[View]:
        return [recorder.full(View.empty(lengths, op.dtype).shape, 0, op.dtype)]

    return Lowering(lower, range(node.nin), is_recomputable=True)


@register_lowering(basic.ARange)
def _lower_arange(op: basic.ARange, node: Apply, static: StaticVariables) -> Lowering | None:
    def lower(recorder: Recorder, *arguments: np.ndarray) -> list[View]:
        start, stop, step = map(int, arguments)
        length = len(range(start, stop, step))
        if length <= _MAX_CONSTANT_ARANGE_LENGTH:
            return [recorder.constant(np.arange(start, stop, step), op.dtype)]
        multiples = recorder.apply_op("Mul", "int64", get_arange(length, "int64"), step)
        return [recorder.cast(recorder.apply_op("Add", "int64", multiples, start), op.dtype)]

    has_integer_inputs = all("int" in v.dtype for v in node.inputs)
    return Lowering(lower, range(3), is_recomputable=True) if has_integer_inputs else None


@register_lowering(basic.Eye)
def _lower_eye(op: basic.Eye, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, n: np.ndarray, m: np.ndarray, k: np.ndarray) -> list[View]:
        row_count, column_count = View.empty((n, m), op.dtype).shape
        rows = get_arange(row_count, "int64")[:, None]
        diagonal_columns = recorder.apply_op("Add", "int64", rows, int(k))
        columns = get_arange(column_count, "int64")[None]
        return [recorder.apply_op("EQ", op.dtype, diagonal_columns, columns)]

    return Lowering(lower, range(3), is_recomputable=True)


def _concatenate(recorder: Recorder, arrays: Sequence[View], axis: int, dtype: str) -> View:
    lengths = [array.shape[axis] for array in arrays]
    shape = list(arrays[0].shape)
    shape[axis] = sum(lengths)
    result = View.empty(shape, dtype)
    result.buffer.may_be_sparse = any(array.buffer.may_be_sparse for array in arrays)
    for array, region in zip(arrays, _split_view(result, axis, lengths), strict=True):
        if array.shape != region.shape:
            shapes = [x.shape for x in arrays]
            raise ValueError(f"Can't concatenate arrays of shapes {shapes} along axis {axis}.")
        recorder.write(copy_values, [array], [region], is_disjoint=True)
    return result


def _split_view(x: View, axis: int, lengths: Sequence[int]) -> list[View]:
    """Return consecutive slices of `x` that have the given `lengths` along `axis`."""
    if min(lengths, default=0) < 0 or sum(lengths) != x.shape[axis]:
        raise ValueError(f"Can't split an axis of length {x.shape[axis]} into lengths {lengths}.")
    leading = [slice(None)] * (axis % x.ndim)
    stops = np.cumsum(lengths).tolist()
    return [x[*leading, stop - length : stop] for length, stop in zip(lengths, stops, strict=True)]


@register_lowering(basic.MakeVector)
def _lower_make_vector(op: basic.MakeVector, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, *scalars: View) -> list[View]:
        return [_concatenate(recorder, [x[None] for x in scalars], 0, op.dtype)]

    return Lowering(lower)


@register_lowering(basic.Join)
def _lower_join(op: basic.Join, node: Apply, static: StaticVariables) -> Lowering:
    dtype = node.outputs[0].dtype
    return Lowering(lambda recorder, *arrays: [_concatenate(recorder, arrays, op.axis, dtype)])


@register_lowering(Roll)
def _lower_roll(op: Roll, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View) -> list[View]:
        axis, length = x.ndim - 1, x.shape[-1]
        shift = op.shift % max(length, 1)
        head, tail = _split_view(x, axis, [length - shift, shift])
        return [_concatenate(recorder, [tail, head], axis, x.dtype)]

    return Lowering(lower)


@register_lowering(basic.Split)
def _lower_split(op: basic.Split, node: Apply, static: StaticVariables) -> Lowering:
    def lower(recorder: Recorder, x: View, splits: np.ndarray) -> list[View]:
        lengths = splits.tolist()
        if len(lengths) != node.nout:
            raise ValueError(f"Split got lengths {lengths}; expected {node.nout} of them.")
        return _split_view(x, op.axis, lengths)

    return Lowering(lower, [1], is_recomputable=True)
