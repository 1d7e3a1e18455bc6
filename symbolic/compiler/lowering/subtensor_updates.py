"""Chains of subtensor updates, as `set_subtensor` and the gradient of indexing produce them.

The recorder keeps the original array and the list of updates for each result. A further update,
or a sum of two such results, restarts from the original, so the intermediate array is dead code.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from symbolic.compiler.codegen.scalars import Primitive, copy_values
from symbolic.compiler.lowering.recorder import Recorder, SubtensorUpdate
from symbolic.compiler.lowering.views import View

_MAX_CHAIN_LENGTH = 12


def apply_updates(recorder: Recorder, x: View, updates: Sequence[SubtensorUpdate]) -> View:
    """Return a copy of `x` with `updates` applied in order."""
    original, earlier_updates = recorder.get_update_chain(x)
    if len(earlier_updates) + len(updates) > _MAX_CHAIN_LENGTH:
        original = x
        earlier_updates = []
    updates = [*earlier_updates, *updates]
    axis_order = None if original.is_broadcast else original.axis_order
    result = View.empty(original.shape, original.dtype, axis_order)
    regions = [update.select(result) for update in updates]
    if _is_partition(regions, result):  # each element is written once, so no copy is needed
        result.buffer.may_be_sparse = any(update.values.buffer.may_be_sparse for update in updates)
        for update, region in zip(updates, regions, strict=True):
            values = update.values.broadcast(region.shape)
            if update.is_increment:
                dtype = promote_dtypes(region, values)
                values = recorder.apply_op("Add", dtype, update.select(original), values)
            recorder.write(copy_values, [values], [region], is_disjoint=True)
    else:
        recorder.write(copy_values, [original], [result])
        for update, region in zip(updates, regions, strict=True):
            apply_update_in_place(recorder, update, region)
    recorder.update_chains[result] = original, updates
    return result


def _is_partition(regions: Sequence[View], array: View) -> bool:
    """Return whether `regions` certainly cover each element of `array` exactly once."""
    return (
        not any(region.may_overlap_itself() for region in regions)
        and not any(a.may_overlap(b) for a, b in itertools.combinations(regions, 2))
        and sum(region.size for region in regions) == array.size
    )


def apply_update_in_place(recorder: Recorder, update: SubtensorUpdate, region: View) -> None:
    """Record the write of `update` into `region`, which is a result of `update.select`."""
    is_sequential = region.may_overlap_itself()
    if update.is_increment:
        add = Primitive("Add", promote_dtypes(region, update.values))
        recorder.write(add, [region, update.values], [region], is_sequential)
    else:
        recorder.write(copy_values, [update.values], [region], is_sequential)


def promote_dtypes(a: View, b: View) -> str:
    """Return the dtype of `a + b` under NumPy's rules."""
    return a.dtype if a.dtype == b.dtype else np.result_type(a.dtype, b.dtype).name


def add_arrays(recorder: Recorder, dtype: str, a: View, b: View) -> View:
    """Return a + b. If one is a chain of increments of zeros, apply those to the other."""
    if a.shape == b.shape and a.dtype == b.dtype == dtype:
        for dense, sparse in (a, b), (b, a):
            original, updates = recorder.get_update_chain(sparse)
            if updates and original.scalar_value == 0 and all(x.is_increment for x in updates):
                return apply_updates(recorder, dense, updates)
    return recorder.apply_op("Add", dtype, a, b)
