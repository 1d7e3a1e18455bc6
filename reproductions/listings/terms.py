"""Normalization of syntax trees to terms, which are equal if only the spelling differs.

Only the equivalences in `Normalizer` count as spelling. Everything else stays in the term, so an
unforeseen change is reported as a difference of substance.
"""

import ast
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from reproductions.listings.dependencies import find_bindings, resolve_variables
from reproductions.listings.listing import Listing, get_builtin_listings
from reproductions.theano07.theano.names import THEANO

GUARD = "guard"

# A name in `symbolic` is identified by its last component, whichever module defines it.
_CANONICAL_NAMES = {
    THEANO["theano.shared"]: "pytensor.shared",
    THEANO["theano.grad"]: "pytensor.grad",
    THEANO["theano.function"]: "pytensor.function",
    THEANO["theano.scan"]: "pytensor.scan",
    THEANO["theano.tensor.arange"]: "pytensor.tensor.arange",
    THEANO["theano.tensor.mean"]: "pytensor.tensor.mean",
    "theano.config.floatX": "pytensor.config.floatX",
    THEANO["theano.Rop"]: "symbolic.Rop",
    "symbolic.grad": "pytensor.grad",
    "symbolic.shared": "pytensor.shared",
    "symbolic.sum": "pytensor.tensor.sum",
    "pytensor.tensor.grad": "pytensor.grad",
    "pytensor.tensor.abs": "abs",
}
_IGNORED_DECORATORS = {"symbolic.update_rule", "symbolic.as_one_vector"}
_STATE_NAME_FORMATTER = "symbolic.format_state_name"

# The parameters that a call may pass either by position or by keyword.
_POSITIONAL_PARAMETERS = {
    "pytensor.function": ["inputs", "outputs"],
    "pytensor.grad": ["cost", "wrt"],
    "pytensor.shared": ["value"],
    "symbolic.Rop": ["f", "wrt", "eval_points"],
}
_FUNCTIONS_BY_METHOD = {
    name: f"pytensor.tensor.{name}" for name in ("dot", "sum", "mean", "max", "min", "argmax")
}
_IGNORED_FIELDS = {"ctx", "type_comment", "kind", "annotation", "returns"}
BLOCK_FIELDS = "body", "handlers", "orelse", "finalbody"


@dataclass(frozen=True)
class Term:
    """A node of a normalized syntax tree."""

    label: str
    children: tuple[Term, ...] = ()
    node: ast.AST | None = None  # gives the term's position in the listing
    is_local: bool = False  # if true, `label` identifies a variable, as in `resolve_variables`

    def serialize(self, renaming: Mapping[str, str], keep_guards: bool = True) -> str:
        """Return a string that is equal for equal terms, after `renaming` the local variables."""
        if self.label == GUARD and not keep_guards:
            return self.children[0].serialize(renaming, keep_guards)
        children = [child.serialize(renaming, keep_guards) for child in self.children]
        if self.label in ("Add", "Mult"):  # these commute exactly, even in floating point
            children.sort()
        label = f"local {renaming.get(self.label, '?')}" if self.is_local else self.label
        return f"{label}({','.join(children)})"

    def walk(self) -> Iterator[Term]:
        """Yield this term and its descendants in preorder."""
        yield self
        for child in self.children:
            yield from child.walk()


@functools.cache
def get_guard_definition() -> str:
    """Return the binding of `nonzero`, the built-in CHF's guard against division by zero."""
    return Normalizer(get_builtin_listings()["CHF"]).globals["nonzero"]


class Normalizer:
    """Converts the syntax nodes of one `listing` to terms.

    A call of the function whose binding is `guard_definition` becomes a GUARD term.
    """

    def __init__(self, listing: Listing, guard_definition: str | None = None) -> None:
        self._listing = listing
        self._guard_definition = guard_definition
        self.globals: dict[str, str] = {}
        for statement in listing.module_statements:
            self.globals |= find_bindings(statement)
        self._variables = resolve_variables(listing.tree)
        self.locals = set(self._variables.values())

    def normalize(self, node: ast.AST) -> Term:
        """Return the term for `node`."""
        if name := self._resolve_global(node):
            return Term(f"global {name}", node=node)
        match node:
            case ast.Name() | ast.arg() if node in self._variables:
                return Term(self._variables[node], node=node, is_local=True)
            case ast.keyword(value=value) if node in self._variables:
                parameter = Term(self._variables[node], node=ast.Load(), is_local=True)
                return Term("keyword", (parameter, self.normalize(value)), node)
            case ast.Constant(value):
                return Term(f"constant {value!r}", node=node)
            case ast.BinOp(left, op, right):
                operands = self._normalize_operand(left), self._normalize_operand(right)
                if isinstance(op, ast.Add) and not self._is_numeric(node):
                    return Term("Concat", operands, node)
                return Term(type(op).__name__, operands, node)
            case ast.Call():
                return self._normalize_call(node)
            case ast.Tuple([variable, value]) | ast.List([variable, value]):
                return Term("pair", (self.normalize(variable), self.normalize(value)), node)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                return Term("Assign", (self.normalize(target), self.normalize(value)), node)
            case ast.FunctionDef(_, arguments, _, decorators):
                kept = [d for d in decorators if self._resolve_global(d) not in _IGNORED_DECORATORS]
                return self._normalize_definition(node, [arguments, *kept])
            case ast.ClassDef(_, bases, keywords, _, decorators):
                return self._normalize_definition(node, [*bases, *keywords, *decorators])
        return self._normalize_fields(node)

    def _normalize_definition(
        self, node: ast.FunctionDef | ast.ClassDef, header: list[ast.AST]
    ) -> Term:
        """Return the term of a definition without its body. A method's name is not a variable."""
        label = type(node).__name__
        children = tuple(map(self.normalize, header))
        if node in self._variables:
            name = Term(self._variables[node], node=ast.Load(), is_local=True)
            return Term(label, (name, *children), node)
        return Term(label if node is self._listing.tree else f"{label} {node.name}", children, node)

    def _is_numeric(self, node: ast.expr) -> bool:
        """Return False if `node` may be a list or a string, for which `+` does not commute."""
        match node:
            case ast.Constant(value):
                return isinstance(value, int | float)
            case ast.List() | ast.Tuple() | ast.ListComp() | ast.JoinedStr():
                return False
            case ast.BinOp(left, ast.Add(), right):
                return self._is_numeric(left) or self._is_numeric(right)
            case ast.BinOp(left, ast.Mult() | ast.Mod(), right):
                return all(self._is_numeric(x) or isinstance(x, ast.Name) for x in (left, right))
            case ast.BinOp() | ast.UnaryOp():
                return True
            case ast.Call(function) if self._listing.is_script:
                return (self._resolve_global(function) or "").startswith(("pytensor.", "numpy."))
        return not self._listing.is_script

    def _resolve_global(self, node: ast.AST) -> str | None:
        """Return the canonical qualified name of `node`, or None if it is not a global name."""
        attributes = ""
        while isinstance(node, ast.Attribute):
            attributes = f".{node.attr}{attributes}"
            node = node.value
        if not isinstance(node, ast.Name) or node in self._variables:
            return None
        name = self.globals.get(node.id, node.id) + attributes
        name = THEANO.get(name, name)
        if name.startswith("symbolic."):
            name = f"symbolic.{name.rpartition('.')[2]}"
        return _CANONICAL_NAMES.get(name, name)

    def _normalize_fields(self, node: ast.AST) -> Term:
        """Return a term with the subtrees of `node` as children, and other fields in its label.

        The term of a compound statement is that of its header.
        """
        label = type(node).__name__
        has_blocks = isinstance(node, ast.stmt | ast.ExceptHandler)
        children = []
        for field, value in ast.iter_fields(node):
            if field in _IGNORED_FIELDS or (has_blocks and field in BLOCK_FIELDS):
                continue
            markers: list[object] = []
            for item in value if isinstance(value, list) else [value]:
                if not isinstance(item, ast.AST):
                    markers.append(repr(item))
                elif item._fields:
                    markers.append(True)
                    children.append(self.normalize(item))
                else:  # an operator, such as ast.Lt
                    markers.append(type(item).__name__)
            label += str(markers)
        return Term(label, tuple(children), node)

    def _normalize_operand(self, node: ast.expr) -> Term:
        """Treat the operand 1 as 1.0 in a rule, where every operation is on floats."""
        if self._listing.is_script:
            return self.normalize(node)
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value < 2**24:
            return Term(f"constant {float(node.value)!r}", node=node)
        return self.normalize(node)

    def _normalize_call(self, node: ast.Call) -> Term:
        """Convert methods to functions, and keyword arguments to positional ones."""
        name = self._resolve_global(node.func)
        arguments = list(node.args)
        keywords = [keyword for keyword in node.keywords if not self._is_ignored(name, keyword)]
        if name and name == self._guard_definition and len(arguments) == 1 and not keywords:
            return Term(GUARD, (self.normalize(arguments[0]),), node)
        match node.func:
            case ast.Attribute(receiver, method) if name is None and method in _FUNCTIONS_BY_METHOD:
                function = Term(f"global {_FUNCTIONS_BY_METHOD[method]}", node=node.func)
                arguments.insert(0, receiver)
            case _:
                function = self.normalize(node.func)
        for parameter in _POSITIONAL_PARAMETERS.get(name or "", [])[len(arguments) :]:
            keyword = next((k for k in keywords if k.arg == parameter), None)
            if keyword is None:
                break
            keywords.remove(keyword)
            arguments.append(keyword.value)
        return Term("Call", (function, *map(self.normalize, [*arguments, *keywords])), node)

    def _is_ignored(self, function: str | None, keyword: ast.keyword) -> bool:
        """Return whether `keyword` has no effect on the values that `function` computes."""
        match function, keyword.arg, keyword.value:
            case "zip", "strict", ast.Constant(True):
                return True
            case "pytensor.shared", "name", ast.Constant(str()):
                return True
            case "pytensor.shared", "name", ast.Call(formatter):
                return self._resolve_global(formatter) == _STATE_NAME_FORMATTER
        return False
