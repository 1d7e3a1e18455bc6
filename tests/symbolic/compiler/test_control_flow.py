"""Seeded random programs with nested branches and loops, against the same programs in NumPy.

For a larger sample, run

    DESCENT_TEST_SEEDS="0 400" pytest tests/symbolic/compiler/test_control_flow.py
"""

import os
import signal

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor import ifelse
from pytensor.scan import until

from symbolic import describe_plan, fast_mode

pytestmark = pytest.mark.usefixtures("fast_graph_construction", "python_default_mode")

SEEDS = range(*map(int, os.environ.get("DESCENT_TEST_SEEDS", "0 10").split()))
SIZES = 1, 3, 20, 3, 130
MAX_STEPS = 4
FLAG_COUNT = 4


class Eager:
    """Control flow on NumPy arrays."""

    xp = np

    def branch(self, condition, then, otherwise):
        return then() if condition else otherwise()

    def loop(self, step, initial, should_stop, uses_all_steps):
        states = [initial]
        for t in range(MAX_STEPS):
            states.append(step(states[-1], t))
            if should_stop and should_stop(states[-1], t):
                break
        return np.mean(states[1:], axis=0) if uses_all_steps else states[-1]


class Symbolic:
    """The same control flow in a graph."""

    xp = pt

    def branch(self, condition, then, otherwise):
        return ifelse(condition, then(), otherwise())

    def loop(self, step, initial, should_stop, uses_all_steps):
        def run_step(t, state):
            state = step(state, t)
            return (state, until(should_stop(state, t))) if should_stop else state

        states = pytensor.scan(run_step, pt.arange(MAX_STEPS), initial, return_updates=False)
        return states.mean(axis=0) if uses_all_steps else states[-1]


def evaluate_expression(flow, seed, depth, values, flags):
    """Evaluate the random expression `seed` of the square matrices `values` and integer `flags`."""
    rng = np.random.default_rng(seed)
    xp = flow.xp
    a, b = (values[i] for i in rng.integers(len(values), size=2))
    flag = flags[rng.integers(len(flags))]
    first_seed, second_seed = rng.integers(2**32, size=2)

    def evaluate(seed, values=values, flags=flags):
        return evaluate_expression(flow, seed, depth - 1, values, flags)

    def run_branch(condition):
        return flow.branch(condition, lambda: evaluate(first_seed), lambda: evaluate(second_seed))

    def run_loop(should_stop, uses_all_steps):
        def step(state, t):
            return xp.sin(evaluate(first_seed, [state, state.T, a], [t, flag]) + state @ b / b.size)

        return flow.loop(step, a, should_stop, uses_all_steps)

    def take_other_shape():
        rows = flow.branch(flag % 2, lambda: a[:1] * 2, lambda: xp.concatenate([a, b]))
        return b + rows.mean()

    leaves = [
        lambda: a,
        lambda: b.T,
        lambda: xp.tanh(a @ b),
        lambda: a * b[::-1] + 0.3,
        lambda: xp.zeros_like(a) + b.max(axis=0),
        lambda: flow.branch(flag < 1, lambda: a + b[flag], lambda: a),  # b[flag] can be invalid
    ]
    compounds = [
        lambda: run_branch(flag % 2),
        lambda: run_branch(xp.sin(1000 * a.mean() + 1) > 0),
        lambda: run_branch(a.shape[0] > 2),
        lambda: flow.branch(flag > 1, lambda: evaluate(first_seed), lambda: a),
        lambda: evaluate(first_seed, [evaluate(second_seed), a]),
        lambda: run_loop(None, uses_all_steps=False),
        lambda: run_loop(lambda state, t: t >= flag, uses_all_steps=False),
        lambda: run_loop(lambda state, t: state[0, 0] > 0.1, uses_all_steps=seed % 2),
        lambda: flow.branch(flag > 2, lambda: xp.sort(a, axis=0), lambda: evaluate(first_seed)),
        take_other_shape,
    ]
    choices = compounds if depth else leaves
    return choices[rng.integers(len(choices))]()


def take_step(flow, seed, states, flags):
    """Return an output and the new `states`, some of which change only under a condition."""
    flags = [flags[i] for i in range(FLAG_COUNT)]

    def evaluate(index, depth):
        return evaluate_expression(flow, 10 * seed + index, depth, states, flags)

    new_states = [
        flow.xp.tanh(evaluate(1, depth=2)),
        flow.branch(flags[0] % 2, lambda: evaluate(2, depth=1), lambda: states[1]),
        flow.branch(flags[0] % 2, lambda: states[2], lambda: evaluate(3, depth=0)),
    ]
    return evaluate(0, depth=2) + new_states[1 + seed % 2], new_states


@pytest.mark.parametrize("seed", SEEDS)
def test_random_control_flow_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    size = SIZES[seed % len(SIZES)]
    arrays = [rng.normal(0, size**-0.5, (size, size)).copy(order=order) for order in "CCF"]
    states = [pytensor.shared(array) for array in arrays]
    flags = pt.lvector()
    output, new_states = take_step(Symbolic(), seed, states, flags)
    updates = list(zip(states, new_states, strict=True))
    step = pytensor.function([flags], output, fast_mode(), updates)
    for flag_values in rng.integers(4, size=(6, FLAG_COUNT)):
        arrays = [state.get_value() for state in states]
        expected_output, expected_states = take_step(Eager(), seed, arrays, flag_values)
        assert_allclose(step(flag_values), expected_output, rtol=1e-7, atol=1e-9, strict=True)
        for state, expected in zip(states, expected_states, strict=True):
            assert_allclose(state.get_value(), expected, rtol=1e-7, atol=1e-9, strict=True)


def test_conditional_update_is_in_place_and_reads_old_values():
    is_due, a, b = map(pytensor.shared, [np.array(True), np.arange(3.0), np.ones(3)])
    updates = {is_due: ~is_due, a: ifelse(is_due, b, a), b: ifelse(is_due, a * 2, b)}
    step = pytensor.function([], updates=updates, mode=fast_mode())
    memory = a.get_value(borrow=True)
    history = []
    for _ in range(3):
        step()
        history.append([a.get_value().tolist(), b.get_value().tolist()])
    assert history == [[[1, 1, 1], [0, 2, 4]]] * 2 + [[[0, 2, 4], [2, 2, 2]]]
    assert a.get_value(borrow=True) is memory
    assert "Python" not in describe_plan(step)


def test_branch_with_python_node_is_native_unless_taken():
    x, n = pt.dvector(), pt.lscalar()
    # x[4] is out of bounds for the value of the branch that has kernels.
    function = pytensor.function([x, n], ifelse(n > 0, pt.repeat(x, n), x + 1)[n + 1], fast_mode())
    values = np.array([5.0, 7])
    assert [function(values, count) for count in (0, 3, 0)] == [8, 7, 8]
    assert "Python" not in describe_plan(function, values, 0)
    assert "Python" in describe_plan(function, values, 3)
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        function(values, 1)


@pytest.mark.parametrize("uses_all_steps", [False, True])
@pytest.mark.parametrize("has_python_node", [False, True])
def test_until_with_two_taps(uses_all_steps, has_python_node):
    limit, n = pt.lscalars(2)

    def add_terms(a, b):
        total = pt.cumsum(pt.stack([a, b]))[1] if has_python_node else a + b
        return [total, -total], until(total >= limit)

    initial = {"initial": pt.constant([1, 1], dtype="int64"), "taps": [-2, -1]}
    traces = pytensor.scan(add_terms, None, [initial, None], n_steps=n, return_updates=False)
    outputs = traces if uses_all_steps else [trace[-1] for trace in traces]
    function = pytensor.function([limit, n], outputs, fast_mode())
    fibonacci = np.array([2, 3, 5, 8, 13])
    for arguments, count in {(0, 5): 1, (3, 5): 2, (4, 5): 3, (99, 5): 5, (99, 2): 2}.items():
        expected = fibonacci[:count] if uses_all_steps else fibonacci[count - 1]
        assert_array_equal(function(*arguments), [expected, -expected], strict=True)
    plan = describe_plan(function, 4, 5)
    assert ("Python" in plan) == (uses_all_steps or has_python_node)
    assert ("begin, 5 iterations" in plan) != has_python_node


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="The platform has no setitimer.")
def test_keyboard_interrupt_aborts_until_loop_without_updates():
    limit = pt.dscalar()
    total, call_count = pytensor.shared(0.0), pytensor.shared(0)
    totals = pytensor.scan(
        lambda x: (x + 1, until(x >= limit)), None, total, n_steps=2**50, return_updates=False
    )
    updates = {total: totals[-1], call_count: call_count + 1}
    step = pytensor.function([limit], updates=updates, mode=fast_mode())
    step(3)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            step(np.inf)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert (total.get_value(), call_count.get_value()) == (4, 1)
