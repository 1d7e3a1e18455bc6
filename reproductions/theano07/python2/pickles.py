"""Python 2's `pickle` module, which also loads shared variables that Theano pickled."""

import io
import pickle
from typing import IO, Any

import pytensor
from pytensor.tensor.sharedvar import TensorSharedVariable

from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.python2.text import File, from_bytes, to_bytes
from reproductions.theano07.theano.tensors import to_static_shape


class _AttributeHolder:
    """Replaces a Theano class whose instances only describe a shared variable."""


class _PickledSharedVariable(TensorSharedVariable):
    """Converts itself to a PyTensor shared variable when it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        shape = to_static_shape(state["type"].broadcastable)
        variable = pytensor.shared(state["container"].storage[0], state["name"], shape=shape)
        self.__class__ = type(variable)
        self.__dict__ = vars(variable)


class Unpickler(pickle.Unpickler):
    """Decodes `str` as Latin-1 by default, which NumPy requires for an array's data."""

    def __init__(self, file: File | IO, encoding: str = "latin1") -> None:
        super().__init__(_get_binary_file(file), encoding=encoding)

    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] != "theano":
            return super().find_class(module, name)
        if name in ("TensorSharedVariable", "ScalarSharedVariable"):
            return _PickledSharedVariable
        if name in ("TensorType", "Container", "scratchpad"):
            return _AttributeHolder
        raise UnsupportedFeatureError(
            f"The pickle contains a Theano {name}, but descent loads only shared variables. "
            "Pickle those or their values, and rebuild the graph."
        )


def _get_binary_file(file: File | IO) -> IO[bytes]:
    return file.binary_file if isinstance(file, File) else getattr(file, "buffer", file)


def load(file: File | IO, encoding: str = "latin1") -> object:
    return Unpickler(file, encoding).load()


def loads(string: str | bytes, encoding: str = "latin1") -> object:
    return load(io.BytesIO(to_bytes(string)), encoding)


def dump(obj: object, file: File | IO, protocol: int = 2) -> None:
    pickle.dump(obj, _get_binary_file(file), protocol)


def dumps(obj: object, protocol: int = 2) -> str:
    return from_bytes(pickle.dumps(obj, protocol))
