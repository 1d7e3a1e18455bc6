"""The relaxation of a Boolean graph: from the probabilities of its inputs to those of its outputs.

As in TerpreT's gradient descent back end (Gaunt et al., 2016), each operation treats its operands
as independent. The result is exact for inputs that are surely 0 or 1, and for any output that
reads no input twice.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable, math
from pytensor.tensor.basic import ScalarFromTensor

from symbolic.binary import Probabilities
from symbolic.compiler.rewrites import decompositions
from symbolic.compiler.rewrites.indexing import (
    SHAPE_OPS,
    copy_elements,
    count_copied_inputs,
    resolve_indexing,
)
from symbolic.graph.op_classes import get_op_class
from symbolic.graph.rewriting import (
    Replacement,
    apply_rewrites,
    define_rewrite,
    rebuild_graph,
    replace_inputs,
)


class RelaxationError(ValueError):
    """A program uses its bits in a way that has no relaxation."""


class BooleanProgram:
    """The graph of `function`, which maps a Boolean vector of length `k` to Boolean outputs.

    `function` may use `^`, `&`, `|`, `~`, `switch`, `eq`, `neq`, `any` and `all`, and may index,
    set, join and reshape its arrays. Any other operation on the bits raises `RelaxationError`. The
    outputs may be an array or a nested list of arrays, and are flattened to one vector.
    """

    def __init__(self, function: Callable[[TensorVariable], object], k: int) -> None:
        self._xs = pt.tensor("xs", dtype="bool", shape=(k,))
        outputs = _flatten_outputs(function(self._xs))
        rewrites = [decompositions.inline_all_but_softmax, _replace_fill]
        (outputs,) = apply_rewrites([outputs], rewrites)
        _check_operations(outputs, self._xs)
        self._outputs = resolve_indexing(outputs, {self._xs: np.zeros(k, bool)})
        if self._outputs.type.shape == (0,):
            raise RelaxationError(f"The program has no outputs for k = {k}.")

    def evaluate(self, bits: TensorVariable) -> TensorVariable:
        """Return the outputs for the Boolean vector `bits`."""
        return graph_replace(self._outputs, {self._xs: bits}).astype("bool")

    def relax(self, probabilities: Probabilities) -> Probabilities:
        """Return the probabilities of the outputs, given those of the `k` bits."""
        return relax_graph(self._outputs, self._xs, probabilities)


def _flatten_outputs(outputs: object) -> TensorVariable:
    """Return the elements of an array, or of a nested list of arrays, as one vector."""
    if outputs is None:
        raise RelaxationError("The program returns None instead of its outputs.")
    if not isinstance(outputs, list | tuple | Iterator):
        return pt.as_tensor(outputs).flatten()
    parts = list(outputs)
    if all(getattr(part, "ndim", None) == 0 for part in parts):
        return pt.as_tensor(parts)
    return pt.concatenate([_flatten_outputs(part) for part in parts])


@define_rewrite(ps.Second)
def _replace_fill(node: Apply) -> Replacement:
    """fill(x, y) → broadcast_to(y, shape), since `zeros_like(x)` reads only the shape of x."""
    return pt.broadcast_to(node.inputs[1], pt.broadcast_shape(*node.inputs))


def compute_cost(
    outputs: Probabilities, targets: TensorVariable | int, epsilon: TensorVariable | float
) -> TensorVariable:
    """Return −Σ log(p + ε), where p is the probability that an output equals its target."""
    p_correct = _select(pt.as_tensor(targets), outputs.one, outputs.zero)
    return -pt.log(p_correct + pt.cast(epsilon, p_correct.dtype)).sum()


def relax_graph(
    output: TensorVariable, xs: TensorVariable, probabilities: Probabilities
) -> Probabilities:
    """Return the probabilities of `output`, a Boolean graph of `xs`, given those of `xs`."""
    relaxed = {xs: probabilities}
    dtype = probabilities.one.dtype

    def rebuild_node(node: Apply, inputs: list[Variable]) -> list[Variable]:
        """Relax `node` if it reads the bits. Else rebuild it, since it may read their shapes."""
        if relaxed.keys().isdisjoint(inputs):
            return replace_inputs(node, inputs)
        if get_op_class(node.op) in SHAPE_OPS:
            return node.op.make_node(relaxed[inputs[0]].one).outputs
        bit_count = count_copied_inputs(node) or len(inputs)
        operands = [relaxed.get(v) or _convert_known_bits(v, dtype) for v in inputs[:bit_count]]
        results = _relax_node(node, operands, inputs[bit_count:])
        relaxed.update(zip(node.outputs, results, strict=True))
        return node.outputs

    rebuild_graph([output], rebuild_node, {xs: xs})
    return relaxed[output]


def _negate(x: Probabilities) -> Probabilities:
    return Probabilities(x.one, x.zero)


def _relax_xor(x: Probabilities, y: Probabilities) -> Probabilities:
    return _relax_switch(x, _negate(y), y)


def _relax_and(x: Probabilities, y: Probabilities) -> Probabilities:
    return Probabilities(x.zero + x.one * y.zero, x.one * y.one)


def _relax_or(x: Probabilities, y: Probabilities) -> Probabilities:
    return _negate(_relax_and(_negate(x), _negate(y)))


def _relax_switch(c: Probabilities, x: Probabilities, y: Probabilities) -> Probabilities:
    return Probabilities(c.zero * y.zero + c.one * x.zero, c.zero * y.one + c.one * x.one)


_GATES: dict[type | None, Callable[..., Probabilities]] = {
    ps.AND: _relax_and,
    ps.Cast: lambda x: x,
    ps.EQ: lambda x, y: _negate(_relax_xor(x, y)),
    ps.Identity: lambda x: x,
    ps.Invert: _negate,
    ps.NEQ: _relax_xor,
    ps.OR: _relax_or,
    ps.Switch: _relax_switch,
    ps.XOR: _relax_xor,
}
_REDUCTIONS: dict[type | None, Callable[..., Probabilities]] = {
    math.All: _relax_and,
    math.Any: _relax_or,
}


def _relax_node(
    node: Apply, operands: list[Probabilities], indices: list[Variable]
) -> list[Probabilities]:
    """Return the probabilities of the outputs of `node`, given its bits and its other inputs."""
    op_class = get_op_class(node.op)
    if op_class in _GATES:
        return [_GATES[op_class](*operands)]
    if op_class in _REDUCTIONS:
        return [_relax_reduction(node, _REDUCTIONS[op_class], operands[0])]
    zeros, ones = (copy_elements(node, [*part, *indices]) for part in zip(*operands, strict=True))
    return list(map(Probabilities, zeros, ones, strict=True))


def _relax_reduction(
    node: Apply, gate: Callable[..., Probabilities], x: Probabilities
) -> Probabilities:
    """Reduce `x` by a balanced tree of `gate`. A product's complement would lose its precision."""
    shape = node.inputs[0].type.shape
    axes = range(len(shape)) if node.op.axis is None else node.op.axis
    if any(shape[axis] == 0 for axis in axes):
        identity = np.full(node.out.type.shape, isinstance(node.op, math.All), x.one.dtype)
        return Probabilities.from_bits(pt.constant(identity))
    for axis in sorted(axes, reverse=True):
        x = Probabilities(*(pt.moveaxis(p, axis, 0) for p in x))
        length, remainders = shape[axis], []
        while length > 1:
            if length % 2:
                remainders.append(_index(x, length - 1))
            length //= 2
            x = gate(_index(x, slice(length)), _index(x, slice(length, 2 * length)))
        x = functools.reduce(gate, remainders, _index(x, 0))
    return x


def _index(x: Probabilities, index: int | slice) -> Probabilities:
    return Probabilities(x.zero[index], x.one[index])


def _select(
    condition: TensorVariable, if_true: TensorVariable, if_false: TensorVariable
) -> TensorVariable:
    """Return `switch`, without the unused branch of a constant, whose gradient would cost time."""
    if isinstance(condition, Constant) and condition.ndim == 0:
        return if_true if condition.data else if_false
    return pt.switch(condition, if_true, if_false)


def _convert_known_bits(bits: TensorVariable, dtype: str) -> Probabilities:
    """Return the probabilities of an operand that doesn't depend on the program's bits."""
    if bits.dtype != "bool" and not (
        isinstance(bits, Constant) and np.isin(bits.data, (0, 1)).all()
    ):
        raise RelaxationError(
            f"The program combines its bits with {bits}, which is neither Boolean nor a constant "
            "of zeros and ones."
        )
    return Probabilities.from_bits(bits.astype(dtype))


def _check_operations(output: TensorVariable, xs: TensorVariable) -> None:
    """Raise RelaxationError unless `output` depends on `xs`, through Ops that have a relaxation."""
    bits = {xs}
    for node in toposort([output]):
        if not bits.isdisjoint(node.inputs) and get_op_class(node.op) not in SHAPE_OPS:
            _check_operation(node, [v in bits for v in node.inputs])
            bits.update(node.outputs)
    if output not in bits:
        raise RelaxationError("The program's outputs don't depend on its bits.")


def _check_operation(node: Apply, reads_bits: Sequence[bool]) -> None:
    """Raise RelaxationError unless `node` has a relaxation. `reads_bits` marks its bit inputs."""
    op_class = get_op_class(node.op)
    name = (op_class or type(node.op)).__name__
    if (count := count_copied_inputs(node)) or op_class is ScalarFromTensor:
        if not any(reads_bits[count:]):
            return
        cause = "an index or a shape depends on the bits. Select with switch instead"
    elif op_class is ps.Invert and node.inputs[0].dtype != "bool":
        cause = f"~ on {node.inputs[0].dtype} doesn't give a bit. Use astype('bool') first"
    elif op_class in _GATES or op_class in _REDUCTIONS:
        return
    else:
        cause = "use only ^, &, |, ~, switch, eq, neq, any, all, indexing and Python loops"
    raise RelaxationError(f"The Op {name} can't be relaxed: {cause}.")
