"""Python 2's scoping of list comprehensions, whose loop variables leaked to the enclosing scope."""

import ast
from collections.abc import Iterator

_SCOPES = ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp, ast.SetComp, ast.DictComp


def leak_loop_variables(tree: ast.Module, filename: str) -> None:
    """Make each list comprehension in `tree` assign its loop variables in the enclosing scope.

    This uses `:=`. Where Python 3 forbids that, raise SyntaxError if the scope reads the variable.
    """
    comprehensions = list(_find_comprehensions(tree, tree, can_leak=True))
    for node, scope, can_leak in comprehensions:
        if not can_leak:
            _check_variables_unread(node, scope, filename)
    for node, _, can_leak in comprehensions:
        if can_leak:
            for loop in node.generators:
                _insert_assignments(loop)


def _find_comprehensions(
    node: ast.AST, scope: ast.AST, can_leak: bool
) -> Iterator[tuple[ast.ListComp, ast.AST, bool]]:
    """Yield each list comprehension in `node`, its scope, and whether `:=` is allowed in it."""
    if isinstance(node, ast.ListComp):
        yield node, scope, can_leak
    if isinstance(node, _SCOPES):
        scope = node
        can_leak = isinstance(node, ast.FunctionDef) or (can_leak and isinstance(node, ast.Lambda))
    for child in ast.iter_child_nodes(node):
        is_iterable = isinstance(node, ast.comprehension) and child is node.iter
        yield from _find_comprehensions(child, scope, can_leak and not is_iterable)


def _insert_assignments(loop: ast.comprehension) -> None:
    """Rewrite `for x in xs` to `for x.item in xs if [(x := x.item), True]`."""
    assignments: list[ast.expr] = []
    for variable in _find_stored_names(loop.target):
        outer_variable = ast.Name(variable.id, ast.Store())
        variable.id += ".item"  # not a valid identifier, so it cannot collide
        assignments.append(ast.NamedExpr(outer_variable, ast.Name(variable.id, ast.Load())))
    loop.ifs.insert(0, ast.List([*assignments, ast.Constant(True)], ast.Load()))


def _check_variables_unread(comprehension: ast.ListComp, scope: ast.AST, filename: str) -> None:
    for variable in _find_loop_variables(comprehension):
        if _is_read(variable.id, scope, comprehension):
            message = (
                f"in Python 2 this list comprehension also assigns {variable.id} in the enclosing "
                "scope, which is not supported in this position: rename its loop variable"
            )
            raise SyntaxError(message, (filename, comprehension.lineno, 0, ""))


def _find_stored_names(root: ast.AST) -> list[ast.Name]:
    names = (node for node in ast.walk(root) if isinstance(node, ast.Name))
    return [name for name in names if isinstance(name.ctx, ast.Store)]


def _find_loop_variables(node: ast.AST) -> list[ast.Name]:
    """Return the targets of a `for` statement or a comprehension."""
    loops = getattr(node, "generators", [node])
    return [name for loop in loops for name in _find_stored_names(loop.target)]


def _is_read(name: str, scope: ast.AST, comprehension: ast.ListComp) -> bool:
    """Return whether `scope` may read the value that `comprehension` leaks to `name`.

    A read inside another loop or function that rebinds `name` does not count.
    """
    for child in ast.iter_child_nodes(scope):
        match child:
            case ast.Name(identifier, ast.Load()) if identifier == name:
                return True
            case ast.FunctionDef() | ast.Lambda() if _has_local(child, name):
                continue
            case ast.For() | ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                rebinds = any(variable.id == name for variable in _find_loop_variables(child))
                if rebinds and not _is_in_loop_body(comprehension, child):
                    continue
        if _is_read(name, child, comprehension):
            return True
    return False


def _is_in_loop_body(node: ast.AST, loop: ast.AST) -> bool:
    return isinstance(loop, ast.For) and any(node in ast.walk(statement) for statement in loop.body)


def _has_local(function: ast.AST, name: str) -> bool:
    parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    return name in parameters or any(stored.id == name for stored in _find_stored_names(function))
