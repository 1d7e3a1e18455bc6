"""User-defined scalar Ops, which `Elemwise` applies to each element of a tensor."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable
from pytensor.scalar import ScalarType, get_scalar_type, upcast
from pytensor.tensor import TensorLike, TensorVariable

from reproductions.theano07.errors import UnsupportedFeatureError
from reproductions.theano07.theano.names import THEANO


def same_out(type: ScalarType) -> list[ScalarType]:
    """Return the output types of an Op whose output has the type of its input."""
    return [type]


def upcast_out(*types: ScalarType) -> list[ScalarType]:
    """Return the output types of an Op whose output has its inputs' common type."""
    return [get_scalar_type(upcast(*(input_type.dtype for input_type in types)))]


def upgrade_to_float(*types: ScalarType) -> list[ScalarType]:
    """Like `upcast_out`, but with at least float32."""
    return upcast_out(get_scalar_type("float32"), *types)


class ScalarOp:
    """The base class for a script's Ops, which define `impl` on numbers and `grad` on variables."""

    nout = 1
    impl: Callable[..., float]
    grad: Callable[..., Sequence[Variable]]
    c_code: Callable[..., str]

    def __init__(
        self,
        output_types_preference: Callable[..., Sequence[ScalarType]] | None = None,
        name: str | None = None,
    ) -> None:
        self.name = name
        if output_types_preference is not None:
            self.output_types_preference = output_types_preference

    def output_types(self, types: Sequence[ScalarType]) -> Sequence[ScalarType]:
        return self.output_types_preference(*types)


class Elemwise:
    """A function of tensors that applies `scalar_op` to their elements, after broadcasting.

    The other parameters are ignored: in Theano they affected only speed, memory and printing.
    """

    def __init__(
        self,
        scalar_op: ScalarOp,
        inplace_pattern: object = None,
        name: str | None = None,
        nfunc_spec: object = None,
        openmp: bool | None = None,
    ) -> None:
        self.scalar_op = scalar_op

    def __call__(self, *inputs: TensorLike) -> TensorVariable | list[TensorVariable]:
        if not hasattr(self.scalar_op, "impl"):
            raise UnsupportedFeatureError(_format_missing_impl(self.scalar_op, len(inputs)))
        tensors = [pt.as_tensor(x) for x in inputs]
        broadcast_inputs = [
            broadcast if broadcast.broadcastable != x.broadcastable else x
            for x, broadcast in zip(tensors, pt.broadcast_arrays(*tensors), strict=True)
        ]
        return _EachElement(self.scalar_op)(*broadcast_inputs)


class _EachElement(Op):
    """Calls `script_op.impl` for each element of its inputs, which all have the same shape."""

    __props__ = ("script_op",)

    def __init__(self, script_op: ScalarOp) -> None:
        self.script_op = script_op

    def make_node(self, *inputs: TensorVariable) -> Apply:
        output_types = self.script_op.output_types([get_scalar_type(x.dtype) for x in inputs])
        outputs = [inputs[0].type.clone(dtype=output_type.dtype)() for output_type in output_types]
        return Apply(self, inputs, outputs)

    def infer_shape(self, node: Apply, shapes: list[tuple]) -> list[tuple]:
        return [shapes[0]] * node.nout

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], outputs: list[list]) -> None:
        function = np.frompyfunc(self.script_op.impl, node.nin, node.nout)
        results = [function(*inputs)] if node.nout == 1 else function(*inputs)
        for output, result, variable in zip(outputs, results, node.outputs, strict=True):
            output[0] = np.asarray(result, variable.dtype)

    def pullback(
        self, inputs: list[Variable], outputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        """Call the script's scalar `grad` on whole tensors, since its arithmetic is elementwise."""
        gradients = self.script_op.grad(inputs, cotangents)
        return [pt.second(x, gradient) for x, gradient in zip(inputs, gradients, strict=True)]


def _format_missing_impl(op: ScalarOp, input_count: int) -> str:
    """Return the error message for an `op` without `impl`, including code that replaces it."""
    problem = f"{type(op).__name__} has no impl, and descent does not run C code."
    if input_count == 1 and (name := _find_straight_through_function(op)):
        zero_grad = "theano.gradient.zero_grad"
        code = f"lambda x: {zero_grad}({name}(x)) + (x - {zero_grad}(x))"
        return f"{problem} Replace its Elemwise(...) with:\n    {code}"
    parameters = ", ".join(f"x{i}" for i in range(input_count))
    code = f"def impl(self, {parameters}): return ..."
    return f"{problem} Add this method to the class, to compute one element:\n    {code}"


def _find_straight_through_function(op: ScalarOp) -> str | None:
    """Return the Theano function that `op`'s C code calls, if its `grad` is the identity."""
    x, gradient = pt.scalar(), pt.scalar()
    try:
        code = op.c_code(None, "op", ["x"], ["z"], {})
        is_straight_through = list(op.grad([x], [gradient])) == [gradient]
    except Exception:  # the script's methods may need a real node, or be missing
        return None
    call = re.fullmatch(r"z=(\w+)\(x\);", re.sub(r"\s", "", code))
    name = f"theano.tensor.{call[1]}" if call else None
    return name if is_straight_through and name in THEANO else None
