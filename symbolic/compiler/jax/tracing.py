"""Evaluates a graph on JAX tracers.

A value that depends only on shapes and constants is *static*: it stays a NumPy array, so that it
can be a length or a slice bound. Each node runs its lowering, or else PyTensor's JAX conversion.
"""

from collections.abc import Callable, Sequence

import numpy as np
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import get_variable_trace_string
from pytensor.scalar import ScalarType
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type import DenseTensorType
lazy import jax
lazy import jax.numpy as jnp
lazy from pytensor.link.jax.dispatch import jax_funcify, jax_typify

from symbolic.compiler.jax.faults import NO_FAULT, Array, ErrorFactory, Faults, concatenate_faults
from symbolic.compiler.linking import perform_node
from symbolic.graph.op_classes import get_op_class, is_pytensor_class

type Lowering = Callable[..., Sequence[Array]]

MAX_FOLDED_SIZE = 2**16  # elements of an input, for a node that is evaluated while tracing
_MAX_NDIM = 64  # NumPy's limit
_LOWERINGS: dict[type | None, Lowering] = {}
_INHERITED_LOWERINGS: dict[type, Lowering] = {}


def register_lowering(*op_classes: type, inherited: bool = False) -> Callable[[Lowering], Lowering]:
    """Register `lower(trace, node, *inputs) -> outputs` for these classes of Op.

    A subclass doesn't inherit the lowering, unless `inherited` is true: that is for a base class
    whose interface the lowering calls.
    """

    def register(lower: Lowering) -> Lowering:
        (_INHERITED_LOWERINGS if inherited else _LOWERINGS).update(dict.fromkeys(op_classes, lower))
        return lower

    return register


class Trace:
    """Collects the run-time checks that the lowerings of one graph make."""

    def __init__(self) -> None:
        self.faults: list[Faults] = []

    def check(self, is_valid: Array, create_error: ErrorFactory, codes: Array | int = 0) -> None:
        """Fail with `create_error(code)` if any element of `is_valid` is false.

        `code` is an element of `codes` at which the check fails. A static failure raises at once.
        """
        xp = np if is_static(is_valid) else jnp
        failed_codes = xp.where(is_valid, np.int64(NO_FAULT), xp.maximum(codes, NO_FAULT + 1))
        code = failed_codes.max(initial=NO_FAULT)
        if xp is jnp:
            self.faults.append(Faults(code[None], (create_error,)))
        elif code != NO_FAULT:
            raise create_error(int(code))


@np.errstate(all="ignore")  # Static values are computed in NumPy, but must not warn.
def trace_graph(
    inputs: Sequence[Variable], outputs: Sequence[Variable], arguments: Sequence[Array]
) -> tuple[list[Array], Faults]:
    """Return the JAX values of `outputs`, given `arguments` for `inputs`, and their faults."""
    trace = Trace()
    values = dict(zip(inputs, arguments, strict=True))

    def get_value(variable: Variable) -> Array:
        if variable not in values:
            data = variable.data
            values[variable] = _cast(data, variable) if _is_dense(variable) else jax_typify(data)
        return values[variable]

    for node in toposort(outputs, blockers=inputs):
        try:
            results = _get_lowering(node.op)(trace, node, *map(get_value, node.inputs))
        except Exception as error:
            error.add_note(f"In {node}.{get_variable_trace_string(node.outputs[0])}".rstrip())
            raise
        for variable, result in zip(node.outputs, results, strict=True):
            values[variable] = _cast(result, variable) if _is_dense(variable) else result
    return [to_jax_unless_shape(get_value(v)) for v in outputs], concatenate_faults(trace.faults)


def _get_lowering(op: Op) -> Lowering:
    for base_class, lower in _INHERITED_LOWERINGS.items():
        if isinstance(op, base_class):
            return lower
    op_class = Elemwise if type(op) is Elemwise else get_op_class(op)
    return _LOWERINGS.get(op_class, lower_with_pytensor)


def lower_with_pytensor(trace: Trace, node: Apply, *inputs: Array) -> Sequence[Array]:
    """Evaluate the node by its `perform` if it is static, or else by PyTensor's JAX conversion."""
    is_builtin = is_pytensor_class(type(node.op))
    if is_builtin and all(map(is_foldable, inputs)):
        return perform_node(node, inputs)
    function = jax_funcify(node.op, node=node)
    try:
        results = function(*map(to_jax_unless_shape, inputs))
    except TypeError as error:
        if not is_builtin or isinstance(error, jax.errors.JAXTypeError):
            raise
        raise ValueError(str(error)) from error  # JAX raises TypeError for mismatched shapes
    return [results] if node.nout == 1 else results


def is_static(x: object) -> bool:
    """Return whether `x` is a NumPy value, as opposed to a JAX array or tracer."""
    return isinstance(x, np.ndarray | np.generic)


def is_foldable(x: Array) -> bool:
    """Return whether `x` is static, and small or uniform enough for constant folding."""
    return is_static(x) and (x.size <= MAX_FOLDED_SIZE or compact_array(x).size == 1)


def is_zero(x: Array) -> bool:
    """Return whether `x` is static and all zeros."""
    return is_static(x) and not compact_array(x).any()


def compact_array(x: Array) -> Array:
    """Reduce `x` to one element if it is static and uniform, and otherwise return it unchanged."""
    if not is_static(x) or x.size <= 1:
        return x
    first = x[(slice(1),) * x.ndim]
    is_uniform = not any(x.strides) or x.tobytes() == first.tobytes() * x.size
    return first if is_uniform else x


def broadcast_array(x: Array, shape: Sequence[int]) -> Array:
    """Broadcast `x` to `shape`. A static array stays static."""
    return (np if is_static(x) else jnp).broadcast_to(x, shape)


def to_jax(x: Array) -> jax.Array:
    """Convert a static array to JAX. A uniform one is compiled as a single broadcast constant."""
    return jnp.broadcast_to(compact_array(x), x.shape) if is_static(x) else x


def to_jax_unless_shape(x: Array) -> Array:
    """Convert `x` to JAX, unless it may be a length or a shape, which must stay static."""
    may_be_shape = is_static(x) and x.ndim <= 1 and x.size <= _MAX_NDIM and x.dtype.kind in "iub"
    return x if may_be_shape else to_jax(x)


def _is_dense(variable: Variable) -> bool:
    return isinstance(variable.type, DenseTensorType | ScalarType)


def _cast(value: Array, variable: Variable) -> Array:
    """Return `value` in the dtype of `variable`. JAX's type promotion differs from PyTensor's."""
    if not isinstance(value, jax.Array):
        return np.asarray(value, variable.dtype)
    is_exact = value.dtype == variable.dtype and not value.weak_type
    return value if is_exact else value.astype(variable.dtype)
