"""Programs: lazy branches, constant folding, and the nodes that fall back to Python."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor import ifelse
from pytensor.graph import Op

from symbolic import describe_plan, fast_mode


def test_branch_runs_only_when_taken(monkeypatch):
    t = pytensor.shared(0)
    C = pytensor.shared(np.eye(3))
    Q = pytensor.shared(np.eye(3))
    L = pytensor.shared(np.ones(3))
    new_C = 0.9 * C + pt.diag(pt.arange(3.0))
    eigenvalues, eigenvectors = pt.linalg.eigh(new_C + 1e-3)
    is_due = pt.eq(t % 20, 0)
    updates = {
        t: t + 1,
        C: new_C,
        Q: ifelse(is_due, abs(eigenvectors), Q),
        L: ifelse(is_due, eigenvalues + new_C.sum(), L),
    }

    eigh_class = type(eigenvalues.owner.op.core_op)
    perform = eigh_class.perform
    call_count = 0

    def perform_and_count(*arguments):
        nonlocal call_count
        call_count += 1
        perform(*arguments)

    monkeypatch.setattr(eigh_class, "perform", perform_and_count)
    step = pytensor.function([], updates=updates, mode=fast_mode())
    for _ in range(41):
        step()
    assert call_count == 3
    expected = np.linalg.eigh(C.get_value() + 1e-3)
    assert_allclose(L.get_value(), expected.eigenvalues + C.get_value().sum())
    assert_allclose(Q.get_value(), abs(expected.eigenvectors))


def test_nested_and_chained_branches_with_gradients():
    x = pt.dvector()
    a, b, i = pt.lscalars(3)
    first = ifelse(a, ifelse(b, x * x[i], pt.ones_like(x)), x)
    second, third = ifelse(a, [first + 1, x], [first**2, first])
    # x[9] would raise an IndexError if its branch ran.
    assert_allclose(third.eval({x: [2.0], a: 0, b: 1, i: 9}, mode=fast_mode()), 2)

    outputs = [first, second, third, pytensor.grad((second * third).sum(), x)]
    function = pytensor.function([x, a, b, i], outputs, mode=fast_mode())
    reference = pytensor.function([x, a, b, i], outputs, mode="FAST_COMPILE")
    for values in (0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 1):
        assert_allclose(function([2.0, 3.0], *values), reference([2.0, 3.0], *values))


def test_expensive_constants_are_folded_and_returned_as_copies():
    x = pt.dvector()
    inverse = pt.linalg.inv(2 * pt.eye(3))
    function = pytensor.function([x], [(inverse @ inverse).sum(0) * x, inverse], mode=fast_mode())
    plan = describe_plan(function, np.ones(3))
    assert "Python" not in plan
    assert "matmul" not in plan
    function(np.ones(3))[1][:] = 0
    assert [result.sum() for result in function(np.ones(3))] == [0.75, 1.5]


class ReturnValue(Op):
    """An Op whose `perform` returns `value`, whether or not that fits its output type."""

    itypes = (pt.dvector,)
    otypes = (pt.bvector,)

    def __init__(self, value):
        self.value = value

    def perform(self, node, inputs, outputs):
        outputs[0][0] = self.value


def test_fallback_output_is_validated():
    def double_value(value):
        x = pt.dvector()
        return (ReturnValue(value)(x) * 2).eval({x: [0.0]}, mode=fast_mode())

    assert_array_equal(double_value([1.0, 3.0]), np.int8([2, 6]), strict=True)
    for invalid_value in [1, 300], [0.5], [1j]:
        with pytest.raises(ValueError, match="output dtype, int8, can't represent"):
            double_value(np.array(invalid_value))
    with pytest.raises(ValueError, match=r"returned shape \(1, 1\); expected ndim=1"):
        double_value(np.ones((1, 1), "int8"))


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_singular_solve_returns_nan_with_shape_of_b(shape):
    A = pt.dmatrix()
    b = pt.tensor(shape=[None] * len(shape))
    output = b - pt.linalg.solve(A, b)
    actual = output.eval({A: np.ones((2, 2)), b: np.ones(shape)}, mode=fast_mode())
    assert_array_equal(actual, np.full(shape, np.nan), strict=True)


def test_float16_falls_back_to_python():
    x = pt.vector(dtype="float16")
    assert (x.astype("float32") * 2).eval({x: np.ones(1, "float16")}, mode=fast_mode()) == [2]
