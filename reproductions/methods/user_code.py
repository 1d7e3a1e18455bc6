"""Load a user's rule once for each command, and give each run an independent copy of it."""

import dis
import importlib
import inspect
import linecache
import runpy
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib.machinery import NamespaceLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from reproductions.common.code_origin import get_source_file, is_user_file
from reproductions.common.errors import Failure, InputError, SourceLocation
from reproductions.common.pickling import Snapshot
from reproductions.methods.arguments import get_update_function, is_rule
from reproductions.scripts.seeding import create_random_states, get_random_states, use_random_states
lazy from reproductions.methods.listing_rule import RuleFile, supply_theano

_SEED_ZERO_STATES = create_random_states(0)


@dataclass(frozen=True)
class UserRule:
    """A user's rule. `with create_copy(dtype) as rule` gives a copy that no other run has used.

    A generator or a counter in the user's module is therefore in its initial state for every run.
    """

    create_copy: Callable[[str], AbstractContextManager[object]]
    original: object
    origin: Path | bytes  # its file or its pickle, by which two rules are compared
    is_theano: bool = False
    source_files: Collection[str] = ()  # it grows as the rule imports the user's modules


class UserModule:
    """The `namespace` of the user's file at `path`, which is loaded for its definition of `name`.

    The file may import its sibling modules, and may be Theano code.
    """

    def __init__(self, path: Path, name: str) -> None:
        for file in list(filter(is_user_file, linecache.cache)):
            linecache.checkcache(file)
        try:
            self.rule_file = RuleFile(path, name)
            with _isolate_imports(self.rule_file), use_random_states(_SEED_ZERO_STATES):
                self.namespace = _execute_file(path, self.rule_file)
                # A Theano file is executed again for each run, so it starts from the same seed.
                is_theano = self.rule_file.is_theano
                self._random_states = _SEED_ZERO_STATES if is_theano else get_random_states()
        except (Exception, SystemExit) as error:
            cause = Failure.from_exception(error).format_with_source()
            raise InputError(f"{path.name} can't be loaded.\n{cause}") from error

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Restore, within the block, the file's import path and its global random states."""
        with _isolate_imports(self.rule_file), use_random_states(self._random_states):
            yield


def snapshot_rule(rule: object) -> UserRule:
    """Capture a rule that was passed from Python, together with the global random states."""
    snapshot = _take_snapshot(rule)
    random_states = get_random_states()
    is_theano = _is_pasted_listing(rule)

    @contextmanager
    def create_copy(dtype: str) -> Iterator[object]:
        copy = snapshot.copy()
        with (
            use_random_states(random_states),
            supply_theano(copy, dtype) if is_theano else nullcontext(),
        ):
            yield copy

    return UserRule(create_copy, rule, snapshot.contents, is_theano)


def _is_pasted_listing(rule: object) -> bool:
    """Return whether `rule` is a function that reads an undefined `theano` or `T`."""
    if not inspect.isfunction(rule):
        return False
    instructions = dis.get_instructions(rule)
    global_names = {item.argval for item in instructions if item.opname == "LOAD_GLOBAL"}
    return not {"theano", "T"}.isdisjoint(global_names - rule.__globals__.keys())


def load_rule(path: Path, name: str) -> UserRule:
    """Load the rule `name` from the file at `path`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Name your rule as FILE.py:FUNCTION.")
    path = path.resolve()
    module = UserModule(path, name)
    rule_file = module.rule_file
    original = module.namespace.get(name)
    if not is_rule(original):
        names = [key for key, value in module.namespace.items() if _is_user_rule(value)]
        raise InputError(
            f"{path.name} has no function {name}. It has: {', '.join(names) or 'none'}."
        )
    snapshot = None if rule_file.is_theano else _take_snapshot(original)

    @contextmanager
    def create_copy(dtype: str) -> Iterator[object]:
        with (
            module.activate(),
            nullcontext(snapshot.copy()) if snapshot else rule_file.load_rule(dtype) as rule,
        ):
            yield rule

    return UserRule(create_copy, original, path, rule_file.is_theano, rule_file.source_files)


def find_return_line(rule: object) -> SourceLocation | None:
    """Return the location to report for an invalid result: the last `return`, or else the `def`."""
    try:
        function = inspect.unwrap(get_update_function(getattr(rule, "func", rule)))
        lines, first_line = inspect.getsourcelines(function)
    except OSError, TypeError, SyntaxError:
        return None
    offsets = [i for i, line in enumerate(lines) if line.lstrip().startswith("return")]
    return inspect.getfile(function), first_line + max(offsets, default=0)


def _is_user_rule(value: object) -> bool:
    return is_rule(value) and is_user_file(get_source_file(get_update_function(value)))


def _execute_file(path: Path, rule_file: RuleFile) -> dict[str, Any]:
    """Execute a file as Python 3, or as Theano code if it needs that, and return its globals."""
    if not rule_file.is_theano:
        try:
            if not rule_file.package:
                return runpy.run_path(str(path))
            module_name = f"{rule_file.package}.{path.stem}".removesuffix(".__init__")
            return vars(importlib.import_module(module_name))
        except ImportError as error:
            if not _is_theano_import_error(error):
                raise
        rule_file.is_theano = True  # a sibling module, or another rule in the file, imports Theano
    return rule_file.load_namespace()


def _is_theano_import_error(error: BaseException | None) -> bool:
    """Return whether `error` results from `import theano`. A package may raise its own error."""
    if error is None:
        return False
    return getattr(error, "name", None) == "theano" or _is_theano_import_error(error.__context__)


def _take_snapshot(rule: object) -> Snapshot:
    try:
        return Snapshot(rule)
    except Exception as error:
        raise InputError(f"{rule!r} refers to an object that can't be copied: {error}") from error


@contextmanager
def _isolate_imports(rule_file: RuleFile) -> Iterator[None]:
    """Let `rule_file` import its sibling modules, bypassing caches in case they were edited."""
    directories = rule_file.import_directories

    def unload_sibling_modules() -> dict[str, ModuleType]:
        files = {name: _get_module_file(module) for name, module in list(sys.modules.items())}
        return {
            name: sys.modules.pop(name)
            for name, file in files.items()
            if is_user_file(file)
            and file.endswith(".py")
            and any(map(Path(file).is_relative_to, directories))
            and name != "__main__"
        }

    def can_be_lazy(importer: str | None, *_: object) -> bool:
        """Make the user's `lazy import`s eager, since `sys.path` is restored on exit."""
        return not is_user_file(get_source_file(sys.modules.get(importer or "")))

    previous_modules = unload_sibling_modules()
    previous_filter = sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(can_be_lazy)
    importlib.invalidate_caches()
    try:
        with (
            patch.object(sys, "path", [*map(str, directories), *sys.path]),
            # Python would reuse a .pyc if an edit within the same second kept the file's size.
            patch.object(sys, "dont_write_bytecode", True),
        ):
            yield
    finally:
        sys.set_lazy_imports_filter(previous_filter)
        rule_file.source_files.update(map(_get_module_file, unload_sibling_modules().values()))
        sys.modules.update(previous_modules)


def _get_module_file(module: ModuleType) -> str:
    """Return the file of `module` or, for a namespace package, its nonexistent `__init__.py`."""
    if isinstance(getattr(module, "__dict__", {}).get("__loader__"), NamespaceLoader):
        return str(Path(next(iter(module.__path__), ""), "__init__.py"))
    return get_source_file(module) or ""
