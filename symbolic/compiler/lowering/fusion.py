"""Loop fusion: groups elementwise operations into kernels, and orders all operations."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from symbolic.compiler.lowering.elementwise import is_vectorizable
from symbolic.compiler.lowering.operations import (
    Check,
    Elementwise,
    Operation,
    SpeculationError,
    can_fail,
)
from symbolic.compiler.lowering.views import Buffer, View

# For each operation, its predecessors, and for each of those whether the two can be fused.
type _Dependencies = dict[Operation, dict[Operation, bool]]
type _Groups = dict[Operation, _Group]

_MAX_MERGE_TARGET_SIZE = 64  # a group with this many operations absorbs no later group


@dataclass(eq=False)
class _Group:
    """Operations that form one kernel. `depth` is the longest chain of kernels that follows it."""

    depth: int
    operations: list[Operation]


def fuse_operations(operations: Sequence[Operation]) -> list[list[Operation]]:
    """Return `operations` in groups, in execution order. Each group becomes one kernel.

    Each operation is first scheduled as late as possible and fused with its consumers, so that few
    intermediate values are stored. Each group is then merged into an earlier group over the same
    arrays, where dependencies allow it.
    """
    dependencies = _find_dependencies(operations)
    groups = _group_as_late_as_possible(operations, dependencies)
    _merge_into_earlier_groups(groups, dependencies)
    indices = {operation: i for i, operation in enumerate(operations)}
    return [
        sorted(group.operations, key=indices.__getitem__)
        for group in _sort_groups(groups, dependencies)
    ]


def _get_iteration_space(operation: Operation) -> Hashable:
    """Return the key on which fused operations must agree, or None if `operation` can't fuse."""
    if not isinstance(operation, Elementwise) or operation.is_sequential:
        return None
    return operation.outputs[0].shape, is_vectorizable(operation.inputs + operation.outputs)


def _find_dependencies(operations: Sequence[Operation]) -> _Dependencies:
    """Find the read/write conflicts between `operations`.

    Two operations can be fused if each of their conflicts is on the same element of one view.
    """
    readers: dict[Buffer, list[tuple[Operation, View]]] = defaultdict(list)
    writers: dict[Buffer, list[tuple[Operation, View]]] = defaultdict(list)
    spaces = {operation: _get_iteration_space(operation) for operation in operations}
    checks = [operation for operation in operations if can_fail(operation)]
    dependencies: _Dependencies = {}
    for operation in operations:
        predecessors = dependencies[operation] = {}
        space = spaces[operation]
        reads = operation.reads
        is_disjoint = isinstance(operation, Elementwise) and operation.is_disjoint

        conflicts = [(x, writers[x.buffer]) for x in reads]
        for y in operation.outputs:
            conflicts.append((y, readers[y.buffer]))
            if not is_disjoint:
                conflicts.append((y, writers[y.buffer]))
            if y.buffer.index is not None:  # a shared variable is written only after all checks
                predecessors.update(dict.fromkeys(checks, False))
        for view, accesses in conflicts:
            for other, other_view in accesses:
                is_aligned = space is not None and space == spaces[other] and view == other_view
                is_reduction_result = (
                    isinstance(other, Elementwise) and other.reduction and view in other.outputs
                )
                can_fuse = is_aligned and not is_reduction_result
                predecessors[other] = predecessors.get(other, True) and can_fuse
        for offsets in reads[len(operation.inputs) :]:  # gather offsets must be read from memory
            predecessors.update((other, False) for other, _ in writers[offsets.buffer])

        for x in reads:
            readers[x.buffer].append((operation, x))
        for y in operation.outputs:
            if space is None and not is_disjoint:
                # This operation is a barrier, so later ones needn't depend on earlier accesses.
                readers[y.buffer] = []
                writers[y.buffer] = []
            writers[y.buffer].append((operation, y))
    return dependencies


def _group_as_late_as_possible(
    operations: Sequence[Operation], dependencies: _Dependencies
) -> _Groups:
    """Give each operation its smallest depth, and group the dependent operations of equal depth."""
    depths = dict.fromkeys(operations, 0)
    for operation in reversed(operations):
        for predecessor, can_fuse in dependencies[operation].items():
            depths[predecessor] = max(depths[predecessor], depths[operation] + (not can_fuse))
    groups = {operation: _Group(depths[operation], [operation]) for operation in operations}
    for operation in operations:
        for predecessor in dependencies[operation]:
            target, source = groups[operation], groups[predecessor]
            if target is not source and target.depth == source.depth:
                if len(source.operations) > len(target.operations):
                    target, source = source, target
                _merge_groups(groups, target, source)
    return groups


def _merge_groups(groups: _Groups, target: _Group, source: _Group) -> None:
    target.operations += source.operations
    groups.update(dict.fromkeys(source.operations, target))


def _merge_into_earlier_groups(groups: _Groups, dependencies: _Dependencies) -> None:
    """Merge each group into an earlier one that accesses the same view or is a predecessor."""
    groups_by_access: dict[Hashable, list[_Group]] = defaultdict(list)
    for group in sorted(dict.fromkeys(groups.values()), key=lambda group: -group.depth):
        space = _get_iteration_space(group.operations[0])
        if space is None:
            continue
        views = [x for operation in group.operations for x in operation.inputs + operation.outputs]
        accesses = dict.fromkeys((space, x) for x in views if x.shape and not x.is_broadcast)
        predecessors: dict[_Group, bool] = {}
        for operation in group.operations:
            for other, can_fuse in dependencies[operation].items():
                if groups[other] is not group:
                    predecessors[groups[other]] = predecessors.get(groups[other], True) and can_fuse

        candidates = [other for access in accesses for other in groups_by_access[access][-2:]]
        candidates += [other for other, can_fuse in predecessors.items() if can_fuse]
        for target in sorted(candidates, key=lambda target: -target.depth):
            is_ready = all(other is target or other.depth > target.depth for other in predecessors)
            has_capacity = len(target.operations) < _MAX_MERGE_TARGET_SIZE
            if is_ready and has_capacity and predecessors.get(target, True):
                _merge_groups(groups, target, group)
                group = target
                break
        for access in accesses:
            groups_by_access[access].append(group)


def _sort_groups(groups: _Groups, dependencies: _Dependencies) -> Iterator[_Group]:
    """Yield the groups in depth-first topological order, so that results are used while cached.

    The guards come first, since the work before one that fails is wasted.
    """
    predecessors = {
        group: dict.fromkeys(
            groups[other] for operation in group.operations for other in dependencies[operation]
        )
        for group in dict.fromkeys(groups.values())
    }
    visited: set[_Group] = set()
    guards = [
        group
        for operation, group in groups.items()
        if isinstance(operation, Check) and operation.create_error is SpeculationError
    ]
    stack = list(reversed([*guards, *predecessors]))
    while stack:
        group = stack[-1]
        if group in visited:
            stack.pop()
            continue
        pending = [x for x in predecessors[group] if x not in visited and x is not group]
        if pending:
            stack += sorted(pending, key=lambda other: other.depth)
        else:
            visited.add(group)
            yield group
