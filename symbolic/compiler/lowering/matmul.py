"""Schedules a matmul: chooses the panel layout, the tasks, and whether to compute nonzero masks."""

from symbolic.compiler.codegen.ir_builder import ITEMSIZE
from symbolic.compiler.codegen.jit import VECTOR_BYTES, VECTOR_REGISTER_COUNT
from symbolic.compiler.codegen.matmul import (
    MASK_VECTOR_WIDTH,
    MAX_TILE_ROWS,
    PANEL_DEPTH,
    TRANSPOSE_BLOCK_SIZE,
    PanelLayout,
    build_mask_kernel,
    build_matmul_kernel,
)
from symbolic.compiler.codegen.scalars import Primitive
from symbolic.compiler.codegen.thread_pool import thread_pool
from symbolic.compiler.lowering.elementwise import Output, schedule_elementwise
from symbolic.compiler.lowering.kernel_calls import KernelCall, Schedule
from symbolic.compiler.lowering.views import View, ceil_div, round_up

# Maps each supported `PanelLayout.vector_count` to its `dense_vector_count`.
if VECTOR_REGISTER_COUNT == 16:
    _DENSE_VECTOR_COUNTS = {1: 1, 2: 2, 3: 3, 4: 2, 6: 2, 8: 2, 10: 2}
else:
    _DENSE_VECTOR_COUNTS = {1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 3, 8: 4, 10: 5}
_MIN_PARALLEL_MULTIPLICATIONS = 2**18
# The sparse microkernel runs where A's density is under this times the panel's vector count.
_SPARSE_PERCENT_PER_VECTOR = 8


def is_packable(B: View) -> bool:
    """Return whether the matmul kernel can pack the right operand `B` without a prior copy."""
    itemsize = ITEMSIZE[B.dtype]
    if B.strides[-1] == itemsize:
        return True
    return B.strides[-2] == itemsize and B.shape[-2] >= TRANSPOSE_BLOCK_SIZE


def schedule_matmul(schedule: Schedule, A: View, B: View, C: View) -> None:
    """Schedule the kernel calls of C = A·B, with up to two batch axes and a C-contiguous `C`."""
    description = f"{A.shape} × {B.shape}"
    A, B, C = (x.dimshuffle(["x"] * (4 - x.ndim) + [*range(x.ndim)]) for x in (A, B, C))
    outer_batch_size, inner_batch_size, m, k = A.shape
    n = B.shape[-1]
    batch_size = outer_batch_size * inner_batch_size
    layout = _choose_panel_layout(A.dtype, n)
    is_b_column_major = B.strides[-1] != ITEMSIZE[B.dtype]
    may_skip_zeros = layout.vector_count > 2 and batch_size == 1 and A.buffer.may_be_sparse
    masks = _schedule_masks(schedule, A[0, 0]) if may_skip_zeros else None
    is_parallel = batch_size * m * k * n >= _MIN_PARALLEL_MULTIPLICATIONS

    # Split-K. The update of a weight matrix divides its rows among the cores, so that each core
    # can multiply by the rows that are already in its cache.
    can_split_k = k > max(m, 2 * PANEL_DEPTH) and not is_b_column_major and batch_size == 1
    k_chunk_count = max(2, min(8, k // (8 * m))) if is_parallel and can_split_k else 1
    k_chunk_size = round_up(ceil_div(k, k_chunk_count), PANEL_DEPTH)
    k_chunk_count = ceil_div(k, k_chunk_size)

    panel_count = ceil_div(n, layout.column_count)
    tasks_per_row_chunk = panel_count * k_chunk_count * batch_size
    row_chunk_count = ceil_div(m, MAX_TILE_ROWS)
    if is_parallel:  # the division of the rows doesn't affect the result's bits
        chunks_for_all_threads = ceil_div(thread_pool.max_threads, tasks_per_row_chunk)
        row_chunk_count = max(row_chunk_count, min(chunks_for_all_threads, m // 16))
        if row_chunk_count > 1 and row_chunk_count * tasks_per_row_chunk % 2:
            row_chunk_count += 1  # for an even number of tasks
    row_chunk_size = ceil_div(m, row_chunk_count)
    row_chunk_count = ceil_div(m, row_chunk_size)

    partials = View.empty((k_chunk_count, m, n), A.dtype) if k_chunk_count > 1 else C
    call = KernelCall(
        build_matmul_kernel(layout, is_b_column_major, masks is not None),
        tasks_per_row_chunk * row_chunk_count,
        description,
        A=A,
        B=B,
        C=partials,
        masks=masks or A,  # not read if there are no masks
        m=m,
        k=k,
        n=n,
        A_row_stride=A.strides[-2],
        A_column_stride=A.strides[-1],
        B_stride=B.strides[-1 if is_b_column_major else -2],
        max_sparse_percent=_SPARSE_PERCENT_PER_VECTOR * layout.vector_count,
        row_chunk_size=row_chunk_size,
        k_chunk_size=k_chunk_size,
        panel_count=panel_count,
        row_chunk_count=row_chunk_count,
        k_chunk_count=k_chunk_count,
        inner_batch_size=inner_batch_size,
        A_outer_stride=A.strides[0],
        A_inner_stride=A.strides[1],
        B_outer_stride=B.strides[0],
        B_inner_stride=B.strides[1],
        C_outer_stride=C.strides[0],
        C_inner_stride=C.strides[1],
    )
    call.is_parallel &= is_parallel
    schedule.calls.append(call)
    if k_chunk_count > 1:
        terms = [partials[i] for i in range(k_chunk_count)]
        add = Primitive("Add", A.dtype)
        schedule_elementwise(schedule, add, terms, [Output(C[0, 0])], "split-K sum")


def _choose_panel_layout(dtype: str, n: int) -> PanelLayout:
    """Return the narrowest layout that covers `n` columns with as few panels as the widest."""
    largest_power_of_two = 1 << (n.bit_length() - 1)
    vector_width = min(VECTOR_BYTES // ITEMSIZE[dtype], largest_power_of_two)
    total_vector_count = ceil_div(n, vector_width)
    panel_count = ceil_div(total_vector_count, max(_DENSE_VECTOR_COUNTS))
    min_vector_count = ceil_div(total_vector_count, panel_count)
    vector_count = min(count for count in _DENSE_VECTOR_COUNTS if count >= min_vector_count)
    return PanelLayout(dtype, vector_width, vector_count, _DENSE_VECTOR_COUNTS[vector_count])


def _schedule_masks(schedule: Schedule, A: View) -> View | None:
    """Return the nonzero masks of the matrix `A`, and schedule their kernel call if it is new.

    Return None if `A` is too small, or is contiguous along neither axis.
    """
    m, k = A.shape
    itemsize = ITEMSIZE[A.dtype]
    if min(m, k) < MASK_VECTOR_WIDTH or itemsize not in A.strides:
        return None
    if A not in schedule.masks:
        schedule.masks[A] = View.empty((ceil_div(k, PANEL_DEPTH), m), "int64")
        is_column_major = A.strides[1] != itemsize
        chunk_count = max(1, min(thread_pool.max_threads, A.size // 2**14))
        chunk_size = round_up(ceil_div(m, chunk_count), MASK_VECTOR_WIDTH)
        call = KernelCall(
            build_mask_kernel(A.dtype, is_column_major),
            task_count=ceil_div(m, chunk_size),
            description=f"{A.shape}: nonzero elements",
            A=A,
            masks=schedule.masks[A],
            m=m,
            k=k,
            stride=A.strides[1 if is_column_major else 0],
            chunk_size=chunk_size,
        )
        schedule.calls.append(call)
    return schedule.masks[A]
