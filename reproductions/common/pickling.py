"""Pickle values with the user's code included, so that loading needs none of the user's files."""

import functools
import inspect
import io
import marshal
import operator
import os
import pickle
import sys
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

import cloudpickle
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarOp

from reproductions.common.code_origin import get_source_file, is_user_file

LRU_CACHE_WRAPPER = type(functools.cache(len))


class _UserCodePickler(cloudpickle.Pickler):
    """Stores the user's modules by value, and libraries, even from PYTHONPATH, by reference."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered_modules: list[ModuleType] = []

    def reducer_override(self, value: Any) -> object:
        if isinstance(value, LazyImportType):
            return operator.getitem, ([value.resolve()], 0)
        if isinstance(value, ForwardRef):
            return str, (value.__forward_arg__,)
        if isinstance(value, FunctionType) and is_user_file(get_source_file(inspect.unwrap(value))):
            # cloudpickle would evaluate the annotations, and fail on a TYPE_CHECKING import.
            value.__annotations__ = get_annotations(value, format=Format.FORWARDREF)
        if isinstance(value, CodeType):  # cloudpickle drops co_filename, which errors need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, LRU_CACHE_WRAPPER) and is_user_file(
            get_source_file(value.__wrapped__)
        ):
            return _rebuild_lru_cache, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, FromFunctionOp):  # by default it is pickled by its function's name
            return object.__new__, (FromFunctionOp,), vars(value)
        if isinstance(value, FunctionType | type):
            self._register_by_value(sys.modules.get(value.__module__))
        elif isinstance(value, ModuleType):
            self._register_by_value(value)
            if value.__name__ in cloudpickle.list_registry_pickle_by_value() or (
                value.__name__ not in sys.modules
            ):
                # Create the module before its globals, which may refer back to it.
                namespace = {k: v for k, v in vars(value).items() if k != "__builtins__"}
                return ModuleType, (value.__name__,), namespace, None, None, _update_module
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            # Drop cloudpickle's class tracking ID. With it, loading overwrites the original class.
            constructor, (*arguments, _, extra), *rest = reduced
            return constructor, (*arguments, None, extra), *rest
        return reduced

    def _register_by_value(self, module: ModuleType | None) -> None:
        if (
            module is not None
            and is_user_file(file := get_source_file(module))
            and str(file).endswith(".py")
            and not _is_on_python_path(str(file))
            and sys.modules.get(module.__name__) is module
            and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            self.registered_modules.append(module)


def _is_on_python_path(file: str) -> bool:
    """Return whether `file` is in a PYTHONPATH entry that doesn't contain the working directory."""
    entries = [Path(entry).absolute() for entry in os.getenv("PYTHONPATH", "").split(os.pathsep)]
    libraries = [entry for entry in entries if not Path.cwd().is_relative_to(entry)]
    return any(map(Path(file).is_relative_to, libraries))


def _update_module(module: ModuleType, namespace: dict[str, object]) -> None:
    vars(module).update(namespace)


def _rebuild_lru_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def serialize_value(
    value: object, graph: Iterable[Variable] = (), op_classes: list[type] | None = None
) -> bytes:
    """Return a pickle of the pair (nodes of `graph`, `value`).

    The nodes come first, in topological order, so that a deep graph can't exceed the recursion
    limit. If `op_classes` is a list, Op classes are appended to it and pickled as their index.
    """

    class Pickler(_UserCodePickler):
        def persistent_id(self, obj: object) -> int | None:
            # PyTensor finds an Op's kernels by its class, so the class must keep its identity.
            if op_classes is None or not (inspect.isclass(obj) and issubclass(obj, Op | ScalarOp)):
                return None
            op_classes.append(obj)
            return len(op_classes) - 1

    file = io.BytesIO()
    pickler = Pickler(file)
    try:
        pickler.dump((list(toposort(list(graph))), value))
    finally:
        for module in pickler.registered_modules:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class Snapshot[Value]:
    """A serialized `value`, from which independent copies are made. `graph` has its outputs."""

    def __init__(self, value: Value, graph: Iterable[Variable] = ()) -> None:
        self._op_classes: list[type] = []
        self.contents = serialize_value(value, graph, self._op_classes)

    def copy(self) -> Value:
        """Return a deep copy of the value as it was when the snapshot was taken."""
        op_classes = self._op_classes

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> type:
                return op_classes[index]

        return Unpickler(io.BytesIO(self.contents)).load()[1]
