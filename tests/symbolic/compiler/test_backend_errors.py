"""Both back ends raise the same type of error, and a call that raises makes no update."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import ifelse
from pytensor.raise_op import Assert, CheckAndRaise

from symbolic import fast_mode, jax_mode

pytestmark = pytest.mark.usefixtures("unoptimized_jax")

x, y, A = pt.dvector("x"), pt.dvector("y"), pt.dmatrix("A")
i, indices, rows = pt.lscalar("i"), pt.lvector("indices"), pt.lmatrix("rows")
VALID_ARGUMENTS = {
    x: [1.0, 2, 3],
    y: [4.0, 5, 6],
    A: np.arange(9.0).reshape(3, 3),
    i: -3,
    indices: [2, -3, 0],
    rows: [[0, 1], [2, -3]],
}


def build_scan(step, sequence):
    return pytensor.scan(step, sequence, pt.zeros((), "float64"), return_updates=False)[-1]


def assert_positive(value):
    return CheckAndRaise(ZeroDivisionError, "not positive")(value, (value > 0).all())


# Each case has a graph, the arguments that make it fail, and the type of its error.
CASES = {
    "scalar index": (x[i], {i: 3}, IndexError),
    "negative index": (x[i], {i: -4}, IndexError),
    "lowest int64 index": (x[i], {i: -(2**63)}, IndexError),
    "int8 index": (x[indices.astype("int8")], {indices: [3]}, IndexError),
    "constant index": (x[2], {x: [1.0]}, IndexError),
    "constant index vector": (x[[0, -3]], {x: [1.0, 2]}, IndexError),
    "index into empty axis": (x[indices], {x: []}, IndexError),
    "index vector": (x[indices], {indices: [0, 3]}, IndexError),
    "index matrix": (x[rows], {rows: [[0, -4]]}, IndexError),
    "second axis": (A[1:, i], {i: 3}, IndexError),
    "labels": (A[pt.arange(3), indices], {indices: [1, 2, 3]}, IndexError),
    "mismatched indices": (A[pt.arange(3), indices], {indices: [1, 2]}, IndexError),
    "set scalar": (x[i].set(0), {i: 3}, IndexError),
    "inc scalar": (x[i].inc(1), {i: -4}, IndexError),
    "set constant": (x[2].set(0), {x: [1.0]}, IndexError),
    "set vector": (x[indices].set(y), {indices: [0, 1, 3]}, IndexError),
    "inc vector": (x[indices].inc(y), {indices: [0, 1, -4]}, IndexError),
    "gradient of index": (pytensor.grad(x[indices].sum(), x), {indices: [3]}, IndexError),
    "mask length": (x[y > 4].set(0), {y: [5.0]}, IndexError),
    "masked sum": (x[y > 4].sum(), {y: [5.0]}, IndexError),
    "batched index": (
        pt.vectorize(lambda row, k: row[k], "(n),()->()")(A, indices),
        {indices: [0, 3, 0]},
        IndexError,
    ),
    "index in scan": (build_scan(lambda k, s: s + x[k], indices), {indices: [0, 3, 0]}, IndexError),
    "index in nested scan": (
        build_scan(lambda row, t: t + build_scan(lambda k, s: s + x[k], row), rows),
        {rows: [[0, 0], [3, 0], [0, 0]]},
        IndexError,
    ),
    "assertion before index in scan": (
        build_scan(lambda k, s: assert_positive(s + x[k]), indices),
        {x: [-1.0], indices: [0, 3]},
        ZeroDivisionError,
    ),
    # With the valid arguments, the branch that is not taken would fail.
    "index in then branch": (ifelse(i > 0, x[i - 9], x[i]), {i: 1}, IndexError),
    "index in else branch": (ifelse(i < 0, x[i], x[i + 9]), {i: 1}, IndexError),
    "constant index in branch": (ifelse(i > 0, x[9], x[0]), {i: 1}, IndexError),
    "branch on shape": (ifelse(x.size < 3, x[9], x[0]), {x: [1.0]}, IndexError),
    "assertion in branch": (ifelse(i > 0, assert_positive(-x), x), {i: 1}, ZeroDivisionError),
    "broadcast in branch": (ifelse(i > 0, x + y[:1], x), {i: 1}, ValueError),
    "branch in scan": (
        build_scan(lambda k, s: s + ifelse(k > 2, x[k * 9], x[0]), indices),
        {indices: [0, 3]},
        IndexError,
    ),
    "assertion": (Assert("negative")(x, (x > 0).all()), {x: [-1.0]}, AssertionError),
    "assertion on shape": (Assert("short")(x, x.size > 2), {x: [1.0]}, AssertionError),
    "second condition": (Assert("large")(x, i < 9, i < 0), {i: 1}, AssertionError),
    "custom exception": (assert_positive(x), {x: [0.0]}, ZeroDivisionError),
    "specify_shape": (pt.specify_shape(x, 3), {x: [1.0]}, AssertionError),
    "specify_shape by argument": (pt.specify_shape(x, -i), {i: -2}, AssertionError),
    "elementwise broadcast": (x + y, {y: [1.0]}, ValueError),
    "elementwise mismatch": (x + y, {y: [1.0, 2]}, ValueError),
    "alloc broadcast": (pt.alloc(x, 2, 3), {x: [1.0]}, ValueError),
    "slice broadcast": (x[:].set(y), {y: [1.0]}, ValueError),
    "index vector broadcast": (x[indices].inc(y), {y: [1.0]}, ValueError),
    "batch broadcast": (
        A[:, None] @ pt.stack([x, y, x])[-3:, :, None],
        {A: [[1.0] * 3]},
        ValueError,
    ),
    "matmul mismatch": (A @ x, {x: [1.0, 2]}, ValueError),
    "reshape mismatch": (x.reshape((3, 1)), {x: [1.0, 2]}, ValueError),
    "join mismatch": (pt.concatenate([A, x[None]]), {x: [1.0, 2]}, ValueError),
    "split mismatch": (pt.split(x, [1, 2], n_splits=2)[0], {x: [1.0, 2]}, ValueError),
    "maximum of empty": (x.max(), {x: []}, ValueError),
    "argmax of empty": (x.argmax(), {x: []}, ValueError),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("create_mode", [fast_mode, jax_mode], ids=["fast", "jax"])
def test_error_type_and_no_update(create_mode, name):
    output, invalid_arguments, error_type = CASES[name]
    call_count = pytensor.shared(np.zeros(2))
    updates = [(call_count, call_count + 1)]
    function = pytensor.function(
        list(VALID_ARGUMENTS), output, create_mode(), updates, on_unused_input="ignore"
    )
    function(*VALID_ARGUMENTS.values())
    with pytest.raises(error_type):
        function(*(VALID_ARGUMENTS | invalid_arguments).values())
    assert call_count.get_value().tolist() == [1, 1]
    function(*VALID_ARGUMENTS.values())
    assert call_count.get_value().tolist() == [2, 2]
