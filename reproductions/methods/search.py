"""From SPECs with ranges, such as `adam[lr=1e-5..0.1]`, to the trials of a search."""

from collections.abc import Sequence
from dataclasses import replace

from reproductions.common.console import log_message
from reproductions.common.errors import InputError, check_integers
from reproductions.methods.search_space import draw_points, parse_axis
from reproductions.methods.specs import (
    Grid,
    Method,
    ParsedSpec,
    Spec,
    expand_grid,
    list_rule_arguments,
    merge_methods,
    parse_specs,
)
from symbolic.rules.ranges import SearchRange
from symbolic.updates.hyperparameters import find_annotations

DEFAULT_TRIAL_COUNT = 16
MAX_TRIAL_COUNT = 10_000


def parse_search(specs: Sequence[Spec], trials: int | None, tune: bool) -> list[Method]:
    """Return `trials` methods for each SPEC that has a range, and the grid of each other SPEC.

    With `tune`, a hyperparameter that a SPEC omits has the range that its rule declares.
    """
    trial_count = DEFAULT_TRIAL_COUNT if trials is None else trials
    check_integers(trials=trial_count)
    if trial_count > MAX_TRIAL_COUNT:
        raise InputError(f"trials is {trial_count:,}; expected at most {MAX_TRIAL_COUNT:,}.")

    parsed_specs = [_add_declared_ranges(spec) if tune else spec for spec in parse_specs(specs)]
    if (tune or trials) and not any(spec.has_range for spec in parsed_specs):
        raise InputError(
            'No method has a range to search. Add one, as in "adam[lr=1e-5..0.1]"'
            + ("." if tune else ", or use --tune.")
        )
    methods = []
    for index, spec in enumerate(parsed_specs):
        if spec.has_range:
            drawn = _draw_trials(spec, trial_count)
            methods += [replace(method, search_index=index) for method in drawn]
        else:
            methods += expand_grid(spec)
            if tune:
                log_message(f"{spec.name} has no range to search, so it runs as given.")
    return merge_methods(methods)


def _add_declared_ranges(spec: ParsedSpec) -> ParsedSpec:
    """Add the ranges of the hyperparameters that neither `spec` nor a `partial` sets."""
    declared = find_annotations(list_rule_arguments(spec.name, spec.user_rule), SearchRange)
    bound_names = getattr(spec.user_rule.original, "keywords", ()) if spec.user_rule else ()
    grid: Grid = {name: [bounds] for name, bounds in declared.items() if name not in bound_names}
    return spec._replace(grid=grid | spec.grid)


def _draw_trials(spec: ParsedSpec, count: int) -> list[Method]:
    """Return `count` methods from the ranges and lists of `spec`, or all if there are fewer."""
    axes = {name: parse_axis(name, values) for name, values in sorted(spec.grid.items())}
    ranges = {name: axis for name, axis in axes.items() if isinstance(axis, SearchRange)}
    bounds: Grid = {name: [axis.low, axis.high] for name, axis in ranges.items()}
    expand_grid(spec._replace(grid=spec.grid | bounds))  # rejects a bound that the rule would

    arguments = list_rule_arguments(spec.name, spec.user_rule)
    defaults = {argument.name: argument.default for argument in arguments}
    integer_names = [
        name
        for name, axis in ranges.items()
        if isinstance(axis.low + axis.high, int) and not isinstance(defaults.get(name), float)
    ]
    points = draw_points(axes, count, integer_names)
    if len(points) < count:
        log_message(f"The ranges of {spec.name} have only {len(points)} distinct rounded settings.")
    grids = [{name: [value] for name, value in point.items()} for point in points]
    return [method for grid in grids for method in expand_grid(spec._replace(grid=grid))]
