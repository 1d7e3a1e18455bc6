"""Invalidation of the Numba kernels that PyTensor caches on disk."""

import functools
import importlib
import inspect
import zlib


def hash_module_sources(*modules: str) -> int:
    """Return a checksum of the source of the named `modules`, for PyTensor's cache keys."""
    return zlib.crc32("".join(map(_read_module_source, modules)).encode())


@functools.cache
def _read_module_source(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))
