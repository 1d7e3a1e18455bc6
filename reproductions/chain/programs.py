"""The Boolean programs that `descent parity` learns: the built-in ones, and users'."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reproductions.chain.settings import MAX_K
from reproductions.common.errors import InputError
from reproductions.methods.user_code import UserModule
from symbolic.boolean_programs import evaluate_clauses, parity_problem, run_automaton

CLAUSES_PER_VARIABLE = 4.2  # just under the threshold at which a random formula is unsatisfiable
MAX_AUTOMATON_K = 1024  # each of its k outputs reads the whole table, so memory grows as k²


@dataclass(frozen=True)
class Program:
    """A function from a vector of k bits to its outputs.

    Each seed has a hidden solution, whose outputs are the targets.
    """

    name: str  # such as "chain" or "programs.py:adder"
    function: Callable[..., object]
    # From a generator and the solution to the arguments of `function` that follow the bits.
    sample_data: Callable[[np.random.Generator, np.ndarray], tuple[np.ndarray, ...]] | None = None
    input_count: int = 0  # of the leading bits that are given, and so are not learned
    default_target: str = "random"
    max_k: int = MAX_K
    activate: Callable[[], AbstractContextManager[object]] = nullcontext  # for calling `function`


def _sample_formula(rng: np.random.Generator, solution: np.ndarray) -> tuple[np.ndarray, ...]:
    """Draw clauses uniformly from those on 3 distinct variables that `solution` satisfies."""
    k = len(solution)
    if k < 3:
        raise InputError(f"k is {k}, but 3sat needs at least 3 variables.")
    clause_count = round(CLAUSES_PER_VARIABLE * k)
    variables = np.zeros((3, clause_count), "int64")
    while (has_repeat := (variables == np.roll(variables, 1, axis=0)).any(axis=0)).any():
        variables[:, has_repeat] = rng.integers(k, size=(3, has_repeat.sum()))
    literal_values = rng.integers(1, 8, clause_count) >> np.arange(3)[:, None] & 1
    return variables, solution[variables] != literal_values


PROGRAMS = {
    "chain": Program(
        "chain",
        lambda xs: parity_problem(xs[0], xs[1:]),
        input_count=1,
        default_target="zeros",
    ),
    "3sat": Program("3sat", evaluate_clauses, _sample_formula),
    "automaton": Program("automaton", run_automaton, max_k=MAX_AUTOMATON_K),
}


def load_program(spec: str | Callable[..., object]) -> Program:
    """Return the program for a built-in name, FILE.py:NAME, or a function."""
    if callable(spec):
        function = getattr(spec, "func", spec)
        name = getattr(function, "__name__", type(function).__name__)
        # Results and studies identify a built-in program by its name.
        return Program(f"user-{name}" if name in PROGRAMS else name, spec)
    if spec.lower() in PROGRAMS:
        return PROGRAMS[spec.lower()]
    file, _, name = spec.rpartition(":")
    if not file:
        raise InputError(
            f"Unknown program {spec!r}. Choose from {', '.join(PROGRAMS)}, or name your own as in "
            "my_programs.py:adder."
        )
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}. Name your program as FILE.py:FUNCTION.")
    module = UserModule(path, name)
    if not callable(function := module.namespace.get(name)):
        raise InputError(f"{path.name} has no function {name}.")
    return Program(f"{path.name}:{name}", function, activate=module.activate)
