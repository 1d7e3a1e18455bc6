"""`descent diff --run`: execution of two listings, to compare their graphs and trajectories."""

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode

import symbolic
from reproductions.common.errors import InputError
from reproductions.listings.alignment import pair_listings
from reproductions.listings.dependencies import find_bindings, find_free_names, select_dependencies
from reproductions.listings.listing import Listing, get_builtin_listings
from reproductions.listings.update_comparison import UpdateComparison, compare_updates
from reproductions.problems.banana import compute_banana_cost
from reproductions.problems.binary_weights import binarize_weights
from reproductions.problems.problem import Problem, flatten_parameters
from reproductions.theano07.interpreter import Interpreter
from reproductions.theano07.python2.syntax import Dialect, find_future_imports
from symbolic.binary import REPRESENTATIONS
from symbolic.boolean_programs import parity_cost
from symbolic.graph.variables import Updates, as_list
from symbolic.network import cross_entropy, model
from symbolic.updates.bits import requires_bits
from symbolic.updates.decorator import Rule
from symbolic.updates.hyperparameters import get_rule_signature

STEP_COUNT = 100
RELATIVE_TOLERANCE = 1e-9
_COMPOUND_STATEMENTS = ast.For, ast.While, ast.With, ast.If
_WEIGHT_SHAPES = [(6, 5), (5, 3)]
_CHAIN_LENGTH = 32


@dataclass(frozen=True)
class Trial:
    """The comparison of two rules on one problem, with one set of hyperparameters."""

    title: str
    comparisons: list[UpdateComparison]
    relative_errors: list[float]  # for each comparison, the maximum over steps; NaN if not run

    @property
    def first_difference(self) -> str | None:
        """A description of the first update that differs, or None if all agree."""
        for comparison in self.comparisons:
            if not comparison.is_equivalent:
                return f"{comparison.name} ({comparison.verdict})"
        for comparison, error in zip(self.comparisons, self.relative_errors, strict=True):
            if not error <= RELATIVE_TOLERANCE:
                return f"{comparison.name} (different trajectory)"
        return None


def report_trials(
    listings: Sequence[Listing], directories: Sequence[Path]
) -> tuple[bool, list[str]]:
    """Run the trials, and return whether the two `listings` agree and the lines of a report."""
    listing, reference = listings
    lines: list[str] = []
    errors = []
    difference = None
    try:
        for trial in run_trials(listings, directories):
            lines += _format_trial(listing.name, trial)
            errors += trial.relative_errors
            difference = difference or trial.first_difference
    except InputError as error:
        if not difference:
            return False, [*lines, f"{listing.name} disagrees: the listing fails: {error.message}"]
    if difference:
        verdict = f"disagrees: the first update that differs is {difference}"
    else:
        other = "the port" if reference.is_builtin else f"{reference.name} of {reference.filename}"
        verdict = f"agrees with {other}: the largest relative error is {max(errors):.2g}"
    return not difference, [*lines, f"{listing.name} {verdict}."]


def _format_trial(name: str, trial: Trial) -> Iterator[str]:
    yield f"{name} on {trial.title}; largest relative error in {STEP_COUNT} steps:"
    for comparison, error in zip(trial.comparisons, trial.relative_errors, strict=True):
        error_text = "not run" if np.isnan(error) else f"{error:.2g}"
        yield f"  {comparison.name:<8} {error_text:>8}  {comparison.verdict}"


def run_trials(listings: Sequence[Listing], directories: Sequence[Path]) -> Iterator[Trial]:
    """Yield a trial of a listing and its reference on each test problem.

    Each listing imports modules from its entry in `directories`. Raise InputError if one fails.
    """
    rules = list(map(_load_rule, listings, directories, strict=True))
    is_flat = any(map(_takes_one_vector, listings))
    is_binary = _takes_bits(listings[1])
    cases: list[tuple[str, Problem, dict[str, float]]]
    if is_binary:
        cases = [(f"a parity chain of {_CHAIN_LENGTH} bits", _build_chain_problem(), {})]
    else:
        cases = [("the banana function", _build_banana_problem(), {})]
    network_name = f"a 6-5-3 network{' of bits' if is_binary else ''}"
    cases.append((network_name, _build_network_problem(is_flat, is_binary), {}))
    # With only the defaults, a listing that ignores an argument would go undetected.
    if perturbed := _perturb_defaults(*rules):
        cases.append((network_name, _build_network_problem(is_flat, is_binary), perturbed))
    for problem_name, problem, hyperparameters in cases:
        values = ", ".join(f"{name}={value:g}" for name, value in hyperparameters.items())
        title = f"{problem_name}, with {values or 'the defaults'}"
        params = as_list(problem.params)
        arguments = problem.cost, params[0] if is_flat else params, *hyperparameters.values()
        with Interpreter(directories[0], floatX="float64").run_context():
            updates, reference_updates = (rule(*arguments) for rule in rules)
            comparisons = compare_updates(updates, reference_updates, [problem.cost, *params])
            errors = _compare_trajectories(updates, reference_updates, comparisons)
        yield Trial(title, comparisons, errors)


def _build_banana_problem() -> Problem:
    x = pytensor.shared(np.array([-1.2, 1.0]), name="x")
    return Problem(compute_banana_cost(x), x)


def _build_chain_problem() -> Problem:
    w = pytensor.shared(np.random.default_rng(0).random(_CHAIN_LENGTH - 1).round(), name="w")
    xs = pt.concatenate([np.zeros(1), w])
    return Problem(parity_cost(1 - xs, xs), w)


def _build_network_problem(is_flat: bool, is_binary: bool) -> Problem:
    """Return a small classifier's cost on random data, with one weight vector if `is_flat`."""
    rng = np.random.default_rng(0)
    X = pt.constant(rng.normal(size=(16, 6)))
    Y = pt.constant(np.eye(3)[rng.integers(3, size=16)])
    weights = [
        pytensor.shared(0.5 * rng.normal(size=shape), name=f"w{index}")
        for index, shape in enumerate(_WEIGHT_SHAPES)
    ]
    problem = Problem(cross_entropy(model(X, weights), Y), weights)
    if is_binary:
        problem, _ = binarize_weights(problem, REPRESENTATIONS["bits"])
    return flatten_parameters(problem)[0] if is_flat else problem


def _perturb_defaults(rule: Rule, reference: Rule) -> dict[str, float]:
    """Return non-default values for the leading numeric hyperparameters that both rules take."""
    parameter_count = len(get_rule_signature(rule).parameters)
    hyperparameters = list(get_rule_signature(reference).parameters.values())[2:parameter_count]
    numeric = takewhile(lambda parameter: type(parameter.default) in (int, float), hyperparameters)
    return {parameter.name: 0.7 * parameter.default or 0.3 for parameter in numeric}


def _takes_bits(listing: Listing) -> bool:
    """Return whether the built-in rule that is most similar to `listing` requires bits."""
    ((_, built_in),) = pair_listings([listing], list(get_builtin_listings().values()))
    return requires_bits(getattr(symbolic, built_in.name))


def _takes_one_vector(listing: Listing) -> bool:
    """Return whether `listing` uses its second argument as one variable, as CHF does."""
    operands = []
    for node in ast.walk(listing.function):
        match node:
            case ast.Attribute(ast.Name(name), "get_value") | ast.BinOp(ast.Name(name), ast.Sub()):
                operands.append(name)
    return any(argument.arg in operands for argument in listing.function.args.args[1:2])


def _load_rule(listing: Listing, directory: Path) -> Rule:
    """Return the function that `listing` defines."""
    if listing.is_builtin:
        return getattr(symbolic, listing.name)
    linecache.checkcache(listing.filename)  # unnamed state is named after its source line
    interpreter = Interpreter(directory, floatX="float64")
    with interpreter.run_context():
        rule = _execute_definition(listing, interpreter)

    @functools.wraps(rule)
    def call_rule(*arguments: object) -> Updates:
        with interpreter.run_context():
            return _convert_updates(rule(*arguments))

    return call_rule


def _execute_definition(listing: Listing, interpreter: Interpreter) -> Callable[..., object]:
    """Execute `listing` and the statements that it depends on, but not the rest of its file.

    Its tensors have Theano's semantics, unless it uses PyTensor and not Theano.
    """
    function = ast.increment_lineno(copy.deepcopy(listing.function), listing.first_line - 1)
    statements = [s for s in listing.module_statements if not isinstance(s, _COMPOUND_STATEMENTS)]
    dependencies = select_dependencies(find_free_names(function) - {listing.name}, statements)
    prelude = find_future_imports(ast.Module(statements, [])) + dependencies
    tree = ast.Module([*copy.deepcopy(prelude), function], [])
    bindings = {name: value for s in dependencies for name, value in find_bindings(s).items()}
    used_names = set().union(*map(find_free_names, tree.body)) & bindings.keys()
    packages = {bindings[name].partition(".")[0] for name in used_names}
    if "pytensor" in packages and "theano" not in packages:
        return interpreter.run_native_module("listing", listing.filename, tree)[listing.name]
    dialect = Dialect.PYTHON2 if listing.dialect is Dialect.EITHER else listing.dialect
    return interpreter.run_module("listing", listing.filename, [tree], dialect)[listing.name]


def _convert_updates(result: Any) -> Updates:
    """Convert a listing's return value, a dict or a sequence of pairs, to an update list."""
    pairs = result.items() if isinstance(result, dict) else result
    try:
        updates = [(variable, pt.as_tensor_variable(value)) for variable, value in pairs]
    except (TypeError, ValueError) as error:
        raise InputError("it must return a list of (shared variable, new value) pairs") from error
    for variable, _ in updates:
        if not isinstance(variable, SharedVariable):
            raise InputError(f"it updates {variable}, which is not a shared variable")
    return updates


def _compare_trajectories(
    updates: Updates, reference_updates: Updates, comparisons: list[UpdateComparison]
) -> list[float]:
    """Return the largest relative error for each comparison, or NaNs if any is unpaired."""
    if not all(comparison.is_paired for comparison in comparisons):
        return [np.nan] * len(comparisons)
    actual = _record_trajectories(updates, [c.variable for c in comparisons])
    expected = _record_trajectories(reference_updates, [c.reference_variable for c in comparisons])
    return list(map(_compute_relative_error, actual, expected, strict=True))


def _record_trajectories(updates: Updates, variables: list[SharedVariable]) -> list[np.ndarray]:
    """Return a (step, element) array for each of `variables`, and restore the initial state.

    Graph rewrites are disabled, since one could hide a difference.
    """
    step = pytensor.function([], [], updates=updates, mode=Mode(linker="py", optimizer=None))
    initial_state = [(variable, variable.get_value()) for variable, _ in updates]
    states = []
    with np.errstate(all="ignore"):
        for _ in range(STEP_COUNT):
            step()
            states.append([variable.get_value().ravel() for variable in variables])
    for variable, value in initial_state:
        variable.set_value(value)
    return [np.array(trajectory) for trajectory in zip(*states, strict=True)]


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest error in any step, relative to that step's largest expected element.

    If all of those are 0, as bits may be, the error is absolute. A step at which both rules have
    overflowed to the same infinities and NaNs has no error.
    """
    if actual.shape != expected.shape:
        return np.inf
    with np.errstate(all="ignore"):
        scale = np.abs(expected).max(axis=1)
        scale[scale == 0] = 1
        errors = np.abs(actual - expected).max(axis=1) / scale
    errors[np.isclose(actual, expected, rtol=0, atol=0, equal_nan=True).all(axis=1)] = 0
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
