"""Lowered Ops against PyTensor's Python implementations and NumPy, including extreme values."""

import itertools

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile import Mode
from pytensor.tensor.elemwise import Elemwise
from scipy.special import softmax

from symbolic import fast_mode
from symbolic.compiler.codegen.scalars import SUPPORTED_OP_NAMES, has_kernel

REFERENCE_MODE = Mode(linker="py", optimizer=None)
DTYPES = ["float32", "float64", "int8", "uint8", "int64", "bool"]
MIXED_DTYPES = [
    ("float32", "int8", "float64"),
    ("uint8", "int8", "int8"),
    ("bool", "float32", "bool"),
]
SCALAR_OPS = {
    type(op).__name__: op
    for module in (ps.basic, ps.math)
    for op in vars(module).values()
    if isinstance(op, ps.ScalarOp) and not isinstance(op, ps.Cast)
}


def get_extreme_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        iinfo = np.iinfo(dtype)
        return np.array([0, 1, 2, 7, -1, -3, iinfo.min, iinfo.max]).astype(dtype)
    finfo = np.finfo(dtype)
    magnitudes = [0, finfo.tiny / 9, finfo.tiny, 1e-9, 0.5, 1, 2.5, 7, 90, finfo.max, np.inf]
    return np.array([*magnitudes, *(-x for x in magnitudes), np.nan], dtype)


def compile_reference(inputs, outputs):
    function = pytensor.function(inputs, outputs, mode=REFERENCE_MODE, on_unused_input="ignore")
    return np.errstate(all="ignore")(function)


def assert_results(function, values, expected_results, rtol=1e-6, float32_atol=3e-45):
    """Assert that `function(*values)` returns `expected_results`, and mutates no argument."""
    original_values = [np.copy(value) for value in values]
    results = zip(function.maker.outputs, function(*values), expected_results, strict=True)
    for output, actual, expected in results:
        name = str(output.variable)
        assert (actual.dtype, actual.shape) == (output.variable.dtype, np.shape(expected)), name
        if actual.dtype.kind == "f":
            atol = float32_atol if actual.dtype == "float32" else 0
            assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=name)
        else:
            assert_array_equal(actual, expected, err_msg=name)
    for value, original_value in zip(values, original_values, strict=True):
        assert_array_equal(value, original_value)


def assert_matches_reference(inputs, outputs, *argument_lists):
    """Assert that the fast mode matches `REFERENCE_MODE` on each of `argument_lists`."""
    function = pytensor.function(inputs, outputs, mode=fast_mode(), on_unused_input="ignore")
    reference = compile_reference(inputs, outputs)
    for values in argument_lists:
        assert_results(function, values, reference(*values))


def run_without_fallback(inputs, outputs, *values):
    """Return the fast mode's results, after asserting that no node runs in Python."""
    function = pytensor.function(inputs, outputs, mode=fast_mode())
    assert all(statement.node is None for statement in function.vm.program.statements)
    return function(*values)


def get_tolerances(op_name, input_dtype):
    if op_name == "Softplus" and np.dtype(input_dtype).itemsize == 1:
        return {"rtol": 1e-2, "float32_atol": 1e-7}  # PyTensor computes it in float16
    if op_name == "Sigmoid":
        return {"float32_atol": 1e-38}  # PyTensor's underflows early
    if op_name == "GammaLn":
        return {"float32_atol": 1e-7}  # −2.5 is near a root
    return {}


@pytest.mark.parametrize("name", sorted(SUPPORTED_OP_NAMES - {"Cast"}))
def test_scalar_op(name):
    scalar_op = SCALAR_OPS[name]
    input_count = 2 if scalar_op.nin < 0 else scalar_op.nin
    signatures = [(dtype,) * input_count for dtype in DTYPES]
    signatures += [dtypes[:input_count] for dtypes in MIXED_DTYPES]
    tested_count = 0
    for dtypes in dict.fromkeys(signatures):
        inputs = [pt.vector(dtype=dtype) for dtype in dtypes]
        grids = np.meshgrid(*map(get_extreme_values, dtypes))
        # 35 elements are enough for full vectors and a remainder.
        values = [np.resize(grid, max(grid.size, 35)) for grid in grids]
        if name == "PolyGamma":  # SciPy overflows at extreme orders
            values[0] = np.minimum(values[0], 7).astype(dtypes[0])
        try:
            output = Elemwise(scalar_op)(*inputs)
            if not has_kernel(name, output.dtype) or output.dtype == "float16":
                continue
            expected = compile_reference(inputs, [output])(*values)
        except TypeError, ValueError, NotImplementedError:  # PyTensor rejects these dtypes
            continue
        function = pytensor.function(inputs, [output], mode=fast_mode())
        assert_results(function, values, expected, **get_tolerances(name, dtypes[0]))
        tested_count += 1
    assert tested_count >= 2


@pytest.mark.parametrize("source_dtype", DTYPES)
def test_cast(source_dtype):
    x = pt.vector(dtype=source_dtype)
    values = np.resize(get_extreme_values(source_dtype), 50)
    values = np.where((values >= 0) & (values < 100), values, values[1])
    outputs = [x.astype(dtype) for dtype in DTYPES if dtype != source_dtype]
    assert_matches_reference([x], outputs, [values])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
def test_reduction_axes_and_layouts(dtype):
    rng = np.random.default_rng(0)
    argument_lists = []
    shapes = [(1, 1, 1), (3, 4, 5), (70, 9, 67), (2, 40, 900)]
    for shape, axis_order in zip(shapes, itertools.permutations(range(3)), strict=False):
        values = rng.integers(-100, 100, shape).astype(dtype).transpose(axis_order)
        if "float" in dtype:
            values.flat[rng.integers(values.size, size=2)] = np.nan, np.inf
        argument_lists.append([values])

    x = pt.tensor3(dtype=dtype)
    outputs = [
        reduction(x, axis)
        for reduction in (pt.sum, pt.max, pt.min, pt.any, pt.all)
        for axis in (None, 0, 2, (0, 1), (0, 2))
    ]
    assert_matches_reference([x], outputs, *argument_lists)
    empty = np.ones((2, 0, 3), dtype)
    assert_matches_reference([x], [x.sum(), x.sum(1), x.prod(0), x.max(0)], [empty])


def test_float32_sum_accumulates_in_float64():
    x = pt.fvector()
    terms = np.repeat(np.float32([1e8, 1, -1e8]), 7840)
    for total in x.sum(), (x * np.float32(2)).sum() / 2, x @ pt.ones_like(x):
        assert total.eval({x: terms}, mode=fast_mode()) == 7840


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_argmax_with_ties_and_nan(dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(-2, 2, (9, 70, 33)).astype(dtype).transpose(1, 0, 2)
    if dtype == "float32":
        values.flat[rng.integers(values.size, size=40)] = np.nan
    expected_by_axis = {axis: values.argmax(axis) for axis in (None, 0, 1, 2)}
    expected_by_axis[1, 2] = values.reshape(70, -1).argmax(1)

    x = pt.tensor3(dtype=dtype)
    results = run_without_fallback([x], [x.argmax(axis) for axis in expected_by_axis], values)
    for actual, expected in zip(results, expected_by_axis.values(), strict=True):
        assert_array_equal(actual, expected)


def test_batched_matmul_and_its_sum():
    rng = np.random.default_rng(0)
    batch_shapes = [(3,), (2, 5), (2, 1, 3), (0,), (1, 1)]
    for _ in range(40):
        batch_shape = batch_shapes[rng.integers(len(batch_shapes))]
        m, k, n = rng.choice([1, 2, 7, 16, 24, 70], 3)
        a_batch_shape = [length if rng.random() < 0.7 else 1 for length in batch_shape]
        b_batch_shape = [length if rng.random() < 0.7 else 1 for length in batch_shape]
        a = rng.normal(size=(*a_batch_shape, m, k))
        b = rng.normal(size=(*b_batch_shape, n, k)).swapaxes(-1, -2)
        A, B = (pt.tensor(shape=[1 if length == 1 else None for length in x.shape]) for x in (a, b))
        batch_axes = tuple(range(len(batch_shape)))
        C, total = run_without_fallback([A, B], [A @ B, (A @ B).sum(batch_axes)], a, b)
        assert_allclose(C, a @ b, atol=1e-12, strict=True)
        assert_allclose(total, (a @ b).sum(batch_axes), atol=1e-11, strict=True)


def test_views_and_copies():
    x = pt.dmatrix()
    y = pt.fvector()
    i = pt.lscalar()
    outputs = [
        x[1:, ::-2] + 1,
        x[-1, 2],
        x[i] * y,
        x.T.reshape((-1, 2)) * 2,
        x.T,
        x[::2].inc(y),
        x[:, 1].set(x[0, 0]),
        x[1:].inc(x[:-1]),
        x[[0, 0, 2]].inc(1),
        pt.concatenate([x, y[None] * 2, x[:0]]),
        pt.stack([x.sum(), y[0], i]),
        *pt.split(x * 3, [1, x.shape[1] - 1], n_splits=2, axis=1),
        pt.alloc(y, 2, y.shape[0]),
        pt.zeros_like(x),
        x.shape,
        x.mean(0) @ y,
        pt.outer(y, y),
        pt.sort(x).reshape(x.shape[::-1]) / x.shape[0],
        pt.cumsum(x, axis=0)[x > 0].sum(),
        pytensor.grad((x[1:] ** 2).max(axis=1).sum(), x),
    ]
    rng = np.random.default_rng(1)
    argument_lists = [
        (rng.normal(size=shape), rng.normal(size=shape[1]).astype("float32"), 2)
        for shape in [(4, 3), (130, 70)]
    ]
    assert_matches_reference([x, y, i], outputs, *argument_lists)


@pytest.mark.parametrize("shape", [(4, 3), (130, 70)])
def test_ops_with_inner_graphs(shape):
    """NumPy and SciPy are the references, since PyTensor would compile these Ops with Numba."""
    x = pt.dmatrix()
    values = np.random.default_rng(1).normal(size=shape)
    outputs = [pt.einsum("ij,kj->ik", x, x), pt.special.softmax(x, axis=1)]
    function = pytensor.function([x], outputs, mode=fast_mode())
    assert_results(function, [values], [values @ values.T, softmax(values, axis=1)])


def test_denormals_are_flushed_only_in_decaying_state():
    denormals = np.linspace(1e-39, 2e-39, 100, dtype="float32")
    p = pt.fvector()
    assert_matches_reference([p], [pt.log(p), p / p.max(), p * 2], [denormals])
    decaying = pytensor.shared(denormals)
    growing = pytensor.shared(denormals)
    updates = [(decaying, decaying / 2), (growing, growing * 2)]
    pytensor.function([], updates=updates, mode=fast_mode())()
    assert not decaying.get_value().any()
    assert_array_equal(growing.get_value(), denormals * 2)


def test_shape_errors():
    x, y = pt.dmatrices(2)
    for output in x + y, x[:2].set(y), pt.concatenate([x, y], axis=1):
        with pytest.raises(ValueError, match=r"\(1, 3\)"):
            output.eval({x: np.ones((2, 3)), y: np.ones((1, 3))}, mode=fast_mode())
    for output in x.reshape((4, 4)), x[:0].max():
        with pytest.raises(ValueError):
            output.eval({x: np.ones((2, 3))}, mode=fast_mode())
