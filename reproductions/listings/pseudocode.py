"""Parsing of a listing in which some expressions are pseudocode."""

import ast
import re

from reproductions.theano07.python2 import syntax

_STATEMENT = re.compile(rb" *(?:\w+ *= *|return +)?(?P<expression>.+)")
_WORD = re.compile(r"[^\W\d]\w*")


def parse_pseudocode(source: str) -> ast.Module:
    """Parse `source`, in which the expression of a one-line statement need not be Python.

    Such an expression becomes a call of its text, with its words as the arguments. It then equals
    only the same text, and resembles an expression of the same variables.
    """
    lines = source.encode().split(b"\n")  # ast counts bytes
    expressions: dict[int, str] = {}  # by line number
    while True:
        try:
            tree = syntax.parse_python3(b"\n".join(lines), "")
        except SyntaxError as error:
            number = error.lineno or 1
            if number in expressions or not 1 < number <= len(lines):
                raise
            if not (statement := _STATEMENT.fullmatch(lines[number - 1])):
                raise
            expressions[number] = statement["expression"].decode()
            prefix = statement[0][: statement.start("expression")]
            lines[number - 1] = prefix.ljust(len(statement[0]), b"_")
        else:
            break
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.Return | ast.Expr) and node.lineno in expressions:
            text = expressions[node.lineno]
            words: list[ast.expr] = [ast.Name(word, ast.Load()) for word in _WORD.findall(text)]
            node.value = ast.copy_location(ast.Call(ast.Constant(text), words), node.value or node)
    return ast.fix_missing_locations(tree)
