"""Updates of shared variables are atomic, and never write to read-only or aliased memory."""

import gc
import signal

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal
from pytensor.raise_op import Assert

from symbolic import fast_mode

# Each graph succeeds for n = 1 and fails for n = 7, where x has length 3.
FAILING_GRAPHS = {
    "index": lambda x, n: x[n],
    "assertion": lambda x, n: Assert()(x, n < 3),
    "shape": lambda x, n: x + pt.arange(n + 2),
    "fallback node": lambda x, n: pt.repeat(x, 1 - n),
    "loop": lambda x, n: pytensor.scan(lambda i: x[i], pt.stack([0, n]), return_updates=False),
    "branch": lambda x, n: pytensor.ifelse(n > 0, x[n], x[0]),
}


class StepCounters:
    """Shared variables that count steps through each kind of update."""

    def __init__(self):
        self.scalar = pytensor.shared(0)
        self.parallel = pytensor.shared(np.zeros(40_000))
        self.resized = pytensor.shared(np.zeros(0))
        self.fallback = pytensor.shared(np.zeros(3))
        self.updates = {
            self.scalar: self.scalar + 1,
            self.parallel: self.parallel + 1,
            self.resized: pt.ones(self.resized.shape[0] % 2 + 1),
            self.fallback: pt.sort(self.fallback + 1),
        }

    def get_step_count(self):
        """Return the number of steps, after asserting that all counters agree on it."""
        count = int(self.scalar.get_value())
        assert len(self.resized.get_value()) == ((count - 1) % 2 + 1 if count else 0)
        assert (self.parallel.get_value() == count).all()
        assert (self.fallback.get_value() == count).all()
        return count


@pytest.mark.parametrize("name", FAILING_GRAPHS)
def test_failed_call_updates_nothing(name):
    counters = StepCounters()
    x = pt.dvector()
    n = pt.lscalar()
    # The failing node depends on a new state value, so it runs after that is computed.
    output = FAILING_GRAPHS[name](x + counters.updates[counters.scalar], n)
    step = pytensor.function([x, n], output, fast_mode(), counters.updates)
    step(np.ones(3), 1)
    with pytest.raises((IndexError, AssertionError, ValueError)):
        step(np.ones(3), 7)
    assert counters.get_step_count() == 1
    step(np.ones(3), 1)
    assert counters.get_step_count() == 2


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="The platform has no setitimer.")
def test_interrupted_call_updates_all_or_nothing():
    counters = StepCounters()
    step = pytensor.function([], updates=counters.updates, mode=fast_mode())
    for _ in range(3):
        step()
    gc.disable()  # a finaliser would swallow the KeyboardInterrupt
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 3e-4, 300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    step()
            assert counters.get_step_count() >= 3
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
        gc.enable()


@pytest.mark.parametrize("update", [lambda w: w[[0, 0]].inc(1), lambda w: w[w < 2].inc(2)])
def test_read_only_memory_mapped_state(tmp_path, update):
    path = tmp_path / "w.npy"
    np.save(path, np.array([1.0, 5]))
    w = pytensor.shared(np.load(path, mmap_mode="r"), borrow=True)
    pytensor.function([], updates={w: update(w)}, mode=fast_mode())()
    assert w.get_value().tolist() == [3, 5]
    assert np.load(path).tolist() == [1, 5]


def test_state_with_zero_stride_is_not_updated_in_place():
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(1), shape=(3,), strides=(0,))
    w = pytensor.shared(overlapping, borrow=True)
    pytensor.function([], updates={w: w + np.arange(3.0)}, mode=fast_mode())()
    assert w.get_value().tolist() == [0, 1, 2]


def test_aliased_states_and_arguments():
    memory = np.arange(4.0)
    a = pytensor.shared(memory, borrow=True)
    b = pytensor.shared(memory, borrow=True)
    x = pt.dvector()
    step = pytensor.function([x], a, updates=[(a, a * 2), (b, b + x[::-1])], mode=fast_mode())
    assert step(np.zeros(4)).tolist() == b.get_value().tolist() == [0, 1, 2, 3]
    for _ in range(2):
        old_a = a.get_value()
        old_b = b.get_value()
        assert_array_equal(step(a.get_value(borrow=True)), old_a)
        assert_array_equal(b.get_value(), old_b + old_a[::-1])


def test_outputs_are_not_aliased_and_read_only_state_is_copied():
    read_only = np.ones(3)
    read_only.flags.writeable = False
    state = pytensor.shared(read_only, borrow=True)
    x = pt.dvector()
    outputs = [x * 2, x, state**2, x.shape, pt.ones(3)]
    step = pytensor.function([x], outputs, updates=[(state, state + 1)], mode=fast_mode())
    argument = np.ones(3)
    first_results = step(argument)
    for result in first_results:
        result *= 0
    assert [result.sum() for result in step(argument)] == [6, 3, 12, 3, 3]
    assert not any(result.any() for result in first_results)
    assert read_only.sum() == 3
    assert state.get_value().sum() == 9


def test_copy_with_delete_updates():
    w = pytensor.shared(np.ones(3))
    step = pytensor.function([], (w * w).sum(), updates={w: w * 2}, mode=fast_mode())
    assert step.copy(delete_updates=True)() == 3
    assert w.get_value().sum() == 3


def test_denormals_are_flushed_in_state_but_not_in_output():
    w = pytensor.shared(np.ones(3, "float32"))
    x = pt.fvector()
    step = pytensor.function([x], (w * x).max(), updates={w: w * x}, mode=fast_mode())
    assert step(np.full(3, 1e-40, "float32")) == np.float32(1e-40)
    assert not w.get_value().any()
