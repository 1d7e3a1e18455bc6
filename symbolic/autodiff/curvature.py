"""Diagonal curvature estimates of a network, which are backpropagated like gradients."""

from typing import NamedTuple

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import pullback
from pytensor.graph import Apply
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.special import softmax

from symbolic.autodiff.operators import Rop
from symbolic.graph.variables import Tensors, as_list, is_float


def compute_cross_entropy_curvature(logits: TensorVariable) -> TensorVariable:
    """Return the mean softmax cross-entropy's second derivative in each logit: p·(1 − p)/n."""
    p = softmax(logits, axis=-1)
    # For the most probable class, 1 − p rounds to 0 long before the sum of the others does.
    complement = pt.switch(p > 0.5, (p * (p <= 0.5)).sum(axis=-1, keepdims=True), 1 - p)
    example_count = logits.size // logits.shape[-1]
    return p * complement / example_count.astype(logits.dtype)


def bbprop(
    output: TensorVariable, output_curvature: TensorVariable | float, params: Tensors
) -> list[TensorVariable]:
    """Estimate the Gauss-Newton diagonal for each of `params` (Becker and LeCun, 1988).

    `output_curvature` is the cost's second derivative in each element of `output`. It is
    backpropagated like a gradient, but through squared weights and squared derivatives. Cross
    terms are dropped, so the curvatures from all uses of a variable are added.
    """
    params = as_list(params)
    dependents = set(params)
    nodes = []
    for node in toposort([output]):
        if not dependents.isdisjoint(node.inputs):
            nodes.append(node)
            dependents.update(filter(is_float, node.outputs))

    curvatures = {output: pt.zeros_like(output) + pt.cast(output_curvature, output.dtype)}
    for node in reversed(nodes):
        if not any(v in curvatures for v in node.outputs):
            continue
        for x in dict.fromkeys(node.inputs):
            if x in dependents:
                h = _backpropagate(node, x, curvatures.get(node.outputs[0])).astype(x.dtype)
                curvatures[x] = curvatures[x] + h if x in curvatures else h
    for p in params:
        if p not in curvatures:
            raise ValueError(f"The output doesn't depend on {p}: remove it from `params`.")
    return [curvatures[p] for p in params]


class SquaredGradient(NamedTuple):
    """The mean of a parameter's squared per-example gradients, over `example_count` examples."""

    mean: TensorVariable
    example_count: TensorVariable | int


def compute_squared_gradients(cost: TensorVariable, params: Tensors) -> list[SquaredGradient]:
    """Return the diagonal of the empirical Fisher matrix for each of `params`.

    `cost` is a mean over examples. The per-example gradients can be recovered if a parameter is
    used once, in a matrix product or as a bias. Otherwise the whole batch counts as one example.
    """
    params = as_list(params)
    nodes = list(toposort([cost]))
    results = []
    for p, g in zip(params, pytensor.grad(cost, params), strict=True):
        x = p
        shuffles = []  # the transposes and broadcasts between p and its use
        while (node := _find_only_client(x, nodes)) and isinstance(node.op, DimShuffle):
            shuffles.append(node)
            x = node.outputs[0]
        if not (node and node.nout == 1 and (is_matmul(node) or isinstance(node.op, Elemwise))):
            results.append(SquaredGradient(g**2, 1))
            continue
        y = node.outputs[0]
        total = _backpropagate(node, x, pytensor.grad(cost, y) ** 2)
        for shuffle in reversed(shuffles):
            total = _backpropagate(shuffle, shuffle.inputs[0], total)
        term_count = y.size * node.inputs[0].shape[-1] if is_matmul(node) else y.size
        example_count = (term_count // p.size).astype(p.dtype)
        results.append(SquaredGradient(example_count * total, example_count))
    return results


def _find_only_client(x: TensorVariable, nodes: list[Apply]) -> Apply | None:
    """Return the node that uses `x`, if `nodes` have exactly one use with a float output."""
    clients = [node for node in nodes for v in node.inputs if v is x and is_float(node.outputs[0])]
    return clients[0] if len(clients) == 1 else None


def is_matmul(node: Apply) -> bool:
    """Return whether `node` is a matrix product, with or without batch axes."""
    return isinstance(getattr(node.op, "core_op", node.op), Dot)


def _backpropagate(node: Apply, x: TensorVariable, h: TensorVariable) -> TensorVariable:
    """Return the curvature of the input `x` of `node`, given the curvature `h` of its output."""
    x_copy = x.copy()  # This excludes the paths from x through the node's other inputs.
    if isinstance(node.op, Elemwise) and node.nout == 1:
        y = node.op(*(x_copy if v is x else v for v in node.inputs))
        h = Rop(y, x_copy, pt.ones_like(x)) ** 2 * h
        broadcast_axes = [i for i in range(x.ndim) if x.broadcastable[i] and not h.broadcastable[i]]
        return h.sum(axis=broadcast_axes, keepdims=True) if broadcast_axes else h
    if is_matmul(node) or isinstance(node.op, DimShuffle):
        return pullback(node.op(*(x_copy if v is x else v**2 for v in node.inputs)), x_copy, h)
    raise NotImplementedError(
        f"bbprop can't backpropagate curvature through {node.op}: build `output` from dot "
        "products, transposes and elementwise functions, and pass the logits, before any softmax."
    )
