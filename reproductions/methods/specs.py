"""Parse a SPEC, such as `chf[lr=0.1,1.0]`, `ste+sgd` or `my_rules.py:Lion`, into methods."""

import ast
import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reproductions.common.errors import InputError
from reproductions.methods.arguments import AnyRule, RuleCall, is_rule, list_arguments
from reproductions.methods.search_space import is_range
from reproductions.methods.user_code import UserRule, load_rule, snapshot_rule
from symbolic.binary import REPRESENTATIONS
from symbolic.full_batch.base import FullBatchMethod
from symbolic.graph.variables import Updates
from symbolic.methods import ALIASES, ALL_RULES, BOOLEAN_ALIASES, BUILT_IN
from symbolic.updates.bits import requires_bits
from symbolic.updates.hyperparameters import (
    check_hyperparameters,
    get_declared_ranges,
    get_rule_signature,
)

MAX_RUNS = 100_000
# Bop's own defaults are for the parity chain, whose gradients are about 1e7. These were selected
# on MNIST's validation split.
_NETWORK_DEFAULTS = {"bop": {"gamma": 0.9999, "tau": 1e-7}}
# A rule's arguments with these names are supplied by `build_step`, and are not hyperparameters.
_SUPPLIED_ARGUMENTS = "inputs", "outputs", "curvature", "total_steps"
_SPEC = re.compile(r"(?s)(?P<name>.*?)(?:\[(?P<grid>[^\[\]]*)\])?")
_GRID_ITEM = re.compile(r"(?s)\s*(?:(?P<name>\w+)\s*=)?\s*(?P<value>.*?)\s*")
_GRID_SEPARATOR = re.compile(r"[,;](?![^(]*\))")  # outside parentheses

Grid = dict[str, list[object]]  # the values of each hyperparameter
# In a tuple, a representation may precede the rule, and a grid may follow it: ("ste", Lion, {...}).
Spec = str | AnyRule | tuple[str | AnyRule | Mapping[str, object], ...]


@dataclass(frozen=True)
class Method:
    """A rule with a value for each hyperparameter."""

    label: str  # such as "chf[lr=0.1]"
    name: str  # such as "chf" or "ste+chf"
    hyperparameters: dict[str, object]
    user_rule: UserRule | None  # None for a built-in method
    representation: str = ""  # a key of `REPRESENTATIONS`, or "" for real weights
    is_boolean: bool = False  # whether it is for a Boolean program instead of a network
    search_index: int | None = None  # equal for the trials of one search, which compete

    @property
    def origin(self) -> Path | bytes | None:
        """The identity of a user's rule, or None for a built-in one."""
        return self.user_rule.origin if self.user_rule else None

    @property
    def json_hyperparameters(self) -> dict[str, object]:
        """The hyperparameters as JSON. A value other than a number, text or None is its repr."""
        return {name: _convert_to_json(value) for name, value in self.hyperparameters.items()}

    @property
    def spec(self) -> str:
        """The SPEC from which `StoredMethodLoader` rebuilds it, or "" if the label loses a value.

        A rule in a file has its absolute path. A rule passed as a function has an empty path.
        """
        if not self.user_rule:
            return self.label
        try:
            grid = _parse_label_grid(self.label, self.name)
        except InputError:
            return ""
        if repr(grid) != repr({name: [value] for name, value in self.hyperparameters.items()}):
            return ""
        prefix = _join_representation(self.representation, "")
        location = f"{self.origin.parent}{os.sep}" if isinstance(self.origin, Path) else ":"
        return prefix + location + self.label.removeprefix(prefix)

    @property
    def supplied_arguments(self) -> list[str]:
        """The names of the rule's arguments that `build_step` supplies."""
        return _list_supplied_arguments(self.name, self.user_rule)

    @property
    def uses_total_steps(self) -> bool:
        """Whether the rule depends on the length of the run."""
        return "total_steps" in self.supplied_arguments

    def plan_call(self) -> RuleCall:
        """Return how to call the user's rule with these hyperparameters."""
        assert self.user_rule is not None
        return _plan_call(self.name, self.user_rule, self.hyperparameters)


class ParsedSpec(NamedTuple):
    """A rule, with the values or the range of each hyperparameter that a SPEC gives."""

    name: str
    user_rule: UserRule | None
    representation: str
    grid: Grid
    is_boolean: bool

    @property
    def has_range(self) -> bool:
        return any(is_range(value) for values in self.grid.values() for value in values)


def parse_methods(specs: Sequence[Spec], is_boolean: bool = False) -> list[Method]:
    """Return a method for each point of each SPEC's grid, without duplicates.

    With `is_boolean`, the methods are for a Boolean program. Each then has a representation, which
    is `bits` by default for a user's rule.
    """
    parsed_specs = parse_specs(specs, is_boolean)
    return merge_methods(method for spec in parsed_specs for method in expand_grid(spec))


def parse_specs(specs: Sequence[Spec], is_boolean: bool = False) -> list[ParsedSpec]:
    """Parse `specs`, which may also be a single SPEC or rule."""
    spec_list = [specs] if isinstance(specs, str) or is_rule(specs) else list(specs)
    if not spec_list:
        raise InputError("There is no method to run. Name one, such as rmsprop.")
    return [_parse_spec(spec, is_boolean) for spec in spec_list]


def merge_methods(methods: Iterable[Method]) -> list[Method]:
    """Return one method for each label. A trial yields to an equal method of no search."""
    by_label: dict[str, Method] = {}
    for method in methods:
        if by_label.setdefault(method.label, method).origin != method.origin:
            raise InputError(f"Two different rules are called {method.label}. Rename one.")
        if method.search_index is None:
            by_label[method.label] = method
    return list(by_label.values())


def expand_grid(spec: ParsedSpec) -> list[Method]:
    """Return a method for each point of the grid of `spec`."""
    name, user_rule, representation, grid, is_boolean = spec
    if spec.has_range:
        raise InputError(
            f"{name} has a range, but only descent mnist, train and compare search one. "
            "Give a list of values instead, such as 0.01,0.1."
        )
    if not 0 < math.prod(map(len, grid.values())) <= MAX_RUNS:
        raise InputError(f"The grid of {name} must have from 1 to {MAX_RUNS:,} points.")

    defaults: dict[str, object] = {}
    if user_rule:
        grid = _validate_user_grid(name, user_rule, grid)
    else:
        defaults, grid = _validate_built_in_grid(name, grid, is_boolean)
    methods = []
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        text = ",".join(f"{key}={value}" for key, value in point.items())
        label = f"{name}[{text}]" if text else name
        methods.append(Method(label, name, defaults | point, user_rule, representation, is_boolean))
    return methods


class StoredMethodLoader:
    """Rebuilds the methods of stored runs, given the `requested` methods of this command."""

    def __init__(self, requested: Sequence[Method], is_boolean: bool = False) -> None:
        self._is_boolean = is_boolean
        self._requested = {method.label: method for method in requested}
        self._rules = {method.name: method.user_rule for method in requested if method.user_rule}

    def load_method(self, label: str, spec: str) -> Method | None:
        """Return the method, or None if its rule is neither built in, requested nor in a file."""
        if label in self._requested:
            return self._requested[label]
        name = label.partition("[")[0]
        if spec == label and ":" not in name:
            with suppress(InputError):  # a hand-made table may have any label
                if (method := parse_methods(spec, self._is_boolean)[0]).name == name:
                    return method
        representation, spec = _split_representation(spec)
        file, _, function_name = spec.removesuffix(label.removeprefix(name)).rpartition(":")
        if name not in self._rules and Path(file).is_absolute() and Path(file).is_file():
            self._rules[name] = load_rule(Path(file), function_name)
        if not spec or name not in self._rules:
            return None
        hyperparameters = {key: values[0] for key, values in _parse_label_grid(label, name).items()}
        rule = self._rules[name]
        return Method(label, name, hyperparameters, rule, representation, self._is_boolean)


def get_built_in_rule(name: str) -> Callable[..., Updates | FullBatchMethod]:
    """Return the rule of the built-in method `name`, such as `Adam` for "adam" or "ste"."""
    _, rule_name = _split_representation(BOOLEAN_ALIASES.get(name, name))
    return ALL_RULES[rule_name]


def list_rule_arguments(name: str, user_rule: UserRule | None) -> list[Parameter]:
    """Return the named arguments of `user_rule`, or else of the built-in method `name`."""
    try:
        return list_arguments(user_rule.original if user_rule else get_built_in_rule(name))
    except ValueError as error:  # it has no signature
        raise InputError(f"{name} is not a function of (cost, params).") from error


def _split_representation(spec: str) -> tuple[str, str]:
    """Return the representation that `spec` starts with, or "", and the rest of `spec`."""
    prefix, separator, rest = spec.partition("+")
    prefix = prefix.strip().lower()
    return (prefix, rest.strip()) if separator and prefix in REPRESENTATIONS else ("", spec)


def _join_representation(representation: str, spec: str) -> str:
    return f"{representation}+{spec}" if representation else spec


def _convert_to_json(value: object) -> object:
    if isinstance(value, np.number):
        value = value.item()
    return value if isinstance(value, int | float | str | None) else repr(value)


def _unpack_spec(spec: Spec) -> tuple[str, object, Mapping[str, object]]:
    """Return the representation or "", the rule, and the grid that `spec` lists separately."""
    *items, last = spec if isinstance(spec, tuple) and spec else [spec]
    items, grid = (items, last) if isinstance(last, Mapping) else ([*items, last], {})
    match items:
        case [rule]:
            return "", rule, grid
        case [str(representation), str(rule)] if representation in REPRESENTATIONS:
            return "", _join_representation(representation, rule), grid
        case [str(representation), rule] if representation in REPRESENTATIONS:
            return representation, rule, grid
    raise InputError(
        f"{spec!r} is not (rule, grid), (representation, rule) or (representation, rule, grid). "
        f"The representations are {', '.join(REPRESENTATIONS)}."
    )


def _parse_spec(spec: Spec, is_boolean: bool) -> ParsedSpec:
    representation, rule, overrides = _unpack_spec(spec)
    grid = {key: value if isinstance(value, list) else [value] for key, value in overrides.items()}
    if isinstance(rule, str):
        parts = _SPEC.fullmatch(rule.strip())
        assert parts is not None
        grid = _parse_grid(parts["grid"] or "", rule) | grid
        text = parts["name"].strip()
        representation, text = _split_representation(BOOLEAN_ALIASES.get(text.lower(), text))
        rule_name, user_rule = _resolve_name(text, representation, is_boolean)
    else:
        rule_name, user_rule = _resolve_object(rule)
    if not representation and (is_boolean if user_rule else rule_name not in BUILT_IN):
        representation = "bits"
    _check_representation(representation, rule_name, user_rule, is_boolean)
    name = _join_representation(representation, rule_name)
    if not user_rule:
        name = next((alias for alias, pair in BOOLEAN_ALIASES.items() if pair == name), name)
    return ParsedSpec(name, user_rule, representation, grid, is_boolean)


def _resolve_name(text: str, representation: str, is_boolean: bool) -> tuple[str, UserRule | None]:
    """Return the rule's name and any user's rule, for a built-in name or FILE.py:NAME."""
    file, _, function_name = text.rpartition(":")
    if file:
        path = Path(file).expanduser()
        return f"{path.name}:{function_name}", load_rule(path, function_name)
    rule_name = text.lower().replace("mem23", "23mem")
    if rule_name not in ALL_RULES:
        choices = [*BUILT_IN, *ALIASES]
        if representation:
            choices = list(ALL_RULES)
        elif is_boolean:
            choices = [*BOOLEAN_ALIASES, *(f"{prefix}+RULE" for prefix in REPRESENTATIONS)]
        raise InputError(
            f"Unknown method {text!r}. Choose from {', '.join(choices)}; add hyperparameters as "
            'in "chf[lr=0.1,1.0]"; or name your own rule as in "my_rules.py:Lion[lr=1e-4]".'
        )
    return rule_name, None


def _check_representation(
    representation: str, rule_name: str, user_rule: UserRule | None, is_boolean: bool
) -> None:
    """Raise InputError if the rule can't update the parameters of `representation`."""
    if not representation:
        if is_boolean:
            raise InputError(
                f"{rule_name} updates real numbers, so it needs a representation of the bits. "
                f"Use relaxed+{rule_name}, gumbel+{rule_name} or ste+{rule_name}."
            )
        return
    built_in = None if user_rule else ALL_RULES[rule_name]
    is_discrete = REPRESENTATIONS[representation].is_discrete
    if REPRESENTATIONS[representation].has_logits and not is_boolean:
        cause = f"{representation} is for Boolean programs. For binary weights, use ste+{rule_name}"
    elif isinstance(built_in, type):
        cause = f"{rule_name} is a full-batch method, and a representation needs an update rule"
    elif "curvature" in _list_supplied_arguments(rule_name, user_rule):
        cause = f"{rule_name} needs the curvature from bbprop, which is for real weights"
    elif built_in and requires_bits(built_in) and not is_discrete:
        cause = f"{rule_name} updates only bits. Use bits+{rule_name}"
    elif built_in and is_discrete and not requires_bits(built_in):
        cause = f"{rule_name} doesn't keep the weights at 0 or 1. Use ste+{rule_name}"
    else:
        return
    raise InputError(f"{representation}+{rule_name} is invalid: {cause}.")


def _resolve_object(rule: object) -> tuple[str, UserRule | None]:
    """Return the rule's name and any user's rule, for a function, a class or an instance."""
    for name, built_in in ALL_RULES.items():
        if built_in is rule:
            return name, None
    if not is_rule(rule):
        raise InputError(f"A method is a name or a function of (cost, params), not {rule!r}.")
    function = getattr(rule, "func", rule)
    return getattr(function, "__name__", type(function).__name__), snapshot_rule(rule)


def _parse_label_grid(label: str, name: str) -> Grid:
    """Parse the brackets that follow `name` in `label`."""
    return _parse_grid(label.removeprefix(name)[1:-1], label)


def _parse_grid(text: str, spec: str) -> Grid:
    """Parse `text` such as "lr=0.1,1,beta=0.9". A value that is no Python literal is a string."""
    grid: Grid = {}
    values = None
    for item in _GRID_SEPARATOR.split(text) if text.strip() else []:
        parts = _GRID_ITEM.fullmatch(item)
        assert parts is not None
        name, value = parts.groups()
        is_repeated = name in grid
        if name:
            values = grid[name] = []
        if is_repeated or not value or values is None:
            raise InputError(
                f"Can't parse the hyperparameters of {spec!r}. Name each once, followed by its "
                'values, as in "adam[lr=0.001,0.01,epsilon=0.001]".'
            )
        try:
            values.append(ast.literal_eval(value))
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            values.append(value)
    return grid


def _check_ranges(name: str, rule: Callable[..., object], grid: Grid) -> None:
    for key, values in grid.items():
        for value in values:
            try:
                check_hyperparameters(rule, **{key: value})
            except (TypeError, ValueError) as error:
                raise InputError(f"In {name}, {error}") from error


def _validate_built_in_grid(
    name: str, grid: Grid, is_boolean: bool
) -> tuple[dict[str, object], Grid]:
    """Return the rule's defaults, and `grid` as floats in signature order, for canonical labels."""
    rule = get_built_in_rule(name)
    _cost, _params, *arguments = get_rule_signature(rule).parameters.values()
    defaults = {
        argument.name: argument.default
        for argument in arguments
        if argument.name not in (*_SUPPLIED_ARGUMENTS, "mode")
    }
    if not is_boolean:
        defaults |= _NETWORK_DEFAULTS.get(name, {})
    if unknown := [key for key in grid if key not in defaults]:
        raise InputError(
            f"{name} has no hyperparameter {unknown[0]}. It has: {', '.join(defaults) or 'none'}."
        )
    _check_ranges(name, rule, grid)
    ranges = get_declared_ranges(rule)

    def normalize_value(key: str, value: object) -> object:
        return float(value) if key in ranges and value is not None else value  # type: ignore[arg-type]

    return (
        {key: normalize_value(key, value) for key, value in defaults.items() if value is not None},
        {key: [normalize_value(key, v) for v in grid[key]] for key in defaults if key in grid},
    )


def _validate_user_grid(name: str, user_rule: UserRule, grid: Grid) -> Grid:
    """Check that the rule accepts `grid`, and return it sorted by name, for canonical labels."""
    _plan_call(name, user_rule, grid)
    if callable(user_rule.original):
        _check_ranges(name, user_rule.original, grid)
    return dict(sorted(grid.items()))


def _list_supplied_arguments(name: str, user_rule: UserRule | None) -> list[str]:
    """Return the rule's `_SUPPLIED_ARGUMENTS`. A user's argument with a default keeps it."""
    return [
        argument.name
        for argument in list_rule_arguments(name, user_rule)
        if argument.name in _SUPPLIED_ARGUMENTS
        and (not user_rule or argument.default is argument.empty)
    ]


def _plan_call(name: str, user_rule: UserRule, hyperparameter_names: Collection[str]) -> RuleCall:
    """Return how to call `user_rule`. Raise InputError if its signature doesn't determine that."""
    supplied_names = _list_supplied_arguments(name, user_rule)
    return RuleCall(user_rule.original, {*supplied_names, *hyperparameter_names}, name)
