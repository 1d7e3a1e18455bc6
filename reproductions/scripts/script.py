"""`Script`: a Theano or PyTensor program with its options, which can be run repeatedly."""

import ast
import builtins
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytensor

import reproductions.data
from reproductions.common.code_origin import get_source_file, is_user_file
from reproductions.common.errors import Failure, InputError
from reproductions.data import Dataset
from reproductions.scripts.observer import Observer, observe_script
from reproductions.scripts.seeding import seed_generators
from reproductions.theano07.errors import ScriptInterrupt
from reproductions.theano07.interpreter import Interpreter
from reproductions.theano07.python2 import syntax
from reproductions.theano07.python2.transforms import (
    INTERRUPT_NAME,
    InterruptPropagator,
    make_unused_imports_optional,
)


@dataclass(frozen=True)
class Script:
    """A program at `path`, for Theano 0.7 or for PyTensor.

    Attributes:
        arguments: Its `sys.argv[1:]`.
        dataset: The data that `load.mnist` and `reproductions.data.load` return, if not None.
        dtype: The initial floatX, if not the default.
        python: "2" or "3", to override the detection of a Theano script's dialect.
        seed: The seed of each generator that the script doesn't seed, if not None.
    """

    path: Path
    arguments: Sequence[str] = ()
    dataset: Dataset | None = None
    dtype: str | None = None
    python: str | None = None
    seed: int | None = None

    def run(self, observer: Observer | None = None) -> None:
        """Run the script as `__main__`, until it ends or `observer` raises StopScript.

        An error in the script becomes an InputError with its line. One in `observer` is re-raised.
        """
        linecache.checkcache()
        modules = [make_load_module(self.dataset)] if self.dataset else []
        with (
            _isolate_global_state(),
            patch.object(sys, "argv", [str(self.path), *self.arguments]),
            nullcontext() if self.seed is None else seed_generators(self.seed),
            observe_script(observer) if observer else nullcontext(),
            _explain_exit(),
        ):
            if tree := self._parse_pytensor_script():
                self._run_pytensor_script(tree, modules)
            else:
                self._run_theano_script(modules)

    def _parse_pytensor_script(self) -> ast.Module | None:
        """Return the syntax tree if the script imports PyTensor and not Theano, or else None."""
        try:
            tree = syntax.parse_python3(self.path.read_bytes(), str(self.path))
        except SyntaxError:
            return None
        packages = syntax.find_imported_packages(tree.body)
        return tree if "pytensor" in packages and "theano" not in packages else None

    def _run_theano_script(self, modules: Sequence[ModuleType]) -> None:
        interpreter = Interpreter(self.path.resolve().parent, modules, self.dtype)
        dialect = syntax.Dialect(self.python) if self.python else syntax.Dialect.EITHER
        with interpreter.run_context():
            tree, dialect = interpreter.parse_file(self.path, dialect, force=bool(self.python))
            tree = make_unused_imports_optional(tree)
            interpreter.run_module("__main__", str(self.path), [tree], dialect)

    def _run_pytensor_script(self, tree: ast.Module, modules: Sequence[ModuleType]) -> None:
        filename = str(self.path)
        main = ModuleType("__main__")
        vars(main).update({"__file__": filename, "__builtins__": builtins})
        vars(main)[INTERRUPT_NAME] = ScriptInterrupt
        tree = ast.fix_missing_locations(InterruptPropagator().visit(tree))
        load = reproductions.data.load
        with (
            pytensor.config.change_flags(floatX=self.dtype or pytensor.config.floatX),
            patch.object(sys, "path", [str(self.path.resolve().parent), *sys.path]),
            patch.object(sys, "dont_write_bytecode", True),
            patch.object(reproductions.data, "load", lambda *a, **k: self.dataset or load(*a, **k)),
            _register_modules([main, *modules]),
        ):
            try:
                exec(compile(tree, filename, "exec", dont_inherit=True), vars(main))
            except InputError, BrokenPipeError:
                raise
            except Exception as error:
                failure = Failure.from_exception(error, lambda f: f == filename or is_user_file(f))
                raise InputError(failure.format_traceback()) from error


def make_load_module(dataset: Dataset) -> ModuleType:
    """Return a replacement for the tutorial's load.py, whose `mnist` returns `dataset`."""

    def mnist(
        ntrain: int = 60000, ntest: int = 10000, onehot: bool = True
    ) -> tuple[np.ndarray, ...]:
        images = dataset.train_images[:ntrain], dataset.test_images[:ntest]
        labels = dataset.train_labels[:ntrain], dataset.test_labels[:ntest]
        return (
            *map(dataset.features, images),
            *((y[:, None] == dataset.classes) * 1.0 if onehot else y.copy() for y in labels),
        )

    module = ModuleType("load")
    vars(module)["mnist"] = mnist
    return module


@contextmanager
def _isolate_global_state() -> Iterator[None]:
    """Restore on exit the global settings that scripts commonly change."""
    # PyTensor would print the traceback of each rewrite that fails and is skipped.
    action = pytensor.config.on_opt_error
    with (
        pytensor.config.change_flags(on_opt_error="ignore" if action == "warn" else action),
        chdir(Path.cwd()),
        np.errstate(),
        redirect_stdout(sys.stdout),
        redirect_stderr(sys.stderr),
    ):
        yield


@contextmanager
def _register_modules(modules: Sequence[ModuleType]) -> Iterator[None]:
    """Add `modules` to `sys.modules`. On exit, remove them and the newly imported user modules."""
    previous = dict(sys.modules)
    sys.modules.update({module.__name__: module for module in modules})
    try:
        yield
    finally:
        for name, module in list(sys.modules.items()):
            if module in modules and name in previous:
                sys.modules[name] = previous[name]
            elif module in modules or (
                name not in previous and is_user_file(get_source_file(module))
            ):
                del sys.modules[name]


@contextmanager
def _explain_exit() -> Iterator[None]:
    """Treat `sys.exit(0)` as the script's end, and explain a failure to import `load`."""
    try:
        yield
    except SystemExit as error:
        if error.code not in (None, 0):
            raise
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name == "load":
            hint = "Add --data PATH or --quick to provide that module."
            raise InputError(f"{error.message}. {hint}") from cause
        raise
