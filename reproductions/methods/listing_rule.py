"""Loading an update rule from a file that may be written for Theano or Python 2."""

import ast
import copy
import functools
import linecache
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from reproductions.common.errors import InputError
from reproductions.listings.dependencies import find_bindings, find_free_names, select_dependencies
from reproductions.listings.listing import (
    IMPLICIT_IMPORTS,
    find_listings,
    read_document,
    read_normalized_text,
)
from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.interpreter import Interpreter
from reproductions.theano07.python2 import syntax
from reproductions.theano07.python2.transforms import make_unused_imports_optional
from reproductions.theano07.theano.variables import LEGACY_MARKER


class RuleFile:
    """A snapshot of the file at `path`, which defines the rule `name`.

    Attributes:
        is_theano: Whether the rule needs the Theano interpreter. It does if the file parses only
            as Python 2 or with normalized white space, or if the rule depends on an import of
            Theano, or on an undefined `theano` or `T`.
        package: The base of the file's relative imports, or "" if it has none.
        import_directories: The search path for the file's imports.
        source_files: The file, and each user module that it has imported so far.
    """

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._name = name
        self._source, self._filename = _read_source(path)
        self.source_files = {str(path)}
        try:
            tree = syntax.parse_python3(path.read_bytes(), str(path))
            self.is_theano = self._depends_on_theano(tree.body)
        except SyntaxError:
            tree, _ = self._legacy_program
            self.is_theano = True
        root = _find_import_root(path)
        has_relative_import = any(
            isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree)
        )
        self.package = ".".join(path.parent.relative_to(root).parts) if has_relative_import else ""
        # A module in a package imports its siblings through the package.
        self.import_directories = [root] if self.package else [path.parent, root]

    def load_namespace(self) -> dict[str, Any]:
        """Execute the file as Theano code, and return its global variables."""
        with self._execute("float64") as namespace:
            return namespace

    @contextmanager
    def load_rule(self, dtype: str) -> Iterator[object]:
        """Yield the rule from a new execution of the file, with `dtype` as Theano's floatX."""
        with self._execute(dtype) as namespace:
            yield namespace[self._name]

    def _depends_on_theano(self, statements: list[ast.stmt]) -> bool:
        dependencies = select_dependencies([self._name], statements, _find_modified_names)
        if "theano" in syntax.find_imported_packages(dependencies):
            return True
        bound_names = set().union(*map(find_bindings, statements))
        free_names = set().union(*map(find_free_names, dependencies))
        if {"theano", "T"}.isdisjoint(free_names - bound_names):
            return False
        # `import *` from a sibling module may define them.
        return not any(
            (self._path.parent / name).with_suffix(".py").exists()
            for name in syntax.find_imported_packages(_list_star_imports(statements))
        )

    @functools.cached_property
    def _legacy_program(self) -> tuple[ast.Module, syntax.Dialect]:
        """The syntax tree that the interpreter executes, and its dialect."""
        dialect = syntax.detect_dialect(self._source)
        body = syntax.parse_source(self._source, self._filename, dialect).body
        if dependencies := select_dependencies([self._name], body, _find_modified_names):
            if any(map(_calls_theano_function, body)):  # a complete script: omit its training
                body = body[: body.index(dependencies[-1]) + 1]
            # Reference the rule, so that a failure to import it is reported rather than skipped.
            body += ast.parse(self._name).body
        elif any(map(_calls_theano_function, body)) and not _list_star_imports(body):
            definitions = (x for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef))
            names = ", ".join(definition.name for definition in definitions)
            raise InputError(  # executing the script to list its functions would train it
                f"{self._path.name} has no function {self._name}. It has: {names or 'none'}."
            )
        return make_unused_imports_optional(ast.Module(body, []), quiet=True), dialect

    @contextmanager
    def _execute(self, dtype: str) -> Iterator[dict[str, Any]]:
        """Execute the file, and yield its global variables with Theano's semantics in effect."""
        tree, dialect = self._legacy_program
        prelude = ast.parse(f"{IMPLICIT_IMPORTS}__package__ = {self.package!r}")
        trees = [prelude, copy.deepcopy(tree)]
        with _open_interpreter(self.import_directories[0], dtype) as interpreter:
            try:
                yield interpreter.run_module("listing", self._filename, trees, dialect)
            finally:
                self.source_files |= interpreter.source_files - {self._filename}


@contextmanager
def supply_theano(function: FunctionType, dtype: str) -> Iterator[FunctionType]:
    """Add IMPLICIT_IMPORTS to the globals of `function`, and yield it with Theano's semantics."""
    with _open_interpreter(Path.cwd(), dtype) as interpreter:
        trees = [ast.parse(IMPLICIT_IMPORTS)]
        namespace = interpreter.run_module("listing", "<string>", trees, syntax.Dialect.PYTHON3)
        for name, value in (namespace | {LEGACY_MARKER: True}).items():
            function.__globals__.setdefault(name, value)
        yield function


@contextmanager
def _open_interpreter(directory: Path, dtype: str) -> Iterator[Interpreter]:
    interpreter = Interpreter(directory, floatX=dtype)
    with interpreter.legacy_context():
        try:
            yield interpreter
        except UnsupportedFeatureError as error:
            raise ValueError(str(error)).with_traceback(error.__traceback__) from None


def _read_source(path: Path) -> tuple[str, str]:
    """Return the code in a Python file or a saved post, and the name for its line numbers."""
    if path.suffix == ".py":
        return textwrap.dedent(read_normalized_text(path)), str(path)
    text, filename = read_document(path)
    linecache.cache[filename] = len(text), None, text.split("\n"), filename
    with suppress(SyntaxError):
        syntax.parse_source(text, filename, syntax.detect_dialect(text))
        return text, filename
    source = ""
    for listing in find_listings(text, filename):
        if listing.is_rule:
            source += "\n" * (listing.first_line - 1 - source.count("\n")) + listing.text
    return source, filename


def _find_import_root(path: Path) -> Path:
    """Return the nearest parent directory of `path` that is not a package."""
    return next(parent for parent in path.parents if not _is_package(parent))


def _is_package(directory: Path) -> bool:
    return bool(directory.name) and (directory / "__init__.py").is_file()


def _find_modified_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` binds or mutates: `a.b = c` and `a.b(c)` mutate `a`."""
    match statement:
        case ast.Assign(targets):
            receivers = [target.value for target in targets if hasattr(target, "value")]
        case ast.AugAssign(ast.Attribute(receiver) | ast.Subscript(receiver)):
            receivers = [receiver]
        case ast.Expr(ast.Call(ast.Attribute(receiver))):
            receivers = [receiver]
        case _:
            receivers = []
    return set(find_bindings(statement)).union(*map(find_free_names, receivers))


def _list_star_imports(statements: list[ast.stmt]) -> list[ast.stmt]:
    return [s for s in statements if isinstance(s, ast.ImportFrom) and s.names[0].name == "*"]


def _calls_theano_function(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "function"
        for node in ast.walk(statement)
    )
