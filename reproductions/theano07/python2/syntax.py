"""Detection and parsing of Python 2 source, with fissix. Nothing here executes it."""

import ast
import functools
import importlib.util
import re
import warnings
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from fissix.pgen2 import token
from fissix.pgen2.parse import ParseError
from fissix.pgen2.tokenize import TokenError
from fissix.pygram import python_symbols as syms
from fissix.pytree import Leaf
from fissix.refactor import RefactoringTool

from reproductions.common.errors import InputError


class Dialect(Enum):
    PYTHON2 = "2"
    PYTHON3 = "3"
    EITHER = "either"  # valid in both, with no indication of which was intended


# builtin.py emulates what these fixers leave out, such as `xrange` and list-returning `zip`.
_FIXERS = """
    dict except exec funcattrs has_key imports metaclass methodattrs ne next nonzero numliterals
    raise repr tuple_params urllib
"""
_PYTHON2_IDENTIFIERS = re.compile(
    "xrange|unicode|basestring|raw_input|cPickle|cStringIO|izip|imap|maxint|has_key"
    "|iter(items|keys|values)|execfile|__future__|__metaclass__"
)
_PRINT_FUNCTION_IMPORT = re.compile(r"^from\s+__future__\s+import[\s\w,(\\]*\bprint_function", re.M)
_PYTHON3_NODES = (
    ast.JoinedStr,
    ast.AnnAssign,
    ast.NamedExpr,
    ast.MatMult,
    ast.Nonlocal,
    ast.YieldFrom,
    ast.Match,
    ast.AsyncFunctionDef,
)


def read_source(path: Path) -> str:
    """Decode a source file as Python does, or raise InputError."""
    try:
        return importlib.util.decode_source(path.read_bytes())
    except (UnicodeError, SyntaxError) as error:
        raise InputError(f"{path} is not Python source in UTF-8: {error}") from error


def find_future_imports(tree: ast.Module) -> list[ast.stmt]:
    """Return the top-level `from __future__ import` statements."""
    return [node for node in tree.body if getattr(node, "module", None) == "__future__"]


def find_future_features(tree: ast.Module) -> set[str]:
    """Return the names that `tree` imports from `__future__`."""
    imports = (node for node in tree.body if isinstance(node, ast.ImportFrom))
    return {alias.name for node in imports if node.module == "__future__" for alias in node.names}


def find_imported_packages(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the top-level packages that `statements` import."""
    modules = []
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules.append(node.module or "")
    return {module.partition(".")[0] for module in modules}


def parse_python3(source: str | bytes, filename: str) -> ast.Module:
    """Call `ast.parse`, without its warnings about escape sequences that Python 2 allowed."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source, filename)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(f"the parser failed ({error})", (filename, 1, 0, "")) from error


def detect_dialect(source: str) -> Dialect:
    """Infer the Python version of `source` from its syntax, identifiers and shebang line."""
    try:
        nodes = list(ast.walk(parse_python3(source, "")))
    except SyntaxError:
        return Dialect.PYTHON2
    if shebang := re.match(r"#!.*python([23])", source):
        return Dialect(shebang[1])
    has_future_import = any(getattr(node, "module", None) == "__future__" for node in nodes)
    if any(_implies_python3(node, has_future_import) for node in nodes):
        return Dialect.PYTHON3
    return Dialect.PYTHON2 if any(map(_implies_python2, nodes)) else Dialect.EITHER


def _implies_python3(node: ast.AST, has_future_import: bool) -> bool:
    match node:
        case ast.Call(func=ast.Name("print"), keywords=[_, *_]):
            return not has_future_import
        case ast.Call(func=ast.Name("super"), args=[]) | ast.arguments(kwonlyargs=[_, *_]):
            return True
        case ast.arg(annotation=ast.expr()) | ast.FunctionDef(returns=ast.expr()):
            return True
    return isinstance(node, _PYTHON3_NODES)


def _implies_python2(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(func=ast.Name("print"))):
            return False
        case ast.Expr(value):  # `print`, `print -x` and `print >>file, x` parse in Python 3 too
            return any(isinstance(n, ast.Name) and n.id == "print" for n in ast.walk(value))
        case ast.Name(identifier) | ast.Attribute(attr=identifier) | ast.alias(identifier):
            return bool(_PYTHON2_IDENTIFIERS.fullmatch(identifier))
        case ast.ImportFrom(module=str(identifier)):
            return bool(_PYTHON2_IDENTIFIERS.fullmatch(identifier))
    return False


@functools.cache
def _get_refactoring_tool(has_print_statement: bool) -> RefactoringTool:
    fixers = _FIXERS.split() + (["print"] if has_print_statement else [])
    options = {"print_function": not has_print_statement}
    return RefactoringTool([f"fissix.fixes.fix_{name}" for name in fixers], options)


def translate_source(source: str, filename: str, dialect: Dialect) -> tuple[str, list[int]]:
    """Return `source` in Python 3 syntax, and the original number of each line of the result."""
    if dialect is Dialect.PYTHON3:
        return source, list(range(1, source.count("\n") + 2))
    has_print_statement = dialect is Dialect.PYTHON2 and not _PRINT_FUNCTION_IMPORT.search(source)
    tool = _get_refactoring_tool(has_print_statement)
    try:
        tree = tool.driver.parse_string(source + "\n")
    except ParseError as error:
        raise SyntaxError("invalid syntax", (filename, error.context[1][0], 0, "")) from error
    except TokenError as error:
        parse_python3(source, filename)  # its error locates the unclosed bracket or string
        raise SyntaxError(error.args[0], (filename, error.args[1][0], 0, "")) from error
    except IndentationError as error:
        raise SyntaxError(error.msg, (filename, error.lineno, 0, "")) from error
    tree.future_features = frozenset()
    tool.refactor_tree(tree, filename)
    # Parenthesize the tuple in `[x for x in 1, 2]`.
    for node in [node for node in tree.pre_order() if node.type == syms.testlist_safe]:
        prefix = node.prefix
        node.prefix = ""
        node.insert_child(0, Leaf(token.LPAR, "(", prefix=prefix))
        node.append_child(Leaf(token.RPAR, ")"))
    line_numbers = [1]
    for leaf in tree.leaves():
        # Python 2 allowed mixed tabs and spaces, with a tab stop every 8 columns.
        leaf.prefix = leaf.prefix.expandtabs()
        if leaf.type == token.INDENT:
            leaf.value = leaf.value.expandtabs()
        line_numbers += line_numbers[-1:] * leaf.prefix.count("\n")
        line_numbers[-1] = max(line_numbers[-1], leaf.lineno)  # a leaf added by fissix has line 0
        line_numbers += line_numbers[-1:] * leaf.value.count("\n")
    return str(tree), line_numbers


def parse_source(source: str, filename: str, dialect: Dialect) -> ast.Module:
    """Return the Python 3 syntax tree of `source`, with the line numbers of the original."""
    translated, line_numbers = translate_source(source, filename, dialect)
    try:
        tree = parse_python3(translated, filename)
    except SyntaxError as error:
        error.lineno = line_numbers[min(error.lineno or 1, len(line_numbers)) - 1]
        raise
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            line = line_numbers[node.lineno - 1]
            vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return tree
