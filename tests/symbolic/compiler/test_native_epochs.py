"""Epochs whose steps run in one native call, and calls that skip PyTensor's validation."""

import pickle
import signal
import weakref

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_array_equal

from symbolic import fast_mode
from symbolic.compiler.epochs import build_epoch_function
from symbolic.compiler.runtime.plan import Plan


class LabelCounter:
    """A step that counts labels, and sorts the counts in Python at every 50th step."""

    def __init__(self):
        self.counts = pytensor.shared(np.zeros(5, "float32"))
        self.t = pytensor.shared(np.array(0, "int16"))
        labels, weight = pt.lvector(), pt.fscalar()
        counts = self.counts[labels].inc(weight)
        counts = pytensor.ifelse(pt.eq(self.t % 50, 49), pt.sort(counts), counts)
        updates = {self.counts: counts, self.t: self.t + np.int16(1)}
        self.step = pytensor.function([labels, weight], self.counts[0], fast_mode(), updates)
        self.run_epoch = build_epoch_function(self.step, [self.t])


def count_labels(batches):
    """Return the flat record and the final counts that `LabelCounter` should give."""
    counts, record = np.zeros(5), []
    for t, (labels, weight) in enumerate(batches):
        record += counts[0], t + 1
        np.add.at(counts, np.asarray(labels), weight)
        if t % 50 == 49:
            counts.sort()
    return record, counts


def draw_batches(seed, count):
    """Return mostly uniform batches, among some with other shapes, layouts and types."""
    rng = np.random.default_rng(seed)
    conversions = [
        lambda x: x[:1],
        lambda x: x[::-1],
        lambda x: x.astype("int32"),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.tolist(),
    ]
    batches = []
    for labels in rng.integers(-5, 5, (count, 3)):
        if rng.random() < 0.05:
            labels = rng.choice(conversions)(labels)
        batches.append((labels, np.array(rng.integers(9), "float32")))
    return batches


@pytest.mark.parametrize("seed", range(3))
def test_epoch_matches_numpy(seed, monkeypatch):
    native_counts = []
    run_steps = Plan.run_steps

    def run_and_count(*arguments):
        records = run_steps(*arguments)
        native_counts.append(len(records))
        return records

    monkeypatch.setattr(Plan, "run_steps", run_and_count)
    counter, batches = LabelCounter(), draw_batches(seed, 400)
    expected_record, expected_counts = count_labels(batches)
    record = counter.run_epoch(batches, max_steps=150) + counter.run_epoch(iter(batches[150:]))
    assert record == expected_record
    assert_array_equal(counter.counts.get_value(), expected_counts)
    assert sum(native_counts) > 200


@pytest.mark.parametrize(
    ("invalid_labels", "error"),
    [([0, 7, 1], IndexError), ([[0, 1, 2]], TypeError), ([0.5, 1, 2], TypeError)],
)
def test_error_keeps_the_updates_of_earlier_steps(invalid_labels, error):
    batches = [(np.array([0, 1, 1]), np.array(1, "float32"))] * 80
    batches[40] = np.array(invalid_labels), batches[0][1]
    counter = LabelCounter()
    with pytest.raises(error):
        counter.run_epoch(batches)
    assert counter.t.get_value() == 40
    assert counter.counts.get_value().tolist() == [40, 80, 0, 0, 0]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="The platform has no setitimer.")
def test_endless_epoch_is_interruptible_and_releases_its_batches():
    x, total = pt.dvector(), pytensor.shared(np.zeros(2))
    run_epoch = build_epoch_function(pytensor.function([x], total, fast_mode(), {total: total + x}))
    assert_array_equal(run_epoch([[np.ones(2)]] * 9), np.arange(9.0).repeat(2).reshape(9, 2))
    references = []

    def generate_batches():
        while True:
            array = np.ones(2)
            references.append(weakref.ref(array))
            if len(references) == 20_000:
                assert references[10_000]() is None
                signal.setitimer(signal.ITIMER_REAL, 0.002)
            yield (array,)

    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_epoch(generate_batches())
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    first, second = total.get_value()
    assert first == second > 10_000


def test_repeated_calls_still_validate_and_convert_their_arguments():
    x, unused = pt.dvector("x"), pt.tensor("unused", shape=(1,))
    original = pytensor.function([x, unused], x * 2, fast_mode(), on_unused_input="ignore")
    values, one = np.arange(3.0), np.ones(1)
    unaligned = np.zeros(25, "uint8")[1:].view("float64")
    for function in original, pickle.loads(pickle.dumps(original)), original.copy():
        for argument in values, values, values.astype(">f8"), values.astype("int64"), [0, 1, 2]:
            assert function(argument, one).tolist() == [0, 2, 4]
        assert function(values, unused=one).tolist() == [0, 2, 4]
        for arguments in (values,), (values, values), (unaligned, one), (values, one, one):
            with pytest.raises(TypeError):
                function(*arguments)
