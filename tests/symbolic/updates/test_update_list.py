import numpy as np
import pytensor
import pytest
from numpy.testing import assert_array_equal

from symbolic import SGD, EvaluatedAt, ScheduleFree, use_answer


def compile_step(updates):
    return pytensor.function([], updates=updates, mode="FAST_COMPILE")


def test_use_answer_assigns_evaluation_parameters():
    x = pytensor.shared(np.ones(2))
    updates = ScheduleFree((x**2).sum(), x, lr=0.1, warm_up_steps=0)
    step = compile_step(updates)
    for _ in range(3):
        step()
    point = x.get_value()
    evaluation_value = updates.weights[x].eval(mode="FAST_COMPILE")
    use_answer(updates)
    assert_array_equal(x.get_value(), evaluation_value)
    assert (evaluation_value > point).all()


def test_use_answer_copies_shared_variable():
    x, mean = pytensor.shared(np.ones(2)), pytensor.shared(np.zeros(2))
    use_answer(EvaluatedAt(SGD(x.sum(), x), {x: mean}))
    assert_array_equal(x.get_value(), [0, 0])
    assert not np.shares_memory(*(v.get_value(borrow=True) for v in (x, mean)))


def test_use_answer_ignores_plain_updates():
    x = pytensor.shared(4.0)
    updates = SGD(x**2, x, lr=0.25)
    compile_step(updates)()
    use_answer(updates)
    use_answer(dict(updates))
    assert x.get_value() == 2


def test_with_block_restores_parameters_after_error():
    a, b = pytensor.shared(1.0), pytensor.shared(2.0)
    updates = EvaluatedAt(SGD(a * b, [a, b]), {a: 10 * b, b: 10 * a})
    with pytest.raises(KeyError), use_answer(updates):
        assert (a.get_value(), b.get_value()) == (20, 10)
        raise KeyError
    assert (a.get_value(), b.get_value()) == (1, 2)


def test_concatenation_preserves_weights():
    a, b, c = params = [pytensor.shared(1.0) for _ in range(3)]
    a_updates, b_updates = (EvaluatedAt(SGD(p**2, p), {p: k * p}) for p, k in [(a, 2), (b, 3)])
    c_updates = SGD(c**2, c)
    extended = EvaluatedAt(a_updates, a_updates.weights)
    extended += b_updates
    extended += c_updates
    for updates in a_updates + b_updates + c_updates, c_updates + a_updates + b_updates, extended:
        assert dict(updates) == dict([*a_updates, *b_updates, *c_updates])
        with use_answer(updates):
            assert [p.get_value() for p in params] == [2, 3, 1]


def test_reject_parameters_as_updates():
    with pytest.raises(TypeError, match=r"\(shared variable, new value\) pairs"):
        use_answer([pytensor.shared(1.0)])
