"""Digests of numbers, graphs, objects and code. Values with equal digests compute the same.

An object is decomposed as pickle would decompose it. Where pickle would only name one of the
user's functions or classes, the digest covers its code and every global that it refers to.
"""

import copyreg
import functools
import hashlib
import pickle
import sys
from collections.abc import Mapping, Sequence
from dis import get_instructions
from types import (
    CodeType,
    FunctionType,
    LazyImportType,
    MappingProxyType,
    MethodType,
    ModuleType,
    UnionType,
)
from typing import NamedTuple, TypeAliasType

import numpy as np
from numba.core.dispatcher import Dispatcher
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.graph.type import Type
from pytensor.misc.frozendict import frozendict as PyTensorFrozendict
from pytensor.scalar import Add, Mul
from pytensor.tensor.elemwise import DimShuffle

from reproductions.common.code_origin import (
    PROJECT_ROOT,
    get_source_file,
    is_library_file,
    is_project_file,
)
from reproductions.common.pickling import LRU_CACHE_WRAPPER
from reproductions.storage.python_code import (
    dump_function_tree,
    dump_module_trees,
    list_code_objects,
)
from symbolic.graph.internals import NUMBA_DISPATCHERS, get_registered_implementations
from symbolic.graph.op_classes import is_pytensor_class
from symbolic.ops.random.mrg31k3p import MRGUniform
from symbolic.ops.random.noise import Uniform
from symbolic.ops.roll import Roll

type Definition = ModuleType | FunctionType | type

# Libraries whose functions depend only on their arguments, apart from the _IMPURE_NAMES.
_PURE_LIBRARIES = {
    *("numpy", "scipy", "numba", "pytensor", "jax", "math", "cmath", "builtins"),
    *("abc", "annotationlib", "collections", "copyreg", "dataclasses", "enum", "functools"),
    *("inspect", "itertools", "numbers", "operator", "reprlib", "types", "typing", "warnings"),
}
_IMPURE_NAMES = {
    *("open", "input", "eval", "exec", "globals", "__import__", "io", "random"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "npyio"),
}
# The globals of these packages include caches and threads, so a definition in them is digested
# by the source that it uses and not by value.
_DIGESTED_BY_SOURCE = tuple(
    str(PROJECT_ROOT / path)
    for path in ("reproductions", "symbolic/compiler", "symbolic/autodiff", "symbolic/graph")
)
# A graph's digest has a permanent identifier for each of these Ops, as it has a name for each of
# PyTensor's. Their source is in the `code` part of a cache key, so a release that only refactors
# them lets stored runs continue. Changing an identifier supersedes those runs.
_OP_IDENTIFIERS = {
    MRGUniform: "c48507f5b6c24c41",
    Roll: "e03b921916afff15",
    Uniform: "8e7e4dbfe1f9f027",
}
_PRIMITIVE_TYPES = bool, int, float, complex, str, bytes, range, type(None)
_MAPPING_TYPES = dict, frozendict, MappingProxyType, PyTensorFrozendict
_CALLABLE_METADATA = "__loader__", "__annotate__", "__annotate_func__"


class Digest(NamedTuple):
    text: str
    has_user_code: bool  # such code may keep state outside the shared variables
    is_uncacheable: bool  # a value can't be decomposed, or may read a file or a clock


def compute_digest(*values: object, slots: Sequence[Variable] = ()) -> Digest:
    """Return the digest of `values`. The names of graph variables don't affect it.

    A variable in `slots` is digested by its type and index, and any other shared variable by its
    value.
    """
    digester = _Digester(slots)
    text = digester.digest_value(values)
    return Digest(text, digester.has_user_code, digester.is_uncacheable)


def _hash_parts(*parts: object) -> str:
    text = "\0".join(map(str, parts))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class _Digester:
    """Digests a value recursively, with a memo for variables and for other objects."""

    def __init__(self, slots: Sequence[Variable]) -> None:
        self.has_user_code = False
        self.is_uncacheable = False
        self._variable_digests = {
            variable: _hash_parts("slot", index, variable.type)
            for index, variable in enumerate(slots)
        }
        # By id. The reference to each object prevents its id from being reused.
        self._object_digests: dict[int, tuple[str, object]] = {
            id(op_class): (identifier, op_class) for op_class, identifier in _OP_IDENTIFIERS.items()
        }
        self._leaf_count = 0
        self._depth = 0

    def digest_value(self, value: object) -> str:
        if isinstance(value, LazyImportType):
            value = value.resolve()
        if type(value) in _PRIMITIVE_TYPES:
            return repr(value)
        if isinstance(value, Digest):
            self.has_user_code |= value.has_user_code
            self.is_uncacheable |= value.is_uncacheable
            return value.text
        if isinstance(value, Variable):
            return self._digest_graph(value)
        if id(value) not in self._object_digests:
            # A reference cycle finds this placeholder.
            self._object_digests[id(value)] = f"the enclosing object at depth {self._depth}", value
            self._object_digests[id(value)] = self._digest_object(value), value
        return self._object_digests[id(value)][0]

    def _digest_object(self, value: object) -> str:
        self._depth += 1
        try:
            return _hash_parts(*map(self.digest_value, self._decompose_value(value)))
        except Exception:  # it can't be pickled, or exceeds the recursion limit
            self.is_uncacheable = True
            return "unknown"
        finally:
            self._depth -= 1

    def _digest_graph(self, output: Variable) -> str:
        for node in toposort([output], blockers=self._variable_digests):
            self._digest_node(node)
        return _hash_parts(self._digest_variable(output), output.type)

    def _digest_node(self, node: Apply) -> None:
        """Record the digests of a node's outputs, ignoring commutation and scalar broadcasts."""
        inputs = [self._digest_variable(variable) for variable in node.inputs]
        if isinstance(node.op, DimShuffle) and _is_small_scalar(node.inputs[0]):
            self._variable_digests[node.out] = inputs[0]
            return
        if isinstance(getattr(node.op, "scalar_op", None), Add | Mul) and len(inputs) == 2:
            inputs.sort()
        node_digest = _hash_parts(self.digest_value(node.op), *inputs)
        for output in node.outputs:
            self._variable_digests[output] = _hash_parts(node_digest, output.index, output.type)

    def _digest_variable(self, variable: Variable) -> str:
        """Return the digest of a leaf, or of an output of a node that is already digested."""
        digests = self._variable_digests
        if variable in digests:
            return digests[variable]
        if _is_small_scalar(variable):  # 1 equals 1.0, since the result's type is digested too
            return repr(float(variable.data))
        if isinstance(variable, Constant):
            return _hash_parts(variable.type, self.digest_value(variable.data))
        self._leaf_count += 1
        digests[variable] = _hash_parts("leaf", self._leaf_count, variable.type)
        if isinstance(variable, SharedVariable):
            state = self.digest_value((variable.get_value(borrow=True), variable.default_update))
            digests[variable] = _hash_parts(digests[variable], state)
        return digests[variable]

    def _decompose_value(self, value: object) -> Sequence[object]:
        """Return the components that determine `value`."""
        match value:
            case np.ndarray() | np.generic() if value.dtype != object:
                contents = np.ascontiguousarray(value).reshape(-1).view("uint8")
                return str(value.dtype), value.shape, hashlib.sha256(contents.data).digest()
            case list() | tuple() if type(value) in (list, tuple):
                return type(value).__name__, *value
            case Mapping() if type(value) in _MAPPING_TYPES:
                return "dict", *value.items()
            case set() | frozenset():
                return "set", *sorted(map(self.digest_value, value))
            case ModuleType() | FunctionType() | type():
                return self._decompose_definition(value)
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return value.fget, value.fset
            case functools.cached_property():
                return [value.func]
            case staticmethod() | classmethod() | LRU_CACHE_WRAPPER():  # type: ignore[misc]
                return type(value), value.__wrapped__  # type: ignore[attr-defined]
            case Dispatcher():
                signatures = [] if value._can_compile else list(map(str, value.nopython_signatures))
                return value.py_func, value.targetoptions, str(value.locals), signatures
            case np.random.Generator():
                return [value.bit_generator.state]
            case TypeAliasType():
                return [value.__name__]
            case UnionType():
                return value.__args__
            case Type() if is_library_file(_get_class_file(type(value))):
                return [str(value)]
            case AbstractFunctionGraph():
                return value.inputs, value.outputs
            case Op():
                return type(value), _get_op_parameters(value)
        return self._decompose_by_pickle(value)

    def _decompose_by_pickle(self, value: object) -> Sequence[object]:
        reducer = copyreg.dispatch_table.get(type(value))  # NumPy registers one for ufuncs
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # the value is pickled by name
            pickle.dumps(value)  # raises an error if no module exports it under that name
            return self._split_library_name(getattr(value, "__module__", "numpy"), reduced)
        items = [list(iterator or ()) for iterator in reduced[3:5]]
        if is_library_file(_get_class_file(type(value))):
            return *reduced[:3], items
        # A user's __reduce__ or __getstate__ may omit attributes.
        return *reduced[:3], items, getattr(value, "__dict__", None)

    def _decompose_definition(self, value: Definition) -> Sequence[object]:
        file = _get_class_file(value) if isinstance(value, type) else get_source_file(value)
        if is_library_file(file):
            return self._decompose_library_definition(value)
        is_module = isinstance(value, ModuleType)
        if is_project_file(file) and (is_module or str(file).startswith(_DIGESTED_BY_SOURCE)):
            name = getattr(value, "__qualname__", "")
            return name, *dump_module_trees(str(file), entry_point=name.partition(".")[0])
        self.has_user_code |= not is_project_file(file)
        if isinstance(value, FunctionType):
            global_values = self._collect_globals(value)
            return dump_function_tree(value.__code__), global_values, _get_bound_values(value)
        members = {
            name: member for name, member in vars(value).items() if not _is_metadata(name, member)
        }
        return members, getattr(value, "__bases__", ())

    def _decompose_library_definition(self, value: Definition) -> Sequence[object]:
        if isinstance(value, ModuleType):
            return self._split_library_name(value.__name__)
        if isinstance(value, FunctionType) and "<locals>" in value.__code__.co_qualname:
            # A closure, such as a decorator's wrapper, also depends on the values that it binds.
            module_name = value.__globals__["__name__"]
            name = self._split_library_name(module_name, value.__code__.co_qualname)
            return name, _get_bound_values(value)
        return self._split_library_name(value.__module__, value.__qualname__)

    def _split_library_name(self, *names: str) -> list[str]:
        """Return the components of a dotted name, and set `is_uncacheable` if it is impure."""
        components = ".".join(map(str, names)).split(".")
        is_pure_library = components[0].lstrip("_") in _PURE_LIBRARIES
        self.is_uncacheable |= not (is_pure_library and _IMPURE_NAMES.isdisjoint(components))
        return components

    def _collect_globals(self, function: FunctionType) -> dict[str, object]:
        """Return the globals that `function` reads, and set `is_uncacheable` if it is impure."""
        names = _find_names(function.__code__)
        for module_name in names.imported_modules:
            self._split_library_name(module_name)
        if not is_project_file(function.__code__.co_filename):
            self.is_uncacheable |= not _IMPURE_NAMES.isdisjoint(names.all_names)
        namespace = function.__globals__
        return {name: namespace[name] for name in names.global_names if name in namespace}


class _CodeNames(NamedTuple):
    global_names: list[str]
    imported_modules: list[str]
    all_names: set[str]  # including attribute names


@functools.lru_cache(4096)
def _find_names(code: CodeType) -> _CodeNames:
    """Return the names in the bytecode of `code` and of the functions nested in it."""
    global_names, imported_modules = set(), []
    all_names: set[str] = set()
    for code_object in list_code_objects(code):
        all_names.update(code_object.co_names)
        for instruction in get_instructions(code_object):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                imported_modules.append(instruction.argval)
    return _CodeNames(sorted(global_names), imported_modules, all_names)


def _get_bound_values(function: FunctionType) -> tuple[object, ...]:
    """Return a function's default arguments, closure values and attributes."""
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__defaults__, function.__kwdefaults__, closure, vars(function)


def _get_class_file(cls: type) -> str | None:
    """Return the source file of a class. One that was created at run time counts as the user's."""
    module = sys.modules.get(cls.__module__)
    is_from_script = module is None or cls.__module__ == "__main__"
    is_local_namedtuple = hasattr(cls, "_fields") and not hasattr(module, cls.__name__)
    return "<unknown>" if is_from_script or is_local_namedtuple else get_source_file(module)


def _is_metadata(name: str, member: object) -> bool:
    """Return whether a member of a class or module is Python's metadata, such as `__doc__`."""
    if not name.startswith(("__", "_abc")) or name == "__props__":
        return False
    is_method = callable(member) or isinstance(member, classmethod)
    return not is_method or name in _CALLABLE_METADATA


def _is_small_scalar(variable: Variable) -> bool:
    """Return whether `variable` is a constant scalar under 2**24, float32's limit for integers."""
    if not isinstance(variable, Constant) or getattr(variable, "ndim", None) != 0:
        return False
    return np.asarray(variable.data).dtype.kind in "iuf" and abs(float(variable.data)) < 2**24


def _get_op_parameters(op: Op) -> object:
    """Return the values that distinguish `op` from other instances of its class.

    The attributes of PyTensor's Ops also include names and caches, which are omitted.
    """
    if not is_pytensor_class(type(op)):
        dispatchers = list(NUMBA_DISPATCHERS)
        if jax_dispatch := sys.modules.get("pytensor.link.jax.dispatch.basic"):
            dispatchers.append(jax_dispatch.jax_funcify)
        return vars(op), get_registered_implementations(op, dispatchers)
    inner_graph = getattr(op, "fgraph", None)
    if hasattr(op, "__props__"):
        return inner_graph, [getattr(op, name) for name in op.__props__]
    attributes = {name: value for name, value in sorted(vars(op).items()) if name != "name"}
    if inner_graph is None:
        return attributes
    return inner_graph, [
        (name, value)
        for name, value in attributes.items()
        if isinstance(value, int | float | str) or name in ("info", "optimizer_kwargs")
    ]
