"""Read the Theano tutorials' mnist.pkl.gz without letting the pickle execute code.

A pickle executes code by naming a global. The few globals that an array needs resolve to the
stub classes below, and any other is rejected.
"""

import pickle
import struct
from pathlib import Path

import numpy as np

from reproductions.common.errors import InputError
from reproductions.data.dataset import Dataset, create_split, merge_splits
from reproductions.data.formats import open_decompressed


class _DtypeStub:
    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.dtype = np.dtype(code)  # type: ignore[arg-type]

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayStub:
    def __init__(self, *placeholders: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        shape, dtype_stub, is_fortran, contents = state[-4:]
        array = np.frombuffer(contents, dtype_stub.dtype)
        self.values = array.reshape(shape, order="F" if is_fortran else "C")


class _BufferArrayStub(_ArrayStub):
    """An array in pickle protocol 5."""

    def __init__(self, contents: bytes, dtype: _DtypeStub, shape: tuple, order: str) -> None:
        self.__setstate__((shape, dtype, order == "F", contents))


class _BytesStub(bytes):
    """Bytes as Python 3 writes them in pickle protocol 2."""

    def __new__(cls, text: str, encoding: str) -> _BytesStub:
        return super().__new__(cls, text, "latin1")


_STUBS = {
    "numpy.dtype": _DtypeStub,
    "numpy.ndarray": _ArrayStub,
    "numpy.core.multiarray._reconstruct": _ArrayStub,
    "numpy.core.numeric._frombuffer": _BufferArrayStub,
    "_codecs.encode": _BytesStub,
}


# The C unpickler holds each Python 2 string in memory twice, and one in mnist.pkl is 157 MB.
class _RestrictedUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if stub := _STUBS.get(f"{module}.{name}".replace("._core.", ".core.")):
            return type(name, (stub,), {})  # a subclass, since a pickle can set its attributes
        raise pickle.UnpicklingError(f"it would call {module}.{name}, which is not allowed")


def read_pickle(paths: list[Path]) -> Dataset:
    """Read one pickle of (train, validation, test) or (train, test), each (images, labels)."""
    (path,) = paths
    pairs = _load_array_pairs(path)
    if len(pairs) not in (2, 3):
        raise InputError(f"{path} should contain two or three splits, but it has {len(pairs)}.")
    # Popping frees each split's floats once they are converted to uint8, the small splits first.
    splits = [create_split(*pairs.pop(), f"{path} (split {n})") for n in range(len(pairs), 0, -1)]
    return merge_splits(splits[::-1])


def _load_array_pairs(path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    message = (
        f"{path} is truncated, or is not a pickle of two or three (images, labels) pairs of arrays"
    )
    with open_decompressed(path) as file:
        try:
            contents = _RestrictedUnpickler(file, encoding="bytes").load()
            pairs = [(images.values, labels.values) for images, labels in contents]
        except (pickle.UnpicklingError, MemoryError) as error:
            raise InputError(f"{message}: {error}.") from error
        except (struct.error, ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{message}.") from error
        file.read(1)  # gzip verifies its checksum only at the end of the file
    return pairs
