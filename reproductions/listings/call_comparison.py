"""`descent diff --whole --run`: the comparison of two scripts' recordings, call by call."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType

from reproductions.common.errors import InputError, SourceLocation
from reproductions.listings.call_recording import (
    MAX_SKIPPED_CALLS,
    Call,
    Fingerprint,
    Recording,
    compute_fingerprint,
    list_graphs,
    list_inputs,
    record_script,
)
from reproductions.listings.printed_numbers import find_unmatched_lines
from reproductions.listings.value_matching import Match, Snapshots, get_tolerance, match_values
from reproductions.problems.state_names import assign_state_names
from reproductions.scripts.observer import ObservedFunction
from reproductions.scripts.script import Script

_MAX_NAMES = 3
_MAX_QUOTED_CHARACTERS = 100


def report_scripts(
    scripts: Sequence[Script], call_count: int, tolerance: float | None
) -> tuple[bool, list[str]]:
    """Run both `scripts`, and return whether they agree and the lines of a report.

    Raise InputError if one fails before any difference, or if there is nothing to compare.
    """
    left = record_script(scripts[0], call_count)
    right = record_script(scripts[1], call_count, leader=left)
    comparison = _ScriptComparison(left, right, tolerance)
    difference = comparison.compare_calls()
    if not difference:
        _check_recordings(left, right)
        difference = comparison.compare_lengths() or comparison.compare_printed_numbers()
    lines = [line for pair in comparison.pairs.values() for line in pair.format_errors()]
    if difference:
        return False, [*lines, f"The scripts disagree. {difference[0]}", *difference[1:]]
    largest_error = max([0, *(x for p in comparison.pairs.values() for x in p.errors.values())])
    return True, [
        *lines,
        f"The scripts agree in all that was compared: the largest relative error is "
        f"{largest_error:.2g}.",
        *(f"Not compared: {omission}." for omission in comparison.list_omissions()),
    ]


def _check_recordings(*recordings: Recording) -> None:
    for recording in recordings:
        if recording.error and any(call.outputs is None for call in recording.calls):
            raise InputError(
                f"{recording.error}\nThe first {len(recording.calls):,} calls had no difference. "
                "Skipped calls may have caused this error: raise --calls to execute them."
            )
        if recording.error:
            raise InputError(recording.error)
    if not any(recording.calls for recording in recordings):
        raise InputError("Neither script calls a compiled function, so --run compares nothing.")


class _Side:
    """One script's function, with the names and locations of its variables."""

    def __init__(self, function: ObservedFunction, recording: Recording) -> None:
        self.function = function
        self.recording = recording
        self.inputs = list_inputs(function)
        self.name = function.name or f"the function of line {function.location[1]}"
        shared = [x for x in self.inputs if x not in function.inputs]
        names = assign_state_names([], [*function.updates, *shared])
        names |= {x: x.name or f"argument {i}" for i, x in enumerate(function.inputs, 1)}
        self.names = {
            x: name if x.name else recording.names.get(x, name) for x, name in names.items()
        }
        self.output_names = {
            x: recording.names.get(x, f"output {i}") for i, x in enumerate(function.outputs, 1)
        }

    def format_names(self, variables: Sequence[Variable], are_outputs: bool = False) -> str:
        names = [(self.output_names if are_outputs else self.names)[x] for x in variables]
        remainder = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
        return ", ".join(names[:_MAX_NAMES]) + remainder

    def locate_graph(self, graph: object) -> SourceLocation:
        """Return the script's innermost line that built `graph`, or else compiled the function."""
        traces = getattr(getattr(graph, "tag", None), "trace", [])
        frames = [(file, line) for trace in traces for file, line, *_ in trace]
        locations = (x for x in reversed(frames) if self.recording.is_script_file(x[0]))
        return next(locations, self.function.location)


class _Structure(NamedTuple):
    """The operations of a function's graph, and a map from each leaf to its first consumer."""

    nodes: list[tuple[object, list[int]]]
    leaves: dict[Variable, Variable]


def _get_structure(function: ObservedFunction) -> _Structure:
    indices: dict[Variable, int] = {}
    structure = _Structure([], {})
    graphs = list_graphs(function)
    for node in toposort(graphs):
        for x in [*node.inputs, *node.outputs]:
            indices.setdefault(x, len(indices))
            if x.owner is None:
                structure.leaves.setdefault(x, node.outputs[0])
        structure.nodes.append((node.op, [indices[x] for x in node.inputs]))
    structure.leaves.update({x: x for x in graphs if x.owner is None and x not in indices})
    roots = [*graphs, *function.updates, *function.givens]
    structure.nodes.append((None, [indices.setdefault(x, len(indices)) for x in roots]))
    return structure


class _FunctionPair:
    """The comparison of two functions that the scripts call at the same points."""

    def __init__(self, left: _Side, right: _Side, tolerance: float | None) -> None:
        self.sides = left, right
        self.tolerance = tolerance
        self.call_count = self.executed_count = 0
        self.errors: dict[tuple[str, str], float] = {}  # the largest, by the names on each side
        self._omissions: dict[str, None] = {}
        self._structures = _get_structure(left.function), _get_structure(right.function)
        self.has_same_graph = self._structures[0].nodes == self._structures[1].nodes
        leaves = (structure.leaves for structure in self._structures)
        self._counterparts = dict(zip(*leaves, strict=False)) if self.has_same_graph else {}
        # Index pairs of inputs that must be equal. If the graphs differ, they start as all pairs,
        # and each executed call removes those that are unequal.
        self._input_pairs = [
            (i, j)
            for i, x in enumerate(left.inputs)
            for j, y in enumerate(right.inputs)
            if not self.has_same_graph or self._counterparts.get(x) is y
        ]
        self._unpaired_indices = set[int](), set[int]()  # inputs that vary in skipped calls
        self._previous_calls: tuple[Call, Call] | None = None

    def compare_call(self, left: Call, right: Call) -> Iterator[str]:
        """Yield a description of each difference: in the results, and then in their causes."""
        self.call_count += 1
        is_executed = left.outputs is not None and right.outputs is not None
        self.executed_count += is_executed
        if left.outputs is not None and right.outputs is not None:
            yield from self._compare_values(left.outputs, right.outputs, are_outputs=True)
        if left.variables is not None and right.variables is not None:
            yield from self._compare_values(left.variables, right.variables, are_outputs=False)
        yield from self._compare_inputs(left, right, is_executed)
        if self.call_count == 1:
            yield from self._compare_constants()
        self._previous_calls = left, right

    def _compare_values(
        self, left: Snapshots, right: Snapshots, are_outputs: bool
    ) -> Iterator[str]:
        for match in match_values(left, right, not are_outputs, self.tolerance):
            groups = zip(self.sides, (match.left, match.right), strict=True)
            names = [side.format_names(group, are_outputs) for side, group in groups]
            if not (match.left and match.right):
                side, name = (self.sides[0], names[0]) if match.left else (self.sides[1], names[1])
                description = f"{name} of {side.name}, which only {side.recording.filename} has"
                self._omissions[description] = None
                if are_outputs and not (left and right):
                    yield description
                continue
            key = names[0], names[1]
            self.errors[key] = max(self.errors.get(key, 0), match.error)
            if not match.agrees:
                yield self._describe_match(match, left, right, are_outputs)
            elif not all(np.isfinite(left[x].value).all() for x in match.left):
                self._omissions["the values that are NaN or infinite in both scripts"] = None

    def _describe_match(
        self, match: Match, left: Snapshots, right: Snapshots, are_outputs: bool
    ) -> str:
        descriptions = []
        groups = match.left, match.right
        for side, keys, snapshots in zip(self.sides, groups, (left, right), strict=True):
            graph = keys[0] if are_outputs else side.function.updates[keys[0]]
            value = snapshots[keys[0]].value
            text = f" = {value.item()!r}" if value.size == 1 else f" of shape {value.shape}"
            name = side.format_names(keys, are_outputs) + (text if len(keys) == 1 else "")
            descriptions.append(f"{name} ({_format_location(side.locate_graph(graph))})")
        error = f", with a relative error of {match.error:.2g}" if match.error < np.inf else ""
        return f"{descriptions[0]} differs from {descriptions[1]}{error}"

    def _compare_inputs(self, left: Call, right: Call, is_executed: bool) -> Iterator[str]:
        """Compare the arguments, and the values that the scripts assigned to shared variables."""
        pairs = self._input_pairs
        equal = [(i, j) for i, j in pairs if self._are_close(left.inputs[i], right.inputs[j])]
        if is_executed and not self.has_same_graph:
            self._input_pairs = equal
            return
        for i, j in pairs if len(equal) < len(pairs) else ():
            if all(i != k for k, _ in equal) or all(j != k for _, k in equal):
                x, y = (s.names[s.inputs[k]] for s, k in zip(self.sides, (i, j), strict=True))
                yield f"the input {x} differs" + ("" if x == y else f" from {y}")
                return
        if not is_executed and self._previous_calls:
            for index, call in enumerate([left, right]):
                previous = self._previous_calls[index].inputs
                changed = {k for k, x in enumerate(call.inputs) if x != previous[k]}
                self._unpaired_indices[index].update(changed - {pair[index] for pair in pairs})

    def list_omissions(self) -> Iterator[str]:
        yield from self._omissions
        descriptions = [
            f"{side.format_names([side.inputs[k] for k in sorted(indices)])} of {side.name}"
            for side, indices in zip(self.sides, self._unpaired_indices, strict=True)
            if indices
        ]
        if descriptions:
            yield f"in skipped calls, the inputs that have no equal: {'; '.join(descriptions)}"

    def _compare_constants(self) -> Iterator[str]:
        """Compare the constants of equal graphs. A threshold may have no effect in a few calls."""
        for pair in self._counterparts.items():
            if not all(isinstance(x, Constant) and isinstance(x.type, TensorType) for x in pair):
                continue
            if not self._are_close(*(compute_fingerprint(x.data, "float64") for x in pair)):
                x, y = (
                    f"{x.data if x.data.size == 1 else f'of shape {x.data.shape}'} "
                    f"({_format_location(side.locate_graph(structure.leaves[x]))})"
                    for x, side, structure in zip(pair, self.sides, self._structures, strict=True)
                )
                yield f"the constant {x} differs from {y}"
                return

    def _are_close(self, a: Fingerprint, b: Fingerprint) -> bool:
        if a == b or a.size != b.size:
            return a == b
        allowed = get_tolerance([a.dtype, b.dtype], self.tolerance) * max(a.norm, b.norm)
        return max(abs(a.projection - b.projection), abs(a.norm - b.norm)) <= allowed

    def format_errors(self) -> Iterator[str]:
        left, right = self.sides
        yield (
            f"{_join_names(left.name, right.name)}: {self.executed_count:,} of "
            f"{self.call_count:,} calls executed; "
            f"{'the same' if self.has_same_graph else 'different'} operations; "
            "largest relative errors:"
        )
        for names, error in self.errors.items():
            yield f"  {error:>8.2g}  {_join_names(*names)}"


class _ScriptComparison:
    """Each `compare_` method returns the lines that describe the first difference, if any."""

    def __init__(self, left: Recording, right: Recording, tolerance: float | None) -> None:
        self.recordings = left, right
        self.tolerance = tolerance
        self.pairs: dict[tuple[ObservedFunction, ObservedFunction], _FunctionPair] = {}
        self._omissions: dict[str, None] = {}

    def compare_calls(self) -> list[str]:
        left, right = self.recordings
        for a, b in zip(left.calls, right.calls, strict=False):
            key = a.function, b.function
            # One function of a port may replace several, such as those for validation and test.
            is_new_pairing = key not in self.pairs and (a.number > 1 or b.number > 1)
            if key not in self.pairs:
                sides = _Side(a.function, left), _Side(b.function, right)
                self.pairs[key] = _FunctionPair(*sides, self.tolerance)
            differences = list(self.pairs[key].compare_call(a, b))
            if is_new_pairing and (differences or a.outputs is None):
                del self.pairs[key]
                return [f"They call different functions: {_format_call(a)} and {_format_call(b)}."]
            if differences:
                return [
                    f"The first difference is in {_format_call(a)} and {_format_call(b)}:",
                    *(f"  {difference}" for difference in differences),
                ]
        return []

    def compare_lengths(self) -> list[str]:
        shorter, longer = sorted(self.recordings, key=lambda recording: len(recording.calls))
        if len(shorter.calls) == len(longer.calls) or shorter.is_truncated:
            return []
        return [
            f"{shorter.filename} ends after {len(shorter.calls):,} calls with no difference, but "
            f"the other continues with {_format_call(longer.calls[len(shorter.calls)])}."
        ]

    def compare_printed_numbers(self) -> list[str]:
        left, right = self.recordings
        outputs = (x for call in left.calls + right.calls for x in (call.outputs or {}).values())
        tolerance = get_tolerance({x.value.dtype for x in outputs}, self.tolerance)
        for a, b in find_unmatched_lines(left.printed_lines, right.printed_lines, tolerance):
            if a and b:
                return [
                    f"Their calls agree, but they print different numbers after {a.call_count:,} "
                    "calls:",
                    *(
                        f"  {x.text[:_MAX_QUOTED_CHARACTERS]!r} ({_format_location(x.location)})"
                        for x in (a, b)
                    ),
                ]
            for line in filter(None, (a, b)):
                location = _format_location(line.location)
                self._omissions[f"a number that only one script prints ({location})"] = None
        return []

    def list_omissions(self) -> Iterator[str]:
        """Yield each thing that the comparison did not exercise."""
        pairs = self.pairs.values()
        if skipped_count := sum(pair.call_count - pair.executed_count for pair in pairs):
            yield (
                f"the results of {skipped_count:,} skipped call(s), and what depends on them, such "
                "as early stopping. Raise --calls to execute more"
            )
        if any(recording.is_truncated for recording in self.recordings):
            yield f"all that follows the limit of {MAX_SKIPPED_CALLS:,} skipped calls"
        called = {function for key in self.pairs for function in key}
        for recording in self.recordings:
            for function in recording.functions:
                if function not in called:
                    location = _format_location(function.location)
                    yield f"{function.name or 'a function'} ({location}), which was never called"
        yield from dict.fromkeys(omission for pair in pairs for omission in pair.list_omissions())
        yield from self._omissions


def _format_location(location: SourceLocation) -> str:
    return f"{location[0]}, line {location[1]}"


def _format_call(call: Call) -> str:
    name = call.function.name or "a function"
    return f"call {call.number:,} of {name} ({_format_location(call.location)})"


def _join_names(left: str, right: str) -> str:
    return left if left == right else f"{left} | {right}"
