"""Plans: their description, their cache, and the checks that protect the kernels."""

from unittest import mock

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from symbolic import describe_plan, fast_mode
from symbolic.compiler.codegen.control import build_check_kernel
from symbolic.compiler.lowering.kernel_calls import KernelCall
from symbolic.compiler.lowering.views import View
from symbolic.compiler.runtime import segment
from symbolic.graph import internals


def test_describe_plan():
    x = pt.dmatrix()
    w = pytensor.shared(np.ones((30, 2)))
    cost = pt.sort(pt.tanh(x @ w)).sum()
    step = pytensor.function([x], cost, updates={w: w * 2}, mode=fast_mode())
    header, *rows = map(str.split, describe_plan(step, np.ones((40, 30))).splitlines())
    assert header == ["µs", "tasks", "kernel", "description"]
    assert all(float(row[0]) >= 0 for row in rows)
    assert [" ".join(row[1:]).partition("{")[0] for row in rows] == [
        "1 matmul (40, 30) × (30, 2)",
        "1 elemwise (40, 2): Tanh",
        "Python SortOp",
        "1 elemwise (30, 2): Mul, flush_denormals",
        "1 elemwise (40, 2): reduce(Add)",
    ]
    assert (w.get_value() == 1).all()
    with pytest.raises(TypeError, match="takes 1 arguments, not 0"):
        describe_plan(step)
    with pytest.raises(TypeError, match="fast_mode"):
        describe_plan(pytensor.function([], [], mode="FAST_COMPILE"))


def test_kernel_call_arguments_must_match_kernel():
    kernel = build_check_kernel()
    array = View.from_array(np.zeros(2, "int64"))
    call = KernelCall(kernel, 1, "", check_index=5, report=array, error_value=array[1])
    assert call.encode()[4:] == [0, array.buffer.offset + 8, 0, array.buffer.offset, 5]
    for invalid_arguments in {}, {"check_index": array}, {"check_index": 5, "extra": 1}:
        with pytest.raises(TypeError, match=r"arguments: \['(check_index|extra)'\]"):
            KernelCall(kernel, 1, "", error_value=array, report=array, **invalid_arguments)


@pytest.mark.parametrize("field", ["ARRAY_DATA", "ARRAY_NDIM", "ARRAY_FLAGS", "DTYPE_NUMBER"])
def test_wrong_struct_offset_is_detected(field, monkeypatch):
    monkeypatch.setattr(internals, field, getattr(internals, field) + 8)
    with pytest.raises(RuntimeError, match="NumPy"):
        internals.check_offsets.__wrapped__()


def test_each_shape_is_planned_once():
    x = pt.dvector()
    function = pytensor.function([x], x.sum(), mode=fast_mode())
    lengths = [*range(1, 101)] * 2
    with mock.patch.object(segment, "Plan", wraps=segment.Plan) as plan_class:
        assert [function(np.ones(length)) for length in lengths] == lengths
    assert plan_class.call_count == 100


@pytest.mark.parametrize("length", [3, 1, 0])
def test_empty_slice_of_temporary_gets_separate_buffer(length):
    x, W = pt.dmatrices(2)
    h = pt.tanh(x @ W)
    function = pytensor.function([x, W], [h[:-1], h[:, :0], h @ W], mode=fast_mode())
    leading_rows, no_columns, y = function(np.ones((length, 500)), np.eye(500))
    expected = np.full((length, 500), np.tanh(1))
    assert no_columns.shape == (length, 0)
    assert_allclose(leading_rows, expected[:-1], strict=True)
    assert_allclose(y, expected, strict=True)


@pytest.mark.parametrize("byte_offset", [-8, 8])
@pytest.mark.parametrize("source", ["input", "temporary", "constant", "scan row"])
def test_out_of_bounds_view_is_rejected(source, byte_offset, monkeypatch):
    x = pt.dmatrix()
    graphs = {
        "input": lambda: x[::-1] + 1,
        "temporary": lambda: pt.tanh(x)[::-1] + 1,
        "constant": lambda: pt.constant(np.arange(70.0))[::-1] + x.sum(),
        "scan row": lambda: pytensor.scan(lambda row: row[::-1] + 1, x, return_updates=False),
    }
    function = pytensor.function([x], graphs[source](), mode=fast_mode())
    get_item = View.__getitem__

    def get_shifted_item(view, index):
        item = get_item(view, index)
        is_reversal = index == slice(None, None, -1)
        return item.as_strided(item.shape, item.strides, byte_offset * is_reversal)

    monkeypatch.setattr(View, "__getitem__", get_shifted_item)
    with pytest.raises(AssertionError, match="of a buffer that spans bytes"):
        function(np.ones((3, 4)))
