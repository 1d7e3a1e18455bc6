"""Schedules fused elementwise kernels: merges axes, divides the tasks and sets up reductions."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from symbolic.compiler.codegen.elementwise import (
    VECTOR_WIDTH,
    InnerLoop,
    Operand,
    build_elementwise_kernel,
    get_reduction_identity,
)
from symbolic.compiler.codegen.ir_builder import ITEMSIZE
from symbolic.compiler.codegen.jit import VECTOR_BYTES
from symbolic.compiler.codegen.scalars import FusedFunction, Primitive, ScalarFunction, copy_values
from symbolic.compiler.lowering.kernel_calls import KernelCall, Schedule
from symbolic.compiler.lowering.operations import Elementwise
from symbolic.compiler.lowering.views import Buffer, Shape, View, ceil_div, round_up

# The division into tasks depends only on the shape, so sums don't depend on the thread count.
_MIN_TASK_SIZE = 8192  # elements
_MAX_TASK_COUNT = 32
_MIN_PREFETCHED_BYTES = 1 << 18
_MIN_VECTORISED_LENGTH = 3  # of the last axis
# The loops for short rows take longer to compile, and save little outside these limits.
_MAX_SHORT_ROW_LENGTH = 64
_MIN_SHORT_ROW_COUNT = 256


class Output(NamedTuple):
    """An output of a kernel. With a `reduction`, `view` is broadcast along the reduced axes."""

    view: View
    reduction: str = ""
    accumulator_dtype: str = ""


def is_vectorizable(views: Sequence[View]) -> bool:
    """Return whether each of `views` is contiguous or broadcast along its last axis."""
    return all(not x.shape or _get_inner_stride(x) is not None for x in views)


def schedule_fused_group(
    schedule: Schedule, group: Sequence[Elementwise], stored_buffers: Collection[Buffer]
) -> None:
    """Schedule the operations in `group` as one kernel, which writes only `stored_buffers`."""
    inputs: dict[View, int] = {}
    produced: set[View] = set()
    for operation in group:
        for x in operation.inputs:
            if x not in produced:
                inputs.setdefault(x, len(inputs))
        produced.update(operation.outputs)

    value_indices = dict(inputs)
    value_count = len(inputs)
    instructions: list[tuple[ScalarFunction, tuple[int, ...]]] = []
    outputs: dict[Output, int] = {}
    for operation in group:
        function = operation.function
        if function is copy_values and not operation.reduction:  # a copy may change the dtype
            function = Primitive("Cast", operation.outputs[0].dtype)
        instructions.append((function, tuple([value_indices[x] for x in operation.inputs])))
        for y in operation.outputs:
            value_indices[y] = value_count
            if y.buffer in stored_buffers:
                outputs[Output(y, operation.reduction, operation.accumulator_dtype)] = value_count
            value_count += 1
    function = FusedFunction(tuple(instructions), tuple(outputs.values()))
    description = ", ".join(dict.fromkeys(map(_describe_operation, group)))
    schedule_elementwise(
        schedule, function, list(inputs), list(outputs), description, group[0].is_sequential
    )


def _describe_operation(operation: Elementwise) -> str:
    if operation.reduction:
        return f"reduce({operation.reduction})"
    if any(x.gather_offsets for x in operation.inputs + operation.outputs):
        return "scatter" if operation.is_sequential else "gather"
    if isinstance(operation.function, Primitive):
        return operation.function.name
    return getattr(operation.function, "__name__", "").strip("_")


def schedule_elementwise(
    schedule: Schedule,
    function: ScalarFunction,
    inputs: Sequence[View],
    outputs: Sequence[Output],
    description: str,
    is_sequential: bool = False,
) -> None:
    """Schedule the kernel calls that apply `function` at each element of views of one shape.

    A reduction that isn't complete within one row also needs calls that initialise its partial
    results beforehand, and combine them afterwards.
    """
    description = f"{outputs[0].view.shape}: {description}"
    input_count = len(inputs)
    views = [*inputs, *(output.view for output in outputs)]
    offsets_start = len(views)
    offset_arrays = list(dict.fromkeys(x.gather_offsets for x in views if x.gather_offsets))
    views = _merge_axes([*views, *offset_arrays])
    inputs = views[:input_count]
    outputs = [output._replace(view=views[i]) for i, output in enumerate(outputs, input_count)]
    shape = views[0].shape
    chunk_size, task_count = _divide_into_tasks(shape, outputs, is_sequential)

    def describe_operand(x: View) -> Operand:
        stride = _get_inner_stride(x)
        if stride == 0 and is_sequential and x.buffer is outputs[0].view.buffer:
            stride = None  # the kernel writes this element, so it can't be cached in a register
        if not x.gather_offsets:
            return Operand(x.dtype, stride)
        return Operand(x.dtype, stride, offsets_start + offset_arrays.index(x.gather_offsets))

    operands = list(map(describe_operand, views))
    operands[:input_count] = map(_add_input_hints, operands[:input_count], inputs, strict=True)
    arguments: dict[str, int | View] = {f"length{axis}": n for axis, n in enumerate(shape)}
    pending_reductions: list[tuple[View, Output]] = []
    for i, output in enumerate(outputs, input_count):
        view, reduction, accumulator_dtype = output
        if not reduction:
            continue
        has_task_partials = task_count > 1 and view.strides[0] == 0
        if view.strides[-1] == 0 and all(view.strides[:-1]) and not has_task_partials:
            operands[i] = Operand(
                view.dtype, 0, reduction=reduction, row_accumulator_dtype=accumulator_dtype
            )
            continue
        partials = _initialize_partials(schedule, output, task_count if has_task_partials else 1)
        views[i] = partials[0].broadcast(shape)
        operands[i] = describe_operand(views[i])._replace(
            reduction=reduction, has_task_partials=has_task_partials
        )
        if has_task_partials:
            arguments[f"x{i}_task_stride"] = partials.strides[0]
        pending_reductions.append((partials, output))
    for i, (view, operand) in enumerate(zip(views, operands, strict=True)):
        arguments |= _get_operand_arguments(f"x{i}", view, operand)

    inner_loop = _choose_inner_loop(views, operands)
    kernel = build_elementwise_kernel(
        function, tuple(operands), input_count, len(shape), inner_loop
    )
    call = KernelCall(kernel, task_count, description, chunk_size=chunk_size, **arguments)
    call.inplace_candidates = _find_inplace_candidates([*inputs, *views[offsets_start:]], outputs)
    schedule.calls.append(call)
    for partials, output in pending_reductions:
        _combine_partials(schedule, partials, output)


def _get_inner_stride(x: View) -> int | None:
    """Return the stride of `x` along its last axis in elements if it is 0 or 1, or else None."""
    if x.gather_offsets and any(x.gather_offsets.strides[-1:]):
        return None
    return {0: 0, ITEMSIZE[x.dtype]: 1}.get(x.strides[-1])


def _add_input_hints(operand: Operand, x: View) -> Operand:
    """Set `is_scalar` and `is_prefetched` in the `operand` of the input `x`."""
    if x.gather_offsets:
        return operand
    is_scalar = operand.inner_stride == 0 and not any(x.strides)
    is_prefetched = operand.inner_stride == 1 and x.unbroadcast().nbytes >= _MIN_PREFETCHED_BYTES
    return operand._replace(is_scalar=is_scalar, is_prefetched=is_prefetched)


def _get_operand_arguments(name: str, x: View, operand: Operand) -> dict[str, int | View]:
    """Return the kernel arguments for `x`: the array, and the strides not compiled in."""
    arguments: dict[str, int | View] = {name: x}
    if not operand.is_scalar:
        for axis, stride in enumerate(x.strides[:-1]):
            arguments[f"{name}_stride{axis}"] = stride
    if operand.inner_stride is None:
        arguments[f"{name}_inner_stride"] = x.strides[-1]
    return arguments


def _choose_inner_loop(views: Sequence[View], operands: Sequence[Operand]) -> InnerLoop:
    length = views[0].shape[-1]
    has_unit_strides = all(operand.inner_stride is not None for operand in operands)
    width = VECTOR_WIDTH if length >= _MIN_VECTORISED_LENGTH and has_unit_strides else 1
    reductions = [x for x, operand in zip(views, operands, strict=True) if operand.reduction]
    row_count = math.prod(views[0].shape[:-1])
    has_many_short_rows = length <= _MAX_SHORT_ROW_LENGTH and row_count >= _MIN_SHORT_ROW_COUNT
    reduces_columns = {x.strides[-2:] == (0, ITEMSIZE[x.dtype]) for x in reductions} == {True}
    has_remainder = length % width > 0
    return InnerLoop(
        width,
        has_full_vectors=length >= width,
        has_remainder=has_remainder,
        has_row_blocks=has_many_short_rows and reduces_columns and width > 1,
        avoids_masked_stores=has_many_short_rows and has_remainder and VECTOR_BYTES < 64,
    )


def _initialize_partials(schedule: Schedule, output: Output, count: int) -> View:
    """Return `count` partial results of a reduction, and schedule filling them with its identity.

    Each starts on a new cache line, to avoid false sharing between threads.
    """
    dtype = output.accumulator_dtype
    partial = View.empty(output.view.unbroadcast().shape, dtype)
    stride = round_up(partial.buffer.nbytes, 64)
    storage = View.empty([count * stride // ITEMSIZE[dtype]], dtype)
    identity = View.from_array(get_reduction_identity(output.reduction, dtype))
    inputs = [identity.broadcast(storage.shape)]
    schedule_elementwise(schedule, copy_values, inputs, [Output(storage)], "initialise reduction")
    return storage.as_strided((count, *partial.shape), (stride, *partial.strides))


def _combine_partials(schedule: Schedule, partials: View, output: Output) -> None:
    """Schedule reducing `partials` along its first axis into `output`."""
    view = output.view.unbroadcast()[None].broadcast(partials.shape)
    is_copy = partials.shape[0] == 1
    target = Output(view) if is_copy else Output(view, output.reduction, partials.dtype)
    schedule_elementwise(schedule, copy_values, [partials], [target], "finalise reduction")


def _find_inplace_candidates(
    inputs: Sequence[View], outputs: Sequence[Output]
) -> dict[Buffer, list[Buffer]]:
    """Return, for each output buffer, the input buffers that it could overwrite elementwise."""

    def get_dense_layout(x: View) -> tuple[Shape, int, int] | None:
        fills_buffer = not (x.gather_offsets or x.offset) and x.nbytes == x.buffer.nbytes
        return (x.strides, x.size, x.buffer.nbytes) if fills_buffer and not x.is_broadcast else None

    buffers = [x.buffer for x in inputs]
    unaliased = [x for x in inputs if buffers.count(x.buffer) == 1 and get_dense_layout(x)]
    return {
        y.buffer: [x.buffer for x in unaliased if get_dense_layout(x) == get_dense_layout(y)]
        for y, _, _ in outputs
    }


def _divide_into_tasks(
    shape: Shape, outputs: Sequence[Output], is_sequential: bool
) -> tuple[int, int]:
    """Return the chunk size along axis 0, and the number of tasks."""
    task_count = min(math.prod(shape) // _MIN_TASK_SIZE, _MAX_TASK_COUNT)
    for y, reduction, _ in outputs:
        if reduction and not y.strides[0] and any(y.strides):
            task_count = min(task_count, shape[0] // 8)  # each task needs an array of partials
        if is_sequential:
            start, stop = y.as_strided(y.shape[1:], y.strides[1:]).byte_bounds
            if y.gather_offsets or stop - start > abs(y.strides[0]):  # rows may overlap
                task_count = 1
    chunk_size = ceil_div(shape[0], max(1, task_count))
    if len(shape) == 1:
        chunk_size = round_up(chunk_size, 64)
    return chunk_size, ceil_div(shape[0], chunk_size)


def _merge_axes(views: Sequence[View]) -> list[View]:
    """Merge adjacent axes where the strides of all `views` allow it. At least one axis remains."""
    lengths: list[int] = []
    strides_by_axis: list[list[int]] = []
    for axis, length in enumerate(views[0].shape):
        if length == 1:
            continue
        strides = [view.strides[axis] for view in views]
        if strides_by_axis and strides_by_axis[-1] == [stride * length for stride in strides]:
            lengths[-1] *= length
            strides_by_axis[-1] = strides
        else:
            lengths.append(length)
            strides_by_axis.append(strides)
    if not lengths:
        lengths = [1]
        strides_by_axis = [[0] * len(views)]
    shape = tuple(lengths)
    return [
        View(x.buffer, x.dtype, shape, strides, x.offset, x.gather_offsets)
        for x, strides in zip(views, zip(*strides_by_axis, strict=True), strict=True)
    ]
