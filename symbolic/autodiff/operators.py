"""Theano's R-operator (Jacobian-vector product) and L-operator (vector-Jacobian product)."""

from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import pullback
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable

from symbolic.autodiff.forward import push_forward
from symbolic.graph.variables import Tensors, as_list, get_widest_dtype, is_float


def Rop(f: Tensors, wrt: Tensors, eval_points: Tensors) -> Any:
    """Multiply the Jacobian of `f` with respect to `wrt` by `eval_points` (Pearlmutter, 1994).

    If `f` is a gradient, this is a Hessian-vector product. The result has the structure of `f`:
    one variable, a list or a tuple. It is zero where `f` doesn't depend on `wrt`, as for the
    gradient of a linear cost.
    """
    outputs = as_list(f)
    directions = [v if isinstance(v, Variable) else pt.as_tensor(v) for v in as_list(eval_points)]
    # Gradients take the dtype of their constants from floatX.
    with pytensor.config.change_flags(floatX=get_widest_dtype(outputs)):
        tangents = push_forward(outputs, zip(as_list(wrt), directions, strict=True))
        Jv = list(map(_convert_tangent, tangents, outputs, strict=True))
    return type(f)(Jv) if isinstance(f, list | tuple) else Jv[0]


def _convert_tangent(tangent: TensorVariable | None, output: TensorVariable) -> TensorVariable:
    """Convert `tangent`, or zeros for None, to the type of `output`, but with a float dtype."""
    if tangent is None:
        return output.zeros_like(dtype=output.dtype if is_float(output) else pytensor.config.floatX)
    return output.type.clone(dtype=tangent.dtype).filter_variable(tangent)


def Lop(f: Tensors, wrt: Tensors, eval_points: Tensors, *args: object, **kwargs: object) -> Any:
    """Multiply `eval_points` by the Jacobian of `f` with respect to `wrt`.

    The other arguments go to PyTensor's `pullback`. On its own, that function (and so PyTensor's
    `pushforward`) drops a term if one element of `f` is another, or is computed from another. The
    gradients of x + y and of x − y are such pairs.
    """
    outputs = as_list(f)
    upstream = ancestors(v for output in outputs if output.owner for v in output.owner.inputs)
    if len(set(outputs)) < len(outputs) or not set(outputs).isdisjoint(upstream):
        outputs = [output.copy() for output in outputs]
    return pullback(outputs, wrt, eval_points, *args, **kwargs)
