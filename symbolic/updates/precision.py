"""Mixed precision in update rules: float64 among scalars, float32 in operations on arrays."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from symbolic.graph.rewriting import rebuild_graph


def prevent_upcasts(
    outputs: Sequence[Variable], blockers: Sequence[Variable] = ()
) -> list[Variable]:
    """Cast each float64 scalar to float32 where it is combined with a float32 array.

    So 1 − ρ is computed in float64, yet a scalar such as CHF's `mem` upcasts no array.
    The variables in `blockers` and their ancestors are left unchanged.
    """
    return rebuild_graph(outputs, _downcast_scalar_inputs, {v: v for v in blockers})


def _downcast_scalar_inputs(node: Apply, inputs: list[Variable]) -> list[Variable]:
    """Return the outputs of `node` for `inputs`, with scalars cast to the dtype of the arrays."""
    if isinstance(node.op, Elemwise):
        array_dtypes = {v.dtype for v in inputs if not all(v.broadcastable)}
        if "float32" in array_dtypes and "float64" not in array_dtypes:
            inputs = [_cast_to_float32(v) if v.dtype == "float64" else v for v in inputs]
    if inputs == node.inputs:
        return node.outputs
    try:
        return node.op.make_node(*inputs).outputs
    except TypeError:  # The Op has fixed input types, as a scan does.
        pairs = zip(inputs, node.inputs, strict=True)
        inputs = [new if new.type == old.type else pt.cast(new, old.dtype) for new, old in pairs]
        return node.op.make_node(*inputs).outputs


def _cast_to_float32(scalar: Variable) -> Variable:
    """Cast `scalar`. A constant becomes the one that PyTensor builds when floatX is float32."""
    node = scalar.owner
    if node and isinstance(node.op, DimShuffle) and isinstance(node.inputs[0], Constant):
        return node.op(pt.constant(node.inputs[0].data.astype("float32")))
    return pt.cast(scalar, "float32")
