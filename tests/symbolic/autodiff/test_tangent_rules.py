"""Every tangent rule, to first and second order, against finite differences of the graph."""

import functools
import itertools

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.compile import Mode, view_op
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.link.vm import VMLinker
from pytensor.scan.op import Scan
from pytensor.scan.utils import until
from pytensor.tensor import basic, math, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.summary import SLogDet
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from symbolic import Rop, fast_mode, jax_mode
from symbolic.autodiff.tangent_rules import TANGENT_RULES
from symbolic.compiler.rewrites.pipeline import stabilize_graph
from symbolic.graph.internals import IfElse
from symbolic.graph.op_classes import get_op_class

pytestmark = pytest.mark.usefixtures(
    "fast_graph_construction", "python_default_mode", "unoptimized_jax"
)

REFERENCE_MODE = Mode(VMLinker(use_cloop=False, c_thunks=False), None)
AXES = [None, 0, -1, (0, 2)]
REPEATED_INDICES = [2, 0, 2]


def scan(step, sequences=None, states=None, **options):
    return pytensor.scan(step, sequences, states, return_updates=False, **options)


def build_scans(x, y):
    def step(row, state):
        return pt.tanh(row + state @ y[0])

    return [
        *(scan(step, x, y[1], truncate_gradient=steps) for steps in (-1, 1, 2, 9)),
        scan(step, x, y[1], go_backwards=True),
        scan(lambda row: pt.sin(row) * y[0], x),
        scan(lambda row, a, b: pt.sin(row * a + b), x, {"initial": y[:2], "taps": [-2, -1]}),
        scan(lambda state: (pt.sin(state * y[0]), until(state.sum() < 9)), None, x[0], n_steps=4),
    ]


def build_increments(x, y, indices, **options):
    return [
        pt.inc_subtensor(base[index], values[index], set_instead_of_inc=is_set, **options)
        for index in indices
        for is_set in (False, True)
        for base, values in [(x, y), (x, pt.ones((3, 3, 3))), (pt.ones((3, 3, 3)), y)]
    ]


def build_extrema(op_class, x):
    axes = [None, (0,), (0, 2)]
    return [op_class(axis, initial)(x) for axis in axes for initial in (False, True)]


def build_reductions(function, x, **options):
    upcast = function(x.astype("float32"), 1, dtype="float64", acc_dtype="float64", **options)
    single = function(x.astype("float32"), 1, dtype="float32", acc_dtype="float32", **options)
    return [*(function(x, axis, **options) for axis in AXES), upcast, single]


# For each Op, a function from two tensors of shape (3, 3, 3) to graphs that use the Op.
CASES = {
    ps.Add: lambda x, y: [x + y[0], pt.add(x, 1, y)],
    ps.Sub: lambda x, y: [x - y[0], 1 - x, x - 1],
    ps.Mul: lambda x, y: [x * y[0], pt.mul(x, 2, y, x)],
    ps.TrueDiv: lambda x, y: [x / (3 + y[0]), 1 / (3 + x), x / 3],
    ps.Switch: lambda x, y: [pt.switch(x > 0, x, y[0]), pt.switch(y, x, 1), pt.switch(x > 0, 0, y)],
    ps.Second: lambda x, y: [pt.second(x, y[0])],
    ps.Cast: lambda x, y: [x.astype("float32"), x.astype("float32").astype("float64")],
    ps.Identity: lambda x, y: [x.copy()],
    type(view_op): lambda x, y: [view_op(x)],
    DimShuffle: lambda x, y: [x.transpose(2, 0, 1), x[0][:, None], x.sum(0, keepdims=True)[0]],
    Reshape: lambda x, y: [x.flatten(), x.T.reshape((9, -1))],
    JoinDims: lambda x, y: [JoinDims(0, 3)(x), JoinDims(1, 2)(x)],
    SplitDims: lambda x, y: [SplitDims(0)(x, [1, 3]), SplitDims(1)(x.reshape((3, 9)), [3, 3])],
    SpecifyShape: lambda x, y: [pt.specify_shape(x, (3, None, 3))],
    basic.Alloc: lambda x, y: [pt.alloc(x[0], 2, 3, 3), pt.alloc(y[0, 0, 0], 2)],
    basic.ExtractDiag: lambda x, y: [
        basic.ExtractDiag(offset, *axes, view)(x)
        for offset, axes, view in [(0, (0, 1), True), (1, (1, 2), False), (-1, (0, 2), True)]
    ],
    basic.Join: lambda x, y: [pt.join(0, x, y), pt.join(2, x, pt.ones((3, 3, 1), "int8"), y)],
    basic.MakeVector: lambda x, y: [
        pt.stack([x[0, 0, 0], 1.0, y.sum()]),
        pt.stack([x[0, 0, 0].astype("float32"), np.float32(1)]),
    ],
    basic.Split: lambda x, y: [
        pt.split(x, [1, 2], n_splits=2, axis=0)[1],
        *pt.split(x, [2, 0, 1], n_splits=3, axis=2),
    ],
    subtensor.Subtensor: lambda x, y: [x[1], x[::-2, 1:], x[:0], x[-1, 2, 0]],
    subtensor.AdvancedSubtensor: lambda x, y: [
        x[REPEATED_INDICES],
        x[:, REPEATED_INDICES, [0, 1, 1]],
        x[y > 0],
    ],
    subtensor.IncSubtensor: lambda x, y: build_increments(x, y, [1, np.s_[::-2, 1:]]),
    subtensor.AdvancedIncSubtensor: lambda x, y: [
        *build_increments(x, y, [REPEATED_INDICES, np.s_[:, REPEATED_INDICES, [1, 1, 1]]]),
        *build_increments(x, y, [REPEATED_INDICES], ignore_duplicates=True),
    ],
    math.Dot: lambda x, y: [pt.dot(x[0], y[0]), pt.dot(x[0], np.ones((3, 2))), pt.dot(x[0], x[1])],
    math.Sum: lambda x, y: build_reductions(pt.sum, x),
    math.Prod: lambda x, y: [
        *build_reductions(pt.prod, x),
        *build_reductions(pt.prod, 1 + x / 3, no_zeros_in_input=True),
        x[:0].prod(0),
        x[:1].prod(0),
    ],
    math.Max: lambda x, y: build_extrema(math.Max, x),
    math.Min: lambda x, y: build_extrema(math.Min, x),
    CumOp: lambda x, y: [
        function(operand, axis)
        for function in (pt.cumsum, pt.cumprod)
        for operand, axis in [(x, 0), (x, 2), (x[0], None), (x[:0], 0), (x[:1], 0)]
    ],
    special.Softmax: lambda x, y: [special.softmax(x, axis) for axis in AXES],
    special.LogSoftmax: lambda x, y: [special.log_softmax(x, axis) for axis in AXES],
    special.LogSumExp: lambda x, y: [special.logsumexp(x, axis) for axis in AXES],
    special.LogAddExp: lambda x, y: [pt.logaddexp(x), pt.logaddexp(x, y), pt.logaddexp(x, 1, y[0])],
    SLogDet: lambda x, y: [pt.log(abs(pt.linalg.det(x[0])))],
    Blockwise: lambda x, y: [
        pt.matmul(x, y),
        pt.matmul(x, y[0]),
        pt.log(abs(pt.linalg.det(x))),
        pt.linalg.inv(x + 4 * pt.eye(3)),
    ],
    IfElse: lambda x, y: [
        pytensor.ifelse(x[0, 0, 0] > 9, x * y, pt.sin(y)),
        pt.mul(*pytensor.ifelse(x[0, 0, 0] < 9, [x * y, x], [y, y])),
    ],
    Scan: build_scans,
}
# Parameters that have one possible value, or that only PyTensor's rewrites set.
FIXED_PARAMETERS = {
    "as_view",
    "destroyhandler_tolerate_aliased",
    "inplace",
    "scalar_op",
    "upcast_discrete_output",
}


def make_tensors():
    """Return two symbolic tensors, their values, and a direction for each."""
    rng = np.random.default_rng(0)
    values = rng.uniform(-1.5, 1.5, (2, 3, 3, 3))
    return pt.dtensor3s(2), list(values), list(rng.normal(size=(2, 3, 3, 3)))


def has_float32_array(graph):
    return any(
        getattr(v, "dtype", "") == "float32" and not all(v.broadcastable)
        for node in toposort([graph])
        for v in node.outputs
    )


def check_derivatives(graphs, inputs, values, directions, mode=REFERENCE_MODE):
    """Compare `Rop` of each graph, and of the gradient of a cost on it, with finite differences."""
    outputs = []
    sources = []  # for each output, the graph that it comes from
    for graph in graphs:
        gradients = pytensor.grad(pt.sin(graph).sum(), inputs, disconnected_inputs="ignore")
        outputs += [graph, *gradients]
        sources += [graph] * (1 + len(gradients))
    # One Rop for each graph: whether it stabilises, and its floatX, depend on all its outputs.
    groups = itertools.batched(outputs, 1 + len(inputs), strict=True)
    tangents = [tangent for group in groups for tangent in Rop(group, inputs, directions)]
    if mode is REFERENCE_MODE:  # PyTensor's gradient of cumprod is NaN at zeros.
        tangents = stabilize_graph(tangents)
    results = pytensor.function(inputs, tangents, mode, on_unused_input="ignore")(*values)
    function = pytensor.function(inputs, outputs, REFERENCE_MODE, on_unused_input="ignore")

    @functools.cache
    def compute_differences(step):
        after, before = (
            function(*(x + h * v for x, v in zip(values, directions, strict=True)))
            for h in (step, -step)
        )
        return [(a - b) / (2 * step) for a, b in zip(after, before, strict=True)]

    for index, (actual, graph) in enumerate(zip(results, sources, strict=True)):
        step, tolerance = (3e-3, 5e-3) if has_float32_array(graph) else (1e-6, 1e-6)
        expected = compute_differences(step)[index]
        assert np.isfinite(expected).all(), graph
        assert_allclose(actual, expected, 10 * tolerance, tolerance, err_msg=str(graph))


def get_class_name(op_class):
    return op_class.__name__


@pytest.mark.parametrize("op_class", CASES, ids=get_class_name)
def test_tangent_rule(op_class):
    inputs, values, directions = make_tensors()
    check_derivatives(CASES[op_class](*inputs), inputs, values, directions)


def test_every_tangent_rule_has_cases():
    assert set(CASES) == {*TANGENT_RULES, IfElse, Scan}


@pytest.mark.parametrize("op_class", CASES, ids=get_class_name)
def test_cases_vary_every_parameter(op_class):
    graphs = CASES[op_class](*make_tensors()[0])
    nodes = toposort([*graphs, *stabilize_graph(graphs)])
    ops = [node.op for node in nodes if get_op_class(node.op) is op_class]
    assert ops
    parameters = set(getattr(op_class, "__props__", ())) - FIXED_PARAMETERS
    if op_class in (math.Max, math.Min):  # Their constructors take no dtype.
        parameters -= {"dtype", "acc_dtype"}
    ops = [op.scalar_op if type(op) is Elemwise else op for op in ops]
    for name in parameters:
        assert len({str(getattr(op, name)) for op in ops}) > 1, name


@pytest.mark.parametrize(
    "create_mode", [lambda: REFERENCE_MODE, fast_mode, jax_mode], ids=["python", "fast", "jax"]
)
@pytest.mark.parametrize("floatX", ["float32", "float64"])
def test_products_at_zeros(floatX, create_mode):
    """The rows of x have none, one, two and three zeros."""
    x = pt.dmatrix()
    values = np.array([[2, -1, 0.5], [0, 1.5, -2], [3, 0, 0], [0, 0, 0]])
    direction = np.random.default_rng(0).normal(size=values.shape)
    graphs = [x.prod(1), x[1:3].prod(), pt.cumprod(x, 1), pt.cumprod(x, 0)]
    with pytensor.config.change_flags(floatX=floatX):
        check_derivatives(graphs, [x], [values], [direction], create_mode())


def test_third_derivatives_of_products_at_zeros():
    x = pt.dvector()
    v = np.array([1.0, 2, 3])
    outputs = []
    for cost in x.prod(), pt.cumprod(x)[-1]:
        gradient = pytensor.grad(cost, x)
        outputs += [Rop(Rop(Rop(cost, x, v), x, v), x, v), Rop(Rop(gradient, x, v), x, v)]
    results = pytensor.function([x], outputs, fast_mode())([0, 0, 0])
    assert [result.tolist() for result in results] == [36, [12, 6, 4]] * 2


SCALAR_OPS = {
    type(op).__name__: op
    for op in itertools.chain(vars(ps.basic).values(), vars(ps.math).values())
    if isinstance(op, ps.ScalarOp) and get_op_class(op) not in TANGENT_RULES
}
COMPLEX_OPS = {"Angle", "Complex", "ComplexFromPolar", "Conj", "Imag", "Real"}


def find_differentiable_inputs(op, inputs):
    """Return the indices of the inputs in which PyTensor has the Op's first two derivatives."""
    indices = []
    for index, x in enumerate(inputs):
        try:
            output = Elemwise(op)(*inputs)
            gradient = pytensor.grad(output.sum(), x, disconnected_inputs="ignore")
            pytensor.grad(gradient.sum(), x, disconnected_inputs="ignore")
        except TypeError, NotImplementedError, NullTypeGradError, MethodNotDefined:
            continue
        if output.dtype == "float64":
            indices.append(index)
    return indices


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_generic_elementwise_rule():
    """A scalar Op that has no registered rule gets its tangent from its transposed gradient."""
    rng = np.random.default_rng(0)
    checked = set()
    offsets = {"ArcCosh": 1, "Log1mexp": -1, "NdtriExp": -1}  # into the Op's domain
    for name in sorted(SCALAR_OPS.keys() - COMPLEX_OPS):
        op = SCALAR_OPS[name]
        input_count = op.nin if op.nin > 0 else op.nfunc_spec[1]
        values = list(rng.uniform(0.1, 0.9, (input_count, 4)) + offsets.get(name, 0))
        inputs = [pt.dvector() for _ in values]
        if name == "PolyGamma":
            inputs[0], values[0] = pt.lvector(), np.arange(4)
        if name == "Clip":
            values[1:] = np.sort(values[1:], axis=0)
        for index in find_differentiable_inputs(op, inputs):
            arguments = [inputs[i] if i == index else value for i, value in enumerate(values)]
            graph = Elemwise(op)(*arguments)
            check_derivatives([graph], [inputs[index]], [values[index]], [rng.normal(size=4)])
            checked.add(name)
    assert checked >= {"Pow", "Maximum", "Clip", "Tanh", "Erfcx", "GammaLn", "Softplus", "Mod"}
