"""The exact class of an Op, which selects its rewrites, its lowering and its tangent rule.

None of those applies to a subclass, which may compute something else. Nor do they apply to a
PyTensor Op with a parameter that `_PARAMETERS` doesn't list, as a later release might add. Such an
Op is not rewritten, runs its `perform` method, and is differentiated through its `pullback`.
"""

import functools

import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.gradient import DisconnectedGrad, GradClip, GradScale, UndefinedGrad, ZeroGrad
from pytensor.graph import Op, Variable
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor import basic, math, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape_i

from symbolic.graph.internals import IfElse

# Each returns its input. They differ only in their gradients.
IDENTITY_OPS = ViewOp, DisconnectedGrad, GradClip, GradScale, UndefinedGrad, ZeroGrad
# Each has an inner graph that is already numerically stable.
SOFTMAX_OPS = special.Softmax, special.LogSoftmax, special.LogSumExp, special.LogAddExp

_REDUCTION_PARAMETERS = {"scalar_op", "axis", "dtype", "acc_dtype", "upcast_discrete_output"}
_PARAMETERS: dict[type, set[str]] = {
    Assert: {"msg", "exc_type"},
    Blockwise: {"core_op", "signature"},
    CAReduce: _REDUCTION_PARAMETERS,
    CheckAndRaise: {"msg", "exc_type"},
    CumOp: {"axis", "mode"},
    DimShuffle: {"input_ndim", "new_order"},
    Elemwise: {"scalar_op", "inplace_pattern"},
    IfElse: {"as_view", "n_outs"},
    JoinDims: {"start_axis", "n_axes"},
    Reshape: {"ndim"},
    Shape_i: {"i"},
    SplitDims: {"axis"},
    basic.AllocEmpty: {"dtype"},
    basic.ARange: {"dtype"},
    basic.ExtractDiag: {"offset", "axis1", "axis2", "view"},
    basic.Eye: {"dtype"},
    basic.Join: {"axis"},
    basic.MakeVector: {"dtype"},
    basic.Split: {"len_splits", "axis"},
    math.All: _REDUCTION_PARAMETERS,
    math.Any: _REDUCTION_PARAMETERS,
    math.Argmax: {"axis"},
    math.Max: _REDUCTION_PARAMETERS | {"initial"},
    math.Min: _REDUCTION_PARAMETERS | {"initial"},
    math.Prod: _REDUCTION_PARAMETERS | {"no_zeros_in_input"},
    math.ProdWithoutZeros: _REDUCTION_PARAMETERS,
    math.Sum: _REDUCTION_PARAMETERS,
    ps.Cast: {"o_type"},
    ps.Composite: {"fgraph"},
    special.LogSoftmax: {"axis"},
    special.LogSumExp: {"axis"},
    special.Softmax: {"axis"},
    subtensor.AdvancedIncSubtensor: {
        "idx_list",
        "inplace",
        "set_instead_of_inc",
        "ignore_duplicates",
    },
    subtensor.AdvancedSubtensor: {"idx_list"},
    subtensor.IncSubtensor: {
        "idx_list",
        "inplace",
        "set_instead_of_inc",
        "destroyhandler_tolerate_aliased",
    },
    subtensor.Subtensor: {"idx_list"},
}


def get_op_class(op: Op) -> type | None:
    """Return the exact class of `op`, or None if it has an unknown parameter.

    An `Elemwise` has the class of its scalar Op. An Op that only evaluates its inner graph has the
    class `OpFromGraph`, unless it is one of `SOFTMAX_OPS`.
    """
    op_class: type = type(op)
    if _resolve_class(op_class) is Elemwise:
        op_class = type(op.scalar_op)
    return _resolve_class(op_class)


def get_owner_class(variable: Variable) -> type | None:
    """Return `get_op_class` of the Op that computes `variable`, or None for an input."""
    return None if variable.owner is None else get_op_class(variable.owner.op)


def is_pytensor_class(op_class: type) -> bool:
    """Return whether PyTensor defines `op_class`, as opposed to this package or a user."""
    return op_class.__module__.startswith("pytensor.")


@functools.cache
def _resolve_class(op_class: type) -> type | None:
    """Return `op_class`, `OpFromGraph` if it only wraps a graph, or None if it is unsupported."""
    parameters = set(getattr(op_class, "__props__", None) or ())
    is_known = not is_pytensor_class(op_class) or parameters <= _PARAMETERS.get(op_class, set())
    if is_known and op_class in SOFTMAX_OPS:
        return op_class
    if getattr(op_class, "perform", None) is OpFromGraph.perform:
        return OpFromGraph
    return op_class if is_known else None
