"""Syntax trees of Python code for cache keys. They omit comments, docstrings and formatting."""

import ast
import functools
import hashlib
import importlib
import inspect
import linecache
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from reproductions.common.code_origin import (
    PROJECT_PACKAGES,
    PROJECT_ROOT,
    get_source_file,
    is_project_file,
)

type FunctionNode = ast.FunctionDef | ast.Lambda

# Imports of these paths are not followed.
_NOT_RUN_IN_TRAINING = [
    # These only build graphs, and the cache key covers the graphs.
    PROJECT_ROOT / "symbolic/rules",
    PROJECT_ROOT / "symbolic/updates",
    PROJECT_ROOT / "symbolic/methods.py",
    PROJECT_ROOT / "reproductions/methods",
    # These only store and draw results.
    PROJECT_ROOT / "reproductions/storage",
    PROJECT_ROOT / "plots",
    # A name that is imported from this file is followed to the file that defines it.
    PROJECT_ROOT / "symbolic/__init__.py",
]
_NODES_WITH_DOCSTRINGS = ast.Module, ast.ClassDef, ast.FunctionDef
_SOURCES_AT_START = {
    path: path.read_bytes()
    for package in PROJECT_PACKAGES
    for path in (PROJECT_ROOT / package).rglob("*.py")
}


def compute_project_checksum() -> str:
    """Return the SHA-256 of all this project's source files, as they were when it was imported."""
    checksum = hashlib.sha256()
    for _, source in sorted(_SOURCES_AT_START.items()):
        checksum.update(source)
    return checksum.hexdigest()


def dump_module_trees(file: str, entry_point: str = "") -> list[str]:
    """Return the syntax trees of a project module and of those that it imports, transitively.

    If the module defines `entry_point`, what that definition doesn't use is omitted from it. If a
    file was edited after this process started, either version may run, so both are included.
    """
    trees = set()
    pending = [(Path(file), entry_point)]
    for path, name in pending:
        current_source = path.read_bytes()
        for source in {current_source, _SOURCES_AT_START.get(path, current_source)}:
            tree, imported_paths = _read_module(source, name)
            trees.add(tree)
            pending += {(imported, "") for imported in imported_paths}.difference(pending)
    return sorted(trees)


@functools.cache
def _read_module(source: bytes, entry_point: str = "") -> tuple[str, set[Path]]:
    """Return a module's syntax tree as text, and the project files that it imports for training."""
    tree = _remove_docstrings(ast.parse(source))
    tree.body = _select_statements(tree.body, entry_point)
    files = {file for node in _walk_statements(tree) for file in _resolve_import(node)}
    paths = {Path(file) for file in files if file and is_project_file(file)}
    followed = {path for path in paths if not any(map(path.is_relative_to, _NOT_RUN_IN_TRAINING))}
    return ast.dump(tree), followed


def _select_statements(statements: list[ast.stmt], entry_point: str) -> list[ast.stmt]:
    """Return the statements that `entry_point` depends on, or all if none of them defines it."""
    unused = {node: names for node in statements if (names := _get_defined_names(node))}
    if not any(entry_point in names for names in unused.values()):
        return statements
    used_names = {entry_point}
    selected = [node for node in statements if node not in unused or entry_point in unused[node]]
    while selected:
        for statement in selected:
            unused.pop(statement, None)
            used_names |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        selected = [node for node, names in unused.items() if names & used_names]
    return [node for node in statements if node not in unused]


def _get_defined_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` binds, or none if it must always be kept.

    An assignment to a single name is assumed to have no side effect.
    """
    match statement:
        case ast.FunctionDef(name, decorator_list=[]) | ast.ClassDef(name, decorator_list=[]):
            return {name}
        case ast.Assign([ast.Name(name)]):
            return {name}
        case ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name for alias in aliases}
    return set()


def _resolve_import(node: ast.AST) -> Iterator[str | None]:
    """Yield the source file of each module and name that `node` imports from this project."""
    match node:
        case ast.Import(aliases):
            for alias in aliases:
                if alias.name.startswith(PROJECT_PACKAGES):
                    yield get_source_file(importlib.import_module(alias.name))
        case ast.ImportFrom(str(name), aliases) if name.startswith(PROJECT_PACKAGES):
            module = __import__(name, fromlist=[alias.name for alias in aliases])
            yield get_source_file(module)
            for alias in aliases:
                yield get_source_file(inspect.getmodule(getattr(module, alias.name, None)))


@functools.lru_cache(4096)
def dump_function_tree(code: CodeType) -> str | list[tuple[object, ...]]:
    """Return the syntax tree of a function's arguments and body, as text.

    Return its bytecode instead if it has no source file, or that file has changed since.
    """
    if not (node := _find_function_node(code)):
        linecache.checkcache(code.co_filename)  # the cached lines may be stale
        node = _find_function_node(code)
    if not node:
        return [_get_bytecode(code_object) for code_object in list_code_objects(code)]
    body = node.body if isinstance(node.body, list) else [node.body]
    return "\n".join(map(ast.dump, [node.args, *body]))


def list_code_objects(code: CodeType) -> list[CodeType]:
    """Return `code` and the code object of each function or generator nested in it."""
    code_objects = [code]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            code_objects += list_code_objects(constant)
    return code_objects


def _get_bytecode(code: CodeType) -> tuple[object, ...]:
    constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    return code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants


def _find_function_node(code: CodeType) -> FunctionNode | None:
    """Return the node in the source file that compiles to `code`, if it is unambiguous."""
    code_objects, nodes = _parse_functions("".join(linecache.getlines(code.co_filename)))
    matches = [node for node in nodes if _get_first_line(node) == code.co_firstlineno]
    return matches[0] if code in code_objects and len(matches) == 1 else None


@functools.lru_cache(64)
def _parse_functions(source: str) -> tuple[list[CodeType], list[FunctionNode]]:
    """Return the code objects that `source` compiles to, and the nodes of its functions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            code_objects = list_code_objects(compile(tree, "", "exec", dont_inherit=True))
    except SyntaxError:
        return [], []
    nodes = ast.walk(_remove_docstrings(tree))
    return code_objects, [node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _get_first_line(node: FunctionNode) -> int:
    decorators = getattr(node, "decorator_list", [])
    return min([node.lineno, *(decorator.lineno for decorator in decorators)])


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and each statement in it. Skipping expressions makes this faster than `walk`."""
    yield node
    for block in "body", "orelse", "finalbody", "handlers", "cases":
        for statement in getattr(node, block, ()):
            yield from _walk_statements(statement)


def _remove_docstrings(tree: ast.Module) -> ast.Module:
    for node in _walk_statements(tree):
        if not isinstance(node, _NODES_WITH_DOCSTRINGS):
            continue
        if ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
    return tree
