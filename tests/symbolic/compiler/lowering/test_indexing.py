"""Indexing and subtensor updates, against NumPy."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal

from symbolic import describe_plan, fast_mode

SHAPES = [(30,), (7, 19), (5, 4, 33), (3, 21, 2, 5), (120, 150)]
INDEX_SHAPES = [(), (4,), (2, 3), (0,), (20,)]


def sample_index(rng, shape):
    """Return an index of slices, scalars and arrays, some of them evenly spaced or repeating."""
    index_shape = INDEX_SHAPES[rng.integers(len(INDEX_SHAPES))]
    positions = np.arange(np.prod(index_shape, dtype=int)).reshape(index_shape)
    index = []
    for length in shape[: rng.integers(1, len(shape) + 1)]:
        regular_indices = positions // rng.integers(1, 3) % length
        choices = [
            slice(None),
            slice(rng.integers(-3, 3), None, rng.choice([-2, -1, 1, 2])),
            np.array(rng.integers(-length, length)),
            rng.integers(-length, length, index_shape).astype(rng.choice(["int16", "int64"])),
            rng.integers(length, size=index_shape[-1:]).astype("uint8"),
            regular_indices,
        ]
        index.append(choices[rng.integers(len(choices))])
    return tuple(index)


def create_variable_like(array):
    return pt.tensor(dtype=array.dtype, shape=[None] * array.ndim)


@pytest.mark.parametrize("seed", range(4))
def test_random_constant_and_runtime_indices(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        shape = SHAPES[rng.integers(len(SHAPES))]
        x = rng.integers(99, size=shape).astype("float32").copy(order=rng.choice(["C", "F"]))
        index = sample_index(rng, shape)
        y = rng.integers(9, size=x[index].shape[rng.integers(2) :]).astype("float32")

        X = create_variable_like(x)
        Y = create_variable_like(y)
        arguments = {X: x, Y: y}
        entries = []
        for entry in index:
            if type(entry) is not slice and rng.random() < 0.6:
                entries.append(create_variable_like(entry))
                arguments[entries[-1]] = entry
            else:
                entries.append(entry)
        i = tuple(entries)
        state = pytensor.shared(x)
        outputs = [X[i] * 2, X[i].set(Y), X[i].inc(Y), X + X.zeros_like()[i].inc(Y)[i].inc(1)]
        updates = {state: state[i].inc(Y)}
        function = pytensor.function(
            list(arguments), outputs, fast_mode(), updates, on_unused_input="ignore"
        )
        assert all(statement.node is None for statement in function.vm.program.statements)
        results = [*function(*arguments.values()), state.get_value()]

        after_set, after_inc, after_two_incs = (x.copy() for _ in range(3))
        after_set[index] = y
        np.add.at(after_inc, index, np.broadcast_to(y, x[index].shape))
        np.add.at(after_two_incs, index, np.broadcast_to(y + 1, x[index].shape))
        expected_results = [x[index] * 2, after_set, after_inc, after_two_incs, after_inc]
        for actual, expected in zip(results, expected_results, strict=True):
            assert_array_equal(actual, expected, err_msg=str(index), strict=True)


def test_row_update_does_not_copy_state():
    table = pytensor.shared(np.zeros((5000, 7)))
    t = pytensor.shared(0)
    updates = [(t, t + 1), (table, table[t].set(table[t - 1] + t))]
    step = pytensor.function([], updates=updates, mode=fast_mode())
    for _ in range(4):
        step()
    assert_array_equal(table.get_value()[:5, 0], [0, 1, 3, 6, 0])
    assert "5000" not in describe_plan(step)


def test_runtime_slice_update_does_not_copy_state():
    expected = np.zeros((5000, 2))
    table = pytensor.shared(expected)
    i, j = pt.lscalars(2)
    step = pytensor.function([i, j], updates={table: table[i:j:2].inc([1, 2])}, mode=fast_mode())
    for start, stop in (0, 5), (-3, 9999), (7, 2), (2, -4990):
        step(start, stop)
        expected[start:stop:2] += [1, 2]
    assert_array_equal(table.get_value(), expected)
    assert "5000" not in describe_plan(step, 0, 5)


def test_index_error_message():
    x = pt.dmatrix()
    indices = pt.lvector()
    function = pytensor.function([x, indices], x[:, indices], mode=fast_mode())
    for index in 3, -4, -(2**63) + 1:
        message = f"index {index} is out of bounds for axis 1 with size 3"
        with pytest.raises(IndexError, match=message):
            function(np.ones((2, 3)), [0, index])
    with pytest.raises(IndexError):
        function(np.ones((2, 3)), [-(2**63)])


@pytest.mark.parametrize("invalid_index", [3, -4, 2_000_000_000])
def test_index_error_leaves_state_unchanged(invalid_index):
    w = pytensor.shared(np.ones((3, 3)))
    index = pt.lscalar()
    indices = pt.lvector()
    cases = [(pytensor.scan(lambda i: w[i], indices, return_updates=False), w - 1)]
    for gather in w[index], w[indices], w[pt.arange(2), indices], w[pt.constant(invalid_index)]:
        new_w = w - pytensor.grad(gather.sum(), w)
        cases += [(gather, new_w), (gather.sum(), new_w)]
    for output, new_w in cases:
        step = pytensor.function(
            [index, indices], output, fast_mode(), {w: new_w}, on_unused_input="ignore"
        )
        with pytest.raises(IndexError):
            step(invalid_index, [0, invalid_index])
        assert_array_equal(w.get_value(), 1)
