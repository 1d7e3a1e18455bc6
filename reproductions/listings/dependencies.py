"""Static analysis of the names that top-level statements bind and read."""

import ast
from collections.abc import Callable, Iterable, Iterator

from reproductions.theano07.theano.names import list_members

_SCOPES = ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


def find_bindings(statement: ast.stmt) -> dict[str, str]:
    """Map each name that a top-level `statement` binds to a string that identifies its value.

    That is the qualified name for an import, and the syntax tree's dump for a definition.
    """
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name: ast.dump(statement)}
    bindings = {}
    for node in ast.walk(statement):
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    target = alias.name if alias.asname else alias.name.partition(".")[0]
                    bindings[alias.asname or target] = target
            case ast.ImportFrom(str(module), [ast.alias("*")]):
                for name in list_members(module):
                    bindings[name] = f"{module}.{name}"
            case ast.ImportFrom(module, aliases):
                for alias in aliases:
                    bindings[alias.asname or alias.name] = f"{module}.{alias.name}"
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                bindings[name] = f"<module variable {name}>"
    return bindings


def select_dependencies(
    names: Iterable[str],
    statements: list[ast.stmt],
    find_modified: Callable[[ast.stmt], Iterable[str]] = find_bindings,
) -> list[ast.stmt]:
    """Return the `statements` that `names` transitively depend on, in their original order.

    `find_modified` returns the names that one statement modifies.
    """
    required = set(names)
    unselected = {statement: set(find_modified(statement)) for statement in statements}
    while selected := [statement for statement in unselected if unselected[statement] & required]:
        for statement in selected:
            required |= find_free_names(statement)
            del unselected[statement]
    return [statement for statement in statements if statement not in unselected]


def find_free_names(node: ast.AST) -> set[str]:
    """Return the names that `node` reads, except the local variables of scopes inside it."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    names = set().union(*map(find_free_names, ast.iter_child_nodes(node)))
    return names - _find_local_names(node) if isinstance(node, _SCOPES) else names


def resolve_variables(root: ast.AST) -> dict[ast.AST, str]:
    """Map each node that names a variable of `root` to the identifier `NAME@SCOPE`.

    These nodes include definitions, and the keywords in calls of them. The members of a class are
    attributes, and not variables.
    """
    variables: dict[ast.AST, str] = {}
    keywords: dict[ast.AST, str] = {}
    classes = [node for node in ast.walk(root) if isinstance(node, ast.ClassDef)]
    members = {member for node in classes for member in node.body}

    def visit_node(node: ast.AST, visible: dict[str, str], scope_name: str) -> None:
        match node:
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                if name in visible and node not in members:
                    variables[node] = visible[name]
            case ast.Call(ast.Name(name), _, call_keywords) if name in visible:
                keywords.update({k: f"{k.arg}@{visible[name]}" for k in call_keywords})
        inner = visible
        if node is root or isinstance(node, ast.FunctionDef | ast.Lambda):
            if node is not root:
                scope_name = f"{getattr(node, 'name', 'lambda')}@{scope_name}"
            inner = visible | {name: f"{name}@{scope_name}" for name in _find_local_names(node)}
        elif isinstance(node, ast.ClassDef):
            scope_name = f"{node.name}@{scope_name}"
        elif isinstance(node, _SCOPES):  # as in Python 2, these share the enclosing variables
            inner = {name: f"{name}@{scope_name}" for name in _find_local_names(node)} | visible
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.arguments):
                for part in ast.iter_child_nodes(child):  # a default is evaluated outside
                    visit_node(part, inner if isinstance(part, ast.arg) else visible, scope_name)
            else:
                visit_node(child, inner, scope_name)

    visit_node(root, {}, "")
    identifiers = set(variables.values())
    return variables | {node: name for node, name in keywords.items() if name in identifiers}


def _find_local_names(scope: ast.AST) -> set[str]:
    """Return the names that `scope` itself binds and does not declare global or nonlocal."""
    statements = scope.body if isinstance(scope, ast.FunctionDef) else []
    nodes = (n for s in statements if not isinstance(s, ast.FunctionDef) for n in ast.walk(s))
    declarations = (node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal))
    return set(_iterate_bound_names(scope)).difference(*(node.names for node in declarations))


def _iterate_bound_names(scope: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(scope):
        match node:
            case (
                ast.Name(name, ast.Store())
                | ast.arg(name)
                | ast.FunctionDef(name)
                | ast.ClassDef(name)
                | ast.ExceptHandler(name=str(name))
            ):
                yield name
        if not isinstance(node, (*_SCOPES, ast.ClassDef)):
            yield from _iterate_bound_names(node)
