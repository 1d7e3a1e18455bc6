"""Assign unique names to a run's shared variables, for checkpoints and recorded state."""

import linecache
import re
from collections import Counter
from collections.abc import Iterable

from pytensor.compile import SharedVariable

from reproductions.common.code_origin import is_user_file

_ASSIGNMENT = re.compile(r"\s*([\w.]+(?:\[.*?\])?(?:\s*,\s*[\w.]+)*)\s*(?::[^=]+)?=[^=]")
_RESERVED_NAMES = "step", "cost", "epoch"  # columns of the tables of recorded state


def assign_unique_names(variables: Iterable[SharedVariable]) -> dict[SharedVariable, str]:
    """Return each variable's name, with the suffix `#2`, `#3` and so on if it is repeated."""
    return _deduplicate_names({variable: variable.name for variable in variables})


def assign_state_names(
    known_state: Iterable[SharedVariable], other_state: Iterable[SharedVariable]
) -> dict[SharedVariable, str]:
    """Return unique names for both groups of variables, in that order.

    An unnamed variable of `other_state` takes the name it is assigned to in the user's source.
    """
    names = {variable: variable.name for variable in known_state}
    other_state = [variable for variable in dict.fromkeys(other_state) if variable not in names]
    use_counts: Counter[tuple[str, ...]] = Counter()
    source_names = {}
    # The statement `m, v = ...` creates its variables in that order.
    for variable in sorted(other_state, key=get_creation_index):
        if not variable.name and (targets := _find_assignment_targets(variable)):
            source_names[variable] = targets[use_counts[targets] % len(targets)]
            use_counts[targets] += 1
    names |= {variable: variable.name or source_names.get(variable) for variable in other_state}
    return _deduplicate_names(names, _RESERVED_NAMES)


def get_creation_index(variable: SharedVariable) -> int:
    """Return a number that is higher for a variable that was created later."""
    return int(variable.auto_name.removeprefix("auto_"))


def _deduplicate_names(
    names: dict[SharedVariable, str | None], reserved_names: Iterable[str] = ()
) -> dict[SharedVariable, str]:
    counts = Counter(reserved_names)
    unique_names = {}
    for variable, name in names.items():
        name = name or "unnamed"
        counts[name] += 1
        unique_names[variable] = name if counts[name] == 1 else f"{name}#{counts[name]}"
    return unique_names


def _find_assignment_targets(variable: SharedVariable) -> tuple[str, ...]:
    """Return the target names of the user's innermost assignment that created `variable`.

    PyTensor records the stack trace. Lines are matched as text, since they may be Python 2.
    """
    frames = [frame for trace in getattr(variable.tag, "trace", []) for frame in trace]
    for file, line, *_ in reversed(frames):
        if is_user_file(file) and (assignment := _ASSIGNMENT.match(linecache.getline(file, line))):
            targets = assignment[1].partition("[")[0].split(",")
            return tuple(target.strip().rpartition(".")[2] for target in targets)
    return ()
