"""Execution of legacy code with a private `__import__`, so that only that code sees `theano`."""

import ast
import builtins
import functools
import importlib.util
import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import pytensor

from reproductions.common.errors import Failure, InputError
from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.python2 import library, syntax
from reproductions.theano07.python2.builtin import make_builtins
from reproductions.theano07.python2.syntax import Dialect
from reproductions.theano07.python2.text import print_statement
from reproductions.theano07.python2.transforms import apply_legacy_semantics, encode_str_literals
from reproductions.theano07.theano.config import reset_config
from reproductions.theano07.theano.modules import TheanoModule
from reproductions.theano07.theano.variables import LEGACY_MARKER, patch_tensor_methods

_PARAMETER_LIST_HINT = (
    "The post's CHF requires all parameters in one shared vector x, not a list: define each "
    "matrix as x[start:end].reshape(shape). symbolic.CHF accepts a list."
)


class Interpreter:
    """The state of one run of legacy code, which imports the user's modules from `directory`.

    `modules` take precedence over others of the same name. `floatX` overrides Theano's flags.
    """

    def __init__(
        self, directory: Path, modules: Sequence[ModuleType] = (), floatX: str | None = None
    ) -> None:
        self.source_files: set[str] = set()  # each file that has been executed
        self._directory = str(directory)
        self._modules = {m.__name__: m for m in (library.make_pkg_resources(), *modules)}
        self._floatX = floatX
        self._theano: TheanoModule | None = None
        self._get_overrides = functools.cache(library.make_overrides)
        self._legacy_libraries: set[str] = set()
        self._initial_sys_path = list(sys.path)
        self._cleanup = ExitStack()

    @contextmanager
    def legacy_context(self) -> Iterator[None]:
        """Apply the global settings that legacy code expects, and restore them on exit."""
        with (
            self._cleanup,
            pytensor.config.change_flags(floatX="float64", cast_policy="custom"),
            np.printoptions(legacy="1.13"),
            patch_tensor_methods(),
            patch.object(sys, "path", list(sys.path)),
        ):
            try:
                yield
            finally:
                if getattr(sys.stdout, "softspace", False):
                    print_statement()

    @contextmanager
    def run_context(self) -> Iterator[None]:
        """Enter `legacy_context`, and convert any exception to an InputError with its line."""
        with self.legacy_context():
            try:
                yield
            except InputError, BrokenPipeError:
                raise
            except (Exception, UnsupportedFeatureError) as error:
                raise InputError(self._format_error(error)) from error

    def _format_error(self, error: BaseException) -> str:
        message, frames = Failure.from_exception(error, self.source_files.__contains__)
        if isinstance(error, UnsupportedFeatureError):
            message = str(error)
        elif re.search("'(list|tuple)' object has no attribute 'get_value'", message):
            message += f". {_PARAMETER_LIST_HINT}"
        return Failure(message, frames).format_traceback()

    def parse_file(
        self, path: Path, default_dialect: Dialect, force: bool = False
    ) -> tuple[ast.Module, Dialect]:
        """Return the syntax tree and the dialect of `path`.

        The dialect is `default_dialect` if `force` is set, or if the source is valid in either.
        """
        source = syntax.read_source(path)
        detected = Dialect.EITHER if force else syntax.detect_dialect(source)
        dialect = default_dialect if detected is Dialect.EITHER else detected
        tree = syntax.parse_source(source, str(path), dialect)
        if dialect is not Dialect.PYTHON3:
            encode_str_literals(tree, source)
        return tree, dialect

    def run_module(
        self, name: str, filename: str, trees: Sequence[ast.Module], dialect: Dialect
    ) -> dict[str, Any]:
        """Execute `trees` in order as the module `name`, and return its global variables."""
        module = self.create_module(name, filename, dialect)
        self._register_module(module)
        for tree in trees:
            self.execute_tree(tree, module, dialect)
        return vars(module)

    def run_native_module(self, name: str, filename: str, tree: ast.Module) -> dict[str, Any]:
        """Like `run_module`, but with the semantics of today's Python and of PyTensor."""
        module = self.create_module(name, filename, Dialect.PYTHON3)
        self._register_module(module)
        del vars(module)["__builtins__"][LEGACY_MARKER]
        exec(_compile_tree(tree, filename), vars(module))
        return vars(module)

    def create_module(self, name: str, filename: str, dialect: Dialect) -> ModuleType:
        """Return an empty module with the built-in names of `dialect`."""
        builtin_names = make_builtins(dialect)
        builtin_names["__import__"] = functools.partial(self._import, dialect)
        if dialect is not Dialect.PYTHON3:
            builtin_names["eval"] = functools.partial(_eval, dialect)
            builtin_names["execfile"] = self._execfile
        module = ModuleType(name)
        vars(module).update(__file__=filename, __package__="", __builtins__=builtin_names)
        self.source_files.add(filename)
        return module

    def execute_tree(self, tree: ast.Module, module: ModuleType, dialect: Dialect) -> None:
        """Transform `tree` in place to the semantics of `dialect`, and execute it in `module`."""
        filename = str(module.__file__)
        vars(module)["__future__"] = syntax.find_future_imports(tree)  # for eval and execfile
        exec(_compile_tree(apply_legacy_semantics(tree, filename, dialect), filename), vars(module))

    def _register_module(self, module: ModuleType) -> None:
        """Add `module` to `sys.modules` until the context exits, so that pickle can find it."""
        name = module.__name__
        if name in sys.modules:
            self._cleanup.callback(sys.modules.__setitem__, name, sys.modules[name])
        else:
            self._cleanup.callback(sys.modules.pop, name, None)
        sys.modules[name] = module

    def _execfile(
        self,
        filename: str,
        global_names: dict[str, object] | None = None,
        local_names: MutableMapping[str, object] | None = None,
    ) -> None:
        """Emulate Python 2's `execfile`. The file inherits the caller's `__future__` imports."""
        caller = sys._getframe(1)
        filename = os.fspath(filename)
        tree = _parse_with_futures(filename, caller.f_globals.get("__future__", []))
        futures = syntax.find_future_imports(tree)
        code = _compile_tree(apply_legacy_semantics(tree, filename, Dialect.PYTHON2), filename)
        self.source_files.add(filename)
        if global_names is None:
            global_names = caller.f_globals
            if local_names is None:
                is_function = caller.f_code.co_flags & inspect.CO_OPTIMIZED
                local_names = _FunctionLocals(caller) if is_function else caller.f_locals
        global_names.setdefault("__builtins__", caller.f_builtins)
        outer_futures = global_names.get("__future__", [])
        global_names["__future__"] = futures
        try:
            exec(code, global_names, local_names)
        finally:
            global_names["__future__"] = outer_futures

    def _import(
        self,
        dialect: Dialect,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        """Implement `__import__`: try Theano, then the user's modules, then installed libraries."""
        root = name.partition(".")[0]
        package = (globals or {}).get("__package__")
        load = functools.partial(self._load_user_module, dialect=dialect)
        if level:
            name = importlib.util.resolve_name("." * level + name, package)
        elif root == "theano":
            return self._import_theano(name if fromlist else root)
        elif package and dialect is not Dialect.PYTHON3 and load(f"{package}.{root}"):
            name, root = f"{package}.{name}", f"{package}.{root}"  # an implicit relative import
        elif load(root) is None and (module := self._import_library(name, fromlist, dialect)):
            return module
        if load(name) is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        for member in fromlist or ():
            if not hasattr(load(name), member):
                load(f"{name}.{member}")
        return load(name if fromlist else root)

    def _import_theano(self, name: str) -> object:
        if self._theano is None:  # not earlier: scripts set THEANO_FLAGS just before the import
            reset_config(self._floatX)
            self._theano = TheanoModule("theano")
        return functools.reduce(getattr, name.split(".")[1:], self._theano)

    def _import_library(
        self, name: str, fromlist: Sequence[str] | None, dialect: Dialect
    ) -> object:
        """Import an installed library, with its legacy attributes.

        Return None if the library is legacy code itself. It is then loaded like a user module.
        """
        root = name.partition(".")[0]
        try:
            module = builtins.__import__(name, None, None, fromlist)
        except (ImportError, SyntaxError) as error:
            if root in self._legacy_libraries or not _is_legacy_import_error(error):
                raise
            self._legacy_libraries.add(root)
            for module_name in list(sys.modules):
                if module_name.partition(".")[0] == root:
                    del sys.modules[module_name]
            return None
        return library.apply_overrides(module, self._get_overrides(dialect is not Dialect.PYTHON3))

    def _load_user_module(self, name: str, dialect: Dialect) -> ModuleType | None:
        """Return the user's module `name`, executed on first use, or None if there is none."""
        if name in self._modules:
            return self._modules[name]
        package, _, basename = name.rpartition(".")
        parent = self._load_user_module(package, dialect) if package else None
        search_path = getattr(parent, "__path__", []) if package else self._get_search_path(name)
        spec = PathFinder.find_spec(basename, search_path)
        if spec is None or not _is_user_module(spec):
            return None
        tree, dialect = self.parse_file(Path(str(spec.origin)), dialect)
        module = self._modules[name] = self.create_module(name, str(spec.origin), dialect)
        module.__package__ = package
        if spec.submodule_search_locations:
            module.__package__ = name
            module.__path__ = list(spec.submodule_search_locations)
        if name not in sys.modules:
            self._register_module(module)
        try:
            self.execute_tree(tree, module, dialect)
        except BaseException:
            del self._modules[name]
            raise
        if parent:
            setattr(parent, basename, module)
        return module

    def _get_search_path(self, name: str) -> list[str]:
        """Return the directories that may contain the top-level user module `name`."""
        added_by_script = [entry for entry in sys.path if entry not in self._initial_sys_path]
        library_path = self._initial_sys_path if name in self._legacy_libraries else []
        return [self._directory, *added_by_script, *library_path]


def _is_legacy_import_error(error: BaseException | None) -> bool:
    """Return whether `error`, or one that caused it, shows a need for Theano or Python 2."""
    if isinstance(error, SyntaxError) or getattr(error, "name", None) in ("theano", "cPickle"):
        return True
    return error is not None and _is_legacy_import_error(error.__context__)


def _is_user_module(spec: ModuleSpec) -> bool:
    """Return False for a namespace package, and for a loaded library in the script's directory."""
    loaded_file = getattr(sys.modules.get(spec.name), "__file__", None)
    origin = spec.origin or ""
    return origin.endswith(".py") and loaded_file != os.path.abspath(origin)


def _compile_tree(tree: ast.Module | ast.Expression, filename: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # such as for `is` with a literal
        mode = "exec" if isinstance(tree, ast.Module) else "eval"
        return compile(tree, filename, mode, dont_inherit=True)


def _eval(dialect: Dialect, source: str, *namespaces: dict[str, Any]) -> object:
    """Emulate Python 2's `eval`. The expression inherits the caller's `__future__` imports."""
    caller = sys._getframe(1)
    tree = syntax.parse_source(source.strip(), "<eval>", dialect)
    tree.body[:0] = caller.f_globals.get("__future__", [])
    match apply_legacy_semantics(tree, "<eval>", dialect).body[-1:]:
        case [ast.Expr(value)]:
            global_names, *local_names = namespaces or (caller.f_globals, caller.f_locals)
            global_names.setdefault("__builtins__", caller.f_builtins)
            return eval(_compile_tree(ast.Expression(value), "<eval>"), global_names, *local_names)
    raise SyntaxError("eval takes an expression", ("<eval>", 1, 0, ""))


def _parse_with_futures(filename: str, futures: list[ast.stmt]) -> ast.Module:
    """Parse a Python 2 file as if it began with the `__future__` imports in `futures`."""
    source = syntax.read_source(Path(filename))
    has_print_function = "print_function" in syntax.find_future_features(ast.Module(futures, []))
    dialect = Dialect.EITHER if has_print_function else Dialect.PYTHON2
    tree = syntax.parse_source(source, filename, dialect)
    start = 0 if ast.get_docstring(tree) is None else 1
    tree.body[start:start] = futures
    encode_str_literals(tree, source)
    return tree


class _FunctionLocals(dict[str, object]):
    """A copy of the `f_locals` of a function's `frame`, which writes new names back to it.

    As in Python 2, `execfile` cannot assign the variables that the function itself binds.
    """

    def __init__(self, frame: FrameType) -> None:
        super().__init__(frame.f_locals)
        code = frame.f_code
        self._frame_locals = frame.f_locals
        self._read_only_names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        if name not in self._read_only_names:
            self._frame_locals[name] = value
