"""Resolves the values of `--problem` to built-in and user-defined problems."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from inspect import isfunction
from pathlib import Path

from reproductions.common.code_origin import get_source_file, is_user_file
from reproductions.common.errors import Failure, InputError
from reproductions.methods.user_code import UserModule
from reproductions.problems.groups import DESIGN_GROUPS, HELD_OUT, USER_DEFINED
from reproductions.problems.problem import Problem
from reproductions.problems.suite import SuiteProblem

type UserProblem = Problem | Callable[[int], Problem]  # the function takes a seed
type ProblemSpec = str | UserProblem  # the string is a name, a group or FILE.py:NAME

GROUPS_BY_NAME = {
    "design": DESIGN_GROUPS,
    **{group: (group,) for group in (*DESIGN_GROUPS, HELD_OUT)},
}


def select_problems(
    specs: Sequence[ProblemSpec], built_in: Mapping[str, SuiteProblem]
) -> dict[str, SuiteProblem]:
    """Return the problems that `specs` denote, by name, without duplicates.

    Only a user-defined problem has a dot in its name, so it can't collide with a built-in one.
    """
    selected: dict[str, SuiteProblem] = {}
    seen: set[str] = set()
    for spec in specs:
        if isinstance(spec, str):
            if spec in seen:
                continue
            seen.add(spec)
        for name, problem in _resolve_spec(spec, built_in).items():
            if selected.setdefault(name, problem) is not problem:
                raise InputError(f"Two problems are named {name}. Rename one.")
    return selected


def _resolve_spec(
    spec: ProblemSpec, built_in: Mapping[str, SuiteProblem]
) -> dict[str, SuiteProblem]:
    if isinstance(spec, Problem) or callable(spec):
        name = getattr(spec, "__name__", "problem").strip("<>")
        return {f"own.{name}": _wrap_user_problem(name, spec, nullcontext)}
    if not isinstance(spec, str):
        raise InputError(f"A problem is a name, a Problem or a function of a seed, not {spec!r}.")
    if spec in built_in:
        return {spec: built_in[spec]}
    if groups := GROUPS_BY_NAME.get(spec):
        return {name: problem for name, problem in built_in.items() if problem.group in groups}
    filename, _, name = spec.rpartition(":")
    if not filename.endswith(".py"):
        raise InputError(
            f"There is no problem {spec}. Choose from {', '.join(built_in)}; name one of the "
            f"groups {', '.join(GROUPS_BY_NAME)}; or give a file, as in my_model.py:problem."
        )
    path = Path(filename).expanduser()
    return {f"{path.stem}.{name}": _load_user_problem(path, name)}


def _load_user_problem(path: Path, name: str) -> SuiteProblem:
    """Run the file at `path`, and return its problem or function `name`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give a user-defined problem as FILE.py:NAME.")
    module = UserModule(path.resolve(), name)
    definition = module.namespace.get(name)
    if not (isinstance(definition, Problem) or callable(definition)):
        candidates = [key for key, value in module.namespace.items() if _is_user_problem(value)]
        raise InputError(
            f"{path.name} has no Problem or function {name}. "
            f"It has: {', '.join(candidates) or 'none'}."
        )
    return _wrap_user_problem(f"{path.name}:{name}", definition, module.activate)


def _is_user_problem(value: object) -> bool:
    """Return whether `value` is a Problem, or a function that is defined in a user's file."""
    if isfunction(value):
        return is_user_file(get_source_file(value))
    return isinstance(value, Problem)


def _wrap_user_problem(
    title: str, definition: UserProblem, context: Callable[[], AbstractContextManager[None]]
) -> SuiteProblem:
    """Wrap `definition`. A function runs inside `context`, and its errors cite the user's line."""
    if isinstance(definition, Problem):
        return SuiteProblem(title, USER_DEFINED, lambda _: definition, depends_on_seed=False)

    def build_problem(seed: int) -> Problem:
        try:
            with context():
                problem = definition(seed)
        except (Exception, SystemExit) as error:
            cause = Failure.from_exception(error).format_with_source()
            raise InputError(f"{title} failed when called with seed {seed}.\n{cause}") from error
        if not isinstance(problem, Problem):
            raise InputError(f"{title} must return a Problem, not {type(problem).__name__}.")
        return problem

    return SuiteProblem(title, USER_DEFINED, build_problem)
