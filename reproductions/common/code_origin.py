"""Classify a source file as part of this project, of a library, or of the user's code."""

import functools
import importlib.metadata
import importlib.util
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType

PROJECT_ROOT = Path(__file__).parents[2]
PROJECT_PACKAGES = "symbolic", "reproductions", "plots"
_EDITABLE_SCRIPT = PROJECT_ROOT / "reproductions/modern_net.py"
# These count as libraries even outside site-packages, as in a clone or an editable install.
_LIBRARIES = "pytensor", "numpy", "scipy", "numba", "llvmlite", "jax", "pandas", "cloudpickle"


def get_source_file(value: object) -> str | None:
    """Return the path of the file that defines a function or a module, or None for other values."""
    if isinstance(value, FunctionType):
        return value.__code__.co_filename
    return vars(value).get("__file__") if isinstance(value, ModuleType) else None


@functools.cache
def is_project_file(file: str | None) -> bool:
    """Return whether `file` is in one of `PROJECT_PACKAGES`, and is not `_EDITABLE_SCRIPT`."""
    path = Path(file or "")
    return path != _EDITABLE_SCRIPT and any(
        path.is_relative_to(PROJECT_ROOT / package) for package in PROJECT_PACKAGES
    )


@functools.cache
def is_library_file(file: str | None) -> bool:
    """Return whether `file` belongs to Python or a library. It is None for a built-in module."""
    if not file or file.startswith("<frozen"):
        return True
    path = Path(file)
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    is_in_library = any(map(path.is_relative_to, _find_library_directories()))
    if is_installed or is_in_library:
        return not is_project_file(file)
    is_listed = any(path in _list_installed_files(parent) for parent in path.parents)
    return is_listed and not is_project_file(file)


def is_user_file(file: str | None) -> bool:
    """Return whether `file` is neither a library's, nor this project's, nor generated code."""
    return not (is_library_file(file) or is_project_file(file) or file == "<string>")


@functools.cache
def _list_installed_files(directory: Path) -> set[Path]:
    """Return the files that an installer recorded in `directory`, as `pip --target` does."""
    distributions = map(importlib.metadata.Distribution.at, directory.glob("*.dist-info"))
    return {directory / file for distribution in distributions for file in distribution.files or ()}


@functools.cache
def _find_library_directories() -> list[Path]:
    specs = map(importlib.util.find_spec, _LIBRARIES)
    packages = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return [Path(sysconfig.get_path("stdlib")), *packages]
