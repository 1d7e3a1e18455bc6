"""Scans, as native loops and as Python loops, against the same recurrences unrolled."""

import functools
import re
import tracemalloc

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.compile import Mode
from pytensor.scan.utils import until

from symbolic import Rop, describe_plan, fast_mode

REFERENCE_MODE = Mode(linker="py", optimizer=None)
STEP_COUNT = 5

scan = functools.partial(pytensor.scan, return_updates=False)


def unroll_scan(step, xs, initial_states):
    """Return the outputs of a scan whose states have taps [-2, -1], as an unrolled graph."""
    histories = [[initial[0], initial[1]] for initial in initial_states]
    for t in range(STEP_COUNT):
        taps = [state for history in histories for state in history[-2:]]
        for history, new_state in zip(histories, step(xs[t], *taps), strict=True):
            history.append(new_state)
    return [pt.stack(history[2:]) for history in histories]


# Step functions of the weights W and U, the input x, and the states a and b at t − 2 and t − 1.
CELLS = {
    "matmuls": lambda W, U, x, a2, a, b2, b: [pt.tanh(x @ W + a @ U), b + a @ W.T],
    "taps": lambda W, U, x, a2, a, b2, b: [pt.tanh(a2 @ U + x) - b2, a * b],
    "swap": lambda W, U, x, a2, a, b2, b: [b, a + x * W[0]],
    "gates": lambda W, U, x, a2, a, b2, b: [
        pt.sigmoid(pt.concatenate([a @ U, x], 1)[:, 2:6] + b) * b2,
        pt.tanh((pt.tanh(W) @ (a * x).T).T),
    ],
    "indices": lambda W, U, x, a2, a, b2, b: [a + W[x.argmax(1)], b[::-1] * x.mean()],
    "fallback": lambda W, U, x, a2, a, b2, b: [pt.cumsum(a @ U, 1) / 9 + x, pt.tanh(b * a)],
}


@pytest.mark.parametrize("used_steps", ["all", "last"])
@pytest.mark.parametrize("name", CELLS)
def test_values_gradients_and_hessian_products(name, used_steps):
    xs, a, b = pt.dtensor3s("xs", "a", "b")
    W, U = pt.dmatrices("W", "U")
    inputs = [xs, a, b, W, U]
    step = functools.partial(CELLS[name], W, U)

    def build_outputs(traces):
        states = [trace if used_steps == "all" else trace[-1] for trace in traces]
        cost = sum((state**2).sum() for state in states)
        gradients = pytensor.grad(cost, inputs, disconnected_inputs="ignore")
        return [*states, *gradients, *Rop(gradients[-2:], [W, U], [U, W])]

    traces = scan(step, xs, [{"initial": initial, "taps": [-2, -1]} for initial in (a, b)])
    function = pytensor.function(inputs, build_outputs(traces), fast_mode())
    unrolled_outputs = build_outputs(unroll_scan(step, xs, [a, b]))
    reference = pytensor.function(inputs, unrolled_outputs, REFERENCE_MODE)

    rng = np.random.default_rng(0)
    shapes = (STEP_COUNT, 3, 4), (2, 3, 4), (2, 3, 4), (4, 4), (4, 4)
    values = [rng.normal(size=shape) for shape in shapes]
    for actual, expected in zip(function(*values), reference(*values), strict=True):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-11, strict=True)
    has_fallback_node = any(statement.node for statement in function.vm.program.statements)
    assert has_fallback_node == (name == "fallback")


def test_rnn_keeps_one_matmul_in_each_loop():
    xs = pt.dtensor3()
    initial_state, W, U = pt.dmatrices(3)
    inputs = [xs, initial_state, W, U]
    states = scan(lambda x, h: pt.sigmoid(x @ W + h @ U), xs, [initial_state])
    function = pytensor.function(inputs, pytensor.grad(states.sum(), inputs), fast_mode())
    rng = np.random.default_rng(1)
    values = [rng.normal(size=shape) for shape in [(6, 3, 4), (3, 5), (4, 5), (5, 5)]]

    plan = describe_plan(function, *values)
    loop_bodies = re.findall(r"loop +begin(.*?)loop +end", plan, re.DOTALL)
    assert [body.count("matmul") for body in loop_bodies] == [1, 1]
    assert plan.count("matmul") == 6  # the others are x·W, and the gradients of xs, W and U

    unrolled = [initial_state]
    for t in range(6):
        unrolled.append(pt.sigmoid(xs[t] @ W + unrolled[-1] @ U))
    gradients = pytensor.grad(sum(unrolled[1:]).sum(), inputs)
    reference = pytensor.function(inputs, gradients, REFERENCE_MODE)
    for actual, expected in zip(function(*values), reference(*values), strict=True):
        assert_allclose(actual, expected, rtol=1e-10)


def test_summed_matmul_stays_in_loop_if_its_total_is_read():
    xs = pt.dtensor3()
    initial_total = pt.dmatrix()
    totals, doubled = scan(lambda x, total: [total + x @ x.T, 2 * total], xs, [initial_total, None])
    function = pytensor.function([xs, initial_total], [totals[-1], doubled], fast_mode())
    x = np.random.default_rng(2).normal(size=(4, 3, 3))
    actual_total, actual_doubled = function(x, np.eye(3))
    expected_totals = np.eye(3) + np.cumsum(x @ x.swapaxes(1, 2), axis=0)
    assert_allclose(actual_total, expected_totals[-1])
    assert_allclose(actual_doubled, [2 * np.eye(3), *(2 * expected_totals[:-1])])


def test_nested_scan_with_step_count_argument():
    def add_cube(row, total):
        return total + scan(lambda power: power * row, None, [pt.ones_like(row)], n_steps=3)[-1]

    M = pt.dmatrix()
    n = pt.lscalar()
    totals = scan(add_cube, M, [pt.zeros_like(M[0])], n_steps=n)
    function = pytensor.function([M, n], totals, fast_mode())
    matrix = np.arange(8.0).reshape(4, 2)
    for step_count in 1, 4, 0, 2:
        expected = np.cumsum(matrix[:step_count] ** 3, axis=0)
        assert_array_equal(function(matrix, step_count), expected)
    assert "Python" not in describe_plan(function, matrix, 3)
    with pytest.raises(ValueError, match=r"\b5\b"):
        function(matrix, 5)
    with pytest.raises(IndexError):
        totals[-1].eval({M: matrix, n: 0}, mode=fast_mode())


def test_matmuls_in_nested_scans_with_gradients():
    xs = pt.dtensor3()
    initial_state, U = pt.dmatrices(2)
    inputs = [xs, initial_state, U]
    rng = np.random.default_rng(3)
    values = [rng.normal(size=shape) for shape in [(3, 2, 4), (2, 4), (4, 4)]]

    def run_inner_step(g, x, h):
        return pt.tanh(g @ U + h @ U.T + x @ U)

    def run_outer_step(x, h):
        return scan(run_inner_step, None, [h], non_sequences=[x, h], n_steps=2)[-1]

    def evaluate_with_gradients(cost, mode):
        return pytensor.function(inputs, [cost, *pytensor.grad(cost, inputs)], mode)(*values)

    h = initial_state
    for t in range(3):
        h = run_inner_step(run_inner_step(h, xs[t], h), xs[t], h)
    expected_results = evaluate_with_gradients(h.sum(), REFERENCE_MODE)
    cost = scan(run_outer_step, xs, [initial_state])[-1].sum()
    results = evaluate_with_gradients(cost, fast_mode())
    for actual, expected in zip(results, expected_results, strict=True):
        assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("has_until", [False, True])
def test_unused_steps_take_no_memory(has_until):
    def run_step(state):
        state = state / 2 + 1
        return (state, until(state[0] > 3)) if has_until else state

    x = pt.dvector()
    n = pt.lscalar()
    function = pytensor.function([x, n], scan(run_step, None, [x], n_steps=n)[-1], fast_mode())
    assert_array_equal(function(np.zeros(5000), 2), 1.5)
    tracemalloc.start()
    result = function(np.zeros(5000), 2000)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(result, 2)
    assert peak_bytes < 2e6  # storing every step would take 80 MB


@pytest.mark.parametrize("tap_count", [1, 2])
def test_gradient_of_scan_with_until(tap_count):
    v = pt.dvector()
    w = pt.dscalar()

    def run_step(item, *totals):
        total = totals[-1] + w * item
        return total, until(total > 5)

    initial = {"initial": pt.zeros(2), "taps": [-2, -1]} if tap_count == 2 else pt.zeros(())
    totals = scan(run_step, v, [initial])
    outputs = [totals, *pytensor.grad(totals.sum(), [v, w])]
    results = pytensor.function([v, w], outputs, fast_mode())(np.arange(1.0, 7), 1)
    assert [result.tolist() for result in results] == [[1, 3, 6], [3, 2, 1, 0, 0, 0], 10]


def test_zero_steps_leave_generator_unchanged():
    generator = pytensor.shared(np.random.default_rng(1))
    n = pt.lscalar()
    final_generator, random_walk = scan(
        lambda rng, position: pt.random.normal(position, rng=rng, return_next_rng=True),
        outputs_info=[generator, pt.zeros(())],
        n_steps=n,
    )
    function = pytensor.function([n], random_walk, fast_mode(), {generator: final_generator})
    assert function(0).shape == (0,)
    assert_allclose(function(2), np.random.default_rng(1).normal(size=2).cumsum())


def test_step_returns_constant():
    x = pt.dvector()
    sevens = scan(lambda item: pt.constant(7.0), x)
    assert_array_equal(sevens.eval({x: [1.0, 2]}, mode=fast_mode()), [7, 7])


def test_step_must_preserve_state_shape():
    x = pt.dvector()
    states = scan(lambda state: state[1:], None, [x], n_steps=2)
    with pytest.raises(ValueError, match=r"shape \(2,\) for a state of shape \(3,\)"):
        states.eval({x: np.ones(3)}, mode=fast_mode())
