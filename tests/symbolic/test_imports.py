"""Import cycles. import-linter orders the packages, but not the modules inside each package."""

import ast
import graphlib
from pathlib import Path

import symbolic

ROOT = Path(symbolic.__file__).parents[1]
PATHS_BY_MODULE = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("symbolic/**/*.py")
}


def iterate_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in PATHS_BY_MODULE else node.module


def test_no_import_cycles():
    imports = {name: set(iterate_imported_modules(path)) for name, path in PATHS_BY_MODULE.items()}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("symbolic.compiler.codegen.jit") < order.index("symbolic.compiler.mode")
