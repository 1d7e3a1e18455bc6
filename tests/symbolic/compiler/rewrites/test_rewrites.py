"""Each rewrite applies to its pattern, and not to near misses.

`test_stabilisations.py` checks what the stabilisations compute at extreme inputs.
"""

import copy
import os

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile import Mode
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Op, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Max, Sum

from symbolic import Rop, describe_plan, fast_mode
from symbolic.compiler.rewrites import pipeline
from symbolic.graph import op_classes
from symbolic.graph.rewriting import rebuild_graph

pytestmark = pytest.mark.usefixtures("fast_graph_construction", "python_default_mode")

REFERENCE_MODE = Mode(linker="py", optimizer=None)
SEEDS = range(*map(int, os.environ.get("DESCENT_TEST_SEEDS", "0 6").split()))
SOFTMAX = pt.special.softmax
PASSES = ["PREPARE", "DROP_GRADIENT_OVERRIDES", "STABILIZE", "FOR_KERNELS"]
REWRITE_NAMES = {rewrite.apply.__name__ for name in PASSES for rewrite in getattr(pipeline, name)}

x, y = pt.dmatrices("x", "y")
n, i, j = pt.bmatrix("n"), pt.lvector("i"), pt.lscalar("j")
state = pytensor.shared(np.arange(9.0).reshape(3, 3))
INPUTS = {
    x: np.array([[0.2, 0.9, 0.4], [0.6, 0.1, 0.8], [0.5, 0.7, 0.3]]),
    y: np.array([[0.9, 0.2, 0.3], [0.4, 0.8, 0.1], [0.35, 0.25, 0.6]]),
    n: np.int8([[3, -7, 5], [0, 2, -1], [4, 4, -9]]),
    i: np.array([2, 0, 2]),
    j: np.int64(1),
}
p, e = SOFTMAX(x, axis=1), pt.exp(x)


def build_gradient(graph):
    return pytensor.grad((graph * y[0, 0]).sum(), x)


def wrap_in_op(argument, **options):
    inner = argument.type()
    return OpFromGraph([inner], [pt.sin(inner)], **options)(argument)


def replace_in_graph(graph, op_class, replacement):
    """Return `graph` with the output of its last node of `op_class` replaced."""
    nodes = [node for node in toposort([graph]) if op_classes.get_op_class(node.op) is op_class]
    return graph_replace(graph, {nodes[-1].out: replacement})


def reverse_rows(matrix):
    return matrix[::-1]


# For each rewrite, a graph to which it applies, and then graphs to which it must not.
CASES = {
    "remove_blockwise": [pt.linalg.det(x), pt.linalg.det(pt.stack([x, y])), pt.matmul(x, y)],
    "inline_if_same_gradient": [
        wrap_in_op(x),
        wrap_in_op(x, pullback=lambda inputs, outputs, cotangents: cotangents),
        pt.special.xlogy(x, y),
        pt.logsumexp(x),
    ],
    "inline_all_but_softmax": [pt.special.xlogy(x, y), p, pt.logaddexp(x, y)],
    "inline_inner_graph": [p, pt.sort(x)],
    "remove_identity": [disconnected_grad(x), pt.specify_shape(x, (3, 3))],
    "cast_bool_cumsum": [pt.cumsum(x > 0.5), pt.cumprod(x > 0.1), pt.cumsum(x)],
    "invert_for_min": [n.min(), -n.max(), (-n).max(), -(-n).sum(), x.min(), -(1 - n).max()],
    "invert_for_argmin": [n.argmin(), n.argmax(), x.argmin(), (1 - n).argmax()],
    "replace_prod_gradient": [
        build_gradient(x.prod(0)),
        build_gradient(pt.prod(x, 0, no_zeros_in_input=True)),
        pt.switch(x > 0.5, y[0] * x.prod(0) / x, 0),
        replace_in_graph(build_gradient(x.prod(0)), pt.math.ProdWithoutZeros, y[1]),
    ],
    "replace_cumprod_gradient": [
        build_gradient(pt.cumprod(x, 0)),
        reverse_rows(pt.cumsum(reverse_rows(pt.cumprod(x, 0) * y), 0)) / y,
        reverse_rows(pt.cumsum(reverse_rows(pt.cumprod(x, 0) * y), 1)) / x,
        reverse_rows(pt.cumprod(reverse_rows(pt.cumprod(x, 0) * y), 0)) / x,
        reverse_rows(pt.cumsum(reverse_rows(pt.cumsum(x, 0) * y), 0)) / x,
        reverse_rows(pt.cumsum((pt.cumprod(x, 0) * y)[:], 0)) / x,
    ],
    "lift_selection": [pt.sigmoid(x)[i], pt.sigmoid(x)[i].set(1), e[0], pt.tanh(x).T],
    "merge_dimshuffles": [x.T.T, x.T, x[None], pt.tanh(x.T).T],
    "stabilize_complement": [
        1 - pt.sigmoid(x),
        1 + pt.sigmoid(x),
        2 - pt.erf(x),
        1 + e,
        1 + pt.erfc(x),
    ],
    "stabilize_minus_one": [e - 1, e + 1, e - 1.001, -e - 1, pt.erf(x) - pt.constant([1.0, 1, 2])],
    "stabilize_log": [
        pt.log(1 + x),
        pt.log(2 + x),
        pt.log(pt.add(1, x, y)),
        pt.log(2 * pt.sigmoid(x)),
        pt.log(pt.expm1(x)),
        pt.log(2 - pt.expm1(x)),
    ],
    "stabilize_log_bessel": [
        pt.log(pt.iv(1, x)),
        pt.log(pt.ive(1, x) * y),
        pt.log(pt.jv(1, x) * e),
    ],
    "stabilize_log1p": [pt.log1p(e), pt.log1p(2 * e), pt.log1p(pt.sigmoid(x)), pt.log1p(-x)],
    "lift_log": [
        pt.log(p[:, 0]),
        pt.log(p[:, 0].set(1.0)),
        pt.log(p[:, 0].inc(0.1)),
        pt.log(p[pt.arange(3), i].inc(0.1)),
        pt.log(p[p < 0.3].set(0.3)),
        pt.log(p[0].set(1.0)[:2]),
        pt.log(e.sum(0)[0].set(1.0)),
        pt.log(p.max(0)),
    ],
    "stabilize_log_softmax": [pt.log(p), pt.log(p + 0.1), pt.log(-pt.special.log_softmax(x, 1))],
    "stabilize_log_sum_exp": [
        pt.log(e.sum(0)),
        pt.log(e.max(0)),
        pt.log(e.mean(0)),
        pt.log(e + y),
        pt.log(pt.exp(y + 2) - e),
        pt.log(e + pt.exp(y) - pt.exp(-y)),
        pt.log(pt.cumsum(e, 0)),
    ],
    "stabilize_determinant": [
        pt.log(pt.linalg.det(y)),
        pt.log(2 * pt.linalg.det(y)),
        pt.log(abs(pt.linalg.inv(pt.stack([x, y])))),
        pt.sign(abs(pt.linalg.det(y))),
    ],
    "stabilize_log_prod": [pt.log(abs(x.prod())), pt.log((-x[:2]).prod(0)), pt.log(abs(x.sum()))],
    "stabilize_sign_prod": [pt.sign(x.prod(0)), pt.sign((x - y).sum(0)), pt.sign(n.prod(0))],
    "move_factor_into_switch": [
        pt.switch(n > 0, x, 0) * y,
        pt.switch(n > 0, x, 1) * y,
        y / pt.switch(n > -10, x, 0),
        pt.switch(n > 0, x, 0) + y,
        pt.switch(n > 0, n, 0) * n,
    ],
    "merge_masks": [
        pt.switch(n, 0, pt.switch(x > 0.1, y, 0)),
        pt.switch(n, 1, pt.switch(x > 0.1, y, 0)),
        pt.switch(n, pt.switch(x > 0.5, y, 1), 0),
        pt.switch(pt.switch(n, x, 0), y, 0),
    ],
    "cancel_common_factors": [x * y / x, x * y / x.T, (x + y) / x, x / x.astype("float32")],
    "introduce_softmax": [
        e / e.sum(1, keepdims=True),
        e / e.sum(1),
        e / e.sum(0)[:, None],
        e / e.max(1, keepdims=True),
        e / pt.exp(y).sum(1, keepdims=True),
        e / (e + y),
        e / (pt.exp(y) + pt.exp(-x)),
        e.sum(1, keepdims=True) / e,
    ],
    "introduce_sigmoid": [
        1 / (1 + e),
        1 / (2 + e),
        1 / (1 - e),
        pt.sigmoid(x) * e,
        pt.sigmoid(-y) * e,
    ],
    "introduce_sign": [x / abs(2 * x), x / abs(y), x / abs(x * y), x / abs(1 / x), abs(x) / x],
    "introduce_erfcx": [
        pt.exp(-(x * x)) / pt.erfc(x),
        pt.exp(x * x) / pt.erfc(x),
        pt.exp(-(x * y)) / pt.erfc(x),
        pt.exp(-(x * x) / 2) / pt.erfc(x),
        pt.exp(-(x * x)) / pt.erf(x),
    ],
    "divide_terms": [(x * y + 2 * x) / x, (x * y + y) / x, (x * y + 2 * x) / y],
    "distribute_factor": [
        x.zeros_like()[i].inc(y / x[i]) * x,
        x.zeros_like()[i].inc(y / x[i[::-1]]) * x,
        x.zeros_like()[:2].inc(y[1:] / x[1:]) * x,
        (y / x).T * x,
        (y / x).sum(0) * x,
        (y / x).sum(0) * x[0],
        (y / x).max(0, keepdims=True) * x,
        (y / x[0]).sum(0)[:, None] * x[0],
        (y / x.T.flatten().reshape((3, 3))).reshape((3, 3)) * x,
        pt.switch(y / x, y, 1) * x,
        pt.tanh(y / x) * x,
    ],
    "extract_softmax": [
        (y[0] / e.sum(1))[:, None] * e,
        (y[0] / e.sum(1)) * e,
        (y[0] / e.sum(0))[:, None] * e,
        (y[0] / e.sum(1))[:, None] * pt.exp(y),
        (y[0] / e.max(1))[:, None] * e,
    ],
    "replace_row_slice": [state[j:].set(1), state[1:].set(1), x[j:].set(1), state[j:, 0].set(1)],
}


@pytest.fixture
def applied_rewrites(monkeypatch):
    """The names of the rewrites that have replaced a node."""
    names = set()

    def record_calls(rewrite):
        def apply(*arguments):
            replacement = rewrite.apply(*arguments)
            if replacement is not None:
                names.add(rewrite.apply.__name__)
            return replacement

        return rewrite._replace(apply=apply)

    for name in PASSES:
        monkeypatch.setattr(pipeline, name, list(map(record_calls, getattr(pipeline, name))))
    return names


def compile_graph(outputs, mode):
    return pytensor.function(list(INPUTS), outputs, mode, on_unused_input="ignore")


def test_every_rewrite_has_near_misses():
    assert {name for name, graphs in CASES.items() if len(graphs) > 1} == REWRITE_NAMES


@pytest.mark.parametrize("name", CASES)
def test_rewrite_matches_pattern_but_not_near_misses(name, applied_rewrites):
    was_applied = []
    for graph in CASES[name]:
        applied_rewrites.clear()
        pipeline.rewrite_for_kernels(list(INPUTS), [graph])
        was_applied.append(name in applied_rewrites)
    assert was_applied == [True] + [False] * (len(CASES[name]) - 1)

    graphs = CASES[name][1:] if name == "cast_bool_cumsum" else CASES[name]  # PyTensor's is wrong
    expected = compile_graph(graphs, REFERENCE_MODE)(*INPUTS.values())
    actual = compile_graph(graphs, fast_mode())(*INPUTS.values())
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert_allclose(actual_value, expected_value, rtol=1e-12)


def subclass_op(op):
    """Return an equivalent Op of a new subclass. In an `Elemwise`, the scalar Op is replaced."""
    if type(op) is Elemwise:
        return Elemwise(subclass_op(op.scalar_op))
    subclassed = copy.copy(op)
    overrides = {"perform": lambda self, *arguments: type(op).perform(self, *arguments)}
    subclassed.__class__ = type(type(op).__name__, (type(op),), overrides)
    return subclassed


@pytest.mark.parametrize("name", CASES)
def test_rewrite_does_not_apply_to_subclasses(name, applied_rewrites):
    def subclass_node(node, inputs):
        return Apply(subclass_op(node.op), inputs, [v.type() for v in node.outputs]).outputs

    pipeline.rewrite_for_kernels(list(INPUTS), rebuild_graph(CASES[name][:1], subclass_node, {}))
    assert not applied_rewrites


class DoubledSum(Sum):
    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0].sum(self.axis)


class ShiftedView(type(pytensor.compile.view_op)):
    view_map = Op.view_map

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] + 1


def test_subclass_runs_its_perform():
    graphs = [pt.log(DoubledSum(axis=(0,))(e)), ShiftedView()(x)]
    log_sum, shifted = compile_graph(graphs, fast_mode())(*INPUTS.values())
    assert_allclose(log_sum, np.log(2 * np.exp(INPUTS[x]).sum(0)))
    assert_allclose(shifted, INPUTS[x] + 1)


def test_unknown_parameter_disables_rewrite_and_lowering(monkeypatch, applied_rewrites):
    monkeypatch.setattr(Max, "__props__", (*Max.__props__, "where"))
    monkeypatch.setattr(Max, "where", None, raising=False)
    monkeypatch.setattr(op_classes, "_resolve_class", op_classes._resolve_class.__wrapped__)
    function = pytensor.function([n], n.min(), fast_mode())
    assert function(INPUTS[n]) == -9
    assert "invert_for_min" not in applied_rewrites
    assert "Python Max" in " ".join(describe_plan(function, INPUTS[n]).split())


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_min_and_argmin_at_dtype_minimum(dtype):
    v = pt.matrix(dtype=dtype)
    lowest = np.iinfo(dtype).min
    values = np.array([[3, lowest, 5], [lowest + 1, 0, lowest + 1]], dtype)
    variants = [{}, {"axis": 0}, {"axis": 1, "keepdims": True}]
    outputs = [method(**options) for method in (v.min, v.argmin) for options in variants]
    expected = [method(**options) for method in (values.min, values.argmin) for options in variants]
    results = pytensor.function([v], outputs, fast_mode())(values)
    for actual, expected_value in zip(results, expected, strict=True):
        assert_array_equal(actual, expected_value, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_reductions_of_empty_array(dtype):
    v = pt.vector(dtype=dtype)
    outputs = [v.max(initial=-np.inf), v.min(initial=np.inf), pt.log(pt.exp(v * 1.0).sum())]
    function = pytensor.function([v], [*outputs, SOFTMAX(v * 1.0)], fast_mode())
    *scalars, softmax = function(np.zeros(0, dtype))
    limits = [-128, 127] if dtype == "int8" else [-np.inf, np.inf]
    assert scalars == [*limits, -np.inf]
    assert softmax.shape == (0,)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inverse_square_root_matches_pow(dtype):
    v = pt.vector(dtype=dtype)
    tiny = np.finfo(dtype).tiny
    values = np.array([0, -0.0, tiny / 64, -tiny / 64, 4, -4, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = np.power(values, np.full_like(values, -0.5))
    assert_allclose((v**-0.5).eval({v: values}, mode=fast_mode()), expected, rtol=1e-6)


def test_sign_quotient_is_zero_at_zero():
    v = pt.dvector()
    assert_array_equal((4 * v / abs(-v / 2)).eval({v: [-3, 0, 3]}, mode=fast_mode()), [-8, 0, 8])


@pytest.mark.parametrize(
    "step",
    [
        lambda h: pt.switch(h > 0, h, 0) * h,
        lambda h: pt.switch(x > 0.3, pt.tanh(h * y), 0) * y,
        lambda h: pt.switch(n, 0, h) / (1 + y),
    ],
)
def test_chain_of_switches_grows_linearly(step):
    def unroll_steps(step_count):
        h = x
        for _ in range(step_count):
            h = step(h)
        return [h, pytensor.grad(h.sum(), x)]

    short, long = (len(list(toposort(pipeline.stabilize_graph(unroll_steps(k))))) for k in (10, 40))
    assert long < 5 * short
    actual, expected = (
        compile_graph(unroll_steps(5), mode)(*INPUTS.values())
        for mode in (fast_mode(), REFERENCE_MODE)
    )
    assert_allclose(actual, expected, rtol=1e-12)


def test_factor_cancels_in_a_long_sum():
    v = pt.dvector()
    probabilities = SOFTMAX(v)
    cost = pt.add(*(-pt.log(probabilities[k % 3]) for k in range(600)))
    gradient = pytensor.grad(cost, v).eval({v: [0, 900, -900]}, mode=fast_mode())
    assert_array_equal(gradient, [-200, 400, -200])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_formulas_preserve_values_and_derivatives(seed):
    """The formulas combine the patterns of the rewrites, in mixed dtypes and shapes."""
    rng = np.random.default_rng(seed)
    x, row, integers = pt.dmatrix(), pt.drow(), pt.bmatrix()
    positive_functions = [pt.exp, pt.sigmoid, pt.erfc, pt.softplus, lambda a: SOFTMAX(a, axis=1)]
    templates = [
        lambda a, b, p, q: a * p / p,
        lambda a, b, p, q: (a / p - b / q) * q * -p,
        lambda a, b, p, q: (a * p + b * p) / (p * q),
        lambda a, b, p, q: pt.log(p + q) - pt.log(1 + p) + pt.log(p.sum(axis=0)),
        lambda a, b, p, q: pt.exp(a) / (pt.exp(rng.choice([a, -a, b])) + 1) ** 2,
        lambda a, b, p, q: pt.switch(integers > 0, 0, a) * b / -p,
        lambda a, b, p, q: (1 - p) * (q - 1) + pt.log(q)[::-1],
        lambda a, b, p, q: p / p.sum(axis=rng.choice([0, 1])),
        lambda a, b, p, q: pt.log(1 - pt.sigmoid(a).T).T + (b / pt.sigmoid(a)).T.T,
        lambda a, b, p, q: integers * row / row,
        lambda a, b, p, q: pt.log(p[:, [2, 0, 2]]) + pt.log(q.T.flatten()[:3]),
        lambda a, b, p, q: (a / p).sum(rng.choice([0, 1]), keepdims=True) * p * x,
        lambda a, b, p, q: (x / p).T * p + x[:, ::-1].inc(b / q[:, ::-1]) * q,
        lambda a, b, p, q: pt.log(p / (p + q)) * p / p.sum(rng.choice([0, 1]), keepdims=True),
        lambda a, b, p, q: pt.switch(a > 0, pt.switch(integers, 0, pt.log(p)), b / q) ** 2 * q,
        lambda a, b, p, q: pt.log(p.prod(1, keepdims=True)) * pt.cumprod(q, 1) * a.prod(0),
    ]
    pool = [x, row]
    for _ in range(8):
        a, b = rng.choice(np.array([*pool, None])[:-1], 2)
        p, q = (rng.choice(positive_functions)(rng.choice([a, b])) for _ in range(2))
        pool.append(pt.tanh(rng.choice(templates)(a, b, p, q)))
    gradients = pytensor.grad(sum(formula.sum() for formula in pool), [x, row])
    inputs = [x, row, integers]
    outputs = [*pool[2:], *gradients]
    *values, v, w = (rng.normal(size=shape) for shape in [(3, 3), (1, 3)] * 2)
    values.append(rng.integers(-1, 2, (3, 3), "int8"))
    hessian_products = Rop(gradients, [x, row], [v, w])
    fast = pytensor.function(
        inputs, outputs + hessian_products, fast_mode(), on_unused_input="ignore"
    )
    reference = pytensor.function(inputs, outputs, REFERENCE_MODE, on_unused_input="ignore")

    results = fast(*values)
    for actual, expected in zip(results, reference(*values), strict=False):
        assert_allclose(actual, expected, rtol=1e-7, atol=1e-10, strict=True)
    after, before = (
        reference(values[0] + h * v, values[1] + h * w, values[2])[-2:] for h in (1e-6, -1e-6)
    )
    for actual, a, b in zip(results[-2:], after, before, strict=True):
        assert_allclose(actual, (a - b) / 2e-6, rtol=1e-4, atol=1e-5)


def test_rewrite_edge_cases():
    v, M, s, i = pt.dvector(), pt.dmatrix(), pt.dscalar(), pt.lvector()
    is_positive = v > 0
    count = pt.cumsum(v > 0)
    cases = [
        (pt.log(pt.sqrt(v.shape[0])), np.log(3) / 2),
        (v + pt.zeros_like(v)[i].set(1), [2, -1, 3]),
        (v[i].set(v[i] + 1), [2, -1, 3]),
        (M[i].set(v)[i], [[1, -1, 3]] * 3),
        (M + pt.zeros((1, 3))[[0]].inc(v), [[1, -1, 3]] * 2),
        (pt.log(s / 10), np.log(0.7)),
        (pt.switch(is_positive, 100, v) * pt.switch(is_positive, 2, v), [200, 1, 200]),
        (pt.switch(is_positive, v < 5, v) + pt.switch(is_positive, v < 9, v), [2, -2, 2]),
        (-1.0 * v.astype("uint8")[0], -1),
        (pt.log(1.000001 + v[0] * 1e-9), np.log(1.000001 + 1e-9)),
        (abs(pt.constant(3 + 4j)) * s, 35),
        (count, [1, 1, 2]),
        (count * v, [1, -1, 6]),
        (count.sum(), 4),
    ]
    outputs = [graph for graph, _ in cases]
    function = pytensor.function([v, M, s, i], outputs, mode=fast_mode())
    results = function([1, -1, 3], np.zeros((2, 3)), 7, [0, 0, 0])
    for actual, (graph, expected) in zip(results, cases, strict=True):
        assert_allclose(actual, expected, rtol=1e-15, err_msg=str(graph))


def test_complex_eigenvectors():
    A = pt.zmatrix()
    a = np.array([[2, 1j], [-1j, 2]])
    values, vectors = pytensor.function([A], pt.linalg.eigh(A), mode=fast_mode())(a)
    assert_allclose(values, [1, 3])
    assert_allclose(a @ vectors, values * vectors)


def test_scalar_type_graph():
    x = pytensor.scalar.float64()
    gradient = pytensor.grad(pytensor.scalar.log(1 + 2 * x), x)
    assert gradient.eval({x: 3.0}, mode=fast_mode()) == pytest.approx(2 / 7)


def test_original_graph_is_unmodified():
    x = pt.dvector("x")
    steps = pytensor.scan(lambda s: s / s, None, [x], n_steps=x.shape[0], return_updates=False)
    output = pytensor.ifelse(x[0] > 0, pt.log(1 + steps[-1]), x)
    function = pytensor.function([x], output, mode=fast_mode())
    assert pytensor.graph.basic.equal_computations(
        function.maker.fgraph.outputs, [output], function.maker.fgraph.inputs, [x]
    )
    assert_array_equal(function([3.0]), [np.log(2)])
