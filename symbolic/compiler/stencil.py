"""A stencil compiler: turns an update list on periodic arrays, and its loop, into a Numba function.

It accepts graphs of elementwise Ops, `Roll`s, and sums along the periodic axis. A roll of an
expression is that expression of rolled inputs, so a whole step becomes one vectorised loop that
reads each element's neighbours and allocates nothing. Each row runs all its steps while it is in
the cache. The order and precision of the arithmetic are the graph's, though a function of a few
bits is looked up in a table.

Each shared variable is a scalar, which is not updated; a value for each row, of shape
(rows,) or (rows, 1); or a periodic array of shape (rows, k) or (1, k).
"""

import functools
import hashlib
import textwrap
from collections.abc import Callable

import numba
import numpy as np
import pytensor.scalar as ps
from llvmlite import ir
from numba.extending import intrinsic
from pytensor.compile import SharedVariable
from pytensor.compile.ops import ViewOp
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from symbolic.compiler.rewrites.tabulation import tabulate_bit_functions
from symbolic.compiler.rewrites.thresholds import merge_thresholds
from symbolic.graph.variables import Updates, is_float
from symbolic.ops.numba_cache import hash_module_sources
from symbolic.ops.roll import Roll

_TEMPLATE = """
def stencil_loop(step_count, row_count, k, {arguments}):
    for row in range(row_count):
{load}
        for step in range(step_count):
{prologue}
            for i in range(k):
{element}
{epilogue}
            if {done}:
                break
{commit}
{store}
"""
_SECTION_INDENTS = {"load": 2, "prologue": 3, "element": 4, "epilogue": 3, "commit": 3, "store": 2}
_CACHE_LINE_BYTES = 64
# Beyond these, compilation is slow, and recomputing each neighbour costs more than fusion saves.
MAX_NODE_COUNT = 300
MAX_VALUE_COUNT = 500


class UnsupportedStencilError(Exception):
    """The graph has a variable or an Op that the stencil compiler doesn't support."""


def compile_stencil(updates: Updates, done: TensorVariable) -> Callable[[int], None]:
    """Return a function that applies `updates` to each row `step_count` times, or until `done`."""
    variables, values = zip(*updates, strict=True)
    if len(list(toposort([done, *values]))) > MAX_NODE_COUNT:
        raise UnsupportedStencilError(f"The graph has over {MAX_NODE_COUNT} nodes.")
    done, *new_values = tabulate_bit_functions(merge_thresholds([done, *values]))
    generator = _SourceGenerator()
    source = generator.generate_source(list(zip(variables, new_values, strict=True)), done)
    inputs = list(generator.input_names)
    if len({v.type.shape[1] for v in inputs if _is_periodic(v)}) != 1:
        raise UnsupportedStencilError("The periodic arrays must have one length.")
    kernel = _compile_source(source)

    @functools.cache
    def check_shapes(*shapes: tuple[int, ...]) -> tuple[int, int]:
        """Return the number of rows and their length. The kernel has no bounds checks."""
        row_count, k = np.broadcast_shapes(*((*shape, 1, 1)[:2] for shape in shapes))
        for v, shape in zip(inputs, shapes, strict=True):
            if shape != tuple(np.where(v.broadcastable, 1, (row_count, k)[: v.ndim])):
                raise ValueError(
                    f"{v} has the shape {shape}; expected {row_count} rows of length {k}."
                )
        return row_count, k

    def run_steps(step_count: int) -> None:
        values = [v.get_value(borrow=True, return_internal_type=True) for v in inputs]
        kernel(step_count, *check_shapes(*(value.shape for value in values)), *values)

    return run_steps


@functools.cache
def _compile_source(source: str) -> Callable[..., None]:
    key = hashlib.sha256(f"{source}{hash_module_sources(__name__)}".encode()).hexdigest()
    function = compile_numba_function_src(source, "stencil_loop", dict(globals()), cache_key=key)
    # "nsz" only allows x + 0 → x. Gradients contain many such terms.
    return numba.njit(function, cache=True, error_model="numpy", fastmath={"nsz"})


class _SourceGenerator:
    """Fills in `_TEMPLATE`, with an assignment for each node and offset that is read."""

    def __init__(self) -> None:
        self.sections: dict[str, list[str]] = {section: [] for section in _SECTION_INDENTS}
        self.input_names: dict[SharedVariable, str] = {}
        self.value_names: dict[tuple[TensorVariable, int, str], str] = {}
        self.value_dtypes: dict[str, str] = {}  # by name
        self.halo = 0  # the largest offset at which an input is read

    def generate_source(self, updates: Updates, done: TensorVariable) -> str:
        for variable, new_value in updates:
            self.emit_update(variable, new_value)
        done_name = self.emit_value(done, 0, "epilogue")
        sections = {
            section: textwrap.indent("\n".join(lines), "    " * _SECTION_INDENTS[section])
            for section, lines in self.sections.items()
        }
        arguments = ", ".join(f"{name}_all" for name in self.input_names.values())
        source = _TEMPLATE.format(arguments=arguments, done=done_name, **sections)
        return source.replace("HALO", str(self.halo))

    def append_line(self, section: str, line: str) -> None:
        self.sections[section].append(line)

    def emit_update(self, variable: SharedVariable, new_value: TensorVariable) -> None:
        """Emit the code that computes and commits `new_value`, and stores the final row."""
        if not variable.ndim or variable.broadcastable[0]:
            raise UnsupportedStencilError(f"{variable} is updated, but has no value for each row.")
        name = self.emit_input(variable)
        if _is_periodic(variable):
            value = self.emit_value(new_value, 0, "element")
            self.append_line("element", f"{name}_new[i + HALO] = {value}")
            self.append_line("load", f"{name}_new = _add_halo({name}_all[row], HALO)")
            self.append_line("commit", f"{name}, {name}_new = {name}_new, {name}")
            self.append_line("commit", f"_fill_halo({name}, HALO)")
            self.append_line("store", f"_copy_elements({name}[HALO : HALO + k], {name}_all[row])")
        else:
            value = self.emit_value(new_value, 0, "epilogue")
            self.append_line("epilogue", f"{name}_new = {value}")
            self.append_line("commit", f"{name} = {name}_new")
            self.append_line("store", f"{name}_all[row] = {name}")

    def emit_input(self, variable: SharedVariable) -> str:
        """Load the current row of `variable`, once, and return its name."""
        if variable not in self.input_names:
            if variable.ndim > 2 or variable.default_update is not None:
                raise UnsupportedStencilError(
                    f"{variable} must have at most 2 axes, and no default update."
                )
            name = self.input_names[variable] = f"s{len(self.input_names)}"
            if variable.ndim == 0:
                value = f"{name}_all[()]"
            else:
                value = f"{name}_all[{'0' if variable.broadcastable[0] else 'row'}]"
                if _is_periodic(variable):
                    value = f"_add_halo({value}, HALO)"
                elif variable.ndim == 2:
                    value += "[0]"
            self.append_line("load", f"{name} = {value}")
        return self.input_names[variable]

    def emit_value(self, variable: TensorVariable, offset: int, section: str) -> str:
        """Compute element i + `offset` of `variable` in `section`, once, and return its name."""
        if section == "element" and not _is_periodic(variable):
            section = "prologue"
        key = variable, offset if _is_periodic(variable) else 0, section
        if key not in self.value_names:
            name = expression = self.build_expression(*key)
            if self.value_dtypes.get(name) != variable.dtype:  # else it is an alias of that value
                if len(self.value_dtypes) == MAX_VALUE_COUNT:
                    raise UnsupportedStencilError(f"A step has over {MAX_VALUE_COUNT} values.")
                name = f"v{len(self.value_dtypes)}"
                self.value_dtypes[name] = variable.dtype
                self.append_line(section, f"{name} = {_format_cast(expression, variable.dtype)}")
            self.value_names[key] = name
        return self.value_names[key]

    def build_expression(self, variable: TensorVariable, offset: int, section: str) -> str:
        """Return the source of element i + `offset` of `variable`, after emitting its inputs."""
        is_scalar_constant = isinstance(variable, Constant) and variable.data.size == 1
        if is_scalar_constant and np.isfinite(variable.data).all():
            return repr(variable.data.item())
        if isinstance(variable, SharedVariable):
            self.halo = max(self.halo, abs(offset))
            name = self.emit_input(variable)
            return f"{name}[i + (HALO + {offset})]" if _is_periodic(variable) else name
        op = variable.owner.op if variable.owner else None
        inputs = variable.owner.inputs if variable.owner else []
        if isinstance(op, Roll) and variable.ndim == 2:
            return self.emit_value(inputs[0], offset - op.shift, section)
        if isinstance(op, ViewOp) or (isinstance(op, DimShuffle) and _only_adds_axes(variable)):
            return self.emit_value(inputs[0], offset, section)
        can_read_sums = section == "epilogue"
        if isinstance(op, Sum) and op.axis == (1,) and _is_periodic(inputs[0]) and can_read_sums:
            return self.emit_row_sum(inputs[0], op.acc_dtype)
        if isinstance(op, Elemwise):
            if isinstance(op.scalar_op, ps.Second):  # the first input supplies only a shape
                return self.emit_value(inputs[1], offset, section)
            arguments = [self.emit_value(x, offset, section) for x in inputs]
            if section == "element" and _selects_uniform_floats(variable):
                # LLVM would move the last operation of both branches into the element loop.
                arguments[1:] = (f"_fence({name})" for name in arguments[1:])
            return _format_scalar_op(variable, arguments)
        raise UnsupportedStencilError(
            f"{variable} is not elementwise, a roll, or a final sum along the periodic axis."
        )

    def emit_row_sum(self, variable: TensorVariable, dtype: str) -> str:
        """Accumulate `variable` in `dtype` over the element loop, and return the sum's name."""
        term = self.emit_value(variable, 0, "element")
        total = f"sum{len(self.sections['prologue'])}"
        self.append_line("prologue", f"{total} = {_format_cast('0', dtype)}")
        self.append_line("element", f"{total} = {_format_cast(f'{total} + {term}', dtype)}")
        return total


def _format_scalar_op(variable: TensorVariable, arguments: list[str]) -> str:
    """Return the source of one element of the `Elemwise` output `variable`."""
    op, inputs = variable.owner.op.scalar_op, variable.owner.inputs
    if isinstance(op, ps.Cast | ps.Identity):
        return arguments[0]
    if isinstance(op, ps.Switch):
        condition, *branches = arguments
        if_true, if_false = _cast_arguments(branches, inputs[1:], variable.dtype)
        return f"{if_true} if {condition} else {if_false}"
    name = getattr(op, "nfunc_spec", ("",))[0]
    ufunc = getattr(np, name, None)
    if not isinstance(ufunc, np.ufunc) or op.nout != 1:
        raise UnsupportedStencilError(f"{op} is not a single-output NumPy ufunc.")
    dtype = ps.upcast(variable.dtype, *(x.dtype for x in inputs))
    arguments = _cast_arguments(arguments, inputs, dtype)
    if ufunc.nin == 1:
        return f"np.{name}({arguments[0]})"
    return functools.reduce(lambda a, b: f"np.{name}({a}, {b})", arguments)


def _cast_arguments(names: list[str], variables: list[TensorVariable], dtype: str) -> list[str]:
    pairs = zip(names, variables, strict=True)
    return [name if x.dtype == dtype else _format_cast(name, dtype) for name, x in pairs]


def _format_cast(expression: str, dtype: str) -> str:
    return f"np.{'bool_' if dtype == 'bool' else dtype}({expression})"


def _is_periodic(variable: TensorVariable) -> bool:
    """Return whether `variable` varies along the periodic axis, which is axis 1."""
    return variable.ndim == 2 and not variable.broadcastable[1]


def _selects_uniform_floats(variable: TensorVariable) -> bool:
    """Return whether `variable` is a `switch` between floats that are constant along a row."""
    _, *branches = variable.owner.inputs
    is_switch = isinstance(variable.owner.op.scalar_op, ps.Switch)
    return is_switch and all(is_float(x) and not _is_periodic(x) for x in branches)


def _only_adds_axes(variable: TensorVariable) -> bool:
    """Return whether a `DimShuffle` output is a broadcast scalar, or a vector as a column."""
    node = variable.owner
    return all(node.inputs[0].broadcastable) or node.op.new_order == (0, "x")


@intrinsic
def _fence(typing_context: object, x: numba.types.Float) -> tuple[object, Callable]:
    """Return `x`, such that LLVM's optimiser can't see how it was computed."""

    def generate(
        context: object, builder: ir.IRBuilder, signature: object, args: tuple
    ) -> ir.Value:
        types = [args[0].type]
        function = builder.module.declare_intrinsic("llvm.arithmetic.fence", types)
        return builder.call(function, args)

    return x(x), generate


@numba.njit
def _add_halo(row: np.ndarray, halo: int) -> np.ndarray:
    """Return a cache-aligned copy of `row`, with `halo` wrapped elements beyond each end."""
    size = len(row) + 2 * halo
    storage = np.empty(size + _CACHE_LINE_BYTES, row.dtype)
    start = (-np.int64(storage.ctypes.data) // row.itemsize - halo) % _CACHE_LINE_BYTES
    padded = storage[start : start + size]
    _copy_elements(row, padded[halo:])
    _fill_halo(padded, halo)
    return padded


@numba.njit
def _copy_elements(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):  # several times faster than Numba's slice assignment
        target[i] = source[i]


@numba.njit
def _fill_halo(padded: np.ndarray, halo: int) -> None:
    """Set the `halo` elements at each end of `padded` from the opposite end of its interior."""
    k = len(padded) - 2 * halo
    for i in range(halo):
        padded[halo + k + i] = padded[halo + i]
        padded[halo - 1 - i] = padded[halo + k - 1 - i]
