"""Rop against two pullbacks, and against finite differences."""

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.gradient import (
    NullTypeGradError,
    disconnected_grad,
    grad_clip,
    grad_scale,
    undefined_grad,
    zero_grad,
)
from pytensor.graph import Apply, Op, ancestors
from pytensor.graph.traversal import toposort
from pytensor.link.vm import VMLinker
from pytensor.scan.op import Scan
from pytensor.scan.utils import until
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.special import log_softmax, softmax

from symbolic import Rop
from symbolic.autodiff.operators import Lop

pytestmark = pytest.mark.usefixtures("fast_graph_construction", "python_default_mode")

REFERENCE_MODE = Mode(VMLinker(use_cloop=False, c_thunks=False), None)


def evaluate_outputs(outputs):
    return pytensor.function([], outputs, mode=REFERENCE_MODE)()


def create_variables(dtype="float64"):
    """Return a 4×3 matrix, a 3×3 matrix and a vector, and a direction for each."""
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape).astype(dtype) for shape in [(4, 3), (3, 3), (3,)] * 2]
    variables = [pytensor.shared(value) for value in values]
    return variables[:3], variables[3:]


def compute_rop_by_pullbacks(f, wrt, directions):
    u = f.zeros_like()
    uJ = Lop([f], wrt, [u], disconnected_inputs="ignore")
    return Lop(uJ, u, directions, disconnected_inputs="ignore")


def compute_rop_by_differences(f, wrt, directions, step=1e-6):
    function = pytensor.function([], f, mode=REFERENCE_MODE)
    starts = [x.get_value() for x in wrt]
    values = []
    for distance in step, -step, 0:
        for x, start, v in zip(wrt, starts, directions, strict=True):
            x.set_value(start + distance * v.get_value())
        values.append(np.array(function()))
    return (values[0] - values[1]) / (2 * step)


def find_nodes(graph, op_class):
    return [node for node in toposort([graph]) if isinstance(node.op, op_class)]


def scan(step, sequences=None, states=None, non_sequences=None, **options):
    return pytensor.scan(step, sequences, states, non_sequences, return_updates=False, **options)


class StraightThrough(ps.UnaryScalarOp):
    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def impl(self, x):
        return np.sign(x)

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * (abs(inputs[0]) < 1)]


class ClippedStraightThrough(StraightThrough):
    def pullback(self, inputs, outputs, cotangents):
        return [ps.clip(cotangents[0], -0.01, 0.01)]


class NoGradient(Op):
    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


def wrap_in_op(x, **options):
    inner = x.type()
    return OpFromGraph([inner], [pt.sin(inner) * inner], **options)(x)


SMOOTH = {
    "arithmetic": lambda X, W, b: (1 - X * X * b + b) / (2 + pt.exp(b)) - 3 / (1 + X**2),
    "broadcast": lambda X, W, b: pt.ones((2, 3), b.dtype) + b,
    "functions": lambda X, W, b: pt.tanh(X) * pt.erf(b) + pt.sqrt(abs(X)) + pt.arctan2(X, b),
    "powers": lambda X, W, b: (-abs(X)) ** 2 + abs(X) ** b,
    "switches": lambda X, W, b: (
        pt.switch(X > 0, X, b) * pt.switch(b, 1, X) + pt.clip(X, -abs(b), 1)
    ),
    "step functions": lambda X, W, b: pt.sign(X) * pt.floor(b) + X.argmax().astype(X.dtype) * b,
    "products": lambda X, W, b: pt.dot(pt.maximum(X @ W, 0), b) + (X @ W @ W).sum(1),
    "batched": lambda X, W, b: X.reshape((2, 2, 3)) @ W @ X.reshape((2, 3, 2)),
    "einsum": lambda X, W, b: pt.einsum("ij,jk,k->i", X, W, b),
    "indices": lambda X, W, b: X[::-2, 1:] * X[[0, 0], [1, 2]] + X[X > 0].sum() * W[1, 2],
    "set": lambda X, W, b: X[0].set(b)[1].set(7)[2].inc(1)[[3, 3]].inc(W[:2]),
    "set in constant": lambda X, W, b: pt.ones((2, 3), b.dtype)[0].set(b),
    "join": lambda X, W, b: pt.concatenate([X, pt.ones((1, 3), "int8"), W]),
    "stack": lambda X, W, b: pt.stack([b[0], np.float32(1), X.sum()]),
    "split": lambda X, W, b: pt.split(X, [1, 3], n_splits=2)[1] * pt.alloc(b, 3, 3),
    "reductions": lambda X, W, b: X.max(0) * X.min() + X.cumsum(0)[2] * pt.diag(W),
    "softmax": lambda X, W, b: softmax(X, -1) * log_softmax(X * b, 0) + pt.logsumexp(X, 0),
    "log softmax": lambda X, W, b: pt.log(softmax(X, -1)[[0, 1], [2, 0]]),
    "log ratio": lambda X, W, b: pt.log(pt.exp(X) / pt.exp(X).sum(1, keepdims=True)),
    "log sigmoid": lambda X, W, b: pt.log(pt.sigmoid(X)) * pt.log(1 - pt.sigmoid(b)),
    "softplus": lambda X, W, b: pt.log(1 + pt.exp(X)) * pt.log1p(-pt.sigmoid(b)),
    "ifelse": lambda X, W, b: pytensor.ifelse(b[0] > 9, pt.ones_like(X), X * b),
    "inner graph": lambda X, W, b: wrap_in_op(X) * b,
    "cancelled": lambda X, W, b: (b / pt.exp(X)) * pt.sigmoid(X) + (W[0] / b) * b,
    "no rule": lambda X, W, b: pt.linalg.solve(W, b) * pt.sort(b) * pt.linalg.det(W),
}

# PyTensor's gradients of these differ from their finite differences.
CUSTOM_GRADIENTS = {
    "ties": lambda X, W, b: pt.maximum(b, b[::-1][::-1] * 1) + pt.stack([X, X]).max(0),
    "disconnected": lambda X, W, b: X * disconnected_grad(b) + zero_grad(X) * b,
    "scaled": lambda X, W, b: pt.exp(grad_scale(X, 2)) * pt.exp(grad_scale(X, 3)),
    "clipped": lambda X, W, b: grad_clip(X, -0.01, 0.01) * b,
    "straight through": lambda X, W, b: Elemwise(StraightThrough())(X) * b,
    "clipped straight through": lambda X, W, b: Elemwise(ClippedStraightThrough())(X) * b,
    "pullback override": lambda X, W, b: wrap_in_op(X, pullback=lambda x, y, g: [g[0] * x[0]]),
}


def build_two_state_scan(X, W, b):
    def step(x, h, c, count):
        return pt.tanh(x + c @ W), c * h + x, count + 1, pt.sin(h)

    start = pt.ones(3, X.dtype)
    h, c, count, output = scan(step, X, [start, start, pt.constant(0, dtype="int64"), None])
    return h * c + output * count[-1].astype(X.dtype)


def build_delayed_scan(X, W, b):
    """The first state does not read itself, and the second starts from a constant."""
    return scan(lambda x, h, c: (x, pt.sin(h * c)), X, [b, pt.ones(3, X.dtype)])[1]


def build_while_scan(X, W, b):
    def step(h, count):
        return [pt.tanh(h @ W), count + 1], until(count >= 2)

    return scan(step, None, [b, pt.constant(0, dtype="int64")], n_steps=9)[0]


SCANS = {
    "shared weights": lambda X, W, b: scan(lambda x, h: pt.tanh(x + h @ W), X, b),
    "non-sequences": lambda X, W, b: scan(lambda h, A: pt.sin(h @ A), None, b, W * W, n_steps=3),
    "backwards": lambda X, W, b: scan(lambda x, h: pt.sin(x * h), X, b, go_backwards=True)[-1],
    "map": lambda X, W, b: scan(lambda x: pt.tanh(x @ W), X),
    "taps": lambda X, W, b: scan(
        lambda x0, x1, h3, h1: pt.sin(x0 * h3 + x1 * h1 * b),
        {"input": X, "taps": [0, 1]},
        {"initial": W, "taps": [-3, -1]},
    ),
    "two states": build_two_state_scan,
    "delayed": build_delayed_scan,
    "until": build_while_scan,
    "nested": lambda X, W, b: scan(
        lambda x, h: scan(lambda w, c: pt.sin(c * w + x), W, h)[-1], X, b
    ),
}


@pytest.mark.parametrize("name", SMOOTH | CUSTOM_GRADIENTS | SCANS)
def test_rop_matches_two_pullbacks(name):
    wrt, directions = create_variables()
    f = (SMOOTH | CUSTOM_GRADIENTS | SCANS)[name](*wrt)
    actual, expected = evaluate_outputs(
        [Rop(f, wrt, directions), compute_rop_by_pullbacks(f, wrt, directions)]
    )
    assert_allclose(actual, expected, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", SMOOTH | SCANS)
def test_second_derivatives_match_finite_differences(name):
    wrt, directions = create_variables()
    cost = pt.sin((SMOOTH | SCANS)[name](*wrt)).sum()
    gradients = pytensor.grad(cost, wrt, disconnected_inputs="ignore")
    first_derivatives = pt.concatenate(
        [v.ravel() for v in [*gradients, Rop(cost, wrt, directions)]]
    )
    expected = compute_rop_by_differences(first_derivatives, wrt, directions)
    assert_allclose(
        evaluate_outputs(Rop(first_derivatives, wrt, directions)), expected, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("name", SMOOTH | SCANS)
def test_preserve_float32_with_float64_direction(name):
    wrt, _ = create_variables("float32")
    _, directions = create_variables("float64")
    f = (SMOOTH | SCANS)[name](*wrt)
    assert f.type.is_super(Rop(f, wrt, directions).type)


def test_mixed_second_derivative_of_scan():
    wrt, directions = create_variables()
    derivative = Rop(build_two_state_scan(*wrt), wrt, [v * v for v in directions])
    assert_allclose(
        evaluate_outputs(Rop(derivative, wrt, directions)),
        compute_rop_by_differences(derivative, wrt, directions),
        rtol=1e-5,
    )


def test_interdependent_outputs():
    x, y = pytensor.shared(2.0), pytensor.shared(3.0)
    square = x * x
    outputs = [x + y, x - y, square, -square, square]
    directions = [pt.constant(1.0, dtype="float64"), pt.constant(10.0, dtype="float64")]
    tangents = [*Rop(outputs, [x, y], directions), *(Rop(f, [x, y], directions) for f in outputs)]
    assert pytensor.function([], tangents, mode="FAST_COMPILE")() == [11, -9, 4, -4, 4] * 2


def test_intermediate_and_repeated_wrt():
    (X, _, b), (V, _, v) = create_variables()
    p = pt.sigmoid(X * b)
    f = pt.log(p) * pt.sigmoid(X * b)
    for wrt, directions in ([p], [V]), ([b, p, b], [v, V, v]):
        assert_allclose(
            *evaluate_outputs(
                [Rop(f, wrt, directions), compute_rop_by_pullbacks(f, wrt, directions)]
            )
        )


def test_disconnected_output_has_zero_tangent():
    (X, W, b), (_, _, v) = create_variables()
    independent, dependent = scan(lambda x, h, c: (pt.tanh(h @ W), c + x), X, [X[0], b])
    tangents = Rop((X, b > 0, independent), b, v)
    assert isinstance(tangents, tuple)
    assert [(p.shape, p.any()) for p in evaluate_outputs(list(tangents))] == [
        ((4, 3), False),
        ((3,), False),
        ((4, 3), False),
    ]
    assert find_nodes(tangents[2], Scan) == find_nodes(independent, Scan)
    [scan_node] = find_nodes(Rop(dependent, b, v), Scan)
    assert len(scan_node.outputs) == 1


def test_disconnected_op_needs_no_gradient():
    (_, _, b), (_, _, v) = create_variables()
    doubled = NoGradient()(b)
    f = b * disconnected_grad(doubled) * (doubled > 0) + doubled.zeros_like()
    assert_allclose(*evaluate_outputs([Rop(f, b, v), v * pt.maximum(2 * b, 0)]))
    with pytest.raises(NotImplementedError):
        Rop(doubled, b, v)
    with pytest.raises(NullTypeGradError):
        Rop(undefined_grad(b), b, v)


def test_tangent_reuses_original_variables():
    """The two products are equal, but `givens` could replace either one."""
    (X, _, b), (_, _, v) = create_variables()
    first, second = X * b, X * b
    tangent = Rop(pt.sin(first) + pt.exp(second), b, v)
    assert {first, second} <= set(ancestors([tangent]))


def test_reject_mismatched_directions():
    (X, _, b), (_, _, v) = create_variables()
    with pytest.raises(ValueError, match="has 2 axes, but its direction has 1"):
        Rop(X * b, X, v)
    with pytest.raises(ValueError, match="shorter"):
        Rop(X * b, [b, X], [v])


def test_ifelse_tangent_is_lazy():
    (_, _, b), (_, _, v) = create_variables()
    out_of_bounds = b[pytensor.shared(np.array([0, 1, 99]))]
    _, f = pytensor.ifelse(pytensor.shared(True), [b, 2 * b], [-b, out_of_bounds])
    assert_allclose(evaluate_outputs(Rop(f, b, v)), 2 * v.get_value())


def test_nested_rop_reuses_first_order_tangents():
    (X, W, b), (_, V, _) = create_variables()
    curvature = Rop(Rop(pt.tanh(pt.dot(pt.tanh(pt.dot(X, W)), W)), W, V), W, V)
    assert len(find_nodes(curvature, Dot)) == 2 + 3 + 2  # values, first and second derivatives
    states = scan(lambda x, h: pt.tanh(x + h @ W), X, b)
    [scan_node] = find_nodes(Rop(Rop(states, W, V), W, V), Scan)
    assert len(scan_node.outputs) == 3


@pytest.mark.parametrize(
    ("cost", "derivative"),
    [
        (lambda z: -pt.log(softmax(z, -1))[0], 2),
        (lambda z: -pt.log(softmax(z, -1)[0]), 2),
        (lambda z: -pt.log(pt.sigmoid(z[0])), -1),
        (lambda z: -pt.log(1 - pt.sigmoid(z[1])), 3),
        (lambda z: pt.log1p(pt.exp(z[1])), 3),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_saturated_cross_entropy_tangent_is_finite_without_rewrites(cost, derivative):
    z, v = pytensor.shared(np.float32([-200, 200])), pt.constant(np.float32([1, 3]))
    first = Rop(cost(z), z, v)
    assert evaluate_outputs([first, Rop(first, z, v)]) == [derivative, 0]


@pytest.mark.parametrize("activation", [pt.sigmoid, lambda z: softmax(z, -1)])
def test_cross_entropy_hessian_product_adds_no_division(activation):
    (_, _, b), (_, _, v) = create_variables()
    gradient = pytensor.grad(-pt.log(activation(b)).sum(), b)
    added = set(find_nodes(Rop(gradient, b, v), Elemwise)) - set(find_nodes(gradient, Elemwise))
    assert added
    assert not any(isinstance(node.op.scalar_op, ps.TrueDiv) for node in added)


def test_scan_tangent_uses_same_random_draws():
    (X, _, b), (_, _, v) = create_variables()

    def step(x, h, generator):
        generator, noise = pt.random.normal(size=(3,), rng=generator, return_next_rng=True)
        return h * noise * x, generator

    states, _ = scan(step, X, [b, pytensor.shared(np.random.default_rng(0))])
    assert_allclose(*evaluate_outputs([Rop(states, b, v), states / b * v]))
