"""Syntax tree transformations for constructs whose semantics changed after Python 2 or NumPy 1.11.

Transformed code calls helpers such as `__legacy_div__`, which `builtin.make_builtins` provides.
"""

import ast

from reproductions.theano07.python2.comprehension_scope import leak_loop_variables
from reproductions.theano07.python2.syntax import Dialect, find_future_features
from reproductions.theano07.python2.text import from_bytes

INTERRUPT_NAME = "__script_interrupt__"
# Python 3 would silently ignore these methods.
_REMOVED_SPECIAL_METHODS = {
    *("__div__", "__rdiv__", "__idiv__", "__cmp__", "__coerce__"),
    *("__getslice__", "__setslice__", "__delslice__"),
}
_EMULATED_METHODS = {
    *("format", "decode", "encode", "tostring", "tobytes", "write"),
    *("clip", "multinomial", "sort"),
}
_OPERATOR_NAMES: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def apply_legacy_semantics(tree: ast.Module, filename: str, dialect: Dialect) -> ast.Module:
    """Transform `tree` in place to the semantics of NumPy 1.11 and `dialect`, and return it."""
    features = find_future_features(tree)
    is_python2 = dialect is not Dialect.PYTHON3
    if is_python2:
        leak_loop_variables(tree, filename)
        has_print_statement = dialect is Dialect.PYTHON2 and "print_function" not in features
        _Python2Transformer(filename, has_print_statement).visit(tree)
    has_classic_division = is_python2 and "division" not in features
    return ast.fix_missing_locations(_CommonTransformer(has_classic_division).visit(tree))


def make_unused_imports_optional(tree: ast.Module, quiet: bool = False) -> ast.Module:
    """Make `tree` skip a failing top-level import if it uses none of the imported names.

    The transformed code reports each skipped import on standard error, unless `quiet` is set.
    """
    used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | {"*"}
    for index, node in enumerate(tree.body):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        modules = {getattr(node, "module", None) or alias.name for alias in node.names}
        bound_names = {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        if bound_names & used_names or "__future__" in modules:
            continue
        report = ast.Expr(_make_call("__report_skipped_import__", ast.Constant(node.lineno)))
        body = ast.Pass() if quiet else report
        handler = ast.ExceptHandler(_make_name("ImportError"), None, [body])
        tree.body[index] = ast.copy_location(ast.Try([node], [handler], [], []), node)
    return tree


def encode_str_literals(tree: ast.Module, source: str) -> None:
    """Convert each `str` literal in `tree` to the representation of bytes in text.py.

    A character in `source` becomes its UTF-8 bytes, and an escape such as `\\xe9` becomes one byte.
    """
    has_unicode_literals = "unicode_literals" in find_future_features(tree)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in set(ast.walk(tree)) - docstrings:
        match node:
            case ast.Constant(str(value), None) if not (value.isascii() or has_unicode_literals):
                is_verbatim = all(character in source for character in value if character > "\x7f")
                node.value = from_bytes(value.encode("utf-8" if is_verbatim else "latin-1"))
            case ast.Constant(bytes(value)):
                node.value = from_bytes(value)


def _make_name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _make_call(function_name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(_make_name(function_name), list(args), [])


class InterruptPropagator(ast.NodeTransformer):
    """Makes each `try` re-raise a ScriptInterrupt, which the code must have as INTERRUPT_NAME."""

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if node.handlers:
            error_type = _make_name(INTERRUPT_NAME)
            node.handlers.insert(0, ast.ExceptHandler(error_type, None, [ast.Raise()]))
        return node


class _CommonTransformer(InterruptPropagator):
    """For every dialect: also replaces operators by calls."""

    def __init__(self, has_classic_division: bool) -> None:
        self._names = _OPERATOR_NAMES | ({ast.Div: "div"} if has_classic_division else {})

    def _replace_operator(self, node: ast.expr, op: ast.AST, *operands: ast.expr) -> ast.AST:
        if type(op) not in self._names:
            return node
        return ast.copy_location(_make_call(f"__legacy_{self._names[type(op)]}__", *operands), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return self._replace_operator(node, node.op, node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1:
            return node
        return self._replace_operator(node, node.ops[0], node.left, *node.comparators)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if type(node.op) not in self._names:
            return node
        helper = f"__legacy_i{self._names[type(node.op)]}__"
        target = node.target
        if isinstance(target, ast.Name):
            value = _make_call(helper, _make_name(target.id), node.value)
            return ast.copy_location(ast.Assign([target], value), node)
        target.value = _make_call("__augmented_target__", _make_name(helper), target.value)
        node.op = ast.Add()
        return node


class _Python2Transformer(ast.NodeTransformer):
    """For Python 2: routes conversions, `print`, indices and some methods through helpers."""

    def __init__(self, filename: str, has_print_statement: bool) -> None:
        self._filename = filename
        self._has_print_statement = has_print_statement

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("str"), [value], []):
                node.args = [_make_call("__wrap_for_str__", value)]
            case ast.Call(ast.Name("float" | "int"), [value], []):
                node.args = [_make_call("__unwrap_scalar__", value)]
            case ast.Call(ast.Name("print")) if self._has_print_statement:
                node.func = _make_name("__print_statement__")
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.slice, ast.Name | ast.List | ast.ListComp | ast.Call):
            node.slice = _make_call("__convert_index__", node.slice)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr in _EMULATED_METHODS and isinstance(node.ctx, ast.Load):
            call = _make_call("__get_method__", node.value, ast.Constant(node.attr))
            return ast.copy_location(call, node)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member.name in _REMOVED_SPECIAL_METHODS:
                message = f"{member.name} is not supported, because Python 3 never calls it"
                raise SyntaxError(message, (self._filename, member.lineno, 0, ""))
        return self.generic_visit(node)
