"""Static memory planning: workspace offsets of temporaries, loop row tables and bounds checks."""

from collections.abc import Sequence

from symbolic.compiler.lowering.kernel_calls import Schedule
from symbolic.compiler.lowering.views import Buffer, View, round_up

ALIGNMENT = 64  # bytes


def allocate_temporaries(schedule: Schedule, workspace_index: int) -> int:
    """Assign each temporary buffer an offset in the workspace, and return the workspace's size.

    Allocation is first-fit over live ranges. `workspace_index` is an index in the buffer table.
    """
    first_uses: dict[Buffer, int] = {}
    last_uses: dict[Buffer, int] = {}
    for call_index, call in enumerate(schedule.calls):
        for view in call.views:
            if view.buffer.index is None and not view.buffer.loop_row:
                first_uses.setdefault(view.buffer, call_index)
                last_uses[view.buffer] = call_index
    live: list[Buffer] = []
    for buffer, call_index in first_uses.items():
        live = [other for other in live if last_uses[other] >= call_index]
        live.sort(key=lambda other: other.offset)
        candidates = schedule.calls[call_index].inplace_candidates.get(buffer, ())
        reusable = [x for x in candidates if x in live and last_uses[x] == call_index]
        if reusable:  # preferred, because the input's memory is already in the cache
            buffer.offset = reusable[0].offset
            live.remove(reusable[0])
        else:
            buffer.offset = _find_first_fit(live, buffer.nbytes)
        buffer.index = workspace_index
        live.append(buffer)
    return max((buffer.offset + buffer.nbytes for buffer in first_uses), default=0)


def _find_first_fit(live: list[Buffer], nbytes: int) -> int:
    """Return the lowest aligned offset of a gap of `nbytes` in `live`, which is sorted."""
    offset = 0
    for buffer in live:
        if offset + nbytes <= buffer.offset:
            break
        offset = round_up(buffer.offset + buffer.nbytes, ALIGNMENT)
    return offset


def assign_loop_rows(schedule: Schedule, first_index: int) -> None:
    """Give the loop rows buffer indices from `first_index`, and fill in the loops' row tables."""
    for index, (buffer, _) in enumerate(schedule.loop_rows, first_index):
        buffer.index = index
    for buffer, entry in schedule.loop_rows:
        assert buffer.loop_row
        trace, first_row = buffer.loop_row
        entry[:] = (
            buffer.index,
            trace.buffer.index,
            trace.buffer.offset + trace.offset,
            first_row,
            trace.shape[0],
            trace.strides[0],
        )


def check_bounds(schedule: Schedule, arrays: Sequence[View]) -> None:
    """Raise AssertionError unless every view that a kernel receives lies inside its buffer.

    `arrays` are the plan's inputs and outputs, whose buffers span exactly their byte bounds.
    """
    bounds = {array.buffer: array.byte_bounds for array in arrays}
    views = {view for call in schedule.calls for view in call.views}
    views.update(buffer.loop_row.trace for buffer, _ in schedule.loop_rows if buffer.loop_row)
    for view in views:
        if view.buffer not in bounds:
            bounds[view.buffer] = _get_buffer_bounds(view.buffer)
        start, stop = view.byte_bounds
        buffer_start, buffer_stop = bounds[view.buffer]
        if view.size and not buffer_start <= start < stop <= buffer_stop:
            raise AssertionError(
                f"The fast mode planned a view of shape {view.shape} at bytes {start} to {stop} "
                f"of a buffer that spans bytes {buffer_start} to {buffer_stop}."
            )


def _get_buffer_bounds(buffer: Buffer) -> tuple[int, int]:
    """Return the byte range of a constant, a loop row or a temporary."""
    if buffer.constant is not None:
        return View.from_array(buffer.constant).byte_bounds
    if buffer.loop_row:
        trace = buffer.loop_row.trace
        return View(buffer, trace.dtype, trace.shape[1:], trace.strides[1:]).byte_bounds
    return 0, buffer.nbytes
